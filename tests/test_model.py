import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import npgpt2
from npgpt2.core.erf import erf
from npgpt2.kernels.float16 import FLOAT16_OPS
from tests.oracle import oracle_logits, pretrained_oracle, random_ids, tiny_pair


@pytest.mark.parametrize("shape", [(1,), (17,), (48,), (1, 9), (4, 7)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_small_model_matches_transformers(tiny, oracle, shape, dtype, tolerance):
    model, ids = tiny.to(dtype=dtype), random_ids(*shape)
    for logits in (npgpt2.forward(model.params, model.config, ids), model(ids), model(np.array(ids))):
        assert logits.dtype == dtype
        np.testing.assert_allclose(logits, oracle_logits(oracle, ids), rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_real_model_matches_transformers_over_the_whole_context(name):
    model = npgpt2.from_pretrained(name)
    ids = random_ids(1024, below=50257)
    expected = oracle_logits(pretrained_oracle(name), ids)
    assert expected.shape == (1024, 50257)
    assert np.abs(model(ids) - expected).max() < 5e-3
    assert np.abs(model.to(dtype="float64")(ids) - expected).max() < 1e-9


@pytest.mark.slow
def test_float32_log_probabilities_hold_on_text_that_amplifies_rounding(gpt2):
    """On repeated text, rounding shifts all of a position's logits alike, in transformers too."""
    ids = gpt2.tokenizer.encode(Path("LICENSE").read_text() * 5)[:1024]
    single, double = (torch.tensor(m(ids)).double().log_softmax(-1) for m in (gpt2, gpt2.to(dtype="float64")))
    assert (single - double).abs().max() < 1e-3


def test_gpt2_figures(gpt2):
    assert gpt2.num_parameters == 124_439_808
    expected = [-53.2292, -55.5639, -58.5087, -57.6649, -59.0031]
    np.testing.assert_allclose(gpt2("Hello world ")[-1, :5], expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["gelu_new", "gelu", "relu", "silu"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_no_activation_is_promoted_to_a_wider_dtype(kind, dtype):
    model, _ = tiny_pair(activation_function=kind)
    params, seen = {name: weight.astype(dtype) for name, weight in model.params.items()}, {}
    npgpt2.forward(params, model.config, [1, 2, 3], tap=lambda name, x: seen.setdefault(name, x))
    for name, x in seen.items():
        assert x.dtype == ("float32" if name.endswith(("scores", "pattern")) else dtype), name


def test_float16_statistics_do_not_overflow():
    x = np.array([[3000, -2000, 1, 2]], "float16")
    y = FLOAT16_OPS.layer_norm(x, np.ones(4, "float16"), None, 1e-5)
    np.testing.assert_allclose(y, torch.layer_norm(torch.tensor(x).double(), (4,)), atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float32", 3e-7)])
def test_erf(dtype, tolerance):
    x = np.linspace(-9, 9, 20001).astype(dtype)
    assert np.abs(erf(x) - torch.erf(torch.tensor(x).double()).numpy()).max() < tolerance


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("chunks", [[20], [1] * 20, [7, 1, 12]])
def test_cached_equals_uncached(tiny, batch, chunks):
    ids = np.array(random_ids(*batch, 20))
    positions = np.broadcast_to(np.arange(20), ids.shape)
    cache, edges = npgpt2.Cache.empty(tiny.params, tiny.config, *batch), np.cumsum(chunks)[:-1]
    parts = zip(np.split(ids, edges, -1), np.split(positions, edges, -1), strict=True)
    logits = [npgpt2.forward(tiny.params, tiny.config, part, at, cache) for part, at in parts]
    np.testing.assert_allclose(np.concatenate(logits, -2), tiny(ids), atol=1e-12)


def test_import_is_light():
    heavy = "{'torch', 'huggingface_hub', 'cupy', 'matplotlib', 'transformers'}"
    code = f"import sys, npgpt2.cli.dispatch as cli; cli.build_parser(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_positions_move_the_embedding_and_never_the_mask(tiny, oracle):
    ids = random_ids(4)
    for positions in (np.arange(4) + 3, [7, 0, 0, 2]):
        expected = oracle(
            torch.tensor([ids]), attention_mask=torch.ones(1, 4), position_ids=torch.tensor(positions)[None]
        )
        logits = npgpt2.forward(tiny.params, tiny.config, ids, positions)
        np.testing.assert_allclose(logits, expected.logits[0].detach(), atol=1e-9)


def test_default_positions_continue_after_the_kv_cache(tiny):
    ids, cache = random_ids(2, 9), npgpt2.Cache.empty(tiny.params, tiny.config, 2)
    run, expected = functools.partial(npgpt2.forward, tiny.params, tiny.config, cache=cache), tiny(ids)
    run([row[:5] for row in ids])
    np.testing.assert_allclose(run([row[5:7] for row in ids]), expected[:, 5:7], atol=1e-12)
    run([[ids[0][7]], [ids[1][2]]], [[7], [2]])  # the second row goes back
    np.testing.assert_allclose(run([[ids[0][8]], [ids[1][3]]])[:, 0], expected[[0, 1], [8, 3]], atol=1e-12)


@pytest.mark.parametrize(
    ("ids", "positions", "message"),
    [
        ([-1], None, "-1"),
        ([101], None, "101"),
        ([1.0], None, "integers"),
        ([[1], [2]], None, "1 row"),
        ([1], [-1], "-1"),
        ([1], [48], "48"),
        ([1, 2], [2], "shape"),
        ([1], [3], "holds"),
        ([1, 2], [1, 0], "count up"),
        ([1, 2, 3], None, "full"),
    ],
)
def test_forward_rejects_invalid_ids_and_positions(tiny, ids, positions, message):
    cache = npgpt2.Cache.empty(tiny.params, tiny.config, max_seq_len=4)
    npgpt2.forward(tiny.params, tiny.config, [5, 6], cache=cache)
    with pytest.raises(npgpt2.InputError, match=message):
        npgpt2.forward(tiny.params, tiny.config, ids, positions, cache)
    assert cache.lengths.tolist() == [2]
