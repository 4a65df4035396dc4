"""Causal attention on the CPU, computed in tiles of queries, which skip their masked keys.

The pattern is the softmax of the scores. `tap` runs the hooks, which read or replace named activations.
Shapes: B batch, T queries, S keys, H heads, D head size.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npgpt2.core import Array, Tap, identity_hook, ops, ops_backward
from npgpt2.kernels import threads
from npgpt2.kernels.cpu.matmul import VECTOR_SIZE, align_operand, has_small_gemm, matmul
from npgpt2.kernels.cpu.rowwise import sum_rows
from npgpt2.kernels.threads import CHUNK_ELEMENTS, split_range
from npgpt2.runtime.hooks import DropoutMask, get_hook
from npgpt2.runtime.memory import empty

QUERY_TILE = 64
GROUP_SCORES = 3 * CHUNK_ELEMENTS // 4  # scores in one tile of a group
MAX_SAFE_SUM = 1e15  # sums of exp(score) between this and its inverse lose nothing to float32's range

Group: TypeAlias = tuple[slice, slice]  # the ranges of sequences and of heads in one task


class Tile(NamedTuple):
    """A range of queries, and the keys that they attend to."""

    tokens: slice
    key_count: int  # keys that any of its queries attends to
    mask: Array | None  # 0 or minus infinity, for the trailing keys, which not every query attends to


def attention(
    q: Array, k: Array, v: Array, positions: Array, scale: float, tap: Tap = identity_hook
) -> Array:
    """Return causal attention's output, shaped like q [..., T, H, D], computed in tiles of queries.

    A query attends to the keys [..., S, H, D] up to its entry in `positions`. `scale` multiplies the scores.
    All scores are held at once only if `tap` hooks them or the pattern, other than with a `DropoutMask`.
    """
    dropout = get_hook(tap, "attn.pattern")
    if get_hook(tap, "attn.scores") or not isinstance(dropout, DropoutMask | None):
        return ops.attention(q, k, v, positions, scale, tap)
    if q.shape[-3] == 1 and not dropout:
        return _attend_one_query(q, k, v, positions, scale)
    z = empty(q.shape, q.dtype)
    queries, keys, values, out = map(_view_heads_first, (q, k, v, z))

    def attend(task: tuple[Group, list[Tile]]) -> None:
        group, tiles = task
        scaled = queries[group] * scale
        keys_t, group_values = _align_operands(tiles, keys[group].mT, values[group])
        scratch = _allocate_scratch(scaled, tiles)
        for tile in tiles:
            weights, totals = _compute_exp_scores(scaled, keys_t, tile, scratch)
            weights = _slice_dropout(dropout, group, tile)(weights)
            weighted = matmul(weights, group_values[:, :, : tile.key_count])
            np.divide(weighted, totals, out=out[group][:, :, tile.tokens])

    threads.parallel_map(attend, _split_tasks(queries, keys, positions.reshape(-1, q.shape[-3])))
    return z


def attention_backward(
    d_z: Array,
    q: Array,
    k: Array,
    v: Array,
    scores: Array,
    pattern: Array,
    scale: float,
    tap: Tap = identity_hook,
) -> tuple[Array, ...]:
    """Return the gradients of q, k and v, given the gradient `d_z` of attention's output.

    `scores` and `pattern` are from the forward pass. If `scores` is None, both are recomputed tile by tile.
    """
    if scores is not None:
        return ops_backward.attention_backward(d_z, q, k, v, scores, pattern, scale, tap)
    dropout, results = get_hook(tap, "attn.pattern"), tuple(empty(q.shape, q.dtype) for _ in "qkv")
    assert isinstance(dropout, DropoutMask | None)
    d_out, queries, keys, values, d_q, d_k, d_v = map(_view_heads_first, (d_z, q, k, v, *results))

    def backpropagate(task: tuple[Group, list[Tile]]) -> None:
        group, tiles = task
        scaled, group_keys = _align_operands(tiles, queries[group] * scale, keys[group])
        keys_t, values_t = _align_operands(tiles, group_keys.mT, values[group].mT)
        scratch, d_scratch = _allocate_scratch(scaled, tiles), _allocate_scratch(scaled, tiles)
        d_keys, d_values = np.zeros((2, *scaled.shape), q.dtype)
        for tile in tiles:
            query_index, key_index = np.s_[:, :, tile.tokens], np.s_[:, :, : tile.key_count]
            apply_dropout = _slice_dropout(dropout, group, tile)
            weights, totals = _compute_exp_scores(scaled, keys_t, tile, scratch)
            d = d_out[group][query_index] / totals  # which avoids dividing the weights
            d_values[key_index] += matmul(apply_dropout(weights).mT, d, d_scratch)
            d_scores = apply_dropout(matmul(d, values_t[..., : tile.key_count], d_scratch))
            d_scores -= np.vecdot(d_scores, weights)[..., None] / totals
            d_scores *= weights
            np.multiply(matmul(d_scores, group_keys[key_index]), scale, out=d_q[group][query_index])
            d_keys[key_index] += matmul(d_scores.mT, scaled[query_index], scratch)  # overwrites the weights
        d_k[group], d_v[group] = d_keys, d_values

    threads.parallel_map(backpropagate, _split_tasks(queries, keys, np.arange(q.shape[-3])[None]))
    return results


def _attend_one_query(q: Array, k: Array, v: Array, positions: Array, scale: float) -> Array:
    """Return `attention` for T = 1, in few NumPy calls. No matmul is large enough for BLAS's threads."""
    queries, keys, values = map(_view_heads_first, (q * scale, k, v))
    B, last = len(queries), positions.ravel().tolist()

    def attend(rows: slice) -> Array:
        row_positions = last if len(last) == 1 else last[rows]
        key_count = max(row_positions) + 1
        scores = queries[rows] @ keys[rows, :, :key_count].mT
        if min(row_positions) + 1 < key_count:
            scores += _make_mask(tuple(zip(row_positions)), scores.shape[3], scores.dtype)
        scores -= np.maximum.reduce(scores, 3, keepdims=True)
        np.exp(scores, out=scores)
        return scores @ values[rows, :, :key_count] / np.add.reduce(scores, 3, keepdims=True)

    if B == 1 or keys.size < CHUNK_ELEMENTS:
        return attend(slice(None)).reshape(q.shape)
    parts = threads.parallel_map(attend, split_range(B, threads.get_thread_count()))
    return np.concatenate(parts).reshape(q.shape)


def _compute_exp_scores(queries: Array, keys_t: Array, tile: Tile, scratch: Array) -> tuple[Array, Array]:
    """Return exp(scores) for `tile`, and its row sums: the softmax's numerator and denominator.

    `queries` are already scaled, `keys_t` is [B, H, D, S], and the numerator is written to `scratch`.
    Subtracting each row's maximum costs two passes, so it is done only if a sum is outside the safe range.
    """
    for subtracts_maximum in (False, True):
        scores = matmul(queries[:, :, tile.tokens], keys_t[..., : tile.key_count], scratch)
        if tile.mask is not None:
            scores[..., -tile.mask.shape[-1] :] += tile.mask
        if subtracts_maximum:
            scores -= scores.max(axis=3, keepdims=True)
        with np.errstate(over="ignore"):
            totals = sum_rows(np.exp(scores, out=scores))
        if 1 / MAX_SAFE_SUM < totals.min() <= totals.max() < MAX_SAFE_SUM:
            break
    return scores, totals


def _split_tasks(queries: Array, keys: Array, positions: Array) -> list[tuple[Group, list[Tile]]]:
    """Split attention into parallel tasks, each a group and its tiles, sized to fit a core's cache."""
    (B, H, T, D), S = queries.shape, keys.shape[2]
    work = B * H * S * (T + D)
    worker_count = max(1, min(threads.get_thread_count(), 4 * work // CHUNK_ELEMENTS))
    count = worker_count * math.ceil(B * H * S * min(T, QUERY_TILE) / (worker_count * GROUP_SCORES))
    parts = split_range(T, math.ceil(T / QUERY_TILE), VECTOR_SIZE)
    tasks: list[tuple[Group, list[Tile]]] = []
    for rows in split_range(B, count):
        local_positions = positions if len(positions) == 1 else positions[rows]
        tiles = [_make_tile(local_positions, tokens, S, keys.dtype) for tokens in parts]
        tasks += zip(itertools.product([rows], split_range(H, count // B)), itertools.repeat(tiles))
    return tasks


def _make_tile(positions: Array, tokens: slice, max_key_count: int, dtype: np.dtype[Any]) -> Tile:
    """Return the tile of the queries `tokens`, given the `positions` [B, T] of all queries."""
    positions = positions[:, tokens]
    first, key_count = int(positions.min()), min(int(positions.max()) + 1, max_key_count)
    if first + 1 >= key_count:
        return Tile(tokens, key_count, None)
    offsets = tuple(map(tuple, (positions - first).tolist()))
    return Tile(tokens, key_count, _make_mask(offsets, key_count - first, dtype))


@functools.lru_cache(32)  # most tiles and all layers share one mask
def _make_mask(positions: tuple[tuple[int, ...], ...], key_count: int, dtype: np.dtype[Any]) -> Array:
    """Return the additive causal mask [B, 1, T, key_count] for queries at `positions` [B, T]."""
    is_masked = np.arange(key_count) > np.array(positions)[:, None, :, None]
    return np.where(is_masked, -math.inf, 0).astype(dtype)


def _align_operands(tiles: list[Tile], *operands: Array) -> tuple[Array, ...]:
    """Return `operands`, as aligned copies for the small GEMM (see matmul.py) if several tiles read them."""
    is_worthwhile = len(tiles) > 1 and has_small_gemm()
    return tuple(map(align_operand, operands)) if is_worthwhile else operands


def _allocate_scratch(queries: Array, tiles: list[Tile]) -> Array:
    """Return a flat buffer large enough for any tile's scores, or for the keys that it attends to."""
    B, H, T, D = queries.shape
    return empty((B * H * max(D, min(T, QUERY_TILE)) * max(tile.key_count for tile in tiles),), queries.dtype)


def _view_heads_first(x: Array) -> Array:
    """Return [T, H, D] or [B, T, H, D] as a view [B, H, T, D]."""
    return (x if x.ndim == 4 else x[None]).swapaxes(1, 2)


def _slice_dropout(mask: DropoutMask | None, group: Group, tile: Tile) -> Callable[[Array], Array]:
    """Return a function that applies the part of `mask` for one tile."""
    if mask is None:
        return lambda weights: weights
    return DropoutMask(mask.bits.reshape(-1, *mask.bits.shape[-3:])[(*group, tile.tokens)], mask.scale)
