"""`check_function`: run a port on probe checkpoints, and diagnose it from its logits.

A port is the GPT-2 implementation under test. A probe is a generated checkpoint with input ids: a whole probe
enables all weights, and a partial probe disables most of them to isolate one part of the model. An
observation holds the port's logits for a probe, and the reference model that they are compared with.
"""

import fnmatch
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from npgpt2.checkpoint import llmc
from npgpt2.checkpoint.config import ConfigLike, read_config
from npgpt2.config import PRESETS
from npgpt2.core import Array, Params
from npgpt2.core.params import get_param_shapes
from npgpt2.crosscheck.bugs.residual import DROPOUT
from npgpt2.crosscheck.bugs.uninitialized import UNTIED_HEAD
from npgpt2.crosscheck.check import check_tensors
from npgpt2.crosscheck.compare import Comparison
from npgpt2.crosscheck.dump import DumpTensor
from npgpt2.crosscheck.explain import Finding
from npgpt2.crosscheck.probes import checkpoints
from npgpt2.crosscheck.probes.checkpoints import Probe
from npgpt2.crosscheck.probes.isolate import Isolator, Observation
from npgpt2.crosscheck.probes.output import Resolution, read_logits
from npgpt2.crosscheck.report import Report
from npgpt2.crosscheck.rewrites import Bug, edit_before_dump
from npgpt2.crosscheck.search import MAX_TOTAL_COST, Budget
from npgpt2.crosscheck.tolerance import Precision, parse_precision
from npgpt2.errors import InputError, collapse_whitespace
from npgpt2.runtime.devices import use_device
from npgpt2.runtime.memory import check_available_memory

MAX_EVALUATIONS = 6000  # of hypotheses, in a whole diagnosis
MAX_TESTED_MATRICES = 16  # in `_detect_unloaded_matrices`, which runs the port once for each
MIN_UNCHANGED_STD = 0.7  # the fraction of the logits' standard deviation that zeroing an unused weight leaves


def check_function(
    compute_logits: Callable[[Path, list[int]], Any],
    config: ConfigLike | None = None,
    format: str = "safetensors",
    precision: str | None = None,
) -> Report:
    """Check a port from its logits alone, and return a report that names its bugs.

    `compute_logits(checkpoint_directory, input_ids)` loads a checkpoint with the port's own loader, and
    returns the logits [T, V], their last rows, or [V], as an array or as text. `config` is a preset or a
    dict, for hard-coded sizes or an intended difference. `format` is "safetensors", "llm.c" or "raw".
    `precision` is "float32", "tf32", "float16" or "bfloat16"; by default it is inferred.
    """
    if not callable(compute_logits):
        raise InputError(f"compute_logits must be a function, got {type(compute_logits).__name__}")
    if format not in checkpoints.FORMATS:
        raise InputError(f"format must be one of {', '.join(checkpoints.FORMATS)}, got {format!r:.40}")
    runner = Runner(compute_logits, format, parse_precision(precision))
    is_preset = isinstance(config, str) and config in PRESETS
    fields = vars(PRESETS[str(config)]) if is_preset else read_config(config or {}).fields
    model_config = checkpoints.create_config(fields)
    if format == "llm.c":
        llmc.check_architecture(model_config)
        if not model_config.tie_word_embeddings:
            raise llmc.make_unsupported_error("tie_word_embeddings is false, and llm.c's head is always tied")
    check_available_memory("the probes", 12 * sum(map(math.prod, get_param_shapes(model_config).values())))
    with use_device("cpu"), np.errstate(all="ignore"):
        observations, may_vary_depth = [], "n_layer" not in fields
        for probe in checkpoints.create_whole_probes(model_config, may_vary_depth):
            observations.append(runner.observe(probe))
            if not observations[-1].fits(()):
                break
        if (whole := observations[0]).fits(()):
            return _report_on_whole_probes(observations)
        if may_vary_depth and np.isnan(whole.logits).all():  # a second layer spreads NaN to every position
            probes = checkpoints.create_whole_probes(replace(model_config, n_layer=1), False)
            shallow = runner.observe(next(probes))
            whole = shallow if np.isnan(shallow.logits).any() else whole
        return _report_on_partial_probes(runner, whole)


@dataclass
class Runner:
    """Runs a port on probes. Its first finite logits set `resolution`, and `precision` if that is None."""

    compute_logits: Callable[[Path, list[int]], Any]
    format: str
    precision: Precision | None
    resolution: Resolution | None = None  # the number of digits to which the port prints its logits
    needs_masks: bool = False  # whether its loader requires the causal masks h.N.attn.bias

    def run(self, probe: Probe, overrides: Params | None = None) -> Array:
        """Return the port's last N rows of logits [1, N, V] for `probe`. `overrides` replace its weights."""
        probe = probe._replace(params=probe.params | (overrides or {}))
        with tempfile.TemporaryDirectory(prefix="npgpt2-", ignore_cleanup_errors=True) as directory:
            checkpoints.write_checkpoint(Path(directory), self.format, probe, self.needs_masks)
            try:
                output = self.compute_logits(Path(directory), probe.ids.tolist())
                stderr = getattr(self.compute_logits, "stderr", "")
                return read_logits(output, len(probe.ids), probe.config.vocab_size, stderr)
            except (Exception, SystemExit) as error:
                if self.needs_masks or ".attn.bias" not in str(error):
                    raise InputError(self._describe_failure(error, probe)) from error
        self.needs_masks = True
        return self.run(probe)

    def observe(self, probe: Probe) -> Observation:
        """Run the port on `probe`, and return the observation."""
        logits = self.run(probe)
        resolution = self.resolution or Resolution.measure(logits)
        precision = self.precision or resolution.infer_precision(logits)
        if np.isfinite(logits).any():
            self.resolution, self.precision = resolution, precision
        return Observation(probe, logits, precision, resolution)

    def _describe_failure(self, error: BaseException, probe: Probe) -> str:
        cause = str(error) if type(error) is InputError else f"{type(error).__name__}: {error}"
        advice = "" if self.resolution else " If the port's sizes are hard-coded, pass them as config."
        if self.format == "llm.c" and not self.resolution:
            advice += " If it reads version 1, load v1/gpt2_124M.bin."
        return (
            f"the port failed: {collapse_whitespace(cause).removesuffix('.'):.700}. The probe had "
            f"{probe.describe()}, in format {self.format}.{advice}"
        )


def _report_on_whole_probes(observations: list[Observation]) -> Report:
    """Diagnose the last of `observations` if it fails. Otherwise look for subtle bugs in the first."""
    subject = observations[0] if observations[-1].fits(()) else observations[-1]
    variant, tensors = subject.variant, [DumpTensor("logits", subject.logits)]
    result = check_tensors(variant, subject.dump.with_tensors({}), tensors, variant.precision)
    rows = {each.name: each.compare(()) for each in observations}
    rows[subject.name] = result.comparisons["logits"]
    notes = [f"{each.name} has {each.probe.describe()}." for each in observations]
    if not result.findings and (gaps := [*result.undetectable_bugs, *_describe_undetectable_errors(subject)]):
        notes.append(f"This output and precision cannot rule out: {'; '.join(gaps)}.")
    findings = [finding._replace(names=[subject.name]) for finding in result.findings]
    return _build_report(subject, rows, findings, notes)


def _describe_undetectable_errors(whole: Observation) -> Iterator[str]:
    """Yield phrases that say how large a scale error `whole` would miss, if its tolerance is wide."""
    tolerance = whole.compare(()).tolerance

    def is_detected(site: str, error: float) -> bool:
        bug = Bug("scale", site, "", edit_before_dump(site, lambda x, _: x * (1 + error)))
        return whole.measure_error((bug,)) > tolerance

    for site in ("logits", "attn.scores", "attn.out", "mlp.out") if tolerance > 1e-4 else ():
        errors = (tolerance * 1.25**step for step in range(3, 25))
        bound = next((f"{100 * error:.3g}%" for error in errors if is_detected(site, error)), "any size")
        yield f"errors of up to {bound} in {site}"


def _report_on_partial_probes(runner: Runner, whole: Observation) -> Report:
    """Explain the mismatch of `whole` with probes that enable one part of it at a time."""
    rows, findings, notes = {}, [], []
    if _has_untied_head(runner, whole):
        rows["logits[head]"] = whole.compare(())
        findings.append(Finding(["logits[head]"], [(UNTIED_HEAD,)]))
        notes.append('If it loads lm_head.weight on purpose, set "tie_word_embeddings": false in config.')
        if whole.logits.shape[1] < checkpoints.SEQ_LEN:
            notes.append("The head hides any other bug. To see those, print the logits of every position.")
            return _build_report(whole, rows, findings, notes)
        notes.append("The other rows use the head that fits the logits best, which may hide a bug in ln_f.")
        whole = runner.observe(checkpoints.create_fitted_head_probe(whole.probe))
    observations = [*_observe_partial_probes(runner, whole.probe), whole]
    cost = whole.create_evaluator(()).estimate_cost(whole.dump.seq_len)
    isolator = Isolator(observations, Budget(min(MAX_EVALUATIONS * cost, 2 * MAX_TOTAL_COST)))
    if any(np.nan_to_num(each.logits).any() for each in observations):  # many bugs fit all zeros
        isolator.explain_all()
    findings += isolator.list_findings()
    if names := [each.name for each in isolator.unexplained]:
        first = isolator.unexplained[0].probe
        bugs = [DROPOUT] if _has_dropout(observations[0]) else []
        notes.append(f"The simplest unexplained probe, {first.name}, enables {first.summary}.")
        notes.append(f"It has {first.describe()}. If the port's sizes are hard-coded, pass them as config.")
        if np.array_equal(observations[0].logits, whole.logits):
            notes.append("Two different checkpoints gave the same logits: does the port load the given one?")
        elif not np.isfinite(whole.logits).any():
            notes.append("Every logit is NaN or infinite, as when the mask leaves some query with no key.")
        elif not np.allclose(runner.run(whole.probe), whole.logits, 0.05, 0.05, equal_nan=True):
            notes.append("Two runs gave different logits: look for dropout, or a weight that is not loaded.")
        else:
            bugs += _detect_unloaded_matrices(runner, whole)
        if isolator.budget.was_exceeded:
            notes.append("Some bugs were not tried, to save time.")
        findings += [Finding(names, [(bug,)]) for bug in bugs] or [Finding(names, [])]
    rows |= {each.name: each.compare(()) for each in observations}
    for names, _ in findings:  # two bugs may cancel on a probe
        names[:] = [name for name in rows if name in names and not rows[name].passed] or [whole.name]
    return _build_report(whole, rows, findings, notes)


def _observe_partial_probes(runner: Runner, whole: Probe) -> list[Observation]:
    """Return the observations of the partial probes of `whole`, starting with the one that enables only wte.

    If its logits are all zero or NaN, as without a residual connection, retry with a bypass: weights with
    which the attention or the MLP returns its input.
    """
    all_zero: list[Observation] = []
    for bypass in ({}, *checkpoints.create_bypasses(whole.config)):
        first, *others = checkpoints.create_partial_probes(whole, bypass)
        embedding = runner.observe(first._replace(name="bypass") if bypass else first)
        if np.nan_to_num(embedding.logits).any():
            return [*all_zero[:1], embedding, *map(runner.observe, others)]
        all_zero.append(embedding)
    return all_zero[:1]


# A bug that involves random values cannot be injected. These functions detect it from the port's behavior.


def _has_untied_head(runner: Runner, whole: Observation) -> bool:
    """Return whether the port reads wte for the embedding, but not for the logits of other tokens."""
    params, config = whole.probe.params, whole.probe.config
    is_input = np.isin(np.arange(config.vocab_size), whole.probe.ids[:, None] + [-1, 0, 1])  # or off by one
    if not config.tie_word_embeddings or is_input.all():
        return False

    def keeps_std(overrides: Params) -> bool:
        logits = runner.run(whole.probe, overrides)
        before, after = (x[..., ~is_input].std(-1) for x in (whole.logits, logits))
        return bool(np.mean(after > MIN_UNCHANGED_STD * before) > 0.5)

    zeros = {name: 0 * weight for name, weight in params.items() if name != "ln_f.weight"}
    return keeps_std({"wte.weight": params["wte.weight"] * is_input[:, None]}) and not keeps_std(zeros)


def _detect_unloaded_matrices(runner: Runner, whole: Observation) -> Iterator[Bug]:
    """Yield a bug for each tested matrix that the port never loads: negating it changes no logit."""
    params = whole.probe.params
    matrices = fnmatch.filter(params, "h.*.c_*.weight")
    matrices = ["wte.weight", *(matrices if len(matrices) <= MAX_TESTED_MATRICES else [])]
    runs = {name: runner.run(whole.probe, {name: -params[name]}) for name in matrices}
    unused = [name for name, logits in runs.items() if np.array_equal(logits, whole.logits)]
    for name in unused:
        if len(fnmatch.filter(unused, f"{name.partition('.c_')[0]}*")) == 1:  # 2: the branch is skipped
            message = f"{name} was never loaded: the logits do not depend on it."
            yield Bug("never loaded", "logits", message, subject=name)


def _has_dropout(embedding: Observation) -> bool:
    """Return whether the logits of the wte-only probe show channels zeroed at some positions only."""
    wte, logits = embedding.probe.params["wte.weight"], embedding.logits[0].astype(np.float64)
    if len(logits) < 2 or not np.isfinite(logits).all():
        return False
    token_count = 4 * wte.shape[1]
    hidden = np.linalg.lstsq(wte[:token_count], logits.T[:token_count])[0].T
    expected = wte[embedding.probe.ids[-len(logits) :]]
    is_large = np.abs(expected) >= np.minimum(expected.std(), np.abs(expected).max(axis=1, keepdims=True))
    ratios: Array = np.where(is_large, hidden / expected, np.nan)
    ratios /= np.nanquantile(ratios, 0.75, axis=1, keepdims=True)
    is_dropped, is_kept = np.abs(ratios) < 0.3, np.abs(ratios - 1) < 0.4
    is_binary = (is_dropped | is_kept)[is_large].mean() > 0.98
    return bool(is_binary and (is_dropped.any(axis=0) & is_kept.any(axis=0)).mean() > 0.05)


def _build_report(
    whole: Observation, rows: dict[str, Comparison], findings: list[Finding], notes: list[str]
) -> Report:
    """Return a picklable report with a row for each probe. Append remarks on the logits to `notes`."""
    if (row_count := whole.logits.shape[1]) < len(whole.probe.ids):
        notes.append(f"The logits were read as those of the last {row_count} position(s).")
    decimals, digits = whole.resolution
    if decimals < 6 or digits < 7:
        resolution = f"{decimals} decimals" if decimals < digits else f"{digits} significant digits"
        notes.append(f"The logits have only {resolution}, so the tolerance is wider. Print 9 digits.")
    findings = [finding.drop_rewrites() for finding in findings]
    named_rows = [replace(row, name=name, port_name=name) for name, row in rows.items()]
    return Report(named_rows, whole.variant.precision.name, findings, notes)
