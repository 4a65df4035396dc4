import dataclasses

import numpy as np
import pytest
import torch

import npgpt2
from npgpt2.runtime.activations import get_activation_specs
from npgpt2.runtime.hooks import make_patch_hooks
from tests.oracle import TINY, random_ids, tiny_pair

IDS = random_ids(7)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_trace_gives_every_name_in_order_with_its_shape(tiny, batch):
    sizes = {"T": 7, "S": 7, "C": 40, "H": 5, "D": 8, "F": 56, "V": 101}
    activations = tiny.trace(random_ids(*batch, 7))
    assert list(activations) == list(get_activation_specs(tiny.config))
    for name, value in get_activation_specs(tiny.config).items():
        assert activations[name].shape == (*batch, *map(sizes.get, value.axes))
        assert activations[name].flags.c_contiguous


def test_trace_matches_transformers(tiny, oracle):
    with torch.no_grad():
        out = oracle(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    activations = tiny.trace(IDS)
    for layer in range(TINY["n_layer"]):
        np.testing.assert_allclose(
            activations[f"h.{layer}.attn.pattern"], out.attentions[layer][0], atol=1e-12
        )
        np.testing.assert_allclose(
            activations[f"h.{layer}.resid_pre"], out.hidden_states[layer][0], atol=1e-12
        )
    np.testing.assert_allclose(activations["ln_f"], out.hidden_states[-1][0], atol=1e-12)
    assert np.isneginf(activations["h.0.attn.scores"][:, 0, 1:]).all()


def test_trace_records_only_the_requested_names(tiny):
    assert list(tiny.trace(IDS, ["ln_f", "h.[01].attn.z"])) == ["h.0.attn.z", "h.1.attn.z", "ln_f"]
    assert [one["ln_f"].shape for one in tiny.trace([IDS, IDS[:2]], "ln_f")] == [(7, 40), (2, 40)]


def test_every_name_can_be_patched(tiny):
    clean, other = tiny(IDS), tiny.trace(random_ids(7, seed=1))
    other["pos_embed"] = other["pos_embed"][::-1]
    for name, value in tiny.trace(IDS).items():
        np.testing.assert_allclose(tiny(IDS, patch={name: value}), clean, atol=1e-12)
        assert np.abs(tiny(IDS, patch={name: other[name]}) - clean).max() > 1e-3, name


def test_ablating_a_head_equals_zeroing_its_weights(tiny):
    def ablate(z):
        z[..., 2, :] = 0
        return z

    edited = tiny.to()
    edited.params["h.1.attn.c_proj.weight"][:, 16:24] = 0
    patch = {"h.1.attn.z": ablate}
    np.testing.assert_allclose(tiny(IDS, patch=patch), edited(IDS), atol=1e-12)
    np.testing.assert_allclose(tiny([IDS, [1]], patch=patch)[1], edited([1]), atol=1e-12)
    for options in [{}, {"num_beams": 3}, {"slide": True}]:
        patched = tiny.generate([IDS, [1]], 60, patch=patch, ignore_eos=True, **options)
        assert [out.ids for out in patched] == [
            out.ids for out in edited.generate([IDS, [1]], 60, ignore_eos=True, **options)
        ]
        assert patched[0].ids != tiny.generate(IDS, 60, ignore_eos=True, **options).ids


def test_an_array_patches_the_prompt_when_generating(tiny):
    other = random_ids(7, seed=1)
    assert tiny.generate(IDS, 9, patch=tiny.trace(other, "embed")).ids == tiny.generate(other, 9).ids


def test_a_trace_of_generation_is_that_of_the_whole_text(tiny):
    for prompt, out in zip([IDS, [3]], tiny.generate([IDS, [3]], 6, trace="*", ignore_eos=True), strict=True):
        for name, expected in tiny.trace(prompt + out.ids[:-1]).items():
            np.testing.assert_allclose(out.activations[name], expected, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"h.1.attn.patern": np.negative}, "nearest is 'h.1.attn.pattern'"),
        ({"h.3.ln_1": np.negative}, "nearest"),
        ({"ln_f": np.zeros(40)}, r"\(40,\).*\(7, 40\)"),
        ({"ln_f": lambda x: x[:1]}, "shape"),
        ({"ln_f": lambda x: None}, "None"),
        ({"ln_f": "zero"}, "numbers"),
        (["ln_f"], "dict"),
    ],
)
def test_invalid_patches_are_rejected(tiny, patch, message):
    for call in (tiny, tiny.trace, tiny.generate):
        with pytest.raises(npgpt2.InputError, match=message):
            call(IDS, patch=patch)


def test_dropout_is_applied_where_transformers_has_it(monkeypatch):
    (tiny, oracle), rng = tiny_pair(), np.random.default_rng(0)

    def dropout(x, p, training, inplace=False):
        return x * torch.tensor(rng.random(x.shape) >= p) / (1 - p) if training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    expected = oracle.train()(torch.tensor([IDS])).logits[0].detach()
    dropped = tiny(IDS, patch=npgpt2.dropout(tiny.config, np.random.default_rng(0)))
    np.testing.assert_allclose(dropped, expected, atol=1e-9)
    assert np.abs(dropped - tiny(IDS)).max() > 0.1


def test_dropout_takes_each_rate_from_the_config(tiny):
    config = dataclasses.replace(tiny.config, embd_pdrop=0.5, attn_pdrop=0, resid_pdrop=0.2)
    values = tiny.trace(random_ids(20, 40), patch=npgpt2.dropout(config, np.random.default_rng(0)))
    rates = [np.mean(values[name] == 0) for name in ("h.0.resid_pre", "h.1.attn.out", "h.2.mlp.out")]
    assert rates == pytest.approx([0.5, 0.2, 0.2], abs=0.02)
    np.testing.assert_allclose(values["h.0.attn.pattern"].sum(-1), 1)


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("h.[8-11].attn.z", [8, 9, 10, 11]),
        ("*.[10-99].attn.z", [10, 11]),
        ("h.[0-1]*z", [0, 1]),
        ("h.[1, 3,9-10].attn.z", [1, 3, 9, 10]),
        ("h.[!0-8].attn.z", [9, 10, 11]),
        ("h.[^0-9].attn.z", [10, 11]),
        ("h.[024].attn.z", [0, 2, 4]),
        ("h.1[01].attn.z", [10, 11]),
    ],
)
def test_numbers_in_brackets_are_layers(gpt2, pattern, layers):
    assert list(gpt2.trace([1], pattern)) == [f"h.{layer}.attn.z" for layer in layers]


@pytest.mark.parametrize(
    "pattern",
    [
        "h.[10].*",
        "h.[11-8].*",
        "h.[0-35-7].*",
        "*[8-11].*",
        "h.[-1].*",
        "h.[21].*",
        "h.[12].*",
        "h.[8:11].*",
        "h.[8..11].*",
        "h.[8–11].*",
        "h.[:4].*",
        "h.[10|11].*",
        "h.[1,99].*",
    ],
)
def test_ambiguous_layers_are_rejected(gpt2, pattern):
    with pytest.raises(npgpt2.InputError, match=r"h\.\[8-11\]"):
        gpt2([1], patch={pattern: np.negative})


def test_each_spec_names_the_op_that_computes_its_activation(tiny):
    """A change to a value reaches just those that the table says are made from it."""
    clean, values = tiny.trace(IDS), get_activation_specs(tiny.config)
    for name in values:
        moved, reached = tiny.trace(IDS, patch={name: lambda x: x * 1.5}), {name}
        for later, value in values.items():
            reached |= {later} if reached & set(value.inputs) else set()
        assert {other for other in values if not np.allclose(moved[other], clean[other], 0, 1e-12)} == reached
    assert {f"{value.module}.weight" for value in values.values() if value.module} == {
        name for name in tiny.params if name.endswith("weight")
    }


PATCHES = [
    {"h.1.resid_pre": lambda x: x - x[-1]},
    {"h.0.attn.pattern": lambda x: x / x.shape[-1], "h.2.attn.k": np.flipud},
    {"logits": lambda x: np.where(np.arange(101) % 3, x, -np.inf)},
]


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_sees_each_sequence_as_if_it_were_alone(tiny, patch):
    rows = [IDS, IDS[:3], [*IDS, 1, 2], [4]]
    for row, logits, values in zip(rows, tiny(rows, patch=patch), tiny.trace(rows, patch=patch), strict=True):
        np.testing.assert_allclose(logits, tiny(row, patch=patch), atol=1e-12)
        for name, expected in tiny.trace(row, patch=patch).items():
            np.testing.assert_allclose(values[name], expected, atol=1e-12)
    for options in [{}, {"temperature": 1, "seed": 0}, {"num_beams": 3}, {"slide": True}]:
        for row, out in zip(rows, tiny.generate(rows, 45, patch=patch, **options), strict=True):
            assert out.ids == tiny.generate(row, 45, patch=patch, **options).ids


@pytest.mark.parametrize("patch", [None, *PATCHES])
def test_score_and_predict_take_a_patch(tiny, patch):
    rows = [IDS, IDS[:3], random_ids(47)]
    scores, predictions = tiny.score(rows, patch=patch), tiny.predict(rows, 4, patch=patch, bos=True)
    for row, score, top_predictions in zip(rows, scores, predictions, strict=True):
        expected = torch.tensor(tiny(row, patch=patch, bos=True)).log_softmax(-1)
        np.testing.assert_allclose(score.logprobs, expected[range(len(row)), row])
        top = expected[-1].topk(4)
        assert [(p.id, p.token) for p in top_predictions] == [(id, None) for id in top.indices.tolist()]
        np.testing.assert_allclose([p.logprob for p in top_predictions], top.values)
    assert tiny.perplexity(IDS, patch=patch).perplexity == pytest.approx(np.exp(-scores[0].total / 7))


def test_a_trace_of_another_text_patches_a_score(tiny):
    patch = tiny.trace(random_ids(7, seed=1), "h.1.attn.z", bos=True)
    expected = torch.tensor(tiny(IDS, patch=patch, bos=True)).log_softmax(-1)[range(7), IDS]
    np.testing.assert_allclose(tiny.score(IDS, patch=patch).logprobs, expected)


@pytest.mark.parametrize("ids", [IDS, [IDS, [1]]])
def test_a_trace_stops_at_the_last_requested_activation(tiny, ids):
    assert tiny.trace(ids, "h.1.attn.scores", patch={"h.1.attn.out": lambda _: pytest.fail("it went on")})


def test_a_banned_word_affects_no_other(gpt2):
    ban = {"logits": lambda x: np.where(np.arange(50257) == 262, -np.inf, x)}  # " the"
    words = gpt2.surprisal("I went to the shop today", patch=ban)
    assert [np.isinf(word.surprisal) for word in words] == [False, False, False, True, False, False]
    assert words[-1].uncorrected == pytest.approx(
        -gpt2.score(" today", "I went to the shop", patch=ban).total, abs=1e-4
    )


def test_a_patch_of_the_logits_keeps_a_context_shared(tiny):
    sizes, count = [], {"logits": lambda x: sizes.append(len(x)) or x}
    tiny.score([[1], [2, 3]], IDS, patch=count)
    (pack,) = tiny._get_engine().make_packs([IDS, IDS], [make_patch_hooks(tiny.config, count)] * 2)
    assert (sorted(sizes), pack.size) == ([9, 10], 7)


@pytest.mark.parametrize(
    "edit", [{"lm_head.bias": np.ones(101)}, {"h.0.mlp.c_fc.weight": np.ones((40, 56))}, {"wpe.weight": None}]
)
def test_invalid_params_raise(tiny, edit):
    model = npgpt2.Model(tiny.config, tiny.params | edit)
    for call in (model, model.score, model.generate, model.gradients):
        with pytest.raises(npgpt2.InputError, match=r"no bias|shape"):
            call(IDS)
