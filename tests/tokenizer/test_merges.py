"""tiktoken is used only where it gives what the list of merges gives."""

import hashlib
import itertools
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models

import npgpt2
from npgpt2.loading import load_tokenizer
from npgpt2.tokenizer.encoders import GPT2_MERGES_SHA256, is_tiktoken_compatible
from tests.tokenizer.samples import get_legacy_files, trained, write

WORDS = ["".join(letters) for length in range(1, 8) for letters in itertools.product("ab", repeat=length)]


@st.composite
def random_merges(draw):
    tokens, pairs = ["a", "b"], []
    for _ in range(draw(st.integers(1, 7))):
        pair = draw(st.sampled_from(tokens)), draw(st.sampled_from(tokens))
        if pair not in pairs:
            pairs.append(pair)
            tokens.append("".join(pair))
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    return vocab, draw(st.just(pairs) | st.permutations(pairs))


@pytest.mark.slow
@settings(max_examples=300)
@given(random_merges())
def test_random_merges_match_tokenizers_library(vocab_and_pairs):
    vocab, pairs = vocab_and_pairs
    tokenizer, reference = npgpt2.Tokenizer(vocab, list(map(" ".join, pairs))), models.BPE(vocab, pairs)
    for word in [*WORDS, *vocab]:
        assert tokenizer.encode(word) == [token.id for token in reference.tokenize(word)]


def test_unlisted_pair_is_not_merged(tmp_path):
    vocab = {"a": 0, "b": 1, "c": 2, "bc": 3, "ab": 4, "abc": 5}
    tokenizer = load_tokenizer(write(tmp_path, {"vocab.json": vocab, "merges.txt": "b c\na b\nab c\n"}))
    assert tokenizer.pieces(tokenizer.encode("abc")) == ["a", "bc"]


def test_gpt2_merges_match_checksum_and_are_tiktoken_compatible(gpt2):
    assert hashlib.sha256("\n".join(gpt2.tokenizer.merges).encode()).hexdigest() == GPT2_MERGES_SHA256
    assert is_tiktoken_compatible(gpt2.tokenizer.merges)


def test_trained_merges_need_no_library(tmp_path, monkeypatch):
    reference = trained("byte-level")
    files = get_legacy_files(reference) | {
        "tokenizer_config.json": {"add_bos_token": True, "pad_token": "<pad>"}
    }
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert load_tokenizer(write(tmp_path, files)).encode("the<pad>") == [0, *reference.encode("the").ids, 400]
    with pytest.raises(npgpt2.ResourceError, match="merges that tiktoken would misapply"):
        npgpt2.Tokenizer({"a": 0, "aa": 1, "aaa": 2}, ["a a", "a aa"]).encode("a")
