"""Bugs in which a port (another GPT-2 implementation) rounds to a lower precision than the one being checked.

A `ModelVariant` is the reference model. A rewrite returns a copy of it that simulates a bug, in this module
only approximately. A bug's sites are the space-separated names of the activations where it can first appear.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from npgpt2.core import Array
from npgpt2.crosscheck.graph import LOCAL_NODES
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import (
    Bug,
    Op,
    Rewrite,
    compose,
    edit_after_dump,
    edit_before_dump,
    edit_either_side,
    map_weights,
    wrap_op,
)
from npgpt2.crosscheck.tolerance import BFLOAT16, FLOAT16, Precision, round_mantissa

ALL_NODES = " ".join(LOCAL_NODES)
ATTENTION_OPERANDS = "attn.q attn.k attn.v attn.pattern"
NON_LINEAR_OUTPUTS = "resid_pre ln_1 attn.scores attn.pattern attn.z resid_mid ln_2 mlp.post resid_post ln_f"


def list_precision_bugs(variant: ModelVariant) -> Iterator[Bug]:
    """Yield a `Bug` for each way to round to float16 or bfloat16, if `variant` has a higher precision."""
    for half, names in ((FLOAT16, "TF32 or float16"), (BFLOAT16, "bfloat16")):
        if half.storage_error <= variant.precision.storage_error:
            continue
        set_precision = functools.partial(replace, precision=half)
        advice = f"not to {variant.precision.name}: if that is intended, check with precision"
        message = f"The port rounds its arithmetic or weights to {names}, {advice} {names.lower()}."
        for scope in ("weights", "operands", "everything"):
            yield Bug(half.name, ALL_NODES, message, compose(_round_globally(half, scope), set_precision))
        truncation = compose(_round_globally(half, "operands", truncate=True), set_precision)
        yield Bug(half.name, ALL_NODES, message, truncation, is_shrinkage=True)
        for sites, subject, rewrite in _list_local_roundings(half):
            message = f"The port rounds to {half.name} in {subject}, {advice} {half.name}."
            yield Bug(half.name, sites, message, compose(rewrite, set_precision), subject)


def _list_local_roundings(half: Precision) -> Iterator[tuple[str, str, Rewrite]]:
    """Yield sites, a description and a rewrite for the ops that llama.cpp rounds even in a float32 model."""

    def round_tensor(x: Array, *_: object) -> Array:
        return round_mantissa(x, half)

    gelu = wrap_op("activation", lambda op, x, kind: round_tensor(op(round_tensor(x), kind)))
    yield "mlp.post", "GELU, as a lookup table does", gelu
    cache = edit_either_side("attn.k attn.v", round_tensor)
    operands = edit_after_dump(ATTENTION_OPERANDS, round_tensor)
    sites = "attn.k attn.v attn.scores attn.pattern attn.z"
    for rewrite in (*cache, operands, compose(cache[0], operands)):
        yield sites, "attention, as a KV cache of that dtype does", rewrite
        yield f"{sites} mlp.post", "GELU's lookup table and the KV cache", compose(gelu, rewrite)


def _round_globally(half: Precision, scope: str, truncate: bool = False) -> Rewrite:
    """Return a rewrite that rounds the tensors in `scope` to the mantissa of `half`.

    `scope` is "weights", "operands" (of every matmul) or "everything" (weights and activations).
    """

    def round_tensor(x: Array, *_: object) -> Array:
        return round_mantissa(x, half, truncate)

    def linear(op: Op, x: Array, weight: Array, bias: Array | None = None) -> Array:
        y = op(x if scope == "weights" else round_tensor(x), round_tensor(weight), bias)
        return round_tensor(y) if scope == "everything" else y

    if scope == "operands":
        return compose(wrap_op("linear", linear), edit_after_dump(ATTENTION_OPERANDS, round_tensor))
    activations = NON_LINEAR_OUTPUTS if scope == "everything" else ""
    return compose(
        wrap_op("linear", linear),
        map_weights("*ln_?.weight", round_tensor),
        map_weights("*.bias", round_tensor),
        edit_before_dump(f"embed pos_embed {activations}", round_tensor),
    )
