"""The generation state of one prompt's continuation: its tokens, its text, and its finish reason."""

import copy
import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from npgpt2.core import Array
from npgpt2.display import ArrayDict, DictResult, format_repr
from npgpt2.errors import NumericalError
from npgpt2.generation.config import GenerationConfig
from npgpt2.runtime.activations import has_key_axis
from npgpt2.runtime.devices import get_array_module
from npgpt2.tokenizer import Tokenizer

FinishReason = Literal["length", "eos", "stop", "context"]


@dataclass(frozen=True)
class Generation(DictResult):
    """The result of `model.generate`, without the prompt. A final EOS token is in `ids`, but not `text`."""

    text: str | None  # None without a tokenizer
    ids: list[int]
    logprobs: list[float]  # natural logs, before penalties and filters
    finish_reason: FinishReason
    activations: dict[str, Array] | None = field(default=None, repr=False, compare=False)

    __repr__ = format_repr


class SequenceState:
    """A prompt and the tokens generated for it so far.

    `sample_index` counts the earlier samples of this prompt, each of which has its own random numbers.
    """

    def __init__(
        self,
        prompt: list[int],
        config: GenerationConfig,
        context_length: int,
        eos_ids: set[int],
        tokenizer: Tokenizer | None,
        sample_index: int = 0,
    ) -> None:
        self.prompt, self.config, self.tokenizer, self.sample_index = prompt, config, tokenizer, sample_index
        self.eos_ids = set() if config.ignore_eos else eos_ids
        self.stop_strings = [stop.encode(errors="replace") for stop in config.stop_strings]
        self.max_new_tokens = config.max_new_tokens
        if not config.slide:  # the last token is never an input, so it needs no position
            self.max_new_tokens = min(self.max_new_tokens, context_length - len(prompt) + 1)
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None if self.max_new_tokens else "length"
        self.cache_row = 0  # of the KV cache, which the `ModelRunner` assigns
        self.beams: list[SequenceState] = []  # once a beam search from here has ended, its results
        self.trace: dict[str, list[Array]] = defaultdict(list)  # each recorded activation, pass by pass
        self.suffix = b""  # the end of the text, as long as the longest stop string
        self.stop_byte_count = 0  # from the start of the matched stop string to the end of the text
        self.seen_ids: set[int] = set()  # for repetition_penalty
        self.ngram_prefix: tuple[int, ...] = ()  # for no_repeat_ngram_size=n, the last n - 1 tokens
        self.ngrams: dict[tuple[int, ...], tuple[int, ...]] = {}  # the tokens that have followed each prefix
        self._update_history(prompt)

    @functools.cached_property
    def rng(self) -> "np.random.Generator":
        """This sample's own random generator, so that its tokens are independent of the batch."""
        key = self.sample_index, len(self.prompt), *self.prompt
        return np.random.default_rng(np.random.SeedSequence(self.config.seed, spawn_key=key))

    @property
    def length(self) -> int:
        """The token count of the prompt plus the generated ids."""
        return len(self.prompt) + len(self.ids)

    def append(self, token: int, logprob: float) -> None:
        """Add a generated token, and set `finish_reason` if it ends the sequence."""
        if math.isnan(logprob):
            raise NumericalError
        self.ids.append(token)
        self.logprobs.append(logprob)
        self._update_history([token])
        if self.stop_strings and self._update_stop_match(token):
            self.finish_reason = "stop"
        elif token in self.eos_ids:
            self.finish_reason = "eos"
        elif len(self.ids) == self.max_new_tokens:
            self.finish_reason = "length" if self.max_new_tokens == self.config.max_new_tokens else "context"

    def fork(self, token: int, logprob: float) -> "SequenceState":
        """Return a copy that is one token longer."""
        child = copy.copy(self)
        child.ids, child.logprobs = self.ids.copy(), self.logprobs.copy()
        child.seen_ids, child.ngrams = self.seen_ids.copy(), self.ngrams.copy()
        child.append(token, logprob)
        return child

    def store_activation(self, name: str, x: Array) -> None:
        """Record `x`, the activation `name` from one forward pass, in `self.trace`."""
        self.trace[name].append(x)

    def get_token_bytes(self, token: int) -> bytes:
        """Return the bytes that `token` appends to the text."""
        return self.tokenizer.token_bytes(token) if self.tokenizer and token not in self.eos_ids else b""

    def count_withheld_bytes(self) -> int:
        """Return how many bytes at the end of the text are, or may become, part of a stop string."""
        if self.finish_reason:
            return self.stop_byte_count
        stops = self.stop_strings
        return max((n for s in stops for n in range(1, len(s)) if self.suffix.endswith(s[:n])), default=0)

    def pop_results(self, has_trace: bool = False) -> list[Generation]:
        """Return the finished sequence's result, or after a beam search one for each of the best beams.

        This empties `self.trace`. If `has_trace`, the results hold the activations that it recorded.
        """
        if self.beams:
            best_beams = self.beams[: self.config.num_return_sequences or 1]
            return [beam.pop_results(has_trace)[0] for beam in best_beams]
        assert self.finish_reason
        pieces = list(map(self.get_token_bytes, self.ids))
        text, count = b"".join(pieces), len(pieces)
        if self.stop_byte_count:  # drop each token that holds part of the stop string
            text = text[: -self.stop_byte_count]
            count = sum(end <= len(text) for end in itertools.accumulate(map(len, pieces)))
        decoded = text.decode(errors="replace") if self.tokenizer else None
        trace = ArrayDict((name, _join_passes(name, self.trace.pop(name))) for name in list(self.trace))
        ids, logprobs = self.ids[:count], self.logprobs[:count]
        return [Generation(decoded, ids, logprobs, self.finish_reason, trace if has_trace else None)]

    def _update_history(self, tokens: list[int]) -> None:
        """Record `tokens` for the repetition penalties, so that no step scans the whole text."""
        if self.config.repetition_penalty:
            self.seen_ids.update(tokens)
        if ngram_size := self.config.no_repeat_ngram_size:
            for token in tokens:
                prefix = self.ngram_prefix
                self.ngrams[prefix] = (*self.ngrams.get(prefix, ()), token)
                self.ngram_prefix = (*prefix, token)[len(prefix) == ngram_size - 1 :]

    def _update_stop_match(self, token: int) -> bool:
        """Update `suffix` and `stop_byte_count` for `token`. Return whether it completes a stop string."""
        suffix = self.suffix + self.get_token_bytes(token)
        self.suffix = suffix[-max(map(len, self.stop_strings)) :]
        starts = [suffix.index(stop) for stop in self.stop_strings if stop in suffix]
        self.stop_byte_count = len(suffix) - min(starts, default=len(suffix))
        return bool(starts)


def _join_passes(name: str, passes: list[Array]) -> Array:
    """Return the activation `name` of successive passes, as one pass over all their tokens would give it."""
    if not has_key_axis(name):
        return np.concatenate(passes)
    head_count, _, length = passes[-1].shape
    masked_value = -math.inf if name.endswith("scores") else 0
    joined = get_array_module(passes[0]).full((head_count, length, length), masked_value, passes[0].dtype)
    for x in passes:
        _, query_count, key_count = x.shape
        joined[:, key_count - query_count : key_count, :key_count] = x
    return joined
