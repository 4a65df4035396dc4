"""Compares every kernel, and a replayed graph, with the reference ops in float64 on the host."""

import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import cupy
import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, identity_hook, ops
from npgpt2.core.cache import Cache
from npgpt2.core.context import REFERENCE_OPS, ForwardContext
from npgpt2.core.model import forward, gpt2
from npgpt2.core.params import get_param_shapes
from npgpt2.kernels.cuda import cupy_ops
from npgpt2.kernels.cuda.fused import Kernels
from npgpt2.kernels.cuda.graphs import CapturedGraph
from npgpt2.kernels.cuda.matmul import ACTIVATIONS
from npgpt2.runtime.hooks import materialize

# Its context is longer, and its heads are wider, than one tile of attention.
CONFIG = Config(vocab_size=37, n_positions=70, n_embd=136, n_layer=1, n_head=2, n_inner=36)

Comparisons: TypeAlias = Iterator[tuple[str, Array, Array]]  # description, actual, expected


class SelfTestError(Exception):
    pass


def run_self_test(kernels: Kernels) -> None:
    """Raise `SelfTestError` if any result has a larger error than rounding explains."""
    uses_tf32 = any(os.environ.get(name, "0") != "0" for name in ("CUPY_TF32", "NVIDIA_TF32_OVERRIDE"))
    tolerance = 5e-3 if uses_tf32 or kernels.dtype == np.float16 else 5e-5
    rng, checks = np.random.default_rng(0), [_compare_matmuls, _compare_logit_kernels, _compare_model]
    for compare in [*checks, _compare_training] if kernels.dtype == np.float32 else checks:
        for description, actual, expected in compare(kernels, rng):
            error = np.abs(materialize(actual).get() - expected).max() / np.abs(expected).max()
            if not error <= tolerance:
                raise SelfTestError(f"{description} has a relative error of {error:.1e}")


def _draw_normal(rng: "np.random.Generator", dtype: Any, *shape: int, std: float = 1) -> tuple[Array, Array]:
    """Return the same random numbers on the device, and in float64 on the host."""
    x = rng.normal(0, std, shape).astype(dtype)
    return cupy.asarray(x), x.astype(np.float64)


def _compare_matmuls(kernels: Kernels, rng: "np.random.Generator") -> Comparisons:
    weight, host_weight = _draw_normal(rng, kernels.dtype, 12, 2052, std=0.03)
    for row_count in (1, 3, 8, 9):
        x, host_x = _draw_normal(rng, kernels.dtype, row_count, 2052)
        y, host_y = kernels.ops.linear(x, weight), ops.linear(host_x, host_weight)
        for kind in ACTIVATIONS:
            yield f"{kind} of {row_count} rows", kernels.ops.activation(y, kind), ops.activation(host_y, kind)


def _compare_logit_kernels(kernels: Kernels, rng: "np.random.Generator") -> Comparisons:
    logits, host_logits = _draw_normal(rng, np.float32, 2, 1100)
    totals = np.exp(host_logits - host_logits.max(axis=1, keepdims=True)).sum(axis=1)
    yield (
        "compute_logit_stats",
        kernels.compute_logit_stats(logits, cupy.zeros(2, int), logits[:, 0], 0)[0],
        totals,
    )
    ranking, results = np.argsort(-host_logits), cupy.empty((3, 2), np.float32)
    yield "find_top_k", kernels.find_top_k(logits, None, 5)[0], ranking[:, :5]
    kernels.select_tokens(results, logits)
    yield "greedy selection", results[:2], np.stack([ranking[:, 0], -np.log(totals)])

    # The noise favors token 2, then 3, then 1. Top-k leaves the last three, and top-p only 1 and 3.
    sampling_inputs = cupy.asarray([[1, 3, 0.7, 0, 1, 1e-3, 1e-6, 1]] * 2, np.float32)
    kernels.select_tokens(
        results, cupy.asarray(np.log([[1, 4, 2, 3]] * 2), np.float32), sampling_inputs=sampling_inputs
    )
    yield "sampling", results[0], np.array([3, 3])


def _compare_model(kernels: Kernels, rng: "np.random.Generator") -> Comparisons:
    params, host_params = {}, {}
    for name, shape in get_param_shapes(CONFIG).items():
        std = shape[-1] ** -0.5 if len(shape) == 2 else 1
        params[name], host_params[name] = _draw_normal(rng, kernels.dtype, *shape, std=std)
    ids, host_cache = (
        rng.integers(0, CONFIG.vocab_size, (1, CONFIG.n_positions)),
        Cache.empty(host_params, CONFIG),
    )
    expected = forward(host_params, CONFIG, ids, cache=host_cache)
    yield "a forward pass", forward(params, CONFIG, cupy.asarray(ids), ops=kernels.ops), expected

    cache, cached_count = kernels.attention.wrap_cache(Cache.empty(params, CONFIG).kv), 50
    k, v = cupy.asarray(host_cache.kv[0, :, 0].swapaxes(1, 2), kernels.dtype)
    slot_mapping = cupy.asarray(np.arange(cached_count) * [[0], [1], [1]])
    kernels.attention.write_cache(cache.kv[0], slot_mapping, k, v)
    for token_count in (1, 9):  # for the GEMV kernel, and for cuBLASLt
        inputs = np.stack([ids, np.arange(CONFIG.n_positions)[None]])[..., cached_count:]
        device_inputs = cupy.asarray(inputs[..., :token_count].copy())
        step = _capture_step(
            ForwardContext(params, CONFIG, kernels.ops, identity_hook, device_inputs[1], cache), device_inputs
        )
        device_inputs.set(inputs[..., 1 : 1 + token_count].copy())
        step.replay()
        yield "a replayed step", step.result, expected[:, cached_count + 1 :][:, :token_count]


def _capture_step(context: ForwardContext, inputs: Array) -> CapturedGraph:
    """Return a CUDA graph of one forward pass on `inputs` [2, B, T]: the token ids and their positions."""
    for _ in range(3):  # another thread may invalidate a capture, so retry
        if (step := CapturedGraph(lambda: materialize(gpt2(context, *inputs)))).graph:
            return step
    raise SelfTestError("a step cannot be captured")


def _compare_training(kernels: Kernels, rng: "np.random.Generator") -> Comparisons:
    (d, host_d), (x, host_x) = (_draw_normal(rng, np.float32, 2, 3, 260) for _ in "dx")
    actual = kernels.layer_norm_backward(d, x, x[0, 0], 1e-5)
    for pair in zip(
        actual, REFERENCE_OPS.layer_norm_backward(host_d, host_x, host_x[0, 0], 1e-5), strict=True
    ):
        yield "layer_norm_backward", *pair
    for kind in ACTIVATIONS:
        expected = REFERENCE_OPS.activation_backward(host_d, host_x, kind)
        yield f"the derivative of {kind}", kernels.activation_backward(d, x, kind), expected
    targets = np.array([[0, -1, 3], [2, 2, 259]])
    expected = REFERENCE_OPS.cross_entropy(host_x, targets)[1]
    yield "cross_entropy", kernels.cross_entropy(x.copy(), cupy.asarray(targets))[1], expected

    positions = np.array([0, 100, 259])
    pattern = kernels.attention.masked_softmax(x.copy(), cupy.asarray(positions), 0.5)
    yield "masked_softmax", pattern, cupy_ops.masked_softmax(host_x, positions, 0.5)
    expected = cupy_ops.softmax_backward(host_d.copy(), host_x)
    yield "softmax_backward", kernels.attention.softmax_backward(d.copy(), x), expected

    exp_avg, exp_avg_sq = cupy.zeros((2, *x.shape), np.float32)
    kernels.adamw(x, d, exp_avg, exp_avg_sq, 0.5, 0.25, 1.0, 2.0, 0.75)
    yield "AdamW", x, 0.75 * host_x - host_d / (np.abs(host_d) / 2 + 1)
