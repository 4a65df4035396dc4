"""Match the parameters of a PyTorch module to GPT-2's by how they are used, ignoring their names.

A use is one traced op that applies a parameter to an activation, and is identified by its index in `uses`.
Its depth is the largest number of weight matmuls on a path from the input ids to that activation.
Its role is the GPT-2 parameter that it applies. V is the vocabulary size, and C is the model's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from npgpt2.crosscheck.bugs.backward import LINEARS
from npgpt2.crosscheck.torch import Tensor, get_torch
from npgpt2.crosscheck.torch.tracing import ParameterUse, get_address, unbroadcast
from npgpt2.errors import InputError

Uses: TypeAlias = Sequence[ParameterUse]


@dataclass
class ArchitectureMismatchError(Exception):
    """The module runs, but its matrices are not those of a GPT-2."""

    name: str  # of the first linear layer that differs
    label: str  # where the module runs it
    message: str
    uses: Uses


@dataclass
class Linear:
    """The uses that make up one of GPT-2's matrices. It may be in slices, such as one for each head."""

    depth: int
    uses: list[int] = field(default_factory=list)
    out_features: int = 0
    in_features: int = 0


class Roles(NamedTuple):
    """Maps GPT-2's parameters to indices of uses in a trace, which are equal for all ids of one shape."""

    sizes: dict[str, int]  # by their names in the config
    uses: dict[str, list[int]]  # for each of GPT-2's parameters that the module has
    linears: dict[str, Linear]  # by names such as "h.0.mlp.c_fc"


def get_weight_key(use: ParameterUse) -> tuple[object, ...]:
    """Return a key that is equal for two uses of the same elements."""
    views = tuple((get_address(x), x.storage_offset(), x.numel()) for x in use.sources)
    return views, use.weight.storage_offset(), unbroadcast(use.weight).numel()


def _get_use_key(use: ParameterUse) -> tuple[object, ...]:
    """Return a key that is equal for uses of the same weight elements with the same kind and depth."""
    return use.kind, use.depth, get_weight_key(use)


def find_repeats(uses: Uses, index: int) -> list[ParameterUse]:
    """Return the use at `index` and its repeats, as in a loop over the tokens."""
    key = _get_use_key(uses[index])
    return [use for use in uses if use.depth == uses[index].depth and _get_use_key(use) == key]


def get_embedding_table(use: ParameterUse) -> Tensor:
    """Return the whole embedding, [rows, C], of which `use` may read only some rows."""
    if use.kind == "matmul":  # with one-hot ids
        return use.weight[0].T
    if use.kind == "lookup":
        return unbroadcast(use.weight).flatten(0, -2)
    if _is_column_slice(use):
        return use.parameter.flatten(0, -2).T
    width = use.weight.shape[-1]
    is_table = use.parameter.squeeze().ndim == 2 and use.parameter.shape[-1] == width
    return (use.parameter if is_table else unbroadcast(use.sources[0].detach())).reshape(-1, width)


def _is_column_slice(use: ParameterUse) -> bool:
    """Return whether `use` adds the first columns of its parameter, as for position embeddings in [C, P]."""
    part, whole = use.weight.squeeze().shape, use.parameter.squeeze().shape
    return use.kind == "add" and len(part) == len(whole) == 2 and part[0] == whole[0] and part[1] < whole[1]


def assign_roles(uses: Uses, ids: Tensor) -> Roles:
    """Return the roles of the `uses` that a call with `ids` made."""
    first_uses: dict[object, int] = {}
    for index, use in enumerate(uses):
        first_uses.setdefault(_get_use_key(use), index)
    indices = list(first_uses.values())
    wte = _find_token_embedding(uses, indices, ids)
    V, C = get_embedding_table(uses[wte]).shape
    matmuls = [i for i in indices if uses[i].kind == "matmul" and i != wte]
    head = _find_head(uses, matmuls, V, C)
    block_matmuls = [i for i in matmuls if head is None or _is_in_block(uses, i, head)]
    linears, n_layer = _group_linears(uses, block_matmuls, C)
    if head is not None:
        linears["lm_head"] = Linear(uses[head].depth, [head], uses[head].weight.shape[1], C)
    roles = {"wte.weight": [wte]} | {f"{name}.weight": linear.uses for name, linear in linears.items()}
    wpes = [i for i in indices if i < min(block_matmuls) and i != wte and _is_position_embedding(uses[i], C)]
    roles |= {"wpe.weight": wpes[:1]} if wpes else {}
    additions = [i for i in indices if uses[i].kind == "add" and i not in wpes]
    biases = _find_biases(uses, linears, additions)
    other_additions = set(additions).difference(*biases.values())
    vectors = [i for i in indices if uses[i].kind == "multiply" or i in other_additions]
    vectors = [i for i in vectors if unbroadcast(uses[i].weight).numel() == C]
    F = linears["h.0.mlp.c_fc"].out_features
    sizes = {"vocab_size": V, "n_embd": C, "n_layer": n_layer, "n_inner": F}
    return Roles(sizes, roles | biases | _find_norms(uses, vectors, linears, n_layer), linears)


def _find_token_embedding(uses: Uses, indices: list[int], ids: Tensor) -> int:
    """Return the index of wte's use: a lookup indexed by `ids`, else any lookup, else a one-hot matmul."""
    lookups = [i for i in indices if uses[i].kind == "lookup" and uses[i].weight.ndim == 2]
    by_ids = [i for i in lookups if uses[i].input.flatten().diff().tolist() == ids.flatten().diff().tolist()]
    one_hot = [i for i in indices[:1] if uses[i].kind == "matmul"]
    if not (candidates := by_ids or lookups or one_hot):
        raise InputError("module looks up the ids in none of its weights: pass a whole GPT-2, with its wte")
    return candidates[0]


def _is_position_embedding(use: ParameterUse, width: int) -> bool:
    channels = use.weight.shape[-2:-1] if _is_column_slice(use) else use.weight.shape[-1:]
    if use.kind not in ("lookup", "add") or channels != (width,) or use.depth > 1:
        return False
    if use.kind == "lookup":
        return bool((use.input != 0).any())  # all zeros are token types
    whole = use.parameter if use.last_use == 0 else use.sources[0]  # a decode step adds one row to wte's
    return any(unbroadcast(x).numel() > width for x in (use.weight, whole))


def _find_head(uses: Uses, matmuls: list[int], V: int, C: int) -> int | None:
    """Return the index of lm_head's use: the deepest or last of `matmuls`, if its shape is about [V, C]."""
    max_depth = max((uses[i].depth for i in matmuls), default=0)
    last = [i for i in matmuls if uses[i].depth == max_depth or i == matmuls[-1]]
    padding = {i: abs(uses[i].weight.shape[1] - V) for i in last if uses[i].weight.shape[2] == C}
    return min((i for i in padding if padding[i] <= max(128, V // 8)), key=padding.__getitem__, default=None)


def _is_in_block(uses: Uses, index: int, head: int) -> bool:
    """Return whether matmul `index` belongs to a transformer block, given the index `head` of lm_head."""
    has_discarded_branch = any(use.kind == "matmul" and use.depth > uses[head].depth for use in uses[:head])
    return index < head if has_discarded_branch else uses[index].depth < uses[head].depth


def _group_linears(uses: Uses, matmuls: list[int], C: int) -> tuple[dict[str, Linear], int]:
    """Group `matmuls` into GPT-2's linear layers, and return those by name with the number of blocks.

    Raise ArchitectureMismatchError if their shapes are not GPT-2's, or if one has a low-rank adapter.
    """
    linears: dict[str, Linear] = {}
    count, adapters = 0, _find_adapters(uses, matmuls)
    for index in (index for index in matmuls if index not in adapters):
        depth, (slices, out_features, in_features) = uses[index].depth, uses[index].weight.shape
        name = next((n for n, x in linears.items() if x.depth == depth and _is_incomplete(n, x, C)), None)
        if name is None:
            count += count % 4 == 1 and out_features != C  # attention may have no output projection
            name, count = f"h.{count // 4}.{LINEARS[count % 4]}", count + 1
        linear = linears.setdefault(name, Linear(depth))
        linear.uses.append(index)
        if name.endswith("attn.c_proj"):
            linear.out_features, linear.in_features = out_features, linear.in_features + slices * in_features
        else:
            linear.out_features, linear.in_features = linear.out_features + slices * out_features, in_features
    if not linears:
        raise InputError("module multiplies by none of its weights between the ids and its head")
    _validate_shapes(uses, linears, count, C)
    for index, base in adapters.items():
        name = next(name for name, linear in linears.items() if base in linear.uses)
        message = f"The module adds a low-rank adapter, such as LoRA's, to {name}: merge it into the matrix."
        raise ArchitectureMismatchError(name, uses[index].label, message, uses)
    return linears, count // 4


def _find_adapters(uses: Uses, matmuls: list[int]) -> dict[int, int]:
    """Map the indices of both factors of each low-rank adapter, such as LoRA's, to its base matmul's."""
    adapters: dict[int, int] = {}
    for second in matmuls:
        first = uses[second].last_use
        if (first := first - (uses[first].kind == "add")) in matmuls:  # it may have a bias
            (rank, in_features), out_features = uses[first].weight.shape[1:], uses[second].weight.shape[1]
            siblings = (i for i in matmuls if uses[i].depth == uses[first].depth)
            bases = [i for i in siblings if uses[i].weight.shape == (1, out_features, in_features)]
            if bases and uses[second].weight.shape[2] == rank < min(in_features, out_features):
                adapters |= dict.fromkeys([first, second], bases[0])
    return adapters


def _is_incomplete(name: str, linear: Linear, C: int) -> bool:
    """Return whether `linear`, the attention matrix `name`, still lacks slices for a model of width `C`."""
    if name.endswith("attn.c_attn"):
        return linear.out_features < 3 * C
    return name.endswith("attn.c_proj") and linear.in_features < C


def _validate_shapes(uses: Uses, linears: dict[str, Linear], count: int, C: int) -> None:
    """Raise ArchitectureMismatchError unless `linears` have GPT-2's shapes for width `C`, in whole blocks.

    `count` is the number of matrices, including any attn.c_proj that the module omits.
    """
    F = linears["h.0.mlp.c_fc"].out_features if "h.0.mlp.c_fc" in linears else 4 * C
    shapes = dict(zip(LINEARS, ([3 * C, C], [C, C], [F, C], [C, F]), strict=True))
    for name, linear in linears.items():
        actual, expected = [linear.out_features, linear.in_features], shapes[name.split(".", 2)[2]]
        label = uses[linear.uses[0]].label
        if actual != expected:
            message = f"The module has a {actual} matrix where GPT-2 has {name}, {expected} as [out, in]."
            raise ArchitectureMismatchError(name, label, message, uses)
    if count % 4:
        name = f"h.{count // 4}.{LINEARS[count % 4]}"
        message = f"The module's matrices end before GPT-2's {name}."
        raise ArchitectureMismatchError(name, label, message, uses)


def _find_biases(uses: Uses, linears: dict[str, Linear], additions: list[int]) -> dict[str, list[int]]:
    """Return the uses of each linear layer's bias: the vectors that are added directly after its matmul."""
    biases = {}
    for name, linear in linears.items():
        following = (i for i in additions if uses[i].last_use in linear.uses)
        indices = [i for i in following if 1 < unbroadcast(uses[i].weight).numel() <= linear.out_features]
        if indices:
            biases[f"{name}.bias"] = indices
    return biases


def _find_norms(uses: Uses, vectors: list[int], linears: dict[str, Linear], L: int) -> dict[str, list[int]]:
    """Map each LayerNorm parameter's name to its use, out of the indices `vectors`, for `L` blocks.

    Each linear layer is matched to the last LayerNorm before it. Under post-LN, they are matched in order.
    """
    norms: list[dict[str, int]] = []
    for index in vectors:
        follows_weight = norms and norms[-1] == {"weight": uses[index].last_use}
        if uses[index].kind == "add" and follows_weight:
            norms[-1]["bias"] = index
        else:
            norms.append({"weight" if uses[index].kind == "multiply" else "bias": index})
    consumers = {f"h.{i}.ln_{n}": f"h.{i}.{name}" for i in range(L) for n, name in enumerate(LINEARS[::2], 1)}
    consumers["ln_f"] = "lm_head"
    missing_head = Linear(linears[f"h.{L - 1}.mlp.c_proj"].depth + 1, [len(uses)])
    assigned = {}
    for name, consumer in consumers.items():
        linear = linears.get(consumer, missing_head)
        for norm in norms:
            if (first := min(norm.values())) < linear.uses[0] and uses[first].depth == linear.depth:
                assigned[name] = norm
    if "h.0.ln_1" not in assigned and len(norms) >= 2 * L and len(assigned) >= 2 * L:
        assigned = dict(zip(consumers, norms, strict=False))
    return {f"{name}.{kind}": [index] for name, norm in assigned.items() for kind, index in norm.items()}


def gather_parameter(roles: Roles, uses: Uses, name: str) -> Tensor:
    """Return GPT-2's parameter `name`, concatenated from its slices in `uses`. A matrix is [out, in].

    Attention heads stay in the module's order. `uses` may come from another call than `roles`.
    """
    weights = [uses[index].weight for index in roles.uses[name]]
    module, _, kind = name.rpartition(".")
    if module in ("wte", "wpe"):
        return get_embedding_table(uses[roles.uses[name][0]])
    if module not in roles.linears:
        return unbroadcast(weights[0]).reshape(-1)
    if kind == "weight":
        slices = [matrix for weight in weights for matrix in weight]
        return slices[0] if len(slices) == 1 else get_torch().cat(slices, int(module.endswith("attn.c_proj")))
    bias = weights[0].new_zeros(roles.linears[module].out_features)
    for start, values in get_bias_slices(roles, uses, name):
        bias[start : start + len(values)] += values
    return bias


def get_bias_slices(roles: Roles, uses: Uses, name: str) -> list[tuple[int, Tensor]]:
    """Return (offset in the whole bias, values) for each slice of the linear layer's bias `name`."""
    linear, slices = roles.linears[name.removesuffix(".bias")], []
    offsets, row = {}, 0
    for index in linear.uses:
        offsets[index] = row
        row += uses[index].weight.shape[0] * uses[index].weight.shape[1]
    for use in (uses[index] for index in roles.uses[name]):
        values, matmul = unbroadcast(use.weight).reshape(-1), use.last_use
        slices.append((min(offsets[matmul], linear.out_features - len(values)), values))
        offsets[matmul] += len(values)
    return slices
