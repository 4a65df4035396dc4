import numpy as np
import pytest
from hypothesis import given, settings
from transformers import GPT2Tokenizer

import npgpt2
from npgpt2 import InputError
from npgpt2.checkpoint.source import read_source
from npgpt2.loading import load_tokenizer
from tests.tokenizer.samples import TEXTS


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer("openai-community/gpt2")


@pytest.fixture(scope="module")
def reference():
    return GPT2Tokenizer.from_pretrained(
        read_source("gpt2", None, lambda source: source.find("tokenizer.json").parent)
    )


@settings(max_examples=500)
@given(TEXTS)
def test_gpt2_equals_transformers_and_round_trips(tokenizer, reference, text):
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.encode(text, special_tokens=False) == reference.encode(text, split_special_tokens=True)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_every_token_decodes_as_in_transformers(tokenizer, reference):
    ids = range(tokenizer.vocab_size)
    assert tokenizer.pieces(ids) == reference.backend_tokenizer.decode_batch([[id] for id in ids], False)
    assert (tokenizer.vocab_size, tokenizer.eot_id) == (50257, 50256)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("", []),
        ("Hello world ", [15496, 995, 220]),
        ("a\n\nb", [64, 198, 198, 65]),
        ("a\n\n", [64, 628]),
        (" gracefully", [11542, 2759]),
        ("####", [4242]),
        ("don’t", [9099, 447, 247, 83]),
        ("a<|endoftext|>b", [64, 50256, 65]),
    ],
)
def test_known_ids(tokenizer, text, ids):
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(np.array(ids, int)) == text


def test_incomplete_utf8_characters(tokenizer):
    assert tokenizer.decode([8582, 97]) == "\ufffd"
    assert tokenizer.token_bytes(447) + tokenizer.token_bytes(np.int32(247)) == "’".encode()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" " * 10**6 + "a", "whitespace"),
        ("a\ud800", "character 1 is the lone surrogate"),
        (b"a", "not bytes"),
    ],
    ids=["spaces", "surrogate", "bytes"],
)
def test_invalid_text_raises(tokenizer, text, cause):
    with pytest.raises(InputError, match=cause):
        tokenizer.encode(text)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([-1], "id -1 is outside"),
        ([50257], "id 50257"),
        ([3.5], "id 3.5"),
        ([[1]], r"id \[1\]"),
        (5, "not int"),
    ],
)
def test_invalid_ids_raise(tokenizer, ids, cause):
    with pytest.raises(InputError, match=cause):
        tokenizer.decode(ids)


def test_gaps_and_missing_bytes():
    tokenizer = npgpt2.Tokenizer({"a": 0, "b": 1, "ab": 5}, ["a b"])
    assert (tokenizer.encode("aba"), tokenizer.vocab_size, tokenizer.eot_id) == ([5, 0], 6, None)
    assert tokenizer.token_bytes(3) == b""
    with pytest.raises(InputError, match="no token for the byte b'c'"):
        tokenizer.encode("abc")


def test_transformers_keywords_raise_with_their_equivalents(tokenizer):
    with pytest.raises(InputError, match=r"encode has no parameter 'return_tensors' \(drop it"):
        tokenizer.encode("a", return_tensors="pt")
    with pytest.raises(InputError, match=r"decode has no parameter 'skip_special_tokens' \(drop those ids"):
        tokenizer.decode([64], skip_special_tokens=True)
    with pytest.raises(InputError, match=r"use tokenizer\.encode"):
        tokenizer("a", return_tensors="pt")
    with pytest.raises(InputError, match=r"'pad_token_id' \(drop it.*'torch_dtype' \(it has .*dtype"):
        npgpt2.from_pretrained(name="gpt2", pad_token_id=0, torch_dtype="auto")
    assert tokenizer.decode(ids=tokenizer.encode(text="a")) == "a"
