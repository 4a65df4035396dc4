"""Bugs in the KV cache of a torch module, when it is fed one sequence in several calls.

A `Rewrite` is a function that injects a bug into the reference model, and a `Hypothesis` is a tuple of bugs
that act together. `lengths` has the token count of each call.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, ops
from npgpt2.crosscheck.bugs.padding import INDICES, set_allowed_keys, set_positions
from npgpt2.crosscheck.rewrites import Bug, Hypothesis, Op, Rewrite, compose, wrap_op

ATTENTION_FIX = "a query attends to every cached key, and to the new ones up to its own"
POSITION_FIX = "the first new token's position is the number of cached tokens"
CACHE_BUGS = {
    "first key only": f"the causal mask is aligned to the first key, as by is_causal=True: {ATTENTION_FIX}",
    "chunk mask": f"there is no mask inside a chunk of several tokens: {ATTENTION_FIX}",
    "mask off by one": f"a query does not attend to its own key: {ATTENTION_FIX}",
    "cache ignored": f"the cached keys and values are not used: {ATTENTION_FIX}",
    "cache swapped": "the cached keys are used as values, and the values as keys: keep one order",
    "cache order": "new keys or values are put before the cached ones: append both",
    "cache not extended": "only one call's keys and values are kept: return the cached ones followed by the "
    "new ones. If the caller is meant to join them, test that with forward=",
    "positions stuck": f"positions restart at 0: {POSITION_FIX}",
    "position shift": f"positions are off by one: {POSITION_FIX}",
    "wrong cache length": f"positions start at a constant, such as the size of another axis: {POSITION_FIX}",
}


def list_cache_hypotheses(config: Config, lengths: Sequence[int]) -> list[Hypothesis]:
    """Return each KV cache bug alone, then each attention bug combined with positions that restart at 0."""
    query, key = INDICES, INDICES[:, None]
    bounds, call = np.cumsum([0, 0, *lengths]), np.repeat(range(len(lengths)), lengths)
    previous_start, start, end = bounds[call], bounds[call + 1], bounds[call + 2]  # of each query's call
    is_decoding, is_causal, is_top_left = start > 0, key <= query, key <= query - start

    def start_at(position: Array | int) -> Rewrite:
        return set_positions(query + is_decoding * (position - start))

    def attend_to(is_allowed: Array) -> Rewrite:
        return set_allowed_keys((is_allowed & (key < end)).T)

    oldest = attend_to(is_causal & ((key < lengths[0]) | (key >= start)))
    latest = attend_to(is_causal & (key >= previous_start))
    with_positions = compose(oldest, start_at(lengths[0])), compose(latest, start_at(start - previous_start))
    sizes = {1, 2, lengths[0], config.n_layer, config.n_head, config.head_dim}
    rewrites = {
        "first key only": [attend_to(is_top_left), attend_to(is_top_left | (end - start == 1))],
        "chunk mask": [attend_to(is_causal | is_decoding), attend_to(key < end)],
        "mask off by one": [attend_to(key <= query - is_decoding)],
        "cache ignored": [attend_to(is_causal & (key >= start))],
        "cache swapped": [_simulate_cache(lengths, lambda past, new: np.concatenate([past[::-1], new], 2))],
        "cache order": [_simulate_cache(lengths, partial(_prepend_cache, x)) for x in ([0, 1], [0], [1])],
        "cache not extended": [oldest, latest, *with_positions],
        "positions stuck": [start_at(0)],
        "position shift": [start_at(start + 1), start_at(start - 1)],
        "wrong cache length": list(map(start_at, sizes)),
    }
    messages = {name: f"With a KV cache, {description}." for name, description in CACHE_BUGS.items()}
    bugs = [Bug(name, "", messages[name], rewrite) for name in rewrites for rewrite in rewrites[name]]
    stuck = [bug.name for bug in bugs].index("positions stuck")
    return [*zip(bugs), *((bugs[stuck], bug) for bug in bugs[:stuck])]


def _prepend_cache(kv_indices: list[int], past: Array, new: Array) -> Array:
    """Return `past` joined with `new`, but with `new` first at `kv_indices` (0 is keys, 1 is values)."""
    joined = np.concatenate([past, new], axis=2)
    joined[kv_indices] = np.roll(joined[kv_indices], new.shape[2], axis=2)
    return joined


def _simulate_cache(lengths: Sequence[int], join: Callable[[Array, Array], Array]) -> Rewrite:
    """Return a rewrite that computes attention one call at a time, with a KV cache [2, B, T, H, D].

    `join(cache, new)` returns the cache after a call whose keys and values are `new`.
    """

    def attention(op: Op, q: Array, k: Array, v: Array, positions: Array, scale: float, hook: Op) -> Array:
        op(q, k, v, positions, scale, hook)  # the hook still expects the scores and the pattern
        kv, outputs = np.stack([k, v]), []
        cache = kv[:, :, :0]
        for indices in np.split(positions, np.cumsum(lengths)[:-1]):
            cache = join(cache, kv[:, :, indices])
            outputs.append(ops.attention(q[:, indices], cache[0], cache[1], indices, scale))
        return np.concatenate(outputs, axis=1)

    return wrap_op("attention", attention)
