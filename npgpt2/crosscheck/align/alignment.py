"""An alignment: the nodes that a port's tensors are matched to, and the tensors that remain unmatched.

A port is the GPT-2 implementation under test, and a dump holds its inputs and tensors from one run. A node
is a named tensor of the reference model, such as "h.0.ln_1". A tensor is "named" if it has a node's name.
A candidate is a view of a port's tensor with a node's axes: one guess at the tensor's layout.

An unmatched tensor is acceptable only as an intermediate: something that a compared tensor was computed
from, and would have shown to be wrong. One that could be a result makes the check inconclusive.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from npgpt2.core import Array
from npgpt2.core.ops import softmax
from npgpt2.crosscheck.align import layouts
from npgpt2.crosscheck.align.layouts import LayoutCandidate, is_training_name, looks_like_ids
from npgpt2.crosscheck.dump import Dump, DumpTensor
from npgpt2.crosscheck.graph import Node, Phase, has_embedding_gradient
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.errors import InputError
from npgpt2.runtime.activations import get_activation_shape

FLOAT_DTYPES = ("float64", "float32", "float16", "bfloat16")


class Alignment:
    """Matches of graph nodes to a port's `tensors`, by index. `inputs` is a dump without tensors."""

    def __init__(self, variant: ModelVariant, inputs: Dump, tensors: Sequence[DumpTensor]) -> None:
        self.variant, self.inputs, self.tensors = variant, inputs, tensors
        self.named: dict[str, int] = {}  # the tensors that have a node's name, by that name
        self.unnamed: dict[int, list[LayoutCandidate]] = {}  # the other float tensors, read as activations
        self.non_float: list[int] = []
        self.matches: dict[str, LayoutCandidate] = {}  # by node name
        for index, tensor in enumerate(tensors):
            name, dtype = layouts.resolve_name(tensor.name, inputs.graph), tensor.array.dtype.name
            if name and dtype not in FLOAT_DTYPES:
                raise InputError(f"{name} is {dtype}, not float64, float32, float16 or bfloat16")
            if name and name not in self.named:
                self.named[name] = index
            elif dtype in FLOAT_DTYPES:
                candidates = self._list_activation_layouts(index)
                self.unnamed[index] = [c for c in candidates if c.axes != "TV" or self._may_be_logits(c)]
            else:
                self.non_float.append(index)

    @property
    def inferred(self) -> set[str]:
        """The nodes that were matched by value, not by name."""
        return self.matches.keys() - self.named.keys()

    def get_label(self, index: int) -> str:
        """Return what reports call tensor `index`."""
        return self.tensors[index].label or self.tensors[index].name

    def drop_matches(self, names: Collection[str]) -> "Alignment":
        """Return a copy in which the nodes `names` are not matched."""
        result = copy.copy(self)
        result.matches = {name: match for name, match in self.matches.items() if name not in names}
        return result

    def to_indices(self) -> dict[str, int]:
        """Return the index of the tensor that each node is matched to."""
        return {name: match.tensor_index for name, match in self.matches.items()}

    def to_dump(self) -> Dump:
        """Return the inputs and the matched tensors, without vocabulary padding."""
        V, C = self.variant.config.vocab_size, self.variant.config.n_embd
        arrays = {name: match.array for name, match in self.matches.items()}
        padding = arrays["logits"].shape[-1] - V if "logits" in arrays else 0
        arrays |= {name: arrays[name][..., :V] for name in ("logits", "grad.logits") if name in arrays}
        if "pos_embed" in arrays:
            arrays["pos_embed"] = np.broadcast_to(arrays["pos_embed"], (*self.inputs.ids.shape, C))
        return replace(self.inputs, vocab_padding=padding).with_tensors(arrays)

    def get_candidates(self, node: Node, index: int) -> list[LayoutCandidate]:
        """Return the candidates of tensor `index` whose shape fits `node`."""
        tensor = self.tensors[index]
        if node.parameter:
            shape = self.variant.params[node.parameter].shape
            return list(layouts.list_parameter_layouts(index, tensor, node.parameter, shape))
        if node.is_loss:
            is_scalar = tensor.array.size == 1
            return [LayoutCandidate(index, "", "", tensor.array.reshape(()))] if is_scalar else []
        candidates = self.unnamed[index] if index in self.unnamed else self._list_activation_layouts(index)
        if node.name == "grad.logits":
            candidates = [c for c in candidates if c.array.shape[1] == self.inputs.seq_len]
        return [candidate for candidate in candidates if layouts.fits_node(candidate, node)]

    def get_named_candidates(self, name: str) -> list[LayoutCandidate]:
        """Return the candidates of the tensor named `name`. Raise if its shape does not fit that node."""
        node, tensor = self.inputs.graph[name], self.tensors[self.named[name]]
        candidates = [c for c in self.get_candidates(node, self.named[name]) if not c.qkv_part]
        if tensor.is_flat and node.axes:
            candidates = [c for c in candidates if c.layout in layouts.RAW_LAYOUTS]
        if node.axes == "TV":
            candidates = [c for c in candidates if c.width == self.variant.config.vocab_size] or candidates
            if len(shapes := dict.fromkeys(str(list(c.array.shape)) for c in candidates)) > 1:
                raise InputError(f"{name} could be {' or '.join(shapes)}: write {name}.npy")
        if not candidates:
            x = tensor.array
            actual = f"{x.size:,} values" if tensor.is_flat else f"shape {list(x.shape)}"
            raise InputError(
                f"{tensor.name} has {actual}, but this model and these input_ids need "
                f"{self._describe_shape(node)}: is this the model (-m) that the port ran?"
            )
        distinct: dict[str, LayoutCandidate] = {}
        for candidate in candidates:  # adjacent H and D axes are the same memory as C
            distinct.setdefault(candidate.layout.replace("HD", "C"), candidate)
        return list(distinct.values())

    def find_unused_tensors(self) -> dict[int, list[str]]:
        """Return each unnamed tensor that is not matched, with the matched nodes that it is a copy of.

        A fused tensor counts as matched if q, k and v each equal a matched node.
        """
        by_fingerprint: dict[tuple[int, bytes], list[str]] = {}
        for name, match in self.matches.items():
            by_fingerprint.setdefault(_get_fingerprint(match.array), []).append(name)

        def find_equal_nodes(x: Array) -> list[str]:
            names = by_fingerprint.get(_get_fingerprint(x), [])
            arrays = {name: self.matches[name].array.ravel() for name in names}
            return [name for name in names if np.array_equal(x.ravel(), arrays[name], equal_nan=True)]

        used = {match.tensor_index for match in self.matches.values() if not match.qkv_part}
        unused = {}
        for index, candidates in self.unnamed.items():
            matched_parts = (c.qkv_part for c in candidates if c.qkv_part and find_equal_nodes(c.array))
            if index in used or set(matched_parts) == set("qkv"):
                continue
            views = [self.tensors[index].array, *(c.array for c in candidates if not c.qkv_part)]
            unused[index] = next(filter(None, map(find_equal_nodes, views)), list[str]())
        return unused

    def has_parameter_shape(self, index: int) -> bool:
        """Return whether tensor `index` is shaped like a parameter, or like one stacked over the layers."""
        tensor, n_layer, params = self.tensors[index], self.variant.config.n_layer, self.variant.params
        options = [tensor]
        if tensor.array.shape[:1] == (n_layer,):
            options.append(tensor._replace(array=tensor.array[0]))
        return any(
            any(layouts.list_parameter_layouts(index, option, "", shape))
            for shape in {params[name].shape for name in params}
            for option in options
        )

    def has_only_logit_shape(self, index: int) -> bool:
        """Return whether tensor `index` is shaped like the logits, and like no other node."""
        return {c.axes for c in self.unnamed[index]} == {"TV"} and not self.has_parameter_shape(index)

    def _may_be_logits(self, candidate: LayoutCandidate) -> bool:
        """Return whether `candidate` is shaped like logits, rather than like a weight or a hidden state."""
        config = self.variant.config
        if candidate.width > config.vocab_size + max(128, config.vocab_size // 8):
            return False
        if candidate.array.shape[1] in (1, self.inputs.seq_len):
            return True
        is_hidden_size = candidate.width in (config.n_embd, 3 * config.n_embd, config.intermediate_size)
        return not is_hidden_size and not self.has_parameter_shape(candidate.tensor_index)

    def _list_activation_layouts(self, index: int) -> list[LayoutCandidate]:
        tensor, config = self.tensors[index], self.variant.config
        return list(layouts.list_activation_layouts(index, tensor, config, *self.inputs.ids.shape))

    def _describe_shape(self, node: Node) -> str:
        if not node.axes:
            return str(list(self.variant.params[node.parameter].shape)) if node.parameter else "one number"
        name = node.name.removeprefix("grad.")
        shape = get_activation_shape(self.variant.config, name, self.inputs.seq_len)
        return f"[{', '.join('B' + node.axes)}] = {[len(self.inputs.ids), *shape]}"


def _get_fingerprint(x: Array) -> tuple[int, bytes]:
    """Return the size of `x` and the bytes of its last 32 elements, as a key for finding equal arrays."""
    return x.size, x.flat[max(x.size - 32, 0) :].astype(np.float32).tobytes()


def find_unmatched(alignment: Alignment) -> list[int]:
    """Return the indices of the tensors of `alignment` that are neither matched nor redundant."""
    graph, matches = alignment.inputs.graph, alignment.matches
    # A tensor that is matched to several nodes, such as resid_post and the next resid_pre, may be dumped
    # once for each of them.
    last_uses = {match.tensor_index: name for name, match in matches.items() if not match.qkv_part}
    duplicate_nodes = matches.keys() - last_uses.values()
    missing_results = [node for name, node in graph.items() if not node.axes and name not in matches]
    unmatched = list(alignment.non_float)
    for index, equal_nodes in alignment.find_unused_tensors().items():
        if not equal_nodes:
            is_redundant = _is_weight(alignment, index) or _is_softmax_of_logits(alignment, index)
        elif not graph[equal_nodes[0]].axes:  # it may stand for another gradient of the same shape
            is_redundant = not any(alignment.get_candidates(node, index) for node in missing_results)
        elif graph[equal_nodes[0]].phase == Phase.BACKWARD:
            is_redundant = has_embedding_gradient(matches)
        elif is_training_name(alignment.tensors[index].name):
            is_redundant = False
        elif duplicates := duplicate_nodes.intersection(equal_nodes):
            duplicate_nodes.remove(min(duplicates))
            is_redundant = True
        else:
            is_redundant = "logits" in matches or "ln_f" in matches
        if not is_redundant:
            unmatched.append(index)
    return sorted(unmatched)


def explain_inconclusive(alignment: Alignment, unmatched: list[int]) -> str | None:
    """Return why the tensors `unmatched` prevent a PASS, or None if they are all intermediates."""
    ids, has_targets = alignment.inputs.ids, alignment.inputs.targets is not None
    V = alignment.variant.config.vocab_size
    integers = filter(looks_like_ids, (alignment.tensors[index].array for index in alignment.non_float))
    has_labels = any(x.size == ids.size and (x.ravel() != ids.ravel()).any() for x in integers)
    for index in filter(alignment.unnamed.__contains__, unmatched):
        tensor, label = alignment.tensors[index], f"{alignment.get_label(index)!r:.80}"
        is_activation, is_parameter = bool(alignment.unnamed[index]), alignment.has_parameter_shape(index)
        has_vocab_axis = tensor.array.shape[-1:] == (V,) and not (is_activation or is_parameter)
        if (has_vocab_axis or alignment.has_only_logit_shape(index)) and not is_training_name(tensor.name):
            return f"{label} is shaped like the logits, but differs from them. Check it in a dump of its own."
        if has_targets:
            is_intermediate = is_activation and not is_parameter and not is_training_name(tensor.name)
            if not (is_intermediate and has_embedding_gradient(alignment.matches)):
                return (
                    f"{label} resembles no gradient, loss or updated weight, and may be a wrong one. "
                    "Give it a node's name, such as grad.ln_f, or omit it."
                )
        elif not is_activation and (is_parameter or (has_labels and tensor.array.size == 1)):
            return f"{label} is shaped like a weight's gradient or a loss, but no tensor is named targets."
    logits = alignment.matches.get("logits")
    if unmatched and not (logits and (logits.array.shape[1] == ids.shape[1] or "ln_f" in alignment.matches)):
        return "Some tensors match no node, and may be wrong. Add the logits of every position, or omit them."
    return None


def _is_weight(alignment: Alignment, index: int) -> bool:
    """Return whether the dump has no targets and tensor `index` equals a weight, as an ONNX graph's may."""
    x, params = alignment.tensors[index].array, alignment.variant.params
    weights = (params[name] for name in params if params[name].size == x.size)
    return alignment.inputs.targets is None and any(
        np.array_equal(view.ravel().astype(x.dtype), x.ravel()) for w in weights for view in (w, w.T)
    )


def _is_softmax_of_logits(alignment: Alignment, index: int) -> bool:
    """Return whether tensor `index` is the softmax or the log-softmax of the port's own matched logits."""
    if "logits" not in alignment.matches:
        return False
    V = alignment.variant.config.vocab_size
    for candidate in (c for c in alignment.unnamed[index] if c.axes == "TV"):
        actual = candidate.array[..., :V].astype(np.float32)
        logits = alignment.matches["logits"].array[:, -actual.shape[1] :, :V].astype(np.float32)
        rtol = 1e-4 if candidate.array.itemsize > 2 else 0.1
        options = (actual, softmax(actual)) if actual.shape == logits.shape else ()
        if any(np.allclose(x, softmax(logits), rtol, atol=1e-7) for x in options):
            return True
    return False
