"""Pickle an unchanged model as the name of its checkpoint, so that a worker process loads it from there."""

import functools
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from npgpt2.checkpoint.weights import StoredWeights
from npgpt2.config import Config
from npgpt2.core import Params
from npgpt2.core.params import get_param_shapes
from npgpt2.errors import CheckpointError
from npgpt2.runtime.devices import to_host
from npgpt2.tokenizer import Tokenizer


@dataclass
class CheckpointReference:
    """Records how a model was loaded, so that its pickle can name the checkpoint in place of the weights."""

    load: "functools.partial[Any]"
    weights: StoredWeights
    config: Config
    tokenizer: object
    dtype: str
    checksum: int | None = None  # of the params, once they are known to equal the files

    def get_reload_call(self, params: Params) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        """Return a function and arguments that reload the model, or None if `params` have changed."""
        loaded_types = {name: (shape, self.dtype) for name, shape in get_param_shapes(self.config).items()}
        if {name: (weight.shape, weight.dtype.name) for name, weight in params.items()} != loaded_types:
            return None
        checksum = _compute_checksum(params)
        with suppress(OSError, CheckpointError):  # the files changed
            if self.checksum is None and self.weights.equals(params):
                self.checksum = checksum
        return (_reload_model, (self.load, self.get_fingerprint())) if checksum == self.checksum else None

    def get_fingerprint(self) -> dict[str, object]:
        """Return values that identify the loaded weights, config and tokenizer."""
        return {"weights": self.checksum, "config": self.config, "tokenizer": self._tokenizer_checksum}

    @functools.cached_property
    def _tokenizer_checksum(self) -> int | None:
        if not isinstance(self.tokenizer, Tokenizer):
            return None
        return zlib.crc32(json.dumps(self.tokenizer._spec, sort_keys=True).encode())


def _reload_model(load: "functools.partial[Any]", expected_fingerprint: dict[str, object]) -> Any:
    """Return the model that `load` returns. Raise unless it is the one that was pickled."""
    model = load()
    reference = model._reference
    if reference:
        reference.checksum = _compute_checksum(model.params)
    for part, expected in expected_fingerprint.items():
        if not reference or reference.get_fingerprint()[part] != expected:
            raise CheckpointError(f"{load.args[0]} no longer holds the {part} of the pickled model")
    return model


def _compute_checksum(params: Params) -> int:
    checksum = 0
    for name in sorted(params):
        checksum = zlib.crc32(np.ascontiguousarray(to_host(params[name])).data, checksum)
    return checksum
