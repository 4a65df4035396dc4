"""`check_module`: run a copy of a torch module with test weights, and compare it with the reference GPT-2.

A trace records one call's activations and parameter uses (ops that apply a parameter to an activation).
The trial is the call from which the module's structure was inferred. A `DumpTensor` is a tensor to compare.
A finding is a group of mismatched tensors with one cause; it is unexplained if no known bug accounts for it.
A feature is an optional capability of the module: a KV cache, an attention mask or a loss.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from npgpt2.config import Config
from npgpt2.core import Array
from npgpt2.crosscheck.bugs.padding import SEQ_LEN
from npgpt2.crosscheck.bugs.residual import DROPOUT
from npgpt2.crosscheck.check import check_tensors
from npgpt2.crosscheck.diagnose import CheckResult
from npgpt2.crosscheck.dump import DumpTensor
from npgpt2.crosscheck.explain import Finding
from npgpt2.crosscheck.formats import summarize_error, to_numpy
from npgpt2.crosscheck.graph import Phase, get_gradient_name
from npgpt2.crosscheck.inputs import MAX_TOKENS
from npgpt2.crosscheck.kit import sample_batch
from npgpt2.crosscheck.reference import create_dump
from npgpt2.crosscheck.report import Report, build_report
from npgpt2.crosscheck.rewrites import Bug
from npgpt2.crosscheck.tolerance import TF32, Precision, parse_precision
from npgpt2.crosscheck.torch import Module, Tensor, calling, get_torch, is_torch_module
from npgpt2.crosscheck.torch.attention_mask import check_attention_mask
from npgpt2.crosscheck.torch.calling import Forward, ModuleCallError, ModuleCopier
from npgpt2.crosscheck.torch.features import FeatureResult, FeatureTester, UnknownConventionError
from npgpt2.crosscheck.torch.kv_cache import CACHE_ROLES, check_kv_cache, has_cache_attribute
from npgpt2.crosscheck.torch.loss import check_loss
from npgpt2.crosscheck.torch.prepare import PreparedModule, find_skipped_parts, lint_layout, prepare_module
from npgpt2.crosscheck.torch.roles import ArchitectureMismatchError, find_repeats
from npgpt2.crosscheck.torch.tracing import ParameterUse, Trace
from npgpt2.errors import InputError, ResourceError
from npgpt2.validation import find_closest_name

MIN_TORCH_VERSION = "2.3"
MAX_SEARCH_COST = 1e12  # multiplications; the search is short where every activation is recorded
MAX_LONG_SEQUENCE_COST = 1e10  # multiplications, of the longest sequence that is compared
MISSING_WPE = (
    "No learned position embedding is used: GPT-2 adds wpe[position] to wte[id], and has no rotary encoding."
)
LINEAR_INPUTS = {"attn.c_attn": "ln_1", "attn.c_proj": "attn.z", "mlp.c_fc": "ln_2", "mlp.c_proj": "mlp.post"}
FEATURE_CHECKS = {  # feature -> (its check, the kinds of forward argument that show it is supported)
    "kv_cache": (check_kv_cache, CACHE_ROLES),
    "attention_mask": (check_attention_mask, ["mask"]),
    "loss": (check_loss, ["targets"]),
}


@np.errstate(all="ignore")
def check_module(
    module: Module,
    config: Mapping[str, Any] | None = None,
    forward: Forward | None = None,
    precision: str | None = None,
) -> Report:
    """Check the torch `module` as a GPT-2, forward and backward, and return a report.

    `module` is not modified, and its weights do not matter: a copy gets weights that expose every known bug.
    `config` declares intended differences from GPT-2, such as {"activation_function": "gelu"}. `forward` is
    a function (module, ids) -> output, for a module that is not called as `module(ids)`. `precision` is
    "float32", "tf32", "float16" or "bfloat16"; by default it is inferred.
    """
    torch, declared_precision = get_torch(), parse_precision(precision)
    _validate_arguments(module, config, forward)
    with torch.inference_mode(False), torch.enable_grad():
        copier = ModuleCopier(module)
        is_cuda_float32 = copier.device.type == "cuda" and copier.dtype == torch.float32
        if is_cuda_float32 and torch.backends.cuda.matmul.allow_tf32:
            declared_precision = declared_precision or TF32
        try:
            prepared = prepare_module(calling.find_trial_call(copier, forward), config or {})
        except ArchitectureMismatchError as error:
            return _report_architecture_mismatch(copier, error)
        return _ModuleCheck(prepared, config or {}, declared_precision).run()


def _validate_arguments(module: Any, config: Any, forward: Any) -> None:
    if not is_torch_module(module):
        raise InputError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    if (version := get_torch().__version__) < MIN_TORCH_VERSION:  # torch's string compares as a version
        raise ResourceError(f"check_module needs torch {MIN_TORCH_VERSION} or later, got {version}")
    if not isinstance(config, Mapping | None):
        raise InputError(f'config must be a dict, such as {{"n_head": 4}}, got {type(config).__name__}')
    fields = [each.name for each in dataclasses.fields(Config)]
    for name in (config or {}).keys() - fields:
        nearest = find_closest_name(str(name), fields)
        raise InputError(f"config has no option {name!r:.40}; the nearest is {nearest!r}")
    if forward is not None and not callable(forward):
        raise InputError(f"forward must be a function of (module, ids), got {type(forward).__name__}")


def _report_architecture_mismatch(copier: ModuleCopier, error: ArchitectureMismatchError) -> Report:
    sources = (source for use in error.uses if use.kind == "matmul" for source in use.sources)
    matrices = list(map(copier.get_name, copier.find_parameters(sources)))
    note = f"A block has four matrices. The module starts with {', '.join(matrices[:8])}."
    result = FeatureResult.from_bug(Bug("not GPT-2's shape", "", error.message), note)
    return _add_result(Report([], "float32", [], []), error.name, result, error.label)


def _add_result(report: Report, name: str, result: FeatureResult, label: str = "") -> Report:
    """Return `report` with a row `name` for `result`, its note, and a finding if it failed."""
    finding = Finding([name], list(result.hypotheses)).drop_rewrites()
    return replace(
        report,
        rows=[*report.rows, replace(result.comparison, name=name, port_name=label or name)],
        findings=report.findings + ([] if result.comparison.passed else [finding]),
        notes=[*report.notes, *filter(None, [result.note])],
        untested=[feature for feature in report.untested if feature != name],
    )


@dataclass(frozen=True)
class _ModuleCheck:
    """Runs the calls of one `check_module`, and collects their notes and exceptions."""

    module: PreparedModule
    overrides: Mapping[str, Any]
    precision: Precision | None
    notes: list[str] = field(default_factory=list)
    exceptions: dict[str, Bug] = field(default_factory=dict)  # the first that "forward" and "backward" raised

    def run(self) -> Report:
        """Check a training batch of two sequences and, if that passes, inference at several lengths."""
        module, config = self.module, self.module.variant.config
        ids, targets = sample_batch(np.random.default_rng(1), config.vocab_size, (2, module.trial.ids.size))
        if module.trial.caller.input_layout == "T":
            ids, targets = ids[1:], targets[1:]
        try:
            result = self._check_traced(ids, targets)
        except ModuleCallError as error:
            if isinstance(error.__cause__, AssertionError | NotImplementedError):  # a deliberate limit
                self.notes.append(f"It rejects a batch: {str(error).rstrip('. ')}.")
            else:
                self._record_exception("forward", str(error))
            result = self._check_traced(ids := ids[-1:], targets[-1:])
        if result.unexplained and result.unexplained[0].names[0] == module.trial.output_name and len(ids) > 1:
            with suppress(ModuleCallError):  # a bug may differ between sequences, as their padding does
                single = self._check_traced(ids[:1], None)
                result = single if single.findings and not single.unexplained else result
        try:
            result = self._check_lengths(ids, result)
        except ModuleCallError as error:
            self._record_exception("forward", str(error))
        if not result.unexplained:  # or the layout may have been inferred wrongly
            self.notes.extend(lint_layout(module.weights, module.heads))
        counts, seq_len = _count_block_tokens(module), module.trial.ids.size
        if result.findings and len(counts) > 1 and sum(counts) > seq_len:
            note = f"Its blocks ran on {sum(counts)} tokens for {seq_len} ids"
            self.notes.append(f"{note}: with a KV cache, pass only the new tokens.")
        defects = [*self.exceptions.values(), *find_skipped_parts(module, self.overrides)]
        if result.findings:  # they are more specific, and usually the cause of the defects
            self.notes.extend(defect.message for defect in defects)
        report = build_report(result, self.precision, [*module.notes, *self.notes])
        # The unmatched tensors are intermediates: the output is always compared.
        report = replace(report, unplaced=[], undecided=None)
        for defect in [] if result.findings else defects:
            report = _add_result(report, defect.sites, FeatureResult.from_bug(defect))
        if self._uses_kv_cache:
            report.untested.remove("kv_cache")
        tester = FeatureTester(module.trial, result.model, self._max_length)
        return self._check_features(report, tester) if report else report

    def _check_features(self, report: Report, tester: FeatureTester) -> Report:
        """Return `report` with the results for the features that the module supports."""
        for feature, (check, roles) in FEATURE_CHECKS.items():
            has_state = feature == "kv_cache" and has_cache_attribute(tester.trial.caller)
            if (has_state or tester.trial.caller.get_names(*roles)) and tester.max_length >= SEQ_LEN:
                try:
                    report = _add_result(report, feature, check(tester))
                except (UnknownConventionError, ModuleCallError) as error:
                    note = f"{feature} was not tested: {str(error).rstrip('. ')}."
                    report = replace(report, notes=[*report.notes, note])
        return report

    @property
    def _uses_kv_cache(self) -> bool:
        """Whether the module decodes in an internal loop that passes each token through the blocks once."""
        counts = _count_block_tokens(self.module)
        return len(counts) > 1 and sum(counts) == self.module.trial.ids.size

    @property
    def _max_length(self) -> int:
        """The length of the longest sequence that is compared."""
        variant = self.module.variant
        affordable = int(MAX_LONG_SEQUENCE_COST) // sum(x.size for x in variant.params.values())
        return min(variant.config.n_positions, 1024, max(64, affordable))

    def _record_exception(self, location: str, description: str) -> None:
        message = f"The {location} pass fails: {description.rstrip('. ')}."
        self.exceptions.setdefault(location, Bug("exception", location, message))

    def _check_traced(self, ids: Array, targets: Array | None) -> CheckResult:
        """Trace a call on `ids`, and check its activations and, with `targets`, the parameter gradients."""
        trial, variant = self.module.trial, self.module.variant
        trace, returned = trial.caller.trace(ids, record=True)
        output = trial.find_output(returned, ids)
        indexed = sorted(_collect_activations(self.module, trace, ids), key=lambda pair: pair[0])
        last = DumpTensor(trial.output_name, to_numpy("the output", output), label="output")
        trace_indices, tensors = zip(*indexed, (len(trace.activations), last), strict=True)
        gradients = []
        if targets is not None:  # only where the module returns logits
            targets = np.where(np.arange(ids.shape[1]) >= ids.shape[1] - output.shape[1], targets, -100)
            gradients = self._run_backward(output, targets[:, -output.shape[1] :])
        inputs = create_dump(variant, ids, targets if gradients else None)
        result = check_tensors(variant, inputs, [*tensors, *gradients], self.precision, MAX_SEARCH_COST)
        if "wpe.weight" not in trial.roles.uses and result.findings and not result.findings[0].hypotheses:
            result.findings[0].hypotheses.append((Bug("wpe missing", "", MISSING_WPE),))
        _attribute_to_dropout(result, trace_indices, trace.dropout_indices)
        return result

    def _run_backward(self, output: Tensor, targets: Array) -> list[DumpTensor]:
        """Backpropagate the mean cross-entropy, and return the gradients if they can be compared."""
        torch, has_head = get_torch(), self.module.trial.output_name == "logits"
        if not output.requires_grad:
            return self._skip_gradients("it runs only without them, or detaches its output")
        logits = output[..., : self.module.variant.config.vocab_size].flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = torch.tensor(targets.ravel(), device=output.device)
        try:
            (torch.nn.functional.cross_entropy(logits, labels) if has_head else output.sum()).backward()
        except Exception as error:  # the module's code may raise any exception type
            description = f"it raised {type(error).__name__}: {summarize_error(error)}"
            if self._uses_kv_cache:  # which is for inference, and may be overwritten in place
                return self._skip_gradients(f"through the KV cache, {description.rstrip('. ')}")
            self._record_exception("backward", description)
            return []
        if not has_head:
            return self._skip_gradients("it has no head")
        if output.dtype == torch.float16:
            return self._skip_gradients("they would overflow or vanish in float16")
        return list(_collect_gradients(self.module))

    def _skip_gradients(self, reason: str) -> list[DumpTensor]:
        self.notes.append(f"Its gradients were not checked: {reason}.")
        return []

    def _check_lengths(self, ids: Array, result: CheckResult) -> CheckResult:
        """Check inference on `ids` and at other sequence lengths, unless `result` already has findings.

        Return the first result with findings, or else `result`.
        """
        trial, variant = self.module.trial, self.module.variant
        context, longest = min(variant.config.n_positions, MAX_TOKENS), self._max_length
        lengths = sorted({min(calling.TRIAL_LENGTHS[0], context), longest} - {ids.shape[1]})
        for other_ids in (ids, ids[-1:, :1], *(np.resize(ids, (1, length)) for length in lengths)):
            result = result if result.findings else self._check_inference(other_ids, result)
        if not result.findings and context > longest:
            other_ids = np.resize(ids, (1, context))
            trial.find_output(trial.caller.infer(other_ids), other_ids)
            self.notes.append(f"It runs on {context} tokens. To save time, up to {longest} were compared.")
        return result

    def _check_inference(self, ids: Array, passed: CheckResult) -> CheckResult:
        """Check the output for `ids` under no_grad. Return `passed` if it matches, or else a new result."""
        trial, variant = self.module.trial, passed.model
        tester = FeatureTester(trial, variant, self._max_length)
        if tester.compare(observation := tester.infer(ids)).passed:
            return passed
        if (traced := self._check_traced(ids, None)).findings:
            self.notes.append(f"It is correct on {trial.ids.size} tokens, and wrong on {ids.size}.")
            return traced
        self.notes.append(
            "It is correct with gradients enabled, and wrong under torch.no_grad(). torch's own layers then "
            "take a fused path: torch.backends.mha.set_fastpath_enabled(False) turns that off."
        )
        name, output = trial.output_name, observation.output[:, observation.is_observed[0]]
        tensors = [DumpTensor(name, output, label="output")]
        return check_tensors(variant, create_dump(variant, ids), tensors, variant.precision)


def _attribute_to_dropout(
    result: CheckResult, trace_indices: Sequence[int], dropout_indices: list[int]
) -> None:
    """Add dropout, in place, as the cause of each unexplained finding in `result` that a random op precedes.

    The op must have run between the mismatched tensor's inputs and the tensor itself. `trace_indices` (one
    per tensor) and `dropout_indices` (one per random op) are indices into the traced activations.
    """
    dump, matches = result.dump, result.alignment.to_indices()
    indices = {name: trace_indices[matches[name]] for name in dump.get_names(Phase.FORWARD)}
    for finding in result.unexplained:
        name = finding.names[0]
        if dump.graph[name].phase == Phase.FORWARD:
            sources = (source for source in indices if dump.is_recomputed_from(name, source))
            start = max((indices[source] for source in sources), default=0)
            if any(start <= index <= indices[name] for index in dropout_indices):
                finding.hypotheses.append((DROPOUT,))


def _collect_activations(
    module: PreparedModule, trace: Trace, ids: Array
) -> Iterator[tuple[int, DumpTensor]]:
    """Yield the activations to compare from the `trace` of `ids`, as (index in `trace.activations`, tensor).

    The inputs of linear layers are named as in the reference, and all others have an empty name.
    """
    linears, config = module.trial.roles.linears, module.variant.config
    has_trial_order = [use.kind for use in trace.uses] == [use.kind for use in module.trial.trace.uses]
    has_ordered_heads = np.array_equal(module.heads.output_columns, np.arange(config.n_embd))
    for linear_name, linear in linears.items() if has_trial_order else ():
        *block, local_name = linear_name.split(".", 2)
        name = ".".join([*block, LINEAR_INPUTS[local_name]]) if block else "ln_f"
        uses, width = find_repeats(trace.uses, linear.uses[0]), linear.in_features
        is_whole = sum(use.input.numel() for use in uses) == ids.size * width
        is_ordered = has_ordered_heads or local_name != "attn.c_proj"
        if is_whole and is_ordered and all(width in use.input.shape for use in uses):
            chunks = [_unflatten_input(use, trace, len(ids), width) for use in uses]
            if len(chunks) == 1 or all(x.ndim == 3 and len(x) == len(ids) for x in chunks):
                x = get_torch().cat(chunks, dim=1) if len(chunks) > 1 else chunks[0]
                yield uses[0].activation_count, DumpTensor(name, to_numpy(name, x), label=uses[0].input_label)
    if len(_count_block_tokens(module)) == 1:  # or each activation belongs to one of several calls
        for index, (label, x) in enumerate(trace.activations):
            yield index, DumpTensor("", to_numpy(label, x), label=label)


def _count_block_tokens(module: PreparedModule) -> list[int]:
    """Return the number of tokens in each run of the blocks during the trial: a decode loop makes several."""
    linear = module.trial.roles.linears["h.0.mlp.c_fc"]
    uses = find_repeats(module.trial.trace.uses, linear.uses[0])
    return [use.input.numel() // linear.in_features for use in uses]


def _unflatten_input(use: ParameterUse, trace: Trace, batch_size: int, width: int) -> Tensor:
    """Return `use.input` with separate batch and token axes, or unchanged if they cannot be recovered."""
    x, shape = use.input, (batch_size, use.input.numel() // (batch_size * width))
    if 1 in shape and x.shape[-1] == width:
        return x.reshape(*shape, width)
    recent = (y for _, y in reversed(trace.activations[: use.activation_count][-8:]))
    unflattened = (y for y in recent if y.shape[:2] in (shape, shape[::-1]) and y.dtype == x.dtype)
    return next((y for y in unflattened if y.flatten().equal(x.flatten())), x)


def _collect_gradients(module: PreparedModule) -> Iterator[DumpTensor]:
    """Yield the `.grad` of each parameter that the module uses without arithmetic on it, in GPT-2's layout.

    The layout is converted by tracing a call in which each weight is replaced by its gradient.
    """
    torch, weights = get_torch(), module.weights
    gradients = {
        key: torch.nn.Parameter(torch.zeros_like(x) if x.grad is None else x.grad)
        for key, x in weights.copier.weights.items()
    }
    trace, _ = module.trial.caller.trace(module.trial.ids, weights=gradients)
    names = list(filter(weights.is_plain_copy, weights.list_independent_names()))
    arrays = weights.read(names, trace.uses, module.variant.config, module.heads)
    for name, (reference_name, x) in zip(names, arrays.items(), strict=True):
        label = f"gradient of {' and '.join(weights.get_module_names(name)[:3])}"
        yield DumpTensor(get_gradient_name(reference_name), x, label=label)
