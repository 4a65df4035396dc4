"""The `Model` class and its one-pass methods. The rest are in generation/, scoring/ and training/."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from npgpt2.base_model import BaseModel, MissingTokenizer
from npgpt2.checkpoint.save import save_model
from npgpt2.checkpoint.tokenizer_files import get_tokenizer_files
from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.core.model import forward
from npgpt2.display import ArrayDict, format_repr
from npgpt2.errors import NumericalError
from npgpt2.files import PathLike
from npgpt2.generation.generate import generate, stream
from npgpt2.generation.sampling import log_softmax
from npgpt2.inputs import as_unpadded_batch, list_lengths, prepare_ids, select_inputs, tokenize_prompts
from npgpt2.runtime.activations import count_elements, has_key_axis, select_activations
from npgpt2.runtime.devices import get_device, to_host, use_device, validate_dtype
from npgpt2.runtime.hooks import Patch, make_patch_hooks, make_recording_hooks, stop_at
from npgpt2.runtime.memory import allocate_params
from npgpt2.scoring.score import perplexity, score
from npgpt2.scoring.surprisal import surprisal
from npgpt2.training.adamw import has_optimizer
from npgpt2.training.gradients import gradients
from npgpt2.validation import check_integer, reject_unknown_keywords

# Error hints for the keywords of transformers' forward that are not supported
EQUIVALENTS = {
    "labels": "use model.gradients(ids, labels=...).loss, or model.perplexity",
    "inputs_embeds": 'use patch={"embed": array}',
    **dict.fromkeys(["output_hidden_states", "output_attentions"], "use model.trace"),
    **dict.fromkeys(["past_key_values", "use_cache", "position_ids"], "use npgpt2.forward"),
}


@dataclass(frozen=True, slots=True)
class Prediction:
    """A candidate for the next token."""

    id: int
    token: str | None  # None without a tokenizer
    logprob: float  # a natural log

    __repr__ = format_repr


@reject_unknown_keywords(EQUIVALENTS, "model(...)")
def compute_logits(
    model: BaseModel,
    ids: Any = None,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    patch: Patch | None = None,
    bos: bool | None = None,
    special_tokens: bool = True,
) -> Array:
    """Compute the logits of a text, of ids [T] or [B, T], or of a list of texts or ragged sequences.

    Args:
        input_ids: transformers' keyword for `ids`.
        attention_mask: 0 for padding, which is removed from each row. The rows may then be ragged.
        patch: maps activation names or globs to a replacement array, or to a function of the activation.
        bos: whether to prepend the BOS token. By default the tokenizer decides.
        special_tokens: False encodes `<|endoftext|>` in a text as ordinary characters.

    Returns:
        [T, V] for one sequence, [B, T, V] for ids [B, T], and otherwise a list of [T, V].
    """
    engine, tap = model._get_engine(include_padding=True), make_patch_hooks(model.config, patch)
    inputs = select_inputs(ids, input_ids, attention_mask)
    with use_device(model.device) as xp:
        ids = prepare_ids(model, inputs, bos, special_tokens)
        engine.check_host_memory("the results", sum(list_lengths(ids)) * model.config.vocab_size)
        if not isinstance(ids, list):
            logits = forward(model.params, model.config, xp.asarray(ids), ops=engine.ops, tap=tap)
            return _check_finite(logits.astype(model.dtype, copy=False))
        results = []
        for pack in engine.make_packs(ids, [tap] * len(ids)):
            hidden = engine.compute_hidden(pack)
            if "logits" in tap:
                for logits in engine.iterate_hooked_logits(pack, hidden):
                    results.append(_check_finite(logits.astype(model.dtype)))
            else:
                logits = engine.compute_logits(hidden).astype(model.dtype, copy=False)
                results += pack.unpack(_check_finite(logits))
        return results


def trace(
    model: BaseModel,
    ids: Any = None,
    names: str | Sequence[str] | None = None,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    patch: Patch | None = None,
    bos: bool | None = None,
    special_tokens: bool = True,
) -> Any:
    """Run the model, and record the activations that match `names` (default: all), after any patch.

    The other arguments are those of `model(...)`.

    Returns:
        A dict of arrays by name, with a batch axis if the ids have one.
        A list of texts or of ragged sequences gives a list of such dicts.
    """
    engine, patches = model._get_engine(include_padding=True), make_patch_hooks(model.config, patch)
    selected_names = select_activations(model.config, names)
    last_name = selected_names[-1] if selected_names else "embed"  # at which the pass stops
    if has_key_axis(last_name):  # it cannot stop inside attention
        last_name = f"{last_name.rpartition('.')[0]}.z"
    inputs = select_inputs(ids, input_ids, attention_mask)
    with use_device(model.device) as xp:
        ids = prepare_ids(model, inputs, bos, special_tokens)
        size = count_elements(model.config, selected_names, list_lengths(ids))
        engine.check_host_memory("the results", size)
        results = [ArrayDict() for _ in (ids if isinstance(ids, list) else [ids])]
        hooks = [patches.then(make_recording_hooks(selected_names, result.__setitem__)) for result in results]
        if not isinstance(ids, list):
            with stop_at(last_name) as stop:
                forward(model.params, model.config, xp.asarray(ids), ops=engine.ops, tap=hooks[0].then(stop))
            return results[0]
        for pack in engine.make_packs(ids, hooks):
            with stop_at(last_name) as stop:
                for _ in engine.iterate_hooked_logits(pack, engine.compute_hidden(pack, pack_hooks=stop)):
                    pass  # each sequence's hooks have recorded them
        return results


def predict(
    model: BaseModel,
    text: Any = None,
    top_k: int = 10,
    *,
    input_ids: Any = None,
    attention_mask: Any = None,
    patch: Patch | None = None,
    bos: bool | None = None,
    special_tokens: bool = True,
) -> Any:
    """Find the `top_k` tokens that are most likely to follow a text or ids [T].

    The other arguments are those of `model(...)`.

    Returns:
        A list of `Prediction`s, the most likely first. A batch gives such a list for each row.
    """
    check_integer("top_k", top_k, 1)
    texts, is_batch = as_unpadded_batch(model, text, input_ids, attention_mask)
    prompts = tokenize_prompts(model, texts, bos, special_tokens)
    engine, tap, results = model._get_engine(), make_patch_hooks(model.config, patch), []
    with use_device(model.device):
        for pack in engine.make_packs(prompts, [tap] * len(prompts)):
            logits = _check_finite(engine.compute_last_logits(pack, engine.compute_hidden(pack)))
            results += [_get_top_predictions(model, row, top_k) for row in to_host(log_softmax(logits))]
    return results if is_batch else results[0]


def _get_top_predictions(model: BaseModel, logprobs: Array, top_k: int) -> list[Prediction]:
    """Return the `top_k` most likely tokens of `logprobs` [V]."""
    if np.isnan(logprobs).any():
        raise NumericalError
    ids = np.argpartition(-logprobs, min(top_k, len(logprobs)) - 1)[:top_k]
    ids = ids[np.lexsort((ids, -logprobs[ids]))].tolist()
    tokens = model.tokenizer.pieces(ids) if model.tokenizer else [None] * len(ids)
    return list(map(Prediction, ids, tokens, logprobs[ids].tolist()))


def _check_finite(logits: Array) -> Array:
    """Return `logits`, or raise `NumericalError` if their maximum is not finite."""
    if not np.isfinite(to_host(logits.max())):
        raise NumericalError
    return logits


class Model(BaseModel):
    """A GPT-2: weights, their config, and optionally a tokenizer. See `from_pretrained` and `from_config`.

    Shapes: B batch, T tokens, V vocabulary. `<|endoftext|>` in a text is that token, unless
    `special_tokens=False`. `progress` is True for a bar, or a function of the work done and the total.
    """

    __call__ = compute_logits
    trace = trace
    predict = predict
    generate = generate
    stream = stream
    score = score
    perplexity = perplexity
    surprisal = surprisal
    gradients = gradients

    def to(self, device: str | None = None, dtype: str | None = None) -> "Model":
        """Return a copy of the model on `device` and in `dtype`. Each defaults to the current one."""
        device = self.device if device is None else device
        numpy_dtype = validate_dtype(device, self.dtype if dtype is None else dtype)
        model = copy.copy(self)
        model.params = _copy_params(self.params, self.config, device, numpy_dtype)
        if (model.device, model.dtype) != (self.device, self.dtype):
            model._reference = None
        return model

    def save(self, directory: PathLike) -> None:
        """Write the weights, config and tokenizer to `directory`, in transformers' format.

        A GPT-2 checkpoint there is overwritten, unless it has extra tensors, such as a classification head.
        """
        save_model(directory, self.config, self.params, self._extras, self._get_tokenizer_files())

    def _get_tokenizer_files(self) -> dict[str, bytes]:
        if tokenizer := self.tokenizer:
            return get_tokenizer_files(tokenizer)
        return cast(MissingTokenizer, self._tokenizer).files

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the model, as a reload call if its weights equal its checkpoint and have no optimizer."""
        state = {name: value for name, value in vars(self).items() if name != "_reference"}
        # An optimizer in the same pickle must get the model's own arrays, so those cannot be reloaded.
        is_training = any(map(has_optimizer, self.params.values()))
        if self._reference and not is_training and (call := self._reference.get_reload_call(self.params)):
            del state["params"], state["_tokenizer"]
            return *call, state
        return object.__new__, (type(self),), state | {"_reference": None}

    def __copy__(self) -> "Model":
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        model = memo[id(self)] = self.to()
        for name, weight in self.params.items():  # any other object that holds a weight gets the same copy
            memo.setdefault(id(weight), model.params[name])
        for shared in (self._tokenizer, self._reference):
            memo[id(shared)] = shared
        vars(model).update(copy.deepcopy(vars(self), memo))
        return model


def _copy_params(params: Params, config: Config, device: str, dtype: np.dtype[Any]) -> Params:
    """Return a copy of `params` on `device` in `dtype`. An array under two names stays shared."""
    with use_device(device) as xp:
        preallocated = allocate_params(config, dtype) if xp is np else {}
        copies = {}
        for name, weight in params.items():
            if id(weight) in copies:
                continue
            if name in preallocated and preallocated[name].shape == weight.shape:
                preallocated[name][...] = to_host(weight)
                copies[id(weight)] = preallocated[name]
            else:
                source = weight if get_device(weight) == device else to_host(weight)
                copies[id(weight)] = xp.array(source, dtype=dtype)
    return ArrayDict((name, copies[id(weight)]) for name, weight in params.items())
