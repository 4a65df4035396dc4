"""The result of checking a port (a GPT-2 implementation) against the reference model, as data and as text.

A dump holds the port's tensors, and a node is a named tensor of the reference. A fault is a tensor whose
error exceeds its tolerance, and a finding groups the faults with one cause. A hypothesis is a tuple of known
bugs that together explain a finding.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.adamw import KIT_HYPERPARAMETERS
from npgpt2.crosscheck.align.alignment import explain_inconclusive, find_unmatched
from npgpt2.crosscheck.compare import Comparison, compare_tensors, get_mismatches
from npgpt2.crosscheck.diagnose import CheckResult
from npgpt2.crosscheck.explain import Finding
from npgpt2.crosscheck.graph import Phase, has_embedding_gradient
from npgpt2.crosscheck.reference import Interpreter
from npgpt2.crosscheck.tolerance import BFLOAT16, FLOAT16, FLOAT32, Precision

TRAINING_GROUPS = {Phase.BACKWARD: "gradients", Phase.OPTIMIZER: "optimizer tensors"}
NO_DIAGNOSIS = "No known bug explains it."
FEATURES = ("kv_cache", "attention_mask", "loss", "gradients", "dropout", "sampling")


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check` or `check_module`: true if the port passed.

    `repr` gives the verdict, and `str` adds a table and the notes.
    """

    rows: list[Comparison]  # one for each tensor that was compared, in execution order
    precision: str
    findings: list[Finding]
    notes: list[str]  # what was covered, what was equivalent, and what cannot be ruled out
    unplaced: list[str] = field(default_factory=list)  # the port's names for tensors that matched no node
    undecided: str | None = None  # why it did not pass, although nothing mismatched
    kl_divergence: float | None = None  # of the port's predictions from the model's, in nats per token
    top1_agreement: float | None = None  # the fraction of positions with the same most likely token
    untested: list[str] = field(default_factory=lambda: list(FEATURES))  # what the verdict does not cover
    _groups: dict[str, str] = field(default_factory=dict)  # the line of the table for each row

    def __bool__(self) -> bool:
        return self.passed

    @property
    def passed(self) -> bool:
        """Whether there is no fault, and no unmatched tensor could be a result such as logits or a loss."""
        return self.first_fault is None and self.undecided is None

    @property
    def faults(self) -> list[str]:
        """The names of the mismatched tensors, in execution order."""
        return [row.name for row in self.rows if not row.passed]

    @property
    def first_fault(self) -> str | None:
        """The name of the first mismatched tensor, if any."""
        return next(iter(self.faults), None)

    @property
    def placed(self) -> dict[str, str]:
        """The port's name for each node that was compared."""
        return {row.name: row.port_name for row in self.rows}

    @property
    def mistakes(self) -> list[str]:
        """The short names of the known bugs that explain a mismatch."""
        return list(dict.fromkeys(bug.name for finding in self.findings for bug in finding.bugs))

    @property
    def diagnosis(self) -> str | None:
        """Each named bug with its fix; None if no known bug explains a mismatch."""
        messages = (describe_hypotheses(finding.hypotheses) for finding in self.findings)
        return " ".join(dict.fromkeys(filter(None, messages))) or None

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON-compatible data."""
        fields = ["passed", "first_fault", "diagnosis", "mistakes", "precision", "notes", "unplaced"]
        fields += ["undecided", "kl_divergence", "top1_agreement", "untested"]
        return {name: getattr(self, name) for name in fields} | {"rows": list(map(asdict, self.rows))}

    def __repr__(self) -> str:
        verdict, *details = self._format_verdict()
        untested = f" Not tested: {', '.join(self.untested)}." if self.untested else ""
        return "\n".join([verdict + untested, *map(wrap_line, details)])

    def __str__(self) -> str:
        remarks = [*self._format_divergence(), *([] if self.passed else self._format_unmatched())]
        return "\n".join([*self._format_table(), "", repr(self), *map(wrap_line, remarks + self.notes)])

    def _format_table(self) -> list[str]:
        """Return a line for each op: its first mismatched layer, or else the one nearest its tolerance."""
        groups: dict[str, list[Comparison]] = {}
        for row in self.rows:
            groups.setdefault(self._groups.get(row.name, row.name), []).append(row)
        cells = []
        for group, rows in groups.items():
            failed = [row for row in rows if not row.passed]
            row = failed[0] if failed else max(rows, key=lambda row: row.error / row.tolerance)
            unit = group if group in TRAINING_GROUPS.values() else "layers"
            count = f" in {len(failed) or len(rows)} of {len(rows)} {unit}" if len(rows) > 1 else ""
            status = ("FAULT" if failed else "ok") + count
            port_name = _escape_name(row.port_name) if row.port_name != row.name else ""
            cells.append((row.name, f"{row.error:.1e}", f"{row.tolerance:.1e}", status, port_name))
        has_port_names = any(line[-1] for line in cells)
        cells.insert(0, ("tensor", "error", "tolerance", "", "in the port" if has_port_names else ""))
        name_width, status_width = (max(len(line[column]) for line in cells) for column in (0, 3))
        template = f"{{:<{max(name_width, 18)}}}{{:>9}}{{:>11}}  {{:<{status_width}}}  {{}}"
        return [template.format(*line).rstrip() for line in cells]

    def _format_verdict(self) -> list[str]:
        if self.passed:
            return [f"PASS: every error is within {self.precision} rounding.", *self._format_unmatched()]
        if not self.faults:
            return ["UNDECIDED: no fault was found.", str(self.undecided)]
        rows = {row.name: row for row in self.rows}
        lines = [f"FAIL at {self.precision}. The first fault is {self.first_fault}."]
        for finding in self.findings:
            row, count = rows[finding.names[0]], len(finding.names) - 1
            port_name = (
                f", which is the port's {_escape_name(row.port_name)}" if row.port_name != row.name else ""
            )
            location = "" if finding.hypotheses else f" ({row.where})"
            later = f", and {count} later value{'s' * (count > 1)}" if count else ""
            cause = describe_hypotheses(finding.hypotheses) or NO_DIAGNOSIS
            lines.append(f"- {row.name}{port_name}{location}{later}. {cause}")
        return lines

    def _format_divergence(self) -> Iterator[str]:
        """Yield any KL divergence and the top-1 agreement, if the port has faults or low precision."""
        is_inexact = self.faults or self.precision != "float32"
        if is_inexact and self.kl_divergence is not None and self.kl_divergence >= 1e-10:
            yield (
                f"End to end, the port's KL divergence from the model is {self.kl_divergence:.2g} nats per "
                f"token, and its most likely token agrees at {self.top1_agreement:.0%} of positions."
            )

    def _format_unmatched(self) -> Iterator[str]:
        if self.unplaced:
            names = ", ".join(map(_escape_name, self.unplaced[:5]))
            rest = f", and {len(self.unplaced) - 5} more" if len(self.unplaced) > 5 else ""
            yield f"Not matched, and so not compared: {names}{rest}."


@np.errstate(all="ignore")
def build_report(
    result: CheckResult, declared_precision: Precision | None, notes: Iterable[str] = ()
) -> Report:
    """Return the report on `result`, with `notes` before its own. It holds no tensors, and can be pickled."""
    alignment, unmatched = result.alignment, find_unmatched(result.alignment)
    labels = {name: alignment.get_label(index) for name, index in alignment.to_indices().items()}
    findings = [finding.drop_rewrites() for finding in result.findings]
    return Report(
        [replace(comparison, port_name=labels[name]) for name, comparison in result.comparisons.items()],
        result.variant.precision.name,
        findings,
        [*notes, *_list_notes(result, declared_precision)],
        list(map(alignment.get_label, unmatched)),
        None if findings else explain_inconclusive(alignment, unmatched),
        *_measure_divergence(result),
        _list_untested(result),
        _group_rows(result),
    )


def describe_hypotheses(hypotheses: Sequence[Sequence[Any]]) -> str | None:
    """Return the messages of the bugs in `hypotheses`, which are alternatives, or None if there are none."""
    texts = [" ".join(bug.message for bug in hypothesis) for hypothesis in hypotheses]
    if len(texts) > 1:
        return "Any one of these fits: " + " ".join(f"({i}) {text}" for i, text in enumerate(texts, 1))
    return texts[0] if texts else None


def wrap_line(line: str) -> str:
    """Return `line` wrapped at 100 columns, with a hanging indent."""
    return textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False)


def _escape_name(name: str) -> str:
    """Return the first 80 characters of `name`, with unprintable ones escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name[:80])


def _list_untested(result: CheckResult) -> list[str]:
    """Return the FEATURES that `result` leaves untested. A dump can test only the loss and gradients."""
    nodes = [result.dump.graph[name] for name in result.comparisons]
    tested = {"loss" if node.is_loss else "gradients" for node in nodes if node.phase != Phase.FORWARD}
    return [feature for feature in FEATURES if feature not in tested]


def _group_rows(result: CheckResult) -> dict[str, str]:
    """Map each compared tensor's name to its group: an op, a finding or a phase. Each is a table line."""
    graph = result.dump.graph
    own_lines = {graph[finding.names[0]].local_name for finding in result.findings} - {"step", "step.grad"}
    return {
        node.name: node.local_name
        if node.local_name in (*own_lines, "loss")
        else TRAINING_GROUPS.get(node.phase, node.local_name)
        for node in map(graph.__getitem__, result.comparisons)
    }


def _measure_divergence(result: CheckResult) -> tuple[float | None, float | None]:
    """Return the mean KL divergence of the port's predictions from the model's, and the top-1 agreement."""
    dump, variant = result.dump, result.model
    if "logits" not in dump.tensors:
        return None, None
    actual = dump.tensors["logits"]
    [(_, expected)] = Interpreter(variant, dump.with_tensors({"logits": actual}), np.float32).run(["logits"])
    expected, actual = (x.reshape(-1, x.shape[-1])[:, : variant.n_tokens] for x in (expected, actual))
    pairs = zip(map(_log_softmax, expected), map(_log_softmax, actual), strict=True)
    divergences = [np.exp(log_p) @ (log_p - log_q) for log_p, log_q in pairs]
    agrees = (expected.argmax(axis=-1) == actual.argmax(axis=-1)) & ~np.isnan(divergences)
    return float(np.maximum(np.mean(divergences), 0)), float(agrees.mean())


def _log_softmax(x: Array) -> Array:
    shifted = x.astype(np.float64) - float(x.max())
    return shifted - np.log(np.exp(shifted).sum())


def _list_notes(result: CheckResult, declared_precision: Precision | None) -> Iterator[str]:
    """Yield the notes on `result`. `declared_precision` is None if the precision was inferred."""
    dump, precision = result.dump, result.variant.precision
    if equivalences := dict.fromkeys(filter(None, _list_equivalences(result))):
        yield f"Equivalent to GPT-2: {'; '.join(equivalences)}."
    if precision != FLOAT32 and not declared_precision and all(x.itemsize > 2 for x in dump.tensors.values()):
        yield f"The matmul outputs are all {precision.name} numbers; pass a precision to override that."
    if dump.has_last_logits_only:
        yield f"The logits were read as those of the last {dump.seq_len - dump.logits_start} position(s)."
    if dump.get_names(Phase.OPTIMIZER) and dump.hyperparameters is KIT_HYPERPARAMETERS:
        yield "Steps were checked with the kit's hyperparameters. For others, add a tensor named adamw."
    if dump.ids.size > 2 and np.all(dump.ids == dump.targets):
        yield "The targets equal the ids. Unlike transformers' labels, they are not shifted here."
    yield from _list_debugging_hints(result) if result.findings else _describe_coverage(result)


def _list_equivalences(result: CheckResult) -> Iterator[str]:
    """Yield a description of each difference between the port and GPT-2 that is not a bug."""
    dump = result.dump
    if dump.vocab_padding:
        yield f"{dump.vocab_padding} padding columns of the logits"
    scores = next((x for name, x in dump.tensors.items() if re.fullmatch(r"h\..*scores", name)), None)
    if scores is not None and (scores[..., 0, 1:] != -np.inf).any():
        yield "masked scores that are not minus infinity, as long as they get no attention"
    yield from result.equivalences
    yield from (comparison.note for comparison in result.comparisons.values())


def _list_debugging_hints(result: CheckResult) -> Iterator[str]:
    dump = result.dump
    if result.unexplained:
        name = result.unexplained[0].names[0]
        suspects, phase = result.find_suspects(name), dump.graph[name].phase
        if dump.graph[suspects[0]].phase < phase or (phase == Phase.OPTIMIZER and len(suspects) > 1):
            yield f"The fault in {name} may come from an earlier pass: dump the logits and the gradients too."
        elif len(suspects) > 1:
            yield f"The fault in {name} arose between {suspects[0]} and there: more tensors would narrow it."
        if precision := _find_passing_precision(result):
            yield (
                f"The errors are within {precision.name} rounding, but so are those of a mistyped constant. "
                f"Only if the port is inexact on purpose, check with precision {precision.name}."
            )
        if result.is_search_incomplete:
            yield "Some bugs were not tried, to save time: dump fewer tokens or more tensors, or use the kit."
    if count := len(dump.tensors) - len(result.comparisons):
        yield f"{count} later tensors were not compared, since an earlier pass is wrong: fix that first."


def _find_passing_precision(result: CheckResult) -> Precision | None:
    """Return the first of float16 and bfloat16 whose rounding would explain every fault, or None.

    It is None for a fault of the optimizer, and for any error above 0.1.
    """
    mismatches = get_mismatches(result.comparisons)
    if result.dump.graph[mismatches[0]].phase == Phase.OPTIMIZER:  # which is float32 at any precision
        return None
    if max(result.comparisons[name].error for name in mismatches) > 0.1:
        return None
    for half in (FLOAT16, BFLOAT16):
        variant = replace(result.variant, precision=half)
        is_coarser = half.storage_error > result.variant.precision.storage_error
        if is_coarser and not get_mismatches(compare_tensors(variant, result.dump, mismatches)):
            return half
    return None


def _describe_coverage(result: CheckResult) -> Iterator[str]:
    """Yield notes on how many tensors were compared, and on the bugs that they cannot rule out."""
    dump, params = result.dump, result.variant.params
    compared, (batch_size, seq_len) = dump.get_names(Phase.FORWARD), dump.ids.shape
    total = sum(node.phase == Phase.FORWARD for node in dump.graph.values())
    counts = [f"{len(compared)} of {total} activations"]
    for phase, unit in ((Phase.BACKWARD, "losses and gradients"), (Phase.OPTIMIZER, "optimizer tensors")):
        if names := dump.get_names(phase):
            counts.append(f"{len(names)} {unit}")
    yield f"Compared {', '.join(counts)}, on {batch_size} sequence(s) of {seq_len} token(s)."

    gaps = list(result.undetectable_bugs)
    if compared == list(dump.tensors) and compared[-1] != "logits":
        gaps.append(f"anything after {compared[-1]}")
    if any(name.startswith("grad.") for name in dump.tensors) and not has_embedding_gradient(dump.tensors):
        gaps.append("anything in the backward pass after the dumped gradients")
    if seq_len == 1:
        gaps.append("any bug in the mask or the positions, which one token cannot show")
    if all((params[name] == 1).all() for name in params if "ln_" in name and name.endswith(".weight")):
        gaps.append("a dropped LayerNorm weight, since every one of this model's is 1 (the kit's are not)")
    biases = [params[name] for name in params if name.endswith(".bias")]
    if biases and not any(bias.any() for bias in biases):
        gaps.append("a dropped bias, since every one of this model's is 0")
    loosest = max(result.comparisons.values(), key=lambda comparison: comparison.tolerance)
    if loosest.tolerance > 1e-3:
        gaps.append(f"errors of up to {loosest.tolerance:.1%} in {loosest.name}")
    if gaps:
        yield f"This dump and precision cannot rule out: {'; '.join(gaps)}."
