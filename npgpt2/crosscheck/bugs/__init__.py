"""The catalog of known bugs in ports, which are other implementations of GPT-2.

A dump holds a port's inputs and tensors. A variant is the reference model, possibly with bugs injected.
The common bugs are tried on every mismatch between the two. The search then falls back on longer lists: the
bugs in loading.py, precision.py and saved_tensors.py.
"""

from npgpt2.crosscheck.bugs import attention, backward, embeddings, layers, loss, optimizer, residual
from npgpt2.crosscheck.dump import Dump
from npgpt2.crosscheck.reference import ModelVariant
from npgpt2.crosscheck.rewrites import Bug


def list_common_bugs(variant: ModelVariant, dump: Dump, decode_start: int = 0) -> list[Bug]:
    """Return the bugs that `variant` can have on the inputs of `dump`, in order of preference.

    `decode_start` is the prefill length, at which KV cache bugs start. With 0, most of those are omitted.
    """
    return [
        *layers.list_layer_norm_bugs(variant.config),
        *layers.list_mlp_bugs(variant.config),
        *layers.list_projection_bugs(variant),
        *attention.list_head_bugs(variant.config),
        *embeddings.list_embedding_bugs(variant, dump, decode_start),
        *residual.list_residual_bugs(variant.config),
        *attention.list_mask_bugs(variant.config, decode_start, dump.seq_len),
        *loss.list_loss_bugs(variant, dump),
        *backward.list_derivative_bugs(variant.config),
        *backward.list_accumulation_bugs(variant),
        *optimizer.list_optimizer_bugs(),
    ]
