import array
import collections
import copy
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from transformers import BatchEncoding

import npgpt2
from tests.oracle import random_ids


@given(st.lists(st.lists(st.integers(98, 100), min_size=1, max_size=12), min_size=2, max_size=6))
def test_ragged_batch_matches_single_rows(tiny, rows):
    for row, logits in zip(rows, tiny(rows), strict=True):
        np.testing.assert_allclose(logits, tiny(row), atol=1e-12)


@pytest.mark.parametrize("method", ["__call__", "trace", "generate", "score", "perplexity"])
@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([5, -1], "-1"),
        (np.array([5, -1]), "-1"),
        ([50257, 5], "50257"),
        (np.array([5, 50257]), "50257"),
        ([3.5, 5], "3.5"),
        (np.array([3.5]), "3.5"),
        ([True], "True"),
        ([], "no token ids|empty"),
        (None, "NoneType"),
        (b"bytes", "bytes"),
        (7, "int"),
        (np.zeros((2, 2, 2), int), "not an integer"),
    ],
)
def test_invalid_ids_raise_with_the_value(gpt2, method, ids, message):
    with pytest.raises(npgpt2.InputError, match=message):
        getattr(gpt2, method)(ids)


@pytest.mark.parametrize("method", ["__call__", "trace", "generate", "stream"])
@pytest.mark.parametrize("container", [list, np.array])
def test_input_beyond_the_context_raises_with_both_lengths(gpt2, method, container):
    with pytest.raises(ValueError, match=r"1025 .* 1024"):
        getattr(gpt2, method)(container([5] * 1025))


def test_logits_beyond_memory_raise_before_the_forward_pass(gpt2):
    with pytest.raises(npgpt2.ResourceError, match="memory"):
        gpt2(np.broadcast_to(5, (100_000, 1024)))


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["h.1.mlp.c_fc.weight", "wte.weight"])
def test_non_finite_logits_raise(tiny, name, non_finite):
    model = tiny.to()
    model.params[name][7, 3] = non_finite
    for call, options in [
        (model, {}),
        (model.score, {}),
        (model.generate, {}),
        (model.generate, {"top_p": 0.9}),
        (model.generate, {"num_beams": 2}),
    ]:
        with pytest.raises(npgpt2.NumericalError):
            call([1, 7, 3], **options)


def test_text_needs_a_tokenizer(tiny):
    with pytest.raises(npgpt2.InputError, match="ids only"):
        tiny.generate("Hello")
    assert tiny.generate([1], 2).text is None


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"dtype": "int8"}, {"device": "tpu"}])
def test_invalid_device_or_dtype_raises(tiny, options):
    with pytest.raises(npgpt2.InputError, match=next(iter(options.values()))):
        tiny.to(**options)


@pytest.mark.slow
def test_a_loaded_model_pickles_as_a_reference(gpt2):
    data = pickle.dumps(gpt2)
    assert len(data) < 10_000
    np.testing.assert_array_equal(pickle.loads(data)("Hello"), gpt2("Hello"))


def test_copies_do_not_need_the_checkpoint(tiny, tmp_path):
    tiny.save(tmp_path)
    model = npgpt2.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert copy.copy(model).params is model.params
    np.testing.assert_array_equal(copy.deepcopy(model)([1, 2]), model([1, 2]))


def test_weights_without_biases_require_activation_function(tmp_path):
    config = {"vocab_size": 9, "n_positions": 5, "n_embd": 8, "n_layer": 1, "n_head": 2, "bias": False}
    save_file(npgpt2.from_config(config, seed=0).params, tmp_path / "model.safetensors")
    with pytest.raises(npgpt2.InputError, match="GELU"):
        npgpt2.from_pretrained(tmp_path, config=config)
    assert not npgpt2.from_pretrained(tmp_path, config=config | {"activation_function": "gelu"}).config.bias


def test_edited_model_pickles_by_value(tiny, tmp_path):
    tiny.save(tmp_path)
    model, ids = npgpt2.from_pretrained(tmp_path), random_ids(9)
    weight = model.params["h.0.attn.c_proj.weight"]
    weight[[0, 1]] = weight[[1, 0]]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(ids), model(ids))


def change_weight(change):
    def apply(directory):
        tensors = load_file(directory / "model.safetensors")
        change(tensors["transformer.h.1.mlp.c_fc.bias"])
        save_file(tensors, directory / "model.safetensors")

    return apply


def change_json(name, **keys):
    return lambda directory: (directory / name).write_text(
        json.dumps(json.loads((directory / name).read_text()) | keys)
    )


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("weights", change_weight(lambda bias: bias.put(3, 0))),
        ("weights", change_weight(lambda bias: bias.put(3, np.nextafter(bias[3], 9)))),
        ("tokenizer", change_json("tokenizer_config.json", add_prefix_space=True)),
        ("config", change_json("config.json", layer_norm_epsilon=1e-6)),
    ],
)
def test_unpickling_detects_a_changed_checkpoint(tiny, tmp_path, part, change):
    npgpt2.Model(tiny.config, tiny.params, npgpt2.Tokenizer({"a": 0}, [])).save(tmp_path)
    model = npgpt2.from_pretrained(tmp_path, dtype="float64")
    data = pickle.dumps(model)
    model.save(tmp_path)  # with the same content
    assert len(data) < 10_000
    assert pickle.loads(data).config == model.config
    change(tmp_path)
    with pytest.raises(npgpt2.CheckpointError, match=f"no longer holds the {part}"):
        pickle.loads(data)


def test_model_with_deleted_checkpoint_pickles_by_value(tiny, tmp_path):
    tiny.save(tmp_path)
    model = npgpt2.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))([1, 2]), model([1, 2]))


def add_untied_head(params):
    params["lm_head.weight"] = params["wte.weight"] * 2


def perturb_weight(params):
    params["wpe.weight"][0, 0] = np.nextafter(params["wpe.weight"][0, 0], 9)


@pytest.mark.parametrize("edit", [add_untied_head, perturb_weight, lambda params: params.pop("ln_f.bias")])
@pytest.mark.parametrize(
    "make_copy", [npgpt2.Model.to, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_have_every_edit(tiny, tmp_path, edit, make_copy):
    tiny.save(tmp_path)
    model = npgpt2.from_pretrained(tmp_path)
    pickle.dumps(model)
    edit(model.params)
    model.label = "edited"
    other = make_copy(model)
    assert (list(other.params), other.label) == (list(model.params), "edited")
    for name, weight in model.params.items():
        np.testing.assert_array_equal(other.params[name], weight)
        assert not np.shares_memory(other.params[name], weight)


def test_deepcopy_preserves_shared_weights(tiny):
    model = tiny.to()
    model.params["lm_head.weight"] = model.params["wte.weight"]
    other, weight = copy.deepcopy((model, model.params["wte.weight"]))
    assert other.params["lm_head.weight"] is other.params["wte.weight"] is weight


def test_vocabulary_padding_is_inferred_from_zero_rows(tiny):
    model = npgpt2.from_config({"vocab_size": 400, "n_embd": 8, "n_layer": 1, "n_head": 2})
    assert model.n_tokens == 400
    model.params["wte.weight"][100:] = 0
    assert model.n_tokens == 100
    model.params["wte.weight"][300, 0] = 1
    assert model.n_tokens == 301
    model.params["wte.weight"][:] = 0
    assert model.n_tokens == 400


@pytest.mark.parametrize("key", ["bos_token_id", "eos_token_id", "pad_token_id"])
@pytest.mark.parametrize("tokenizer", [None, npgpt2.Tokenizer({"a": 0, "b": 1}, [])])
def test_special_token_row_is_not_vocabulary_padding(key, tokenizer):
    keys = {"vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 2, key: 4}
    model = npgpt2.from_config(keys, tokenizer=tokenizer, seed=0)
    model.params["wte.weight"][2:] = 0
    assert model.n_tokens == 5
    assert np.isfinite(model.score([0, 4], bos=False).total)
    assert set(model.generate([0], 99, temperature=9, seed=0, ignore_eos=True).ids) == set(range(5))


@pytest.mark.parametrize("method", ["__call__", "generate", "score", "perplexity", "surprisal"])
@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (pd.DataFrame({"text": ["Hello"]}), "DataFrame: pass one of its columns"),
        (pd.DataFrame([[1, 2]]), "DataFrame: pass one of its columns"),
        (bytearray(b"Hello"), "bytearray: decode"),
        (memoryview(b"Hello"), "memoryview: decode"),
        (io.StringIO("Hello"), "pass its text"),
        (BatchEncoding({"input_ids": [1, 2]}), "pass its input_ids"),
        ({1, 2}, "no order"),
        (np.array([b"Hello"]), "bytes|Hello"),
        (np.ma.array([1, 2], mask=[0, 1]), "None"),
        (pd.Series(["Hello", None]), "float|NoneType|Hello"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_ambiguous_containers_raise(gpt2, method, value, advice):
    with pytest.raises(npgpt2.InputError, match=advice):
        getattr(gpt2, method)(value)


@pytest.mark.parametrize(
    "container",
    [np.array, torch.tensor, pd.Series, iter, tuple, collections.deque, lambda x: array.array("i", x)],
)
def test_ids_in_any_container(tiny, container):
    assert tiny.score(container([3, 1, 4])) == tiny.score([3, 1, 4])
    assert tiny.perplexity(container([3, 1, 4])) == tiny.perplexity([3, 1, 4])
    assert tiny.score([container([3, 1]), container([4])]) == tiny.score([[3, 1], [4]])


def test_texts_in_any_container(gpt2):
    texts = ["Hello", "a b"]
    for container in (np.array, iter, lambda x: pd.Series(x, index=[7, 0])):
        assert [score.ids for score in gpt2.score(container(texts))] == [[15496], [64, 275]]
    assert gpt2.score(np.array("Hello")).ids == [15496]


@pytest.mark.parametrize("text", ["Hello", "<|endoftext|>Hello", [15496], [50256, 15496]])
def test_bos_adds_exactly_one_bos_token(gpt2, text):
    assert gpt2.ids(text, bos=True) == [50256, 15496]
    assert gpt2.ids(text) == gpt2.ids(text, bos=False)
    assert gpt2.ids("", bos=True) == [50256]


def test_bias_added_to_a_model_without_biases_must_have_its_shape():
    model = npgpt2.from_config({"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 9, "bias": False})
    model.params["ln_f.bias"] = np.ones(1, np.float32)  # it would broadcast
    with pytest.raises(npgpt2.InputError, match=r"ln_f\.bias.*\(8,\)"):
        model([1, 2])
