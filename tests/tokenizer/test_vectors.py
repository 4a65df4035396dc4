"""The tokenizer's vectors, and the check of a port's ids against them."""

import json
import re

import numpy as np
import pytest
from transformers import AutoTokenizer

import npgpt2
from npgpt2.crosscheck.tokenizer.bugs import TOKENIZER_BUGS
from npgpt2.crosscheck.tokenizer.check import check_tokenizer
from npgpt2.crosscheck.tokenizer.vectors import build_vectors, holds_token_ids
from npgpt2.loading import load_tokenizer
from npgpt2.tokenizer import ALPHABET
from tests.crosscheck.marks import mark_slow_except
from tests.tokenizer.port import Port
from tests.tokenizer.samples import trained, write

NAMED = {
    "greedy": "longest-match",
    "first-pair": "leftmost-merge",
    "whole": "no-pattern",
    "ascii": "ascii-pattern",
    "isalpha": "ascii-pattern",
    "no-contractions": "no-contractions",
    "any-case": "contractions-in-any-case",
    "no-lookahead": "white-space-runs",
    "one-space": "white-space-runs",
    "strip": "white-space-lost",
    "signed": "bytes-dropped",
    "mojibake": "bytes-encoded-twice",
    "wide-chars": "characters-as-bytes",
    "greedy isalpha": "longest-match ascii-pattern",
    "isalpha no-contractions no-lookahead": "ascii-pattern no-contractions white-space-runs",
}
UNNAMED = {
    "lower": "common-words",
    "crlf": "white-space",
    "nfc": "accents",
    "buffer": "repeats",
    "off-by-one": "common-words",
    "no-ll": "contractions",
    "three-digits": "numbers",
    "last-rank": "common-words",
    "greedy nfc": "accents",
}


@pytest.fixture(scope="module")
def exported(gpt2, tmp_path_factory):
    npgpt2.export(gpt2, directory := tmp_path_factory.mktemp("vectors"), format="tokenizer")
    return directory


@pytest.fixture(scope="module")
def port(exported):
    return Port(exported)


@pytest.fixture(scope="module")
def vectors(exported):
    return json.loads((exported / "tokenizer_vectors.json").read_text("ascii"))


def test_vector_ids_match_transformers(vectors):
    oracle = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert [vector["ids"] for vector in vectors] == [oracle.encode(vector["text"]) for vector in vectors]
    assert len(vectors) == 104  # ports keep the list


def test_correct_port_passes(gpt2, port):
    report = check_tokenizer(gpt2.tokenizer, port.encode)
    assert report and str(report) == "PASS: all 104 texts have the right ids."
    report = check_tokenizer(gpt2.tokenizer, lambda text: port.encode(text, ["plain-specials"]))
    assert report and "plain characters" in str(report)


@pytest.mark.parametrize("bugs", NAMED)
def test_known_bugs_are_named(gpt2, port, bugs):
    report = check_tokenizer(gpt2.tokenizer, lambda text: port.encode(text, bugs.split()))
    assert not report and report.mistakes == NAMED[bugs].split()
    assert json.loads(json.dumps(report.as_dict()))["mistakes"] == report.mistakes
    assert len(str(report).splitlines()) < 22


def test_every_known_bug_is_injected():
    assert {bug.name for bug in TOKENIZER_BUGS} <= set(NAMED.values())


@pytest.mark.parametrize("bugs", mark_slow_except(UNNAMED, "lower", "no-ll"))
def test_unknown_bug_is_located_and_unnamed(gpt2, port, bugs):
    report = check_tokenizer(gpt2.tokenizer, lambda text: port.encode(text, bugs.split()))
    assert UNNAMED[bugs] in report.faults
    assert (report.mistakes, report.diagnosis) == ([], None) and "No known bug" in str(report)


def test_report_shows_where_tokens_diverge(gpt2, port):
    text = str(check_tokenizer(gpt2.tokenizer, lambda text: port.encode(text, ["no-contractions"])))
    assert """"don't": got "'" 't', not "'t"\n""" in text and "These kinds pass: common-words" in text
    text = str(check_tokenizer(gpt2.tokenizer, lambda text: [-1, 10**9]))
    assert "<no token has id -1>" in text and text.replace("\n", "").isprintable()


def test_small_vocabulary_gets_no_wrong_name(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path / "model", {"tokenizer.json": trained("byte-level")}))
    npgpt2.export(tokenizer, tmp_path / "out", format="tokenizer")
    port = Port(tmp_path / "out")
    for bugs, names in NAMED.items():
        report = check_tokenizer(tokenizer, lambda text, bugs=bugs: port.encode(text, bugs.split()))
        alternatives = re.split(r"\(\d+\) ", report.diagnosis or "")
        named = [{bug.name for bug in TOKENIZER_BUGS if bug.message in text} for text in alternatives]
        fits = [each <= set(names.split()) for each in named if each]
        assert any(fits) or set(report.faults) <= {"special-tokens"}, bugs


@pytest.mark.parametrize("kind", ["wordpiece", "llama", "t5", "suffixes"])
def test_other_kinds_of_tokenizer(tmp_path, cli, kind):
    name = "BertTokenizer" if kind == "wordpiece" else "PreTrainedTokenizerFast"
    directory = write(
        tmp_path, {"tokenizer.json": trained(kind), "tokenizer_config.json": {"tokenizer_class": name}}
    )
    (directory / "model.safetensors").write_text("never read")
    assert cli("export", "--format", "tokenizer", "-m", directory, "-o", directory / "out").returncode == 0
    tokenizer, oracle = load_tokenizer(directory / "out"), AutoTokenizer.from_pretrained(directory)
    assert check_tokenizer(tokenizer, oracle.encode)
    assert check_tokenizer(tokenizer, lambda text: oracle.encode(text, add_special_tokens=False))
    report = check_tokenizer(tokenizer, lambda text: oracle.encode(text.replace("'", "")))
    assert "contractions" in report.faults and not report.mistakes


def test_texts_that_the_vocabulary_cannot_encode_are_omitted():
    tokenizer = npgpt2.Tokenizer({token: id for id, token in enumerate(ALPHABET[:128])}, [])
    texts = [vector.text for vector in build_vectors(tokenizer)]
    assert "Hello world" in texts and all(map(str.isascii, texts))
    assert check_tokenizer(tokenizer, [list(text.encode()) for text in texts])


FORMS = {
    "spaces": lambda rows: "".join(" ".join(map(str, row)) + " \n" for row in rows),
    "windows": lambda rows: "\ufeff" + "\r\n".join(",".join(map(str, row)) for row in rows),
    "spaced out": lambda rows: "\n" + "\n\n".join("\t".join(map(str, row)) for row in rows) + "\n\n\n",
    "lists": lambda rows: "\n".join(map(str, rows)),
    "numpy": lambda rows: "\n".join(str(np.array(row)) for row in rows),
    "json": lambda rows: json.dumps(rows, indent=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_id_file_formats_are_read(gpt2, vectors, tmp_path, form):
    rows, path = [vector["ids"] for vector in vectors], tmp_path / "ids"
    path.write_bytes(FORMS[form](rows).encode())
    assert holds_token_ids(path) and check_tokenizer(gpt2.tokenizer, path)
    if form != "spaced out":
        rows[4] = []
        path.write_bytes(FORMS[form](rows).encode())
        assert [(f.number, f.found) for f in check_tokenizer(gpt2.tokenizer, str(path)).failures] == [(5, [])]


def test_invalid_ids_raise(gpt2, vectors, tmp_path):
    rows = [vector["ids"] for vector in vectors]
    (path := tmp_path / "ids.txt").write_text("loading\n" + FORMS["spaces"](rows))
    for source, cause in [
        (path, "line 1 holds 'loading'"),
        (rows[1:], "103 texts"),
        (rows[0], "text 1"),
        ([[1.5]] * len(rows), "text 1"),
        (lambda text: None, "text 1"),
    ]:
        assert holds_token_ids(source)
        with pytest.raises(npgpt2.InputError, match=cause):
            check_tokenizer(gpt2.tokenizer, source)


def test_no_dump_holds_token_ids(tiny, tmp_path):
    paths = [tmp_path / name for name in ("dump.safetensors", "dump.npz", "dump")]
    dumps = [npgpt2.dump(tiny, [1, 2], path) for path in paths]
    assert not any(map(holds_token_ids, [*paths, dumps[0], tmp_path / "absent.txt", None]))


def test_text_file_holds_the_same_vectors_as_json(exported, vectors):
    lines = (exported / "tokenizer_vectors.txt").read_text("ascii").splitlines()
    assert lines[1] == "common-words 1 97 1 64"
    for line, vector in zip(lines, vectors, strict=True):
        kind, *fields = line.split(" ")
        text, ids = vector["text"].encode(), vector["ids"]
        assert (kind, list(map(int, fields))) == (vector["kind"], [len(text), *text, len(ids), *ids])
