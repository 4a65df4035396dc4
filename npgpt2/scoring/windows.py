"""Score sequences of any length: split them into sliding windows, and run the windows in packs.

A pack is several sequences, concatenated for one forward pass. A patch replaces activations through hooks.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgpt2.base_model import BaseModel
from npgpt2.core import Array
from npgpt2.display import Progress, track_progress
from npgpt2.errors import InputError
from npgpt2.packing import Pack
from npgpt2.runtime.devices import use_device
from npgpt2.runtime.hooks import Patch, make_patch_hooks
from npgpt2.scoring.logit_stats import ScoringOptions, compute_logit_stats
from npgpt2.validation import check_integer


class Request(NamedTuple):
    """A sequence to score."""

    ids: Array
    first_scored: int  # at least 1; the tokens before this index are context only
    last_is_text: bool = True  # otherwise it is a placeholder, whose distribution alone is needed


class Window(NamedTuple):
    """A part of a request that fits in one forward pass."""

    ids: Array
    first_scored: int
    input_length: int  # how many of the ids go into the model
    out: Array  # receives the statistics of ids[first_scored:]

    def get_sort_key(self) -> tuple[int, ...]:
        """Return a key that sorts windows by context, and then by length, so that neighbors share work."""
        context_hash = zlib.crc32(self.ids[: self.first_scored])
        return self.first_scored, context_hash, len(self.ids), zlib.crc32(self.ids)


class Scorer:
    """Computes statistics of the logits, such as each token's log-probability, over a sliding window.

    The arguments are those of `model.score`.
    """

    def __init__(
        self, model: BaseModel, window: Any, stride: Any, patch: Patch | None, progress: Progress
    ) -> None:
        window = model.config.n_positions if window is None else window
        check_integer("window", window, 1, model.config.n_positions)
        stride = max(1, window // 2) if stride is None else stride
        check_integer("stride", stride, 1, window)
        self.window, self.stride, self.progress = int(window), int(stride), progress
        self.engine, self.device = model._get_engine(), model.device
        self.tap = make_patch_hooks(model.config, patch)  # sees one window at a time

    def make_request(self, context_ids: Array, ids: Array) -> Request:
        """Return a request to score `ids` after `context_ids`, without the context that no window needs."""
        start = max(0, math.ceil((len(context_ids) - self.window) / self.stride)) * self.stride
        return Request(np.concatenate([context_ids[start:], ids]), max(1, len(context_ids) - start))

    def compute_stats(self, requests: Sequence[Request], options: ScoringOptions) -> list[Array]:
        """Return, for each request, the statistics of its scored tokens: [options.row_count, tokens]."""
        scored_ids = [request.ids[request.first_scored :] for request in requests]
        if (max_id := np.concatenate([[0], *scored_ids]).max()) >= self.engine.vocab_size:
            raise InputError(f"token id {max_id} is a padding row of the head: it has no probability")
        results = [np.empty((options.row_count, len(ids))) for ids in scored_ids]
        windows = [w for pair in zip(requests, results, strict=True) for w in self._split_request(*pair)]
        windows.sort(key=Window.get_sort_key)  # neighbors share their prefix, and batch their attention
        inputs = (window.ids[: window.input_length] for window in windows)
        pending, scored_count, total_count = iter(windows), 0, sum(map(len, scored_ids))
        with use_device(self.device) as xp, track_progress(self.progress, "tokens") as report_progress:
            if options.groups is not None:
                dtype = f"float{8 * self.engine.activation_itemsize}"
                options = options._replace(groups=xp.asarray(options.groups, dtype))
            for pack in self.engine.make_packs(inputs, [self.tap] * len(windows)):
                pack_windows = [next(pending) for _ in pack.indices]
                stats = self._score_pack(pack, pack_windows, options)
                scored_count += stats.shape[1]
                for window in pack_windows:
                    count = window.out.shape[1]
                    window.out[...], stats = stats[:, :count], stats[:, count:]
                report_progress(scored_count, total_count)
        return results

    def _score_pack(self, pack: Pack, windows: list[Window], options: ScoringOptions) -> Array:
        """Run the model on `pack`, and return the statistics of its windows' scored tokens, concatenated."""
        engine, xp, V = self.engine, self.engine.xp, self.engine.vocab_size
        hidden = engine.compute_hidden(pack)
        targets = np.concatenate([window.ids[window.first_scored :] for window in windows])
        spans = [slice(window.first_scored - 1, len(window.ids) - 1) for window in windows]  # predict those
        rows = np.concatenate([indices[span] for indices, span in zip(pack.indices, spans, strict=True)])
        if "logits" in self.tap:
            window_logits = zip(engine.iterate_hooked_logits(pack, hidden), spans, strict=True)
            patched_logits = xp.concatenate([logits[span].copy() for logits, span in window_logits])
            return compute_logit_stats(engine, hidden[xp.asarray(rows)], targets, options, patched_logits)
        pairs, inverse = np.unique(rows * V + targets, return_inverse=True)  # each is computed once
        return compute_logit_stats(engine, hidden[xp.asarray(pairs // V)], pairs % V, options)[:, inverse]

    def _split_request(self, request: Request, out: Array) -> Iterator[Window]:
        """Yield the windows of `request`, each with its view of `out`, [statistics, scored tokens].

        Each token is scored once, by the first window that contains it, which gives it the most context.
        """
        ids, first_scored, last_is_text = request
        start, next_scored = 0, first_scored
        while next_scored < len(ids):
            end = min(start + self.window + 1, len(ids))
            if end > next_scored:
                # No score depends on the last token's activations, but a patch expects the whole text's.
                includes_last = bool(self.tap) and last_is_text and end - start <= self.window
                window_out = out[:, next_scored - first_scored : end - first_scored]
                yield Window(ids[start:end], next_scored - start, end - start - 1 + includes_last, window_out)
                next_scored = end
            start += self.stride
