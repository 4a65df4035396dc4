"""The weights: a flat dict under the checkpoint's names. Every matrix is [out, in], as in torch's Linear."""

from npgpt2.core import Array, Params
from npgpt2.core.config import Config


def get_param_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of every weight."""
    V, C, F = config.vocab_size, config.n_embd, config.intermediate_size
    block = {
        "ln_1": (C,),
        "attn.c_attn": (3 * C, C),
        "attn.c_proj": (C, C),
        "ln_2": (C,),
        "mlp.c_fc": (F, C),
        "mlp.c_proj": (C, F),
    }
    layers = {f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (V, C), "wpe.weight": (config.n_positions, C)}
    for name, shape in (layers | {"ln_f": (C,)}).items():
        shapes[f"{name}.weight"] = shape
        if config.bias and (config.qkv_bias or not name.endswith("c_attn")):
            shapes[f"{name}.bias"] = shape[:1]
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (V, C)
    return shapes


def get_head_name(params: Params) -> str:
    """Return the name of the head's layer. GPT-2's is tied: it multiplies by the token embedding again."""
    return "lm_head" if "lm_head.weight" in params else "wte"


def get_head_weight(params: Params) -> Array:  # [V, C]
    return params[f"{get_head_name(params)}.weight"]
