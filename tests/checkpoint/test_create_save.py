import dataclasses
import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer, GenerationConfig, GPT2Config, GPT2ForSequenceClassification

import npgpt2
from npgpt2 import loading
from npgpt2.checkpoint.weights import StoredWeights
from tests.checkpoint.adapters import write_adapter
from tests.tokenizer.samples import get_legacy_files, trained, write

SMALL = {"vocab_size": 300, "n_positions": 200, "n_embd": 128, "n_layer": 8, "n_head": 4}


def test_initialization_statistics():
    model = npgpt2.from_config(SMALL | {"initializer_range": 0.05, "tie_word_embeddings": False}, seed=0)
    for name, weight in model.params.items():
        if weight.ndim == 1:
            assert (weight == (0 if name.endswith("bias") else 1)).all()
        else:
            std = 0.05 / 4 if "c_proj" in name else 0.05
            assert weight.std() == pytest.approx(std, rel=0.03), name
            assert abs(weight.mean()) < 0.05 * std, name


def test_seed_gives_same_weights_in_every_dtype():
    first, in_float64, other = (
        npgpt2.from_config(SMALL, seed=seed, dtype=dtype).params["h.7.mlp.c_fc.weight"]
        for seed, dtype in [(1, "float32"), (1, "float64"), (2, "float32")]
    )
    assert (first.dtype, in_float64.dtype) == (np.float32, np.float64)
    assert np.array_equal(first, in_float64)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("seed", [-1, 1.5, "0", True])
def test_invalid_seed_raises(seed):
    with pytest.raises(npgpt2.InputError, match="seed must be"):
        npgpt2.from_config(SMALL, seed=seed)


def test_from_scratch_config_is_untied(monkeypatch):
    monkeypatch.setattr(
        loading,
        "_initialize_params",
        lambda config, seed, dtype: npgpt2.runtime.memory.allocate_params(config, dtype),
    )
    keys = {"vocab_size": 50257, "context_length": 1024, "emb_dim": 768, "n_heads": 12, "n_layers": 12}
    keys |= {"drop_rate": 0.1, "qkv_bias": False}
    assert npgpt2.from_config(keys).num_parameters == 163_009_536
    assert npgpt2.from_config(keys | {"tie_word_embeddings": True}).num_parameters == 124_412_160


def test_preset_fetches_tokenizer_lazily(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()  # which must not stand in for the Hub's
    monkeypatch.setitem(npgpt2.config.PRESETS, "gpt2", npgpt2.Config(n_embd=8, n_layer=1, n_head=2))
    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_source", None)
        model = npgpt2.from_config("gpt2")
    assert model.tokenizer.encode("Hello") == [15496]


def test_config_larger_than_memory_raises(tmp_path):
    (tmp_path / "big.json").write_text(json.dumps({"n_embd": 1_200_000, "n_layer": 10_000}))
    with pytest.raises(npgpt2.ResourceError, match=r"big\.json: the weights need [\d,.]+ GB"):
        npgpt2.from_config(tmp_path / "big.json")


def test_save_replaces_shards_and_accepts_views(oracle, tmp_path):
    oracle.save_pretrained(tmp_path, max_shard_size="100KB")
    model = npgpt2.from_config(SMALL, seed=0)
    model.params["wte.weight"] = model.params["wte.weight"][::-1]
    model.save(tmp_path)
    reloaded = npgpt2.from_pretrained(tmp_path)
    assert all(np.array_equal(reloaded.params[name], weight) for name, weight in model.params.items())
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_save_rejects_invalid_params_and_paths(tmp_path):
    model = npgpt2.from_config(SMALL)
    (tmp_path / "file").touch()
    with pytest.raises(npgpt2.InputError, match="it is a file"):
        model.save(tmp_path / "file")
    model.params["ln_f.bias"][3] = np.nan
    with pytest.raises(npgpt2.InputError, match=r"ln_f\.bias holds NaN"):
        model.save(tmp_path)
    del model.params["ln_f.bias"]
    with pytest.raises(npgpt2.InputError, match=r"ln_f\.bias is absent in the params"):
        model.save(tmp_path)


def test_save_without_tokenizer_rejects_directory_with_one(tmp_path):
    npgpt2.from_config(SMALL, tokenizer=npgpt2.Tokenizer({"a": 0}, [])).save(tmp_path)
    with pytest.raises(npgpt2.InputError, match=r"would reload with the one there \(tokenizer.json\)"):
        npgpt2.from_config(SMALL).save(tmp_path)
    assert npgpt2.from_pretrained(tmp_path).ids("a") == [0]


def test_save_removes_files_of_replaced_model(tmp_path):
    older = {"tokenizer.json": trained("unigram"), "added_tokens.json": {"the": 400}, "notes.txt": "mine"}
    older |= {"special_tokens_map.json": {"eos_token": "t"}, "generation_config.json": {"eos_token_id": 7}}
    directory = write(tmp_path / "older", older)
    model = npgpt2.from_config(write(tmp_path / "newer", get_legacy_files(trained("byte-level"))))
    model.save(directory)
    reloaded = npgpt2.from_pretrained(directory)
    assert (reloaded.config, reloaded.n_tokens) == (model.config, model.n_tokens)
    assert (
        reloaded.ids("the t")
        == model.ids("the t")
        == AutoTokenizer.from_pretrained(directory)("the t").input_ids
    )
    assert not (directory / "generation_config.json").exists()
    assert (directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "copy_model", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model.to()))]
)
def test_load_and_save_preserve_settings(tmp_path, copy_model):
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "sep_token": "<sep>"}
    files = get_legacy_files(trained("byte-level")) | {"chat_template.jinja": "{{ messages }}"}
    files["tokenizer_config.json"] = roles | {"padding_side": "left", "model_max_length": 77}
    files["config.json"] = SMALL | {"model_type": "gpt2", "vocab_size": 402, "pad_token_id": 400}
    files["generation_config.json"] = {"pad_token_id": 400, "do_sample": True, "top_k": 7, "eos_token_id": 9}
    copy_model(npgpt2.from_config(write(tmp_path, files))).save(saved := tmp_path / "saved")
    tokenizer, generation = AutoTokenizer.from_pretrained(saved), GenerationConfig.from_pretrained(saved)
    assert roles.items() <= tokenizer.special_tokens_map.items()
    assert (tokenizer.padding_side, tokenizer.model_max_length) == ("left", 77)
    assert tokenizer.chat_template == "{{ messages }}"
    assert GPT2Config.from_pretrained(saved).pad_token_id == generation.pad_token_id == 400
    assert (generation.top_k, generation.eos_token_id) == (7, 9)
    assert npgpt2.from_pretrained(saved).config.eos_token_id == (2, 9)


def test_save_includes_added_head(tmp_path):
    model = npgpt2.from_config(SMALL, seed=0)
    model.params["lm_head.weight"] = model.params["wte.weight"][::-1]
    model.save(tmp_path)
    np.testing.assert_allclose(npgpt2.from_pretrained(tmp_path)([1, 2]), model([1, 2]), atol=1e-6)


def test_save_preserves_generation_config_unless_token_ids_changed(directory, tmp_path):
    keys, saved = {"eos_token_id": [3, 4], "bos_token_id": 5}, tmp_path / "saved"
    (directory / "generation_config.json").write_text(json.dumps(keys))
    model = npgpt2.from_pretrained(directory)
    for eos_ids, expected in [
        ((100, 3, 4), keys),
        ((100, 3, 4, 9), {"eos_token_id": [100, 3, 4, 9], "bos_token_id": 100}),
    ]:
        model.config = dataclasses.replace(model.config, eos_token_id=eos_ids)
        model.save(saved)
        assert json.loads((saved / "generation_config.json").read_text()) == expected
        assert npgpt2.from_pretrained(saved).config == model.config


def test_load_raises_after_concurrent_save(tmp_path, monkeypatch, get_load_error):
    old, new = (
        npgpt2.from_config(write(tmp_path / kind, {"tokenizer.json": trained(kind)}))
        for kind in ("byte-level", "llama")
    )
    old.save(directory := tmp_path / "model")
    load = StoredWeights.load

    def load_then_save(*arguments):
        params = load(*arguments)
        new.save(directory)
        return params

    monkeypatch.setattr(StoredWeights, "load", load_then_save)
    assert "changed while it was being read" in get_load_error(directory)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_save_is_rejected(model, directory, cause):
    before = read_files(directory)
    with pytest.raises(npgpt2.Error, match=cause):
        model.save(directory)
    assert read_files(directory) == before


def create_text_model(token="a"):
    return npgpt2.from_config(SMALL | {"n_layer": 1}, tokenizer=npgpt2.Tokenizer({token: 0}, []))


def test_repeated_saves_keep_unrelated_files(tmp_path):
    user_files = {"vocab.txt": b"word\tcount\nhorse\t312\n", "tokenizer.model": b"minbpe v1\n"}
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    for token in "abc":
        create_text_model(token).save(tmp_path)
        assert read_files(tmp_path).items() > user_files.items()
        assert npgpt2.from_pretrained(tmp_path).ids(token) == [0]


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors", "vocab.json", "added_tokens.json"]
)
def test_save_rejects_unrelated_file_that_it_would_overwrite_or_load(tmp_path, name):
    (tmp_path / name).write_text('{"learning_rate": 3}')
    assert_save_is_rejected(create_text_model(), tmp_path, f"its {name} is not part of a GPT-2")


def test_save_rejects_unrelated_vocabulary_beside_model(tmp_path):
    create_text_model().save(tmp_path)
    (tmp_path / "vocab.json").write_text('{"horse": 0}')
    assert_save_is_rejected(create_text_model("b"), tmp_path, "is not part of a GPT-2")


def test_save_removes_vocabulary_files_of_replaced_tokenizer(tmp_path):
    create_text_model().save(output := tmp_path / "output")
    for kind, expected in [("wordpiece", {"vocab.txt"}), ("byte-level", {"vocab.json", "merges.txt"})]:
        npgpt2.from_config(write(tmp_path / kind, get_legacy_files(trained(kind)))).save(output)
        assert (
            read_files(output).keys() - {"config.json", "model.safetensors", "tokenizer_config.json"}
            == expected
        )


def test_save_into_tokenizer_directory_needs_the_same_tokenizer(tmp_path):
    create_text_model().save(tmp_path / "model")
    AutoTokenizer.from_pretrained(tmp_path / "model").save_pretrained(output := tmp_path / "tokenizer")
    before = read_files(output)
    assert_save_is_rejected(create_text_model("b"), output, "is not part of a GPT-2")
    npgpt2.from_config(SMALL, tokenizer=output).save(output)
    assert read_files(output).items() > before.items()


@pytest.mark.parametrize("max_shard_size", ["1GB", "10KB"])
def test_save_never_drops_classifier_head(tmp_path, max_shard_size):
    classifier = GPT2ForSequenceClassification(GPT2Config(**SMALL | {"n_layer": 1}))
    classifier.save_pretrained(directory := tmp_path / "classifier", max_shard_size=max_shard_size)
    model = npgpt2.from_pretrained(directory)
    assert_save_is_rejected(model, directory, r"score\.weight")
    assert_save_is_rejected(npgpt2.from_config(SMALL), directory, r"score\.weight")
    model.save(tmp_path / "language_model")


@pytest.mark.parametrize("names", [["encoder.weight"], ["h.0.ln_1.weight", "h.0.crossattention.weight"]])
def test_save_never_overwrites_another_architecture(directory, names):
    save_file(dict.fromkeys(names, np.ones(2)), directory / "model.safetensors")
    assert_save_is_rejected(npgpt2.from_config(SMALL), directory, names[-1])


def test_save_replaces_truncated_weights(directory, tiny):
    (directory / "model.safetensors").write_bytes(b"trunc")
    tiny.save(directory)
    assert npgpt2.from_pretrained(directory).config == tiny.config


def test_save_rejects_directory_with_adapter(tiny, oracle, tmp_path):
    write_adapter(tmp_path, oracle, "base")
    assert_save_is_rejected(tiny, tmp_path, "adapter")
