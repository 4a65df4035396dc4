"""Read and write the files of llm.c (github.com/karpathy/llm.c): checkpoint, debug state and token table.

Each starts with a header of 256 little-endian int32: a magic number, a version, and sizes. In a checkpoint or
debug state, packed arrays follow, with matrices as [out, in]. In the token table, each token follows as one
length byte and its bytes. A debug state holds one batch with its logits, loss and gradients.
A `source` is the local directory or Hub repository that holds a model's files.
"""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from npgpt2.checkpoint import tokenizer_files
from npgpt2.checkpoint.config import ExtraConfig, PartialConfig
from npgpt2.checkpoint.source import Source, add_error_context, read_bytes, read_json
from npgpt2.checkpoint.tensors import StoredTensor, iterate_row_major
from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.core.params import get_param_shapes
from npgpt2.errors import CheckpointError, InputError
from npgpt2.files import Chunks, PathLike
from npgpt2.runtime.memory import check_available_memory
from npgpt2.tokenizer import Tokenizer
from npgpt2.tokenizer.encoders import bytes_to_unicode

CHECKPOINT_MAGIC, DEBUG_STATE_MAGIC, TOKEN_TABLE_MAGIC = 20240326, 20240327, 20240328
FILE_TYPES = {
    CHECKPOINT_MAGIC: "checkpoint",
    DEBUG_STATE_MAGIC: "debug state",
    TOKEN_TABLE_MAGIC: "tokenizer",
    20240520: "training data",
    20240527: "optimizer state",
}
HEADER_BYTES = 256 * 4
SIZE_FIELDS = ("n_positions", "vocab_size", "n_layer", "n_head", "n_embd")  # in a checkpoint's header
CHECKPOINT_VERSIONS = UNPADDED_VERSION, FLOAT32_VERSION, BFLOAT16_VERSION = 1, 3, 5
VOCAB_MULTIPLE = 128  # the embedding is padded with zeros to a multiple of this many rows
PADDING = "padding"  # the name of those rows, as an array of their own
INTEGER_NAMES = ("input_ids", "targets")
TOKEN_TABLE_NAME = "gpt2_tokenizer.bin"
GPT2_TABLE_SHA256 = "a622700e3255b4a6186e052c4c715c1d05634cb6041c12ab6c95c9ee0a2c9772"  # without the header
MAX_TOKEN_BYTES = 255

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # of a file's arrays, in file order


def _get_weight_shapes(config: Config, padding_rows: int, prefix: str = "") -> Shapes:
    """Return the shapes of the weights, named `prefix` + name, and of the embedding's `padding_rows`.

    They are in llm.c's file order: each block weight has all of its layers together.
    """
    shapes = get_param_shapes(_get_llmc_config(config))
    suffixes = [name.removeprefix("h.0.") for name in shapes if name.startswith("h.0.")]
    block_names = [f"h.{layer}.{suffix}" for suffix in suffixes for layer in range(config.n_layer)]
    names = ["wpe.weight", *block_names, "ln_f.weight", "ln_f.bias"]
    embedding = {f"{prefix}wte.weight": shapes["wte.weight"], PADDING: (padding_rows, config.n_embd)}
    return embedding | {prefix + name: shapes[name] for name in names}


def _get_debug_state_shapes(config: Config, B: int, T: int, vocab_multiple: int) -> Shapes:
    """Return the shapes in file order, with wte's gradient padded to a multiple of `vocab_multiple` rows."""
    shapes = {"input_ids": (B, T), "targets": (B, T), "logits": (B, T, config.vocab_size), "loss": ()}
    return shapes | _get_weight_shapes(config, -config.vocab_size % vocab_multiple, "grad.")


def _get_llmc_config(config: Config) -> Config:
    """Return the config that llm.c would run: `config`'s sizes, and defaults for all else."""
    return Config(**{name: getattr(config, name) for name in SIZE_FIELDS})


def get_token_ids_filename(checkpoint_name: str) -> str:
    """Return the name of the JSON file for a checkpoint's BOS and EOS ids, which llm.c's format lacks."""
    return checkpoint_name.removesuffix(".bin").removesuffix("_bf16") + "_token_ids.json"


# Reading


def read_magic(path: PathLike) -> int | None:
    """Return the magic number of `path` if it is one of llm.c's files."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113 (pathlib raises on long names)
        return None
    with Path(path).open("rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    return magic if magic in FILE_TYPES else None


def _read_header(path: Path, expected_magic: int, versions: tuple[int, ...]) -> list[int]:
    """Validate the header of `path`, and return its values from the version on."""
    with path.open("rb") as file:
        content = file.read(HEADER_BYTES)
    if len(content) < HEADER_BYTES:
        raise CheckpointError(f"the file is truncated: it has {len(content)} bytes, less than llm.c's header")
    magic, version, *values = np.frombuffer(content, "<i4").tolist()
    file_type = FILE_TYPES[expected_magic]
    if magic != expected_magic:
        actual = f"llm.c's {FILE_TYPES[magic]}, not its" if magic in FILE_TYPES else "not llm.c's"
        raise CheckpointError(f"this is {actual} {file_type}")
    if version not in versions:
        raise CheckpointError(f"llm.c's {file_type} has version {version}, expected one of {versions}")
    return [version, *values]


def _locate_tensors(path: Path, shapes: Shapes, dtype: str) -> tuple[list[StoredTensor], int]:
    """Return where each array of `shapes` but the padding is in `path`, and the expected file size."""
    tensors, offset, mtime_ns = [], HEADER_BYTES, path.stat().st_mtime_ns
    for name, shape in shapes.items():
        stored_dtype = "I32" if name in INTEGER_NAMES else dtype
        tensors.append(StoredTensor(path, name, shape, stored_dtype, offset, mtime_ns))
        offset += math.prod(shape) * (2 if stored_dtype == "BF16" else 4)
    return [tensor for tensor in tensors if tensor.name != PADDING], offset


def read_checkpoint(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Read the header of the checkpoint `path`, and return its `SIZE_FIELDS` and each weight's location."""
    with add_error_context(path):
        version, *values = _read_header(path, CHECKPOINT_MAGIC, CHECKPOINT_VERSIONS)
        sizes: dict[str, Any] = dict(zip(SIZE_FIELDS, values, strict=False))
        with add_error_context("the header is corrupt"):
            config = Config(**sizes)
            padded_size = config.vocab_size if version == UNPADDED_VERSION else values[len(SIZE_FIELDS)]
            if padded_size < config.vocab_size:
                raise CheckpointError(f"it pads vocab_size {config.vocab_size} to {padded_size}")
        shapes = _get_weight_shapes(config, padded_size - config.vocab_size)
        tensors, expected = _locate_tensors(path, shapes, "BF16" if version == BFLOAT16_VERSION else "F32")
        if (size := path.stat().st_size) != expected:
            problem = "the file is truncated" if size < expected else "the file is too long"
            raise CheckpointError(f"{problem}: it has {size:,} bytes, and its header calls for {expected:,}")
    return sizes, tensors


def read_config(source: Source, path: Path) -> PartialConfig:
    """Return the config of the checkpoint `path`, with the BOS and EOS ids if `source` stores them."""
    fields, extras = read_checkpoint(path)[0], ExtraConfig({}, {})
    has_gpt2_vocab = fields["vocab_size"] == Config.vocab_size
    if token_ids_path := source.find(get_token_ids_filename(path.name)):
        extras = ExtraConfig(read_json(token_ids_path), {})
        fields |= {key: extras.config.pop(key, None) for key in ("bos_token_id", "eos_token_id")}
    elif has_gpt2_vocab and (table_path := source.find(TOKEN_TABLE_NAME)):
        header = read_bytes(table_path, 16)
        if header[:-4] == _encode_header(TOKEN_TABLE_MAGIC, 2, Config.vocab_size)[:12]:
            fields["bos_token_id"] = fields["eos_token_id"] = int.from_bytes(header[-4:], "little")
    return PartialConfig(str(path), fields, extras=extras, implies_gpt2_tokenizer=has_gpt2_vocab)


def is_debug_state(path: PathLike) -> bool:
    """Return whether `path` starts with the magic number of a debug state."""
    return read_magic(path) == DEBUG_STATE_MAGIC


def read_debug_state(path: PathLike, config: Config) -> dict[str, Array]:
    """Return `input_ids` and `targets` [B, T], `logits` [B, T, V], `loss` and `grad.NAME` from `path`."""
    path = Path(path)
    with add_error_context(path):
        _, B, T, *_ = _read_header(path, DEBUG_STATE_MAGIC, (1, 2))
        if B < 1 or T < 1:
            raise CheckpointError(f"the header is corrupt: its batch shape is {B} x {T}")
        size = path.stat().st_size
        for multiple in (1, 64, VOCAB_MULTIPLE):  # the header does not give the padding, and ports differ
            tensors, expected = _locate_tensors(path, _get_debug_state_shapes(config, B, T, multiple), "F32")
            if size == expected:
                check_available_memory("its arrays", size)
                names = {*INTEGER_NAMES, "logits", "loss", *get_param_shapes(config)}
                return {x.name: x.read() for x in tensors if x.name.removeprefix("grad.") in names}
        raise InputError(
            f"it has {size:,} bytes, but this model's debug state for {B} x {T} tokens has {expected:,}: "
            "is it complete, and is the model (-m) its checkpoint?"
        )


def read_tokenizer_files(source: Source) -> dict[str, bytes]:
    """Return the contents of the tokenizer files of `source`, by file name.

    If they are missing or differ from its token table, they are rebuilt from the table. That raises unless
    the table is GPT-2's, since a table stores no merges.
    """
    files, path = tokenizer_files.read_tokenizer_files(source), source.selected_file
    if not path or read_magic(path) != TOKEN_TABLE_MAGIC:
        path = source.find(TOKEN_TABLE_NAME)
    if path is None:
        return files
    with add_error_context(path):
        _, token_count, *_ = _read_header(path, TOKEN_TABLE_MAGIC, (1, 2))
    table = read_bytes(path)[HEADER_BYTES:]
    if files and 0 < token_count <= len(table):
        tokenizer = tokenizer_files.build_tokenizer(source.name, files)
        with suppress(InputError):  # a token is too long for any table
            if encode_token_table(tokenizer, token_count, 0)[HEADER_BYTES:] == table:
                return files
    if hashlib.sha256(table).hexdigest() != GPT2_TABLE_SHA256:
        raise CheckpointError(f"{path}: this is not GPT-2's table of tokens, and llm.c's file has no merges")
    return _rebuild_gpt2_files(table)


def _rebuild_gpt2_files(table: bytes) -> dict[str, bytes]:
    """Return vocab.json and merges.txt from GPT-2's token `table`, whose ids are in merge order."""
    vocab: dict[str, int] = {}
    start = 0
    while start < len(table):
        end = start + 1 + table[start]
        vocab[bytes_to_unicode(table[start + 1 : end])] = len(vocab)
        start = end
    merges = ["#version: 0.2"]
    for token in list(vocab)[256:-1]:
        parts = list(token)
        while len(parts) > 2:  # BPE, stopped before its last merge
            ranks = [vocab.get(left + right, len(vocab)) for left, right in itertools.pairwise(parts)]
            index = ranks.index(min(ranks))
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        merges.append(" ".join(parts))
    return {"vocab.json": json.dumps(vocab).encode(), "merges.txt": "\n".join([*merges, ""]).encode()}


# Writing


def check_architecture(config: Config) -> None:
    """Raise unless `config` has GPT-2's activation, MLP ratio, LayerNorm epsilon and attention scaling."""
    options = ("layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx")
    for attribute in ("activation", "intermediate_size", *options):
        key = "n_inner" if attribute == "intermediate_size" else attribute
        actual, expected = getattr(config, attribute), getattr(_get_llmc_config(config), attribute)
        if actual != expected:
            raise make_unsupported_error(f"its {key} is {actual}, and llm.c's is always {expected}")


def make_unsupported_error(cause: str) -> InputError:
    """Return the error for a model that llm.c cannot represent because of `cause`."""
    return InputError(f"llm.c's format cannot represent this model: {cause}; use format='raw'")


def get_file_stem(config: Config) -> str:
    """Return llm.c's name for a model of `config`'s parameter count, such as "gpt2_124M"."""
    count = sum(map(math.prod, get_param_shapes(_get_llmc_config(config)).values()))
    return f"gpt2_{round(count / 1e6)}M" if count >= 1e6 else f"gpt2_{math.ceil(count / 1e3)}K"


def encode_checkpoint(config: Config, params: Params, version: int) -> Chunks:
    """Yield the bytes of a checkpoint file of `params`. `version` is one of CHECKPOINT_VERSIONS."""
    sizes, padding_rows = [getattr(config, name) for name in SIZE_FIELDS], 0
    if version != UNPADDED_VERSION:
        padding_rows = -config.vocab_size % VOCAB_MULTIPLE
        sizes.append(config.vocab_size + padding_rows)
    dtype = "BF16" if version == BFLOAT16_VERSION else "F32"
    yield _encode_header(CHECKPOINT_MAGIC, version, *sizes)
    yield from _encode_arrays(_get_weight_shapes(config, padding_rows), params, dtype)


def encode_debug_state(config: Config, arrays: Mapping[str, Array]) -> Chunks:
    """Yield the bytes of a debug state file of `arrays`, which are named as in `read_debug_state`."""
    B, T = arrays["input_ids"].shape
    yield _encode_header(DEBUG_STATE_MAGIC, 2, B, T)
    yield from _encode_arrays(_get_debug_state_shapes(config, B, T, VOCAB_MULTIPLE), arrays, "F32")


def encode_token_table(tokenizer: Tokenizer, token_count: int, eos_id: int) -> bytes:
    """Return the token table file for the first `token_count` tokens of `tokenizer`."""
    tokenizer = tokenizer._pad_vocab(token_count)
    tokens = [tokenizer.token_bytes(id) or b"\0" for id in range(token_count)]  # llm.c rejects an empty one
    if len(longest := max(tokens, key=len)) > MAX_TOKEN_BYTES:
        raise make_unsupported_error(
            f"its token {tokens.index(longest)} has {len(longest)} bytes, and the limit is {MAX_TOKEN_BYTES}"
        )
    table = b"".join(bytes([len(token)]) + token for token in tokens)
    return _encode_header(TOKEN_TABLE_MAGIC, 2, token_count, eos_id) + table


def is_table_sufficient(tokenizer: Tokenizer, table_file: bytes) -> bool:
    """Return whether `read_tokenizer_files` can rebuild `tokenizer` from `table_file` alone."""
    table = table_file[HEADER_BYTES:]
    is_gpt2 = hashlib.sha256(table).hexdigest() == GPT2_TABLE_SHA256
    return is_gpt2 and tokenizer._is_equivalent(Tokenizer.from_files(_rebuild_gpt2_files(table)))


def _encode_header(*values: int) -> bytes:
    return np.array(values, "<i4").tobytes().ljust(HEADER_BYTES, b"\0")


def _encode_arrays(shapes: Shapes, arrays: Mapping[str, Array], dtype: str) -> Chunks:
    for name, shape in shapes.items():
        array = np.zeros(shape, np.float32) if name == PADDING else arrays[name]
        yield from iterate_row_major(name, array, "I32" if name in INTEGER_NAMES else dtype)
