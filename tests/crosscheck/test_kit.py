"""The kit, the commands and the porting guide, as a user meets them."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import npgpt2
from tests.crosscheck import transformers_port
from tests.crosscheck.conftest import ROOT
from tests.crosscheck.marks import requires_c_compiler
from tests.crosscheck.torch_port import Module
from tests.oracle import TINY, oracle_logits


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_kit_is_small_and_determined_by_seed(kit_directory, tmp_path):
    assert sum(map(len, read_files(kit_directory).values())) < 4_000_000
    npgpt2.kit(tmp_path / "same")
    npgpt2.kit(tmp_path / "other", seed=1)
    assert read_files(tmp_path / "same") == read_files(kit_directory) != read_files(tmp_path / "other")


@pytest.mark.parametrize("scale_by_layer", [False, True])
def test_manifest_describes_what_transformers_computes(tmp_path, scale_by_layer):
    npgpt2.kit(tmp_path, scale_by_layer=scale_by_layer)
    manifest, oracle = (
        json.loads((tmp_path / "manifest.json").read_text()),
        transformers_port.load_model(tmp_path, torch.float64, "eager"),
    )
    assert manifest["format_version"] == 2
    assert oracle.config.scale_attn_by_inverse_layer_idx == scale_by_layer

    def load(listing, name):
        kind = "<i4" if name in ("input_ids", "targets") else "<f4"
        return np.fromfile(tmp_path / listing[name]["file"], kind).reshape(listing[name]["shape"])

    for name, weight in oracle.transformer.named_parameters():
        expected = weight.detach().numpy()
        np.testing.assert_array_equal(
            load(manifest["weights"], name), expected.T if "h." in name else expected
        )
    for name, expected in transformers_port.dump_forward(oracle, np.array([manifest["input_ids"]])).items():
        np.testing.assert_allclose(load(manifest["activations"], name).ravel(), expected.ravel(), 1e-6, 1e-12)
    for step in manifest["decode"]:
        ids = load(step, "input_ids")
        logits = oracle_logits(oracle, ids)
        np.testing.assert_allclose(load(step, "logits"), logits[-1], rtol=1e-6)
        assert ids[-1] == logits[-2].argmax()

    ids, targets = (load(manifest["training"], name).astype(int) for name in ("input_ids", "targets"))
    *settings, count = manifest["adamw"].values()
    expected = transformers_port.dump_backward(oracle, ids, targets) | transformers_port.dump_steps(
        oracle, ids, targets, settings, count
    )
    assert {f"{kind}.{name}" for kind in ("grad", "step.3") for name in manifest["weights"]} < set(expected)
    for name in expected.keys() & manifest["training"].keys():
        x = np.asarray(expected[name])
        x = x.T if ".c_" in name else x
        np.testing.assert_allclose(
            load(manifest["training"], name).ravel(), x.ravel(), 1e-6, 1e-12, err_msg=name
        )


def test_kit_dump_and_check_commands(cli, tmp_path):
    kit, dump = tmp_path / "kit", tmp_path / "dump"
    assert cli("kit", "-o", kit).returncode == 0
    for part in ("activations", "decode/4", "training"):
        assert "PASS" in cli("check", kit / part, "-m", kit).stdout
    assert (
        cli("dump", "--ids", "1,2", 3, "-o", dump, "--raw", "--names", "h.*.ln_1", "-m", kit).returncode == 0
    )
    assert cli("check", dump, "-m", kit).returncode == 0

    np.full(3 * 48, np.nan, "<f4").tofile(dump / "h.1.ln_1.bin")
    result = cli("check", dump, "-m", kit, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"], report["first_fault"]) == (1, False, "h.1.ln_1")
    assert [row["name"] for row in report["rows"]] == ["h.0.ln_1", "h.1.ln_1", "h.2.ln_1"]

    for invalid in (
        ["check", dump, "--precision", "int8"],
        ["dump", "-o", dump],
        ["dump", "--ids", "x", "-o", dump],
    ):
        result = cli(*invalid, "-m", kit)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def find_snippet(language, word):
    blocks = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/porting.md").read_text("utf-8"), re.DOTALL)
    return next(block for block in blocks if word in block)


def test_guide_one_liner_passes():
    exec(
        find_snippet("python", "MyGPT"),
        {"npgpt2": npgpt2, "MyGPT": GPT2LMHeadModel, "config": GPT2Config(**TINY)},
    )


@requires_c_compiler
@pytest.mark.slow
def test_guide_commands_print_the_documented_verdict(kit_directory, tmp_path):
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    (tmp_path / "kit").symlink_to(kit_directory)
    script = find_snippet("sh", "-DEPSILON") + find_snippet("sh", "check dump -m kit")
    script = script.replace("npgpt2 ", f"{shlex.quote(sys.executable)} -m npgpt2 ")
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    shown = find_snippet("text", "is h.0.ln_1")
    assert result.returncode == 1 and shown[shown.index("FAIL") :] in result.stdout


def test_llmc_debug_state_is_a_dump(cli, kit, kit_directory, tmp_path):
    paths = npgpt2.export(kit, tmp_path, format="llm.c", ids=[[5, 3, 9, 5], [1, 7, 2, 8]])
    [state] = [path for path in paths if "debug_state" in path.name]
    report = npgpt2.check(kit, state)
    assert report.passed and len(report.rows) == 2 + len(kit.params)
    content = state.read_bytes()
    state.write_bytes(content[: -48 * 4] + bytes(48 * 4))  # the last tensor is ln_f's bias
    result = cli("check", state, "-m", kit_directory, "--json")
    assert (result.returncode, json.loads(result.stdout)["mistakes"]) == (1, ["no bias gradient"])


def test_token_ids_are_checked_without_loading_weights(cli, gpt2, tmp_path, monkeypatch):
    npgpt2.export(gpt2, tmp_path / "vectors", format="tokenizer")
    rows = [vector["ids"] for vector in json.loads((tmp_path / "vectors/tokenizer_vectors.json").read_text())]
    assert npgpt2.check(gpt2, rows) and npgpt2.check(gpt2, gpt2.tokenizer.encode)
    monkeypatch.setattr("npgpt2.cli.check.load_model", None)
    for status, provided in enumerate([rows, [[0], *rows[1:]]]):
        (tmp_path / "ids.txt").write_text(json.dumps(provided))
        result = cli("check", tmp_path / "ids.txt")
        assert (result.returncode, result.stdout[:4]) == (status, ("PASS", "FAIL")[status])
    assert cli("check", tmp_path / "ids.txt", "--plot", tmp_path / "out.png").returncode == 2


@pytest.mark.filterwarnings("ignore")  # torch's exporter
@pytest.mark.slow
def test_guide_onnx_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    npgpt2.kit("kit")
    model = npgpt2.from_pretrained("kit")
    for injected, verdict in (([], "PASS"), (["ReLU"], "The activation is ReLU")):
        port, example = Module(model.params, model.config, *injected), torch.ones(1, 23, dtype=torch.long)
        torch.onnx.export(port, (example,), "port.onnx", input_names=["input_ids"], dynamo=False)
        exec(find_snippet("python", "onnxruntime"), namespace := {})
        assert verdict in " ".join(capsys.readouterr().out.split())
        assert len(namespace["report"].rows) > 40 and namespace["report"].placed[
            "h.0.attn.pattern"
        ].startswith("/Softmax")


@requires_c_compiler
def test_guide_c_dump_function(kit, kit_directory, ids, tmp_path):
    """It replaces the C port's own."""
    source = (ROOT / "tools/port.c").read_text("utf-8")
    source, count = re.subn(
        r"static void dump\(.*?\n}\n", lambda _: find_snippet("c", "fwrite"), source, flags=re.DOTALL
    )
    assert count == 1
    (tmp_path / "port.c").write_text(source)
    (tmp_path / "dump").mkdir()
    subprocess.run(["cc", "-o", "port", "port.c", "-lm"], cwd=tmp_path, check=True)
    inputs = kit_directory / "weights", kit_directory / "activations/input_ids.bin"
    subprocess.run(["./port", *inputs, "dump"], cwd=tmp_path, check=True)
    report = npgpt2.check(kit, tmp_path / "dump")
    assert report.passed and len(report.rows) > 20
