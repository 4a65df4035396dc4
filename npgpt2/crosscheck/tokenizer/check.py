"""Compare the token ids of a port (another implementation) with the test vectors, and report on them.

A test vector is a text with its expected ids. Its kind is the category of text that it tests.
"""

import itertools
import operator
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from npgpt2.crosscheck.report import NO_DIAGNOSIS, describe_hypotheses, wrap_line
from npgpt2.crosscheck.tokenizer.bugs import find_tokenizer_bugs
from npgpt2.crosscheck.tokenizer.vectors import SPECIAL_KIND, Vector, build_vectors, read_port_ids
from npgpt2.errors import InputError
from npgpt2.tokenizer import Tokenizer

# Options of `encode` that a port may turn off on purpose, and the note for each.
OPTION_NOTES = {
    "special_tokens": "Accepted: special tokens in a text are read as plain characters.",
    "add_special_tokens": "Accepted: the special tokens that are added around each text are omitted.",
}


@dataclass(frozen=True)
class Failure:
    """A test vector for which the port's ids differ."""

    number: int  # the vector's line, from 1
    kind: str
    text: str
    expected: list[int]
    found: list[int]
    difference: str  # a description of the first tokens that differ


@dataclass(frozen=True, repr=False)
class TokenizerReport:
    """The result of checking a tokenizer: true if the port gave the expected ids for every text."""

    passed: bool
    first_fault: str | None  # the first of `faults`
    faults: list[str]  # the kinds of text that fail
    diagnosis: str | None  # each named bug with its fix
    mistakes: list[str]  # the short names of the known bugs that explain the ids
    notes: list[str]
    counts: dict[str, int]  # of the texts of each kind
    failures: list[Failure]

    def __bool__(self) -> bool:
        return self.passed

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON-compatible data."""
        return asdict(self)

    def __repr__(self) -> str:
        total = sum(self.counts.values())
        if self.passed:
            return "\n".join([f"PASS: all {total} texts have the right ids.", *self.notes])
        lines = [f"FAIL: {len(self.failures)} of {total} texts have the wrong ids."]
        for kind in self.faults:
            first, *others = (failure for failure in self.failures if failure.kind == kind)
            example = f"Line {first.number}, {_format_text(first.text)}: {first.difference}"
            lines.append(f"- {kind}, {1 + len(others)} of {self.counts[kind]}. {example}")
        if passing := [kind for kind in self.counts if kind not in self.faults]:
            lines.append(wrap_line(f"These kinds pass: {', '.join(passing)}."))
        return "\n".join([*lines, *map(wrap_line, [self.diagnosis or NO_DIAGNOSIS, *self.notes])])


def check_tokenizer(tokenizer: Tokenizer, source: Any) -> TokenizerReport:
    """Compare a port's ids for the vectors of `tokenizer` with the expected ones, and return a report.

    `source` is a text file with a line of ids for each vector, a list of lists, or an encode function.
    """
    vectors = build_vectors(tokenizer)
    actual_rows = read_port_ids(source, [vector.text for vector in vectors])
    options, expected_rows = _select_options(tokenizer, vectors, actual_rows)
    prefix, suffix = tokenizer._spec.prefix_ids, tokenizer._spec.suffix_ids
    text_ids = slice(len(prefix), -len(suffix) or None) if options["add_special_tokens"] else slice(None)
    failures, cases = [], []
    rows = zip(vectors, expected_rows, actual_rows, strict=True)
    for line, ((kind, text, _), expected, actual) in enumerate(rows, 1):
        if actual != expected:
            difference = _describe_difference(tokenizer, expected, actual)
            failures.append(Failure(line, kind, text, expected, actual, difference))
        if kind != SPECIAL_KIND:
            cases.append((text, expected[text_ids], actual[text_ids]))
    faults = list(dict.fromkeys(failure.kind for failure in failures))
    hypotheses = find_tokenizer_bugs(tokenizer, cases) if failures else []
    return TokenizerReport(
        passed=not failures,
        first_fault=next(iter(faults), None),
        faults=faults,
        diagnosis=describe_hypotheses(hypotheses),
        mistakes=list(dict.fromkeys(bug.name for hypothesis in hypotheses for bug in hypothesis)),
        notes=[note for option, note in OPTION_NOTES.items() if not options[option]],
        counts=dict(Counter(vector.kind for vector in vectors)),
        failures=failures,
    )


def _select_options(
    tokenizer: Tokenizer, vectors: list[Vector], actual_rows: list[list[int]]
) -> tuple[dict[str, bool], list[list[int]]]:
    """Return the `encode` options that reproduce the most `actual_rows`, and each vector's ids with them."""
    encodings = []
    for values in itertools.product((True, False), repeat=len(OPTION_NOTES)):
        options = dict(zip(OPTION_NOTES, values, strict=True))
        with suppress(InputError):  # a special token's characters may have no tokens
            encodings.append((options, [tokenizer.encode(vector.text, **options) for vector in vectors]))
    return max(encodings, key=lambda encoding: sum(map(operator.eq, encoding[1], actual_rows)))


def _describe_difference(tokenizer: Tokenizer, expected_ids: list[int], actual_ids: list[int]) -> str:
    """Describe the first span of text that the two tokenize differently, or else where they diverge."""
    start = sum(itertools.takewhile(bool, map(operator.eq, expected_ids, actual_ids)))
    expected = [_get_token_bytes(tokenizer, id) for id in expected_ids[start:]]
    actual = [_get_token_bytes(tokenizer, id) for id in actual_ids[start:]]
    if common_prefixes := {*itertools.accumulate(expected)} & {*itertools.accumulate(actual)}:
        span = min(common_prefixes)
        expected, actual = (x[: [*itertools.accumulate(x)].index(span) + 1] for x in (expected, actual))
    return f"got {_format_tokens(actual)}, not {_format_tokens(expected)}"


def _get_token_bytes(tokenizer: Tokenizer, id: int) -> bytes:
    return tokenizer.token_bytes(id) if 0 <= id < tokenizer.vocab_size else f"<no token has id {id}>".encode()


def _format_tokens(tokens: list[bytes], max_count: int = 3) -> str:
    texts = []
    for token in tokens[:max_count]:
        try:
            texts.append(_format_text(token.decode()))
        except UnicodeDecodeError:  # part of a character
            texts.append(repr(token))
    return " ".join(texts + ["..."] * (len(tokens) > max_count)) or "nothing"


def _format_text(text: str, max_length: int = 28) -> str:
    return repr(text[:max_length]) + "..." * (len(text) > max_length)
