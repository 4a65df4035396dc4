"""`model.gradients`, which computes the loss and its gradients.

A row is one sequence of a batch. To patch an activation is to replace it during the forward pass.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npgpt2.base_model import BaseModel
from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.display import ArrayDict
from npgpt2.errors import Error, InputError
from npgpt2.inputs import as_batch, is_id_array, list_lengths, prepare_ids, remove_padding, select_inputs
from npgpt2.runtime.activations import count_elements, select_activations
from npgpt2.runtime.devices import to_device_of, to_host, use_device
from npgpt2.runtime.hooks import Hooks, combine_sequence_hooks, draw_dropout_masks, make_patch_hooks
from npgpt2.training.adamw import WeightGradients
from npgpt2.training.backprop import MAX_TOKENS, Batch, backpropagate, count_saved_elements, make_batches
from npgpt2.validation import IGNORE_INDEX, to_list, validate_targets


@dataclass(eq=False)
class Gradients:
    """The result of `model.gradients`."""

    loss: float | None  # mean cross-entropy in nats; None if `logits_gradient` was given
    target_count: int | None  # the divisor of that mean: a micro-batch's weight in gradient accumulation
    activations: Any = field(repr=False)  # the gradient at each of `names`, laid out as `trace` returns them
    _params: Params | Callable[[], Params] | None = field(repr=False)

    @property
    def params(self) -> Params:
        """The weights' gradients, keyed like `model.params`. With `names`, computed on first access."""
        if self._params is None:
            raise Error("these gradients are a copy, made before params was computed: read params first")
        if callable(self._params):
            self._params = self._params()
        return self._params

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_params": None} if callable(self._params) else {})


def gradients(
    model: BaseModel,
    ids: Any = None,
    targets: Any = None,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    labels: Any = None,
    names: str | Sequence[str] | None = None,
    patch: Mapping[str, Any] | None = None,
    logits_gradient: Any = None,
    dropout: "np.random.Generator | None" = None,
    bos: bool | None = None,
    special_tokens: bool = True,
) -> Gradients:
    """Compute the loss of texts or ids, and its gradients. By default each token predicts the next one.

    Args:
        ids, input_ids, attention_mask, bos: as in `model(...)`.
        targets: the token that each position should predict, shaped like the ids. -100 and -1 are ignored.
        labels: the same before the shift, as in transformers: position t predicts `labels[t + 1]`.
        names: names or patterns of the activations whose gradients to return. Default: the patched ones.
        patch: the replacement array for each activation name. For sequences of unequal lengths, a value
            may be a list with one array per sequence.
        logits_gradient: in place of a loss, the gradient of any objective at the logits.
        dropout: a random generator, which turns on dropout at the config's rates.
        special_tokens: False encodes a special token in a text, such as "<|endoftext|>", as plain text.

    Returns:
        The loss, and the gradients of the weights and of the named activations.
    """
    if model.dtype == "float16":
        raise InputError('gradients would underflow in float16: use model.to(dtype="float32")')
    objectives = {"targets": targets, "labels": labels, "logits_gradient": logits_gradient}
    if len(provided := [name for name, value in objectives.items() if value is not None]) > 1:
        raise InputError(f"pass {provided[0]} or {provided[1]}, not both")
    engine, patched_names = model._get_engine(), list(make_patch_hooks(model.config, patch))
    selected_names = select_activations(model.config, patched_names if names is None else names)
    is_lazy = names is not None and bool(selected_names)  # the weights' gradients may never be read
    inputs = select_inputs(ids, input_ids, attention_mask)
    with use_device(model.device) as xp:
        ids = prepare_ids(model, inputs, bos, special_tokens, allow_empty_rows=True)
        is_ragged = isinstance(ids, list)
        ids = ids if is_ragged else to_host(ids).copy()
        if logits_gradient is None:
            row_objectives = _prepare_targets(model, ids, targets, labels, attention_mask, bool(bos))
            target_count = sum(int((row >= 0).sum()) for row in row_objectives)
        else:
            row_objectives, target_count = _prepare_logits_gradient(model, ids, logits_gradient), 0

        # A long list runs in micro-batches, even if its rows are equally long.
        is_long_list = not is_ragged and ids.ndim == 2 and ids.size > MAX_TOKENS and not is_id_array(inputs)
        is_split, has_dropout = is_long_list and not patch, dropout is not None
        batches = make_batches(engine, ids.tolist() if is_split else ids, row_objectives, has_dropout)

        hooked_names = selected_names + patched_names
        size = max(count_saved_elements(engine, b.ids.shape, hooked_names, has_dropout) for b in batches)
        size += count_elements(model.config, selected_names, list_lengths(ids)) * (1 + is_split)
        weight_size = model.num_parameters * min(len(batches), 2)  # later batches accumulate into the first
        engine.check_host_memory("the gradients", size + (0 if is_lazy else weight_size))
        for batch in batches:
            batch.dropout = (
                Hooks() if dropout is None else draw_dropout_masks(model.config, dropout, batch.ids.shape)
            )
            batch.patch = _make_batch_patch(model.config, batch, patch, len(ids)) if patch else Hooks()
        loss, rows, grads = backpropagate(engine, batches, target_count, selected_names, not is_lazy)
        if is_split:
            rows = [ArrayDict({name: xp.stack([row[name] for row in rows]) for name in selected_names})]

    def compute_weight_gradients() -> Params:
        with use_device(model.device):
            engine.check_host_memory("the gradients", size + weight_size)
            new_loss, _, grads = backpropagate(engine, batches, target_count, [], include_weights=True)
        if not math.isclose(new_loss, loss, rel_tol=1e-6):
            raise Error("the weights have changed since gradients was called: read its params before a step")
        return WeightGradients(grads, engine.params)

    activations = rows if is_ragged else rows[0]
    params = compute_weight_gradients if is_lazy else WeightGradients(grads, engine.params)
    return Gradients(loss if target_count else None, target_count or None, activations, params)


def _make_batch_patch(config: Config, batch: Batch, patch: Mapping[str, Any], row_count: int) -> Hooks:
    """Return hooks that put copies of the arrays of `patch` into the activations of `batch`.

    A list in `patch` must have `row_count` arrays: one for each sequence of all micro-batches together.
    """

    def make_hooks(index: int | None) -> Hooks:
        copies = {}
        for pattern, array in patch.items():
            if callable(array):
                raise InputError(f"patch[{pattern!r}] must be an array: a function has no known derivative")
            if index is not None and isinstance(array, list):
                if len(array) != row_count:
                    raise InputError(f"patch[{pattern!r}] has {len(array)} arrays for {row_count} sequences")
                array = array[index]
            copies[pattern] = copy.deepcopy(array)  # the caller may change it before `params` is computed
        hooks = make_patch_hooks(config, copies)
        return hooks.then(dict.fromkeys(hooks, np.copy))  # the loss may overwrite the logits

    if not batch.row_lengths:
        return make_hooks(None)
    return combine_sequence_hooks(list(map(make_hooks, batch.row_lengths)), batch.list_row_indices)


def _prepare_targets(
    model: BaseModel, ids: Any, targets: Any, labels: Any, attention_mask: Any, bos: bool
) -> list[Array]:
    """Return each row's targets, one for each token: from `targets`, from `labels`, or else from the ids."""
    rows = ids if isinstance(ids, list) else np.atleast_2d(ids).tolist()
    name, provided = ("labels", labels) if targets is None else ("targets", targets)
    if provided is None:
        name, provided_rows = "ids", rows
    else:
        provided_rows, _ = as_batch(remove_padding(provided, attention_mask, name), name)
    if len(provided_rows) != len(rows):
        raise InputError(f"there are {len(rows)} sequences of ids, but {len(provided_rows)} of {name}")
    target_rows, vocab_size = [], model.n_tokens
    for row, values in zip(rows, provided_rows, strict=True):
        values = to_list(values, name)
        if not isinstance(values, list):
            raise InputError(f"{name} must be token ids, got {values!r:.40}")
        if bos and len(values) == len(row) - 1:  # the BOS token was added to the ids alone
            values = [IGNORE_INDEX, *values]
        if len(values) != len(row):
            raise InputError(f"a sequence has {len(row)} tokens but {len(values)} {name}: pass one for each")
        if targets is None and values:
            values = [*values[1:], IGNORE_INDEX]
        target_rows.append(np.array(validate_targets(values, vocab_size, name), np.int64))
    if all((row == IGNORE_INDEX).all() for row in target_rows):
        raise InputError("there is no target to predict: pass two tokens or more, or a target that counts")
    if targets is not None and are_targets_unshifted(rows, target_rows):
        raise InputError(
            "targets equal the ids, so each token would predict itself: "
            "pass them as labels=, which are shifted by one position as in transformers"
        )
    return target_rows


def are_targets_unshifted(rows: list[list[int]], target_rows: list[Array]) -> bool:
    """Return whether `target_rows` equal the ids `rows`, as if the caller had not shifted them by one.

    Return False if they also equal the next ids, as they do for a repeated token such as [5, 5, 5].
    """
    ids, targets = np.concatenate(rows), np.concatenate(target_rows)
    next_ids = np.concatenate([[*row[1:], IGNORE_INDEX] for row in rows if row])
    is_counted = targets != IGNORE_INDEX
    has_next = is_counted & (next_ids != IGNORE_INDEX)
    is_shifted = has_next.any() and (targets == next_ids)[has_next].all()
    return bool((targets == ids)[is_counted].all() and not is_shifted)


def _prepare_logits_gradient(model: BaseModel, ids: Any, logits_gradient: Any) -> list[Array]:
    """Return each row's gradient at the logits, [T, V], on the model's device."""
    weight, V = model.params["wte.weight"], model.config.vocab_size
    is_ragged = isinstance(ids, list)
    expected_shapes = [(len(row), V) for row in ids] if is_ragged else [(*ids.shape, V)]
    provided = logits_gradient if is_ragged else [logits_gradient]
    try:
        arrays = [to_device_of(x, weight, weight.dtype) for x in provided]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"logits_gradient is not an array of numbers ({error})") from error
    if (actual_shapes := [x.shape for x in arrays]) != expected_shapes:
        actual, expected = (", ".join(map(str, shapes)) for shapes in (actual_shapes, expected_shapes))
        raise InputError(f"logits_gradient has shape {actual:.80}, but the logits have {expected:.80}")
    if not all(bool(np.isfinite(x).all()) for x in arrays):
        raise InputError("logits_gradient contains NaN or infinity")
    return arrays if is_ragged else list(arrays[0].reshape(-1, ids.shape[-1], V))
