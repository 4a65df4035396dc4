"""The reference AdamW, whose parts can be replaced to simulate the bugs of another implementation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npgpt2.core import Array


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


# For the conformance kit, a small GPT-2 with its expected tensors. eps is as large as its gradients, and
# weight_decay is large, so that every term of the update is detectable in float32.
KIT_HYPERPARAMETERS = Hyperparameters(lr=3e-4, beta1=0.8, beta2=0.95, eps=0.01, weight_decay=2.0)


class ParameterState(NamedTuple):
    weight: Array
    exp_avg: Array = 0.0
    exp_avg_sq: Array = 0.0


def _get_bias_correction(beta: float, step: int) -> float:
    return 1 - beta**step


def _get_denominator(exp_avg_sq: Array, correction: float, eps: float) -> Array:
    return np.sqrt(exp_avg_sq / correction) + eps


def _apply_update(weight: Array, update: Array, hyper: Hyperparameters) -> Array:
    """Return `weight` after decoupled weight decay, minus `update`, which includes the learning rate."""
    return weight * (1 - hyper.lr * hyper.weight_decay) - update


@dataclass(frozen=True)
class ReferenceAdamW:
    """AdamW with a field for each part that a bug may change. With the defaults, it equals torch's."""

    get_correction1: Callable[[float, int], float] = _get_bias_correction
    get_correction2: Callable[[float, int], float] = _get_bias_correction
    get_denominator: Callable[[Array, float, float], Array] = _get_denominator
    apply_update: Callable[[Array, Array, Hyperparameters], Array] = _apply_update
    should_decay: Callable[[str, Array], bool] = lambda name, weight: True
    adds_decay_to_gradient: bool = False
    keeps_moments: bool = True
    zeroes_gradients: bool = True

    def step(
        self, name: str, state: ParameterState, gradient: Array, hyper: Hyperparameters, step: int
    ) -> ParameterState:
        """Return the state of parameter `name` after applying `gradient`. `step` counts from 1."""
        weight, exp_avg, exp_avg_sq = state if self.keeps_moments else ParameterState(state.weight)
        if not self.should_decay(name, weight):
            hyper = hyper._replace(weight_decay=0.0)
        if self.adds_decay_to_gradient:
            gradient = gradient + hyper.weight_decay * weight
        exp_avg = hyper.beta1 * exp_avg + (1 - hyper.beta1) * gradient
        exp_avg_sq = hyper.beta2 * exp_avg_sq + (1 - hyper.beta2) * gradient * gradient
        corrected = exp_avg / self.get_correction1(hyper.beta1, step)
        denominator = self.get_denominator(exp_avg_sq, self.get_correction2(hyper.beta2, step), hyper.eps)
        weight = self.apply_update(weight, hyper.lr * corrected / denominator, hyper)
        return ParameterState(weight, exp_avg, exp_avg_sq)
