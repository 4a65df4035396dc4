"""Known bugs in the loss, and therefore in the gradient of the logits.

A dump holds the inputs and tensors recorded from the GPT-2 implementation under test. A `ModelVariant` is the
reference model, possibly with bugs injected. A rewrite is a function that returns a modified copy of one, and
each `Bug` here has a rewrite that reproduces it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npgpt2.core import Array, ops
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import Bug, Op, Rewrite, make_bugs, wrap_op

LOSS = "loss grad.logits"  # the names of the tensors that these bugs affect first
NEGATIVE_TARGET_MESSAGE = (
    "A negative target is read as a token id: give its position no loss and no gradient."
)


# fmt: off
def list_loss_bugs(variant: ModelVariant, dump: Dump) -> Iterator[Bug]:
    """Yield the candidate cross-entropy bugs to try on `variant`, or none if `dump` has no targets."""
    ids, targets = dump.ids, dump.targets
    if targets is None:
        return
    (B, T), V = ids.shape, variant.n_tokens or variant.config.vocab_size
    is_counted, is_last = targets >= 0, np.arange(T) == T - 1
    count = int(is_counted.sum())
    yield from make_bugs(
        "targets not shifted", LOSS, "Each token is its own target: the target is the next token.",
        *(_set_targets(np.where(mask, ids, -1)) for mask in (is_counted, True, ~is_last)),
        _set_targets(np.concatenate([ids[:, :1], targets[:, :-1]], axis=1)),
    )
    shifted = np.roll(targets, -1, axis=1)
    yield from make_bugs(
        "targets shifted twice", LOSS, "The targets are shifted twice: they already hold the next tokens.",
        *(_set_targets(np.where(is_last, last, shifted)) for last in (-1, shifted, targets)),
        _set_targets(np.roll(targets, -1)),
    )
    fix = f"divide the sum by {count}, the number of targets that are not ignored."
    message = f"The loss is summed, not averaged: {fix}"
    yield from make_bugs("loss summed", LOSS, message, *_scale_loss(count))
    divisors = {"sequences": B, "tokens in one sequence": T, "tokens less one in each sequence": B * (T - 1)}
    divisors |= {"logits": B * T * V, "logits with a target": count * V, "tokens in the vocabulary": V}
    for unit, divisor in divisors.items():
        if divisor not in (0, 1, count):
            message = f"The loss is divided by the number of {unit}: {fix}"
            yield from make_bugs("wrong count", LOSS, message, *_scale_loss(count / divisor))
    if B > 1:
        message = f"The loss is the mean of each sequence's own mean: {fix}"
        yield Bug("wrong count", LOSS, message, wrap_op("cross_entropy", _average_per_sequence))
    if not is_counted.all():
        message = f"The loss is divided by a count that includes ignored targets: {fix}"
        yield from make_bugs("ignored targets counted", LOSS, message, *_scale_loss(count / (B * T)))
        substitutes = (0, targets % V, V - 1, np.abs(targets) % V, ids, np.roll(ids, -1, axis=1))
        yield from make_bugs(
            "ignored targets counted", LOSS, NEGATIVE_TARGET_MESSAGE,
            *(_set_targets(np.where(is_counted, targets, x), n) for x in substitutes for n in (None, count)),
            wrap_op("cross_entropy", _keep_ignored_gradients),
        )
    name, fix = "padding in the softmax", f"use only the first {V} logits."
    if variant.config.vocab_size > V:
        message = f"The softmax includes the model's padding rows: {fix}"
        yield Bug(name, LOSS, message, lambda variant: replace(variant, n_tokens=None))
    paddings = [dump.vocab_padding, *(-V % multiple for multiple in (8, 16, 32, 64, 128, 256))]
    for padding in dict.fromkeys(filter(None, paddings)):
        yield Bug(name, LOSS, f"The softmax includes {padding} padding columns: {fix}", _pad_logits(padding))
# fmt: on


def _set_targets(targets: Array, divisor: int | None = None) -> Rewrite:
    """Return a rewrite whose loss uses `targets`, summed and divided by `divisor`, or averaged if None."""

    def cross_entropy(op: Op, logits: Array, _: Array) -> tuple[Array, Array]:
        loss, d = op(logits, targets)
        factor = (targets >= 0).sum() / divisor if divisor else 1.0
        return loss * factor, d * float(factor)

    return wrap_op("cross_entropy", cross_entropy)


def _scale_loss(factor: float) -> list[Rewrite]:
    """Return three rewrites, which scale the loss and its gradient, or only one of them, by `factor`."""

    def make_rewrite(loss_factor: float, gradient_factor: float) -> Rewrite:
        def cross_entropy(op: Op, logits: Array, targets: Array) -> tuple[Array, Array]:
            loss, d = op(logits, targets)
            return loss * loss_factor, d * gradient_factor

        return wrap_op("cross_entropy", cross_entropy)

    return [make_rewrite(factor, factor), make_rewrite(1, factor), make_rewrite(factor, 1)]


def _average_per_sequence(op: Op, logits: Array, targets: Array) -> tuple[Array, Array]:
    """Return (loss, d_logits) of the cross-entropy `op`, averaged within each sequence, then over them."""
    rows, counted_rows = np.arange(len(targets))[:, None], np.flatnonzero((targets >= 0).any(axis=1))
    results = [op(logits, np.where(rows == row, targets, -1)) for row in counted_rows]
    return sum(loss for loss, _ in results) / len(rows), sum(d for _, d in results) / len(rows)


def _keep_ignored_gradients(op: Op, logits: Array, targets: Array) -> tuple[Array, Array]:
    """Return (loss, d_logits) of the cross-entropy `op`, with a nonzero gradient at ignored targets."""
    loss, d = op(logits, targets)
    return loss, d + ops.softmax(logits) * (targets < 0)[..., None] / int((targets >= 0).sum())


def _pad_logits(padding: int) -> Rewrite:
    """Return a rewrite whose loss includes `padding` extra logits of 0, as a zero-padded head produces."""

    def cross_entropy(op: Op, logits: Array, targets: Array) -> tuple[Array, Array]:
        loss, d = op(np.pad(logits, [(0, 0), (0, 0), (0, padding)]), targets)
        return loss, d[..., :-padding]

    return wrap_op("cross_entropy", cross_entropy)
