"""An export format that any language can read: a headerless file for each array, and a JSON manifest."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from npgpt2.checkpoint.tensors import iterate_row_major
from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.files import Chunks

LAYOUT = "little-endian, row-major; float32, but int32 for ids, targets, batch_size; matrices are [out, in]"


def encode_arrays(directory: str, arrays: Mapping[str, Array]) -> dict[str, Chunks]:
    """Return a map from `directory`/NAME.bin to each array's bytes, lazily encoded as int32 or float32."""
    return {
        _get_path(directory, name): iterate_row_major(name, x, "I32" if x.dtype.kind in "iu" else "F32")
        for name, x in arrays.items()
    }


def describe_arrays(directory: str, arrays: Mapping[str, Array]) -> dict[str, dict[str, object]]:
    """Return the manifest's entry, with a path in `directory` and a shape, for each of `arrays`."""
    return {name: {"file": _get_path(directory, name), "shape": x.shape} for name, x in arrays.items()}


def add_batch_size(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `arrays` plus a "batch_size" entry if "input_ids" is [B, T], since raw files store no shape."""
    ids = arrays["input_ids"]
    return {**arrays, "batch_size": np.array([len(ids)])} if ids.ndim == 2 else dict(arrays)


def describe_config(config: Config) -> dict[str, object]:
    """Return the manifest's entries for `config` and for the layout of the files."""
    return {"config": dataclasses.asdict(config) | {"n_inner": config.intermediate_size}, "layout": LAYOUT}


def encode_manifest(manifest: Mapping[str, object]) -> dict[str, Chunks]:
    """Return `manifest` encoded as the file manifest.json."""
    return {"manifest.json": [json.dumps(manifest, indent=1).encode(), b"\n"]}


def _get_path(directory: str, name: str) -> str:
    return f"{directory}/{name}.bin"
