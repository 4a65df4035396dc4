import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npgpt2


@pytest.fixture(scope="module")
def generate_forced(gpt2):
    """Generate, and stream, with a model that is patched to produce the given ids."""
    model = npgpt2.from_config(npgpt2.Config(n_embd=4, n_layer=1, n_head=1), seed=0, tokenizer=gpt2.tokenizer)

    def run(ids, **options):
        def patch():
            remaining_ids = iter(ids)
            return {"logits": lambda x: x + 99 * (np.arange(50257) == next(remaining_ids))}

        result = model.generate([0], len(ids), patch=patch(), **options)
        pieces = list(model.stream([0], len(ids), patch=patch(), **options))
        assert "".join(pieces) == result.text
        assert len(result.ids) == len(result.logprobs)
        return result, pieces

    return run


def test_pieces_are_whole_characters(gpt2, generate_forced):
    assert generate_forced([9099, 447, 247, 83])[1] == ["don", "’", "t"]
    assert generate_forced(gpt2.tokenizer.encode("日本語"))[1] == ["日", "本", "語"]


def test_ending_inside_a_character(generate_forced):
    assert generate_forced([8582, 97])[0].text == "\ufffd"


def test_no_part_of_a_stop_string_is_yielded(gpt2, generate_forced):
    result, pieces = generate_forced(
        gpt2.tokenizer.encode("In New Jersey and New York today"), stop=["!", " New York"]
    )
    assert pieces == ["In", " New Jersey", " and"]
    assert (gpt2.tokenizer.decode(result.ids), result.finish_reason) == ("In New Jersey and", "stop")


@given(st.text("ab é\n", min_size=1, max_size=12), st.text("ab é\n", min_size=1, max_size=3))
def test_text_ends_before_the_first_stop(gpt2, generate_forced, text, stop):
    result, _ = generate_forced(gpt2.tokenizer.encode(text), stop=stop)
    assert (result.text, result.finish_reason) == (
        text.partition(stop)[0],
        "stop" if stop in text else "length",
    )


def test_eos(generate_forced):
    result, _ = generate_forced([64, 50256, 65])
    assert (result.text, result.ids, result.finish_reason) == ("a", [64, 50256], "eos")
    assert generate_forced([64, 50256, 65], ignore_eos=True)[0].text == "a<|endoftext|>b"


def test_beams_stop_and_stream(gpt2):
    stream = gpt2.stream("The capital of France", 20, num_beams=3, stop=[".", ","])
    text, result = "".join(stream), stream.result()
    assert (text, result.finish_reason) == (result.text, "stop")
    assert not {".", ","} & set(text)


def test_interrupted_stream_raises_on_reuse(gpt2):
    passes = iter(range(3))

    def interrupt(x):
        if next(passes) == 2:
            raise KeyboardInterrupt
        return x

    stream = gpt2.stream("Once upon a time", 9, patch={"ln_f": interrupt})
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    for again in (stream.result, lambda: list(stream)):
        with pytest.raises(npgpt2.Error, match="interrupted"):
            again()


@pytest.mark.parametrize("keyword", ["num_return_sequences", "trace", "progress", "options"])
def test_stream_rejects_keywords_that_only_generate_has(tiny, keyword):
    with pytest.raises(npgpt2.InputError, match=f"stream has no parameter '{keyword}'"):
        tiny.stream([1], **{keyword: 1})
