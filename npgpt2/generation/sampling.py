"""Select the next tokens from logits [B, V], on the device that holds them.

Scores are logits (in beam search, log-probabilities) after `process_logits`. Weights are probabilities
scaled so that each row's largest is 1.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from npgpt2.core import Array
from npgpt2.errors import InputError, NumericalError
from npgpt2.generation.config import GenerationConfig, LogitsProcessor
from npgpt2.generation.sequence import SequenceState
from npgpt2.kernels.cpu.rowwise import sum_rows
from npgpt2.kernels.threads import CHUNK_ELEMENTS, parallel_map, split_range
from npgpt2.runtime.devices import get_array_module, is_on_host, to_device_of, to_host
from npgpt2.runtime.memory import empty

if TYPE_CHECKING:
    from npgpt2.kernels.cuda.fused import Kernels


def select_tokens(
    logits: Array, sequences: Sequence[SequenceState], config: GenerationConfig, kernels: "Kernels | None"
) -> Array:
    """Return a host array [3, B]: each next token, its log-probability, and its score after processing."""
    xp, (B, V) = get_array_module(logits), logits.shape
    is_processed = config.processes_logits(len(sequences[0].ids))
    scores = process_logits(logits, sequences, config) if is_processed else logits

    def select_rows(rows: slice) -> Array:
        weights, log_totals = compute_weights(logits[rows])
        if config.is_sampling:
            if is_processed or config.clamped_temperature != 1:
                weights, _ = compute_weights(scores[rows], config.clamped_temperature)
            weights = apply_filters(weights, scores[rows], config)
            tokens = sample_categorical(weights, draw_noise(sequences[rows], V))
        else:
            tokens = scores[rows].argmax(axis=-1)
        index = xp.arange(len(tokens)), tokens
        return xp.stack([tokens, logits[rows][index] - log_totals, scores[rows][index]])

    if kernels:
        sampling_inputs = (
            xp.asarray(make_sampling_inputs(sequences, config, V, B)) if config.is_sampling else None
        )
        results = xp.empty((3, B), np.float32)
        kernels.select_tokens(results, logits, scores if is_processed else None, sampling_inputs)
    elif is_on_host(logits) and logits.size > 2 * CHUNK_ELEMENTS:
        part_count = 2 * math.ceil(logits.size / (8 * CHUNK_ELEMENTS))  # few, since each contends for the GIL
        results = np.concatenate(parallel_map(select_rows, split_range(B, part_count)), axis=1)
    else:
        results = select_rows(slice(None))
    results = to_host(results)
    if is_processed:
        validate_scores(*results[1:])
    return results


def find_beam_candidates(
    logits: Array, beams: Sequence[SequenceState], config: GenerationConfig, kernels: "Kernels | None"
) -> Array:
    """Return a host array [3, B, k]: each beam's top k tokens, their log-probabilities and their scores.

    k is at least twice `num_beams`, if the vocabulary allows. The tokens are not necessarily sorted.
    """
    xp, eos_count = get_array_module(logits), len(beams[0].eos_ids)
    count = min(max(2, 1 + eos_count) * config.num_beams, logits.shape[1])  # enough that do not end the text
    is_processed = config.processes_logits(len(beams[0].ids))
    if kernels and not is_processed:
        return to_host(kernels.find_top_k(logits, None, count))
    logprobs = log_softmax(logits)
    scores = process_logits(logprobs, beams, config) if is_processed else logprobs
    if kernels:
        return to_host(kernels.find_top_k(logits, scores, count))
    if is_on_host(scores):
        tokens = find_top_k_candidates(scores, count)
        order = tokens[np.argpartition(scores[:, tokens], -count, axis=-1)]
    else:
        order = xp.argsort(scores, axis=-1)
    index = xp.arange(len(scores))[:, None], order[:, -count:]
    return to_host(xp.stack([index[1], logprobs[index], scores[index]]))


def validate_scores(logprobs: Array, best_scores: Array) -> None:
    """Raise if the logits were not finite, or if every token of a sequence is banned."""
    if np.isnan(logprobs).any():
        raise NumericalError
    if np.isneginf(best_scores).any():
        raise InputError(
            "no token is left to generate: no_repeat_ngram_size, min_new_tokens, logits_processor or patch "
            "has banned them all"
        )


def compute_weights(logits: Array, temperature: float = 1) -> tuple[Array, Array]:
    """Return the weights [B, V] of softmax(logits / temperature), and logsumexp(logits) [B].

    The logsumexp is valid only if `temperature` is 1. It is NaN where a logit is NaN or infinitely large.
    """
    maxima = logits.max(axis=-1, keepdims=True)
    out = empty(logits.shape, logits.dtype) if is_on_host(logits) else None
    weights = np.subtract(logits, maxima, out=out)
    if temperature != 1:
        weights /= temperature
    np.exp(weights, out=weights)
    return weights, maxima[:, 0] + np.log(weights.sum(axis=-1))


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities of `logits` [B, V]."""
    return logits - compute_weights(logits)[1][:, None]


def apply_filters(weights: Array, scores: Array, config: GenerationConfig) -> Array:
    """Zero the `weights` that top-k (of `scores`), then top-p, then min-p exclude, in place. Return them."""
    if (k := config.top_k) and k < scores.shape[1]:
        weights *= scores >= _sort_largest(scores, k)[:, -1:]
    if (p := config.top_p) and p < 1:
        weights *= weights >= _find_nucleus_thresholds(weights, p)
    if config.min_p:
        weights *= weights >= config.min_p
    return weights


def _find_nucleus_thresholds(weights: Array, top_p: float) -> Array:
    """Return each row's top-p threshold [B, 1]: the weights at or above it just reach `top_p` of the sum."""
    if is_on_host(weights):
        return np.array([[_find_host_threshold(row, top_p)] for row in weights], weights.dtype)
    descending = _sort_largest(weights, weights.shape[1])
    sums_before = descending.cumsum(axis=-1, dtype=np.float64) - descending
    is_kept = sums_before < top_p * weights.sum(axis=-1, keepdims=True)
    return np.where(is_kept, descending, 1).min(axis=-1, keepdims=True)


def _find_host_threshold(weights: Array, top_p: float) -> float:
    """Return the nucleus threshold of one row, sorting only the weights that are large enough to matter."""
    total = float(weights.sum())
    lower_bound = total * (1 - top_p) / len(weights)  # all smaller weights together hold less than 1 - top_p
    for min_weight in (8 * lower_bound, lower_bound):  # the first is usually low enough, and sorts fewer
        descending = np.sort(weights.compress(weights >= min_weight))[::-1]
        last = descending.cumsum(dtype=np.float64).searchsorted(top_p * total)
        if last < len(descending):
            return float(descending[last])
    return lower_bound


def _sort_largest(x: Array, count: int) -> Array:
    """Return the `count` largest values of each row, in descending order."""
    if is_on_host(x):  # CuPy sorts faster than it partitions
        x = np.partition(x[:, find_top_k_candidates(x, count)], -count, axis=-1)[:, -count:]
    return get_array_module(x).sort(x, axis=-1)[:, ::-1][:, :count]


def find_top_k_candidates(x: Array, k: int) -> Array:
    """Return a few column indices of a host array, including each row's `k` largest values and any NaN."""
    B, V = x.shape
    group_count = min(V, max(1024, 8 * k))
    group_maxima = x[:, : V - V % group_count].reshape(B, -1, group_count).max(axis=1)
    lower_bounds = np.partition(group_maxima, -k, axis=-1)[:, -k, None]  # at least k values reach it
    return np.flatnonzero(~(x < lower_bounds).all(axis=0))


def draw_noise(sequences: Sequence[SequenceState], vocab_size: int) -> Array:
    """Return exponential noise for sampling each sequence's next token: [B, 2, ceil(sqrt(vocab_size))].

    It is a host array. [:, 0] selects a group of tokens, and [:, 1] a token in that group.
    """
    side = math.isqrt(vocab_size - 1) + 1
    return np.stack([sequence.rng.standard_exponential((2, side)) for sequence in sequences])


def make_sampling_inputs(
    sequences: Sequence[SequenceState], config: GenerationConfig, vocab_size: int, row_count: int
) -> Array:
    """Return the CUDA sampling kernel's input for one token, with a row for each of `sequences`.

    A row is temperature, top_k, top_p, min_p, and then its noise. The result is padded to `row_count` rows.
    """
    noise = draw_noise(sequences, vocab_size).reshape(len(sequences), -1)
    sampling_inputs = np.ones((row_count, 4 + noise.shape[1]), np.float32)
    top_k = min(config.top_k or vocab_size, vocab_size)
    sampling_inputs[:, :4] = config.clamped_temperature, top_k, config.top_p or 1, config.min_p or 0
    sampling_inputs[: len(noise), 4:] = noise
    return sampling_inputs


def sample_categorical(weights: Array, noise: Array) -> Array:
    """Draw one token for each row, in proportion to the weights: first a group of tokens, then a token in it.

    Each draw is the argmax of weight / noise. Rounding changes that only in a near tie, whereas it moves
    every boundary of a cumulative sum. So the batch and the device rarely change a seed's text.
    """
    xp, (B, V), side = get_array_module(weights), weights.shape, noise.shape[-1]
    noise = xp.asarray(noise)
    groups = (empty if is_on_host(weights) else xp.empty)((B, side * side), weights.dtype)
    groups[:, :V], groups[:, V:] = weights, 0
    groups = groups.reshape(B, side, side)
    totals = sum_rows(groups)[..., 0] if is_on_host(weights) else groups.sum(axis=-1)
    group = (totals / noise[:, 0]).argmax(axis=-1)
    return group * side + (groups[xp.arange(B), group] / noise[:, 1]).argmax(axis=-1)


def process_logits(logits: Array, sequences: Sequence[SequenceState], config: GenerationConfig) -> Array:
    """Return a copy of `logits` after the repetition penalty, token bans and processors, as in transformers.

    The penalty also applies to the tokens of the prompt.
    """
    xp, scores = get_array_module(logits), logits.copy()

    def make_index(tokens_by_row: Iterable[Iterable[int]]) -> tuple[Array, ...]:
        tokens = [np.fromiter(row, int) for row in tokens_by_row]
        pairs = np.stack([np.repeat(np.arange(len(tokens)), list(map(len, tokens))), np.concatenate(tokens)])
        return tuple(xp.asarray(pairs[:, pairs[1] < scores.shape[1]]))  # a prompt may hold padding ids

    if penalty := config.repetition_penalty:
        seen = make_index(sequence.seen_ids for sequence in sequences)
        scores[seen] = xp.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if config.no_repeat_ngram_size:
        scores[make_index(s.ngrams.get(s.ngram_prefix, ()) for s in sequences)] = -math.inf
    if len(sequences[0].ids) < (config.min_new_tokens or 0):
        scores[make_index(sequence.eos_ids for sequence in sequences)] = -math.inf
    processors = config.logits_processor or ()
    for index, processor in enumerate(processors):
        if processors.index(processor) == index:  # as in transformers, one that is listed twice runs once
            scores = _call_processor(processor, f"logits_processor[{index}]", sequences, scores)
    if processors and not to_host(scores.max()) < math.inf and np.isfinite(to_host(logits.max())):
        raise InputError("logits_processor returned NaN or +inf: to force a token, set all others to -inf")
    return scores


def _call_processor(
    processor: LogitsProcessor, name: str, sequences: Sequence[SequenceState], scores: Array
) -> Array:
    """Call a user's processor. Its `input_ids` are a host array [B, T], or a list if the lengths differ."""
    rows = [np.array(sequence.prompt + sequence.ids) for sequence in sequences]
    result = processor(np.stack(rows) if len(set(map(len, rows))) == 1 else rows, scores)
    if getattr(result, "shape", None) != scores.shape:
        actual = getattr(result, "shape", type(result).__name__)
        raise InputError(f"{name} must return scores of shape {scores.shape}, got {actual}")
    return to_device_of(result, scores, scores.dtype)
