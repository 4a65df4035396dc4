"""Simulate the rounding errors of a correct port at each precision as noise, which sets the tolerances.

A port is another GPT-2 implementation, and its dump holds the tensors that it saved for comparison.
A node describes one tensor of the computation graph.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.core.context import Ops
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.graph import Node, Phase
from npgpt2.errors import InputError


class Precision(NamedTuple):
    """A number format, with its relative errors per rounding: a quarter of the spacing of numbers near 1."""

    name: str
    storage_error: float  # of any tensor
    operand_error: float  # of a matmul's operands
    truncation_factor: float = 1.0  # by which truncating the operands shrinks every matmul


ADD_ERROR = 2.0**-25  # of one addition: every precision accumulates in float32
FLOAT32 = Precision("float32", 4 * ADD_ERROR, 4 * ADD_ERROR)  # exp, tanh and rsqrt may be a few ulps off
TF32 = Precision("tf32", 4 * ADD_ERROR, 2.0**-11, 1 - 1.5 * 2.0**-11)
FLOAT16 = Precision("float16", 2.0**-12, 2.0**-12)
BFLOAT16 = Precision("bfloat16", 2.0**-9, 2.0**-9)

ATTENTION_MATMUL_OUTPUTS = {"attn.scores", "attn.z"}
ATTENTION_MATMUL_OUTPUTS |= {"grad.attn.pattern", "grad.attn.q", "grad.attn.k", "grad.attn.v"}
ATTENTION_MATMUL_INPUTS = {"attn.q", "attn.k", "attn.v", "attn.pattern"}
ATTENTION_MATMUL_INPUTS |= {"grad.attn.z", "grad.attn.pattern", "grad.attn.scores"}


def parse_precision(name: str | None) -> Precision | None:
    """Return the precision called `name`, in any letter case, or None for None."""
    precisions = {precision.name: precision for precision in (FLOAT32, TF32, FLOAT16, BFLOAT16)}
    if name is not None and str(name).lower() not in precisions:
        raise InputError(f"precision must be one of {', '.join(precisions)}, got {name!r}")
    return precisions.get(str(name).lower())


def infer_precision(dump: Dump) -> Precision:
    """Return the precision that the port appears to compute in.

    It is BFLOAT16 or FLOAT16 if a tensor in `dump` has that dtype, or if that format represents the dumped
    matmul outputs exactly. Otherwise it is FLOAT32.
    """
    for half in (BFLOAT16, FLOAT16):
        if any(x.dtype.name == half.name for x in dump.tensors.values()):
            return half
    # Mixed precision keeps all but the matmuls in float32, and embeddings are copies of weights.
    computed = [(dump.graph[name], x) for name, x in dump.tensors.items() if not name.endswith("embed")]
    matmuls = [x for node, x in computed if _is_block_matmul(node, x)]
    hidden_states = [x for node, x in computed if node.axes in ("TC", "TF", "THD")]
    samples = matmuls or hidden_states or [x for _, x in computed] or list(dump.tensors.values())
    samples = [x for x in samples if x.size > 1 and (np.isfinite(x) & (x != 0)).any()]
    for half in (BFLOAT16, FLOAT16):
        if samples and all(_is_exact(x.flat[:64], half) and _is_exact(x, half) for x in samples):
            return half
    return FLOAT32


def _is_block_matmul(node: Node, x: Array) -> bool:
    """Return whether `x` is the output or the weight gradient of a linear layer in a transformer block."""
    if node.phase == Phase.FORWARD:
        return node.op == "linear" and node.layer is not None
    return node.phase == Phase.BACKWARD and x.ndim == 2 and ".c_" in node.local_name


def _is_exact(x: Array, half: Precision) -> bool:
    """Return whether truncating the mantissas of `x` to the precision `half` leaves it unchanged."""
    return np.array_equal(round_mantissa(x, half, truncate=True), x, equal_nan=True)


def round_mantissa(x: Array, precision: Precision, truncate: bool = False) -> Array:
    """Return `x` in its own dtype, rounded to 7 mantissa bits if `precision` is BFLOAT16, or else to 10."""
    dropped_bits = 16 if precision == BFLOAT16 else 13
    bits = np.asarray(x, np.float32).view(np.uint32)
    rounded = bits >> dropped_bits
    if truncate:
        rounded <<= dropped_bits
    else:  # to nearest, ties to even
        rounded &= 1
        rounded += 2 ** (dropped_bits - 1) - 1
        rounded += bits
        rounded &= 2**32 - 2**dropped_bits
    return rounded.view(np.float32).astype(x.dtype, copy=False)


class RoundingModel:
    """Adds the rounding errors of a correct port that accumulates every sum in one sequential loop."""

    def __init__(self, precision: Precision, seed: int, is_training: bool) -> None:
        self.precision, self.is_training = precision, is_training
        self.rng = np.random.default_rng(seed)

    def sample_noise(self, shape: tuple[int, ...], std: Array | float) -> Array:
        """Return uniform noise of `shape`, with mean 0 and standard deviation `std`."""
        noise = np.asarray(self.rng.random(shape, np.float32))
        noise -= 0.5
        noise *= std * math.sqrt(12)
        return noise

    def add_relative_noise(self, x: Array, std: float) -> Array:
        """Return `x` times (1 + noise of standard deviation `std`)."""
        noise = self.sample_noise(x.shape, std)
        noise += 1
        noise *= x
        return noise

    def round_output(self, node: Node, x: Array, reduction_length: int) -> Array:
        """Return `x`, the value of `node`, with noise for the error of storing it.

        In attention, the noise also covers the sums that compute it, which have `reduction_length` terms.
        """
        error = self.precision.storage_error
        if node.local_name == "step":  # mixed precision keeps its weights in float32
            error = FLOAT32.storage_error
        elif node.local_name in ATTENTION_MATMUL_OUTPUTS:
            x = x * self.precision.truncation_factor
            error = math.hypot(error, self._get_dot_error(reduction_length))
        elif node.has_key_axis:
            error = math.hypot(error, math.sqrt(reduction_length) * ADD_ERROR)
        return self.add_relative_noise(x, error)

    def round_input(self, node: Node, x: Array, reduction_length: int, is_dumped: bool) -> Array:
        """Return `x`, the value of `node`, with noise for the error with which the next op reads it.

        An operand of attention gets the error of a dot product of `reduction_length` terms. Another tensor
        gets noise only if it `is_dumped`, since the port may have used a copy that was rounded differently.
        """
        if node.local_name in ATTENTION_MATMUL_INPUTS:
            return self.add_relative_noise(x, self._get_dot_error(reduction_length))
        if is_dumped and node.local_name != "step":
            return self.add_relative_noise(x, self.precision.storage_error)
        return x

    def _get_dot_error(self, length: int) -> float:
        """Return the relative error of a dot product of `length` rounded operands and partial sums."""
        return math.sqrt(2 * self.precision.operand_error**2 + length * ADD_ERROR**2)

    def _round_weight(self, weight: Array) -> Array:
        """Round `weight` when training: all tokens share that error, so it adds up in a gradient."""
        is_rounded = self.is_training and self.precision != FLOAT32
        return round_mantissa(weight, self.precision) if is_rounded else weight

    def wrap_ops(self, ops: Ops) -> Ops:
        """Return a copy of `ops` that adds noise for internal rounding, which cancellation can amplify."""
        _, storage_error, operand_error, truncation_factor = self.precision
        perturb, sample_noise = self.add_relative_noise, self.sample_noise

        def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
            operand = perturb(x, operand_error) * truncation_factor if operand_error > storage_error else x
            y = ops.linear(operand, self._round_weight(weight), bias)
            terms = (x * x).mean(-1, keepdims=True) * np.einsum("oi,oi->o", weight, weight).astype(x.dtype)
            magnitude = np.sqrt(terms + y * y / 2 + (0 if bias is None else (bias * bias).astype(x.dtype)))
            return y + sample_noise(y.shape, magnitude * self._get_dot_error(x.shape[-1]))

        def layer_norm(x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
            y, row_shape = ops.layer_norm(x, weight, None, epsilon), (*x.shape[:-1], 1)
            mean_square, variance = (x * x).mean(-1, keepdims=True), x.var(-1, keepdims=True)
            condition = np.sqrt((mean_square + epsilon) / (variance + epsilon))
            sum_error = ADD_ERROR * math.sqrt(x.shape[-1]) * condition**2  # of a one-pass variance
            y = perturb(y, 2 * storage_error) * (1 + sample_noise(row_shape, storage_error + sum_error))
            y += weight * sample_noise(row_shape, storage_error * condition)  # the mean's error
            return y if bias is None else y + perturb(np.broadcast_to(bias, y.shape), storage_error)

        def activation(x: Array, kind: str) -> Array:
            magnitude = np.abs(x)  # 1 + tanh cancels, until in half precision it is exactly 0 or 2
            std = storage_error * magnitude * (magnitude < 4) + 4 * ADD_ERROR * magnitude
            return ops.activation(x, kind) + sample_noise(x.shape, std)

        def cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
            loss, d = ops.cross_entropy(logits, targets)
            exps = np.exp(logits - logits.max(axis=-1, keepdims=True))
            total = exps.sum(axis=-1, keepdims=True, dtype=np.float64)
            sum_error = 1 - exps.cumsum(axis=-1)[..., -1:] / total  # a sequential sum drops small terms
            row_errors = (sum_error + sample_noise(total.shape, storage_error)).astype(d.dtype)
            errors = row_errors + sample_noise(d.shape, storage_error * np.abs(np.log(exps / total + 1e-30)))
            token_weights = (targets >= 0)[..., None] / max(int((targets >= 0).sum()), 1)
            loss = loss * (1 + ADD_ERROR * math.sqrt(targets.size)) + np.sum(abs(sum_error) * token_weights)
            return loss, d + (exps / total * token_weights).astype(d.dtype) * errors

        # Most backward ops are sums over the gradient, so noise in its elements stands for their errors.
        def linear_backward(d: Array, x: Array | None, weight: Array) -> tuple[Array, ...]:
            error = self._get_dot_error(max(d.shape[-1], d.size // d.shape[-1]))
            d = perturb(d, error) * truncation_factor
            d_x, d_weight, d_bias = ops.linear_backward(d, x, self._round_weight(weight))
            return perturb(d_x, error), d_weight, d_bias

        def layer_norm_backward(d: Array, x: Array, weight: Array, epsilon: float) -> tuple[Array, ...]:
            length = max(d.shape[-1], d.size // d.shape[-1])
            error = math.hypot(2 * storage_error, ADD_ERROR * math.sqrt(length))
            d = perturb(d, error) * (1 + sample_noise((*d.shape[:-1], 1), error))
            return tuple(ops.layer_norm_backward(d, perturb(x, error), weight, epsilon))

        def activation_backward(d: Array, x: Array, kind: str) -> Array:
            magnitude = np.abs(d) * (1 + np.abs(x) ** 3 * (np.abs(x) < 6) / 8)  # 1 - tanh^2 cancels
            return ops.activation_backward(d, x, kind) + sample_noise(d.shape, storage_error * magnitude)

        def attention_backward(*arguments: Array) -> Array:
            *tensors, pattern, scale, hook = arguments
            gradients: dict[str, Array] = {}

            def noisy_hook(name: str, d: Array) -> Array:
                if name == "attn.scores":  # a fused kernel computes the subtracted mean from other tensors
                    magnitude = np.abs(pattern * gradients["attn.pattern"])
                    d = d + sample_noise(d.shape, magnitude * self._get_dot_error(tensors[0].shape[-1]))
                gradients[name] = hook(name, d)
                return gradients[name]

            return ops.attention_backward(*tensors, pattern, scale, noisy_hook)

        return replace(
            ops,
            linear=linear,
            layer_norm=layer_norm,
            activation=activation,
            cross_entropy=cross_entropy,
            linear_backward=linear_backward,
            layer_norm_backward=layer_norm_backward,
            activation_backward=activation_backward,
            attention_backward=attention_backward,
        )
