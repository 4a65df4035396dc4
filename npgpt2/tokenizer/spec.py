"""Parse a tokenizer's files as transformers does.

tokenizer.json describes a pipeline: a normalizer, a pre-tokenizer, a model and a decoder. Older directories
have only the vocabulary, and the tokenizer's class implies the rest. Other files hold added tokens, and the
settings: the keys of tokenizer_config.json. An entry is an added token as a dict of its content and flags.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from npgpt2.errors import InputError
from npgpt2.files import decode_file, parse_json

Files: TypeAlias = Mapping[str, bytes]
Json: TypeAlias = dict[str, Any]

SETTINGS_NAME = "tokenizer_config.json"
END_OF_TEXT = "<|endoftext|>"
CONTROL_TOKEN = re.compile(r"[<\[].*\w.*[>\]]")  # such as <s> or [CLS]
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
EXTRA_KEY, ADDITIONAL_KEY = "extra_special_tokens", "additional_special_tokens"  # current; legacy
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}

# Classes of transformers that build their own pipeline, and the default token for each of ROLES.
_GPT2 = (END_OF_TEXT,) * 3
_ROBERTA = ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>")
_BERT = (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")
BYTE_LEVEL_CLASSES = {"GPT2": _GPT2, "CodeGen": _GPT2, "Roberta": _ROBERTA, "Bart": _ROBERTA}
WORDPIECE_CLASSES = {"Bert": _BERT, "DistilBert": _BERT, "Electra": _BERT}


class AddedToken(NamedTuple):
    """A string that is always one token. The fields are those of tokenizer.json."""

    id: int
    content: str
    special: bool  # if False, it is one token even with special_tokens=False
    normalized: bool  # matched after normalization, and after the other added tokens
    lstrip: bool  # includes the whitespace before it
    rstrip: bool
    single_word: bool  # does not match inside a word


class TokenizerSpec(NamedTuple):
    """Everything that determines a tokenizer's output."""

    class_name: str  # a transformers class that reads the files the same way
    pipeline: Json
    vocab: dict[str, int]
    added: list[AddedToken]
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    prefix_ids: list[int]  # added before each text
    suffix_ids: list[int]
    split_special_tokens: bool

    def list_steps(self, stage: str) -> list[Json]:
        """Return the pipeline's component `stage`, such as "normalizer", with any Sequence flattened."""
        return list(_flatten_steps(self.pipeline.get(stage)))


def parse_files(files: Files) -> TokenizerSpec:
    """Return the tokenizer defined by `files`, the content of each of transformers' files by name."""
    settings = _read_settings(files)
    declared_class = settings.get("tokenizer_class")
    pipeline, class_name = _read_pipeline(files, declared_class)
    defaults = _apply_tokenizer_class(pipeline, _get_family(class_name), settings)
    if not defaults and not declared_class:
        class_name = "PreTrainedTokenizerFast"  # which uses tokenizer.json unchanged
    if not defaults and pipeline.get("padding"):
        settings.setdefault("pad_token", pipeline["padding"]["pad_token"])
    pipeline.update(padding=None, truncation=None)  # as in transformers by default

    vocab = pipeline["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram's pieces and their scores
        vocab = {piece: id for id, (piece, _) in enumerate(vocab)}
    if set(map(type, vocab.values())) != {int} or min(vocab.values()) < 0:
        raise InputError("the vocabulary must map each token to a non-negative integer")

    entries = _read_added_tokens(files, pipeline.pop("added_tokens", []), settings)
    if "tokenizer.json" not in files and "merges" in pipeline["model"]:
        _validate_merges(vocab, pipeline["model"]["merges"], entries)
    merged = defaults | settings
    named = {role: _as_entry(token) for role, token in merged.items() if _is_token_setting(role, token)}
    ordered = [named[role] for role in dict.fromkeys([*ROLES, *named]) if role in named]
    added = _assign_ids(vocab, entries, [*ordered, *map(_as_entry, settings[EXTRA_KEY])])
    roles = {role: added[entry["content"]].id for role, entry in named.items()}

    prefix_ids, suffix_ids = _get_surrounding_ids(pipeline.pop("post_processor", None))
    if "cls_token" in defaults:
        prefix_ids, suffix_ids = [roles["cls_token"]], [roles["sep_token"]]
    elif "tokenizer.json" not in files:  # else its post-processor alone decides
        prefix_ids = [roles["bos_token"]] if settings.get("add_bos_token") and "bos_token" in roles else []
        suffix_ids = [roles["eos_token"]] if settings.get("add_eos_token") and "eos_token" in roles else []

    # transformers adds a class's default token even if no file has it, but no model was trained with that.
    trained_ids = {token.id for text, token in added.items() if text in vocab or text in entries}
    trained_ids |= {id for role, id in roles.items() if role in settings}
    end_of_text_id = added[END_OF_TEXT].id if END_OF_TEXT in added else None
    eos_candidates = [roles.get("eos_token"), roles.get("sep_token"), *suffix_ids[-1:], end_of_text_id]
    eos_id = next((id for id in eos_candidates if id in trained_ids), None)
    bos_id = roles["bos_token"] if roles.get("bos_token") in trained_ids else eos_id
    bos_id = prefix_ids[0] if prefix_ids else bos_id
    pad_id, split = roles.get("pad_token"), bool(settings.get("split_special_tokens"))
    return TokenizerSpec(
        class_name, pipeline, vocab, [*added.values()], bos_id, eos_id, pad_id, prefix_ids, suffix_ids, split
    )


def _read_json(files: Files, name: str) -> Json:
    return parse_json(name, files[name]) if name in files else {}


def _read_settings(files: Files) -> Json:
    """Return tokenizer_config.json merged with the legacy special_tokens_map.json."""
    current = _read_json(files, SETTINGS_NAME)
    legacy = {} if "added_tokens_decoder" in current else _read_json(files, "special_tokens_map.json")
    named, extra = dict(current.get("model_specific_special_tokens") or {}), list[Any]()
    for group in (current.get(EXTRA_KEY) or current.get(ADDITIONAL_KEY), legacy.get(EXTRA_KEY)):
        if isinstance(group, dict):
            named |= group
        else:
            extra += group or []
    return current | legacy | {EXTRA_KEY: [*named.values(), *(extra or legacy.get(ADDITIONAL_KEY) or [])]}


# The pipeline


def _read_pipeline(files: Files, class_name: str | None) -> tuple[Json, str]:
    """Return the pipeline in `files`, and `class_name` or else the class that the files imply."""
    if "tokenizer.json" in files:
        pipeline = _read_json(files, "tokenizer.json")
        if pipeline["model"].get("dropout"):  # BPE dropout is for training only
            pipeline["model"]["dropout"] = None
        return pipeline, class_name or "GPT2Tokenizer"
    if "vocab.json" in files and _get_family(class_name or "GPT2") in BYTE_LEVEL_CLASSES:
        model = {"type": "BPE", "vocab": _read_json(files, "vocab.json"), "merges": _read_merges(files)}
        return {"pre_tokenizer": BYTE_LEVEL, "model": model}, class_name or "GPT2Tokenizer"
    if "vocab.txt" in files and _get_family(class_name or "Bert") in WORDPIECE_CLASSES:
        pipeline = _build_wordpiece_pipeline(decode_file("vocab.txt", files["vocab.txt"]))
        return pipeline, class_name or "BertTokenizer"
    kind = class_name or "SentencePiece tokenizer"
    raise InputError(
        f"a {kind!r:.40} can be read only from a tokenizer.json, which transformers writes with "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIRECTORY)"
    )


def get_tokenizer_class(config: Json) -> object:
    """Return the tokenizer class that a model's `config` names, or that its model_type implies."""
    implied = {name.lower(): f"{name}Tokenizer" for name in ("Roberta", "Bart", *WORDPIECE_CLASSES)}
    return config.get("tokenizer_class") or implied.get(str(config.get("model_type")))


def _get_family(class_name: str) -> str:
    """Return "GPT2" for "GPT2TokenizerFast", and so on."""
    return class_name.removesuffix("Fast").removesuffix("Tokenizer")


def _apply_tokenizer_class(pipeline: Json, family: str, settings: Json) -> dict[str, str]:
    """Apply `settings` to `pipeline` in place, as the tokenizer class of `family`, such as "GPT2", does.

    Return that class's default special tokens, under keys such as "eos_token".
    """
    normalizer, pre_tokenizer = pipeline.get("normalizer") or {}, pipeline.get("pre_tokenizer") or {}
    if family in BYTE_LEVEL_CLASSES and pre_tokenizer.get("type") == "ByteLevel":
        tokens: tuple[str | None, ...] = BYTE_LEVEL_CLASSES[family]
        prefix_space = bool(settings.get("add_prefix_space"))
        pipeline["pre_tokenizer"] = pre_tokenizer | {"add_prefix_space": prefix_space}
    elif family in WORDPIECE_CLASSES and normalizer.get("type") == "BertNormalizer":
        tokens = WORDPIECE_CLASSES[family]
        normalizer["lowercase"] = settings.get("do_lower_case", True)
        normalizer["handle_chinese_chars"] = settings.get("tokenize_chinese_chars", True)
        normalizer["strip_accents"] = settings.get("strip_accents")
        pipeline["model"]["unk_token"] = _as_entry(settings.get("unk_token") or "[UNK]")["content"]
    else:
        tokens = ()
    return {role: token for role, token in zip(ROLES, tokens, strict=False) if token}


def _build_wordpiece_pipeline(vocab_text: str) -> Json:
    if not vocab_text.strip():
        raise InputError("vocab.txt: the file is empty")
    vocab = {line.rstrip(): id for id, line in enumerate(vocab_text.removesuffix("\n").split("\n"))}
    model = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"vocab": vocab},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _read_merges(files: Files) -> list[str]:
    if "merges.txt" not in files:
        raise InputError("there is a vocab.json, but no merges.txt")
    text, merges = decode_file("merges.txt", files["merges.txt"]), []
    if not text.strip():  # even a vocabulary without merges has a "#version" line
        raise InputError("merges.txt: the file is empty")
    for line_number, line in enumerate(text.split("\n"), 1):
        pair = line.split()
        if pair and not line.lstrip().startswith("#version"):
            if len(pair) != 2:
                raise InputError(f"merges.txt: line {line_number} must be two tokens, got {line!r:.40}")
            merges.append(" ".join(pair))
    return merges


def _validate_merges(vocab: dict[str, int], merges: list[str], added: Mapping[str, Json]) -> None:
    """Raise if `merges` is truncated: `vocab` then has a token that is two others joined, with no merge."""
    unmerged = vocab.keys() - {merge.replace(" ", "") for merge in merges} - added.keys()
    for token in sorted(unmerged, key=vocab.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, min(len(token), 1000)))
        is_pair = any(left in vocab and right in vocab for left, right in halves)
        if is_pair and not CONTROL_TOKEN.fullmatch(token):
            raise InputError(f"merges.txt is truncated, or not vocab.json's: no merge makes {token!r:.40}")


def _flatten_steps(step: Json | None) -> Iterator[Json]:
    if step and step.get("type") == "Sequence":
        for inner in next(value for value in step.values() if isinstance(value, list)):
            yield from _flatten_steps(inner)
    elif step:
        yield step


def _get_surrounding_ids(post_processor: Json | None) -> tuple[list[int], list[int]]:
    """Return the ids that `post_processor` adds before a text, and those that it adds after."""
    ids: list[Any] = [None]  # None stands for the text
    for step in _flatten_steps(post_processor):
        if step["type"] == "TemplateProcessing":
            tokens = [piece.get("SpecialToken") for piece in step["single"]]
            parts = [step["special_tokens"][token["id"]]["ids"] if token else ids for token in tokens]
            ids = [id for part in parts for id in part]
        elif step["type"] != "ByteLevel":  # BERT's and RoBERTa's
            ids = [step["cls"][1], *ids, step["sep"][1]]
    text_index = ids.index(None)
    return list(map(int, ids[:text_index])), list(map(int, ids[text_index + 1 :]))


# Added tokens


def _as_entry(token: str | Json) -> Json:
    """Return `token`, which is a string or a dict of content and flags, as a dict."""
    return token if isinstance(token, dict) else {"content": token}


def _is_token_setting(key: str, value: object) -> bool:
    """Return whether the setting `key`: `value` defines a special token, such as eos_token."""
    return key.endswith("_token") and isinstance(value, str | dict) and bool(_as_entry(value).get("content"))


def _read_added_tokens(files: Files, pipeline_entries: list[Json], settings: Json) -> dict[str, Json]:
    """Return the added tokens that have an id in some file, keyed by content and ordered by id."""
    if "added_tokens_decoder" in settings:
        current = [entry | {"id": int(id)} for id, entry in settings["added_tokens_decoder"].items()]
        entries = [*pipeline_entries, *current]
    else:
        named = [*filter(None, map(settings.get, ROLES)), *settings[EXTRA_KEY]]
        verbatim = {_as_entry(token).get("content") for token in named}  # not normalized before matching
        ids = _read_json(files, "added_tokens.json")
        legacy = [{"content": text, "id": id, "normalized": text not in verbatim} for text, id in ids.items()]
        entries = [*legacy, *pipeline_entries]
    by_id = {entry["id"]: entry for entry in entries}
    return {by_id[id]["content"]: by_id[id] for id in sorted(by_id)}


def _assign_ids(vocab: dict[str, int], entries: dict[str, Json], named: list[Json]) -> dict[str, AddedToken]:
    """Return the added tokens by content, each with its id in `vocab` or else counting from len(vocab).

    `entries` are the added tokens in the files, by content; their own ids are ignored. `named` are the tokens
    that the settings name, such as bos_token, and become special.
    """
    named = [entry for index, entry in enumerate(named) if entry not in named[:index]]  # as transformers does
    special = {entry["content"]: entries.get(entry["content"], entry) | {"special": True} for entry in named}
    added, next_id = {}, len(vocab)
    for text, entry in (entries | special).items():
        if text:
            entry = {"normalized": not entry.get("special")} | entry
            flags = [bool(entry.get(flag)) for flag in AddedToken._fields[2:]]
            added[text] = AddedToken(vocab.get(text, next_id), text, *flags)
            next_id += text not in vocab
    return added
