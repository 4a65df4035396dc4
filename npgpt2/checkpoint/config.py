"""Parse a config under the keys of any GPT-2 code base, and reconcile its token ids with a tokenizer's.

An entry is a key and value as a config file has them. A field is an attribute of `Config`.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from npgpt2.checkpoint.source import (
    CONFIG_NAME,
    GENERATION_NAME,
    Source,
    add_error_context,
    read_json,
    read_source,
)
from npgpt2.config import PRESETS, Config
from npgpt2.errors import CheckpointError, InputError
from npgpt2.files import PathLike, parse_json
from npgpt2.tokenizer import Tokenizer
from npgpt2.validation import find_closest_name, is_number

ConfigLike: TypeAlias = Config | Mapping[str, Any] | PathLike
Json: TypeAlias = dict[str, Any]

# The synonyms that transformers reads. Each overrides the field's own name.
TRANSFORMERS_ALIASES = ("max_position_embeddings", "hidden_size", "num_hidden_layers", "num_attention_heads")
SYNONYMS = {
    "vocab_size": ("n_vocab",),
    "n_positions": ("max_position_embeddings", "context_length", "block_size"),
    "n_embd": ("hidden_size", "emb_dim"),
    "n_layer": ("num_hidden_layers", "n_layers"),
    "n_head": ("num_attention_heads", "n_heads"),
    "embd_pdrop": ("drop_rate", "dropout", "drop_rate_emb"),
    "attn_pdrop": ("drop_rate", "dropout", "drop_rate_attn"),
    "resid_pdrop": ("drop_rate", "dropout", "drop_rate_shortcut"),
}
KEYS = {field.name: (field.name, *SYNONYMS.get(field.name, ())) for field in dataclasses.fields(Config)}
FIELD_KEYS = {key for keys in KEYS.values() for key in keys}

# Keys that select another architecture, unless they have one of these values.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "model_type": ("gpt2", "gpt-sw3"),
    "add_cross_attention": (False,),
    "auto_map": ({},),
    "is_causal": (True,),
    "multi_query": (False,),
    "position_embedding_type": ("absolute", "learned"),
    "pruned_heads": ({},),
    "quantization_config": (),
    "rope_theta": (),
    "sliding_window": (),
}
# Prefixes of keys that describe the original files, and so are not saved again.
UNSAVED_PREFIXES = ("_", "architectures", "dtype", "torch_dtype", "transformers_")
# Prefixes of keys that do not affect the logits.
IGNORED_PREFIXES = (
    *UNSAVED_PREFIXES,
    *("n_ctx", "output_attentions", "output_hidden_states", "output_past", "pad_token_id"),
    *("reorder_and_upcast_attn", "summary_", "task_specific_params", "use_cache"),
)
# Keys that identify a config written by transformers before it had "model_type".
LEGACY_KEYS = {"architectures", "finetuning_task", "summary_type", "torchscript", "transformers_version"}
AMBIGUOUS_GELU_MESSAGE = (
    'the kind of GELU is not stated: add "activation_function", '
    'which is "gelu" for nanoGPT and "gelu_new" for minGPT and build-nanogpt'
)


class ExtraConfig(NamedTuple):
    """The settings in a model's config files that are not fields of `Config`. `save` writes them back."""

    config: Json  # such as "pad_token_id"
    generation: Json  # all of generation_config.json
    token_ids: tuple[Any, ...] = ()  # bos_token_id and eos_token_id as loaded


@dataclasses.dataclass(frozen=True)
class PartialConfig:
    """The fields that a config declares. The tensors determine the rest."""

    name: str  # for error messages
    fields: Json  # the tensors must agree with these
    defaults: Json = dataclasses.field(default_factory=dict)  # the tensors override these
    extras: ExtraConfig = dataclasses.field(default_factory=lambda: ExtraConfig({}, {}))
    source_name: PathLike | None = None  # the path or Hub id that `config=` named
    is_preset: bool = False
    implies_gpt2_tokenizer: bool = False
    is_third_party: bool = False  # another program wrote it, so its token ids may be stale

    def to_config(self, **overrides: Any) -> Config:
        """Return the complete `Config`, with `overrides` applied."""
        with add_error_context(self.name):
            return Config(**self.defaults | self.fields | overrides)


def read_config(config: ConfigLike) -> PartialConfig:
    """Return the fields of `config`: a preset's name, a Config, a dict, JSON text, a path or a Hub id."""
    if isinstance(config, str) and config in PRESETS:
        sizes = {name: getattr(PRESETS[config], name) for name in ("n_embd", "n_layer", "n_head")}
        return PartialConfig(f"the preset {config}", sizes, is_preset=True, implies_gpt2_tokenizer=True)
    if isinstance(config, Config):  # it cannot omit a field, so bias=True may be only the default
        fields = {key: value for key, value in vars(config).items() if not (key.endswith("bias") and value)}
        return PartialConfig("the config", fields)
    if isinstance(config, str) and config.lstrip().startswith("{"):
        config = parse_json("the config", config.encode(errors="replace"))
    if isinstance(config, Mapping):
        return parse_config(config, "the config")

    def read(source: Source) -> PartialConfig:
        path = source.selected_file or source.find(CONFIG_NAME)
        if path is None:
            raise CheckpointError(f"{source.name}: there is no {CONFIG_NAME}")
        return read_config_file(source, path)

    try:
        return dataclasses.replace(read_source(config, None, read), source_name=config)
    except CheckpointError as error:
        raise CheckpointError(f"{error}; the presets are {', '.join(PRESETS)}") from error


def read_config_file(source: Source, path: Path | None) -> PartialConfig:
    """Parse the config file `path`, and the generation config of its directory or Hub repo `source`.

    If `path` is None, return a config with no fields.
    """
    if path is None:
        return PartialConfig("", {})
    entries, generation = read_json(path), {}
    partial = parse_config(entries, str(path))
    if path.name == CONFIG_NAME and (generation_path := source.find(GENERATION_NAME)):
        generation = read_json(generation_path)
        with add_error_context(generation_path):  # Config validates the token ids
            Config(bos_token_id=generation.get("bos_token_id"), eos_token_id=generation.get("eos_token_id"))
    extras = ExtraConfig(partial.extras.config, generation)
    return dataclasses.replace(partial, extras=extras, is_third_party=not entries.keys() >= KEYS.keys())


def parse_config(entries: Mapping[str, Any], name: str) -> PartialConfig:
    """Validate `entries`, and return the fields that they declare. Error messages call the config `name`."""
    with add_error_context(name):
        for key, allowed_values in UNSUPPORTED.items():
            if entries.get(key) not in (None, *allowed_values):
                raise InputError(f"{key} is {entries[key]!r:.60}, but npgpt2 runs only GPT-2")
        parse = _parse_transformers_keys if entries.get("model_type") else _parse_any_keys
        fields, defaults = parse(entries)
        for field, value in fields.items():  # R writes integers as floats
            fields[field] = int(value) if isinstance(value, float) and value.is_integer() else value
        if fields.get("activation_function") == "gelu_python":
            fields["activation_function"] = "gelu"
        fields_to_validate: Json = fields | {"n_head": 1}  # n_embd may yet come from the tensors
        Config(**fields_to_validate)  # rejects a bad value before any weights are downloaded
    extra_entries = {
        key: value
        for key, value in entries.items()
        if key not in {"model_type", *FIELD_KEYS} and not str(key).startswith(UNSAVED_PREFIXES)
    }
    text = json.dumps(extra_entries, skipkeys=True, default=lambda x: getattr(x, "tolist", x.__str__)())
    return PartialConfig(name, fields, defaults, ExtraConfig(json.loads(text), {}))


def _parse_transformers_keys(entries: Mapping[str, Any]) -> tuple[Json, Json]:
    """Return the fields and defaults of a config with "model_type".

    Of SYNONYMS, it accepts only TRANSFORMERS_ALIASES and "n_heads".
    """
    fields = {"n_head": entries.get("n_heads", Config.n_head)}
    fields["activation_function"] = Config.activation_function
    for field, keys in KEYS.items():
        for key in keys:
            if key in entries and key in (field, *TRANSFORMERS_ALIASES) and not field.endswith("bias"):
                fields[field] = entries[key]
    return fields, {field: False for field in ("bias", "qkv_bias") if entries.get(field) is False}


def _parse_any_keys(entries: Mapping[str, Any]) -> tuple[Json, Json]:
    """Return the fields and defaults of a config without "model_type", which may use any synonym."""
    known_keys = sorted({*UNSUPPORTED, *FIELD_KEYS})
    for key in map(str, entries) if LEGACY_KEYS.isdisjoint(entries) else ():
        if key not in known_keys and not key.startswith(IGNORED_PREFIXES):
            raise InputError(
                f"the key {key!r:.60} is unknown; the nearest is {find_closest_name(key, known_keys)!r}"
            )
    fields, defaults = {}, {}
    for field, keys in KEYS.items():
        present_keys = [key for key in keys if key in entries]
        if any(entries[key] != entries[present_keys[0]] for key in present_keys[1:]):
            raise InputError(f"{' and '.join(present_keys)} mean the same, but differ: keep one")
        if present_keys:
            fields[field] = entries[present_keys[0]]
    if "block_size" in entries and "activation_function" not in entries:
        raise InputError(AMBIGUOUS_GELU_MESSAGE)
    if "n_ctx" in entries:
        defaults["n_positions"] = entries["n_ctx"]
    if "emb_dim" in entries:
        defaults["tie_word_embeddings"] = False  # as in LLMs-from-scratch
    return fields, defaults


def resolve_token_ids(config: Config, partial: PartialConfig, tokenizer: Tokenizer | None) -> Config:
    """Return a copy of `config` whose BOS and EOS ids are merged with those of `partial`'s generation config.

    `tokenizer`'s id replaces one that is undeclared, out of range or stale. A stale id belongs to another
    vocabulary: transformers writes 50256 by default, and configs get copied between models. So 50256, or a
    third-party BOS id, is stale if it is a text token in `tokenizer`. Any other EOS may be a text token.
    """
    suspect_ids = to_id_list(Config.eos_token_id)
    if tokenizer and partial.is_third_party and tokenizer._bos_id is not None:
        suspect_ids += to_id_list(config.bos_token_id)
    stale_ids = set(filter(tokenizer._is_ordinary, suspect_ids)) if tokenizer else set()

    def filter_valid(ids: Any) -> list[int]:
        return [id for id in to_id_list(ids) if 0 <= id < config.vocab_size and id not in stale_ids]

    def resolve_ids(key: str, tokenizer_id: int | None) -> list[int]:
        """Return the valid ids for `key` in `config` (or else `tokenizer_id`) and the generation config."""
        ids = filter_valid(getattr(config, key))
        is_invalid = to_id_list(partial.fields.get(key)) and not ids
        if tokenizer and (key not in partial.fields or is_invalid):
            ids = filter_valid(tokenizer_id)
        return list(dict.fromkeys(ids + filter_valid(partial.extras.generation.get(key))))

    bos_ids = resolve_ids("bos_token_id", tokenizer._bos_id if tokenizer else None)
    eos_ids = resolve_ids("eos_token_id", tokenizer.eot_id if tokenizer else None)
    eos = eos_ids[0] if len(eos_ids) == 1 and not isinstance(config.eos_token_id, tuple) else tuple(eos_ids)
    return dataclasses.replace(config, bos_token_id=next(iter(bos_ids), None), eos_token_id=eos)


def get_token_id_settings(config: Config, extras: ExtraConfig) -> dict[str, Any]:
    """Return the settings of `config` and `extras` whose keys end in "_token_id"."""
    settings = extras.generation | extras.config | vars(config)
    return {key: value for key, value in settings.items() if key.endswith("_token_id")}


def get_max_special_id(config: Config, extras: ExtraConfig) -> int:
    """Return the highest valid token id in the settings of `config` and `extras`, or -1."""
    ids = [id for value in get_token_id_settings(config, extras).values() for id in to_id_list(value)]
    return max((id for id in ids if is_number(id, int) and 0 <= id < config.vocab_size), default=-1)


def to_id_list(ids: Any) -> list[Any]:
    """Return `ids`, which is None, one id or a sequence of ids, as a list."""
    if ids is None:
        return []
    return list(ids) if isinstance(ids, list | tuple) else [ids]
