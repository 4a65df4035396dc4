"""Text to token ids and back. A tokenizer keeps its original files, so that they can be saved unchanged."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from npgpt2.errors import InputError, ResourceError
from npgpt2.tokenizer.encoders import (
    ALPHABET,
    LibraryEncoder,
    TiktokenEncoder,
    get_unsupported_reason,
    unicode_to_bytes,
)
from npgpt2.tokenizer.spec import BYTE_LEVEL, CONTROL_TOKEN, END_OF_TEXT, ROLES, Files, parse_files
from npgpt2.validation import check_token_id, reject_unknown_keywords, validate_ids

__all__ = ["ALPHABET", "Tokenizer"]

# For keywords of transformers' tokenizers. The error for any other lists the method's parameters.
EQUIVALENTS = {
    "return_tensors": "drop it: the model takes the list of ids, or the text itself",
    "padding": "drop it: the model takes a list of texts or of id lists, of any lengths",
    "truncation": "slice the list of ids",
    "skip_special_tokens": "drop those ids first, or use the text of generate's result, which omits EOS",
}


class Tokenizer:
    """Converts between text and token ids. `model.tokenizer` is one.

    The constructor makes a byte-level BPE. `vocab` and `merges` are as in vocab.json and merges.txt:
    `{"Ġa": 257}`, `["Ġ a"]`. `settings` are as in tokenizer_config.json: `{"add_prefix_space": True}`.
    """

    def __init__(
        self, vocab: dict[str, int], merges: Sequence[str], settings: dict[str, Any] | None = None
    ) -> None:
        model = {"type": "BPE", "vocab": vocab, "merges": list(merges)}
        pipeline = {"added_tokens": [], "pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL, "model": model}
        roles = dict.fromkeys(ROLES[:3], END_OF_TEXT if END_OF_TEXT in vocab else None)
        files = {"tokenizer.json": pipeline, "tokenizer_config.json": roles | (settings or {})}
        self._load_files({name: json.dumps(content).encode() for name, content in files.items()})

    @classmethod
    def from_files(cls, files: Files) -> "Tokenizer":
        """Return the tokenizer of `files`, the content of each of transformers' files by name."""
        tokenizer = cls.__new__(cls)
        tokenizer._load_files(files)
        return tokenizer

    def _load_files(self, files: Files) -> None:
        try:
            self._files, self._spec = files, parse_files(files)
            merges = self._spec.pipeline["model"].get("merges", ())
            self.merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
            reason = get_unsupported_reason(self._spec, self.merges)
            self._library = LibraryEncoder(self._spec, reason) if reason else None
            self._encoder = self._library or TiktokenEncoder(self._spec, self.merges)
            steps = [*self._spec.list_steps("pre_tokenizer"), *self._spec.list_steps("decoder")]
        except InputError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the tokenizer's files are malformed ({error!r:.100})") from error
        self._is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
        self.vocab = self._spec.vocab
        self._added_tokens = {token.id: token.content for token in self._spec.added}
        if self._library:
            try:
                backend = self._library.get_backend()  # which normalizes them
                self._added_tokens = {id: str(backend.id_to_token(id)) for id in self._added_tokens}
            except ResourceError:  # without the library, plain bytes can still be decoded and counted
                if not self._is_byte_level or self._spec.list_steps("normalizer"):
                    raise
        self._tokens = dict(zip(self.vocab.values(), self.vocab, strict=True)) | self._added_tokens
        self.vocab_size: int = max(self._tokens) + 1
        self.eot_id, self._bos_id = self._spec.eos_id, self._spec.bos_id

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_files, (self._files,), {"vocab_size": self.vocab_size}

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("a tokenizer is not called: use tokenizer.encode(text), or pass texts to the model")

    def __len__(self) -> int:
        """Return `vocab_size`, which counts added tokens too."""
        return self.vocab_size

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, eot_id={self.eot_id})"

    @reject_unknown_keywords(EQUIVALENTS)
    def encode(
        self,
        text: str,
        *,
        special_tokens: bool = True,
        add_special_tokens: bool = True,
        continues: bool = False,
    ) -> list[int]:
        """Return the ids of `text`, as transformers does.

        `special_tokens=False` reads "<|endoftext|>" as plain text. `add_special_tokens=False` omits the
        tokens that some tokenizers add around a text. `continues=True` also omits any prefix space.
        """
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise InputError(
                f"the text is not valid Unicode: character {surrogate.start()} is the lone surrogate "
                f"{surrogate[0]!a}, as when bytes are read in the wrong encoding"
            )
        special_tokens = special_tokens and not self._spec.split_special_tokens
        ids = self._encoder.encode(text, special_tokens, continues)
        if add_special_tokens and not continues:
            ids[:0] = self._spec.prefix_ids
            ids += self._spec.suffix_ids
        return ids

    @reject_unknown_keywords(EQUIVALENTS)
    def decode(self, ids: Any) -> str:
        """Return the text of `ids`, a list or array. An incomplete UTF-8 character becomes U+FFFD."""
        if self._library and not self._is_byte_level:
            return str(self._library.get_backend().decode(self._validate_ids(ids), skip_special_tokens=False))
        return b"".join(map(self._get_bytes, self._validate_ids(ids))).decode(errors="replace")

    def pieces(self, ids: Any) -> list[str]:
        """Return the text of each of `ids` on its own, for display."""
        return [self._get_bytes(id).decode(errors="replace") for id in self._validate_ids(ids)]

    def token_bytes(self, id: int) -> bytes:
        """Return the bytes that the token `id` appends to a text: none, if the vocabulary skips `id`."""
        check_token_id(id, self.vocab_size)
        return self._get_bytes(id)

    def _is_ordinary(self, id: int) -> bool:
        """Return whether `id` is a text token, as opposed to an added or control token."""
        token = self._tokens.get(id)
        return token is not None and id not in self._added_tokens and not CONTROL_TOKEN.fullmatch(token)

    def _is_equivalent(self, other: "Tokenizer") -> bool:
        """Return whether `other` gives the same ids, even if its files differ."""
        return self._get_canonical_form() == other._get_canonical_form()

    def _get_canonical_form(self) -> tuple[Any, ...]:
        """Return a comparison key: the spec without the details that do not affect token ids."""
        spec = self._spec._replace(class_name="")
        if self._library:
            return spec
        add_prefix_space = bool(spec.list_steps("pre_tokenizer")[0].get("add_prefix_space"))
        added = [token._replace(normalized=False) for token in spec.added]  # there is no normalizer
        return spec._replace(pipeline={}, added=added), self.merges, add_prefix_space

    def _pad_vocab(self, vocab_size: int) -> "Tokenizer":
        """Return a tokenizer that accepts at least `vocab_size` ids. The extra ids decode to nothing."""
        if vocab_size <= self.vocab_size:
            return self
        tokenizer = Tokenizer.__new__(Tokenizer)
        vars(tokenizer).update(vars(self), vocab_size=vocab_size)
        return tokenizer

    def _get_bytes(self, id: int) -> bytes:
        token = self._tokens.get(id, "")
        if token and self._library and not self._is_byte_level:
            return self._library.token_bytes(token)
        try:
            return token.encode() if id in self._added_tokens else unicode_to_bytes(token)
        except UnicodeEncodeError:  # a token that no merge produces may be written literally
            return token.encode(errors="replace")

    def _validate_ids(self, ids: Any) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, str | bytes | bytearray) or not isinstance(ids, Iterable):
            raise InputError(f"ids must be a list of token ids, not {type(ids).__name__}")
        return validate_ids(list(ids), self.vocab_size)
