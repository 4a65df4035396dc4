"""Read and write dumps: .safetensors, .npz, a directory of .npy or raw .bin files, or llm.c's debug state.

A dump is a set of named tensors saved from one run of a port, which is another implementation of GPT-2.
A raw file has little-endian values and no header. llm.c's debug state is the file in which it stores one
batch with its logits, loss and gradients.
"""

import functools
import io
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast
from zipfile import ZipFile

import numpy as np
from ml_dtypes import bfloat16

from npgpt2.checkpoint import llmc, raw
from npgpt2.checkpoint.tensors import encode_safetensors, list_safetensors
from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.errors import InputError, ResourceError, collapse_whitespace
from npgpt2.files import (
    Chunks,
    PathLike,
    is_empty_directory,
    recover_commit,
    write_atomically,
    write_directory,
)
from npgpt2.runtime.devices import to_host
from npgpt2.runtime.memory import check_available_memory

MAX_BYTES = 8 * 2**30  # of one dump, uncompressed
INT32_NAMES = ("input_ids", "targets", "batch_size")  # other raw files hold float32


class LazyTensor(NamedTuple):
    """A tensor whose size is known before it is read."""

    byte_count: int
    load: Callable[[], Any]
    is_flat: bool = False  # it is a raw file, which has no shape

    def read(self, name: str) -> Array:
        """Return the tensor as a NumPy array. `name` is for error messages."""
        with _translate_read_errors(name):
            return to_numpy(name, self.load())


@contextmanager
def open_dump(source: PathLike | Mapping[str, Any], config: Config) -> Iterator[dict[str, LazyTensor]]:
    """Open the dump `source`, and yield its tensors by name, in written order if the format preserves it.

    `config` gives the shapes in llm.c's debug state.
    """
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"dump must be a path or a dict of arrays, got {type(source).__name__}")
    with ExitStack() as files:
        if isinstance(source, Mapping):
            tensors = _flatten_mapping(source)
        else:
            with _translate_read_errors(repr(str(source))):
                tensors = _open_path(Path(source), config, files)
        byte_count = sum(tensor.byte_count for tensor in tensors.values())
        if byte_count > MAX_BYTES:
            raise InputError(f"dump has {byte_count:,} bytes, and the limit is 8 GiB: use fewer tokens")
        check_available_memory("the dump's tensors", byte_count)
        yield tensors


def to_numpy(name: str, value: Any) -> Array:
    """Convert `value`, such as a torch tensor, to a NumPy array of the same dtype. `name` is for errors."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if "bfloat16" in str(value.dtype):
                return value.float().numpy().astype(bfloat16)
        return to_host(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{name!s:.80} is not an array of numbers ({error})") from error


def summarize_error(error: object) -> str:
    """Return the text of `error` on one line of at most 200 characters."""
    return collapse_whitespace(error)[:200]


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    """Re-raise a failure to read the file or tensor `name` as an InputError."""
    try:
        yield
    except (InputError, ResourceError):
        raise
    except Exception as error:  # zipfile, zlib, NumPy's header parser and safetensors each have their own
        raise InputError(f"cannot read {name}: {summarize_error(error)}") from error


def _flatten_mapping(source: Mapping[Any, Any]) -> dict[str, LazyTensor]:
    """Expand nested mappings, and tuples of tensors as forward hooks return them, to dotted names."""
    tensors: dict[str, LazyTensor] = {}
    for name, value in source.items():
        if isinstance(value, Mapping):
            new = _flatten_mapping({f"{name}.{key}": part for key, part in value.items()})
        elif _is_container(value):
            parts = {f"{name}.{index}": part for index, part in enumerate(value) if part is not None}
            new = _flatten_mapping(parts if len(parts) > 1 else {name: parts.popitem()[1]})
        else:
            new = {str(name): LazyTensor(0, functools.partial(source.get, name))}
        for duplicate in new.keys() & tensors.keys():
            raise InputError(f"dump holds {duplicate!r:.80} twice: rename one")
        tensors |= new
    return tensors


def _is_container(value: Any) -> bool:
    """Return whether `value` holds several tensors. A list of arrays or numbers is one tensor."""
    return isinstance(value, tuple | list) and any(
        isinstance(part, Mapping)
        or (isinstance(part, tuple) and _is_container(part))
        or (isinstance(value, tuple) and getattr(part, "ndim", 0) > 1)
        for part in value
    )


def _open_path(path: Path, config: Config, files: ExitStack) -> dict[str, LazyTensor]:
    """Return the tensors of the dump at `path`. A file that must stay open is added to `files`."""
    if not path.exists():
        raise InputError(f"there is no dump at {str(path)!r}")
    if path.is_dir():
        return _sort_naturally(_open_directory(path))
    if path.is_file() and path.suffix == ".npz":
        file = files.enter_context(path.open("rb"))
        archive = files.enter_context(np.lib.npyio.NpzFile(file, allow_pickle=False))
        sizes = {member.filename: member.file_size for member in cast(ZipFile, archive.zip).infolist()}
        return {
            name.removesuffix(".npy"): LazyTensor(size, functools.partial(archive.get, name))
            for name, size in sizes.items()
        }
    if path.is_file() and path.suffix == ".safetensors":
        stored = list_safetensors(path)
        itemsize = path.stat().st_size / max(sum(math.prod(x.shape) for x in stored), 1)
        tensors = {x.name: LazyTensor(int(math.prod(x.shape) * itemsize), x.read) for x in stored}
        return _sort_naturally(tensors)
    if path.is_file() and llmc.is_debug_state(path):
        return _flatten_mapping(llmc.read_debug_state(path, config))
    raise InputError(
        f"dump must be a .safetensors or .npz file, a directory or llm.c's debug state, got {str(path)!r}"
    )


def _sort_naturally(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Sort by name with 2 before 10, which is execution order if the port numbers its tensors."""
    order = sorted(tensors, key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name))
    return {name: tensors[name] for name in order}


def _open_directory(directory: Path) -> dict[str, LazyTensor]:
    recover_commit(directory)
    tensors: dict[str, LazyTensor] = {}
    for file in sorted(directory.iterdir()):
        suffix = file.suffix.lower()
        if suffix not in (".npy", ".bin") or file.name.startswith(".") or not file.is_file():
            continue
        if file.stem in tensors:
            raise InputError(f"dump holds {file.stem!r} twice, as .bin and as .npy: remove one")
        load = functools.partial(_load_raw if suffix == ".bin" else _load_npy, file)
        tensors[file.stem] = LazyTensor(file.stat().st_size, load, suffix == ".bin")
    return tensors


def _load_npy(file: Path) -> Array:
    return np.array(np.lib.format.open_memmap(file, mode="r"))  # a corrupt header then allocates nothing


def _load_raw(file: Path) -> Array:
    if file.stat().st_size % 4:
        raise InputError(f"{file.name} must hold 4-byte values, got {file.stat().st_size:,} bytes")
    x = np.fromfile(file, "<i4" if file.stem in INT32_NAMES else "<f4")
    # Read as float32, the low half of a float64 has any exponent, and the high half is near 1.
    low, high = np.abs(x[:4096:2]), np.abs(x[1:4096:2])
    if x.size >= 32 and (low > 1e18).mean() > 0.02 and not (high > 1e3).any():
        raise InputError(f"{file.name} appears to contain float64 data; expected little-endian float32")
    return x


def write_dump(path: PathLike, arrays: Mapping[str, Array], is_raw: bool = False) -> None:
    """Write `arrays` in the format of `path`'s suffix, or as a directory of .npy (.bin if `is_raw`) files."""
    suffix = Path(path).suffix
    if suffix in (".safetensors", ".npz"):
        if is_raw:
            raise InputError(f"with raw=True, path must be a directory, got the {suffix} file {path}")
        with _translate_write_errors(path), write_atomically(path) as temporary, temporary.open("wb") as file:
            if suffix == ".npz":
                np.savez(file, **arrays)
            else:
                file.writelines(encode_safetensors(arrays))
    elif is_raw:
        files = raw.encode_arrays(".", raw.add_batch_size(arrays))
        write_new_directory(path, {Path(name).name: content for name, content in files.items()})
    else:
        write_new_directory(path, {f"{name}.npy": _encode_npy(x) for name, x in arrays.items()})


def write_new_directory(path: PathLike, files: Mapping[str, Chunks]) -> None:
    """Write `files` atomically into `path`, which must be absent or an empty directory."""
    with _translate_write_errors(path):
        if not is_empty_directory(Path(path)):
            raise InputError(f"cannot write {path}: it exists, and is not an empty directory")
        write_directory(Path(path), files)


def _encode_npy(x: Array) -> Iterator[memoryview]:
    np.save(content := io.BytesIO(), x)
    yield content.getbuffer()


@contextmanager
def _translate_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
