import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits
from torch.nn import functional

import npgpt2
from npgpt2.core.params import get_param_shapes
from npgpt2.training import backprop
from tests.oracle import TINY, random_ids

SIZES = st.tuples(*map(st.sampled_from, ([2, 3], [4, 7], [17, 23], [29, 31], [1, 5])))  # no two are equal
BOOLEAN_OPTIONS = (
    "tie_word_embeddings",
    "bias",
    "qkv_bias",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
)
OPTIONS = dict.fromkeys(BOOLEAN_OPTIONS, st.booleans()) | {
    "activation_function": st.sampled_from(["gelu_new", "gelu", "relu", "silu"]),
    "layer_norm_epsilon": st.sampled_from([1e-5, 0.3]),
}


def make_random_model(**options):
    config, rng = npgpt2.Config(**TINY | options), np.random.default_rng(0)
    params = {name: 0.3 * rng.standard_normal(shape) for name, shape in get_param_shapes(config).items()}
    return npgpt2.Model(
        config, {name: x + ("ln_" in name and "weight" in name) for name, x in params.items()}
    )


def run_autograd(model, ids, objective, rng=None):
    """GPT-2 in torch: the objective of its logits, and the gradients of the weights and the activations."""
    config, ids, activations = model.config, torch.tensor(ids), {}
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in model.params.items()}

    def record(name, x, rate=0):
        x = x * torch.tensor(rng.random(x.shape) >= rate) / (1 - rate) if rng and rate else x.clone()
        x.retain_grad()
        return activations.setdefault(name, x)

    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        affine = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        return record(name, functional.layer_norm(x, x.shape[-1:], *affine, config.layer_norm_epsilon))

    positions, kind = torch.arange(ids.shape[-1]), config.activation_function
    x = record("embed", weights["wte.weight"][ids])
    x = x + record("pos_embed", weights["wpe.weight"][positions.expand_as(ids)])
    for layer in range(config.n_layer):
        h = f"h.{layer}."
        x = record(h + "resid_pre", x, config.embd_pdrop * (layer == 0))
        qkv = linear(h + "attn.c_attn", norm(h + "ln_1", x)).chunk(3, -1)
        q, k, v = (record(f"{h}attn.{n}", y.unflatten(-1, (config.n_head, -1))) for n, y in zip("qkv", qkv))  # noqa: B905
        scores = torch.einsum("...thd,...shd->...hts", q, k) / q.shape[-1] ** (
            0.5 * config.scale_attn_weights
        )
        scores = scores / (layer * config.scale_attn_by_inverse_layer_idx + 1)
        scores = record(h + "attn.scores", scores.masked_fill(positions > positions[:, None], -math.inf))
        pattern = record(h + "attn.pattern", scores.softmax(-1), config.attn_pdrop)
        z = record(h + "attn.z", torch.einsum("...hts,...shd->...thd", pattern, v))
        out = record(h + "attn.out", linear(h + "attn.c_proj", z.flatten(-2)), config.resid_pdrop)
        x = record(h + "resid_mid", x + out)
        y = record(h + "mlp.pre", linear(h + "mlp.c_fc", norm(h + "ln_2", x)))
        y = (
            getattr(functional, kind)(y)
            if kind in ("relu", "silu")
            else functional.gelu(y, approximate="none" if kind == "gelu" else "tanh")
        )
        out = record(h + "mlp.out", linear(h + "mlp.c_proj", record(h + "mlp.post", y)), config.resid_pdrop)
        x = record(h + "resid_post", x + out)
    value = objective(
        record("logits", linear("wte" if config.tie_word_embeddings else "lm_head", norm("ln_f", x)))
    )
    value.backward()
    return value.item(), *(
        {name: x.grad.numpy() for name, x in tensors.items()} for tensors in (weights, activations)
    )


def make_loss_function(targets):
    targets = torch.tensor(targets).flatten()
    return lambda logits: functional.cross_entropy(logits.flatten(0, -2), targets.where(targets >= 0, -100))


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, x in actual.items():
        assert x.shape == expected[name].shape, name
        np.testing.assert_allclose(x, expected[name], rtol=0, atol=1e-9, err_msg=name)


@settings(max_examples=30)
@given(SIZES, st.fixed_dictionaries(OPTIONS), st.sampled_from([(1,), (11,), (9, 13)]), st.booleans())
def test_every_gradient_equals_autograd(sizes, options, shape, has_dropout):
    H, D, F, V, layers = sizes
    options |= {"embd_pdrop": 0.1, "attn_pdrop": 0.3, "resid_pdrop": 0.2}
    model = make_random_model(n_head=H, n_embd=H * D, n_inner=F, vocab_size=V, n_layer=layers, **options)
    ids, targets = random_ids(*shape, below=V), np.array(random_ids(*shape, seed=1, below=V))
    targets[..., 1::4], targets[..., 2::5] = -100, -1

    def rng():
        return np.random.default_rng(5) if has_dropout else None

    loss, weights, activations = run_autograd(model, ids, make_loss_function(targets), rng())
    fused, traced = (model.gradients(ids, targets, names=names, dropout=rng()) for names in (None, "*"))
    for g in (fused, traced):
        assert g.loss == pytest.approx(loss, abs=1e-12)
        assert_close(g.params, weights)
    assert_close(traced.activations, activations)
    if not has_dropout:
        values = {}
        logits = npgpt2.forward(model.params, model.config, ids, tap=values.setdefault)
        reference_loss, d_logits = npgpt2.cross_entropy(logits, targets)
        assert reference_loss == pytest.approx(loss, abs=1e-12)
        assert_close(npgpt2.backward(model.params, model.config, ids, values, d_logits), weights)


@pytest.mark.parametrize(("shape", "threads"), [((300,), 2), ((3, 131), 3), ((1, 5), 4), ((2, 140), 1)])
def test_sizes_at_which_every_op_is_tiled_and_parallel(shape, threads):
    model = make_random_model(n_positions=300, n_embd=384, n_head=6, n_inner=1100, vocab_size=2003, n_layer=1)
    model.params = {name: x / 5 if x.ndim == 2 else x for name, x in model.params.items()}
    ids, targets = random_ids(*shape), random_ids(*shape, seed=1)
    _, weights, activations = run_autograd(model, ids, make_loss_function(targets), np.random.default_rng(0))
    with threadpool_limits(threads):
        g = model.gradients(ids, targets, names="embed", dropout=np.random.default_rng(0))
        assert_close(g.params, weights)
    assert_close(g.activations, {"embed": activations["embed"]})


def test_next_token_loss_and_gradients_equal_those_of_transformers(tiny, oracle):
    ids = torch.tensor(random_ids(3, 20))
    logits = oracle(ids).logits  # its own loss is computed in float32
    loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    names, weights = zip(*oracle.transformer.named_parameters(), strict=True)
    grads = dict(zip(names, torch.autograd.grad(loss, weights), strict=True))
    g = tiny.gradients(ids.numpy())
    assert g.loss == pytest.approx(loss.item(), abs=1e-12)
    assert_close(
        g.params, {name: x.numpy().T if name.startswith("h.") else x.numpy() for name, x in grads.items()}
    )


def test_finite_differences(tiny):
    ids, rng, step = random_ids(2, 9), np.random.default_rng(0), 1e-6
    g = tiny.gradients(ids, names="*")

    def loss(model, patch=None):
        logits = torch.tensor(model(ids, patch=patch))
        return make_loss_function(np.array(ids)[:, 1:])(logits[:, :-1]).item()

    for name, gradient in (g.params | g.activations).items():
        direction, losses = rng.standard_normal(gradient.shape), []
        for change in (step * direction, -step * direction):
            if name in tiny.params:
                losses.append(
                    loss(npgpt2.Model(tiny.config, tiny.params | {name: tiny.params[name] + change}))
                )
            else:
                losses.append(loss(tiny, {name: change.__add__}))
        assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(
            (gradient * direction).sum(), abs=1e-7
        ), name


@pytest.mark.slow
def test_float32_on_gpt2(gpt2):
    ids = gpt2.tokenizer.encode(
        "It was the best of times, it was the worst of times, it was the age of wisdom."
    )
    single, double = (model.gradients(ids).params for model in (gpt2, gpt2.to(dtype="float64")))
    for name, expected in double.items():
        assert single[name].dtype == "float32"
        assert np.linalg.norm(single[name] - expected) < 5e-4 * np.linalg.norm(expected), name


def test_ragged_batch_weights_all_targets_equally(tiny):
    rows = [random_ids(length, seed=length) for length in (3, 48, 2, *[4] * 9, 47, 20)]
    together, count = tiny.gradients(rows, names="h.1.attn.*"), sum(len(row) - 1 for row in rows)
    alone = [(tiny.gradients(row, names="h.1.attn.*"), (len(row) - 1) / count) for row in rows]
    assert together.loss == pytest.approx(sum(g.loss * weight for g, weight in alone))
    assert_close(together.params, {n: sum(g.params[n] * weight for g, weight in alone) for n in tiny.params})
    for actual, (g, weight) in zip(together.activations, alone, strict=True):
        assert_close(actual, {name: x * weight for name, x in g.activations.items()})


def test_logits_gradient_matches_autograd(tiny):
    ids, d = random_ids(2, 6), np.random.default_rng(0).standard_normal((2, 6, 101))
    _, weights, activations = run_autograd(tiny, ids, lambda logits: (logits * torch.tensor(d)).sum())
    g = tiny.gradients(ids, logits_gradient=d, names="*")
    assert g.loss is None
    assert_close(g.params, weights)
    assert_close(g.activations, activations)
    d[1, 4:] = 0
    ragged = tiny.gradients([ids[0], ids[1][:4]], logits_gradient=[d[0], d[1, :4]])
    assert_close(ragged.params, tiny.gradients(ids, logits_gradient=d).params)


def test_loss_matches_perplexity(gpt2):
    config = npgpt2.Config(vocab_size=50304, n_embd=8, n_head=1, n_layer=1)
    padded = npgpt2.from_config(config, seed=0, tokenizer=gpt2.tokenizer)
    for bos in (False, True):
        g = padded.gradients("The cat sat on the mat.", bos=bos)
        assert g.loss == pytest.approx(
            math.log(padded.perplexity("The cat sat on the mat.", bos=bos).perplexity)
        )
        assert not g.params["wte.weight"][50257:].any()


def test_weight_gradients_are_lazy_and_never_stale(tiny):
    model = make_random_model(vocab_size=50_000)
    tracemalloc.start()
    try:
        g = model.gradients([1, 2], names="h.0.attn.z")
        assert tracemalloc.get_traced_memory()[1] < model.params["wte.weight"].nbytes / 4
    finally:
        tracemalloc.stop()
    model.params["h.2.mlp.c_proj.weight"] *= 1.01
    with pytest.raises(npgpt2.Error, match="changed"):
        _ = g.params


@pytest.mark.parametrize("dropout", [None, np.random.default_rng(0)])
def test_memory_is_linear_in_the_length(dropout):
    model, peaks = make_random_model(n_positions=2000, n_layer=1), []
    for length in (500, 2000):
        tracemalloc.start()
        model.gradients(random_ids(length), dropout=dropout)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]


def test_batch_beyond_memory_raises_before_the_forward_pass(gpt2):
    with pytest.raises(npgpt2.ResourceError, match="gradients"):
        gpt2.gradients(np.zeros((2000, 1024), int), np.zeros((2000, 1024), int))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1],), {}, "no target"),
        (([1, 2], [-100, -1]), {}, "no target"),
        (([1, 2], [3]), {}, "2 tokens but 1 targets"),
        (([[1, 2], [3, 4]], [1, 2]), {}, "2 sequences"),
        (([1, 2], [3, 101]), {}, "101"),
        (([1, 2], [3, -2]), {}, "-2"),
        (([1, 2], [3, 1.5]), {}, "integer"),
        (([1, 2], "ab"), {}, "token ids"),
        (([1, 2], [3, 4]), {"labels": [1, 2]}, "targets or labels, not both"),
        (([1, 2],), {"labels": [1]}, "2 tokens but 1 labels"),
        (([1, 2],), {"labels": [1, 101]}, "labels: token id 101"),
        (([1, 2],), {"labels": [1, -100]}, "no target"),
        (([1, 2], [3, 4]), {"logits_gradient": np.zeros((2, 101))}, "not both"),
        (([1, 2],), {"logits_gradient": np.zeros(101)}, r"\(2, 101\)"),
        (([1, 2],), {"logits_gradient": np.full((2, 101), np.nan)}, "NaN"),
        (([1, 2],), {"dropout": True}, "random generator"),
        (([1, 2],), {"names": "h.0.z"}, "nearest"),
    ],
)
def test_invalid_arguments_raise(tiny, arguments, options, message):
    with pytest.raises(npgpt2.InputError, match=message):
        tiny.gradients(*arguments, **options)


def test_lazy_gradients_detect_a_changed_head():
    model = make_random_model(tie_word_embeddings=False)
    g = model.gradients([1, 2], names="logits", logits_gradient=np.ones((2, 101)))
    model.params["lm_head.weight"][100] += 1
    with pytest.raises(npgpt2.Error, match="changed"):
        _ = g.params


def test_gradients_pickle(tiny):
    eager, lazy = (pickle.loads(pickle.dumps(tiny.gradients([1, 2], names=n))) for n in (None, "embed"))
    assert_close(eager.params, tiny.gradients([1, 2]).params)
    assert lazy.activations["embed"].shape == (2, 40)
    with pytest.raises(npgpt2.Error, match="copy"):
        _ = lazy.params


@pytest.mark.parametrize("targets", [[1, 5], [1, -2], [1, 1.5], [1], [-100, -1]])
def test_cross_entropy_rejects_invalid_targets(targets):
    assert npgpt2.cross_entropy(np.zeros((2, 5)), [4, -100])[0] == pytest.approx(math.log(5))
    with pytest.raises(npgpt2.InputError):
        npgpt2.cross_entropy(np.zeros((2, 5)), targets)


@pytest.mark.parametrize("empty_count", [1, 300])
def test_empty_rows_have_no_targets(tiny, empty_count):
    rows = [random_ids(9), random_ids(4, seed=1)]
    expected = tiny.gradients(rows, names="h.1.attn.*")
    actual = tiny.gradients([rows[0], *[[]] * empty_count, rows[1]], names="h.1.attn.*")
    assert actual.loss == pytest.approx(expected.loss, abs=1e-12)
    assert_close(actual.params, expected.params)
    assert_close(actual.activations[-1], expected.activations[-1])
    assert actual.activations[1]["h.1.attn.pattern"].shape == (5, 0, 0)


def test_blank_line_in_a_list_of_texts_has_no_targets():
    model = npgpt2.from_config(TINY, seed=0, tokenizer=npgpt2.Tokenizer({"a": 0, "b": 1}, []))
    assert model.gradients(["ab", "", "bba"]).loss == pytest.approx(model.gradients(["ab", "bba"]).loss)
    with pytest.raises(npgpt2.InputError, match="no token ids"):
        model.gradients(["", ""])


def test_list_of_equal_lengths_runs_in_micro_batches(monkeypatch):
    model, ids, shapes = make_random_model(n_layer=1), np.array(random_ids(200, 48)), []
    expected, transformer = model.gradients(ids, names="embed"), backprop.transformer
    expected_params = expected.params
    monkeypatch.setattr(
        backprop, "transformer", lambda *args: shapes.append(args[1].shape) or transformer(*args)
    )
    actual = model.gradients(ids.tolist(), names="embed")
    assert shapes == [(85, 48), (85, 48), (30, 48)]
    assert actual.loss == pytest.approx(expected.loss, abs=1e-12)
    assert_close(actual.activations, expected.activations)
    assert_close(actual.params, expected_params)


@pytest.mark.parametrize("count", [0, -2])
def test_cross_entropy_rejects_a_count_that_is_not_positive(count):
    with pytest.raises(npgpt2.InputError, match=f"count.*{count}"):
        npgpt2.cross_entropy(np.zeros((2, 3)), [0, 1], count)
