"""Find a checkpoint's weights file, detect its format, and list its tensors.

A `Source` is a local directory or a Hub repository. A shard index is the JSON file that maps each tensor of a
sharded checkpoint to its file.
"""

import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from npgpt2.checkpoint import llmc
from npgpt2.checkpoint.source import (
    CONFIG_NAME,
    PICKLE_SUFFIXES,
    LocalSource,
    Source,
    add_error_context,
    read_bytes,
    read_json,
)
from npgpt2.checkpoint.tensors import StoredTensor, list_safetensors
from npgpt2.errors import CheckpointError, Error

WEIGHTS_NAME, INDEX_NAME = "model.safetensors", "model.safetensors.index.json"
PICKLE_INDEX_NAME = "pytorch_model.bin.index.json"
STANDARD_NAMES = (WEIGHTS_NAME, INDEX_NAME, "pytorch_model.bin", PICKLE_INDEX_NAME)  # in transformers' order

# Patterns for the first bytes of a file.
SAFETENSORS_MAGIC = rb"(?s).{4}\0{4}\{"
JSON_MAGIC = rb"(\xef\xbb\xbf)?\s*\{\s*[\"}][^\0]*\Z"  # without the zero bytes of a header length
PICKLE_MAGIC = rb"PK\x03\x04|\x80[\x02-\x05]"  # torch's zip archive, or a bare pickle
# For each format, a pattern for its file names and one for its first bytes.
UNSUPPORTED_FORMATS = {
    "GGUF or GGML": (r"\.gguf$|^ggml-.*\.bin$", rb"GGUF|lmgg"),
    "TensorFlow": (r"\.(index|data-\d+-of-\d+|h5|keras|pb|tflite)$|\.ckpt.*\.meta$", rb"\x89HDF"),
    "Flax": (r"\.msgpack$", None),
    "ONNX": (r"\.onnx$", None),
    "NumPy": (r"\.npz$", None),
}

# A program that converts pickles, given the input paths and then the output path. weights_only=True runs none
# of their code: any class or function that torch does not trust becomes Stub, which returns an empty dict.
CONVERSION_CODE = "; ".join(
    [
        "import collections, os, sys, zipfile, torch, safetensors.torch as st",
        "*paths, output = sys.argv[1:]",
        "os.path.exists(output) and sys.exit(output + ' exists already')",
        "ts = torch.serialization",
        "names = [n for p in paths if zipfile.is_zipfile(p) for n in ts.get_unsafe_globals_in_checkpoint(p)]",
        "new = lambda *args: (c := collections.Counter(), setattr(c, '__setstate__', id))[0]",
        "ts.add_safe_globals([(type('Stub', (), {'__new__': new}), n) for n in names])",
        "d = {k: v for p in paths for k, v in torch.load(p, 'cpu', weights_only=True).items()}",
        "dicts = [*map(d.get, ('model', 'model_state_dict', 'state_dict')), d, *d.values()]",
        "dicts = [{k: v for k, v in x.items() if torch.is_tensor(v)} for x in dicts if isinstance(x, dict)]",
        "dicts = [x for x in dicts if any('.' in str(k) for k in x)] or sys.exit('no state_dict found')",
        "st.save_file({k: v.contiguous().clone() for k, v in dicts[0].items()}, output)",
    ]
)


def find_weights(source: Source) -> Path:
    """Return the local path of the weights file or shard index in `source`, downloading it if necessary.

    This is the file that the user named, or else the one that transformers would load. If there is neither,
    it is the only safetensors file, or else the only llm.c checkpoint.
    """
    if source.selected_file:
        return source.selected_file
    if name := find_standard_weights(source):
        return fetch_weights(source, name)
    names = [name for name in source.list_files() if not name.startswith(".")]
    llmc_names = [name for name in names if llmc.read_magic(source.path / name) == llmc.CHECKPOINT_MAGIC]
    rounded_copies = {name.removesuffix(".bin") + "_bf16.bin" for name in llmc_names}
    candidates = (
        [name for name in names if name.endswith(".safetensors")]
        or [name for name in llmc_names if name not in rounded_copies]
        or [name for name in names if name.endswith(PICKLE_SUFFIXES) and name != "training_args.bin"]
        or [name for name in names if _detect_unsupported_format(name)][:1]
    )
    if not candidates:
        raise CheckpointError(f"{source.name}: there is no {WEIGHTS_NAME}, nor any other .safetensors file")
    if len(candidates) > 1:
        examples = candidates if len(candidates) < 6 else [*candidates[:2], "...", *candidates[-2:]]
        raise CheckpointError(f"{source.name}: there is no {WEIGHTS_NAME}; name one of {', '.join(examples)}")
    return fetch_weights(source, candidates[0])


def find_standard_weights(source: Source) -> str | None:
    """Return the name of the weights file or shard index that transformers would load from `source`."""
    with suppress(Error):  # a malformed config is reported where it is used
        if (path := source.find(CONFIG_NAME)) and (name := read_json(path).get("transformers_weights")):
            return str(name)
    file_names = source.list_files()
    return next((name for name in STANDARD_NAMES if name in file_names), None)


def fetch_weights(source: Source, name: str) -> Path:
    """Return the local path of the weights file `name`, downloading it unless its suffix is unsupported."""
    if Path(name).anchor or ".." in Path(name).parts:  # by name, since the Hub cache consists of symlinks
        raise CheckpointError(f"{source.name}: the file {name!r:.200} is outside the model's directory")
    if not isinstance(source, LocalSource):
        _check_format_supported(Path(source.name, name))
        if name.endswith(PICKLE_SUFFIXES):
            raise _make_pickle_error(source, name)
    if not name.isprintable() or len(name) > 200 or not (path := source.find(name)):
        raise CheckpointError(f"{source.name}: the file {name!r:.200} is missing")
    return path


def list_tensors(source: Source, path: Path) -> list[StoredTensor]:
    """Return the tensors of `path`, a weights file or shard index in `source`."""
    is_index = re.match(JSON_MAGIC, read_bytes(path, 64))
    paths = [fetch_weights(source, name) for name in _list_shard_names(path)] if is_index else [path]
    return [tensor for path in paths for tensor in _list_file_tensors(source, path)]


def _list_file_tensors(source: Source, path: Path) -> list[StoredTensor]:
    first_bytes = read_bytes(path, 64)
    if llmc.read_magic(path):
        return llmc.read_checkpoint(path)[1]
    if not re.match(SAFETENSORS_MAGIC, first_bytes):
        _check_format_supported(path, first_bytes)
        if re.match(PICKLE_MAGIC, first_bytes):
            raise _make_pickle_error(source, path.relative_to(source.path).as_posix())
    with add_error_context(path):
        return list_safetensors(path)


def _list_shard_names(index_path: Path) -> list[str]:
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index_path}: expected a .safetensors file, or an index with a weight_map")
    return sorted(set(map(str, weight_map.values())))


def _detect_unsupported_format(name: str, first_bytes: bytes = b"") -> str | None:
    """Return the unsupported format that the file `name` or its `first_bytes` indicate, or None."""
    for format_name, (name_pattern, magic) in UNSUPPORTED_FORMATS.items():
        if re.search(name_pattern, name, re.IGNORECASE) or (magic and re.match(magic, first_bytes)):
            return format_name
    return None


def _check_format_supported(path: Path, first_bytes: bytes = b"") -> None:
    if format_name := _detect_unsupported_format(path.name, first_bytes):
        raise CheckpointError(
            f"{path}: the format is {format_name}, but npgpt2 reads only safetensors and llm.c "
            'checkpoints: convert it, or load a safetensors release, such as "gpt2" for OpenAI\'s 124M model'
        )


def _make_pickle_error(source: Source, name: str) -> CheckpointError:
    """Return the error for the pickle `name`, with a command that converts it and any sibling shards."""
    index_path = source.find(PICKLE_INDEX_NAME)
    shards = _list_shard_names(index_path) if index_path else []
    names = shards if name in shards else [name]
    is_standard = name in shards or name in STANDARD_NAMES
    output = WEIGHTS_NAME if is_standard else Path(name).with_suffix(".safetensors")
    is_local = isinstance(source, LocalSource)
    directory = source.path if is_local else Path()
    download_step = "" if is_local else f"run `hf download {source.name} --local-dir .` and "
    join_arguments = subprocess.list2cmdline if os.name == "nt" else shlex.join
    arguments = join_arguments([str(directory / file_name) for file_name in (*names, output)])
    return CheckpointError(
        f"{directory / name}: a pickled checkpoint can run code, so npgpt2 never opens one; {download_step}"
        f'convert it with torch 2.6 or later: python -c "{CONVERSION_CODE}" {arguments}'
    )
