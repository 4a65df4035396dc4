"""Plots of activations, surprisal and check reports, as matplotlib figures. They need the `plot` extra."""

import functools
import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from npgpt2.core.context import ForwardContext
from npgpt2.core.model import head, norm
from npgpt2.core.ops import softmax
from npgpt2.errors import InputError, ResourceError
from npgpt2.files import PathLike, write_atomically
from npgpt2.kernels import get_optimized_ops
from npgpt2.model import Model
from npgpt2.runtime.devices import to_host, upcast_to_float32, use_device
from npgpt2.runtime.hooks import Patch
from npgpt2.validation import check_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from npgpt2.crosscheck.report import Report

MAX_LABELS = 48  # tokens; longer axes are numbered
MAX_WORDS, WORDS_PER_ROW = 1000, 25
BLUE, RED = "#2b6cb0", "#c53030"
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # "$5 and $6" is not a formula


def attention(
    model: Model, text: Any, layer: int = 0, heads: Sequence[int] | None = None, *, patch: Patch | None = None
) -> "Figure":
    """Plot the attention pattern of `layer` for a text or ids, with a panel for each of `heads`."""
    check_integer("layer", layer, 0, model.config.n_layer - 1)
    heads = range(model.config.n_head) if heads is None else np.ravel(heads).tolist()
    for index in heads or [None]:
        check_integer("each of heads", index, 0, model.config.n_head - 1)
    ids, columns = model.ids(text), min(4, len(heads))
    rows, side = math.ceil(len(heads) / columns), max(2.4, 0.14 * min(len(ids), MAX_LABELS))
    figure = _create_figure(columns * side + 1.8, rows * side + 1.2)
    (pattern,) = model.trace(ids, f"h.{layer}.attn.pattern", patch=patch).values()
    is_masked = np.broadcast_to(~np.tri(len(ids), dtype=bool), pattern.shape)
    pattern, labels = np.ma.masked_array(to_host(pattern), is_masked), _format_tokens(model, ids)
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, index in zip(panels, heads, strict=False):
        image = panel.imshow(pattern[index], cmap="Blues", vmin=0, vmax=1)
        panel.set_title(f"head {index}", fontsize=10)
        if len(ids) <= MAX_LABELS:
            panel.set_xticks(range(len(ids)), labels, rotation=90, fontsize=8, **PLAIN_TEXT)
            panel.set_yticks(range(len(ids)), labels, fontsize=8, **PLAIN_TEXT)
    for panel in panels[len(heads) :]:
        panel.set_axis_off()
    figure.colorbar(image, ax=panels, shrink=0.6, label="attention weight (rows: queries, columns: keys)")
    figure.suptitle(f"Attention in layer {layer}")
    return figure


def lens(model: Model, text: Any, *, patch: Patch | None = None) -> "Figure":
    """Plot the logit lens of a text or ids: the next token that the head predicts from each layer."""
    ids, config = model.ids(text), model.config
    ctx = ForwardContext(model.params, config, get_optimized_ops(model.params))
    figure = _create_figure(max(5, 0.85 * min(len(ids), MAX_LABELS) + 2), 0.3 * config.n_layer + 1.6)
    tokens, top_probabilities = [], []
    for x in model.trace(ids, "h.*.resid_post", patch=patch).values():
        with use_device(model.device):
            probabilities = softmax(upcast_to_float32(head(ctx, norm(ctx, "ln_f", x))[:, : model.n_tokens]))
            tokens.append(to_host(probabilities.argmax(axis=-1)).tolist())
            top_probabilities.append(to_host(probabilities.max(axis=-1)))
    panel = figure.subplots()
    image = panel.imshow(top_probabilities, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    if len(ids) <= MAX_LABELS:
        panel.set_xticks(range(len(ids)), _format_tokens(model, ids), fontsize=9, **PLAIN_TEXT)
        for (layer, position), label in np.ndenumerate([_format_tokens(model, row) for row in tokens]):
            color = "white" if top_probabilities[layer][position] > 0.55 else "black"
            panel.text(position, layer, label, ha="center", va="center", size=8, color=color, **PLAIN_TEXT)
    panel.set(title="Logit lens: the most likely next token", xlabel="input token", ylabel="after layer")
    panel.set_yticks(range(config.n_layer))
    figure.colorbar(image, label="probability")
    return figure


def surprisal(model: Model, text: Any, *, bits: bool = False) -> "Figure":
    """Plot the surprisal of each word of a text as a bar, in nats or `bits`."""
    text = text if isinstance(text, str) else model._require_tokenizer().decode(text)
    count = len(text.split())
    if not 0 < count <= MAX_WORDS:
        raise InputError(f"the text has {count} words, but a plot takes from 1 to {MAX_WORDS}")
    rows, columns = math.ceil(count / WORDS_PER_ROW), min(count, WORDS_PER_ROW)
    figure = _create_figure(max(4.5, 0.45 * columns + 1), 2 * rows + 1)
    words = model.surprisal(text, bits=bits)
    for row, panel in enumerate(figure.subplots(rows, sharey=True, squeeze=False).ravel()):
        row_words = words[row * columns : (row + 1) * columns]
        ticks, labels = range(len(row_words)), [_format_label(word.word, 20) for word in row_words]
        panel.bar(ticks, [word.surprisal for word in row_words], color=BLUE)
        panel.set_xticks(ticks, labels, rotation=40, ha="right", rotation_mode="anchor", **PLAIN_TEXT)
        panel.set(xlim=(-0.6, columns - 0.4), ylabel="bits" if bits else "nats")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Surprisal by word")
    return figure


def check(report: "Report") -> "Figure":
    """Plot the error of each tensor in a check's `report` against its tolerance, in execution order."""
    rows, figure = report.rows, _create_figure(10, 4.5)
    errors, tolerances = np.array([(row.error, row.tolerance) for row in rows]).T
    finite = np.concatenate([errors, tolerances])
    finite = finite[np.isfinite(finite) & (finite > 0)]
    low, high = finite.min(initial=1e-7) / 3, finite.max(initial=1e-6) * 10
    errors = np.nan_to_num(errors, nan=high).clip(low, high)  # exact values and NaN sit at the edges
    indices, passed = np.arange(len(rows)), np.array([row.passed for row in rows])
    panel = figure.subplots()
    panel.bar(indices, tolerances.clip(low, high), 1, color="#e2e8f0", label="tolerance")
    panel.plot(indices[passed], errors[passed], ".", color=BLUE, label="error")
    if not passed.all():
        panel.plot(indices[~passed], errors[~passed], "o", color=RED, label="fault")
    ticks = indices[:: math.ceil(len(rows) / 14)]
    panel.set_xticks(ticks, [rows[i].name for i in ticks], rotation=30, ha="right", fontsize=8)
    verdict = f"First fault: {report.first_fault}" if report.faults else "No fault"
    panel.set(yscale="log", ylim=(low / 2, high * 2), ylabel="relative error of the op alone", title=verdict)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def save(figure: "Figure", path: PathLike) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` names: .png, .svg, .pdf."""
    if Path(path).suffix[1:].lower() not in figure.canvas.get_supported_filetypes().keys() - {"pgf"}:
        raise InputError(f"cannot infer a picture format from the path {path}: end it in .png, .svg or .pdf")
    with write_atomically(path) as temporary:
        _save_figure(figure, temporary)


def _create_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure  # an optional dependency
    except ImportError as error:
        raise ResourceError("plots need matplotlib: install it, or npgpt2's plot extra") from error
    figure = Figure((width, height), layout="constrained")
    vars(figure)["_repr_png_"] = functools.partial(_render_png, figure)  # for notebooks without pyplot
    return figure


def _render_png(figure: "Figure") -> bytes:
    _save_figure(figure, file := io.BytesIO(), format="png")
    return file.getvalue()


def _save_figure(figure: "Figure", file: Any, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a character is drawn as a box
        figure.savefig(file, dpi=110, **options)


def _format_tokens(model: Model, ids: list[int]) -> list[str]:
    pieces = model.tokenizer.pieces(ids) if model.tokenizer else map(str, ids)
    return [_format_label(piece, 12) for piece in pieces]


def _format_label(text: str, max_length: int) -> str:
    """Return `text` with unprintable characters escaped, truncated to `max_length`."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.strip(" ") or "␣")
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
