"""`check_function`: verdicts and diagnoses from logits alone."""

import json
import pickle
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoTokenizer, GPT2LMHeadModel

import npgpt2
from tests.crosscheck.function_port import make_function_port
from tests.crosscheck.marks import mark_slow_except
from tests.crosscheck.torch_port import BUGS
from tests.crosscheck.unknown_bugs import UnknownBug
from tools import minimal_gpt2


def compute_minimal_logits(directory, ids):
    return minimal_gpt2.forward(*minimal_gpt2.load_checkpoint(directory), ids)


def round_output(compute_logits, template):
    def compute_rounded(directory, ids):
        return [[float(template % x) for x in row] for row in compute_logits(directory, ids).tolist()]

    return compute_rounded


def test_minimal_port_passes():
    report = npgpt2.check_function(compute_minimal_logits)
    assert report.passed and report.precision == "float32" and "cannot rule out" not in str(report)
    assert "kv_cache" in report.untested and "kv_cache" in repr(report)


@pytest.mark.slow
def test_transformers_loads_the_probes():
    def compute_logits(directory, ids):
        tokenizer = AutoTokenizer.from_pretrained(directory)
        assert tokenizer.decode(tokenizer.encode("a cat!!")) == "a cat!!" and tokenizer.eos_token_id == 262
        return GPT2LMHeadModel.from_pretrained(directory)(torch.tensor([ids])).logits

    assert npgpt2.check_function(compute_logits)


def test_safetensors_file_is_written_as_the_hub_writes_it():
    def compute_logits(directory, ids):
        assert (
            b'"wte.weight":{"dtype":"F32","shape":[263,128],'
            in (directory / "model.safetensors").read_bytes()
        )
        mask = load_file(directory / "model.safetensors")["h.0.attn.bias"]  # written once a loader asks
        assert np.array_equal(mask, np.tril(np.ones((1, 1, 1024, 1024))))
        return compute_minimal_logits(directory, ids)

    assert npgpt2.check_function(compute_logits, {"n_layer": 1})


@pytest.mark.parametrize(
    ("format", "name", "version"),
    [("llm.c", "gpt2_124M.bin", 3), ("llm.c", "v1/gpt2_124M.bin", 1), ("raw", None, None)],
)
def test_other_formats(format, name, version):
    def compute_logits(directory, ids):
        if format == "llm.c":
            assert np.fromfile(directory / name, "<i4", 2)[1] == version
            return npgpt2.from_pretrained(directory / name)(ids)
        manifest = json.loads((directory / "manifest.json").read_text("utf-8"))
        entries = manifest["weights"].items()
        params = {name: np.fromfile(directory / x["file"], "<f4").reshape(x["shape"]) for name, x in entries}
        return npgpt2.Model(npgpt2.Config(**manifest["config"]), params)(ids)

    assert npgpt2.check_function(compute_logits, {"n_layer": 2}, format)


@pytest.mark.parametrize("precision", mark_slow_except(["float32", "float16", "bfloat16"], "bfloat16"))
@pytest.mark.parametrize("row_count", [None, 1])
def test_correct_port_passes_at_its_inferred_precision(precision, row_count):
    port = make_function_port("decoding", dtype=getattr(torch, precision), row_count=row_count)
    report = npgpt2.check_function(round_output(port, "%g"))
    assert report.passed and report.precision == precision


SINGLE_BUGS = ["epsilon 1e-6", "tanh built on exp", "head not tied", "dropout", "a matrix never loaded"]
SINGLE_BUGS += ["positions stuck at 0", "no mask in a chunk", "layers out of order", "bfloat16 products"]
SINGLE_BUGS += ["mask one too narrow"]


@pytest.mark.parametrize("bug", mark_slow_except(SINGLE_BUGS, "epsilon 1e-6", "positions stuck at 0"))
def test_single_bug_is_named(bug):
    assert npgpt2.check_function(make_function_port(bug)).mistakes == [BUGS[bug][1]]


@pytest.mark.slow
def test_five_bugs_are_separated():
    bugs = ["unbiased variance", "positions off by one", "erf GELU", "no mask", "scale by width"]
    report = pickle.loads(pickle.dumps(npgpt2.check_function(make_function_port(*bugs))))
    assert report.mistakes == [BUGS[bug][1] for bug in bugs] and report.first_fault == "logits[wte]"
    assert json.loads(json.dumps(report.as_dict()))["mistakes"] == report.mistakes


@pytest.mark.slow
@pytest.mark.parametrize(("bug", "row_count"), [("no mask", 1), ("erf GELU", 3), ("positions stuck at 0", 1)])
def test_bug_is_named_from_the_last_rows(bug, row_count):
    assert npgpt2.check_function(make_function_port(bug, row_count=row_count)).mistakes == [BUGS[bug][1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "bugs",
    [
        ["no attention residual", "k and v swapped", "c_proj transposed"],  # the embedding is lost
        ["no MLP residual", "epsilon unused", "a bias never loaded"],
        ["post-LN", "unbiased variance"],  # together they resemble another epsilon
        ["ids off by one", "ln_f missing"],  # zero logits fit better than either alone
    ],
    ids=lambda bugs: bugs[0],
)
def test_bugs_that_hide_each_other_are_named(bugs):
    report = npgpt2.check_function(make_function_port(*bugs))
    assert set(report.mistakes) == {BUGS[bug][1] for bug in bugs}


@pytest.mark.parametrize(
    "bugs", [["erf GELU"], pytest.param(["positions off by one", "no mask"], marks=pytest.mark.slow)], ids=len
)
def test_bugs_behind_an_untied_head_are_named(bugs):
    rng, activations = np.random.default_rng(0), {}
    port = make_function_port(*bugs, perturb=activations.setdefault)

    def compute_logits(directory, ids):
        activations.clear()
        port(directory, ids)
        weight, bias = (rng.uniform(-0.1, 0.1, shape) for shape in [(128, 263), 263])  # new on each run
        return activations["ln_f"].numpy() @ weight + bias

    report = npgpt2.check_function(compute_logits)
    assert report.mistakes == ["head not tied", *(BUGS[bug][1] for bug in bugs)]


def test_untied_head_is_said_to_hide_other_bugs_from_the_last_row():
    report = npgpt2.check_function(make_function_port("head not tied", "ReLU", row_count=1))
    assert report.mistakes == ["head not tied"] and "hides any other bug" in str(report)


@pytest.mark.slow
def test_unloaded_tied_embedding_is_not_an_untied_head():
    def compute_logits(directory, ids):
        params, config = minimal_gpt2.load_checkpoint(directory)
        wte = np.random.default_rng(5).normal(0, 0.02, (263, 128)).astype(np.float32)
        return minimal_gpt2.forward(params | {"wte.weight": wte}, config, ids)

    report = npgpt2.check_function(compute_logits)
    assert report.mistakes == ["never loaded"] and "wte.weight" in report.diagnosis


def test_bug_in_a_kernel_for_whole_tiles_fails():
    def compute_logits(directory, ids):
        return make_function_port(*["ReLU"] * (len(ids) % 8 == 0))(directory, ids)

    report = npgpt2.check_function(compute_logits)
    assert (report.faults, report.mistakes) == (["logits[aligned]"], ["ReLU"])


@pytest.mark.parametrize("site", mark_slow_except(["attn.out", "mlp.out"], "mlp.out"))
def test_report_bounds_the_errors_that_half_precision_hides(site):
    def check_with_error(error):
        def perturb(name, x):
            return x * (1 + error) if name.endswith(site) else x

        return npgpt2.check_function(
            make_function_port(dtype=torch.bfloat16, perturb=perturb), {"n_layer": 3}
        )

    report = check_with_error(0)
    bound = float(re.search(rf"([\d.]+)% in {site}", " ".join(report.notes))[1]) / 100
    assert report.passed and bound > 0.01 and not check_with_error(1.2 * bound).passed


def test_few_digits_widen_the_tolerance_and_the_report_says_what_they_hide():
    report = npgpt2.check_function(round_output(compute_minimal_logits, "%.2f"))
    assert report.passed and "only 2 decimals" in " ".join(report.notes)
    assert "erf GELU" in next(note for note in report.notes if "cannot rule out" in note)
    assert npgpt2.check_function(round_output(make_function_port("ReLU"), "%.2f")).mistakes == ["ReLU"]


@pytest.mark.slow
def test_unknown_bug_is_located_but_not_named():
    report = npgpt2.check_function(make_function_port(perturb=UnknownBug("h.*.mlp.post", "3% larger")))
    assert report.first_fault == "logits[mlp.weight]" and not report.mistakes


@pytest.mark.slow
def test_unwritten_last_logits_are_not_an_untied_head():
    report = npgpt2.check_function(lambda *inputs: compute_minimal_logits(*inputs) * (np.arange(263) < 256))
    assert report.first_fault == "logits[wte]" and not report.mistakes


@pytest.mark.parametrize("value", [pytest.param(0.0, marks=pytest.mark.slow), np.nan])
def test_constant_output_fails_without_a_name(value):
    report = npgpt2.check_function(lambda _, ids: np.full((len(ids), 263), value))
    assert report.faults and not report.mistakes


@pytest.mark.slow
def test_layers_sorted_as_strings_fail_on_the_deep_probe():
    def compute_logits(directory, ids):
        params, config = minimal_gpt2.load_checkpoint(directory)
        order = sorted(map(str, range(config["n_layer"])))
        parts = {name: name.split(".", 2) for name in params if name.startswith("h.")}
        params |= {f"h.{order.index(layer)}.{rest}": params[name] for name, (_, layer, rest) in parts.items()}
        return minimal_gpt2.forward(params, config, ids)

    report = npgpt2.check_function(compute_logits)
    assert (report.faults, report.mistakes) == (["logits[deep]"], ["layers out of order"])


@pytest.mark.parametrize(("format", "name"), [("safetensors", ""), ("llm.c", "gpt2_124M.bin")])
@pytest.mark.parametrize("option", ["bias", "qkv_bias"])
def test_port_without_biases_passes_if_config_says_so(option, format, name):
    def compute_logits(directory, ids):
        model = npgpt2.from_pretrained(directory / name)
        assert not np.any(model.params.get("h.0.attn.c_attn.bias", 0))
        return model(ids)

    assert npgpt2.check_function(compute_logits, {"n_layer": 1, option: False}, format)


def test_untied_head_is_rejected_in_llmc_format():
    with pytest.raises(npgpt2.InputError, match="tie_word_embeddings"):
        npgpt2.check_function(make_function_port(), {"tie_word_embeddings": False}, "llm.c")


def test_config_sets_sizes_and_intended_differences():
    def compute_logits(directory, ids):
        config = json.loads((directory / "config.json").read_text("utf-8"))
        assert (config["n_layer"], config["n_head"], config["n_embd"]) == (1, 3, 192)
        return make_function_port("erf GELU")(directory, ids)

    assert npgpt2.check_function(compute_logits, {"n_layer": 1, "n_head": 3, "activation_function": "gelu"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "compute_logits must be a function"),
        ((print, None, "gguf"), "format must be one of"),
        ((print, {"n_layers_": 2}), "nearest is"),
        ((print, {"activation_function": "relu"}, "llm.c"), "cannot represent"),
        ((lambda *_: {}["h.11"],), r"KeyError: 'h.11'.*n_layer=3.*hard-coded"),
        ((lambda *_: None,), "must be floating-point logits, got None"),
        ((lambda *_: np.zeros((12, 50257)),), r"shape \[12, 50257\].*vocab_size=263"),
        ((lambda *_: np.zeros((263, 12)),), r"shape \[263, 12\]"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(npgpt2.InputError, match=message):
        npgpt2.check_function(*arguments)
