"""Known bugs in the token and position embeddings of a port, the GPT-2 implementation under test.

A dump holds the port's input ids and saved tensors. A variant is the reference model that simulates the port,
and a rewrite is a function that returns a variant with a bug injected. A `site` is the activation that it
changes: "embed" (wte, indexed by token id) or "pos_embed" (wpe, indexed by position).
"""

from collections.abc import Callable, Iterator

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.graph import Phase
from npgpt2.crosscheck.reference import Interpreter, ModelVariant
from npgpt2.crosscheck.rewrites import Bug, Rewrite, edit_before_dump, edit_either_side, make_bugs

MAX_FITTED_OFFSET = 64  # the largest first position that `_fit_first_positions` tries
MAX_FITTED_TOKENS = 1024  # the maximum number of tokens in its forward pass


# fmt: off
def list_embedding_bugs(variant: ModelVariant, dump: Dump, decode_start: int) -> Iterator[Bug]:
    """Yield the candidate embedding bugs for the port that wrote `dump`.

    `decode_start` is the position at which the port may have begun to decode with a KV cache, or 0 for none.
    """
    hint = " This dump has one token: the bug may occur only then." if dump.seq_len == 1 else ""
    yield from make_bugs(
        "positions not added", "pos_embed resid_pre",
        f"The position embedding is not added: add wpe[position] to wte[id].{hint}",
        *edit_either_side("pos_embed", lambda x, _: 0 * x), resembles_false_match=True,
    )
    yield from _list_position_bugs(variant, dump, decode_start)
    yield from make_bugs(
        "sinusoidal positions", "pos_embed resid_pre",
        "Positions are encoded by sines and cosines: GPT-2 learns an embedding for them, wpe.",
        *(_use_sinusoids(interleaved, index) for interleaved in (True, False) for index in range(4)),
    )
    if decode_start:
        yield from make_bugs(
            "positions not added", "pos_embed resid_pre",
            f"From token {decode_start}, no position embedding is added, as when a decode step has one "
            "token: add wpe[position] there too.",
            *edit_either_side("pos_embed", lambda x, _: x * (np.arange(x.shape[1]) < decode_start)[:, None]),
            resembles_false_match=True,
        )
    yield from make_bugs(
        "ids off by one", "embed",
        "Token ids are off by one, as with 1-based indexing (R, Julia, Fortran): id 0 is wte's first row.",
        *_shift_by_one("embed"),
    )
    yield from make_bugs(
        "embedding scaled", "embed resid_pre",
        "The token embedding is multiplied by sqrt(n_embd): GPT-2 does not scale it.",
        *edit_either_side("embed", lambda x, _: x * x.shape[-1] ** 0.5),
    )


def _list_position_bugs(variant: ModelVariant, dump: Dump, decode_start: int) -> Iterator[Bug]:
    """Yield the bugs that look up the wrong rows of wpe."""
    name, fix = "position shift", "a token's position is the number of real tokens before it."
    message = "Positions are off by one: the first token is at position 0."
    yield from make_bugs(name, "pos_embed", message, *_shift_by_one("pos_embed"))
    positions = _infer_positions(variant, dump)
    first_positions = _fit_first_positions(variant, dump) if positions is None else positions[:, :1]
    guesses = [np.array([[offset]]) for offset in range(2, 9)] if positions is None else []
    for offsets in filter(np.any, [*guesses, first_positions]):
        starts = " or ".join(map(str, np.unique(offsets[offsets > 0])[:4]))
        message = f"Positions start at {starts}, as if padding or repeated tokens were counted: {fix}"
        yield Bug(name, "pos_embed", message, _shift_indices("pos_embed", offsets))
    if decode_start:
        prefix = f"From token {decode_start}, as when decoding with a KV cache, positions"
        yield from make_bugs(
            "positions stuck", "pos_embed",
            f"{prefix} restart, or are stuck at 0 or at the last: add the number of cached tokens.",
            remap_indices("pos_embed", lambda t: t * (t < decode_start)),
            remap_indices("pos_embed", lambda t: t - decode_start * (t >= decode_start)),
            remap_indices("pos_embed", lambda t: np.minimum(t, decode_start - 1)),
        )
        for offset in dict.fromkeys([1, -1, decode_start]):
            rewrite = _shift_decode_positions(decode_start, offset)
            yield Bug(name, "pos_embed", f"{prefix} are off by {offset:+}: {fix}", rewrite)
    if positions is not None and (offsets := positions - np.arange(dump.seq_len)).any():
        sequence, start = np.argwhere(offsets)[0]
        actual = ", ".join(map(str, positions[sequence, start : start + 4]))
        message = f"From token {start} of sequence {sequence}, the positions are {actual}: {fix}"
        rewrite = _shift_indices("pos_embed", offsets)
        yield Bug("wrong positions", "pos_embed", message, rewrite, is_fitted=True)
# fmt: on


def _look_up_embeddings(site: str, remap: Callable[[Array], Array], ctx: Interpreter) -> Array:
    """Return the rows of wte at `remap(ids)`, or of wpe at `remap(positions)`. The indices wrap around."""
    table = ctx.variant.params["wte.weight" if site == "embed" else "wpe.weight"]
    indices = ctx.dump.ids if site == "embed" else np.arange(ctx.dump.seq_len)
    return table[remap(indices) % len(table)]


def remap_indices(site: str, remap: Callable[[Array], Array]) -> Rewrite:
    """Return a rewrite that reads wte at `remap(ids)` if `site` is "embed", or wpe at `remap(positions)`."""
    return edit_before_dump(site, lambda _, ctx: _look_up_embeddings(site, remap, ctx))


def _shift_indices(site: str, offsets: Array | int) -> Rewrite:
    """Return a rewrite that adds `offsets`, which broadcast to [B, T], to the ids or the positions."""
    offsets = np.atleast_2d(offsets)

    def look_up(_: Array, ctx: Interpreter) -> Array:
        batch_size, seq_len = ctx.dump.ids.shape
        rows = offsets if len(offsets) == batch_size else offsets[:1]  # alignment runs the first sequence
        return _look_up_embeddings(site, lambda indices: indices + rows[:, :seq_len], ctx)

    return edit_before_dump(site, look_up)


def _shift_decode_positions(decode_start: int, offset: int) -> Rewrite:
    return remap_indices("pos_embed", lambda t: t + offset * (t >= decode_start))


def _shift_by_one(site: str) -> list[Rewrite]:
    """Return three rewrites, which map each id or position i to i + 1, i - 1 and max(i - 1, 0)."""
    clamped = remap_indices(site, lambda indices: np.maximum(indices - 1, 0))
    return [_shift_indices(site, 1), _shift_indices(site, -1), clamped]


def _infer_positions(variant: ModelVariant, dump: Dump) -> Array | None:
    """Return the position that the port used for each token, [B, T]: the index of the nearest row of wpe.

    Return None if `dump` holds neither the position embeddings nor the first block's input.
    """
    if "pos_embed" in dump.tensors:
        x = dump.tensors["pos_embed"].astype(np.float64)
    elif "h.0.resid_pre" in dump.tensors:
        x = dump.tensors["h.0.resid_pre"].astype(np.float64) - variant.params["wte.weight"][dump.ids]
    else:
        return None
    wpe = variant.params["wpe.weight"].astype(np.float64)
    return (np.square(wpe).sum(-1) - 2 * x @ wpe.T).argmin(-1)


def _fit_first_positions(variant: ModelVariant, dump: Dump) -> Array:
    """Return the first position that best fits each sequence, [B, 1], by running its first token alone."""
    names = (name for name in dump.get_names(Phase.FORWARD) if not dump.graph[name].has_key_axis)
    name = next((name for name in names if name != "embed"), None)
    batch_size = len(dump.ids)
    count = min(MAX_FITTED_OFFSET + 1, variant.config.n_positions, MAX_FITTED_TOKENS // batch_size)
    if name is None or count < 2 or dump.tensors[name].shape[1] < dump.seq_len:
        return np.zeros((batch_size, 1), int)
    shift = _shift_indices("pos_embed", np.tile(np.arange(count), batch_size)[:, None])
    inputs = Dump(dump.graph, dump.ids[:, :1].repeat(count, axis=0))
    [(_, expected)] = Interpreter(shift(variant), inputs, np.float32).run([name])
    actual = dump.tensors[name][:, 0].astype(np.float32).reshape(batch_size, 1, -1)
    return (expected.reshape(batch_size, count, -1) - actual).std(-1).argmin(-1)[:, None]


def _use_sinusoids(is_interleaved: bool, formula_index: int) -> Rewrite:
    """Return a rewrite that replaces wpe with sinusoids, using one of 4 formulas for their frequencies."""

    def encode_positions(x: Array, ctx: Interpreter) -> Array:
        T, C = x.shape[1:]
        channel, half = np.arange(C), (C + 1) // 2
        pair, is_cosine = (channel // 2, channel % 2) if is_interleaved else (channel % half, channel // half)
        exponents = (2 * pair / C, pair / max(half - 1, 1), 4 * pair / C, 2 * (2 * pair + is_cosine) / C)
        angles = np.arange(T)[:, None] / 10000 ** exponents[formula_index]
        if ctx.rounding:  # a port rounds the angles, which are large
            angles = ctx.rounding.add_relative_noise(angles, 2.0**-22)
        return np.where(is_cosine, np.cos(angles), np.sin(angles))

    return edit_before_dump("pos_embed", encode_positions)
