import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import npgpt2
from npgpt2.generation.config import GenerationConfig
from npgpt2.generation.sampling import (
    apply_filters,
    compute_weights,
    draw_noise,
    find_top_k_candidates,
    process_logits,
    sample_categorical,
)
from npgpt2.generation.sequence import SequenceState
from tests.oracle import tiny_pair

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
OPTIONS = {
    "temperature": st.floats(0.2, 5),
    "top_k": st.integers(1, 600),
    "top_p": st.floats(1e-6, 0.9999),
    "min_p": st.floats(0, 1),
}


def compute_filtered_weights(logits, config):
    weights, _ = compute_weights(logits, max(config.temperature or 1, 1e-30))
    return apply_filters(weights, logits, config)


@given(st.integers(0, 999), st.fixed_dictionaries({}, optional=OPTIONS))
def test_filters_keep_what_transformers_keeps(seed, options):
    logits = np.random.default_rng(seed).normal(-100, 3, (3, 500))
    expected = torch.tensor(logits)
    for name, warper in WARPERS.items():
        if name in options:
            expected = warper(options[name])(None, expected)
    weights = compute_filtered_weights(logits, GenerationConfig(**options))
    np.testing.assert_array_equal(weights > 0, expected.isfinite())
    np.testing.assert_allclose(weights / weights.sum(-1, keepdims=True), expected.softmax(-1))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0.9}, 2),
        ({"top_p": 1}, 3),
        ({"top_p": 1e-8}, 1),
        ({"top_k": 99}, 3),
        ({"temperature": 1e-99}, 1),
    ],
)
def test_filter_edge_cases(options, kept):
    weights = compute_filtered_weights(
        np.log([[0.5, 0.41, 0.09]], dtype="float32"), GenerationConfig(**options)
    )
    assert np.flatnonzero(weights > 0).tolist() == list(range(kept))


@given(st.integers(0, 999), st.integers(1, 5000), st.integers(1, 300), st.sampled_from([0, 3, 9]))
def test_top_k_candidates_hold_the_largest_of_every_row(seed, size, count, decimals):
    x, count = np.random.default_rng(seed).normal(size=(4, size)).round(decimals), min(count, size)
    x[0, -1], x[1, 2:], x[2, seed % size] = 9, -np.inf, np.nan
    np.testing.assert_array_equal(
        np.sort(x[:, find_top_k_candidates(x, count)])[:, -count:], np.sort(x)[:, -count:]
    )


def test_top_k_candidates_are_few():
    assert len(find_top_k_candidates(np.random.default_rng(0).normal(size=(4, 50257)), 8)) < 40


def test_the_penalty_lowers_negative_and_positive_logits():
    logits = np.array([[-100.0, 3, 3]])
    config = GenerationConfig(repetition_penalty=1.5)
    row = SequenceState([0, 1, 1], config, 9, set(), None)
    assert process_logits(logits, [row], config).tolist() == [[-150, 2, 3]]


def test_draws_follow_the_weights():
    weights, count = np.array([0, 1, 5, 0, 0, 0, 0, 0, 2, 9, 3]) / 20, 20_000
    tokens = sample_categorical(
        np.tile(weights, (count, 1)), draw_noise([SimpleNamespace(rng=np.random.default_rng(0))] * count, 11)
    )
    shares = np.bincount(tokens, minlength=11) / count
    assert (np.abs(shares - weights) <= 4 * np.sqrt(weights * (1 - weights) / count)).all()


def test_sampling_is_on_only_when_asked_for(tiny):
    greedy = tiny.generate([1], 20).ids
    assert tiny.generate([1], 20, temperature=0, top_k=5).ids == tiny.generate([1], 20, top_k=1).ids == greedy
    texts = {tuple(tiny.generate([1], 20, top_p=0.9, seed=seed).ids) for seed in (0, 0, 1, None, None)}
    assert len(texts | {tuple(greedy)}) == 5


def test_banning_every_token_is_an_error():
    model, _ = tiny_pair(vocab_size=9, bos_token_id=None, eos_token_id=None)
    with pytest.raises(npgpt2.InputError, match="no token is left"):
        model.generate([1], 20, no_repeat_ngram_size=1)
    with pytest.raises(npgpt2.InputError, match="no token is left"):
        model.generate([list(range(8)), [0]], 3, no_repeat_ngram_size=1, num_beams=2)


def test_numpy_numbers_are_options_too(tiny):
    options = {"max_new_tokens": 9, "top_k": 5, "no_repeat_ngram_size": 4, "seed": 0}
    assert tiny.generate([1], **{k: np.uint8(v) for k, v in options.items()}) == tiny.generate([1], **options)


def test_one_seed_gives_different_prompts_independent_draws(gpt2):
    names = "Ann Bob Cat Dan Eve Fay Gus Hal Ian Joy Kim Lee Max Ned Pam Ray Sam Tom Uma Val".split()  # noqa: SIM905
    results = gpt2.generate([f"{name} works as a" for name in names], 1, temperature=1, seed=1)
    assert len({result.text for result in results}) >= 15


def test_samples_follow_the_model_across_prompts_and_repeats(tiny):
    patch = {"logits": lambda x: np.where(np.arange(101) < 4, 0 * x, -np.inf)}
    for prompts in [[[7]] * 400, [[i // 20, i % 20] for i in range(400)]]:
        tokens = [result.ids[0] for result in tiny.generate(prompts, 1, temperature=1, seed=1, patch=patch)]
        assert np.abs(np.bincount(tokens) - 100).max() < 35  # four standard deviations


def test_repeats_differ_and_are_repeatable(tiny):
    options = {"temperature": 1, "seed": 0, "ignore_eos": True}
    results = tiny.generate([[1, 2]] * 20, 12, **options)
    assert len({tuple(result.ids) for result in results}) == 20
    assert [result.ids for result in tiny.generate([1, 2], 12, num_return_sequences=20, **options)] == [
        result.ids for result in results
    ]
    nested = tiny.generate([[3], [1, 2]], 12, num_return_sequences=2, **options)
    assert [result.ids for result in nested[1]] == [result.ids for result in results[:2]]


def test_a_file_of_prompts_is_one_call(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("npgpt2.cli.arguments.read_lines", lambda file: ([line.strip()] for line in file))
    (tmp_path / "prompts").write_text("Hello\n" * 3)
    result = cli("generate", "--lines", "-f", tmp_path / "prompts", "-n", 5, "--seed", 0, "--top-k", 999)
    assert len({json.loads(line)["text"] for line in result.stdout.splitlines()}) == 3


@given(st.lists(st.integers(0, 2), min_size=1, max_size=70), st.integers(1, 70), st.integers(1, 4))
def test_incremental_ngram_bans_equal_a_full_scan(tokens, prompt, n):
    config = GenerationConfig(max_new_tokens=99, no_repeat_ngram_size=n)
    sequence = SequenceState(tokens[:prompt], config, 999, set(), None)
    for token in tokens[prompt:]:
        sequence.fork(token + 1, 0.0)  # another beam
        sequence = sequence.fork(token, 0.0)
    ngrams = [tokens[i : i + n] for i in range(len(tokens) - n + 1)]
    expected = {ngram[-1] for ngram in ngrams if ngram[:-1] == tokens[len(tokens) - n + 1 :]}
    assert set(np.flatnonzero(np.isneginf(process_logits(np.zeros((1, 4)), [sequence], config)))) == expected
