"""Search for the known bugs that explain a port's logits on every probe.

A port is the GPT-2 implementation under test. A probe is a synthetic checkpoint with input ids, which may
disable parts of the model. A hypothesis is a tuple of bugs. It fits, or explains, a probe if the reference
model with those bugs injected reproduces the port's logits within the tolerance.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.compare import Comparison, compare_tensors
from npgpt2.crosscheck.evaluator import Evaluator
from npgpt2.crosscheck.explain import Finding
from npgpt2.crosscheck.probes.checkpoints import Probe
from npgpt2.crosscheck.probes.output import Resolution
from npgpt2.crosscheck.reference import Interpreter, ModelVariant, create_dump
from npgpt2.crosscheck.rewrites import (
    Bug,
    Hypothesis,
    Op,
    apply_bugs,
    compose,
    edit_before_dump,
    remove_bug,
    wrap_op,
)
from npgpt2.crosscheck.search import Budget, Search
from npgpt2.crosscheck.tolerance import FLOAT32, Precision

# Different bugs are equivalent on a simple probe, so hypotheses that fit are kept until a probe refutes them.
MAX_HYPOTHESES = 24
MAX_BASES = 3  # of those, how many are extended
REPLACEMENT_STEPS = 5  # of a search: single bugs, except the many mixups of two parameters


class Observation:
    """A port's `logits` [1, N, V] for `probe`, which are rounded to `precision` and `resolution`."""

    def __init__(self, probe: Probe, logits: Array, precision: Precision, resolution: Resolution) -> None:
        def edit_logits(x: Array, ctx: Interpreter) -> Array:
            if probe.is_head_fitted:
                x = _fit_head(x, ctx, np.flatnonzero(probe.params["ln_f.weight"]))
            if not ctx.rounding:
                return x
            std = resolution.get_spacing(x) / 12**0.5 + probe.noise * np.nan_to_num(x).std()
            return x + ctx.rounding.sample_noise(x.shape, std)

        self.probe, self.logits, self.resolution = probe, logits, resolution
        self.name = f"logits[{probe.name}]"
        rewrite = compose(wrap_op("linear", _skip_zero_matrix), edit_before_dump("logits", edit_logits))
        self.variant = rewrite(ModelVariant(probe.params, probe.config, precision=precision))
        self.dump = create_dump(self.variant, probe.ids).with_tensors({"logits": logits})
        self.compare = functools.cache(self._compare_logits)
        self.measure_error = functools.cache(self._measure_error)

    def _measure_error(self, hypothesis: Hypothesis) -> float:
        """Return the RMS error of the port's logits against the reference with `hypothesis` injected."""
        return self.create_evaluator(()).compute_rms_error(hypothesis, self.dump.seq_len)

    def _compare_logits(self, hypothesis: Hypothesis) -> Comparison:
        variant = apply_bugs(self.variant, hypothesis)
        return compare_tensors(variant, self.dump, ["logits"], equal_nan=bool(hypothesis))["logits"]

    def fits(self, hypothesis: Hypothesis) -> bool:
        """Return whether the reference with `hypothesis` injected reproduces the port's logits."""
        baseline = self.compare(())
        if not hypothesis:
            return baseline.passed
        error = self.measure_error(hypothesis)  # only a marginal error needs `compare` and its new tolerance
        if error > max(10 * baseline.tolerance, 0.05):
            return False
        return error < (self.probe.noise + FLOAT32.storage_error) / 2 or self.compare(hypothesis).passed

    def select_best(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Return those `hypotheses` that fit, and leave little more error than the best of them."""
        errors = {each: self.measure_error(each) for each in hypotheses if self.fits(each)}
        max_error = max(2 * min(errors.values(), default=0), self.compare(()).tolerance / 4)
        return [each for each, error in errors.items() if error <= max_error]

    def create_evaluator(self, base: Hypothesis) -> Evaluator:
        """Return an `Evaluator` that scores bugs against the mismatch that remains with `base` injected."""
        return Evaluator(self.variant, self.dump, self.compare(base))

    def may_affect_logits(self, bug: Bug) -> bool:
        """Return whether `bug` could change the logits of this probe.

        It cannot if it is in a sublayer that the probe disables, or only replaces weights with equal ones.
        """
        params, parts = self.variant.params, self.probe.parts
        for branch in ("attn.", "mlp."):
            if all(site.startswith(branch) for site in bug.sites.split()):
                return any(branch in part for part in parts) or self.compare(()).error == np.inf
        rewritten = apply_bugs(self.variant, [bug])
        if replace(rewritten, params=params) != self.variant:
            return True
        pairs = ((rewritten.params[name], params[name]) for name in params)
        return any(new is not old and not np.array_equal(new, old) for new, old in pairs)


def _skip_zero_matrix(op: Op, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Call the linear `op`, but skip the matmul if `weight` is a broadcast zero (all strides are 0)."""
    if any(weight.strides):
        return op(x, weight, bias)
    return 0 * x[..., :1] + (weight[:, 0] if bias is None else bias)  # NaN still propagates


def _fit_head(logits: Array, ctx: Interpreter, channels: Array) -> Array:
    """Return the least-squares fit of the port's logits by an affine function of `channels` of ln_f's output.

    It replaces the reference's `logits`, so that the comparison does not depend on the port's LM head.
    """
    if "logits" not in ctx.dump.tensors:
        return logits
    hidden = np.c_[ctx.locals["input"][0][:, channels], np.ones(logits.shape[1])]
    return hidden @ np.linalg.pinv(np.nan_to_num(hidden).clip(-1e30, 1e30)) @ ctx.dump.tensors["logits"]


@dataclass
class Isolator:
    """Narrows down the sets of known bugs that reproduce a port's logits on every probe checkpoint."""

    observations: list[Observation]
    budget: Budget
    hypotheses: list[Hypothesis] = field(default_factory=lambda: [()])  # each fits all of `explained`
    explained: list[Observation] = field(default_factory=list)

    @property
    def unexplained(self) -> list[Observation]:
        return [each for each in self.observations if each not in self.explained]

    def explain_all(self) -> None:
        """Update `hypotheses` to fit as many observations as possible, and append those to `explained`."""
        searched: set[tuple[Observation, Hypothesis]] = set()
        for _ in range(2):  # the second pass retries with the bugs that were found on later probes
            stalled: list[Observation] = []
            for observation in self.unexplained:
                fits = observation.select_best(self.hypotheses)
                is_blocked = any(other.probe.parts <= observation.probe.parts for other in stalled)
                if not fits and not np.isfinite(observation.logits).any():  # many bugs fit all NaN
                    continue
                if not fits and not is_blocked and (observation, self.hypotheses[0]) not in searched:
                    searched.add((observation, self.hypotheses[0]))
                    fits = self._extend_hypotheses(observation)
                self.hypotheses = fits or self.hypotheses
                (self.explained if fits else stalled).append(observation)

    def _extend_hypotheses(self, observation: Observation) -> list[Hypothesis]:
        """Return the simplest changes to the hypotheses that also explain `observation`."""
        bases = sorted(self.hypotheses, key=observation.measure_error)[:MAX_BASES]
        for hypotheses in _merge_steps(self._search_changes(observation, base) for base in bases):
            if fits := list(itertools.islice(filter(self._fits_explained, hypotheses), MAX_HYPOTHESES)):
                return _deduplicate_hypotheses(
                    (self._drop_redundant_bugs(h, observation) for h in fits), "message"
                )
        return []

    def _search_changes(self, observation: Observation, base: Hypothesis) -> Iterator[list[Hypothesis]]:
        """Yield, for each search step, the hypotheses that extend `base` and explain `observation`.

        From the second step on, they include those that replace one of the bugs of `base`.
        """

        def search_from(start: Hypothesis) -> Iterator[list[Hypothesis]]:
            search = Search(observation.create_evaluator(start), self.budget, observation.may_affect_logits)
            yield from search.find_hypotheses(start)

        steps = search_from(base)
        yield next(steps)
        error = observation.measure_error(base)
        errors = {each: observation.measure_error(each) for each in (remove_bug(base, bug) for bug in base)}
        starts = [each for each in errors if error != errors[each] < 2 * error]  # that bug helps little
        replacements = (itertools.islice(search_from(each), REPLACEMENT_STEPS) for each in starts)
        yield from _merge_steps([steps, *replacements])

    def _fits_explained(self, hypothesis: Hypothesis) -> bool:
        """Return whether `hypothesis` reproduces the logits of every observation in `explained`."""
        return all(each.fits(hypothesis) for each in reversed(self.explained))

    def _drop_redundant_bugs(self, hypothesis: Hypothesis, observation: Observation) -> Hypothesis:
        for bug in hypothesis:
            smaller = remove_bug(hypothesis, bug)
            if observation.fits(smaller) and self._fits_explained(smaller):
                hypothesis = smaller
        return hypothesis

    def list_findings(self) -> list[Finding]:
        """Return a finding for each bug that all hypotheses share, and one with their other bugs.

        If any observation is unexplained, only the findings that pass `_is_confirmed` are returned.
        """
        shared = set.intersection(*({bug.key for bug in each} for each in self.hypotheses))
        groups: list[list[Hypothesis]] = [[(bug,)] for bug in self.hypotheses[0] if bug.key in shared]
        rest = [tuple(bug for bug in each if bug.key not in shared) for each in self.hypotheses]
        findings = []
        for group in [*groups, _deduplicate_hypotheses(rest, "key")] if all(rest) else groups:
            without = tuple(bug for bug in self.hypotheses[0] if bug not in group[0])
            names = [each.name for each in self.explained if not each.fits(without)]
            if names and (not self.unexplained or self._is_confirmed(group[0], without, len(names))):
                findings.append(Finding(names, group))
        return findings

    def _is_confirmed(self, bugs: Hypothesis, without: Hypothesis, probe_count: int) -> bool:
        """Return whether `bugs` explain several probes, worsen no unexplained one, and have no fitted value.

        `without` is the first hypothesis minus `bugs`, and `probe_count` is the number of explained probes
        that it does not fit. One probe is not enough, since an unknown bug may be equivalent to `bugs` on it.
        """
        is_refuted = any(
            each.measure_error(without) < 0.9 * each.measure_error(self.hypotheses[0])
            for each in self.unexplained
        )
        return probe_count > 1 and not is_refuted and not any(bug.is_fitted for bug in bugs)


def _merge_steps(searches: Iterable[Iterator[list[Hypothesis]]]) -> Iterator[list[Hypothesis]]:
    """Advance `searches` together, and yield all that they find at each step."""
    for step in itertools.zip_longest(*searches):
        yield [hypothesis for found in step for hypothesis in found or ()]


def _deduplicate_hypotheses(hypotheses: Iterable[Hypothesis], attribute: str) -> list[Hypothesis]:
    """Keep the first of the hypotheses whose bugs agree in `attribute`."""
    first: dict[frozenset[object], Hypothesis] = {}
    for hypothesis in hypotheses:
        first.setdefault(frozenset(getattr(bug, attribute) for bug in hypothesis), hypothesis)
    return list(first.values())
