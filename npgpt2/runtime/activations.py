"""The named activations: their axes, the op that computes each, and patterns that select them.

Axes: T tokens, S keys, C hidden size, H heads, D head size, F MLP size, V vocabulary.
"""

import fnmatch
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from npgpt2.config import Config
from npgpt2.errors import InputError
from npgpt2.validation import find_closest_name

LAYERS = re.compile(r"(?<=\.)\[([!^]?)([^]a-z]+)\](?=[.*])")  # such as [0,8-11] in h.[0,8-11].attn.z
CHARACTER_RANGE = re.compile(r"\[[^]]*(\d\d-|-\d\d|\d[:.|–]+\d)")  # layers that fnmatch would misread


class ActivationSpec(NamedTuple):
    """The shape of a named activation, and how it is computed."""

    local_name: str  # its name without the layer
    axes: str  # a letter each, without the batch axis
    op: str  # that computes it
    inputs: tuple[str, ...] = ()  # the activations that the op reads
    module: str | None = None  # the op's weight and bias, as named in the params without their suffix
    layer: int | None = None


BLOCK = (
    ActivationSpec("resid_pre", "TC", "sum"),
    ActivationSpec("ln_1", "TC", "layer_norm", ("resid_pre",), "ln_1"),
    ActivationSpec("attn.q", "THD", "linear", ("ln_1",), "attn.c_attn"),
    ActivationSpec("attn.k", "THD", "linear", ("ln_1",), "attn.c_attn"),
    ActivationSpec("attn.v", "THD", "linear", ("ln_1",), "attn.c_attn"),
    ActivationSpec("attn.scores", "HTS", "attention", ("attn.q", "attn.k")),
    ActivationSpec("attn.pattern", "HTS", "attention", ("attn.scores",)),
    ActivationSpec("attn.z", "THD", "attention", ("attn.pattern", "attn.v")),
    ActivationSpec("attn.out", "TC", "linear", ("attn.z",), "attn.c_proj"),
    ActivationSpec("resid_mid", "TC", "sum", ("resid_pre", "attn.out")),
    ActivationSpec("ln_2", "TC", "layer_norm", ("resid_mid",), "ln_2"),
    ActivationSpec("mlp.pre", "TF", "linear", ("ln_2",), "mlp.c_fc"),
    ActivationSpec("mlp.post", "TF", "activation", ("mlp.pre",)),
    ActivationSpec("mlp.out", "TC", "linear", ("mlp.post",), "mlp.c_proj"),
    ActivationSpec("resid_post", "TC", "sum", ("resid_mid", "mlp.out")),
)


@functools.lru_cache(32)
def get_activation_specs(config: Config) -> Mapping[str, ActivationSpec]:
    """Return every activation's spec by its full name, in execution order."""
    specs = {
        "embed": ActivationSpec("embed", "TC", "lookup", module="wte"),
        "pos_embed": ActivationSpec("pos_embed", "TC", "lookup", module="wpe"),
    }
    residual_inputs = tuple(specs)  # what the next block reads
    for layer in range(config.n_layer):
        prefix = f"h.{layer}."
        for spec in BLOCK:
            inputs = tuple(prefix + name for name in spec.inputs) or residual_inputs
            module = spec.module and prefix + spec.module
            specs[prefix + spec.local_name] = spec._replace(inputs=inputs, module=module, layer=layer)
        residual_inputs = (f"{prefix}resid_post",)
    specs["ln_f"] = ActivationSpec("ln_f", "TC", "layer_norm", residual_inputs, "ln_f")
    head = "wte" if config.tie_word_embeddings else "lm_head"
    return specs | {"logits": ActivationSpec("logits", "TV", "linear", ("ln_f",), head)}


def has_key_axis(name: str) -> bool:
    """Return whether the activation `name` is [H, T, S]. All others are [T, ...]."""
    return name.endswith(("attn.scores", "attn.pattern"))


def get_activation_shape(config: Config, name: str, token_count: int) -> tuple[int, ...]:
    """Return an activation's shape for one sequence."""
    sizes = {"T": token_count, "S": token_count, "C": config.n_embd, "H": config.n_head, "D": config.head_dim}
    sizes |= {"F": config.intermediate_size, "V": config.vocab_size}
    return tuple(sizes[axis] for axis in get_activation_specs(config)[name].axes)


def count_elements(config: Config, names: Sequence[str], lengths: Iterable[int]) -> int:
    """Return the total size of the named activations, for sequences of `lengths`."""
    pairs = itertools.product(names, Counter(lengths).items())
    return sum(count * math.prod(get_activation_shape(config, name, T)) for name, (T, count) in pairs)


def select_activations(config: Config, patterns: str | Iterable[str] | None) -> list[str]:
    """Return the names that match any of the patterns (`h.*.attn.z`), in execution order. None means all."""
    names = list(get_activation_specs(config))
    if patterns is None:
        return names
    is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    selected: set[str] = set()
    for pattern in map(str, patterns if is_list else [patterns]):
        wildcards = _expand_layers(pattern, config.n_layer)
        matches = [name for wildcard in wildcards for name in fnmatch.filter(names, wildcard)]
        if not matches:
            nearest = find_closest_name(pattern, names)
            raise InputError(f"no activation is named {pattern!r}; the nearest is {nearest!r}")
        selected.update(matches)
    return [name for name in names if name in selected]


def _expand_layers(pattern: str, n_layer: int) -> list[str]:
    """Return one glob for each layer that `pattern` lists: "h.[8-9].*" gives "h.8.*" and "h.9.*"."""
    match = LAYERS.search(pattern)
    if not match:
        if CHARACTER_RANGE.search(pattern):
            raise InputError(f"in {pattern!r}, a range of layers must stand between dots: h.[8-11].*")
        return [pattern]
    layers = [i for part in match[2].split(",") for i in _parse_layers(part.strip(), n_layer, pattern)]
    before, after = pattern[: match.start()], pattern[match.end() :].removeprefix(".")
    return [f"{before}{layer}.{after}" for layer in range(n_layer) if (layer in layers) != bool(match[1])]


def _parse_layers(part: str, n_layer: int, pattern: str) -> list[int]:
    """Return the layer indices in `part`, an item such as "3" or "8-11" of the layer list in `pattern`."""
    if bounds := re.fullmatch(r"(\d{1,9}) *- *(\d{1,9})", part):
        first, last = map(int, bounds.groups())
        if first <= last:
            return [layer for layer in range(n_layer) if first <= layer <= last]
    elif re.fullmatch("[0-9]{1,9}", part):
        is_a_layer = part == str(int(part)) and int(part) <= n_layer  # or one past the last
        is_only_part = "," not in pattern
        if len(part) == 1 or (not is_only_part and int(part) < n_layer):
            return [int(part)]
        if is_only_part and not is_a_layer and list(part) == sorted(set(part)):
            return list(map(int, part))  # [024], as the shell reads it
    raise InputError(
        f"[{part}] in {pattern!r} is ambiguous: the layers are 0 to {n_layer - 1}, "
        "written as h.10, h.[8-11] or h.[1,3,8-11]"
    )
