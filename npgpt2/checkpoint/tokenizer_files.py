"""Read a tokenizer's files from a source (a local directory or a Hub snapshot), and select those to save.

`files` maps each file name, as in transformers, to its content.
"""

import json
from contextlib import suppress

from npgpt2.checkpoint.source import (
    CONFIG_NAME,
    LocalSource,
    Source,
    add_error_context,
    read_bytes,
    read_json,
)
from npgpt2.errors import CheckpointError, Error, InputError
from npgpt2.files import parse_json
from npgpt2.tokenizer import Tokenizer
from npgpt2.tokenizer.spec import SETTINGS_NAME, get_tokenizer_class

SENTENCEPIECE_NAMES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
# In order of precedence.
VOCABULARY_NAMES = ("tokenizer.json", "vocab.json", "vocab.txt", "encoder.json", *SENTENCEPIECE_NAMES)
MERGES_NAMES = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
OPENAI_NAMES = {"encoder.json": "vocab.json", "vocab.bpe": "merges.txt"}  # to transformers' names
SETTINGS_NAMES = (SETTINGS_NAME, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
TOKENIZER_NAMES = (*VOCABULARY_NAMES, *MERGES_NAMES.values(), *SETTINGS_NAMES)
NO_TOKENIZER_MESSAGE = "there is no tokenizer.json, vocab.json with merges.txt, or vocab.txt"


def read_tokenizer_files(source: Source) -> dict[str, bytes]:
    """Return the tokenizer files of `source`. From the Hub, read only those that the tokenizer uses."""
    vocabulary = source.find(*VOCABULARY_NAMES)
    if vocabulary is None:
        return {}
    names = [vocabulary.name, MERGES_NAMES.get(vocabulary.name, vocabulary.name), *SETTINGS_NAMES]
    if isinstance(source, LocalSource):  # unused files are saved again, since other programs may need them
        names += [name for name in TOKENIZER_NAMES if name not in OPENAI_NAMES]
    paths = filter(None, map(source.find, dict.fromkeys(names)))
    files = {OPENAI_NAMES.get(path.name, path.name): read_bytes(path) for path in paths}
    with suppress(InputError):  # a malformed file is reported where it is used
        if config_path := source.find(CONFIG_NAME):
            files = _add_tokenizer_class(files, get_tokenizer_class(read_json(config_path)))
    return files


def build_tokenizer(source_name: str, files: dict[str, bytes]) -> Tokenizer:
    """Return the tokenizer of `files`. Errors name `source_name`."""
    with add_error_context(source_name):
        if not files:
            raise CheckpointError(NO_TOKENIZER_MESSAGE)
        return Tokenizer.from_files(files)


def get_tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the files to save for `tokenizer`. Byte-level BPE also gets vocab.json and merges.txt."""
    files = _add_tokenizer_class(dict(tokenizer._files), tokenizer._spec.class_name)
    if tokenizer._is_byte_level and "merges" in tokenizer._spec.pipeline["model"]:
        files.setdefault("vocab.json", json.dumps(tokenizer.vocab).encode())
        files.setdefault("merges.txt", "\n".join(["#version: 0.2", *tokenizer.merges, ""]).encode())
    return files


def read_equivalent_files(source: Source, files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the tokenizer files of `source` if they give the same ids as `files`, or else {}."""
    with suppress(Error):
        existing = read_tokenizer_files(source)
        if existing == files or Tokenizer.from_files(existing)._is_equivalent(Tokenizer.from_files(files)):
            return existing
    return {}


def list_replaceable_names(source: LocalSource) -> set[str]:
    """Return the file names that belong to the tokenizer in `source`. Not all of these files need exist.

    vocab.json and vocab.txt are included only if they contain that tokenizer's vocabulary.
    """
    try:
        files = read_tokenizer_files(source)
        vocab = Tokenizer.from_files(files).vocab
    except Error:
        return set(SETTINGS_NAMES)
    names = {*SETTINGS_NAMES, "tokenizer.json"}
    if any(token.startswith("▁") for token in vocab):
        names.update(SENTENCEPIECE_NAMES)
    for group in [("vocab.json", "merges.txt"), ("vocab.txt",)]:
        with suppress(Error):
            if Tokenizer.from_files({name: files[name] for name in files.keys() & group}).vocab == vocab:
                names.update(group)
    return names if files.keys() & {"tokenizer.json", SETTINGS_NAME} else names - {"vocab.txt"}


def _add_tokenizer_class(files: dict[str, bytes], class_name: object) -> dict[str, bytes]:
    """Return `files` with `class_name` in tokenizer_config.json, unless that names a class already."""
    settings = parse_json(SETTINGS_NAME, files.get(SETTINGS_NAME, b"{}"))
    if settings.get("tokenizer_class") or not class_name:
        return files
    return files | {SETTINGS_NAME: json.dumps(settings | {"tokenizer_class": class_name}, indent=2).encode()}
