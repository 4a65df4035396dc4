"""The CLI commands that run a model on a text, and the `tokenize` and `info` commands.

`run_NAME` implements `npgpt2 NAME`: its docstring is the help text, and its decorators declare the flags.
`@Flags` turns a function that adds arguments to a parser into such a decorator.
"""

import argparse
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from npgpt2 import plots
from npgpt2.cli import arguments
from npgpt2.cli.arguments import SCORING_OPTIONS, Flags, flag
from npgpt2.cli.output import format_csv, print_json, print_message, print_table, print_text, show_progress
from npgpt2.errors import InputError
from npgpt2.generation.config import GenerationConfig
from npgpt2.generation.generate import BatchGenerator, Stream
from npgpt2.inputs import tokenize_prompts
from npgpt2.kernels.threads import get_blas_libraries
from npgpt2.scoring.score import Score

BOS_HELP = "prepend the BOS token, unless the text starts with it (default)"


@Flags
def _prompt_flags(parser: argparse.ArgumentParser) -> None:
    arguments.text_flags("PROMPT", "default: standard input if it is piped, or else empty").add_to(parser)
    parser.set_defaults(defaults_to_stdin=True)
    bos_help = "prepend the BOS token (default: as the tokenizer does, which for gpt2 is not)"
    parser.add_argument("--bos", action=argparse.BooleanOptionalAction, help=bos_help)
    arguments.special_tokens_flag.add_to(parser)
    arguments.model_flags.add_to(parser)


@flag("--lines", action="store_true", help="each line is a prompt; prints JSON Lines")
@flag("-n", "--max-new-tokens", type=int, default=50, metavar="N", help="default: %(default)s")
@flag("--min-new-tokens", type=int, metavar="N", help="ban the EOS token until there are N new tokens")
@flag("--do-sample", action="store_const", const=True, help="sample, even with no other sampling flag")
@flag("--temperature", type=float, metavar="T", help="divide the logits by T; 0 is greedy")
@flag("--top-k", type=int, metavar="K", help="sample from the K most likely tokens")
@flag("--top-p", type=float, metavar="P", help="sample from the fewest tokens that hold probability P")
@flag("--min-p", type=float, metavar="P", help="sample from tokens at least P times as likely as the first")
@flag("--seed", type=int, help="make sampling reproducible")
@flag("--repetition-penalty", type=float, metavar="R", help="above 1 penalizes tokens already seen")
@flag("--no-repeat-ngram-size", type=int, metavar="N", help="never repeat an n-gram of N tokens")
@flag("--stop", action="append", type=arguments.decode_argument, metavar="TEXT", help="end before TEXT")
@flag("--eos-token-id", type=int, action="append", metavar="ID", help="end at this token instead")
@flag("--ignore-eos", action="store_true", help="continue past the EOS token")
@flag("--num-beams", type=int, default=1, metavar="N", help="beam search")
@flag("--length-penalty", type=float, default=1.0, metavar="P", help="a larger P favors longer beams")
@flag("--num-return-sequences", type=int, metavar="N", help="N samples or beams each, as JSON Lines")
@flag("--slide", action="store_true", help="continue past the context length, over a sliding window")
@flag("--stride", type=int, metavar="N", help="how far the window slides (default: half the context)")
@flag("--lookahead", action=argparse.BooleanOptionalAction, default=True, help="prompt lookup decoding")
@_prompt_flags
def run_generate(args: argparse.Namespace) -> None:
    """Continue a prompt.

    Decoding is greedy unless --do-sample, --temperature, --top-k, --top-p or --min-p is given.

    example:
      npgpt2 generate "Once upon a time" -n 40 --top-p 0.9 --seed 1
    """
    config = GenerationConfig.from_arguments(vars(args))
    if args.lines:
        with arguments.open_lines(args) as chunks:
            _print_generations(args, config, chunks)
        return
    prompt = arguments.read_input_text(args) or ""
    if args.json or args.num_return_sequences:
        _print_generations(args, config, [[prompt]])
        return
    model = arguments.load_model(args)
    prompt_ids = tokenize_prompts(model, [prompt], args.bos, args.special_tokens)
    stream = Stream(BatchGenerator(model, prompt_ids, config))
    print_text(prompt, end="")
    try:
        for piece in stream:
            print_text(piece, end="")
    finally:
        print_text("")
    if stream.result().finish_reason == "context":
        print_message(f"the context of {model.config.n_positions} tokens is full; --slide continues past it")


def _print_generations(
    args: argparse.Namespace, config: GenerationConfig, chunks: Iterable[list[str]]
) -> None:
    """Generate for each prompt in `chunks`, and print JSON lines. A repeated prompt gets a new sample."""
    model, sample_counts = arguments.load_model(args), Counter[int]()
    with show_progress("sequences") as report_progress:
        for prompts in chunks:
            prompt_ids = tokenize_prompts(model, prompts, args.bos, args.special_tokens)
            generator = BatchGenerator(model, prompt_ids, config, sample_counts=sample_counts)
            results = generator.generate_all(report_progress)
            for prompt, generations in zip(prompts, results, strict=True):
                for generation in generations:
                    print_json({"prompt": prompt, **generation})


@flag("--top-k", type=int, default=10, metavar="K", help="how many (default: %(default)s)")
@_prompt_flags
def run_predict(args: argparse.Namespace) -> None:
    """Print the tokens that are most likely to follow a prompt.

    example:
      npgpt2 predict "The capital of France is" --top-k 5
    """
    prompt, model = arguments.read_input_text(args) or "", arguments.load_model(args)
    predictions = model.predict(prompt, args.top_k, bos=args.bos, special_tokens=args.special_tokens)
    if args.json:
        print_json(list(map(dataclasses.asdict, predictions)))
        return
    rows = [(p.id, repr(p.token), f"{p.logprob:.4f}", f"{math.exp(p.logprob):.4f}") for p in predictions]
    print_table([("id", "token", "logprob", "probability"), *rows])


@arguments.text_flags(help_text="one text; - reads a text from each line of standard input")
@flag("--context", type=arguments.decode_argument, help="text that comes first, and is not scored")
@flag("--ranks", action="store_true", help="add each token's rank; 1 is the most likely")
@flag("--entropies", action="store_true", help="add the entropy of each prediction")
@arguments.verbatim_flag
@flag("--bos", action=argparse.BooleanOptionalAction, default=True, help=BOS_HELP)
@arguments.scoring_flags
def run_score(args: argparse.Namespace) -> None:
    """Print the log-probability of each token of a text.

    With -f FILE, or - for standard input, each non-blank line is a separate text, and gets one row:
    its total, the number of tokens scored, is_greedy, and the text.

    is_greedy says whether every scored token was the most likely one after the BOS token and the context.
    generate adds no BOS token for gpt2, so to compare the two, give --no-bos here or --bos there.

    example:
      npgpt2 score " Paris" --context "The capital of France is" --ranks
    """
    options = arguments.get_options(args, "context", "ranks", "entropies", *SCORING_OPTIONS)
    if args.file is not None:
        _score_lines(args, options)
        return
    if not args.text:
        raise InputError("give a text to score, or -f FILE")
    with show_progress() as report_progress:
        score = arguments.load_model(args).score(args.text, progress=report_progress, **options)
    if args.json:
        print_json({"text": args.text, **score})
        return
    columns = {
        "id": score.ids,
        "token": map(repr, score.tokens or []),
        "logprob": [f"{logprob:.4f}" for logprob in score.logprobs],
        "rank": score.ranks,
        "entropy": score.entropies and [f"{entropy:.4f}" for entropy in score.entropies],
    }
    rows = list(zip(*([name, *cells] for name, cells in columns.items() if cells), strict=True))
    print_table([*rows, ["total", "", f"{score.total:.4f}", "", ""][: len(rows[0])]])


def _score_lines(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Print a JSON line or a table row for each line of the input. `options` go to `Model.score`."""
    if (args.ranks or args.entropies) and not args.json:
        raise InputError("--ranks and --entropies are per token: with a file, add --json")
    with arguments.open_lines(args) as chunks, show_progress() as report_progress:
        model = arguments.load_model(args)
        batches = ((texts, model.score(texts, progress=report_progress, **options)) for texts in chunks)
        results = (result for batch in batches for result in zip(*batch, strict=True))
        if args.json:
            for text, score in results:
                print_json({"text": text, **score})
        else:
            for line in format_csv((_format_score_row(*result) for result in results), "\t", args.verbatim):
                print_text(line, end="")


def _format_score_row(text: str, score: Score) -> list[str]:
    token_count = sum(not math.isnan(logprob) for logprob in score.logprobs)
    return [f"{score.total:.4f}", str(token_count), str(score.is_greedy).lower(), text]


@flag("file", metavar="FILE", help="- is standard input")
@arguments.encoding_flag
@flag("--bos", action=argparse.BooleanOptionalAction, default=True, help=BOS_HELP)
@arguments.scoring_flags
def run_perplexity(args: argparse.Namespace) -> None:
    """Print the perplexity of a file of any length, with the settings that produced it.

    example:
      npgpt2 perplexity book.txt --stride 1024 --no-bos
    """
    text, _ = arguments.read_file(args.file, args.encoding)
    options = arguments.get_options(args, *SCORING_OPTIONS)
    with show_progress() as report_progress:
        fields = vars(arguments.load_model(args).perplexity(text, progress=report_progress, **options))
    if args.json:
        print_json(fields)
    else:
        print_table([(name, f"{x:.4f}" if isinstance(x, float) else x) for name, x in fields.items()])


@arguments.text_flags()
@arguments.special_tokens_flag
@arguments.model_flags
def run_tokenize(args: argparse.Namespace) -> None:
    """Print a text's token ids and token strings, without reading or downloading any weights.

    example:
      npgpt2 tokenize "Hello world"
    """
    text = arguments.read_input_text(args)
    if text is None:
        raise InputError("give a text, or -f FILE")
    tokenizer = arguments.load_tokenizer(args)
    ids = tokenizer.encode(text, special_tokens=args.special_tokens)
    pieces = tokenizer.pieces(ids)
    if args.json:
        print_json({"ids": ids, "pieces": pieces})
    else:
        print_table([("id", "piece"), *zip(ids, map(repr, pieces), strict=True)])


@Flags
def _plot_subcommands(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="KIND", required=True)
    for plot in (plots.attention, plots.lens, plots.surprisal):
        name, summary = plot.__name__, plot.__doc__
        example = f'example:\n  npgpt2 plot {name} "The old man the boats." -o plot.png'
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary}\n\n{example}")
        subparser.set_defaults(plot=plot)
        arguments.text_flags().add_to(subparser)
        add = subparser.add_argument
        add("-o", "--output", required=True, metavar="OUT", help="a .png, .svg or .pdf file")
        if plot is plots.attention:
            add("--layer", type=int, default=0, metavar="N", help="default: 0")
            add("--heads", type=int, nargs="+", metavar="N", help="default: all")
        if plot is plots.surprisal:
            add("--bits", action="store_true", help="in bits rather than nats")
        arguments.model_flags.add_to(subparser)


@_plot_subcommands
def run_plot(args: argparse.Namespace) -> None:
    """Plot attention by head, the logit lens by layer, or surprisal by word.

    example:
      npgpt2 plot attention "The cat sat on the mat" --layer 4 -o heads.png
    """
    text = arguments.read_input_text(args)
    if not text:
        raise InputError("give a text to plot, or -f FILE")
    options = arguments.get_options(args, "layer", "heads", "bits")
    plots.save(args.plot(arguments.load_model(args), text, **options), args.output)
    if args.json:
        print_json({"output": args.output})


@arguments.model_flags
def run_info(args: argparse.Namespace) -> None:
    """Describe a model, and the device and BLAS library that it would run on.

    example:
      npgpt2 info -m distilgpt2
    """
    model, libraries = arguments.load_model(args), get_blas_libraries()
    blas = [
        {"library": blas.internal_api, "version": blas.version, "kernel": getattr(blas, "architecture", None)}
        for blas in libraries
    ]
    info: dict[str, Any] = {
        "model": args.model,
        "layout": model.layout,
        "left_out": model.left_out,
        "num_parameters": model.num_parameters,
        "device": model.device,
        "dtype": model.dtype,
        "blas": blas,
        "threads": min((library.num_threads for library in libraries), default=None),
    }
    if args.json:
        print_json(info | {"config": vars(model.config)})
        return
    info["left_out"] = ", ".join(map(repr, model.left_out)) or "nothing"
    info["num_parameters"] = f"{model.num_parameters:,}"
    info["blas"] = ", ".join(" ".join(filter(None, library.values())) for library in blas) or None
    rows = [(name, "unknown" if value is None else value) for name, value in info.items()]
    print_table([*rows, ("", ""), *vars(model.config).items()])
