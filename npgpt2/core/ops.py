"""Every formula in GPT-2, as a reference op. No op changes its arguments."""

import math

import numpy as np

from npgpt2.core import Array, Tap, identity_hook
from npgpt2.core.erf import erf


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = x @ weight.T  # weight is [out, in], as in torch
    return y if bias is None else y + bias


def layer_norm(x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
    centered = x - x.mean(axis=-1, keepdims=True)
    variance = (centered * centered).mean(axis=-1, keepdims=True)  # divides by C, not C - 1
    y = centered / np.sqrt(variance + epsilon) * weight
    return y if bias is None else y + bias


def gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def gelu_erf(x: Array) -> Array:
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def relu(x: Array) -> Array:
    return np.maximum(x, 0)


def silu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(x / 2))  # x * sigmoid(x), in a form that cannot overflow


def activation(x: Array, kind: str) -> Array:
    """GPT-2's is gelu_tanh. Some models of its architecture are trained with the others."""
    return {"gelu_tanh": gelu_tanh, "gelu_erf": gelu_erf, "relu": relu, "silu": silu}[kind](x)


def softmax(x: Array) -> Array:
    exps = np.exp(x - x.max(axis=-1, keepdims=True))  # minus the maximum, so that none overflows
    return exps / exps.sum(axis=-1, keepdims=True)


def attention(
    q: Array, k: Array, v: Array, positions: Array, scale: float, tap: Tap = identity_hook
) -> Array:
    """Each query [T, H, D] averages the values [S, H, D] of its own token and the earlier ones.

    `positions` [T] is each query's index among the keys: without a KV cache, 0, 1, 2, ...
    """
    q, k, v = (x.swapaxes(-3, -2) for x in (q, k, v))  # heads first: [H, T, D], [H, S, D], [H, S, D]
    scores = q @ k.swapaxes(-2, -1) * scale  # [H, T, S]
    key_positions = np.arange(k.shape[-2], like=k)  # [S], on k's device
    query_positions = positions[..., None, :, None]  # [1, T, 1]
    visible = key_positions <= query_positions  # the causal mask: without a cache, np.tri(T)
    scores = tap("attn.scores", np.where(visible, scores, -math.inf))
    pattern = tap("attn.pattern", softmax(scores))
    return (pattern @ v).swapaxes(-3, -2)  # [T, H, D]
