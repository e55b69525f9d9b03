import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from architectures import SPARSE, text
from builders import DIM, assert_same, make_layer, mlp, snapshot
from torch import nn

import bidroute
from bidroute._utils.probes import count_flops, evaluating, frozen

pytestmark = pytest.mark.own_device


@pytest.mark.parametrize(
    ("left", "right", "products"),
    [
        ((24, 8), (3, 8, 16), [(8, 8, 16)] * 3),
        ((8, 24), (24, 16), [(8, 8, 16)] * 3),
        ((3, 4, 8), (8, 24), [(4, 8, 8)] * 3),
        ((3, 4, 8), (3, 8, 16), [(4, 8, 16)] * 3),
    ],
)
def test_a_grouped_product_counts_as_its_groups_do(left, right, products):
    ends = None if len(left) == len(right) == 3 else torch.tensor([8, 16, 24], dtype=torch.int32)
    ours = count_flops(lambda: F.grouped_mm(torch.ones(left), torch.ones(right), offs=ends))
    assert ours == count_flops(
        lambda: [torch.ones(m, k) @ torch.ones(k, n) for m, k, n in products]
    )


def test_each_of_transformers_ways_to_run_experts_has_the_same_flops(monkeypatch):
    model, batch, counts = SPARSE["mixtral"]().eval(), text(), set()
    for way, native in ("eager", True), ("grouped_mm", True), ("grouped_mm", False):
        model.set_experts_implementation(way)
        if not native:
            monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: 0)
        counts.add(count_flops(lambda: model(**batch)))
    assert len(counts) == 1


@pytest.mark.own_device
def test_attention_on_the_cpu_is_counted():
    q, k = torch.ones(2, 3, 5, 8), torch.ones(2, 3, 7, 8)
    plain = count_flops(lambda: (q @ k.mT).softmax(-1) @ k)
    assert count_flops(lambda: F.scaled_dot_product_attention(q, k, k)) == plain


class Interrupting(nn.Module):
    """Gets a Ctrl-C when its mode is set for the `fatal`-th time."""

    def __setattr__(self, name, value):
        if name == "training" and next(self.writes, None) == self.fatal:
            raise KeyboardInterrupt
        super().__setattr__(name, value)

    writes, fatal = iter(()), -1


@pytest.mark.parametrize("fatal", range(6))
def test_a_ctrl_c_while_modes_are_switched_leaves_them_as_they_were(fatal, monkeypatch):
    modules = [Interrupting(), Interrupting().eval(), Interrupting(), Interrupting()]
    monkeypatch.setattr(Interrupting, "writes", itertools.count())
    monkeypatch.setattr(Interrupting, "fatal", fatal)
    with pytest.raises(KeyboardInterrupt), evaluating(modules):
        assert not any(module.training for module in modules)
    assert [module.training for module in modules] == [True, False, True, True]


def test_frozen_gives_back_each_flag_whatever_was_done_meanwhile():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    with frozen(model):
        assert not model.weight.requires_grad
        model.bias.requires_grad_()
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)


@pytest.mark.parametrize("route", ["experts", "tokens"])
def test_a_ctrl_c_anywhere_in_the_models_own_code_leaves_it_as_it_was(route):
    block = nn.TransformerEncoderLayer(DIM, 2, 16, activation=nn.GELU(), batch_first=True)
    stock, x = nn.TransformerEncoder(block, 2), torch.randn(4, 8, DIM)
    stock.layers[1].norm1.eval()

    def convert(fatal):
        model, calls = copy.deepcopy(stock), itertools.count()

        def interrupt(module, args):
            if isinstance(module, nn.GELU) and next(calls) == fatal:
                raise KeyboardInterrupt

        with nn.modules.module.register_module_forward_pre_hook(interrupt):
            try:
                bidroute.convert(model, [x], target_compute=0.7, steps=2, route=route)
            except KeyboardInterrupt:
                return model
        return next(calls)

    total = convert(None)
    for fatal in {*range(8), *range(8, total, total // 12)}:
        model = convert(fatal)
        assert [m.training for m in model.modules()] == [m.training for m in stock.modules()]
        assert all(p.requires_grad for p in model.parameters())
        assert_same(snapshot(model), snapshot(stock))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: bidroute.convert(model, [x], target_compute=0.5),
        lambda model, x: bidroute.upcycle(model, [x]),
        lambda model, x: bidroute.speed_up(model, [x, x]),
        lambda model, x: bidroute.fit_bids(model.append(make_layer()), [x], target_compute=0.5),
    ],
)
def test_inference_mode_is_refused_at_once_and_so_is_a_model_that_was_made_in_it(call):
    outside, x = mlp(48), torch.randn(8, DIM)
    with torch.inference_mode():
        inside = mlp(48)
        with pytest.raises(RuntimeError, match="make this call outside it"):
            call(outside, x)
    with pytest.raises(RuntimeError, match="Load the model"):
        call(inside, x)
