"""Attribute the mismatches between a port's tensors and the reference model to known bugs.

A port is the GPT-2 implementation under test, and its dump holds the tensors that it saved. A mismatch is a
dumped tensor, given by its name, that differs from the reference (`variant`). A hypothesis is a tuple of
bugs. It explains a mismatch if the tensor passes once those bugs are injected into the reference.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npgpt2.crosscheck.bugs.uninitialized import detect_random_matrix
from npgpt2.crosscheck.compare import Comparison, compare_tensors, get_mismatches
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.evaluator import Evaluator
from npgpt2.crosscheck.graph import Phase
from npgpt2.crosscheck.reference import Interpreter, ModelVariant
from npgpt2.crosscheck.rewrites import Bug, Hypothesis, apply_bugs, filter_applicable, remove_bug
from npgpt2.crosscheck.search import Budget, Search

MIN_ERROR_REDUCTION = 20  # the factor that a hypothesis needs if it breaks a passing tensor
MAX_FULL_BACKWARD_COST = 1e9  # multiplications; a costlier gradient is recomputed from a nearer tensor
MAX_OPTIMIZER_BUGS = 3  # that are named together
SIMILAR_ERROR_FACTOR = 10  # unexplained mismatches of one op within this factor are one finding


class Finding(NamedTuple):
    """Mismatched tensors with one cause. Its hypotheses are alternatives; with none, the cause is unknown."""

    names: list[str]
    hypotheses: list[Hypothesis]

    @property
    def bugs(self) -> list[Bug]:
        return [bug for hypothesis in self.hypotheses for bug in hypothesis]

    def drop_rewrites(self) -> "Finding":
        """Return a copy whose bugs have no rewrites, so that it holds no tensors and can be pickled."""
        hypotheses = [tuple(replace(bug, rewrite=None) for bug in each) for each in self.hypotheses]
        return Finding(self.names, hypotheses)


class _TestResult(NamedTuple):
    """The result of testing a hypothesis on every tensor of the phase."""

    hypothesis: Hypothesis
    new_bugs: Hypothesis
    comparisons: dict[str, Comparison]
    mismatches: list[str]
    broken: list[str]  # the tensors that passed without the new bugs

    @property
    def is_fitted(self) -> bool:
        """Whether one of `new_bugs` has a free parameter that is fitted to the dump."""
        return any(bug.is_fitted for bug in self.new_bugs)


@dataclass
class Explainer:
    """Attributes the mismatches of one phase to bugs, in order. A bug that is found stays injected."""

    variant: ModelVariant
    dump: Dump
    comparisons: dict[str, Comparison]  # with `bugs` injected
    inferred: set[str]  # the tensors that were matched by value, not by name
    budget: Budget
    bugs: Hypothesis  # found so far
    findings: list[Finding] = field(default_factory=list)

    def explain_all(self) -> list[Finding]:
        """Return findings that cover every mismatch, in execution order."""
        mismatches = get_mismatches(self.comparisons)
        errors = self._explain_in_order(mismatches)
        # A bug that was named later, and changes an unexplained mismatch, may be its missing half.
        changed = [name for name, error in errors.items() if error != self.comparisons[name].error]
        for finding in [f for f in self.findings if not f.hypotheses and f.names[0] in changed]:
            self.findings.remove(finding)
            self._explain_in_order([name for name in finding.names if not self.comparisons[name].passed])
            self._add_to_findings([name for name in finding.names if self.comparisons[name].passed])
        for finding in [f for f in self.findings[:-1] if f.hypotheses]:
            superseded = [bug for bug in finding.hypotheses[0] if self._is_superseded(bug, finding.names)]
            if len(superseded) == len(finding.hypotheses[0]):
                self.findings.remove(finding)
                self._add_to_findings(finding.names)
            elif superseded:
                finding.hypotheses[:] = [tuple(bug for bug in finding.hypotheses[0] if bug not in superseded)]
        findings = [Finding(sorted(set(f.names), key=mismatches.index), f.hypotheses) for f in self.findings]
        return sorted(findings, key=lambda finding: mismatches.index(finding.names[0]))

    def _explain_in_order(self, mismatches: list[str]) -> dict[str, float]:
        """Append findings that cover `mismatches`. Return each searched tensor's error before its search."""
        pending, errors = mismatches, dict[str, float]()
        while pending:
            name, is_first_try, old_bugs = pending[0], pending[0] not in errors, self.bugs
            errors[name] = self.comparisons[name].error
            self.findings.append(finding := self._explain_mismatch(name, pending[1:]))
            pending = [other for other in pending if other not in finding.names]
            if is_first_try and self.bugs != old_bugs and not self.comparisons[name].passed:
                pending.insert(0, name)  # it was explained on a prefix, and is still wrong further on
        return errors

    def _add_to_findings(self, names: list[str]) -> None:
        """Add each of `names` that is in no finding to an explained one: the last whose bugs act on it.

        If no bug acts on it, the last explained finding takes it.
        """
        explained = [finding for finding in self.findings if finding.hypotheses]
        for name in names:
            if not any(name in finding.names for finding in self.findings):
                applicable = [each for each in explained if filter_applicable(each.bugs, self.dump, name)]
                (applicable or explained)[-1].names.append(name)

    def _is_superseded(self, bug: Bug, names: list[str]) -> bool:
        """Return whether the other bugs explain the tensors `names` without `bug`."""
        others = remove_bug(self.bugs, bug)
        variant = apply_bugs(self.variant, others)
        if not others or variant.precision != self.variant.precision:
            return False
        return not get_mismatches(compare_tensors(variant, self.dump, names, equal_nan=True))

    def _explain_mismatch(self, name: str, later: list[str]) -> Finding:
        """Return the finding for mismatch `name`, including those `later` mismatches that share its cause.

        If known bugs explain it, add them to `self.bugs` and update `self.comparisons`.
        """
        if results := self._find_best_results(name):
            self.bugs, self.comparisons = results[0].hypothesis, results[0].comparisons
            covers_phase = any(bug.phase < self.dump.graph[name].phase for bug in results[0].new_bugs)
            covered = [other for other in later if covers_phase or self.comparisons[other].passed]
            return Finding([name, *covered], [result.new_bugs for result in results])
        variant = apply_bugs(self.variant, self.bugs)
        if self.comparisons[name].error == math.inf:  # NaN propagates
            self.comparisons |= compare_tensors(variant, self.dump, later, equal_nan=True)
        # A false match also looks random, so trust an inferred one only if a later tensor follows from it.
        is_trusted = name not in self.inferred or name == "logits" or any(self._list_consumer_verdicts(name))
        is_forward = self.dump.graph[name].phase == Phase.FORWARD
        bug = detect_random_matrix(variant, self.dump, name) if is_trusted and is_forward else None
        covered = [other for other in later if self._has_same_cause(name, other, may_repeat=not bug)]
        return Finding([name, *covered], [(bug,)] if bug else [])

    def _list_consumer_verdicts(self, name: str) -> list[bool]:
        """Return whether each tensor that is recomputed from the dumped `name` passes."""
        return [c.passed for c in self.comparisons.values() if self.dump.is_recomputed_from(c.name, name)]

    def _has_same_cause(self, name: str, later: str, may_repeat: bool) -> bool:
        """Return whether mismatch `later` belongs to the finding of mismatch `name`.

        With `may_repeat`, that includes a similar error in the same op of a later layer.
        """
        first, second = self.dump.graph[name], self.dump.graph[later]
        nodes, error = self.dump.get_recomputed_nodes(name), self.comparisons[name].error
        if self.comparisons[later].passed or set(nodes).intersection(self.dump.get_recomputed_nodes(later)):
            return True
        if first.phase == Phase.OPTIMIZER or (second.is_loss and "grad.logits" in nodes):
            return True
        if first.module and first.module == second.module:
            return True
        errors = error, self.comparisons[later].error
        is_similar = max(errors) <= SIMILAR_ERROR_FACTOR * min(errors)
        return may_repeat and first.local_name == second.local_name and is_similar

    def _find_best_results(self, name: str) -> list[_TestResult]:
        """Search for hypotheses that explain `name`, and return those that leave the fewest mismatches."""
        results: list[_TestResult] = []
        bases = [self.bugs, ()] if filter_applicable(self.bugs, self.dump, name) else [self.bugs]
        for evaluator, base in itertools.product(self._create_evaluators(name), bases):
            for hypotheses in Search(evaluator, self.budget).find_hypotheses(base):
                tested = [
                    self._test_hypothesis(each) for each in hypotheses if not set(each) <= set(self.bugs)
                ]
                if self.dump.graph[name].phase == Phase.OPTIMIZER and all(each.mismatches for each in tested):
                    tested = [each for result in tested for each in self._extend_optimizer_bugs(result)]
                accepted = [result for result in tested if not self._is_rejected(result, name)]
                fewest = min((len(result.mismatches) for result in results), default=math.inf)
                results += [result for result in accepted if len(result.mismatches) < fewest]
                if any(not result.broken for result in accepted):
                    break
            if results:
                break
        fewest = min((len(result.mismatches) for result in results), default=0)
        results = [result for result in results if len(result.mismatches) == fewest]
        first_variants: dict[frozenset[tuple[str, str]], _TestResult] = {}
        for result in [result for result in results if not result.is_fitted] or results:
            first_variants.setdefault(frozenset(bug.key for bug in result.hypothesis), result)
        return list(first_variants.values())

    def _extend_optimizer_bugs(
        self, result: _TestResult, max_bug_count: int = MAX_OPTIMIZER_BUGS
    ) -> Iterator[_TestResult]:
        """Yield `result` extended with more bugs, for the mismatches that it leaves.

        The update of one parameter may not show all of AdamW's bugs.
        """
        if not result.mismatches or max_bug_count == 1:
            yield result
            return
        remaining = (result.comparisons[name] for name in result.mismatches)
        worst = max(remaining, key=lambda comparison: comparison.error / comparison.tolerance)
        search = Search(Evaluator(self.variant, self.dump, worst), self.budget)
        for hypothesis in next(search.find_hypotheses(result.hypothesis), []):
            yield from self._extend_optimizer_bugs(self._test_hypothesis(hypothesis), max_bug_count - 1)

    def _create_evaluators(self, name: str) -> Iterator[Evaluator]:
        """Yield the evaluators with which to search for the cause of `name`, the cheapest first.

        The cheaper one skips the part of the backward pass that other tensors show to be correct.
        """
        dump, comparison = self.dump, self.comparisons[name]
        if not self._is_diagnosable(name):
            return
        full = Evaluator(self.variant, dump, comparison)
        if full.node.phase == Phase.BACKWARD and full.estimate_cost(dump.seq_len) >= MAX_FULL_BACKWARD_COST:
            passed = (each.name for each in self.comparisons.values() if each.passed and each.name != "loss")
            verified = {node for other in passed for node in dump.get_recomputed_nodes(other)}
            nodes = (dump.graph[node] for node in verified.intersection(dump.get_recomputed_nodes(name)))
            if starts := [node.name for node in nodes if node.is_stage_boundary and node.phase]:
                tensors = dict(Interpreter(apply_bugs(self.variant, self.bugs), dump, np.float32).run(starts))
                yield Evaluator(self.variant, dump.with_tensors(dump.tensors | tensors), comparison, dump)
                if comparison.error >= 10 * comparison.tolerance:  # too large to hide in those that passed
                    return
        yield full

    def _is_diagnosable(self, name: str) -> bool:
        """Return whether the values of `name` can identify a bug. Many bugs fit all zeros, or all NaN."""
        node, x = self.dump.graph[name], self.dump.tensors[name]
        if node.axes and not x.any():  # zeros are real only if the port went on to use them
            return all(self._list_consumer_verdicts(name))
        is_one_update = node.local_name == "step" and f"grad.{node.parameter}" in self.dump.tensors
        return is_one_update or bool(np.isfinite(x).any())

    def _test_hypothesis(self, hypothesis: Hypothesis) -> _TestResult:
        """Compare every tensor of the phase again, with `hypothesis` injected."""
        variant, names = apply_bugs(self.variant, hypothesis), list(self.comparisons)
        if variant.precision != self.variant.precision:  # it must not excuse unrelated tensors
            names = [name for name in names if filter_applicable(hypothesis, self.dump, name)]
        comparisons = self.comparisons | compare_tensors(variant, self.dump, names, equal_nan=True)
        new_bugs = tuple(bug for bug in hypothesis if bug not in self.bugs)
        mismatches = get_mismatches(comparisons)
        broken = [name for name in mismatches if self.comparisons[name].passed]
        return _TestResult(hypothesis, new_bugs, comparisons, mismatches, broken)

    def _is_rejected(self, result: _TestResult, name: str) -> bool:
        """Return whether the rest of the dump contradicts `result` as the explanation of `name`."""
        graph = self.dump.graph
        max_error = self.comparisons[name].error / MIN_ERROR_REDUCTION
        if result.broken and result.comparisons[name].error > max_error:
            return True
        if result.is_fitted:  # it must be the only new bug, and fix the forward pass wherever it acts
            forward = (other for other in result.mismatches if graph[other].phase == Phase.FORWARD)
            remains = any(filter_applicable(result.new_bugs, self.dump, other) for other in forward)
            if result.broken or len(result.new_bugs) > 1 or remains:
                return True
        if result.mismatches and graph[name].phase == Phase.OPTIMIZER:
            return True  # one parameter's update is so small that many bugs fit it
        breaks_block = any(graph[other].stage == graph[name].stage for other in result.broken)
        return breaks_block and any(bug.is_structural for bug in result.hypothesis)
