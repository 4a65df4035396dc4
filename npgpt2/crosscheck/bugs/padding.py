"""Bugs in how a torch module applies the attention mask of a padded batch, of SEQ_LEN tokens a row.

A rewrite is a function that returns a modified copy of the reference GPT-2, such as one with a bug injected.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.attention import set_mask
from npgpt2.crosscheck.bugs.embeddings import remap_indices
from npgpt2.crosscheck.rewrites import Bug, Rewrite, compose, edit_before_dump

SEQ_LEN = 7
INDICES, CAUSAL, DIAGONAL = np.arange(SEQ_LEN), np.tri(SEQ_LEN, dtype=bool), np.eye(SEQ_LEN, dtype=bool)
MASK_BUGS = {
    "padding mask ignored": "has no effect",
    "padding mask on queries": "is applied to the queries",
    "padding mask of one row": "of the first row is used for all",
    "causal mask replaced": "replaces the causal mask",
    "padding mask multiplied": "multiplies the scores or the pattern",
}


def set_positions(positions: Array) -> Rewrite:
    """Return a rewrite that looks up the position embedding at `positions`, [T] or [B, T], which wrap."""
    return remap_indices("pos_embed", lambda _: positions)


def set_allowed_keys(is_allowed: Array, fallback: Array = DIAGONAL) -> Rewrite:
    """Return a rewrite that replaces the causal mask with `is_allowed`, [T, T] or [B, T, T].

    A query with no allowed key attends equally to its keys in `fallback`, or to nothing if it has none there.
    """
    is_allowed = is_allowed[..., None, :, :]
    uses_fallback = fallback & ~is_allowed.any(axis=-1, keepdims=True)
    fill, has_weight = np.where(uses_fallback, 0, -np.inf).astype(np.float32), is_allowed | uses_fallback
    zero_nans = edit_before_dump("attn.pattern", lambda x, _: np.where(has_weight, x, 0))
    return compose(set_mask(lambda *_: is_allowed, fill), zero_nans)


def list_padding_bugs(
    is_real: Array, real_positions: Array, takes_positions: bool, prefill_length: int
) -> Iterator[Bug]:
    """Yield the known bugs in handling padding, each with a rewrite that reproduces it on one batch.

    `is_real` [B, T] is False for padding, and `real_positions` [B, T] are the positions without the padding.
    `takes_positions` is whether the module accepts position_ids. Bugs that can occur in decode steps alone
    affect only the tokens after the first `prefill_length`.
    """
    keys, is_earlier = is_real[:, None], prefill_length > INDICES
    is_kept, unmasked_steps = keys[:, None] | ~CAUSAL, CAUSAL & (keys | ~is_earlier[:, None])
    # A padding query may attend to itself, the earlier keys, the prefill, every key, or nothing.
    fallbacks = [DIAGONAL, CAUSAL, is_earlier, INDICES >= 0, INDICES < 0]
    sites = "attn.scores", "attn.pattern"
    rewrites = {
        "padding mask ignored": [set_allowed_keys(unmasked_steps, x) for x in fallbacks],
        "padding mask on queries": [set_allowed_keys(CAUSAL & is_real[..., None], x) for x in fallbacks],
        "padding mask of one row": [set_allowed_keys(CAUSAL & keys[:1], x) for x in fallbacks],
        "causal mask replaced": [set_allowed_keys(keys)],
        "padding mask multiplied": [edit_before_dump(s, lambda x, _: np.where(is_kept, x, 0)) for s in sites],
    }
    fix = "in each sequence, hide the padding keys as well as the later ones."
    for name, description in MASK_BUGS.items():
        for rewrite, positions in itertools.product(rewrites[name], (real_positions, INDICES)):
            message = f"The attention mask {description}: {fix}"
            yield Bug(name, "", message, compose(rewrite, set_positions(positions)))
    correct, fix = set_allowed_keys(CAUSAL & keys), "use mask.cumsum(-1) - 1."
    shifted = compose(correct, set_positions(real_positions + ~is_earlier))
    yield Bug("position shift", "", f"With an attention mask, positions are off by one: {fix}", shifted)
    padded = compose(correct, set_positions(np.where(is_earlier, real_positions, INDICES)))
    if takes_positions:
        yield Bug("position_ids ignored", "", "position_ids has no effect: look up wpe with it.", padded)
    else:
        yield Bug("position shift", "", f"Positions count the padding only while decoding: {fix}", padded)
