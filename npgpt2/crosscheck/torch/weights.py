"""Fill a module's copy with weights that expose every known bug, and read them back in GPT-2's layout.

The module, or port, is the torch GPT-2 under test. A trace records the ops of one call of it. A use is one
op in a trace that applies a parameter to an activation, and `Roles` maps GPT-2's parameter names to uses.
A matrix may be applied in slices, such as one for each head. C is n_embd, and T is the token count.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array, Params, ops
from npgpt2.core.params import get_param_shapes
from npgpt2.crosscheck.kit import get_init_mean_std
from npgpt2.crosscheck.torch import Tensor, get_torch, to_float_array
from npgpt2.crosscheck.torch.calling import ModuleCopier
from npgpt2.crosscheck.torch.roles import (
    Roles,
    Uses,
    find_repeats,
    gather_parameter,
    get_bias_slices,
    get_embedding_table,
    get_weight_key,
)
from npgpt2.crosscheck.torch.tracing import ParameterUse, Trace, get_address, unbroadcast

MIN_CORRELATION = 0.995  # of two columns that are equal up to scale and offset
MAX_ERROR_RATIO = 0.8  # that another head layout needs, against the first, to be preferred


class HeadLayout(NamedTuple):
    """How a module orders q, k, v and its heads."""

    n_head: int
    qkv_rows: Array  # [3 C]: for each row of GPT-2's attn.c_attn, the index of the module's row
    output_columns: Array  # [C]: the same for the columns of attn.c_proj


@dataclass(frozen=True)
class ModuleWeights:
    """The copy's parameters, addressed by GPT-2's names for them."""

    copier: ModuleCopier
    roles: Roles
    uses: Uses  # of the call from which `roles` was inferred

    def get_uses(self, name: str) -> list[ParameterUse]:
        """Return the uses of GPT-2's parameter `name`: none if the module lacks it."""
        return [self.uses[index] for index in self.roles.uses.get(name, [])]

    def get_views(self, name: str) -> list[Tensor]:
        """Return the views of the module's parameters that make up GPT-2's parameter `name`."""
        uses = self.get_uses(name)
        table = get_embedding_table(uses[0]) if name == "wpe.weight" and uses else None
        if table is not None and get_address(table) == get_address(uses[0].sources[0]):
            return [table]
        return [unbroadcast(source.detach()) for use in uses for source in use.sources]

    def get_parameters(self, name: str) -> list[Tensor]:
        """Return the module's parameters that hold GPT-2's parameter `name`."""
        return self.copier.find_parameters(self.get_views(name))

    def get_module_names(self, name: str) -> list[str]:
        """Return the module's names for GPT-2's parameter `name`."""
        return list(map(self.copier.get_name, self.get_parameters(name)))

    @property
    def is_tied(self) -> bool:
        """Whether the head, if there is one, is the token embedding."""
        views = [self.get_uses("wte.weight")[0].sources[0]]
        views += [source for use in self.get_uses("lm_head.weight") for source in use.sources]
        return len({(get_address(x), x.storage_offset()) for x in views}) == 1

    def list_independent_names(self) -> list[str]:
        """Return GPT-2's names for the module's parameters, except those tied to an earlier parameter.

        A frozen wpe is also omitted if wte is trainable, because it holds a formula such as sinusoids.
        """
        is_frozen = not any(x.requires_grad for x in self.get_parameters("wte.weight"))
        is_wpe_frozen = not any(x.requires_grad for x in self.get_parameters("wpe.weight"))
        excluded = {"lm_head.weight"} if self.is_tied else set()
        if is_wpe_frozen and not is_frozen:
            excluded.add("wpe.weight")
        names, seen = [], set[object]()
        for name in sorted(self.roles.uses, key=lambda name: self.roles.uses[name][0]):
            keys = set(map(get_weight_key, self.get_uses(name)))
            if not keys & seen and name not in excluded:
                names.append(name)
            seen |= keys
        return names

    def is_plain_copy(self, name: str) -> bool:
        """Return whether the module applies its parameters as GPT-2's `name` with no arithmetic on them.

        For a linear layer's bias, the module must also add exactly one element to each output channel.
        """
        uses = self.get_uses(name) + (self.get_uses("lm_head.weight") if name == "wte.weight" else [])
        is_copy, linear = all(use.is_copy for use in uses), self.roles.linears.get(name.removesuffix(".bias"))
        if linear is None:
            return is_copy
        slices = get_bias_slices(self.roles, self.uses, name)
        rows = [start + offset for start, values in slices for offset in range(len(values))]
        return is_copy and sorted(rows) == list(range(linear.out_features))

    def fill(self, names: Sequence[str], config: Config, rng: "np.random.Generator") -> None:
        """Overwrite the parameters `names` in the copy with random values."""
        for name in names:
            for view in self.get_views(name):
                x = _sample_parameter(name, tuple(view.shape), config, rng)
                with get_torch().inference_mode():
                    view.copy_(get_torch().from_numpy(x))

    def read(self, names: Sequence[str], uses: Uses, config: Config, heads: HeadLayout) -> Params:
        """Return the parameters `names` as read by a later call's `uses`, reordered by `heads`."""
        params = {}
        for name in names:
            x = to_float_array(gather_parameter(self.roles, uses, name))
            if name.startswith(("wte", "lm_head")):
                x = x[: config.vocab_size]
            elif ".c_attn." in name:
                x = x[heads.qkv_rows]
            elif name.endswith("attn.c_proj.weight"):
                x = x.take(heads.output_columns, axis=1)
            params["wte.bias" if name == "lm_head.bias" and config.tie_word_embeddings else name] = x
        return params

    def create_missing(self, params: Params, config: Config, rng: "np.random.Generator") -> Params:
        """Return values for the parameters that `config` requires and `params` lacks.

        They are random, so that the module fails the comparison with the reference. A bias or LayerNorm
        weight that the module does not define at all is not a bug: the bias is omitted, and the weight is 1.
        """
        missing = {}
        for name, shape in get_param_shapes(config).items():
            if name in params:
                continue
            if len(shape) == 2 or name in self.roles.uses or self._has_unused_vector(name, shape[0]):
                missing[name] = _sample_parameter(name, shape, config, rng)
            elif name.endswith(".weight"):
                missing[name] = np.ones(shape, np.float32)
        return missing

    def _has_unused_vector(self, name: str, size: int) -> bool:
        """Return whether the module appears to define the vector `name` of length `size`, but never read it.

        The vector must be in the submodule that holds the layer's other parameter, or in an unused LayerNorm.
        """
        module, _, kind = name.rpartition(".")
        sibling = f"{module}.{'bias' if kind == 'weight' else 'weight'}"
        vectors = [x for x in self.find_unused() if x.squeeze().ndim == 1 and size % x.numel() == 0]
        if siblings := self.get_parameters(sibling):
            return bool(self._get_owners(vectors) & self._get_owners(siblings))
        matrices = [x for x in self.copier.weights.values() if x.squeeze().ndim > 1]
        return "ln_" in name and bool(self._get_owners(vectors) - self._get_owners(matrices))

    def _get_owners(self, parameters: Iterable[Tensor]) -> set[str]:
        """Return the names of the submodules in which `parameters` are registered."""
        return {self.copier.names[id(x)].rpartition(".")[0] for x in parameters if id(x) in self.copier.names}

    def find_used(self) -> list[Tensor]:
        """Return the module's parameters that the forward pass reads."""
        return self.copier.find_parameters(source for use in self.uses for source in use.sources)

    def find_unused(self) -> list[Tensor]:
        """Return the module's parameters that the forward pass never reads.

        If it reads only registered parameters, the unregistered ones are omitted: they are templates for
        torch.func.functional_call.
        """
        used = set(map(id, self.find_used()))
        has_templates = used <= self.copier.names.keys()
        unused = (x for x in self.copier.weights.values() if id(x) not in used and x.numel())
        return [x for x in unused if id(x) in self.copier.names or not has_templates]

    def find_partly_unused(self) -> Iterator[Tensor]:
        """Yield the parameters that hold any block's weights, and have elements that are never read."""
        torch, sources = get_torch(), [unbroadcast(source) for use in self.uses for source in use.sources]
        tables = [*self.get_views("wte.weight"), *self.get_views("wpe.weight")]
        block_views = (x for name in self.roles.uses if name.startswith("h.") for x in self.get_views(name))
        for x in self.copier.find_parameters(block_views):
            is_read = torch.zeros(x.untyped_storage().nbytes() // x.element_size() + 1, dtype=torch.bool)
            is_read[-1] = True
            for view in (view for view in sources if get_address(view) == get_address(x)):
                is_read.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
            for table in (table for table in tables if get_address(table) == get_address(x)):
                following = is_read[table.storage_offset() + table.numel() :]  # starts with its later rows
                following[: int(following.byte().argmax())] = True
            if not is_read.as_strided(x.shape, x.stride(), x.storage_offset()).all():
                yield x


def _sample_parameter(name: str, shape: tuple[int, ...], config: Config, rng: "np.random.Generator") -> Array:
    """Return normally distributed values for the parameter `name`, with two outliers in a c_fc.weight."""
    mean, std = get_init_mean_std(name, config)
    x = rng.standard_normal(shape, np.float32) * np.float32(std) + np.float32(mean)
    if name.endswith("c_fc.weight"):  # two neurons reach the range where exp overflows
        x.flat[[0, -1]] = 10, -10
    return x


def infer_head_layout(weights: ModuleWeights, trace: Trace, n_head: int | None) -> HeadLayout:
    """Return the layout that turns the first layer's projections in `trace` into its attention output.

    `n_head` is used if the matmuls between the two do not show the layout.
    """
    roles, C = weights.roles, weights.roles.sizes["n_embd"]
    names = [name for name in roles.uses if name.startswith("h.0.attn.c_attn.")]
    matrix, *bias = (to_float_array(gather_parameter(roles, trace.uses, name)) for name in names)
    qkv_uses = find_repeats(trace.uses, roles.uses["h.0.attn.c_attn.weight"][0])
    qkv = _get_slice_inputs(qkv_uses)[0] @ matrix.T + sum(bias)
    output_uses = [find_repeats(trace.uses, index) for index in roles.uses.get("h.0.attn.c_proj.weight", [])]
    slices = [x for uses in output_uses for x in _get_slice_inputs(uses)]
    z = np.concatenate(slices, axis=1) if slices else np.zeros_like(qkv[:, :C])
    qkv, z = qkv[: len(z)], z[: len(qkv)]  # a step may apply one of the matrices several times
    matmuls = [list(map(to_float_array, x)) for depth, x in trace.matmuls if depth == qkv_uses[0].depth + 1]

    if observed := _read_layout_from_matmuls(qkv, z, matmuls):  # a matmul does not show which operand is q
        q, k, v = np.split(observed.qkv_rows, 3)
        options = [observed, observed._replace(qkv_rows=np.concatenate([k, q, v]))]
    else:
        counts = [math.prod(result.shape[:-2]) for *_, result in matmuls[:1]] + list(range(1, 65))
        counts = [n_head] if n_head else [count for count in dict.fromkeys(counts) if C % count == 0]
        options = [HeadLayout(n, rows, np.arange(C)) for n in counts for rows in _list_qkv_row_orders(C, n)]
    errors = np.nan_to_num([_measure_layout_error(option, qkv, z) for option in options], nan=np.inf)
    return options[int(errors.argmin())] if errors.min() < MAX_ERROR_RATIO * errors[0] else options[0]


def _get_slice_inputs(uses: Uses) -> Array:
    """Return the input that each slice of a matrix is multiplied by, [slices, T, in_features].

    It comes from the first of the matrix's `uses`. If those process one token each, their inputs are joined.
    """
    slices, _, in_features = uses[0].weight.shape
    steps = list(itertools.takewhile(lambda use: use.input.numel() == slices * in_features, uses))
    inputs = (to_float_array(use.input) for use in steps or uses[:1])  # one token cannot tell q from k
    x = np.concatenate([x if x.shape[-1] == in_features else x.swapaxes(-2, -1) for x in inputs])
    if slices > 1 and len(x) > slices:  # torch batched over the tokens too
        return x.reshape(-1, slices, in_features).swapaxes(0, 1)
    return x.reshape(slices, -1, in_features)


def _read_layout_from_matmuls(qkv: Array, z: Array, matmuls: list[list[Array]]) -> HeadLayout | None:
    """Return the head layout from the columns of `qkv` that the operands of `matmuls` equal, or None."""
    n_head, q, k, v, outputs = 0, [], [], [], []
    for *inputs, result in matmuls:
        operands = [columns for x in inputs if (columns := _find_columns(x, qkv)) is not None]
        if len(operands) >= 2:
            q.append(operands[0])
            k.append(operands[1])
            n_head += math.prod(inputs[0].shape[:-2])
        if len(operands) in (1, 3):
            v.append(operands[-1])
            outputs.append(_find_columns(result, z))
    C = z.shape[1]
    if not q or not v or not np.array_equal(np.sort(rows := np.concatenate(q + k + v)), np.arange(3 * C)):
        return None
    columns = np.concatenate([np.arange(0) if each is None else each for each in outputs])
    is_permutation = np.array_equal(np.sort(columns), np.arange(C))
    return HeadLayout(n_head, rows, columns if is_permutation else np.arange(C)) if C % n_head == 0 else None


def _find_columns(x: Array, table: Array) -> Array | None:
    """Return, for each channel of `x`, the index of the column of `table` [T, N] that it correlates with.

    Return None if any channel has no correlation above MIN_CORRELATION.
    """
    T = len(table)
    views = [np.moveaxis(x, axis, 0) for axis in range(x.ndim) if x.shape[axis] == T]
    reshaped = [x, x.swapaxes(-2, -1)]  # one of these fits if the heads were split without a transpose
    for view in (*views, *reshaped) if views else ():
        correlations = _standardize_columns(view.reshape(T, -1)).T @ _standardize_columns(table)
        if correlations.max(axis=1).min() > MIN_CORRELATION:
            return correlations.argmax(axis=1)
    return None


def _standardize_columns(x: Array) -> Array:
    """Return `x` with each column centered and scaled to unit L2 norm (not unit variance)."""
    centered = x.astype(np.float64) - x.mean(axis=0, dtype=np.float64)
    return centered / (np.linalg.norm(centered, axis=0) + 1e-30)


def _list_qkv_row_orders(C: int, n_head: int) -> Iterator[Array]:
    """Yield the common values of `HeadLayout.qkv_rows`: q, k and v in any order, contiguous or per head."""
    rows = np.arange(3 * C)
    for parts in (rows.reshape(3, C), rows.reshape(n_head, 3, -1).swapaxes(0, 1).reshape(3, C)):
        for order in itertools.permutations(range(3)):
            yield parts[list(order)].ravel()


def _measure_layout_error(layout: HeadLayout, qkv: Array, z: Array) -> float:
    """Return the L2 distance between the attention output `z` and that recomputed from `qkv` in `layout`."""
    q, k, v = qkv[:, layout.qkv_rows].reshape(len(qkv), 3, layout.n_head, -1).swapaxes(0, 1)
    expected = ops.attention(q, k, v, np.arange(len(qkv)), q.shape[-1] ** -0.5).reshape(z.shape)
    return float(np.linalg.norm(np.nan_to_num(expected - z[:, layout.output_columns])))
