"""The model's config with validated fields, and the presets."""

import functools
import numbers
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from npgpt2.core import config as core_config
from npgpt2.core.config import ACTIVATIONS
from npgpt2.core.params import get_param_shapes
from npgpt2.errors import InputError, collapse_whitespace
from npgpt2.validation import is_number

MAX_LAYERS, MAX_SIZE = 10_000, 2**31 - 1


@dataclass(frozen=True)
class Config(core_config.Config):
    """The sizes and options of a model, which core/config.py lists. An invalid field raises `InputError`."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # as Python values: a NumPy scalar would change dtypes
            object.__setattr__(self, name, _validate_field(self, name, value))
        if self.n_embd % self.n_head:
            raise InputError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head})")


@functools.lru_cache(32)
def get_possible_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter by name, including all optional biases and an untied LM head."""
    return get_param_shapes(replace(config, bias=True, qkv_bias=True, tie_word_embeddings=False))


def _validate_field(config: Config, name: str, value: Any) -> Any:
    """Return `value` normalized for field `name`, or raise. Token ids outside the vocabulary are dropped."""

    def reject(expected: str) -> NoReturn:
        raise InputError(f"{name} must be {expected}, got {collapse_whitespace(repr(value)):.60}")

    if value is None and name in ("n_inner", "bos_token_id", "eos_token_id"):
        return None
    if name.endswith("_token_id"):
        is_list = name == "eos_token_id" and isinstance(value, list | tuple)
        ids = value if is_list else [value]
        if not all(is_number(token, numbers.Integral) for token in ids):
            reject("a token id or None")
        ids = tuple(int(token) for token in ids if 0 <= token < config.vocab_size)
        return (ids if is_list else ids[0]) if ids else None
    if name == "activation_function":
        is_valid = isinstance(value, str) and value in ACTIVATIONS
        return value if is_valid else reject(f"one of {', '.join(ACTIVATIONS)}")
    default = getattr(type(config), name)
    if isinstance(default, bool):
        return value if isinstance(value, bool) else reject("true or false")
    if isinstance(default, float):
        limit = 1 if name.endswith("pdrop") else 100
        is_valid = is_number(value, numbers.Real) and 0 <= value <= limit
        return float(value) if is_valid else reject(f"a number from 0 to {limit}")
    limit = MAX_LAYERS if name == "n_layer" else MAX_SIZE
    is_valid = is_number(value, numbers.Integral) and 1 <= value <= limit
    return int(value) if is_valid else reject(f"an integer from 1 to {limit:,}")


PRESETS = {
    "gpt2": Config(),
    "gpt2-medium": Config(n_embd=1024, n_layer=24, n_head=16),
    "gpt2-large": Config(n_embd=1280, n_layer=36, n_head=20),
    "gpt2-xl": Config(n_embd=1600, n_layer=48, n_head=25),
    "distilgpt2": Config(n_layer=6),
}
