"""Known bugs of GPT-2 implementations in LayerNorm, the activation function and the linear layers.

A `ModelVariant` is the reference model: its weights, config and ops. A `Rewrite` returns a modified one.
A `Bug` has a name, the tensors where it can first appear, a message, and the rewrite that reproduces it.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, ops
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import (
    Bug,
    Op,
    Rewrite,
    apply_norm,
    compose,
    edit_before_dump,
    edit_either_side,
    get_norm_input,
    make_bugs,
    map_weights,
    replace_weights,
    set_config,
    wrap_op,
    zero_weights,
)

NORMS, QKV = "ln_1 ln_2 ln_f", "attn.q attn.k attn.v"
ACTIVATION_NAMES = {"gelu_tanh": "tanh GELU", "gelu_erf": "erf GELU", "relu": "ReLU", "silu": "SiLU"}


def make_epsilon_bug(config: Config, epsilon: float) -> Bug:
    """Return the bug in which LayerNorm uses `epsilon` instead of that of `config`."""
    actual = f"is {epsilon:g}" if epsilon else "is unused, or far too small"
    message = f"LayerNorm's epsilon {actual}: add {config.layer_norm_epsilon:g} to the variance."
    rewrite, is_round = set_config(layer_norm_epsilon=epsilon), epsilon == float(f"{epsilon:.1g}")
    return Bug("epsilon", NORMS, message, rewrite, is_subtle=True, is_fitted=not is_round)


# fmt: off
def list_layer_norm_bugs(config: Config) -> Iterator[Bug]:
    """Yield the LayerNorm bugs of a model with `config`."""
    bessel = config.n_embd / max(config.n_embd - 1, 1)
    yield make_epsilon_bug(config, 0.0)  # the search fits other values
    yield Bug(
        "epsilon outside the root", NORMS,
        "LayerNorm adds epsilon outside the square root: divide by sqrt(variance + epsilon).",
        _set_norm_variance(lambda variance, eps: (np.sqrt(variance) + eps) ** 2), is_subtle=True,
    )
    yield Bug(
        "unbiased variance", NORMS,
        "LayerNorm uses the unbiased variance: divide the sum of squares by N, not N - 1.",
        _set_norm_variance(lambda variance, eps: variance * bessel + eps), is_subtle=True,
    )
    yield Bug(
        "unbiased variance, epsilon outside", NORMS,
        "LayerNorm uses the unbiased variance and adds epsilon outside the square root, as std(x) + epsilon "
        "does: divide by sqrt(mean((x - mean)^2) + epsilon).",
        _set_norm_variance(lambda variance, eps: (np.sqrt(variance * bessel) + eps) ** 2),
    )
    yield from make_bugs(
        "RMSNorm", NORMS, "LayerNorm does not subtract the mean, which makes it RMSNorm: center its input.",
        rms_norm := wrap_op("layer_norm", _rms_norm), compose(rms_norm, zero_weights("*ln_?.bias")),
    )
    yield from make_bugs(
        "LayerNorm gain", NORMS, "LayerNorm's weight (gain) is dropped: multiply by it.",
        map_weights("*ln_?.weight", np.ones_like), map_weights("ln_f.weight", np.ones_like),
    )
    yield from make_bugs(
        "LayerNorm bias", NORMS, "LayerNorm's bias is dropped: add it after multiplying by the weight.",
        zero_weights("*ln_?.bias"), zero_weights("ln_f.bias"),
    )
    yield from make_bugs(
        "ln_f missing", "ln_f logits", "The final LayerNorm, ln_f, is missing: apply it before the head.",
        *edit_either_side("ln_f", get_norm_input), resembles_false_match=True,
    )
    yield from make_bugs(
        "ln_f twice", "ln_f logits", "The final LayerNorm, ln_f, is applied twice: apply it once.",
        *edit_either_side("ln_f", partial(apply_norm, "ln_f")),
    )
    for norm, branch in (("ln_1", "attention"), ("ln_2", "the MLP")):
        yield Bug(
            f"{norm} missing", norm, f"There is no LayerNorm before {branch}: apply {norm} to its input.",
            edit_before_dump(norm, get_norm_input), resembles_false_match=True,
        )


def list_mlp_bugs(config: Config) -> Iterator[Bug]:
    """Yield the bugs in the activation function and the biases of an MLP with `config`."""
    expected = ACTIVATION_NAMES[config.activation]
    formula = ", 0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3)))" if expected == "tanh GELU" else ""
    activations = {
        "erf GELU": set_config(activation_function="gelu"),
        "ReLU": set_config(activation_function="relu"),
        "tanh GELU": set_config(activation_function="gelu_new"),
        "sigmoid GELU": wrap_op("activation", lambda _, x, kind: x / (1 + np.exp(-1.702 * x))),
        "SiLU": set_config(activation_function="silu"),
    }
    for name, rewrite in activations.items():
        if name != expected:
            message = f"The activation is {name}: use {expected}{formula}."
            yield Bug(name, "mlp.post", message, rewrite, is_subtle="GELU" in name and "GELU" in expected)
    yield Bug(
        "no activation", "mlp.post", f"The MLP has no activation: apply {expected} between its two matrices.",
        wrap_op("activation", lambda _, x, kind: x), resembles_false_match=True,
    )
    yield from make_bugs(
        "MLP biases", "mlp.pre mlp.out", "A bias of the MLP is dropped: add those of c_fc and c_proj.",
        zero_weights("*.mlp.*.bias"), zero_weights("*.mlp.c_fc.bias"), zero_weights("*.mlp.c_proj.bias"),
    )
    exponents = (lambda u: 2 * u, lambda u: -2 * u, np.abs)
    yield from make_bugs(
        "tanh overflow", "mlp.post",
        "GELU gives NaN where a tanh built on exp overflows: call the library's tanh, or clamp its argument.",
        *(_add_tanh_overflow(exponent, limit) for limit in (3.4028235e38, 65520) for exponent in exponents),
        is_nan_only=True,
    )


def list_projection_bugs(variant: ModelVariant) -> Iterator[Bug]:
    """Yield the bugs in attention's linear layers and in the head of `variant`."""
    H, D = variant.config.n_head, variant.config.head_dim
    rows = np.arange(3 * H * D)
    yield Bug(
        "c_proj transposed", "attn.out",
        "The square matrix attn.c_proj is transposed: transformers stores it as [in, out], like the others.",
        map_weights("*.attn.c_proj.weight", np.transpose),
    )
    yield Bug(
        "c_proj missing", "attn.out", "Attention has no output projection: apply attn.c_proj to its heads.",
        edit_before_dump("attn.out", lambda x, ctx: ctx.locals["attn.z"].reshape(x.shape)),
        resembles_false_match=True,
    )
    yield Bug(
        "qkv split by head", QKV,
        "The fused q, k, v are split head by head (interleaved): split c_attn's output into thirds first.",
        map_weights("*.c_attn.*", lambda x: x[rows.reshape(H, 3, D).swapaxes(0, 1).ravel()]),
    )
    for pair, order in (("q and k", [1, 0, 2]), ("k and v", [0, 2, 1]), ("q and v", [2, 1, 0])):
        yield from make_bugs(
            f"{pair} swapped", f"{QKV} attn.scores attn.pattern attn.z",
            f"{pair} are swapped: c_attn's output is q, then k, then v.",
            map_weights("*.c_attn.*", partial(np.take, indices=rows.reshape(3, -1)[order].ravel(), axis=0)),
            wrap_op("attention", partial(_call_with_permuted_qkv, order)),
        )
    yield from make_bugs(
        "qkv bias", QKV, "The bias of q, k and v is dropped: add c_attn's bias.",
        zero_weights("*.c_attn.bias"), map_weights("*.c_attn.bias", lambda x: x * (rows >= 2 * H * D)),
    )
    yield Bug("qkv bias", QKV, "Every linear layer's bias is dropped: add them.", zero_weights("*.c_*.bias"))
    message = "The bias of attn.c_proj is dropped: add it."
    yield Bug("c_proj bias", "attn.out", message, zero_weights("*.attn.c_proj.bias"))
    yield Bug(
        "softmax on the logits", "logits",
        "These are probabilities, not logits: leave the softmax to the loss and to sampling.",
        edit_before_dump("logits", lambda x, _: ops.softmax(x)),
    )
    if "lm_head.weight" in variant.params:
        yield Bug(
            "head tied", "logits", "The head is tied to wte, but this model has its own: use lm_head.",
            replace_weights("lm_head.weight", lambda _, weights: weights["wte.weight"]),
        )
# fmt: on


def _set_norm_variance(compute: Callable[[Array, float], Array]) -> Rewrite:
    """Return a rewrite in which LayerNorm divides by the square root of `compute(variance, epsilon)`."""

    def layer_norm(op: Op, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        variance = x.var(-1, keepdims=True, dtype=np.float64)
        return op(x, weight, bias, (compute(variance, epsilon) - variance).astype(x.dtype))

    return wrap_op("layer_norm", layer_norm)


def _rms_norm(_: Op, x: Array, weight: Array, bias: Array | None, epsilon: float) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight + (0 if bias is None else bias)


def _add_tanh_overflow(get_exponent: Callable[[Array], Array], max_value: float) -> Rewrite:
    """Return a rewrite in which GELU is NaN where exp(get_exponent(tanh's argument)) exceeds `max_value`."""

    def activation(op: Op, x: Array, kind: str) -> Array:
        overflows = get_exponent(0.7978845608 * (x + 0.044715 * x * x * x)) > np.log(max_value)
        return np.where(overflows, np.nan, op(x, kind))

    return wrap_op("activation", activation)


def _call_with_permuted_qkv(order: list[int], op: Op, *arguments: Array) -> Array:
    return op(*(arguments[index] for index in order), *arguments[3:])
