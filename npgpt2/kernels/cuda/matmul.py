"""Linear layers, fused with their neighboring ops: on gemv.cu for few rows, and otherwise on cuBLASLt.

The model calls layer_norm, linear and activation one after another, and adds the residual with `+`. The first
two return a deferred result, whose kernel is launched only once its consumer is known. So each of a block's
four matmuls is one launch that includes its neighbors. A hook that reads a deferred result forces its launch.
"""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import cupy
import numpy as np

from npgpt2.core import Array
from npgpt2.kernels.cuda.blas import Blas, UnsupportedMatmulError
from npgpt2.kernels.cuda.launcher import Kernel, get_thread_count
from npgpt2.runtime.hooks import Deferred, materialize

MAX_GEMV_ROWS, GEMV_OUTPUTS, MAX_GEMV_THREADS = 8, 8, 512
ACTIVATIONS = {"gelu_tanh": 1, "gelu_erf": 2, "relu": 3, "silu": 4}  # as common.cuh numbers them


class Epilogue(NamedTuple):
    """The kernels' arguments for activation(x @ weight.T + bias) + residual."""

    bias: Array = None
    activation: int = 0
    residual: Array = None

    def launch(self, kernel: Kernel, x: Array, dtype: Any) -> Array:
        """Return this epilogue of `x` as `dtype`, computed by a separate `kernel`."""
        y = cupy.ndarray(x.shape, dtype)
        kernel.launch_on_rows(y.shape, *select_output(y), x, *self)
        return y


def select_output(y: Array) -> tuple[Array, Array]:
    """Return a kernel's two output arguments: (None, y) if `y` is float32, and otherwise (y, None)."""
    return (None, y) if y.dtype == np.float32 else (y, None)


@dataclass
class DeferredLayerNorm(Deferred):
    """A LayerNorm that has not run yet, so that the next matmul can include it."""

    kernel: Kernel
    dtype: np.dtype[Any]
    x: Array
    weight: Array
    bias: Array | None
    epsilon: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def compute(self) -> Array:
        y = cupy.ndarray(self.shape, self.dtype)
        self.kernel.launch_on_rows(y.shape, y, self.x, self.weight, self.bias, self.epsilon)
        return y


@dataclass
class DeferredLinear(Deferred):
    """A matmul that has not run yet, so that it can include the next op as its epilogue.

    The result is float32, except that `activate` and `reshape` return the weights' dtype, `input_dtype`.
    """

    launch: Callable[[Epilogue, Any], Array]  # also takes the result's dtype
    bias: Array | None
    input_dtype: np.dtype[Any]

    __array_ufunc__: ClassVar[None] = None  # so that CuPy leaves `residual + self` to __radd__

    def compute(self) -> Array:
        return self.launch(Epilogue(self.bias), np.float32)

    def __radd__(self, residual: Array) -> Array:
        return self.launch(Epilogue(self.bias, residual=residual), np.float32)

    def activate(self, kind: str) -> Array:
        """Launch the matmul with the activation function `kind` as its epilogue."""
        return self.launch(Epilogue(self.bias, ACTIVATIONS[kind]), self.input_dtype)

    def reshape(self, *shape: int) -> Array:
        """Launch the matmul, and reshape it. The result is q, k and v, so it has the weights' dtype."""
        return self.launch(Epilogue(self.bias), self.input_dtype).reshape(shape)

    def astype(self, dtype: Any, copy: bool = False) -> Array:
        """Launch the matmul, and return a new contiguous array of `dtype`. `copy` is ignored."""
        return cupy.ascontiguousarray(self.launch(Epilogue(self.bias), dtype))


class Matmul:
    """The model's layer_norm, linear and activation ops on the GPU, for weights of `dtype`."""

    def __init__(self, kernels: dict[str, Kernel], dtype: np.dtype[Any]) -> None:
        self.kernels, self.dtype, self.blas = kernels, dtype, Blas(dtype)

    def layer_norm(self, x: Array, weight: Array, bias: Array | None, epsilon: float) -> DeferredLayerNorm:
        return DeferredLayerNorm(self.kernels["layer_norm"], self.dtype, x, weight, bias, epsilon)

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> DeferredLinear:
        return DeferredLinear(functools.partial(self._launch_linear, x, weight), bias, self.dtype)

    def activation(self, x: Array, kind: str) -> Array:
        if isinstance(x, DeferredLinear):
            return x.activate(kind)
        return Epilogue(activation=ACTIVATIONS[kind]).launch(self.kernels["epilogue"], x, self.dtype)

    def _launch_linear(self, x: Array, weight: Array, epilogue: Epilogue, dtype: Any) -> Array:
        shape = *x.shape[:-1], len(weight)
        if math.prod(shape[:-1]) <= MAX_GEMV_ROWS:
            return self._launch_gemv(cupy.ndarray(shape, dtype), x, weight, epilogue)
        x = materialize(x).reshape(-1, weight.shape[1])
        return self._launch_blas(x, weight, epilogue, dtype).reshape(shape)

    def _launch_gemv(self, y: Array, x: Array, weight: Array, epilogue: Epilogue) -> Array:
        """Write the linear layer of `x`, with `epilogue`, to `y`, and return `y`."""
        output_count, width = len(weight), weight.shape[1] // 4
        row_count, iteration_count = y.size // output_count, math.ceil(width / MAX_GEMV_THREADS)
        if isinstance(x, DeferredLayerNorm) and iteration_count == 1:
            inputs = None, x.x, x.weight, x.bias, x.epsilon
        else:
            inputs = materialize(x), None, None, None, 0
        thread_count = max(math.ceil(width / iteration_count), row_count * GEMV_OUTPUTS)
        arguments = *select_output(y), *inputs, weight, *epilogue, row_count, output_count, width
        kernel = self.kernels["gemv" if row_count == 1 else "batched_gemv"]
        kernel(math.ceil(output_count / GEMV_OUTPUTS), get_thread_count(thread_count, 1024), *arguments)
        return y

    def _launch_blas(self, x: Array, weight: Array, epilogue: Epilogue, dtype: Any) -> Array:
        output_count = len(weight)
        # Tensor cores need aligned rows, and a vocabulary may have any size.
        padding = -output_count % 8 if self.dtype == np.float16 and output_count % 4 else 0
        # cuBLASLt's GELU is accurate enough only for float16.
        has_gelu = epilogue.activation == ACTIVATIONS["gelu_tanh"] and dtype == np.float16
        if has_gelu or not epilogue.activation:
            with suppress(UnsupportedMatmulError):
                y = cupy.ndarray((len(x), output_count + padding), dtype)[:, :output_count]
                self.blas.multiply(y, x, weight, epilogue.bias, epilogue.residual, has_gelu)
                return y
        y = cupy.ndarray((len(x), output_count), np.float32)
        self.blas.multiply(y, x, weight)
        return epilogue.launch(self.kernels["epilogue"], y, dtype)
