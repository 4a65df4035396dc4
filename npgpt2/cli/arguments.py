"""Declare a command's flags, and load the model, tokenizer or text that the shared flags specify.

A command is a function of the parsed arguments. Its docstring is its help, and its decorators add its flags.
"""

import argparse
import codecs
import io
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO, TypeAlias

from npgpt2 import loading
from npgpt2.errors import InputError
from npgpt2.model import Model
from npgpt2.tokenizer import Tokenizer

Command: TypeAlias = Callable[[argparse.Namespace], int | None]  # returns the exit status; None is 0

DEFAULT_MODEL = "openai-community/gpt2"
SCORING_OPTIONS = "bos", "window", "stride", "special_tokens"
BOM = "\ufeff"  # the byte-order mark, which an encoding such as utf-16-le leaves in the text
MAX_TEXT_CHARACTERS = 100_000_000  # in memory at once
COMMAND_FLAGS: dict[Command, list["Flags"]] = defaultdict(list)


@dataclass
class Flags:
    """A decorator that gives a command the flags that the function `add_to` adds to a parser."""

    add_to: Callable[[argparse.ArgumentParser], object]

    def __call__(self, command: Command) -> Command:
        COMMAND_FLAGS[command].insert(0, self)
        return command


def flag(*names: str, **options: Any) -> Flags:
    """Return a decorator that adds one flag to a command. It takes the arguments of `add_argument`."""
    return Flags(lambda parser: parser.add_argument(*names, **options))


def get_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the values in `args` of those `names` that it has, as a dict of keyword arguments."""
    return {name: getattr(args, name) for name in names if name in args}


def decode_argument(argument: str) -> str:
    """Return `argument` decoded as UTF-8. In the C locale, Python leaves bytes beyond ASCII undecoded."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8")


def _parse_encoding(name: str) -> str:
    """Return the canonical name of the text encoding `name`, without the suffix -sig."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return codecs.lookup(name).name.removesuffix("-sig")


encoding_flag = flag("--encoding", type=_parse_encoding, default="utf-8", help="of the file (default: UTF-8)")
verbatim_flag = flag("--verbatim", action="store_true", help="no apostrophe before a spreadsheet formula")
special_tokens_flag = flag(
    "--special-tokens",
    action=argparse.BooleanOptionalAction,
    default=True,
    help="read <|endoftext|> in the text as that token (default)",
)


def text_flags(metavar: str = "TEXT", help_text: str = "- reads standard input") -> Flags:
    """Return the flags that `read_input_text` and `open_lines` read: a text, or -f FILE."""

    def add_to(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("text", nargs="?", type=decode_argument, metavar=metavar, help=help_text)
        parser.add_argument("-f", "--file", help="read it from a file; - is standard input")
        encoding_flag.add_to(parser)

    return Flags(add_to)


@Flags
def model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load_model` reads, and --json."""
    add = parser.add_argument_group("model").add_argument
    model_help = "a Hub id, a directory, a .safetensors file or an llm.c checkpoint (default: %(default)s)"
    add("-m", "--model", default=DEFAULT_MODEL, help=model_help)
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--config", help="a preset, a config.json or JSON text, in place of the model's")
    add("--tokenizer", help="a Hub id or a directory, in place of the model's own")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--dtype", default="float32", help="float32 (default), float64, or float16 on a GPU")
    parser.add_argument("--json", action="store_true", help="print JSON")


@Flags
def scoring_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of every command that scores a text, including the model's."""
    add = parser.add_argument
    add("--window", type=int, metavar="N", help="tokens in one forward pass (default: the context length)")
    add("--stride", type=int, metavar="N", help="tokens from one window to the next (default: half a window)")
    special_tokens_flag.add_to(parser)
    model_flags.add_to(parser)


def load_model(args: argparse.Namespace) -> Model:
    """Return the model that the `model_flags` in `args` name."""
    options = get_options(args, "revision", "config", "tokenizer", "device", "dtype")
    return loading.from_pretrained(args.model, **options)


def load_tokenizer(args: argparse.Namespace) -> Tokenizer:
    """Return the tokenizer that `load_model(args)` would have, without reading any weights."""
    if args.tokenizer is not None:
        return loading.load_tokenizer(args.tokenizer)
    return loading.load_tokenizer(args.model, args.revision, args.config)


def resolve_input(args: argparse.Namespace) -> None:
    """Validate the `text_flags` in `args`, and set `args.file` to "-" if the input is standard input.

    That is so for the text "-", and for a command with `defaults_to_stdin` whose only input is redirected.
    """
    if args.text is not None and args.file is not None:
        raise InputError("give a text or -f FILE, not both")
    if args.text == "-":
        args.text, args.file = None, "-"
    if args.text is None and args.file is None and "defaults_to_stdin" in args and sys.stdin is not None:
        with suppress(OSError):  # it has no file descriptor
            if not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):  # a terminal, or the null device
                args.file = "-"


def read_input_text(args: argparse.Namespace) -> str | None:
    """Return the text argument, or the file's text without its final line end, or else None."""
    return args.text if args.file is None else read_file(args.file, args.encoding)[0].removesuffix("\n")


def read_file(path: str, encoding: str) -> tuple[str, str]:
    """Return the text of the file `path` ("-" is standard input), and separately its BOM or ""."""
    with _open_text(path, encoding) as file:
        text = _check_length(file.read(MAX_TEXT_CHARACTERS + 1), path)
    return text.removeprefix(BOM), BOM if text.startswith(BOM) else ""


@contextmanager
def open_lines(args: argparse.Namespace) -> Iterator[Iterator[list[str]]]:
    """Yield an iterator over chunks of the non-blank lines of the text argument or the file."""
    if args.file is None and args.text is None:
        raise InputError("give the lines with -f FILE; - is standard input")
    with io.StringIO(args.text, None) if args.file is None else _open_text(args.file, args.encoding) as file:
        yield read_lines(file)


def read_lines(file: TextIO, chunk_characters: int = 100_000) -> Iterator[list[str]]:
    """Yield the non-blank lines of `file`, in lists of about `chunk_characters` characters."""
    lines, character_count = [], 0
    while line := _check_length(file.readline(MAX_TEXT_CHARACTERS + 1), "a line"):
        line = line.removeprefix(BOM)  # of any line, since files are concatenated with theirs
        if line.strip():
            lines.append(line.removesuffix("\n"))
            character_count += len(line)
        if character_count >= chunk_characters:
            yield lines
            lines, character_count = [], 0
    if lines:
        yield lines


def _check_length(text: str, name: str) -> str:
    """Return `text`. Raise an error that calls it `name` if it exceeds `MAX_TEXT_CHARACTERS`."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{name} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters: split it")
    return text


@contextmanager
def _open_text(path: str, encoding: str) -> Iterator[TextIO]:
    """Open the text file `path`, or standard input for "-", with universal newlines."""
    is_stdin = path == "-"
    if is_stdin and sys.stdin is None:
        raise InputError("cannot read standard input: it is closed")
    try:
        with open(sys.stdin.fileno() if is_stdin else path, encoding=encoding, closefd=not is_stdin) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding.upper()} text: save it as UTF-8, or give its encoding "
            "(--encoding cp1252 for a CSV file from Excel, --encoding utf-16 for 'Unicode text')"
        ) from error
