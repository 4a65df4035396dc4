"""Runs the model on a changing batch of growing sequences, and manages their KV cache.

A pack is several sequences, concatenated for one forward pass. A draft is a speculative continuation.
A patch is a set of hooks that modify activations, and a tap is a function (name, x) -> x that applies hooks.
A sequence longer than n_positions keeps a window of its last tokens, which slides by `stride` at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from npgpt2.core import Array, Tap, identity_hook
from npgpt2.core.cache import Cache
from npgpt2.core.context import ForwardContext
from npgpt2.core.model import gpt2, transformer
from npgpt2.engine import Engine
from npgpt2.generation.config import GenerationConfig
from npgpt2.generation.cuda_graphs import CudaGraphRunner
from npgpt2.generation.sampling import make_sampling_inputs
from npgpt2.generation.sequence import SequenceState
from npgpt2.packing import Pack, get_common_prefix_length
from npgpt2.runtime.activations import has_key_axis
from npgpt2.runtime.devices import to_host
from npgpt2.runtime.hooks import Hooks, combine_sequence_hooks, make_recording_hooks, materialize

if TYPE_CHECKING:
    from npgpt2.kernels.cuda.fused import Kernels

MAX_CAPTURED_PREFILL = 256  # tokens in a batch of prompts, with padding
MAX_DEVICE_STEPS = 32  # that a GPU decodes before the host reads the tokens


@dataclass(frozen=True)
class _PrefillCache(Cache):
    """Stores the keys and values of a pack, which attends only to itself."""

    slot_mapping: Array  # [3, tokens]: a row of the cache, a position, and the token's index in the pack
    kernels: "Kernels | None"

    def update(self, layer: int, cache_position: Array, k: Array, v: Array) -> tuple[Array, Array]:
        """Store k and v of `layer` at `slot_mapping`, and return them unchanged. Ignore `cache_position`."""
        if self.kernels:
            self.kernels.attention.write_cache(self.kv[layer], self.slot_mapping, k, v)
        else:
            rows, positions, indices = self.slot_mapping
            self.write(layer, rows, positions, k[indices], v[indices])
        return k, v


class ModelRunner:
    """Runs one batch of sequences, each of which has a row of the KV cache.

    `prefill_patch` applies to the prompts, and `decode_patch` to every later pass. The activations
    `traced_names` are stored in each sequence's `trace`.
    """

    def __init__(
        self,
        engine: Engine,
        config: GenerationConfig,
        cache_size: tuple[int, int],  # rows, and positions in each
        prefill_patch: Hooks,
        decode_patch: Hooks,
        traced_names: list[str],
    ) -> None:
        self.engine, self.kernels, self.config = engine, engine.kernels, config
        self.prefill_patch, self.decode_patch, self.traced_names = prefill_patch, decode_patch, traced_names
        self.has_hooks = bool(prefill_patch or traced_names)
        self.stride = config.stride or max(1, engine.config.n_positions // 2)
        uses_graphs = self.kernels and not (decode_patch or traced_names)
        self.graphs = CudaGraphRunner.acquire(engine, *cache_size) if uses_graphs else None
        self.cache = self.graphs.cache if self.graphs else engine.make_cache(*cache_size)
        self.cached_ids = np.full(cache_size, -1)  # the token at each position of the cache

    def prefill(self, sequences: Sequence[SequenceState]) -> Array:
        """Cache prompt i in row i, set each sequence's `cache_row`, and return the next logits [B, V]."""
        prompts = [sequence.prompt for sequence in sequences]
        for row, sequence in enumerate(sequences):
            sequence.cache_row = row
            self.cached_ids[row, : len(sequence.prompt)] = sequence.prompt
        if self.graphs and not self.has_hooks:
            length = min(max(8, 1 << (max(map(len, prompts)) - 1).bit_length()), self.graphs.max_seq_len)
            shape = self.graphs.pad_batch_size(len(prompts)), length
            if math.prod(shape) <= MAX_CAPTURED_PREFILL:
                return self._run_graph(self._prefill_padded, _pad_prompts(prompts, shape))[: len(prompts)]
        parts, start = [], 0
        for pack in self.engine.make_packs(prompts, self._make_hooks(self.prefill_patch, sequences)):
            parts.append(self.engine.compute_last_logits(pack, self._prefill_pack(pack, start)))
            start += len(pack.indices)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def step(self, sequences: Sequence[SequenceState], new_ids: Sequence[list[int]]) -> Array:
        """Return the logits [B, T, V] of `new_ids`: each sequence's last token, followed by any draft.

        They are valid until the next call. Caches `new_ids`, and may change each sequence's `cache_row`.
        """
        inputs = self._prepare_inputs(sequences, new_ids)
        if self.graphs:
            logits = self._run_graph(self._forward, inputs)
        else:
            ends = inputs[1, :, -1] + 1
            tap = self._combine_hooks(sequences, ends) if self.has_hooks else identity_hook
            logits = self._forward(self.engine.xp.asarray(inputs), ends.max(), tap)
        rows = [sequence.cache_row for sequence in sequences]
        return logits[: len(rows)] if rows == sorted(rows) else logits[self.engine.xp.asarray(rows)]

    def decode_on_device(self, sequences: Sequence[SequenceState], step_count: int) -> Array:
        """Decode `step_count` tokens with one synchronization. Return [steps, 3, B]: token, logprob, logit.

        The `sequences` must be in the order of their KV cache rows. The caller appends the tokens to them.
        """
        assert self.graphs
        inputs = self._prepare_inputs(sequences, [sequence.ids[-1:] for sequence in sequences])
        B, padded_size = len(sequences), inputs.shape[1]
        draw = functools.partial(
            make_sampling_inputs, sequences, self.config, self.engine.vocab_size, padded_size
        )
        sampling_inputs = [draw()] if self.config.is_sampling else []
        results = np.empty((MAX_DEVICE_STEPS, 3, padded_size), np.float32)
        step = self.graphs.get_step(self.engine, "decode", inputs, results, *sampling_inputs)
        step.buffers[0].set(inputs)
        for index in range(step_count):
            if sampling_inputs:  # the host draws the noise while the GPU runs the previous step
                step.buffers[2].set(draw() if index else sampling_inputs[0])
            step.run(self._decode_token)
        results = to_host(step.buffers[1][:step_count])[:, :, :B]
        positions = inputs[1, :B] + np.arange(1, step_count)
        np.put_along_axis(self.cached_ids[:B], positions, results[:-1, 0].T, axis=1)
        return results

    def close(self) -> None:
        """Keep the CUDA graphs for reuse, unless too large. The last step's result must have been read."""
        if self.graphs:
            self.graphs.release(self.engine)

    def count_free_positions(self, sequence: SequenceState) -> int:
        """Return how many inputs can follow `sequence`'s last token before it ends or its window slides."""
        window_length = sequence.length - self._get_window_start(sequence.length)
        remaining_count = sequence.max_new_tokens - len(sequence.ids) - 1
        return min(remaining_count, self.engine.config.n_positions - window_length)

    # What runs on the device. `inputs` is [3, B, T]: the ids, their positions, and an index for each row.

    def _forward(self, inputs: Array, key_count: int | None = None, tap: Tap = identity_hook) -> Array:
        """Return the logits [B, T, V], attending to the first `key_count` cache positions (default: all)."""
        logits = gpt2(self._make_context(inputs, key_count, tap), inputs[0], inputs[1])
        return materialize(logits)[..., : self.engine.vocab_size]

    def _decode_token(self, inputs: Array, results: Array, sampling_inputs: Array = None) -> None:
        """Select each row's next token, and advance `inputs` [3, B, 1] (id, position, step index) in place.

        `results[step index]` receives [3, B]: token, logprob, logit. `sampling_inputs` holds each row's
        options and noise; without it, decoding is greedy.
        """
        assert self.kernels
        self.kernels.select_tokens(
            results, self._forward(inputs)[:, 0], sampling_inputs=sampling_inputs, state=inputs
        )

    def _prefill_padded(self, inputs: Array) -> Array:
        """Cache right-padded prompts, and return the logits [B, V] that follow each.

        `inputs` is [3, B, T]: ids, positions, and the flat index in [B * T] of the row's last token.
        """
        ctx = self._make_context(inputs, None, identity_hook)
        hidden = materialize(transformer(ctx, inputs[0], inputs[1]))
        last_hidden = hidden.reshape(-1, hidden.shape[-1])[inputs[2, :, 0]]
        return self.engine.compute_logits(last_hidden)[:, : self.engine.vocab_size]

    def _make_context(self, inputs: Array, key_count: int | None, tap: Tap) -> ForwardContext:
        """Return the context for `inputs` (ids, positions, ...), with the cache cut to `key_count` keys."""
        engine, kv = self.engine, self.cache.kv[:, :, : inputs.shape[1], :, :key_count]
        cache = engine.kernels.attention.wrap_cache(kv) if engine.kernels else Cache(kv, None)
        return ForwardContext(engine.params, engine.config, engine.ops, tap, inputs[1], cache)

    def _run_graph(self, function: Callable[[Array], Array], inputs: Array) -> Array:
        """Return `function(inputs)`, by replaying the graph for this function and this shape."""
        assert self.graphs
        step = self.graphs.get_step(self.engine, function.__name__, inputs)
        step.buffers[0].set(inputs)
        return step.run(function)

    def _prefill_pack(self, pack: Pack, first_row: int) -> Array:
        """Cache the sequences of `pack` in consecutive rows, and return the pack's hidden states."""
        rows = enumerate(pack.indices, first_row)
        mappings = [np.broadcast_arrays(row, np.arange(len(indices)), indices) for row, indices in rows]
        slot_mapping = self.engine.xp.asarray(np.concatenate(mappings, axis=1))
        cache = _PrefillCache(self.cache.kv, None, slot_mapping, self.kernels)
        return self.engine.compute_hidden(pack, cache)

    # Hooks

    def _make_hooks(self, patch: Hooks, sequences: Sequence[SequenceState]) -> list[Hooks]:
        """Return each sequence's hooks, which apply `patch` and then record its trace."""
        return [patch.then(make_recording_hooks(self.traced_names, s.store_activation)) for s in sequences]

    def _combine_hooks(self, sequences: Sequence[SequenceState], lengths: Array) -> Hooks:
        """Return hooks for a decode batch, which call each sequence's hooks on its row, up to its length."""

        def get_indices(name: str) -> list[object]:
            return [np.s_[row, ..., :end] if has_key_axis(name) else row for row, end in enumerate(lengths)]

        by_row = sorted(sequences, key=lambda sequence: sequence.cache_row)
        return combine_sequence_hooks(self._make_hooks(self.decode_patch, by_row), get_indices)

    # Managing the cache

    def _prepare_inputs(self, sequences: Sequence[SequenceState], new_ids: Sequence[list[int]]) -> Array:
        """Assign KV cache rows and slide the windows for `new_ids`, the next input ids of each sequence.

        Return a host array [3, padded B, T], in cache row order: the ids, their positions, and zeros.
        """
        self._assign_rows(sequences)
        B, T = len(new_ids), len(new_ids[0])
        inputs = np.zeros((3, self.graphs.pad_batch_size(B) if self.graphs else B, T), int)
        self.cached_ids[B : inputs.shape[1]] = -1  # the padding overwrites these rows
        for sequence, ids in zip(sequences, new_ids, strict=True):
            row, start = sequence.cache_row, self._slide_window(sequence)
            inputs[:2, row] = ids, range(start, start + T)
            self.cached_ids[row, start : start + T] = ids
            self.cached_ids[row, start + T :] = -1
        return inputs

    def _get_window_start(self, length: int) -> int:
        """Return how many tokens of a sequence of `length` have slid out of the context."""
        return max(0, math.ceil((length - self.engine.config.n_positions) / self.stride)) * self.stride

    def _slide_window(self, sequence: SequenceState) -> int:
        """Return the position of the last token. If the context is full, first recompute a shorter window."""
        row, position = sequence.cache_row, sequence.length - 1 - self._get_window_start(sequence.length)
        context_length = self.engine.config.n_positions
        if sequence.length > context_length and 0 < position == context_length - self.stride:
            window = self.cached_ids[row, self.stride :].copy()
            (pack,) = self.engine.make_packs([window], [self.decode_patch])
            self._prefill_pack(pack, row)
            self.cached_ids[row, :position] = window
        return position

    def _assign_rows(self, sequences: Sequence[SequenceState]) -> None:
        """Set each `cache_row` to a distinct row below `len(sequences)`, copying the KV cache as needed.

        On entry, beams that were forked from one parent have the same row.
        """
        unclaimed = {sequence.cache_row for sequence in sequences} & set(range(len(sequences)))
        free_rows = iter(sorted(set(range(len(sequences))) - unclaimed))
        for sequence in sequences:
            if (source := sequence.cache_row) in unclaimed:
                unclaimed.remove(source)
                continue
            sequence.cache_row = target = next(free_rows)
            end = sequence.length - 1 - self._get_window_start(sequence.length - 1)
            shared_count = get_common_prefix_length(self.cached_ids[target], self.cached_ids[source, :end])
            start = 0 if self.has_hooks else shared_count  # under hooks, equal tokens may have different keys
            self.cache.kv[:, :, target, :, start:end] = self.cache.kv[:, :, source, :, start:end]
            self.cached_ids[target, :end] = self.cached_ids[source, :end]


def _pad_prompts(prompts: Sequence[list[int]], shape: tuple[int, int]) -> Array:
    """Return [3, *shape]: right-padded ids, their positions, and the flat index of each row's last token.

    Decoding overwrites the padding's keys before it reads them.
    """
    inputs = np.zeros((3, *shape), int)
    inputs[1] = np.arange(shape[1])
    for row, prompt in enumerate(prompts):
        inputs[0, row, : len(prompt)] = prompt
        inputs[2, row] = row * shape[1] + len(prompt) - 1
    return inputs
