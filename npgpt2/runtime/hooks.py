"""Hooks that record, patch and drop out activations.

A hook takes one activation and returns the array to use instead. A tap is the function (name, x) -> x that
the model calls on every activation, with a name such as "h.0.attn.pattern". `Hooks` is a tap that declares
which activations it reads, so that the others need never be materialized.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, Tap, identity_hook
from npgpt2.core.context import LayerHook
from npgpt2.errors import InputError
from npgpt2.runtime.activations import get_activation_shape, select_activations
from npgpt2.runtime.devices import to_device_of

Hook: TypeAlias = Callable[[Array], Array]
Patch: TypeAlias = Mapping[str, Array | Hook]  # a name or pattern -> a replacement, or a function giving one


class Deferred(ABC):
    """An activation that an op has not computed yet, so that it can be fused with its consumer."""

    @abstractmethod
    def compute(self) -> Array: ...


def materialize(x: Array | Deferred) -> Array:
    """Return `x` as an array, computing it if it is deferred."""
    return x.compute() if isinstance(x, Deferred) else x


class Hooks(dict[str, Hook]):
    """A dict from activation names to hooks. Called as a `tap`, it applies the hook for `name`, if any."""

    def __call__(self, name: str, x: Array) -> Array:
        return self[name](materialize(x)) if name in self else x

    def then(self, later: Mapping[str, Hook]) -> "Hooks":
        """Return the union of these hooks and `later`. Where both have a name, `later`'s hook runs second."""

        def apply_both(name: str, x: Array) -> Array:
            return later[name](self[name](x))

        chained = {name: partial(apply_both, name) for name in later if name in self}
        return Hooks({**self, **later, **chained})


def get_hook(tap: Tap, name: str) -> Hook | None:
    """Return the hook that `tap` applies to `name`, or None. A plain function has one for every name."""
    if isinstance(tap, LayerHook):
        return get_hook(tap.tap, tap.prefix + name)
    if isinstance(tap, Hooks):
        return tap.get(name)
    return None if tap is identity_hook else partial(tap, name)


def reads_attention_pattern(tap: Tap) -> bool:
    """Return whether a layer's `tap` reads attn.scores or attn.pattern, which fused attention omits."""
    return bool(get_hook(tap, "attn.scores") or get_hook(tap, "attn.pattern"))


def make_recording_hooks(
    names: Iterable[str], store: Callable[[str, Array], object], copy: bool = True
) -> Hooks:
    """Return hooks that call `store` with each named activation, by default as a contiguous copy."""

    def record(name: str, x: Array) -> Array:
        store(name, x.copy() if copy else x)
        return x

    return Hooks({name: partial(record, name) for name in names})


def make_patch_hooks(config: Config, patch: Patch | None) -> Hooks:
    """Return hooks that replace activations. Where several patterns match a name, they apply in turn."""
    if not isinstance(patch, Mapping | None):
        raise InputError(f"patch must be a dict from names to arrays or functions, got {patch!r:.40}")
    hooks = Hooks()
    for pattern, replacement in (patch or {}).items():
        names = select_activations(config, pattern)
        hooks = hooks.then({name: partial(_replace_activation, name, replacement) for name in names})
    return hooks


def _replace_activation(name: str, replacement: Array | Hook, x: Array) -> Array:
    """Return `replacement`, or its result for a copy of `x`, validated and with `x`'s device and dtype."""
    new = replacement(x.copy()) if callable(replacement) else replacement  # a function may edit in place
    if new is None:
        raise InputError(f"the patch for {name} returned None, not an array")
    try:
        new = to_device_of(new, x, x.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the patch for {name} is not an array of numbers ({error})") from error
    if new.shape != x.shape:
        lacks_bos = x.ndim and new.shape == (len(x) - 1, *x.shape[1:])
        advice = ": if the BOS token is the difference, trace with bos=True" if lacks_bos else ""
        raise InputError(
            f"the patch for {name} has shape {new.shape}, but the activation has shape {x.shape}{advice}"
        )
    return new


def combine_sequence_hooks(
    sequence_hooks: Sequence[Hooks], get_indices: Callable[[str], Iterable[object]]
) -> Hooks:
    """Return hooks for a batch, given one `Hooks` per sequence, all for the same names.

    `sequence_hooks[i]` is applied to x[get_indices(name)[i]], its sequence's part of the batched activation.
    """

    def apply(name: str, x: Array) -> Array:
        result = x
        for hooks, index in zip(sequence_hooks, get_indices(name), strict=True):
            local = x[index]
            if (new := hooks(name, local)) is not local:
                result = x.copy() if result is x else result
                result[index] = new
        return result

    return Hooks({name: partial(apply, name) for name in sequence_hooks[0]})


class _StopPass(Exception):
    """Raised by a hook to end a forward or backward pass early."""


@contextmanager
def stop_at(name: str) -> Iterator[Hooks]:
    """Yield hooks that abort the forward or backward pass at activation `name`, and exit the `with` block."""

    def stop(_: Array) -> Array:
        raise _StopPass

    with suppress(_StopPass):
        yield Hooks({name: stop})


@dataclass(frozen=True)
class DropoutMask:
    """Zeroes some elements and scales up the rest. It does the same to an activation and to its gradient."""

    bits: Array  # 1 for each element that is kept, eight to a byte along the last axis
    scale: float

    @classmethod
    def draw(cls, rng: "np.random.Generator", rate: float, shape: tuple[int, ...]) -> "DropoutMask":
        """Return a mask of `shape` that drops each element with probability `rate`."""
        rows, width = math.prod(shape[:-1]), shape[-1]
        step = 1 + (1 << 16) // width  # rows at a time, so that the random numbers are never all held
        draws = (rng.random((min(step, rows - start), width)) for start in range(0, rows, step))
        bits = np.concatenate([np.packbits(numbers >= rate, axis=-1) for numbers in draws])
        return cls(bits.reshape(*shape[:-1], -1), 1 / (1 - rate) if rate < 1 else 0.0)

    def __call__(self, x: Array) -> Array:
        kept = np.unpackbits(self.bits, axis=-1, count=x.shape[-1])
        y = x * np.asarray(kept, like=x)
        y *= self.scale
        return y


def dropout(config: Config, rng: "np.random.Generator") -> Hooks:
    """Return hooks for dropout at `config`'s rates, to pass as a model's `patch` or `forward`'s `tap`."""

    def drop(rate: float, x: Array) -> Array:
        return DropoutMask.draw(rng, rate, x.shape)(x)

    return Hooks({name: partial(drop, rate) for name, rate in _get_dropout_rates(config, rng).items()})


def draw_dropout_masks(config: Config, rng: "np.random.Generator", shape: tuple[int, ...]) -> Hooks:
    """Return dropout hooks for ids of `shape` with fixed masks, shared by the forward and backward passes."""
    masks = Hooks()
    for name, rate in _get_dropout_rates(config, rng).items():
        masks[name] = DropoutMask.draw(rng, rate, shape[:-1] + get_activation_shape(config, name, shape[-1]))
    return masks


def _get_dropout_rates(config: Config, rng: object) -> dict[str, float]:
    """Return the rate of each activation that has dropout, in execution order. `rng` is only type-checked."""
    if not isinstance(rng, np.random.Generator):
        raise InputError(f"dropout needs a NumPy random generator, such as default_rng(0), got {rng!r:.40}")
    rates = {"h.0.resid_pre": config.embd_pdrop}  # the sum of the two embeddings
    for layer in range(config.n_layer):
        rates[f"h.{layer}.attn.pattern"] = config.attn_pdrop
        rates[f"h.{layer}.attn.out"] = rates[f"h.{layer}.mlp.out"] = config.resid_pdrop
    return {name: rate for name, rate in rates.items() if rate}
