"""The conformance kit: files with a small GPT-2 and its expected tensors, to test an implementation against.

The weights are chosen so that each known implementation bug (see `crosscheck.bugs`) changes those tensors.
A `ModelVariant` is the reference model that computes them, and a dump is a set of named tensors.
"""

import dataclasses
import math

import numpy as np

from npgpt2.checkpoint import raw
from npgpt2.checkpoint.config import ExtraConfig
from npgpt2.checkpoint.save import make_model_files
from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.core.params import get_param_shapes
from npgpt2.crosscheck.adamw import KIT_HYPERPARAMETERS
from npgpt2.crosscheck.formats import write_new_directory
from npgpt2.crosscheck.graph import Phase, build_graph, get_loss_name, get_updated_name
from npgpt2.crosscheck.reference import ModelVariant, compute_reference, create_dump
from npgpt2.files import PathLike
from npgpt2.validation import check_integer

FORMAT_VERSION = 2
CONFIG = Config(vocab_size=131, n_embd=48, n_layer=3, n_head=4, bos_token_id=130, eos_token_id=130)
SEQ_LEN, DECODE_STEPS = 23, 5
BATCH_SHAPE, OPTIMIZER_STEPS = (2, 11), 3
RESIDUAL_STD = 0.005  # of what is added to the residual stream: its square is near LayerNorm's epsilon


def kit(directory: PathLike, *, seed: int = 0, scale_by_layer: bool = False) -> None:
    """Write the conformance kit into `directory`, which must be absent or empty.

    `seed` determines the weights and the inputs. `scale_by_layer` sets scale_attn_by_inverse_layer_idx.
    """
    check_integer("seed", seed, 0)
    config = dataclasses.replace(CONFIG, scale_attn_by_inverse_layer_idx=bool(scale_by_layer))
    params = create_weights(config, seed)
    variant = ModelVariant(params, config)
    ids = np.random.default_rng([seed, 1]).integers(1, config.vocab_size - 1, SEQ_LEN)
    activations = [name for name, node in build_graph(config, ()).items() if node.phase == Phase.FORWARD]
    groups = {
        "weights": params,
        "activations": compute_reference(variant, ids, activations),
        "training": _compute_training_dump(variant, seed),
    }
    decode = {f"decode/{step}": dump for step, dump in enumerate(_compute_decode_dumps(variant, ids))}
    manifest: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "seed": int(seed),
        **raw.describe_config(config),
    }
    manifest["input_ids"] = ids.tolist()
    manifest["adamw"] = KIT_HYPERPARAMETERS._asdict() | {"steps": OPTIMIZER_STEPS}
    manifest |= {group: raw.describe_arrays(group, arrays) for group, arrays in groups.items()}
    manifest["decode"] = [raw.describe_arrays(group, arrays) for group, arrays in decode.items()]
    files = make_model_files(config, params, ExtraConfig({}, {})) | raw.encode_manifest(manifest)
    for group, arrays in (groups | decode).items():
        files |= raw.encode_arrays(group, arrays)
    write_new_directory(directory, files)


def get_init_mean_std(name: str, config: Config) -> tuple[float, float]:
    """Return the mean and standard deviation of the normal distribution that initializes parameter `name`."""
    is_bias = name.endswith("bias")
    if "ln_" in name:
        scale = 50 * math.sqrt(48 / config.n_embd) if "ln_f" in name else 1  # for logits of order 1
        return scale * (not is_bias), scale * 0.3
    if not name.startswith("h."):
        return 0, 0.5 if is_bias else RESIDUAL_STD
    fan_in = config.intermediate_size if "mlp.c_proj" in name else config.n_embd
    std = (0.5 if is_bias else fan_in**-0.5) * (RESIDUAL_STD if "c_proj" in name else 1)
    return -1.5 * name.endswith("c_fc.bias"), std  # the GELU approximations differ most below zero


def create_weights(config: Config, seed: int) -> Params:
    """Return random float32 weights for `config` that expose every known bug."""
    rng = np.random.default_rng(seed)
    params = {
        name: rng.normal(*get_init_mean_std(name, config), shape).astype(np.float32)
        for name, shape in get_param_shapes(config).items()
    }
    for layer in range(config.n_layer):  # two neurons reach the range where exp overflows
        params[f"h.{layer}.mlp.c_fc.weight"][:2] *= 10
        if config.bias:
            params[f"h.{layer}.mlp.c_fc.bias"][:2] = (8, -8)[: config.intermediate_size]
        params[f"h.{layer}.mlp.c_proj.weight"][:, :2] /= 10
    return params


def sample_ids(rng: "np.random.Generator", vocab_size: int, shape: tuple[int, int]) -> Array:
    """Return random ids of `shape`, excluding the lowest and highest few, which may be pad tokens."""
    margin = min(4, vocab_size // 4)
    return rng.integers(margin, vocab_size - margin, shape)


def sample_batch(rng: "np.random.Generator", vocab_size: int, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Return random ids and targets of `shape`, with a repeated id and up to two ignored targets."""
    tokens = sample_ids(rng, vocab_size, (shape[0], shape[1] + 1))
    tokens[-1, shape[1] // 2] = tokens[-1, 0]
    ids, targets = tokens[:, :-1], tokens[:, 1:].copy()
    targets[0, 1:-1][:2] = -100
    return ids, targets


def _compute_training_dump(variant: ModelVariant, seed: int) -> dict[str, Array]:
    """Run AdamW on a random batch, and return step 1's tensors, the later losses and the final weights."""
    ids, targets = sample_batch(np.random.default_rng([seed, 2]), variant.config.vocab_size, BATCH_SHAPE)
    names = [*create_dump(variant, ids).graph, *map(get_loss_name, range(2, OPTIMIZER_STEPS + 1))]
    names += [get_updated_name(name, OPTIMIZER_STEPS) for name in variant.params]
    arrays = compute_reference(variant, ids, names, targets, OPTIMIZER_STEPS)
    return raw.add_batch_size(arrays) | {"adamw": np.array(KIT_HYPERPARAMETERS)}


def _compute_decode_dumps(variant: ModelVariant, ids: Array) -> list[dict[str, Array]]:
    """Return a dump for each greedy step after `ids`: all ids so far, and the last position's logits."""
    dumps = []
    for _ in range(DECODE_STEPS + 1):
        logits = compute_reference(variant, ids, ["logits"])["logits"][-1]
        dumps.append({"input_ids": ids, "logits": logits})
        ids = np.append(ids, logits.argmax())
    return dumps[1:]
