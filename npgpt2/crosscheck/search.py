"""Search the catalog of known bugs for those that explain one mismatched tensor, within a compute budget.

A hypothesis is a tuple of bugs. It explains the mismatch if the tensor passes once those bugs are injected
into the reference model. `base` is the hypothesis so far, which the search extends. A variant of a bug is one
of several ways to make it. Costs are counts of multiplications.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from npgpt2.crosscheck.bugs import list_common_bugs, loading
from npgpt2.crosscheck.bugs.precision import list_precision_bugs
from npgpt2.crosscheck.bugs.saved_tensors import list_saved_tensor_bugs
from npgpt2.crosscheck.compare import MAX_TOLERANCE
from npgpt2.crosscheck.evaluator import WINDOW, CandidateScore, Evaluator
from npgpt2.crosscheck.graph import Phase
from npgpt2.crosscheck.rewrites import Bug, Hypothesis, add_bug, filter_applicable, remove_bug

# A forward pass of gpt2 over 1,024 tokens costs 1.5e11.
MAX_TOTAL_COST = 2.5e12  # of a whole diagnosis
MAX_BATCH_COST = 8e11  # of bugs that are ranked together; beyond it, the first that fits is taken
MAX_RARE_COST = 3e11  # of one list of rare bugs
MAX_COMBINED_BUGS = 5  # between two dumped tensors
MAX_GREEDY_REMAINING = 0.7  # the fraction of the error that each bug of a combination may leave


@dataclass
class Budget:
    """The multiplications that a diagnosis may still spend."""

    remaining: float = MAX_TOTAL_COST
    was_exceeded: bool = False

    def try_spend(self, cost: float, max_cost: float = MAX_TOTAL_COST) -> bool:
        """Deduct `cost` and return True, unless it exceeds what remains or `max_cost`."""
        is_affordable = cost <= min(self.remaining, max_cost)
        self.remaining -= cost * is_affordable
        self.was_exceeded |= not is_affordable
        return is_affordable


@dataclass(frozen=True)
class Search:
    """Searches the bug catalog for hypotheses that explain the mismatch of `evaluator`."""

    evaluator: Evaluator
    budget: Budget
    is_candidate: Callable[[Bug], bool] = lambda _: True  # False for a bug that need not be tried

    def find_hypotheses(self, base: Hypothesis) -> Iterator[list[Hypothesis]]:
        """Yield lists of alternatives that extend `base` and explain the mismatch, the simplest first."""
        all_scores: list[CandidateScore] = []
        for batches in (self._batch_common_bugs(base), self._batch_rare_bugs(base)):
            for bugs in batches:
                scores = self.evaluator.rank_bugs(base, bugs)
                all_scores += scores
                yield self.evaluator.confirm_best(base, scores)
        yield self._try_lower_precision(base)
        yield from self._try_combinations(base, all_scores)

    def _filter_applicable(self, bugs: Iterable[Bug]) -> list[Bug]:
        applicable = filter_applicable(bugs, self.evaluator.dump, self.evaluator.node.name)
        return list(filter(self.is_candidate, applicable))

    def _try_spend(self, base: Hypothesis, evaluation_count: int, max_cost: float = MAX_TOTAL_COST) -> bool:
        """Charge the budget for `evaluation_count` runs under `base`. False if over it or `max_cost`."""
        seq_len = self.evaluator.get_seq_len(base, self.evaluator.window)
        return self.budget.try_spend(evaluation_count * self.evaluator.estimate_cost(seq_len), max_cost)

    def _batch_common_bugs(self, base: Hypothesis) -> Iterator[list[Bug]]:
        """Yield the applicable common bugs in batches, those of the latest phase first."""
        evaluator, node, comparison = self.evaluator, self.evaluator.node, self.evaluator.comparison
        decode_start = comparison.first_mismatch_position if node.phase == Phase.FORWARD else 0
        common = self._filter_applicable(list_common_bugs(evaluator.variant, evaluator.dump, decode_start))
        common = [bug for bug in common if not bug.is_nan_only or comparison.error == math.inf]
        for phase in reversed(Phase):
            bugs = self._drop_early_bugs(base, [bug for bug in common if bug.phase == phase])
            if any(bug.name == "epsilon" for bug in bugs) and self._try_spend(base, 12):
                bugs += evaluator.fit_epsilon(base)
            if phase == node.phase == Phase.BACKWARD and not node.is_loss and self._try_spend(base, 2):
                bugs += evaluator.fit_gradient_scale(base)
            yield from self._split_by_cost(base, bugs)

    def _drop_early_bugs(self, base: Hypothesis, bugs: list[Bug]) -> list[Bug]:
        """Return `bugs` without those that would change the first positions, if the mismatch is far later."""
        evaluator, prefix = self.evaluator, WINDOW // 2
        is_late = evaluator.comparison.first_mismatch_position >= 4 * WINDOW
        if not is_late or evaluator.needs_all_tokens:
            return bugs
        max_error = 1.5 * evaluator.compute_rms_error(base, prefix)
        return [
            bug
            for bug in bugs
            if bug.future_token_count < evaluator.dump.seq_len
            if bug.future_token_count > prefix
            or evaluator.compute_rms_error(add_bug(base, bug), prefix) <= max_error
        ]

    def _split_by_cost(self, base: Hypothesis, bugs: list[Bug]) -> Iterator[list[Bug]]:
        """Yield `bugs` in batches that the budget allows, and charge it: the largest, then one by one."""
        for batch in (bugs, [bug for bug in bugs if bug.future_token_count <= WINDOW]):
            cost = self._estimate_cost(base, batch)
            if batch and cost <= min(MAX_BATCH_COST, self.budget.remaining):
                self.budget.try_spend(cost)
                yield batch
                bugs = [bug for bug in bugs if bug not in batch]
                break
        for bug in bugs:
            if self.budget.try_spend(self._estimate_cost(base, [bug])):
                yield [bug]

    def _estimate_cost(self, base: Hypothesis, bugs: Iterable[Bug]) -> float:
        """Return the estimated multiplication count of evaluating each of `bugs` added to `base`."""
        evaluator = self.evaluator
        seq_lens = ((evaluator.get_seq_len((*base, bug), evaluator.window), bug.phase) for bug in bugs)
        runs = Counter((seq_len, phase == Phase.FORWARD) for seq_len, phase in seq_lens)
        return sum(count * evaluator.estimate_cost(*run) for run, count in runs.items())

    def _batch_rare_bugs(self, base: Hypothesis) -> Iterator[list[Bug]]:
        """Yield the batches of KV cache, loading and saved-activation bugs that fit the budget."""
        variant, dump, node = self.evaluator.variant, self.evaluator.dump, self.evaluator.node
        nodes = [dump.graph[name] for name in dump.get_recomputed_nodes(node.name)]
        batches = []
        if node.phase == Phase.BACKWARD:
            batches = [list_saved_tensor_bugs(variant, nodes)]
        elif node.phase == Phase.FORWARD:
            batches = [
                self._list_hidden_decode_bugs(base),
                loading.list_global_loading_bugs(variant),
                loading.list_layer_mixups(variant, nodes),
                loading.list_parameter_bugs(variant, nodes),
                loading.list_parameter_mixups(variant, nodes),
            ]
        for bugs in map(self._filter_applicable, batches):
            if self._try_spend(base, len(bugs), MAX_RARE_COST):
                yield bugs

    def _list_hidden_decode_bugs(self, base: Hypothesis) -> Iterator[Bug]:
        """Yield the KV cache bugs for prefill lengths other than the first mismatched position.

        The prefill may end before the dumped rows of logits, or where the error rises above a smaller bug's.
        """
        evaluator, variant, dump = self.evaluator, self.evaluator.variant, self.evaluator.dump
        starts: set[int] = set()
        if evaluator.needs_all_tokens:
            starts = set(range(1, min(dump.logits_start, WINDOW)))
        elif not evaluator.node.has_key_axis and (errors := np.abs(evaluator.compute_errors(base))).ndim > 1:
            by_position = errors.swapaxes(0, 1).reshape(errors.shape[1], -1).max(axis=1)
            jump = int(np.argmax(by_position > by_position.max() / 3))
            starts = {jump} - {evaluator.comparison.first_mismatch_position}
        messages = {bug.message for bug in list_common_bugs(variant, dump)}
        for start in sorted(starts):
            yield from (bug for bug in list_common_bugs(variant, dump, start) if bug.message not in messages)

    def _try_lower_precision(self, base: Hypothesis) -> list[Hypothesis]:
        """Return the hypothesis that the port rounds to a half precision, if that explains the mismatch."""
        evaluator = self.evaluator
        if evaluator.comparison.error >= MAX_TOLERANCE or evaluator.node.phase != Phase.FORWARD:
            return []
        bugs = self._filter_applicable(list_precision_bugs(evaluator.variant))
        if not self._try_spend(base, 2 * len(bugs)):
            return []
        close_fit = evaluator.compute_rms_error(base) / 4
        scores = evaluator.rank_bugs(base, bugs)
        scores = [score for score in scores if not score.bug.is_shrinkage or score.rms_error < close_fit]
        return evaluator.confirm_best(base, scores[:1], is_partial=not evaluator.has_few_positions)

    def _try_combinations(self, base: Hypothesis, scores: list[CandidateScore]) -> Iterator[list[Hypothesis]]:
        """Yield hypotheses that add several bugs to `base`, each starting from one of the best `scores`."""
        node, dump = self.evaluator.node, self.evaluator.dump
        spans_many_ops = node.phase == Phase.FORWARD and len(dump.get_recomputed_nodes(node.name)) > 3
        count = 0 if node.is_loss else 5 if spans_many_ops else 1
        best_overall = _get_distinct_bugs(sorted(scores, key=lambda score: score.rms_error))[:count]
        best_in_part = _get_distinct_bugs(sorted(scores, key=lambda s: s.geometric_error))[: min(count, 2)]
        for first in dict.fromkeys([*best_overall[:1], *best_in_part, *best_overall]):
            extended = self._extend_greedily(add_bug(base, first), MAX_COMBINED_BUGS - 1)
            yield [self._drop_redundant_bugs(base, hypothesis) for hypothesis in extended]

    def _extend_greedily(self, base: Hypothesis, max_bug_count: int) -> list[Hypothesis]:
        """Add to `base` the bug that reduces the error most, up to `max_bug_count` times.

        Return the resulting hypotheses that explain the mismatch, or [] if there are none.
        """
        if not max_bug_count or not self._try_spend(base, 100, MAX_BATCH_COST):  # about 100 bugs are ranked
            return []
        evaluator = replace(self.evaluator, comparison=self.evaluator.compare(base))
        search = replace(self, evaluator=evaluator, budget=Budget(MAX_BATCH_COST))
        bugs = next(search._batch_common_bugs(base), [])
        if evaluator.node.phase == Phase.FORWARD:
            bugs += self._filter_applicable(loading.list_global_loading_bugs(evaluator.variant))
        scores = evaluator.rank_bugs(base, bugs)
        if hypotheses := evaluator.confirm_best(base, scores):
            return hypotheses
        if scores and scores[0].rms_error < MAX_GREEDY_REMAINING * evaluator.compute_rms_error(base):
            return self._extend_greedily(add_bug(base, scores[0].bug), max_bug_count - 1)
        return []

    def _drop_redundant_bugs(self, base: Hypothesis, hypothesis: Hypothesis) -> Hypothesis:
        """Return `hypothesis` without each new bug whose removal hardly increases the error."""
        evaluator = self.evaluator
        for bug in [bug for bug in hypothesis if bug not in base]:
            smaller = remove_bug(hypothesis, bug)
            error_without, error_with = map(evaluator.compute_rms_error, (smaller, hypothesis))
            if error_without * evaluator.max_remaining <= error_with:
                hypothesis = smaller
        return hypothesis


def _get_distinct_bugs(scores: list[CandidateScore]) -> list[Bug]:
    """Return the first variant of each bug in `scores`, and only the first of bugs with the same effect."""
    first: dict[tuple[str, str], Bug] = {}
    for _, equivalent in itertools.groupby(scores, lambda score: score[:2]):
        bug = next(equivalent).bug
        first.setdefault(bug.key, bug)
    return list(first.values())
