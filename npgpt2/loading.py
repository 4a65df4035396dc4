"""Create a model from a checkpoint, or from a config with random weights.

A source is the local directory or Hub repository that holds a model's files. A partial config holds only the
fields that a config declares. A token table is llm.c's tokenizer file, gpt2_tokenizer.bin.
"""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from npgpt2.base_model import MissingTokenizer
from npgpt2.checkpoint import formats, llmc
from npgpt2.checkpoint.config import (
    ConfigLike,
    PartialConfig,
    read_config,
    read_config_file,
    resolve_token_ids,
)
from npgpt2.checkpoint.hub import PRESET_IDS, Snapshot
from npgpt2.checkpoint.lora import Adapter, find_adapter, list_adapter_tensors
from npgpt2.checkpoint.pickling import CheckpointReference
from npgpt2.checkpoint.source import CONFIG_NAME, Source, add_error_context, find_local_path, read_source
from npgpt2.checkpoint.tokenizer_files import NO_TOKENIZER_MESSAGE, build_tokenizer, read_tokenizer_files
from npgpt2.checkpoint.weights import StoredWeights
from npgpt2.config import Config
from npgpt2.core import Params
from npgpt2.errors import Error, InputError, ResourceError
from npgpt2.files import PathLike
from npgpt2.model import Model
from npgpt2.runtime.devices import validate_dtype
from npgpt2.runtime.memory import allocate_params
from npgpt2.tokenizer import Tokenizer
from npgpt2.validation import check_integer, reject_unknown_keywords

TokenizerLike: TypeAlias = Tokenizer | PathLike
TokenizerResult: TypeAlias = Tokenizer | MissingTokenizer | None  # None: there are no files

TOKENIZER_ADVICE = '; pass tokenizer= (--tokenizer) a directory or a Hub id, such as "gpt2" for GPT-2\'s'
# For keywords of transformers' `from_pretrained`. The error for any other lists the parameters.
EQUIVALENTS = {
    "pad_token_id": "drop it: results are never padded, and attention_mask marks the padding of inputs",
    "cache_dir": "set the environment variable HF_HUB_CACHE",
    "local_files_only": "set the environment variable HF_HUB_OFFLINE=1",
}


@reject_unknown_keywords(EQUIVALENTS)
def from_pretrained(
    name: PathLike,
    *,
    revision: str | None = None,
    config: ConfigLike | None = None,
    tokenizer: TokenizerLike | None = None,
    device: str = "cpu",
    dtype: str = "float32",
) -> Model:
    """Load the model `name`, a Hub id (at `revision`), directory or file, onto `device` in `dtype`.

    It may be safetensors in any known layout, a LoRA adapter, which is merged, or an llm.c checkpoint.
    `config` (a preset's name, a path, a dict, JSON or a Config) and `tokenizer` (a Hub id, a directory or a
    Tokenizer) override the checkpoint's own.
    """
    dtype = validate_dtype(device, dtype).name
    provided_config = None if config is None else read_config(config)
    provided_tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)

    def load(source: Source) -> Model:
        if adapter := find_adapter(source):
            return _load_adapter(source, adapter, provided_config, provided_tokenizer, dtype)
        model, weights = _load_checkpoint(source, provided_config, provided_tokenizer, dtype)
        reload = functools.partial(
            from_pretrained,
            _make_absolute(name),
            revision=source.commit if isinstance(source, Snapshot) else None,
            config=config if provided_config and provided_config.is_preset else _make_absolute(config),
            tokenizer=_make_absolute(tokenizer),
            device=device,
            dtype=dtype,
        )
        model._reference = CheckpointReference(reload, weights, model.config, model._tokenizer, dtype)
        return model

    model = read_source(name, revision, load)
    model._name = str(_make_absolute(name))
    model._input_paths += map(_make_absolute, filter(find_local_path, (name, config, tokenizer)))
    if device != "cpu":
        model.params = model.to(device, dtype).params
    return model


def from_config(
    config: ConfigLike = "gpt2",
    *,
    seed: int | None = None,
    tokenizer: TokenizerLike | None = None,
    device: str = "cpu",
    dtype: str = "float32",
) -> Model:
    """Return a model with random weights drawn from `seed`. Other arguments are as in `from_pretrained`.

    A preset, such as "gpt2", has GPT-2's tokenizer. It is fetched on first use, which includes generating,
    scoring or training on token ids.
    """
    dtype = validate_dtype(device, dtype).name
    if seed is not None:
        check_integer("seed", seed, 0)
    partial = read_config(config)
    full_config = partial.to_config()
    provided_tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
    with add_error_context(partial.name):
        params = _initialize_params(full_config, seed, dtype)
    model = _build_model(full_config, params, partial, provided_tokenizer)
    return model if device == "cpu" else model.to(device, dtype)


def load_tokenizer(name: TokenizerLike, revision: str | None = None, config: str | None = None) -> Tokenizer:
    """Return the tokenizer that `from_pretrained(name, ...)` would have, without fetching any weights."""
    if isinstance(name, Tokenizer):
        return name

    def load(source: Source) -> Tokenizer:
        files, llmc_path = _read_tokenizer_files(source), _find_llmc_file(source)
        if not files and (adapter := find_adapter(source)):
            files = read_source(adapter.base_name, adapter.base_revision, _read_tokenizer_files)
        if not files and config is not None and not config.lstrip().startswith("{"):
            return load_tokenizer(config)
        if not files and llmc_path and llmc.read_config(source, llmc_path).implies_gpt2_tokenizer:
            return load_tokenizer(PRESET_IDS["gpt2"])
        return build_tokenizer(source.name, files)

    return read_source(name, revision, load)


def _read_tokenizer_files(source: Source) -> dict[str, bytes]:
    """Return the tokenizer files of `source`. For an llm.c checkpoint, they must match its token table."""
    return (llmc.read_tokenizer_files if _find_llmc_file(source) else read_tokenizer_files)(source)


def _find_llmc_file(source: Source) -> Path | None:
    """Return the path of the llm.c checkpoint or token table in `source`, or None for another format."""
    if isinstance(source, Snapshot):
        return None
    try:
        path = formats.find_weights(source)
    except Error:  # a tokenizer needs no weights
        return source.find(llmc.TOKEN_TABLE_NAME)
    return path if llmc.read_magic(path) else None


def _load_checkpoint(
    source: Source, partial: PartialConfig | None, tokenizer: TokenizerResult, dtype: str
) -> tuple[Model, StoredWeights]:
    """Return the model in `source`, and its stored tensors. `partial` and `tokenizer` override its own."""
    if partial is None and isinstance(source, Snapshot):
        read_config_file(source, source.find(CONFIG_NAME))  # rejects another architecture before a download
    path = formats.find_weights(source)
    tensors, is_llmc = formats.list_tensors(source, path), llmc.read_magic(path)
    if partial is None and is_llmc:
        partial = llmc.read_config(source, path)
    partial = partial or read_config_file(source, source.find(CONFIG_NAME))
    tokenizer = tokenizer or _try_load_tokenizer(source)
    with add_error_context(path):
        weights = StoredWeights(tensors)
        config = weights.infer_config(partial)
        params = weights.load(config, dtype)
    model = _build_model(config, params, partial, tokenizer)
    model.layout, model.left_out = "llm.c" if is_llmc else weights.layout, weights.unexpected_keys
    return model, weights


def _load_adapter(
    source: Source, adapter: Adapter, partial: PartialConfig | None, tokenizer: TokenizerResult, dtype: str
) -> Model:
    """Return the base model of `adapter`, which is in `source`, with the adapter merged."""
    tensors, tokenizer = list_adapter_tensors(source), tokenizer or _try_load_tokenizer(source)

    def load_base(base: Source) -> Model:
        if find_adapter(base):
            raise InputError("it is an adapter too: merge that one first, and save it")
        return _load_checkpoint(base, partial, tokenizer, dtype)[0]

    with add_error_context(f"{adapter.path}: cannot load base_model_name_or_path"):
        model = read_source(adapter.base_name, adapter.base_revision, load_base)
    model.config, unexpected_keys = adapter.merge(tensors, model.config, model.params)
    model.left_out += unexpected_keys
    model._input_paths.append(_make_absolute(adapter.base_name))
    return model


def _try_load_tokenizer(source: Source) -> TokenizerResult:
    """Return the tokenizer in `source`, None if it has none, or a `MissingTokenizer` if loading fails."""
    files: dict[str, bytes] = {}
    try:
        files = _read_tokenizer_files(source)
        return build_tokenizer(source.name, files) if files else None
    except Error as error:
        advice = "" if isinstance(error, ResourceError) else TOKENIZER_ADVICE
        return MissingTokenizer(f"{error}{advice}", files)


def _build_model(config: Config, params: Params, partial: PartialConfig, tokenizer: TokenizerResult) -> Model:
    """Return a `Model` of `config` and `params`, with the config's token ids reconciled with the tokenizer's.

    If `tokenizer` is None, use the one in the source of `partial`, or else GPT-2's if `partial` implies it.
    """
    if tokenizer is None and partial.source_name:
        tokenizer = read_source(partial.source_name, None, _try_load_tokenizer)
    config = resolve_token_ids(config, partial, tokenizer if isinstance(tokenizer, Tokenizer) else None)
    default: Any = MissingTokenizer(NO_TOKENIZER_MESSAGE + TOKENIZER_ADVICE, {})
    if partial.implies_gpt2_tokenizer and config.vocab_size >= Config.vocab_size:
        default = functools.partial(load_tokenizer, PRESET_IDS["gpt2"])
    model = Model(config, params, tokenizer or default)
    model._extras = partial.extras._replace(token_ids=(config.bos_token_id, config.eos_token_id))
    return model


def _initialize_params(config: Config, seed: int | None, dtype: str) -> Params:
    """Return GPT-2's initial weights. They are drawn in float32, so `dtype` changes only their rounding."""
    params, rng = allocate_params(config, dtype), np.random.default_rng(seed)
    for name, weight in params.items():
        if weight.ndim == 1:
            weight[:] = 0 if name.endswith(".bias") else 1
            continue
        std = config.initializer_range
        if name.endswith("c_proj.weight"):  # each layer adds to the residual stream twice
            std /= math.sqrt(2 * config.n_layer)
        for rows in np.array_split(weight, 1 + weight.size // 2**20):
            rows[:] = rng.standard_normal(rows.shape, np.float32) * std
    return params


def _make_absolute(argument: Any) -> Any:
    """Return `argument` as an absolute path if it exists locally, as a copy if a dict, or else unchanged."""
    path = find_local_path(argument)
    return path.absolute() if path else dict(argument) if isinstance(argument, Mapping) else argument
