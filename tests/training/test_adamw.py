import copy
import pickle
import signal

import numpy as np
import pytest
import torch

import npgpt2
from tests.oracle import random_ids


@pytest.mark.parametrize("options", [{}, {"lr": 0.05, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 3.0}])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 2e-6)])
def test_steps_match_torch(options, dtype, tolerance):
    rng = np.random.default_rng(0)
    params = {"big": rng.standard_normal((301, 1009)).astype(dtype).T, "small": np.ones(3, dtype)}
    torch_params = {name: torch.tensor(x) for name, x in params.items()}
    optimizer, oracle = npgpt2.AdamW(params, **options), torch.optim.AdamW(torch_params.values(), **options)
    for step in range(6):
        grads = {name: rng.standard_normal(x.shape).astype(dtype) / 10**step for name, x in params.items()}
        for name, x in torch_params.items():
            x.grad = torch.tensor(grads[name])
        if step == 3:
            optimizer.lr = oracle.param_groups[0]["lr"] = 0.02
        optimizer.step(grads)
        oracle.step()
        for name, x in params.items():
            np.testing.assert_allclose(x, torch_params[name], rtol=0, atol=tolerance)
            np.testing.assert_array_equal(grads[name], torch_params[name].grad)


def test_omitted_weights_are_frozen(tiny):
    model, ids = copy.deepcopy(tiny), random_ids(20)
    optimizer = npgpt2.AdamW(
        {name: x for name, x in model.params.items() if name.startswith("h.2.")}, lr=0.01
    )
    for _ in range(5):
        optimizer.step(model.gradients(ids).params)
    assert model.gradients(ids).loss < tiny.gradients(ids).loss - 1
    for name, x in model.params.items():
        assert np.array_equal(x, tiny.params[name]) != name.startswith("h.2.")


@pytest.mark.parametrize("invalid", [{}, {"b": np.ones(1)}, {"b": [1.0, 1.0]}])
def test_invalid_gradient_changes_nothing(invalid):
    params = {"a": np.ones(2), "b": np.ones(2)}
    optimizer = npgpt2.AdamW(params)
    with pytest.raises(npgpt2.InputError, match="gradient for b"):
        optimizer.step({"a": np.ones(2)} | invalid)
    assert (params["a"].tolist(), optimizer.steps) == ([1, 1], 0)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"betas": (0.9, 1)},
        {"betas": 0.9},
        {"eps": None},
        {"params": {}},
        {"params": {"a": np.ones(2, int)}},
    ],
)
def test_invalid_arguments_raise(options):
    with pytest.raises(npgpt2.InputError):
        npgpt2.AdamW(**{"params": {"a": np.ones(2)}} | options)


def test_training_resumes_from_state_and_rejects_copied_weights(tiny, tmp_path):
    model, ids = copy.deepcopy(tiny), random_ids(20)
    optimizer = npgpt2.AdamW(model.params)
    optimizer.step(model.gradients(ids).params)
    np.savez(tmp_path / "state.npz", **optimizer.state_dict())
    reloaded, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(optimizer))
    with pytest.raises(npgpt2.InputError, match="not the model's"):
        unpickled.step(reloaded.gradients(ids).params)
    resumed = npgpt2.AdamW(reloaded.params)
    resumed.load_state_dict(np.load(tmp_path / "state.npz"))
    for each_optimizer, each_model in ((optimizer, model), (resumed, reloaded)):
        each_optimizer.step(each_model.gradients(ids).params)
    np.testing.assert_array_equal(reloaded(ids), model(ids))
    with pytest.raises(npgpt2.InputError, match="steps"):
        resumed.load_state_dict(model.params)
    with pytest.raises(npgpt2.InputError, match="two names"):
        npgpt2.AdamW(model.params | {"lm_head.weight": model.params["wte.weight"]})


def create_optimizer():
    """Return an optimizer after one step, and its gradients."""
    optimizer = npgpt2.AdamW({name: np.ones(3, "float32") for name in "abc"})
    optimizer.step(gradients := {name: np.arange(3, dtype="float32") for name in "abc"})
    return optimizer, gradients


def get_state(optimizer):
    return copy.deepcopy((dict(optimizer.params), dict(optimizer.state_dict())))


def call_during_update(monkeypatch, function):
    monkeypatch.setattr("npgpt2.training.adamw.get_kernels", lambda weight: function())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, 1e300])
def test_non_finite_gradient_changes_nothing(value):
    optimizer, gradients = create_optimizer()
    before = get_state(optimizer)
    with pytest.raises(npgpt2.NumericalError, match="gradient for c"):
        optimizer.step(gradients | {"c": np.array([0, value, 0])})
    np.testing.assert_equal(get_state(optimizer), before)


def test_state_dict_raises_if_step_count_would_overwrite_moments():
    with pytest.raises(npgpt2.InputError, match="named 'steps'"):
        npgpt2.AdamW({"steps": np.ones(3)}).state_dict()


def test_empty_weight_is_skipped():
    params = {"a": np.ones(0), "b": np.ones(1)}
    npgpt2.AdamW(params, lr=0.5, weight_decay=0).step({"a": np.ones(0), "b": np.ones(1)})
    assert params["b"] == pytest.approx(0.5)


def test_zero_gradient_with_zero_eps_gives_no_nan():
    params = {"a": np.ones(2)}
    npgpt2.AdamW(params, eps=0, weight_decay=0).step({"a": np.zeros(2)})
    assert params["a"].tolist() == [1, 1]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_is_handled_after_complete_step(monkeypatch, signal_number):
    (optimizer, gradients), (expected, _) = create_optimizer(), create_optimizer()
    expected.step(gradients)
    call_during_update(monkeypatch, lambda: signal.raise_signal(signal_number))
    original_handler = signal.signal(signal_number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(gradients)
        assert signal.getsignal(signal_number) is signal.default_int_handler
    finally:
        signal.signal(signal_number, original_handler)
    np.testing.assert_equal(get_state(optimizer), get_state(expected))


def test_optimizer_raises_after_failed_step_until_state_is_loaded(monkeypatch):
    optimizer, gradients = create_optimizer()
    state = optimizer.state_dict()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        call_during_update(patch, lambda: 1 / 0)
        optimizer.step(gradients)
    for call in (optimizer.state_dict, lambda: optimizer.step(gradients)):
        with pytest.raises(npgpt2.Error, match="step 2 failed partway"):
            call()
    optimizer.load_state_dict(state)
    optimizer.step(gradients)
    assert optimizer.steps == 2


@pytest.mark.parametrize("invalid", [{"c": np.full((2, 3), np.nan)}, {"c": -np.ones((2, 3))}, {"steps": -1}])
def test_invalid_state_changes_nothing(invalid):
    optimizer, _ = create_optimizer()
    before = get_state(optimizer)
    with pytest.raises(npgpt2.InputError, match="state"):
        optimizer.load_state_dict(optimizer.state_dict() | {"a": np.ones((2, 3))} | invalid)
    np.testing.assert_equal(get_state(optimizer), before)


@pytest.mark.parametrize("prefix", ["", "h.2."])
@pytest.mark.parametrize("prepare", [tuple, copy.deepcopy])
def test_optimizer_pickled_with_loaded_model_trains_it(tiny, tmp_path, prefix, prepare):
    tiny.save(tmp_path)
    model, ids = npgpt2.from_pretrained(tmp_path), random_ids(20)
    params = {name: weight for name, weight in model.params.items() if name.startswith(prefix)}
    model, optimizer = pickle.loads(pickle.dumps(prepare((model, npgpt2.AdamW(params, lr=0.01)))))
    for _ in range(5):
        optimizer.step({name: x.clip(-1, 1) for name, x in model.gradients(ids).params.items()})
    assert model.gradients(ids).loss < tiny.gradients(ids).loss - 1
