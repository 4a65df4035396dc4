"""A ctypes binding of cuBLASLt's matmul.

CuPy's matmul cannot be captured in a CUDA graph, has no epilogue, and gives float16 for float16 inputs.
"""

import ctypes
import os
from contextlib import ExitStack
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from npgpt2.core import Array

CUDA_R_32F, CUDA_R_16F = 0, 2
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 77
CUBLAS_OP_T = 1
CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_NOT_SUPPORTED = 3, 7, 15
DESC_TRANSA, DESC_EPILOGUE, DESC_BIAS_POINTER, DESC_BIAS_DATA_TYPE = 3, 7, 8, 26
EPILOGUE_DEFAULT, EPILOGUE_BIAS, EPILOGUE_GELU = 1, 4, 32

MAX_WORKSPACE_BYTES = 1 << 22


class UnsupportedMatmulError(RuntimeError):
    """This GPU's cuBLASLt has no kernel for the combination of dtypes and epilogue."""


def load_library() -> Any:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


class Blas:
    """A cuBLASLt handle for weights of `dtype`. Create it and use it with the same device current."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.library, self.handle = dtype, load_library(), c_void_p()
        uses_tf32 = dtype == np.float32 and os.environ.get("CUPY_TF32", "0") != "0"
        self.compute_type = CUBLAS_COMPUTE_32F_FAST_TF32 if uses_tf32 else CUBLAS_COMPUTE_32F
        _check_status(self.library.cublasLtCreate(byref(self.handle)))

    def multiply(
        self,
        y: Array,
        x: Array,
        weight: Array,
        bias: Array = None,
        residual: Array = None,
        gelu: bool = False,
    ) -> None:
        """Write x @ weight.T + bias + residual into `y`. With `gelu`, write the tanh GELU of that sum.

        It runs on the current stream. The row stride of `y` may exceed its width.
        """
        x, weight, bias = (_make_contiguous(array, self.dtype) for array in (x, weight, bias))
        residual = _make_contiguous(residual, y.dtype)
        attributes: dict[int, Any] = {DESC_TRANSA: c_int(CUBLAS_OP_T)}
        attributes[DESC_EPILOGUE] = c_int(
            EPILOGUE_GELU * gelu + EPILOGUE_BIAS * (bias is not None) or EPILOGUE_DEFAULT
        )
        if bias is not None:
            attributes[DESC_BIAS_POINTER] = _get_address(bias)
            attributes[DESC_BIAS_DATA_TYPE] = c_int(_get_cuda_data_type(bias))
        # From CuPy's pool, so that it belongs to this stream, and a graph's size includes it.
        workspace = cupy.ndarray(min(MAX_WORKSPACE_BYTES, 2 * weight.nbytes), np.uint8)

        with ExitStack() as stack:
            description = self._create_object(stack, "MatmulDesc", self.compute_type, CUDA_R_32F)
            for key, value in attributes.items():
                size = c_size_t(ctypes.sizeof(value))
                _check_status(
                    self.library.cublasLtMatmulDescSetAttribute(description, key, byref(value), size)
                )
            # cuBLAS is column-major, so it sees each array transposed, and computes y.T = weight @ x.T.
            a, b, d = (self._describe_matrix(stack, array) for array in (weight, x, y))
            c = d if residual is None else (_get_address(residual), d[1])
            alpha, beta = byref(c_float(1)), byref(c_float(residual is not None))
            status = self.library.cublasLtMatmul(
                *(self.handle, description, alpha, *a, *b, beta, *c, *d, None),
                *(_get_address(workspace), c_size_t(workspace.size)),
                c_void_p(cupy.cuda.get_current_stream().ptr),
            )
        _check_status(status)

    def _describe_matrix(self, stack: ExitStack, x: Array) -> tuple[c_void_p, c_void_p]:
        """Return the device pointer of `x` and its cuBLASLt matrix layout, which `stack` destroys on exit."""
        row_count, width = x.shape
        sizes = map(c_int64, (width, row_count, max(width, x.strides[0] // x.itemsize)))
        return _get_address(x), self._create_object(stack, "MatrixLayout", _get_cuda_data_type(x), *sizes)

    def _create_object(self, stack: ExitStack, kind: str, *arguments: Any) -> c_void_p:
        """Return the handle from cublasLt{kind}Create(*arguments), which `stack` destroys on exit."""
        handle = c_void_p()
        _check_status(getattr(self.library, f"cublasLt{kind}Create")(byref(handle), *arguments))
        stack.callback(getattr(self.library, f"cublasLt{kind}Destroy"), handle)
        return handle


def _make_contiguous(x: Array, dtype: np.dtype[Any]) -> Array:
    """Return `x`, or a copy if it is not contiguous, aligned to 16 bytes and of `dtype`."""
    if x is None or (x.dtype == dtype and x.flags.c_contiguous and not x.data.ptr % 16):
        return x
    return cupy.array(x, dtype, order="C")


def _get_address(x: Array) -> c_void_p:
    return c_void_p(x.data.ptr)


def _get_cuda_data_type(x: Array) -> int:
    return CUDA_R_16F if x.dtype == np.float16 else CUDA_R_32F


def _check_status(status: int) -> None:
    if status in (CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_INVALID_VALUE):
        raise UnsupportedMatmulError(f"cuBLASLt returned status {status}")
    if status:
        error_type = MemoryError if status == CUBLAS_STATUS_ALLOC_FAILED else RuntimeError
        raise error_type(f"cuBLASLt returned status {status}")
