import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import npgpt2
from npgpt2.engine import Engine
from npgpt2.scoring import windows
from tests.oracle import oracle_logits, oracle_logprobs, pretrained_oracle, random_ids

SEQUENCES = st.lists(st.integers(0, 2), max_size=9)  # few kinds of token, so that prefixes are shared


@settings(max_examples=40)
@given(st.lists(st.tuples(SEQUENCES, SEQUENCES.filter(len)), min_size=1, max_size=8))
def test_scores_in_any_batch_match_transformers(tiny, oracle, pairs):
    contexts, texts = zip(*pairs, strict=True)
    for (context, ids), score in zip(pairs, tiny.score(texts, contexts), strict=True):
        np.testing.assert_allclose(
            score.logprobs, oracle_logprobs(oracle, [100, *context, *ids])[len(context) :]
        )
        assert (score.ids, score.total) == (ids, pytest.approx(sum(score.logprobs)))


@pytest.mark.slow
def test_gpt2_scores_ranks_and_entropies(gpt2):
    oracle = pretrained_oracle("openai-community/gpt2")
    texts = ["Colourless green ideas sleep furiously. " * 12, "The", "The cat sat on the mat.", "日本語"]
    options = {"ranks": True, "entropies": True}
    for text, batched in zip(texts, gpt2.score(texts, **options), strict=True):
        logits = torch.tensor(oracle_logits(oracle, [50256, *batched.ids])[:-1])
        target_logits = logits[range(len(logits)), batched.ids]
        for score in (batched, gpt2.score(text, **options)):
            assert score.logprobs == pytest.approx((target_logits - logits.logsumexp(-1)).tolist(), abs=1e-3)
            best, worst = ((logits > target_logits[:, None] + tie).sum(-1).numpy() for tie in (1e-4, -1e-4))
            assert (
                (best < score.ranks) & (score.ranks <= worst)
            ).all()  # exact, but for ties within rounding
            entropies = torch.distributions.Categorical(logits=logits).entropy()
            assert score.entropies == pytest.approx(entropies.tolist(), abs=1e-3)


def test_is_greedy(tiny):
    ids = tiny.generate([100, 4], 9, ignore_eos=True).ids
    scores = tiny.score([ids, [*ids[:-1], ids[-1] ^ 1]], context=[4])
    assert [score.is_greedy for score in scores] == [True, False]


def test_first_token_has_no_score_without_bos(gpt2):
    score = gpt2.score("Hello World", bos=False, ranks=True, entropies=True)
    assert (math.isnan(score.logprobs[0]), math.isnan(score.entropies[0]), score.ranks[0]) == (
        True,
        True,
        None,
    )
    assert score.total == pytest.approx(gpt2.score(" World", context="Hello", bos=False).total, abs=1e-4)
    assert gpt2.score("Hello", bos=False).total == gpt2.score("").total == 0


def test_context_and_continuation_are_tokenized_separately(gpt2):
    assert gpt2.score("ilayer", context="A mult").ids == gpt2.tokenizer.encode("ilayer")
    assert gpt2.score("World", context="Hello ") == gpt2.score(" World", context="Hello")


def test_shared_context_is_computed_once_and_logits_only_for_targets(tiny, monkeypatch):
    pack_sizes, scored, hidden, stats = [], [], Engine.compute_hidden, windows.compute_logit_stats
    monkeypatch.setattr(
        Engine, "compute_hidden", lambda self, pack: pack_sizes.append(pack.size) or hidden(self, pack)
    )
    monkeypatch.setattr(windows, "compute_logit_stats", lambda *a: scored.append(len(a[1])) or stats(*a))
    first, second = [1] * 30, [2] * 20
    tiny.score([[5, 6], [5, 6], [7, 8, 9], [10]], [first, second, first, second])
    assert (pack_sizes, scored) == ([1 + 30 + 20 + 1 + 1 + 2], [8])


def test_results_are_in_input_order(tiny):
    texts = [random_ids(1 + seed % 40, seed=seed) for seed in range(400)]
    for ids, score in list(zip(texts, tiny.score(texts), strict=True))[::13]:
        np.testing.assert_allclose(score.logprobs, tiny.score(ids).logprobs)


@pytest.mark.parametrize(
    ("length", "window", "stride"), [*((10, 4, s) for s in (1, 2, 3, 4)), (130, 48, None)]
)
def test_each_token_is_scored_once_with_the_most_context(tiny, oracle, length, window, stride):
    ids, step = random_ids(length), stride or window // 2
    starts = [max(0, math.ceil((i - window) / step) * step) for i in range(length)]
    expected = [oracle_logprobs(oracle, ids[starts[i] : i + 1])[-1] for i in range(1, length)]
    options = {"window": window, "stride": stride, "bos": False}
    np.testing.assert_allclose(tiny.score(ids, **options).logprobs[1:], expected)
    np.testing.assert_allclose(tiny.score(ids[-3:], ids[:-3], **options).logprobs, expected[-3:])
    result = tiny.perplexity(ids, **options)
    assert (result.n_tokens, result.window, result.stride, result.bos) == (length - 1, window, step, False)
    assert result.perplexity == pytest.approx(math.exp(-np.mean(expected)))


def test_bits_per_byte(gpt2):
    result, score = gpt2.perplexity("naïve café"), gpt2.score("naïve café")
    assert result.bits_per_byte == pytest.approx(-score.total / math.log(2) / 12)
    assert (result.model, result.n_tokens) == ("openai-community/gpt2", len(score.ids))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("Hello", {"bos": False}, "one token"),
        ("Hello", {"stride": 1025}, "stride"),
        ("Hello", {"stride": 0}, "stride"),
        ("Hello", {"window": 2000}, "window"),
    ],
)
def test_perplexity_rejects_invalid_arguments(gpt2, text, options, message):
    with pytest.raises(npgpt2.InputError, match=message):
        gpt2.perplexity(text, **options)


def test_contexts_must_pair_with_texts(gpt2):
    with pytest.raises(npgpt2.InputError, match="2 texts but 3 contexts"):
        gpt2.score(["a", "b"], ["c", "d", "e"])


def test_perplexity_without_bos_matches_transformers_loss(tiny, oracle):
    ids = torch.tensor([random_ids(30)])
    expected = oracle(ids, labels=ids).loss.item()
    assert math.log(tiny.perplexity(ids[0], bos=False).perplexity) == pytest.approx(expected)


@pytest.mark.slow
def test_long_context_is_not_copied_for_each_text(tiny):
    context, texts = random_ids(80_000), random_ids(500, 2)
    tracemalloc.start()
    try:
        scores = tiny.score(texts, context)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30e6  # a copy for each text is 160 MB
    np.testing.assert_allclose(scores[7].logprobs, tiny.score(context + texts[7]).logprobs[-2:])
