"""Build the batch of ids and targets for which `export` and `dump` write the loss and gradients."""

import math
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from npgpt2.core import Array
from npgpt2.errors import InputError
from npgpt2.inputs import as_batch
from npgpt2.model import Model

DebugBatch: TypeAlias = tuple[Array, Array]  # ids and targets, both [B, T]


def make_debug_batch(model: Model, ids: Any, targets: Any, shape: tuple[int, int] | None) -> DebugBatch:
    """Return `ids` (texts or token ids) and `targets` as arrays [B, T].

    If `targets` is None, they are `ids[:, :-1]` and `ids[:, 1:]`. With `shape`, one long sequence is
    truncated and reshaped to it.
    """
    sequences = [model.ids(sequence) for sequence in as_batch(ids)[0]]
    if len(lengths := set(map(len, sequences))) != 1:
        raise InputError(f"the sequences of ids must be equally long, got lengths {sorted(lengths)!s:.60}")
    ids = np.array(sequences, np.int64)
    shift = int(targets is None)
    ids, targets = (ids[:, :-1], ids[:, 1:]) if shift else (ids, _as_target_array(targets))
    if targets.shape != ids.shape:
        raise InputError(f"the ids are {list(ids.shape)}, but the targets are {list(targets.shape)}")
    if shape is not None:
        if len(ids) > 1 and ids.shape != tuple(shape):
            raise InputError(f"batch={shape} cuts one long text or list of ids, but there are several")
        if ids.size < (size := math.prod(shape)):
            raise InputError(f"batch={shape} needs {size + shift} tokens, got {ids.size + shift}")
        ids, targets = (array.ravel()[:size].reshape(shape) for array in (ids, targets))
    if not ids.size:
        raise InputError("there is no target to predict: ids must have two tokens or more")
    if ids.shape[1] > model.config.n_positions:
        raise InputError(
            f"a sequence has {ids.shape[1]} tokens, but the context is {model.config.n_positions}: "
            "cut a batch from it, as with batch=(4, 64) (--batch 4x64)"
        )
    return ids, targets


def _as_target_array(targets: Any) -> Array:
    """Return `targets` as an integer array [B, T]. The range of the values is not validated."""
    with suppress(ValueError):  # rows of different lengths
        array = np.array([row.tolist() if hasattr(row, "tolist") else row for row in as_batch(targets)[0]])
        if array.ndim == 2 and array.dtype.kind in "iu":
            return array
    raise InputError(f"targets must be token ids, shaped like the ids, got {targets!r:.60}")
