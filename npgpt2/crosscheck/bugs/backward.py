"""Known bugs in the backward pass of other GPT-2 implementations: wrong derivatives, and wrong accumulation.

A `ModelVariant` is the weights, config and ops that simulate an implementation. A `Rewrite` is a function
that returns a variant with a bug injected. `sites` are the tensors where a bug acts, as names without the
layer prefix, separated by spaces. `d` is an incoming gradient, and `op` is the op that a rewrite wraps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, ops, ops_backward
from npgpt2.crosscheck.bugs.layers import ACTIVATION_NAMES
from npgpt2.crosscheck.reference import Interpreter, ModelVariant
from npgpt2.crosscheck.rewrites import (
    Bug,
    Op,
    Rewrite,
    compose,
    edit_before_dump,
    make_bugs,
    remove_attention_scale,
    wrap_op,
)

NORM_INPUTS = "grad.resid_post grad.resid_mid grad.resid_pre"
NORM_WEIGHTS, NORM_BIASES = (" ".join(f"grad.ln_{n}.{kind}" for n in "12f") for kind in ("weight", "bias"))
LINEARS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
MATRICES, BIASES = (" ".join(f"grad.{module}.{kind}" for module in LINEARS) for kind in ("weight", "bias"))
EMBEDDINGS = "grad.wte.weight grad.wpe.weight"
PARAMETERS = f"{NORM_WEIGHTS} {NORM_BIASES} {MATRICES} {BIASES} {EMBEDDINGS} grad.lm_head.weight"


# fmt: off
def list_derivative_bugs(config: Config) -> Iterator[Bug]:
    """Yield the bugs in the derivatives of LayerNorm, the activation function of `config`, and attention."""
    formula = "d_x = (d - mean(d) - normalized * mean(d * normalized)) / std, where d = d_y * weight."
    powers = [(0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1), (0, 1, 1), (0, 0, 2), (0, 0, -1), (1, 1, 0)]
    yield from make_bugs(
        "LayerNorm deviation", NORM_INPUTS,
        f"LayerNorm's backward pass misses a division by the standard deviation in some term: {formula}",
        *(_scale_norm_terms(std_powers=each) for each in powers),
    )
    constants = {"mean": (1, 0, 1), "variance": (1, 1, 0), "mean and variance": (1, 0, 0)}
    for statistic, factors in constants.items():
        yield Bug(
            f"LayerNorm {statistic} constant", NORM_INPUTS,
            f"LayerNorm's backward pass treats the {statistic} as constant: {formula}",
            _scale_norm_terms(factors), is_subtle=statistic == "mean",
        )
    yield Bug(
        "LayerNorm gain in backward", NORM_INPUTS, f"LayerNorm's backward pass omits its weight: {formula}",
        wrap_op("layer_norm_backward", lambda op, d, x, weight, eps: op(d, x, np.ones_like(weight), eps)),
    )
    message = "LayerNorm's weight gets no gradient: sum d_y * normalized over all tokens."
    yield Bug("no gain gradient", NORM_WEIGHTS, message, _scale_gradients(NORM_WEIGHTS, 0))
    message = "LayerNorm's bias gets no gradient: sum d_y over all tokens."
    yield Bug("no bias gradient", NORM_BIASES, message, _scale_gradients(NORM_BIASES, 0))

    if config.activation == "gelu_tanh":
        yield Bug(
            "GELU derivative without 3", "grad.mlp.pre",
            "GELU's derivative lacks a 3: that of x + 0.044715 x^3 is 1 + 3 * 0.044715 x^2.",
            wrap_op("activation_backward", _gelu_backward_without_3), is_subtle=True,
        )
    for kind, name in ACTIVATION_NAMES.items():
        if kind != config.activation:
            yield Bug(
                f"derivative of {name}", "grad.mlp.pre",
                f"The backward pass differentiates {name}: use {ACTIVATION_NAMES[config.activation]}.",
                wrap_op("activation_backward", partial(lambda kind, op, d, x, _: op(d, x, kind), kind)),
                is_subtle="gelu" in kind and "gelu" in config.activation,
            )
    yield Bug(
        "derivative at the output", "grad.mlp.pre",
        "The activation's derivative is evaluated at its output: evaluate it at its input, mlp.pre.",
        wrap_op("activation_backward", lambda op, d, x, kind: op(d, ops.activation(x, kind), kind)),
    )

    yield Bug(
        "softmax diagonal", "grad.attn.scores",
        "Only the diagonal of softmax's Jacobian is used: d_scores = p * (d_p - sum(p * d_p)).",
        edit_before_dump("grad.attn.scores", _apply_diagonal_jacobian),
    )
    omissions = {"dq and dk": "grad.attn.q grad.attn.k", "dq": "grad.attn.q", "dk": "grad.attn.k"}
    for gradients, sites in omissions.items():
        message = f"The attention scale is omitted from {gradients}: multiply by it, as the scores were."
        yield Bug("scale in backward", sites, message, edit_before_dump(sites, remove_attention_scale))


def list_accumulation_bugs(variant: ModelVariant) -> Iterator[Bug]:
    """Yield the bugs that `variant` could have in summing gradients over tokens, branches and passes."""
    yield from make_bugs(
        "repeated ids overwrite", EMBEDDINGS,
        "Where an id or a position occurs twice, one gradient overwrites the other: accumulate them.",
        *(_scatter_last_only(tables, accumulates)
          for tables in (["wte"], ["wte", "wpe"], ["wpe"]) for accumulates in (True, False)),
    )
    if "lm_head.weight" not in variant.params:
        yield Bug(
            "tied head's share", "grad.wte.weight",
            "wte's gradient lacks the contribution of the tied head: accumulate both uses.",
            edit_before_dump("grad.wte.weight", _compute_lookup_gradient),
        )
        yield Bug(
            "embedding's share", "grad.wte.weight",
            "wte's gradient has only the contribution of the tied head: add that of the lookup.",
            edit_before_dump("grad.wte.weight", lambda x, ctx: x - _compute_lookup_gradient(x, ctx)),
        )
    in_mlp = edit_before_dump("grad.resid_mid", lambda x, ctx: x - ctx.locals["grad.resid_post"])
    in_attention = edit_before_dump("grad.resid_pre", lambda x, ctx: x - ctx.locals["grad.resid_mid"])
    yield from make_bugs(
        "residual overwritten", "grad.resid_mid grad.resid_pre",
        "A branch's gradient overwrites the residual's: add the two.",
        compose(in_mlp, in_attention), in_mlp, in_attention,
    )
    yield from make_bugs(
        "gradients not zeroed", PARAMETERS,
        "The gradients are an integer multiple of the correct ones: zero them before each backward pass.",
        _scale_gradients(PARAMETERS, 2), _scale_gradients(PARAMETERS, 3),
    )
    reductions: list[Callable[[Array], Array]] = [
        lambda d: d[0].sum(0), lambda d: d[-1].sum(0),  # one sequence
        lambda d: d[:, 0].sum(0), lambda d: d[:, -1].sum(0), lambda d: d[0, 0], lambda d: d[-1, -1],
        lambda d: d.mean((0, 1)), lambda d: d.mean(0).sum(0), lambda d: d.mean(1).sum(0),
        lambda d: d.reshape(d.shape[-1], -1).sum(1), lambda d: np.full(d.shape[-1], d.sum()),
    ]
    yield from make_bugs(
        "bias summed wrongly", f"{BIASES} {NORM_BIASES}",
        "A bias's gradient is summed over the wrong axes: sum over every token of every sequence.",
        *(_set_bias_reduction(reduce, "linear_backward") for reduce in reductions),
        *(_set_bias_reduction(reduce, "linear_backward", "layer_norm_backward") for reduce in reductions),
    )
# fmt: on


def make_gradient_scale_bugs(factor: float) -> list[Bug]:
    """Return the bugs that multiply every gradient by `factor`."""
    message = f"Every gradient is {factor:.4g} times the correct one: look for clipping, or a scaled loss."
    rewrites = _scale_gradients("grad.logits", factor), _scale_gradients(PARAMETERS, factor)
    return make_bugs("gradients scaled", f"grad.logits {PARAMETERS}", message, *rewrites, is_fitted=True)


def compute_norm_gradient_terms(d: Array, normalized: Array) -> tuple[Array, ...]:
    """Return the three terms whose sum, divided by std, is LayerNorm's input gradient.

    They are the direct path, the path through the mean, and the path through the variance. `d` is the
    gradient of `normalized`, which is (x - mean) / std.
    """
    return d, -d.mean(axis=-1, keepdims=True), -normalized * (d * normalized).mean(axis=-1, keepdims=True)


def _scale_gradients(sites: str, factor: float) -> Rewrite:
    return edit_before_dump(sites, lambda x, _: factor * x)


def _scale_norm_terms(factors: Sequence[int] = (1, 1, 1), std_powers: Sequence[int] = (0, 0, 0)) -> Rewrite:
    """Return a rewrite that multiplies term i of LayerNorm's gradient by factors[i] * std**std_powers[i]."""

    def layer_norm_backward(op: Op, d_y: Array, x: Array, weight: Array, epsilon: float) -> tuple[Array, ...]:
        d_x, d_weight, d_bias = op(d_y, x, weight, epsilon)
        std = np.sqrt(x.var(axis=-1, keepdims=True) + epsilon)
        terms = compute_norm_gradient_terms(d_y * weight, (x - x.mean(axis=-1, keepdims=True)) / std)
        for term, factor, power in zip(terms, factors, std_powers, strict=True):
            d_x = d_x + term / std * (factor * std**power - 1)
        return d_x, d_weight, d_bias

    return wrap_op("layer_norm_backward", layer_norm_backward)


def _gelu_backward_without_3(op: Op, d: Array, x: Array, kind: str) -> Array:
    """Return GELU's input gradient with the factor 3 missing from the derivative of x^3."""
    root = math.sqrt(2 / math.pi)
    tanh = np.tanh(root * (x + 0.044715 * x * x * x))
    return op(d, x, kind) - d * x * (1 - tanh * tanh) * root * 0.044715 * x * x


def _apply_diagonal_jacobian(_: Array, ctx: Interpreter) -> Array:
    """Return the attention scores' gradient, using only the diagonal of softmax's Jacobian."""
    pattern = ctx.saved[f"{ctx.prefix}attn.pattern"]
    return pattern * (1 - pattern) * ctx.locals["grad.attn.pattern"]


def _scatter_last_only(tables: Sequence[str], accumulates: bool) -> Rewrite:
    """Return a rewrite in which a repeated index of `tables` ("wte", "wpe") gets only its last gradient.

    It simulates `gradient[ids] += d` if `accumulates`, or else `gradient[ids] = d`.
    """

    def edit(table: str, x: Array, ctx: Interpreter) -> Array:
        d = ctx.locals["grad.embed" if table == "wte" else "grad.pos_embed"]
        indices = ctx.dump.ids if table == "wte" else np.broadcast_to(np.arange(d.shape[1]), d.shape[:2])
        x = x.copy()
        ops_backward.lookup_backward(-d, indices, x)
        x[indices] = accumulates * x[indices] + d
        return x

    return compose(*(edit_before_dump(f"grad.{table}.weight", partial(edit, table)) for table in tables))


def _compute_lookup_gradient(x: Array, ctx: Interpreter) -> Array:
    """Return wte's gradient from the embedding lookup alone. `x` gives only the shape and dtype."""
    ops_backward.lookup_backward(ctx.locals["grad.embed"], ctx.dump.ids, gradient := np.zeros_like(x))
    return gradient


def _set_bias_reduction(reduce: Callable[[Array], Array], *op_names: str) -> Rewrite:
    """Return a rewrite whose backward ops `op_names` give `reduce(output gradient)` as the bias gradient."""
    return compose(*(wrap_op(name, lambda op, d, *rest: (*op(d, *rest)[:2], reduce(d))) for name in op_names))
