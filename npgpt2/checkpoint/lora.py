"""Merge a LoRA adapter in peft's format into the weights of its base model."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from npgpt2.checkpoint import formats
from npgpt2.checkpoint.source import Source, add_error_context, find_local_path, read_json
from npgpt2.checkpoint.tensors import StoredTensor, split_rows
from npgpt2.checkpoint.weights import ATTENTION_MASK
from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.core.params import get_head_name, get_param_shapes
from npgpt2.errors import CheckpointError

ADAPTER_NAMES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# Options that are implemented, or that do not affect the logits. Any other must be unset.
KNOWN_OPTIONS = {
    *("base_model_name_or_path", "revision", "r", "rank_pattern", "lora_alpha", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("auto_mapping", "bias", "eva_config", "fan_in_fan_out", "inference_mode", "lora_bias", "lora_dropout"),
    *("megatron_core", "merge_weights", "peft_version", "qalora_group_size", "task_type", "use_rslora"),
}
# Other initializations, such as PiSSA, also change the base weights.
KNOWN_VALUES = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save)(?=\.)")
TENSOR_NAME = re.compile(r"(.*?)\.(weight|bias|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB])")


class Adapter:
    """A LoRA adapter, given the path of its adapter_config.json."""

    def __init__(self, path: Path) -> None:
        self.path, self.options = path, read_json(path)
        self.base_name: Any = self.options.get("base_model_name_or_path")
        self.base_revision = None if find_local_path(self.base_name) else self.options.get("revision")
        for key in ("peft_type", *self.options):
            value = self.options.get(key)
            if value and key not in KNOWN_OPTIONS and value not in KNOWN_VALUES.get(key, ()):
                raise CheckpointError(f"{path}: the adapter option {key}={value!r:.60} is not implemented")

    def merge(self, tensors: list[StoredTensor], config: Config, params: Params) -> tuple[Config, list[str]]:
        """Merge the adapter's `tensors` into `params`, in place.

        Return the updated config, and the names of unused tensors, such as those of a classification head.
        """
        with add_error_context(self.path.parent), np.errstate(all="ignore"):
            try:
                unexpected_keys = self._apply_tensors(tensors, params)
            except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
                raise CheckpointError(f"the adapter does not fit a GPT-2 ({error!r:.200})") from error
            vocab_size, is_tied = len(params["wte.weight"]), get_head_name(params) == "wte"
            config = dataclasses.replace(config, vocab_size=vocab_size, tie_word_embeddings=is_tied)
            for name, shape in get_param_shapes(config).items():
                if params[name].shape != shape:
                    raise CheckpointError(f"the adapter gives {name} shape {params[name].shape}, not {shape}")
                if not np.isfinite(params[name]).all():
                    raise CheckpointError(f"{name} holds NaN or infinity once the adapter is merged")
        return config, unexpected_keys

    def _apply_tensors(self, tensors: list[StoredTensor], params: Params) -> list[str]:
        """Apply full weights and then low-rank factors to `params`. Return the names of unused tensors."""
        unexpected_keys, replacements = [], []
        factors: dict[str, dict[str, Array]] = {}
        for tensor in (tensor for tensor in tensors if not ATTENTION_MASK.search(tensor.name)):
            match = TENSOR_NAME.fullmatch(PEFT_WRAPPERS.sub("", tensor.name))
            module, role = match.groups() if match else ("", "")
            name = module.removeprefix("transformer.")
            if name != "lm_head" and f"{name}.weight" not in params:
                if re.search(r"\b(h|wte|wpe|ln_f|lm_head)\.|lora_", tensor.name):
                    raise CheckpointError(f"the adapter's tensor {tensor.name!r:.100} is not a GPT-2's")
                unexpected_keys.append(tensor.name)
            elif role.startswith("lora_"):
                factors.setdefault(module, {})[role] = tensor.read().astype(np.float64)
            else:
                # modules_to_save trains a copy of a module, which overrides the original and is never tied.
                is_copy = any(copied in module for copied in self.options.get("modules_to_save") or ())
                replacements.append((is_copy and ".original_module." not in tensor.name, name, role, tensor))
        for is_copy, name, role, tensor in sorted(replacements):
            if is_copy:
                _untie_head(name, params)
            key = f"{get_head_name(params) if name == 'lm_head' else name}.{role}"
            array = tensor.read()
            params[key] = np.array(array.T if key.startswith("h.") else array, params[key].dtype, order="C")
        for module, module_factors in factors.items():
            self._add_factors(module, module_factors, params)
        return unexpected_keys

    def _add_factors(self, module: str, factors: dict[str, Array], params: Params) -> None:
        """Add the scaled product of the low-rank `factors` to the weight of `module` in `params`."""
        if not self._is_targeted(module):
            raise CheckpointError(f"the adapter has tensors for {module}, which its config does not target")
        name = module.removeprefix("transformer.")
        _untie_head(name, params)
        weight = params[f"{name}.weight"]
        if name in ("wte", "wpe"):  # an embedding is [in, out]
            left, right = factors["lora_embedding_A"].T, factors["lora_embedding_B"].T
        else:
            left, right = factors["lora_B.weight"], factors["lora_A.weight"]
        rank = self._get_module_option(module, "r", "rank_pattern")
        if not rank or (left.shape, right.shape) != ((len(weight), rank), (rank, weight.shape[1])):
            raise CheckpointError(
                f"the adapter's factors for {module} have shapes {left.shape} and {right.shape}, which do "
                f"not fit r={rank} and the weight of shape {weight.shape} in {self.base_name}"
            )
        alpha = self._get_module_option(module, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)
        for rows in split_rows(weight.shape):
            weight[rows] += scale * left[rows] @ right
        if self.options.get("lora_bias") and "lora_B.bias" in factors:
            params[f"{name}.bias"] += scale * factors["lora_B.bias"]

    def _get_module_option(self, module: str, key: str, pattern_key: str) -> Any:
        """Return the first entry of the option `pattern_key` that matches `module`, or else option `key`."""
        for pattern, value in (self.options.get(pattern_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.options.get(key, 8)  # peft's default for both r and lora_alpha

    def _is_targeted(self, module: str) -> bool:
        """Return whether the adapter's options select `module`, by peft's rules."""

        def matches(selector: str | list[str]) -> bool:
            if isinstance(selector, str):
                return selector == "all-linear" or bool(re.fullmatch(selector, module))
            return any(f".{module}".endswith(f".{suffix}") for suffix in selector)

        targets = self.options.get("target_modules") or ["c_attn"]
        layers = self.options.get("layers_to_transform")
        layer_names = [] if layers is None else [f"h.{layer}." for layer in np.atleast_1d(layers)]
        is_in_layers = not layer_names or module in targets or any(name in module for name in layer_names)
        return matches(targets) and is_in_layers and not matches(self.options.get("exclude_modules") or [])


def find_adapter(source: Source) -> Adapter | None:
    """Return the adapter in `source`, or None if it has none or the user named a file that is not part of it.

    Raise `CheckpointError` if `source` holds both an adapter and full weights, and no file was named.
    """
    path = source.find(ADAPTER_NAMES[0])
    if path is None or (source.selected_file and source.selected_file.name not in ADAPTER_NAMES):
        return None
    if not source.selected_file and (weights_name := formats.find_standard_weights(source)):
        raise CheckpointError(
            f"{source.name}: there is an adapter ({path.name}) beside {weights_name}, which may or may not "
            f"have it merged already: name one local file, {weights_name} or {ADAPTER_NAMES[1]}"
        )
    return Adapter(path)


def list_adapter_tensors(source: Source) -> list[StoredTensor]:
    """Return the tensors of the adapter in `source`."""
    name = next((name for name in ADAPTER_NAMES[1:] if name in source.list_files()), ADAPTER_NAMES[1])
    return formats.list_tensors(source, formats.fetch_weights(source, name))


def _untie_head(module_name: str, params: Params) -> None:
    """Give the head its own weight in `params`, if a change to `module_name` would otherwise affect both."""
    if module_name in ("wte", "lm_head") and "lm_head.weight" not in params:
        params["lm_head.weight"] = params["wte.weight"].copy()
