"""Token log-probabilities, and perplexity."""

import functools
import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from npgpt2.base_model import BaseModel
from npgpt2.core import Array
from npgpt2.display import DictResult, Progress, format_repr
from npgpt2.errors import InputError
from npgpt2.inputs import as_batch, as_unpadded_batch, find_padding
from npgpt2.runtime.hooks import Patch
from npgpt2.scoring.logit_stats import ENTROPY, IS_TOP, LOGPROB, RANK, ScoringOptions
from npgpt2.scoring.windows import Scorer


@dataclass(frozen=True)
class Score(DictResult):
    """The result of `model.score`, with one entry for each token in each list.

    A first token with nothing before it has a NaN log-probability and no rank, and is not in the total.
    """

    ids: list[int]
    tokens: list[str] | None  # None without a tokenizer
    logprobs: list[float]  # natural logs
    total: float
    is_greedy: bool  # every token was the most likely one
    ranks: list[int | None] | None = None  # 1 for the most likely token
    entropies: list[float] | None = None  # in nats, of the distribution that each token was drawn from

    __repr__ = format_repr


@dataclass(frozen=True)
class Perplexity:
    """The result of `model.perplexity`, with the settings that it depends on."""

    perplexity: float
    n_tokens: int  # how many were scored
    bits_per_byte: float | None  # over the UTF-8 bytes of the scored tokens; None without a tokenizer
    model: str
    window: int
    stride: int
    bos: bool

    __repr__ = format_repr


def score(
    model: BaseModel,
    text: Any = None,
    context: Any = None,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    bos: bool = True,
    ranks: bool = False,
    entropies: bool = False,
    window: int | None = None,
    stride: int | None = None,
    special_tokens: bool = True,
    patch: Patch | None = None,
    progress: Progress = None,
) -> Any:
    """Compute the log-probability of each token of a text or ids [T], or of each row of a batch.

    Args:
        context: precedes the text, and is not scored. One for all texts, one for each, or many for one text.
            If both are strings, the context's trailing whitespace is moved to the text, and is scored.
        input_ids, attention_mask: the text, as in `model(...)`.
        bos: prepend the BOS token, unless the context or text starts with it.
        ranks, entropies: also return each token's rank, and the entropy of its distribution.
        window, stride: the sliding window over a long text. Default: the context length, and half of it.

    Returns:
        A `Score`, or a list of them if the text or the context is a batch.
    """
    texts, is_batch = as_unpadded_batch(model, text, input_ids, attention_mask)
    pairs, is_batch = pair_with_contexts(texts, is_batch, context, empty_context=[])
    id_pairs = _tokenize_pairs(model, pairs, model.ids([], bos=bos or bos is None), special_tokens)
    scorer, options = Scorer(model, window, stride, patch, progress), ScoringOptions(ranks, entropies)
    all_stats = scorer.compute_stats([scorer.make_request(*pair) for pair in id_pairs], options)
    tokenizer, results = model.tokenizer, []
    for (_, ids), stats in zip(id_pairs, all_stats, strict=True):
        unscored_count = len(ids) - stats.shape[1]
        result = Score(
            ids=ids.tolist(),
            tokens=tokenizer.pieces(ids.tolist()) if tokenizer else None,
            logprobs=[math.nan] * unscored_count + stats[LOGPROB].tolist(),
            total=float(stats[LOGPROB].sum()),
            is_greedy=bool(stats[IS_TOP].all()),
            ranks=[None] * unscored_count + stats[RANK].astype(int).tolist() if ranks else None,
            entropies=[math.nan] * unscored_count + stats[ENTROPY].tolist() if entropies else None,
        )
        results.append(result)
    return results if is_batch else results[0]


def perplexity(
    model: BaseModel,
    text: Any = None,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    window: int | None = None,
    stride: int | None = None,
    bos: bool = True,
    special_tokens: bool = True,
    patch: Patch | None = None,
    progress: Progress = None,
) -> Perplexity:
    """Return the `Perplexity`, exp(-mean log-probability), of one text or ids [T] of any length.

    Each token is scored once, except a first token with nothing before it. Other arguments are as in `score`.
    """
    (text, *other_texts), _ = as_unpadded_batch(model, text, input_ids, attention_mask)
    ids = np.array(model.ids(text, special_tokens, bos=False), np.int32)
    if other_texts:
        raise InputError(f"perplexity takes one text, got a list ({text!r:.20}...): join them, or use score")
    bos_ids = model.ids([], bos=bos or bos is None)
    prefix = np.array([] if ids[:1].tolist() == bos_ids else bos_ids, np.int32)
    if (token_count := len(prefix) + len(ids) - 1) < 1:
        raise InputError(f"there is nothing to score in {'one token alone' if len(ids) else 'an empty text'}")
    byte_count = _count_scored_bytes(model, text, ids, is_first_scored=len(prefix) > 0)
    scorer = Scorer(model, window, stride, patch, progress)
    (stats,) = scorer.compute_stats([scorer.make_request(prefix, ids)], ScoringOptions())
    nats = -float(stats[LOGPROB].sum())
    with np.errstate(over="ignore"):
        value = float(np.exp(nats / token_count))
    bits_per_byte = nats / math.log(2) / byte_count if byte_count else None
    settings = model._name, scorer.window, scorer.stride, bool(bos_ids)
    return Perplexity(value, token_count, bits_per_byte, *settings)


def pair_with_contexts(
    texts: list[Any], is_batch: bool, context: Any, empty_context: Any
) -> tuple[list[Any], bool]:
    """Broadcast `context` and `texts` to (context, text) pairs. Also return whether either was a batch.

    `is_batch` is False if `texts` wraps a single text. `empty_context` replaces a None or empty `context`.
    """
    is_absent = context is None or (isinstance(context, Sized) and not len(context))
    contexts, is_context_batch = ([empty_context], False) if is_absent else as_batch(context, "context")
    if is_batch and is_context_batch and len(texts) != len(contexts):
        raise InputError(f"there are {len(texts)} texts but {len(contexts)} contexts")
    texts = texts if is_batch else texts * len(contexts)
    contexts = contexts if is_context_batch else contexts * len(texts)
    return list(zip(contexts, texts, strict=True)), is_batch or is_context_batch


def _tokenize_pairs(
    model: BaseModel, pairs: list[Any], bos_ids: list[int], special_tokens: bool
) -> list[tuple[Array, Array]]:
    """Return (`bos_ids` + context ids, text ids) for each pair. A repeated context shares one array."""
    strip_end = functools.cache(str.rstrip)
    cache: dict[str | int, tuple[Array, bool]] = {}  # a context's ids, and whether it has any of its own
    id_pairs = []
    for context, text in pairs:
        if isinstance(context, str) and isinstance(text, str):  # a space belongs to the word after it
            context, text = strip_end(context), context[len(strip_end(context)) :] + text
        key = context if isinstance(context, str) else id(context)
        if key not in cache:
            ids = model.ids(context, special_tokens, bos=False)
            if not isinstance(context, str) and (padding := find_padding(model, [ids], len(pairs) > 1)):
                raise InputError(f"context appears to be padded, since it {padding}: pass unpadded lists")
            cache[key] = np.array(ids if ids[:1] == bos_ids else bos_ids + ids, np.int32), bool(ids)
        context_ids, has_context = cache[key]
        ids = model.ids(text, special_tokens, bos=False, continues=has_context)
        if not has_context and ids[:1] == bos_ids:
            context_ids = context_ids[:0]
        id_pairs.append((context_ids, np.array(ids, np.int32)))
    return id_pairs


def _count_scored_bytes(model: BaseModel, text: Any, ids: Array, is_first_scored: bool) -> int | None:
    """Return the number of UTF-8 bytes in the scored tokens of `text`, or None if `ids` cannot be decoded."""
    if not (tokenizer := model.tokenizer) or ids.max() >= model.n_tokens:
        return None
    unscored = b"" if is_first_scored else tokenizer.token_bytes(int(ids[0]))
    if isinstance(text, str):
        return len(text.encode()) - len(unscored if text.startswith(" ") else unscored.removeprefix(b" "))
    unique_ids, counts = np.unique(ids, return_counts=True)
    lengths = [len(tokenizer.token_bytes(token)) for token in unique_ids.tolist()]
    return int(np.dot(lengths, counts)) - len(unscored)
