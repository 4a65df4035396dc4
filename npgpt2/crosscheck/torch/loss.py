"""Test the loss that a torch module returns when it is given targets.

`shift` is 0 if the module takes the next tokens as targets, and 1 if it shifts them, as transformers does.
A known bug fits if the reference model with that bug gives the module's loss.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from npgpt2.core import Array, ops
from npgpt2.crosscheck.bugs.loss import NEGATIVE_TARGET_MESSAGE, list_loss_bugs
from npgpt2.crosscheck.compare import Comparison, compare_tensors
from npgpt2.crosscheck.reference import create_dump
from npgpt2.crosscheck.rewrites import Bug, apply_bugs
from npgpt2.crosscheck.torch import iterate_tensors
from npgpt2.crosscheck.torch.calling import ModuleCallError
from npgpt2.crosscheck.torch.features import FeatureResult, FeatureTester, UnknownConventionError

MIN_LOSS_TOLERANCE = 2e-5  # ports add up to 1e-4 to the number of targets, so as not to divide by 0
TARGET_CONVENTIONS = ("holds the next tokens", "is shifted by the module, as transformers' labels are")


def check_loss(tester: FeatureTester) -> FeatureResult:
    """Return the result of comparing the module's loss with the reference's mean cross-entropy.

    An `ignore_index` of -100 or -1 is also tested, if the module is on the CPU and takes no loss mask.
    """
    caller, ids, V = tester.trial.caller, tester.sample_ids(2), tester.variant.config.vocab_size
    if tester.trial.output_name != "logits":
        raise UnknownConventionError("the module has no head")
    name = caller.get_names("targets")[0]
    targets = np.random.default_rng(3).integers(V // 3, V - V // 3, ids.shape)  # a padding id is near an end
    shift, comparison, bugs = _compare_loss(tester, ids, targets, shifts=(0, 1))
    if not comparison.passed:
        return FeatureResult(comparison, f"Its loss was computed from {name}.", list(zip(bugs)))
    note = f"Its loss is correct if {name} {TARGET_CONVENTIONS[shift]}."
    is_on_cpu = caller.copier.device.type == "cpu"  # on a GPU, a bad index would be fatal
    for ignore_index in (-100, -1) if is_on_cpu and not caller.get_names("loss_mask") else ():
        targets[0, 2:5] = ignore_index
        with suppress(ModuleCallError):
            _, result, bugs = _compare_loss(tester, ids, targets, [shift])
            if result.passed:
                return FeatureResult(comparison, f"{note} It ignores targets of {ignore_index}.")
            if miscounts := [(bug,) for bug in bugs if bug.message != NEGATIVE_TARGET_MESSAGE]:
                return FeatureResult(result, f"It is wrong with targets of {ignore_index}.", miscounts)
    return FeatureResult(comparison, f"{note} Ignored targets were not tested.")


def _compare_loss(
    tester: FeatureTester, ids: Array, targets: Array, shifts: Sequence[int]
) -> tuple[int, Comparison, list[Bug]]:
    """Return the one of `shifts` that fits the module's loss best, its comparison, and the bugs that fit."""
    caller, variant = tester.trial.caller, tester.variant
    result = caller.infer(ids, targets=caller.to_tensor(targets))
    loss = next((float(x) for x in iterate_tensors(result) if x.is_floating_point() and x.numel() == 1), None)
    if loss is None:
        raise UnknownConventionError("it returns no scalar")
    tensors = {"loss": np.array(loss)}
    dumps = {n: create_dump(variant, ids, _shift_targets(targets, n)).with_tensors(tensors) for n in shifts}
    comparisons = {n: compare_tensors(variant, dump, ["loss"])["loss"] for n, dump in dumps.items()}
    shift, comparison = min(comparisons.items(), key=lambda item: item[1].error)
    tolerance, bugs = max(comparison.tolerance, MIN_LOSS_TOLERANCE), dict[str, Bug]()
    comparison = replace(comparison, tolerance=tolerance, passed=comparison.error <= tolerance)
    for each in () if comparison.passed else shifts:
        for bug, wrong_loss in _list_wrong_losses(tester, ids, _shift_targets(targets, each)):
            if abs(wrong_loss - loss) <= 2 * tolerance * abs(loss) < np.inf:
                bugs.setdefault(bug.name, bug)
    return shift, comparison, list(bugs.values())


def _shift_targets(targets: Array, shift: int) -> Array:
    """Return `targets` [B, T] shifted left by `shift` (-1, 0 or 1), padded with the ignore index -100."""
    return np.pad(targets, [(0, 0), (1, 1)], constant_values=-100)[:, 1 + shift :][:, : targets.shape[1]]


def _list_wrong_losses(tester: FeatureTester, ids: Array, targets: Array) -> Iterator[tuple[Bug, float]]:
    """Yield each known bug of a loss, with the loss that it gives for `ids` and `targets`."""
    variant, is_counted = tester.variant, targets >= 0
    logits = tester.compute_output(variant, ids)
    for bug in list_loss_bugs(variant, create_dump(variant, ids, targets)):
        yield bug, float(apply_bugs(variant, [bug]).ops.cross_entropy(logits, targets)[0])

    def compute_loss(logits: Array, targets: Array) -> float:
        return float(variant.ops.cross_entropy(logits, targets)[0])

    probabilities, fix = ops.softmax(logits), "pass the logits to cross_entropy."
    message = f"The loss applies softmax before cross_entropy, which applies it again: {fix}"
    yield Bug("softmax twice", "", message), compute_loss(probabilities, targets)
    for x in (logits, probabilities):
        message = f"The loss is nll_loss of something other than log-probabilities: {fix}"
        yield Bug("log_softmax missing", "", message), -x[is_counted, targets[is_counted]].mean()
    message = "The loss shifts the wrong way: compare logits[:, :-1] with labels[:, 1:]."
    yield Bug("targets shifted backward", "", message), compute_loss(logits, _shift_targets(targets, -1))
    message = "The loss takes its targets from the ids: use those that are passed."
    yield Bug("targets unused", "", message), compute_loss(logits, _shift_targets(ids, 1))
    loss, uniform_loss = compute_loss(logits, targets), -np.log(probabilities[is_counted]).mean()
    for amount in (0.01, 0.05, 0.1, 0.2):
        message = f"The loss has label smoothing of {amount}: GPT-2's has none."
        yield Bug("label smoothing", "", message), (1 - amount) * loss + amount * uniform_loss
