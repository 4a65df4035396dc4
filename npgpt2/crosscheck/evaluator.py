"""Recompute one mismatched tensor with bugs injected, and measure how much of its error they leave.

The tensor comes from the dump of a port, the GPT-2 implementation under test. A hypothesis is a tuple of bugs
to inject into the reference model, `variant`. `base` is the hypothesis so far, to which a bug is added.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.backward import make_gradient_scale_bugs
from npgpt2.crosscheck.bugs.layers import make_epsilon_bug
from npgpt2.crosscheck.compare import Comparison, RelativeError, compare_tensors, compute_rms
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.graph import Node, Phase
from npgpt2.crosscheck.reference import Interpreter, ModelVariant, get_required_stages
from npgpt2.crosscheck.rewrites import Bug, Hypothesis, add_bug, apply_bugs, filter_applicable

WINDOW = 16  # positions after the first mismatch, on which bugs are ranked
CONFIRMATION_WINDOW = 64  # the fewest positions on which they are confirmed
TIE_FACTOR = 1.25  # bugs whose remaining errors are within this factor cannot be told apart
WEIGHT_READ_COST = 24  # reading the weights takes as long as computing this many tokens


class CandidateScore(NamedTuple):
    rms_error: float  # that remains with the bug injected
    geometric_error: float  # the geometric mean, which is small if even a part of the tensor is explained
    bug: Bug


@dataclass(frozen=True)
class Evaluator:
    """Measures how well a hypothesis, a set of injected bugs, explains the tensor of `comparison`."""

    variant: ModelVariant
    dump: Dump
    comparison: Comparison
    original_dump: Dump | None = None  # if tensors that are known to be correct were added to `dump`
    _prefixes: dict[int, Dump] = field(default_factory=dict)
    _saved: dict[Hypothesis, dict[str, Array]] = field(default_factory=dict)  # the latest forward pass

    @property
    def node(self) -> Node:
        return self.dump.graph[self.comparison.name]

    @property
    def _is_last_logits(self) -> bool:
        """Whether the compared tensor is the logits, and the dump holds only their last positions."""
        return self.node.name == "logits" and self.dump.has_last_logits_only

    @property
    def needs_all_tokens(self) -> bool:
        """Whether recomputing the tensor takes the whole sequence, and not just a prefix."""
        return self.node.phase != Phase.FORWARD or self._is_last_logits

    @property
    def window(self) -> int:
        """How many positions are compared. In the forward pass, a short prefix shows a causal bug."""
        if self.needs_all_tokens:
            return self.dump.seq_len
        return min(self.comparison.first_mismatch_position + WINDOW, self.dump.seq_len)

    @property
    def has_few_positions(self) -> bool:
        """Whether the tensor has so few tokens that rounding may resemble a bug by chance."""
        return (len(self.dump.ids) if self._is_last_logits else self.dump.ids.size) < 8

    @property
    def max_remaining(self) -> float:
        """The fraction of the error that a bug may leave, and still count as explaining it."""
        return 0.01 if self.node.is_loss else 0.5 if self.has_few_positions else 0.7

    def get_seq_len(self, hypothesis: Hypothesis, window: int) -> int:
        """Return how many tokens must be run to get the first `window` positions under `hypothesis`."""
        bugs = filter_applicable(hypothesis, self.dump, self.node.name)
        return int(min(window + sum(bug.future_token_count for bug in bugs), self.dump.seq_len))

    def estimate_cost(self, seq_len: int, reruns_forward: bool = False) -> float:
        """Return the multiplications of one evaluation on `seq_len` tokens."""
        config, node = self.variant.config, self.node
        block = config.n_embd * (4 * config.n_embd + 2 * config.intermediate_size + 2 * seq_len)
        head, loss = config.n_embd * config.vocab_size, 1000 * config.vocab_size
        by_stage = [0, *[block] * config.n_layer, 0, head, loss]
        cost = sum(by_stage[i] for i in get_required_stages(self.variant, self.dump, [node.name], node.phase))
        if node.phase == Phase.OPTIMIZER:
            cost = 5 * node.step * sum(by_stage)
        elif node.phase == Phase.BACKWARD and reruns_forward:
            cost += sum(by_stage[:-1])
        return (len(self.dump.ids) * seq_len + WEIGHT_READ_COST) * float(cost)

    def compute_errors(self, hypothesis: Hypothesis, window: int | None = None) -> Array:
        """Return the signed relative errors under `hypothesis`, on the first `window` positions."""
        node, window = self.node, window or self.window
        dump = self._get_prefix(self.get_seq_len(hypothesis, window))
        interpreter = Interpreter(apply_bugs(self.variant, hypothesis), dump, np.float32)
        if node.phase != Phase.FORWARD:
            forward_bugs = tuple(bug for bug in hypothesis if bug.phase == Phase.FORWARD)
            if forward_bugs not in self._saved:
                self._saved.clear()
            interpreter.saved = self._saved.setdefault(forward_bugs, {})
        [(_, computed)] = interpreter.run([node.name])
        dumped = dump.get_tensor_like(node.name, computed)
        if dumped is None:
            return np.array([np.inf])
        if node.axes:
            part = np.s_[..., :window, :window] if node.has_key_axis else np.s_[:, :window]
            dumped, computed = dumped[part], computed[part]
        return RelativeError(node, dumped.astype(computed.dtype, copy=False)).measure(computed)

    def compute_rms_error(self, hypothesis: Hypothesis, window: int | None = None) -> float:
        """Return the root mean square of `compute_errors`."""
        return compute_rms(self.compute_errors(hypothesis, window))

    def _get_prefix(self, seq_len: int) -> Dump:
        """Return the dump, truncated to its first `seq_len` positions. The result is cached."""
        if seq_len not in self._prefixes:
            self._prefixes[seq_len] = self.dump.truncate(seq_len)
        return self._prefixes[seq_len]

    def compare(self, hypothesis: Hypothesis) -> Comparison:
        """Return the comparison under `hypothesis`, with a measured tolerance. It may cover only a prefix."""
        seq_len, name = self.get_seq_len(hypothesis, max(self.window, CONFIRMATION_WINDOW)), self.node.name
        dump = self.original_dump or self._get_prefix(seq_len)
        return compare_tensors(apply_bugs(self.variant, hypothesis), dump, [name], equal_nan=True)[name]

    def fit_epsilon(self, base: Hypothesis) -> Iterator[Bug]:
        """Estimate the port's LayerNorm epsilon under `base`, and yield bugs that set it, rounded."""
        config = self.variant.config
        previous, previous_errors = config.layer_norm_epsilon, self.compute_errors(base).ravel()
        epsilon = 3 * previous or 1e-5
        for step in range(12):
            errors = self.compute_errors((*base, make_epsilon_bug(config, epsilon))).ravel()
            if step > 1 and compute_rms(errors) > 0.999 * compute_rms(previous_errors):  # the slope is noise
                epsilon = previous
                break
            slope = (errors - previous_errors) / (epsilon - previous)
            previous, previous_errors = epsilon, errors
            epsilon -= float(slope @ errors / (slope @ slope))
            if not epsilon < 10 or previous < 1e-9:
                return
            epsilon = max(epsilon, previous / 30)
            if abs(epsilon - previous) < 1e-3 * epsilon:
                break
        roundings = [f"1e{round(math.log10(epsilon))}", *(f"{epsilon:.{digits}g}" for digits in (1, 2, 3))]
        for rounded in dict.fromkeys(map(float, roundings)):
            if rounded != config.layer_norm_epsilon:
                yield make_epsilon_bug(config, rounded)

    def fit_gradient_scale(self, base: Hypothesis) -> list[Bug]:
        """Estimate the factor by which the port scales all gradients, and return the bugs that apply it."""
        errors = self.compute_errors(base).ravel().astype(np.float64)
        slope = self.compute_errors(add_bug(base, make_gradient_scale_bugs(2.0)[0])).ravel() - errors
        return make_gradient_scale_bugs(float(1 - slope @ errors / (slope @ slope))) if slope.any() else []

    def rank_bugs(self, base: Hypothesis, bugs: Iterable[Bug]) -> list[CandidateScore]:
        """Score each of `bugs` on top of `base`, best first. Those within 10% of the best keep order."""
        scores = []
        for bug in bugs:
            errors = np.abs(self.compute_errors(add_bug(base, bug)))
            sample = errors.ravel()[:: 1 + errors.size // 4096].clip(self.comparison.tolerance, 10)
            scores.append(CandidateScore(compute_rms(errors), float(np.exp(np.log(sample).mean())), bug))
        best = min((score.rms_error for score in scores), default=0)
        return sorted(scores, key=lambda score: max(score.rms_error, 1.1 * best))

    def confirm_best(
        self, base: Hypothesis, scores: list[CandidateScore], is_partial: bool = False
    ) -> list[Hypothesis]:
        """Return `base` plus each bug that ties for the best of `scores` and leaves only rounding error.

        It must also reduce the error to `max_remaining` of that of `base`, or with `is_partial` to 90%.
        """
        tolerance = self.comparison.tolerance
        if not scores or not scores[0].rms_error < max(10 * tolerance, 0.01):
            return []
        base_error = self.compute_rms_error(base)
        max_error = (0.9 if is_partial else self.max_remaining) * base_error
        tie = max(TIE_FACTOR * scores[0].rms_error, min(1e-3 * base_error, tolerance / 2))
        best = (add_bug(base, bug) for error, _, bug in scores if error < max_error and error <= tie)
        return [each for each in best if (result := self.compare(each)).error <= result.tolerance / 2]
