"""Export a model for a port in another language: llm.c's files, raw arrays, or tokenizer test vectors.

Test vectors are texts with their expected ids. The debug state is one batch with its logits, loss and
gradients. The token table is llm.c's tokenizer file, which holds the bytes of each token.
"""

import copy
import dataclasses
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from npgpt2.checkpoint import llmc, raw, tokenizer_files
from npgpt2.checkpoint.config import get_token_id_settings, to_id_list
from npgpt2.checkpoint.output_paths import check_output_path, validate_output_directory
from npgpt2.checkpoint.save import encode_json, fill_missing_biases, validate_params
from npgpt2.checkpoint.source import LocalSource
from npgpt2.checkpoint.tensors import split_rows
from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.core.params import get_head_weight
from npgpt2.crosscheck.tokenizer.vectors import build_vector_files
from npgpt2.debug_state import DebugBatch, make_debug_batch
from npgpt2.errors import InputError
from npgpt2.files import Chunks, PathLike, check_empty_directory, write_directory
from npgpt2.loading import TokenizerLike, load_tokenizer
from npgpt2.model import Model
from npgpt2.runtime.devices import to_host, use_device
from npgpt2.validation import check_integer

Files: TypeAlias = dict[str, bytes | Chunks]  # the content for each relative path

FORMATS = ("llm.c", "raw", "tokenizer")
RAW_FORMAT_VERSION = 1


def export(
    model: Model | TokenizerLike,
    directory: PathLike,
    *,
    format: str = "llm.c",
    ids: Any = None,
    targets: Any = None,
    batch: tuple[int, int] | None = None,
) -> list[Path]:
    """Write `model` into `directory`, atomically, and return the paths of the files for a port to read.

    `format` is "llm.c", "tokenizer" (its files and test vectors; `model` may then be a tokenizer or a name),
    or "raw" (a file for each weight, plus the tokenizer's).

    With `ids`, a text or ids [T] or [B, T], their logits, loss and gradients are written too. `targets`
    default to the next token. `batch=(B, T)` cuts a batch from the start of one long text or list of ids.
    """
    check_options(format, ids, targets, batch)
    if format != "tokenizer" and not isinstance(model, Model):
        raise InputError(f"model must come from npgpt2.from_pretrained, not {type(model).__name__}")
    with validate_output_directory(directory, "export to") as path:
        if format != "llm.c":
            check_empty_directory(path)
        if format == "tokenizer" or not isinstance(model, Model):
            tokenizer = model._require_tokenizer() if isinstance(model, Model) else load_tokenizer(model)
            files: Files = {**tokenizer_files.get_tokenizer_files(tokenizer), **build_vector_files(tokenizer)}
            write_directory(path, files)
            return [path / name for name in files]
        with use_device(model.device):
            model = copy.copy(model)
            model.config = validate_params(model.config, model.params)
            debug_batch = None if ids is None else make_debug_batch(model, ids, targets, batch)
            names = (_export_llmc if format == "llm.c" else _export_raw)(model, debug_batch, path)
    return [path / name for name in names]


def check_options(format: str, ids: Any, targets: Any, batch: Any) -> None:
    """Raise if these arguments of `export` are invalid, before any model is loaded."""
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {format!r:.40}")
    if ids is None and (targets is not None or batch is not None):
        raise InputError("targets and batch need a text or ids")
    if ids is not None and format == "tokenizer":
        raise InputError("format='tokenizer' has fixed test vectors, and takes no text or ids")
    if batch is not None:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise InputError(f"batch must be (sequences, tokens), such as (4, 64), got {batch!r:.40}")
        for size in batch:
            check_integer("each size of batch", size, 1)


def _compute_debug_state(model: Model, batch: DebugBatch) -> dict[str, Array]:
    """Return the ids and targets of `batch`, with its logits, loss and weight gradients."""
    ids, targets = batch
    model = model.to(dtype="float32") if model.dtype == "float16" else model
    gradients = model.gradients(ids, targets)
    arrays = {"input_ids": ids, "targets": targets, "logits": model(ids), "loss": np.array(gradients.loss)}
    return arrays | {f"grad.{name}": gradients.params[name] for name in model.params}


def _export_raw(model: Model, batch: DebugBatch | None, directory: Path) -> list[str]:
    """Write the raw format into the empty `directory`, and return the file names."""
    groups = {"weights": model.params}
    if batch:
        groups["debug_state"] = raw.add_batch_size(_compute_debug_state(model, batch))
    manifest = {
        "format_version": RAW_FORMAT_VERSION,
        **raw.describe_config(model.config),
        "n_tokens": model.n_tokens,
    }
    files: Files = {**model._get_tokenizer_files()}
    if model.tokenizer:
        with suppress(InputError):  # a vocabulary for something other than text has no vectors
            files |= build_vector_files(model.tokenizer)
    for subdirectory, arrays in groups.items():
        manifest[subdirectory] = raw.describe_arrays(subdirectory, arrays)
        files |= raw.encode_arrays(subdirectory, arrays)
    files |= raw.encode_manifest(manifest)
    write_directory(directory, files)
    return list(files)


def _export_llmc(model: Model, batch: DebugBatch | None, directory: Path) -> list[str]:
    """Write llm.c's files into `directory`, which may hold others, and return their names."""
    token_count, converted = model.n_tokens, _convert_for_llmc(model)
    config = dataclasses.replace(converted.config, vocab_size=token_count)  # llm.c adds its own padding
    params = converted.params | {"wte.weight": converted.params["wte.weight"][:token_count]}
    stem = llmc.get_file_stem(config)
    files: Files = {
        f"{stem}.bin": llmc.encode_checkpoint(config, params, llmc.FLOAT32_VERSION),
        f"{stem}_bf16.bin": llmc.encode_checkpoint(config, params, llmc.BFLOAT16_VERSION),
        **_get_llmc_tokenizer_files(model, directory),
    }
    if batch:
        for token in (np.min(batch), np.max(batch)):
            if not 0 <= token < token_count:
                raise InputError(f"llm.c takes only ids and targets from 0 to {token_count - 1}, not {token}")
        arrays = _compute_debug_state(converted, batch)
        arrays["logits"] = arrays["logits"][..., :token_count]
        arrays["grad.wte.weight"] = arrays["grad.wte.weight"][:token_count]
        files[f"{stem}_debug_state.bin"] = llmc.encode_debug_state(config, arrays)
    names = list(files)
    token_ids = get_token_id_settings(model.config, model._extras)
    if token_ids != {"bos_token_id": Config.bos_token_id, "eos_token_id": Config.eos_token_id}:
        files[llmc.get_token_ids_filename(stem)] = encode_json(token_ids)
    write_directory(directory, files, functools.partial(_check_llmc_directory, model, files, stem))
    return names


def _convert_for_llmc(model: Model) -> Model:
    """Return an equivalent model with every bias and a tied head. It shares the weights of `model`."""
    llmc.check_architecture(model.config)
    embedding, head = model.params["wte.weight"], get_head_weight(model.params)
    chunks = [] if head is embedding else split_rows(head.shape)
    if not all(np.array_equal(to_host(head[rows]), to_host(embedding[rows])) for rows in chunks):
        raise llmc.make_unsupported_error("its head is untied (lm_head.weight), and llm.c's is always tied")
    model = copy.copy(model)
    model.config = dataclasses.replace(model.config, bias=True, qkv_bias=True, tie_word_embeddings=True)
    model.params = fill_missing_biases(model.config, model.params)
    return model


def _get_llmc_tokenizer_files(model: Model, directory: Path) -> dict[str, bytes]:
    """Return the content by file name of the token table, and of the tokenizer's own files.

    The latter are omitted if `directory` already has a tokenizer, or if they can be rebuilt from the table.
    """
    has_files = directory.is_dir() and LocalSource(directory).find(*tokenizer_files.TOKENIZER_NAMES)
    files = {} if has_files else model._get_tokenizer_files()
    special_ids = to_id_list(model.config.eos_token_id) + to_id_list(model.config.bos_token_id)
    if not model.tokenizer or not special_ids:  # llm.c starts each text with one; with no table it prints ids
        return files
    table = llmc.encode_token_table(model.tokenizer, model.n_tokens, special_ids[0])
    if llmc.is_table_sufficient(model.tokenizer, table):
        files = {}
    return {llmc.TOKEN_TABLE_NAME: table, **files}


def _check_llmc_directory(model: Model, files: Files, stem: str, directory: Path) -> list[str]:
    """Raise if writing `files` would mix them with another model's in `directory`.

    Return the names to delete unless they are in `files`: only that of the JSON file of BOS and EOS ids.
    `stem` is a prefix such as "gpt2_124M".
    """
    source = LocalSource(directory)
    for name in files:
        check_output_path(directory / name, model._input_paths)
    path = source.find(*tokenizer_files.TOKENIZER_NAMES)
    if path and not tokenizer_files.read_equivalent_files(source, model._get_tokenizer_files()):
        raise InputError(f"it has another tokenizer ({path.name}): use another directory")
    for name in (f"{stem}_debug_state.bin", llmc.TOKEN_TABLE_NAME):
        if name not in files and source.find(name):
            raise InputError(f"the {name} there is another model's: remove it, or use another directory")
    if (table := source.find(llmc.TOKEN_TABLE_NAME)) and table.read_bytes() != files[table.name]:
        for name in set(source.list_files()) - files.keys():
            if llmc.read_magic(directory / name) == llmc.CHECKPOINT_MAGIC:
                raise InputError(f"{name} there needs the present {table.name}: use another directory")
    return [llmc.get_token_ids_filename(stem)]
