"""GPT-2, from token ids to logits.

`ctx` holds what every step needs: the weights, the config, and the current layer.
Read `ctx.tap("name", x)` as plain `x`, and `ctx.ops.f` as the function `f` of ops.py.
"""

import numpy as np

from npgpt2.core import Array, Params, Tap, identity_hook
from npgpt2.core.cache import Cache
from npgpt2.core.config import Config
from npgpt2.core.context import REFERENCE_OPS, ForwardContext, Ops
from npgpt2.core.params import get_head_name


def gpt2(ctx: ForwardContext, ids: Array, positions: Array) -> Array:  # [T] -> logits [T, V]
    return head(ctx, transformer(ctx, ids, positions))


def transformer(ctx: ForwardContext, ids: Array, positions: Array) -> Array:  # [T] -> [T, C]
    x = embed(ctx, ids, positions)
    for layer in range(ctx.config.n_layer):
        x = block(ctx.enter_layer(layer), x)
    return norm(ctx, "ln_f", x)


def embed(ctx: ForwardContext, ids: Array, positions: Array) -> Array:  # [T] -> [T, C]
    tokens = ctx.tap("embed", ctx.params["wte.weight"][ids])
    return tokens + ctx.tap("pos_embed", ctx.params["wpe.weight"][positions])


def block(ctx: ForwardContext, x: Array) -> Array:  # [T, C] -> [T, C]
    x = ctx.tap("resid_pre", x)
    x = x + self_attention(ctx, norm(ctx, "ln_1", x))
    x = ctx.tap("resid_mid", x)
    x = x + mlp(ctx, norm(ctx, "ln_2", x))
    return ctx.tap("resid_post", x)


def self_attention(ctx: ForwardContext, x: Array) -> Array:  # [T, C] -> [T, C]: reads earlier tokens
    qkv = project(ctx, "attn.c_attn", x)  # [T, 3 C]
    qkv = qkv.reshape(*x.shape[:-1], 3, ctx.config.n_head, -1)  # [T, 3, H, D]
    q = ctx.tap("attn.q", qkv[..., 0, :, :])  # [T, H, D]
    k = ctx.tap("attn.k", qkv[..., 1, :, :])
    v = ctx.tap("attn.v", qkv[..., 2, :, :])
    if ctx.cache is not None:
        k, v = ctx.cache.update(ctx.layer, ctx.cache_position, k, v)  # with the earlier tokens': [S, H, D]
    scale = ctx.config.get_attention_scale(ctx.layer)  # 1 / sqrt(D)
    z = ctx.tap("attn.z", ctx.ops.attention(q, k, v, ctx.cache_position, scale, ctx.tap))  # [T, H, D]
    z = z.reshape(x.shape)  # the heads, side by side
    return ctx.tap("attn.out", project(ctx, "attn.c_proj", z))


def mlp(ctx: ForwardContext, x: Array) -> Array:  # [T, C] -> [T, C]: each token alone
    x = ctx.tap("mlp.pre", project(ctx, "mlp.c_fc", x))  # [T, F]
    x = ctx.tap("mlp.post", ctx.ops.activation(x, ctx.config.activation))
    return ctx.tap("mlp.out", project(ctx, "mlp.c_proj", x))


def head(ctx: ForwardContext, x: Array) -> Array:  # [T, C] -> [T, V]
    return ctx.tap("logits", project(ctx, get_head_name(ctx.params), x))  # x @ wte.T


def norm(ctx: ForwardContext, name: str, x: Array) -> Array:  # the LayerNorm called `name`
    weight, bias = ctx.get_weights(name)
    return ctx.tap(name, ctx.ops.layer_norm(x, weight, bias, ctx.config.layer_norm_epsilon))


def project(ctx: ForwardContext, name: str, x: Array) -> Array:  # the linear layer called `name`
    weight, bias = ctx.get_weights(name)
    return ctx.ops.linear(x, weight, bias)


def forward(
    params: Params,
    config: Config,
    ids: Array,
    positions: Array | None = None,
    cache: Cache | None = None,
    ops: Ops = REFERENCE_OPS,
    tap: Tap = identity_hook,
) -> Array:
    """Return the logits of `ids`. Row t scores every token that could follow token t.

    With a `cache`, the ids are appended to the tokens that it holds. `positions`, if given, are the rows of
    wpe, and also where the ids go in the cache.
    """
    cache_position = np.broadcast_to(np.arange(ids.shape[-1], like=ids), ids.shape)  # 0, 1, 2, ...
    if cache is not None:
        cache_position = cache.get_next_positions(cache_position) if positions is None else positions
    ctx = ForwardContext(params, config, ops, tap, cache_position, cache)
    logits = gpt2(ctx, ids, cache_position if positions is None else positions)
    if cache is not None:
        cache.lengths[:] = cache_position[..., -1] + 1
    return logits
