"""Cross-checking with a `Model`: `check` verifies a port's dump, and `dump` writes a correct one.

A port is another implementation of GPT-2. Its dump holds the input ids and the tensors that it computed.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

import numpy as np

from npgpt2.checkpoint.output_paths import check_output_path
from npgpt2.core import Array
from npgpt2.crosscheck import formats, inputs
from npgpt2.crosscheck.align.layouts import stack_qkv_parameters
from npgpt2.crosscheck.check import check_tensors, validate_single_sequence
from npgpt2.crosscheck.dump import DumpTensor
from npgpt2.crosscheck.graph import get_gradient_name
from npgpt2.crosscheck.reference import ModelVariant, compute_reference, create_dump
from npgpt2.crosscheck.report import Report, build_report
from npgpt2.crosscheck.tokenizer.check import TokenizerReport, check_tokenizer
from npgpt2.crosscheck.tokenizer.vectors import holds_token_ids
from npgpt2.crosscheck.tolerance import Precision, parse_precision
from npgpt2.crosscheck.torch import is_torch_module
from npgpt2.debug_state import make_debug_batch
from npgpt2.errors import InputError
from npgpt2.files import PathLike
from npgpt2.inputs import as_batch, check_id_array
from npgpt2.model import Model
from npgpt2.runtime.activations import select_activations
from npgpt2.runtime.devices import to_host, upcast_to_float32, use_device
from npgpt2.runtime.memory import check_available_memory
from npgpt2.training.gradients import are_targets_unshifted
from npgpt2.validation import IGNORE_INDEX, validate_targets


@overload
def check(model: Model, dump: Mapping[str, Any], precision: str | None = None) -> Report: ...
@overload
def check(model: Model, dump: list[Any] | Callable[[str], Any]) -> TokenizerReport: ...
@overload
def check(model: Model, dump: PathLike, precision: str | None = None) -> Report | TokenizerReport: ...
def check(model: Model, dump: Any, precision: str | None = None) -> Report | TokenizerReport:
    """Compare a port's `dump` with `model`, and return a report on the first mismatch and the bugs found.

    `dump` is a path or a dict. It holds `input_ids`, [T] or [B, T], and any activations, under npgpt2's names
    or the port's own. If it holds `targets`, it may also hold `loss`, the gradients `grad.NAME`, and
    `step.N.NAME`, the parameters after optimizer step N.
    `precision` is "float32", "tf32", "float16" or "bfloat16"; by default it is inferred from the dump.

    To check a tokenizer, pass its encode function as `dump`, or its ids for the texts that `export` writes.
    """
    declared_precision = parse_precision(precision)
    _validate_model(model)
    if is_torch_module(dump):
        raise InputError("dump must be a path or a dict, got a torch module: use npgpt2.check_module(module)")
    if holds_token_ids(dump):
        return check_tokenizer(model._require_tokenizer(), dump)
    with use_device("cpu"):
        return _check_dump(model, dump, declared_precision)


def _check_dump(model: Model, source: Any, precision: Precision | None) -> Report:
    with formats.open_dump(source, model.config) as stored:
        lacks_shape = "batch_size" not in stored and "input_ids" in stored and stored["input_ids"].is_flat
        ids = inputs.pop_ids(stored)
        check_id_array(ids, model.config)
        targets, hyperparameters = inputs.pop_targets(stored, ids), inputs.pop_hyperparameters(stored)
        variant, step_count = _create_variant(model, targets), inputs.count_steps(stored)
        weight_copies = 12 if step_count else 0 if targets is None else 2
        check_available_memory("the reference's gradients", 4 * weight_copies * model.num_parameters)
        tensors = [DumpTensor(name, tensor.read(name), tensor.is_flat) for name, tensor in stored.items()]
    run_inputs = create_dump(variant, ids, targets, step_count)
    run_inputs = dataclasses.replace(run_inputs, hyperparameters=hyperparameters)
    if targets is not None:
        tensors = stack_qkv_parameters(tensors, run_inputs, model.config.n_embd)
    if lacks_shape:
        validate_single_sequence(variant, run_inputs, tensors, precision)
    return build_report(check_tensors(variant, run_inputs, tensors, precision), precision)


def dump(
    model: Model,
    text: Any,
    path: PathLike | None = None,
    *,
    names: str | Iterable[str] | None = None,
    targets: Any = None,
    raw: bool = False,
) -> dict[str, Array]:
    """Return `input_ids` and the activations `names` (default: all) of `model`, and write them to `path`.

    `text` is a string, ids [T], or a batch [B, T] of equal lengths. With `targets`, shaped like the ids, the
    result also has the loss and the gradient of each activation and parameter. Everything is computed in
    float64, and stored as float32 unless the model is float64. `path` is a .safetensors file, a .npz file,
    or a new directory of .npy files (.bin files if `raw`).
    """
    _validate_model(model)
    texts, is_batch = as_batch(text)
    sequences = [model.ids(each) for each in texts]
    if len(lengths := sorted(set(map(len, sequences)))) != 1:
        raise InputError(f"the sequences of text must be equally long, got lengths {lengths[:8]}")
    ids = np.array(sequences if is_batch else sequences[0], np.int64)
    check_id_array(ids, model.config)
    inputs.validate_token_count(ids)
    if raw and path is None:
        raise InputError("raw=True needs a path, got None")
    selected = select_activations(model.config, names)
    if targets is not None:
        targets = make_debug_batch(model, sequences, targets, None)[1]
        if targets.max() >= 0 and are_targets_unshifted(sequences, list(targets.clip(IGNORE_INDEX))):
            raise InputError(
                "targets equal the ids, as transformers' labels= do, so each token would predict itself: "
                "pass the token after each id, and -100 for the last"
            )
        targets = targets.reshape(ids.shape)
        selected += ["loss", *map(get_gradient_name, [*selected, *model.params])]
    if path is not None:
        check_output_path(path, model._input_paths)
    with use_device("cpu"):
        arrays = compute_reference(_create_variant(model, targets), ids, selected, targets)
    if path is not None:
        formats.write_dump(path, arrays, raw)
    return arrays


def _validate_model(model: Any) -> None:
    if not isinstance(model, Model):
        advice = ": for a torch module, use check_module" if is_torch_module(model) else ""
        raise InputError(f"model must come from npgpt2.from_pretrained, got {type(model).__name__}{advice}")


def _create_variant(model: Model, targets: Array | None) -> ModelVariant:
    """Validate `targets`, and return `model`'s config and weights on the CPU, in at least float32."""
    params = {name: upcast_to_float32(to_host(weight)) for name, weight in model.params.items()}
    config = dataclasses.replace(model.config, tie_word_embeddings="lm_head.weight" not in params)
    if targets is None:
        return ModelVariant(params, config)
    if max(validate_targets(np.unique(targets).tolist(), model.n_tokens)) < 0:
        raise InputError("targets has no target to predict: every one is -100 or -1")
    return ModelVariant(params, config, model.n_tokens)
