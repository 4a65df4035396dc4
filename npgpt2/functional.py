"""The functional API: `forward`, `cross_entropy` and `backward` of core/, with validated input.

Each takes its docstring from the function that it wraps. `ops` holds the implementations of the operations,
and `tap` is a hook: (name, activation) -> the activation to use.
"""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, Params, Tap, identity_hook, ops_backward
from npgpt2.core import backward as core_backward
from npgpt2.core import model as core_model
from npgpt2.core.cache import Cache
from npgpt2.core.context import REFERENCE_OPS, Ops
from npgpt2.errors import InputError
from npgpt2.kernels.float16 import FLOAT16_OPS
from npgpt2.runtime import activations
from npgpt2.runtime.devices import get_device, is_on_host, to_device_of, to_host, use_device
from npgpt2.training.backprop import UNUSED_BY_BACKWARD
from npgpt2.validation import IGNORE_INDEX, check_integer, check_number, validate_ids, validate_targets


@functools.wraps(core_model.forward)
def forward(
    params: Params,
    config: Config,
    ids: Any,
    positions: Any = None,
    cache: Cache | None = None,
    ops: Ops = REFERENCE_OPS,
    tap: Tap = identity_hook,
) -> Array:
    ids, positions = _validate_inputs(config, ids, positions, cache)
    weight = params["wte.weight"]
    ops = FLOAT16_OPS if ops is REFERENCE_OPS and weight.dtype == "float16" else ops
    with _use_device_of(weight):
        if cache is not None:  # Cache.empty makes it on the current GPU, which may be another
            vars(cache).update(kv=to_device_of(cache.kv, weight), lengths=to_device_of(cache.lengths, weight))
        ids, positions = to_device_of(ids, weight), to_device_of(positions, weight)
        return core_model.forward(params, config, ids, positions, cache, ops, tap)


@functools.wraps(core_backward.backward)
def backward(
    params: Params,
    config: Config,
    ids: Any,
    values: Mapping[str, Array],
    d_logits: Array,
    positions: Any = None,
    ops: Ops = REFERENCE_OPS,
    tap: Tap = identity_hook,
) -> Params:
    ids, positions = _validate_inputs(config, ids, positions, None)
    weight = params["wte.weight"]
    with _use_device_of(weight):
        d_logits = to_device_of(d_logits, weight, weight.dtype)
        _check_activations(config, ids, values, d_logits)
        values = {name: to_device_of(x, weight) for name, x in values.items()}
        ids, positions = to_device_of(ids, weight), to_device_of(positions, weight)
        return core_backward.backward(params, config, ids, values, d_logits, positions, ops, tap)


@functools.wraps(ops_backward.cross_entropy)
def cross_entropy(logits: Array, targets: Any, count: int | None = None) -> tuple[Array, Array]:
    logits = np.asarray(logits) if is_on_host(logits) else logits
    targets = to_host(targets)
    if count is not None:
        check_number("count", count, 0, includes_low=False)
    if targets.shape != logits.shape[:-1]:
        raise InputError(f"targets must have shape {logits.shape[:-1]}, like logits, got {targets.shape}")
    if set(validate_targets(targets.ravel().tolist(), logits.shape[-1])) <= {IGNORE_INDEX}:
        raise InputError("there is no target to predict: all targets are ignored")
    with _use_device_of(logits):
        return ops_backward.cross_entropy(logits, to_device_of(targets, logits, np.int64), count)


def _use_device_of(x: Array) -> AbstractContextManager[Any]:
    return nullcontext() if is_on_host(x) else use_device(get_device(x))


def _check_activations(config: Config, ids: Array, values: Mapping[str, Array], d_logits: Array) -> None:
    """Check the shape of `d_logits`, and of each activation in `values` that the backward pass reads."""
    for name, spec in activations.get_activation_specs(config).items():
        x = d_logits if name == "logits" else values.get(name)
        expected = (*ids.shape[:-1], *activations.get_activation_shape(config, name, ids.shape[-1]))
        actual = getattr(x, "shape", None)
        if (x is d_logits or spec.local_name not in UNUSED_BY_BACKWARD) and actual != expected:
            label = "d_logits" if x is d_logits else f"values[{name!r}], from a forward pass with no cache,"
            raise InputError(f"{label} must have shape {expected}, got {actual}")


def _to_index_array(name: str, indices: Any) -> Array:
    """Return `indices` as a host integer array, [T] or [B, T]. `name` is the parameter that errors name."""
    try:
        array = to_host(indices)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be integers in rows of one length ({error})") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.size:
        raise InputError(f"{name} must be integers, [T] or [B, T], got {indices!r:.40}")
    return array


def _validate_inputs(config: Config, ids: Any, positions: Any, cache: Cache | None) -> tuple[Array, Array]:
    """Return ids and positions as host arrays of one shape. By default, positions continue after the cache.

    Unchecked, NumPy would wrap a negative index around, and CuPy any that is too large.
    """
    ids = _to_index_array("ids", ids)
    validate_ids([ids.min(), ids.max()], config.vocab_size)
    cache_lengths = 0 if cache is None else _get_cache_lengths(cache, config, ids)
    positions = cache_lengths + np.arange(ids.shape[-1]) if positions is None else positions
    positions = _to_index_array("positions", positions)
    for position in (positions.min(), positions.max()):
        check_integer("each of positions", int(position), 0, config.n_positions - 1)
    if positions.shape not in (ids.shape, ids.shape[-1:], (1, *ids.shape[-1:]))[: 1 + ids.ndim]:
        raise InputError(f"positions has shape {positions.shape}, but ids has {ids.shape}")
    positions = np.broadcast_to(positions, ids.shape).astype(np.int64, order="C")
    if cache is not None:
        _check_cache_positions(cache, positions, cache_lengths)
    return ids.astype(np.int64, copy=False), positions


def _get_cache_lengths(cache: Cache, config: Config, ids: Array) -> Array:
    """Check `cache` against `config` and `ids`, and return its rows' token counts: [B, 1] or [1]."""
    n_layer, _, batch_size, n_head, _, head_dim = cache.kv.shape
    actual, expected = (n_layer, n_head, head_dim), (config.n_layer, config.n_head, config.head_dim)
    if actual != expected:
        raise InputError(f"cache has (n_layer, n_head, head_dim) = {actual}, but the model has {expected}")
    if batch_size != len(np.atleast_2d(ids)):
        raise InputError(f"cache has {batch_size} row(s), but ids has shape {ids.shape}: set its batch size")
    return to_host(cache.lengths).reshape(*ids.shape[:-1], 1)


def _check_cache_positions(cache: Cache, positions: Array, cache_lengths: Array) -> None:
    """Check that new tokens fit the KV cache. They may overwrite cached tokens, but may not leave a gap."""
    if (positions[..., :1] > cache_lengths).any() or (np.diff(positions) != 1).any():
        raise InputError(
            f"cache holds {cache_lengths.ravel().tolist()} token(s): positions must count up by 1, "
            f"from there or from an earlier position, got {positions.tolist()!r:.40}"
        )
    if positions.max() >= (max_seq_len := cache.kv.shape[4]):
        raise InputError(f"cache is full: its capacity is {max_seq_len}, got position {positions.max()}")
