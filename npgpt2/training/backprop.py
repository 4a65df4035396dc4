"""Groups sequences into micro-batches, and runs their forward and backward passes on the optimized ops.

`ids` is an array, [T] or [B, T], or a list of sequences of any lengths. Hooks are functions that read or
replace named activations, and an `Engine` holds the weights, the config and the ops of their device.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npgpt2.core import Array, Params
from npgpt2.core.backward import BackwardContext, backward, head_backward, transformer_backward
from npgpt2.core.context import ForwardContext
from npgpt2.core.model import head, transformer
from npgpt2.display import ArrayDict
from npgpt2.engine import Engine
from npgpt2.errors import NumericalError
from npgpt2.runtime.activations import count_elements, get_activation_specs, has_key_axis
from npgpt2.runtime.devices import get_array_module, to_host
from npgpt2.runtime.hooks import Hooks, make_recording_hooks, materialize, stop_at
from npgpt2.validation import IGNORE_INDEX

MAX_TOKENS = 4096  # in a micro-batch
PASS_OVERHEAD_TOKENS = 128  # the fixed cost of a pass on a CPU, in tokens
UNUSED_BY_BACKWARD = ("embed", "pos_embed", "attn.out", "mlp.out", "logits")


@dataclass
class Batch:
    """The inputs of one forward and backward pass. Padding is on the right, so no token attends to it."""

    ids: Array  # [T] or [B, T]
    objectives: Array  # for each token, its target; or else the objective's gradient at its logits
    row_lengths: dict[int, int] | None = None  # sequence index -> unpadded length; None if not from a list
    dropout: Hooks = field(default_factory=Hooks)
    patch: Hooks = field(default_factory=Hooks)  # constants, through which no gradient flows

    def list_row_indices(self, name: str) -> list[object]:
        """Return for each sequence the NumPy index that selects it, without padding, from activation `name`.

        Without `row_lengths`, the result is a single index that selects the whole activation.
        """
        if not self.row_lengths:
            return [...]
        rows = enumerate(self.row_lengths.values())
        return [np.s_[row, :, :T, :T] if has_key_axis(name) else np.s_[row, :T] for row, T in rows]


def make_batches(engine: Engine, ids: Any, objectives: list[Array], has_dropout: bool) -> list[Batch]:
    """Return an array of `ids` as one batch, and a list as micro-batches of similar lengths.

    `objectives` holds each sequence's targets [T], or its gradient at the logits [T, V].
    """
    if not isinstance(ids, list):
        return [Batch(ids, _pad_rows(objectives, 0).reshape(ids.shape + objectives[0].shape[1:]))]
    if engine.is_on_host or has_dropout:  # the masks depend on the batches, and must not depend on the device
        limits = MAX_TOKENS, PASS_OVERHEAD_TOKENS
    else:  # on a GPU, padding costs little compared with another pass
        token_bytes = count_saved_elements(engine, (1,), [], has_dropout) * engine.activation_itemsize
        limits = engine.get_max_count_on_gpu(4 * MAX_TOKENS, 2 * token_bytes), MAX_TOKENS
    fill_value = IGNORE_INDEX if objectives[0].ndim == 1 else 0
    return [
        Batch(
            _pad_rows([np.array(ids[index], np.int64) for index in group], 0),
            _pad_rows([objectives[index] for index in group], fill_value),
            {index: len(ids[index]) for index in group},
        )
        for group in _group_by_length([max(1, len(row)) for row in ids], *limits)
    ]


def _group_by_length(lengths: Sequence[int], max_tokens: int, pass_overhead: int) -> Iterator[list[int]]:
    """Yield groups of indices into `lengths`, longest sequences first.

    A group ends before its padded size exceeds `max_tokens`, or its padding exceeds both an eighth of that
    size and `pass_overhead`, the cost of another pass in tokens.
    """
    group, padding = list[int](), 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        max_length = lengths[group[0] if group else index]
        padding += max_length - lengths[index]
        token_count = max_length * (len(group) + 1)
        if group and (padding > max(token_count // 8, pass_overhead) or token_count > max_tokens):
            yield group
            group, padding = [], 0
        group.append(index)
    yield group


def _pad_rows(rows: list[Array], fill_value: int) -> Array:
    """Stack `rows`, padded to the length of the first and to at least one position."""
    shape = len(rows), max(1, len(rows[0])), *rows[0].shape[1:]
    padded = get_array_module(rows[0]).full(shape, fill_value, rows[0].dtype)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded


def count_saved_elements(engine: Engine, shape: Sequence[int], names: list[str], has_dropout: bool) -> int:
    """Count the elements that ids of `shape` need in saved activations, logits and dropout masks.

    `names` are the hooked activations: a layer saves its scores and pattern only if either is among them.
    """
    config, length = engine.config, shape[-1]
    saved = [name for name in _list_saved_names(engine, names) if not name.endswith("resid_pre")]
    saved += ["logits", "logits", "h.0.mlp.pre", "h.0.mlp.post"]  # temporary arrays
    mask_bits = has_dropout * config.n_layer * config.n_head * length**2
    return math.prod(shape[:-1]) * (count_elements(config, saved, [length]) + mask_bits // 32)


def _list_saved_names(engine: Engine, hooked_names: Iterable[str]) -> list[str]:
    """Return the activations to save for the backward pass. Scores and patterns are saved only if hooked."""
    specs = get_activation_specs(engine.config)
    hooked_layers = {specs[name].layer for name in hooked_names if has_key_axis(name)}
    return [
        name
        for name, spec in specs.items()
        if spec.local_name not in UNUSED_BY_BACKWARD
        and (not has_key_axis(name) or spec.layer in hooked_layers)
    ]


def backpropagate(
    engine: Engine, batches: list[Batch], target_count: int, names: list[str], include_weights: bool
) -> tuple[float, list[ArrayDict], Params]:
    """Return the loss, its gradients at the activations `names`, and if `include_weights` at the weights.

    The activation gradients are one dict for an array of ids, or else one for each sequence. `target_count`
    divides the summed loss. If it is 0, each batch's `objectives` is the gradient at its logits, and a
    checksum that depends on every weight replaces the loss.
    Without `include_weights`, the backward pass stops at `names[0]`, so `names` must be in forward order.
    """
    total_loss, activations, totals = 0.0, dict[int, ArrayDict](), Params()
    for batch in batches:
        loss, recorded, grads = _run_batch(engine, batch, target_count, names, include_weights)
        total_loss += loss
        rows = [activations.setdefault(index, ArrayDict()) for index in batch.row_lengths or [0]]
        for name in names:
            for row, index in zip(rows, batch.list_row_indices(name), strict=True):
                row[name] = recorded[name][index]
        for name in totals:
            totals[name] += grads.pop(name)
        totals = totals or grads
    return total_loss, [activations[index] for index in sorted(activations)], totals


def _run_batch(
    engine: Engine, batch: Batch, target_count: int, names: list[str], include_weights: bool
) -> tuple[float, dict[str, Array], Params]:
    """Return one batch's share of `backpropagate`'s results. Its activation gradients are still padded."""
    params, config, ops, xp = engine.params, engine.config, engine.ops, engine.xp
    ids, objectives = xp.asarray(batch.ids), xp.asarray(batch.objectives)
    positions = xp.broadcast_to(xp.arange(ids.shape[-1]), ids.shape)
    saved, recorded, grads = dict[str, Array](), dict[str, Array](), Params()

    saved_names = _list_saved_names(engine, [*names, *batch.patch])
    save = make_recording_hooks(saved_names, saved.__setitem__, copy=False)
    ctx = ForwardContext(params, config, ops, batch.dropout.then(batch.patch).then(save), positions)
    hidden = transformer(ctx, ids, positions)
    if target_count:
        loss, d_logits = _compute_loss(engine, materialize(head(ctx, hidden)), objectives, target_count)
    else:
        loss, d_logits = abs(hidden).sum(dtype=float), objectives

    record = make_recording_hooks(names if target_count else {*names, "ln_f"}, recorded.__setitem__)
    tap = record.then(dict.fromkeys(batch.patch, np.zeros_like)).then(batch.dropout)
    if include_weights:
        grads = backward(params, config, ids, saved, d_logits, positions, ops, tap)
    else:
        with stop_at("ln_f" if names[0] == "logits" else names[0]) as stop:
            ctx = BackwardContext(params, config, ops, tap.then(stop), values=saved, grads=None)
            transformer_backward(ctx, head_backward(ctx, d_logits), ids, positions)
    if not math.isfinite(loss := float(to_host(loss))):  # only now, so that a GPU is never idle
        raise NumericalError
    if not target_count:  # this gradient depends on the head, which the hidden states do not
        loss *= float(to_host(abs(recorded["ln_f"]).sum(dtype=float)))
    return loss, recorded, grads


def _compute_loss(engine: Engine, logits: Array, targets: Array, target_count: int) -> tuple[Array, Array]:
    """Return the summed cross-entropy divided by `target_count`, and its gradient at `logits`.

    The softmax excludes any padding past `engine.vocab_size`. `logits` may be overwritten.
    """
    loss, d_logits = engine.ops.cross_entropy(logits[..., : engine.vocab_size], targets, target_count)
    if d_logits.shape == logits.shape:
        return loss, d_logits
    logits[..., : engine.vocab_size], logits[..., engine.vocab_size :] = d_logits, 0
    return loss, logits
