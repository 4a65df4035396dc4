"""Bugs in loading a checkpoint: a parameter is transposed, keeps its initial value, or gets another's.

A variant is the reference model, and a rewrite is a function that returns a changed variant. Each `Bug` has a
rewrite that reproduces it. A node is a tensor in the model's graph, and a site is its name without the layer,
such as "attn.q". A module is a prefix of parameter names, such as "h.0.ln_1". Matrices are [out, in].
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.backward import LINEARS
from npgpt2.crosscheck.graph import Node
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import Bug, Rewrite, Weights, compose, make_bugs, map_weights, replace_weights

BLOCK = "ln_1 attn.q attn.k attn.v attn.out ln_2 mlp.pre mlp.out"  # the sites that read a parameter
LAYOUT = "transformers stores a block's matrices as [in, out]; torch's Linear and raw files as [out, in]"
LAYER_FIX = "give block N the weights named h.N"

_make_mixup = functools.partial(Bug, resembles_false_match=True)


def list_global_loading_bugs(variant: ModelVariant) -> Iterator[Bug]:
    """Yield the loading bugs that affect every block of `variant`."""
    for norm, other in (("ln_2", "ln_1"), ("ln_1", "ln_2")):
        message = f"{norm} has {other}'s weights in every block: give each LayerNorm its own."
        yield _make_mixup("another tensor", norm, message, _load_renamed({norm: other}), norm)
    message = "ln_1 and ln_2 have each other's weights in every block: ln_1 comes before attention."
    yield _make_mixup("another tensor", "ln_1 ln_2", message, _load_renamed({"ln_1": "ln_2", "ln_2": "ln_1"}))
    for module in ("c_*", *LINEARS):
        which = "The blocks' matrices are" if module == "c_*" else f"In every block, {module} is"
        rewrites = (map_weights(f"h.*.{module}.weight", read) for read in (_read_as_out_in, _read_as_in_out))
        yield from make_bugs("not transposed", BLOCK, f"{which} not transposed: {LAYOUT}.", *rewrites)
    for which, pattern in (("q, k and v", "attn.c_attn"), ("q, k, v and attn.c_proj", "attn.c_*")):
        rewrite = map_weights(f"h.*.{pattern}.weight", _transpose_square_parts)
        yield Bug("not transposed", BLOCK, f"{which} are not transposed: {LAYOUT}.", rewrite)
    layers = list(range(variant.config.n_layer))
    orders = {
        "in reverse": layers[::-1],
        "in lexicographic order, with 10 before 2": sorted(layers, key=str),
        "all with the first one's weights, or are one shared block": [0] * len(layers),
        "all with the last one's weights, or are one shared block": layers[-1:] * len(layers),
        "each with the next one's weights": [*layers[1:], 0],
        "each with the previous one's weights": [layers[-1], *layers[:-1]],
    }
    for description, order in orders.items():
        if order != layers:
            message = f"The layers are loaded {description}: {LAYER_FIX}."
            yield _make_mixup("layers out of order", BLOCK, message, _load_layers(dict(enumerate(order))))


def list_layer_mixups(variant: ModelVariant, nodes: Sequence[Node]) -> Iterator[Bug]:
    """Yield the bugs in which a layer of `nodes` has the weights of another layer of `variant`."""
    layers = sorted({node.layer for node in nodes if node.layer is not None and node.module})
    for layer, other in itertools.product(layers, range(variant.config.n_layer)):
        if other > layer or other not in layers:
            message = f"Layers {layer} and {other} have each other's weights: {LAYER_FIX}."
            rewrite = _load_layers({layer: other, other: layer})
            yield _make_mixup("layers out of order", BLOCK, message, rewrite, f"h.{layer} h.{other}")
        if other != layer:
            message = f"Layer {layer} has the weights of layer {other}: {LAYER_FIX}."
            rewrite = _load_layers({layer: other})
            yield _make_mixup("layers out of order", BLOCK, message, rewrite, f"h.{layer}")


def list_parameter_bugs(variant: ModelVariant, nodes: Sequence[Node]) -> Iterator[Bug]:
    """Yield the bugs in which a parameter that `nodes` read keeps its initial value, or is transposed."""
    for module, sites, names in _iterate_modules(variant, nodes):
        for subset in [names] if len(names) == 1 else [names[1:], names[:1], names]:
            subject = subset[0] if len(subset) == 1 else module
            message = f"{subject} was never loaded: it still holds its initial zeros or ones."
            defaults = tuple(np.ones_like if "ln_" in x and "weight" in x else np.zeros_like for x in subset)
            for initializers in dict.fromkeys([defaults, (np.zeros_like,) * len(subset)]):
                rewrite = compose(*map(map_weights, subset, initializers))
                yield _make_mixup("never loaded", sites, message, rewrite, subject)
        if variant.params[matrix := names[0]].ndim == 2:
            readers = [_read_as_out_in, _read_as_in_out] + [_transpose_square_parts] * ("c_attn" in matrix)
            message = f"{matrix} is not transposed: {LAYOUT}."
            rewrites = (map_weights(matrix, read) for read in readers)
            yield from make_bugs("not transposed", sites, message, *rewrites, subject=matrix)


def list_parameter_mixups(variant: ModelVariant, nodes: Sequence[Node]) -> Iterator[Bug]:
    """Yield the bugs in which a parameter or module that `nodes` read has another's values."""
    shapes = {name: variant.params[name].shape for name in variant.params}
    for module, sites, names in _iterate_modules(variant, nodes):
        for other in dict.fromkeys(name.rpartition(".")[0] for name in shapes):
            if other != module and all(shapes.get(x.replace(module, other)) == shapes[x] for x in names):
                message = f"{module} has the weights of {other}: load its own."
                rewrite = _load_renamed({name: name.replace(module, other) for name in names})
                yield _make_mixup("another tensor", sites, message, rewrite, module)
        if len(names) == 2 and shapes[names[0]] == shapes[names[1]]:
            message = f"The weight and the bias of {module} are swapped: multiply by the weight."
            rewrite = _load_renamed(dict(zip(names, names[::-1], strict=True)))
            yield _make_mixup("another tensor", sites, message, rewrite, module)
        for name, other in itertools.product(names if len(names) > 1 else (), shapes):
            if other != name and shapes[other] == shapes[name]:
                message = f"{name} holds the values of {other}: load its own."
                yield _make_mixup("another tensor", sites, message, _load_renamed({name: other}), name)


def _iterate_modules(variant: ModelVariant, nodes: Sequence[Node]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each module that `nodes` read, with the sites that read it and the names of its parameters."""
    for module in dict.fromkeys(node.module for node in nodes if node.module):
        sites = " ".join(node.local_name for node in nodes if node.module == module)
        names = [name for name in (f"{module}.weight", f"{module}.bias") if name in variant.params]
        yield module, sites, names


def _read_as_out_in(matrix: Array) -> Array:
    """Return the `matrix` that a loader gets if the file stores it as [in, out] and it assumes [out, in]."""
    return matrix.T.reshape(matrix.shape)


def _read_as_in_out(matrix: Array) -> Array:
    """Return the `matrix` that a loader gets if the file stores it as [out, in] and it assumes [in, out]."""
    return matrix.reshape(matrix.shape[::-1]).T


def _transpose_square_parts(matrix: Array) -> Array:
    """Transpose each [C, C] block of `matrix` [N * C, C] separately."""
    size = matrix.shape[1]
    return matrix.reshape(-1, size, size).swapaxes(1, 2).reshape(matrix.shape)


def _load_layers(sources: Mapping[int, int]) -> Rewrite:
    """Return a rewrite that gives each layer i in `sources` the weights of layer `sources[i]`."""
    return _load_renamed({str(layer): str(source) for layer, source in sources.items()})


def _load_renamed(renames: Mapping[str, str]) -> Rewrite:
    """Return a rewrite that loads each parameter from another name, if `renames` maps it or a part of it."""

    def load(name: str, weights: Weights) -> Array:
        source = renames.get(name) or ".".join(renames.get(part, part) for part in name.split("."))
        return weights[source if source in weights else name]

    return replace_weights("*", load)
