import math

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import npgpt2


def test_known_values(gpt2):
    words = gpt2.surprisal("If you were")
    assert [word.word for word in words] == ["If", "you", "were"]
    assert [word.surprisal for word in words] == pytest.approx([5.35, 0.911, 3.402], abs=1e-3)
    assert [word.uncorrected for word in words] == pytest.approx([5.378, 0.561, 3.755], abs=1e-3)
    assert gpt2.surprisal("If", bits=True)[0].surprisal == pytest.approx(5.35 / math.log(2), abs=2e-3)


def test_words_of_several_tokens_follow_the_formula(gpt2):
    text, encode = "Naïve multilayer perceptrons can't, alas.", gpt2.tokenizer.encode
    logprobs = torch.tensor(gpt2([50256, *encode(text)])).double().log_softmax(-1)
    starts = [i for i in range(50257) if gpt2.tokenizer.token_bytes(i).startswith(b" ")] + [50256]
    ends = [len(encode(" ".join(text.split()[:count]))) for count in range(1, 6)]
    for word, start, end in zip(gpt2.surprisal(text)[1:], ends, ends[1:], strict=False):
        uncorrected = -logprobs[range(start, end), encode(text)[start:end]].sum()
        corrected = uncorrected - logprobs[end, starts].logsumexp(0) + logprobs[start, starts].logsumexp(0)
        assert (word.uncorrected, word.surprisal) == pytest.approx(
            (uncorrected.item(), corrected.item()), abs=1e-3
        )


def test_lists_whitespace_regions_and_ids(gpt2):
    def get_surprisals(words):
        return np.array([word.surprisal for word in words])

    clean = get_surprisals(gpt2.surprisal("The old man"))
    spaced, empty, ids = gpt2.surprisal(["  The\told\n\nman ", "", gpt2.tokenizer.encode("The old man")])
    assert empty == []
    np.testing.assert_allclose([get_surprisals(spaced), get_surprisals(ids)], [clean, clean], atol=1e-3)
    regions = gpt2.surprisal(["The old", "man"], is_split_into_words=True)
    np.testing.assert_allclose(get_surprisals(regions), [clean[:2].sum(), clean[2]], atol=1e-3)
    with pytest.raises(npgpt2.InputError, match="single spaces"):
        gpt2.surprisal([39, 68, 297, 78])  # "Hello", which is one token
    with pytest.raises(npgpt2.InputError, match="blank"):
        gpt2.surprisal(["The", " "], is_split_into_words=True)


def test_unicode_normalization_form_does_not_matter(gpt2):
    (composed,), (decomposed,) = gpt2.surprisal(["caf\u00e9", "cafe\u0301"])
    assert (decomposed.word, decomposed.surprisal) == ("cafe\u0301", composed.surprisal)


def test_a_text_longer_than_the_window_loses_no_word(gpt2):
    text = " ".join(["Supercalifragilistic words"] * 8)
    words = gpt2.surprisal(text, window=8)
    assert len(words) == 16
    assert sum(word.uncorrected for word in words) == pytest.approx(
        -gpt2.score(text, window=8).total, abs=1e-2
    )


def sum_field(words, name="surprisal"):
    return sum(getattr(word, name) for word in words)


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        ("The dog chased a ball .", "The dog chased a ball."),
        ("Well , (he said ) ... it is 5 % ; or .5 ?!", "Well, (he said)... it is 5%; or .5?!"),
        ("He said \"no . \" Then “yes , ” - can't 'go '", "He said \"no.\" Then “yes,” - can't 'go'"),
        ('He said " no', 'He said " no'),
    ],
)
def test_closing_punctuation_has_no_space_and_the_words_sum_to_the_text(gpt2, cells, text):
    words = gpt2.surprisal(cells.split(), is_split_into_words=True)
    assert sum_field(words) == pytest.approx(sum_field(gpt2.surprisal(text)), abs=1e-3)
    assert sum_field(words, "uncorrected") == pytest.approx(-gpt2.score(text).total, abs=1e-3)


def test_there_is_no_correction_where_there_is_no_space(gpt2):
    *_, ball, stop = gpt2.surprisal(["The dog chased a", "ball", "."], is_split_into_words=True)
    *_, typed = gpt2.surprisal("The dog chased a ball .")
    assert (stop.uncorrected, typed.uncorrected) == pytest.approx((5.14, 9.79), abs=0.005)
    logprobs = torch.tensor(gpt2("<|endoftext|>The dog chased a")[-1]).log_softmax(-1)
    starts = [i for i in range(50257) if gpt2.tokenizer.token_bytes(i).startswith(b" ")] + [50256]
    assert ball.surprisal == pytest.approx(ball.uncorrected + logprobs[starts].logsumexp(0).item(), abs=1e-4)
    for word in gpt2.surprisal("我们 的 高兴", join_with=""):
        assert word.surprisal == word.uncorrected


@pytest.mark.parametrize("max_groups", [1, 64])
def test_boundary_inside_a_token_splits_its_probability(gpt2, monkeypatch, max_groups):
    monkeypatch.setattr("npgpt2.scoring.surprisal.MAX_GROUPS_PER_PASS", max_groups)
    logprobs = torch.tensor(gpt2([50256, *gpt2.tokenizer.encode("She is")])[-1]).double().log_softmax(-1)
    starts = [i for i in range(50257) if gpt2.tokenizer.token_bytes(i).startswith(b" walk")]
    stem, whole = -logprobs[starts].logsumexp(0).item(), -logprobs[gpt2.tokenizer.encode(" walking")].item()
    texts = [["She is walk", "ing"], ["He", " ran"], ["She is t", "all"]]
    (_, ending), spaced, _ = gpt2.surprisal(texts, is_split_into_words=True, join_with="")
    assert (ending.surprisal, ending.uncorrected) == pytest.approx((whole - stem,) * 2, abs=1e-3)
    assert sum_field(spaced, "uncorrected") == pytest.approx(-gpt2.score("He ran").total, abs=1e-3)


def test_context_is_not_scored(gpt2):
    def assert_same_words(actual, expected):
        assert [word.word for word in actual] == [word.word for word in expected]
        assert [w.surprisal for w in actual] == pytest.approx([w.surprisal for w in expected], abs=1e-3)

    dog, cat = gpt2.surprisal(["The dog chased a ball", "A cat saw a ball"])
    assert_same_words(gpt2.surprisal("a ball", context=" The dog\nchased "), dog[3:])
    assert_same_words(
        [one for (one,) in gpt2.surprisal("ball", ["The dog chased a", "A cat saw a"])], [dog[-1], cat[-1]]
    )
    assert_same_words(
        [one for (one,) in gpt2.surprisal(["dog", "A"], np.array(["The", ""]))], [dog[1], cat[0]]
    )
    assert gpt2.surprisal(".", "The dog chased a ball")[0].uncorrected == pytest.approx(5.14, abs=0.005)
    with pytest.raises(npgpt2.InputError, match="2 texts but 3 contexts"):
        gpt2.surprisal(["a", "b"], ["c", "d", "e"])


def test_long_context_matches_the_whole_text(gpt2, monkeypatch):
    monkeypatch.setattr("npgpt2.scoring.word_boundaries.CONTEXT_TAIL_LENGTH", 5)
    words = "It was the best of times, it was the worst of times, it was the age of wisdom".split()  # noqa: SIM905
    whole = gpt2.surprisal(" ".join(words), window=6, stride=4)
    contexts = [" ".join(words[:count]) for count in range(len(words))]
    each = gpt2.surprisal(words, contexts, window=6, stride=4)
    assert [one.surprisal for (one,) in each] == pytest.approx([w.surprisal for w in whole], abs=1e-3)


def test_word_repr_and_dataframe(gpt2):
    words = gpt2.surprisal("If you")
    assert repr(words[1]) == "Word('you', surprisal=0.911, uncorrected=0.561)"
    frame = pytest.importorskip("pandas").DataFrame(words)
    assert (list(frame), list(frame.word)) == (["word", "surprisal", "uncorrected"], ["If", "you"])


def test_token_bytes_are_cached(gpt2, monkeypatch):
    first = gpt2.surprisal("If you")
    monkeypatch.delattr(type(gpt2.tokenizer), "token_bytes")
    assert gpt2.surprisal("If you") == first


def make_model_with_tokenizer(token_strings, model, pre_tokenizer, decoder):
    """A random model whose tokenizer puts text in lower case, and tokens around it."""
    library = tokenizers.Tokenizer(
        model({name: id for id, name in enumerate(["<s>", "<unk>", *token_strings])})
    )
    library.normalizer, library.pre_tokenizer, library.decoder = (
        normalizers.Lowercase(),
        pre_tokenizer,
        decoder,
    )
    library.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 0)])
    settings = {"tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}'}
    tokenizer = npgpt2.Tokenizer.from_files({"tokenizer.json": library.to_str().encode()} | settings)
    config = npgpt2.Config(tokenizer.vocab_size, 16, 8, 1, 2, bos_token_id=0, eos_token_id=0)
    model = npgpt2.from_config(config, seed=0, tokenizer=tokenizer, dtype="float64")
    model.params["wte.weight"] *= 30  # so that tokens are far from equally likely
    return model


TOKENIZERS = {  # each encodes "Ab a." with the ids 2, 3, 2, 4
    "WordPiece": (
        ["a", "##b", "."],
        lambda vocab: models.WordPiece(vocab, unk_token="<unk>"),
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
    ),
    "SentencePiece": (
        ["▁a", "b", ".", "a"],
        lambda vocab: models.Unigram([(name, -1.0) for name in vocab], unk_id=1),
        pre_tokenizers.Metaspace(),
        decoders.Metaspace(),
    ),
    "prefix space": (
        ["Ġa", "b", ".", "a", "Ġ"],
        lambda vocab: models.BPE(vocab, [("Ġ", "a")], unk_token="<unk>"),
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        decoders.ByteLevel(),
    ),
}


@pytest.mark.parametrize(
    ("kind", "starts"), [("WordPiece", [0, 1, 2]), ("SentencePiece", [0, 2]), ("prefix space", [0, 2, 6])]
)
def test_other_tokenizers_follow_the_formula(kind, starts):
    model, ids = make_model_with_tokenizer(*TOKENIZERS[kind]), [2, 3, 2, 4]
    assert model.tokenizer.encode("Ab a.") == [0, *ids, 0]
    logprobs = torch.tensor(model([0, *ids])).log_softmax(-1)
    before = np.cumsum([0, *logprobs[range(4), ids]])
    boundary = logprobs[:, starts].logsumexp(1).numpy() * [1, 0, 1, 0, 1]
    expected = -np.diff((before + boundary)[[0, 2, 3, 4]])
    words = model.surprisal(["Ab", "a", "."], is_split_into_words=True)
    assert [word.surprisal for word in words] == pytest.approx(expected)
    assert [word.word for word in model.surprisal(ids)] == ["ab", "a."]
    assert model.surprisal(".", context="Ab a")[0].surprisal == pytest.approx(expected[-1])
    with pytest.raises(npgpt2.InputError, match="cannot encode 'z'"):
        model.surprisal("a z")


def test_tokens_that_end_with_their_space_need_no_correction():
    def bpe(vocab):
        return models.BPE(vocab, [], end_of_word_suffix="</w>")

    model = make_model_with_tokenizer(
        ["a", "a</w>", "b</w>"], bpe, pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    )
    first, second, third = model.score([2, 4, 3]).logprobs
    assert [word.surprisal for word in model.surprisal("ab a")] == pytest.approx([-first - second, -third])


def test_unalignable_words_raise():
    with pytest.raises(npgpt2.InputError, match="where each word ends"):
        make_model_with_tokenizer(["a", "b", "##b"], *TOKENIZERS["WordPiece"][1:]).surprisal(
            "a b", join_with=""
        )
