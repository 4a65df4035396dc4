"""Run sequences of different lengths in one forward pass, as a pack: concatenated along the token axis.

There is no padding, and a prefix that neighboring sequences share is computed once.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from npgpt2.core import Array
from npgpt2.core.context import LayerHook
from npgpt2.runtime.devices import is_on_host
from npgpt2.runtime.hooks import Hooks, combine_sequence_hooks, reads_attention_pattern

Attend: TypeAlias = Callable[..., Array]

MIN_UNBATCHED_LENGTH = 256  # from this length on, copying a sequence into a batch costs more than it gains
MIN_SHARED_FRACTION = 1 / 256  # of a sequence: a shorter prefix, such as a BOS token, is not shared


def to_index(indices: Array, xp: Array) -> slice | Array:
    """Return the increasing `indices` as a slice if consecutive (to avoid a copy), or as an `xp` array."""
    is_consecutive = indices[-1] - indices[0] == len(indices) - 1
    return slice(indices[0], indices[-1] + 1) if is_consecutive else xp.asarray(indices)


def get_common_prefix_length(a: Array, b: Array) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(a), len(b))
    (differences,) = np.not_equal(a[:length], b[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


@dataclass
class Pack:
    """Sequences that are concatenated along the token axis."""

    ids: list[Array] = field(default_factory=list)  # for each sequence, the ids that it does not share
    positions: list[Array] = field(default_factory=list)  # of those ids
    indices: list[Array] = field(default_factory=list)  # for each sequence, its tokens' indices in the pack
    sequence_hooks: list[Hooks] = field(default_factory=list)  # one for each sequence, or none
    size: int = 0

    def add(self, sequence: Array, shared: int) -> None:
        """Append `sequence`, whose first `shared` tokens are those of the previous one."""
        new_indices = np.arange(self.size, self.size + len(sequence) - shared)
        self.ids.append(sequence[shared:])
        indices = np.concatenate([self.indices[-1][:shared], new_indices]) if shared else new_indices
        self.indices.append(indices)
        self.positions.append(np.arange(shared, len(sequence)))
        self.size += len(new_indices)

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each sequence's slice of the pack, if they share nothing."""
        return [slice(indices[0], indices[-1] + 1) for indices in self.indices]

    @functools.cached_property
    def hooks(self) -> Hooks:
        """Hooks for the whole pack, which call each sequence's hooks on its own slice of an activation."""
        if len(self.sequence_hooks) < 2:
            return self.sequence_hooks[0] if self.sequence_hooks else Hooks()
        spans = self.spans  # a closure over self would be a reference cycle
        return combine_sequence_hooks(self.sequence_hooks, lambda _: spans)

    def wrap_attention(self, attend: Attend, xp: Array, packed_kernel: Attend | None = None) -> Attend:
        """Return an attention op for the pack, in which a token attends only within its own sequence.

        The op calls `packed_kernel` on the whole pack if possible, or else `attend` on the sequences.
        """
        if len(self.indices) == 1 and not packed_kernel:
            return attend
        batches = [] if packed_kernel else list(self._iterate_batches(xp))

        def attention(q: Array, k: Array, v: Array, positions: Array, scale: float, tap: LayerHook) -> Array:
            if packed_kernel and not reads_attention_pattern(tap):
                return packed_kernel(q, k, v, scale)
            z = xp.empty(q.shape, q.dtype)
            if reads_attention_pattern(tap):
                for hooks, span in zip(self.sequence_hooks, self.spans, strict=True):
                    layer_hooks = LayerHook(hooks, tap.prefix)
                    z[span] = attend(q[span], k[span], v[span], positions[span], scale, layer_hooks)
                return z
            for queries, keys in batches:
                z[queries] = attend(q[queries], k[keys], v[keys], positions[queries], scale)
            return z

        return attention

    def _iterate_batches(self, xp: Array) -> Iterator[tuple[slice | Array, slice | Array]]:
        """Yield the indices of the queries and of the keys, for each batch of sequences of one shape."""
        by_shape = defaultdict(list)
        for ids, indices in zip(self.ids, self.indices, strict=True):
            if len(ids) >= MIN_UNBATCHED_LENGTH:
                yield to_index(indices[-len(ids) :], xp), to_index(indices, xp)
            elif len(ids):
                by_shape[len(ids), len(indices)].append(indices)
        for (query_count, length), members in by_shape.items():
            step = max(1, self.size // length)  # gathering copies a shared prefix for each member
            for start in range(0, len(members), step):
                keys = xp.asarray(np.stack(members[start : start + step]))
                yield keys[:, -query_count:], keys

    def unpack(self, x: Array) -> list[Array]:
        """Return each sequence's rows of x. On a GPU they are views of one array, which saves launches."""
        if is_on_host(x):
            return [x[indices] for indices in self.indices]
        all_indices = np.concatenate(self.indices)
        gathered = x if len(all_indices) == self.size else x[np.asarray(all_indices, like=x)]
        ends = itertools.accumulate(map(len, self.indices))
        return [gathered[end - len(indices) : end] for indices, end in zip(self.indices, ends, strict=True)]


def pack_sequences(sequences: Iterable[Array], size: int, hooks: Sequence[Hooks] = ()) -> Iterator[Pack]:
    """Yield the sequences, in order, in packs of up to `size` tokens, or twice that if they share a prefix.

    A longer sequence is not split. `hooks` is empty, or has an entry for each sequence. A hook may treat each
    sequence differently, so any hook before the logits disables prefix sharing.
    """
    pack, previous, has_hooks = Pack(), np.empty(0, int), any(hooks)
    can_share = not has_hooks or hooks[0].keys() == {"logits"}
    for index, sequence in enumerate(map(np.asarray, sequences)):
        shared = get_common_prefix_length(previous, sequence) if can_share else 0
        if shared < MIN_SHARED_FRACTION * len(sequence):
            shared = 0
        max_size = 2 * size if shared > 4 else size
        if pack.size and (pack.size + len(sequence) - shared > max_size or len(pack.indices) >= size):
            yield pack
            pack, shared = Pack(), 0
        pack.add(sequence, shared)
        if has_hooks:
            pack.sequence_hooks.append(hooks[index])
        previous = sequence
    if pack.size:
        yield pack
