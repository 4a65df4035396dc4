"""Known bugs in AdamW implementations. Each has a rewrite, which injects it into the reference model."""

from collections.abc import Callable, Iterator

import numpy as np

from npgpt2.crosscheck.rewrites import Bug, Rewrite, make_bugs, set_optimizer


# fmt: off
def list_optimizer_bugs() -> Iterator[Bug]:
    """Yield the bugs in AdamW's bias correction, weight decay, epsilon and state."""
    fix = "divide each moment by 1 - beta^t, where t is 1 in the first step."
    yield from make_bugs(
        "no bias correction", "step", f"A bias correction is missing: {fix}",
        _remap_step(lambda step: np.inf),
        set_optimizer(get_correction1=lambda *_: 1.0), set_optimizer(get_correction2=lambda *_: 1.0),
    )
    yield from make_bugs(
        "step from 0", "step", f"The steps are counted from 0: {fix}",
        _remap_step(lambda step: step - 1), _remap_step(lambda step: max(step - 1, 1)),
        _remap_step(lambda step: step - 1 or np.inf),
    )
    yield from make_bugs(
        "step miscounted", "step", f"The step count starts at 2, or is never incremented: {fix}",
        _remap_step(lambda step: step + 1), _remap_step(lambda step: 1),
    )
    fix = "multiply each weight by 1 - lr * weight_decay before its update."
    yield Bug(
        "L2 decay", "step", f"The weight decay is added to the gradient, as L2 is in Adam: {fix}",
        set_optimizer(adds_decay_to_gradient=True, apply_update=lambda x, update, _: x - update),
    )
    yield Bug(
        "decay after the update", "step", f"The weight decay comes after the update: {fix}",
        set_optimizer(apply_update=lambda x, update, h: (x - update) * (1 - h.lr * h.weight_decay)),
    )
    message = f"There is no weight decay: {fix}"
    yield Bug("no decay", "step", message, set_optimizer(should_decay=lambda *_: False))
    yield Bug(
        "decay without lr", "step", f"The weight decay is not scaled by the learning rate: {fix}",
        set_optimizer(apply_update=lambda x, update, hyper: x * (1 - hyper.weight_decay) - update),
    )
    fix = "divide by sqrt(exp_avg_sq / (1 - beta2^t)) + eps."
    yield Bug(
        "eps inside the root", "step", f"AdamW's epsilon is inside the square root: {fix}",
        set_optimizer(get_denominator=lambda v, correction, eps: np.sqrt(v / correction + eps)),
    )
    yield from make_bugs(
        "eps scaled", "step", f"AdamW's epsilon is scaled by the bias correction: {fix}",
        set_optimizer(get_denominator=lambda v, correction, eps: (np.sqrt(v) + eps) / correction**0.5),
        set_optimizer(get_denominator=lambda v, factor, eps: np.sqrt(v / factor) + eps * factor**0.5),
    )
    message = "AdamW's moments restart from 0 in every step: keep them."
    yield Bug("means not kept", "step", message, set_optimizer(keeps_moments=False))
    message = "Each step's gradients are added to the previous ones: zero them before each backward pass."
    yield Bug("gradients not zeroed", "step.grad", message, set_optimizer(zeroes_gradients=False))
# fmt: on


def _remap_step(remap: Callable[[int], float]) -> Rewrite:
    """Return a rewrite whose AdamW bias corrections use `remap(step)` instead of `step`."""

    def get_correction(beta: float, step: int) -> float:
        return float(1 - beta ** remap(step))

    return set_optimizer(get_correction1=get_correction, get_correction2=get_correction)
