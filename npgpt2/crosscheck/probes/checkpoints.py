"""Create probes and write their checkpoint files.

A port is the GPT-2 implementation under test, and the reference is the model that it is compared with.
A probe is a synthetic checkpoint with input ids. A whole probe has every weight enabled, and a partial probe
only some, to isolate a bug. A bypass is a set of weights that makes attention or the MLP return its input.
"""

import fnmatch
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from npgpt2.checkpoint import llmc, raw
from npgpt2.checkpoint.formats import WEIGHTS_NAME
from npgpt2.checkpoint.save import encode_json, fill_missing_biases
from npgpt2.checkpoint.source import CONFIG_NAME
from npgpt2.checkpoint.tokenizer_files import get_tokenizer_files
from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.crosscheck.kit import RESIDUAL_STD, create_weights, sample_ids
from npgpt2.files import Chunks
from npgpt2.tokenizer import ALPHABET, Tokenizer
from npgpt2.tokenizer.spec import END_OF_TEXT
from npgpt2.validation import check_integer

FORMATS = ("safetensors", "llm.c", "raw")
HEAD_DIM = 64
DEFAULT_SIZES = {"vocab_size": 263, "n_layer": 3, "n_head": 2}
SEQ_LEN, LONG_SEQ_LEN = 12, 67  # the long input crosses a tile of 64 positions
ALIGNED_SEQ_LEN = 32  # llm.c and its ports use their tiled kernels only if the tile size divides the length
FITTED_CHANNEL_COUNT = 4  # well below SEQ_LEN, or a fitted head could explain any logits
DEEP_LAYER_COUNT = 12  # more than 10, so that sorting the layers' names as strings is detected
# Many bugs act like a slightly wrong epsilon. So in a partial probe the residual stream has variance 1, and
# errors as small as epsilon's effect there are tolerated.
RESIDUAL_GAIN, PARTIAL_PROBE_NOISE = 1 / RESIDUAL_STD, 1e-5


class Probe(NamedTuple):
    """A checkpoint, and the ids that a port runs on it."""

    name: str
    config: Config
    params: Params
    ids: Array
    parts: frozenset[str]  # the names of what it enables; a probe with a superset exposes all its bugs
    summary: str = "the whole model"
    noise: float = 0.0  # the relative error that it tolerates besides rounding
    is_head_fitted: bool = False  # whether the reference uses the head that fits the port's logits best

    def describe(self) -> str:
        """Return the number of ids and the model's sizes as text."""
        sizes = ", ".join(f"{name}={getattr(self.config, name)}" for name in (*DEFAULT_SIZES, "n_embd"))
        return f"{len(self.ids)} id(s), {sizes}"


def create_config(fields: Mapping[str, Any]) -> Config:
    """Return a config with the values in `fields`, and small defaults for the other model sizes."""
    for name in fields.keys() & {*DEFAULT_SIZES, "n_embd"}:
        check_integer(name, fields[name], 1)
    sizes = {**DEFAULT_SIZES, **fields}
    if "n_embd" in fields and "n_head" not in fields:
        sizes["n_head"] = 1 if fields["n_embd"] % HEAD_DIM else fields["n_embd"] // HEAD_DIM
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id"), sizes["vocab_size"] - 1)
    return Config(**{"n_embd": HEAD_DIM * sizes["n_head"], **token_ids, **sizes})


def create_whole_probes(config: Config, may_add_layers: bool) -> Iterator[Probe]:
    """Yield probes with all weights enabled: four input lengths, and a deep model if `may_add_layers`."""
    weights, shape = create_weights(config, 0), (1, min(LONG_SEQ_LEN, config.n_positions))
    [ids] = sample_ids(np.random.default_rng(0), config.vocab_size, shape)
    yield (whole := Probe("all", config, weights, ids[:SEQ_LEN], frozenset(weights)))
    yield whole._replace(name="one token", ids=ids[:1])
    yield whole._replace(name="aligned", ids=ids[:ALIGNED_SEQ_LEN])
    yield whole._replace(name="long", ids=np.array([*ids[2:], 0, config.vocab_size - 1][-len(ids) :]))
    if may_add_layers:
        deep = replace(config, n_layer=DEEP_LAYER_COUNT)
        yield whole._replace(name="deep", config=deep, params=create_weights(deep, 1))


def create_partial_probes(whole: Probe, bypass: Params) -> Iterator[Probe]:
    """Yield probes that enable wte and a part of `whole`, the simplest first.

    A disabled LayerNorm has weight 1 and bias 0. Any other disabled parameter is 0, unless `bypass` has it.
    """
    C, last = whole.config.n_embd, f"h.{whole.config.n_layer - 1}"
    attn, mlp = f"{last}.attn", f"{last}.mlp"
    enabled = {name: _rescale_weight(name, weight) for name, weight in whole.params.items()}
    # These zeros take no memory, and the reference recognizes them by their strides.
    disabled = {name: np.broadcast_to(np.float32(0), weight.shape) for name, weight in enabled.items()}
    disabled |= dict.fromkeys(fnmatch.filter(enabled, "*ln_?.weight"), np.ones(C, np.float32)) | bypass

    def create_probe(name: str, patterns: str, summary: str, overrides: Params | None = None) -> Probe:
        """Return the probe `name`, which enables the head, wte, the globs `patterns` and `overrides`."""
        globs = ["wte.*", "lm_head.*", *patterns.split()]
        params = {key: enabled[key] for glob in globs for key in fnmatch.filter(enabled, glob)}
        parts = frozenset([*params, *(f"{key} bypass" for key in bypass), *([name] if overrides else [])])
        params = disabled | params | (overrides or {})
        probe = Probe(name, whole.config, params, whole.ids, parts, summary, PARTIAL_PROBE_NOISE)
        return create_fitted_head_probe(probe) if whole.is_head_fitted else probe

    def create_attention_probe(name: str, query_key: Array, value: Array, summary: str) -> Probe:
        """Return a probe whose last attention has the matrix `query_key` for q and k, and `value` for v."""
        qkv = np.concatenate([query_key, query_key, value])
        return create_probe(
            name, "", summary, {f"{attn}.c_attn.weight": qkv, f"{attn}.c_proj.weight": identity}
        )

    identity, values = np.eye(C, dtype=np.float32), enabled[f"{attn}.c_attn.weight"][2 * C :]
    small_wte = {"wte.weight": whole.params["wte.weight"]}
    yield create_probe("wte", "", "only wte, the residual stream, ln_f without weights and the head")
    yield create_probe("wpe", "wpe.*", "the position embedding")
    yield create_probe("ln_f", "ln_f.*", "the weight and bias of ln_f")
    yield create_probe("residual", "*.ln_1.* *.ln_2.*", "ln_1 and ln_2, whose branches should add zero")
    yield create_probe("epsilon", "", "an embedding so small that LayerNorm's epsilon matters", small_wte)
    yield create_probe("mlp.weight", f"{mlp}.*.weight", f"the matrices and the activation of {mlp}")
    yield create_probe("mlp", f"{mlp}.* {last}.ln_2.*", f"{mlp} with its biases and ln_2")
    yield create_probe("attn.c_proj", f"{attn}.c_proj.* {attn}.*.bias", f"c_proj and the biases of {attn}")
    yield create_attention_probe("attn.mask", 0 * identity, identity, f"the mask and the softmax of {attn}")
    yield create_attention_probe("attn.v", 0 * identity, values, f"the values of {attn}, with equal scores")
    yield create_attention_probe(
        "attn.scale", identity / 2, identity, f"the scores of {attn}, with q equal to k"
    )
    yield create_probe("attn.weight", f"{attn}.*.weight", f"the matrices of {attn}")
    yield create_probe("attn", f"{attn}.* {last}.ln_1.*", f"{attn} with its biases and ln_1")
    yield create_probe("block", f"{last}.*", f"both branches of {last}")
    yield create_probe("all.mlp", "*.mlp.* *.ln_2.*", "the MLP of every layer")
    yield create_probe("all.attn", "*.attn.* *.ln_1.*", "the attention of every layer")


def create_fitted_head_probe(probe: Probe) -> Probe:
    """Return a copy of `probe` whose comparison does not depend on the port's LM head being correct.

    All but a few channels of ln_f's weight are zeroed, so the reference can fit a head to the port's logits.
    """
    weight = probe.params["ln_f.weight"]
    is_kept = np.arange(len(weight)) % -(-len(weight) // FITTED_CHANNEL_COUNT) == 0
    params = probe.params | {"ln_f.weight": weight * is_kept}
    return probe._replace(params=params, noise=PARTIAL_PROBE_NOISE, is_head_fitted=True)


def create_bypasses(config: Config) -> Iterator[Params]:
    """Yield three bypasses: for every attention, for every MLP, and for both.

    They propagate the embedding through a port that lacks a residual connection.
    """
    C, F = config.n_embd, config.intermediate_size
    identity = np.eye(C, dtype=np.float32)
    signs = np.eye(F, C, dtype=np.float32) - np.eye(F, C, -C, dtype=np.float32)  # gelu(x) - gelu(-x) is x
    attention = {"attn.c_attn": np.concatenate([8 * identity, identity, identity]), "attn.c_proj": identity}
    mlp = {"mlp.c_fc": signs, "mlp.c_proj": signs.T}
    for matrices in (attention, mlp, attention | mlp):
        yield {f"h.{i}.{name}.weight": x for i in range(config.n_layer) for name, x in matrices.items()}


def _rescale_weight(name: str, weight: Array) -> Array:
    """Return the weight `name`, scaled so that the residual stream is larger and the logits are not."""
    if name.startswith("ln_f"):
        return weight / np.float32(RESIDUAL_GAIN)
    return weight * np.float32(RESIDUAL_GAIN) if "c_proj" in name or not name.startswith("h.") else weight


@functools.lru_cache(1)
def _create_tokenizer(vocab_size: int) -> Tokenizer:
    """Return a byte-level BPE of `vocab_size` tokens (257 to 65,793), for loaders that require one."""
    all_pairs = itertools.product(ALPHABET[33:] + ALPHABET[:33], repeat=2)
    pairs = list(itertools.islice(all_pairs, max(vocab_size - 257, 0)))
    tokens = [*ALPHABET, *map("".join, pairs), END_OF_TEXT]
    return Tokenizer({token: index for index, token in enumerate(tokens)}, list(map(" ".join, pairs)))


def write_checkpoint(directory: Path, format: str, probe: Probe, with_masks: bool) -> None:
    """Write `probe` and a tokenizer into `directory`, in one of FORMATS, optionally with causal masks."""
    config, params = probe.config, fill_missing_biases(probe.config, probe.params)
    tokenizer = _create_tokenizer(config.vocab_size)
    files: dict[str, Chunks] = {name: [content] for name, content in get_tokenizer_files(tokenizer).items()}
    if format == "safetensors":
        tensors = {name: (x.T if name.startswith("h.") else x).copy() for name, x in params.items()}
        for layer in range(config.n_layer) if with_masks else ():
            tensors[f"h.{layer}.attn.bias"] = np.tri(config.n_positions, dtype=np.float32)[None, None]
        # Hand-written parsers rely on the header as the library writes it, with no spaces.
        safetensors.numpy.save_file(tensors, directory / WEIGHTS_NAME, {"format": "pt"})
        entries = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_ctx": config.n_positions}
        files[CONFIG_NAME] = encode_json(entries | vars(config))
    elif format == "llm.c":  # its programs hard-code these names
        files["gpt2_124M.bin"] = llmc.encode_checkpoint(config, params, llmc.FLOAT32_VERSION)
        files["gpt2_124M_bf16.bin"] = llmc.encode_checkpoint(config, params, llmc.BFLOAT16_VERSION)
        files["v1/gpt2_124M.bin"] = llmc.encode_checkpoint(config, params, llmc.UNPADDED_VERSION)
        token_count = min(len(tokenizer), config.vocab_size)
        files[llmc.TOKEN_TABLE_NAME] = [llmc.encode_token_table(tokenizer, token_count, token_count - 1)]
    else:
        manifest = {"format_version": 1, **raw.describe_config(config), "n_tokens": config.vocab_size}
        files |= raw.encode_manifest(manifest | {"weights": raw.describe_arrays("weights", params)})
        files |= raw.encode_arrays("weights", params)
    for name, chunks in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        with (directory / name).open("wb") as file:
            file.writelines(chunks)
