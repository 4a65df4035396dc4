"""Rewrites return a `ModelVariant` with other ops, tensors, weights or config. A `Bug` is a named rewrite.

A port is the GPT-2 implementation under test, its dump holds the tensors that it saved, and a `ModelVariant`
is the reference model that simulates it. A node is one tensor of that model. `sites` is a space-separated
list of local node names, which omit the layer: "attn.q attn.k". An edit is a function `edit(x, ctx)` that
returns a replacement for a node's tensor `x`. A `pattern` is a glob over weight names.
"""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.graph import Phase
from npgpt2.crosscheck.reference import Edit, Interpreter, ModelVariant

Rewrite: TypeAlias = Callable[[ModelVariant], ModelVariant]
Op: TypeAlias = Callable[..., Array]
Weights: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Bug:
    """A known bug. Those with the same `key` are variants of one, and the first that fits is reported."""

    name: str  # as in `report.mistakes`
    sites: str  # the nodes whose tensors it can change first
    message: str
    rewrite: Rewrite | None = None  # None if it is detected without being reproduced
    subject: str = ""  # the parameter or layer, if it concerns only one
    future_token_count: float = 0  # how many later tokens it lets a position depend on
    is_subtle: bool = False  # it can be as small as rounding, so it is also tried on tensors that pass
    is_fitted: bool = False  # it has a free parameter that could fit other bugs, so it must fit on its own
    is_structural: bool = False  # it is rejected if it breaks a passing tensor of the same block
    is_shrinkage: bool = False  # it shrinks tensors slightly, as many bugs do, so it must fit closely
    is_nan_only: bool = False  # it only turns numbers into NaN
    resembles_false_match: bool = False  # a tensor that is matched to the wrong node looks the same

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.subject

    @property
    def phase(self) -> Phase:
        """The phase of a training step in which the bug first acts: forward, backward or optimizer."""
        if self.sites.startswith("step"):
            return Phase.OPTIMIZER
        return Phase.BACKWARD if self.sites.startswith(("grad", "loss")) else Phase.FORWARD


Hypothesis: TypeAlias = tuple[Bug, ...]  # bugs that act together


def make_bugs(name: str, sites: str, message: str, *rewrites: Rewrite, **fields: Any) -> list[Bug]:
    """Return a `Bug` for each of `rewrites`, all with the same other fields."""
    return [Bug(name, sites, message, rewrite, **fields) for rewrite in rewrites]


def add_bug(hypothesis: Hypothesis, bug: Bug) -> Hypothesis:
    """Return `hypothesis` with `bug`, which replaces any other variant of itself."""
    return (*(other for other in hypothesis if other.key != bug.key), bug)


def remove_bug(hypothesis: Hypothesis, bug: Bug) -> Hypothesis:
    """Return `hypothesis` without `bug`."""
    return tuple(other for other in hypothesis if other is not bug)


def apply_bugs(variant: ModelVariant, bugs: Iterable[Bug]) -> ModelVariant:
    """Return `variant` with `bugs` injected, in order."""
    return compose(*(bug.rewrite for bug in bugs if bug.rewrite))(variant)


def filter_applicable(bugs: Iterable[Bug], dump: Dump, name: str) -> list[Bug]:
    """Return those `bugs` with a site at node `name`, or between it and its nearest ancestors in `dump`."""
    local_names = {dump.graph[node].local_name for node in dump.get_recomputed_nodes(name)}
    return [bug for bug in bugs if local_names.intersection(bug.sites.split())]


def compose(*rewrites: Rewrite) -> Rewrite:
    """Return a rewrite that applies `rewrites` from first to last."""
    return lambda variant: functools.reduce(lambda result, rewrite: rewrite(result), rewrites, variant)


def set_config(**fields: Any) -> Rewrite:
    """Return a rewrite that replaces `fields` of the config."""
    return lambda variant: replace(variant, config=replace(variant.config, **fields))


def set_optimizer(**fields: Any) -> Rewrite:
    """Return a rewrite that replaces `fields` of the `ReferenceAdamW`."""
    return lambda variant: replace(variant, optimizer=replace(variant.optimizer, **fields))


def edit_before_dump(sites: str, edit: Edit) -> Rewrite:
    """Return a rewrite that applies `edit` at each of `sites`, so that the dumped tensor shows it."""
    edits = tuple((site, edit) for site in sites.split())
    return lambda variant: replace(variant, edits_before_dump=variant.edits_before_dump + edits)


def edit_after_dump(sites: str, edit: Edit) -> Rewrite:
    """Return a rewrite that applies `edit` at each of `sites`, so that only later tensors show it."""
    edits = tuple((site, edit) for site in sites.split())
    return lambda variant: replace(variant, edits_after_dump=variant.edits_after_dump + edits)


def edit_either_side(sites: str, edit: Edit) -> tuple[Rewrite, Rewrite]:
    """Return both rewrites for `edit` at `sites`: a port may dump a tensor after its bug, or before it."""
    return edit_before_dump(sites, edit), edit_after_dump(sites, edit)


def wrap_op(name: str, wrapper: Op) -> Rewrite:
    """Return a rewrite that replaces the op `name` with `wrapper(op, *arguments)`."""

    def rewrite(variant: ModelVariant) -> ModelVariant:
        op = functools.partial(wrapper, getattr(variant.ops, name))
        return replace(variant, ops=replace(variant.ops, **{name: op}))

    return rewrite


@dataclass(frozen=True)
class _LazyWeights(Weights):
    """`original`, with each of `names` replaced by `load` when it is read: most runs read few weights."""

    original: Weights
    names: frozenset[str]
    load: Callable[[str, Weights], Array]

    def __getitem__(self, name: str) -> Array:
        return self.load(name, self.original) if name in self.names else self.original[name]

    def __contains__(self, name: object) -> bool:
        return name in self.original

    def __iter__(self) -> Iterator[str]:
        return iter(self.original)

    def __len__(self) -> int:
        return len(self.original)


def replace_weights(pattern: str, load: Callable[[str, Weights], Array]) -> Rewrite:
    """Return a rewrite that replaces each weight matching `pattern` with `load(name, all weights)`."""

    def rewrite(variant: ModelVariant) -> ModelVariant:
        names = frozenset(fnmatch.filter(variant.params, pattern))
        return replace(variant, params=_LazyWeights(variant.params, names, load))

    return rewrite


def map_weights(pattern: str, function: Callable[[Array], Array]) -> Rewrite:
    """Return a rewrite that applies `function` to each weight matching `pattern`."""
    return replace_weights(pattern, lambda name, weights: function(weights[name]))


def zero_weights(pattern: str) -> Rewrite:
    """Return a rewrite that zeroes each weight matching `pattern`."""
    return map_weights(pattern, np.zeros_like)


def get_norm_params(norm: str, ctx: Interpreter) -> tuple[Array, Array | None]:
    """Return the weight and bias of the current block's LayerNorm `norm`, or of ln_f."""
    module = norm if norm == "ln_f" else ctx.prefix + norm
    return ctx.variant.params[f"{module}.weight"], ctx.variant.params.get(f"{module}.bias")


def apply_norm(norm: str, x: Array, ctx: Interpreter) -> Array:
    """Return `x` after the current block's LayerNorm `norm`, or after ln_f."""
    return ctx.variant.ops.layer_norm(x, *get_norm_params(norm, ctx), ctx.variant.config.layer_norm_epsilon)


def get_norm_input(_: Array, ctx: Interpreter) -> Array:
    """Return the input of the LayerNorm being computed. As an edit, this skips the LayerNorm."""
    return ctx.locals[{"ln_1": "resid_pre", "ln_2": "resid_mid", "ln_f": "input"}[ctx.node.local_name]]


def remove_attention_scale(x: Array, ctx: Interpreter) -> Array:
    """Return `x` divided by the current block's attention scale."""
    return x / ctx.variant.config.get_attention_scale(ctx.node.stage - 1)
