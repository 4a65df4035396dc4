import tracemalloc

import numpy as np
import pytest
import torch

import npgpt2
from npgpt2.generation.prompt_lookup import NgramDrafter
from npgpt2.generation.runner import ModelRunner
from tests.oracle import oracle_generate, oracle_logprobs, pretrained_oracle, random_ids, tiny_pair

PENALTIES = [{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 1}]
PROMPTS = [random_ids(length, seed=length) for length in (1, 20, 3, 9, 2, 14)] + [[5, 100, 6]]


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("num_beams", [1, 2, 5])
@pytest.mark.parametrize("eos", [100, list(range(0, 100, 9))])
def test_ids_equal_those_of_transformers(penalty, num_beams, eos):
    model, oracle = tiny_pair(eos_token_id=eos)
    options = penalty | {"num_beams": num_beams}
    for prompt, result in zip(PROMPTS, model.generate(PROMPTS, 16, **options), strict=True):
        assert result.ids == oracle_generate(oracle, prompt, 16, **options)
        assert result.finish_reason == ("eos" if result.ids[-1] in np.atleast_1d(eos) else "length")
        np.testing.assert_allclose(
            result.logprobs, oracle_logprobs(oracle, prompt + result.ids)[len(prompt) - 1 :]
        )


@pytest.mark.slow
def test_gpt2_ids_equal_those_of_transformers(gpt2):
    oracle = pretrained_oracle("openai-community/gpt2", torch.float32)
    prompt = gpt2.tokenizer.encode("I enjoy walking with my cute dog")
    for options in [{}, {"repetition_penalty": 1.3}, {"num_beams": 4, "no_repeat_ngram_size": 2}]:
        assert gpt2.generate(prompt, 40, **options).ids == oracle_generate(oracle, prompt, 40, **options)
    assert gpt2.generate([464, 3290], 8).ids == [373, 1043, 287, 257, 2214, 1474, 262, 16246]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.3, "seed": 1},
        {"top_p": 0.8, "seed": 2, "slide": True},
        {"num_beams": 3, "slide": True},
    ],
)
def test_generation_is_batch_invariant(options):
    model, _ = tiny_pair(eos_token_id=[3, 50])
    repeats = 20 if "seed" in options else 1
    alone = [model.generate(prompt, 70, num_return_sequences=repeats, **options) for prompt in PROMPTS]
    for index, result in enumerate(model.generate(PROMPTS * 20, 70, **options)):
        expected = alone[index % len(PROMPTS)][index // len(PROMPTS) % repeats]
        assert (result.ids, result.finish_reason) == (expected.ids, expected.finish_reason)
        np.testing.assert_allclose(result.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("lengths", "beams", "sizes"),
    [([3] * 130, 1, [65, 65]), ([3] * 33, 4, [17, 16]), ([3] * 2, 129, [1, 1]), ([3, 9] * 64, 1, [128])],
)
def test_batches_are_even(tiny, monkeypatch, lengths, beams, sizes):
    batch_sizes, start = [], ModelRunner.prefill
    monkeypatch.setattr(
        ModelRunner, "prefill", lambda self, rows: batch_sizes.append(len(rows)) or start(self, rows)
    )
    tiny.generate([random_ids(length) for length in lengths], 1, num_beams=beams)
    assert batch_sizes == sizes


def test_rows_that_end_early_leave_the_logits_in_order(monkeypatch):
    model, _ = tiny_pair(eos_token_id=list(range(0, 100, 9)))
    orders, step = [], ModelRunner.step

    def record_rows(runner, sequences, new_ids):
        logits = step(runner, sequences, new_ids)
        orders.append([sequence.cache_row for sequence in sequences])
        return logits

    monkeypatch.setattr(ModelRunner, "step", record_rows)
    model.generate(PROMPTS * 9, 30, temperature=1, seed=0)
    assert len(set(map(len, orders))) > 5
    assert all(order == sorted(order) for order in orders)


@pytest.mark.slow
def test_a_seed_gives_one_text_despite_float32_rounding(gpt2):
    prompts, options = (
        ["The", "A much longer prompt<|endoftext|> than the first"],
        {"temperature": 1.2, "seed": 3},
    )
    assert [result.ids for result in gpt2.generate(prompts, 40, **options)] == [
        gpt2.generate(prompt, 40, **options).ids for prompt in prompts
    ]


@pytest.mark.parametrize("stride", [1, 7, None, 48])
def test_the_window_slides_by_the_stride(tiny, stride):
    tokens, start = random_ids(40), 0
    result = tiny.generate(tokens, 70, slide=True, stride=stride, ignore_eos=True)
    for _ in range(70):
        start += (stride or 24) * (len(tokens) - start > 48)
        tokens.append(tiny(tokens[start:])[-1].argmax())
    assert (result.ids, result.finish_reason) == (tokens[40:], "length")


@pytest.mark.slow
def test_a_full_context_gives_one_token(gpt2):
    result = gpt2.generate([262] * 1024)
    assert (len(result.ids), result.finish_reason) == (1, "context")


def test_an_empty_prompt_starts_from_the_bos_token(gpt2):
    assert gpt2.generate("", 4) == gpt2.generate([50256], 4)
    assert gpt2.generate("Hi", 0).ids == list(gpt2.stream("Hi", 0)) == []


@pytest.mark.parametrize("options", [{}, {"temperature": 100, "seed": 0}, {"num_beams": 2}])
@pytest.mark.parametrize(("rows", "value", "tokenizer"), [(9, 1e-9, True), (47, 1e-9, False), (9, 0, False)])
def test_padding_rows_are_never_generated_or_scored(gpt2, options, rows, value, tokenizer):
    weight, ids = np.pad(gpt2.params["wte.weight"], [(0, rows), (0, 0)], constant_values=value), [464, 3290]
    config, params = npgpt2.Config(vocab_size=len(weight)), gpt2.params | {"wte.weight": weight}
    padded = npgpt2.Model(config, params, gpt2.tokenizer if tokenizer else None)
    assert padded(ids)[-1].argmax() >= 50257
    assert padded.generate(ids, 4, **options).ids == gpt2.generate(ids, 4, **options).ids
    assert padded.score(ids).total == pytest.approx(gpt2.score(ids).total, abs=1e-4)
    with pytest.raises(npgpt2.InputError, match="padding"):
        padded.score([5, 50260])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "seeds"),
    [({}, [None]), ({"temperature": 0.3}, [0, 1, 2]), ({"no_repeat_ngram_size": 40}, [None])],
)
def test_lookahead_saves_passes_and_changes_nothing(gpt2, monkeypatch, options, seeds):
    prompt, passes, step = "One two three four five. " * 4, [], ModelRunner.step
    monkeypatch.setattr(ModelRunner, "step", lambda *arguments: passes[-1].append(1) or step(*arguments))
    for seed in seeds:
        passes.append([])
        expected = gpt2.generate(prompt, 48, lookahead=False, seed=seed, **options)
        passes[-1].clear()
        fast = gpt2.generate(prompt, 48, seed=seed, **options)
        assert fast.ids == expected.ids
        assert fast.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert min(map(len, passes)) < 24  # not every sample repeats itself


def test_lookahead_backs_off_when_every_draft_is_rejected():
    drafter, draft_count = NgramDrafter(), 0
    drafter.extend([0, 1, 2] * 3)
    for step in range(1000):
        if drafter.draft_tokens(1, 31):
            draft_count += 1
            drafter.extend([-step])
        else:  # confirm its prediction
            drafter.extend([0 if drafter.source_index is None else drafter.tokens[drafter.source_index]])
    assert 0 < draft_count <= 7


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": -1},
        {"max_new_tokens": 2.5},
        {"temperature": -1},
        {"temperature": 10**400},
        {"temperature": float("nan")},
        {"top_k": -1},
        {"top_p": 1.5},
        {"min_p": "0.1"},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"stop": ""},
        {"stop": [1]},
        {"num_beams": 2, "top_k": 5},
        {"stride": 4},
        {"stride": 99, "slide": True},
        {"trace": "ln_f", "num_beams": 2},
        {"typical_p": 0.5},
        {"num_return_sequences": 2},
        {"num_return_sequences": 3, "num_beams": 2},
        {"num_return_sequences": 0, "top_k": 2},
    ],
)
def test_invalid_options_are_rejected_by_name(tiny, options):
    with pytest.raises(npgpt2.InputError, match=next(iter(options))):
        tiny.generate([1], **options)


def test_the_best_beams_equal_those_of_transformers():
    model, oracle = tiny_pair(eos_token_id=[3, 50])
    for prompt, beams in zip(
        PROMPTS, model.generate(PROMPTS, 9, num_beams=4, num_return_sequences=3), strict=True
    ):
        options = {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 9, "pad_token_id": 100}
        ids = torch.tensor([prompt])
        expected = oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, len(prompt) :]
        for beam, row in zip(beams, expected.tolist(), strict=True):
            assert beam.ids + [100] * (len(row) - len(beam.ids)) == row


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"no_repeat_ngram_size": 3}, {"num_beams": 3, "repetition_penalty": 1.2}]
)
def test_a_step_late_in_a_long_text_neither_copies_nor_scans_it(options):
    model, _ = tiny_pair(n_layer=1, n_positions=8)
    sizes = []

    def record_peak(*_):
        now, peak = tracemalloc.get_traced_memory()
        sizes.append(peak - now)  # the bytes that this step allocated and freed
        tracemalloc.reset_peak()

    tracemalloc.start()
    try:
        model.generate(
            [1], 1500, slide=True, ignore_eos=True, lookahead=False, progress=record_peak, **options
        )
    finally:
        tracemalloc.stop()
    assert np.median(sizes[-100:]) < 1.2 * np.median(sizes[50:150])


def test_trace_beyond_memory_raises_before_decoding(gpt2):
    with pytest.raises(npgpt2.ResourceError, match="traced activations"):
        gpt2.generate([[1]] * 5000, 1000, trace="*", progress=lambda *_: pytest.fail("it started"))
