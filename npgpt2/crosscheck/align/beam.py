"""Match a port's tensors to the forward pass, by a beam search for the highest-scoring assignment.

A port is the GPT-2 implementation under test, and its dump holds the tensors that it saved. A node is one
activation of the reference model. A candidate is a dumped tensor read in one axis order. An assignment maps
node names to candidates. K is the beam width, N the candidate count, and T the sequence length.

A candidate scores by being near the tensor that the reference computes at a node. Matching it can also bring
later candidates near, which is how the search continues through a bug: the wrong tensor is far from the
reference, but the port's next tensor follows from it exactly. A false match moves the later ones away.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.align.layouts import LayoutCandidate, fits_node
from npgpt2.crosscheck.compare import MASKED_REFERENCE_SCORE
from npgpt2.crosscheck.dump import MASKED_SCORE, Dump
from npgpt2.crosscheck.graph import Node, Phase
from npgpt2.crosscheck.reference import Interpreter, ModelVariant

BEAM_WIDTH, NARROW_BEAM_WIDTH = 32, 4
NEAR_DISTANCE = 0.1  # relative; beyond the rounding of any precision
SAMPLED_CHANNELS = 64  # of each position

# A candidate at relative distance d scores -log(d). These terms are added to that.
MATCH_PRIOR = -1.0
RARE_NODE_PRIORS = {"resid_mid": -0.7, "resid_pre": -0.1}
NEXT_IN_ORDER_PRIOR, OUT_OF_ORDER_PRIOR = 0.6, -0.2
UNUSUAL_LAYOUT_PRIOR = -2.0  # if the tensor's shape also allows a more common layout
# A tensor is matched a second time only if it scores EXACT_SCORE, or is the input of an op that is skipped.
EXACT_SCORE, REUSE_SCORE = 12.0, 0.2


class _Pool(NamedTuple):
    """The N candidates for a node."""

    candidates: list[LayoutCandidate]
    features: Array  # [N, T, channels]
    groups: Array  # [N]: candidates with equal values share a group
    ranks: Array  # [N]: their order in the dump
    priors: Array  # [N]


def search_forward_pass(
    variant: ModelVariant,
    inputs: Dump,
    named: Mapping[str, Sequence[LayoutCandidate]],
    unnamed: Sequence[LayoutCandidate],
) -> dict[str, LayoutCandidate]:
    """Return the highest-scoring assignment for the reference model `variant` on the token ids of `inputs`.

    Each node in `named` gets one of its listed candidates. Any other node may get one of `unnamed`.
    """
    is_small = variant.config.n_layer * variant.config.n_embd**2 < 2e5
    ids = inputs.ids[:1, : 32 if is_small else 8]
    complete = [c for c in unnamed if c.axes != "TV" or c.array.shape[1] == inputs.seq_len]
    # In a sparse dump, distant candidates can displace the best assignment, so one search excludes them.
    searches = [(NARROW_BEAM_WIDTH, NEAR_DISTANCE)] + ([(BEAM_WIDTH, math.inf)] if unnamed else [])
    beams = []
    for width, max_distance in searches:
        beam = _Beam(variant, Dump(inputs.graph, np.tile(ids, (width, 1))), named, complete, max_distance)
        for _ in beam.run([name for name, node in inputs.graph.items() if node.phase == Phase.FORWARD]):
            pass
        beams.append(beam)
    return max(beams, key=lambda beam: beam.scores[0]).assignments[0]


class _Beam(Interpreter):
    """Beam search as an interpreter: its batch is one short sequence under K assignments, best first."""

    def __init__(
        self,
        variant: ModelVariant,
        inputs: Dump,
        named: Mapping[str, Sequence[LayoutCandidate]],
        unnamed: Sequence[LayoutCandidate],
        max_distance: float,
    ) -> None:
        super().__init__(variant, inputs, np.float32)
        self.unnamed, self.max_distance = unnamed, max_distance
        self.groups: dict[int, int] = {}  # by the id of a candidate
        self.ranks: dict[int, int] = {}  # by group
        tensor_ranks, groups_by_value = dict[int, int](), dict[bytes, int]()
        candidates = [*unnamed, *(candidate for each in named.values() for candidate in each)]
        for candidate in sorted(candidates, key=lambda candidate: candidate.tensor_index):
            group = groups_by_value.setdefault(self._get_fingerprint(candidate), len(groups_by_value))
            self.groups[id(candidate)] = group
            if group not in self.ranks:
                self.ranks[group] = tensor_ranks.setdefault(candidate.tensor_index, len(tensor_ranks))
        self.named_pools = {name: self._build_pool(inputs.graph[name], each) for name, each in named.items()}
        self.unnamed_pools: dict[str, _Pool] = {}
        width = len(inputs.ids)
        self.assignments: list[dict[str, LayoutCandidate]] = [{}] * width
        self.scores: Array = np.where(np.arange(width) == 0, 0, -np.inf)
        self.is_used: Array = np.zeros((width, len(self.ranks)), bool)  # [K, groups]
        self.last_ranks: Array = np.full(width, -1)  # of each assignment's latest match
        self.rows_at_last_op: Array = np.arange(width)

    def visit(self, name: str, x: Array) -> Array:
        """Run the search step for node `name`, computed as `x`, and return the tensor for later ops to use.

        k and v were computed along with q, so their rows are first reordered as the beam has been since.
        """
        if self.dump.graph[name].local_name not in ("attn.k", "attn.v"):
            self.rows_at_last_op = np.arange(len(x))
        return super().visit(name, x[self.rows_at_last_op])

    def substitute(self, node: Node, x: Array) -> Array:
        """Extend each assignment with each candidate for `node`, or with none, and keep the best K.

        Return one row for each kept assignment: the values of its candidate, or else its row of `x`.
        """
        is_named = node.name in self.named_pools
        pool = self.named_pools[node.name] if is_named else self._get_unnamed_pool(node, x)
        if not pool.candidates:
            return x
        gains = self._score_candidates(node, pool, _extract_features(node, x), is_named)
        totals = self.scores[:, None] + np.column_stack([gains, np.full(len(x), -np.inf if is_named else 0)])
        if node.is_stage_boundary:  # the rest depends on this choice alone, so keep its best history
            totals[:, :-1][np.arange(len(x))[:, None] != totals[:, :-1].argmax(axis=0)] = -np.inf
        best = np.argsort(-totals, axis=None, kind="stable")[: len(x)]
        parents, choices = np.unravel_index(best, totals.shape)
        self._reorder_rows(parents)
        self.scores, x = totals.ravel()[best], x[parents]
        for row, choice in enumerate(choices):
            if choice < len(pool.candidates):
                self.assignments[row] = self.assignments[row] | {node.name: pool.candidates[choice]}
                self.is_used[row, pool.groups[choice]], self.last_ranks[row] = True, pool.ranks[choice]
                sample = self._slice_prefix(pool.candidates[choice])
                if sample.size == x[row].size:
                    is_masked = node.local_name == "attn.scores" and ~(x[row] > MASKED_REFERENCE_SCORE)
                    x[row] = np.where(is_masked, x[row], sample.reshape(x[row].shape))
        return x

    def _slice_prefix(self, candidate: LayoutCandidate) -> Array:
        """Return the float32 values of `candidate`'s first sequence, cut to the length that is searched."""
        seq_len = self.dump.seq_len
        if candidate.axes == "HTS":
            return candidate.array[:1, :, :seq_len, :seq_len].astype(np.float32)
        width = self.variant.config.vocab_size if candidate.axes == "TV" else None
        return candidate.array[:1, :seq_len, :width].astype(np.float32)

    def _get_fingerprint(self, candidate: LayoutCandidate) -> bytes:
        """Return the bytes of a sample of `candidate`'s values, as a key for grouping equal candidates."""
        x = self._slice_prefix(candidate)
        step = 1 + x[0, 0].size // 256
        x = np.tril(x) if candidate.axes == "HTS" else x.reshape(x.shape[1], -1)[:, ::step]
        return bytes(x.tobytes())

    def _build_pool(self, node: Node, candidates: Sequence[LayoutCandidate]) -> _Pool:
        """Return the pool of `candidates` with distinct values: the first of equal ones.

        For attention scores and patterns keep the last, which is the masked tensor.
        """
        by_group: dict[int, LayoutCandidate] = {}
        for candidate in candidates:
            group = self.groups[id(candidate)]
            by_group[group] = candidate if node.has_key_axis else by_group.get(group, candidate)
        distinct = list(by_group.values())
        features = [_extract_features(node, self._slice_prefix(candidate)) for candidate in distinct]
        first_layouts = {candidate.tensor_index: candidate.layout for candidate in reversed(candidates)}
        return _Pool(
            distinct,
            np.concatenate(features) if distinct else np.empty(0),
            np.array(list(by_group), int),
            np.array([self.ranks[group] for group in by_group], int),
            UNUSUAL_LAYOUT_PRIOR * np.array([c.layout != first_layouts[c.tensor_index] for c in distinct]),
        )

    def _get_unnamed_pool(self, node: Node, x: Array) -> _Pool:
        """Return the cached pool of candidates not matched by name that fit `node`, whose value is `x`."""
        key = node.local_name if node.has_key_axis or node.name == "pos_embed" else node.axes
        if key not in self.unnamed_pools:
            candidates = [candidate for candidate in self.unnamed if fits_node(candidate, node)]
            if node.name == "pos_embed":  # it does not depend on the ids
                candidates = [c for c in candidates if (c.array[0] == c.array[-1]).all()]
            if node.has_key_axis:
                candidates = [candidate for candidate in candidates if candidate.array.shape[1] == x.shape[1]]
            self.unnamed_pools[key] = self._build_pool(node, candidates)
        return self.unnamed_pools[key]

    def _score_candidates(self, node: Node, pool: _Pool, features: Array, is_named: bool) -> Array:
        """Return the score increment of each assignment for matching each candidate to `node`, [K, N]."""
        if features.shape[1:] != pool.features.shape[1:]:  # another head count
            return np.zeros((len(features), len(pool.candidates))) + pool.priors
        distances = _compute_distances(features, pool.features)
        gains = -np.log(distances) + pool.priors
        if is_named:
            return gains
        gains[distances > self.max_distance] = -np.inf
        gains += MATCH_PRIOR + RARE_NODE_PRIORS.get(node.local_name, 0)
        rank_steps = pool.ranks - self.last_ranks[:, None]
        order_priors = np.where(rank_steps < 0, OUT_OF_ORDER_PRIOR, NEXT_IN_ORDER_PRIOR * (rank_steps <= 1))
        is_used, is_input = self.is_used[:, pool.groups], np.zeros(gains.shape, bool)
        for row, assignment in enumerate(self.assignments):
            for source in filter(assignment.__contains__, node.inputs):
                is_input[row] |= pool.groups == self.groups[id(assignment[source])]
                is_used[row] |= len(node.inputs) == 1 and node.local_name == "resid_pre"  # an identity
        skipped_op_gains = np.where(is_input, np.minimum(gains, 0) - REUSE_SCORE, -np.inf)
        reuse_gains = np.where(gains > EXACT_SCORE, REUSE_SCORE, skipped_op_gains)
        return np.where(is_used, reuse_gains, gains + order_priors)

    def _reorder_rows(self, parents: Array) -> None:
        """Replace the activations and assignment of each beam row i with those of row `parents[i]`."""
        for x in {id(x): x for x in self.locals.values()}.values():
            x[...] = x[parents]  # in place, since the model still holds the block's earlier tensors
        self.assignments = [self.assignments[parent] for parent in parents]
        self.is_used, self.last_ranks = self.is_used[parents], self.last_ranks[parents]
        self.rows_at_last_op = self.rows_at_last_op[parents]


def _extract_features(node: Node, x: Array) -> Array:
    """Return the values by which `x`, a tensor for `node`, is compared with others: [batch, T, channels].

    Channels are subsampled and nearly mean-centered, because a constant offset is often equivalent.
    Attention scores and patterns keep every unmasked element instead, and only scores are centered.
    """
    if node.has_key_axis:
        is_visible = np.tri(x.shape[-1], dtype=bool) & (x > MASKED_SCORE)
        x = np.where(is_visible, x, 0).astype(np.float64)
        if node.local_name == "attn.scores":
            mean = x.sum(axis=-1, keepdims=True) / np.maximum(is_visible.sum(axis=-1, keepdims=True), 1)
            x -= 0.999 * mean * is_visible
        x = x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
    else:
        x = x.reshape(*x.shape[:2], -1)
        x = x[..., :: math.ceil(x.shape[-1] / SAMPLED_CHANNELS)]
        x = np.nan_to_num(x, posinf=0, neginf=0).astype(np.float64)
        x -= 0.999 * x.mean(axis=-1, keepdims=True)
    return np.nan_to_num(x, posinf=0, neginf=0)


def _compute_distances(expected: Array, actual: Array) -> Array:
    """Return the relative L2 distance between each of K `expected` and N `actual` feature arrays, [K, N].

    Each position is normalized by its norm in `expected`. A positive rescaling has distance at most 0.25.
    """
    norms = np.square(expected).sum(axis=-1)
    weights = 1 / (norms + 0.01 * np.median(norms, axis=-1, keepdims=True) + 1e-60)
    expected_norms = (norms * weights) @ actual.any(axis=-1).T  # positions that were NaN do not count
    weights = weights * (norms > 0)
    actual_norms = weights @ np.square(actual).sum(axis=-1).T
    dots = (expected * weights[..., None]).reshape(len(expected), -1) @ actual.reshape(len(actual), -1).T
    euclidean = np.sqrt(np.abs(expected_norms + actual_norms - 2 * dots) / expected_norms)
    sine = np.sqrt(np.abs(1 - np.maximum(dots, 0) ** 2 / (expected_norms * actual_norms + 1e-60)))
    return np.where(expected_norms > 0.5, np.minimum(euclidean, sine + 0.25), 1.25).clip(1e-7)
