"""The decoding loops: greedy or sampled, and beam search. Each is a generator that yields after every token.

A draft is a prediction of the next tokens from earlier n-grams, for speculative decoding.
A root is the sequence of one prompt, from which its beams start.
A token's score is its logit (in beam search, its log-probability) after penalties, bans and processors.
A beam's score is the sum of its tokens' scores.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from npgpt2.core import Array
from npgpt2.generation.prompt_lookup import NgramDrafter
from npgpt2.generation.runner import MAX_DEVICE_STEPS, ModelRunner
from npgpt2.generation.sampling import find_beam_candidates, select_tokens, validate_scores
from npgpt2.generation.sequence import SequenceState

GPU_DRAFT_LENGTH = 7  # with the last token, the most rows that the GEMV kernel takes


def decode_tokens(
    runner: ModelRunner, sequences: list[SequenceState], may_decode_ahead: bool
) -> Iterator[None]:
    """Append tokens to `sequences` in place, greedily or by sampling, until all have finished.

    With `may_decode_ahead`, a GPU may run several decode steps before the host reads their tokens.
    """
    config, drafter = runner.config, NgramDrafter()
    steps: Iterable[Array] = [select_tokens(runner.prefill(sequences), sequences, config, runner.kernels)]
    while True:
        for tokens, logprobs, _ in steps:
            for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
                if not sequence.finish_reason:
                    sequence.append(int(token), logprob)
            yield
        if not (sequences := _remove_finished(sequences)):
            return
        free_count, first = min(map(runner.count_free_positions, sequences)), sequences[0]
        selects_on_device = runner.graphs and not config.processes_logits(len(first.ids))
        may_draft = config.lookahead and len(sequences) == 1 and not runner.has_hooks
        draft = []
        if may_draft and not (selects_on_device and config.is_sampling):
            known_count = len(drafter.tokens)
            drafter.extend(first.prompt[known_count:] + first.ids[max(0, known_count - len(first.prompt)) :])
            if runner.graphs:  # each draft length needs its own CUDA graph
                draft = drafter.draft_tokens(GPU_DRAFT_LENGTH, min(free_count, GPU_DRAFT_LENGTH))
            else:
                draft = drafter.draft_tokens(1, free_count)
        if selects_on_device and not draft:
            # Steps after the end of a text are wasted, so their number grows with the text.
            step_count = max(8, len(first.ids) // 2) if may_decode_ahead else 1
            steps = runner.decode_on_device(sequences, min(step_count, free_count + 1, MAX_DEVICE_STEPS))
        else:
            steps = _verify_draft(runner, sequences, draft)


def _remove_finished(sequences: list[SequenceState]) -> list[SequenceState]:
    """Return the unfinished sequences. The last ones fill the gaps, so the rest keep their KV cache rows."""
    unfinished = [sequence for sequence in sequences if not sequence.finish_reason]
    return [unfinished.pop() if s.finish_reason else s for s in sequences[: len(unfinished)]]


def _verify_draft(runner: ModelRunner, sequences: list[SequenceState], draft: list[int]) -> Iterator[Array]:
    """Run one forward pass on each sequence's last token and `draft`, the predicted next tokens, if any.

    Yield each position's [3, B] (token, log-probability, score), and stop after the first token that
    differs from `draft`. The caller must append each token to its sequence before it resumes the iterator.
    """
    config, kernels, selections = runner.config, runner.kernels, None
    logits = runner.step(sequences, [[sequence.ids[-1], *draft] for sequence in sequences])
    is_argmax = not (config.is_sampling or config.processes_logits(len(sequences[0].ids)))
    if draft and kernels and is_argmax:  # one launch selects at every position
        selections = select_tokens(logits[0], sequences * (len(draft) + 1), config, kernels)
    for index, expected in enumerate([*draft, None]):
        if selections is None:
            yield select_tokens(logits[:, index], sequences, config, kernels)
        else:
            yield selections[:, index, None]
        if sequences[0].finish_reason or sequences[0].ids[-1] != expected:
            return


def search_beams(runner: ModelRunner, roots: list[SequenceState]) -> Iterator[None]:
    """Run transformers' default beam search from each of `roots`, and store the results in its `beams`."""
    searches, beams, logits = list(map(_BeamSearch, roots)), roots, runner.prefill(roots)
    while True:
        candidates = find_beam_candidates(logits, beams, runner.config, runner.kernels)
        for search in searches:
            count = len(search.running)
            search.advance(candidates[:, :count])
            candidates = candidates[:, count:]
        yield
        if not (searches := [search for search in searches if search.running]):
            return
        beams = [beam for search in searches for _, beam in search.running]
        logits = runner.step(beams, [beam.ids[-1:] for beam in beams])[:, 0]


class _BeamSearch:
    """One prompt's beams, with their scores. Finished ones are ranked by score / length ** length_penalty."""

    def __init__(self, root: SequenceState) -> None:
        self.root, self.running = root, [(0.0, root)]
        self.finished: list[tuple[float, SequenceState]] = []

    def advance(self, candidates: Array) -> None:
        """Extend the running beams with the best `candidates` [3, beams, k]: tokens, logprobs and scores."""
        (tokens, logprobs, scores), beam_count = candidates, self.root.config.num_beams
        validate_scores(logprobs, scores.max())
        totals = scores + np.array([total for total, _ in self.running])[:, None]
        divisor = (len(self.running[0][1].ids) + 1) ** float(self.root.config.length_penalty)
        parents, self.running = self.running, []
        for rank, flat_index in enumerate(np.argsort(-totals, axis=None, kind="stable").tolist()):
            index = divmod(flat_index, totals.shape[1])
            if len(self.running) == beam_count or totals[index] == -math.inf:
                break
            child = parents[index[0]][1].fork(int(tokens[index]), float(logprobs[index]))
            if not child.finish_reason:
                self.running.append((totals[index], child))
            elif rank < beam_count:
                self.finished.append((totals[index] / divisor, child))
        self.finished = sorted(self.finished, key=lambda beam: -beam[0])[:beam_count]
        min_score = self.finished[-1][0] if len(self.finished) == beam_count else -math.inf
        if not self.running or self.running[0][0] / divisor <= min_score:  # no beam can improve the result
            self.running, self.root.beams = [], [beam for _, beam in self.finished]
