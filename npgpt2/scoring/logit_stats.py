"""Compute statistics of the logits, such as log-probabilities and ranks, from the final hidden states.

The logits are reduced one tile (a slice of the vocabulary) at a time, and never stored in full.
"""

import math
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.core.params import get_head_weight
from npgpt2.engine import Engine
from npgpt2.errors import NumericalError
from npgpt2.kernels.threads import parallel_map, split_range
from npgpt2.runtime.devices import to_host, upcast_to_float32
from npgpt2.runtime.hooks import materialize
from npgpt2.runtime.memory import empty

MIN_LOGIT = -1e30  # stands for a logit of minus infinity, from which nothing can be subtracted
MAX_LOGITS = 1 << 26  # in a tile
LOGPROB, IS_TOP, RANK, ENTROPY, GROUPS = range(5)  # the rows of the result


class ScoringOptions(NamedTuple):
    """Which optional statistics to compute."""

    ranks: bool = False
    entropies: bool = False
    groups: Array | None = None  # [G, V] of 0 and 1: sets of tokens whose total probability is requested

    @property
    def row_count(self) -> int:
        """The number of rows in a result."""
        if self.groups is not None:
            return GROUPS + len(self.groups)
        return ENTROPY + 1 if self.entropies else RANK + 1 if self.ranks else IS_TOP + 1


def compute_logit_stats(
    engine: Engine,
    hidden: Array,
    targets: Array,
    options: ScoringOptions,
    patched_logits: Array | None = None,
) -> Array:
    """Return statistics of `targets` [N] after `hidden` [N, C], as a host array [options.row_count, N].

    The rows are the target's log-probability, whether it is the argmax, its rank, the entropy, and each
    group's log-probability; one that `options` does not request is absent or meaningless. `patched_logits`
    [N, V], if given, are the logits after a user's modification, and replace those computed from `hidden`.
    """
    xp, N, V = engine.xp, len(hidden), engine.vocab_size
    weight, targets, rows = get_head_weight(engine.params), xp.asarray(targets), xp.arange(N)
    if engine.is_on_host:
        target_logits = np.einsum("nc,nc->n", hidden, weight[targets])
    else:  # CuPy's einsum would ask cuBLAS for N matmuls
        target_logits = (upcast_to_float32(hidden) * weight[targets]).sum(axis=1)
    target_logits = target_logits if patched_logits is None else patched_logits[rows, targets]
    uses_thread_pool = engine.is_on_host and N > 128  # for fewer rows, the optimized matmul is faster
    multiply = _multiply_in_worker if uses_thread_pool else engine.ops.linear

    def reduce_tile(tile: slice) -> Array:
        """Return the partial statistics [rows, N] of one tile, in the row order of the result.

        With s = logits - max, the rows are sum(exp(s)), max, the count above the target, sum(s exp(s)), and
        each group's sum(exp(s)).
        """
        if patched_logits is not None:
            logits = patched_logits[:, tile].clip(MIN_LOGIT, None)
        else:
            logits = multiply(hidden, weight[tile])
            # Use the same value for the target's logit, or rounding could rank it above itself.
            target_index = rows, (targets - tile.start).clip(0, logits.shape[1] - 1)
            has_target = (targets >= tile.start) & (targets < tile.stop)
            logits[target_index] = xp.where(has_target, target_logits, logits[target_index])
        out = xp.zeros((max(options.row_count, GROUPS), N), np.float64)
        out[IS_TOP] = maxima = logits.max(axis=1)
        if options.ranks:
            out[RANK] = (logits > target_logits[:, None]).sum(axis=1, dtype=np.int32)
        logits -= maxima[:, None]
        weights = xp.exp(logits) if options.entropies else xp.exp(logits, out=logits)
        out[LOGPROB] = xp.einsum("nv->n", weights)
        if options.entropies:
            out[ENTROPY] = xp.einsum("nv,nv->n", weights, logits)
        if options.groups is not None:
            out[GROUPS:] = (weights @ options.groups[:, tile].T).T
        return out

    def reduce_tile_fused(tile: slice) -> Array:
        """Return what `reduce_tile` does, computed by one CUDA kernel."""
        assert engine.kernels
        logits = materialize(multiply(hidden, weight[tile]))
        weights: Array = None if options.groups is None else xp.empty(logits.shape, logits.dtype)
        out = engine.kernels.compute_logit_stats(logits, targets, target_logits, tile.start, weights)
        return out if options.groups is None else xp.concatenate([out, options.groups[:, tile] @ weights.T])

    if engine.is_on_host:
        tile_count = 2 * math.ceil(N * V / (1 << 22)) if uses_thread_pool else N * V // MAX_LOGITS
        tiles = split_range(V, tile_count, 16)
    else:  # multiples of 128 suit tensor cores
        logit_count = engine.get_max_count_on_gpu(MAX_LOGITS, 3 * engine.activation_itemsize)
        width = max(1, logit_count // N // 128) * 128
        tiles = [slice(start, min(start + width, V)) for start in range(0, V, width)]
    reduce = reduce_tile_fused if engine.kernels and patched_logits is None else reduce_tile
    parts = xp.stack(parallel_map(reduce, tiles) if uses_thread_pool else list(map(reduce, tiles)), axis=1)

    maxima = parts[IS_TOP].max(axis=0)
    offsets = parts[IS_TOP] - maxima  # [tiles, N]
    total = (xp.exp(offsets) * parts[LOGPROB]).sum(axis=0)
    share = xp.exp(offsets) / total  # turns a tile's sums into probabilities
    results = [
        target_logits - maxima - xp.log(total),
        target_logits >= maxima,
        1 + parts[RANK].sum(axis=0),
        xp.log(total) - (share * (parts[ENTROPY] + offsets * parts[LOGPROB])).sum(axis=0),
        *xp.log((share * parts[GROUPS:]).sum(axis=1)),
    ]
    result = to_host(xp.stack(results[: options.row_count]))
    if np.isnan(result[LOGPROB]).any() or (patched_logits is None and np.isinf(result[LOGPROB]).any()):
        raise NumericalError
    return result


def _multiply_in_worker(hidden: Array, weight: Array) -> Array:
    """Return hidden @ weight.T. It is called in `parallel_map`, which limits BLAS to one thread."""
    return np.matmul(hidden, weight.T, out=empty((len(hidden), len(weight)), hidden.dtype))
