"""A GPT-2 with a KV cache, an attention mask and a loss. `switches` select its bugs and conventions."""

import torch
import torch.nn.functional as F
from torch import nn

V, P, C, H, L = 67, 16, 24, 4, 2


class Block(nn.Module):
    def __init__(self, switches):
        super().__init__()
        self.switches, self.ln_1, self.ln_2 = switches, nn.LayerNorm(C), nn.LayerNorm(C)
        self.qkv, self.out = nn.Linear(C, 3 * C), nn.Linear(C, C)
        self.mlp = nn.Sequential(nn.Linear(C, 40), nn.GELU("tanh"), nn.Linear(40, C))

    def forward(self, x, past, mask):
        q, *new = self.qkv(self.ln_1(x)).unflatten(-1, (3, H, -1)).permute(2, 0, 3, 1, 4)
        (k, v), present = self.extend(past, torch.stack(new))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        x = x + self.out((self.normalize(scores, mask) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x)), present

    def extend(self, past, new):
        if past is None:
            return new, new
        kv = torch.cat([past.flip(0) if "swapped" in self.switches else past, new], 3)
        if "values_prepended" in self.switches:
            kv = torch.stack([kv[0], torch.cat([new[1], past[1]], 2)])
        if "truncated" in self.switches:
            kv = kv[:, :, :, -12:]
        present = new if "returns_new" in self.switches else past if "stale" in self.switches else kv
        return new if "unused_cache" in self.switches else kv, present

    def normalize(self, scores, mask):
        switches, (T, S) = self.switches, scores.shape[-2:]
        allowed = torch.ones(T, S, dtype=torch.bool).tril(0 if "top_left" in switches else S - T)
        if ("no_chunk_mask" in switches and S > T) or ("no_step_mask" in switches and T == 1):
            allowed = torch.ones_like(allowed)
        if "long_mask" in switches and S > T:
            allowed = torch.ones(T, S + 1, dtype=torch.bool)
        if "square_mask" in switches:
            allowed = torch.ones(T, T, dtype=torch.bool).tril()
        if mask is None or "unused_mask" in switches or ("prefill_mask_only" in switches and S > T):
            return scores.masked_fill(~allowed, -1e4).softmax(-1)
        if mask.ndim == 4:
            return scores.masked_fill(~mask.bool(), -1e4).softmax(-1)
        mask = mask[:1] if "first_row" in switches else mask[:, 1:].T if "other_shape" in switches else mask
        keys = mask[:, None, :, None] if "on_queries" in switches else mask[:, None, None, :]
        if "additive" in switches:
            return (scores.masked_fill(~allowed, -2e4) + keys).softmax(-1)
        if "after_softmax" in switches:
            return scores.masked_fill(~allowed, -1e4).softmax(-1) * keys
        keys = keys == 0 if "inverted" in switches else keys != 0
        if "every_other_key" in switches:
            keys = torch.arange(S) % 2 == 0
        if "zero_rows" in switches:  # as scaled_dot_product_attention gives for a query with no key
            return scores.masked_fill(~(allowed & keys), -torch.inf).softmax(-1).nan_to_num()
        allowed = keys if "replaces_causal" in switches else allowed & keys
        return scores.masked_fill(~allowed, -torch.inf if "infinite" in switches else -1e4).softmax(-1)


class Model(nn.Module):
    """Subclasses give it a signature."""

    def __init__(self, *switches):
        super().__init__()
        self.switches, self.wte, self.wpe = switches, nn.Embedding(V, C), nn.Embedding(P, C)
        self.blocks, self.ln_f = nn.ModuleList(Block(switches) for _ in range(L)), nn.LayerNorm(C)

    def run(self, ids, cache=None, mask=None, positions=None):
        switches = self.switches
        start = cache[0].shape[2 if "wrong_axis" in switches else 3] if cache else 0
        start = 0 if "restart" in switches else start + ("off_by_one" in switches and start > 0)
        if "counts_real" in switches and mask is not None:
            positions = (mask.cumsum(1) - int("from_one" not in switches)).clamp(min=0)[:, start:]
            positions = None if cache and "steps_count_padding" in switches else positions
        if positions is None or "unused_positions" in switches:
            positions = start + torch.arange(ids.shape[1])
        x, presents = self.wte(ids) + self.wpe(positions), []
        for block, past in zip(self.blocks, cache or [None] * L, strict=True):
            x, present = block(x, past, mask)
            presents.append(present)
        return self.ln_f(x) @ self.wte.weight.T, presents


class ReturnedCache(Model):
    def forward(self, ids, past=None):
        assert not past or ids.shape[1] == 1 or "steps_only" not in self.switches, "one token at a time"
        if past and "whole_prefix" in self.switches:
            return self.run(ids[:, -1:], past, positions=torch.tensor([ids.shape[1] - 1]))
        logits, presents = self.run(ids, past)
        return logits[:, -1] if "last_logits" in self.switches else logits, presents


class OptionalCache(Model):
    def forward(self, ids, past_kvs=None, use_cache=False):
        logits, presents = self.run(ids, past_kvs)
        return {"hidden": [logits], "logits": logits, "presents": presents} if use_cache else logits


class StackedCache(Model):
    """As in OpenAI's code, it returns one tensor of the new keys and values."""

    def forward(self, ids, past=None):
        logits, presents = self.run(ids, None if past is None else list(past))
        return logits, torch.stack(presents)[..., -ids.shape[1] :, :]


class InternalCache(Model):
    cache = None

    def reset_kv_cache(self):
        self.cache = None

    def forward(self, ids, use_cache=False):
        logits, presents = self.run(ids, self.cache if use_cache else None)
        self.cache = presents if use_cache else self.cache
        return logits


class CacheWithFlag(Model):
    """An attribute enables its cache, and no argument of `forward` shows it."""

    def __init__(self, *switches):
        super().__init__(*switches)
        self.use_cache, self.past = "enabled" in switches, None

    def forward(self, ids):
        assert len(ids) == 1 or not self.use_cache or "one_sequence" not in self.switches
        logits, presents = self.run(ids, self.past)
        self.past = presents if self.use_cache else None
        return logits


class ActivationCache(Model):
    """It stores its keys and values for inspection, and has no KV cache."""

    cache = None

    def forward(self, ids):
        logits, self.cache = self.run(ids)
        return logits


class InPlaceCache(Model):
    def forward(self, ids, kv_caches=None, start_pos=0):
        past = kv_caches and [layer["kv"] for layer in kv_caches if layer]
        logits, presents = self.run(ids, past, positions=start_pos + torch.arange(ids.shape[1]))
        for layer, present in zip(kv_caches or [], presents, strict=False):
            layer["kv"] = present
        return logits


class FileCache:
    """Another kind of cache, which the checker must not create."""

    instances = 0

    def __init__(self, directory="."):
        FileCache.instances += 1


class Buffer:
    """A KV cache that the caller preallocates."""

    def __init__(self, n_layer, batch_size, n_head, max_seq_len, head_dim):
        self.buffer, self.length = torch.zeros(n_layer, 2, batch_size, n_head, max_seq_len, head_dim), 0

    def read(self):
        return list(self.buffer[..., : self.length, :]) if self.length else None

    def write(self, presents):
        self.buffer[..., : presents[0].shape[3], :] = torch.stack(presents)


class RoundedCache(Buffer):
    def write(self, presents):
        super().write([x.round(decimals=1) for x in presents])


class StaticCache(Buffer):
    pass


class ListCache:
    """As in TransformerLens, a class method creates it, and it keeps the mask of its tokens."""

    def __init__(self, entries, previous_mask):
        self.entries, self.previous_mask = entries, previous_mask

    @classmethod
    def init_cache(cls, batch_size):
        return cls(None, torch.ones(batch_size, 0))


class CacheFromFactory(Model):
    def forward(self, ids, cache=None, attention_mask=None):
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask.view(-1).view(ids.shape)
        if cache is None:
            return self.run(ids, mask=mask)[0]
        mask = torch.cat([cache.previous_mask, mask], dim=1)
        logits, cache.entries = self.run(ids, cache.entries, mask)
        cache.previous_mask = torch.ones_like(mask) if "mask_not_stored" in self.switches else mask
        return logits


class ObjectCache(Model):
    def forward(self, ids, cache=None):
        logits, presents = self.run(ids, cache and cache.read())
        if cache:
            cache.write(presents)
            cache.length += 0 if "caller_advances" in self.switches else ids.shape[1]
        return logits


class SetupCache(ObjectCache):
    """As in gpt-fast, a method allocates the cache, and the module keeps it."""

    cache = None

    def setup_caches(self, max_batch_size, max_seq_length):
        batch_size = 1 if "one_sequence" in self.switches else max_batch_size
        self.cache = StaticCache(L, batch_size, H, max_seq_length, C // H)

    def forward(self, ids, input_pos=None):
        return super().forward(ids, self.cache)


class Bfloat16Cache(SetupCache):
    """It writes at `input_pos`, which torch rejects unless the module is in bfloat16 too."""

    def setup_caches(self, max_batch_size, max_seq_length):
        self.cache = torch.zeros(L, 2, max_batch_size, H, max_seq_length, C // H, dtype=torch.bfloat16)

    def forward(self, ids, input_pos=None):
        if self.cache is None:
            return self.run(ids)[0]
        start = int(input_pos[0])
        logits, presents = self.run(ids, list(self.cache[..., :start, :]) if start else None)
        self.cache[..., input_pos, :] = torch.stack(presents)[..., start:, :]
        return logits


class CacheWithCounter(ObjectCache):
    """The caller creates the cache, and the module counts the positions."""

    length = 0

    def forward(self, ids, cache=None):
        self.length += ids.shape[1]
        past = cache and (cache.get_layers() if "opaque" in self.switches else cache.read())
        logits, presents = self.run(ids, past, positions=torch.arange(self.length)[-ids.shape[1] :])
        if cache:
            cache.write(presents)
            cache.length = self.length
        return logits


class CacheOrOffset(ObjectCache):
    def forward(self, ids, cache=None, offset=0):
        assert not (cache and offset), "the position comes from the cache"
        return super().forward(ids, cache)


class OpaqueCache(Model):
    def forward(self, ids, cache=None):
        return self.run(ids, None if cache is None else cache.get_layers())[0]


class CacheWithUnknownArgument(Model):
    def forward(self, ids, past=None, step=None):
        return self.run(ids, past, positions=torch.arange(ids.shape[1]) + step if past else None)


class CacheWithSecondName(Model):
    def forward(self, ids, past=None, len_past=None):
        assert len_past is None
        return self.run(ids, past)


class EmptyTensorCache(Model):
    """It returns a cache only if it is given one, which starts as an empty tensor for each layer."""

    def forward(self, ids, kv_cache=None, inference=False):
        logits, presents = self.run(ids, kv_cache if kv_cache and kv_cache[0].numel() else None)
        return (logits, kv_cache and presents) if inference else logits


class CacheWithMask(Model):
    def forward(self, ids, past=None, attention_mask=None):
        return self.run(ids, past, attention_mask)


class CacheWithKeyMask(Model):
    """Its mask covers the cached keys alone."""

    def forward(self, ids, past=None, attn_mask=None):
        is_masked = past and attn_mask is not None
        return self.run(ids, past, F.pad(attn_mask, (0, ids.shape[1]), value=1) if is_masked else None)


class AttentionMask(Model):
    def forward(self, ids, attention_mask=None):
        return self.run(ids, mask=attention_mask)[0]


class RequiredMask(Model):
    def forward(self, ids, attention_mask, position_ids):
        return self.run(ids, mask=attention_mask, positions=position_ids)[0]


class PaddingMask(Model):
    def forward(self, ids, key_padding_mask=None):
        return self.run(ids, mask=key_padding_mask)[0]


class PlainMask(Model):
    def forward(self, ids, mask=None):
        assert mask is None or mask.ndim == (4 if "four_axes" in self.switches else 2)
        return self.run(ids, mask=mask)[0]


class OwnLoss(Model):
    def __init__(self, compute_loss):
        super().__init__()
        self.compute_loss = compute_loss

    def forward(self, ids, targets=None):
        logits, _ = self.run(ids)
        return logits, None if targets is None else self.compute_loss(logits.mT, targets)


def compute_shifted_loss(logits, labels, **options):
    return F.cross_entropy(logits[..., :-1], labels[:, 1:], **options)
