"""The reference ops for float16 weights, wrapped so that they compute in float32."""

import functools
from collections.abc import Callable
from typing import Any

from npgpt2.core import Array, ops
from npgpt2.core.context import Ops
from npgpt2.runtime.devices import upcast_to_float32


def wrap_in_float32(op: Callable[..., Array]) -> Callable[..., Array]:
    """Return `op` computing in float32, where its sums cannot overflow. Only its result is rounded."""

    @functools.wraps(op)
    def compute_in_float32(x: Array, *rest: Any) -> Array:
        rest = tuple(upcast_to_float32(y) if getattr(y, "dtype", None) == "float16" else y for y in rest)
        return op(upcast_to_float32(x), *rest).astype(x.dtype, copy=False)

    return compute_in_float32


FLOAT16_OPS = Ops(
    layer_norm=wrap_in_float32(ops.layer_norm),
    activation=wrap_in_float32(ops.activation),
    attention=wrap_in_float32(ops.attention),
)
