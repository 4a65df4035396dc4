"""Compiles the kernels in source/, and launches them.

Each argument is checked against its declaration. An array that is only read is copied if its dtype, device,
layout or alignment is wrong; any other mismatch raises.
"""

import math
import re
import struct
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from npgpt2.core import Array

COMPILER_OPTIONS = ("--std=c++17",)
SOURCE_FILES = "common.cuh", "rowwise.cu", "gemv.cu", "cache.cu", "attention.cu", "logits.cu", "sampling.cu"
SCALAR_TYPES = {"float": "f", "double": "d", "int": "i", "Long": "q"}  # to NumPy's codes
STRIDE_COUNTS = {"StridedView": 3, "StridedRows": 1}

SIGNATURE = re.compile(r"^KERNEL\(.*?\)\s(\w+)\((.*?)\) \{", re.MULTILINE | re.DOTALL)
PARAMETER = re.compile(r"(?P<const>const )?(?:(?P<template>\w+)<)?(?P<type>\w+)>?(?P<pointer>\*)? \w+")


def get_source(dtype: np.dtype[Any]) -> str:
    """Return the CUDA source of all kernels for weights of `dtype`."""
    is_half = dtype == np.float16
    header = (
        "#include <cuda_fp16.h>\n#define IS_HALF 1\ntypedef __half T;\n" if is_half else "typedef float T;\n"
    )
    names = SOURCE_FILES if is_half else (*SOURCE_FILES, "training.cu")
    return header + "".join((files(__package__) / "source" / name).read_text("utf-8") for name in names)


@dataclass(frozen=True, slots=True)
class ArrayParameter:
    """A kernel's array parameter, and the layout that it requires. None is passed as a null pointer."""

    declaration: str
    dtype: np.dtype[Any]
    device_id: int
    vector_size: int  # elements that are read at once
    stride_count: int  # strides that are passed after the address; with none, the array must be contiguous
    is_input: bool

    def get_address_and_strides(self, x: Array) -> tuple[int, ...] | None:
        """Return (address, *strides), with strides in vectors, or None if the kernel cannot use `x` as is."""
        memory, vector_bytes = x.data, self.vector_size * self.dtype.itemsize
        if x.dtype != self.dtype or memory.device_id != self.device_id:
            return None
        if memory.ptr % vector_bytes or x.shape[-1] % self.vector_size:
            return None
        if not self.stride_count:
            return (memory.ptr,) if x.flags.c_contiguous else None
        *strides, last_stride = (0, *x.strides)[-1 - self.stride_count :]
        if (last_stride != x.itemsize and x.shape[-1] > 1) or any(
            stride % vector_bytes for stride in strides
        ):
            return None
        return memory.ptr, *(stride // vector_bytes for stride in strides)

    def copy_input(self, x: Array) -> Array:
        """Return a copy of `x` that the kernel can use. Raise if the kernel would write to it."""
        if self.is_input and self.get_address_and_strides(copy := cupy.array(x, self.dtype, order="C")):
            return copy
        raise TypeError(f"{self.declaration} cannot take {x.dtype} {x.shape} with strides {x.strides}")


class Kernel:
    """A compiled kernel. A call takes the grid, the threads per block, and the kernel's own arguments."""

    def __init__(self, function: Any, declarations: str, dtype: np.dtype[Any]) -> None:
        self.function = function
        self.parameters = [_parse_parameter(text.strip(), dtype) for text in declarations.split(",")]

    def __call__(self, grid: int | tuple[int, int], thread_count: int, *arguments: Any) -> None:
        converted, copies = [], []  # the copies stay alive until the kernel is in the stream
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            if not isinstance(parameter, ArrayParameter):
                argument = parameter.type(argument)  # Python's numbers would have 64 bits
            elif argument is not None:
                if not (fields := parameter.get_address_and_strides(argument)):
                    copies.append(argument := parameter.copy_input(argument))
                    fields = parameter.get_address_and_strides(argument) or ()
                if parameter.stride_count:  # CuPy passes a host array of one element by value
                    argument = np.frombuffer(struct.pack(f"{len(fields)}q", *fields), f"V{8 * len(fields)}")
            converted.append(argument)
        self.function((grid,) if isinstance(grid, int) else grid, (thread_count,), tuple(converted))

    def launch_on_rows(self, shape: tuple[int, ...], *arguments: Any) -> None:
        """Launch one thread block for each row of an array of `shape`.

        The kernel receives `arguments`, then the row width in 4-element vectors, `shape[-1] // 4`.
        """
        width = shape[-1] // 4
        self(math.prod(shape[:-1]), get_thread_count(width, 256), *arguments, width)


def _parse_parameter(declaration: str, weight_dtype: np.dtype[Any]) -> ArrayParameter | np.dtype[Any]:
    """Parse one parameter's C `declaration` into an `ArrayParameter`, or into the dtype of a scalar."""
    parts = PARAMETER.fullmatch(declaration)
    assert parts, declaration
    dtype, template = np.dtype(SCALAR_TYPES.get(parts["type"], weight_dtype.char)), parts["template"]
    if not (parts["pointer"] or template):
        return dtype
    layout = 4 if template in ("Vec4", "StridedView") else 1, STRIDE_COUNTS.get(template, 0)
    return ArrayParameter(declaration, dtype, cupy.cuda.Device().id, *layout, bool(parts["const"]))


def get_thread_count(requested: int, max_count: int) -> int:
    """Round `requested` up to whole warps, and clamp it to [32, `max_count`]."""
    return min(max_count, (requested + 31) // 32 * 32 or 32)


def compile_kernels(dtype: np.dtype[Any]) -> dict[str, Kernel]:
    """Return the kernels for the current device by name. CuPy caches the machine code on disk."""
    source = get_source(dtype)
    module = cupy.RawModule(code=source, options=COMPILER_OPTIONS)
    return {name: Kernel(module.get_function(name), text, dtype) for name, text in SIGNATURE.findall(source)}
