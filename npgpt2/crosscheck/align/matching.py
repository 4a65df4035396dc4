"""Match a port's tensors to nodes: first the forward pass, then the loss, the gradients and the steps.

A port is the GPT-2 implementation under test, and a node is a named tensor of the reference model. A
candidate is a port's tensor read in one layout (axis order). `_match_*` functions add to the alignment.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.align.alignment import Alignment
from npgpt2.crosscheck.align.beam import search_forward_pass
from npgpt2.crosscheck.align.layouts import LayoutCandidate, is_training_name, parse_step
from npgpt2.crosscheck.dump import Dump, DumpTensor
from npgpt2.crosscheck.graph import Phase, get_gradient_name
from npgpt2.crosscheck.reference import Interpreter, ModelVariant

SAMPLE_SIZE = 96  # of each axis, for similarities
MIN_SIMILARITY = 0.5  # the cosine from which wrong logits or a wrong parameter gradient are still matched
MAX_DISTANCE = 0.02  # the relative distance within which a loss or an activation's gradient is matched


class _Similarity(NamedTuple):
    distance: float
    cosine: float
    name: str
    candidate: LayoutCandidate


def align(variant: ModelVariant, inputs: Dump, tensors: Sequence[DumpTensor]) -> Alignment:
    """Match `tensors` to the nodes that `variant` computes from `inputs`, and return the alignment."""
    alignment = Alignment(variant, inputs, tensors)
    _match_forward_pass(alignment)
    if inputs.targets is not None:
        _match_gradients_by_port_name(alignment)
        _match_named_training_tensors(alignment)
        _match_training_tensors_by_value(alignment)
    return alignment


def _match_forward_pass(alignment: Alignment) -> None:
    """Add the matches of the named activations, and of the others that the beam search finds."""
    names = (name for name in alignment.named if alignment.inputs.graph[name].phase == Phase.FORWARD)
    named = {name: alignment.get_named_candidates(name) for name in names}
    if "logits" in named and named["logits"][0].array.shape[1] < alignment.inputs.seq_len:
        alignment.matches["logits"] = named.pop("logits")[0]  # the search runs only the first positions
    indices = (index for index in alignment.unnamed if not is_training_name(alignment.tensors[index].name))
    unnamed = [candidate for index in indices for candidate in alignment.unnamed[index]]
    if unnamed or any(len(candidates) > 1 for candidates in named.values()):
        alignment.matches |= search_forward_pass(alignment.variant, alignment.inputs, named, unnamed)
    else:
        alignment.matches |= {name: candidates[0] for name, candidates in named.items()}
    if "logits" in alignment.matches:
        return
    # Wrong logits are still the logits, if they resemble the reference or their shape fits nothing else.
    used = {match.tensor_index for match in alignment.matches.values()}
    candidates = [c for c in unnamed if c.axes == "TV" and c.tensor_index not in used]
    for _, cosine, _, candidate in _measure_similarities(alignment, {"logits": candidates}):
        if cosine > MIN_SIMILARITY or alignment.has_only_logit_shape(candidate.tensor_index):
            alignment.matches["logits"] = candidate
            return


def _match_gradients_by_port_name(alignment: Alignment) -> None:
    """If the port's X is matched to a node, match its grad.X to that node's gradient."""
    by_name = {alignment.tensors[index].name: candidates for index, candidates in alignment.unnamed.items()}
    for name, match in list(alignment.matches.items()):
        for candidate in by_name.get(get_gradient_name(alignment.tensors[match.tensor_index].name), []):
            is_same_layout = (candidate.layout, candidate.qkv_part) == (match.layout, match.qkv_part)
            if is_same_layout and get_gradient_name(name) not in alignment.named:
                alignment.matches.setdefault(get_gradient_name(name), candidate)


def _match_named_training_tensors(alignment: Alignment) -> None:
    """Match the losses, gradients and updated weights that have a node's name, each in its best layout."""
    matches = alignment.matches
    named = {name: alignment.get_named_candidates(name) for name in alignment.named if name not in matches}
    matches |= {name: candidates[0] for name, candidates in named.items() if len(candidates) == 1}
    ambiguous = {name: candidates for name, candidates in named.items() if len(candidates) > 1}
    for similarity in sorted(_measure_similarities(alignment, ambiguous), key=lambda each: -each.cosine):
        if similarity.cosine > MIN_SIMILARITY:
            matches.setdefault(similarity.name, similarity.candidate)
    matrices = [name for name in named if ".c_" in name and name.endswith(".weight")]
    layout_counts = Counter(matches[name].layout for name in matrices if name in matches)
    for name, candidates in ambiguous.items():
        most_common = max(candidates, key=lambda candidate: layout_counts[candidate.layout])
        matches.setdefault(name, most_common if name in matrices else candidates[0])


def _match_training_tensors_by_value(alignment: Alignment) -> None:
    """Match the remaining tensors to the losses, gradients and updated weights that they resemble most."""
    graph = alignment.inputs.graph
    steps = {
        index: parse_step(alignment.tensors[index].name)
        for index, equal_nodes in alignment.find_unused_tensors().items()
        if all(graph[name].phase != Phase.FORWARD for name in equal_nodes)
    }
    candidates = {
        name: [c for i in steps if steps[i] == node.step for c in alignment.get_candidates(node, i)]
        for name, node in graph.items()
        if node.phase != Phase.FORWARD and name not in alignment.matches
    }
    used = set()
    for distance, cosine, name, candidate in _measure_similarities(alignment, candidates):
        is_near = distance < MAX_DISTANCE or (graph[name].parameter and cosine > MIN_SIMILARITY)
        part = candidate.tensor_index, candidate.qkv_part
        if is_near and name not in alignment.matches and part not in used:
            alignment.matches[name] = candidate
            used.add(part)


def _measure_similarities(
    alignment: Alignment, options: Mapping[str, list[LayoutCandidate]]
) -> list[_Similarity]:
    """Compare each node of `options` with each of its candidates, and return the nearest first."""
    interpreter, similarities = Interpreter(alignment.variant, alignment.to_dump(), np.float32), []
    for name, reference in interpreter.run([name for name in options if options[name]]):
        node = alignment.inputs.graph[name]
        for candidate in options[name]:
            expected, actual = reference, candidate.array
            if name == "logits":
                expected, actual = expected[:, -actual.shape[1] :], actual[..., : expected.shape[-1]]
                expected, actual = (x - x.mean(axis=-1, keepdims=True) for x in (expected, actual))
            elif node.has_key_axis:
                expected, actual = np.tril(expected), np.tril(actual)
            elif node.axes and len(actual) < len(expected):
                expected = expected.sum(axis=0, keepdims=True)
            if expected.size == actual.size:
                a, b = _sample_corner(expected), _sample_corner(actual.reshape(expected.shape))
                norm_a, norm_b = np.linalg.norm(a) + 1e-100, np.linalg.norm(b) + 1e-100
                distance, cosine = float(np.linalg.norm(a - b) / norm_a), float(a @ b / norm_a / norm_b)
                similarities.append(_Similarity(distance, cosine, name, candidate))
    return sorted(similarities, key=lambda similarity: similarity.distance)


def _sample_corner(x: Array) -> Array:
    """Return the first SAMPLE_SIZE indices of each axis of `x`, flat in float64, with NaN and inf as 0."""
    corner = x[(slice(SAMPLE_SIZE),) * x.ndim].astype(np.float64)
    return np.nan_to_num(corner, posinf=0, neginf=0).ravel()
