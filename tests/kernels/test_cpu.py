import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import npgpt2
from npgpt2.core.context import REFERENCE_OPS
from npgpt2.kernels import threads
from npgpt2.kernels.cpu import CPU_OPS, attention, matmul
from npgpt2.runtime import memory
from tests.oracle import random_ids


def make_normal(*shape):
    """Read-only, since no op may change its arguments."""
    x = np.random.default_rng(shape).standard_normal(shape)
    x.flags.writeable = False
    return x


def assert_same(op, *arguments):
    np.testing.assert_allclose(
        getattr(CPU_OPS, op)(*arguments), getattr(REFERENCE_OPS, op)(*arguments), atol=1e-11
    )


@pytest.fixture(params=[1, 2, pytest.param(6, marks=pytest.mark.slow)])
def thread_count(request):
    with threadpool_limits(request.param):
        yield


@pytest.fixture(params=[False, True], ids=["whole", "small"])
def use_small_gemm(request, monkeypatch):
    for module in (attention, matmul):
        monkeypatch.setattr(module, "has_small_gemm", lambda: request.param)
    monkeypatch.setattr(matmul, "_get_panel_height", matmul._get_panel_height.__wrapped__)


@pytest.mark.parametrize(
    "shape", [(1,), (2,), (1, 5), (7,), (3, 3), (21,), (47,), (49,), (55,), (64,), (90,), (128,), (700,)]
)
def test_linear(thread_count, use_small_gemm, shape):
    assert_same("linear", make_normal(*shape, 301), make_normal(4409, 301), make_normal(4409))
    assert_same("linear", make_normal(*shape, 7001), make_normal(43, 7001))


def test_blas_contention_moves_gemv_to_the_thread_pool(monkeypatch):
    monkeypatch.setattr(matmul, "contention", type(matmul.contention)())
    for seconds, is_uncontended in [(1e-4, True), (0.1, True), (0.1, True), (0.1, False)]:
        matmul.contention.record_call(1e9, 1e9 + seconds, 1 << 20)
        assert (matmul.contention.contended_until == 0) == is_uncontended
    assert_same("linear", make_normal(1, 301), make_normal(4409, 301), make_normal(4409))


@pytest.mark.parametrize("rows", [2, 12, 40])
def test_contention_changes_no_bit_of_a_matmul(monkeypatch, use_small_gemm, rows):
    x, weight = make_normal(rows, 301).astype("float32"), make_normal(4409, 301).astype("float32")
    monkeypatch.setattr(matmul, "contention", type(matmul.contention)())
    expected = CPU_OPS.linear(x, weight)
    matmul.contention.contended_until = np.inf
    np.testing.assert_array_equal(CPU_OPS.linear(x, weight), expected)


@pytest.mark.parametrize("shape", [(1, 7), (2, 3, 33), (1501, 389), (2, 300_001)])
def test_rowwise_ops(thread_count, shape):
    x, weight = make_normal(*shape) * 3, make_normal(shape[-1])
    assert_same("layer_norm", x, weight, None, 1e-5)
    assert_same("layer_norm", x[..., ::-1], weight, weight[::-1], 0.1)
    for kind in ("gelu_tanh", "gelu_erf", "relu", "silu"):
        assert_same("activation", x, kind)


@settings(max_examples=40)
@given(st.sampled_from([(), (1,), (5,)]), st.sampled_from([1, 2, 31, 129, 300]), st.integers(0, 400))
def test_attention(batch, T, cached_count):
    S = T + cached_count
    positions = np.random.default_rng(S).integers(0, cached_count + 1, (*batch, 1)) + np.arange(T)
    q, k, v = (
        make_normal(*batch, T, 7, 24),
        make_normal(*batch, S, 7, 24),
        make_normal(*batch, S + 1, 7, 24)[..., 1:, :, :],
    )
    assert_same("attention", q, k, v, positions, 3.0)


@pytest.mark.parametrize(("B", "T"), [(1, 65), (1, 523), pytest.param(3, 300, marks=pytest.mark.slow)])
def test_long_attention_and_its_gradients(thread_count, use_small_gemm, B, T):
    q, k, v, d = (make_normal(B, T + i, 5, 72)[:, i:] for i in range(4))
    cache_positions, values = np.broadcast_to(np.arange(T), (B, T)), {}
    expected = REFERENCE_OPS.attention(q, k, v, cache_positions, 0.3, values.setdefault)
    np.testing.assert_allclose(CPU_OPS.attention(q, k, v, cache_positions, 0.3), expected, atol=1e-11)
    gradients = REFERENCE_OPS.attention_backward(d, q, k, v, *values.values(), 0.3)
    np.testing.assert_allclose(CPU_OPS.attention_backward(d, q, k, v, None, None, 0.3), gradients, atol=1e-11)


@pytest.mark.parametrize("cache_positions", [[[299]], [[7], [0], [299], [120], [121], [5], [299]]])
def test_decode_attention_with_ragged_rows(thread_count, cache_positions):
    q, k, v = make_normal(7, 1, 6, 24), make_normal(7, 300, 6, 24), make_normal(7, 301, 6, 24)[:, 1:]
    assert_same("attention", q, k, v, np.array(cache_positions), 3.0)


def test_numpy_keeps_the_callers_buffer_size(wide_model):
    before = np.getbufsize()
    wide_model(random_ids(300))
    assert np.getbufsize() == before > memory.BUFFER_SIZE


@pytest.fixture(scope="module")
def wide_model():
    """Large enough that every op uses the threads."""
    return npgpt2.from_config(npgpt2.Config(999, 600, 512, 1, 8), seed=0)


@pytest.mark.parametrize("shared", [0, 1, 2, 40])
def test_long_texts_score_the_same_in_a_batch(wide_model, shared):
    texts = [[*range(shared), *random_ids(n, seed=n)] for n in (300, 9, 500, 255, 256)]
    for text, together in zip(texts, wide_model.score(texts, bos=False), strict=True):
        np.testing.assert_allclose(together.logprobs, wide_model.score(text, bos=False).logprobs, atol=1e-5)


def test_thread_limit_is_honored_and_restored(wide_model, thread_count):
    before, inside = threads.get_thread_count(), set()
    wide_model(random_ids(600), patch={"*": lambda x: inside.add(threads.get_thread_count()) or x})
    with pytest.raises(ZeroDivisionError):
        threads.parallel_map(lambda x: 1 / x, [1, 1, 0, 1])
    assert inside == {before} == {threads.get_thread_count()}


def test_threads_may_share_a_model(wide_model):
    inputs, before = [random_ids(n, seed=n) for n in [600, 1, 3, 20, 300, 2] * 3], threads.get_thread_count()
    with ThreadPoolExecutor(3) as pool:
        for ids, logits in zip(inputs, list(pool.map(wide_model, inputs)), strict=True):
            np.testing.assert_allclose(logits, wide_model(ids), atol=1e-4)
    assert threads.get_thread_count() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, which is unsafe on macOS")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_computes_correct_logits(wide_model):
    ids, context = random_ids(300), multiprocessing.get_context("fork")
    expected = wide_model(ids)
    child = context.Process(
        target=lambda: np.testing.assert_allclose(wide_model(ids), expected, atol=1e-4), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(not threads.can_control_blas_threads(), reason="needs OpenBLAS with pthreads")
def test_a_worker_thread_does_not_keep_control_of_blas(wide_model):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wide_model, random_ids(300)).result()
        with threadpool_limits(3):
            assert threads.get_thread_count() == 3
            inside = pool.submit(
                threads.parallel_map, lambda _: threads.get_blas_libraries()[0].num_threads, [0, 1]
            )
            assert inside.result() == [1, 1]


FORK_PROGRAM = """import os, threading, npgpt2
model = npgpt2.from_config(npgpt2.Config(9000, 600, 512, 1, 8), seed=0)
worker = threading.Thread(target=model.generate, args=([1], 500), kwargs={"lookahead": False})
worker.start()
while worker.is_alive():
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    worker.join(0.002)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, which is unsafe on macOS")
def test_a_fork_does_not_hang_a_thread_that_is_generating():
    assert (
        subprocess.run(
            [sys.executable, "-W", "ignore", "-c", FORK_PROGRAM], timeout=60, check=False
        ).returncode
        == 0
    )


@pytest.mark.parametrize("offset", [-300, -90, -40, 0, 40, 85, 300])
def test_attention_is_stable_for_large_scores(offset):
    q, k, v, d = (make_normal(2, 140 + i, 3, 8)[:, i:].astype("float32") for i in range(4))
    q[..., 0], k[..., 0], cache_positions = 1, offset, np.broadcast_to(np.arange(140), (2, 140))
    values = {}
    expected = REFERENCE_OPS.attention(
        *(x.astype(float) for x in (q, k, v)), cache_positions, 1.0, values.setdefault
    )
    np.testing.assert_allclose(CPU_OPS.attention(q, k, v, cache_positions, 1.0), expected, atol=3e-4)
    _, _, d_v = CPU_OPS.attention_backward(d * 1e-12, q, k, v, None, None, 1.0)
    np.testing.assert_allclose(
        d_v * 1e12, REFERENCE_OPS.attention_backward(d, q, k, v, *values.values(), 1.0)[2], atol=1e-3
    )
