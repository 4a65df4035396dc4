"""Opening a device, and moving arrays. CuPy is imported only when a GPU is asked for."""

import functools
import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from npgpt2.core import Array
from npgpt2.errors import InputError, ResourceError, collapse_whitespace
from npgpt2.runtime.memory import BUFFER_SIZE

INSTALL_ADVICE = (
    "install cupy-cuda12x[ctk] or cupy-cuda13x[ctk] (the cuda12 and cuda13 extras), "
    "of a CUDA version no later than nvidia-smi shows. GPUs older than the T4 and RTX 20 series need cuda12"
)
DRIVER_RESERVE_BYTES = 1 << 29  # for cuBLAS's handles, modules and graphs, which allocate outside CuPy's pool


def get_array_module(x: object) -> Any:
    """Return `cupy` for a CuPy array, `numpy` for anything else."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(x, cupy.ndarray) else np


def is_on_host(x: object) -> bool:
    """Return whether `x` is anything but a CuPy array."""
    return get_array_module(x) is np


def to_host(x: Array) -> Array:
    """Return `x` as a NumPy array, copying it from a GPU if necessary."""
    if is_on_host(x):
        return np.asarray(x)
    with x.device:  # so that the copy waits for that device's current stream
        return x.get()


def to_device_of(x: Any, reference: Array, dtype: Any = None) -> Array:
    """Return `x` as an array on the device of `reference`, which must be current. Copy only if necessary."""
    if not is_on_host(x) and get_device(x) != get_device(reference):
        x = to_host(x)  # between GPUs, CuPy copies no strided array, and does not wait for its source
    return get_array_module(reference).asarray(x, dtype)


def get_device(x: Array) -> str:
    """Return the device of `x`: "cpu" or "cuda:N"."""
    return "cpu" if is_on_host(x) else f"cuda:{x.device.id}"


def upcast_to_float32(x: Array) -> Array:
    """Return float16 as float32, for sums that would overflow, and any wider dtype unchanged."""
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


def open_device(device: str) -> Any:
    """Check that `device` ("cpu", "cuda" or "cuda:N") exists, and return its array module."""
    if device == "cpu":
        return np
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(device))
    if not match:
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    try:
        cupy = importlib.import_module("cupy")
        count = cupy.cuda.runtime.getDeviceCount()
    except ImportError as error:
        problem = f"device {device!r} needs CuPy, which did not import"
        raise _make_error(problem, error, INSTALL_ADVICE) from error
    except RuntimeError as error:
        advice = "check the driver with nvidia-smi, and that CuPy's CUDA version is no later than it shows"
        raise _make_error("CuPy found no usable GPU", error, advice) from error
    if int(match[1] or 0) >= count:
        raise ResourceError(f"there is no device {device!r}: CuPy sees {count} GPU(s), numbered from 0")
    _check_libraries(cupy, int(match[1] or cupy.cuda.Device().id))
    return cupy


@functools.cache
def _check_libraries(cupy: Any, index: int) -> None:
    """Raise unless CuPy can compile a kernel and load cuBLAS on GPU `index`. It does both lazily."""
    try:
        with cupy.cuda.Device(index):
            cupy.arange(2, dtype=np.float16)
            cupy.cuda.get_cublas_handle()
    except Exception as error:
        advice = "free some of its memory" if is_out_of_memory(error) else INSTALL_ADVICE
        raise _make_error(f"CuPy cannot compute on cuda:{index}", error, advice) from error


def _make_error(problem: str, cause: Exception, advice: str) -> ResourceError:
    return ResourceError(f"{problem} ({collapse_whitespace(cause):.160}): {advice}")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error`, from NumPy, CuPy or a CUDA library, reports a lack of memory."""
    codes = "MemoryAllocation", "OUT_OF_MEM", "ALLOC_FAIL"
    return isinstance(error, MemoryError) or any(code in str(error) for code in codes)


def get_free_memory() -> int:
    """Return the bytes that CuPy can still allocate on the current GPU, within any limit set on its pool."""
    cupy = sys.modules["cupy"]
    pool, (unclaimed, _) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free = unclaimed + pool.free_bytes()
    return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)


def validate_dtype(device: str, dtype: Any) -> np.dtype[Any]:
    """Return `dtype` as NumPy's, after checking that `device` exists and supports it."""
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in ("float32", "float64", "float16"):
        raise InputError(f"dtype must be 'float32', 'float64' or 'float16', got {name!r}")
    if open_device(device) is np and name == "float16":
        raise InputError("float16 is for GPUs only, as NumPy has no fast float16 matmul: use float32")
    return np.dtype(name)


@contextmanager
def use_device(device: str) -> Iterator[Any]:
    """Make `device` current and yield its array module, with NumPy's floating-point warnings disabled.

    An out-of-memory error in the `with` block is raised as `ResourceError`.
    """
    xp = open_device(device)
    index = device.partition(":")[2]
    try:
        # Results are checked, instead of each step.
        with np.errstate(all="ignore"), xp.cuda.Device(int(index)) if index else nullcontext():
            np.setbufsize(BUFFER_SIZE)  # until the errstate ends
            if xp is not np and xp.cuda.runtime.memGetInfo()[0] < DRIVER_RESERVE_BYTES:
                xp.get_default_memory_pool().free_all_blocks()
            yield xp
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "fewer or shorter inputs at once, or a smaller model or dtype"
        raise ResourceError(f"out of memory on {device} ({error}): use {advice}") from error
