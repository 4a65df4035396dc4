"""Parse the command line, run the command, and convert any error to one line and an exit status."""

import argparse
import inspect
from pathlib import Path
from typing import Any, NoReturn

from npgpt2 import __version__
from npgpt2.checkpoint.output_paths import check_output_path
from npgpt2.cli import arguments, check, inference, output, surprisal
from npgpt2.errors import Error, InputError

EXIT_ERROR = 2
STDIN, STDOUT = 0, 1

# `_check_outputs` relies on each command's input path being the option `file`, and its output path `output`.
COMMANDS = {
    "generate": inference.run_generate,
    "predict": inference.run_predict,
    "tokenize": inference.run_tokenize,
    "score": inference.run_score,
    "perplexity": inference.run_perplexity,
    "surprisal": surprisal.run_surprisal,
    "dump": check.run_dump,
    "check": check.run_check,
    "kit": check.run_kit,
    "export": check.run_export,
    "plot": inference.run_plot,
    "info": inference.run_info,
}


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for a usage error, so that it is printed in one line like any other."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def _print_message(self, message: str, file: object = None) -> None:
        output.write_stdout(message)  # argparse would ignore an error


def build_parser() -> Parser:
    """Return the parser for all of `COMMANDS`."""
    parser = Parser(prog="npgpt2", description="GPT-2 in pure NumPy: generate, score, and check a port.")
    parser.add_argument("--version", action="version", version=f"npgpt2 {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        description = inspect.getdoc(command) or ""
        subparser = subparsers.add_parser(name, help=description.partition("\n")[0], description=description)
        subparser.set_defaults(run=command)
        for flags in arguments.COMMAND_FLAGS[command]:
            flags.add_to(subparser)
    return parser


def run_command(argv: list[str] | None) -> int:
    """Run the command that `argv` (default: `sys.argv`) names, and return its exit status."""
    output.configure_streams()
    try:
        args = build_parser().parse_args(argv)
        if "text" in args:
            arguments.resolve_input(args)
        _check_outputs(vars(args))
        return int(args.run(args) or 0)
    except BrokenPipeError:
        return 0
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        message = "out of memory: use fewer or shorter inputs, or a smaller model"
    except Error as error:
        message = str(error)
    finally:
        output.write_stderr("")  # flushes any warning, which could otherwise change the exit status
    output.print_message(f"error: {message}")
    return EXIT_ERROR


def _check_outputs(options: dict[str, Any]) -> None:
    """Raise if stdout or the `output` option would overwrite the input, or `output` a file of the model."""
    file = options.get("file")
    input_files: list[Path | int] = [STDIN if file == "-" else Path(file)] if file else []
    if file and Path(file).is_dir():  # a directory of tensor files
        input_files += [path for path in Path(file).iterdir() if path.suffix in (".npy", ".bin")]
    check_output_path(STDOUT, input_files=input_files)
    if path := options.get("output"):
        check_output_path(path, map(options.get, ("model", "config", "tokenizer")), input_files)
