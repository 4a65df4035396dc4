"""Tensors in files, read or written in chunks of rows.

A safetensors file is the length of a JSON header in 8 bytes, the header, and the tensors' bytes.
"""

import importlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from npgpt2.core import Array
from npgpt2.errors import CheckpointError, InputError, collapse_whitespace
from npgpt2.runtime.devices import to_host

# From safetensors' dtype codes to NumPy's names.
FLOAT_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES = FLOAT_DTYPES | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
CHUNK_ELEMENTS = 1 << 19


class StoredTensor(NamedTuple):
    """The location of a tensor in a file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # a key of DTYPES
    offset: int  # in bytes
    mtime_ns: int  # of the file, when its header was read

    def read(self, rows: slice = slice(None)) -> Array:
        """Return `rows` of the tensor. safetensors' own slices hold the GIL, and are half as fast."""
        if self.dtype not in DTYPES:
            raise CheckpointError(f"{self.name!r:.100} is stored as {self.dtype}, which NumPy cannot read")
        dtype, row_size = _get_numpy_dtype(self.dtype), math.prod(self.shape[1:])
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        count = (stop - start) * row_size
        with self.path.open("rb") as file:
            values = np.fromfile(file, dtype, count, offset=self.offset + start * row_size * dtype.itemsize)
            if values.size < count or os.fstat(file.fileno()).st_mtime_ns != self.mtime_ns:
                raise CheckpointError(f"{self.path.name} changed while it was being read")
        return values.reshape((stop - start, *self.shape[1:]) if self.shape else ())


def split_rows(shape: tuple[int, ...]) -> list[slice]:
    """Return slices of the first axis of `shape`, each of about CHUNK_ELEMENTS elements."""
    step = max(1, CHUNK_ELEMENTS // math.prod(shape[1:]))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def iterate_row_major(name: str, array: Array, dtype: str) -> Iterator[memoryview]:
    """Yield the row-major bytes of `array`, from any device, as `dtype`. `name` is for error messages."""
    array = array if array.ndim else array.reshape(1)
    for rows in split_rows(array.shape):
        original = to_host(array[rows])
        with np.errstate(all="ignore"):
            converted = np.ascontiguousarray(original, _get_numpy_dtype(dtype))
        if converted.dtype != original.dtype and (np.isinf(converted) != np.isinf(original)).any():
            raise InputError(f"{name} contains a value too large for {converted.dtype}")
        yield converted.reshape(-1).view(np.uint8).data


def _get_numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype == "BF16":
        importlib.import_module("ml_dtypes")  # registers bfloat16 with NumPy; slow to import
    return np.dtype(DTYPES[dtype])


def list_safetensors(path: Path) -> list[StoredTensor]:
    """Return the tensors of the file `path`, reading only its header."""
    mtime_ns = path.stat().st_mtime_ns
    try:
        with safe_open(path, "numpy", backend="pread") as validated:  # checks the offsets, but hides them
            names = validated.keys()
    except SafetensorError as error:
        cause = collapse_whitespace(error)
        raise CheckpointError(f"the file is truncated, or is not safetensors ({cause:.200})") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        offsets = {name: file.tell() + header[name]["data_offsets"][0] for name in names}
    return [
        StoredTensor(path, name, tuple(header[name]["shape"]), header[name]["dtype"], offset, mtime_ns)
        for name, offset in offsets.items()
    ]


def encode_safetensors(arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """Yield a safetensors file of `arrays`. Unlike the library's writer, this accepts strided views."""
    dtype_codes = {name: code for code, name in DTYPES.items()}
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that all are aligned
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # older transformers require it
    end = 0
    for name, array in widest_first:
        start, end = end, end + array.nbytes
        dtype = dtype_codes[array.dtype.name]
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for _, array in widest_first:
        yield np.ascontiguousarray(to_host(array)).reshape(-1).view(np.uint8).data
