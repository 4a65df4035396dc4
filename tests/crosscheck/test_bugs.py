"""Injected bugs are located and named; unknown ones are located and not named."""

import dataclasses
from fnmatch import fnmatch

import numpy as np
import pytest
import torch

import npgpt2
from npgpt2.crosscheck import search
from npgpt2.crosscheck.dump import Dump
from tests.crosscheck import unknown_bugs
from tests.crosscheck.marks import mark_slow_except, requires_c_compiler
from tests.crosscheck.torch_port import (
    BUGS,
    LOADING_BUGS,
    SPARSITIES,
    TEXT,
    Module,
    dump_forward,
    randomize_names,
    select_tensors,
)

# These cannot be reproduced from so few tensors, or leave nothing but NaN.
UNNAMED = {
    "blocks": {"dropout", "a matrix never loaded"},
    "logits": {
        "dropout",
        "head not tied",
        "tanh built on exp",
        "mask one too narrow",
        "a matrix never loaded",
    },
}


@pytest.mark.parametrize("injected", mark_slow_except(BUGS, "erf GELU"))
def test_bug_is_located_and_named(kit, ids, injected):
    location, name, words = BUGS[injected]
    config = dataclasses.replace(kit.config, scale_attn_by_inverse_layer_idx="option" in injected)
    model, dump = npgpt2.Model(config, kit.params), dump_forward(kit.params, config, ids, injected)
    report = npgpt2.check(model, dump)
    assert fnmatch(report.first_fault, location)
    assert report.mistakes == [name] and words in report.diagnosis
    assert all(finding.hypotheses for finding in report.findings)  # it explains the later mismatches too
    for sparsity, unnamed in UNNAMED.items():
        report = npgpt2.check(model, select_tensors(dump, SPARSITIES[sparsity]))
        assert not report.passed
        assert report.mistakes == ([] if injected in unnamed else [name]), sparsity

    report = npgpt2.check(model, randomize_names(dump))
    assert report.mistakes == [name] and all(finding.hypotheses for finding in report.findings)
    if injected not in LOADING_BUGS and "products" not in injected:
        overrides = {"scale_attn_by_inverse_layer_idx": "option" in injected}
        report = npgpt2.check_module(Module(kit.params, config, injected), overrides)
        assert report.mistakes == [name] and all(finding.hypotheses for finding in report.findings)


@pytest.mark.parametrize(
    ("injected", "location"),
    [
        ("heads split in place", "h.0.attn.scores"),
        ("q and k swapped", "h.0.attn.scores"),
        ("heads merged in place", "h.0.attn.out"),
        ("post-LN", "h.0.ln_1"),
        ("ln_f missing", "logits"),
        ("ln_f twice", "logits"),
    ],
)
def test_bug_just_after_the_dumped_tensor_is_named(kit, ids, injected, location):
    report = npgpt2.check(kit, dump_forward(kit.params, kit.config, ids, injected, "dumped early"))
    assert (report.first_fault, report.mistakes) == (location, [BUGS[injected][1]])
    assert all(finding.hypotheses for finding in report.findings)


@pytest.mark.parametrize("sparsity", mark_slow_except(SPARSITIES, "blocks"))
@pytest.mark.parametrize(
    "injected",
    [("epsilon unused", "erf GELU"), ("unbiased variance", "scale missing"), ("ReLU", "ln_f missing")],
    ids=" and ".join,
)
def test_two_bugs_are_both_named(kit, ids, injected, sparsity):
    report = npgpt2.check(
        kit, select_tensors(dump_forward(kit.params, kit.config, ids, *injected), SPARSITIES[sparsity])
    )
    assert set(report.mistakes) == {BUGS[one][1] for one in injected}


@pytest.mark.parametrize(
    "injected",
    [
        ("first key only", "scale inverted"),  # one hides the other from the position where it starts
        ("positions off by one", "unbiased variance", "no mask", "ReLU", "MLP residual from ln_2"),
    ],
    ids=len,
)
@pytest.mark.slow
def test_several_bugs_are_named_from_dumps_and_modules(kit, ids, injected):
    dump = dump_forward(kit.params, kit.config, ids, *injected)
    reports = [npgpt2.check(kit, provided) for provided in (dump, randomize_names(dump))]
    for report in (*reports, npgpt2.check_module(Module(kit.params, kit.config, *injected))):
        assert set(report.mistakes) == {BUGS[one][1] for one in injected}


@pytest.mark.parametrize(
    ("injected", "seed", "expected"),
    [
        (  # post-LN supersedes "ln_1 missing", which fits h.0.ln_1 alone
            ("ReLU", "epsilon unused", "post-LN"),
            7006,
            {"h.0.ln_1": {"post-LN", "epsilon"}, "h.0.mlp.post": {"ReLU"}},
        ),
        (  # the embedding, falsely matched to h.0.ln_1, resembles post-LN
            ("qkv not transposed", "positions not added", "epsilon 3e-4"),
            7020,
            {
                "h.0.resid_pre": {"positions not added"},
                "h.0.ln_1": {"epsilon"},
                "h.0.attn.q": {"not transposed"},
            },
        ),
    ],
    ids=["superseded", "false match"],
)
@pytest.mark.slow
def test_each_of_several_bugs_is_reported_at_its_own_tensor(kit, ids, injected, seed, expected):
    report = npgpt2.check(kit, randomize_names(dump_forward(kit.params, kit.config, ids, *injected), seed))
    assert {each.names[0]: {bug.name for bug in each.bugs} for each in report.findings} == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_unknown_bug_is_located_and_unnamed_under_random_names(kit, ids, seed):
    bug = unknown_bugs.sample_unknown_bug(np.random.default_rng(seed), kit.config)
    dump = dump_forward(kit.params, kit.config, ids, perturb=bug)
    for provided in (dump, randomize_names(dump, shuffled=False)):
        report = npgpt2.check(kit, provided)
        assert fnmatch(report.first_fault, bug.pattern) and not report.mistakes


@pytest.mark.parametrize(
    ("location", "kind"),
    [("h.2.attn.out", "a position repeated"), ("h.2.ln_2", "mixed with the next channel")],
)
def test_bug_that_bfloat16_logits_hide_fails_under_random_names(kit, ids, location, kind):
    bug = unknown_bugs.UnknownBug(location, kind)
    dump = dump_forward(kit.params, kit.config, ids, dtype=torch.bfloat16, perturb=bug)
    assert npgpt2.check(kit, select_tensors(dump, ["logits"])).passed
    assert npgpt2.check(kit, randomize_names(dump)).first_fault == location


@pytest.mark.parametrize("injected", ["left padding", "no mask", "first key only", "heads split in place"])
def test_bug_is_named_in_bfloat16_batch(kit, injected):
    batch = np.random.default_rng(0).integers(131, size=(3, 40))
    report = npgpt2.check(kit, dump_forward(kit.params, kit.config, batch, injected, dtype=torch.bfloat16))
    assert (report.precision, report.first_fault) == ("bfloat16", BUGS[injected][0])
    assert report.mistakes == [BUGS[injected][1]]


def test_bug_within_tolerance_is_detected(kit, ids):
    report = npgpt2.check(kit, dump_forward(kit.params, kit.config, ids, "erf GELU", dtype=torch.float16))
    assert (report.first_fault, report.mistakes) == ("h.0.mlp.post", ["erf GELU"])


def test_indistinguishable_bugs_are_all_listed(kit, ids):
    report = npgpt2.check(
        kit, dump_forward(kit.params, kit.config, ids, "epsilon unused", dtype=torch.bfloat16)
    )
    assert {"epsilon", "epsilon outside the root"} <= set(report.mistakes)
    assert report.diagnosis.startswith("Any one of these")


def test_bfloat16_declared_as_float32_is_named(kit, ids):
    dump = dump_forward(kit.params, kit.config, ids, dtype=torch.bfloat16)
    assert npgpt2.check(kit, dump, precision="float32").mistakes == ["bfloat16"]


def test_half_weights_are_named_and_pass_when_declared(kit, ids):
    dump = dump_forward({k: w.astype(np.float16) for k, w in kit.params.items()}, kit.config, ids)
    assert npgpt2.check(kit, dump).mistakes == ["float16"]
    assert npgpt2.check(kit, dump, precision="float16").passed


def test_tanh_gelu_in_erf_model_is_named(kit, ids):
    model = npgpt2.Model(dataclasses.replace(kit.config, activation_function="gelu"), kit.params)
    assert npgpt2.check(model, dump_forward(kit.params, kit.config, ids)).mistakes == ["tanh GELU"]
    assert npgpt2.check(model, dump_forward(kit.params, kit.config, ids, "erf GELU")).passed


def test_tied_head_in_untied_model_is_named(kit, ids):
    config = dataclasses.replace(kit.config, tie_word_embeddings=False)
    model = npgpt2.Model(config, kit.params | {"lm_head.weight": kit.params["wte.weight"][::-1]})
    assert npgpt2.check(model, dump_forward(kit.params, kit.config, ids)).mistakes == ["head tied"]


@requires_c_compiler
def test_c_port_without_epsilon_is_named(kit, ids, c_port):
    report = npgpt2.check(kit, c_port(ids, "-DEPSILON=0"))
    assert (report.first_fault, report.mistakes) == ("h.0.ln_1", ["epsilon"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_weight_row_is_located_and_not_named(kit, ids, dtype):
    weights = {name: weight.copy() for name, weight in kit.params.items()}
    weights["h.1.mlp.c_fc.weight"][17] = weights["h.1.mlp.c_fc.weight"][18]
    dump = dump_forward(weights, kit.config, ids, dtype=dtype)
    report = npgpt2.check(kit, dump)
    assert (report.faults, report.diagnosis) == (["h.1.mlp.pre"], None)
    assert "only in channel 17" in " ".join(str(report).split())
    if dtype == torch.float32:  # in a block's output, one neuron is within bfloat16's rounding
        report = npgpt2.check(kit, select_tensors(dump, SPARSITIES["blocks"]))
        assert (report.faults, report.diagnosis) == (["h.1.resid_post"], None)


def test_nan_is_located_at_its_first_tensor(kit, ids):
    bias = kit.params["h.0.mlp.c_fc.bias"].copy()
    bias[7] = np.nan
    report = npgpt2.check(kit, dump_forward(kit.params | {"h.0.mlp.c_fc.bias": bias}, kit.config, ids))
    assert (report.first_fault, report.diagnosis, len(report.findings)) == ("h.0.mlp.pre", None, 1)


@pytest.mark.parametrize(
    ("name", "perturb"),
    [
        ("h.2.attn.out", lambda x: x * 1.001),  # as small as half precision
        ("h.2.attn.out", lambda x: x * (np.arange(48) != 5)),  # zeros, but no dropout
        ("h.2.attn.out", np.zeros_like),
        ("logits", lambda x: x * 0.7),  # the correct head
        ("logits", lambda x: x + np.linspace(0, 1, 131)),
        ("logits", lambda x: np.roll(x, 1, axis=1)),
        ("logits", lambda x: np.roll(x, 1, axis=-1)),  # the correct head, in another order
        ("logits", lambda x: 0.9 * x + 0.1 * np.roll(x, 1, axis=-1)),
        ("logits", lambda x: x * np.nan),
        ("logits", lambda x: x.clip(-0.2)),
        ("logits", lambda x: x * (np.arange(131) % 7 != 3)),
    ],
)
def test_unknown_bug_gets_no_name(kit, ids, name, perturb):
    dump = dump_forward(kit.params, kit.config, ids)
    report = npgpt2.check(kit, dump | {name: perturb(dump[name])})
    assert (report.first_fault, report.diagnosis) == (name, None)


@pytest.mark.parametrize(
    "bug", [("h.*.resid_post", "nearly doubled"), ("h.*.resid_pre", "0.1% larger")], ids=str
)
@pytest.mark.slow
def test_scaled_residual_stream_is_not_named_epsilon(kit, bug):
    report = npgpt2.check_module(Module(kit.params, kit.config, perturb=unknown_bugs.UnknownBug(*bug)))
    assert not report.passed and not report.mistakes


@pytest.mark.parametrize("sparsity", ["blocks", "logits"])
@pytest.mark.slow
def test_shrunk_tensor_is_not_named_truncation(kit, ids, sparsity):
    dump = dump_forward(
        kit.params, kit.config, ids, perturb=lambda name, x: x * 0.97 if "attn.z" in name else x
    )
    report = npgpt2.check(kit, select_tensors(dump, SPARSITIES[sparsity]))
    assert not report.passed and not report.mistakes


def test_unknown_bug_does_not_hide_known_bug(kit, ids):
    weights = kit.params | {"h.0.ln_1.bias": -kit.params["h.0.ln_1.bias"]}
    report = npgpt2.check(kit, dump_forward(weights, kit.config, ids, "ReLU"))
    assert (report.first_fault, report.mistakes) == ("h.0.ln_1", ["ReLU"])


@pytest.mark.parametrize("injected", ["no mask in a chunk", "sinusoidal positions"])
@pytest.mark.slow
def test_bug_is_named_on_gpt2(gpt2, injected):
    dump = dump_forward(gpt2.params, gpt2.config, gpt2.tokenizer.encode(TEXT)[:32], injected)
    assert npgpt2.check(gpt2, select_tensors(dump, ["*embed", "h.0.*"])).mistakes == [BUGS[injected][1]]


@pytest.mark.slow
def test_float32_logits_alone_are_enough_on_gpt2(gpt2):
    injected = "epsilon unused"  # which is within the tolerance of these logits
    dump = dump_forward(gpt2.params, gpt2.config, gpt2.tokenizer.encode(TEXT)[:64], injected)
    assert npgpt2.check(gpt2, select_tensors(dump, ["logits"])).mistakes == [BUGS[injected][1]]


@pytest.mark.parametrize("injected", ["erf GELU", "first key only"])
@pytest.mark.slow
def test_long_dump_is_diagnosed_on_a_prefix(kit, injected, monkeypatch):
    dump = select_tensors(dump_forward(kit.params, kit.config, np.arange(400) % 131, injected), ["logits"])
    monkeypatch.setattr(search, "MAX_BATCH_COST", 2e9)  # as it is to gpt2
    lengths, truncate = [], Dump.truncate
    monkeypatch.setattr(
        Dump, "truncate", lambda dump, tokens: lengths.append(tokens) or truncate(dump, tokens)
    )
    assert npgpt2.check(kit, dump).mistakes == [BUGS[injected][1]]
    assert sorted(lengths)[len(lengths) // 2] < 300


def test_unknown_bug_beyond_the_prefix_that_a_known_one_explains_is_reported(kit):
    def scale_late_positions(name, x):
        return torch.cat([x[:, :100], 1.5 * x[:, 100:]], 1) if name == "h.0.ln_1" else x

    dump = dump_forward(kit.params, kit.config, np.arange(110), "RMSNorm", perturb=scale_late_positions)
    report = npgpt2.check(kit, dump)
    assert report.mistakes == ["RMSNorm"] and "No known bug explains it" in " ".join(str(report).split())


def test_report_is_true_only_if_it_passed(kit, ids):
    values = npgpt2.dump(kit, ids)
    assert npgpt2.check(kit, values)
    assert not npgpt2.check(kit, values | {"ln_f": values["ln_f"] * 2})
