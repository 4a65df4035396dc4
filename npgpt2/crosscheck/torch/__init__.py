"""Convert a torch module to a reference model (npgpt2's GPT-2 with its weights) and a dump (its tensors).

torch is never imported here: the caller has done that.

Start at check.py. calling.py calls a copy of the module, and tracing.py records its ops. From how each
parameter is used, roles.py infers what it is. prepare.py fills the copy through weights.py, and builds its
reference. attention_mask.py, kv_cache.py and loss.py test its optional features, with features.py.
"""

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias

from npgpt2.core import Array

Module: TypeAlias = Any
Tensor: TypeAlias = Any


def get_torch() -> Any:
    """Return the torch package if the program has imported it, or else None."""
    return sys.modules.get("torch")


def is_torch_module(value: Any) -> bool:
    """Return whether `value` is a torch.nn.Module."""
    return bool(get_torch()) and isinstance(value, get_torch().nn.Module)


def to_float_array(x: Tensor) -> Array:
    """Return the floating-point tensor `x` as a NumPy array, upcast to float32 if its dtype is narrower."""
    x = x.detach().cpu()
    return (x if x.element_size() >= 4 else x.float()).numpy()


def iterate_tensors(value: Any, visited: set[int] | None = None) -> Iterator[Tensor]:
    """Yield the tensors in `value` in order, through nested containers and attributes."""
    visited = set() if visited is None else visited
    if isinstance(value, get_torch().Tensor):
        yield value
    elif id(value) not in visited and not isinstance(value, type | ModuleType):
        visited.add(id(value))
        for part in get_children(value).values():
            yield from iterate_tensors(part, visited)


def get_children(value: Any) -> Mapping[Any, Any]:
    """Return the children of `value` as a mapping: a container's items by key or index, else attributes."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
