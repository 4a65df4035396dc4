"""The model's methods that continue prompts, in batches whose KV cache has a bounded size."""

import codecs
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from npgpt2.base_model import BaseModel
from npgpt2.checkpoint.config import to_id_list
from npgpt2.display import Progress, track_progress
from npgpt2.errors import Error, InputError
from npgpt2.generation.config import EQUIVALENTS, GenerationConfig, LogitsProcessor
from npgpt2.generation.decoding import decode_tokens, search_beams
from npgpt2.generation.runner import ModelRunner
from npgpt2.generation.sequence import Generation, SequenceState
from npgpt2.inputs import as_unpadded_batch, tokenize_prompts
from npgpt2.runtime.activations import count_elements, select_activations
from npgpt2.runtime.devices import use_device
from npgpt2.runtime.hooks import Patch, make_patch_hooks
from npgpt2.validation import check_integer, reject_unknown_keywords, to_list, validate_ids

MAX_CPU_BATCH_SIZE, MAX_GPU_BATCH_SIZE = 128, 512
MIN_CACHE_BYTES = 1 << 26  # that a batch may use on a CPU, however small the model
STREAM_OPTIONS = [name for name in vars(GenerationConfig()) if name != "num_return_sequences"]


@reject_unknown_keywords(EQUIVALENTS)
def generate(
    model: BaseModel,
    prompt: Any = "",
    max_new_tokens: int = 50,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    min_new_tokens: int | None = None,
    do_sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    logits_processor: Sequence[LogitsProcessor] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    ignore_eos: bool = False,
    num_beams: int = 1,
    length_penalty: float = 1.0,
    num_return_sequences: int | None = None,
    slide: bool = False,
    stride: int | None = None,
    lookahead: bool = True,
    bos: bool | None = None,
    special_tokens: bool = True,
    patch: Patch | None = None,
    trace: str | Sequence[str] | None = None,
    progress: Progress = None,
) -> Any:
    """Continue a text or ids [T], or each prompt of a batch, for up to `max_new_tokens` tokens.

    Sampling is off unless `do_sample`, `temperature`, `top_k`, `top_p` or `min_p` is given. transformers'
    options mean the same here, and `input_ids`, `attention_mask`, `patch` and `bos` are as in `model(...)`.

    Args:
        logits_processor: functions (input_ids, scores) -> scores, with a row for each unfinished sequence.
        stop: a string or several, before the first of which the text ends.
        slide: continue past the context length, dropping the oldest `stride` tokens each time it is full.
        lookahead: use prompt lookup decoding, which does not change the result.
        trace: names or patterns of the activations to record.

    Returns:
        A `Generation`, or with `num_return_sequences` a list of them. A batch gives that for each prompt.
    """
    config = GenerationConfig.from_arguments(locals())
    prompts, is_batch = as_unpadded_batch(model, prompt, input_ids, attention_mask)
    prompt_ids = tokenize_prompts(model, prompts, bos, special_tokens)
    results: list[Any] = BatchGenerator(model, prompt_ids, config, patch, trace).generate_all(progress)
    if num_return_sequences is None:
        results = [result for (result,) in results]
    return results if is_batch else results[0]


@reject_unknown_keywords(EQUIVALENTS, options=STREAM_OPTIONS)
def stream(
    model: BaseModel,
    prompt: Any = "",
    max_new_tokens: int = 50,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    bos: bool | None = None,
    special_tokens: bool = True,
    patch: Patch | None = None,
    **options: Any,
) -> "Stream":
    """Continue one prompt as `generate` does, and return an iterator over pieces of the new text.

    `options` are the other keywords of `generate`, except `num_return_sequences`, `trace` and `progress`.
    Each piece consists of whole characters. The iterator's `result()` returns the `Generation`.
    """
    config = GenerationConfig(max_new_tokens, **options)
    prompts, _ = as_unpadded_batch(model, prompt, input_ids, attention_mask)
    if len(prompts) > 1:
        raise InputError(f"stream takes one prompt, got {len(prompts)}: for a list, use generate")
    model._require_tokenizer()
    prompt_ids = tokenize_prompts(model, prompts, bos, special_tokens)
    return Stream(BatchGenerator(model, prompt_ids, config, patch))


class Stream(Iterator[str]):
    """An iterator over generated text. It withholds incomplete characters and possible stop strings."""

    def __init__(self, generator: "BatchGenerator") -> None:
        self._device, (self._root,) = generator.device, generator.sequences
        self._pieces = _iterate_pieces(generator)

    def __next__(self) -> str:
        with use_device(self._device):  # not while the caller has control
            piece = next(self._pieces, None)
        if piece is None:  # an error or Ctrl-C has ended the generator
            raise Error("this stream was interrupted before its end, and cannot continue: start a new one")
        if not piece:
            raise StopIteration
        return piece

    def result(self) -> Generation:
        """Generate any remaining pieces, and return what `generate` would."""
        for _ in self:
            pass
        return self._root.pop_results()[0]


def _iterate_pieces(generator: "BatchGenerator") -> Iterator[str]:
    """Yield the text of the generator's one sequence as it becomes final, and then empty strings forever."""
    (root,), decoder = generator.sequences, codecs.getincrementaldecoder("utf-8")("replace")
    pending, token_count = b"", 0  # text that has not been yielded, and tokens that have been read
    for _ in generator.iterate_steps(may_decode_ahead=generator.config.lookahead):
        sequence = (root.beams or [root])[0]
        text = pending + b"".join(map(sequence.get_token_bytes, sequence.ids[token_count:]))
        stable_count = len(text) - sequence.count_withheld_bytes()
        pending, token_count = text[stable_count:], len(sequence.ids)
        if piece := decoder.decode(text[:stable_count], final=bool(sequence.finish_reason)):
            yield piece
    yield from itertools.repeat("")


class BatchGenerator:
    """Runs one call of `generate` or `stream`: splits `prompts`, validated ids, into batches to decode.

    `sample_counts` holds the number of earlier samples of each prompt, by its hash, and is updated. With it,
    several calls draw the samples that one call would.
    """

    def __init__(
        self,
        model: BaseModel,
        prompts: list[list[int]],
        config: GenerationConfig,
        patch: Patch | None = None,
        trace: str | Sequence[str] | None = None,
        sample_counts: Counter[int] | None = None,
    ) -> None:
        self.engine, self.device, self.config = model._get_engine(), model.device, config
        self.sequences = _create_sequences(model, prompts, config, sample_counts)
        if config.stride is not None:
            check_integer("stride", config.stride, 1, model.config.n_positions)

        self.has_trace = trace is not None
        self.traced_names = [] if trace is None else select_activations(model.config, trace)
        if self.traced_names:
            if config.num_beams > 1 or config.slide:
                raise InputError("trace follows one sequence within the context: drop num_beams and slide")
            size = count_elements(model.config, self.traced_names, map(self._get_max_length, self.sequences))
            self.engine.check_host_memory("the traced activations", size)

        # An array has the shape of the prompt's activation. A function applies to the new tokens too.
        self.prefill_patch = make_patch_hooks(model.config, patch)
        functions = {name: value for name, value in (patch or {}).items() if callable(value)}
        self.decode_patch = make_patch_hooks(model.config, functions)

    def generate_all(self, progress: Progress) -> list[list[Generation]]:
        """Return, for each prompt, its samples, its best beams, or its greedy continuation."""
        with use_device(self.device), track_progress(progress, "sequences") as report_progress:
            for finished_count in self.iterate_steps():
                report_progress(finished_count, len(self.sequences))
            results = [sequence.pop_results(self.has_trace) for sequence in self.sequences]
        step = self.config.sequences_per_prompt
        return [list(itertools.chain(*results[i : i + step])) for i in range(0, len(results), step)]

    def iterate_steps(self, may_decode_ahead: bool = True) -> Iterator[int]:
        """Decode all sequences, and yield how many are finished after each token.

        With `may_decode_ahead`, a GPU decodes several tokens before the host reads them.
        """
        finished_count = sum(bool(sequence.finish_reason) for sequence in self.sequences)
        hooks = self.prefill_patch, self.decode_patch, self.traced_names
        for batch in self._split_batches():
            cache_size = len(batch) * self.config.num_beams, max(map(self._get_max_length, batch))
            runner = ModelRunner(self.engine, self.config, cache_size, *hooks)
            if self.config.num_beams > 1:
                steps = search_beams(runner, batch)
            else:
                steps = decode_tokens(runner, batch, may_decode_ahead)
            for _ in steps:
                yield finished_count + sum(bool(s.finish_reason or s.beams) for s in batch)
            runner.close()
            finished_count += len(batch)
            del runner  # before the next batch allocates its cache

    def _get_max_length(self, sequence: SequenceState) -> int:
        """Return how many positions of the KV cache `sequence` can use."""
        return min(len(sequence.prompt) + sequence.max_new_tokens - 1, self.engine.config.n_positions)

    def _get_batch_limits(self) -> tuple[int, int]:
        """Return the most rows in a batch, and the most cached tokens in all of them together."""
        engine, config, token_bytes = self.engine, self.engine.config, self.engine.cache_bytes_per_token
        if engine.is_on_host:  # once the cache is larger than the weights, a larger batch gains little
            return MAX_CPU_BATCH_SIZE, max(engine.weight_bytes, MIN_CACHE_BYTES) // token_bytes
        row_bytes = 24 * config.vocab_size * engine.activation_itemsize  # twice what sampling holds at once
        max_token_count = engine.get_max_count_on_gpu(MAX_GPU_BATCH_SIZE * config.n_positions, token_bytes)
        return engine.get_max_count_on_gpu(MAX_GPU_BATCH_SIZE, row_bytes), max_token_count

    def _split_batches(self) -> Iterator[list[SequenceState]]:
        """Yield the unfinished sequences in batches of similar lengths, the longest first."""
        max_row_count, max_token_count = self._get_batch_limits()
        pending = [sequence for sequence in self.sequences if not sequence.finish_reason]
        pending.sort(key=lambda sequence: len(sequence.prompt), reverse=True)
        start = 0
        while remaining_count := len(pending) - start:
            row_count = min(max_row_count, max_token_count // self._get_max_length(pending[start]))
            batch_count = math.ceil(remaining_count / max(1, row_count // self.config.num_beams))
            stop = start + math.ceil(remaining_count / batch_count)  # a small last batch would waste passes
            yield pending[start:stop]
            start = stop


def _create_sequences(
    model: BaseModel, prompts: list[list[int]], config: GenerationConfig, sample_counts: Counter[int] | None
) -> list[SequenceState]:
    """Return a sequence for each sample of each prompt. Seeded sampling also increments `sample_counts`."""
    tokenizer = model._require_tokenizer() if config.stop_strings else model.tokenizer
    eos = to_list(config.eos_token_id, "eos_token_id")
    eos = model.config.eos_token_id if eos is None else eos
    eos_ids = set(validate_ids(to_id_list(eos), model.config.vocab_size, "eos_token_id"))
    sequences, sample_counts = [], Counter() if sample_counts is None else sample_counts
    for ids in prompts:
        key = hash(tuple(ids))
        for index in range(sample_counts[key], sample_counts[key] + config.sequences_per_prompt):
            sequences.append(SequenceState(ids, config, model.config.n_positions, eos_ids, tokenizer, index))
        if config.is_sampling and config.seed is not None:
            sample_counts[key] += config.sequences_per_prompt
    return sequences
