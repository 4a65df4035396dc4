"""Encode text with tiktoken where that provably gives the same ids, or else with the `tokenizers` library.

A `spec` holds a tokenizer's definition, as in tokenizer.json. With `special_tokens`, a literal such as
"<|endoftext|>" is parsed as that token. A text that `continues` another gets no prefix space.
"""

import codecs
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tiktoken

from npgpt2.errors import InputError, ResourceError, collapse_whitespace
from npgpt2.tokenizer.spec import AddedToken, TokenizerSpec

# Merges never cross these pre-tokens: a contraction, letters, digits, punctuation, or whitespace.
PRETOKENIZER_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

# Vocabulary files write each byte as one printable character: itself, or else the next from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
ALPHABET = "".join(
    chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)
)
_TO_BYTES = codecs.charmap_build(ALPHABET)

# The tests check GPT-2's merges with `is_tiktoken_compatible`, so that startup need not.
GPT2_MERGES_SHA256 = "04e3597d7996f292ca9b8b7285ca4d58a6ae171ac47d73fc7140ceb0c7a6bbc0"
PLACEHOLDER_LETTERS = "ꙮᚠ𐀀qzxj"  # letters that are unlikely to merge with the following text


def unicode_to_bytes(token: str) -> bytes:
    """Return the bytes of `token`, which is written in ALPHABET as in vocab.json."""
    return codecs.charmap_encode(token, "strict", _TO_BYTES)[0]


def bytes_to_unicode(token: bytes) -> str:
    """Return the bytes `token` written in ALPHABET: the inverse of `unicode_to_bytes`."""
    return codecs.charmap_decode(token, "strict", ALPHABET)[0]


def get_unsupported_reason(spec: TokenizerSpec, merges: list[str]) -> str | None:
    """Return why tiktoken cannot run the tokenizer of `spec` and `merges`, or None if it can."""
    model, steps = spec.pipeline["model"], spec.list_steps("pre_tokenizer")
    if "merges" not in model:
        return f"is {model.get('type', 'not BPE')!s:.20}"
    if spec.list_steps("normalizer"):
        return "has a normalizer"
    if [(step.get("type"), step.get("use_regex", True)) for step in steps] != [("ByteLevel", True)]:
        return "has a custom pre-tokenizer"
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"):
        if model.get(option):
            return f"sets {option}"
    if model.get("unk_token") and not all(byte in spec.vocab for byte in ALPHABET):
        return "has a token for unknown bytes"
    if any(token.lstrip or token.rstrip or token.single_word for token in spec.added):
        return "has tokens that depend on the spaces around them"
    is_gpt2 = hashlib.sha256("\n".join(merges).encode()).hexdigest() == GPT2_MERGES_SHA256
    return None if is_gpt2 or is_tiktoken_compatible(merges) else "has merges that tiktoken would misapply"


def is_tiktoken_compatible(merges: list[str]) -> bool:
    """Return whether tiktoken, which joins any pair that forms a token, equals BPE with `merges`.

    They agree on every text if BPE encodes each token's bytes as that token. So each merge must join two
    earlier tokens, and no earlier merge may cross the boundary between those two while they are being built.
    """
    rank_of_token = dict.fromkeys(ALPHABET, -1)
    rank_of_pair: dict[tuple[str, str], int] = {}
    pairs: list[tuple[str, str]] = []
    for rank, merge in enumerate(merges):
        first, _, second = merge.partition(" ")
        if first not in rank_of_token or second not in rank_of_token or first + second in rank_of_token:
            return False
        left, right = first, second  # the tokens on each side of the boundary, undoing one merge at a time
        while max(rank_of_token[left], rank_of_token[right]) >= 0:
            if rank_of_token[left] > rank_of_token[right]:
                split_rank = rank_of_token[left]
                left = pairs[split_rank][1]
            else:
                split_rank = rank_of_token[right] + 1  # of two equal merges, the one on the left is first
                right = pairs[split_rank - 1][0]
            if rank_of_pair.get((left, right), split_rank) < split_rank:
                return False
        rank_of_token[first + second] = rank_of_pair[first, second] = rank
        pairs.append((first, second))
    return True


class TiktokenEncoder:
    """Encodes with tiktoken, and maps its merge ranks to the vocabulary's ids."""

    def __init__(self, spec: TokenizerSpec, merges: list[str]) -> None:
        tokens = [*ALPHABET, *(merge.replace(" ", "") for merge in merges)]
        self.ids = list(map(spec.vocab.get, tokens, itertools.repeat(-1)))
        if -1 in self.ids[256:]:
            missing = tokens[self.ids.index(-1, 256)]
            raise InputError(f"a merge makes {missing!r:.40}, which is not in the vocabulary")
        ranks = {unicode_to_bytes(token): rank for rank, token in enumerate(tokens)}
        self.encoding = tiktoken.Encoding(
            "gpt2", pat_str=PRETOKENIZER_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        self.add_prefix_space = spec.list_steps("pre_tokenizer")[0].get("add_prefix_space")
        self.added = {token.content: token for token in spec.added}
        self.patterns = [
            re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))  # longest first
            for normalized in (False, True)
            if (texts := [token.content for token in spec.added if token.normalized == normalized])
        ]

    def encode(self, text: str, special_tokens: bool, continues: bool) -> list[int]:
        """Return the token ids of `text`."""
        ids = []
        parts = self._split_added_tokens(text, self.patterns, special_tokens)
        for index, part in enumerate(filter(None, parts)):
            if isinstance(part, AddedToken):
                ids.append(part.id)
            elif self.add_prefix_space and (index or not continues):
                ids += self._encode_plain_text(" " + part.removeprefix(" "))
            else:
                ids += self._encode_plain_text(part)
        return ids

    def _split_added_tokens(
        self, text: str, patterns: list[re.Pattern[str]], special_tokens: bool
    ) -> Iterator[str | AddedToken]:
        """Yield the added tokens that each of `patterns` in turn finds in `text`, and the text between."""
        if not patterns:
            yield text
            return
        start = 0
        for match in patterns[0].finditer(text):
            if special_tokens or not self.added[match[0]].special:
                yield from self._split_added_tokens(text[start : match.start()], patterns[1:], special_tokens)
                yield self.added[match[0]]
                start = match.end()
        yield from self._split_added_tokens(text[start:], patterns[1:], special_tokens)

    def _encode_plain_text(self, text: str) -> list[int]:
        try:
            ranks = self.encoding.encode(text, disallowed_special=())  # encode_ordinary would panic
        except ValueError as error:
            raise InputError("the text has too long a run of whitespace to tokenize: shorten it") from error
        ids = [self.ids[rank] for rank in ranks]
        if -1 in ids:
            raise InputError(f"the vocabulary has no token for the byte {bytes([ranks[ids.index(-1)]])!r}")
        return ids


class LibraryEncoder:
    """Encodes and decodes with `tokenizers`. `reason` says why tiktoken cannot, for the error message."""

    def __init__(self, spec: TokenizerSpec, reason: str) -> None:
        added = [token._asdict() for token in spec.added]
        self.pipeline_json, self.reason = json.dumps(spec.pipeline | {"added_tokens": added}), reason
        self._backends: dict[bool, Any] = {}
        steps = [*spec.list_steps("normalizer"), *spec.list_steps("pre_tokenizer")]
        self.adds_prefix = any(
            step.get("type") in ("Prepend", "Metaspace") or step.get("add_prefix_space") for step in steps
        )

    def get_backend(self, special_tokens: bool = True) -> Any:
        """Return a `tokenizers.Tokenizer`, cached per `special_tokens` value: toggling is not thread-safe."""
        if special_tokens not in self._backends:
            try:
                import tokenizers
            except ImportError as error:
                advice = "it needs the tokenizers extra: run `pip install tokenizers`"
                raise ResourceError(f"this tokenizer {self.reason}, so {advice}") from error
            with _translate_errors("the tokenizer's files are malformed"):
                backend = tokenizers.Tokenizer.from_str(self.pipeline_json)
            backend.encode_special_tokens = not special_tokens
            self._backends[special_tokens] = backend
        return self._backends[special_tokens]

    def encode(self, text: str, special_tokens: bool, continues: bool) -> list[int]:
        """Return the token ids of `text`."""
        backend = self.get_backend(special_tokens)
        with _translate_errors("the tokenizer cannot encode this text"):
            if continues and self.adds_prefix:
                return _encode_continuation(backend, text)
            return list(backend.encode(text).ids)

    def token_bytes(self, token: str) -> bytes:
        """Return the bytes of `token` in the middle of a text. Decoders treat both ends differently."""
        decode = decoder.decode if (decoder := self.get_backend().decoder) else " ".join
        if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token) and len(decode([token])) <= 1:
            return bytes.fromhex(token[3:5])  # byte fallback
        first = decode(["a"])
        last = decode(["a", "a"]).removeprefix(first)
        return str(decode(["a", token, "a"]).removeprefix(first).removesuffix(last)).encode()


def _encode_continuation(backend: Any, text: str) -> list[int]:
    """Return the ids of `text` with no prefix space, by encoding it after a placeholder letter."""
    for letter in PLACEHOLDER_LETTERS:
        letter_ids, joined = backend.encode(letter).ids, backend.encode(letter + text)
        is_separate = sum(end <= 1 for _, end in joined.offsets) == len(letter_ids)
        if is_separate and joined.ids[: len(letter_ids)] == letter_ids:
            return list(joined.ids[len(letter_ids) :])
    raise ValueError("it merges the text with any preceding letter")


@contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # the library raises bare Exceptions, and BaseExceptions for Rust panics
        raise InputError(f"{message} ({collapse_whitespace(error):.200})") from error
