"""Known bugs in attention's scale, heads and mask, which a port (another GPT-2 implementation) may have.

A `Bug` holds a rewrite: a function that returns a copy of the reference model with that bug injected.
A dumped tensor is one that the port saved for comparison with the reference.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, ops
from npgpt2.crosscheck.bugs.layers import QKV
from npgpt2.crosscheck.reference import Interpreter
from npgpt2.crosscheck.rewrites import (
    Bug,
    Op,
    Rewrite,
    compose,
    edit_before_dump,
    edit_either_side,
    make_bugs,
    set_config,
    wrap_op,
)

SCORES = "attn.scores attn.pattern attn.z"


# fmt: off
def list_head_bugs(config: Config) -> Iterator[Bug]:
    """Yield the bugs in the scale, the head layout and the softmax of a model with `config`."""
    C, H, D = config.n_embd, config.n_head, config.head_dim
    scales: dict[str, Callable[[int], float]] = {
        "missing": lambda head_dim: 1.0,
        "inverted": lambda head_dim: head_dim**0.5,
        "by the model's width": lambda head_dim: C**-0.5,
        "by the number of heads": lambda head_dim: (C / head_dim) ** -0.5,
        "without the square root": lambda head_dim: 1 / head_dim,
    }
    for kind, scale in scales.items() if config.scale_attn_weights else ():
        message = f"The attention scale is {kind}: divide the scores by sqrt({D}), the root of the head size."
        yield Bug(f"scale {kind}", SCORES, message, _set_scale(scale))
    for option in ("scale_attn_weights", "scale_attn_by_inverse_layer_idx"):
        if (value := getattr(config, option)) != getattr(Config, option):
            message = f"The config's scaling option {option}={value} is ignored: apply it to the scores."
            yield Bug(option, SCORES, message, set_config(**{option: not value}))
    merges = edit_either_side("attn.z", _merge_without_transpose)
    for sites, split in zip((QKV, SCORES), edit_either_side(QKV, _split_without_transpose), strict=True):
        message = "Heads are split without the transpose: reshape to [T, H, D], then swap to [H, T, D]."
        yield Bug("heads split", sites, message, split, future_token_count=math.inf)
        message = "Heads are split and merged without the transpose: go through [T, H, D] both ways."
        yield Bug("heads split", sites, message, compose(split, merges[0]), future_token_count=math.inf)
    yield from make_bugs(
        "heads merged", "attn.z attn.out",
        "Heads are merged without the transpose: swap [H, T, D] to [T, H, D], then reshape.",
        *merges, future_token_count=math.inf,
    )
    for n_head in (n_head for n_head in range(1, 65) if C % n_head == 0 and n_head != H):
        message = f"The number of heads is {n_head}: use {H}."
        yield Bug("number of heads", f"{QKV} {SCORES}", message, set_config(n_head=n_head))
    message = "Softmax runs over the wrong axis: normalize over the keys."
    yield Bug("softmax axis", "attn.pattern", message, _set_softmax_axis(-2), future_token_count=math.inf)
    yield Bug("softmax axis", "attn.pattern", message, _set_softmax_axis(-3))
    yield from make_bugs(
        "batch and tokens swapped", SCORES,
        "Attention runs across the batch, not along each sequence: in torch, pass batch_first=True.",
        _attend_across_batch(is_causal=True), _attend_across_batch(is_causal=False),
        resembles_false_match=True,
    )


def list_mask_bugs(config: Config, decode_start: int, seq_len: int) -> Iterator[Bug]:
    """Yield the bugs in the causal mask for `seq_len` tokens, of which `decode_start` are the prefill."""
    fix = "a query attends to the keys up to and including its own position."
    no_mask = set_mask(lambda t, s: s >= 0)
    yield Bug("no mask", SCORES, f"There is no causal mask: {fix}", no_mask, future_token_count=math.inf)
    name, message = "mask off by one", f"The mask is off by one: {fix}"
    yield Bug(name, SCORES, message, set_mask(lambda t, s: s <= t + 1), future_token_count=config.n_layer)
    yield from make_bugs(  # the first query then has no key, and ports differ in what that gives
        name, SCORES, message,
        strict := set_mask(lambda t, s: s < t),
        compose(strict, edit_before_dump("attn.pattern", lambda x, _: np.nan_to_num(x))),
        set_mask(lambda t, s: s < np.maximum(t, 1)),
    )
    yield Bug(name, SCORES, message, set_mask(lambda t, s: s < t, -1e10), future_token_count=math.inf)
    yield Bug(
        "mask transposed", SCORES, f"The mask is transposed: {fix}",
        set_mask(lambda t, s: s >= t), future_token_count=math.inf,
    )
    yield from make_bugs(
        "mask inverted", SCORES, f"The mask is inverted: {fix}",
        set_mask(lambda t, s: s > t), set_mask(lambda t, s: s > t, -1e10), future_token_count=math.inf,
    )
    yield from make_bugs(
        "mask added", SCORES, "A mask of ones and zeros is added to the scores: in torch, make it boolean.",
        compose(no_mask, edit_before_dump("attn.scores", lambda x, _: x + (1 - np.tri(x.shape[-1])))),
        compose(no_mask, edit_before_dump("attn.scores", lambda x, _: x + np.tri(x.shape[-1]))),
        future_token_count=math.inf,
    )
    name = "mask multiplied"
    message = "The mask is applied by multiplying: set masked scores to minus infinity before softmax."
    yield Bug(name, SCORES, message, set_mask(lambda t, s: s <= t, 0.0), future_token_count=math.inf)
    after_softmax = compose(no_mask, edit_before_dump("attn.pattern", lambda x, _: np.tril(x)))
    yield Bug(name, "attn.pattern", message, after_softmax, future_token_count=math.inf)
    if decode_start:
        yield from make_bugs(
            "first key only", SCORES,
            f"From position {decode_start}, a decode step attends only to the first key of the KV cache: "
            "offset the mask by the number of cached tokens.",
            set_mask(lambda t, s: s <= t * (t < decode_start)),
            set_mask(lambda t, s: s <= t - decode_start * (t >= decode_start)),
        )
    name, message = "chunk mask", f"With a KV cache, there is no mask inside a chunk of several tokens: {fix}"
    remaining = seq_len - decode_start
    for size in (size for size in (*range(2, 9), 16, 32, 64, 128) if size < remaining):
        for end in (seq_len, decode_start + size):
            yield Bug(name, SCORES, message, _unmask_chunks(decode_start, end, size), future_token_count=size)
    if decode_start:
        rewrite = _unmask_chunks(decode_start, seq_len, remaining)
        yield Bug(name, SCORES, message, rewrite, future_token_count=remaining)
# fmt: on


def _set_scale(get_scale: Callable[[int], float]) -> Rewrite:
    """Return a rewrite that scales attention scores by `get_scale(head_dim)`, not 1 / sqrt(head_dim)."""

    def attention(op: Op, q: Array, k: Array, v: Array, positions: Array, scale: float, hook: Op) -> Array:
        head_dim = q.shape[-1]
        return op(q, k, v, positions, scale * head_dim**0.5 * get_scale(head_dim), hook)

    return wrap_op("attention", attention)


def set_mask(is_visible: Callable[[Array, Array], Array], fill: Array | float = -np.inf) -> Rewrite:
    """Return a rewrite that replaces the causal mask: query t attends to key s if `is_visible(t, s)`.

    All other scores, even dumped ones, are set to `fill`.
    """

    def attend_unmasked(op: Op, q: Array, k: Array, v: Array, positions: Array, *rest: Array) -> Array:
        return op(q, k, v, positions + len(positions), *rest)

    def apply_mask(scores: Array, _: Interpreter) -> Array:
        positions = np.arange(scores.shape[-1])
        return np.where(is_visible(positions[:, None], positions), scores, fill)

    return compose(wrap_op("attention", attend_unmasked), *edit_either_side("attn.scores", apply_mask))


def _unmask_chunks(start: int, end: int, size: int) -> Rewrite:
    """Return a rewrite that removes the causal mask inside each chunk of `size` tokens.

    The first chunk begins at position `start`. Only the queries in range(start, end) are affected.
    """
    return set_mask(
        lambda t, s: (s <= t) | ((t >= start) & (t < end) & ((s - start) // size == (t - start) // size))
    )


def _set_softmax_axis(axis: int) -> Rewrite:
    def compute_pattern(_: Array, ctx: Interpreter) -> Array:
        return ops.softmax(ctx.locals["attn.scores"].swapaxes(axis, -1)).swapaxes(axis, -1)

    return edit_before_dump("attn.pattern", compute_pattern)


def _attend_across_batch(is_causal: bool) -> Rewrite:
    """Return a rewrite that runs attention along the batch axis instead of the token axis."""

    def attention(op: Op, q: Array, k: Array, v: Array, positions: Array, scale: float, hook: Op) -> Array:
        op(q, k, v, positions, scale, hook)  # the hook still expects the scores and the pattern
        batch_positions = np.arange(len(q)) + (0 if is_causal else len(q))
        q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
        return ops.attention(q, k, v, batch_positions, scale).swapaxes(0, 1)

    return wrap_op("attention", attention)


def _split_without_transpose(x: Array, _: Interpreter) -> Array:
    """Return `x` [B, T, H, D] in the same shape, as if the heads were split by a reshape to [B, H, T, D]."""
    B, T, H, D = x.shape
    return x.reshape(B, H, T, D).swapaxes(1, 2)


def _merge_without_transpose(x: Array, _: Interpreter) -> Array:
    """Return `x` [B, T, H, D] in the same shape, as if the heads were merged straight from [B, H, T, D]."""
    return x.swapaxes(1, 2).reshape(x.shape)
