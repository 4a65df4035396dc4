"""A model's state: what generation, scoring and training need from it.

The head is the output embedding matrix. Its padding rows are those past the last real token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from npgpt2.checkpoint.config import ExtraConfig, get_max_special_id, to_id_list
from npgpt2.checkpoint.pickling import CheckpointReference
from npgpt2.config import Config
from npgpt2.core import Params
from npgpt2.core.params import get_head_weight
from npgpt2.engine import Engine, check_params
from npgpt2.errors import Error, InputError
from npgpt2.files import PathLike
from npgpt2.runtime.devices import get_device, to_host, use_device
from npgpt2.tokenizer import Tokenizer
from npgpt2.validation import to_list, validate_ids

NANOGPT_VOCAB_SIZE = 50304  # GPT-2's, padded to a multiple of 64


class MissingTokenizer(NamedTuple):
    """Why a model has no tokenizer, and any files that could not be loaded, which `save` writes back."""

    reason: str
    files: dict[str, bytes]


class BaseModel:
    """Weights, their config, and optionally a tokenizer. `Model` adds the methods that run them."""

    def __init__(
        self,
        config: Config,
        params: Params,
        tokenizer: Tokenizer | Callable[[], Tokenizer] | MissingTokenizer | None = None,
    ) -> None:
        self.config, self.params = config, params
        self.layout: str | None = None  # the checkpoint's naming scheme
        self.left_out: list[str] = []  # the checkpoint's tensors that belong to other heads
        self._extras = ExtraConfig({}, {})
        self._tokenizer = tokenizer or MissingTokenizer("it was given no tokenizer", {})
        self._name = "unnamed"
        self._input_paths: list[PathLike] = []  # its source paths, which no output may overwrite
        self._reference: CheckpointReference | None = None

    def __repr__(self) -> str:
        weights = f"{self.num_parameters:,} parameters, {self.dtype} on {self.device}"
        return f"<npgpt2.Model {self._name}: {weights}>"

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer, or None if the model takes only ids. A lazy one is loaded on first use."""
        if not isinstance(fetch_tokenizer := self._tokenizer, Tokenizer | MissingTokenizer):
            try:
                self._tokenizer = fetch_tokenizer()
            except Error as error:  # such as no network: ids still work
                self._tokenizer = MissingTokenizer(str(error), {})
        if not isinstance(self._tokenizer, Tokenizer):
            return None
        self._tokenizer = self._tokenizer._pad_vocab(get_max_special_id(self.config, self._extras) + 1)
        return self._tokenizer

    @property
    def num_parameters(self) -> int:
        """The number of elements in `params`."""
        return sum(int(weight.size) for weight in self.params.values())

    @property
    def n_tokens(self) -> int:
        """The vocabulary size without padding. Padding rows are never generated or scored."""
        vocab_size, min_count = self.config.vocab_size, get_max_special_id(self.config, self._extras) + 1
        if tokenizer := self.tokenizer:
            return min(vocab_size, tokenizer.vocab_size)
        if vocab_size == NANOGPT_VOCAB_SIZE and Config.eos_token_id in to_id_list(self.config.eos_token_id):
            return min_count
        if min_count == vocab_size:
            return vocab_size
        return max(self._count_used_rows() or vocab_size, min_count)

    def _count_used_rows(self, chunk_rows: int = 128) -> int:
        """Return the head's row count without trailing zero rows. Not cached: training may fill them."""
        weight = get_head_weight(self.params)
        with use_device(self.device):
            for start in reversed(range(0, len(weight), chunk_rows)):
                nonzero_rows = np.flatnonzero(to_host((weight[start : start + chunk_rows] != 0).any(axis=1)))
                if nonzero_rows.size:
                    return start + int(nonzero_rows[-1]) + 1
        return 0

    @property
    def device(self) -> str:
        """The device of the weights: "cpu" or "cuda:N"."""
        return get_device(self.params["wte.weight"])

    @property
    def dtype(self) -> str:
        """The name of the weights' dtype."""
        return str(self.params["wte.weight"].dtype)

    def _require_tokenizer(self) -> Tokenizer:
        """Return the tokenizer. Raise, with the reason, if there is none."""
        if tokenizer := self.tokenizer:
            return tokenizer
        raise InputError(f"this model takes token ids only: {cast(MissingTokenizer, self._tokenizer).reason}")

    def ids(
        self, text: Any, special_tokens: bool = True, *, bos: bool | None = None, continues: bool = False
    ) -> list[int]:
        """Return the validated token ids of `text`, a string or a sequence of ids of any length.

        With `special_tokens`, a literal such as "<|endoftext|>" in a string is parsed as that token.
        By default a string gets the special tokens that its tokenizer adds: none, for gpt2. `bos=False` adds
        none. `bos=True` adds only the BOS token, unless it is first already. A text that `continues` another
        gets no special tokens and no prefix space.
        """
        if isinstance(text, str):
            tokenizer, vocab_size = self._require_tokenizer(), self.config.vocab_size
            ids = tokenizer.encode(
                text, special_tokens=special_tokens, add_special_tokens=bos is None, continues=continues
            )
            if bos is None and ids[:2] == [self.config.bos_token_id] * 2:
                text_ids = self.ids(text, special_tokens, bos=False)
                if text_ids and ids[1 : len(text_ids) + 1] == text_ids:
                    del ids[0]  # the tokenizer doubled the text's BOS
            if (max_id := max(ids, default=0)) >= vocab_size:
                raise InputError(
                    f"the text has the token {tokenizer.decode([max_id])!r:.40}, whose id {max_id} is "
                    f"outside the model's vocabulary (0 to {vocab_size - 1})"
                )
        else:
            if not isinstance(ids := to_list(text), list):
                raise InputError(f"the input must be text or a list of token ids, got {type(ids).__name__}")
            ids = validate_ids(ids, self.config.vocab_size)
        if bos and ids[:1] != [bos_id := self._get_bos_id("pass bos=False (--no-bos)")]:
            ids.insert(0, bos_id)
        return ids

    def _get_bos_id(self, advice: str) -> int:
        """Return the BOS token's id. Raise an error that ends with `advice` if there is none."""
        if self.config.bos_token_id is None:
            raise InputError(f"this model has no BOS token (bos_token_id is None): {advice}")
        return self.config.bos_token_id

    def _get_engine(self, include_padding: bool = False) -> Engine:
        """Validate the current weights, and return an `Engine` that runs them with their device's ops.

        With `include_padding`, every row of the head counts as a token, and no tokenizer is loaded.
        """
        check_params(self.params, self.config)
        return Engine(self.params, self.config, self.config.vocab_size if include_padding else self.n_tokens)
