"""Take the inputs of a run out of a dump's tensors: the ids, the targets and AdamW's hyperparameters.

A dump is the set of named tensors that another implementation of GPT-2 wrote, for npgpt2 to check. The kit is
npgpt2's conformance kit: a small model with its expected tensors.
"""

from collections.abc import Collection, Mapping

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.adamw import KIT_HYPERPARAMETERS, Hyperparameters
from npgpt2.crosscheck.align.layouts import is_training_name, looks_like_ids, parse_step
from npgpt2.crosscheck.formats import LazyTensor
from npgpt2.errors import InputError

MAX_TOKENS = 4096  # in all the sequences of one dump
MAX_STEPS = 100
MAX_INPUT_BYTES = 2**20


def pop_ids(tensors: dict[str, LazyTensor]) -> Array:
    """Remove `input_ids` and `batch_size` from `tensors`, and return the ids as [T] or [B, T]."""
    name = "input_ids" if "input_ids" in tensors else _infer_ids_name(tensors)
    is_flat, ids = tensors[name].is_flat, _pop_input(tensors, name)
    if is_flat and ids.size >= 8 and ids[::2].any() and not ids[1::2].any():
        raise InputError("input_ids.bin appears to contain int64 data; expected little-endian int32")
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(f"input_ids must be integers, [T] or [B, T], got {ids.dtype.name} {list(ids.shape)}")
    validate_token_count(ids)
    if "batch_size" not in tensors:
        return ids
    size = _pop_input(tensors, "batch_size")
    if size.dtype.kind not in "iu" or size.size != 1 or size.item() < 1 or ids.size % size.item():
        raise InputError(
            f"batch_size must be an integer that divides the number of ids, {ids.size}, "
            f"got {_format_preview(size)}"
        )
    return ids.reshape(size.item(), -1)


def validate_token_count(ids: Array) -> None:
    """Raise InputError if `ids` has more than MAX_TOKENS elements."""
    if ids.size > MAX_TOKENS:
        raise InputError(f"input_ids has {ids.size:,} tokens, and the limit is {MAX_TOKENS:,}")


def pop_targets(tensors: dict[str, LazyTensor], ids: Array) -> Array | None:
    """Remove `targets` from `tensors` and return it in the shape of `ids`, or None if it is absent.

    Raise if it is absent although `tensors` has a loss, a gradient or an optimizer step.
    """
    if "targets" not in tensors:
        for name in filter(is_training_name, tensors):
            raise InputError(f"dump has {name!r:.80}, but no targets: add each id's next token as 'targets'")
        return None
    targets = _pop_input(tensors, "targets")
    has_shape = targets.shape == (ids.size,) or targets.squeeze().shape == ids.squeeze().shape
    if targets.dtype.kind not in "iu" or not has_shape:
        raise InputError(
            f"targets must be integers shaped like input_ids, {list(ids.shape)}, with -100 for an ignored "
            f"position, got {targets.dtype.name} {list(targets.shape)}"
        )
    return targets.reshape(ids.shape)


def pop_hyperparameters(tensors: dict[str, LazyTensor]) -> Hyperparameters:
    """Remove `adamw` from `tensors` and return its hyperparameters, or the kit's if it is absent."""
    if "adamw" not in tensors:
        return KIT_HYPERPARAMETERS
    x = _pop_input(tensors, "adamw").ravel()
    if x.dtype.kind not in "iuf" or x.size != 5 or not (np.isfinite(x) & (x >= 0)).all() or x[1:3].max() >= 1:
        raise InputError(
            "adamw must be five numbers (lr, beta1, beta2, eps, weight_decay), all at least 0 and the betas "
            f"below 1, got {_format_preview(x)}"
        )
    return Hyperparameters(*(float(str(number)) for number in x))  # float32's 0.999 stands for 0.999


def count_steps(names: Collection[str]) -> int:
    """Return the highest optimizer step N among the tensor `names` that start with "step.N.", or else 0."""
    step_count = max(map(parse_step, names), default=0)
    if step_count > MAX_STEPS:
        raise InputError(f"dump has step {step_count:,}, and the limit is {MAX_STEPS}")
    if name := next((name for name in names if name.startswith("step.0.")), None):
        raise InputError(f"dump has {name!r:.80}, but the first step is number 1")
    return step_count


def _pop_input(tensors: dict[str, LazyTensor], name: str) -> Array:
    tensor = tensors.pop(name)
    if tensor.byte_count > MAX_INPUT_BYTES:
        raise InputError(f"{name} has {tensor.byte_count:,} bytes, and the limit is {MAX_TOKENS:,} tokens")
    return tensor.read(name)


def _infer_ids_name(tensors: Mapping[str, LazyTensor]) -> str:
    """Return the name of the only tensor that looks like token ids. Equal tensors count once."""
    names = {}
    for name, tensor in tensors.items():
        if name in ("targets", "batch_size") or tensor.is_flat or tensor.byte_count > MAX_INPUT_BYTES:
            continue
        if looks_like_ids(x := tensor.read(name)):
            names[x.astype(np.int64).tobytes()] = name
    if len(names) != 1:
        advice = f", but {len(names)} arrays of integers: name them input_ids and targets" if names else ""
        raise InputError(f"dump has no input_ids{advice}")
    return names.popitem()[1]


def _format_preview(x: Array) -> str:
    return f"{x.ravel()[:6].tolist()!r:.80}"
