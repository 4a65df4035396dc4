"""The search injects bugs on top of each other, into any model: none may raise."""

import numpy as np
import pytest

import npgpt2
from npgpt2.crosscheck.bugs import list_common_bugs, loading
from npgpt2.crosscheck.bugs.precision import list_precision_bugs
from npgpt2.crosscheck.bugs.saved_tensors import list_saved_tensor_bugs
from npgpt2.crosscheck.graph import Phase
from npgpt2.crosscheck.reference import Interpreter, ModelVariant, compute_reference, create_dump
from npgpt2.crosscheck.rewrites import apply_bugs

SIZES = {"n_embd": 6, "n_head": 2, "n_layer": 2, "vocab_size": 11, "n_positions": 5}


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        pytest.param({}, (2, 5), marks=pytest.mark.slow),
        ({"n_embd": 9, "n_head": 3, "n_inner": 9, "bias": False, "tie_word_embeddings": False}, (1, 1)),
        ({"n_layer": 1, "n_head": 1, "qkv_bias": False, "activation_function": "relu"}, (3, 2)),
        ({"n_layer": 1, "activation_function": "silu"}, (1, 2)),
    ],
)
@np.errstate(all="ignore")
def test_any_bugs_can_be_injected_together(options, shape):
    model, rng = npgpt2.from_config(SIZES | options, seed=0), np.random.default_rng(0)
    variant, ids = ModelVariant(model.params, model.config), rng.integers(11, size=shape)
    targets = np.where(np.arange(ids.size).reshape(shape) == 1, -100, ids)
    inputs = create_dump(variant, ids, targets, step_count=2)
    tensors = compute_reference(variant, ids, inputs.graph, targets, step_count=2)
    dump = inputs.with_tensors({name: x for name, x in tensors.items() if rng.random() < 0.3})
    activations = [node for node in dump.graph.values() if node.phase == Phase.FORWARD]
    bugs = [
        *list_common_bugs(variant, dump, shape[1] // 2),
        *list_precision_bugs(variant),
        *list_saved_tensor_bugs(variant, list(dump.graph.values())),
        *loading.list_global_loading_bugs(variant),
        *loading.list_layer_mixups(variant, activations),
        *loading.list_parameter_bugs(variant, activations),
    ]
    for indices in np.array_split(rng.permutation(len(bugs)), len(bugs) // 4):
        interpreter = Interpreter(apply_bugs(variant, [bugs[i] for i in indices]), dump, np.float32)
        assert [name for name, _ in interpreter.run(dump.graph)] == list(dump.graph)
