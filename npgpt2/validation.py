"""Validation of the numbers, names and token ids that callers pass. Each check raises `InputError`."""

import difflib
import functools
import inspect
import io
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from npgpt2.errors import InputError

IGNORE_INDEX = -1  # a target that does not count in the loss; torch's -100 is accepted too

P = ParamSpec("P")
R = TypeVar("R")


def is_number(value: object, number_type: type) -> bool:
    """Return whether `value` is of `number_type`, and not a bool."""
    return isinstance(value, number_type) and not isinstance(value, bool)


def find_closest_name(name: str, candidates: Iterable[str]) -> str:
    """Return the candidate that is spelled most like `name`."""
    return difflib.get_close_matches(name, candidates, n=1, cutoff=0)[0]


def reject_unknown_keywords(
    advice: Mapping[str, str], label: str = "", options: Iterable[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that makes a method raise `InputError` for an unknown keyword argument.

    The message includes `advice[keyword]`, or else the valid parameters. `label` replaces the method's name
    in it. `options` are the keywords that the method's `**options` takes.
    """

    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        first, *parameters = (name for name in inspect.signature(method).parameters if name != "options")
        parameters += [name for name in options if name not in parameters]

        @functools.wraps(method)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            if names := [name for name in kwargs if name != first and name not in parameters]:
                default = f"it has {', '.join(parameters)}"
                problems = (f"no parameter {name!r} ({advice.get(name, default)})" for name in names)
                raise InputError(f"{label or method.__name__} has {', and '.join(problems)}")
            return method(*args, **kwargs)

        return wrapper

    return decorate


def check_token_id(token: Any, vocab_size: int, name: str = "ids") -> None:
    """Check that `token`, an element of the parameter `name`, is an integer in [0, vocab_size)."""
    if type(token) is not int and not is_number(token, numbers.Integral):
        raise InputError(f"{name}: token id {token!r:.40} is not an integer")
    if not 0 <= int(token) < vocab_size:
        raise InputError(f"{name}: token id {token} is outside the vocabulary [0, {vocab_size})")


def validate_ids(ids: list[Any], vocab_size: int, name: str = "ids") -> list[int]:
    """Return `ids` as Python integers in [0, vocab_size). Nothing is rounded, and nothing wraps around."""
    if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) < vocab_size:
        return ids
    for token in ids:
        check_token_id(token, vocab_size, name)
    return list(map(int, ids))


def validate_targets(targets: list[Any], vocab_size: int, name: str = "targets") -> list[int]:
    """Return `targets` as token ids, with `IGNORE_INDEX` for each -100 or -1."""
    validate_ids([target for target in targets if target not in (-100, -1)], vocab_size, name)
    return [max(int(target), IGNORE_INDEX) for target in targets]


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
    """Check that `value`, the parameter `name`, is an integer in [low, high]."""
    if not is_number(value, numbers.Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be an integer {bounds}, got {value!r}")


def check_number(name: str, value: Any, low: int, high: float = math.inf, includes_low: bool = True) -> None:
    """Check that `value`, the parameter `name`, is a finite number between `low` and `high`."""
    number = math.nan
    with suppress(OverflowError):  # an integer beyond float64's range
        number = float(value) if is_number(value, numbers.Real) else number
    if not (math.isfinite(number) and low <= number <= high and (includes_low or number > low)):
        lower_bound = f"of at least {low}" if includes_low else f"above {low}"
        upper_bound = "" if high == math.inf else f" and at most {high}"
        raise InputError(f"{name} must be a number {lower_bound}{upper_bound}, got {value!r:.60}")


def to_list(value: Any, name: str = "the input") -> Any:
    """Return an array or iterable as a new list, and a string or scalar as it is.

    A container whose iteration does not yield its content in order, such as a DataFrame, is rejected.
    """
    advice = None
    if isinstance(value, bytes | bytearray | memoryview):
        advice = "decode it first"
    elif isinstance(value, io.IOBase):
        advice = "pass its text, or a list of its lines"
    elif isinstance(value, Mapping):
        advice = "pass its input_ids and attention_mask, with **" if "input_ids" in value else "pass a list"
    elif isinstance(value, Set):
        advice = "it has no order, so pass a list"
    elif hasattr(type(value), "columns"):
        advice = "pass one of its columns"
    if advice:
        raise InputError(f"{name} cannot be of type {type(value).__name__}: {advice}")
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
