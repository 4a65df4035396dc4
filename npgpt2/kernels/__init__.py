"""Faster ops for each device. They return what the ops in npgpt2.core do, up to rounding."""

from npgpt2.core import Params
from npgpt2.core.context import Ops
from npgpt2.kernels.cpu import CPU_OPS
from npgpt2.kernels.cuda.cupy_ops import CUPY_OPS
from npgpt2.runtime.devices import is_on_host


def get_optimized_ops(params: Params) -> Ops:
    """Return the ops for the device that holds `params`. The GPU ops use CuPy, without our CUDA kernels."""
    return CPU_OPS if is_on_host(params["wte.weight"]) else CUPY_OPS
