"""Format short reprs of results, and report a job's progress."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from npgpt2.errors import InputError

MAX_ITEMS, MAX_CHARACTERS = 6, 300


class ArrayDict(dict[str, Any]):
    """A dict of arrays whose repr shows their shapes, not their elements."""

    def __repr__(self) -> str:
        shapes = [f"{name!r}: <array {list(getattr(x, 'shape', ()))}>" for name, x in self.items()]
        if len(shapes) > 2 * MAX_ITEMS:
            shapes[MAX_ITEMS:-2] = [f"... {len(shapes) - MAX_ITEMS - 2} more"]
        return f"{{{', '.join(shapes)}}}"


class DictResult(dict[str, Any]):
    """A base for dataclasses that are also dicts of their fields, so that `pandas.DataFrame` takes them."""

    def __post_init__(self) -> None:
        self.update(_get_visible_fields(self))


def _get_visible_fields(result: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `result` by name, except those that are None or have repr=False."""
    values = {field.name: getattr(result, field.name) for field in dataclasses.fields(result) if field.repr}
    return {name: value for name, value in values.items() if value is not None}


def format_repr(result: Any) -> str:
    """Return a dataclass's repr, with long lists and strings truncated, floats rounded, and no None field."""
    fields = (f"{name}={_format_value(value)}" for name, value in _get_visible_fields(result).items())
    return f"{type(result).__name__}({', '.join(fields)})"


def _format_value(value: object) -> str:
    if isinstance(value, list):
        ellipsis = [f"... {len(value) - MAX_ITEMS} more"] if len(value) > MAX_ITEMS else []
        return f"[{', '.join([*map(_format_value, value[:MAX_ITEMS]), *ellipsis])}]"
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        return f"{value[:MAX_CHARACTERS]!r}..."
    return repr(round(value, 4) if isinstance(value, float) else value)


ProgressCallback: TypeAlias = Callable[[int, int], object]  # called with the completed and the total count
Progress: TypeAlias = ProgressCallback | bool | None


@contextmanager
def track_progress(progress: Progress, unit: str, **tqdm_options: object) -> Iterator[ProgressCallback]:
    """Yield a callback of (completed, total): `progress` itself if callable, or a no-op if None or False.

    If `progress` is True, the callback updates one tqdm bar, which sums the counts of consecutive jobs.
    """
    if callable(progress):
        yield progress
    elif progress is None or progress is False:
        yield lambda completed, total: None
    elif progress is True:
        from tqdm import tqdm  # slow to import, and most calls draw no bar

        with tqdm(unit=f" {unit}", **tqdm_options) as bar:  # type: ignore[call-overload]
            offset = 0  # the total of the finished jobs

            def update_bar(completed: int, total: int) -> None:
                nonlocal offset
                bar.total = offset + total
                bar.update(offset + completed - bar.n)
                offset += total * (completed == total)

            yield update_bar
    else:
        raise InputError(f"progress must be True or a function of (completed, total), got {progress!r}")
