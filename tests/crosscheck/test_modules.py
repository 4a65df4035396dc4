"""check_module: torch modules of many styles, with no glue."""

import copy
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

import npgpt2
from tests.crosscheck.ports import EXPECTED_NAMES, STYLES
from tests.crosscheck.torch_port import BUGS, Module, UntiedModule
from tests.oracle import TINY

pytestmark = pytest.mark.slow

V, P, C, H, L = 67, 30, 24, 3, 2
D = C // H


def assert_passes(module, **options):
    report = npgpt2.check_module(module, **options)
    assert report, str(report)
    return report


def has_gradients(report):
    return "grad.h.0.mlp.c_fc.weight" in report.placed


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, torch.bfloat16, torch.float64],
)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_transformers(attention, dtype):
    report = assert_passes(GPT2LMHeadModel(GPT2Config(**TINY, attn_implementation=attention)).to(dtype))
    assert report.precision == str(dtype).removeprefix("torch.").replace("64", "32")
    assert report.notes[0] == "The module has 3 layer(s), 5 head(s), a width of 40 and 101 tokens."
    assert report.placed["h.1.mlp.post"].startswith("transformer.h.1.mlp.act (")
    assert has_gradients(report) == (dtype != torch.float16) and "initialization" not in str(report)
    assert set(report.untested) - {"gradients"} == {"dropout", "sampling"}


def test_intended_differences_need_config():
    options = {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}
    module = GPT2LMHeadModel(GPT2Config(**TINY | {"activation_function": "gelu"}))
    assert npgpt2.check_module(module).mistakes == ["erf GELU"]
    assert_passes(GPT2LMHeadModel(GPT2Config(**TINY | options)), config=options)
    assert npgpt2.check_module(module, {"activation_function": "gelu", "n_head": 4}).mistakes == [
        "number of heads"
    ]


@pytest.mark.parametrize("style", STYLES)
def test_each_style_passes(style):
    report, sizes = assert_passes(STYLES[style].build()), STYLES[style].sizes
    assert f"{sizes['n_layer']} layer(s), {sizes['n_head']} head(s)" in report.notes[0] and has_gradients(
        report
    )


STYLE_BUGS = [f"{style}:{bug}" for style in STYLES for bug in STYLES[style].bugs]


@pytest.mark.parametrize("case", STYLE_BUGS)
def test_bug_in_each_style_is_named(case):
    style, injected = case.split(":")
    report = npgpt2.check_module(STYLES[style].build(injected))
    assert not report.passed and report.mistakes == (
        [EXPECTED_NAMES[injected]] if EXPECTED_NAMES[injected] else []
    )


def test_module_is_not_modified():
    module = STYLES["fused"].build()
    module(torch.ones(1, 3, dtype=torch.long))
    before = copy.deepcopy(module.state_dict())
    with torch.no_grad():
        assert has_gradients(assert_passes(module))
    assert all(torch.equal(x, module.state_dict()[name]) for name, x in before.items())
    assert all(part.training and not part._forward_hooks for part in module.modules())
    assert all(x.grad is None for x in module.parameters()) and torch.backends.mha.get_fastpath_enabled()


def test_package_does_not_import_torch():
    code = "import sys, npgpt2.crosscheck.torch.check; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class Block(nn.Module):
    def __init__(self, attend, linear=nn.Linear, norm=nn.LayerNorm):
        super().__init__()
        self.a, self.b, self.attend = norm(C), norm(C), attend
        self.qkv, self.out, self.up, self.down = linear(C, 3 * C), linear(C, C), linear(C, 80), linear(80, C)
        self.mlp = lambda x: self.down(F.gelu(self.up(x), approximate="tanh"))  # deepcopy keeps this self

    def forward(self, x):
        x = x + self.out(self.attend(self.qkv(self.a(x))))
        return x + self.mlp(self.b(x))


def attend_causally(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attend_in_thirds(qkv):
    return (
        attend_causally(*qkv.unflatten(-1, (3, H, D)).movedim(-3, 0).transpose(-3, -2))
        .transpose(-3, -2)
        .flatten(-2)
    )


def attend_interleaved(qkv):
    return (
        attend_causally(*qkv.unflatten(-1, (H, 3 * D)).transpose(1, 2).chunk(3, -1))
        .transpose(1, 2)
        .flatten(2)
    )


def attend_strided(qkv):
    v, q, k = qkv.unflatten(-1, (D, 3, H)).permute(3, 0, 4, 1, 2)
    return attend_causally(q, k, v).permute(0, 2, 3, 1).flatten(2)


def attend_transposed(qkv):
    q, k, v = qkv.unflatten(-1, (3, H, D)).permute(2, 0, 3, 1, 4)
    scores = k @ q.mT / math.sqrt(D)
    return (
        (scores.masked_fill(torch.ones_like(scores).tril(-1) > 0, -1e9).softmax(-2).mT @ v)
        .transpose(1, 2)
        .flatten(2)
    )


def attend_without_matmul(qkv):
    k, v, q = qkv.unflatten(-1, (3, H, D)).unbind(2)
    scores = (q[:, :, None] * k[:, None]).sum(-1) / math.sqrt(D)
    weights = (scores + torch.ones(q.shape[1], q.shape[1]).tril().log()[..., None]).softmax(2)
    return (weights[..., None] * v[:, None]).sum(2).flatten(2)


def attend_per_token(qkv):
    q, k, v = qkv.unflatten(-1, (3, H, D)).permute(2, 0, 3, 1, 4)
    steps = [
        F.scaled_dot_product_attention(q[:, :, t : t + 1], k[:, :, : t + 1], v[:, :, : t + 1])
        for t in range(q.shape[2])
    ]
    return torch.cat(steps, 2).transpose(1, 2).flatten(2)


class Convolution(nn.Conv1d):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, 1)

    def forward(self, x):
        return super().forward(x.mT).mT


class OnePlusGain(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, (C,)) * (1 + self.weight) + self.bias


class PerHeadLinear(nn.Linear):
    """A matrix for each head, which torch copies for each token."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        if outputs == 3 * C:
            self.weight = nn.Parameter(self.weight.view(3 * H, D, C).mT.contiguous())

    def forward(self, x):
        if self.weight.ndim == 2:
            return super().forward(x)
        return (x[..., None, None, :] @ self.weight).flatten(-3) + self.bias


def attend_untraced(qkv):
    """The tracer cannot see into this, as with a custom kernel."""
    return torch.tensor(attend_in_thirds(qkv).tolist())


class CustomBackwardLinear(nn.Linear):
    """With its own backward pass, which may sum the bias gradient over one sequence only."""

    sums_first_sequence = False

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, sums_first_sequence):
            ctx.save_for_backward(x, weight)
            ctx.sums_first_sequence = sums_first_sequence
            return x @ weight.T + bias

        @staticmethod
        def backward(ctx, d):
            x, weight = ctx.saved_tensors
            d_bias = d[0].sum(0) if ctx.sums_first_sequence else d.sum((0, 1))
            return d @ weight, d.flatten(0, 1).T @ x.flatten(0, 1), d_bias, None

    def forward(self, x):
        return self.Product.apply(x, self.weight, self.bias, self.sums_first_sequence)


class Model(nn.Module):
    def __init__(self, attend=attend_in_thirds, rows=V, context=P, **parts):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(rows, C), nn.Parameter(torch.zeros(1, context, C))
        self.blocks, self.norm = nn.ModuleList(Block(attend, **parts) for _ in range(L)), nn.LayerNorm(C)

    def embed(self, ids):
        return self.tokens(ids) + self.positions[0, : ids.shape[-1]]

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return (self.norm(x) @ self.tokens.weight.T)[..., :V]


def make_subclass(**methods):
    return type("Variant", (Model,), methods)


def forward_unbatched(self, ids):
    (_,) = ids.shape
    return Model.forward(self, ids)


def embed_statefully(self, ids):
    start = getattr(self, "length", 0)
    self.length = start + ids.shape[1]
    return self.tokens(ids) + self.positions[:, start : self.length]


def make_unregistered():
    module = Model()
    blocks = list(module.blocks)
    del module.blocks
    module.blocks = blocks
    return module


def make_with_buffers():
    module = Model()
    for part in module.modules():
        for name, x in list(part.named_parameters(recurse=False)):
            delattr(part, name)
            part.register_buffer(name, x.detach())
    return module


class Encoder(nn.Module):
    """torch's own layer, with the tokens first."""

    def __init__(self, norm_first=True, heads=H):
        super().__init__()
        layer = nn.TransformerEncoderLayer(C, heads, 4 * C, activation=nn.GELU("tanh"), norm_first=norm_first)
        self.body = nn.TransformerEncoder(layer, L, nn.LayerNorm(C), enable_nested_tensor=False)
        self.tokens, self.positions, self.head = nn.Embedding(V, C), nn.Embedding(P, C), nn.Linear(C, V)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(len(ids)))[:, None]
        return self.head(self.body(x, nn.Transformer.generate_square_subsequent_mask(len(ids)))).log_softmax(
            -1
        )


class BatchFirst(Encoder):
    """Which lets torch fuse each layer in inference, and then it takes any GELU for the erf form."""

    def __init__(self):
        super().__init__(heads=4)
        for layer in self.body.layers:
            layer.self_attn.batch_first = True

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.head(self.body(x, nn.Transformer.generate_square_subsequent_mask(ids.shape[1])))


def make_channels_first():
    def embed(self, ids):
        return (self.tokens(ids).mT + self.positions[..., : ids.shape[1]]).mT

    module = make_subclass(embed=embed)()
    module.positions = nn.Parameter(torch.zeros(1, C, P))
    return module


class Flat(nn.Module):
    """All the weights in one vector, as llm.c keeps them."""

    def __init__(self):
        super().__init__()
        self.parts = [Model()]
        self.shapes = {name: x.shape for name, x in self.parts[0].named_parameters()}
        self.all = nn.Parameter(torch.randn(sum(map(math.prod, self.shapes.values()))))

    def forward(self, ids):
        pieces = self.all.split(list(map(math.prod, self.shapes.values())))
        weights = {
            name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }
        return torch.func.functional_call(self.parts[0], weights, ids)


UNUSUAL_MODULES = {
    "a lambda over self": (Model, ""),
    "fused head by head": (lambda: Model(attend_interleaved), "interleaved"),
    "strided heads": (lambda: Model(attend_strided), "not merged side by side"),
    "keys down the rows": (lambda: Model(attend_transposed), ""),
    "no products": (lambda: Model(attend_without_matmul), "in the order k, v, q"),
    "token by token": (lambda: Model(attend_per_token), ""),
    "convolutions": (lambda: Model(linear=Convolution), ""),
    "one plus the gain": (lambda: Model(norm=OnePlusGain), ""),
    "no biases": (
        lambda: Model(linear=lambda *sizes: nn.Linear(*sizes, bias=False)),
        "no bias in attn.c_attn",
    ),
    "no gains": (
        lambda: Model(norm=lambda size: nn.LayerNorm(size, elementwise_affine=False)),
        "no weight in ln_1",
    ),
    "a matrix for each head": (lambda: Model(linear=PerHeadLinear), ""),
    "compiled": (lambda: torch.compile(Model(), backend="eager"), ""),
    "its own backward": (lambda: Model(linear=CustomBackwardLinear), ""),
    "padding rows": (lambda: Model(rows=128), "67 tokens"),
    "a short context": (lambda: Model(context=8), "of 7 token"),
    "one-hot ids": (
        make_subclass(
            embed=lambda self, ids: (
                F.one_hot(ids, V).float() @ self.tokens.weight + self.positions[:, : ids.shape[1]]
            )
        ),
        "",
    ),
    "positions from a mask": (
        make_subclass(embed=lambda self, ids: self.tokens(ids) + self.positions[0][(ids >= 0).cumsum(1) - 1]),
        "",
    ),
    "positions as [C, P]": (make_channels_first, ""),
    "no batch": (make_subclass(forward=forward_unbatched), "1 sequence"),
    "a state": (make_subclass(embed=embed_statefully), ""),
    "inference mode": (
        make_subclass(forward=torch.inference_mode()(Model.forward)),
        "gradients were not checked",
    ),
    "channels first": (
        make_subclass(forward=lambda self, ids: {"loss": None, "scores": Model.forward(self, ids).mT}),
        "",
    ),
    "a plain list of blocks": (make_unregistered, "not registered"),
    "buffers for weights": (make_with_buffers, ""),
    "torch's encoder": (Encoder, "The head has a bias"),
    "one flat vector": (Flat, ""),
    "no head": (lambda: GPT2Model(GPT2Config(**TINY)), "no head"),
    "traced": (lambda: torch.jit.trace(Model().eval(), torch.ones(2, 23, dtype=torch.long)), ""),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", UNUSUAL_MODULES)
def test_unusual_module_passes(kind):
    build, words = UNUSUAL_MODULES[kind]
    report = assert_passes(build())
    assert words in " ".join(report.notes)
    assert has_gradients(report) or kind in ("inference mode", "buffers for weights", "no head")


@pytest.mark.parametrize(
    ("injected", "words"),
    [
        ("q and k swapped", "in the order k, q, v"),
        ("qkv split head by head", "interleaved"),
        ("c_proj transposed", "attn.c_proj is stored transposed"),
        ("layers out of order", "do not run in the order"),
    ],
)
def test_permuted_weights_pass_with_note(kit, injected, words):
    assert words in " ".join(assert_passes(Module(kit.params, kit.config, injected)).notes)


def test_structural_differences_are_noted():
    module = Encoder()
    module.tokens.padding_idx = 0
    for layer in module.body.layers:
        layer.self_attn.in_proj_bias = None
    notes = " ".join(assert_passes(module).notes)
    for words in ("head is not tied", "no bias in attn.c_attn", "initialization is not", "padding_idx"):
        assert words in notes


@pytest.mark.parametrize("injected", ["ln_f missing", "ids off by one", "erf GELU"])
def test_untied_head_hides_no_bug(kit, injected):
    report = npgpt2.check_module(UntiedModule(kit.params, kit.config, injected))
    assert report.mistakes == [BUGS[injected][1]] and "head is not tied" in " ".join(report.notes)


def test_gradient_bugs_fail(monkeypatch):
    monkeypatch.setattr(CustomBackwardLinear, "sums_first_sequence", True)
    report = npgpt2.check_module(Model(linear=CustomBackwardLinear))
    assert (report.mistakes, report.placed[report.first_fault]) == (
        ["bias summed wrongly"],
        "gradient of blocks.1.down.bias",
    )
    report = npgpt2.check_module(Model(lambda qkv: attend_in_thirds(qkv).detach()))
    assert (report.first_fault, report.mistakes) == ("grad.h.1.attn.c_attn.bias", [])


def test_activations_from_untraced_code_are_matched():
    with_no_gradients = torch.no_grad()(lambda module, ids: module(ids))
    assert "h.1.attn.z" in assert_passes(Model(attend_untraced), forward=with_no_gradients).placed


def test_bug_only_for_one_token_or_in_batch_fails():
    def embed(self, ids):
        return Model.embed(self, ids) if ids.shape[1] > 1 else self.tokens(ids)

    report = npgpt2.check_module(make_subclass(embed=embed)())
    assert report.mistakes == ["positions not added"] and "wrong on 1." in " ".join(report.notes)
    assert not npgpt2.check_module(
        make_subclass(embed=lambda self, ids: Model.embed(self, ids[:1].expand_as(ids)))()
    )


def test_bug_late_in_context_fails():
    def embed(self, ids):
        return self.tokens(ids) + self.positions[0, torch.arange(ids.shape[1]).clamp(max=P - 2)]

    report = npgpt2.check_module(make_subclass(embed=embed)())
    assert not report.passed and f"wrong on {P}." in " ".join(report.notes)


def test_bug_only_under_no_grad_fails():
    report = npgpt2.check_module(BatchFirst())
    assert report.mistakes == ["erf GELU"] and "no_grad" in " ".join(report.notes)


def test_post_ln_before_a_final_norm_has_one_name():
    assert npgpt2.check_module(Encoder(norm_first=False)).mistakes == ["post-LN"]


def test_discarded_branch_is_located():
    def last(self, x):
        x = x + self.out(self.attend(self.qkv(self.a(x))))
        self.mlp(self.b(x))
        return x

    module = Model()
    module.blocks[-1].__class__ = type("Last", (Block,), {"forward": last})
    report = npgpt2.check_module(module)
    assert report.first_fault in ("h.1.resid_post", "ln_f") and not report.mistakes


def test_unexpected_parameter_is_noted():
    module = make_subclass(embed=lambda self, ids: Model.embed(self, ids) * self.gate)()
    module.gate = nn.Parameter(torch.tensor(1.7))
    report = npgpt2.check_module(module)
    assert report.first_fault == "h.0.resid_pre" and "which the module uses: gate." in " ".join(report.notes)


def test_extra_matrix_fails_at_its_location():
    module = Model()
    for block in module.blocks:
        block.down = nn.Sequential(nn.Linear(80, 50), nn.Linear(50, C))
    report = npgpt2.check_module(module)
    assert report.first_fault == "h.0.mlp.c_proj" and "blocks.0.down.1.weight" in str(report)


def test_forward_argument_selects_the_call():
    module = make_subclass(forward=lambda self, ids, mask: Model.forward(self, ids))()
    with pytest.raises(npgpt2.InputError, match=r"missing 1 required.*pass forward="):
        npgpt2.check_module(module)
    assert_passes(module, forward=lambda module, ids: module(ids, None))
    mixed = torch.autocast("cpu", torch.bfloat16)(lambda module, ids: module(ids, None))
    assert assert_passes(module, forward=mixed).precision == "bfloat16"
    with pytest.raises(npgpt2.InputError, match="a parameter of the original"):
        npgpt2.check_module(module, forward=lambda _, ids: module(ids, None))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [Model], "expected a torch.nn.Module"),
        (lambda: [nn.ReLU()], "no weights"),
        (lambda: [Model().to("meta")], "no weights"),
        (lambda: [nn.Linear(C, C)], "cannot be run"),
        (lambda: [nn.Embedding(V, C)], "multiplies by none"),
        (lambda: [Model(), {"heads": 3}], "nearest is 'n_head'"),
        (lambda: [Model(), {"n_head": 5}], "multiple of n_head"),
        (lambda: [Model(), {"n_layer": 5}], "the module's is 2"),
        (lambda: [Model(), "gpt2"], "must be a dict"),
        (lambda: [Model(), None, lambda module, ids: module(ids).sum()], "returned no tensor"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(npgpt2.InputError, match=message):
        npgpt2.check_module(*arguments())


@pytest.mark.parametrize(
    ("bugs", "expected"),
    [
        (["ids off by one", "RMSNorm", "first key only", "qkv bias dropped"], {"post-LN", "RMSNorm"}),
        (["ids off by one", "positions stuck at 0", "LayerNorm gain dropped", "epsilon 1e-6"], set()),
    ],
)
def test_post_ln_beside_other_bugs_is_not_named_as_a_missing_layer_norm(kit, bugs, expected):
    report = npgpt2.check_module(Module(kit.params, kit.config, "post-LN", *bugs))
    assert not report and expected <= set(report.mistakes) <= {BUGS[bug][1] for bug in ["post-LN", *bugs]}


def test_cache_bug_is_named_although_a_smaller_bug_starts_earlier(kit):
    report = npgpt2.check_module(Module(kit.params, kit.config, "epsilon 1e-6", "positions stuck at 0"))
    assert sorted(report.mistakes) == ["epsilon", "positions stuck"]


class TimeMajor(nn.Module):
    """Takes ids [T, B] and their positions [T]."""

    def __init__(self):
        super().__init__()
        self.wte, self.wpe, self.ln_f = nn.Embedding(V, C), nn.Embedding(P, C), nn.LayerNorm(C)
        self.block = nn.TransformerEncoderLayer(C, H, 4 * C, activation=nn.GELU("tanh"), norm_first=True)

    def forward(self, ids, positions):
        mask = torch.ones(len(ids), len(ids)).triu(1).bool()
        return self.ln_f(self.block(self.wte(ids) + self.wpe(positions)[:, None], mask)) @ self.wte.weight.T


class TimeMajorWithMask(TimeMajor):
    def forward(self, ids, positions, attention_mask):
        assert attention_mask.shape == ids.shape
        return super().forward(ids, positions)


@pytest.mark.parametrize("module_class", [TimeMajor, TimeMajorWithMask])
def test_time_major_module_gets_positions_and_a_mask_for_each_token(module_class):
    assert "It was given its ids as [T, B]" in " ".join(assert_passes(module_class()).notes)


class TimeMajorWithPositionIds(TimeMajor):
    def forward(self, ids, position_ids):
        mask = torch.ones(len(ids), len(ids)).triu(1).bool()
        return self.ln_f(self.block(self.wte(ids) + self.wpe(position_ids), mask)) @ self.wte.weight.T


def test_module_that_runs_in_both_layouts_is_batch_first_unless_forward_transposes():
    def forward(module, ids):
        return module(ids.T, torch.arange(ids.shape[1])[:, None]).transpose(0, 1)

    assert npgpt2.check_module(TimeMajorWithPositionIds()).mistakes == ["batch and tokens swapped"]
    assert_passes(TimeMajorWithPositionIds(), forward=forward)
