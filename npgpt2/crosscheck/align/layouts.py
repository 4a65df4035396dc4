"""List the nodes and the layouts that a dumped tensor may have, given its name and shape.

A port is another implementation of GPT-2, and a dump holds the tensors that it wrote. A node is a named
tensor of the computation graph, such as an activation or a gradient. A layout is an order of the axes:
B batch, T tokens, S keys, C hidden size, H heads, D head size, F MLP size, V vocabulary, 3 for q, k and v.
"""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.crosscheck.dump import Dump, DumpTensor
from npgpt2.crosscheck.graph import Graph, Node

# For each node's axes, the axis orders that ports use. THD may also be stored as TC.
LAYOUTS = {
    "TC": ("BTC", "TBC", "BCT"),
    "TF": ("BTF", "TBF", "BFT"),
    "TV": ("BTV", "TBV", "BVT"),
    "THD": ("BTHD", "BHTD", "TBHD", "BHDT", "HBTD"),
    "3THD": ("BT3HD", "TB3HD", "3BHTD", "3BTHD", "B3HDT"),
    "HTS": ("BHTS", "HBTS"),
}
BROADCAST_LAYOUT = "TC"  # a tensor without a batch axis, broadcast over the batch
# The layouts that a raw file, which stores no shape, may have if it is named after a node.
RAW_LAYOUTS = ("BTC", "BTF", "BTV", "BTHD", "BHTD", "BHTS", BROADCAST_LAYOUT)
TRAINING_WORDS = {"grad", "grads", "gradient", "gradients", "loss", "losses"}

QKV_WORDS = {
    "query": ("key", "value"),
    "Query": ("Key", "Value"),
    "q": ("k", "v"),
    "Q": ("K", "V"),
}


class LayoutCandidate(NamedTuple):
    """One interpretation of a dumped tensor's axes."""

    tensor_index: int
    axes: str  # the node's axes, without B
    layout: str  # the port's axis order
    array: Array  # a view with the batch axis and the node's axes
    qkv_part: str = ""  # "q", "k" or "v" for a slice of a fused tensor

    @property
    def width(self) -> int:
        return int(self.array.shape[-1])


def parse_step(name: str) -> int:
    """Return N if `name` starts with "step.N.", or else 0."""
    match = re.match(r"step\.([0-9]{1,9})\.", name)
    return int(match[1]) if match else 0


def resolve_name(name: str, graph: Graph) -> str | None:
    """Return the node name for `name`, or None. A parameter may have a prefix, such as `module.`."""
    name = re.sub(r"^step\.1\.(?=grad\.|loss$)", "", name)
    if name in graph:
        return name
    path = re.sub(r"^(step\.[0-9]+\.)?(grad\.)?", "", name)
    prefix, parts = name.removesuffix(path), path.split(".")
    unwrapped = (prefix + ".".join(parts[start:]) for start in range(1, len(parts) - 1))
    return next((name for name in unwrapped if name in graph and graph[name].parameter), None)


def is_training_name(name: str) -> bool:
    """Return whether `name` says that its tensor is a loss, a gradient or part of an optimizer step."""
    words = map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", name))
    return parse_step(name) > 0 or not TRAINING_WORDS.isdisjoint(words)


def looks_like_ids(x: Array) -> bool:
    """Return whether `x` holds integers that are neither a mask nor consecutive positions."""
    is_integer_sequence = x.dtype.kind in "iu" and x.ndim in (1, 2) and x.size
    return bool(is_integer_sequence and x.max() > 1 and (np.diff(x) != 1).any())


def fits_node(candidate: LayoutCandidate, node: Node) -> bool:
    """Return whether `candidate` has the axes of `node`."""
    if candidate.layout == BROADCAST_LAYOUT:
        return node.name in ("pos_embed", "grad.pos_embed")
    return candidate.axes == node.axes or (candidate.axes, node.axes) == ("TC", "THD")


def list_activation_layouts(
    index: int, tensor: DumpTensor, config: Config, batch_size: int, seq_len: int
) -> Iterator[LayoutCandidate]:
    """Yield each layout of `tensor` as an activation, common ones first. `index` is its index in the dump."""
    x, C = tensor.array, config.n_embd
    sizes = {"B": batch_size, "T": seq_len, "S": seq_len, "C": C, "F": config.intermediate_size, "3": 3}
    yield from _try_layouts(index, x, "TC", [sizes])
    yield from _try_layouts(index, x, "TF", [sizes])
    if batch_size > 1 and (shared := _permute_axes(x, "BTC", "BTC", sizes | {"B": 1})) is not None:
        yield LayoutCandidate(index, "TC", BROADCAST_LAYOUT, shared)
    head_counts = dict.fromkeys([config.n_head, *(n for n in x.shape if 1 < n < C and C % n == 0)])
    head_sizes = [sizes | {"H": count, "D": C // count} for count in head_counts]
    yield from _try_layouts(index, x, "THD", head_sizes)
    for fused in _try_layouts(index, x, "3THD", head_sizes[:1]):
        for part, array in zip("qkv", fused.array.swapaxes(0, 1), strict=True):
            yield LayoutCandidate(index, "THD", fused.layout, array, part)
    head_count = x.size // (batch_size * seq_len * seq_len)
    if head_count and C % head_count == 0:
        yield from _try_layouts(index, x, "HTS", [sizes | {"H": head_count}])
    for row_count, width in _list_logit_shapes(tensor, config.vocab_size, batch_size, seq_len):
        yield from _try_layouts(index, x, "TV", [sizes | {"T": row_count, "V": width}])


def _list_logit_shapes(
    tensor: DumpTensor, vocab_size: int, batch_size: int, seq_len: int
) -> list[tuple[int, int]]:
    """Return each shape (N, padded vocabulary size) that `tensor` may have as the last N tokens' logits."""
    size = tensor.array.size // batch_size
    widths = range(2 * vocab_size + 129) if tensor.is_flat else tensor.array.shape
    shapes = [(count, size // count) for count in dict.fromkeys([seq_len, 1])]
    shapes = [(count, width) for count, width in shapes if width >= vocab_size and width in widths]
    # Any other N needs a known width, since many pairs have the same product.
    width = vocab_size if shapes or tensor.array.ndim < 2 else max(tensor.array.shape[-1], vocab_size)
    return shapes + ([(size // width, width)] if 1 < size // width < seq_len else [])


def list_parameter_layouts(
    index: int, tensor: DumpTensor, name: str, shape: tuple[int, ...]
) -> Iterator[LayoutCandidate]:
    """Yield each layout, [out, in] or [in, out], in which `tensor` fits the `shape` of parameter `name`."""
    x, (rows, remainder) = tensor.array, divmod(tensor.array.size, math.prod(shape[1:]))
    max_rows = 2 * shape[0] + 128 if name.startswith(("wte", "lm_head")) else shape[0]  # vocabulary padding
    if remainder or not shape[0] <= rows <= max_rows:
        return
    padded = (rows, *shape[1:])
    if shape == (3 * shape[-1], shape[-1]) and x.shape == (3, shape[1], shape[1]):  # stacked q, k and v
        yield LayoutCandidate(index, "", "out, in", x.reshape(shape))
        yield LayoutCandidate(index, "", "in, out", x.swapaxes(1, 2).reshape(shape))
    if tensor.is_flat or x.squeeze().shape == tuple(size for size in padded if size > 1):
        yield LayoutCandidate(index, "", "out, in", x.reshape(padded)[: shape[0]])
    if len(shape) == 2 and (tensor.is_flat or x.shape == padded[::-1]):
        yield LayoutCandidate(index, "", "in, out", x.reshape(padded[::-1]).T[: shape[0]])


def _try_layouts(
    index: int, x: Array, axes: str, size_options: list[dict[str, int]]
) -> Iterator[LayoutCandidate]:
    """Yield `x` in each layout of `axes` that fits. Skip those that differ only in axes of size 1."""
    orders = set()
    for layout in LAYOUTS[axes]:
        for sizes in size_options:
            order = tuple(axis for axis in layout if sizes[axis] > 1)
            if (array := _permute_axes(x, layout, "B" + axes, sizes)) is not None:
                if order not in orders:
                    yield LayoutCandidate(index, axes.removeprefix("3"), layout, array)
                orders.add(order)
                break


def _permute_axes(x: Array, layout: str, target: str, sizes: dict[str, int]) -> Array | None:
    """Reshape `x` to the axes of `layout`, and transpose it to the axis order `target`.

    Return None if the shape of `x` does not fit `layout`. Adjacent axes may be merged in `x`.
    """
    shape = [sizes[axis] for axis in layout]
    boundaries = {1, *itertools.accumulate(shape, operator.mul)}
    if x.size != math.prod(shape) or not boundaries.issuperset(itertools.accumulate(x.shape, operator.mul)):
        return None
    return np.transpose(x.reshape(shape), [layout.index(axis) for axis in target])


def stack_qkv_parameters(tensors: Sequence[DumpTensor], inputs: Dump, n_embd: int) -> list[DumpTensor]:
    """Return `tensors`, with separate q, k and v parameters stacked into one, as in c_attn.

    They are grouped by name, not by value: the gradient of the key bias is only rounding error.
    """
    parts = {tensor.name: tensor for tensor in tensors if _is_qkv_part(tensor, inputs, n_embd)}
    replacements: dict[str, DumpTensor | None] = {}
    for name, query in parts.items():
        for prefix, word, suffix in _split_at_query_words(name):
            names = [prefix + each + suffix for each in (word, *QKV_WORDS[word])]
            if all(each in parts and parts[each].array.shape == query.array.shape for each in names):
                shape = (-1,) if query.array.size == n_embd else (3, n_embd, n_embd)
                array = np.stack([parts[each].array for each in names]).reshape(shape)
                label = f"{prefix}{{{','.join([word, *QKV_WORDS[word]])}}}{suffix}"
                fused_name = re.sub(r"[^.]*\{.*\}[^.]*", "c_attn", label)
                fused = DumpTensor(resolve_name(fused_name, inputs.graph) or label, array, label=label)
                replacements |= dict.fromkeys(names) | {name: fused}
    return list(filter(None, (replacements.get(tensor.name, tensor) for tensor in tensors)))


def _is_qkv_part(tensor: DumpTensor, inputs: Dump, n_embd: int) -> bool:
    """Return whether `tensor` is shaped like one projection's weight or bias, and is no activation."""
    x = tensor.array
    has_shape = x.shape in ((n_embd,), (n_embd, n_embd)) or (tensor.is_flat and x.size == n_embd**2)
    is_parameter = x.size != inputs.ids.size * n_embd or re.search("weight|kernel|bias", tensor.name)
    return bool(has_shape and is_parameter and not resolve_name(tensor.name, inputs.graph))


def _split_at_query_words(name: str) -> Iterator[tuple[str, str, str]]:
    """Yield (prefix, word, suffix) for each occurrence in `name` of a key of `QKV_WORDS`, such as query."""
    for match in re.finditer("|".join(QKV_WORDS), name):
        yield name[: match.start()], match[0], name[match.end() :]
