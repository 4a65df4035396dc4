"""Word surprisal, corrected as in Pimentel and Meister (2024) and Oh and Schuler (2024).

GPT-2's tokens start with their space, so a word is known to have ended only at the next token. With B the
tokens that start with a space, and EOS:

    surprisal = -sum(log p(the word's tokens)) - log P(B | context + word) + log P(B | context)

So each word boundary has a cumulative log-probability: that of the tokens before it, and of the next token
being in a group, such as B. A word's surprisal is the decrease from its start boundary to its end boundary.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from npgpt2.base_model import BaseModel
from npgpt2.core import Array
from npgpt2.display import Progress
from npgpt2.errors import InputError, collapse_whitespace
from npgpt2.inputs import as_batch
from npgpt2.runtime.hooks import Patch
from npgpt2.scoring.logit_stats import GROUPS, LOGPROB, ScoringOptions
from npgpt2.scoring.score import pair_with_contexts
from npgpt2.scoring.windows import Scorer
from npgpt2.scoring.word_boundaries import ANY_TOKEN, SPACE, AlignedText, WordAligner

MAX_GROUPS_PER_PASS = 64  # each takes a row as long as the vocabulary, and one as long as the texts
CORRECTED, UNCORRECTED, BANNED_COUNT = range(3)  # the rows of `_compute_cumulative_logprobs`


@dataclass(frozen=True, slots=True, repr=False)
class Word:
    """One word of the result of `model.surprisal`."""

    word: str
    surprisal: float
    uncorrected: float  # the plain sum over the word's tokens

    def __repr__(self) -> str:
        return f"Word({self.word!r}, surprisal={self.surprisal:.3f}, uncorrected={self.uncorrected:.3f})"


def surprisal(
    model: BaseModel,
    text: Any,
    context: Any = None,
    *,
    bits: bool = False,
    is_split_into_words: bool = False,
    join_with: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    special_tokens: bool = True,
    patch: Patch | None = None,
    progress: Progress = None,
) -> list[Any]:
    """Compute the surprisal of each whitespace-separated word of a text, or of each text of a batch.

    Args:
        context, window, stride: as in `score`.
        bits: return bits, not nats.
        is_split_into_words: a text is a list of words or regions, like the cells of a table.
        join_with: the separator between words. Default: a space, but none before closing punctuation.

    Returns:
        A list of `Word`s. A batch gives such a list for each text.
    """
    if not isinstance(join_with, str | None):
        raise InputError(f"join_with must be a string, got {join_with!r:.40}")
    texts, is_batch = _split_into_words(model, text, is_split_into_words, special_tokens)
    pairs, is_batch = pair_with_contexts(texts, is_batch, context, empty_context="")
    keys = [(_decode_ids(model, context, special_tokens), tuple(words)) for context, words in pairs]
    bos_id = model._get_bos_id("surprisal needs one")
    aligner = WordAligner(model._require_tokenizer(), bos_id, join_with, is_split_into_words, special_tokens)
    scorer, unit = Scorer(model, window, stride, patch, progress), math.log(2) if bits else 1.0
    # Duplicates, as of two subjects, are scored once.
    aligned = {key: aligner.align(*key, scorer) for key in dict.fromkeys(keys) if key[1]}
    cumulative_logprobs = _compute_cumulative_logprobs(scorer, aligner, list(aligned.values()))
    scored_words = {}
    for key, (*logprobs, banned_counts) in zip(aligned, cumulative_logprobs, strict=True):
        with np.errstate(invalid="ignore"):  # a patch may leave a group of tokens no probability
            surprisals = np.where(np.diff(banned_counts), math.inf, -np.diff(logprobs) / unit)
        scored_words[key] = list(map(Word, key[1], *surprisals.tolist()))
    results: list[Any] = [list(scored_words.get(key, ())) for key in keys]
    return results if is_batch else results[0]


def _split_into_words(
    model: BaseModel, inputs: Any, is_split_into_words: bool, special_tokens: bool
) -> tuple[list[list[str]], bool]:
    """Return the words of each text, and whether `inputs` was a batch."""
    texts, is_batch = as_batch(inputs)
    if not is_split_into_words:
        return [_decode_ids(model, text, special_tokens).split() for text in texts], is_batch
    if is_batch and isinstance(texts[0], str):
        texts, is_batch = [texts], False
    texts = [words.tolist() if hasattr(words, "tolist") else words for words in texts]
    for words in texts:
        if not isinstance(words, list | tuple) or not all(isinstance(w, str) and w.strip() for w in words):
            raise InputError(f"is_split_into_words needs lists of non-blank strings, got {words!r:.60}")
    return texts, is_batch


def _decode_ids(model: BaseModel, text: Any, special_tokens: bool) -> str:
    """Return a string as it is, and ids as their text, which must encode to the same ids."""
    if isinstance(text, str):
        return text
    ids = model.ids(text)
    decoded = collapse_whitespace(model._require_tokenizer().decode(ids))
    if model.ids(decoded, special_tokens, bos=False) != ids:
        raise InputError(f"ids {ids!r:.40} are not words joined by single spaces: pass text, or use score")
    return decoded


def _compute_cumulative_logprobs(
    scorer: Scorer, aligner: WordAligner, texts: list[AlignedText]
) -> list[Array]:
    """Return each text's cumulative log-probabilities, with and without the correction: [3, boundaries].

    The third row counts the tokens so far to which a patch gave probability 0, which the other two omit.
    """
    results = [np.zeros((3, len(text.boundaries))) for text in texts]
    all_groups = itertools.chain([SPACE], *(text.groups for text in texts))
    groups = [group for group in dict.fromkeys(all_groups) if group != ANY_TOKEN]
    for start in range(0, len(groups), MAX_GROUPS_PER_PASS):
        rows = {group: GROUPS + i for i, group in enumerate(groups[start : start + MAX_GROUPS_PER_PASS])}
        masks = np.stack([aligner.get_group_mask(group, scorer.engine.vocab_size) for group in rows])
        indices = [i for i, text in enumerate(texts) if start == 0 or rows.keys() & text.groups]
        all_stats = scorer.compute_stats([texts[i].request for i in indices], ScoringOptions(groups=masks))
        for i, stats in zip(indices, all_stats, strict=True):
            text, result = texts[i], results[i]
            if start == 0:
                logprobs = np.concatenate([[0], stats[LOGPROB]])
                result[:BANNED_COUNT] += np.nan_to_num(logprobs, neginf=0).cumsum()[text.boundaries]
                result[BANNED_COUNT] = np.isinf(logprobs).cumsum()[text.boundaries]
            for index, (boundary, group) in enumerate(zip(text.boundaries, text.groups, strict=True)):
                if group in rows:
                    result[CORRECTED, index] += stats[rows[group], boundary]
                if group in rows and isinstance(group, bytes):  # a share of a token, and no correction
                    result[UNCORRECTED, index] += stats[rows[group], boundary]
    return results
