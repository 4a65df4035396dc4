"""Compare a torch module's output under no_grad with its reference, to test one of its optional features.

A feature is a KV cache or an attention mask, for example. The reference is `variant`, a NumPy GPT-2 with the
module's weights. A rewrite is a function that returns a changed variant, and a hypothesis is a tuple of bugs,
whose rewrites reproduce them. The output is the logits, or the final hidden states if the module has no head.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.padding import SEQ_LEN
from npgpt2.crosscheck.compare import MAX_TOLERANCE, Comparison, compare_tensors
from npgpt2.crosscheck.kit import sample_ids
from npgpt2.crosscheck.reference import Interpreter, ModelVariant, create_dump
from npgpt2.crosscheck.rewrites import Bug, Hypothesis, Rewrite, apply_bugs, compose
from npgpt2.crosscheck.torch import to_float_array
from npgpt2.crosscheck.torch.calling import TrialCall


class UnknownConventionError(Exception):
    """The module offers a feature, but its calling convention could not be inferred."""


class FeatureResult(NamedTuple):
    """The result for one feature."""

    comparison: Comparison
    note: str  # how it was tested
    hypotheses: Sequence[Hypothesis] = ()  # alternatives that explain a mismatch

    @property
    def passed(self) -> bool:
        return self.comparison.passed

    @classmethod
    def from_bug(cls, bug: Bug, note: str = "") -> "FeatureResult":
        """Return the failure for a `bug` that has no tensor to compare, such as an exception."""
        return cls(Comparison("", np.inf, MAX_TOLERANCE, False, bug.name), note, [(bug,)])


class ObservedOutput(NamedTuple):
    """A module's output at some positions of a batch."""

    ids: Array  # [B, T]
    output: Array  # [B, T, width]
    is_observed: Array  # [B, T]


@dataclass(frozen=True)
class FeatureTester:
    """Compares observations of a module with its reference."""

    trial: TrialCall  # a successful call, which shows how to call the module and where its output is
    variant: ModelVariant
    max_length: int  # of a sequence that is compared

    def sample_ids(self, batch_size: int, seq_len: int = SEQ_LEN) -> Array:
        """Return seeded ids [batch_size, seq_len], or one row if the module takes no batch."""
        shape = 1 if self.trial.caller.input_layout == "T" else batch_size, seq_len
        return sample_ids(np.random.default_rng(2), self.variant.config.vocab_size, shape)

    def infer(self, ids: Array, **values: Any) -> ObservedOutput:
        """Run the module on `ids`. `values` are its other arguments, keyed by their role, such as "mask"."""
        return self.observe(self.trial.caller.infer(ids, **values), ids)

    def observe(self, result: Any, ids: Array) -> ObservedOutput:
        """Extract the output, at every position or only the last, from the module's `result` for `ids`."""
        output = to_float_array(self.trial.find_output(result, ids))
        output = output[..., : self.variant.config.vocab_size if self.trial.output_name == "logits" else None]
        start = ids.shape[1] - output.shape[1]
        is_observed = np.broadcast_to(np.arange(ids.shape[1]) >= start, ids.shape)
        return ObservedOutput(ids, np.pad(output, [(0, 0), (start, 0), (0, 0)]), is_observed)

    def compute_output(self, variant: ModelVariant, ids: Array, dtype: Any = np.float64) -> Array:
        """Return the output of `variant` for `ids`, computed in `dtype`."""
        [(_, output)] = Interpreter(variant, create_dump(variant, ids), dtype).run([self.trial.output_name])
        return output

    def compare(self, observation: ObservedOutput, *rewrites: Rewrite) -> Comparison:
        """Compare `observation` with the reference after `rewrites`."""
        (ids, output, is_observed), name = observation, self.trial.output_name
        variant = compose(*rewrites)(self.variant)
        if not is_observed.all():
            output = np.where(is_observed[..., None], output, self.compute_output(variant, ids))
        return compare_tensors(variant, create_dump(variant, ids).with_tensors({name: output}), [name])[name]

    def diagnose(self, observation: ObservedOutput, hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
        """Return a list of the one hypothesis that explains `observation`, or an empty list.

        The only candidate is the first of `hypotheses` whose error is at most twice the smallest.
        """
        errors = {}
        for hypothesis in hypotheses:
            expected = self.compute_output(apply_bugs(self.variant, hypothesis), observation.ids, np.float32)
            differences = (observation.output - expected)[observation.is_observed]
            errors[hypothesis] = float(np.nan_to_num(differences.std(axis=-1).mean(), nan=np.inf))
        closest = (each for each, error in errors.items() if error <= 2 * min(errors.values()) < np.inf)
        best = next(closest, ())
        rewrites = [bug.rewrite for bug in best if bug.rewrite]
        return [best] if best and self.compare(observation, *rewrites).passed else []
