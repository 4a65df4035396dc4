"""Call copies of a torch module: infer the arguments of its `forward`, and find the logits in its result.

An argument's role is its purpose (see ARGUMENT_ROLES), and a parameter's role is the GPT-2 weight that it
represents. A layout is the axes of the ids: B is the batch and T the tokens. A trace records how one call
uses the parameters. A trial is a call on a few ids that tests a layout and a sequence length.
"""

import copy
import inspect
import math
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.formats import summarize_error
from npgpt2.crosscheck.torch import Module, Tensor, get_torch, is_torch_module, iterate_tensors
from npgpt2.crosscheck.torch.roles import ArchitectureMismatchError, Roles, assign_roles, get_embedding_table
from npgpt2.crosscheck.torch.tracing import Trace, force_eager, get_address, trace_ops, unbroadcast
from npgpt2.errors import InputError
from npgpt2.runtime.memory import check_available_memory

Forward: TypeAlias = Callable[[Module, Tensor], Any]

TRIAL_LENGTHS = (23, 13, 7, 5, 3, 2)  # primes, so that the token axis is not mistaken for another
INPUT_LAYOUTS = ("BT", "T", "TB")
ARGUMENT_ROLES = {  # the first pattern that matches the name of an argument of `forward` gives its role
    "use_cache": r"(use|return|with|output|update|enable)_\w*(cache|kv|past|present)\w*|(is_)?inference",
    "position_ids": r"pos(ition)?_ids",
    "start": r"((pos\w*|cache|past|kv|seq\w*)_)?(start|offset)(_pos\w*|_idx|_index)?|(past|cache)\w*_len\w*",
    "positions": r"((input|cache|cur|current|token|seq)_)?pos(ition)?s?|cache_(idx|index)",
    "cache": r"\w*(cache|past|kv|key_values)\w*",
    "mask": r"((att\w*|\w*pad\w*|src)_)?masks?",
    "loss_mask": r"(lm|loss|labels?|targets?)_mask",
    "targets": r"(\w+_)?(label|target)s?(_ids)?|y|tgt",
}


class ModuleCallError(InputError):
    """The module raised, or returned nothing that could be its output."""


class ModuleCopier:
    """Makes copies that share one set of weights. Each starts from the module's own state."""

    def __init__(self, module: Module) -> None:
        torch, self.module = get_torch(), module
        parameter_count = sum(x.numel() for x in module.parameters())
        check_available_memory("the module's copy and gradients", 12 * parameter_count)
        clone, memo = self._copy_module({})
        tensors = {key: x for key, x in memo.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
        parameters = {key: x for key, x in tensors.items() if isinstance(x, torch.nn.Parameter)}
        self.weights: dict[int, Tensor] = parameters or tensors  # by the id of the original
        self.names = {id(x): name for name, x in (*clone.named_buffers(), *clone.named_parameters())}
        if not self.weights or any(x.is_meta for x in self.weights.values()):
            raise InputError("module has no weights that hold data: it is empty, or on the meta device")
        self._by_address: dict[int, list[Tensor]] = {}
        for x in self.weights.values():
            self._by_address.setdefault(get_address(x), []).append(x)
        first = next(iter(self.weights.values()))
        self.device, self.dtype = first.device, first.dtype

    def get_name(self, weight: Tensor) -> str:
        """Return the name of one of `weights` in the module's state dict."""
        return str(self.names.get(id(weight), "an unregistered parameter"))

    def find_parameters(self, views: Iterable[Tensor]) -> list[Tensor]:
        """Return those of `weights` that share storage with `views`."""
        addresses = dict.fromkeys(map(get_address, views))
        return [x for address in addresses for x in self._by_address.get(address, [])]

    def create_copy(self, weights: dict[int, Tensor] | None = None) -> Module:
        """Return a new copy in evaluation mode, with the shared weights or with `weights` in their place."""
        module, memo = self._copy_module(dict(weights or self.weights))
        for submodule in filter(is_torch_module, memo.values()):  # `eval` misses those in a plain list
            submodule.training = False
        module.eval()
        return module

    def _copy_module(self, memo: dict[int, Any]) -> tuple[Module, dict[int, Any]]:
        """Return a deep copy of the module, and `memo`, which maps the id of each original to its copy."""
        torch = get_torch()
        for x in iterate_tensors(self.module):
            if not x.is_leaf:  # a result of an earlier call, which deepcopy rejects
                memo[id(x)] = x.detach().clone()
        try:
            module = copy.deepcopy(self.module, memo)
        except Exception as error:  # whatever its attributes raise
            raise InputError(f"module cannot be copied: {summarize_error(error)}") from error
        # A scripted module copies itself, and ignores the memo.
        for original, submodule in zip(self.module.modules(), module.modules(), strict=False):
            for name, x in original.named_parameters(recurse=False):
                if not isinstance(memo.get(id(x)), torch.Tensor):
                    memo[id(x)] = torch.nn.Parameter(x.detach().clone(), x.requires_grad)
                submodule._parameters[name] = memo[id(x)]
        for submodule in list(filter(is_torch_module, memo.values())):
            for namespace in (vars(submodule), *(x for x in vars(submodule).values() if isinstance(x, dict))):
                functions = {key: f for key, f in namespace.items() if isinstance(f, types.FunctionType)}
                namespace.update({key: _rebind_closure(f, memo) for key, f in functions.items()})
        return module, memo


def _rebind_closure(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """Return `function` bound to the copies in `memo`: after deepcopy, a lambda keeps the original `self`."""

    def rebind_cell(cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # it is empty
            return types.CellType(memo.get(id(cell.cell_contents), cell.cell_contents))
        return cell

    closure = tuple(map(rebind_cell, function.__closure__ or ()))
    defaults = tuple(memo.get(id(value), value) for value in function.__defaults__ or ())
    result = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


class Argument(NamedTuple):
    """An argument of `forward`."""

    name: str
    role: str  # a key of ARGUMENT_ROLES, or "" if it is unknown
    is_required: bool


def read_signature(module: Module) -> list[Argument]:
    """Return the named arguments of the `forward` of `module`, after the ids."""
    module = getattr(module, "_orig_mod", module)  # as before torch.compile
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())[1:]
    except ValueError:  # a scripted module has no signature
        return []
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [Argument(each.name, _find_role(each), each.default is each.empty) for each in named]


def _find_role(parameter: inspect.Parameter) -> str:
    """Return the role that the name of `parameter` implies, if its type agrees, or else ""."""
    name = parameter.name.lower()
    role = next((role for role, pattern in ARGUMENT_ROLES.items() if re.fullmatch(pattern, name)), "")
    if isinstance(parameter.default, bool):
        return "use_cache" if role in ("use_cache", "cache") else ""
    annotation = inspect.formatannotation(parameter.annotation)
    if isinstance(parameter.default, int) or re.fullmatch(r"'?(Optional\[)?int(\]| \| None)?'?", annotation):
        return "start" if role in ("start", "positions") else ""
    return role


@dataclass(frozen=True)
class ModuleCaller:
    """Calls a new copy of the module each time, with the ids in `input_layout` and arguments by role."""

    copier: ModuleCopier
    forward: Forward | None
    arguments: Sequence[Argument]  # none if `forward` makes the call
    input_layout: str

    def get_names(self, *roles: str) -> list[str]:
        """Return the names of the arguments that have one of `roles`."""
        return [argument.name for argument in self.arguments if argument.role in roles]

    def trace(
        self, ids: Array, record: bool = False, weights: dict[int, Tensor] | None = None
    ) -> tuple[Trace, Any]:
        """Call the module on `ids` [B, T], and return its trace and result. `record` keeps activations."""
        min_numel = ids.size * min(ids.shape[1], 4) if record else math.inf

        def trace_copy() -> tuple[Trace, Any]:
            module, tensor = self.copier.create_copy(weights), self.to_tensor(ids)
            with trace_ops(module, (weights or self.copier.weights).values(), tensor, min_numel) as trace:
                return trace, self._call_module(module, tensor, ids.shape, {})

        with suppress(ModuleCallError):  # autograd rejects some writes into a preallocated KV cache
            return trace_copy()
        with get_torch().no_grad():
            return trace_copy()

    def infer(self, ids: Array, module: Module | None = None, **values: Any) -> Any:
        """Return the result of `module`, or of a new copy, for `ids` and other argument `values` by role.

        It runs under no_grad and untraced, where torch's layers may be fused.
        """
        module = self.copier.create_copy() if module is None else module
        with get_torch().no_grad(), force_eager():
            return self._call_module(module, self.to_tensor(ids), ids.shape, values)

    def to_tensor(self, ids: Array) -> Tensor:
        """Return `ids` [B, T] as a tensor on the module's device, in `input_layout` ("T" keeps row 0)."""
        ids = {"BT": ids, "T": ids[0], "TB": ids.T}[self.input_layout]
        return get_torch().tensor(np.ascontiguousarray(ids, np.int64), device=self.copier.device)

    def _call_module(
        self, module: Module, ids: Tensor, shape: Sequence[int], values: Mapping[str, Any]
    ) -> Any:
        """Call the custom `forward` if set, or else `module` with `values`. `shape` is the ids' [B, T]."""
        try:
            if self.forward:
                return self.forward(module, ids)
            return module(ids, **self._bind_arguments(shape, values))
        except Exception as error:  # the module's code may raise any type
            description = f"{type(error).__name__}: {summarize_error(error)}".removesuffix(": ")
            raise ModuleCallError(f"with ids of shape {list(ids.shape)} it raised {description}") from error

    def _bind_arguments(self, shape: Sequence[int], values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's keyword arguments: `values`, keyed by role, and defaults for required ones."""
        (batch_size, seq_len), start, keywords = shape, values.get("start", 0), {}
        positions = np.arange(start, start + seq_len)
        neutral = {"start": 0, "positions": get_torch().tensor(positions, device=self.copier.device)}
        neutral["position_ids"] = self.to_tensor(np.tile(positions, (batch_size, 1)))
        for name, role, is_required in self.arguments:
            if role in values and (role not in ("cache", "mask") or name == self.get_names(role)[0]):
                keywords[name] = values[role]
            elif is_required and name == "attention_mask":
                keywords[name] = self.to_tensor(np.ones((batch_size, start + seq_len)))
            elif (is_required and role not in ("", "mask")) or (role == "positions" and "start" in values):
                keywords[name] = neutral.get(role)
        return keywords


class TrialCall(NamedTuple):
    """A successful trial call of the module, with the parameter roles and output that its trace shows."""

    caller: ModuleCaller
    ids: Array  # [1, T]
    trace: Trace
    roles: Roles
    output_name: str  # "logits", or "ln_f" if the module has no head
    output_width: int

    def find_output(self, result: Any, ids: Array) -> Tensor:
        """Return the first tensor in `result` for `ids` that can be the output, as [B, T or 1, width]."""
        (B, T), width = ids.shape, self.output_width
        for x in iterate_tensors(result):
            if x.is_floating_point() and width in x.shape and x.numel() in (B * T * width, B * width):
                x = x if x.shape[-1] == width else x.movedim(x.shape.index(width), -1)
                follows_ids = self.caller.input_layout == "TB" and x.numel() > B * width
                is_time_major = follows_ids or x.shape[:-1] == (T, B)
                return x.reshape(T, B, width).swapaxes(0, 1) if is_time_major else x.reshape(B, -1, width)
        raise ModuleCallError(f"with ids of shape {[B, T]} it returned no tensor of shape {[B, T, width]}")


def find_trial_call(copier: ModuleCopier, forward: Forward | None) -> TrialCall:
    """Try sequence lengths and layouts on the module, and return a trial that succeeds.

    A trial that adds one position embedding per token is preferred. `forward` replaces `module(ids)` if set.
    """
    errors: list[Exception] = []
    trials: list[TrialCall] = []
    arguments = [] if forward else read_signature(copier.module)
    for seq_len in _get_trial_lengths(copier):
        ids = 1 + (np.arange(seq_len)[None] % 3 == 1)
        for layout in INPUT_LAYOUTS[:1] if forward else INPUT_LAYOUTS:
            try:
                trials.append(_run_trial(ModuleCaller(copier, forward, arguments, layout), ids))
            except (ModuleCallError, ArchitectureMismatchError) as error:
                errors.append(error)
                continue
            if _has_one_position_per_token(trials[-1]):
                return trials[-1]
        if batch_first := [trial for trial in trials if trial.caller.input_layout == "BT"]:
            return batch_first[0]
        if mismatches := [error for error in errors if isinstance(error, ArchitectureMismatchError)]:
            raise mismatches[0]
    if trials:
        return trials[0]
    advice = "" if forward else "; if module(ids) is not the call, pass forward=lambda module, ids: ..."
    raise InputError(f"module cannot be run: {errors[0]}{advice}") from errors[0]


def _has_one_position_per_token(trial: TrialCall) -> bool:
    """Return whether each token got one position embedding: a wrong layout may broadcast without error."""
    uses, seq_len = trial.trace.uses, trial.ids.size
    qkv = uses[trial.roles.uses["h.0.attn.c_attn.weight"][0]]
    if qkv.input.numel() > seq_len * qkv.weight[:, 0].numel():
        return False
    wpe_uses = [uses[index] for index in trial.roles.uses.get("wpe.weight", [])]
    positions = (use.input if use.kind == "lookup" else unbroadcast(use.weight)[..., 0] for use in wpe_uses)
    fits_context = all(len(get_embedding_table(use)) >= seq_len for use in wpe_uses)
    return fits_context and any(x.numel() >= seq_len for x in positions)


def _run_trial(caller: ModuleCaller, ids: Array) -> TrialCall:
    """Call the module on `ids`, and infer its parameters' roles and its output from the trace."""
    trace, result = caller.trace(ids)
    if trace.foreign_uses:
        raise InputError(
            f"at {trace.foreign_uses[0]}, the module's copy uses a parameter of the original, as through a "
            "global variable: reach every weight through the module that is passed"
        )
    roles = assign_roles(trace.uses, get_torch().tensor(ids))
    V, C, head = roles.sizes["vocab_size"], roles.sizes["n_embd"], roles.linears.get("lm_head")
    sizes = [size for x in iterate_tensors(result) if x.is_floating_point() for size in x.shape]
    unpadded = [size for size in sizes if head and C < size < head.out_features <= size + 1024]
    widths = [head.out_features, *unpadded] if head else [V, C]
    width = next((width for width in widths if width in sizes), widths[0])
    has_logits = head or width == V
    roles.sizes["vocab_size"] = min(V, width) if has_logits else V
    trial = TrialCall(caller, ids, trace, roles, "logits" if has_logits else "ln_f", width)
    trial.find_output(result, ids)
    return trial


def _get_trial_lengths(copier: ModuleCopier) -> list[int]:
    """Return sequence lengths to try: TRIAL_LENGTHS, then the axis sizes of the weights and buffers.

    On a GPU, return only those that fit every embedding.
    """
    tensors = [*copier.weights.values(), *copier.module.buffers()]
    dimensions = sorted({size for x in tensors for size in x.shape if 1 < size <= 1024})
    embeddings = [each for each in copier.module.modules() if isinstance(each, get_torch().nn.Embedding)]
    max_length = min((each.num_embeddings for each in embeddings if not each.weight.is_cpu), default=1024)
    return [length for length in dict.fromkeys([*TRIAL_LENGTHS, *dimensions]) if length <= max(max_length, 2)]
