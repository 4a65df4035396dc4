"""Bugs in which the backward pass reads the wrong buffer, such as another layer's saved activation.

A `ModelVariant` is the reference GPT-2, and a `Rewrite` is a function that returns it with a bug injected.
A node is one tensor that it computes. `saved` lists activations by their names without the "h.N." prefix.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.backward import compute_norm_gradient_terms
from npgpt2.crosscheck.graph import LOCAL_NODES, Node
from npgpt2.crosscheck.reference import Interpreter, ModelVariant
from npgpt2.crosscheck.rewrites import Bug, Rewrite, compose, edit_before_dump

# Each saved activation that the backward pass reads, and the gradients that are computed from it.
CONSUMERS = {
    "ln_f": "grad.wte.weight grad.lm_head.weight",
    "resid_post": "grad.ln_f.weight grad.resid_post",
    "mlp.post": "grad.mlp.c_proj.weight",
    "mlp.pre": "grad.mlp.pre",
    "ln_2": "grad.mlp.c_fc.weight",
    "resid_mid": "grad.ln_2.weight grad.resid_mid",
    "attn.z": "grad.attn.c_proj.weight",
    "attn.pattern": "grad.attn.v",
    "attn.scores": "grad.attn.scores",
    "attn.v": "grad.attn.pattern",
    "attn.k": "grad.attn.q",
    "attn.q": "grad.attn.k",
    "ln_1": "grad.attn.c_attn.weight",
    "resid_pre": "grad.ln_1.weight grad.resid_pre",
}
ALL_CONSUMERS = " ".join(CONSUMERS.values())


def list_saved_tensor_bugs(variant: ModelVariant, nodes: Sequence[Node]) -> Iterator[Bug]:
    """Yield the bugs in which `variant` computes the gradients `nodes` from the wrong buffer."""
    local_names, n_layer = {node.local_name for node in nodes}, variant.config.n_layer
    saved = [name for name, consumers in CONSUMERS.items() if local_names.intersection(consumers.split())]
    if n_layer > 1:
        yield from _list_wrong_layer_bugs(saved, n_layer)
    yield from _list_wrong_activation_bugs(saved, n_layer)
    yield from _list_wrong_norm_bugs(n_layer)
    for name in (name for name, node in LOCAL_NODES.items() if node.layer == 0 and node.op != "sum"):
        message = f"The layers accumulate into one buffer for the gradient of {name}: zero it for each layer."
        rewrite = edit_before_dump(f"grad.{name}", _add_next_layer_gradient)
        yield Bug("gradients not zeroed", f"grad.{name}", message, rewrite, name)


def _list_wrong_layer_bugs(saved: list[str], L: int) -> Iterator[Bug]:
    """Yield bugs in which the backward pass reads a `saved` activation from another of the `L` layers."""
    orders = [
        ("the last layer's", [L - 1] * L),
        ("the first layer's", [0] * L),
        *(("the previous layer's", [first, *range(L - 1)]) for first in (0, L - 1)),
        *(("the next layer's", [*range(1, L), last]) for last in (L - 1, 0)),
        ("those of the layers in reverse", [*reversed(range(L))]),
    ]
    whole_block = [name for name in CONSUMERS if name not in ("ln_f", "resid_post")]
    groups = [[name] for name in whole_block]
    groups += [["attn.scores", "attn.pattern"], ["attn.q", "attn.k", "attn.v"], ["mlp.pre", "mlp.post"]]
    for group in (group for group in (*groups, whole_block) if set(group).intersection(saved)):
        subject = "activations" if group is whole_block else " and ".join(group)
        for source, order in orders:
            aliases = {f"h.{i}.{name}": f"h.{j}.{name}" for i, j in enumerate(order) for name in group}
            message = f"For a layer's saved {subject}, the backward pass reads {source}: save them per layer."
            yield Bug("wrong layer read", ALL_CONSUMERS, message, _alias_saved(aliases), subject)


def _list_wrong_activation_bugs(saved: list[str], L: int) -> Iterator[Bug]:
    """Yield bugs in which the backward pass reads another activation of equal size instead of a `saved` one.

    It reads ln_f or an activation of the same block. ln_f counts as part of the last of the `L` blocks.
    """
    axes = {name: node.axes.replace("HD", "C") for name, node in LOCAL_NODES.items() if node.inputs}
    for name in saved:
        layers = {"ln_f": L - 1} if name == "ln_f" else {f"h.{i}.{name}": i for i in range(L)}
        for other in (other for other in axes if other != name and axes[other] == axes[name]):
            aliases = {full: other if other == "ln_f" else f"h.{i}.{other}" for full, i in layers.items()}
            message = f"The backward pass reads the saved {other} where it needs {name}."
            yield Bug("wrong value read", CONSUMERS[name], message, _alias_saved(aliases), name)


def _list_wrong_norm_bugs(L: int) -> Iterator[Bug]:
    """Yield the bugs in which LayerNorm's backward pass reads the wrong saved values, for `L` layers.

    It reads its output instead of its input, or another LayerNorm's mean and std.
    """
    aliases = {f"h.{i}.resid_pre": f"h.{i}.ln_1" for i in range(L)} | {f"h.{L - 1}.resid_post": "ln_f"}
    aliases |= {f"h.{i}.resid_mid": f"h.{i}.ln_2" for i in range(L)}
    message = "LayerNorm's backward pass reads its saved output where it needs its input."
    yield Bug("wrong value read", ALL_CONSUMERS, message, _alias_saved(aliases), "norms")
    templates = {
        "ln_1's": "{prefix}resid_pre",
        "ln_2's": "{prefix}resid_mid",
        "the last layer's": f"h.{L - 1}.{{input}}",
        "the first layer's": "h.0.{input}",
        "ln_f's": f"h.{L - 1}.resid_post",
    }
    for source, template in templates.items():
        message = f"Each LayerNorm's backward pass reads {source} mean and std: save them per LayerNorm."
        rewrite = compose(
            _use_statistics_of(template, "ln_1", "resid_pre", "resid_mid"),
            _use_statistics_of(template, "ln_2", "resid_mid", "resid_post"),
        )
        yield Bug("wrong value read", ALL_CONSUMERS, message, rewrite, "statistics")


def _use_statistics_of(template: str, norm: str, norm_input: str, branch_sum: str) -> Rewrite:
    """Make the backward pass of LayerNorm `norm` use the mean and std of the activation `template`.

    In `template`, {prefix} is the block's "h.N." and {input} is `norm_input`, the name of `norm`'s input.
    `branch_sum` names the residual sum after `norm`'s branch, whose gradient is added to the input's.
    """

    def compute_gradients(ctx: Interpreter) -> tuple[Array, Array]:
        x, d_y = ctx.saved[ctx.prefix + norm_input], ctx.locals[f"grad.{norm}"]
        other = ctx.saved[template.format(prefix=ctx.prefix, input=norm_input)]
        std = np.sqrt(other.var(axis=-1, keepdims=True) + ctx.variant.config.layer_norm_epsilon)
        normalized = (x - other.mean(axis=-1, keepdims=True)) / std
        weight = ctx.variant.params[f"{ctx.prefix}{norm}.weight"]
        d_x = sum(compute_norm_gradient_terms(d_y * weight, normalized)) / std
        return ctx.locals[f"grad.{branch_sum}"] + d_x, (d_y * normalized).sum(axis=(0, 1))

    return compose(
        edit_before_dump(f"grad.{norm_input}", lambda _, ctx: compute_gradients(ctx)[0]),
        edit_before_dump(f"grad.{norm}.weight", lambda _, ctx: compute_gradients(ctx)[1]),
    )


def _add_next_layer_gradient(x: Array, ctx: Interpreter) -> Array:
    """Return the gradient `x` plus that of the same activation in the next layer, if there is one."""
    name = ctx.node.name.replace(ctx.prefix, f"h.{ctx.node.stage}.")
    dumped = ctx.dump.get_tensor_like(name, x) if name in ctx.dump.tensors else None
    return x + (ctx.previous_locals.get(ctx.node.local_name, 0) if dumped is None else dumped)


def _alias_saved(aliases: Mapping[str, str]) -> Rewrite:
    """Make the backward pass read the saved activation `aliases[name]` where it needs `name`."""
    return lambda variant: replace(variant, saved_aliases=(*variant.saved_aliases, *aliases.items()))
