"""The commands for porting: `dump`, `check`, `kit` and `export`.

A port is another implementation of GPT-2. A dump is a set of named tensors saved from one run of a model.
A probe checkpoint has weights that enable one part of the model at a time.
"""

import argparse
from contextlib import suppress
from typing import Any

import npgpt2
from npgpt2 import exporting, plots
from npgpt2.cli import arguments
from npgpt2.cli.arguments import DEFAULT_MODEL, flag, load_model, load_tokenizer, model_flags
from npgpt2.cli.output import print_json, print_message, print_text, to_json
from npgpt2.errors import InputError

DEFAULT_TIMEOUT = 300


class _ParseIds(argparse.Action):
    """Stores integers, which are separated by spaces or commas, as one list."""

    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, name: str | None = None) -> None:
        try:
            setattr(args, self.dest, list(map(int, " ".join(values).replace(",", " ").split())))
        except ValueError as error:
            parser.error(f"{name} takes integers: {error}")


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().replace(",", "x").split("x")
    if len(sizes) != 2 or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected two integers, such as 4x64, got {text!r}")
    return tuple(map(int, sizes))


def _read_text_or_ids(args: argparse.Namespace) -> Any:
    """Return the input text, the list from --ids, or None if there is neither."""
    text = arguments.read_input_text(args)
    if text is not None and args.ids is not None:
        raise InputError("give a text or --ids, not both")
    return args.ids if text is None else text


def _report_output(args: argparse.Namespace, message: str, **fields: object) -> None:
    """Print `message`. With --json, print instead an object with the output path and `fields`."""
    if args.json:
        print_json({"output": args.output, **fields})
    else:
        print_message(message)


@arguments.text_flags("PROMPT")
@flag("--ids", nargs="+", action=_ParseIds, help="token ids, in place of a prompt")
@flag("--targets", nargs="+", action=_ParseIds, help="one for each token: adds the loss and gradients")
@flag("-o", "--output", required=True, metavar="OUT", help="a .safetensors or .npz file, or a new directory")
@flag("--raw", action="store_true", help="write .bin files into the directory, not .npy")
@flag("--names", nargs="+", help="names or patterns such as 'h.*.resid_post' (default: all)")
@model_flags
def run_dump(args: argparse.Namespace) -> None:
    """Write the reference activations, and with --targets the gradients, computed in float64.

    They are stored as float32, or as float64 with --dtype float64.

    example:
      npgpt2 dump "Hello world" -o reference.safetensors
    """
    if (ids := _read_text_or_ids(args)) is None:
        raise InputError("give either a prompt or --ids")
    options = arguments.get_options(args, "names", "targets", "raw")
    arrays = npgpt2.dump(load_model(args), ids, args.output, **options)
    shapes = {name: array.shape for name, array in arrays.items()}
    message = f"wrote {len(arrays) - 1} arrays for {len(arrays['input_ids'])} tokens to {args.output}"
    _report_output(args, message, shapes=shapes)


@arguments.Flags
def _add_dump_or_command_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    dump_help = "a .safetensors or .npz file, a directory of .npy or .bin, or llm.c's debug state"
    add("file", nargs="?", metavar="DUMP", help=dump_help)
    add("--command", help="a command line with {checkpoint} and {ids}, run with no shell")


@_add_dump_or_command_flags
@flag("--format", help="of the checkpoints: safetensors (default), llm.c or raw")
@flag("--timeout", type=float, help=f"seconds for each run (default: {DEFAULT_TIMEOUT})")
@flag("--precision", help="float32, tf32, float16 or bfloat16 (default: inferred)")
@flag("--plot", dest="output", metavar="OUT.png", help="draw each error against its tolerance")
@model_flags
def run_check(args: argparse.Namespace) -> int:
    """Check another implementation, from its logits or its dump, and name its bugs.

    --command runs your program on probe checkpoints. {checkpoint} becomes a directory, and {ids} one
    argument for each token id. The program prints the logits of every position, or of the last ones. If it
    has hard-coded sizes, pass them with --config, such as --config gpt2.

    A dump may hold activations, gradients and optimizer steps. A text file of token ids is checked as the
    output of the port's tokenizer: see `npgpt2 export --format tokenizer`.

    The exit status is 0 for PASS, and 1 for FAIL or UNDECIDED.

    example:
      npgpt2 check --command './my_gpt2 {checkpoint} {ids}'
      npgpt2 check my-dump -m kit
    """
    # Imported here, so that other commands start without the checker.
    from npgpt2.crosscheck.probes.output import PortCommand
    from npgpt2.crosscheck.tokenizer.check import check_tokenizer
    from npgpt2.crosscheck.tokenizer.vectors import holds_token_ids

    report: npgpt2.Report | npgpt2.TokenizerReport
    if args.command is not None:
        if args.model != DEFAULT_MODEL or args.revision or args.tokenizer:
            raise InputError("--command writes its own checkpoints: use --config, not -m or --tokenizer")
        command = PortCommand(args.command, DEFAULT_TIMEOUT if args.timeout is None else args.timeout)
        report = npgpt2.check_function(command, args.config, args.format or "safetensors", args.precision)
    elif args.format or args.timeout is not None:
        raise InputError(f"--format and --timeout apply to --command, but {args.file} is a dump")
    elif not holds_token_ids(args.file):
        report = npgpt2.check(load_model(args), args.file, args.precision)
    elif args.output or args.precision:
        raise InputError(f"--plot and --precision apply to a dump, but {args.file} holds token ids")
    else:
        report = check_tokenizer(load_tokenizer(args), args.file)
    with suppress(BrokenPipeError):  # a closed pipe must not change the exit status
        print_text(to_json(report.as_dict()) if args.json else str(report))
    if args.output and isinstance(report, npgpt2.Report):
        plots.save(plots.check(report), args.output)
    return 0 if report.passed else 1


@flag("-o", "--output", required=True, metavar="DIRECTORY", help="a new or empty directory")
@flag("--seed", type=int, default=0, help="of the weights and inputs (default: 0)")
@flag("--scale-by-layer", action="store_true", help="set scale_attn_by_inverse_layer_idx in its config")
@flag("--json", action="store_true", help="print JSON")
def run_kit(args: argparse.Namespace) -> None:
    """Write the conformance kit: a small model and its reference tensors, for a port's own tests.

    example:
      npgpt2 kit -o kit
    """
    npgpt2.kit(args.output, seed=args.seed, scale_by_layer=args.scale_by_layer)
    advice = f"check a dump of it with: npgpt2 check DUMP -m {args.output}"
    _report_output(args, f"wrote the kit to {args.output}; {advice}", seed=args.seed)


@flag("-o", "--output", required=True, metavar="DIRECTORY", help="new or empty, except for llm.c")
@flag("--format", choices=exporting.FORMATS, default="llm.c", help="(default: %(default)s)")
@arguments.text_flags()
@flag("--ids", nargs="+", action=_ParseIds, help="token ids, in place of a text")
@flag("--targets", nargs="+", action=_ParseIds, help="one for each id (default: the next id)")
@flag("--batch", type=_parse_shape, metavar="BxT", help="cut B sequences of T tokens from the input's start")
@model_flags
def run_export(args: argparse.Namespace) -> None:
    """Write files for a port: llm.c's, raw weights, or test vectors for its tokenizer.

    formats:
      llm.c      its checkpoints in float32 and bfloat16, and its tokenizer
      raw        a file for each weight, a manifest, and the tokenizer format's files
      tokenizer  the tokenizer's files, and test texts with their ids; the weights are not read

    With a text or --ids, the logits, loss and gradients for them are written too.

    example:
      npgpt2 export -o llm.c -f story.txt --batch 4x64
    """
    options = arguments.get_options(args, "format", "targets", "batch") | {"ids": _read_text_or_ids(args)}
    exporting.check_options(**options)
    source = load_tokenizer(args) if args.format == "tokenizer" else load_model(args)
    paths = exporting.export(source, args.output, **options)
    names = ", ".join(path.name for path in paths) if len(paths) < 8 else f"{len(paths)} files"
    _report_output(args, f"wrote {names} to {args.output}", files=list(map(str, paths)))
