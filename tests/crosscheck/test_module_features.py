"""check_module tests the KV cache, the attention mask and the loss that `forward`'s signature offers."""

import importlib
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npgpt2
from npgpt2.crosscheck.torch import kv_cache
from npgpt2.crosscheck.torch.calling import read_signature
from tests.crosscheck.marks import mark_slow_except
from tests.crosscheck.ports import features as ports
from tests.crosscheck.ports.features import compute_shifted_loss


def build_module(case):
    class_name, *switches = case.split()
    return getattr(ports, class_name)(*switches)


def get_feature(case):
    return "kv_cache" if "Cache" in case else "attention_mask"


CORRECT_MODULES = {  # with words of the note
    "ReturnedCache": "a chunk after a prefill; steps up to 16 tokens",
    "ReturnedCache last_logits": "a chunk",
    "ReturnedCache steps_only": "It rejects a chunk",
    "OptionalCache": "a chunk",
    "StackedCache": "a chunk",
    "InternalCache": "a chunk",
    "CacheWithFlag": "a chunk",
    "CacheWithFlag enabled": "a chunk",
    "CacheWithFlag enabled one_sequence": "It rejects a batch: with ids of shape [2, 13] it raised Assert",
    "CacheFromFactory": "steps with padding. The cache came from init_cache()",
    "InPlaceCache": "a chunk",
    "ReturnedCache whole_prefix": "given the whole prefix",
    "EmptyTensorCache": "a chunk",
    "ObjectCache": "came from StaticCache(). It mismatches with RoundedCache().",
    "CacheOrOffset": "No position was passed",
    "SetupCache": "came from setup_caches()",
    "SetupCache one_sequence": "It rejects a batch",
    "CacheWithMask": "steps with padding",
    "CacheWithMask counts_real": "steps with padding",
    "CacheWithKeyMask": "attention_mask was not tested",
    "AttentionMask": "count padding too",
    "AttentionMask counts_real": "count real tokens",
    "AttentionMask additive": "to add",
    "RequiredMask": "count real tokens",
    "PaddingMask inverted": "True for padding",
    "PlainMask four_axes": "[B, 1, T, T]",
}


@pytest.mark.parametrize("case", mark_slow_except(CORRECT_MODULES, "InPlaceCache", "PaddingMask inverted"))
def test_convention_is_recognized(case):
    report = npgpt2.check_module(build_module(case))
    assert report and get_feature(case) not in report.untested, str(report)
    assert CORRECT_MODULES[case] in " ".join(report.notes) and ports.FileCache.instances == 0


@pytest.mark.slow
def test_unrelated_arguments_keep_their_defaults():
    class Port(nn.Module):
        def forward(self, ids, past=None, pos=0, start_layer=0, cache_size=8, use_pos=True, mask=False): ...

    for module in (Port(), torch.compile(Port(), backend="eager")):
        roles = {argument.name: argument.role for argument in read_signature(module) if argument.role}
        assert roles == {"past": "cache", "pos": "start"}


UNKNOWN_CONVENTIONS = [
    "OpaqueCache",
    "ActivationCache",
    "CacheWithCounter opaque",
    "ObjectCache caller_advances",
    "CacheWithUnknownArgument",
    "AttentionMask other_shape",
    "PlainMask unused_mask",
]


@pytest.mark.parametrize("case", mark_slow_except(UNKNOWN_CONVENTIONS, "CacheWithUnknownArgument"))
def test_unknown_convention_is_untested(case):
    module = build_module(case)
    if "other_shape" in case:
        module.register_forward_pre_hook(reject_four_axes, with_kwargs=True)
    report = npgpt2.check_module(module)
    assert report and get_feature(case) in report.untested, str(report)
    assert report.notes[-1].startswith(f"{get_feature(case)} was not tested: ")


def reject_four_axes(module, args, kwargs):
    assert all(x.ndim < 4 for x in kwargs.values())


BUGS = {
    "ReturnedCache restart": ["positions stuck"],
    "ReturnedCache restart top_left": ["positions stuck", "first key only"],
    "ReturnedCache off_by_one": ["position shift"],
    "ReturnedCache wrong_axis": ["wrong cache length"],
    "ReturnedCache top_left": ["first key only"],
    "ReturnedCache top_left no_step_mask": ["first key only"],
    "CacheWithFlag restart": ["positions stuck"],
    "CacheFromFactory off_by_one": ["position shift"],
    "CacheFromFactory mask_not_stored": ["padding mask ignored"],
    "ReturnedCache no_chunk_mask last_logits": ["chunk mask"],
    "ReturnedCache square_mask": ["exception"],
    "ReturnedCache long_mask": ["exception"],
    "InternalCache long_mask": ["exception"],
    "InPlaceCache long_mask": ["exception"],
    "ReturnedCache whole_prefix top_left": ["first key only"],
    "ObjectCache restart": ["positions stuck"],
    "CacheWithCounter top_left": ["first key only"],
    "CacheOrOffset restart": ["positions stuck"],
    "SetupCache top_left": ["first key only"],
    "CacheWithMask prefill_mask_only": ["padding mask ignored"],
    "CacheWithMask counts_real steps_count_padding": ["position shift"],
    "CacheWithSecondName restart": ["positions stuck"],
    "ReturnedCache truncated": [],
    "OptionalCache swapped": ["cache swapped"],
    "OptionalCache returns_new": ["cache not extended"],
    "InternalCache stale": ["cache not extended"],
    "InternalCache unused_cache": ["cache ignored"],
    "InPlaceCache values_prepended": ["cache order"],
    "AttentionMask on_queries": ["padding mask on queries"],
    "AttentionMask on_queries zero_rows": ["padding mask on queries"],
    "AttentionMask every_other_key": [],
    "AttentionMask unused_mask": ["padding mask ignored"],
    "AttentionMask inverted": ["padding mask inverted"],
    "AttentionMask first_row": ["padding mask of one row"],
    "AttentionMask replaces_causal": ["causal mask replaced"],
    "AttentionMask after_softmax": ["padding mask multiplied"],
    "AttentionMask infinite": ["fully masked row"],
    "AttentionMask counts_real from_one": ["position shift"],
    "RequiredMask unused_positions": ["position_ids ignored"],
    "PaddingMask inverted on_queries": ["padding mask on queries"],
}
QUICK_BUGS = "ReturnedCache restart", "ReturnedCache no_chunk_mask last_logits", "AttentionMask on_queries"


@pytest.mark.parametrize("case", mark_slow_except(BUGS, *QUICK_BUGS))
def test_bug_is_named(case):
    report = pickle.loads(pickle.dumps(npgpt2.check_module(build_module(case))))
    assert (report.faults, report.mistakes) == ([get_feature(case)], BUGS[case]), str(report)
    assert get_feature(case) not in report.untested


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["ReturnedCache", "AttentionMask", *QUICK_BUGS[::2]])
def test_half_precision_gives_same_verdict(case, dtype):
    report = npgpt2.check_module(build_module(case).to(dtype))
    assert (report.passed, report.mistakes) == (case not in BUGS, BUGS.get(case, [])), str(report)


@pytest.mark.slow
def test_error_with_created_cache_is_reported():
    report = npgpt2.check_module(ports.Bfloat16Cache())
    assert report and "kv_cache" in report.untested
    assert "after setup_caches()" in report.notes[-1] and "BFloat16" in report.notes[-1]
    report = npgpt2.check_module(ports.Bfloat16Cache().bfloat16())
    assert report and "kv_cache" not in report.untested


@pytest.mark.slow
def test_whole_prefix_does_not_hide_stuck_positions(monkeypatch):
    """Attending to every cached token twice can be within the tolerance of bfloat16."""
    prefix_flags, check_schedule = [], kv_cache._check_schedule

    def record_convention(tester, convention, schedule):
        prefix_flags.append(convention.takes_prefix)
        return check_schedule(tester, convention, schedule)

    monkeypatch.setattr(kv_cache, "_check_schedule", record_convention)
    report = npgpt2.check_module(ports.ReturnedCache("restart").bfloat16())
    assert report.mistakes == ["positions stuck"] and set(prefix_flags) == {False}


PROJECT_FILES = {
    "project_model/gpt.py": "class GPT(ports.ObjectCache):\n"
    "    def forward(self, ids, cache=None): return super().forward(ids, cache)",
    "project_inference/state.py": "class ProjectCache(ports.Buffer): pass",
    "venv/site-packages/unrelated_library.py": "class DiskCache:\n"
    "    def __init__(self): raise SystemExit('a class of another library was instantiated')",
}


@pytest.mark.slow
def test_cache_class_is_found_in_sibling_package_but_not_in_virtual_environment(tmp_path, monkeypatch):
    for name, source in PROJECT_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"from tests.crosscheck.ports import features as ports\n{source}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "venv/site-packages")
    for name in ("unrelated_library", "project_inference.state", "project_model.gpt"):
        importlib.import_module(name)
    report = npgpt2.check_module(sys.modules["project_model.gpt"].GPT())
    assert report and "The cache came from ProjectCache()" in report.notes[-1]


@pytest.mark.slow
def test_cache_from_earlier_call_is_reset_in_copy_only():
    module = ports.InternalCache()
    with torch.no_grad():
        module(torch.ones(2, 3, dtype=torch.long), use_cache=True)
    report = npgpt2.check_module(module)
    assert report and "kv_cache" not in report.untested and module.cache[0].shape[3] == 3


LOSSES = {  # with the expected bugs
    "next tokens": (F.cross_entropy, []),
    "labels": (compute_shifted_loss, []),
    "ignores -1": (lambda x, y: F.cross_entropy(x, y, ignore_index=-1), []),
    "ignores nothing": (lambda x, y: -x.log_softmax(1).gather(1, y[:, None] % ports.V).mean(), []),
    "guarded count": (lambda x, y: F.cross_entropy(x, y, reduction="sum") / ((y >= 0).sum() + 1e-4), []),
    "softmax": (lambda x, y: F.cross_entropy(x.softmax(1), y), ["softmax twice"]),
    "nll": (F.nll_loss, ["log_softmax missing"]),
    "sum": (lambda x, y: compute_shifted_loss(x, y, reduction="sum"), ["loss summed"]),
    "twice": (lambda x, y: F.cross_entropy(x[..., :-2], y[:, 2:]), ["targets shifted twice"]),
    "backward": (lambda x, y: F.cross_entropy(x[..., 1:], y[:, :-1]), ["targets shifted backward"]),
    "smoothed": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), ["label smoothing"]),
    "mean of all": (lambda x, y: F.cross_entropy(x, y, reduction="none").mean(), ["ignored targets counted"]),
}


@pytest.mark.parametrize("case", mark_slow_except(LOSSES, "softmax"))
def test_own_loss_is_compared(case):
    compute_loss, expected = LOSSES[case]
    report = npgpt2.check_module(ports.OwnLoss(compute_loss))
    assert (report.faults, report.mistakes) == (["loss"] if expected else [], expected), str(report)
    assert "loss" not in report.untested


@pytest.mark.slow
def test_module_with_loss_mask_need_not_ignore_targets():
    class Port(ports.OwnLoss):
        def forward(self, ids, targets=None, lm_mask=None):
            return super().forward(ids, targets)

    report = npgpt2.check_module(Port(LOSSES["mean of all"][0]))
    assert report and report.notes[-1].endswith("Ignored targets were not tested.")


@pytest.mark.slow
def test_unreduced_loss_is_untested():
    report = npgpt2.check_module(ports.OwnLoss(lambda x, y: F.cross_entropy(x, y, reduction="none")))
    assert report and "loss" in report.untested


def decode_incrementally(module, ids, repeats_prefix=False):
    cache, outputs = None, []
    for end in range(1, ids.shape[1] + 1):
        logits, cache = module(ids[:, max(end - 1 - repeats_prefix, 0) : end], cache)
        outputs.append(logits[:, -1:])
    return torch.cat(outputs, dim=1)


def build_short_context(*switches):
    module = ports.ReturnedCache(*switches)
    module.wpe = nn.Embedding(7, ports.C)
    return module


@pytest.mark.slow
def test_decode_loop_locates_cache_bug_in_first_layer():
    report = npgpt2.check_module(build_short_context("values_prepended"), forward=decode_incrementally)
    assert report.first_fault == "h.0.attn.z" and "kv_cache" not in report.untested


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "first_fault"), [("", None), ("values_prepended", "h.0.attn.z")])
def test_decode_loop_may_stack_the_caches_of_all_layers(switch, first_fault):
    def decode_with_stacked_cache(module, ids):
        def run_step(step_ids, cache):
            logits, presents = module(step_ids, None if cache is None else list(cache))
            return logits, torch.stack(presents)

        return decode_incrementally(run_step, ids)

    report = npgpt2.check_module(build_short_context(switch), forward=decode_with_stacked_cache)
    assert report.first_fault == first_fault and "kv_cache" not in report.untested, str(report)


@pytest.mark.slow
def test_decode_loop_may_slice_position_parameter_and_project_keys_first():
    module = build_short_context()
    del module.wpe
    module.position_table = nn.Parameter(torch.randn(1, 7, ports.C))
    module.wpe = lambda positions: module.position_table[:, positions[0] : positions[-1] + 1]
    for block in module.blocks:
        block.qkv.register_forward_hook(swap_first_thirds)
    report = npgpt2.check_module(module, forward=decode_incrementally)
    assert report and "in the order k, q, v" in " ".join(report.notes), str(report)


def swap_first_thirds(module, inputs, output):
    k, q, v = output.chunk(3, dim=-1)
    return torch.cat([q, k, v], dim=-1)


@pytest.mark.slow
def test_tokens_fed_twice_get_no_wrong_name():
    module = ports.ReturnedCache()
    report = npgpt2.check_module(module, forward=lambda *arguments: decode_incrementally(*arguments, True))
    assert not report and not report.mistakes and "pass only the new tokens" in " ".join(report.notes)


@pytest.mark.parametrize("write", ["view", "slice"])
@pytest.mark.slow
def test_preallocated_cache_passes_without_gradients(write):
    """autograd rejects a write into a view in the forward pass, and an overwritten buffer in backward."""

    def extend(past, new):
        start = 0 if past is None else past.shape[3]
        buffer = torch.zeros(*new.shape[:3], 7, new.shape[4]) if past is None else past._base
        for index, part in enumerate(buffer.unbind() if write == "view" else [None, None]):
            (buffer[index] if part is None else part)[:, :, start : start + 1] = new[index]
        return (kv := buffer[:, :, :, : start + 1]), kv

    module = build_short_context()
    for block in module.blocks:
        block.extend = extend
    report = npgpt2.check_module(module, forward=decode_incrementally)
    assert report and report.untested == ["attention_mask", "loss", "gradients", "dropout", "sampling"]


@pytest.mark.slow
def test_unequal_left_padding_in_forward_is_named():
    def call_with_padding(module, ids):
        padding = [3, 1][: len(ids)]
        rows = [F.pad(row, (count, 3 - count)) for row, count in zip(ids, padding, strict=True)]
        logits = module(torch.stack(rows), torch.stack(rows) > 0)
        return torch.stack([x[count:][: ids.shape[1]] for x, count in zip(logits, padding, strict=True)])

    assert npgpt2.check_module(ports.AttentionMask(), forward=call_with_padding).mistakes == [
        "position shift"
    ]


@pytest.mark.slow
def test_dropout_in_training_mode_is_untested():
    module = ports.ReturnedCache()
    module.blocks[0].mlp.extend([nn.Dropout(0.1), nn.Dropout(0.1)])
    report = npgpt2.check_module(module.train())
    assert report and "dropout" in repr(report).splitlines()[0]


class LoraLinear(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapter = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))

    def forward(self, x):
        return self.adapter(x) + self.base(x)


@pytest.mark.parametrize(
    ("path", "location"),
    [("0.qkv", "h.0.attn.c_attn"), ("1.out", "h.1.attn.c_proj"), ("1.mlp.2", "h.1.mlp.c_proj")],
)
def test_adapter_is_located_at_its_matrix(path, location):
    module, (parent, _, name) = ports.ReturnedCache(), path.rpartition(".")
    module.blocks.get_submodule(parent).add_module(name, LoraLinear(module.blocks.get_submodule(path)))
    report = npgpt2.check_module(module)
    assert report.first_fault == location and "low-rank adapter" in report.diagnosis


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 0.01])
def test_missing_wpe_is_named_beside_rotary_embedding(slope):
    def rotate(module, inputs, qkv):
        angles = torch.arange(qkv.shape[1])[:, None] * 0.5 ** (torch.arange(ports.C) % 3)
        q_and_k, v = qkv.split(2 * ports.C, dim=-1)
        pairs = torch.view_as_complex(q_and_k.unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(2), v], dim=-1)

    module = ports.ReturnedCache()
    del module.wpe
    module.wpe = lambda positions: slope * positions[:, None] * torch.arange(ports.C).sin()
    for block in module.blocks:
        block.qkv.register_forward_hook(rotate)
    mistakes = npgpt2.check_module(module).mistakes
    assert mistakes == ["wpe missing"] or (slope == 0 and mistakes == ["positions not added"])
