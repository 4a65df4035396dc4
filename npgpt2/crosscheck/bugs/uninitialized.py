"""Detect a matrix that still holds its random initial values: an untied head, or one that was not loaded.

A dump holds the tensors written by the GPT-2 implementation under test. The reference, run as a `variant`
(weights, config and ops), computes their expected values. It cannot reproduce unknown random weights, so
those are detected from the statistics of the output.
"""

import math

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.reference import Interpreter, ModelVariant
from npgpt2.crosscheck.rewrites import Bug

UNTIED_HEAD = Bug(
    "head not tied",
    "logits",
    "The head is not tied: it multiplies by some other matrix, where GPT-2 uses wte again.",
)

MIN_TOKENS, MAX_TOKENS, MAX_CHANNELS = 6, 64, 4096  # limits on the sample that `detect_random_matrix` tests


def detect_random_matrix(variant: ModelVariant, dump: Dump, name: str) -> Bug | None:
    """Return a bug if the activation `name` of `dump` comes from an untied head or an unloaded matrix."""
    node, dump = dump.graph[name], dump.truncate(MAX_TOKENS)
    if node.op not in ("linear", "lookup") or not dump.tensors.keys() >= {name, *node.inputs}:
        return None
    [(_, reference)] = Interpreter(variant, dump).run([name])
    dumped = dump.tensors[name]
    actual, expected = (_center_tokens(x)[:, :MAX_CHANNELS] for x in (dumped, reference))
    inputs = _center_tokens(dump.tensors[node.inputs[0]]) if node.inputs else None
    if len(actual) < MIN_TOKENS or actual.shape != expected.shape:
        return None
    residual = actual - (actual * expected).sum() / (expected * expected).sum() * expected  # of a linear fit
    if name == "logits" and "lm_head.weight" not in variant.params:
        is_dense = np.median(np.abs(residual)) > max(0.01 * np.median(np.abs(actual)), 0.45 * residual.std())
        if not (is_dense and _correlate_gram_matrices(residual, inputs) > 0.7):
            return None
        if _is_elementwise_function(dumped, reference) or _is_permuted(reference, actual, residual):
            return None
        return UNTIED_HEAD
    if not residual.std() > 0.95 * actual.std() or _is_within_factor(actual.std(), expected.std(), 1.25):
        return None
    std, default_std = actual.std(), 1.0  # as for torch's Embedding
    if inputs is not None:
        if _correlate_gram_matrices(actual, inputs) < min(5 / len(actual), 0.7):
            return None
        std /= math.sqrt(np.square(inputs).sum(axis=1).mean())
        default_std = (3 * inputs.shape[1]) ** -0.5  # as for torch's Linear
    gpt2_std = variant.config.initializer_range
    initial_stds = gpt2_std, gpt2_std / math.sqrt(2 * variant.config.n_layer), default_std
    if not any(_is_within_factor(std, initial, 1.15) for initial in initial_stds):
        return None
    matrix = f"{node.module}.weight"
    message = f"{matrix} was never loaded: it acts like random values with standard deviation {std:.2g}."
    return Bug("never loaded", node.local_name, message, subject=matrix, resembles_false_match=True)


def _center_tokens(x: Array) -> Array:
    """Return `x[0]` as [tokens, channels], minus its mean over the tokens, which removes any bias."""
    rows = x[0].reshape(x.shape[1], -1).astype(np.float64)
    return rows - rows.mean(axis=0)


def _correlate_gram_matrices(outputs: Array, inputs: Array) -> float:
    """Return the correlation of the tokens' inner products, which a random projection roughly preserves."""
    pairs = np.triu_indices(len(inputs), 1)
    return float(np.corrcoef((outputs @ outputs.T)[pairs], (inputs @ inputs.T)[pairs])[0, 1])


def _is_elementwise_function(actual: Array, expected: Array) -> bool:
    """Return whether `actual` is roughly an elementwise function of `expected`, or has a constant channel."""
    actual, expected = (x[0, :, :MAX_CHANNELS].astype(np.float64) for x in (actual, expected))
    steps = np.diff(actual.ravel()[np.argsort(expected, axis=None)])
    return not np.ptp(actual, axis=0).all() or np.median(np.abs(steps)) < 0.02 * actual.std()


def _is_permuted(expected: Array, *candidates: Array) -> bool:
    """Return whether the columns of one of `candidates` are scaled columns of `expected`, in any order.

    `expected` is [batch, tokens, channels]. Each candidate is already centered, as by `_center_tokens`.
    """
    columns = _normalize_columns(_center_tokens(expected))
    similarities = (np.abs(columns.T @ _normalize_columns(x[:, :64])) for x in candidates)
    return any(np.median(each.max(axis=0)) > 0.999 for each in similarities)


def _normalize_columns(x: Array) -> Array:
    return x / np.linalg.norm(x, axis=0).clip(1e-30)


def _is_within_factor(a: float, b: float, factor: float) -> bool:
    return bool(b / factor < a < b * factor)
