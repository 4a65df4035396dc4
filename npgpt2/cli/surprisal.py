"""The command `surprisal`: convert its input to a table of words, score them, and write the table back.

A text is a sequence of words that is scored as a unit, optionally after a context, which is not scored.
A row's key is its integer key in the dict `Table.rows`.
"""

import argparse
import itertools
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from npgpt2.cli import arguments, output
from npgpt2.cli.arguments import Flags, flag
from npgpt2.cli.grouping import group_rows
from npgpt2.cli.tables import MAX_HEADER_LINE, Header, Table, find_header, normalize_name, read_table
from npgpt2.errors import InputError
from npgpt2.files import write_atomically
from npgpt2.scoring.surprisal import Word

NEW_COLUMNS = ["surprisal", "uncorrected"]
_PLAIN_TEXT_ADVICE = "if it is plain text, give --one-text or --lines"
_COLUMN_ADVICE = "name the column of words with --word-column, or of sentences with --sentence-column"


class Stimuli(NamedTuple):
    """A table with a row for each word, grouped into texts."""

    table: Table
    word_column: int
    texts: list[list[int]]  # the keys of each text's rows, in reading order
    contexts: list[str] | None = None  # one for each text
    is_split_into_words: bool = True  # by the user; otherwise running text was split at its whitespace


@Flags
def _grouping_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how rows form texts").add_argument
    column: dict[str, Any] = {"type": arguments.decode_argument, "metavar": "COLUMN"}
    columns: dict[str, Any] = column | {"action": "append", "default": []}
    add("--word-column", **column, help="the table's words (default: word)")
    add("--group-by", **columns, help="rows that agree in this column are one text; repeatable")
    add("--order-by", **columns, help="sort each text by this column; repeatable")
    add("--one-text", action="store_true", help="the table, or each group, is one text")
    add("--sentence-column", **column, help="each row is a text; the output has a row for each word")
    add("--context-column", **column, help="score each row after its own context")
    add("--lines", action="store_true", help="each line of plain text is a separate text")
    join_help = 'the word separator, "" for Chinese (default: a space, but none before closing punctuation)'
    add("--join-with", type=arguments.decode_argument, metavar="TEXT", help=join_help)


@flag("file", metavar="FILE", help="a text or a table; - is standard input")
@flag("-o", "--output", metavar="OUT", help="a .csv, .tsv or .json file (default: standard output)")
@flag("--bits", action="store_true", help="in bits rather than nats")
@flag("--decimal", choices=[".", ","], metavar="SEP", help=". or , (default: as in the table's numbers)")
@arguments.verbatim_flag
@arguments.encoding_flag
@_grouping_flags
@arguments.scoring_flags
def run_surprisal(args: argparse.Namespace) -> None:
    """Print the surprisal of each word of a text, or add it to a table of words.

    A CSV or TSV table comes back with the same rows, and the columns surprisal and uncorrected. If it has
    other columns than its words, give --group-by, --one-text, --sentence-column or --context-column.

    example:
      npgpt2 surprisal stimuli.csv --group-by item --group-by condition -o scored.csv
    """
    suffix = Path(args.output or "").suffix.lower()
    if {suffix, Path(args.file).suffix.lower()} & {".xlsx", ".xls", ".ods"}:
        raise InputError("workbooks are neither read nor written: use CSV (in Excel, Save As 'CSV UTF-8')")
    text, bom = arguments.read_file(args.file, args.encoding)
    stimuli = _read_stimuli(text, args)
    if duplicates := set(NEW_COLUMNS) & set(stimuli.table.header):
        raise InputError(f"the table already has a column named {min(duplicates)!r}: rename or remove it")
    if not any(stimuli.texts):
        raise InputError(f"{args.file} has no words")
    is_json = args.json or suffix == ".json"
    with nullcontext() if args.output in (None, "-") else write_atomically(args.output) as path:
        words = _score_stimuli(stimuli, args)
        text = _format_json(stimuli.table, words) if is_json else _format_table(stimuli, words, suffix, args)
        if path is None:
            output.print_text(text, end="")
            return
        with path.open("w", encoding="utf-8" if is_json else args.encoding, newline="") as file:
            file.write("" if is_json else bom)  # without it, Excel assumes the system's code page
            file.write(output.escape_controls(text) if file.isatty() else text)


def _read_stimuli(text: str, args: argparse.Namespace) -> Stimuli:
    """Parse `text`, a table or plain text, as the flags in `args` direct."""
    name = args.sentence_column or args.word_column
    is_by_row, is_by_group = args.sentence_column or args.context_column, args.group_by or args.order_by
    is_table = name or is_by_row or is_by_group or Path(args.file).suffix.lower() in (".csv", ".tsv")
    if args.lines and (is_table or args.one_text):
        raise InputError("--lines is for plain text: see --group-by and --sentence-column for tables")
    if is_by_row and (is_by_group or args.one_text):
        raise InputError(
            "with --sentence-column or --context-column each row is a text: "
            "leave out --group-by, --order-by and --one-text"
        )
    if args.sentence_column and args.word_column:
        raise InputError("give --sentence-column or --word-column, not both")
    if args.lines:
        rows = {i: [str(i), line] for i, line in enumerate(text.split("\n"), 1) if line.strip()}
        return _split_sentences(Table(["text", ""], rows, "\t"), 1, ["word"])
    header = find_header(text, name or "word")
    if not is_table and not _detect_table(text, header, args.one_text):
        return _split_sentences(Table([""], {1: [text]}, "\t"), 0, ["word"])
    if header is None:
        problem = f"no column is named {name or 'word'!r} in the first {MAX_HEADER_LINE} lines"
        raise InputError(f"{problem}: {_COLUMN_ADVICE}")
    if header.alternative is not None and name is None:
        problem = f"line {header.alternative + 1} or line {header.line_index + 1} could be the header"
        raise InputError(f"{problem}: {_COLUMN_ADVICE}")
    return _group_into_texts(read_table(text, header), name or "word", args)


def _detect_table(text: str, header: Header | None, one_text: bool) -> bool:
    """Return whether `text` is a table, given its candidate `header`: prose too may have a cell "word".

    If that is ambiguous, raise, or with `one_text` return False.
    """
    lines = text[:100_000].split("\n")
    sample = list(filter(str.strip, lines))[:MAX_HEADER_LINE]
    if header and any(header.cells[1:]):
        has_names = all(re.fullmatch(r"\w*", cell) for cell in header.cells)
        has_rows = len(sample) > 1 and header.delimiter in sample[-1]
        if f"{header.delimiter} " not in lines[header.line_index] or (has_names and has_rows):
            return True
    elif header and header.alternative is None:
        if sample[0] == lines[header.line_index] and all(len(line.split()) == 1 for line in sample):
            return True
        if not one_text:
            advice = f"if line {header.line_index + 1} is a header, give --word-column word"
            raise InputError(f"{advice}; {_PLAIN_TEXT_ADVICE}")
    if len(sample) > 1 and all(re.search(r"\S[\t;,|]\S", line) for line in sample) and not one_text:
        raise InputError(f"if this is a table, give --word-column or --sentence-column; {_PLAIN_TEXT_ADVICE}")
    return False


def _group_into_texts(table: Table, name: str, args: argparse.Namespace) -> Stimuli:
    """Group `table` into texts. Its column `name` has a word per row, or with --sentence-column a text."""
    column = table.find_column(name)
    context_column = table.find_column(args.context_column) if args.context_column else None
    if context_column == column:
        raise InputError(f"column {args.context_column!r} cannot be its own context")
    lines = [line for line, row in table.rows.items() if row[column].strip() or args.sentence_column]
    contexts = None if context_column is None else [table.rows[line][context_column] for line in lines]
    if args.sentence_column:
        if len(table.header) == 1:  # nothing else would identify the sentences
            rows = {line: [*row, str(i)] for i, (line, row) in enumerate(table.rows.items(), 1)}
            table = Table([*table.header, "text"], rows, table.delimiter)
        return _split_sentences(table, column, ["position", "word"])._replace(contexts=contexts)
    for line, word in zip(lines, table.get_cells(column, lines), strict=True):
        if "\n" in word:
            raise InputError(f'the word on line {line} spans several lines: is a " not closed?')
    if contexts is not None:
        return Stimuli(table, column, [[line] for line in lines], contexts)
    group_by, order_by = _find_columns(table, args.group_by), _find_columns(table, args.order_by)
    return Stimuli(table, column, group_rows(table, lines, column, group_by, order_by, args.one_text))


def _find_columns(table: Table, names: list[str]) -> list[int]:
    """Return the column indices of `names`. A name that is not in the header is split at its commas."""
    header = set(map(normalize_name, table.header))
    groups = [[name] if normalize_name(name) in header else name.split(",") for name in names]
    return [table.find_column(name) for group in groups for name in group]


def _split_sentences(table: Table, column: int, new_names: list[str]) -> Stimuli:
    """Return a new table with a row for each word of the sentences in `column`. Each sentence is a text.

    It omits `column`, and ends with the columns `new_names`: ["word"] or ["position", "word"].
    """
    header = table.header[:column] + table.header[column + 1 :]
    existing = set(map(normalize_name, header))
    header += [f"{table.header[column].strip()}_{name}" if name in existing else name for name in new_names]
    rows, keys, texts = dict[int, list[str]](), itertools.count(), []
    for row in table.rows.values():
        other_cells, words = row[:column] + row[column + 1 :], row[column].split()
        texts.append([next(keys) for _ in words])
        for position, (key, word) in enumerate(zip(texts[-1], words, strict=True), 1):
            rows[key] = other_cells + [str(position), word][-len(new_names) :]
        if not words:
            rows[next(keys)] = other_cells + [""] * len(new_names)
    return Stimuli(Table(header, rows, table.delimiter), len(header) - 1, texts, is_split_into_words=False)


def _score_stimuli(stimuli: Stimuli, args: argparse.Namespace) -> dict[int, Word]:
    """Load the model that `args` names, and return each word's surprisal under the key of its row."""
    texts = [stimuli.table.get_cells(stimuli.word_column, keys) for keys in stimuli.texts]
    with output.show_progress() as report_progress:
        results = arguments.load_model(args).surprisal(
            texts if stimuli.is_split_into_words else list(map(" ".join, texts)),
            stimuli.contexts,
            is_split_into_words=stimuli.is_split_into_words,
            progress=report_progress,
            **arguments.get_options(args, "bits", "join_with", *arguments.SCORING_OPTIONS),
        )
    words: dict[int, Word] = {}
    for keys, result in zip(stimuli.texts, results, strict=True):
        words.update(zip(keys, result, strict=True))
    return words


def _format_table(stimuli: Stimuli, words: dict[int, Word], suffix: str, args: argparse.Namespace) -> str:
    """Return the table with its new columns, in the input's format unless `suffix` names another."""
    table = stimuli.table
    decimal = args.decimal or table.infer_decimal_separator(stimuli.word_column)
    delimiter = {".tsv": "\t", ".csv": ";" if table.delimiter == ";" else ","}.get(suffix, table.delimiter)
    rows = [table.header + NEW_COLUMNS]
    for key, row in table.rows.items():
        values = [f"{getattr(words[key], name):.6f}" if key in words else "" for name in NEW_COLUMNS]
        rows.append(row + [value.replace(".", decimal) for value in values])
    return "".join(output.format_csv(rows, delimiter, args.verbatim))


def _format_json(table: Table, words: dict[int, Word]) -> str:
    """Return the table with its new columns as a JSON list, with an object for each row."""
    names: dict[str, None] = {}
    for index, name in enumerate(table.header, 1):
        while not name or name in names:
            name += f"#{index}"
        names[name] = None
    lines = []
    for key, row in table.rows.items():
        scores = {name: getattr(words.get(key), name, None) for name in NEW_COLUMNS}
        lines.append(output.to_json(dict(zip(names, row, strict=True)) | scores))
    return "[" + ",\n".join(lines) + "]\n"
