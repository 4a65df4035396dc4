"""Find equivalences: ways in which a correct port's tensors may differ from the reference model's.

A port is another GPT-2 implementation, and its dump holds the tensors that it saved. A node is a tensor of
the computation graph, and a site is its name without the layer, such as "attn.q". A variant is the reference
model with any changes so far, a rewrite returns a changed variant, and an edit `(x, ctx)` replaces a tensor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.compare import Comparison, compare_tensors, get_mismatches
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.reference import Edit, Interpreter, ModelVariant
from npgpt2.crosscheck.rewrites import (
    Rewrite,
    compose,
    edit_after_dump,
    edit_before_dump,
    get_norm_input,
    get_norm_params,
    remove_attention_scale,
    set_optimizer,
)

RESIDUAL_STREAM = "embed pos_embed resid_pre attn.out resid_mid mlp.out resid_post"


class Equivalence(NamedTuple):
    sites: str  # that it changes, separated by spaces
    note: str  # its description in the report
    rewrite: Rewrite
    needs_confirmation: bool = False  # it looks like a bug unless a later tensor shows that it is undone


def find_equivalences(
    variant: ModelVariant, dump: Dump, comparisons: dict[str, Comparison]
) -> Iterator[Equivalence]:
    """Yield each equivalence that explains a mismatch between `dump` and `variant`.

    The failed entries of `comparisons` are recomputed in place, with all the equivalences found so far.
    """
    for equivalence in _list_equivalences():
        mismatches, sites = get_mismatches(comparisons), equivalence.sites.split()
        name = next((name for name in mismatches if dump.graph[name].local_name in sites), None)
        if name and _explains_mismatch(equivalence, variant, dump, comparisons, name):
            variant = equivalence.rewrite(variant)
            comparisons |= compare_tensors(variant, dump, mismatches)
            yield equivalence


def _explains_mismatch(
    equivalence: Equivalence, variant: ModelVariant, dump: Dump, comparisons: dict[str, Comparison], name: str
) -> bool:
    """Return whether tensor `name` matches `dump` once `equivalence` is applied to `variant`.

    If it `needs_confirmation`, it must also halve the error of a failed tensor that depends on `name`.
    """
    variant, graph = equivalence.rewrite(variant), dump.graph
    site = graph[name].local_name, graph[name].stage
    at_site = [other for other in comparisons if (graph[other].local_name, graph[other].stage) == site]
    if get_mismatches(compare_tensors(variant, dump, at_site)):
        return False
    if not equivalence.needs_confirmation:
        return True
    descendants = {name}
    for node in graph.values():
        if descendants.intersection(node.inputs):
            descendants.add(node.name)
            if node.name in comparisons and node.local_name not in equivalence.sites.split():
                old, new = comparisons[node.name], compare_tensors(variant, dump, [node.name])[node.name]
                return not old.passed and new.error < old.error / 2
    return False


def _list_equivalences() -> Iterator[Equivalence]:
    yield Equivalence(
        "attn.q attn.k",
        "the key bias is dropped, which softmax cancels",
        edit_before_dump("attn.k", lambda x, ctx: x - _get_qkv_bias(1, x, ctx)),
    )
    yield Equivalence(
        "attn.scores",
        "the scores differ by a constant for each query, as with no key bias, which softmax cancels",
        edit_before_dump("attn.scores", _match_dumped_mean),
    )
    yield (
        centered := Equivalence(
            RESIDUAL_STREAM,
            "the residual stream is centered or otherwise offset at each position, which LayerNorm cancels",
            edit_before_dump(RESIDUAL_STREAM, _match_dumped_mean),
        )
    )
    scale, unscale = _apply_attention_scale, remove_attention_scale
    yield _make_invertible("attn.scores", "the scores are dumped before they are scaled", unscale, scale)
    yield _make_invertible("attn.q", "q is dumped after it is scaled", scale, unscale)
    yield _make_invertible("grad.attn.scores", "the scores' gradient includes their scale", scale, unscale)
    note = "LayerNorm's weight and bias are folded into the next matrix"
    yield (folded := _make_invertible("ln_1 ln_2 ln_f", note, _normalize_without_affine, _apply_affine))
    # In a sparse dump, neither of the two can be detected without the other.
    yield folded._replace(note=f"{centered.note}; {note}", rewrite=compose(centered.rewrite, folded.rewrite))
    yield _make_value_bias_equivalence(lambda x, ctx: _get_qkv_bias(2, x, ctx))
    yield _make_value_bias_equivalence(_get_value_bias_with_norm_bias)
    yield Equivalence(
        "step",
        "biases and LayerNorm weights are not decayed",
        set_optimizer(should_decay=lambda name, x: x.ndim == 2),
    )
    yield Equivalence(
        "step",
        "biases, LayerNorm weights and embeddings are not decayed",
        set_optimizer(should_decay=lambda name, x: x.ndim == 2 and not name.startswith(("wte", "wpe"))),
    )


def _make_invertible(sites: str, note: str, transform: Edit, inverse: Edit) -> Equivalence:
    """Return the equivalence in which a port dumps `transform(x)` at `sites`, then applies `inverse`."""
    rewrite = compose(edit_before_dump(sites, transform), edit_after_dump(sites, inverse))
    return Equivalence(sites, note, rewrite, needs_confirmation=True)


def _make_value_bias_equivalence(get_bias: Edit) -> Equivalence:
    """Return the equivalence in which attn.v and attn.z lack the bias `get_bias(x, ctx)`, added later."""
    note = "the value bias is folded into the bias of attn.c_proj"
    subtract = edit_before_dump("attn.v attn.z", lambda x, ctx: x - get_bias(x, ctx))
    add = edit_after_dump("attn.v attn.z", lambda x, ctx: x + get_bias(x, ctx))
    return Equivalence("attn.v attn.z", note, compose(subtract, add), needs_confirmation=True)


def _get_qkv_bias(part: int, x: Array, ctx: Interpreter) -> Array:
    """Return the bias of q, k or v (`part` 0, 1 or 2), shaped like the last two axes of `x`, or 0 if none."""
    bias = ctx.variant.params.get(f"{ctx.prefix}attn.c_attn.bias")
    return 0 if bias is None else bias.reshape(3, *x.shape[-2:])[part]


def _get_value_bias_with_norm_bias(x: Array, ctx: Interpreter) -> Array:
    """Return the value bias after ln_1's bias has been folded into it."""
    weight = np.split(ctx.variant.params[f"{ctx.prefix}attn.c_attn.weight"], 3)[2].astype(np.float64)
    _, norm_bias = get_norm_params("ln_1", ctx)
    return _get_qkv_bias(2, x, ctx) + (0 if norm_bias is None else (weight @ norm_bias).reshape(x.shape[-2:]))


def _apply_attention_scale(x: Array, ctx: Interpreter) -> Array:
    return x * ctx.variant.config.get_attention_scale(ctx.node.stage - 1)


def _normalize_without_affine(x: Array, ctx: Interpreter) -> Array:
    """Return the current LayerNorm's output, recomputed with no weight or bias. `x` is ignored."""
    return ctx.ops.layer_norm(get_norm_input(x, ctx), 1.0, None, ctx.variant.config.layer_norm_epsilon)


def _apply_affine(x: Array, ctx: Interpreter) -> Array:
    weight, bias = get_norm_params(ctx.node.local_name, ctx)
    return x * weight + (0 if bias is None else bias)


def _match_dumped_mean(x: Array, ctx: Interpreter) -> Array:
    """Return `x` with each row shifted to the mean of the node's dumped row, by a bounded offset."""
    dumped = ctx.dump.get_tensor_like(ctx.node.name, x)
    if dumped is None:
        return x
    is_visible = np.tri(x.shape[-1], dtype=bool) if ctx.node.has_key_axis else True
    max_offset = 1e3 if ctx.node.has_key_axis else 10 * np.abs(x).max()  # a larger one would hide errors in x
    return x + np.mean(dumped - x, axis=-1, keepdims=True, where=is_visible).clip(-max_offset, max_offset)
