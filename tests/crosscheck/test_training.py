"""The loss, the gradients and the optimizer's steps."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch

import npgpt2
from npgpt2.crosscheck.adamw import KIT_HYPERPARAMETERS
from tests.crosscheck import numpy_port, torch_port, training_dumps, transformers_port
from tests.crosscheck.marks import requires_c_compiler
from tests.crosscheck.torch_port import randomize_names, select_tensors
from tests.oracle import tiny_pair

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def batch(kit, kit_directory):
    ids, targets = training_dumps.make_batch(kit)
    np.testing.assert_array_equal(targets.ravel(), np.fromfile(kit_directory / "training/targets.bin", "<i4"))
    return ids, targets


@pytest.fixture(scope="module")
def dump(kit, batch):
    return training_dumps.dump_training(kit, *batch, steps=3)


def test_every_catalog_switch_has_a_name():
    assert all(training_dumps.NAMES[switch] for switch in numpy_port.CATALOG)


@pytest.mark.parametrize(
    "injected",
    training_dumps.NAMES,
)
def test_bug_is_named_from_full_dump_and_from_parameters(kit, batch, injected):
    name, values = training_dumps.NAMES[injected], training_dumps.dump_training(kit, *batch, injected)
    reports = [
        npgpt2.check(kit, provided) for provided in (values, training_dumps.keep_parameters(values, kit))
    ]
    for report in reports:
        assert not report.passed and report.mistakes == ([name] if name else [])
        assert all(bool(finding.hypotheses) == bool(name) for finding in report.findings)
    assert name or reports[0].first_fault == training_dumps.UNNAMED[injected]


def test_indistinguishable_bugs_are_both_listed(kit, batch):
    ids, targets = batch[0][:, :1], batch[1][:, :1]  # two targets: their sum is twice their mean
    values = training_dumps.dump_training(kit, ids, targets, "not_zeroed")
    assert set(npgpt2.check(kit, training_dumps.keep_parameters(values, kit)).mistakes) == {
        "gradients not zeroed",
        "loss summed",
    }
    assert npgpt2.check(kit, values).mistakes == ["gradients not zeroed"]


@pytest.mark.parametrize("parameters_only", [False, True])
def test_bugs_in_loss_backward_and_optimizer_are_all_named(kit, batch, parameters_only):
    injected = "mean_over_batch", "gelu_without_3", "dk_unscaled", "no_head_share", "l2_decay"
    values = training_dumps.dump_training(kit, *batch, *injected)
    report = npgpt2.check(kit, training_dumps.keep_parameters(values, kit) if parameters_only else values)
    assert report.mistakes == [training_dumps.NAMES[one] for one in injected]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_autograd_passes(kit, kit_directory, batch, attention, autocast):
    values = transformers_port.dump_backward(
        transformers_port.load_model(kit_directory, torch.float32, attention), *batch, autocast
    )
    for provided in (values, training_dumps.keep_parameters(values, kit)):
        report = npgpt2.check(kit, provided)
        assert report.passed and report.precision == ("bfloat16" if autocast else "float32"), report


@pytest.mark.parametrize("options", [{"activation_function": "gelu", "tie_word_embeddings": False}])
def test_other_options_pass(options):
    model, oracle = tiny_pair(**options)
    ids = np.arange(20).reshape(2, 10)
    report = npgpt2.check(model, transformers_port.dump_backward(oracle.float(), ids, ids + 1))
    assert report.passed and "grad.lm_head.weight" in report.placed


@requires_c_compiler
def test_c_port_passes(kit, batch, c_port):
    report = npgpt2.check(kit, c_port(batch[0], targets=batch[1]))
    assert report.passed and {f"grad.{name}" for name in kit.params} < set(report.placed)


@requires_c_compiler
def test_c_port_with_wrong_derivative_is_named(kit, batch, c_port):
    report = npgpt2.check(kit, c_port(batch[0], "-DCUBE_SLOPE=1", targets=batch[1]))
    assert (report.first_fault, report.mistakes) == ("grad.h.2.mlp.pre", ["GELU derivative without 3"])


@pytest.mark.parametrize("settings", [KIT_HYPERPARAMETERS, (1e-4, 0.9, 0.999, 1e-8, 0.01)])
def test_torch_adamw_passes(kit, kit_directory, batch, settings):
    values = transformers_port.dump_steps(
        transformers_port.load_model(kit_directory, torch.float32, "sdpa"), *batch, settings, 3
    )
    for patterns in (["*"], ["targets", "adamw", "step.3.[hlw]*"]):
        assert (report := npgpt2.check(kit, select_tensors(values, patterns))), report


def test_single_flipped_update_passes_unless_gradient_is_dumped(kit, dump):
    name = "h.1.attn.c_attn.weight"
    flipped = dump[f"step.1.{name}"].copy()
    flipped[109, 10] = 2 * kit.params[name][109, 10] - flipped[109, 10]
    provided = select_tensors(dump, ["targets"]) | {f"step.1.{name}": flipped}
    assert npgpt2.check(kit, provided) and not npgpt2.check(
        kit, provided | select_tensors(dump, [f"grad.{name}"])
    )
    flipped[109, 10] += 0.01
    assert not npgpt2.check(kit, provided)


def test_gradients_accumulated_across_steps_are_named(kit, batch):
    lr, beta1, beta2, eps, decay = KIT_HYPERPARAMETERS
    port = numpy_port.Port(kit.params, 4, "not_zeroed")
    last = port.train(*batch, 3, lr, (beta1, beta2), eps, decay)[-1]
    values = {"input_ids": batch[0], "targets": batch[1]} | {f"step.3.{name}": x for name, x in last.items()}
    assert npgpt2.check(kit, values).mistakes == ["gradients not zeroed"]


@pytest.mark.parametrize("factor", [0, 0.0123, 0.5, 1.7])
def test_scaled_gradients_get_no_other_name(kit, batch, factor):
    provided = {"input_ids": batch[0], "targets": batch[1]}
    gradients = {name: factor * x for name, x in kit.gradients(*batch).params.items()}
    report = npgpt2.check(kit, provided | {f"grad.{name}": x for name, x in gradients.items()})
    assert report.mistakes == ["gradients scaled"] and (not factor or f"{factor} times" in report.diagnosis)
    trained, (lr, *betas, eps, decay) = kit.to(), KIT_HYPERPARAMETERS
    npgpt2.AdamW(trained.params, lr, tuple(betas), eps, decay).step(gradients)
    report = npgpt2.check(kit, provided | {f"step.1.{name}": x for name, x in trained.params.items()})
    assert not report.passed and not report.mistakes and "an earlier pass" in str(report)


@pytest.mark.parametrize("kept", ["grad.*.weight", "step.3.*"])
def test_raw_training_batch_without_batch_size_raises(kit, kit_directory, tmp_path, kept):
    for pattern in ("input_ids", "targets", kept):
        for file in (kit_directory / "training").glob(f"{pattern}.bin"):
            shutil.copy(file, tmp_path)
    with pytest.raises(npgpt2.InputError, match=r"2 sequences of 11 tokens.*batch_size.bin"):
        npgpt2.check(kit, tmp_path)
    np.array([2], "<i4").tofile(tmp_path / "batch_size.bin")
    assert npgpt2.check(kit, tmp_path)
    np.fromfile(tmp_path / "input_ids.bin", "<i4").astype("<i8").tofile(tmp_path / "input_ids.bin")
    with pytest.raises(npgpt2.InputError, match="int64"):
        npgpt2.check(kit, tmp_path)


def test_gradients_without_targets_do_not_pass_on_the_logits(kit, batch, dump):
    provided = {"input_ids": batch[0], "labels": batch[1], "logits": dump["logits"]}
    assert npgpt2.check(kit, provided)
    report = npgpt2.check(kit, provided | {"dwte": dump["grad.wte.weight"]})
    assert not report.passed and "named targets" in report.undecided


@pytest.mark.parametrize("factor", [20, -1, 0, np.nan])
def test_wrong_unmatched_gradient_is_undecided_despite_correct_logits(kit, dump, factor):
    provided = select_tensors(dump, ["targets", "logits"])
    correct = npgpt2.check(kit, provided | {"dy": dump["grad.ln_f"]})
    assert correct.passed and "backward pass after" in correct.notes[-1]
    wrong = npgpt2.check(kit, provided | {"dy": dump["grad.ln_f"] * np.float32(factor)})
    assert not wrong.passed and "'dy' resembles no gradient" in repr(wrong)


def test_unmatched_intermediate_passes_with_embedding_gradient(kit, dump):
    report = npgpt2.check(
        kit, select_tensors(dump, ["targets", "logits", "grad.wte.weight"]) | {"x": -dump["ln_f"]}
    )
    assert report.passed and repr(report).endswith("not compared: x.")


def test_excluding_vectors_from_weight_decay_passes(kit, batch, dump):
    undecayed = training_dumps.dump_training(kit, *batch, "no_decay", steps=1)
    values = select_tensors(dump, ["targets", "step.1.*"])
    values |= {name: undecayed[name] for name, x in values.items() if x.ndim == 1}
    report = npgpt2.check(kit, values)
    assert report.passed and "not decayed" in report.notes[0] and "kit's hyperparameters" in report.notes[1]


@pytest.mark.parametrize(
    "injected",
    [None, "softmax_diagonal", "repeated_ids_buffered", "norm_no_gain_gradient"],
)
def test_weight_gradients_in_any_orientation_and_under_any_names(kit, batch, injected):
    values = training_dumps.dump_training(kit, *batch, *filter(None, [injected]))
    values = training_dumps.keep_parameters(values, kit) | {"logits": values["logits"]}
    values |= {name: x.T for name, x in values.items() if ".c_" in name}
    prefixed = {name.replace("grad.", "grad.transformer."): x for name, x in values.items()}
    for provided in (values, prefixed):
        assert npgpt2.check(kit, provided).mistakes == ([training_dumps.NAMES[injected]] if injected else [])
    report = npgpt2.check(kit, randomize_names(values))
    if injected == "norm_no_gain_gradient":  # zeros resemble nothing
        assert not report.passed and "resembles no gradient" in report.undecided
    else:
        assert (report.passed, report.mistakes) == (
            not injected,
            [training_dumps.NAMES[injected]] if injected else [],
        )


def test_gradient_is_matched_by_the_port_name_of_its_activation(kit, batch):
    values = select_tensors(
        training_dumps.dump_training(kit, *batch, "dq_unscaled"), ["targets", "logits", "*h.2.attn.[qkvz]"]
    )
    report = npgpt2.check(kit, {name.replace("h.2.attn.", "top_"): x for name, x in values.items()})
    assert (report.placed[report.first_fault], report.mistakes) == ("grad.top_q", ["scale in backward"])


@pytest.mark.parametrize("injected", ["erf GELU", "scale missing", "normalised residual"])
def test_forward_bug_is_not_attributed_to_backward_pass(kit, batch, injected):
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in kit.params.items()}
    values = torch_port.compute_activations(weights, kit.config, torch.tensor(batch[0]), [injected])
    torch.nn.functional.cross_entropy(
        values["logits"].flatten(0, 1), torch.tensor(batch[1]).flatten()
    ).backward()
    gradients = {"input_ids": batch[0], "targets": batch[1]} | {
        f"grad.{n}": x.grad for n, x in weights.items()
    }
    for forward in (values, {"logits": values["logits"]}, {}):
        report = npgpt2.check(kit, gradients | forward)
        assert report.mistakes == [torch_port.BUGS[injected][1]] and len(report.findings) == 1
        assert not forward or not any(name.startswith("grad.") for name in report.faults)


def test_backward_and_forward_bugs_are_both_named(kit, batch):
    port = numpy_port.Port(kit.params, 4, "gelu_without_3", epsilon=1e-6)
    assert npgpt2.check(kit, port.dump(*batch)).mistakes == ["epsilon", "GELU derivative without 3"]


def test_padding_rows_are_excluded_from_softmax(kit):
    params = kit.params | {"wte.weight": np.pad(kit.params["wte.weight"], [(0, 61), (0, 0)])}
    model = npgpt2.Model(npgpt2.Config(**vars(kit.config) | {"vocab_size": 192}), params)
    ids = np.arange(1, 9)
    correct = npgpt2.dump(model, ids, targets=ids + 1)
    assert correct["loss"] == pytest.approx(model.gradients(ids, ids + 1).loss, rel=1e-6)
    assert npgpt2.check(model, training_dumps.dump_training(model, ids, ids + 1)).mistakes == [
        "padding in the softmax"
    ]


def test_autograd_under_autocast_passes_on_gpt2(gpt2):
    autocast = torch.bfloat16
    ids = np.random.default_rng(0).integers(50257, size=(2, 33))
    values = transformers_port.dump_backward(
        transformers_port.load_model("openai-community/gpt2", torch.float32, "sdpa"),
        ids[:, :-1],
        ids[:, 1:],
        autocast,
    )
    for provided in (values, training_dumps.keep_parameters(values, gpt2)):
        assert (report := npgpt2.check(gpt2, provided)), report


def split_qkv(values, projections, is_transposed):
    """Return `values` with three tensors, named after `projections`, in place of each of c_attn."""
    result = {name: x for name, x in values.items() if "c_attn" not in name}
    for name in values.keys() - result.keys():
        for projection, part in zip(projections, np.split(values[name], 3), strict=True):
            result[name.replace("c_attn", projection)] = part.T if is_transposed else part
    return result


@pytest.mark.parametrize(
    ("projections", "is_transposed"),
    [
        (("q_proj", "k_proj", "v_proj"), False),
        (("mha.Query", "mha.Key", "mha.Value"), True),  # by value
    ],
)
def test_separate_qkv_gradients_are_compared(kit, batch, projections, is_transposed):
    values = training_dumps.keep_parameters(training_dumps.dump_training(kit, *batch), kit)
    values = split_qkv(values, projections, is_transposed)
    report = npgpt2.check(kit, values)
    assert report.passed and len(report.rows) == len(kit.params)
    name = f"grad.h.1.attn.{projections[0]}.weight"
    report = npgpt2.check(kit, {key: values[key] * (1 + (key == name)) for key in values})
    assert report.faults == ["grad.h.1.attn.c_attn.weight"]


def test_separate_qkv_updates_are_compared(kit, batch):
    for injected, expected in (((), []), (("l2_decay",), ["L2 decay"])):
        values = training_dumps.dump_training(kit, *batch, *injected, steps=3)
        values = split_qkv(training_dumps.keep_parameters(values, kit), ("wq", "wk", "wv"), True)
        report = npgpt2.check(kit, values)
        assert report.passed == (not injected) and report.mistakes == expected and not report.unplaced


@pytest.mark.parametrize(
    "injected",
    [
        ("decay_after_update", "epsilon_before_correction"),
        ("no_decay", "no_bias_correction"),
        ("decay_after_update", "epsilon_inside_root"),
    ],
)
def test_two_optimizer_bugs_are_named(kit, batch, injected):
    values = training_dumps.dump_training(kit, *batch, *injected)
    report = npgpt2.check(kit, select_tensors(values, ["targets", "step.3.*"]))
    assert set(report.mistakes) == {training_dumps.NAMES[one] for one in injected}


def test_silu_model_is_checked():
    model, oracle = tiny_pair(activation_function="silu")
    ids = np.arange(6).reshape(2, 3)
    values = transformers_port.dump_backward(oracle.float(), ids, ids + 1)
    assert npgpt2.check(model, values).passed
    gelu_model = npgpt2.Model(dataclasses.replace(model.config, activation_function="gelu_new"), model.params)
    activations = npgpt2.dump(gelu_model, ids, names="h.0.mlp.p*")
    assert "tanh GELU" in npgpt2.check(model, activations, "float32").mistakes


def test_wrong_square_gradient_is_read_in_the_layout_of_the_other_matrices(kit, batch):
    dump = training_dumps.keep_parameters(training_dumps.dump_training(kit, *batch, "reads_last_layer"), kit)
    report = npgpt2.check(kit, dump | {name: x.T for name, x in dump.items() if ".c_" in name})
    assert [[bug.name for bug in finding.bugs] for finding in report.findings] == [["wrong layer read"]]
