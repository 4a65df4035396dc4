"""Known bugs in how a GPT-2 implementation connects a block's branches to the residual stream.

A rewrite is a function that injects a bug into the reference model. A site is an activation's name within
a block, such as "attn.out". A dumped tensor is one that the implementation under test has recorded.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.crosscheck.bugs.layers import QKV
from npgpt2.crosscheck.reference import Interpreter
from npgpt2.crosscheck.rewrites import (
    Bug,
    Rewrite,
    apply_norm,
    compose,
    edit_after_dump,
    edit_before_dump,
    edit_either_side,
    make_bugs,
)

DROPOUT_SITES = "resid_pre attn.pattern attn.out mlp.out"
DROPOUT = Bug(
    "dropout",
    f"{DROPOUT_SITES} resid_mid resid_post",
    "Dropout is active: put the model in evaluation mode, and pass that mode to every dropout.",
)


# fmt: off
def list_residual_bugs(config: Config) -> Iterator[Bug]:
    """Yield the bugs in the residual connections of a model with `config`, and active dropout."""
    for dumps_output in (False, True):
        attention = _move_norm_after_sum(dumps_output, "ln_1", "resid_pre", "attn.out", "resid_mid")
        mlp = _move_norm_after_sum(dumps_output, "ln_2", "resid_mid", "mlp.out", "resid_post")
        yield from make_bugs(
            "post-LN", f"ln_1 ln_2 {QKV} resid_mid",
            "LayerNorm comes after the residual sum (post-LN): compute x + f(LayerNorm(x)).",
            *itertools.starmap(compose, itertools.product(attention, mlp)),
            is_structural=True, resembles_false_match=True,
        )
    first, second = _set_sum("resid_mid", "ln_1", "attn.out"), _set_sum("resid_post", "ln_2", "mlp.out")
    branches = {"each branch": compose(first, second), "attention": first, "the MLP": second}
    for branch, rewrite in branches.items():
        yield Bug(
            "normalised residual", "resid_mid resid_post",
            f"The residual around {branch} starts from LayerNorm's output: add the branch to its input.",
            rewrite, resembles_false_match=True,
        )
    yield Bug(
        "no residual round attention", "resid_mid",
        "There is no residual connection around attention: add its output to the block's input.",
        _set_sum("resid_mid", "attn.out"), resembles_false_match=True,
    )
    yield Bug(
        "no residual round the MLP", "resid_post",
        "There is no residual connection around the MLP: add its output to ln_2's input.",
        _set_sum("resid_post", "mlp.out"), resembles_false_match=True,
    )
    yield Bug(
        "stale residual", "resid_post",
        "The MLP's output is added to the block's input, which drops attention's: add it to ln_2's input.",
        _set_sum("resid_post", "resid_pre", "mlp.out"), resembles_false_match=True,
    )
    yield Bug(
        "parallel block", "ln_2",
        "The MLP reads the block's input, in parallel with attention: give it the sum after attention.",
        edit_before_dump("ln_2", lambda _, ctx: apply_norm("ln_2", ctx.locals["resid_pre"], ctx)),
        resembles_false_match=True,
    )
    on_outputs = map(_copy_dropout_mask, DROPOUT_SITES.split())
    on_sums = _copy_dropout_mask("resid_mid", "resid_pre"), _copy_dropout_mask("resid_post", "resid_mid")
    yield Bug(DROPOUT.name, DROPOUT.sites, DROPOUT.message, compose(*on_outputs, *on_sums))
    last = f"h.{config.n_layer - 1}.resid_post"
    yield Bug(
        "ln_f in resid_post", "resid_post",
        f"The dumped {last} already has ln_f, as transformers' last hidden state does: name it ln_f.",
        compose(
            edit_before_dump("resid_post", _apply_ln_f_in_last_block),
            edit_before_dump("ln_f", lambda _, ctx: ctx.locals["input"]),
        ),
    )
# fmt: on


def _apply_ln_f_in_last_block(x: Array, ctx: Interpreter) -> Array:
    return apply_norm("ln_f", x, ctx) if ctx.node.stage == ctx.variant.config.n_layer else x


def _set_sum(site: str, *terms: str) -> Rewrite:
    """Return a rewrite that computes the activation `site` as the sum of its block's activations `terms`."""
    return edit_before_dump(site, lambda _, ctx: sum(ctx.locals[term] for term in terms))


def _move_norm_after_sum(
    dumps_output: bool, norm: str, source: str, branch: str, total: str
) -> list[Rewrite]:
    """Return post-LN rewrites that compute `total` as norm(source + branch). All four are activation names.

    The tensor dumped as `norm` is that result if `dumps_output`, or else `source`.
    """

    def get_source(_: Array, ctx: Interpreter) -> Array:
        return ctx.locals[source]

    def compute_output(x: Array, ctx: Interpreter) -> Array:
        dumped = ctx.dump.get_tensor_like(ctx.prefix + branch, x)
        return x if dumped is None else apply_norm(norm, ctx.locals[source] + dumped, ctx)

    dump_norm = edit_before_dump(norm, compute_output if dumps_output else get_source)
    normalize_sum = edit_either_side(total, functools.partial(apply_norm, norm))
    return [compose(dump_norm, edit_after_dump(norm, get_source), each) for each in normalize_sum]


def _copy_dropout_mask(site: str, residual: str | None = None) -> Rewrite:
    """Return a rewrite that applies the dropout mask and rate inferred from the dumped `site`, if any.

    If `site` is a residual sum, `residual` names the term to which dropout does not apply.
    """

    def apply_dropout(x: Array, ctx: Interpreter) -> Array:
        dumped, base = ctx.dump.get_tensor_like(ctx.node.name, x), ctx.locals[residual] if residual else 0
        if dumped is None:
            return x
        actual, expected = dumped - base, x - base
        is_nonzero = np.isfinite(expected) & (np.abs(expected) > 1e-3 * np.abs(x).mean())
        is_dropped = np.abs(actual) < 0.1 * np.abs(expected)
        if not (is_nonzero & is_dropped).any() or not (is_nonzero & ~is_dropped).any():
            return x
        rate = 1 - 1 / np.median((actual / expected)[is_nonzero & ~is_dropped])
        margin = 0.02 + 5 * np.sqrt(rate / is_nonzero.sum())
        if not 0.03 < rate < 1 or abs(is_dropped[is_nonzero].mean() - rate) > margin:
            return x
        return base + np.where(is_dropped, 0, expected / (1 - rate))

    return edit_before_dump(site, apply_dropout)
