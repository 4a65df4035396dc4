"""A model bound to the optimized ops of its device.

It runs packs (see packing.py): sequences concatenated along the token axis, with no padding.
A hook reads or replaces a named activation. The head is the final projection to logits.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from npgpt2.config import Config, get_possible_shapes
from npgpt2.core import Array, Params
from npgpt2.core.cache import Cache
from npgpt2.core.context import ForwardContext, Ops
from npgpt2.core.model import head, transformer
from npgpt2.errors import InputError
from npgpt2.kernels import get_optimized_ops, threads
from npgpt2.kernels.cuda import get_model_kernels
from npgpt2.packing import Pack, pack_sequences, to_index
from npgpt2.runtime import memory
from npgpt2.runtime.devices import get_array_module, get_free_memory, is_on_host
from npgpt2.runtime.hooks import Hooks, materialize

if TYPE_CHECKING:
    from npgpt2.kernels.cuda.fused import Kernels


@dataclass(frozen=True)
class Engine:
    """Runs the model on packs of sequences. Each `Model` method creates an engine for the current weights."""

    params: Params
    config: Config
    vocab_size: int  # rows of the head that are tokens; the rest are padding

    @property
    def xp(self) -> Array:
        """The array module of the weights: NumPy on the host, CuPy on a GPU."""
        return get_array_module(self.params["wte.weight"])

    @property
    def is_on_host(self) -> bool:
        return is_on_host(self.params["wte.weight"])

    @functools.cached_property
    def kernels(self) -> "Kernels | None":
        """The CUDA kernels, if they support this model."""
        return get_model_kernels(self.params, self.config)

    @property
    def ops(self) -> Ops:
        return self.kernels.ops if self.kernels else get_optimized_ops(self.params)

    @property
    def activation_itemsize(self) -> int:
        """The size in bytes of an activation's element."""
        return max(4, int(self.params["wte.weight"].itemsize))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.params.values())

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.config.n_layer * self.config.n_embd * int(self.params["wte.weight"].itemsize)

    def get_max_count_on_gpu(self, max_count: int, item_bytes: int) -> int:
        """Return how many items fit in half of the GPU's free memory, clamped to [1, `max_count`]."""
        return max(1, min(max_count, get_free_memory() // (2 * item_bytes)))

    def check_host_memory(self, description: str, element_count: int) -> None:
        """Raise if the host lacks memory for `element_count` elements. A GPU raises on allocation."""
        if self.is_on_host:
            memory.check_available_memory(description, element_count * self.params["wte.weight"].itemsize)

    def make_cache(self, batch_size: int, max_seq_len: int) -> Cache:
        """Return an empty KV cache."""
        if not self.is_on_host:
            return Cache.empty(self.params, self.config, batch_size, max_seq_len)
        shape = Cache.get_shape(self.config, batch_size, max_seq_len)
        self.check_host_memory("the cache's keys and values", math.prod(shape))
        kv = memory.empty(shape, self.params["wte.weight"].dtype)
        # An empty position gets a weight of 0, but 0 times NaN is NaN.
        threads.parallel_map(lambda layer: layer.fill(0), kv)
        return Cache(kv, self.xp.zeros(batch_size, int))

    def make_packs(self, sequences: Iterable[Array], hooks: Sequence[Hooks] = ()) -> Iterator[Pack]:
        """Yield `sequences`, in order, in packs just long enough for matmuls to run at full speed.

        `hooks` is empty, or has one entry for each sequence.
        """
        if self.is_on_host:
            return pack_sequences(sequences, 2048, hooks)
        # A block's peak activation memory per token. A pack may grow to twice `size`.
        token_bytes = (8 * self.config.n_embd + 2 * self.config.intermediate_size) * self.activation_itemsize
        size = self.get_max_count_on_gpu(16384, 2 * token_bytes)
        return pack_sequences(sequences, size, hooks)

    def compute_hidden(
        self, pack: Pack, cache: Cache | None = None, pack_hooks: Hooks | None = None
    ) -> Array:
        """Run the transformer on `pack`, and return the final hidden states, [pack.size, n_embd].

        The keys and values are written to `cache`. `pack_hooks` run on the whole pack, after `pack.hooks`.
        """
        ids, positions = self.xp.asarray(np.stack([np.concatenate(pack.ids), np.concatenate(pack.positions)]))
        packed_kernel, query_counts = None, list(map(len, pack.ids))
        if self.kernels:
            packed_kernel = self.kernels.attention.make_packed_attention(pack.indices, query_counts)
        ops = replace(self.ops, attention=pack.wrap_attention(self.ops.attention, self.xp, packed_kernel))
        hooks = pack.hooks.then(pack_hooks or {})
        ctx = ForwardContext(self.params, self.config, ops, hooks, positions, cache)
        return materialize(transformer(ctx, ids, positions))

    def compute_logits(self, hidden: Array) -> Array:
        """Return the logits of the final hidden states [N, n_embd], including any vocabulary padding."""
        return materialize(head(ForwardContext(self.params, self.config, self.ops), hidden))

    def iterate_hooked_logits(self, pack: Pack, hidden: Array) -> Iterator[Array]:
        """Yield the logits of each sequence in `pack`, after its hooks. `pack` must have been given hooks."""
        logits = self.compute_logits(hidden)
        for hooks, indices in zip(pack.sequence_hooks, pack.indices, strict=True):
            yield hooks("logits", logits[to_index(indices, self.xp)])

    def compute_last_logits(self, pack: Pack, hidden: Array) -> Array:
        """Return the logits at the last position of each sequence, [sequences, vocab_size]."""
        if "logits" in pack.hooks:
            all_logits = self.iterate_hooked_logits(pack, hidden)
            return self.xp.stack([logits[-1, : self.vocab_size].copy() for logits in all_logits])
        last_indices = [indices[-1] for indices in pack.indices]
        last_hidden = hidden[-1:] if len(last_indices) == 1 else hidden[self.xp.asarray(last_indices)]
        return self.compute_logits(last_hidden)[:, : self.vocab_size]


def check_params(params: Params, config: Config) -> None:
    """Validate a weight dict that the user may have edited. Biases and an untied head are optional."""
    for name, shape in get_possible_shapes(config).items():
        weight = params.get(name)
        if weight is None and (name.endswith(".bias") or name == "lm_head.weight"):
            continue
        if not isinstance(weight, get_array_module(weight).ndarray) or weight.shape != shape:
            actual = f"{type(weight).__name__} of shape {getattr(weight, 'shape', None)}"
            raise InputError(f"params[{name!r}] must be a NumPy or CuPy array of shape {shape}, got {actual}")
    if "lm_head.bias" in params:
        raise InputError("params has 'lm_head.bias', but GPT-2's head has no bias: patch the logits instead")
