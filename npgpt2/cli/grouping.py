"""Group a table's rows into texts, and reject a grouping that its columns contradict.

Each row holds a word. A text is a sequence of rows, such as a sentence or a story, and a word position is a
word's index in its text. The rules are:

1. A table with columns besides the words needs --group-by or --one-text. No column holds word contexts.
2. --order-by takes plain numbers, or one label plus an integer, distinct within a text.
3. Without --order-by, a text's rows are contiguous, and its word positions increase.
4. No other column divides a text, unless its word positions increase or --one-text is given.
"""

import itertools
import re
import shlex
from collections import Counter, defaultdict
from typing import NamedTuple, NoReturn

from npgpt2.cli.output import print_message
from npgpt2.cli.tables import Table, normalize_name, parse_numbers
from npgpt2.errors import InputError

MIN_DENSITY = 5 / 6  # the fraction of its range that a position column must fill: rows may be missing
MIN_TEXT_SHARE = 0.7  # a column divides texts if more than this fraction of its parts resemble whole texts

_POSITION_NAME = re.compile(  # the letters of a name such as Word_Number, zone or position_in_sentence
    r"(zone|pos|position|(w|word|tok|token)(insentence)?(pos|position|number|num|nr|no|index|idx|order))"
    r"(in[a-z]+)?"
)
_CONTEXT_NAMES = ("context", "prefix", "sentence", "stem", "preamble", "prompt", "frame", "stimulus")
_SENTENCE_END = re.compile(r"""[.!?。！？]["'”’“»)」]*$""")
_ONE_TEXT = "if the rows really are one text, give --one-text"


class Column(NamedTuple):
    """A column of a table whose rows are grouped into texts."""

    name: str
    texts: list[list[str]]  # its cells in each text

    def reject(self, problem: str) -> NoReturn:
        """Raise an error about this column. In `problem`, {} stands for its name as a shell argument."""
        raise InputError(f"column {self.name!r:.40} {problem.replace('{}', shlex.quote(self.name))}")


def group_rows(
    table: Table, lines: list[int], word_column: int, group_by: list[int], order_by: list[int], one_text: bool
) -> list[list[int]]:
    """Group the rows of `table` at the line numbers `lines` into texts, and return each text's line numbers.

    Rows that agree in the column indices `group_by` form a text, sorted by the columns `order_by`. Raise if
    another column contradicts that grouping. `one_text` (--one-text) skips the checks for a divided text.
    """
    groups = defaultdict(list)
    for line in lines:
        key = tuple(table.rows[line][index].strip() for index in group_by)
        if "" in key:
            raise InputError(f"line {line} has no {table.header[group_by[key.index('')]]!r}: fill it in")
        groups[key].append(line)
    sort_keys = _get_sort_keys(table, lines, order_by)
    texts = [sorted(text, key=lambda line: sort_keys.get(line, ())) for text in groups.values()]
    columns = [Column(name, [table.get_cells(i, t) for t in texts]) for i, name in enumerate(table.header)]
    words = columns[word_column].texts
    others = [column for i, column in enumerate(columns) if i != word_column and any(map(any, column.texts))]
    sort_columns = [columns[index] for index in order_by]

    for column in others:
        _check_contexts(column, words, one_text)
    for index, text in enumerate(texts):
        if order_by and len({sort_keys[line] for line in text}) < len(text):
            _reject_repeats(sort_columns[-1], others, index, "so that --order-by has distinct values")
    positions_rise = any(_has_rising_positions(column) for column in others)
    for column in others:
        if not one_text and column not in sort_columns and _divides_texts(column, words, positions_rise):
            column.reject(f"seems to divide a text: add --group-by {{}}; {_ONE_TEXT}")
    for column in others:
        if not order_by and not positions_rise:
            _check_position_order(column, others, one_text)
    for previous, text in itertools.pairwise(texts):
        if not order_by and previous[-1] > text[0]:
            problem = f"has a group that comes again at line {next(n for n in previous if n > text[0])}"
            columns[group_by[-1]].reject(f"{problem}: add another --group-by, or give --order-by")
    if others and not group_by and not one_text:
        names = ", ".join(repr(column.name) for column in others)
        raise InputError(f"give --group-by for the columns that identify a text ({names:.200}); {_ONE_TEXT}")
    return texts


def _get_sort_keys(table: Table, lines: list[int], order_by: list[int]) -> dict[int, tuple[float, ...]]:
    """Return each line's numbers in the columns `order_by`."""
    keys = defaultdict[int, tuple[float, ...]](tuple)
    for index in order_by:
        cells = table.get_cells(index, lines)
        for line, cell, number in zip(lines, cells, parse_numbers(cells), strict=True):
            if number is None:
                raise InputError(
                    f"line {line} has {cell!r:.40} in column {table.header[index]!r}: --order-by takes "
                    "plain numbers with no thousands separator, or one label plus an integer, such as w2"
                )
            keys[line] += (number,)
    return keys


def _check_contexts(column: Column, words: list[list[str]], one_text: bool) -> None:
    """Raise if `column` appears to hold a separate context for each word, such as a phrase per row.

    `words` has a list for each text. With `one_text`, raise only if every text is a single row.
    """
    problem = "seems to have the words' contexts: give --context-column {} or --sentence-column {}"
    cells = list(itertools.chain(*column.texts))
    is_each_row_alone = len(cells) == len(words)
    if is_each_row_alone and sum(" " in cell for cell in cells) > len(cells) / 2:
        column.reject(problem)
    phrase_count = sum(cell.count(" ") > 1 for text in column.texts for cell in set(text))
    if phrase_count and normalize_name(column.name) in _CONTEXT_NAMES:
        rows = zip(cells, itertools.chain(*words), strict=True)
        phrase_count = max(phrase_count, sum(word.lower() not in cell.lower() for cell, word in rows))
    if phrase_count >= len(cells) / 2 and not one_text:
        column.reject(f"{problem}; {_ONE_TEXT}")


def _reject_repeats(column: Column, others: list[Column], index: int, advice: str) -> NoReturn:
    """Raise because `column` repeats in text `index`, and suggest one of `others` for --group-by."""
    cells = column.texts[index]
    distinct_counts = {"COLUMN": len(set(cells))}
    for other in others:
        if len(set(other.texts[index])) <= max(Counter(cells).values()):
            distinct_counts[other.name] = len(set(zip(other.texts[index], cells, strict=True)))
    name = max(distinct_counts, key=distinct_counts.__getitem__)
    column.reject(f"repeats within text {index + 1}: add --group-by {shlex.quote(name)}, {advice}")


def _has_position_name(column: Column) -> bool:
    """Return whether the name of `column` suggests a word index, as Word_Number and zone do."""
    return bool(_POSITION_NAME.fullmatch(re.sub("[^a-z]", "", column.name.lower())))


def _count_steps(positions: list[list[float]]) -> Counter[float]:
    """Count each difference between consecutive word positions. `positions` has a list for each text."""
    return Counter(b - a for text in positions for a, b in itertools.pairwise(text))


def _parse_positions(column: Column) -> list[list[float]]:
    """Return the numbers of `column` in each text if they appear to be word positions, or else [].

    Either the column's name must suggest positions, or its numbers must count from 0 or 1.
    """
    numbers = iter(parse_numbers(list(itertools.chain(*column.texts))))
    positions = [[n for n in itertools.islice(numbers, len(text)) if n is not None] for text in column.texts]
    values, steps = list(itertools.chain(*positions)), _count_steps(positions)
    if not any(steps) or _has_position_name(column):
        return positions if any(steps) else []  # pos may be the part of speech
    is_counter = len(values) > 2 and min(values) in (0, 1) and not any(value % 1 for value in values)
    is_permutation = all(
        p and len(set(p)) == len(p) >= MIN_DENSITY * (max(p) - min(p) + 1) for p in positions
    )
    restarts = steps[1] > steps.total() / 2 and min(steps) < 0
    return positions if is_counter and (is_permutation or restarts) else []


def _has_rising_positions(column: Column) -> bool:
    """Return whether `column` holds word positions, not just row numbers, that increase within every text.

    Print a warning if they have gaps.
    """
    positions = _parse_positions(column)
    steps = _count_steps(positions)
    is_per_text = len(positions) > 1 and len({tuple(text[:1]) for text in positions}) == 1
    if min(steps, default=0) <= 0 or not (is_per_text or _has_position_name(column)):
        return False
    if steps.total() / 2 < steps[1] < steps.total():
        gaps = f"column {column.name!r} has {steps.total() - steps[1]} gap(s)"
        print_message(f"{gaps}: if rows were removed, their words are missing from the context of later ones")
    return True


def _check_position_order(column: Column, others: list[Column], one_text: bool) -> None:
    """Raise if `column` holds word positions that decrease or repeat within a text.

    With `one_text`, each sentence may count its own words. The error may suggest one of `others` to group by.
    """
    for index, positions in enumerate(_parse_positions(column)):
        has_repeats, steps = len(set(positions)) < len(positions), _count_steps([positions])
        if has_repeats and not one_text:
            _reject_repeats(column, others, index, f"and --order-by {{}} if it is not sorted; {_ONE_TEXT}")
        if positions != sorted(positions) and not (has_repeats and steps[0] + steps[1] > steps.total() / 2):
            column.reject(f"does not rise through text {index + 1}: give --order-by {{}}")


def _divides_texts(column: Column, words: list[list[str]], positions_rise: bool) -> bool:
    """Return whether grouping by `column` too would split the texts into parts that resemble whole texts.

    `words` has a list for each text. If `positions_rise` (a column of word positions increases through
    every text), only a part that repeats the previous part counts.
    """
    are_texts = []
    for values, text in zip(column.texts, words, strict=True):
        parts, value = defaultdict(list), ""
        for cell, word in zip(values, text, strict=True):
            value = cell or value if values[0] else cell  # merged cells are saved as a value, then blanks
            parts[value].append(word)
        is_contiguous = list(itertools.chain(*parts.values())) == text
        first_words = Counter(part[0] for part in parts.values())
        for previous, part in itertools.pairwise(parts.values()):
            can_start = first_words[part[0]] > 1 or _is_capitalized(part[0])
            can_start |= is_contiguous and not _is_capitalized(text[0])  # the text may be all lowercase
            ends = _SENTENCE_END.search(previous[-1]) and (is_contiguous or _SENTENCE_END.search(part[-1]))
            is_text = bool(ends) or (can_start and len(previous) > 1 and len(part) > 1)
            are_texts.append(is_text and (part == previous or not positions_rise))
    return sum(are_texts) > MIN_TEXT_SHARE * len(are_texts)


def _is_capitalized(word: str) -> bool:
    return word.lstrip("\"'“‘„«(¿¡")[:1].isupper()
