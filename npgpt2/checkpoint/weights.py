"""Map a checkpoint's tensors to GPT-2's weights, validate them, and load them.

A weight's standard name is the one in transformers without a prefix, such as "h.0.ln_1.weight". A head is an
output layer, such as the LM head or a classifier. A chunk is a range of a tensor's rows that is read at once.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from npgpt2.checkpoint.config import AMBIGUOUS_GELU_MESSAGE, PartialConfig
from npgpt2.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, split_rows
from npgpt2.config import PRESETS, Config
from npgpt2.core import Array, Params
from npgpt2.core.params import get_param_shapes
from npgpt2.errors import CheckpointError, InputError
from npgpt2.runtime.devices import to_host
from npgpt2.runtime.memory import allocate_params

TRANSPOSE_TILE_ROWS = 16  # few enough to stay in cache
THREAD_COUNT = 4

# The first LayerNorm of a block. The text around the block's name is that of wrapper modules.
BLOCK_NORM = re.compile(r"(?P<prefix>.*\.|)(?P<blocks>h|trf_blocks)\.\d+\.(?P<infix>.*\.|)(ln_1|norm1)\.")
ATTENTION_MASK = re.compile(r"\.(attn\.bias|attn\.masked_bias|attn?\.mask)$")
# An unknown tensor with such a name would change the logits. Any other belongs to another head.
LANGUAGE_MODEL = re.compile(r"(h|wte|wpe|ln_f)\.|lm_head\.(weight|bias)$")
# From LLMs-from-scratch's module names to transformers'. attn.q, attn.k and attn.v are thirds of attn.c_attn.
FROM_SCRATCH_NAMES = {
    **{"tok_emb": "wte", "pos_emb": "wpe", "trf_blocks": "h", "out_head": "lm_head"},
    **{"norm1": "ln_1", "norm2": "ln_2", "final_norm": "ln_f", "scale": "weight", "shift": "bias"},
    **{"att": "attn", "qkv": "c_attn", "proj": "c_proj", "out_proj": "c_proj"},
    **{"w_q": "q", "w_k": "k", "w_v": "v", "W_query": "q", "W_key": "k", "W_value": "v"},
    **{"ff": "mlp", "mlp.layers.0": "mlp.c_fc", "mlp.layers.2": "mlp.c_proj"},
}


class StoredWeights:
    """A checkpoint's tensors by standard name. Only `load` keeps values in memory.

    `unexpected_keys` lists the tensors of heads other than the LM head. They are skipped, as in transformers.
    """

    def __init__(self, tensors: list[StoredTensor]) -> None:
        self.tensors, prefix, is_from_scratch = _rename_tensors(tensors)
        self.is_qkv_split = "h.0.attn.q.weight" in self.tensors
        qkv = self.tensors.get("h.0.attn.c_attn.weight")  # never square, so it shows the orientation
        self.is_transposed = bool(qkv and len(qkv.shape) == 2 and qkv.shape[0] < qkv.shape[1])  # [in, out]
        self.layout = "transformers" if self.is_transposed else "nanoGPT"
        if is_from_scratch:
            self.layout = f"from-scratch, {'split' if self.is_qkv_split else 'fused'}"
        if "wte.weight" not in self.tensors and "lm_head.weight" in self.tensors:  # tied, and stored once
            self.tensors["wte.weight"] = self.tensors.pop("lm_head.weight")

        other_heads = [name for name in self.tensors if not LANGUAGE_MODEL.match(name)]
        if self.layout != "transformers":
            other_heads = []
        elif prefix not in ("", "transformer."):  # a custom wrapper may have its own name for the LM head
            vocab_size = self._get_matrix_shape("wte.weight")[0]
            other_heads = [name for name in other_heads if vocab_size not in self.tensors[name].shape]
        self.unexpected_keys = [self.tensors.pop(name).name for name in other_heads]

    def infer_config(self, partial: PartialConfig) -> Config:
        """Return the config `partial`, completed with the sizes, biases and weight tying of the tensors."""
        for tensor in self.tensors.values():
            if tensor.dtype not in FLOAT_DTYPES:
                raise CheckpointError(f"{tensor.name!r} is stored as {tensor.dtype}, not as floating point")
        sizes, fields = self._infer_sizes(), partial.fields
        if "n_head" not in fields:
            raise _make_missing_config_error(sizes, partial)
        config = partial.to_config(**sizes | fields)
        for name, size in sizes.items():
            declared = config.intermediate_size if name == "n_inner" else getattr(config, name)
            if declared != size:
                raise InputError(f"{partial.name} has {name} {declared}, but the tensors have {size}")
        inferred: dict[str, Any] = sizes | self._infer_biases(partial)
        if sizes["n_inner"] == 4 * sizes["n_embd"]:
            inferred["n_inner"] = None
        if not inferred["bias"] and not partial.is_preset and "activation_function" not in fields:  # nanoGPT
            raise InputError(AMBIGUOUS_GELU_MESSAGE)
        # As in transformers, a head that differs from the embedding is used whatever the config says.
        is_tied = fields.get("tie_word_embeddings", True) and self._is_head_tied()
        return partial.to_config(**inferred | fields | {"tie_word_embeddings": is_tied})

    def load(self, config: Config, dtype: DTypeLike) -> Params:
        """Return the weights of `config` as `dtype`, with matrices as [out, in]."""
        params = allocate_params(config, dtype)
        chunks = self._list_chunks(params)
        self._check_unused_tensors(config, {tensor.name for tensor, _, _ in chunks})
        with suppress(RuntimeError), ThreadPoolExecutor(THREAD_COUNT) as pool:
            list(pool.map(lambda chunk: _read_chunk(*chunk), chunks))
            return params
        for chunk in chunks:  # no thread could be started
            _read_chunk(*chunk)
        return params

    def equals(self, params: Params) -> bool:
        """Return whether the files still contain exactly `params`, which has the shapes from `load`."""
        for tensor, rows, view in self._list_chunks(params):
            actual, bits_dtype = to_host(view), f"u{view.dtype.itemsize}"
            _read_chunk(tensor, rows, stored := np.empty_like(actual))
            if not np.array_equal(stored.view(bits_dtype), actual.view(bits_dtype)):
                return False
        return True

    def list_unknown_names(self) -> list[str]:
        """Return the stored names of the tensors that would affect the logits, but are not GPT-2's."""
        weight_names = get_param_shapes(Config(n_layer=1, tie_word_embeddings=False))
        known = {"lm_head.bias", *(part for name in weight_names for part in self._get_part_names(name))}
        return [x.name for name, x in self.tensors.items() if re.sub(r"^h\.\d+", "h.0", name) not in known]

    def _get_part_names(self, name: str) -> list[str]:
        """Return the names of the tensors whose rows, concatenated, form the weight `name`."""
        is_split = self.is_qkv_split and "c_attn" in name
        return [name.replace("c_attn", part) for part in "qkv"] if is_split else [name]

    def _get_tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            unknown = ", ".join(f"{name!r:.100}" for name in self.list_unknown_names()[:4])
            raise CheckpointError(f"the tensor for {name} is missing{unknown and '; unknown: '}{unknown}")
        return self.tensors[name]

    def _get_matrix_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the matrix `name` as [out, in]."""
        tensor = self._get_tensor(name)
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise CheckpointError(f"{tensor.name!r} has shape {tensor.shape}, and should be a matrix")
        return tensor.shape[::-1] if self.is_transposed and name.startswith("h.") else tensor.shape

    def _list_chunks(self, params: Params) -> list[tuple[StoredTensor, slice, Array]]:
        """Return each chunk as (tensor, rows, destination view in `params`). Raise on a shape mismatch."""
        chunks = []
        for name, weight in params.items():
            part_names = self._get_part_names(name)
            row_count = len(weight) // len(part_names)
            for index, part_name in enumerate(part_names):
                view = weight[index * row_count : (index + 1) * row_count]
                view = view.T if self.is_transposed and name.startswith("h.") else view
                if (tensor := self._get_tensor(part_name)).shape != view.shape:
                    raise CheckpointError(f"{tensor.name!r} has shape {tensor.shape}, not {view.shape}")
                chunks += [(tensor, rows, view[rows]) for rows in split_rows(view.shape)]
        return chunks

    def _infer_sizes(self) -> dict[str, int]:
        return {
            "vocab_size": self._get_matrix_shape("wte.weight")[0],
            "n_positions": self._get_matrix_shape("wpe.weight")[0],
            "n_embd": self._get_matrix_shape("wte.weight")[1],
            "n_layer": len({name.split(".")[1] for name in self.tensors if re.match(r"h\.\d+\.", name)}),
            "n_inner": self._get_matrix_shape("h.0.mlp.c_fc.weight")[0],
        }

    def _infer_biases(self, partial: PartialConfig) -> dict[str, bool]:
        """Return the config fields `bias` and `qkv_bias`, according to which bias tensors are stored.

        All-zero biases count as absent if the field is false in `partial.defaults`, as `Model.save` writes.
        """
        all_biases = [name for name in self.tensors if name.endswith(".bias")]
        qkv_biases = [name for name in all_biases if re.search(r"\.(c_attn|q|k|v)\.", name)]
        fields = {"bias": bool(all_biases), "qkv_bias": bool(qkv_biases) or not all_biases}
        for field, names in (("bias", all_biases), ("qkv_bias", qkv_biases)):
            if partial.defaults.get(field) is False:
                fields[field] = any(self.tensors[name].read().any() for name in names)
        return fields

    def _is_head_tied(self) -> bool:
        embedding, head = self.tensors["wte.weight"], self.tensors.get("lm_head.weight")
        if head is None or head.shape != embedding.shape:
            return head is None
        return all(np.array_equal(embedding.read(rows), head.read(rows)) for rows in split_rows(head.shape))

    def _check_unused_tensors(self, config: Config, used_names: set[str]) -> None:
        """Raise unless each tensor outside `used_names` is a copy of a tied head, or a bias of zeros."""
        unknown_names = self.list_unknown_names()
        for name, tensor in sorted(self.tensors.items()):
            if tensor.name in used_names or name == "lm_head.weight":
                continue
            if tensor.name in unknown_names or (name == "lm_head.bias" and tensor.read().any()):
                raise CheckpointError(f"the tensor {tensor.name!r:.100} is unknown: GPT-2 has no such weight")
            if tensor.read().any():
                key = "qkv_bias" if config.bias else "bias"
                raise InputError(f"the config has {key} false, but there is a tensor {tensor.name!r}")


def _rename_tensors(tensors: list[StoredTensor]) -> tuple[dict[str, StoredTensor], str, bool]:
    """Return (`tensors` by standard name, prefix, whether they had the names of LLMs-from-scratch).

    The prefix is the text before the blocks' stored names, such as "transformer.". Causal masks are dropped.
    """
    for tensor in tensors:
        if re.search(r"\blora_", tensor.name):
            raise CheckpointError(
                f"the tensor {tensor.name!r:.100} is unknown: it belongs to a LoRA adapter, which loads only "
                "from peft's adapter_model.safetensors with its adapter_config.json"
            )
    matches = [match for tensor in tensors if (match := BLOCK_NORM.match(tensor.name))]
    if standard_matches := [match for match in matches if match["prefix"] == "transformer."]:
        matches = standard_matches  # as in transformers, any other blocks belong to another head
    prefixes = sorted({match["prefix"] for match in matches})
    if not prefixes:
        examples = ", ".join(f"{tensor.name!r:.60}" for tensor in tensors[:3]) or "there are none"
        raise CheckpointError(f"the tensors are not those of a GPT-2 in any known layout ({examples})")
    if len(prefixes) > 1:
        raise CheckpointError(f"there are several models, under the prefixes {prefixes!r:.200}")
    is_from_scratch = matches[0]["blocks"] == "trf_blocks"
    outer_wrappers = "|".join(map(re.escape, [*prefixes[0].split(".")[:-1], "transformer"]))
    inner_wrappers = {part for match in matches for part in match["infix"].split(".")}

    renamed: dict[str, StoredTensor] = {}
    for tensor in tensors:
        first, *rest = re.sub(rf"^(({outer_wrappers})\.)*", "", tensor.name).split(".")
        # torch's own wrappers, such as _orig_mod, are private attributes, and may enclose any module.
        modules = [part for part in rest[:-1] if part not in inner_wrappers and not part.startswith("_")]
        name = ".".join(["", first, *modules, *rest[-1:], ""])
        for old, new in FROM_SCRATCH_NAMES.items() if is_from_scratch else ():
            name = name.replace(f".{old}.", f".{new}.")
        name = name[1:-1]
        if not ATTENTION_MASK.search(name) and (other := renamed.setdefault(name, tensor)) is not tensor:
            raise CheckpointError(f"one weight is stored twice, as {other.name!r} and {tensor.name!r}")
    return renamed, prefixes[0], is_from_scratch


def _make_missing_config_error(sizes: dict[str, int], partial: PartialConfig) -> InputError:
    cause = f"{partial.name} has no n_head" if partial.name else "there is no config.json"
    advice = 'pass config= (--config) a dict or JSON like {"n_head": 4, "activation_function": "gelu_new"}'
    for name, preset in PRESETS.items():
        if (preset.n_embd, preset.n_layer) == (sizes["n_embd"], sizes["n_layer"]):
            advice = (
                f'the shapes fit config="{name}" (--config {name}); for nanoGPT\'s erf GELU, pass a dict '
                f'or JSON with {{"n_head": {preset.n_head}, "activation_function": "gelu"}}'
            )
    return InputError(f"{cause}, and tensors do not show the number of heads or the kind of GELU: {advice}")


def _read_chunk(tensor: StoredTensor, rows: slice, out: Array) -> None:
    """Read `rows` of `tensor` into `out`, which may be a transposed view."""
    with np.errstate(all="ignore"):
        values = tensor.read(rows).astype(out.dtype, copy=False)
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor.name!r} holds NaN, infinity, or a value too large for {out.dtype}")
    step = len(values) if out.flags.c_contiguous else TRANSPOSE_TILE_ROWS
    for start in range(0, len(values), step):
        out[start : start + step] = values[start : start + step]
