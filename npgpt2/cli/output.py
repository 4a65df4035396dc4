"""Print text, JSON and tables to standard streams that may be a terminal, closed, full, or a broken pipe."""

import csv
import errno
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from types import SimpleNamespace
from typing import Any, TextIO

from npgpt2.display import ProgressCallback, track_progress
from npgpt2.errors import ResourceError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # and direction overrides
_NUMBER = re.compile(r"[+-]?([.,]?[0-9][0-9.,]*+([eE][+-]?[0-9]++)?%?|[Ii]nf)")


def configure_streams() -> None:
    """Make standard output UTF-8, and open the null device on each closed standard stream's descriptor."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:  # otherwise the next file to be opened would get its descriptor
            os.open(os.devnull, os.O_RDWR)
    sys.stderr = sys.stderr or io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def _write_stream(stream: TextIO, text: str) -> None:
    """Write and flush `text`. On an error, redirect `stream` to the null device, or exiting would fail."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), stream.fileno())
        raise


def write_stdout(text: str) -> None:
    """Write `text` unchanged. A closed pipe raises `BrokenPipeError`, any other failure `ResourceError`."""
    if sys.stdout is None:
        raise ResourceError("cannot write to standard output: it is closed")
    try:
        _write_stream(sys.stdout, text)
    except OSError as error:
        if isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL):
            raise BrokenPipeError from error
        raise ResourceError(f"cannot write to standard output: {error.strerror}") from error


def write_stderr(text: str) -> None:
    """Write `text` unchanged, and ignore any error."""
    with suppress(OSError):
        _write_stream(sys.stderr, text)


def escape_controls(text: str) -> str:
    """Escape the control characters that a terminal would interpret, except tabs and line feeds."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: str, end: str = "\n") -> None:
    """Print and flush `text` and `end`. Escape control characters only if standard output is a terminal."""
    write_stdout((escape_controls(text) if sys.stdout and sys.stdout.isatty() else text) + end)


def print_message(message: str) -> None:
    """Print `message` as one line on standard error."""
    write_stderr(f"npgpt2: {escape_controls(' '.join(message.splitlines()))}\n")


def print_json(value: Any) -> None:
    """Print `value` as one line of strict JSON."""
    print_text(to_json(value))


def to_json(value: Any) -> str:
    """Return `value` as one line of strict JSON: arrays as lists, NaN and infinity as null."""

    def convert(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    line = json.dumps(convert(value), ensure_ascii=False)
    return re.sub(f"{_CONTROLS.pattern}|[\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` in aligned columns."""
    cells = [[escape_controls(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_text("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def format_csv(rows: Iterable[list[str]], delimiter: str, verbatim: bool) -> Iterator[str]:
    """Yield each of `rows` as a line of CSV.

    Unless `verbatim`, prefix spreadsheet formulas with an apostrophe, and warn once on standard error.
    """
    # `writerow` returns the result of `write`, which here is the line.
    writer = csv.writer(SimpleNamespace(write=str), delimiter=delimiter, lineterminator="\n")
    has_warned = False
    for row in rows:
        escaped = {} if verbatim else {cell: f"'{cell}" for cell in row if _is_formula(cell.strip())}
        if escaped and not has_warned:
            has_warned = True
            print_message(
                f"{next(iter(escaped))!r:.40}, and any other cell that a spreadsheet would run as a formula, "
                "gets an apostrophe before it; --verbatim leaves them as they are"
            )
        yield writer.writerow(escaped.get(cell, cell) for cell in row)


def _is_formula(cell: str) -> bool:
    """Return whether a spreadsheet could run `cell` as a formula. Numbers and punctuation do not count."""
    return cell.startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell) and bool(re.search(r"\w", cell))


def show_progress(unit: str = "tokens") -> AbstractContextManager[ProgressCallback]:
    """Yield a progress callback, which draws a bar after a second if standard error is a terminal."""
    return track_progress(sys.stderr.isatty(), unit, delay=1, leave=False)
