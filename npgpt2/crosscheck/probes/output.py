"""Run a port (the user's GPT-2 implementation), read the logits it prints, and measure their resolution."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.formats import to_numpy
from npgpt2.crosscheck.tolerance import BFLOAT16, FLOAT16, FLOAT32, Precision, round_mantissa
from npgpt2.errors import InputError, collapse_whitespace

MAX_OUTPUT_BYTES = 2**28
VOCAB_MULTIPLES = (1, 64, 128)  # to which ports pad a row of logits
LABEL_PATTERN = r"^(.*[:=])?(\s*[A-Za-z]\w*(?=[(\[]))?"  # as in "row 3:", "x = tensor(" or "Float32["
SEPARATOR_PATTERN = r"[,;()\[\]{}]"


class PortCommand:
    """A command line that prints logits. Calling it runs it, as the `compute_logits` of `check_function`."""

    def __init__(self, command: str, timeout: float) -> None:
        try:
            self.words, self.timeout = shlex.split(command), timeout
        except ValueError as error:
            raise InputError(f"--command cannot be split into words ({error}): {command!r:.200}") from error
        if "{ids}" not in self.words or not any("{checkpoint}" in word for word in self.words):
            raise InputError(f"--command needs {{checkpoint}}, and {{ids}} as a word, got {command!r:.200}")
        if not timeout > 0:
            raise InputError(f"--timeout must be a positive number of seconds, got {timeout}")
        self.stderr = ""  # of the last run

    def __call__(self, directory: Path, ids: list[int]) -> str:
        """Run the command on the checkpoint `directory` and `ids`, and return its standard output."""
        arguments: list[str] = []
        for word in self.words:
            arguments += map(str, ids) if word == "{ids}" else [word.replace("{checkpoint}", str(directory))]
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            failure = self._run_process(arguments, stdout, stderr)
            output, self.stderr = _read_text(stdout), _read_text(stderr)
        if failure:
            raise InputError(f"{self.words[0]} {failure}. It printed: {_quote_end(self.stderr or output)}")
        return output

    def _run_process(self, arguments: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> str | None:
        """Run `arguments` within the timeout, and return a description of its failure, or None."""
        try:
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"cannot run {arguments[0]}: {error.strerror}") from error
        deadline = time.monotonic() + self.timeout
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    return f"timed out after {self.timeout:g} s (--timeout)"
                if sum(os.fstat(file.fileno()).st_size for file in (stdout, stderr)) > MAX_OUTPUT_BYTES:
                    return f"printed more than {MAX_OUTPUT_BYTES:,} bytes"
                time.sleep(0.005)
        finally:
            if process.poll() is None:
                with suppress(AttributeError, OSError):  # its children too, except on Windows
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.wait()
        if process.returncode < 0:
            return f"was killed by signal {-process.returncode} ({signal.strsignal(-process.returncode)})"
        return f"exited with status {process.returncode}" if process.returncode else None


def _read_text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode("utf-8-sig", errors="replace")


def _quote_end(text: str) -> str:
    """Return the repr of the last 400 characters of `text`, with whitespace collapsed."""
    return repr(collapse_whitespace(text[-2000:])[-400:]) if text.strip() else "nothing"


def _parse_numbers(text: str, vocab_size: int) -> Array:
    """Return a flat array of the numbers on those lines of `text` that have at least `vocab_size` of them.

    A label such as "row 3:" is skipped. If no line is that long, all lines of only numbers are used.
    """
    rows, unlabeled = [], []
    for line in text.splitlines():
        values = re.sub(LABEL_PATTERN, "", line)
        with suppress(ValueError):  # a log message
            numbers = list(map(float, re.sub(SEPARATOR_PATTERN, " ", values).split()))
            rows += numbers if len(numbers) >= vocab_size else []
            unlabeled += numbers if values == line else []
    return np.array(rows or unlabeled)


def read_logits(output: Any, seq_len: int, vocab_size: int, stderr: str = "") -> Array:
    """Convert `output`, an array or printed text, to the logits [1, N, vocab_size] of the last N positions.

    N is 1 to `seq_len`. Columns that pad the vocabulary are dropped. `stderr` is only quoted in errors.
    """
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    x = _parse_numbers(text, vocab_size) if isinstance(text, str) else to_numpy("the port's output", output)
    if x.dtype.kind != "f" and x.dtype.name != "bfloat16":
        raise InputError(f"the port's output must be floating-point logits, got {output!r:.80}")
    is_padded_row = x.ndim > 1 and vocab_size <= x.shape[-1] < 2 * vocab_size
    widths = [x.shape[-1]] if is_padded_row else [-(-vocab_size // m) * m for m in VOCAB_MULTIPLES]
    for width in widths if is_padded_row or x.ndim < 2 else ():
        if x.size % width == 0 and 0 < x.size <= seq_len * width:
            return x.reshape(1, -1, width)[..., :vocab_size].copy()  # the port may reuse its buffer
    actual = f"shape {list(x.shape)}" if x.ndim > 1 else f"{x.size:,} numbers"
    message = f"the port's output has {actual}; expected 1 to {seq_len} rows of {vocab_size=} logits."
    raise InputError(
        f"{message} It printed: {_quote_end(text + stderr)}" if isinstance(text, str) else message
    )


class Resolution(NamedTuple):
    """How logits were rounded in printing: to `decimals` places (%.4f) or to significant `digits` (%g)."""

    decimals: int
    digits: int

    @classmethod
    def measure(cls, logits: Array) -> "Resolution":
        """Return the fewest decimals and significant digits, up to 12, that represent `logits`."""
        x = logits[np.isfinite(logits)][:4096]
        if len(np.unique(x)) < 8:  # a constant output has no digits to count
            return cls(12, 12)
        max_error = np.abs(x) * (2e-7 if x.dtype == np.float32 else 1e-14)

        def is_exact(resolution: Resolution) -> bool:
            step = resolution.get_spacing(x)
            return bool((np.abs(np.round(x / step) * step - x) <= max_error).all())

        decimals = next((count for count in range(12) if is_exact(cls(count, 99))), 12)
        digits = next((count for count in range(12) if is_exact(cls(99, count))), 12)
        return cls(decimals, digits)

    def get_spacing(self, x: Array) -> Array:
        """Return the spacing of the printed numbers near each element of `x`."""
        exponent = np.floor(np.log10(np.abs(x.astype(np.float64)) + 1e-300))
        return 10.0 ** np.maximum(-self.decimals, exponent + 1 - self.digits)

    def infer_precision(self, logits: Array) -> Precision:
        """Return bfloat16 or float16 if the printed `logits` show rounding to that format, else float32."""
        x = logits[np.isfinite(logits)].astype(np.float64)
        step = self.get_spacing(x)
        for half in (BFLOAT16, FLOAT16):
            is_resolved = np.count_nonzero(step < np.abs(x) * 2 * half.storage_error) >= 32
            if is_resolved and (np.abs(round_mantissa(x, half) - x) <= 0.51 * step + 1e-9).all():
                return half
        return FLOAT32
