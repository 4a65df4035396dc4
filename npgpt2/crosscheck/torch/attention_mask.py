"""Test how a torch module applies an attention mask to a padded batch.

A `FeatureTester` calls the module and compares its output with the reference, a NumPy GPT-2 with the same
weights. A hypothesis is a tuple of known bugs that would explain a mismatch. `is_real`, [B, T], is False for
padding. An encoding is a convention for a mask's values, such as 1 for real tokens and 0 for padding.
"""

import itertools
from collections.abc import Callable

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.padding import (
    CAUSAL,
    DIAGONAL,
    INDICES,
    SEQ_LEN,
    list_padding_bugs,
    set_allowed_keys,
    set_positions,
)
from npgpt2.crosscheck.rewrites import Bug, Hypothesis
from npgpt2.crosscheck.torch.calling import ModuleCallError
from npgpt2.crosscheck.torch.features import (
    FeatureResult,
    FeatureTester,
    ObservedOutput,
    UnknownConventionError,
)

PADDING = np.array([[3, 0], [0, 2], [1, 0], [2, 1]])  # of each row, on the left and on the right
STANDARD, INVERTED = "1 for real tokens", "True for padding"


def check_attention_mask(
    tester: FeatureTester, infer: Callable[..., ObservedOutput] | None = None, prefill_length: int = 0
) -> FeatureResult:
    """Compare the module's output for the real tokens of a padded batch with the reference.

    `infer` replaces `tester.infer` with a loop that decodes the tokens after `prefill_length` one by one.
    """
    caller = tester.trial.caller
    name, takes_positions = caller.get_names("mask")[0], bool(caller.get_names("position_ids"))
    batch_size = 4 if tester.variant.config.n_head == 3 else 3  # so that no mask broadcasts over the heads
    left, right = PADDING[:batch_size].T[..., None]
    is_real = (left <= INDICES) & (SEQ_LEN - right > INDICES)
    real_positions = np.maximum(is_real.cumsum(axis=1) - 1, 0)
    counts = {"real tokens": real_positions} | ({} if takes_positions else {"padding too": INDICES})
    shape, observations = _run_mask_encodings(tester, infer or tester.infer, is_real, real_positions)
    is_standard = name == "attention_mask" and shape == "[B, T]" and STANDARD in observations

    correct, comparisons = set_allowed_keys(CAUSAL & is_real[:, None]), []
    for (encoding, observation), counted in itertools.product(observations.items(), counts):
        comparisons.append(tester.compare(observation, correct, set_positions(counts[counted])))
        note = f"It takes {name} as {shape}, with {encoding}. Its positions count {counted}."
        if comparisons[-1].passed and is_standard and encoding == INVERTED:
            message = f"{name} is inverted: 1 marks a real token, and 0 padding, as in transformers."
            return FeatureResult(comparisons[0], note, [(Bug("padding mask inverted", "", message),)])
        if comparisons[-1].passed:
            return FeatureResult(comparisons[-1], note)

    note = f"It is wrong for {len(is_real)} sequences with unequal left and right padding."
    # A mask of another name may be meant for the loss, or for cached keys alone, and then has no effect here.
    is_for_attention = "att" in name and (is_standard or not caller.get_names("cache"))
    must_apply = is_for_attention or "pad" in name or prefill_length > 0
    bugs = list(list_padding_bugs(is_real, real_positions, takes_positions, prefill_length))
    hypotheses = [(bug,) for bug in bugs if must_apply or bug.name != "padding mask ignored"]
    for observation in observations.values():
        if explanations := tester.diagnose(observation, hypotheses) or _explain_nan(observation, is_real):
            return FeatureResult(comparisons[0], note, explanations)
    if not is_standard:
        raise UnknownConventionError(f"no known encoding of {name} hides padding")
    return FeatureResult(comparisons[0], note)


def _run_mask_encodings(
    tester: FeatureTester, infer: Callable[..., ObservedOutput], is_real: Array, positions: Array
) -> tuple[str, dict[str, ObservedOutput]]:
    """Return the first mask shape that the module accepts, and its output for each accepted encoding."""
    caller, ids, observations, errors = tester.trial.caller, tester.sample_ids(len(is_real)), {}, []
    if caller.input_layout != "BT":
        raise UnknownConventionError("its ids are not [B, T]")
    full = (CAUSAL & is_real[:, None]) | DIAGONAL
    for shape, array in {"[B, T]": is_real, "[B, 1, T, T]": full[:, None]}.items():
        mask = caller.to_tensor(array)
        encodings = {STANDARD: mask, "True for real tokens": mask == 1, INVERTED: mask == 0}
        encodings["0 or -10000 to add"] = ((mask - 1) * 1e4).to(caller.copier.dtype)
        for encoding, encoded in encodings.items():
            try:
                observation = infer(ids, mask=encoded, position_ids=caller.to_tensor(positions))
                observations[encoding] = observation._replace(is_observed=observation.is_observed & is_real)
            except ModuleCallError as error:
                errors.append(error)
        if observations:
            return shape, observations
    raise errors[0]


def _explain_nan(observation: ObservedOutput, is_real: Array) -> list[Hypothesis]:
    """Return the fully masked row hypothesis if exactly the left-padded sequences have NaN, or else []."""
    has_nan = (np.isnan(observation.output).any(axis=-1) & observation.is_observed).any(axis=1)
    message = (
        "With left padding, a query has no key left, and the NaN of its softmax spreads to real tokens: mask "
        "with a finite number, or let each token attend to itself."
    )
    return [(Bug("fully masked row", "", message),)] if np.array_equal(has_nan, ~is_real[:, 0]) else []
