"""Containers for a dump: the tensors written by a port, which is another implementation of GPT-2.

A node is a named tensor of the computation graph, such as an activation or a gradient. To be checked, a node
is recomputed from its nearest dumped ancestors. The pattern is the softmax of the attention scores.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.core.ops import softmax
from npgpt2.crosscheck.adamw import KIT_HYPERPARAMETERS, Hyperparameters
from npgpt2.crosscheck.graph import Graph, Phase

MASKED_SCORE = -1e3  # a dumped attention score below this is masked


class DumpTensor(NamedTuple):
    """A tensor under the port's name and in the port's layout."""

    name: str
    array: Array
    is_flat: bool = False  # it comes from a raw file, which has no shape
    label: str = ""  # what reports call it, if not `name`


@dataclass(frozen=True)
class Dump:
    """The inputs of one run, and tensors by node name.

    Activations have a batch axis. Heads may be merged, and logits may cover only the last positions.
    """

    graph: Graph
    ids: Array  # [B, T]
    targets: Array | None = None  # [B, T]; a negative target is ignored
    hyperparameters: Hyperparameters = KIT_HYPERPARAMETERS
    tensors: dict[str, Array] = field(default_factory=dict)  # in the order of the graph
    vocab_padding: int = 0  # columns removed from the logits

    @property
    def seq_len(self) -> int:
        return int(self.ids.shape[1])

    @property
    def logits_start(self) -> int:
        """The position of the first row of the dumped logits, or 0 if there are none."""
        return self.seq_len - int(self.tensors["logits"].shape[1]) if "logits" in self.tensors else 0

    @property
    def has_last_logits_only(self) -> bool:
        return self.logits_start > 0

    def with_tensors(self, tensors: dict[str, Array]) -> "Dump":
        """Return a dump of the same inputs that holds only `tensors`."""
        return replace(self, tensors={name: tensors[name] for name in self.graph if name in tensors})

    def get_names(self, phase: Phase) -> list[str]:
        """Return the names of the dumped nodes of `phase`."""
        return [name for name in self.tensors if self.graph[name].phase == phase]

    def truncate(self, seq_len: int) -> "Dump":
        """Return a dump of the forward pass on the first `seq_len` tokens, or `self` if it has no more.

        Logits that cover only the last positions are dropped.
        """
        if seq_len >= self.seq_len:
            return self
        tensors = {}
        for name in self.get_names(Phase.FORWARD):
            if self.graph[name].has_key_axis:
                tensors[name] = self.tensors[name][..., :seq_len, :seq_len]
            elif name != "logits" or not self.has_last_logits_only:
                tensors[name] = self.tensors[name][:, :seq_len]
        return Dump(self.graph, self.ids[:, :seq_len], tensors=tensors)

    def get_recomputed_nodes(self, name: str) -> list[str]:
        """Return `name` and the nodes between it and its nearest dumped ancestors, which are excluded."""
        if name not in self._recomputed_nodes:
            visited, frontier = {name}, {name}
            while frontier:
                inputs = {source for node in frontier for source in self.graph[node].inputs}
                frontier = inputs - visited - self.tensors.keys()
                visited |= frontier
            self._recomputed_nodes[name] = [node for node in self.graph if node in visited]
        return self._recomputed_nodes[name]

    @functools.cached_property
    def _recomputed_nodes(self) -> dict[str, list[str]]:
        """The cache of `get_recomputed_nodes`."""
        return {}

    def is_recomputed_from(self, name: str, source: str) -> bool:
        """Return whether recomputing `name` reads the dumped tensor `source`."""
        return any(source in self.graph[node].inputs for node in self.get_recomputed_nodes(name))

    def get_tensor_like(self, name: str, expected: Array) -> Array | None:
        """Return tensor `name` shaped like `expected`, or None if it is absent or has another head count.

        In attention tensors, elements that the causal mask makes irrelevant are taken from `expected`.
        """
        x, node = self.tensors.get(name), self.graph[name]
        if x is None:
            return None
        if x.ndim == 3 and expected.ndim == 4:
            x = x.reshape(expected.shape)
        if name == "grad.pos_embed" and len(x) < len(expected):  # summed over the batch
            return expected + (x - expected.sum(axis=0)) / len(expected)
        if x.shape != expected.shape:
            return None
        if not node.has_key_axis or node.local_name == "attn.pattern":
            return x
        is_relevant = np.tri(x.shape[-1], dtype=bool)
        if node.local_name == "attn.scores":
            is_relevant = is_relevant | (x < MASKED_SCORE) | self._find_attended_keys(name)
        return np.where(is_relevant, x, expected)

    def _find_attended_keys(self, name: str) -> Array:
        """Return a boolean mask of the keys that the port attended to, for the dumped scores `name`.

        Return False unless the dumped pattern attends to future keys and is the softmax of those scores.
        """
        scores, pattern = self.tensors[name], self.tensors.get(name.replace("scores", "pattern"))
        if pattern is None or pattern.shape != scores.shape or not np.triu(pattern, 1).any():
            return False
        normalized = pattern / pattern.sum(axis=-1, keepdims=True, dtype=np.float32)  # after truncation
        is_dumped_before_mask = (np.abs(softmax(scores.astype(np.float32)) - normalized) > 0.02).any()
        return False if is_dumped_before_mask else pattern > 1e-6
