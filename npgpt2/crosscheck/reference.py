"""The reference interpreter: it runs the model, and computes each node from the nearest dumped inputs.

A port is another GPT-2 implementation, and its dump holds the input ids and the tensors that it saved.
A node is a named tensor of the computation graph, such as "h.0.attn.q", whose local name is "attn.q".
A stage is an index: 0 for the embeddings, then one for each block, ln_f, the head and the loss.
A phase is the forward pass, the backward pass or the optimizer's steps.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from npgpt2.config import Config
from npgpt2.core import Array, Params, backward, model, ops_backward
from npgpt2.core.context import ForwardContext, Ops
from npgpt2.core.ops import linear
from npgpt2.core.params import get_head_name
from npgpt2.crosscheck.adamw import ParameterState, ReferenceAdamW
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.graph import (
    Node,
    Phase,
    build_graph,
    get_gradient_name,
    get_loss_name,
    get_updated_name,
)
from npgpt2.crosscheck.tolerance import FLOAT32, Precision, RoundingModel
from npgpt2.kernels.threads import parallel_map

Edit: TypeAlias = Callable[[Array, "Interpreter"], Array]  # returns a replacement for a node's tensor
NamedTensors: TypeAlias = Iterator[tuple[str, Array]]

TILE_ROWS = 384


def _linear_in_input_dtype(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Compute `linear` in the dtype of `x`, casting `weight` by tiles so as to hold no float64 copy."""
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty((len(rows), len(weight)), x.dtype)

    def compute_tile(start: int) -> None:
        tile = slice(start, start + TILE_ROWS)
        with np.errstate(all="ignore"):
            matrix = weight[tile].astype(x.dtype, copy=False)
            y[:, tile] = linear(rows, matrix, None if bias is None else bias[tile])

    if len(weight) > TILE_ROWS:
        parallel_map(compute_tile, range(0, len(weight), TILE_ROWS))
    else:
        compute_tile(0)
    return y.reshape(*x.shape[:-1], -1)


def _linear_backward_in_input_dtype(d_y: Array, x: Array | None, weight: Array) -> tuple[Array, ...]:
    """Return d_x, d_weight and d_bias of a linear layer, with `weight` cast to the dtype of `d_y`."""
    rows, weight = d_y.reshape(-1, d_y.shape[-1]), weight.astype(d_y.dtype, copy=False)
    d_x, d_weight, d_bias = ops_backward.linear_backward(rows, x, weight)
    return d_x.reshape(*d_y.shape[:-1], -1), d_weight, d_bias


INPUT_DTYPE_OPS = Ops(linear=_linear_in_input_dtype, linear_backward=_linear_backward_in_input_dtype)


@dataclass(frozen=True)
class ModelVariant:
    """The weights, config and ops that simulate a port. The defaults give the correct GPT-2."""

    params: Mapping[str, Array]
    config: Config
    n_tokens: int | None = None  # rows of the head that are not padding
    precision: Precision = FLOAT32
    ops: Ops = INPUT_DTYPE_OPS
    optimizer: ReferenceAdamW = field(default_factory=ReferenceAdamW)
    edits_before_dump: tuple[tuple[str, Edit], ...] = ()  # each with the local name that it applies to
    edits_after_dump: tuple[tuple[str, Edit], ...] = ()
    saved_aliases: tuple[tuple[str, str], ...] = ()  # a saved activation, and what backward reads instead


def create_dump(variant: ModelVariant, ids: Array, targets: Array | None = None, step_count: int = 0) -> Dump:
    """Return a dump with no tensors yet, for running `variant` on `ids`, [T] or [B, T]."""
    ids = np.atleast_2d(ids).astype(np.int64)
    targets = None if targets is None else targets.reshape(ids.shape).astype(np.int64)
    return Dump(build_graph(variant.config, tuple(variant.params), step_count), ids, targets)


def compute_reference(
    variant: ModelVariant,
    ids: Array,
    names: Collection[str],
    targets: Array | None = None,
    step_count: int = 0,
) -> dict[str, Array]:
    """Return "input_ids", any "targets", and the nodes `names`, by name.

    The nodes are computed in float64 and cast to the weights' dtype. `step_count` counts optimizer steps.
    """
    dump, dtype = create_dump(variant, ids, targets, step_count), variant.params["wte.weight"].dtype
    arrays = {"input_ids": ids.astype(np.int32)}
    if targets is not None:
        arrays["targets"] = targets.astype(np.int32)
    for name, x in Interpreter(variant, dump).run(names):
        arrays[name] = (x[0] if dump.graph[name].axes and ids.ndim == 1 else x).astype(dtype, order="C")
    return arrays


def get_required_stages(variant: ModelVariant, dump: Dump, names: Collection[str], phase: Phase) -> set[int]:
    """Return the stages of `phase` that must run to compute `names` from the dumped residual stream."""
    edited = {local_name for local_name, _ in variant.edits_after_dump}
    stages, is_required = set(), False
    for node in reversed([node for node in dump.graph.values() if node.phase == phase]):
        is_provided = node.name in dump.tensors and node.local_name not in edited
        is_required = node.name in names or (is_required and not (is_provided and node.is_stage_boundary))
        if is_required:
            stages.add(node.stage)
    return stages


@dataclass
class Interpreter:
    """Runs `variant` once. At each node it records the result, and continues with the dumped tensor."""

    variant: ModelVariant
    dump: Dump
    dtype: DTypeLike = np.float64
    rounding: RoundingModel | None = None
    saved: dict[str, Array] = field(default_factory=dict)  # for backward; if provided, forward is skipped
    node: Node = field(init=False)  # being computed
    locals: dict[str, Array] = field(default_factory=dict)  # what this stage continued with, by local name
    previous_locals: dict[str, Array] = field(default_factory=dict)
    results: dict[str, Array] = field(default_factory=dict)  # what this stage computed, by name
    gradients: dict[str, Array] = field(default_factory=dict)  # of the parameters, kept for the optimizer
    token_losses: dict[str, Callable[[], Array]] = field(default_factory=dict)  # the terms of each loss

    @property
    def ops(self) -> Ops:
        return self.rounding.wrap_ops(self.variant.ops) if self.rounding else self.variant.ops

    @property
    def prefix(self) -> str:
        """The prefix of the current block's names, such as "h.0."."""
        return f"h.{self.node.stage - 1}."

    def run(self, names: Collection[str]) -> NamedTensors:
        """Yield each of `names` with its computed tensor, in execution order. Unneeded stages are skipped."""
        names, graph = set(names), self.dump.graph
        last_phase = max((graph[name].phase for name in names), default=Phase.FORWARD)
        passes = [self._run_forward(names, save=last_phase > Phase.FORWARD)]
        if last_phase == Phase.BACKWARD:
            passes.append(self._run_backward(names, keep_gradients=False))
        elif last_phase == Phase.OPTIMIZER:
            passes.append(self._run_backward(graph, keep_gradients=True))
            passes.append(self._run_optimizer(max(graph[name].step for name in names)))
        requested = ((name, x) for name, x in itertools.chain(*passes) if name in names)
        return itertools.islice(requested, len(names))

    def visit(self, name: str, x: Array) -> Array:
        """Record `x` as the result of node `name`, and return the tensor to continue with."""
        self.node = node = self.dump.graph[name]
        x = self._apply_edits(self.variant.edits_before_dump, x.astype(self.dtype, copy=False))
        if self.rounding:
            x = self.rounding.round_output(node, x, self._get_reduction_length(node))
        self.results[name] = x
        x = self._apply_edits(self.variant.edits_after_dump, self.substitute(node, x))
        self.locals[node.local_name] = x
        return x

    def substitute(self, node: Node, x: Array) -> Array:
        """Return the dumped tensor for `node`, or the computed `x` if there is none."""
        dumped = self.dump.get_tensor_like(node.name, x)
        x = x if dumped is None else dumped.astype(self.dtype, copy=False)
        if self.rounding:
            x = self.rounding.round_input(node, x, self._get_reduction_length(node), dumped is not None)
        return x

    def _apply_edits(self, edits: tuple[tuple[str, Edit], ...], x: Array) -> Array:
        for local_name, edit in edits:
            if local_name == self.node.local_name:
                x = np.broadcast_to(edit(x, self), x.shape).astype(self.dtype)
        return x

    def _get_reduction_length(self, node: Node) -> int:
        """Return the length of the dot products in attention that produce or consume `node`."""
        over_head_dim = ("attn.q", "attn.k", "attn.scores", "grad.attn.z", "grad.attn.pattern")
        return self.variant.config.head_dim if node.local_name in over_head_dim else self.dump.seq_len

    def _iterate_stages(self, names: Collection[str], phase: Phase) -> Iterator[tuple[int, Array]]:
        """Yield each required stage with its input: the previous stage's output, or a dumped tensor.

        Each stage resets `self.locals` and `self.results`. The caller must set `self.locals["output"]`.
        """
        config, is_forward = self.variant.config, phase == Phase.FORWARD
        stages = get_required_stages(self.variant, self.dump, names, phase)
        nodes = (node for node in self.dump.graph.values() if node.phase == phase)
        outputs = {node.stage: node for node in nodes if node.is_stage_boundary}
        for stage in sorted(stages, reverse=not is_forward):
            previous = stage - 1 if is_forward else stage + 1
            if previous in stages:
                x = self.locals["output"]
            else:  # no requested node depends on these zeros
                width = config.vocab_size if previous == config.n_layer + 3 else config.n_embd
                x = np.zeros((*self.dump.ids.shape, width), self.dtype)
                x = self.substitute(outputs[previous], x) if previous in outputs else x
            self.previous_locals, self.locals, self.results = self.locals, {"input": x}, {}
            yield stage, x

    def _run_forward(self, names: Collection[str], save: bool) -> NamedTensors:
        """Yield (name, tensor) for the forward stages that `names` need, or nothing if `self.saved` is set.

        With `save`, ignore `names`: run every stage, and keep its activations in `self.saved` for backward.
        """
        if self.saved:
            return
        config, dump = self.variant.config, self.dump
        positions = np.arange(dump.seq_len)
        ctx = ForwardContext(cast(Params, self.variant.params), config, self.ops, self.visit, positions)
        for stage, x in self._iterate_stages(dump.graph if save else names, Phase.FORWARD):
            if stage == 0:
                x = model.embed(ctx, dump.ids, np.broadcast_to(positions, dump.ids.shape))
            elif stage <= config.n_layer:
                x = model.block(ctx.enter_layer(stage - 1), x)
            elif stage == config.n_layer + 1:
                x = model.norm(ctx, "ln_f", x)
            else:
                x = model.head(ctx, x if save else x[:, dump.logits_start :])
            if save:
                self.saved |= {name: self.locals[dump.graph[name].local_name] for name in self.results}
            if save and "logits" in self.results:
                self.results["logits"] = self.results["logits"][:, dump.logits_start :]
            self.locals["output"] = x
            yield from self.results.items()

    def _run_backward(self, names: Collection[str], keep_gradients: bool) -> NamedTensors:
        """Yield the loss and gradients that `names` need. Only their stages compute parameter gradients."""
        config, params, graph = self.variant.config, cast(Params, self.variant.params), self.dump.graph
        requested = [graph[name] for name in names if graph[name].phase == Phase.BACKWARD]
        parameter_nodes = {node.parameter: node for node in requested if node.parameter}
        parameter_stages = {node.stage for node in parameter_nodes.values()}
        if f"{get_head_name(params)}.weight" in parameter_nodes:
            names = [*names, "grad.logits"]
            parameter_stages.add(graph["logits"].stage)
        aliases = {a: self.saved[b].reshape(self.saved[a].shape) for a, b in self.variant.saved_aliases}
        saved, gradients = self.saved | aliases, Params()

        def visit_gradient(name: str, d: Array) -> Array:
            return self.visit(get_gradient_name(name), d)

        for stage, d in self._iterate_stages(names, Phase.BACKWARD):
            grads = gradients if stage in parameter_stages else None
            ctx = backward.BackwardContext(
                params, config, self.ops, visit_gradient, values=saved, grads=grads
            )
            self.locals["output"] = self._run_backward_stage(ctx, stage, d)
            for parameter, node in parameter_nodes.items():
                if node.stage == stage:
                    gradient = self.visit(node.name, gradients.pop(parameter))
                    if keep_gradients:
                        self.gradients[parameter] = gradient
            yield from ((name, self.results[name]) for name in graph if name in self.results)

    def _run_backward_stage(self, ctx: backward.BackwardContext, stage: int, d: Array) -> Array:
        """Return the gradient at the input of `stage`, given `d` at its output. The loss ignores `d`."""
        ids, n_layer = self.dump.ids, ctx.config.n_layer
        if stage == n_layer + 3:
            return self._run_loss()
        if stage == n_layer + 2:
            return backward.head_backward(ctx, d)
        if stage == n_layer + 1:
            return backward.norm_backward(ctx, "ln_f", d, ctx.get_saved(f"h.{n_layer - 1}.resid_post"))
        if stage > 0:
            return backward.block_backward(ctx.enter_layer(stage - 1), d)
        if ctx.grads is not None:
            for name in ("wte.weight", "wpe.weight"):
                ctx.grads.setdefault(name, np.zeros(ctx.params[name].shape, self.dtype))
        backward.embed_backward(ctx, d, ids, np.broadcast_to(np.arange(self.dump.seq_len), ids.shape))
        return d

    def _run_loss(self) -> Array:
        """Record the loss, and return the gradient of the logits. The softmax excludes their padding."""
        logits, targets = self.saved["logits"], cast(Array, self.dump.targets)
        unpadded = logits[..., : self.variant.n_tokens]
        loss, d = self.ops.cross_entropy(unpadded, targets)
        self.visit("loss", np.asarray(loss))
        self.token_losses["loss"] = functools.partial(_compute_token_losses, unpadded, targets)
        padding = logits.shape[-1] - d.shape[-1]
        return np.pad(d, [(0, 0), (0, 0), (0, padding)]) if padding else d

    def _run_optimizer(self, step_count: int) -> NamedTensors:
        """Train `step_count` steps on the dump's batch, and yield the losses, gradients and weights."""
        optimizer, gradients = self.variant.optimizer, self.gradients
        states = {name: ParameterState(self.variant.params[name].astype(self.dtype)) for name in gradients}
        for step in range(1, step_count + 1):
            if step > 1:
                variant = replace(self.variant, params={name: state.weight for name, state in states.items()})
                interpreter = Interpreter(variant, self.dump.with_tensors({}), self.dtype, self.rounding)
                results = interpreter.run(["loss", *map(get_gradient_name, gradients)])
                _, loss = next(results)
                self.token_losses[get_loss_name(step)] = interpreter.token_losses["loss"]
                yield get_loss_name(step), loss
                for name, (_, gradient) in zip(gradients, results, strict=True):
                    gradient = gradient if optimizer.zeroes_gradients else gradient + gradients[name]
                    gradients[name] = self.visit(get_gradient_name(name, step), gradient)
                    yield self.results.popitem()
            for name, state in states.items():
                state = optimizer.step(name, state, gradients[name], self.dump.hyperparameters, step)
                states[name] = state._replace(weight=self.visit(get_updated_name(name, step), state.weight))
                yield self.results.popitem()


def _compute_token_losses(logits: Array, targets: Array) -> Array:
    logits, targets = logits[targets >= 0], targets[targets >= 0]
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=-1)) - shifted[np.arange(len(targets)), targets]
