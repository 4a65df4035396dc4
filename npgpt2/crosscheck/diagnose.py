"""Compare a port's tensors with the reference model, and attribute the mismatches to known bugs.

A port is the GPT-2 implementation under test, and its dump holds the tensors that it saved. An alignment
matches them to nodes, the reference's tensors, by name or else by value (an inferred match). The phases are
the forward pass, the backward pass and the optimizer. A finding is a group of mismatches with one cause.
An equivalence is a way in which a correct port's tensors may differ, such as q being saved after scaling.
"""

from dataclasses import dataclass, field

from npgpt2.crosscheck.align.alignment import Alignment
from npgpt2.crosscheck.bugs import list_common_bugs
from npgpt2.crosscheck.compare import Comparison, compare_tensors
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.equivalences import find_equivalences
from npgpt2.crosscheck.evaluator import TIE_FACTOR, Evaluator
from npgpt2.crosscheck.explain import Explainer, Finding
from npgpt2.crosscheck.graph import Phase, get_gradient_name
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import Hypothesis, apply_bugs, filter_applicable
from npgpt2.crosscheck.search import Budget
from npgpt2.crosscheck.tolerance import TF32

SYSTEMATIC = "small, but systematic"


@dataclass
class CheckResult:
    """The diagnosis of one alignment."""

    model: ModelVariant  # the correct model, at the precision of the check
    variant: ModelVariant  # the same with the equivalences that the port uses
    alignment: Alignment
    dump: Dump
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    bugs: Hypothesis = ()  # those of the findings that were injected
    equivalences: list[str] = field(default_factory=list)
    undetectable_bugs: list[str] = field(default_factory=list)  # that this dump cannot rule out
    is_search_incomplete: bool = False  # it ran out of budget

    @property
    def unexplained(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.hypotheses]

    def find_suspects(self, name: str) -> list[str]:
        """Return the nodes in which mismatch `name` can have arisen, in execution order."""
        passed = (comparison.name for comparison in self.comparisons.values() if comparison.passed)
        verified = {node for other in passed for node in self.dump.get_recomputed_nodes(other)}
        return [node for node in self.dump.get_recomputed_nodes(name) if node == name or node not in verified]


def diagnose(variant: ModelVariant, alignment: Alignment, budget: Budget) -> CheckResult:
    """Compare the tensors of `alignment` with `variant`, and search for bugs within `budget`."""
    result = CheckResult(variant, variant, alignment, alignment.to_dump())
    for phase in Phase:
        if names := _get_comparable_names(result, phase):
            _diagnose_phase(result, phase, names, budget)
    for name in (finding.names[0] for finding in result.unexplained):
        if (first := result.find_suspects(name)[0]) != name:
            result.comparisons[name].where += f"; the cause may be as early as {first}"
    result.is_search_incomplete = budget.was_exceeded
    return result


def _get_comparable_names(result: CheckResult, phase: Phase) -> list[str]:
    """Return the dumped tensors of `phase`, except gradients that flow through an op with a mismatch."""
    dump = result.dump
    mismatches = [name for finding in result.findings for name in finding.names]
    suspects = {get_gradient_name(node) for name in mismatches for node in dump.get_recomputed_nodes(name)}
    invalidated = {name for name, node in dump.graph.items() if suspects.intersection(node.inputs)}
    names = dump.get_names(phase)
    return [n for n in names if not invalidated or invalidated.isdisjoint(dump.get_recomputed_nodes(n))]


def _diagnose_phase(result: CheckResult, phase: Phase, names: list[str], budget: Budget) -> None:
    """Compare the tensors `names` of `phase`, and add their comparisons and findings to `result`.

    Also updates `result.variant` and `result.bugs` with the equivalences and bugs found, for later phases.
    """
    variant = apply_bugs(result.variant, result.bugs)
    comparisons = compare_tensors(variant, result.dump, names)
    for equivalence in find_equivalences(variant, result.dump, comparisons):
        result.variant = equivalence.rewrite(result.variant)
        result.equivalences.append(equivalence.note)
    if not result.findings:
        _detect_bugs_within_tolerance(result, phase, comparisons)
    inferred = result.alignment.inferred
    explainer = Explainer(result.variant, result.dump, dict(comparisons), inferred, budget, result.bugs)
    findings = explainer.explain_all()
    if result.findings:  # after a mismatch in an earlier phase, report only known bugs of this phase
        findings = [f for f in findings if f.hypotheses]
        findings = [f for f in findings if all(b.phase == phase and not b.is_fitted for b in f.hypotheses[0])]
    if phase == Phase.FORWARD:
        _withhold_possible_artifacts(findings, result.dump, bool(inferred))
    reported = {name for finding in findings for name in finding.names}
    result.comparisons |= {name: c for name, c in comparisons.items() if c.passed or name in reported}
    result.bugs = explainer.bugs if findings else result.bugs
    result.findings += findings


def _withhold_possible_artifacts(findings: list[Finding], dump: Dump, has_inferred_matches: bool) -> None:
    """Clear the hypotheses of those `findings` that may be side effects of an unexplained mismatch.

    An unknown bug can make a tensor match the wrong node, which resembles some known bugs.
    """
    unknown = [finding.names[0] for finding in findings if not finding.hypotheses]
    suspects = {node for name in unknown for node in dump.get_recomputed_nodes(name)}
    for finding in findings:
        name = finding.names[0]
        is_later = any(dump.graph[name].stage >= dump.graph[other].stage for other in unknown)
        is_suspect = suspects.intersection(dump.get_recomputed_nodes(name))
        is_unreliable = is_suspect or (is_later and has_inferred_matches)
        if is_unreliable and any(bug.resembles_false_match for bug in finding.bugs):
            finding.hypotheses.clear()


def _detect_bugs_within_tolerance(
    result: CheckResult, phase: Phase, comparisons: dict[str, Comparison]
) -> None:
    """Find the bugs whose effect is as small as rounding, and mark their entries of `comparisons` failed.

    Such a bug is present if injecting it removes most of a passing tensor's error. Those that this dump
    cannot show are appended to `result.undetectable_bugs`.
    """
    variant, dump, original = result.variant, result.dump, list(comparisons.values())
    baselines: dict[str, tuple[Evaluator, float]] = {}
    bugs = list_common_bugs(variant, dump.with_tensors({}))  # no subtle bug is fitted to the tensors
    for bug in (bug for bug in bugs if bug.is_subtle and bug.phase == phase):
        description = "another epsilon" if bug.name == "epsilon" else bug.name
        first = next((each for each in original if filter_applicable([bug], dump, each.name)), None)
        if first is None:
            result.undetectable_bugs.append(description)
        elif first.passed:
            if first.name not in baselines:
                evaluator = Evaluator(variant, dump, first)
                baselines[first.name] = evaluator, evaluator.compute_rms_error(())
            evaluator, error = baselines[first.name]
            remaining, max_remaining = evaluator.compute_rms_error((bug,)), evaluator.max_remaining * error
            # TF32 may truncate, which shrinks matmuls just as a bug in LayerNorm does.
            is_biased = variant.precision == TF32 and len(dump.get_recomputed_nodes(first.name)) > 1
            min_error = first.rounding_rms / (1 if evaluator.has_few_positions else 8)
            if remaining < max_remaining and error > min_error and not is_biased:
                tolerance = first.error * max(remaining / max_remaining, 0.51)  # the search confirms at half
                comparisons[first.name] = Comparison(first.name, first.error, tolerance, False, SYSTEMATIC)
            elif remaining <= TIE_FACTOR * error:
                result.undetectable_bugs.append(description)
