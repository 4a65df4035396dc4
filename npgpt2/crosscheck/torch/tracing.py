"""Trace the ATen ops of one call of a module: its activations, and the parameters applied to each.

An activation is any tensor that depends on the input token ids. A weight is a parameter, or a tensor that
is computed from parameters alone. A label locates an op by its submodule and source line.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from npgpt2.crosscheck.torch import Module, Tensor, get_torch, iterate_tensors

# ATen's names for ops, without a trailing underscore.
MATMUL_OPS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # with the index of the first operand
LOOKUP_OPS = ("embedding", "index", "index_select", "gather")
COPY_OPS = ("clone", "cat", "stack", "_to_copy", "_unsafe_view", "copy", "repeat", *LOOKUP_OPS)

UseKind = Literal["matmul", "lookup", "multiply", "add", "other"]


@dataclass(frozen=True)
class Provenance:
    """Where the contents of one storage come from."""

    is_activation: bool = False  # it depends on the ids
    depth: int = 0  # the most weight matrices on a path from the ids
    last_use: int = -1  # the index of the latest parameter use on any such path
    sources: tuple[Tensor, ...] = ()  # if it depends on parameters alone: the views of them that were read
    is_copy: bool = True  # of those views, with no arithmetic
    label: str = ""


class ParameterUse(NamedTuple):
    """One op that applies a parameter, or a tensor derived from parameters, to an activation."""

    kind: UseKind
    weight: Tensor  # for a matmul, [slices, out, in]
    sources: tuple[Tensor, ...]  # the views of parameters that `weight` comes from
    is_copy: bool  # of `sources`, with no arithmetic
    parameter: Tensor  # that holds the first of `sources`
    input: Tensor
    input_label: str
    depth: int  # as in the provenance of `input`
    last_use: int  # likewise
    label: str
    activation_count: int  # recorded before this op


@dataclass
class Trace:
    """Records the parameter uses, matmuls and activations of one call of a module."""

    weights: dict[int, Tensor]  # by storage address
    min_numel: float  # smaller activations are not recorded
    uses: list[ParameterUse] = field(default_factory=list)
    # For each matmul of activations or fused attention op: its depth, then its operands and its result.
    matmuls: list[tuple[int, list[Tensor]]] = field(default_factory=list)
    activations: list[tuple[str, Tensor]] = field(default_factory=list)  # each with its label
    dropout_indices: list[int] = field(default_factory=list)  # the number of activations at each random op
    foreign_uses: list[str] = field(default_factory=list)  # where another module's parameter was used
    provenances: dict[int, Provenance] = field(default_factory=dict)  # by storage address
    live_tensors: list[Tensor] = field(default_factory=list)  # kept so that no address is reused
    module_stack: list[str] = field(default_factory=list)

    def get_provenance(self, x: Tensor) -> Provenance:
        """Return where the contents of `x` come from."""
        if get_address(x) in self.weights:
            return Provenance(sources=(x,))
        return self.provenances.get(get_address(x), Provenance())

    def run_op(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the ATen op `func`, record what it reads and returns, and return its result."""
        name = func.overloadpacket.__name__.rstrip("_")
        inputs = [x for x in iterate_tensors([args, kwargs]) if x.numel()]
        provenance = self._record_inputs(name, func.is_view, args, inputs)
        operands = args[:3] if "attention" in name else _get_matmul_operands(name, args)
        is_matmul = operands and all(self.get_provenance(x).is_activation for x in iterate_tensors(operands))
        if _may_be_dropout(func, args, kwargs):
            self.dropout_indices.append(len(self.activations))
        result = func(*args, **kwargs)
        outputs = [x for x in iterate_tensors(result) if x.numel()]
        for x in outputs:
            if not func.is_view:
                self._set_provenance(x, provenance)
            if provenance.is_activation and x.is_floating_point() and x.numel() >= self.min_numel:
                self.activations.append((provenance.label, _copy_tensor(x)))
        if is_matmul and outputs:
            self.matmuls.append((provenance.depth, list(map(_copy_tensor, [*operands, outputs[0]]))))
        return result

    def _set_provenance(self, x: Tensor, provenance: Provenance) -> None:
        self.provenances[get_address(x)] = provenance
        self.live_tensors.append(x)

    def _record_inputs(
        self, name: str, is_view: bool, args: Sequence[Any], inputs: list[Tensor]
    ) -> Provenance:
        """Record the parameter uses of op `name`, and return the provenance of its result."""
        label, is_copy = self._get_label(), is_view or name in COPY_OPS
        for x in inputs:
            is_parameter = isinstance(x, get_torch().nn.Parameter) and x.is_floating_point()
            if is_parameter and not self.get_provenance(x).sources:
                self.foreign_uses.append(label)
        if operands := _get_matmul_operands(name, args):
            self._recover_untraced_input(operands, label)
        activations = [each for each in map(self.get_provenance, inputs) if each.is_activation]
        weights = [each for each in map(self.get_provenance, inputs) if each.sources]
        if not activations:
            sources = tuple(source for each in weights for source in each.sources)
            return Provenance(sources=sources, is_copy=is_copy and all(each.is_copy for each in weights))
        label = activations[0].label if is_copy and not weights else label
        depth, last_use = max(each.depth for each in activations), max(each.last_use for each in activations)
        uses = _classify_parameter_uses(name, args, inputs, self.get_provenance) if weights else []
        for kind, weight, x in uses:
            provenance = self.get_provenance(weight.detach())
            parameter = self.weights[get_address(provenance.sources[0])].detach()
            if kind == "lookup" and self.uses and parameter.is_set_to(self.uses[0].parameter):
                # A decode step starts. Its KV cache, which may be one tensor for all layers, is an input.
                self.provenances |= {k: replace(p, depth=0) for k, p in self.provenances.items() if p.depth}
            view = _to_matrix_slices(name, args, weight, provenance) if kind == "matmul" else weight.detach()
            of_weight = view, provenance.sources, provenance.is_copy, parameter
            of_input = _copy_tensor(x), self.get_provenance(x).label, depth, last_use
            self.uses.append(ParameterUse(kind, *of_weight, *of_input, label, len(self.activations)))
            depth, last_use = depth + (kind == "matmul"), len(self.uses) - 1
        return Provenance(True, depth, last_use, label=label)

    def _recover_untraced_input(self, operands: Sequence[Tensor], label: str) -> None:
        """If a weight is multiplied by a tensor with no provenance, mark that tensor as an activation.

        It may come from a custom kernel, which is not traced.
        """
        provenances = list(map(self.get_provenance, operands))
        previous = next((use for use in reversed(self.uses) if use.kind == "matmul"), None)
        if previous and any(provenance.sources for provenance in provenances):
            for x, provenance in zip(operands, provenances, strict=True):
                if not provenance.sources and not provenance.is_activation:
                    recovered = Provenance(True, previous.depth + 1, len(self.uses) - 1, label=label)
                    self._set_provenance(x, recovered)

    def _get_label(self) -> str:
        """Return the innermost running submodule, and the current line of the traced module's code."""
        own_directory = f"{Path(__file__).parent}{os.sep}"
        torch_directory = f"{Path(get_torch().__file__).parent}{os.sep}"
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith((__file__, torch_directory)):
            frame = frame.f_back
        line = ""
        if frame and not frame.f_code.co_filename.startswith((own_directory, "<")):
            line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        module = self.module_stack[-1] if self.module_stack else ""
        return f"{module} ({line})" if module and line else module or line or "the module's own forward"


def _get_matmul_operands(name: str, args: Sequence[Any]) -> Sequence[Tensor]:
    return args[MATMUL_OPS[name] :][:2] if name in MATMUL_OPS else []


def _copy_tensor(x: Tensor) -> Tensor:
    """Copy `x`, which a later op may change in place."""
    return x.detach().clone()


def get_address(x: Tensor) -> int:
    """Return the address of the storage of `x`, which its views share."""
    return int(x.untyped_storage().data_ptr())


def unbroadcast(x: Tensor) -> Tensor:
    """Return a view of `x` in which every broadcast axis has size 1."""
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


def _may_be_dropout(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    arguments = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    is_random = any(tag.name == "nondeterministic_seeded" for tag in func.tags)
    is_random = is_random and not func.__name__.startswith(("randn", "normal"))  # which make no mask
    return is_random and ("attention" not in func.__name__ or arguments.get("dropout_p", 0) > 0)


def _classify_parameter_uses(
    name: str, args: Sequence[Any], inputs: list[Tensor], get_provenance: Callable[[Tensor], Provenance]
) -> list[tuple[UseKind, Tensor, Tensor]]:
    """Return (kind, weight, activation) for each weight of op `name`, in the order that it applies them."""
    weights = [x for x in inputs if get_provenance(x).sources]
    activation = next(x for x in inputs if get_provenance(x).is_activation)
    kinds: list[UseKind] = ["other"] * len(weights)
    if name in MATMUL_OPS or name == "convolution":
        operands = args[MATMUL_OPS.get(name, 0) :][:2]
        matrices = [x for x in operands if get_provenance(x).sources]
        activation = next((x for x in operands if get_provenance(x).is_activation), activation)
        weights = matrices + [x for x in weights if all(x is not operand for operand in operands)]
        kinds = ["matmul" if index < len(matrices) else "add" for index in range(len(weights))]
    elif name in LOOKUP_OPS:
        kinds = ["lookup"]
    elif "norm" in name or name == "mul" or (name == "div" and weights[0] is args[0]):
        kinds = ["multiply", "add"]
    elif name == "addcmul":
        weights, kinds = weights[::-1], ["add"] if weights[-1] is args[0] else ["multiply", "add"]
    elif name == "add" or (name == "sub" and weights[0] is args[0]):
        kinds = ["add"]
    return [(kind, weight, activation) for kind, weight in zip(kinds, weights, strict=False)]


def _to_matrix_slices(name: str, args: Sequence[Any], weight: Tensor, provenance: Provenance) -> Tensor:
    """Return `weight` as a batch of matrices [slices, out, in], without any that torch repeats per token."""
    matrices = weight.detach().flatten(1) if name == "convolution" else weight.detach()
    if name in MATMUL_OPS and weight is args[MATMUL_OPS[name] + 1]:  # the right operand is [in, out]
        matrices = matrices.transpose(-2, -1)
    matrices = matrices if matrices.ndim == 3 else matrices[None]
    numel = sum(unbroadcast(source).numel() for source in provenance.sources)
    return unbroadcast(matrices)[: max(numel // matrices[0].numel(), 1)]


@contextmanager
def trace_ops(module: Module, weights: Iterable[Tensor], ids: Tensor, min_numel: float) -> Iterator[Trace]:
    """Yield a trace that records how `module` applies `weights` to `ids` inside the `with` block.

    Pass a disposable copy of the module: the forward hooks that this registers are never removed.
    """
    torch = get_torch()
    trace = Trace({get_address(weight): weight for weight in weights}, min_numel)
    trace.provenances[get_address(ids)] = Provenance(is_activation=True)

    class TracingMode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[name-defined, misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or dynamo would be imported, which takes seconds

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = NotImplemented
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                with self:  # under inference_mode, composite ops arrive undecomposed
                    result = func.decompose(*args, **kwargs or {})
            return trace.run_op(func, args, kwargs or {}) if result is NotImplemented else result

    for name, submodule in module.named_modules():
        with suppress(RuntimeError):  # a scripted module takes no hooks
            submodule.register_forward_pre_hook(lambda *_, name=name: trace.module_stack.append(name))
            submodule.register_forward_hook(lambda *_: trace.module_stack.__delitem__(-1))
    with force_eager(), TracingMode(), ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # fused layers would hide their intermediates
        yield trace


@contextmanager
def force_eager() -> Iterator[None]:
    """Run compiled code eagerly: it would hide its ops, and be recompiled for each copy of a module."""
    torch = get_torch()
    eager: Any = nullcontext()
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled
        set_stance = getattr(torch.compiler, "set_stance", None)  # new in torch 2.6
        eager = set_stance("force_eager") if set_stance else torch._dynamo.config.patch(disable=True)
    with eager, torch.jit.optimized_execution(False):
        yield
