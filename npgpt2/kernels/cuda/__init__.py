"""The ops for CuPy. Importing this package does not import CuPy.

cupy_ops.py   the reference ops adapted to CuPy: for float64, and wherever the kernels cannot be used
source/       the kernels, in CUDA C
launcher.py   compiles them, checks their arguments, and launches them
fused.py      the table of ops that use them, made of matmul.py and attention.py
blas.py       calls cuBLASLt
graphs.py     captures launches, to replay them as one
selftest.py   checks all of that on the user's GPU, before its first use
"""

import os
import threading
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from npgpt2.config import Config, get_possible_shapes
from npgpt2.core import Array, Params
from npgpt2.errors import collapse_whitespace
from npgpt2.runtime.devices import get_device, is_on_host, is_out_of_memory, use_device

if TYPE_CHECKING:
    from npgpt2.kernels.cuda.fused import Kernels

KERNELS_VARIABLE = "NPGPT2_KERNELS"
MAX_VOCAB_SIZE = 1 << 24  # up to which a float32 holds every token id

_tested_kernels: dict[tuple[str, np.dtype[Any]], "Kernels | None"] = {}
_lock = threading.Lock()


def get_model_kernels(params: Params, config: Config) -> "Kernels | None":
    """Return the kernels for the device and dtype of `params`, or None if they cannot run this model."""
    first = params["wte.weight"]
    if (
        is_on_host(first)
        or config.head_dim % 4  # the kernels read rows four elements at a time
        or config.intermediate_size % 4
        or config.vocab_size > MAX_VOCAB_SIZE
    ):
        return None
    for name, shape in get_possible_shapes(config).items():
        if (weight := params.get(name)) is None:
            continue
        if type(weight) is not type(first) or weight.data.device_id != first.data.device_id:
            return None
        if weight.dtype != first.dtype or weight.shape != shape:
            return None
    return get_kernels(first)


def get_kernels(x: Array) -> "Kernels | None":
    """Return the kernels for the device and dtype of `x`, compiling and self-testing them on first use.

    Return None on a CPU, for float64, if NPGPT2_KERNELS=0, or if their self-test failed.
    """
    if is_on_host(x) or x.dtype not in (np.float32, np.float16) or os.environ.get(KERNELS_VARIABLE) == "0":
        return None
    key = get_device(x), x.dtype
    with _lock:
        if key not in _tested_kernels:
            _tested_kernels[key] = _build_kernels(*key)
        return _tested_kernels[key]


def _build_kernels(device: str, dtype: np.dtype[Any]) -> "Kernels | None":
    """Build and self-test the kernels. On any failure but out of memory, warn and return None."""
    from npgpt2.kernels.cuda.fused import Kernels
    from npgpt2.kernels.cuda.selftest import run_self_test

    with use_device(device):
        try:
            kernels = Kernels(dtype)
            run_self_test(kernels)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = collapse_whitespace(f"{type(error).__name__}: {error}")
            warnings.warn(
                f"npgpt2's {dtype} kernels failed their self-test on {device} ({cause:.200}), so it uses "
                f"the reference ops there, which are slower. Set {KERNELS_VARIABLE}=0 to skip this test.",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
    return kernels
