"""AdamW (Loshchilov and Hutter 2019), with torch's names, defaults and arithmetic."""

import functools
import math
import signal
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from npgpt2.core import Array
from npgpt2.display import ArrayDict
from npgpt2.errors import Error, InputError, NumericalError
from npgpt2.kernels import threads
from npgpt2.kernels.cuda import get_kernels
from npgpt2.runtime.devices import get_array_module, get_device, is_on_host, to_device_of, to_host, use_device
from npgpt2.runtime.memory import check_available_memory
from npgpt2.validation import check_number

SIGNALS = signal.valid_signals()

_optimized_weights = weakref.WeakValueDictionary[int, Any]()  # by id


def has_optimizer(weight: Array) -> bool:
    """Return whether an AdamW has been created for the array `weight`."""
    return id(weight) in _optimized_weights


class WeightGradients(ArrayDict):
    """Gradients by name, with their `weights`, so that `AdamW.step` can refuse to update a copy of those."""

    def __init__(self, gradients: Mapping[str, Array], weights: Mapping[str, Array]) -> None:
        super().__init__(gradients)
        self.weights = dict(weights)

    def __reduce__(self) -> tuple[object, ...]:
        return ArrayDict, (dict(self),)


class AdamW:
    """The AdamW optimizer. `step` updates the arrays in `params` in place. To freeze a weight, omit it."""

    def __init__(
        self,
        params: Mapping[str, Array],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        _validate_params(params)
        self.params, self.lr, self.betas, self.eps, self.weight_decay = params, lr, betas, eps, weight_decay
        self._validate_hyperparameters()
        check_available_memory("AdamW's moments", 2 * sum(w.nbytes for w in params.values() if is_on_host(w)))
        self.steps = 0
        self.moments = {}  # for each weight, its moments exp_avg and exp_avg_sq, stacked
        self._is_step_incomplete = False
        for name, weight in params.items():
            with use_device(get_device(weight)) as xp:
                self.moments[name] = xp.zeros((2, *weight.shape), weight.dtype)
        _optimized_weights.update({id(weight): weight for weight in params.values()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _optimized_weights.update({id(weight): weight for weight in self.params.values()})

    def step(self, grads: Mapping[str, Array]) -> None:
        """Update every weight from its entry in `grads`, or none if a gradient is invalid or not finite.

        A signal such as Ctrl-C takes effect once the update is complete.
        """
        self._validate_hyperparameters()
        self._check_last_step_completed()
        with use_device(get_device(next(iter(self.params.values())))) as xp:
            names, chunks = [], []
            for name, moments in self.moments.items():
                weight = self.params[name]
                arrays = weight, _get_gradient(grads, name, weight), *moments
                chunk_count = weight.size // threads.CHUNK_ELEMENTS if xp is np else 1
                for rows in threads.split_range(len(weight), chunk_count):
                    names.append(name)
                    chunks.append([array[rows] for array in arrays])
            gradients = [gradient for _, gradient, _, _ in chunks]
            if xp is np:
                magnitudes = np.array(threads.parallel_map(lambda x: np.vdot(x, x), gradients))
            else:  # this norm needs no temporary array, and reading all at once needs one synchronization
                magnitudes = to_host(xp.stack([xp.linalg.norm(x.ravel(), axis=0) for x in gradients]))
            for index in np.flatnonzero(~np.isfinite(magnitudes)):
                raise NumericalError(f"the gradient for {names[index]} is NaN or overflows")
            with _defer_signals():
                self._is_step_incomplete = True
                self.steps += 1
                map_chunks: Any = threads.parallel_map if xp is np else map
                list(map_chunks(lambda chunk: self._update_weight(*chunk), chunks))
                self._is_step_incomplete = False

    def state_dict(self) -> dict[str, Array]:
        """Return a host copy of the moments and the step count (not the hyperparameters)."""
        self._check_last_step_completed()
        if "steps" in self.moments:
            raise InputError("params has a weight named 'steps', the key of the step count: rename it")
        moments = {name: np.array(to_host(array)) for name, array in self.moments.items()}
        return ArrayDict(moments, steps=np.array(self.steps))

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restore the moments and the step count from `state`, the result of `state_dict`."""
        for name, shape in [("steps", ()), *((name, array.shape) for name, array in self.moments.items())]:
            if not isinstance(state, Mapping) or name not in state or np.shape(state[name]) != shape:
                raise InputError(f"state[{name!r}] must be an array of shape {shape}, as from state_dict")
            array = to_host(state[name])
            if not np.isfinite(array).all() or ((array[1] if shape else array) < 0).any():
                raise InputError(f"state[{name!r}] holds NaN, infinity, or a negative count or exp_avg_sq")
        with _defer_signals():
            for name, moments in self.moments.items():
                with use_device(get_device(moments)):
                    moments[...] = to_device_of(state[name], moments)
            self.steps, self._is_step_incomplete = int(state["steps"]), False

    def _update_weight(self, weight: Array, gradient: Array, exp_avg: Array, exp_avg_sq: Array) -> None:
        """Apply one step to `weight` and its moments, in place."""
        beta1, beta2 = map(float, self.betas)
        # The bias corrections of both moments are folded into eps and step_size.
        correction = math.sqrt(1 - beta2**self.steps)
        eps = max(float(self.eps) * correction, float(np.finfo(weight.dtype).tiny))  # never 0 / 0
        step_size = float(self.lr) * correction / (1 - beta1**self.steps)
        decay_factor = 1 - float(self.lr) * float(self.weight_decay)
        is_contiguous = (weight.shape, weight.strides) == (exp_avg.shape, exp_avg.strides)
        if is_contiguous and (kernels := get_kernels(weight)):
            factors = 1 - beta1, 1 - beta2, eps, step_size, decay_factor
            kernels.adamw(weight, gradient, exp_avg, exp_avg_sq, *factors)
            return
        buffer = gradient - exp_avg  # the only temporary array
        buffer *= 1 - beta1
        exp_avg += buffer
        np.square(gradient, out=buffer)
        buffer *= 1 - beta2
        exp_avg_sq *= beta2
        exp_avg_sq += buffer
        np.sqrt(exp_avg_sq, out=buffer)
        buffer += eps
        np.divide(exp_avg, buffer, out=buffer)
        buffer *= step_size
        weight *= decay_factor
        weight -= buffer

    def _check_last_step_completed(self) -> None:
        if self._is_step_incomplete:
            raise Error(f"step {self.steps} failed partway: restore the weights, and call load_state_dict")

    def _validate_hyperparameters(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            check_number(name, getattr(self, name), 0)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2 or 1 in self.betas:
            raise InputError(f"betas must be two numbers in [0, 1), got {self.betas!r}")
        for beta in self.betas:
            check_number("each of betas", beta, 0, 1)


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Postpone Python's signal handlers, which may raise or save a checkpoint, until the block ends."""
    with ExitStack() as pending_calls, ExitStack() as restore_handlers:
        postpone: Any = pending_calls.callback
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                restore_handlers.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(postpone, handler))
        yield


def _validate_params(params: object) -> None:
    """Check that `params` holds distinct, writable float arrays on one device."""
    if not isinstance(params, Mapping) or not params:
        raise InputError(f"params must be a dict of weights, such as model.params, got {params!r:.40}")
    for name, weight in params.items():
        is_array = isinstance(weight, get_array_module(weight).ndarray) and weight.ndim
        if not is_array or weight.dtype not in (np.float32, np.float64):
            raise InputError(f"params[{name!r}] must be an array of float32 or float64")
        if is_on_host(weight) and not weight.flags.writeable:
            raise InputError(f"params[{name!r}] is read-only, but AdamW updates it in place")
    if len(set(map(id, params.values()))) < len(params):
        raise InputError("an array in params has two names, and would be updated twice: drop one")
    if len(devices := set(map(get_device, params.values()))) > 1:
        raise InputError(f"params must all be on one device, got {sorted(devices)}")


def _get_gradient(grads: Mapping[str, Array], name: str, weight: Array) -> Array:
    """Return `grads[name]`, validated, on the device and in the dtype of `weight`."""
    if not isinstance(grads, Mapping) or name not in grads:
        raise InputError(f"grads has no gradient for {name}: pass model.gradients(...).params")
    model_weight = grads.weights.get(name, weight) if isinstance(grads, WeightGradients) else weight
    are_on_host = is_on_host(weight) and is_on_host(model_weight)
    if weight is not model_weight and not (are_on_host and np.may_share_memory(weight, model_weight)):
        raise InputError(
            f"this optimizer's {name} is not the model's, but a copy: create an AdamW for model.params, and "
            "resume with load_state_dict. To update the copy, pass dict(gradients.params)"
        )
    gradient = grads[name]
    if not isinstance(gradient, get_array_module(gradient).ndarray) or gradient.shape != weight.shape:
        raise InputError(f"the gradient for {name} must be an array of shape {weight.shape}")
    return to_device_of(gradient, weight, weight.dtype)
