"""Reject an output path that would overwrite an input, a file of a model, or the Hub cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npgpt2.checkpoint import formats, llmc
from npgpt2.checkpoint.hub import is_in_hub_cache
from npgpt2.checkpoint.lora import ADAPTER_NAMES, find_adapter
from npgpt2.checkpoint.source import (
    CONFIG_NAME,
    GENERATION_NAME,
    LocalSource,
    add_error_context,
    find_local_path,
)
from npgpt2.checkpoint.tokenizer_files import TOKENIZER_NAMES, VOCABULARY_NAMES
from npgpt2.errors import Error, InputError
from npgpt2.files import PathLike

# A file of such a name would become part of the model in its directory, even if none exists yet.
MODEL_FILE_NAMES = (
    *(formats.WEIGHTS_NAME, formats.INDEX_NAME, CONFIG_NAME, GENERATION_NAME),
    *(*ADAPTER_NAMES, *TOKENIZER_NAMES),
)


@contextmanager
def validate_output_directory(directory: PathLike, action: str) -> Iterator[Path]:
    """Yield `directory` as a Path, without creating it. Raise if it is a file or in the Hub cache.

    Those errors, and any `Error` or OSError in the block, get the prefix "cannot `action` `directory`".
    """
    if not isinstance(directory, str | os.PathLike) or directory == "" or "\0" in str(directory):
        raise InputError(f"directory must be a path, got {directory!r:.60}")
    path = Path(os.path.expanduser(directory))  # noqa: PTH111 (pathlib raises on an unknown user)
    with add_error_context(f"cannot {action} {directory}"):
        if path.exists() and not path.is_dir():
            raise InputError("it is a file, not a directory")
        if is_in_hub_cache(path):
            raise InputError("it is in the Hub cache: choose another directory")
        yield path


def check_output_path(
    output: PathLike | int, model_names: Iterable[object] = (), input_files: Iterable[PathLike | int] = ()
) -> None:
    """Raise if writing `output` would overwrite one of `input_files`, the Hub cache, or a model's file.

    `model_names` are the models, configs or tokenizers whose files are protected, if they are local paths.
    An integer in place of a path is a file descriptor.
    """
    causes = ["the input" for path in input_files if _is_same_file(output, path)]
    if not isinstance(output, int) and is_in_hub_cache(output):
        causes.append("in the Hub cache")
    for path in filter(None, map(find_local_path, model_names)):
        if any(_is_same_file(output, model_file) for model_file in _list_model_paths(path)):
            causes.append(f"one of the files of {path}")
    if causes:
        name = "standard output" if isinstance(output, int) else output
        raise InputError(f"cannot write {name}: it is {causes[0]}; choose another name")


def _is_same_file(first: PathLike | int, second: PathLike | int) -> bool:
    """Return whether two paths or descriptors resolve to one regular file, which may not exist yet."""
    try:
        return os.path.samefile(first, second) and os.path.isfile(first)  # noqa: PTH113, PTH121
    except OSError:
        if isinstance(first, int) or isinstance(second, int):
            return False
        return os.path.realpath(first) == os.path.realpath(second)


def _list_model_paths(path: Path, follow_adapter: bool = True) -> set[Path]:
    """Return the paths that belong to the model, config or tokenizer at `path`."""
    source = LocalSource(path)
    paths = {path, *(source.path / name for name in MODEL_FILE_NAMES)}
    if not source.find(*VOCABULARY_NAMES) and (table := source.find(llmc.TOKEN_TABLE_NAME)):
        paths.add(table)
    with suppress(Error):  # a config or a tokenizer has no weights
        adapter = find_adapter(source) if follow_adapter else None
        if adapter and (base_path := find_local_path(adapter.base_name)):
            paths |= _list_model_paths(base_path, follow_adapter=False)
        paths.add(weights_path := formats.find_weights(source))
        paths.update(tensor.path for tensor in formats.list_tensors(source, weights_path))
    return paths
