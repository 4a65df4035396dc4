"""Faster versions of those ops in core/ that work on each token separately, with the same signatures."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from npgpt2.core import Array, ops, ops_backward
from npgpt2.kernels import threads
from npgpt2.kernels.threads import CHUNK_ELEMENTS, split_range
from npgpt2.runtime.memory import empty

R = TypeVar("R")

LINEAR = math.sqrt(2 / math.pi)  # GELU takes tanh(LINEAR x + CUBIC x^3)
CUBIC = 0.044715 * LINEAR


def _map_rows(kernel: Callable[..., R], x: Array, *others: Array) -> tuple[Array, list[R]]:
    """Allocate an output y like `x`, and call `kernel(y, x, *others)` on chunks of rows, in parallel.

    The kernel receives 2-D arrays and fills its chunk of y. Return y, and the return value of each call.
    """
    y = empty(x.shape, x.dtype)
    arrays = [array.reshape(-1, array.shape[-1]) for array in (y, x, *others)]
    if 2 * x.size < CHUNK_ELEMENTS:
        return y, [kernel(*arrays)]
    parts = split_range(len(arrays[0]), 2 * math.ceil(x.size / (1.5 * CHUNK_ELEMENTS)))
    return y, threads.parallel_map(lambda part: kernel(*(array[part] for array in arrays)), parts)


def sum_rows(x: Array) -> Array:
    """Sum over the last axis, which is kept. A dot product is three times as fast as `sum`."""
    return np.vecdot(x, _get_ones(x.shape[-1], x.dtype))[..., None]


@functools.lru_cache(64)
def _get_ones(size: int, dtype: np.dtype[np.floating]) -> Array:
    return np.ones(size, dtype)


def _normalize_rows(y: Array, x: Array, epsilon: float) -> Array:
    """Center x and scale it to variance 1, into y. Return 1 / std."""
    np.subtract(x, sum_rows(x) / x.shape[1], out=y)
    inverse_std = (np.vecdot(y, y)[:, None] / x.shape[1] + epsilon) ** -0.5
    y *= inverse_std
    return inverse_std


def layer_norm(x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
    if x.size == x.shape[-1]:  # for one token, call overhead dominates, and scalars are faster
        y = x - np.add.reduce(x, axis=None) / x.size
        y *= (np.vdot(y, y) / x.size + epsilon) ** -0.5
        y *= weight
        return y if bias is None else y + bias

    def kernel(y: Array, x: Array) -> None:
        _normalize_rows(y, x, epsilon)
        y *= weight
        if bias is not None:
            y += bias

    return _map_rows(kernel, x)[0]


def layer_norm_backward(d_y: Array, x: Array, weight: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """Return (d_x, d_weight, d_bias)."""

    def kernel(d_x: Array, d_y: Array, x: Array) -> tuple[Array, Array]:
        normed = empty(x.shape, x.dtype)
        inverse_std = _normalize_rows(normed, x, epsilon)
        d_weight = np.einsum("tc,tc->c", d_y, normed)
        np.multiply(d_y, weight, out=d_x)
        normed *= np.vecdot(d_x, normed)[:, None] / x.shape[1]
        d_x -= np.vecdot(d_y, weight)[:, None] / x.shape[1]
        d_x -= normed
        d_x *= inverse_std
        return d_weight, d_y.sum(axis=0)

    d_x, sums = _map_rows(kernel, d_y, x)
    d_weight, d_bias = np.sum(sums, axis=0)
    return d_x, d_weight, d_bias


def _compute_gate(y: Array, x: Array, squares: Array) -> None:
    """Write 1 + tanh(LINEAR x + CUBIC x^3) into y, given the `squares` of x."""
    np.multiply(squares, CUBIC, out=y)
    y += LINEAR
    y *= x
    np.tanh(y, out=y)
    y += 1


def _gelu_tanh(y: Array, x: Array) -> Array:
    """Write the tanh approximation of GELU(`x`) into `y`, and return `y`."""
    _compute_gate(y, x, np.square(x, out=y))
    y *= x
    y *= 0.5
    return y


def activation(x: Array, kind: str) -> Array:
    if kind != "gelu_tanh":
        return _map_rows(lambda y, x: np.copyto(y, ops.activation(x, kind)), x)[0]
    return _gelu_tanh(np.empty_like(x), x) if x.size == x.shape[-1] else _map_rows(_gelu_tanh, x)[0]


def activation_backward(d_y: Array, x: Array, kind: str) -> Array:
    def gelu_tanh(d_x: Array, d_y: Array, x: Array) -> None:
        """Write d_y g (1/2 + (2 - g) x u' / 2) into d_x, with g = 1 + tanh(u) from `_compute_gate`."""
        derivative = np.square(x, out=empty(x.shape, x.dtype))
        _compute_gate(d_x, x, derivative)
        derivative *= 1.5 * CUBIC
        derivative += 0.5 * LINEAR
        derivative *= x
        d_x -= 2
        derivative *= d_x
        d_x += 2
        np.subtract(0.5, derivative, out=derivative)
        d_x *= derivative
        d_x *= d_y

    def reference(d_x: Array, d_y: Array, x: Array) -> None:
        d_x[...] = ops_backward.activation_backward(d_y, x, kind)

    return _map_rows(gelu_tanh if kind == "gelu_tanh" else reference, d_y, x)[0]


def cross_entropy(logits: Array, targets: Array, count: int | None = None) -> tuple[Array, Array]:
    """Return the mean loss over `count` targets (default: all that are not negative), and its gradient.

    The gradient is a new array, shaped like `logits`.
    """
    divisor = count or int((targets >= 0).sum())

    def kernel(d_logits: Array, logits: Array, targets: Array) -> Array:
        row_weights = (targets[:, 0] >= 0) / divisor
        target_index = np.arange(len(targets)), targets[:, 0].clip(0)
        np.subtract(logits, logits.max(axis=1, keepdims=True), out=d_logits)
        shifted = d_logits[target_index]
        np.exp(d_logits, out=d_logits)
        totals = np.add.reduce(d_logits, axis=1)
        d_logits *= (row_weights / totals).astype(logits.dtype)[:, None]
        d_logits[target_index] -= row_weights
        return row_weights @ (np.log(totals) - shifted)

    d_logits, losses = _map_rows(kernel, logits, targets[..., None])
    return np.sum(losses), d_logits


def lookup_backward(d_y: Array, indices: Array, d_table: Array) -> None:
    """Add each row of `d_y` into `d_table` at its index. `np.add.at` is ten times slower for wide rows."""
    for index, row in zip(indices.ravel().tolist(), d_y.reshape(-1, d_y.shape[-1]), strict=True):
        d_table[index] += row
