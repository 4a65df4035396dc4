"""The options of generation. They are validated together, so that no conflict goes unnoticed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np

from npgpt2.core import Array
from npgpt2.errors import InputError
from npgpt2.validation import check_integer, check_number

LogitsProcessor: TypeAlias = Callable[[Any, Array], Array]  # (input_ids, scores) -> scores

MAX_BEAMS, MAX_SEQUENCES, MAX_LENGTH_PENALTY = 256, 1_000_000, 32
SAMPLING_OPTIONS = "temperature", "top_k", "top_p", "min_p"


@dataclass(frozen=True)
class GenerationConfig:
    """The keywords of `Model.generate` that control decoding."""

    max_new_tokens: int = 50
    min_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    logits_processor: Sequence[LogitsProcessor] | None = None
    stop: str | Sequence[str] | None = None
    eos_token_id: int | Sequence[int] | None = None
    ignore_eos: bool = False
    num_beams: int = 1
    length_penalty: float = 1.0
    num_return_sequences: int | None = None
    slide: bool = False
    stride: int | None = None
    lookahead: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # whose arithmetic would wrap around, or change dtypes
                object.__setattr__(self, name, value.item())
        self._validate_values()
        self._validate_combination()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "GenerationConfig":
        """Return a config from the items of `arguments` whose keys are field names, ignoring all others."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    @property
    def is_sampling(self) -> bool:
        """Whether tokens are sampled, and not chosen greedily or by beam search."""
        return bool(self.do_sample or self._list_sampling_options())

    @property
    def sequences_per_prompt(self) -> int:
        """`num_return_sequences` if sampling, or else 1: a beam search counts as one sequence."""
        return (self.num_return_sequences or 1) if self.is_sampling else 1

    @property
    def stop_strings(self) -> Sequence[str]:
        """`stop` as a list."""
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def clamped_temperature(self) -> float:
        """The temperature, clamped to be finite and nonzero in float32. It is 1 if unset or 0."""
        return min(max(float(self.temperature or 1), 1e-30), 1e30)

    def processes_logits(self, generated_count: int) -> bool:
        """Return whether a penalty, EOS ban or logits processor applies after `generated_count` tokens."""
        has_penalties = self.repetition_penalty or self.no_repeat_ngram_size
        return bool(has_penalties or self.logits_processor or generated_count < (self.min_new_tokens or 0))

    def _list_sampling_options(self) -> list[str]:
        """Return the `SAMPLING_OPTIONS` in effect. A temperature of 0 is greedy, and top_k=0 is no filter."""
        provided = [name for name in SAMPLING_OPTIONS if getattr(self, name) is not None]
        return [name for name in provided if name != "top_k" or self.top_k] if self.temperature != 0 else []

    def _validate_values(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 0)
        check_integer("num_beams", self.num_beams, 1, MAX_BEAMS)
        for name, value in vars(self).items():
            if value is not None and name in ("min_new_tokens", "top_k", "no_repeat_ngram_size", "seed"):
                check_integer(name, value, 0)
            if value is not None and name in ("temperature", "repetition_penalty", "top_p", "min_p"):
                high = 1 if name in ("top_p", "min_p") else math.inf
                check_number(name, value, 0, high, includes_low=name in ("temperature", "min_p"))
        if self.num_return_sequences is not None:
            check_integer("num_return_sequences", self.num_return_sequences, 1, MAX_SEQUENCES)
        check_number("length_penalty", self.length_penalty, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY)
        if not isinstance(self.do_sample, bool | None):
            raise InputError(f"do_sample must be True or False, got {self.do_sample!r}")
        is_list = isinstance(self.stop, str | list | tuple | None)
        if not is_list or not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InputError(f"stop must be a string or a list of strings, none empty, got {self.stop!r}")
        processors = self.logits_processor
        if not isinstance(processors, list | tuple | None) or not all(map(callable, processors or ())):
            raise InputError(f"logits_processor must be a list of functions, got {processors!r:.60}")

    def _validate_combination(self) -> None:
        if self.do_sample is False and (names := self._list_sampling_options()):
            raise InputError(f"do_sample=False is greedy, but {names[0]}={getattr(self, names[0])} samples")
        if self.do_sample and self.temperature == 0:
            raise InputError("temperature=0 is greedy, but do_sample=True samples")
        if self.num_beams > 1 and self.is_sampling:
            options = ", ".join(self._list_sampling_options() or ["do_sample"])
            raise InputError(f"beam search does not sample: drop num_beams={self.num_beams}, or {options}")
        if not self.is_sampling and (self.num_return_sequences or 1) > self.num_beams:
            raise InputError(
                f"num_return_sequences is {self.num_return_sequences}, but this search finds only "
                f"{self.num_beams}: pass do_sample=True, or raise num_beams"
            )
        if self.ignore_eos and self.eos_token_id is not None:
            raise InputError(f"ignore_eos=True would ignore eos_token_id={self.eos_token_id!r:.40}")
        if self.stride is not None and not self.slide:
            raise InputError(f"stride={self.stride!r} is how far the window slides: it needs slide=True")


# The keywords of transformers' `generate` that npgpt2 lacks, and what to use instead
_KEYWORDS_BY_ADVICE = {
    "pass the prompt as the first argument, or as input_ids": "inputs",
    'to replace the embeddings, use patch={"embed": array}': "inputs_embeds",
    "use max_new_tokens, which does not count the prompt": "max_length",
    "use min_new_tokens, which does not count the prompt": "min_length",
    "use stop": "stop_strings",
    "use stop or eos_token_id, or leave a loop over model.stream": "stopping_criteria max_time",
    "use model.stream": "streamer",
    "drop it: results are never padded, and attention_mask marks the padding of prompts": "pad_token_id",
    "drop it: model.tokenizer is used": "tokenizer",
    "use bos=True, which prepends model.config.bos_token_id": "bos_token_id decoder_start_token_id",
    "drop it: beam search ends as with early_stopping=False": "early_stopping",
    "drop it: the result has text, ids and logprobs": "return_dict_in_generate",
    'use result.logprobs, or trace="logits"': "output_scores output_logits",
    'use trace="h.*.attn.pattern"': "output_attentions",
    'use trace="h.*.resid_post"': "output_hidden_states",
    "pass its fields as keywords": "generation_config",
    "use lookahead, which is on by default": (
        "prompt_lookup_num_tokens max_matching_ngram_size assistant_model num_assistant_tokens is_assistant "
        "num_assistant_tokens_schedule assistant_early_exit assistant_lookbehind target_lookbehind use_mtp "
        "assistant_confidence_threshold assistant_ensemble_weight speculation_type"
    ),
    "drop it: the KV cache is managed for you, or use npgpt2.forward with an npgpt2.Cache": (
        "use_cache past_key_values cache cache_implementation cache_config position_ids max_cache_len"
    ),
    "drop it: it does not change the result": (
        "synced_gpus low_memory compile_config disable_compile prefill_chunk_size continuous_batching_config"
    ),
    "write it as a function in logits_processor": (
        "bad_words_ids suppress_tokens begin_suppress_tokens sequence_bias prefix_allowed_tokens_fn "
        "forced_bos_token_id forced_eos_token_id force_words_ids constraints renormalize_logits "
        "typical_p top_h epsilon_cutoff eta_cutoff exponential_decay_length_penalty remove_invalid_values "
        "guidance_scale negative_prompt_ids watermarking_config encoder_repetition_penalty "
        "encoder_no_repeat_ngram_size negative_prompt_attention_mask token_healing"
    ),
    "there is no such search: use num_beams or do_sample, with logits_processor": (
        "num_beam_groups diversity_penalty penalty_alpha dola_layers custom_generate"
    ),
}

EQUIVALENTS = {name: advice for advice, names in _KEYWORDS_BY_ADVICE.items() for name in names.split()}
