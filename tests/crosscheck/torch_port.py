"""A GPT-2 in torch that shares no code with npgpt2, with bugs to inject."""

import math
import re
from fnmatch import fnmatch

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

# What to inject -> (the first tensor that it changes, its name in a report, words in the diagnosis).
BUGS = {
    "epsilon unused": ("h.0.ln_1", "epsilon", "epsilon is unused"),
    "epsilon 1e-6": ("h.0.ln_1", "epsilon", "1e-06"),
    "epsilon 3e-4": ("h.0.ln_1", "epsilon", "0.0003"),
    "epsilon outside the root": ("h.0.ln_1", "epsilon outside the root", "outside"),
    "unbiased variance": ("h.0.ln_1", "unbiased variance", "unbiased"),
    "unbiased, epsilon outside": ("h.0.ln_1", "unbiased variance, epsilon outside", "outside"),
    "RMSNorm": ("h.0.ln_1", "RMSNorm", "mean"),
    "LayerNorm gain dropped": ("h.0.ln_1", "LayerNorm gain", "gain"),
    "LayerNorm bias dropped": ("h.0.ln_1", "LayerNorm bias", "bias"),
    "ln_f missing": ("ln_f", "ln_f missing", "missing"),
    "ln_f twice": ("ln_f", "ln_f twice", "twice"),
    "erf GELU": ("h.0.mlp.post", "erf GELU", "erf"),
    "sigmoid GELU": ("h.0.mlp.post", "sigmoid GELU", "sigmoid"),
    "ReLU": ("h.0.mlp.post", "ReLU", "ReLU"),
    "MLP biases dropped": ("h.0.mlp.pre", "MLP biases", "bias"),
    "tanh built on exp": ("h.*.mlp.post", "tanh overflow", "NaN"),
    "c_proj transposed": ("h.0.attn.out", "c_proj transposed", "transposed"),
    "qkv split head by head": ("h.0.attn.q", "qkv split by head", "head by head"),
    "q and k swapped": ("h.0.attn.q", "q and k swapped", "swapped"),
    "qkv bias dropped": ("h.0.attn.q", "qkv bias", "bias"),
    "head not tied": ("logits", "head not tied", "tied"),
    "scale missing": ("h.0.attn.scores", "scale missing", "scale"),
    "scale inverted": ("h.0.attn.scores", "scale inverted", "inverted"),
    "scale by width": ("h.0.attn.scores", "scale by the model's width", "width"),
    "scale by heads": ("h.0.attn.scores", "scale by the number of heads", "heads"),
    "scaling option ignored": ("h.1.attn.scores", "scale_attn_by_inverse_layer_idx", "ignored"),
    "heads split in place": ("h.0.attn.q", "heads split", "transpose"),
    "heads merged in place": ("h.0.attn.z", "heads merged", "transpose"),
    "wrong number of heads": ("h.0.attn.q", "number of heads", "heads is 6"),
    "softmax over queries": ("h.0.attn.pattern", "softmax axis", "axis"),
    "no mask": ("h.0.attn.scores", "no mask", "mask"),
    "mask one too wide": ("h.0.attn.scores", "mask off by one", "off by one"),
    "mask one too narrow": ("h.0.attn.scores", "mask off by one", "off by one"),
    "mask transposed": ("h.0.attn.scores", "mask transposed", "transposed"),
    "mask multiplied": ("h.0.attn.scores", "mask multiplied", "multiplying"),
    "positions not added": ("h.0.resid_pre", "positions not added", "not added"),
    "positions off by one": ("pos_embed", "position shift", "off by one"),
    "positions stuck at 0": ("pos_embed", "positions stuck", "stuck at 0"),
    "left padding": ("pos_embed", "position shift", "padding"),
    "ids off by one": ("embed", "ids off by one", "off by one"),
    "first key only": ("h.0.attn.scores", "first key only", "first key"),
    "no mask in a chunk": ("h.0.attn.scores", "chunk mask", "chunk"),
    "post-LN": ("h.0.ln_1", "post-LN", "after the residual"),
    "normalised residual": ("h.0.resid_mid", "normalised residual", "residual"),
    "dropout": ("h.0.resid_pre", "dropout", "Dropout"),
    "no attention residual": ("h.0.resid_mid", "no residual round attention", "residual"),
    "no MLP residual": ("h.0.resid_post", "no residual round the MLP", "residual"),
    "MLP residual from ln_2": ("h.0.resid_post", "normalised residual", "the MLP"),
    "sinusoidal positions": ("pos_embed", "sinusoidal positions", "sines"),
    "no position for one token": ("h.0.resid_pre", "positions not added", "one token"),
    "k and v swapped": ("h.0.attn.k", "k and v swapped", "swapped"),
    "qkv not transposed": ("h.0.attn.q", "not transposed", "q, k and v"),
    "MLP not transposed": ("h.0.mlp.pre", "not transposed", "mlp.c_fc"),
    "layers out of order": ("h.1.ln_1", "layers out of order", "each other's"),
    "ln_2 has ln_1's weights": ("h.0.ln_2", "another tensor", "ln_2 has ln_1's weights"),
    "a bias never loaded": ("h.1.mlp.pre", "never loaded", "h.1.mlp.c_fc.bias"),
    "a LayerNorm never loaded": ("h.2.ln_1", "never loaded", "h.2.ln_1 "),
    "a matrix never loaded": ("h.1.mlp.pre", "never loaded", "h.1.mlp.c_fc.weight"),
    "TF32 products": ("h.0.attn.q", "float16", "TF32"),
    "float16 products": ("h.0.attn.q", "float16", "float16"),
    "bfloat16 products": ("h.0.attn.q", "bfloat16", "bfloat16"),
}
# A module that is given new weights cannot make these: they would only rename its weights.
LOADING_BUGS = [
    "c_proj transposed",
    "qkv split head by head",
    "q and k swapped",
    "k and v swapped",
    "qkv not transposed",
    "MLP not transposed",
    "layers out of order",
    *(name for name in BUGS if "never loaded" in name),
]
# Two bugs that have one of these words in common exclude or hide each other.
CONFLICTS = (
    "epsilon|variance|RMS", "LayerNorm|RMS|ln_2 has", "ln_f", "GELU|ReLU|tanh", "scale", "position|padding",
    "residual|post-LN|ln_2 has", "qkv split|qkv not|swapped|in place|heads$", "MLP biases|never loaded",
    "post-LN|LayerNorm never", "stuck|first key|chunk|one token|mask|in place|queries",
    "out of order|never loaded",
)  # fmt: skip
TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years, and found that "
    "someone had already lit the lamp. On the table lay a note, written in a hand that he did not know: "
    "'Storm coming from the west. Three boats are still out. Keep it burning until morning.' He sat down."
)
SPARSITIES = {
    "full": ["*"],
    "blocks": ["*.resid_post", "ln_f", "logits"],
    "logits": ["logits"],
}


def select_tensors(dump, patterns):
    return {name: x for name, x in dump.items() if any(fnmatch(name, p) for p in ["input_ids", *patterns])}


def to_numpy(x):
    if x.dtype == torch.bfloat16:
        return x.float().numpy().astype(ml_dtypes.bfloat16)
    return x.numpy()


def sample_compatible_bugs(rng, names, count):
    """Return `count` bugs that can be injected together. Rounding and NaN would hide the others."""
    chosen = []
    for name in rng.permutation(names).tolist():
        hides = re.search("products|tanh built|too narrow|dropout", name)
        if not hides and not any(
            re.search(c, name) and re.search(c, one) for c in CONFLICTS for one in chosen
        ):
            chosen.append(name)
    return chosen[:count]


def randomize_names(dump, seed=0, shuffled=True):
    """Return `dump` under random names and, if `shuffled`, in random order."""
    rng, names = np.random.default_rng(seed), [name for name in dump if name not in ("input_ids", "targets")]
    renamed = {
        f"x{rng.integers(16**8):08x}": dump[name] for name in (rng.permutation(names) if shuffled else names)
    }
    return {name: x for name, x in dump.items() if name not in names} | renamed


@torch.inference_mode()
def dump_forward(weights, config, ids, *injected, dtype=torch.float32, perturb=None):
    """Return the dump for ids [T] or [B, T], from [out, in] weights."""
    w = {name: torch.from_numpy(np.array(x, copy=None)).to(dtype) for name, x in weights.items()}
    tokens = torch.tensor(np.atleast_2d(ids))
    values = compute_activations(w, config, tokens, injected, perturb)
    return {"input_ids": tokens.numpy(), **{name: to_numpy(x) for name, x in values.items()}}


class Module(torch.nn.Module):
    """The same port as a module that holds its weights by number."""

    def __init__(self, weights, config, *injected, perturb=None):
        super().__init__()
        self.config, self.n_head, self.injected, self.perturb = config, config.n_head, injected, perturb
        self.names, self.parts = {}, torch.nn.ModuleList()
        for owner in dict.fromkeys(name.rpartition(".")[0] for name in weights):
            own = [name for name in weights if name.startswith(f"{owner}.")]
            self.names |= {name: (len(self.parts), i) for i, name in enumerate(own)}
            self.parts.append(torch.nn.ParameterList(torch.tensor(weights[name]) for name in own))

    def forward(self, tokens):
        w = {name: self.parts[part][i] for name, (part, i) in self.names.items()}
        return compute_activations(w, self.config, tokens, self.injected, self.perturb)["logits"]


class UntiedModule(Module):
    """The module with a head matrix of its own."""

    def __init__(self, weights, config, *injected):
        super().__init__({**weights, "lm_head.weight": weights["wte.weight"]}, config, *injected)


def load_weights(w, has):
    """Return the weights as a loader with bugs leaves them."""
    w, original = dict(w), w
    for name, x in original.items():
        if has("qkv not transposed") and name.endswith("c_attn.weight"):
            w[name] = torch.cat([third.T for third in x.chunk(3)])
        if has("MLP not transposed") and name.endswith("c_fc.weight"):
            w[name] = x.T.reshape(x.shape)
        if has("layers out of order") and name.startswith(("h.1.", "h.2.")):
            w[name] = original[f"h.{3 - int(name[2])}{name[3:]}"]
        if has("ln_2 has ln_1's weights"):
            w[name] = w[name.replace("ln_2", "ln_1")]
    if has("a bias never loaded"):
        w["h.1.mlp.c_fc.bias"] = torch.zeros_like(w["h.1.mlp.c_fc.bias"])
    if has("a LayerNorm never loaded"):
        w["h.2.ln_1.weight"], w["h.2.ln_1.bias"] = (
            f(w["ln_f.bias"]) for f in (torch.ones_like, torch.zeros_like)
        )
    if has("a matrix never loaded"):
        x = w["h.1.mlp.c_fc.weight"]
        w["h.1.mlp.c_fc.weight"] = 0.02 * torch.randn(x.shape, generator=torch.Generator().manual_seed(2)).to(
            x
        )
    return w


def compute_activations(w, config, tokens, injected, perturb=None):
    """Return every activation for tokens [B, T]. Cache bugs decode the second half. `perturb` is a hook."""
    (B, T), C, has = tokens.shape, config.n_embd, set(injected).__contains__
    H = 6 if has("wrong number of heads") else config.n_head
    D, random, cache, parts = C // H, torch.Generator().manual_seed(0), {}, {}
    w, dtype = load_weights(w, has), w["wte.weight"].dtype

    def record(name, x, early=None):
        """`early` is what a port would dump that does so a line before its bug."""
        x = perturb(name, x) if perturb else x
        kept = early if has("dumped early") and early is not None else x
        if "scores" in name or "pattern" in name:
            kept = F.pad(kept, (0, T - x.shape[-1]), value=-math.inf if "scores" in name else 0)
        parts.setdefault(name, []).append(kept)
        return x

    def drop(x):
        return x * (torch.rand(x.shape, generator=random) >= 0.1) / 0.9 if has("dropout") else x

    def operand(x):
        if has("TF32 products"):
            return (
                (x.detach().contiguous().view(torch.int32) + 0x1000 * (not has("truncating"))) & ~0x1FFF
            ).view(torch.float32)
        for name, half in (("float16 products", torch.float16), ("bfloat16 products", torch.bfloat16)):
            x = x.to(half).to(dtype) if has(name) else x
        return x

    def linear(x, name):
        matrix, bias = w[f"{name}.weight"], w[f"{name}.bias"]
        if has("c_proj transposed") and name.endswith("attn.c_proj"):
            matrix = matrix.T
        if (has("MLP biases dropped") and ".mlp." in name) or (has("qkv bias dropped") and "c_attn" in name):
            bias = None
        if has("key bias dropped") and "c_attn" in name:
            bias = torch.cat([bias[:C], 0 * bias[:C], bias[2 * C :]])
        return F.linear(operand(x), operand(matrix), bias)

    def norm(x, name):
        eps = {"epsilon unused": 0, "epsilon 1e-6": 1e-6, "epsilon 3e-4": 3e-4}
        eps = next((value for key, value in eps.items() if has(key)), config.layer_norm_epsilon)
        x, both = x if has("half LayerNorm") else x.float(), has("unbiased, epsilon outside")
        centered = x if has("RMSNorm") else x - x.mean(-1, keepdim=True)
        variance = centered.square().sum(-1, keepdim=True) / (C - (both or has("unbiased variance")))
        if has("one-pass variance"):
            variance = x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square()
        y = centered / (
            variance.sqrt() + eps if both or has("epsilon outside the root") else (variance + eps).sqrt()
        )
        y = y if has("LayerNorm gain dropped") else y * w[f"{name}.weight"]
        return (y if has("LayerNorm bias dropped") else y + w[f"{name}.bias"]).to(dtype)

    def gelu(x):
        if has("tanh built on exp"):
            e = torch.exp(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
            return 0.5 * x * (1 + (e - 1) / (e + 1))
        if has("GELU table"):
            return F.gelu(x.half().float(), approximate="tanh").half().float()
        if has("sigmoid GELU"):
            return x * torch.sigmoid(1.702 * x)
        return F.relu(x) if has("ReLU") else F.gelu(x, approximate="none" if has("erf GELU") else "tanh")

    def attention(x, i, start):
        n, qkv = x.shape[1], linear(x, f"h.{i}.attn.c_attn")
        if has("qkv split head by head"):
            qkv = qkv.view(B, n, H, 3, D).transpose(2, 3).reshape(B, n, 3 * C)
        if has("heads split in place"):
            q, k, v = (part.reshape(B, H, n, D) for part in qkv.split(C, -1))
        else:
            q, k, v = (part.reshape(B, n, H, D).transpose(1, 2) for part in qkv.split(C, -1))
        q, k = (k, q) if has("q and k swapped") else (q, k)
        k, v = (v, k) if has("k and v swapped") else (k, v)
        q, k, v = (
            record(f"h.{i}.attn.{name}", part.transpose(1, 2), merged).transpose(1, 2)
            for name, part, merged in zip("qkv", (q, k, v), qkv.split(C, -1), strict=True)
        )
        if has("float16 cache"):
            k, v = k.half().float(), v.half().float()
        if i in cache:
            k, v = torch.cat([cache[i][0], k], 2), torch.cat([cache[i][1], v], 2)
        cache[i] = k, v

        divisors = {"scale missing": 1, "scale inverted": 1 / D, "scale by width": C, "scale by heads": H}
        divisor = math.sqrt(next((value for key, value in divisors.items() if has(key)), D))
        divisor *= (
            i + 1 if config.scale_attn_by_inverse_layer_idx and not has("scaling option ignored") else 1
        )
        scores = operand(q) @ operand(k).transpose(2, 3) / divisor
        diagonal = (
            0 if has("first key only") else start + has("mask one too wide") - has("mask one too narrow")
        )
        allowed = torch.ones(n, start + n, dtype=torch.bool).tril(diagonal)
        allowed = allowed.T if has("mask transposed") else allowed
        if has("mask multiplied"):
            scores = scores * allowed
        elif not has("no mask") and not (has("no mask in a chunk") and start):
            scores = scores.masked_fill(~allowed, -1e4 if has("finite mask") else -math.inf)
        pattern = record(f"h.{i}.attn.scores", scores).softmax(-2 if has("softmax over queries") else -1)
        z = operand(record(f"h.{i}.attn.pattern", drop(pattern))) @ operand(v)
        merged = z.transpose(1, 2)
        z = record(f"h.{i}.attn.z", z.reshape(B, n, H, D) if has("heads merged in place") else merged, merged)
        return record(f"h.{i}.attn.out", drop(linear(z.reshape(B, n, C), f"h.{i}.attn.c_proj")))

    def mlp(x, i, _):
        x = record(f"h.{i}.mlp.post", gelu(record(f"h.{i}.mlp.pre", linear(x, f"h.{i}.mlp.c_fc"))))
        return record(f"h.{i}.mlp.out", drop(linear(x, f"h.{i}.mlp.c_proj")))

    def step(start, end):
        positions = torch.arange(start, end) + int(has("positions off by one")) + 5 * has("left padding")
        positions -= start * has("positions stuck at 0")
        x = record("embed", w["wte.weight"][(tokens[:, start:end] - 1 * has("ids off by one"))])
        positional = w["wpe.weight"][positions]
        if has("sinusoidal positions"):
            angles = positions[:, None] * torch.exp(torch.arange(0, C, 2) * -math.log(10000) / C)
            positional = torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(dtype)
        positional = record("pos_embed", positional.expand_as(x))
        skips_positions = has("positions not added") or (
            has("no position for one token") and end - start == 1
        )
        x = drop(x if skips_positions else x + positional)
        for i in range(config.n_layer):
            x = record(f"h.{i}.resid_pre", x)
            for ln, branch, total in (("ln_1", attention, "resid_mid"), ("ln_2", mlp, "resid_post")):
                if has("post-LN"):
                    x = record(f"h.{i}.{ln}", norm(x + branch(x, i, start), f"h.{i}.{ln}"), x)
                else:
                    y = record(f"h.{i}.{ln}", norm(x, f"h.{i}.{ln}"))
                    from_norm = has("normalised residual") or (
                        has("MLP residual from ln_2") and branch is mlp
                    )
                    lost = has("no MLP residual" if branch is mlp else "no attention residual")
                    x = branch(y, i, start) if lost else (y if from_norm else x) + branch(y, i, start)
                x = record(f"h.{i}.{total}", x)
        once = norm(x, "ln_f")
        for _ in range(1 - has("ln_f missing") + has("ln_f twice")):
            x = norm(x, "ln_f")
        head = w.get("lm_head.weight", w["wte.weight"])
        if has("head not tied"):
            head = 0.02 * torch.randn(head.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        record("logits", F.linear(operand(record("ln_f", x, once)), operand(head)))

    size = 4 if has("no mask in a chunk") else 1
    decoding = any(map(has, ("decoding", "positions stuck at 0", "first key only", "no mask in a chunk")))
    decoding |= has("no position for one token")
    starts = [0, *range(max(T // 2, 1), T, size)] if decoding else [0]
    for start, end in zip(starts, [*starts[1:], T], strict=True):
        step(start, end)
    return {k: torch.cat(x, 2 if k.endswith(("scores", "pattern")) else 1) for k, x in parts.items()}
