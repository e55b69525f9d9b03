import copy

import pytest
import torch
import torch.nn.functional as F
from builders import assert_same, snapshot
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from bidroute import convert, restore, set_compute
from bidroute.kernels.activations import activation_between
from bidroute.routes.mlp.stacked import stack_experts


def quickly(model, x):
    model = convert(model, [x], target_compute=0.5, steps=2, num_experts=4)
    set_compute(model, 1)
    return model


def mlp(*between, up=nn.Linear):
    return nn.Sequential(up(8, 48), *between or [nn.GELU()], nn.Linear(48, 8))


class Gated(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.gate, self.value, self.down = nn.Linear(8, 48), nn.Linear(8, 48), nn.Linear(48, 8)
        self.join = join

    def forward(self, x):
        return self.down(self.join(self.gate(x), self.value(x), self.training))


def swiglu_with_dropout(gate, value, training):
    return F.dropout(F.silu(gate) * value, 0.3, training)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(nn.GELU(), nn.Dropout(0.3)),
        lambda: mlp(nn.Dropout(0.3, inplace=True), nn.ReLU()),
        lambda: mlp(nn.GELU(), nn.Dropout(0.1), nn.Dropout(0.2)),
        lambda: Gated(swiglu_with_dropout),
    ],
)
def test_hidden_dropout_keeps_its_mean_and_spread_and_is_saved(build):
    stock, x = build(), torch.randn(64, 8)
    model = restore(build(), quickly(copy.deepcopy(stock), x).state_dict())
    ours, theirs = (torch.std_mean(each(x[:1].expand(8000, 8)), 0) for each in (model, stock))
    assert_close(ours, theirs, rtol=0.06, atol=0.01)
    assert_close(model.eval()(x), stock.eval()(x))


def test_with_dropout_on_only_winners_count_and_learn():
    model, x = quickly(mlp(nn.GELU(), nn.Dropout(1e-8)), x := torch.randn(64, 8)), x
    set_compute(model, 0.3)
    results = []
    for training in True, False:
        out = model.train(training)(x)
        results.append(
            (
                out,
                torch.autograd.grad(out.sum(), [p for p in model.parameters() if p.requires_grad]),
            )
        )
    assert_close(*results, atol=1e-4, rtol=1e-4)


class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-100, 100)


class Adapted(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.delta = nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x):
        return F.linear(x, self.weight + self.delta, self.bias)


def hooked(*sizes):
    layer = nn.Linear(*sizes)
    layer.register_forward_hook(lambda module, args, out: out)
    return layer


def tied():
    first, second = mlp(), mlp()
    second[0].weight = first[0].weight
    return nn.Sequential(first, second)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: mlp(nn.ReLU6()), "clamp"),
        (lambda: mlp(nn.GELU(), nn.Hardtanh(-1e9, 1e9)), "clamp"),
        (lambda: Gated(lambda g, v, _: F.silu(g) * v.clamp(min=-500)), "clamp"),
        (lambda: mlp(nn.Dropout(0.1), nn.GELU()), "in train mode"),
        (lambda: mlp(nn.GELU(), nn.Dropout1d(0.1)), "in train mode"),
        (lambda: mlp(nn.GELU(), nn.AlphaDropout(0.1)), "in train mode"),
        (lambda: mlp(nn.BatchNorm1d(48), nn.ReLU()), "BatchNorm1d with state"),
        (lambda: mlp(nn.PReLU(init=0)), "PReLU with state"),
        (lambda: mlp(up=lambda *s: prune.l1_unstructured(nn.Linear(*s), "weight", 0.5)), "pruned"),
        (lambda: mlp(up=lambda *s: parametrizations.weight_norm(nn.Linear(*s))), "parametrised"),
        (lambda: mlp(up=Clipped), "more than a linear layer"),
        (lambda: mlp(up=Adapted), "besides its weight"),
        (lambda: mlp(up=hooked), "has a hook"),
        (tied, "shares its weights"),
    ],
)
def test_a_layer_that_computes_more_than_our_experts_is_left_with_the_reason(build, reason):
    model = build()
    before = snapshot(model)
    with pytest.raises(ValueError, match=reason):
        quickly(model, torch.randn(64, 8))
    assert_same(snapshot(model), before)
    assert all(module.training for module in model.modules())


def test_each_weight_stays_as_trainable_as_it_was():
    model = mlp()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    layer = stack_experts(quickly(model, torch.randn(64, 8)))[2]
    flags = {name: p.requires_grad for name, p in layer.mixture.experts.named_parameters()}
    assert flags == {"up": False, "up_bias": True, "down": True, "down_bias": False}
    assert not layer.bias.requires_grad


@pytest.mark.parametrize(("approximate", "name"), [("none", "gelu"), ("tanh", "gelu_tanh")])
def test_gelu_is_told_from_its_approximation_in_16_bits(approximate, name):
    model = quickly(mlp(nn.GELU(approximate)).bfloat16(), torch.randn(64, 8).bfloat16())
    assert model[2].mixture.experts.activation == name


def test_a_large_entry_does_not_hide_a_clamped_one():
    pre = torch.tensor([[1e9, 20.0]])
    assert activation_between(pre, pre) is not None
    assert activation_between(pre, torch.tensor([[1e9, 10.0]])) is None


class CoarseLinears(TorchDispatchMode):
    """Rounds the factors of linear layers to 8 bits, as hardware may at "medium" precision."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default:
            args = args[0], *(t.bfloat16().float() for t in args[1:])
        return func(*args, **kwargs or {})


@pytest.mark.own_device
def test_the_checks_allow_for_reduced_float32_products(request):
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    with CoarseLinears():
        assert quickly(mlp(), torch.randn(64, 8))[2].mixture.num_experts == 4
        with pytest.raises(ValueError, match="clamp"):
            quickly(mlp(nn.ReLU6()), torch.randn(64, 8))
