"""Parse tables, and the numbers in them, as spreadsheets, pandas and R save them.

The tables hold text to score, with a word or a sentence in each row, so a cell may be a punctuation mark.
"""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from npgpt2.errors import InputError

MAX_HEADER_LINE, MAX_CELLS = 50, 100_000_000
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1,250 may be either 1250 or 1.25
_DECIMAL = re.compile(r"[+-]?[0-9]*+[.,][0-9]*+([eE][+-]?[0-9]++)?")
_LABELED_INTEGER = re.compile(r"([^\W\d]\D*)(\d{1,15})")  # w2, or w-2 if every cell has the dash
_LABELED_SIGNED_INTEGER = re.compile(r"([^\W\d]\D*?)([+-]?\d{1,15})")  # crit-1, crit+1

Rows: TypeAlias = dict[int, list[str]]  # each row's cells, under the line number at which it starts


class Table(NamedTuple):
    """A parsed CSV or TSV file."""

    header: list[str]
    rows: Rows  # each as long as the header; none empty
    delimiter: str

    def find_column(self, name: str) -> int:
        """Return a column's index. Case and surrounding spaces matter only to tell two columns apart."""
        indices = [i for i, cell in enumerate(self.header) if normalize_name(cell) == normalize_name(name)]
        indices = [i for i in indices if self.header[i] == name] or indices
        if len(indices) != 1:
            count = "more than one column" if indices else "no column"
            raise InputError(f"the table has {count} named {name!r}; it has {', '.join(self.header):.200}")
        return indices[0]

    def get_cells(self, column: int, lines: Iterable[int]) -> list[str]:
        """Return the stripped cells of `column` in the rows that start at `lines`."""
        return [self.rows[line][column].strip() for line in lines]

    def infer_decimal_separator(self, word_column: int) -> str:
        """Return the decimal separator, "." or ",", of the numbers in all columns except `word_column`."""
        counts = Counter[str]()
        for column in set(range(len(self.header))) - {word_column}:
            cells = [cell for cell in self.get_cells(column, self.rows) if cell not in ("", "NA")]
            for separator in ".,":
                if separator != self.delimiter or not all(map(_THOUSANDS.fullmatch, cells)):
                    counts[separator] += len(_find_decimals(cells, separator))
        if self.delimiter == ";":
            return "." if counts["."] >= max(1, counts[","]) else ","
        return "," if counts[","] and not counts["."] else "."  # beside decimal points, 2,4 is a list


class Header(NamedTuple):
    """The line of a text that names its columns."""

    line_index: int
    delimiter: str
    cells: list[str]
    alternative: int | None  # the index of an earlier line that could be the header, if this is a data row


def normalize_name(name: str) -> str:
    """Return a column's `name` in the form in which names are compared."""
    return name.strip().casefold()


def _find_decimals(cells: list[str], separator: str) -> list[str]:
    """Return the cells that contain `separator`, or [] unless it is clearly their decimal separator."""
    decimals = [cell for cell in cells if separator in cell and cell != separator]
    if len(decimals) < len(cells) and all(map(_THOUSANDS.fullmatch, decimals)):
        return []
    return decimals if all(map(_DECIMAL.fullmatch, decimals)) else []


def parse_numbers(cells: list[str]) -> list[float | None]:
    """Return the number in each of a column's `cells`, or None for a cell that is invalid or ambiguous.

    If all cells are integers with the same text prefix, as in "w1" and "w2", the prefix is ignored.
    """
    for pattern in (_LABELED_INTEGER, _LABELED_SIGNED_INTEGER):
        matches = list(itertools.takewhile(bool, map(pattern.fullmatch, cells)))
        if len(matches) == len(cells) and len({match[1] for match in matches if match}) == 1:
            return [int(match[2]) for match in matches if match]
    ambiguous = {separator for separator in ".," if not _find_decimals(cells, separator)}
    ambiguous.add("_")  # float would read 1_2, for sentence 1 and word 2, as 12
    numbers = {}
    for cell in set(cells):
        with suppress(ValueError):
            if ambiguous.isdisjoint(cell) and math.isfinite(number := float(cell.replace(",", "."))):
                numbers[cell] = number
    return list(map(numbers.get, cells))


def find_header(text: str, name: str) -> Header | None:
    """Return the first line of `text` with a cell equal to the column name `name`, or None if there is none.

    A line with several cells is preferred, since a line with one cell may be a title above the table.
    """
    lines, fallback = io.StringIO(text[:100_000]).readlines(), None
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        # Tab comes first, so that a single column is not split at its commas. R's write.table uses spaces.
        for delimiter in "\t,;| " if line.startswith('"') and line.rstrip().endswith('"') else "\t,;|":
            rows = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=delimiter != " ")
            names = list(map(normalize_name, cells := next(rows)))
            if normalize_name(name) not in names:
                continue
            column = names.index(normalize_name(name))
            earlier_rows = csv.reader(lines[:index], delimiter=delimiter, quoting=csv.QUOTE_NONE)
            alternatives = (i for i, row in enumerate(earlier_rows) if _could_be_header(row, cells, column))
            header = Header(index, delimiter, cells, next(alternatives, None))
            has_columns = any(cells[1:]) and len(next(filter(any, rows), [])) > 1
            if has_columns and (fallback is None or header.alternative is None):
                return header
            fallback = fallback or header
    return fallback


def _could_be_header(row: list[str], data_row: list[str], column: int) -> bool:
    """Return whether `row` has at least as many non-empty cells as `data_row`, and one word in `column`."""
    is_filled = len(row) > column and sum(map(bool, row[1:])) >= sum(map(bool, data_row[1:]))
    return is_filled and len(row[column].split()) == 1


def read_table(text: str, header: Header) -> Table:
    """Parse the table that starts at `header`, skipping empty rows and repeats of a multi-column header."""
    text, delimiter = text.split("\n", header.line_index)[-1], header.delimiter
    rows = _parse_rows(text, header.line_index + 1, delimiter)
    names = rows.pop(header.line_index + 1)
    rows = {line: row for line, row in rows.items() if row != names or not any(names[1:])}
    if _has_row_names(rows, len(names), is_quoted=text.startswith('"')):
        names = ["", *names]
    # An extra comma may belong to a word, unless every line ends with one.
    is_comma_ambiguous = delimiter == "," and len(set(map(len, rows.values()))) > 1
    for line, row in rows.items():
        if len(row) > len(names) and (is_comma_ambiguous or "".join(row[len(names) :]).strip()):
            raise InputError(
                f"line {line} has {len(row)} cells, but the header has {len(names)}: "
                f"put a cell that contains {delimiter!r} in double quotes"
            )
    width = max(i + 1 for row in (names, *rows.values()) for i, cell in enumerate(row) if cell.strip())
    if width * len(rows) > MAX_CELLS:
        raise InputError(f"the table has more than the limit of {MAX_CELLS:,} cells: split it")
    for row in (names, *rows.values()):
        row[:] = row[:width] + [""] * (width - len(row))
    return Table(names, rows, delimiter)


def _has_row_names(rows: Rows, width: int, is_quoted: bool) -> bool:
    """Return whether each row starts with a unique name that has no header cell, as in R's write.table."""
    names = {row[0] for row in rows.values()}
    if {len(row) for row in rows.values()} != {width + 1} or len(names) < len(rows):
        return False
    is_numbered = len(rows) > 1 and all(name.replace(".", "").isdigit() for name in names)
    return is_quoted or (is_numbered and any(row[-1] for row in rows.values()))


def _parse_rows(text: str, first_line: int, delimiter: str) -> Rows:
    """Return the non-empty rows of `text` by line number, counting from `first_line`.

    A CSV dialect with no multiline cells is preferred: a `"` may be a word, and not CSV's quote.
    """
    errors, header = list[str](), text.partition("\n")[0]
    skips_spaces = f"{delimiter} " in header and delimiter != " "
    # Quotes that a cell does not need are text in a TSV file whose header has none. Elsewhere they mean that
    # all strings are quoted, as by R, which writes a missing value as NA and the string as "NA".
    plain_quoted_cell = rf'(?m)(^|[{delimiter}])"[^\t\n",;|]++"([{delimiter}]|$)'
    has_optional_quotes = '"' in text and re.search(plain_quoted_cell, text)
    is_bare_tsv = delimiter == "\t" and '"' not in header
    has_missing = has_optional_quotes and not is_bare_tsv and "NA" in text
    masked_text = text.replace('"NA"', '"na"') if has_missing else ""  # where only missing values are NA

    def parse(**dialect: Any) -> tuple[Rows, list[str]]:
        """Return the rows, and those of their cells that span several lines."""
        dialect |= {"delimiter": delimiter, "skipinitialspace": skips_spaces, "strict": True}
        reader = csv.reader(io.StringIO(text), **dialect)
        masked_reader = csv.reader(io.StringIO(masked_text), **dialect)
        rows, line = {}, first_line
        try:
            for row in reader:
                for index, cell in enumerate(next(masked_reader, [])):
                    if cell == "NA":
                        row[index] = ""
                if "".join(row).strip():
                    rows[line] = row
                line = first_line + reader.line_num
        except csv.Error as error:
            errors.append(f'line {line} cannot be parsed ({error}): write the word " as """"')
            return {}, []
        return rows, [cell for row in rows.values() for cell in row if "\n" in cell]

    rows, multiline_cells = parse()
    are_passages = delimiter not in header and all(" " in cell.partition("\n")[0] for cell in multiline_cells)
    if rows and (not multiline_cells or are_passages) and not (is_bare_tsv and has_optional_quotes):
        return rows
    if '"' in header:  # R's write.table escapes with a backslash
        other_rows, other_multiline_cells = parse(escapechar="\\", doublequote=False)
    else:
        other_rows, other_multiline_cells = parse(quoting=csv.QUOTE_NONE)
    is_rectangular = len({len(row) for line, row in other_rows.items() if line > first_line}) <= 1
    has_merged_rows = is_bare_tsv and any("\t" in cell for cell in multiline_cells)
    if other_rows and not other_multiline_cells and (is_rectangular or has_merged_rows):
        return other_rows
    if not rows:
        raise InputError(errors[0])
    return rows
