"""Prepare a user's nn.Module for checking: infer its config, and note where it differs from GPT-2.

The checks run on a copy of the module, and compare it with the reference: a NumPy GPT-2 of the same weights.
A `trial` is a traced forward call of that copy. `overrides` are the config fields that the user specified.
"""

import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Params
from npgpt2.core.params import get_param_shapes
from npgpt2.crosscheck.bugs.backward import LINEARS
from npgpt2.crosscheck.kit import sample_ids
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import Bug
from npgpt2.crosscheck.torch import Module, get_torch, to_float_array
from npgpt2.crosscheck.torch.calling import TrialCall
from npgpt2.crosscheck.torch.roles import gather_parameter, get_embedding_table
from npgpt2.crosscheck.torch.tracing import get_address
from npgpt2.crosscheck.torch.weights import HeadLayout, ModuleWeights, infer_head_layout
from npgpt2.errors import InputError
from npgpt2.validation import is_number

# The names under which modules and their configs declare sizes.
HEAD_COUNT_NAMES = r"(n|nb|num|number_of)_?(att\w*?_?)?heads?|(att\w*_)?heads|heads?_?(num|count)"
HEAD_DIM_NAMES = r"head_?(dim|size)|(d|dim)_head"
LAYER_COUNT_NAMES = r"(n|nb|num|number_of)_?(hidden_)?(layer|block)s?|(layer|block)s?_?(num|count)"
QKV_NAMES = {"q": r"w?q|query|queries", "k": r"w?k|keys?", "v": r"w?v|values?"}


class PreparedModule(NamedTuple):
    """A copy of a module that holds test weights, with its inferred layout and its reference."""

    trial: TrialCall
    weights: ModuleWeights
    heads: HeadLayout
    variant: ModelVariant  # the reference
    notes: list[str]


def prepare_module(trial: TrialCall, overrides: Mapping[str, Any]) -> PreparedModule:
    """Overwrite the weights of the copy in `trial` with random values, and return it with its reference."""
    rng, weights = np.random.default_rng(0), ModuleWeights(trial.caller.copier, trial.roles, trial.trace.uses)
    config, names = _infer_config(trial, weights, overrides), weights.list_independent_names()
    init_notes = list(_lint_initialization(weights, config))
    weights.fill(names, config, rng)
    for x in weights.copier.weights.values():
        x.requires_grad_(isinstance(x, get_torch().nn.Parameter))

    trace, _ = trial.caller.trace(sample_ids(rng, config.vocab_size, trial.ids.shape))
    n_head = overrides.get("n_head") or _find_declared_head_count(weights.copier.module, config.n_embd)
    heads = infer_head_layout(weights, trace, n_head)
    config = replace(config, n_head=n_head or heads.n_head)
    params = weights.read(names, trace.uses, config, heads)
    params |= weights.create_missing(params, config, rng)
    notes = [*_lint_parameters(trial, weights, params, config), *init_notes]
    return PreparedModule(trial, weights, heads, ModelVariant(params, config), notes)


def _infer_config(trial: TrialCall, weights: ModuleWeights, overrides: Mapping[str, Any]) -> Config:
    """Return the config, except for n_head. It allows every bias: the weights decide which exist."""
    sizes, wpe_uses = trial.roles.sizes, weights.get_uses("wpe.weight")
    for name in sizes.keys() & overrides.keys() - {"vocab_size"}:
        if overrides[name] not in (sizes[name], None):
            raise InputError(f"config has {name}={overrides[name]!r}, but the module's is {sizes[name]}")
    context = len(get_embedding_table(wpe_uses[0])) if wpe_uses else trial.ids.size
    inferred = {"n_positions": context, "tie_word_embeddings": weights.is_tied}
    fields: dict[str, Any] = {"n_head": 1, **overrides, **sizes, **inferred}
    return replace(Config(**fields), bias=True, qkv_bias=True)


def _find_declared_size(holders: Iterable[Any], pattern: str, depth: int = 2) -> int | None:
    """Return the first positive integer named like `pattern` in `holders`, up to `depth` levels inside."""
    for holder in holders:
        is_mapping = isinstance(holder, Mapping)
        for name in holder if is_mapping else dir(holder):
            if re.fullmatch(f"_?({pattern})", str(name), re.IGNORECASE):
                size: Any = holder[name] if is_mapping else getattr(holder, name, None)
                if is_number(size, numbers.Integral) and size > 0:
                    return int(size)
        children = (holder if is_mapping else getattr(holder, "__dict__", {})).values()
        configs = (x for x in children if not isinstance(x, get_torch().Tensor | get_torch().nn.Module))
        if depth and (size := _find_declared_size(configs, pattern, depth - 1)):
            return int(size)
    return None


def _find_declared_head_count(module: Module, width: int) -> int | None:
    """Return the outermost head count that `module` or a config in it declares, if it divides `width`."""
    n_head = _find_declared_size(module.modules(), HEAD_COUNT_NAMES)
    head_dim = _find_declared_size(module.modules(), HEAD_DIM_NAMES)
    if not n_head and head_dim and head_dim < width:
        n_head = width // head_dim
    return n_head if n_head and width % n_head == 0 else None


def find_skipped_parts(module: PreparedModule, overrides: Mapping[str, Any]) -> Iterator[Bug]:
    """Yield a bug if `module` never uses some parameters, or runs more or fewer layers than it declares."""
    weights, copier, n_layer = module.weights, module.weights.copier, module.variant.config.n_layer
    unused = list(map(copier.get_name, weights.find_unused()))
    unused += [f"part of {copier.get_name(x)}" for x in weights.find_partly_unused()]
    declared = overrides.get("n_layer") or _find_declared_size([copier.module], LAYER_COUNT_NAMES)
    if unused:
        names = ", ".join(unused[:3]) + (f", and {len(unused) - 3} more" if len(unused) > 3 else "")
        message = f"These parameters are never used: {names}. Call every layer, or remove them."
        yield Bug("unused parameter", "parameters", message)
    elif declared not in (None, n_layer):
        message = f"The module declares {declared} layers, but runs {n_layer}."
        yield Bug("number of layers", "n_layer", message)


def _lint_initialization(weights: ModuleWeights, config: Config) -> Iterator[str]:
    """Yield a note if `weights`, as the module created them, are untrained and not initialized as GPT-2's."""
    roles, uses = weights.roles, weights.uses
    norm_weights = (name for name in roles.uses if re.search(r"ln_.\.weight", name))
    if any(gather_parameter(roles, uses, name).std() > 0 for name in norm_weights):
        return  # it has been trained
    differences, names = [], weights.list_independent_names()
    for module in ("wte", "wpe", *(f"h.0.{linear}" for linear in LINEARS)):
        if f"{module}.weight" in names:
            std = float(to_float_array(gather_parameter(roles, uses, f"{module}.weight")[:1024]).std())
            expected = config.initializer_range / (math.sqrt(2 * config.n_layer) if "c_proj" in module else 1)
            if not (0.4 if module == "wpe" else 0.85) < std / expected < 1.15:  # OpenAI's wpe has half
                differences.append(f"{module.removeprefix('h.0.')} has std {std:.2g}, not {expected:.2g}")
    if any(gather_parameter(roles, uses, name).any() for name in roles.uses if name.endswith(".bias")):
        differences.append("some biases are not 0")
    if differences:
        yield f"The initialization is not GPT-2's: {'; '.join(differences)}."


def _lint_parameters(
    trial: TrialCall, weights: ModuleWeights, params: Params, config: Config
) -> Iterator[str]:
    """Yield the module's sizes, and notes on what `weights` lack or add. `params` are the reference's."""
    roles, copier, layout = weights.roles, weights.copier, trial.caller.input_layout
    sizes = f"{config.n_layer} layer(s), {config.n_head} head(s), a width of {config.n_embd}"
    yield f"The module has {sizes} and {config.vocab_size} tokens."
    if layout != "BT":
        yield f"It was given its ids as [{', '.join(layout)}], since [B, T] did not work."
    if trial.output_name != "logits":
        yield "It has no head, so its output was compared as ln_f."
    if not config.tie_word_embeddings:
        yield "The head is not tied: it has a matrix of its own, where GPT-2 uses the token embedding again."
    if "lm_head.bias" in roles.uses:
        yield "The head has a bias, and GPT-2's has none."
    absent = [name for name in get_param_shapes(config) if name not in roles.uses]
    biases = [name for name in absent if name not in params]
    norm_weights = [name for name in absent if name in params and (params[name] == 1).all()]
    for kind, names in (("bias", biases), ("weight", norm_weights)):
        if modules := dict.fromkeys(re.sub(r"^h\.\d+\.|\.\w+$", "", name) for name in names):
            yield f"There is no {kind} in {', '.join(modules)}, where GPT-2 has one."
    wte_names = weights.get_module_names("wte.weight")
    for name, submodule in copier.module.named_modules():
        if f"{name}.weight" in wte_names and getattr(submodule, "padding_idx", None) is not None:
            yield f"Token {submodule.padding_idx} is the padding_idx of {name}: its lookup has no gradient."
    known = {id(x) for name in roles.uses for x in weights.get_parameters(name)}
    if not known <= copier.names.keys():
        yield "Some weights are not registered, as in a plain list: no optimizer or state_dict will see them."
    if unexpected := [copier.get_name(x) for x in weights.find_used() if id(x) not in known]:
        yield f"GPT-2 lacks these parameters, which the module uses: {', '.join(unexpected[:5])}."


def lint_layout(weights: ModuleWeights, heads: HeadLayout) -> Iterator[str]:
    """Yield notes on weight layouts, such as the q, k, v order, that do not match a GPT-2 checkpoint."""
    qkv_uses, C = weights.get_uses("h.0.attn.c_attn.weight"), len(heads.output_columns)
    rows = dict(zip("qkv", np.split(heads.qkv_rows, 3), strict=True))
    is_fused = len(qkv_uses) == 1 and len(qkv_uses[0].sources) == 1
    if is_fused and not np.array_equal(heads.qkv_rows, np.arange(3 * C)):
        is_in_thirds = all(np.ptp(each) == C - 1 for each in rows.values())
        order = ", ".join(sorted(rows, key=lambda part: rows[part].min()))
        layout = f"in the order {order}" if is_in_thirds and order != "q, k, v" else "interleaved, as by head"
        yield f"The fused projection holds its parts {layout}; a checkpoint's c_attn is q, then k, then v."
    output_uses = weights.get_uses("h.0.attn.c_proj.weight")
    # einsum may reorder a copy of the matrix, which says nothing of how it is stored.
    is_view = all(get_address(use.weight) == get_address(use.parameter) for use in output_uses)
    if is_view and not np.array_equal(heads.output_columns, np.arange(C)):
        yield "The heads are not merged side by side, so a checkpoint's attn.c_proj would not fit."
    use_of_row = [use for use in qkv_uses for _ in range(use.weight.shape[0] * use.weight.shape[1])]
    for part in rows if len(qkv_uses) > 1 else ():
        name = weights.copier.get_name(weights.copier.find_parameters(use_of_row[rows[part][0]].sources)[0])
        words = re.sub("[^a-z]+", " ", name.lower())
        named = [other for other, pattern in QKV_NAMES.items() if re.search(rf"\b({pattern})\b", words)]
        if len(named) == 1 and named != [part]:
            yield f"{name} acts as {part}, not as {named[0]}: a checkpoint loaded by name would be wrong."
    layers = range(weights.roles.sizes["n_layer"])
    names = (weights.get_module_names(f"h.{layer}.mlp.c_fc.weight")[0] for layer in layers)
    indices = [list(map(int, re.findall("[0-9]+", name))) for name in names]
    if indices != sorted(indices):
        yield "The blocks do not run in the order of their indices, so a checkpoint would not fit."
    uses = {linear: weights.get_uses(f"h.0.{linear}.weight") for linear in LINEARS}
    is_out_in = {linear: each[0].weight.stride(2) == 1 for linear, each in uses.items() if len(each) == 1}
    square = is_out_in.pop("attn.c_proj", None)
    if square is not None and set(is_out_in.values()) == {not square}:
        yield "attn.c_proj is stored transposed relative to the other matrices, and a checkpoint's is not."
