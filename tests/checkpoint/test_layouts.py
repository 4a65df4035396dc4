"""Checkpoints load to the logits that their own code gives."""

import dataclasses
import pickle
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import npgpt2
from npgpt2.checkpoint import weights
from tests.checkpoint.torch_models import IDS, C, FromScratch, H, L, NanoGPT, T, V, build_randomized
from tests.oracle import oracle_logits, pretrained_oracle, tiny_oracle

NANOGPT_CONFIG = {"n_layer": L, "n_head": H, "n_embd": C, "block_size": T, "vocab_size": V, "dropout": 0.0}
FROM_SCRATCH_CONFIG = {
    "vocab_size": V,
    "context_length": T,
    "emb_dim": C,
    "n_heads": H,
    "n_layers": L,
    "drop_rate": 0.2,
}
LAYOUTS = {
    "nanoGPT": (NanoGPT, {}, "_orig_mod.", NANOGPT_CONFIG | {"bias": False, "activation_function": "gelu"}),
    "minGPT": (NanoGPT, {"bias": True, "gelu": "tanh", "tied": False}, "", {"n_head": H}),
    "wrapped": (NanoGPT, {"bias": True, "gelu": "tanh"}, "model.", npgpt2.Config(V, T, C, L, H)),
    "split": (FromScratch, {"split": ("w_q", "w_k", "w_v")}, "", FROM_SCRATCH_CONFIG | {"qkv_bias": False}),
    "split, biased": (
        FromScratch,
        {"split": ("W_query", "W_key", "W_value"), "qkv_bias": True},
        "",
        FROM_SCRATCH_CONFIG,
    ),
    "fused": (FromScratch, {}, "module.", npgpt2.Config(V, T, C, L, H)),
    "fused, biased": (FromScratch, {"qkv_bias": True}, "", FROM_SCRATCH_CONFIG | {"qkv_bias": True}),
}


def compute_logits(model, ids=IDS):
    return npgpt2.forward(model.params, model.config, ids)


def load(path, **keywords):
    return npgpt2.from_pretrained(path, dtype="float64", **keywords)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small tensors too are read in several uneven parts."""
    monkeypatch.setattr("npgpt2.checkpoint.tensors.CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(weights, "TRANSPOSE_TILE_ROWS", 5)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_matches_its_module_and_saves_for_transformers(name, tmp_path):
    module_class, options, prefix, config = LAYOUTS[name]
    original, expected = build_randomized(module_class, **options)
    save_file(
        {prefix + key: x.clone() for key, x in original.state_dict().items()}, tmp_path / "w.safetensors"
    )
    model = load(tmp_path / "w.safetensors", config=config)
    np.testing.assert_allclose(compute_logits(model), expected, rtol=0, atol=1e-9)
    assert model.num_parameters == sum(weight.numel() for weight in original.parameters())
    assert model.layout == (
        "nanoGPT" if module_class is NanoGPT else f"from-scratch, {name.partition(',')[0]}"
    )
    assert all(weight.flags.c_contiguous for weight in model.params.values())

    model.save(tmp_path / "saved")
    reloaded = load(tmp_path / "saved")
    assert reloaded.config == model.config
    np.testing.assert_array_equal(compute_logits(reloaded), compute_logits(model))
    saved_logits = oracle_logits(pretrained_oracle(tmp_path / "saved"), IDS)
    np.testing.assert_allclose(saved_logits, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            {"activation_function": name}
            for name in ("gelu", "gelu_fast", "gelu_pytorch_tanh", "relu", "swish")
        ),
        *({"activation_function": name} for name in ("gelu_python", "gelu_python_tanh", "gelu_accurate")),
        {"n_inner": None},
        {"n_positions": 2048},
        {"layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"tie_word_embeddings": False},
        {"eos_token_id": [3, 4]},
        {"eos_token_id": None},
    ],
    ids=str,
)
def test_each_config_option_matches_transformers(options, tmp_path):
    oracle = tiny_oracle(**options)
    oracle.save_pretrained(tmp_path)
    model = load(tmp_path)
    np.testing.assert_allclose(compute_logits(model), oracle_logits(oracle, IDS), rtol=0, atol=1e-9)
    if options != {"activation_function": "gelu_python"}:  # which is stored as "gelu"
        assert dataclasses.replace(model.config, **options) == model.config
    assert model.layout == "transformers"


@pytest.mark.parametrize("storage", [torch.float16, torch.bfloat16, torch.float32])
def test_low_precision_shards(storage, tmp_path):
    oracle = tiny_oracle().to(storage)
    oracle.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    np.testing.assert_allclose(
        compute_logits(load(tmp_path)), oracle_logits(oracle.double(), IDS), rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("first_bytes", [b'{"', b"{}"])
def test_header_length_that_resembles_json(first_bytes, oracle, tmp_path):
    oracle.save_pretrained(tmp_path)
    content = (tmp_path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].ljust(int.from_bytes(first_bytes, "little"))
    (tmp_path / "model.safetensors").write_bytes(first_bytes.ljust(8, b"\0") + header + content[end:])
    np.testing.assert_allclose(compute_logits(load(tmp_path)), oracle_logits(oracle, IDS), rtol=0, atol=1e-9)


def test_unprefixed_names_with_masks_and_head_instead_of_embedding(edit_checkpoint, oracle):
    def change(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.").replace("wte", "lm_head")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = np.ones((1, 1, 48, 48), np.uint8)
        tensors["h.0.attn.masked_bias"] = np.array(-np.inf, np.float32)

    model = load(edit_checkpoint(change))
    np.testing.assert_allclose(compute_logits(model), oracle_logits(oracle, IDS), rtol=0, atol=1e-9)
    assert "lm_head.weight" not in model.params


@pytest.mark.parametrize("difference", [0, 1])
def test_stored_head_is_kept_only_if_it_differs(edit_checkpoint, difference):
    def change(tensors):
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].copy()
        tensors["lm_head.weight"][-1, -1] += difference

    directory = edit_checkpoint(change)
    model = load(directory)
    assert ("lm_head.weight" in model.params) == bool(difference) != model.config.tie_word_embeddings
    np.testing.assert_allclose(
        compute_logits(model), oracle_logits(pretrained_oracle(directory), IDS), rtol=0, atol=1e-9
    )


def replace_in_names(tensors, replacements):
    for old, new in replacements.items():
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_module.{name}",
        lambda name: f"0.policy.net.{name}",
        lambda name: name.replace("transformer.", "gpt."),
        lambda name: f"module.{name}".replace("transformer.", "backbone.inner."),
        lambda name: re.sub(r"(h\.\d+)", r"\1._checkpoint_wrapped_module", name),
        lambda name: re.sub(r"(h\.[02])", r"\1.block", name),
        lambda name: re.sub(r"(mlp|lm_head|transformer)", r"\1._orig_mod", name),
    ],
)
def test_wrappers_are_inferred_from_names(tmp_path, rename):
    oracle = tiny_oracle(tie_word_embeddings=False)
    oracle.config.save_pretrained(tmp_path)
    tensors = {rename(name): tensor for name, tensor in oracle.state_dict().items()}
    save_file(tensors | {"v_head.weight": torch.ones(1, 40)}, tmp_path / "model.safetensors")
    model = load(tmp_path)
    np.testing.assert_allclose(compute_logits(model), oracle_logits(oracle, IDS), rtol=0, atol=1e-9)
    assert model.left_out == ["v_head.weight"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("ema.h.0.ln_1.weight", "prefixes ['ema.', 'gpt.']"), ("output.weight", "'output.weight' is unknown")],
)
def test_ambiguous_wrapper_raises(edit_checkpoint, get_load_error, name, cause):
    def change(tensors):
        replace_in_names(tensors, {"transformer.": "gpt."})
        tensors[name] = np.ones((101, 40))

    assert cause in get_load_error(edit_checkpoint(change))


@pytest.mark.parametrize(("qkv", "projection"), [("qkv", "proj"), ("qkv", "out_proj"), ("c_attn", "c_proj")])
@pytest.mark.parametrize("qkv_bias", [False, True])
def test_from_scratch_fused_qkv(tmp_path, get_load_error, qkv, projection, qkv_bias):
    original, expected = build_randomized(FromScratch, qkv_bias=qkv_bias)
    tensors, path = dict(original.state_dict()), tmp_path / "model.safetensors"
    replace_in_names(tensors, {"attn.c_attn": f"att.{qkv}", "attn.c_proj": f"att.{projection}"})
    replace_in_names(tensors, {"mlp.c_fc": "ff.layers.0", "mlp.c_proj": "ff.layers.2"})
    save_file(tensors, path)
    model = load(path, config=FROM_SCRATCH_CONFIG)
    np.testing.assert_allclose(compute_logits(model), expected, rtol=0, atol=1e-9)
    replace_in_names(tensors, {qkv: "other_name"})
    save_file(tensors, path)
    assert "att.other_name" in get_load_error(path, config=FROM_SCRATCH_CONFIG)


def test_load_without_threads(directory, tiny, monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    np.testing.assert_equal(dict(load(directory).params), tiny.params)


@pytest.fixture
def preset_file(tmp_path, monkeypatch):
    """Weights as wide and deep as a (shrunken) preset, with a padded vocabulary and a short context."""
    monkeypatch.setitem(npgpt2.config.PRESETS, "distilgpt2", npgpt2.Config(n_embd=8, n_layer=1, n_head=2))
    keys = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 50304, "n_positions": 16}
    model = npgpt2.from_config(keys | {"qkv_bias": False, "tie_word_embeddings": False}, seed=0)
    save_file({name: torch.tensor(x) for name, x in model.params.items()}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors", model


def test_preset_supplies_head_count_and_tokenizer(preset_file, get_load_error):
    path, original = preset_file
    assert 'config="distilgpt2"' in get_load_error(path)
    assert "n_embd 768, but the tensors have 8" in get_load_error(path, config="gpt2")
    model = npgpt2.from_pretrained(path.parent, config="distilgpt2")
    assert model.config == original.config
    assert model.tokenizer.encode("Hello world") == [15496, 995]


def test_model_unpickles_in_another_working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    model = load("model", config="model/config.json")
    pickled = pickle.dumps(model)
    monkeypatch.chdir(directory)
    np.testing.assert_array_equal(compute_logits(pickle.loads(pickled)), compute_logits(model))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cached_gpt2_peak_memory_and_imports(gpt2):
    code = """if True:
        import re, sys, npgpt2
        assert not {"huggingface_hub", "cupy", "tiktoken"} & set(sys.modules)
        npgpt2.from_pretrained("openai-community/gpt2").tokenizer.encode("a")
        assert not {"huggingface_hub.file_download", "huggingface_hub.hf_api", "ml_dtypes"} & set(sys.modules)
        assert "tokenizers" not in sys.modules
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", code]))
    assert gpt2.num_parameters == 124_439_808
    assert peak < 1.25 * 4 * gpt2.num_parameters


@pytest.mark.slow
def test_gpt2_medium():
    model = load("gpt2-medium")
    ids = model.tokenizer.encode("Alan Turing theorized that computers would one day become")
    actual = compute_logits(model, ids)
    del model
    expected = oracle_logits(pretrained_oracle("openai-community/gpt2-medium"), ids)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
