"""What each job asks of the driver, at 12 layers. A launch is a kernel, a matmul, a copy or a graph."""

import numpy as np
import pytest

import npgpt2
from tests.gpu.models import draw_ids, make_small_model

LAYERS = 12


@pytest.fixture(params=["float32", "float16"])
def model(request, driver):
    """Like gpt2, it has no padding in its head, whose size is no multiple of 16."""
    sizes = {
        "n_layer": LAYERS,
        "n_embd": 8,
        "n_head": 1,
        "n_inner": 12,
        "vocab_size": 257,
        "bos_token_id": 256,
    }
    model = make_small_model(**sizes).to("cuda", request.param)
    assert model._get_engine().kernels
    return model


@pytest.fixture
def count(driver):
    def counts(job, *arguments, **options):
        driver.counts.clear()
        job(*arguments, **options)
        return driver.counts.copy()

    return counts


def draw_texts(text_count):
    return [draw_ids(3 + index % 25, seed=index) for index in range(text_count)]


SAMPLING = {"temperature": 0.8, "top_k": 90, "top_p": 0.9, "min_p": 0.01}


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_nodes_in_a_decode_graph(model, count, batch_size, options):
    model.generate(draw_ids(batch_size, 5), 1)  # which captures the prompts' pass
    counts = count(model.generate, draw_ids(batch_size, 5), 3, **options)
    expected = {"float32": 65, "float16": 67} if batch_size <= 8 else {"float32": 102, "float16": 92}
    assert counts["capture"] == 1
    assert counts["node"] == expected[str(model.dtype)]


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("batch_size", "token_count"), [(1, 16), (1, 64), (9, 16)])
def test_launches_and_synchronizations_for_each_token(model, count, batch_size, token_count, options):
    job = model.generate, draw_ids(batch_size, 5), token_count
    count(*job, **options)
    counts = count(*job, **options)
    assert counts["launch"] <= 3 * token_count
    assert counts["sync"] <= token_count / 4


def test_a_stream_synchronizes_as_rarely(model, count):
    assert count(lambda: list(model.stream(draw_ids(5), 64, **SAMPLING)))["sync"] <= 64 / 4


@pytest.mark.parametrize("length", [1, 9, 150])
def test_a_short_prompt_is_replayed(model, count, length):
    model.generate(draw_ids(length), 1)
    assert count(model.generate, draw_ids(length, seed=1), 1, **SAMPLING)["launch"] <= 6
    assert count(model.generate, draw_ids(length), 1)["launch"] == 4


def test_short_prompts_are_captured_in_few_lengths(model, count):
    assert count(lambda: [model.generate(draw_ids(length), 1) for length in range(1, 34, 4)])["capture"] == 4


@pytest.mark.parametrize("text_count", [12, 500])
def test_scoring_texts_of_different_lengths(model, count, text_count):
    counts = count(model.score, draw_texts(text_count))
    assert counts["launch"] == {"float32": 134, "float16": 125}[str(model.dtype)]
    assert counts["sync"] == 1


def test_no_job_takes_more_launches_for_more_lengths(model, count):
    jobs = [model, model.predict, lambda ids: model.generate(ids, 1)]
    for job in jobs + [model.gradients] * (model.dtype == "float32"):
        assert count(job, draw_texts(20))["launch"] == count(job, draw_texts(25))["launch"]


@pytest.mark.parametrize("options", [{"top_k": 9, "top_p": 0.9, "repetition_penalty": 2}, {"num_beams": 2}])
def test_penalties_and_beams_synchronize_once_a_token(model, count, monkeypatch, cupy, options):
    monkeypatch.delattr(cupy.cuda.thrust, "sort")
    monkeypatch.delattr(cupy.cuda.thrust, "argsort")
    model.generate(draw_ids(3, 2), 2, **options)
    counts = count(model.generate, draw_ids(3, 2), 5, **options)
    assert (counts["sync"], counts["replay"]) == (5, 5)


def test_adamw_checks_and_updates_each_weight_in_two_launches(gpu, count):
    grads, optimizer = gpu.gradients(draw_ids(9)).params, npgpt2.AdamW(gpu.params)
    assert count(optimizer.step, grads) == {"launch": 2 * len(gpu.params) + 3, "sync": 1}


def measure_peak_bytes(cupy, job, *arguments):
    """The most bytes that a job holds at once."""
    pool, used = cupy.cuda.MemoryPool(), [0]

    def allocate(size):
        memory = pool.malloc(size)
        used.append(pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        job(*arguments)
    return max(used)


def test_memory_grows_with_the_length_and_not_with_its_square(cupy, monkeypatch):
    monkeypatch.setattr("npgpt2.kernels.cuda.cupy_ops.MAX_SCORES", 1 << 15)
    model = make_small_model(n_positions=1000, n_embd=12, n_inner=12).to("cuda")
    assert model._get_engine().kernels
    for job in model.gradients, model.score:
        short, long = (measure_peak_bytes(cupy, job, draw_ids(length)) for length in (250, 1000))
        assert long < 4.2 * short


@pytest.mark.parametrize("limit", ["the card's", "the pool's"])
def test_batches_fit_the_free_memory(driver, cupy, cpu, gpu, monkeypatch, limit):
    def run_jobs(model):
        totals = [score.total for score in model.score(draw_ids(60, 50))]
        firsts = [sum(out.logprobs) for out in model.generate(draw_ids(60, 50), 2)]
        return [*totals, *firsts, model.gradients(draw_texts(50)).loss]

    pool, available_bytes = cupy.get_default_memory_pool(), 1_500_000
    assert measure_peak_bytes(cupy, run_jobs, gpu) > 3 * available_bytes
    pool.free_all_blocks()
    if limit == "the card's":
        monkeypatch.setattr(
            driver, "memory", driver.memory - driver.free_bytes + available_bytes - pool.free_bytes()
        )
    else:
        pool.set_limit(pool.used_bytes() + available_bytes)
    try:
        np.testing.assert_allclose(run_jobs(gpu), run_jobs(cpu), rtol=1e-4)
    finally:
        pool.set_limit(0)
