"""Each kernel against its reference op in float64, at awkward sizes. test_compilation.py adds sanitizers."""

import functools
import os
from types import SimpleNamespace

import numpy as np
import pytest

import npgpt2
from npgpt2.core.cache import Cache
from npgpt2.core.context import REFERENCE_OPS
from npgpt2.generation import sampling
from npgpt2.generation.config import GenerationConfig
from npgpt2.kernels.cuda import cupy_ops
from npgpt2.runtime.hooks import materialize
from tests.gpu import emulator
from tests.gpu.injected_bugs import inject_bug
from tests.gpu.models import compute_error

ACTIVATIONS = ["gelu_tanh", "gelu_erf", "relu", "silu"]


@functools.cache
def compile_kernels(dtype):
    from npgpt2.kernels.cuda.fused import Kernels

    with inject_bug(os.environ.get("INJECTED_BUG")):
        return Kernels(np.dtype(dtype))


class Harness:
    def __init__(self, cupy, dtype):
        self.cupy, self.kernels, self.rng = cupy, compile_kernels(dtype), np.random.default_rng(0)
        self.ops, self.dtype, self.tolerance = self.kernels.ops, dtype, 1e-3 if dtype == "float16" else 3e-6

    def draw_activation(self, *shape):
        """In float32, with values that the weights' dtype can represent too."""
        return self.draw_weight(*shape).astype(np.float32)

    def draw_weight(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def check(self, kernel, reference, *arguments, tolerance=None):
        """On the emulator, the order in which blocks and threads run must not matter."""
        expected = reference(*[x.astype(float) if is_floating(x) else x for x in arguments])
        runs = []
        for reverse_order in (True, False):
            if emulator.driver:
                emulator.driver.reverse_order = reverse_order
            results = kernel(*[self.cupy.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments])
            runs.append([materialize(result).get() for result in as_tuple(results)])
        for first, second, exact in zip(*runs, as_tuple(expected), strict=True):
            assert compute_error(first, exact) < (tolerance or self.tolerance)
            np.testing.assert_array_equal(first, second)

    def check_function(self, function, *arguments, tolerance=None):
        """Check a function whose first argument is the table of ops."""
        pair = (functools.partial(function, ops) for ops in (self.ops, REFERENCE_OPS))
        self.check(*pair, *arguments, tolerance=tolerance)


def is_floating(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def as_tuple(x):
    return x if isinstance(x, tuple) else (x,)


@pytest.fixture
def exact_allocations(cupy):
    """The pool rounds sizes up, which would hide a small overrun from a sanitizer."""
    with cupy.cuda.using_allocator(None):
        yield cupy


@pytest.fixture(params=["float32", "float16"])
def harness(request, exact_allocations):
    return Harness(exact_allocations, request.param)


@pytest.fixture
def float32(exact_allocations):
    return Harness(exact_allocations, "float32")


@pytest.mark.parametrize(("width", "has_bias"), [(4, True), (132, False), (1028, True)])
def test_layer_norm(harness, width, has_bias):
    x, bias = harness.draw_activation(3, width) + 5, harness.draw_weight(width) if has_bias else None
    x[1, 2] = 1e5  # beyond float16
    harness.check(harness.ops.layer_norm, REFERENCE_OPS.layer_norm, x, harness.draw_weight(width), bias, 1e-3)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation(harness, kind):
    for shape in (2, 3, 4), (1, 4100):
        harness.check(
            harness.ops.activation, REFERENCE_OPS.activation, 3 * harness.draw_activation(*shape), kind
        )


@pytest.mark.parametrize(
    ("row_count", "output_count", "width"),
    [
        *[
            (1, 1, 4),
            (1, 7, 772),
            (2, 5, 132),
            (4, 4, 768),
            (5, 13, 388),
            (8, 3, 1540),
            (9, 132, 12),
            (9, 7, 4),
        ],
        *[(1, 17, 4100), (7, 9, 2052)],
    ],
)
def test_linear(harness, row_count, output_count, width):
    x = 200 * harness.draw_weight(row_count, width)
    weight = 200 * harness.draw_weight(output_count, width)  # so that the sums would overflow float16
    for bias in (None, 1000 * harness.draw_weight(output_count)):
        harness.check(harness.ops.linear, REFERENCE_OPS.linear, x, weight, bias, tolerance=3e-6)


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize(("row_count", "width"), [(1, 4), (1, 2048), (3, 132), (8, 36), (2, 2052), (9, 12)])
def test_layer_norm_linear_and_activation_fused(harness, row_count, width, kind):
    def compute(ops, x, norm_weight, norm_bias, weight, bias):
        return ops.activation(ops.linear(ops.layer_norm(x, norm_weight, norm_bias, 1e-3), weight, bias), kind)

    x, norm_weight = harness.draw_activation(row_count, width) + 5, harness.draw_weight(width)
    x[0, 2] = 1e5
    norm_bias, bias = (
        (None, None) if kind == "relu" else (harness.draw_weight(width), harness.draw_weight(20))
    )
    harness.check_function(compute, x, norm_weight, norm_bias, harness.draw_weight(20, width), bias)


@pytest.mark.parametrize("supports_epilogues", [True, False])
@pytest.mark.parametrize("row_count", [1, 6, 9])
def test_linear_and_residual_fused(harness, monkeypatch, row_count, supports_epilogues):
    if emulator.blas_lt:
        monkeypatch.setattr(emulator.blas_lt, "supports_epilogues", supports_epilogues)
    residual = 1e5 * harness.draw_activation(row_count, 12)
    x, weight = 200 * harness.draw_weight(row_count, 132), 200 * harness.draw_weight(12, 132)
    arguments = residual, x, weight, 1000 * harness.draw_weight(12)
    harness.check_function(
        lambda ops, residual, *rest: residual + ops.linear(*rest), *arguments, tolerance=3e-6
    )


@pytest.mark.parametrize(
    ("max_seq_len", "lengths", "token_count", "head_count", "head_dim"),
    [
        (1, [0], 1, 1, 4),
        (19, [15, 16, 0], 1, 2, 64),
        (301, [298, 127], 3, 1, 12),
        (40, [7], 2, 2, 132),
        (90, [0, 0, 20], 67, 2, 8),
    ],
)
def test_decode_attention(harness, max_seq_len, lengths, token_count, head_count, head_dim):
    kv = harness.draw_weight(1, 2, len(lengths), head_count, max_seq_len, head_dim)
    for row, length in enumerate(lengths):
        kv[:, :, row, :, length:] = np.nan  # none of which may be read
    positions = np.array(lengths)[:, None] + np.arange(token_count)

    def step(cache, attention, qkv, positions):
        keys, values = cache.update(0, positions, qkv[:, :, 1], qkv[:, :, 2])
        return attention(qkv[:, :, 0], keys, values, positions, 0.3), np.nan_to_num(cache.kv)

    harness.check(
        lambda kv, *rest: step(harness.kernels.attention.wrap_cache(kv), harness.ops.attention, *rest),
        lambda kv, *rest: step(Cache(np.nan_to_num(kv), None), REFERENCE_OPS.attention, *rest),
        kv,
        harness.draw_weight(len(lengths), token_count, 3, head_count, head_dim),
        positions,
    )


def test_write_cache(harness):
    slot_mapping = np.array([[0, 0, 2, 2, 2], [0, 1, 0, 1, 2], [0, 1, 0, 2, 3]])

    def write_fused(kv, k, v, slot_mapping):
        harness.kernels.attention.write_cache(kv[1], slot_mapping, k, v)
        return kv

    def write_reference(kv, k, v, slot_mapping):
        rows, positions, indices = slot_mapping
        Cache(kv, None).write(1, rows, positions, k[indices], v[indices])
        return kv

    kv, (k, v) = harness.draw_weight(2, 2, 3, 5, 3, 212), harness.draw_activation(2, 4, 5, 212)
    harness.check(write_fused, write_reference, kv, k, v, slot_mapping)


@pytest.mark.parametrize(
    "shape", [(9, 1, 4), (2, 64, 1, 64), (65, 2, 12), (131, 1, 60), (131, 1, 68), (10, 1, 132)]
)
def test_attention_over_whole_sequences(harness, shape):
    q, k, v = harness.draw_activation(3, *shape)
    positions = np.broadcast_to(np.arange(shape[-3]), shape[:-2]).copy()
    harness.check(harness.ops.attention, REFERENCE_OPS.attention, q, k, v, positions, 0.3)


def test_attention_with_scores_beyond_float16(harness):
    q, k, v = harness.draw_activation(3, 70, 1, 8)
    harness.check(harness.ops.attention, REFERENCE_OPS.attention, 256 * q, 256 * k, v, np.arange(70), 1.0)


def test_float32_attention_with_inputs_outside_the_range_of_float16(float32):
    q, k, v = float32.draw_activation(3, 70, 1, 8)
    float32.check(
        float32.ops.attention, REFERENCE_OPS.attention, 1e9 * q, 1e-9 * k, 1e-12 * v, np.arange(70), 0.3
    )


def test_packed_attention(harness):
    """A lone token, a long sequence, one that shares its first 3 tokens, and one that has none of its own."""
    indices = [np.arange(1), np.arange(1, 71), np.r_[1:4, 71:137], np.arange(1, 3)]
    query_counts = [1, 70, 66, 0]

    def attend_separately(q, k, v, scale):
        results = [REFERENCE_OPS.attention(q[i], k[i], v[i], np.arange(len(i)), scale) for i in indices]
        return np.concatenate([z[len(z) - count :] for z, count in zip(results, query_counts, strict=True)])

    attend = harness.kernels.attention.make_packed_attention(indices, query_counts)
    harness.check(attend, attend_separately, *harness.draw_activation(3, 137, 2, 8), 0.3)


@pytest.mark.parametrize(("width", "stride"), [(1, 1), (37, 40), (700, 700), (16397, 16397)])
def test_compute_logit_stats(harness, width, stride):
    logits, first_id = 4 * harness.draw_activation(3, stride) - 100, 1000
    logits[:, width:] = np.nan
    targets = first_id + np.array([-1, width - 1, width])  # before this tile, in it, and after it

    def compute_fused(logits, *targets):
        weights = harness.cupy.empty((3, width), np.float32)
        return *harness.kernels.compute_logit_stats(logits[:, :width], *targets, first_id, weights), weights

    def compute_reference(logits, targets, target_logits):
        logits = logits[:, :width]
        logits[1, -1] = target_logits[1]
        shifted = logits - logits.max(axis=1, keepdims=True)
        weights, above = np.exp(shifted), (logits > target_logits[:, None]).sum(axis=1)
        return weights.sum(1), logits.max(1), above, (weights * shifted).sum(1), weights

    harness.check(
        compute_fused, compute_reference, logits, targets, np.float32([-101, -97, -99]), tolerance=3e-6
    )


def select_on_both(harness, logits, **options):
    """Return the selections of the kernel and of the CPU, which draw the same noise."""
    config = GenerationConfig(**options)
    return [
        sampling.select_tokens(
            x, [SimpleNamespace(ids=[], rng=np.random.default_rng(0))] * len(x), config, kernels
        )
        for x, kernels in [(harness.cupy.asarray(logits), harness.kernels), (logits, None)]
    ]


@pytest.mark.parametrize("width", [1, 37, 1100, 16397])
def test_greedy_selection(harness, width):
    logits = 4 * harness.draw_activation(3, width) - 100
    logits[0, [width // 2, width - 1]] = -50  # a tie, which the first wins
    logits[1, : width - 1] = -np.inf
    actual, expected = select_on_both(harness, logits)
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("width", [1, 37, 1100])
@pytest.mark.parametrize(
    "options",
    [
        *[{"temperature": temperature} for temperature in (1e-99, 0.7, 1e99)],
        *[{"top_k": k, "temperature": 50} for k in (1, 2, 19, 10**30)],
        *[{"top_p": p} for p in (1e-60, 0.3, 0.9, 0.999)],
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=str,
)
def test_sampling_selects_what_the_cpu_selects(float32, width, options):
    logits = 2 * float32.draw_activation(24, width)
    logits[:4], logits[4:8] = logits[:4].round(), -np.abs(logits[4:8]) - 100  # ties and zeros; all negative
    logits[8:10, 5:], logits[10:12] = -np.inf, 1
    actual, expected = select_on_both(float32, logits, **options)
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_sampling_from_gpt2s_vocabulary(float32):
    actual, expected = select_on_both(float32, float32.draw_activation(3, 50257), top_k=40000, top_p=0.9)
    np.testing.assert_array_equal(actual[0], expected[0])


@pytest.mark.parametrize("sampling_inputs", [None, [[1, 1, 0.5, 0, 1, 1, 1, 1]] * 2])
@pytest.mark.parametrize("invalid", [[0, np.nan], [np.nan, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_invalid_logits_give_a_nan_logprob_and_a_valid_id(harness, invalid, sampling_inputs):
    cupy = harness.cupy
    results, logits = cupy.empty((3, 2), np.float32), cupy.asarray([invalid, [0, -np.inf]], np.float32)
    harness.kernels.select_tokens(
        results, logits, sampling_inputs=sampling_inputs and cupy.asarray(sampling_inputs, np.float32)
    )
    np.testing.assert_array_equal(results[1].get(), [np.nan, 0])
    assert set(results[0].get()) <= {0, 1}


@pytest.mark.parametrize(("width", "k"), [(1, 1), (37, 37), (1100, 8)])
@pytest.mark.parametrize("has_penalties", [False, True])
def test_find_top_k(harness, width, k, has_penalties):
    logits = harness.draw_activation(3, width)
    logits[1], logits[2, 3:] = logits[1].round(), -np.inf
    logprobs = sampling.log_softmax(logits)
    scores = logprobs[::-1].copy() if has_penalties else logprobs
    inputs = harness.cupy.asarray(logits), harness.cupy.asarray(scores) if has_penalties else None
    index = np.arange(3)[:, None], np.argsort(-scores, kind="stable")[:, :k]
    expected = [index[1], logprobs[index], scores[index]]
    np.testing.assert_allclose(harness.kernels.find_top_k(*inputs, k).get(), expected, atol=2e-6)


@pytest.mark.parametrize("positions", [[[0]], [[3, 4], [0, 1]], [[1029, 1030]]])
def test_masked_softmax(float32, positions):
    positions = np.array(positions)
    scores = 9 * float32.draw_activation(len(positions), 3, positions.shape[1], positions.max() + 1)
    float32.check(float32.kernels.attention.masked_softmax, cupy_ops.masked_softmax, scores, positions, 0.5)


@pytest.mark.parametrize("width", [4, 1028])
def test_rowwise_backward_ops(float32, width):
    (d, x), ops = float32.draw_activation(2, 2, 3, width), float32.ops
    float32.check(
        ops.layer_norm_backward, REFERENCE_OPS.layer_norm_backward, d, x, float32.draw_weight(width), 1e-3
    )
    float32.check(float32.kernels.attention.softmax_backward, cupy_ops.softmax_backward, d, np.abs(x) / width)
    for kind in ACTIVATIONS:
        float32.check(ops.activation_backward, REFERENCE_OPS.activation_backward, d, 2 * x, kind)
    float32.check(
        ops.cross_entropy, REFERENCE_OPS.cross_entropy, x, np.array([[0, -1, 3], [2, 2, width - 1]]), 7
    )


@pytest.mark.parametrize("size", [1, 257])
def test_adamw(float32, monkeypatch, size):
    monkeypatch.setattr("npgpt2.training.adamw.get_kernels", lambda x: x.device != "cpu" and float32.kernels)

    def run_steps(weight, gradients):
        optimizer = npgpt2.AdamW({"w": weight}, lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3)
        for gradient in gradients:
            optimizer.step({"w": gradient})
        return weight, np.asarray(optimizer.state_dict()["w"], like=weight)

    float32.check(run_steps, run_steps, float32.draw_weight(size), float32.draw_weight(3, size))


@pytest.mark.parametrize("layout", ["misaligned", "strided", "float64"])
def test_launcher_copies_an_input_with_the_wrong_layout(harness, layout):
    def convert(x):
        if layout == "misaligned":
            return harness.cupy.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape)
        return harness.cupy.stack([x, x], axis=-1)[..., 0] if layout == "strided" else x.astype(float)

    def call_converted(op, *arguments):
        return op(*[convert(x) if getattr(x, "ndim", 0) > 1 else x for x in arguments])

    for row_count in 2, 9:
        x, weight = harness.draw_activation(row_count, 8), harness.draw_weight(3, 8)
        harness.check(functools.partial(call_converted, harness.ops.linear), REFERENCE_OPS.linear, x, weight)
    heads, attention = (
        harness.draw_activation(9, 2, 8),
        functools.partial(call_converted, harness.ops.attention),
    )
    harness.check(attention, REFERENCE_OPS.attention, heads, heads, heads, np.arange(9), 0.3)


def test_launcher_rejects_an_output_with_the_wrong_layout(harness):
    y, x = harness.cupy.empty((2, 16), harness.dtype), harness.cupy.empty(32, np.float32)
    for invalid in y[:, :8], y.ravel()[1:9], y.view(np.int16), y[0, :6]:
        with pytest.raises(TypeError, match=r"Vec4<T>\* y cannot take"):
            harness.kernels.kernels["layer_norm"](1, 32, invalid, x, y, None, 1e-5, 2)
