"""Attention and the KV cache, on the CUDA kernels of cache.cu and attention.cu.

Axes: B sequences, T queries, S keys, H heads, D the head size, and N the tokens of all sequences together.
The pattern is the softmax of the scores. `tap` is a hook: (name, activation) -> the activation to use.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from npgpt2.core import Array, Tap, identity_hook
from npgpt2.core.cache import Cache
from npgpt2.kernels.cuda import cupy_ops
from npgpt2.kernels.cuda.launcher import Kernel, get_thread_count
from npgpt2.runtime.hooks import Deferred, materialize, reads_attention_pattern

TILE = 64  # the queries, and the columns of a head, that one thread block computes
MANY_BLOCKS = 256  # from this grid size on, small blocks of decode_attention fill a GPU


@dataclass
class DeferredCacheWrite(Deferred):
    """A layer's cached keys or values [B, S, H, D], and new ones [B, T, H, D] that are not yet stored."""

    cached: Array
    new: Array
    positions: Array

    def compute(self) -> Array:
        """Write `new` into `cached` at `positions`, and return `cached`."""
        self.cached[cupy.arange(len(self.new))[:, None], self.positions] = self.new
        return self.cached


class DecodingCache(Cache):
    """A KV cache that defers writes to the attention kernel. Each row's positions must be consecutive."""

    def update(self, layer: int, cache_position: Array, k: Array, v: Array) -> tuple[Array, Array]:
        """Return a `DeferredCacheWrite` for `k` and one for `v`. Nothing is stored yet."""
        both = self.kv[layer].swapaxes(2, 3)
        return DeferredCacheWrite(both[0], k, cache_position), DeferredCacheWrite(both[1], v, cache_position)


class Attention:
    """The ops of attention, for weights of `dtype`."""

    def __init__(self, kernels: dict[str, Kernel], dtype: np.dtype[Any]) -> None:
        self.kernels, self.dtype = kernels, dtype

    def attend(
        self, q: Array, k: Array, v: Array, positions: Array, scale: float, tap: Tap = identity_hook
    ) -> Array:
        """Return the causal attention of `q` over `k` and `v`, shaped like `q`: [T, H, D] or [B, T, H, D].

        `positions` must start at 0, unless `k` and `v` come from `DecodingCache.update`. In that case, this
        also writes the new keys and values to the cache.
        """
        T, H, D = q.shape[-3:]
        is_decoding = isinstance(k, DeferredCacheWrite)
        if reads_attention_pattern(tap):
            softmax = self.masked_softmax if self.dtype == np.float32 else cupy_ops.masked_softmax
            return cupy_ops.attention(q, materialize(k), materialize(v), positions, scale, tap, softmax)
        if not is_decoding:
            attend = self._bind_tile_table(*_make_batch_tile_table(q.size // (T * H * D), T))
            return attend(*(x.reshape(-1, H, D) for x in (q, k, v)), scale).reshape(q.shape)
        z, grid = cupy.ndarray(q.shape, self.dtype), (q.size // D, math.ceil(D / TILE))
        thread_count = 128 if grid[0] >= MANY_BLOCKS else get_thread_count(2 * k.cached.shape[1], 512)
        arguments = z, k.cached, v.cached, q, k.new, v.new, positions, T, H, D // 4, scale
        self.kernels["decode_attention"](grid, thread_count, *arguments)
        return z

    def make_packed_attention(
        self, indices: Sequence[Array], query_counts: Sequence[int]
    ) -> Callable[..., Array]:
        """Return attention for sequences of any lengths, as a function of q, k, v [N, H, D] and the scale.

        The tokens of sequence i are the rows `indices[i]`. Only the last `query_counts[i]` of them are
        queries, and those rows must be consecutive.
        """
        return self._bind_tile_table(*_make_tile_table(indices, query_counts))

    def wrap_cache(self, kv: Array) -> Cache:
        """Return a cache over `kv` whose writes `attend` performs."""
        return DecodingCache(kv, None)

    def write_cache(self, cache: Array, slot_mapping: Array, k: Array, v: Array) -> None:
        """Store k and v [N, H, D] in one layer's `cache` [2, B, H, S, D].

        `slot_mapping` is [3, tokens]: each token's cache row, its position there, and its index in k and v.
        """
        both, (H, D) = cache.swapaxes(2, 3), k.shape[-2:]
        arguments = both[0], both[1], k, v, slot_mapping, H, D // 4
        self.kernels["write_cache"](slot_mapping.shape[1], get_thread_count(H * D // 4, 256), *arguments)

    def masked_softmax(self, scores: Array, positions: Array, scale: float) -> Array:
        """Replace `scores` [B, H, T, S] by the softmax of `scores * scale`, in place, and return it.

        Each query sees only the keys up to its index in `positions`.
        """
        H, T, S = scores.shape[-3:]
        arguments = scores, positions, H, T, S, scale
        self.kernels["masked_softmax"](scores.size // S, get_thread_count(S // 4, 256), *arguments)
        return scores

    def softmax_backward(self, d_pattern: Array, pattern: Array) -> Array:
        """Overwrite `d_pattern` with the gradient of the scores, and return it."""
        S = pattern.shape[-1]
        self.kernels["softmax_backward"](
            pattern.size // S, get_thread_count(S // 4, 256), d_pattern, pattern, S
        )
        return d_pattern

    def _bind_tile_table(self, table: Array, tile_count: int) -> Callable[..., Array]:
        """Copy `table` to the GPU, and return a function of (q, k, v, scale) that runs flash attention on it.

        `table` holds 4 integers for each of `tile_count` query tiles, then all token indices.
        """
        table = cupy.asarray(table)
        query_tiles, indices = table[: 4 * tile_count], table[4 * tile_count :]

        def attend(q: Array, k: Array, v: Array, scale: float) -> Array:
            z, (H, D) = cupy.ndarray(q.shape, self.dtype), q.shape[-2:]
            arguments = z, q, k, v, query_tiles, indices, H, D // 4, scale
            self.kernels["flash_attention"]((tile_count * H, math.ceil(D / TILE)), 128, *arguments)
            return z

        return attend


def _make_tile_table(indices: Sequence[Array], query_counts: Sequence[int]) -> tuple[Array, int]:
    """Split each sequence's queries into tiles. Return the tiles and `indices` in one array, and their count.

    Sequence i has its tokens at `indices[i]`, and its last `query_counts[i]` are queries. A tile is 4
    integers: its first query's index, its query count, its first position, and its sequence's offset in
    the concatenated `indices`.
    """
    tiles, offset = [], 0
    for token_indices, query_count in zip(indices, query_counts, strict=True):
        length = len(token_indices)
        for position in range(length - query_count, length, TILE):
            tiles.append((token_indices[position], min(TILE, length - position), position, offset))
        offset += length
    tiles.sort(key=lambda tile: -tile[2])  # those with the most keys start first, so that all end together
    return np.concatenate([np.ravel(tiles), *indices], dtype=np.int64), len(tiles)


@functools.lru_cache(1)  # every layer asks for the same
def _make_batch_tile_table(batch_size: int, length: int) -> tuple[Array, int]:
    """Return `_make_tile_table`'s (table, tile count) for `batch_size` sequences of `length` queries each."""
    return _make_tile_table(
        list(np.arange(batch_size * length).reshape(batch_size, length)), [length] * batch_size
    )
