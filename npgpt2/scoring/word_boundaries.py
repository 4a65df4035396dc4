"""Join words into a text, tokenize it, and find the boundary of each word among the tokens.

The context is the unscored text before the words. A piece is the context's tail, or one word with the
separator before it.
"""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from npgpt2.core import Array
from npgpt2.errors import InputError, collapse_whitespace
from npgpt2.scoring.windows import Request, Scorer
from npgpt2.tokenizer import Tokenizer
from npgpt2.validation import check_token_id

# The set of tokens that may follow a boundary. If that lies inside a token, as between . and " in the token
# .", the group is the token's bytes before the boundary, and stands for all tokens that start with them.
TokenGroup: TypeAlias = str | bytes
SPACE, NO_SPACE, ANY_TOKEN = "starts with a space", "starts without a space", "any token"

CONTEXT_TAIL_LENGTH = 1000  # characters of a context that are tokenized again with each text after it

_CLOSING_PUNCTUATION = ".,;:!?…%。．、，；：！？％،؛؟।"  # and Unicode's closing brackets and quotation marks
_STRAIGHT_QUOTE = re.compile(r"""(?<!\w)["']|["'](?!\w)""")  # and not the apostrophe in "can't"


class AlignedText(NamedTuple):
    """A tokenized text. Its n words have n + 1 boundaries."""

    request: Request
    boundaries: list[int]  # the number of scored tokens before each
    groups: list[TokenGroup]  # one for each boundary


class WordAligner:
    """Tokenizes each text whole, as `score` does, and aligns its words with the tokens.

    `join_with` separates the words (by default, a space). `is_split` is true if the user split them.
    """

    def __init__(
        self, tokenizer: Tokenizer, bos_id: int, join_with: str | None, is_split: bool, special_tokens: bool
    ) -> None:
        self.tokenizer, self.bos_id, self.join_with, self.is_split = tokenizer, bos_id, join_with, is_split
        self.encode = functools.partial(
            tokenizer.encode, special_tokens=special_tokens, add_special_tokens=False
        )
        self.token_bytes = _list_token_bytes(tokenizer)
        self.get_bytes = functools.cache(self._get_bytes)
        self.split_context = functools.cache(self._split_context)
        next_word = " a" if join_with is None else f"{join_with}a"
        self.words_start_with_space = self.get_bytes(next_word, True).startswith(b" ")

    def align(self, context: str, words: Sequence[str], scorer: Scorer) -> AlignedText:
        """Return the request that scores `words` after `context`, with the boundaries of the words.

        The model is not run: `scorer` supplies only the window, the stride and the vocabulary size.
        """
        prefix_ids, tail = self.split_context(context)
        pieces = [tail.rstrip(), *_add_separators(tail, words, self.join_with, self.is_split)]
        continues = tail.startswith(" ")  # the context was split there
        ids = self.encode("".join(pieces), continues=continues)
        first_piece = 0 if tail else 1
        piece_bytes = [self.get_bytes(piece, continues or i > first_piece) for i, piece in enumerate(pieces)]
        tokens = [self.token_bytes[token] for token in ids]
        if b"".join(tokens) != b"".join(piece_bytes) or not all(piece_bytes[1:]):
            raise InputError(
                f"this tokenizer's tokens do not show where each word ends in {''.join(pieces)!r:.60}: "
                "use score, which needs no words"
            )
        if not continues and ids[0] == self.bos_id:  # `prefix_ids` already stands for it
            piece_bytes[first_piece] = piece_bytes[first_piece].removeprefix(tokens[0])
            ids, tokens = ids[1:], tokens[1:]
        boundaries, groups = _find_boundaries(tokens, piece_bytes)
        if self.words_start_with_space:
            groups[-1] = SPACE
        if not piece_bytes[1]:  # the first word was the BOS token, whose surprisal is 0
            groups[0] = groups[1]
        elif not tail and not self.words_start_with_space:
            groups[0] = ANY_TOKEN
        elif not tail and groups[0] != SPACE:  # a first word has no space, unless the tokenizer adds one
            groups[0] = NO_SPACE
        # The placeholder 0 yields the distribution after the last word, which shows whether that has ended.
        all_ids, first_scored, _ = scorer.make_request(prefix_ids, np.array([*ids, 0], np.int32))
        check_token_id(int(all_ids.max()), scorer.engine.config.vocab_size)
        request = Request(all_ids, first_scored + boundaries[0], last_is_text=False)
        return AlignedText(request, [boundary - boundaries[0] for boundary in boundaries], groups)

    def get_group_mask(self, group: TokenGroup, vocab_size: int) -> Array:
        """Return a boolean mask [vocab_size] of the tokens in `group`, which must not be ANY_TOKEN.

        EOS is in both SPACE and NO_SPACE.
        """
        mask = _get_prefix_mask(self.tokenizer, group if isinstance(group, bytes) else b" ")[:vocab_size]
        if group == SPACE:
            eos_id = self.bos_id if self.tokenizer.eot_id is None else self.tokenizer.eot_id
            return mask | (np.arange(vocab_size) == eos_id)
        return ~mask if group == NO_SPACE else mask

    def _get_bytes(self, piece: str, continues: bool) -> bytes:
        """Return the bytes of `piece` after the tokenizer's normalization, such as lowercasing.

        `continues` is true if text precedes `piece`, so that the tokenizer must add no prefix space.
        """
        ids = self.encode(piece, continues=continues)
        for token in itertools.filterfalse(self.tokenizer._is_ordinary, ids):
            if self.token_bytes[token].strip() not in f"{piece} {piece.lower()}".encode():  # such as [UNK]
                raise InputError(f"the tokenizer cannot encode {piece.strip()!r:.60}: it has no probability")
        return b"".join(self.token_bytes[token] for token in ids)

    def _split_context(self, context: str) -> tuple[Array, str]:
        """Return the ids of the BOS token and of a long context's beginning, and the text of its tail."""
        trailing_space = " " if context.strip() and context[-1].isspace() else ""
        context = _normalize_text(context) + trailing_space
        split_index = max(0, context.rfind(" ", 0, -CONTEXT_TAIL_LENGTH))
        ids = self.encode(context[:split_index])
        ids = ids if ids[:1] == [self.bos_id] else [self.bos_id, *ids]
        return np.array(ids, np.int32), context[split_index:]


def _find_boundaries(tokens: list[bytes], pieces: list[bytes]) -> tuple[list[int], list[TokenGroup]]:
    """Return, for the end of each piece, the number of whole tokens before it and its token group."""
    offsets, tokens = [0, *itertools.accumulate(map(len, tokens))], [*tokens, b""]
    boundaries, groups = [], list[TokenGroup]()
    for end in itertools.accumulate(map(len, pieces)):
        index = bisect.bisect_right(offsets, end) - 1
        boundaries.append(index)
        if end > offsets[index]:
            groups.append(tokens[index][: end - offsets[index]])
        else:
            groups.append(SPACE if tokens[index].startswith(b" ") else ANY_TOKEN)
    return boundaries, groups


@functools.lru_cache(maxsize=4)
def _list_token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    return [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]


@functools.lru_cache(maxsize=64)
def _get_prefix_mask(tokenizer: Tokenizer, prefix: bytes) -> Array:
    """Return a boolean mask [V] of the tokens whose bytes start with `prefix`."""
    return np.array([token.startswith(prefix) for token in _list_token_bytes(tokenizer)])


def _normalize_text(text: str) -> str:
    """Return `text` in Unicode's NFC form, with single spaces."""
    return collapse_whitespace(unicodedata.normalize("NFC", text))


def _add_separators(context: str, words: Sequence[str], join_with: str | None, is_split: bool) -> list[str]:
    """Return each word, normalized and prefixed with its separator: `join_with`, or by default a space.

    Closing punctuation gets no default space if it follows the context, or if the user split the words
    (`is_split`). In running text, a space before it was typed on purpose.
    """
    pieces, previous, open_quotes = list[str](), context, _update_open_quotes(set(), context)
    for word in words:
        if not previous:
            separator = ""
        elif join_with is None:
            is_attached = (is_split or not pieces) and _is_closing_punctuation(word.strip(), open_quotes)
            separator = "" if is_attached else " "
        elif not join_with and (previous[-1].isspace() or word[0].isspace()):
            separator = " "  # the words have their own spaces
        else:
            separator = join_with
        pieces.append(separator + _normalize_text(word))
        previous, open_quotes = word, _update_open_quotes(open_quotes, word)
    return pieces


def _is_closing_punctuation(word: str, open_quotes: set[str]) -> bool:
    """Return whether `word` is closing punctuation alone. A straight quote counts if it is open."""

    def is_closing(character: str) -> bool:
        return character in _CLOSING_PUNCTUATION or unicodedata.category(character) in ("Pe", "Pf")

    return (is_closing(word[0]) or word[0] in open_quotes) and all(is_closing(c) or c in "\"'" for c in word)


def _update_open_quotes(open_quotes: set[str], text: str) -> set[str]:
    """Return the straight quotation marks that are open after `text`."""
    for quote in _STRAIGHT_QUOTE.findall(text):
        open_quotes = open_quotes ^ {quote}
    return open_quotes
