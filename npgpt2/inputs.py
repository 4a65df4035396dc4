"""Convert what callers pass (text, lists, arrays, an attention mask) to validated token ids.

`bos=True` prepends the BOS token, `bos=False` adds no token, and None adds the tokenizer's default tokens.
With `special_tokens`, a literal such as "<|endoftext|>" in a text is parsed as that token.
"""

import itertools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from npgpt2.base_model import BaseModel
from npgpt2.checkpoint.config import to_id_list
from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.errors import InputError
from npgpt2.runtime.devices import get_array_module, is_on_host, to_device_of, to_host
from npgpt2.validation import to_list, validate_ids

# Containers


def as_batch(inputs: Any, name: str = "the input") -> tuple[list[Any], bool]:
    """Return a list of texts or sequences, and whether `inputs` was a batch of them and not just one."""
    inputs = to_list(inputs, name)
    if not isinstance(inputs, list):
        return [inputs], False
    if not inputs:
        raise InputError(f"{name} is an empty list: it has no token ids and no texts")
    is_batch = any(isinstance(item, Iterable) and getattr(item, "ndim", 1) for item in inputs)
    return (inputs, True) if is_batch else ([inputs], False)


def is_id_array(x: Any) -> bool:
    """Return whether `x` is a NumPy or CuPy integer array, [T] or [B, T]. A masked array or matrix is not."""
    return type(x) is get_array_module(x).ndarray and x.dtype.kind in "iu" and x.ndim in (1, 2) and x.size > 0


# Padding


def select_inputs(inputs: Any, input_ids: Any, attention_mask: Any) -> Any:
    """Return whichever of `inputs` and its alias `input_ids` was given, without the masked tokens."""
    if input_ids is not None and (not isinstance(inputs, str | None) or inputs):
        raise InputError("pass the input as the first argument or as input_ids, not both")
    return remove_padding(inputs if input_ids is None else input_ids, attention_mask, "input_ids")


def remove_padding(inputs: Any, attention_mask: Any, name: str) -> Any:
    """Return `inputs`, [T] or [B, T], as lists without the positions at which `attention_mask` is 0."""
    if attention_mask is None:
        return inputs
    rows, is_batch = as_batch(inputs, name)
    masks, _ = as_batch(attention_mask, "attention_mask")
    if len(masks) != len(rows):
        raise InputError(f"attention_mask has {len(masks)} row(s), but {name} has {len(rows)}")
    unpadded_rows = []
    for row, mask in zip(map(to_list, rows), map(to_list, masks), strict=True):
        if not isinstance(row, list):
            raise InputError(f"with attention_mask, {name} must be token ids, got {row!r:.40}")
        if not isinstance(mask, list) or mask.count(0) + mask.count(1) != len(mask):
            raise InputError(f"attention_mask must have 1 for a token and 0 for padding, got {mask!r:.40}")
        if len(mask) != len(row):
            raise InputError(f"attention_mask has a row of length {len(mask)}, but {name} of {len(row)}")
        unpadded_rows.append(list(itertools.compress(row, mask)))
    return unpadded_rows if is_batch else unpadded_rows[0]


def as_unpadded_batch(model: BaseModel, inputs: Any, input_ids: Any, mask: Any) -> tuple[list[Any], bool]:
    """Return the rows of `inputs` or `input_ids` without the masked tokens, and whether it was a batch.

    Raise InputError if the attention mask `mask` is None and a row appears to be padded.
    """
    rows, is_batch = as_batch(select_inputs(inputs, input_ids, mask))
    if mask is None:
        rows = list(map(to_list, rows))
        if padding := find_padding(model, rows, is_batch):
            raise InputError(
                f"the input appears to be padded, since a row {padding}: "
                "pass attention_mask, with 0 for padding and 1 for text"
            )
    return rows, is_batch


def find_padding(model: BaseModel, rows: list[Any], is_batch: bool) -> str | None:
    """Describe the first row that appears to be padded, as in "ends with [0, 0]", or return None.

    Padding is a repeated special token, such as EOS. In a batch, one dedicated pad token is enough.
    """
    boundary_ids = {*to_id_list(model.config.bos_token_id), *to_id_list(model.config.eos_token_id)}
    configs = model._extras.config, model._extras.generation
    pad_ids = [config.get("pad_token_id") for config in configs]
    pad_ids += [model.tokenizer._spec.pad_id] if model.tokenizer else []
    added_tokens = model.tokenizer._spec.added if model.tokenizer else []
    special_ids = [*boundary_ids, *pad_ids, *(token.id for token in added_tokens if token.special)]
    for row in rows:
        if not isinstance(row, list) or not row:
            continue
        for side, token, pair in (("starts", row[0], row[:2]), ("ends", row[-1], row[-2:])):
            if not isinstance(token, numbers.Integral):  # validation rejects it later
                continue
            is_distinct_pad = is_batch and token in pad_ids and token not in boundary_ids
            if is_distinct_pad or (pair == [token, token] and token in special_ids):
                return f"{side} with {pair}"
    return None


# Token ids


def list_lengths(ids: Any) -> list[int]:
    """Return the length of each sequence in `ids`: an array [T] or [B, T], or a list of sequences."""
    return list(map(len, ids)) if isinstance(ids, list) else [ids.shape[-1]] * (ids.size // ids.shape[-1])


def check_id_array(ids: Array, config: Config) -> None:
    """Raise InputError if `ids` exceeds the context length or has an id outside the vocabulary."""
    _check_length(ids.shape[-1], config, "the input")
    # Only the minimum and maximum are copied to the host.
    validate_ids(to_host(get_array_module(ids).stack([ids.min(), ids.max()])).tolist(), config.vocab_size)


def _check_length(length: int, config: Config, name: str) -> None:
    if not length:
        raise InputError(f"{name} has no token ids")
    if length > config.n_positions:
        raise InputError(f"{name} has {length} tokens, but the model's context is {config.n_positions}")


def tokenize_prompts(
    model: BaseModel, prompts: list[Any], bos: bool | None, special_tokens: bool
) -> list[list[int]]:
    """Return the validated ids of each prompt. An empty text is the BOS token, or raises if bos=False."""
    rows = []
    for prompt in prompts:
        ids = model.ids(prompt, special_tokens, bos=bos)
        if not ids and isinstance(prompt, str) and bos is None:
            ids = [model._get_bos_id("give a prompt")]
        name = f"the prompt {prompt!r:.30}..." if len(prompts) > 1 else "the prompt"
        _check_length(len(ids), model.config, name)
        rows.append(ids)
    return rows


def prepare_ids(
    model: BaseModel, inputs: Any, bos: bool | None, special_tokens: bool, allow_empty_rows: bool = False
) -> Any:
    """Return the ids of a forward pass: an array [T] or [B, T], or a list for texts or ragged sequences."""
    if is_id_array(inputs) and not bos:
        if not is_on_host(inputs):
            inputs = to_device_of(inputs, model.params["wte.weight"])
        check_id_array(inputs, model.config)
        return inputs
    texts, is_batch = as_batch(inputs)
    rows = [model.ids(text, special_tokens, bos=bos) for text in texts]
    allow_empty_rows = allow_empty_rows and any(rows)
    for index, row in enumerate(rows):
        if row or not allow_empty_rows:
            _check_length(len(row), model.config, f"row {index} of the input" if is_batch else "the input")
    if not is_batch:
        return np.array(rows[0])
    is_rectangular = len(set(map(len, rows))) == 1 and not any(isinstance(text, str) for text in texts)
    return np.array(rows) if is_rectangular else rows
