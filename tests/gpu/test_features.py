"""Every feature gives on CuPy what it gives on the CPU."""

import copy
import pickle

import numpy as np
import pytest

import npgpt2
from npgpt2.core.ops_backward import cross_entropy
from npgpt2.kernels.cuda import KERNELS_VARIABLE, cupy_ops
from npgpt2.runtime.devices import to_host
from npgpt2.scoring import logit_stats
from tests.gpu.models import SIZES, compute_error, draw_ids, make_small_model
from tests.oracle import oracle_logits, random_ids, tiny_pair

CLOSE = 2e-5
PROMPTS = [draw_ids(1), draw_ids(70), draw_ids(70)[:9] + draw_ids(4), draw_ids(70)[:5], draw_ids(4)]


@pytest.fixture(params=["kernels", "cupy_ops"])
def gpu(request, cupy, cpu, monkeypatch):
    """With tiles small enough that there are several."""
    monkeypatch.setenv(KERNELS_VARIABLE, "1" if request.param == "kernels" else "0")
    monkeypatch.setattr(cupy_ops, "MAX_SCORES", 5000)
    monkeypatch.setattr(logit_stats, "MAX_LOGITS", 20000)
    model = cpu.to("cuda")
    assert bool(model._get_engine().kernels) == (request.param == "kernels")
    return model


def assert_same_generations(results, expected, tolerance=1e-4):
    for result, exact in zip(results, expected, strict=True):
        assert (result.ids, result.text, result.finish_reason) == (exact.ids, exact.text, exact.finish_reason)
        np.testing.assert_allclose(result.logprobs, exact.logprobs, atol=tolerance)


def assert_same_arrays(results, expected, tolerance=CLOSE):
    assert list(results) == list(expected)
    for name, x in results.items():
        x, seen = to_host(x), np.isfinite(expected[name])  # scores are minus infinity behind the mask
        np.testing.assert_array_equal(np.isfinite(x), seen)
        assert compute_error(x[seen], expected[name][seen]) < tolerance, name


@pytest.mark.parametrize("shape", [(1,), (7,), (150,), (3, 2), (3, 67)])
def test_logits(cupy, cpu, gpu, shape):
    for logits in gpu(draw_ids(*shape)), gpu(cupy.asarray(draw_ids(*shape), np.int32)):
        assert (type(logits), logits.dtype) == (cupy.ndarray, "float32")
        assert compute_error(logits, cpu(draw_ids(*shape))) < CLOSE


def test_ragged_logits_and_predictions(cpu, gpu):
    for logits, expected in zip(gpu(PROMPTS), cpu(PROMPTS), strict=True):
        assert compute_error(logits, expected) < CLOSE
    for tokens, expected in zip(gpu.predict(PROMPTS, 5), cpu.predict(PROMPTS, 5), strict=True):
        assert [token.id for token in tokens] == [token.id for token in expected]
        assert tokens[4].logprob == pytest.approx(expected[4].logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "dtype", "has_kernels"),
    [
        (
            {"activation_function": "gelu", "bias": False, "scale_attn_by_inverse_layer_idx": True},
            "float32",
            True,
        ),
        (
            {"activation_function": "relu", "tie_word_embeddings": False, "n_embd": 132, "n_head": 1},
            "float32",
            True,
        ),
        ({"n_embd": 21, "activation_function": "gelu"}, "float32", False),
        ({"n_inner": 7}, "float32", False),
        ({}, "float64", False),
    ],
)
def test_other_models(cupy, options, dtype, has_kernels):
    cpu = make_small_model(**options).to(dtype=dtype)
    gpu, tolerance = cpu.to("cuda"), 2e-4 if dtype == "float32" else 1e-11
    assert bool(gpu._get_engine().kernels) == has_kernels
    assert compute_error(gpu(PROMPTS)[2], cpu(PROMPTS[2])) < tolerance
    assert_same_generations(gpu.generate(PROMPTS, 4), cpu.generate(PROMPTS, 4), 5 * tolerance)
    assert_same_arrays(gpu.gradients(PROMPTS).params, cpu.gradients(PROMPTS).params, tolerance)


@pytest.mark.parametrize("shape", [(9,), (2, 9)])
def test_the_functional_forward_and_backward(cupy, cpu, shape):
    ids, results = np.array(draw_ids(*shape)), []
    for model in cpu.to("cuda"), cpu:
        values, dropout = {}, npgpt2.dropout(model.config, np.random.default_rng(0))
        logits = npgpt2.forward(model.params, model.config, ids, tap=values.setdefault)
        loss, d_logits = cross_entropy(logits, np.asarray(ids[..., ::-1] - 100, like=logits))
        grads = npgpt2.backward(model.params, model.config, ids, values, d_logits)
        cache = npgpt2.Cache.empty(model.params, model.config, *shape[:-1])
        npgpt2.forward(model.params, model.config, ids[..., :5], cache=cache)
        cached = npgpt2.forward(model.params, model.config, ids[..., 5:], cache=cache)
        dropped = npgpt2.forward(model.params, model.config, ids, tap=dropout)
        results.append(values | grads | {"loss": loss[None], "cached": cached, "dropped": dropped})
    assert all(type(x) is cupy.ndarray for x in results[0].values())
    assert_same_arrays(*results)


@pytest.mark.parametrize("count", [1, 5, 11])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "stop": ["\x01", "a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k"]
        },  # rows end at different times
        {"seed": 0, "temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"num_beams": 3},
        {"patch": {"h.1.attn.pattern": lambda x: x * 0.5, "logits": lambda x: -x}},
    ],
    ids=["greedy", "stop", "sampled", "penalties", "beams", "patch"],
)
def test_generation(cpu, gpu, options, count):
    prompts = [*PROMPTS, *draw_ids(6, 3)][:count]
    assert_same_generations(gpu.generate(prompts, 12, **options), cpu.generate(prompts, 12, **options))


@pytest.mark.parametrize("options", [{}, {"stride": 150}, {"temperature": 0.2, "seed": 1}])
def test_sliding_with_lookahead(cpu, gpu, options):
    prompts = [draw_ids(7) * 19]
    results = [model.generate(prompts, 60, slide=True, **options) for model in (gpu, cpu)]
    assert_same_generations(*results)


def test_samples_streams_and_patched_prompts(cpu, gpu):
    options = {"seed": 3, "top_p": 0.9, "num_return_sequences": 4}
    assert_same_generations(gpu.generate("ab", 6, **options), cpu.generate("ab", 6, **options))
    assert "".join(gpu.stream("ab", 9)) == cpu.generate("ab", 9).text
    patch = {"h.0.mlp.post": cpu.trace("cd", "h.0.mlp.post")["h.0.mlp.post"]}
    assert_same_generations(gpu.generate(["ab"], 6, patch=patch), cpu.generate(["ab"], 6, patch=patch))


@pytest.mark.parametrize("patch", [None, {"logits": lambda x: 2 * x}, {"h.0.attn.scores": lambda x: 2 * x}])
def test_scoring(cpu, gpu, patch):
    texts, options = [*PROMPTS, draw_ids(230)], {"ranks": True, "entropies": True, "patch": patch}
    texts.append(cpu.generate([0], 5, patch=patch).ids)
    scores = gpu.score(texts, **options)
    assert scores[-1].is_greedy
    for score, expected in zip(scores, cpu.score(texts, **options), strict=True):
        assert (score.ranks, score.is_greedy) == (expected.ranks, expected.is_greedy)
        np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=1e-4)
        np.testing.assert_allclose(score.entropies, expected.entropies, atol=1e-4)


def test_contexts_perplexity_and_surprisal(cpu, gpu):
    def compute_results(model):
        totals = [score.total for score in model.score([" one", " two", " three"], context="x" * 80)]
        words = [word.surprisal for word in model.surprisal("a few words")]
        return [*totals, *words, model.perplexity("many words " * 20).perplexity]

    np.testing.assert_allclose(compute_results(gpu), compute_results(cpu), rtol=1e-4)


def test_tracing_patching_and_dropout(cpu, gpu):
    def compute_traces(model):
        dropout = npgpt2.dropout(model.config, np.random.default_rng(0))
        reversing = {"h.*.attn.[qkv]": lambda x: x[..., ::-1], "h.0.ln_2": lambda x: x[::-1]}  # strided views
        return [
            model.trace(draw_ids(2, 11), patch=dropout),
            model.trace(PROMPTS[2], "h.*.resid_*", patch=reversing),
            *model.trace(PROMPTS, ["h.1.attn.pattern", "h.0.attn.z", "ln_f"]),
            model.generate([1, 2], 3, trace=["h.0.attn.scores", "h.1.mlp.post"]).activations,
        ]

    for result, expected in zip(compute_traces(gpu), compute_traces(cpu), strict=True):
        assert_same_arrays(result, expected)


@pytest.mark.parametrize("ids", [draw_ids(70), draw_ids(3, 33), PROMPTS[1:]], ids=["one", "batch", "ragged"])
@pytest.mark.parametrize("seed", [None, 0])
def test_gradients(cupy, cpu, gpu, ids, seed):
    result, expected = (
        model.gradients(ids, dropout=None if seed is None else np.random.default_rng(seed))
        for model in (gpu, cpu)
    )
    assert result.loss == pytest.approx(expected.loss, rel=1e-5)
    assert all(type(x) is cupy.ndarray for x in result.params.values())
    assert_same_arrays(result.params, expected.params)


def test_gradients_at_activations_and_of_any_objective(cpu, gpu):
    d_logits = np.random.default_rng(0).normal(size=(13, 259))
    names = ["h.0.attn.scores", "h.1.attn.[qz]", "embed"]
    result, expected = (
        model.gradients(PROMPTS[2], names=names, logits_gradient=d_logits) for model in (gpu, cpu)
    )
    assert_same_arrays(result.activations, expected.activations)
    assert_same_arrays(result.params, expected.params)


def test_training(cpu, gpu):
    losses = []
    for model in gpu, cpu.to():
        optimizer = npgpt2.AdamW(model.params, lr=1e-2)
        for _ in range(4):
            gradients = model.gradients(PROMPTS)
            optimizer.step(gradients.params)
            losses.append(gradients.loss)
    assert losses[3] < losses[0] - 0.5
    np.testing.assert_allclose(losses[:4], losses[4:], rtol=1e-4)


def test_overflowing_gradient_raises_although_its_sum_is_zero(cupy):
    optimizer = npgpt2.AdamW({"a": cupy.ones(2, np.float32)})
    with pytest.raises(npgpt2.NumericalError, match="gradient for a"):
        optimizer.step({"a": cupy.asarray([1e30, -1e30], np.float32)})


def test_saving_copying_and_checking(cpu, gpu, tmp_path):
    expected = gpu.generate("ab", 3)
    gpu.save(tmp_path)
    loaded = npgpt2.from_pretrained(tmp_path, device="cuda")
    for model in loaded, pickle.loads(pickle.dumps(loaded)), copy.deepcopy(gpu), gpu.to("cpu"):
        assert model.generate("ab", 3).ids == expected.ids
    assert npgpt2.check(gpu, npgpt2.dump(cpu, PROMPTS[2])).passed


@pytest.mark.parametrize("format", ["llm.c", "raw"])
def test_exporting(cupy, tmp_path, format):
    model = npgpt2.from_config(SIZES | {"n_inner": None, "qkv_bias": False}, seed=0)
    for device in ("cpu", "cuda"):
        paths = npgpt2.export(model.to(device=device), tmp_path / device, format=format)
    assert paths
    for path in paths:
        on_cpu = tmp_path / "cpu" / path.relative_to(tmp_path / "cuda")
        assert path.read_bytes() == on_cpu.read_bytes()


def test_plots_and_commands(cpu, gpu, cli, tmp_path):
    from npgpt2 import plots

    for plot in plots.lens, lambda model, text: plots.attention(model, text, 1):
        result, expected = (plot(model, "abc").axes[0].images[0].get_array() for model in (gpu, cpu))
        assert compute_error(result, expected) < 1e-4
    cpu.save(tmp_path)
    result, expected = (
        cli("generate", "ab", "-n", 5, "-m", tmp_path, "--device", d) for d in ("cuda", "cpu")
    )
    assert (result.returncode, result.stdout) == (0, expected.stdout)


def test_invalid_ids_and_bad_weights_are_rejected(cupy, gpu):
    with pytest.raises(npgpt2.InputError, match="259"):
        gpu(cupy.asarray([1, 259]))
    gpu.params["wpe.weight"][2, 0] = np.nan  # which only the second step of generation reads
    for job in gpu, gpu.score, gpu.gradients, lambda ids: gpu.generate(ids[:1], 3, lookahead=False):
        with pytest.raises(npgpt2.NumericalError):
            job([1, 2, 3, 4])


# float16


def add_outliers(model):
    """As in GPT-2: residual channels in the thousands, large LayerNorm weights, and logits of about -100."""
    model = model.to()
    model.params["h.0.mlp.c_proj.bias"][[5, 17]] = 3000, -800
    model.params["h.0.mlp.c_proj.weight"][5] *= 100
    model.params["h.1.attn.c_attn.weight"] *= 5
    model.params["ln_f.weight"][[3, 11]] = 15
    model.params["ln_f.bias"][7] = 100
    model.params["wte.weight"][:, 7] = -1
    return model.to("cuda", "float16")


def test_float16_with_outliers(gpu):
    half = add_outliers(gpu)
    exact = half.to("cpu", "float64")
    logits = half(PROMPTS[1])
    assert logits.dtype == "float16"
    assert compute_error(logits, exact(PROMPTS[1])) < 2e-3
    assert np.abs(exact.trace(PROMPTS[1], "h.1.resid_post")["h.1.resid_post"]).max() > 2500

    tolerance = 0.02 if half._get_engine().kernels else 0.1  # CuPy's own matmul rounds the logits
    for score, expected in zip(half.score(PROMPTS), exact.score(PROMPTS), strict=True):
        np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=tolerance)
    words = [[word.surprisal for word in model.surprisal("a b")] for model in (half, exact)]
    np.testing.assert_allclose(*words, atol=3 * tolerance)
    for options in {}, {"top_k": 5, "seed": 0}, {"num_beams": 2}, {"trace": "h.1.attn.pattern"}:
        for prompt, result in zip(PROMPTS, half.generate(PROMPTS, 5, **options), strict=True):
            expected = exact.score(result.ids, context=prompt, bos=False)
            np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=tolerance)


def test_float16_is_no_less_accurate_than_in_transformers(gpu):
    (model, oracle), ids = tiny_pair(), random_ids(16, 47)
    half, expected = model.to("cuda", "float16"), model(ids)
    theirs = np.linalg.norm(oracle_logits(oracle.half(), ids) - expected)
    assert np.linalg.norm(half(ids).get() - expected) <= theirs
    assert np.linalg.norm(npgpt2.forward(half.params, half.config, ids).get() - expected) <= 1.2 * theirs


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-4), ("float16", 0.03)])
def test_the_pretrained_model(cupy, gpt2, dtype, tolerance):
    gpu, text = gpt2.to("cuda", dtype), "Alan Turing theorized that computers would one day become"
    assert_same_generations([gpu.generate(text, 4)], [gpt2.generate(text, 4)], tolerance)
    np.testing.assert_allclose(gpu.score(text).logprobs, gpt2.score(text).logprobs, atol=tolerance)
