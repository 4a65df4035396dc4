"""Save a model as a directory that transformers loads too."""

import dataclasses
import functools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from npgpt2.checkpoint import formats, tokenizer_files
from npgpt2.checkpoint.config import ExtraConfig, parse_config, to_id_list
from npgpt2.checkpoint.lora import ADAPTER_NAMES
from npgpt2.checkpoint.output_paths import validate_output_directory
from npgpt2.checkpoint.source import CONFIG_NAME, GENERATION_NAME, LocalSource, add_error_context, read_json
from npgpt2.checkpoint.tensors import FLOAT_DTYPES, encode_safetensors, split_rows
from npgpt2.checkpoint.tokenizer_files import SETTINGS_NAMES, TOKENIZER_NAMES, VOCABULARY_NAMES
from npgpt2.checkpoint.weights import StoredWeights
from npgpt2.config import Config
from npgpt2.core import Params
from npgpt2.core.params import get_param_shapes
from npgpt2.errors import Error, InputError
from npgpt2.files import Chunks, PathLike, recover_commit, write_directory
from npgpt2.runtime.devices import get_array_module, to_host


def save_model(
    directory: PathLike, config: Config, params: Params, extras: ExtraConfig, tokenizer: dict[str, bytes]
) -> None:
    """Write a model and its `tokenizer` files (contents by file name) into `directory`.

    Replace any GPT-2 model in `directory`, but raise rather than overwrite an unrelated file.
    """
    with validate_output_directory(directory, "save") as path:
        recover_commit(path)
        if path.is_dir() and not (path / CONFIG_NAME).exists():  # keep a tokenizer that was saved first
            tokenizer = tokenizer_files.read_equivalent_files(LocalSource(path), tokenizer) or tokenizer
        files: dict[str, bytes | Chunks] = {**make_model_files(config, params, extras), **tokenizer}
        write_directory(path, files, functools.partial(_check_replacement, set(files), tokenizer))


def _check_replacement(new_names: set[str], tokenizer: dict[str, bytes], directory: Path) -> set[str]:
    """Return the file names of the model in `directory`, which the files `new_names` replace.

    `tokenizer` is the content of each new tokenizer file, by name. Raise if any other file would be
    overwritten, or would be loaded as part of the new model.
    """
    source = LocalSource(directory)
    if path := source.find(ADAPTER_NAMES[0]):
        raise InputError(f"it has an adapter ({path.name}), which would change the saved model")
    vocabulary = next((name for name in VOCABULARY_NAMES if name in tokenizer), None)
    if not vocabulary and (path := source.find(*VOCABULARY_NAMES)):
        raise InputError(
            f"the model has no tokenizer, and would reload with the one there ({path.name}): remove "
            "its files, save to another directory, or give the model that tokenizer with tokenizer="
        )
    replaced_names, loaded_names = _list_model_files(source), {*new_names, GENERATION_NAME}
    if vocabulary:
        loaded_names.update(SETTINGS_NAMES, VOCABULARY_NAMES[: VOCABULARY_NAMES.index(vocabulary)])
    paths = filter(None, map(source.find, tokenizer))
    unchanged_names = {path.name for path in paths if path.read_bytes() == tokenizer[path.name]}
    if vocabulary and replaced_names and source.find(*set(TOKENIZER_NAMES) - unchanged_names):
        replaced_names |= tokenizer_files.list_replaceable_names(source)
    if path := source.find(*sorted(loaded_names - replaced_names - unchanged_names)):
        effect = "overwritten" if path.name in new_names else "loaded with the new model"
        raise InputError(
            f"its {path.name} is not part of a GPT-2 model there, and would be {effect}: "
            "move that file, or save to another directory"
        )
    return replaced_names


def _list_model_files(source: LocalSource) -> set[str]:
    """Return the names of the weights and configs of the GPT-2 in `source`. Raise if it has other tensors."""
    names = set()
    with suppress(Error):
        fields = parse_config(read_json(source.path / CONFIG_NAME), CONFIG_NAME).fields
        if fields.keys() & {"n_embd", "n_layer", "n_head"}:
            names = {CONFIG_NAME, GENERATION_NAME, formats.WEIGHTS_NAME}
    try:
        path = source.find(formats.WEIGHTS_NAME, formats.INDEX_NAME)
        tensors = formats.list_tensors(source, path) if path else []
    except Error:  # unreadable weights may be replaced if the config is a GPT-2's
        return names
    if not path:
        return names
    with add_error_context(f"its {path.name} would be lost"):
        weights = StoredWeights(tensors)
        if lost_names := weights.unexpected_keys + weights.list_unknown_names():
            raise InputError(f"npgpt2 does not save its tensors {lost_names!r:.200}; use another directory")
    return names | {GENERATION_NAME, formats.WEIGHTS_NAME}


def make_model_files(config: Config, params: Params, extras: ExtraConfig) -> dict[str, Chunks]:
    """Return the contents of a model's weights and config files by file name, in transformers' format."""
    config = validate_params(config, params)
    tensors = {}
    for name, weight in fill_missing_biases(config, params).items():
        stored_name = name if name == "lm_head.weight" else f"transformer.{name}"
        tensors[stored_name] = weight.T if name.startswith("h.") else weight
    entries = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **extras.config, **vars(config)}
    files = {
        formats.WEIGHTS_NAME: encode_safetensors(tensors),
        CONFIG_NAME: encode_json(entries | {"dtype": str(params["wte.weight"].dtype)}),
    }
    if extras.generation:  # unchanged, so that transformers stops where it did, unless its ids are outdated
        token_ids = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
        eos_ids = set(to_id_list(config.eos_token_id))
        is_stale = not eos_ids.issuperset(to_id_list(extras.generation.get("eos_token_id")))
        is_edited = tuple(token_ids.values()) != extras.token_ids
        overrides = token_ids if is_stale or is_edited else {}
        files[GENERATION_NAME] = encode_json(extras.generation | overrides)
    return files


def encode_json(entries: dict[str, Any]) -> Chunks:
    """Return the content of a JSON file of `entries`."""
    return [json.dumps(entries, indent=2).encode(), b"\n"]


def validate_params(config: Config, params: Params) -> Config:
    """Raise if `params` would not load again. Return `config`, untied if `params` has its own head."""
    if "lm_head.weight" in params:
        config = dataclasses.replace(config, tie_word_embeddings=False)
    expected_shapes = get_param_shapes(config)
    actual_shapes = {name: weight.shape for name, weight in params.items()}
    for name in expected_shapes | actual_shapes:
        actual, expected = actual_shapes.get(name, "absent"), expected_shapes.get(name, "absent")
        if actual != expected:
            raise InputError(f"{name} is {actual} in the params, but {expected} by the config")
    for name, weight in params.items():
        if weight.dtype.name not in FLOAT_DTYPES.values():
            raise InputError(f"{name} must have a floating-point dtype, got {weight.dtype.name}")
        if not all(np.isfinite(to_host(weight[rows])).all() for rows in split_rows(weight.shape)):
            raise InputError(f"{name} holds NaN or infinity")
    return config


def fill_missing_biases(config: Config, params: Params) -> Params:
    """Return `params` with zeros for the biases that `config` omits. transformers and llm.c require them."""
    embedding = params["wte.weight"]
    all_shapes = get_param_shapes(dataclasses.replace(config, bias=True, qkv_bias=True))
    zeros = functools.partial(get_array_module(embedding).zeros, dtype=embedding.dtype)
    return {name: params[name] if name in params else zeros(shape) for name, shape in all_shapes.items()}
