"""No command writes over what it reads."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

import npgpt2
from npgpt2.tokenizer import Tokenizer

TINY = {"vocab_size": 3, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0}

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="creates symlinks")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = npgpt2.from_config(TINY, seed=0, tokenizer=Tokenizer({"a": 0, "b": 1, "Ġ": 2}, []))
    model.save("M")
    npgpt2.dump(model, "ab", "dump")
    npgpt2.dump(model, "ab", "dump.npz")
    Path("story.txt").write_text("a b")
    shutil.copy("M/config.json", "mine.json")

    shutil.copytree("M", "S")
    Path("S/model.safetensors").rename("S/part.safetensors")
    Path("S/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"all": "part.safetensors"}}))

    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "M"}))

    repository, commit = Path("hub/models--some--model"), "0" * 40
    shutil.copytree("M", repository / "blobs")
    for part in ("refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for blob in (repository / "blobs").iterdir():
        (repository / "snapshots" / commit / blob.name).symlink_to(blob.absolute())

    links = {"story.png": "story.txt", "dump.png": "dump.npz", "logits.png": "dump/logits.npy", "L": "M"}
    for link, target in (links | {"hub.npz": repository / "blobs/model.safetensors"}).items():
        Path(link).symlink_to(target)
    os.link("story.txt", "hard.csv")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "surprisal story.txt -m M -o story.txt",
        "surprisal story.txt -m M -o M/../hard.csv",
        "surprisal story.txt -m M -o M/tokenizer.json",
        "surprisal story.txt -m M --config mine.json -o mine.json",
        "surprisal story.txt -m S --tokenizer L -o M/vocab.json",
        "plot surprisal -f story.txt -m M -o story.png",
        "dump ab -m M -o M/model.safetensors",
        "dump ab -m M/model.safetensors -o L/model.safetensors",
        "dump ab -m S -o S/part.safetensors",
        "dump ab -m S -o S/model.safetensors",  # which would be loaded in place of the shards
        "dump ab -m adapter -o M/model.safetensors",
        "dump ab -m adapter -o adapter/adapter_model.safetensors",
        "dump ab -m some/model -o hub.npz",
        "check dump.npz -m M --plot dump.png",
        "check dump -m M --plot logits.png",
    ],
)
def test_output_that_is_an_input_is_rejected(cli, line):
    before, result = read_files(), cli(*line.split())
    assert (result.returncode, result.stderr.count("choose another name"), read_files()) == (2, 1, before)


@pytest.mark.slow
def test_redirected_streams_are_checked(shell):
    with Path("story.txt").open() as story:
        assert b"it is the input" in shell("surprisal", "-", "-m", "M", "-o", "story.txt", stdin=story).stderr
    assert os.system(f"{sys.executable} -m npgpt2 score -f story.txt -m M >> story.txt 2> {os.devnull}")
    assert os.system(f"{sys.executable} -m npgpt2 predict -m M < story.txt >> story.txt 2> {os.devnull}")
    assert Path("story.txt").read_text() == "a b"


@pytest.mark.parametrize(
    "line", ["dump ab -m M -o M/ref.safetensors", "surprisal story.txt -m M -o M/out.json"]
)
def test_earlier_output_beside_model_is_replaced(cli, line):
    assert [cli(*line.split()).returncode for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("change", [lambda model: model, lambda model: model.to(dtype="float64")])
def test_dump_function_does_not_overwrite_model(change):
    model, before = change(npgpt2.from_pretrained("M")), read_files()
    with pytest.raises(npgpt2.InputError, match="one of the files"):
        npgpt2.dump(model, "ab", "L/model.safetensors")
    assert read_files() == before
