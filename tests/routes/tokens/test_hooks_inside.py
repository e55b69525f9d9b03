"""Whoever looks inside a block gets what they would from the stock model."""

import warnings

import pytest
import torch
from architectures import text
from test_token_route import CLOSE, main, pair, real
from torch.testing import assert_close

from bidroute import budget, set_compute, track

pytestmark = pytest.mark.filterwarnings("ignore:A block runs on every token")
# A module of the first block, and one of the last that comes after its MLP.
INSIDE = {
    "bert": ("encoder.layer.0.attention.output", "encoder.layer.1.output"),
    "torch-length-first": ("layers.0.norm1", "layers.1.norm2"),
    "timm": ("blocks.0.qkv", "blocks.2.norm"),
}
CASES = [(name, "tokens") for name in INSIDE] + [("bert", "both"), ("torch-length-first", "both")]


def inside(model, name):
    return [m for path, m in model.named_modules() if path.endswith(INSIDE[name])]


def padded_on(side, batch):
    masks = {key: value.flip(1) for key, value in batch.items() if "mask" in key}
    return batch | masks if side == "left" else batch


@pytest.mark.parametrize(("name", "route"), CASES)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("which", [0, 1])
@torch.no_grad()
def test_at_full_compute_a_hook_sees_and_does_the_same(name, route, side, which):
    def steer(_, args, out):
        seen.append(out.clone())
        out[:, 1] += torch.linspace(-3, 3, out.shape[2])

    (stock, model, batch), seen = pair(name, route), []
    for each in stock, model:
        inside(each, name)[which].register_forward_hook(steer)
    batch = padded_on(side, batch)
    for path, module in model.named_modules():
        if path.endswith(".auction"):
            module.price.zero_()
    assert_close(main(model(**batch)), main(stock(**batch)), **CLOSE)
    assert_close(*seen, **CLOSE)


@pytest.mark.parametrize(("name", "route"), CASES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_hook_that_only_looks_changes_no_result_or_gradient(name, route, side):
    def results():
        with track(model) as usage:
            y = real(main(model(**batch)), batch)
        direction = torch.randn(y.shape, generator=torch.Generator(y.device).manual_seed(0))
        won = [layer.won for key, layer in usage.layers.items() if key.endswith("token_auction")]
        return y, torch.autograd.grad(y, weight, direction), won, usage.item_flops.shape

    _, model, batch = pair(name, route)
    batch, weight = padded_on(side, batch), next(model.parameters())
    for key, parameter in model.named_parameters():
        if key.endswith("powers"):
            parameter.data[3] = 0.6
    expected = results()
    for module in inside(model, name):
        module.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="saves no time: a hook"):
        assert_close(results(), expected, **CLOSE)


@torch.no_grad()
def test_each_sample_keeps_its_own_budget_under_a_hook():
    _, model, batch = pair("bert", "both")
    with budget(model, torch.linspace(0.7, 1, 16, dtype=torch.float64)):
        expected = real(main(model(**batch)), batch)
        inside(model, "bert")[1].register_forward_hook(lambda *_: None)
        assert_close(real(main(model(**batch)), batch), expected, **CLOSE)


def test_hooks_on_auctions_and_routers_do_not_count():
    _, model, batch = pair("bert", "both")
    for path, module in model.named_modules():
        if path.endswith(("token_auction", "bidder", "router", "experts")):
            module.register_forward_pre_hook(lambda *_: None)
    with warnings.catch_warnings(action="error"):
        model(**batch)


def test_at_full_compute_a_backward_hook_sees_the_same():
    (stock, model, batch), seen = pair("bert"), []
    set_compute(model, 1)
    batch = batch | {"attention_mask": batch["attention_mask"].roll(3, 1)}
    for each in stock, model:
        inside(each, "bert")[1].register_full_backward_hook(lambda _, *grads: seen.append(grads))
        real(main(each(**batch)), batch)[:, 0].sum().backward()
    assert_close(*seen, **CLOSE)


@pytest.mark.parametrize("kind", ["LoraConfig", "IA3Config"])
@torch.no_grad()
def test_adapters_act_as_on_the_stock_model(kind):
    peft = pytest.importorskip("peft")
    stock, model, batch = pair("bert")
    set_compute(model, 1)
    options = {"feedforward_modules": []} if kind == "IA3Config" else {}
    names = {"adapter_names": ["default", "__base__"] * 8} if kind == "LoraConfig" else {}
    results = []
    for each in stock, model:
        torch.manual_seed(0)
        config = getattr(peft, kind)(target_modules=["query", "value"], **options)
        adapted = peft.get_peft_model(each, config).eval()
        for parameter in (p for p in adapted.parameters() if p.requires_grad):
            parameter.normal_()
        with track(model):  # It measures the adapted blocks, on tokens of its own.
            results += [[real(main(adapted(**batch, **extra)), batch) for extra in (names, {})]]
    assert_close(*results, **CLOSE)


@torch.no_grad()
def test_hidden_states_are_the_stock_ones_and_count_as_no_hook():
    stock, model, _ = pair("bert")
    set_compute(model, 1)
    batch = text() | {"output_hidden_states": True}
    with warnings.catch_warnings(action="error"):
        states = [[real(h, batch) for h in each(**batch).hidden_states] for each in (stock, model)]
    assert_close(*states, **CLOSE)
