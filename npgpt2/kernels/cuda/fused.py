"""The model's ops as fused CUDA kernels, and launchers of the kernels for logits and training."""

import functools
import math
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from npgpt2.core import Array
from npgpt2.kernels.cuda import cupy_ops, launcher
from npgpt2.kernels.cuda.attention import Attention
from npgpt2.kernels.cuda.matmul import ACTIVATIONS, Matmul


class Kernels:
    """The compiled kernels and ops for weights of `dtype`. Create and use it with the same device current."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.kernels = dtype, launcher.compile_kernels(dtype)
        self.matmul, self.attention = Matmul(self.kernels, dtype), Attention(self.kernels, dtype)
        self.ops = replace(  # the backward ops exist in float32 alone
            cupy_ops.CUPY_OPS,
            linear=self.matmul.linear,
            layer_norm=self.matmul.layer_norm,
            activation=self.matmul.activation,
            attention=self.attention.attend,
            cross_entropy=self.cross_entropy,
            layer_norm_backward=self.layer_norm_backward,
            activation_backward=self.activation_backward,
            attention_backward=functools.partial(
                cupy_ops.attention_backward,
                softmax=self.attention.masked_softmax,
                backward=self.attention.softmax_backward,
            ),
        )

    def compute_logit_stats(
        self, logits: Array, targets: Array, target_logits: Array, first_id: int, weights: Array = None
    ) -> Array:
        """Return softmax statistics [4, N] of `logits` [N, V], a vocabulary slice from token `first_id` on.

        With s = logits - max, the rows are sum(exp(s)), max, the count above the target, and sum(s exp(s)).
        `target_logits` [N] overwrite the logits of the ids `targets` [N]. `weights` [N, V] receives exp(s).
        """
        stats = cupy.ndarray((4, len(logits)), np.float64)
        self._launch_on_logits(
            "compute_logit_stats", logits, stats, weights, logits, targets, target_logits, first_id
        )
        return stats

    def select_tokens(
        self,
        results: Array,
        logits: Array,
        scores: Array = None,
        sampling_inputs: Array = None,
        state: Array = None,
    ) -> None:
        """Write each row's token, log-probability and score to `results` [3, B], given `logits` [B, V].

        The token is selected from `scores`, the logits after penalties, which default to `logits`. It is the
        argmax, or is sampled if `sampling_inputs` has a row's temperature, top_k, top_p, min_p and noise.
        `state` [3, B] holds each row's token id, position and step index, and is advanced in place. If it is
        given, `results` is [steps, 3, B] and is written at that step index.
        """
        weights = None if sampling_inputs is None else cupy.ndarray(logits.shape, np.float32)
        side = 0 if sampling_inputs is None else (sampling_inputs.shape[1] - 4) // 2
        self._launch_on_logits(
            "select_token", logits, results, state, weights, logits, scores, sampling_inputs, side
        )

    def find_top_k(self, logits: Array, scores: Array, k: int) -> Array:
        """Return each row's `k` best tokens, their log-probabilities and their scores: [3, B, k].

        Tokens are ranked by `scores` [B, V], or if that is None by the log-probabilities of `logits`.
        """
        results = cupy.ndarray((3, len(logits), k), np.float32)
        self._launch_on_logits("find_top_k", logits, results, logits, scores, k)
        return results

    def cross_entropy(self, logits: Array, targets: Array, count: int | None = None) -> tuple[Array, Array]:
        """Return the mean loss, and its gradient at the logits, which overwrites `logits`.

        Negative targets are ignored. `count`, if given, replaces the number of other targets as the divisor.
        """
        rows, row_weight = logits.reshape(targets.size, -1), 1 / (count or int((targets >= 0).sum()))
        losses = cupy.ndarray(len(rows), np.float64)
        self._launch_on_logits("cross_entropy", rows, losses, rows, targets, row_weight)
        return losses.sum(), rows.reshape(logits.shape)

    def layer_norm_backward(self, d_y: Array, x: Array, weight: Array, epsilon: float) -> tuple[Array, ...]:
        """Return (d_x, d_weight, d_bias)."""
        d_x, d_weights = cupy.ndarray(x.shape, np.float32), cupy.ndarray(x.shape, np.float32)
        self.kernels["layer_norm_backward"].launch_on_rows(x.shape, d_x, d_weights, d_y, x, weight, epsilon)
        return d_x, cupy_ops.sum_over_tokens(d_weights), cupy_ops.sum_over_tokens(d_y)

    def activation_backward(self, d_y: Array, x: Array, kind: str) -> Array:
        d_x = cupy.ndarray(x.shape, np.float32)
        self.kernels["activation_backward"].launch_on_rows(x.shape, d_x, d_y, x, ACTIVATIONS[kind])
        return d_x

    def adamw(
        self, weight: Array, gradient: Array, exp_avg: Array, exp_avg_sq: Array, *factors: float
    ) -> None:
        """Apply AdamW in place. `factors` are 1 - beta1, 1 - beta2, epsilon, step_size and decay_factor."""
        arguments = weight, gradient, exp_avg, exp_avg_sq, weight.size, *factors
        self.kernels["adamw"](math.ceil(weight.size / 256), 256, *arguments)

    def _launch_on_logits(self, name: str, logits: Array, *arguments: Any) -> None:
        """Launch the kernel `name` on `arguments` and the row width, with 2^n threads per row of `logits`.

        Only the shape of `logits` is read: a kernel that needs its values takes it in `arguments` too.
        """
        row_count, width = logits.shape
        thread_count = launcher.get_thread_count(1 << (width // 32).bit_length(), 1024)
        self.kernels[name](row_count, thread_count, *arguments, width)
