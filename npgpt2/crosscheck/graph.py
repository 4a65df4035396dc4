"""GPT-2's computation graph: a node for every tensor that can be compared, in execution order.

It covers the forward pass, the backward pass and any optimizer steps, which are numbered from 1.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from npgpt2.config import Config
from npgpt2.runtime.activations import get_activation_specs


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1  # the loss and the gradients
    OPTIMIZER = 2


class Node(NamedTuple):
    """An activation, a loss, the gradient of an activation or of a parameter, or an updated parameter."""

    name: str
    local_name: str  # the name without the layer or the step, such as "attn.q"
    phase: Phase
    stage: int  # 0 for the embeddings, then one for each block, ln_f, the head and the loss
    inputs: tuple[str, ...]
    # For an activation or its gradient:
    axes: str = ""  # without the batch axis, a letter each: see core/__init__.py
    op: str = ""  # that computes the activation
    module: str | None = None  # that holds the op's weight and bias, such as "h.0.ln_1"
    layer: int | None = None
    # For a parameter's gradient or updated value:
    parameter: str | None = None
    step: int = 0

    @property
    def has_key_axis(self) -> bool:
        """Whether the shape is [H, T, S], as for attention scores."""
        return "S" in self.axes

    @property
    def is_loss(self) -> bool:
        return not self.axes and self.parameter is None

    @property
    def is_stage_boundary(self) -> bool:
        """Whether this is a residual sum, ln_f or the logits, or the gradient of one of those."""
        return self.op == "sum" or self.local_name.removeprefix("grad.") in ("ln_f", "logits")


Graph: TypeAlias = Mapping[str, Node]


def get_gradient_name(name: str, step: int = 1) -> str:
    """Return the node name for the gradient of `name` during optimizer step `step`."""
    return f"grad.{name}" if step == 1 else f"step.{step}.grad.{name}"


def get_loss_name(step: int) -> str:
    """Return the node name for the loss during optimizer step `step`."""
    return "loss" if step == 1 else f"step.{step}.loss"


def get_updated_name(parameter: str, step: int) -> str:
    """Return the node name for `parameter` after optimizer step `step`."""
    return f"step.{step}.{parameter}"


def has_embedding_gradient(names: Collection[str]) -> bool:
    """Return whether `names` includes the gradient of wte or wpe, on which the backward pass ends."""
    return "grad.wte.weight" in names or "grad.wpe.weight" in names


@functools.lru_cache(32)
def build_graph(config: Config, parameters: tuple[str, ...], step_count: int = 0) -> Graph:
    """Return the nodes, by name, of a model with `parameters` that trains for `step_count` steps."""
    forward = list(_build_forward_nodes(config))
    nodes = [*forward, *_build_backward_nodes(forward, parameters)]
    backward_order = [node.parameter for node in nodes if node.parameter]
    for step in range(1, step_count + 1):
        nodes += _build_step_nodes(backward_order, step)
    return {node.name: node for node in nodes}


def _build_forward_nodes(config: Config) -> Iterator[Node]:
    outer_stages = {"embed": 0, "pos_embed": 0, "ln_f": config.n_layer + 1, "logits": config.n_layer + 2}
    for name, spec in get_activation_specs(config).items():
        stage = outer_stages[name] if spec.layer is None else spec.layer + 1
        node = Node(name, spec.local_name, Phase.FORWARD, stage, spec.inputs)
        yield node._replace(axes=spec.axes, op=spec.op, module=spec.module, layer=spec.layer)


def _build_backward_nodes(forward: list[Node], parameters: Collection[str]) -> Iterator[Node]:
    """Yield the loss and gradient nodes. A gradient's inputs are the gradients of its consumers."""
    consumers: dict[str, list[str]] = {}
    for node in forward:
        for source in (*node.inputs, f"{node.module}.*"):
            consumers.setdefault(source, []).append(get_gradient_name(node.name))
    yield Node("loss", "loss", Phase.BACKWARD, forward[-1].stage + 1, ("logits",))
    for node in reversed(forward):
        name, local_name = get_gradient_name(node.name), get_gradient_name(node.local_name)
        inputs = tuple(consumers.get(node.name, ["logits"]))
        yield node._replace(name=name, local_name=local_name, phase=Phase.BACKWARD, inputs=inputs)
        users = tuple(consumers[f"{node.module}.*"])
        for parameter in (f"{node.module}.bias", f"{node.module}.weight"):
            if users[0] == name and parameter in parameters:  # the last user in backward order
                local_name = get_gradient_name(parameter.removeprefix(f"h.{node.layer}."))
                gradient = get_gradient_name(parameter)
                yield Node(gradient, local_name, Phase.BACKWARD, node.stage, users, parameter=parameter)


def _build_step_nodes(parameters: list[str], step: int) -> Iterator[Node]:
    """Yield the nodes of optimizer step `step`. Step 1 reuses the backward pass's loss and gradients."""
    previous = {name: get_updated_name(name, step - 1) for name in parameters if step > 1}
    make_node = functools.partial(Node, phase=Phase.OPTIMIZER, stage=0, step=step)
    if previous:
        inputs = tuple(previous.values())
        yield make_node(get_loss_name(step), "step.loss", inputs=inputs)
        for name in parameters:
            yield make_node(get_gradient_name(name, step), "step.grad", inputs=inputs, parameter=name)
    for name in parameters:
        gradients = tuple(get_gradient_name(name, earlier) for earlier in range(1, step + 1))
        inputs = (*gradients, previous[name]) if previous else gradients
        yield make_node(get_updated_name(name, step), "step", inputs=inputs, parameter=name)


# The forward pass of a model with one block, by local name.
LOCAL_NODES = {node.local_name: node for node in _build_forward_nodes(Config(n_layer=1))}
