"""Known bugs of a BPE tokenizer, and a reference tokenizer into which they are injected.

GPT-2 pre-tokenizes a text with a regex, encodes each piece as bytes, and merges adjacent pairs by rank.
A port is the tokenizer under test. A bug's variants are the alternative ways to implement that bug.
"""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from npgpt2.tokenizer import Tokenizer
from npgpt2.tokenizer.encoders import bytes_to_unicode

MAX_COMBINED_BUGS = 3


class TokenizerVariant(NamedTuple):
    """The steps of a byte-level BPE tokenizer that a bug may change. The defaults are GPT-2's."""

    normalize: Callable[[str], str] = str
    pre_tokenizes: bool = True
    unicode_classes: str = "LNZ"  # non-ASCII classes that the regex matches: letters, numbers, spaces
    contractions: str = "'(?:[sdmt]|ll|ve|re)|"
    spaces: str = r"\s+(?!\S)|\s+"
    to_bytes: Callable[[str], bytes] = str.encode
    merge_order: str = "by rank"


class TokenizerBug(NamedTuple):
    name: str
    message: str
    variants: list[dict[str, Any]]  # each holds fields of a TokenizerVariant


TOKENIZER_BUGS = (
    TokenizerBug(
        "longest-match",
        "It takes the longest token that matches: merge pairs in the order of merges.txt instead.",
        [{"merge_order": "longest"}],
    ),
    TokenizerBug(
        "leftmost-merge",
        "It merges the leftmost pair that can merge: take the pair that comes first in merges.txt.",
        [{"merge_order": "leftmost"}],
    ),
    TokenizerBug(
        "no-pattern",
        "The text is not pre-tokenized: split it with GPT-2's regex, and merge only within each piece.",
        [{"pre_tokenizes": False}],
    ),
    TokenizerBug(
        "ascii-pattern",
        r"The regex knows only ASCII: \p{L}, \p{N} and \s are Unicode's letters, numbers and whitespace.",
        [{"unicode_classes": classes} for classes in ("", "Z", "NZ", "LZ", "LN", "L")],
    ),
    TokenizerBug(
        "no-contractions",
        "The regex lacks the contractions: 's, 't, 're, 've, 'm, 'll and 'd are pieces of their own.",
        [{"contractions": ""}],
    ),
    TokenizerBug(
        "contractions-in-any-case",
        "The regex matches uppercase contractions too: GPT-2's are lowercase only.",
        [{"contractions": "'(?i:[sdmt]|ll|ve|re)|"}],
    ),
    TokenizerBug(
        "white-space-runs",
        r"Whitespace runs are split wrongly: a run is one piece, but leaves its last character to any text "
        r"that follows, as in \s+(?!\S)|\s+.",
        [{"spaces": spaces} for spaces in (r"\s+", r"\s", r"\s+(?=\s)|\s+", r"\s+(?=\s\S)|\s")],
    ),
    TokenizerBug(
        "white-space-lost",
        "Whitespace is trimmed or collapsed: every space, tab and line end has its token.",
        [
            {"normalize": str.strip},
            {"normalize": lambda text: " ".join(text.split())},
            {"normalize": lambda text: re.sub(r"\s+", " ", text)},
            {"normalize": lambda text: re.sub(" +", " ", text)},
            {"spaces": "(?!)"},
        ],
    ),
    TokenizerBug(
        "bytes-dropped",
        "Bytes beyond ASCII are dropped: each of the 256 has a token. Is a signed char used as an index?",
        [
            {"normalize": lambda text: text.encode("ascii", "ignore").decode()},
            {"to_bytes": lambda piece: piece.encode("ascii", "ignore")},
        ],
    ),
    TokenizerBug(
        "bytes-encoded-twice",
        "Bytes beyond ASCII are read as characters and encoded again: read the text as UTF-8.",
        [
            {"normalize": lambda text: text.encode().decode("latin-1")},
            {"to_bytes": lambda piece: piece.encode().decode("latin-1").encode()},
        ],
    ),
    TokenizerBug(
        "characters-as-bytes",
        "A character beyond ASCII is read as one byte: encode each piece as UTF-8 first.",
        [
            {"to_bytes": lambda piece: piece.encode("latin-1", "ignore")},
            {"to_bytes": lambda piece: piece.encode("latin-1", "replace")},
            {"to_bytes": lambda piece: bytes(ord(character) % 256 for character in piece)},
        ],
    ),
)


def find_tokenizer_bugs(
    tokenizer: Tokenizer, cases: list[tuple[str, list[int], list[int]]]
) -> list[tuple[TokenizerBug, ...]]:
    """Return each smallest combination of bugs that reproduces the port's ids, or [] if there is none.

    Each case is (text, the ids of `tokenizer`, the port's ids).
    """
    if not tokenizer._is_byte_level or not tokenizer.merges:
        return []
    reference = _ReferenceTokenizer(tokenizer)
    if any(reference.encode(text, TokenizerVariant()) != expected for text, expected, _ in cases):
        return []  # the tokenizer has steps that GPT-2's lacks
    cases = sorted(cases, key=lambda case: (case[1] == case[2], len(case[0])))  # to reject hypotheses early

    def reproduces_port(variant: TokenizerVariant) -> bool:
        return all(reference.encode(text, variant) == actual for text, _, actual in cases)

    for count in range(MAX_COMBINED_BUGS + 1):
        combinations = itertools.combinations(TOKENIZER_BUGS, count)
        if hypotheses := [bugs for bugs in combinations if any(map(reproduces_port, _list_variants(bugs)))]:
            return list(filter(None, hypotheses))
    return []


def _list_variants(bugs: tuple[TokenizerBug, ...]) -> Iterator[TokenizerVariant]:
    """Yield each combination of one variant per bug in which no two variants set the same field."""
    for variants in itertools.product(*(bug.variants for bug in bugs)):
        fields = {field: value for variant in variants for field, value in variant.items()}
        if len(fields) == len(variants):  # no two change the same step
            yield TokenizerVariant(**fields)


class _ReferenceTokenizer:
    """Byte-level BPE in plain Python, which encodes as any `TokenizerVariant` does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocab = tokenizer.vocab
        self.ranks = {merge: rank for rank, merge in enumerate(tokenizer.merges)}
        self.max_token_length = max(map(len, self.vocab))
        steps = tokenizer._spec.list_steps("pre_tokenizer")
        self.add_prefix_space = any(step.get("add_prefix_space") for step in steps)

    def encode(self, text: str, variant: TokenizerVariant) -> list[int | None]:
        """Return the ids of `text` under `variant`, with None for a token that is not in the vocabulary."""
        text = variant.normalize(text)
        text = " " + text.removeprefix(" ") if self.add_prefix_space else text
        tokens: list[str] = []
        for piece in _pre_tokenize(text, variant) if variant.pre_tokenizes else [text]:
            symbols = bytes_to_unicode(variant.to_bytes(piece))
            if variant.merge_order == "longest":
                tokens += self._split_by_longest_match(symbols)
            else:
                tokens += self._merge_pairs(symbols, leftmost=variant.merge_order == "leftmost")
        return [self.vocab.get(token) for token in tokens]

    def _merge_pairs(self, symbols: str, leftmost: bool) -> list[str]:
        """Apply BPE merges to `symbols`: the lowest rank first or, if `leftmost`, the lowest index first."""
        tokens = list(symbols)
        while True:
            pairs = map(" ".join, itertools.pairwise(tokens))
            ranks = {index: self.ranks[pair] for index, pair in enumerate(pairs) if pair in self.ranks}
            if not ranks:
                return tokens
            index = min(ranks) if leftmost else min(ranks, key=ranks.__getitem__)
            tokens[index : index + 2] = [tokens[index] + tokens[index + 1]]

    def _split_by_longest_match(self, symbols: str) -> Iterator[str]:
        while symbols:
            prefixes = (symbols[:length] for length in range(min(len(symbols), self.max_token_length), 1, -1))
            token = next((prefix for prefix in prefixes if prefix in self.vocab), symbols[0])
            yield token
            symbols = symbols.removeprefix(token)


def _pre_tokenize(text: str, variant: TokenizerVariant) -> list[str]:
    """Split `text` into pieces with the regex of `variant`."""
    pattern = rf"{variant.contractions} ?[A-Za-z]+| ?[0-9]+| ?[^\sA-Za-z0-9]+|{variant.spaces}"
    # `re` lacks \p{L} and \p{N}, so each character is replaced by an ASCII character of the same class.
    ascii_text = "".join(_to_ascii_of_class(character, variant.unicode_classes) for character in text)
    return [text[match.start() : match.end()] for match in re.finditer(pattern, ascii_text, re.ASCII)]


def _to_ascii_of_class(character: str, known_classes: str) -> str:
    """Map a non-ASCII `character` to an ASCII one of its Unicode class, or to ! if not in `known_classes`."""
    if character.isascii():
        return character
    category = "Z" if character.isspace() else unicodedata.category(character)[0]
    return {"L": "x", "N": "0", "Z": "\t"}[category] if category in known_classes else "!"
