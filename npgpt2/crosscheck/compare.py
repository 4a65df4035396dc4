"""Compare each dumped tensor with the reference: its error, and the tolerance that rounding justifies.

A dump holds the input ids and the tensors saved by a port, which is another implementation of GPT-2. A node
describes one named tensor, such as an activation or a gradient. A variant is a model's weights, config and
ops, with any simulated bugs. The reference is a variant that recomputes each node from its dumped ancestors.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.dump import MASKED_SCORE, Dump
from npgpt2.crosscheck.graph import Node, Phase
from npgpt2.crosscheck.reference import Interpreter, ModelVariant
from npgpt2.crosscheck.tolerance import FLOAT32, RoundingModel

TOLERANCE_FACTOR = 4  # times the error of simulated rounding
OUTLIER_FACTOR = 8  # one element's error may be this many times the tolerance
MAX_TOLERANCE = 0.3  # in the forward pass, or zeros could pass
MASKED_REFERENCE_SCORE = -1e9  # a computed attention score below this is masked
AXIS_NAMES = {"B": "sequence", "T": "position", "H": "head", "S": "key", "V": "token"}
AXIS_NAMES |= {"r": "row", "c": "column"}  # of a parameter


@dataclass
class Comparison:
    """The result for one tensor. `error` and `tolerance` are relative to its magnitude."""

    name: str
    error: float
    tolerance: float
    passed: bool
    where: str = ""  # the location of a mismatch
    port_name: str = ""

    # For the diagnosis. They are not fields, so that a DataFrame of comparisons omits them.
    first_mismatch_position = 0
    rounding_rms = 0.0  # the error of simulated rounding
    note = ""  # on differences that do not count as errors


class RelativeError:
    """Measures errors against `expected`, relative to each element's magnitude plus its neighbors' RMS.

    The neighbors are a position's channels, a sequence's attention scores, or a row of a parameter.
    """

    def __init__(self, node: Node, expected: Array) -> None:
        self.node, self.expected = node, np.atleast_1d(expected)
        magnitude = np.abs(self._center_logits(self.expected), dtype=np.float32)
        is_valid = np.isfinite(magnitude)
        if node.has_key_axis:
            is_valid &= expected > MASKED_REFERENCE_SCORE
        self.is_all_valid = bool(is_valid.all())
        magnitude = magnitude if self.is_all_valid else np.where(is_valid, magnitude, 0)
        squares = np.square(magnitude.clip(max=1e15))  # their sum must not overflow

        def compute_rms_over(start_axis: int, end_axis: int) -> Array:
            axes, size = tuple(range(start_axis, end_axis)), math.prod(squares.shape[start_axis:end_axis])
            count = size if self.is_all_valid else is_valid.sum(axes, keepdims=True)
            return np.sqrt(squares.sum(axes, keepdims=True) / np.maximum(count, 1, dtype=np.float32))

        ndim = magnitude.ndim
        neighbors = compute_rms_over(1 if node.has_key_axis else min(2, ndim - 1), ndim)
        if node.phase != Phase.FORWARD:  # a gradient's rows and channels differ greatly, and some are 0
            overall = compute_rms_over(0, ndim) + 1e-15
            channels = compute_rms_over(0, ndim - 1) / overall if ndim > 1 else 0
            neighbors = (neighbors + overall) * np.maximum(channels, 1)
        magnitude += np.maximum(neighbors, 1e-30)
        self.scale = magnitude

    def _center_logits(self, x: Array) -> Array:
        """Subtract each position's mean from `x` if it holds logits: softmax is invariant to that."""
        return x - x.mean(-1, keepdims=True) if self.node.name == "logits" else x

    def measure(self, actual: Array) -> Array:
        """Return the signed errors of `actual` in float32: infinite where only one side is NaN."""
        errors = self._center_logits(np.subtract(actual, self.expected)).astype(np.float32, copy=False)
        errors /= self.scale
        if not self.is_all_valid or not np.isfinite(errors.sum()):
            is_equal = (actual == self.expected) | (np.isnan(actual) & np.isnan(self.expected))
            if self.node.local_name == "attn.scores":  # any two mask values are equivalent
                lower, upper = np.minimum(actual, self.expected), np.maximum(actual, self.expected)
                is_equal |= (lower < MASKED_REFERENCE_SCORE) & (upper < MASKED_SCORE)
            errors = np.where(is_equal, 0, np.where(np.isfinite(errors), errors, np.inf))
        return errors


def compute_rms(x: Array) -> float:
    """Return the root mean square of all elements of `x`."""
    flat = x.ravel()
    return math.sqrt(np.einsum("i,i->", flat, flat) / flat.size)


def _reduce_errors(errors: Array) -> float:
    """Return the RMS of `errors`, or their maximum magnitude divided by OUTLIER_FACTOR if that is larger."""
    return max(compute_rms(errors), float(max(errors.max(), -errors.min())) / OUTLIER_FACTOR)


def get_mismatches(comparisons: dict[str, Comparison]) -> list[str]:
    """Return the names of the `comparisons` that failed."""
    return [name for name, comparison in comparisons.items() if not comparison.passed]


def compare_tensors(
    variant: ModelVariant, dump: Dump, names: Collection[str], equal_nan: bool = False
) -> dict[str, Comparison]:
    """Compare the tensors `names` of `dump` with those that `variant` computes. Return the results by name.

    The reference runs both in float64 and with simulated rounding, and the difference sets the tolerance.
    With `equal_nan`, a NaN passes where the reference is NaN too.
    """
    sample_count = min(max(2**12 // (dump.ids.size * variant.config.n_embd), 1), 8)  # more for small tensors
    is_training = any(dump.graph[name].phase != Phase.FORWARD for name in names)
    roundings = [RoundingModel(variant.precision, seed, is_training) for seed in range(sample_count)]
    exact, noisy = Interpreter(variant, dump), [Interpreter(variant, dump, np.float32, r) for r in roundings]
    results = {}
    for (name, expected), *samples in zip(*(each.run(names) for each in (exact, *noisy)), strict=True):
        node = dump.graph[name]
        metric = RelativeError(node, expected)
        simulated = [
            np.nan_to_num(_measure_errors(dump, metric, x), copy=False, posinf=0) for _, x in samples
        ]
        if node.is_loss:  # one number is too small a sample
            losses = exact.token_losses[name]()
            simulated += [_estimate_loss_error(losses, each.token_losses.pop(name)()) for each in noisy]
        min_error = (FLOAT32 if node.local_name == "step" else variant.precision).storage_error / 2
        tolerance = TOLERANCE_FACTOR * max(*map(_reduce_errors, simulated), min_error)
        if node.phase == Phase.FORWARD:  # whereas a gradient can be all rounding error
            tolerance = min(tolerance, MAX_TOLERANCE)
        actual = dump.get_tensor_like(name, expected)
        if actual is None:
            head_count = dump.tensors[name].shape[1 if node.has_key_axis else 2]
            where = f"it has {head_count} heads, not {variant.config.n_head}"
            results[name] = Comparison(name, math.inf, tolerance, False, where)
            continue
        actual = np.atleast_1d(actual.astype(np.promote_types(actual.dtype, np.float32), copy=False))
        errors = _measure_errors(dump, metric, actual)
        if not equal_nan and not metric.is_all_valid:
            errors[np.isnan(actual) | (actual == np.inf)] = np.inf
        error = max(_reduce_errors(errors), 1e-12)  # never 0, so that it has a logarithm
        results[name] = result = Comparison(name, error, tolerance, error <= tolerance)
        if result.passed:
            result.rounding_rms = max(map(compute_rms, simulated))
            result.note = _describe_logit_differences(actual, expected, tolerance) if name == "logits" else ""
        elif node.is_loss:
            result.where = f"it is {actual[0]:.7g}, not {float(expected):.7g}"
        else:
            result.where, result.first_mismatch_position = _locate_errors(
                dump, node, actual, errors, tolerance
            )
    return results


def _measure_errors(dump: Dump, metric: RelativeError, actual: Array) -> Array:
    """Return the errors of `actual`, with an allowance for updated parameters whose gradient is not dumped.

    AdamW normalizes the gradient, so rounding can flip the update where the gradient is near 0. The largest
    few errors are clipped if such a flip explains them.
    """
    errors, node = metric.measure(actual), metric.node
    max_flips = 1 + errors.size // 1000
    lacks_gradient = node.local_name == "step" and len(dump.get_recomputed_nodes(node.name)) > 1
    if not lacks_gradient or errors.size <= max_flips:
        return errors
    bound = np.partition(np.abs(errors).ravel(), -max_flips - 1)[-max_flips - 1]
    may_be_flipped = np.abs(actual - metric.expected) <= 3 * node.step * dump.hyperparameters.lr
    return np.where(may_be_flipped, errors.clip(-bound, bound), errors)


def _estimate_loss_error(exact: Array, rounded: Array) -> Array:
    """Return samples of the mean loss's relative error, from the per-token losses `exact` and `rounded`."""
    # The tokens share weights, so their errors cancel only in part: the exponent is 0.25, not 0.5.
    return np.nan_to_num((rounded - exact) / exact.mean() / len(exact) ** 0.25, posinf=0, neginf=0)


def _describe_logit_differences(actual: Array, expected: Array, tolerance: float) -> str:
    """Describe any per-position constant offset and any argmax differences, or return an empty string."""
    notes = []
    if np.abs((actual - expected).mean(-1)).max() > OUTLIER_FACTOR * tolerance * compute_rms(expected):
        notes.append("the logits differ by a constant at each position")
    if flips := int((actual.argmax(-1) != expected.argmax(-1)).sum()):
        notes.append(f"the greedy choice flips at {flips} position(s), between tokens tied within rounding")
    return "; ".join(notes)


def _locate_errors(dump: Dump, node: Node, actual: Array, errors: Array, tolerance: float) -> tuple[str, int]:
    """Return a description of where `errors` are too large, and the first position at which they are."""
    axes, errors = "B" + node.axes if node.axes else ("C", "rc")[errors.ndim - 1], np.abs(errors)
    is_wrong = errors > min(OUTLIER_FACTOR * tolerance, errors.max() / 2)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    extent, peak, first_position = [], [], 0
    for index, axis in enumerate(axes):
        word, size = AXIS_NAMES.get(axis, "channel"), errors.shape[index]
        other_axes = tuple(other for other in range(errors.ndim) if other != index)
        offset = dump.seq_len - size if axis == "T" else 0  # for the last positions' logits
        exceeds_rms = axis == "T" and np.square(errors).mean(other_axes) > tolerance**2
        is_hit = is_wrong.any(other_axes) | exceeds_rms
        hits = offset + np.flatnonzero(is_hit)
        first_position = int(hits[0]) if axis == "T" else first_position
        if axis != "B" or size > 1:
            peak.append(f"{word} {offset + worst[index]}")
        if len(hits) < size and len(hits) <= 3:
            extent.append(f"{word} {' and '.join(map(str, hits))}")
        elif len(hits) < size and hits[-1] - hits[0] + 1 == len(hits):
            extent.append(f"{word}s {hits[0]} to {hits[-1]}")
    lead = "worst" if np.isfinite(actual[worst]) else f"{actual[worst]}".replace("nan", "NaN")
    suffix = f"; wrong only in {', '.join(extent)}" if extent else ""
    return f"{lead} at {', '.join(peak)}{suffix}", first_position
