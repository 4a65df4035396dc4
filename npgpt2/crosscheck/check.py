"""Check a port's tensors: align, compare and diagnose them, until the result stops improving.

A port is the GPT-2 implementation under test, and `variant` is the reference model. An alignment matches the
port's tensors to the reference's, by name or else by value. `inputs` is a `Dump` that holds no tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from npgpt2.crosscheck.align.alignment import Alignment
from npgpt2.crosscheck.align.layouts import is_training_name, resolve_name
from npgpt2.crosscheck.align.matching import align
from npgpt2.crosscheck.compare import Comparison, compare_tensors, get_mismatches
from npgpt2.crosscheck.diagnose import CheckResult, diagnose
from npgpt2.crosscheck.dump import Dump, DumpTensor
from npgpt2.crosscheck.graph import Phase
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import apply_bugs
from npgpt2.crosscheck.search import MAX_TOTAL_COST, Budget
from npgpt2.crosscheck.tolerance import FLOAT32, Precision, infer_precision
from npgpt2.errors import InputError
from npgpt2.validation import find_closest_name

MAX_ALIGNMENTS = 12  # that one check diagnoses


@np.errstate(all="ignore")  # NaN and overflow in a dump are findings
def check_tensors(
    variant: ModelVariant,
    inputs: Dump,
    tensors: Sequence[DumpTensor],
    precision: Precision | None = None,
    max_cost: float = MAX_TOTAL_COST,
) -> CheckResult:
    """Check `tensors`, which a port computed from `inputs`, and return the best of the alignments tried.

    `precision` None is inferred from the tensors. `max_cost` bounds the search for bugs, in multiplications.
    """
    alignment, budget = align(variant, inputs, tensors), Budget(max_cost)
    if not alignment.matches:
        raise InputError(_explain_no_matches(inputs, tensors))
    variant = replace(variant, precision=precision or infer_precision(alignment.to_dump()))
    best = diagnose(variant, alignment, budget)
    tried, proposals = [alignment.to_indices()], _propose_alignments(best)
    while len(tried) < MAX_ALIGNMENTS and (proposal := next(proposals, None)):
        if proposal.matches and proposal.to_indices() not in tried:
            tried.append(proposal.to_indices())
            result = diagnose(variant, proposal, budget)
            if _score_result(result) > _score_result(best):
                best, proposals = result, _propose_alignments(result)
    return best


def _score_result(result: CheckResult) -> tuple[int, ...]:
    """Return a key by which the result of a better alignment sorts higher."""
    phases = {result.dump.graph[finding.names[0]].phase for finding in result.findings}
    is_verified = _has_output(result.dump) and Phase.FORWARD not in phases
    is_explained = not result.unexplained and (is_verified or bool(result.findings))
    accounted_count = len(result.comparisons) - sum(len(finding.names) for finding in result.unexplained)
    return is_verified, is_explained, accounted_count, not result.findings


def _has_output(dump: Dump) -> bool:
    """Return whether `dump` holds the logits or the output of ln_f."""
    return "logits" in dump.tensors or "ln_f" in dump.tensors


def _propose_alignments(result: CheckResult) -> Iterator[Alignment]:
    """Yield the alignments that may explain the dump better than that of `result`."""
    alignment, dump = result.alignment, result.dump
    if result.bugs and alignment.unnamed:  # a bug hides its neighbors from the aligner until it is injected
        yield align(apply_bugs(result.model, result.bugs), alignment.inputs, alignment.tensors)
    # An inferred match may be false: an intermediate inside an op, such as a matmul before its bias.
    # But a subtle bug would vanish in the tolerance of the logits, so its tensors are not suspected.
    forward, inferred = dump.get_names(Phase.FORWARD), alignment.inferred - {"logits"}
    findings = result.unexplained or [f for f in result.findings if not any(bug.is_subtle for bug in f.bugs)]
    suspects = [name for name in forward if any(name in finding.names for finding in findings)]
    if not suspects or not inferred:
        return
    trusted = alignment.drop_matches(inferred).to_dump()
    comparisons = compare_tensors(result.variant, trusted, trusted.get_names(Phase.FORWARD))
    if _has_output(trusted) and not get_mismatches(comparisons):  # the mismatches may be from false matches
        sources = [name for name in inferred if any(dump.is_recomputed_from(each, name) for each in suspects)]
        selections = [suspects, suspects + sources]
        if result.variant.precision == FLOAT32:  # in half precision, the output alone can hide a real bug
            selections.append(forward)
    elif result.unexplained:
        selections = [suspects[:1], suspects, forward[forward.index(result.findings[0].names[0]) :]]
    else:
        selections = []
    yield from (alignment.drop_matches(inferred.intersection(names)) for names in selections)


def _explain_no_matches(inputs: Dump, tensors: Sequence[DumpTensor]) -> str:
    if not tensors:
        return "dump has nothing to compare: add logits or any other activation"
    name = tensors[0].name[:80]
    return (
        "dump has nothing to compare: no tensor matches a node of this model (-m), by value or by name; "
        f"for {name!r}, the nearest is {find_closest_name(name, inputs.graph)!r}"
    )


@np.errstate(all="ignore")
def validate_single_sequence(
    variant: ModelVariant, inputs: Dump, tensors: Sequence[DumpTensor], precision: Precision | None
) -> None:
    """Raise InputError if the ids, from a raw file with no shape, appear to be a batch of sequences.

    They do if `tensors` agree better with `variant` for some batch size above 1.
    """
    by_node = {resolve_name(tensor.name, inputs.graph): tensor for tensor in tensors}
    parameters = [name for name, node in inputs.graph.items() if node.parameter and name in by_node][:1]
    samples = [tensor for tensor in tensors if not is_training_name(tensor.name)]
    samples += [by_node[name] for name in parameters]

    def find_mismatches(batch_size: int) -> dict[str, Comparison] | None:
        ids = inputs.ids.reshape(batch_size, -1)
        targets = None if inputs.targets is None else inputs.targets.reshape(ids.shape)
        try:
            dump = align(variant, replace(inputs, ids=ids, targets=targets), samples).to_dump()
        except InputError:  # a tensor's size does not fit
            return None
        reference = replace(variant, precision=precision or infer_precision(dump))
        return {n: c for n, c in compare_tensors(reference, dump, dump.tensors).items() if not c.passed}

    single, token_count = find_mismatches(1), inputs.ids.size
    if single == {}:
        return
    boundaries = {comparison.first_mismatch_position for comparison in (single or {}).values()}
    sizes = {tensor.array.size for tensor in tensors}
    for batch_size in (size for size in range(2, token_count + 1) if token_count % size == 0):
        seq_len = token_count // batch_size
        has_scores = batch_size * variant.config.n_head * seq_len**2 in sizes
        is_plausible = has_scores or seq_len in boundaries or (single and list(single) == parameters)
        if not is_plausible or (batched := find_mismatches(batch_size)) is None:
            continue
        if (
            single is None
            or batched.keys() < single.keys()
            or any(batched[n].error < single[n].error / 3 for n in parameters if n in batched and n in single)
        ):
            raise InputError(
                f"input_ids.bin appears to hold {batch_size} sequences of {seq_len} tokens, but has no "
                f"shape: add batch_size.bin, which holds {batch_size} as one int32"
            )
