"""The model's ops in plain CuPy: the fallback for float64, and whatever the CUDA kernels do not support.

q and the output z are [..., T, H, D], and k and v are [..., S, H, D]: T queries, S keys, H heads of size D.
`positions` [..., T] holds each query's position. The pattern is the softmax of the attention scores.
`tap(name, activation)` runs the forward or backward hooks, including dropout, and returns their result.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from npgpt2.core import Array, Tap, identity_hook, ops, ops_backward
from npgpt2.core.ops_backward import flatten_batch
from npgpt2.kernels.float16 import FLOAT16_OPS
from npgpt2.runtime.devices import get_array_module, upcast_to_float32
from npgpt2.runtime.hooks import DropoutMask, Hook, get_hook

MAX_SCORES = 1 << 25  # attention scores in memory at once


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Return x @ weight.T + bias, in float32 for float16 weights. One 2-D matmul is CuPy's fastest."""
    y = upcast_to_float32(ops.linear(flatten_batch(x).astype(weight.dtype, copy=False), weight))
    if bias is not None:
        y += bias
    return y.reshape(*x.shape[:-1], -1)


def linear_backward(d_y: Array, x: Array | None, weight: Array) -> tuple[Array, Array, Array]:
    """Return (d_x, d_weight, d_bias); the last two are None if `x` is None."""
    d_rows = flatten_batch(d_y)
    d_x = (d_rows @ weight).reshape(*d_y.shape[:-1], -1)
    return (d_x, None, None) if x is None else (d_x, d_rows.T @ flatten_batch(x), sum_over_tokens(d_rows))


def sum_over_tokens(x: Array) -> Array:
    """Sum all axes but the last, as a matmul: CuPy's own reduction of columns is slow."""
    rows = flatten_batch(x)
    return (get_array_module(x).ones((1, len(rows)), x.dtype) @ rows)[0]


def masked_softmax(scores: Array, positions: Array, scale: float) -> Array:
    """Return softmax(scores * scale) for `scores` [..., H, T, S], masking the keys after each query."""
    visible = np.arange(scores.shape[-1], like=scores) <= positions[..., None, :, None]
    return ops.softmax(np.where(visible, scores * scale, -math.inf))


def softmax_backward(d_pattern: Array, pattern: Array) -> Array:
    """Return the gradient at the scores, which overwrites `d_pattern`."""
    d_pattern *= pattern
    d_pattern -= pattern * d_pattern.sum(axis=-1, keepdims=True)
    return d_pattern


def attention(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    scale: float,
    tap: Tap = identity_hook,
    softmax: Callable[..., Array] = masked_softmax,
) -> Array:
    """Return causal attention. Unless a hook reads all the scores, compute a tile of queries at a time.

    `softmax` can be a kernel that replaces `masked_softmax`. It may overwrite its scores.
    """
    dropout = get_hook(tap, "attn.pattern")
    if get_hook(tap, "attn.scores") or not isinstance(dropout, DropoutMask | None):
        return FLOAT16_OPS.attention(q, k, v, positions, scale, tap)
    z = np.empty(q.shape, q.dtype, like=q)
    q, k, v = map(_copy_heads_first, (q, k, v))
    for tokens, queries, keys in _iterate_tiles(q, k):
        pattern = softmax(q[queries] @ k[keys].swapaxes(-2, -1), positions[..., tokens], scale)
        z.swapaxes(-3, -2)[queries] = _slice_dropout(dropout, queries)(pattern) @ v[keys]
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
    softmax: Callable[..., Array] = masked_softmax,
    backward: Callable[..., Array] = softmax_backward,
) -> tuple[Array, ...]:
    """Return d_q, d_k and d_v. If `scores` is None, the pattern is recomputed one tile at a time.

    `softmax` and `backward` can be kernels that replace `masked_softmax` and `softmax_backward`.
    """
    if scores is not None:
        return ops_backward.attention_backward(d_z, q, k, v, scores, pattern, scale, tap)
    dropout = get_hook(tap, "attn.pattern")
    assert isinstance(dropout, DropoutMask | None)
    positions = np.broadcast_to(np.arange(q.shape[-3], like=q), q.shape[:-2])
    d_z, q, k, v = map(_copy_heads_first, (d_z, q, k, v))
    d_q, d_k, d_v = np.zeros((3, *q.shape), q.dtype, like=q)
    for tokens, queries, keys in _iterate_tiles(q, k):
        apply_dropout = _slice_dropout(dropout, queries)
        pattern = softmax(q[queries] @ k[keys].swapaxes(-2, -1), positions[..., tokens], scale)
        d_v[keys] += _multiply_transposed(apply_dropout(pattern), d_z[queries])
        d_scores = backward(apply_dropout(d_z[queries] @ v[keys].swapaxes(-2, -1)), pattern)
        d_q[queries] = d_scores @ k[keys] * scale
        d_k[keys] += _multiply_transposed(d_scores, q[queries]) * scale
    return tuple(d.swapaxes(-3, -2) for d in (d_q, d_k, d_v))


def _copy_heads_first(x: Array) -> Array:
    """Return a contiguous copy of `x` [..., T, H, D] as [..., H, T, D], with float16 upcast to float32."""
    return upcast_to_float32(x).swapaxes(-3, -2).copy(order="C")


def _iterate_tiles(q: Array, k: Array) -> Iterator[tuple[slice, Any, Any]]:
    """Yield each tile's slice of T, and its index into `q` and `k`, which here have the head axis first."""
    T, S = q.shape[-2], k.shape[-2]
    step = max(1, MAX_SCORES // math.prod(k.shape[:-1]))
    for start in range(0, T, step):
        tokens = slice(start, min(start + step, T))
        yield tokens, np.s_[..., tokens, :], np.s_[..., : S - T + tokens.stop, :]


def _slice_dropout(mask: DropoutMask | None, index: Any) -> Hook:
    """Return a hook that applies the slice `index` of the dropout `mask`, or the identity if it is None."""
    return (lambda pattern: pattern) if mask is None else DropoutMask(mask.bits[index], mask.scale)


def _multiply_transposed(large: Array, small: Array) -> Array:
    """Return large.T @ small for stacks of matrices. CuPy may copy an operand that is transposed."""
    return (small.swapaxes(-2, -1) @ large).swapaxes(-2, -1)


CUPY_OPS = replace(
    FLOAT16_OPS,
    linear=linear,
    attention=attention,
    linear_backward=linear_backward,
    attention_backward=attention_backward,
)
