"""A route in a file outside the package gets all that ours get."""

import copy

import pytest
import torch
from architectures import DENSE, SPARSE, text
from builders import assert_same, snapshot
from torch import nn
from torch.testing import assert_close
from toy_route import Branch, BranchRoute

import bidroute
from bidroute import budget, convert, restore, set_compute, speed_up, track
from bidroute.routes import register
from bidroute.routes.registry import route_of


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(Branch(16, hidden) for hidden in (96, 192))

    def forward(self, x):
        for branch in self.branches:
            x = x + branch(x)
        return x


def batches(count=6):
    """Most items are tiny, so that their branches matter little."""
    return [torch.randn(300, 16) * torch.rand(300, 1) ** 6 for _ in range(count)]


def compute(model, x):
    with track(model) as usage:
        model(x)
    return usage.compute


def test_it_converts_and_has_the_dial_and_track():
    stock, x = Model(), torch.cat(batches())
    model = convert(copy.deepcopy(stock), batches(), target_compute=0.5, route="branches")
    assert compute(model, x) == pytest.approx(0.5, abs=0.03)
    with budget(model, 0.2):
        assert compute(model, x) == pytest.approx(0.2, abs=0.03)
    assert_same(bidroute.stock_model(model)(x), stock(x))
    set_compute(model, 1)
    assert_close(model(x), stock(x))
    with track(model) as usage:
        model(x)
    assert usage.flops == len(x) * 4 * 16 * (96 + 192)


def test_it_is_saved_and_restored(tmp_path):
    model, (x,) = convert(Model(), batches(), target_compute=0.5, route="branches"), batches(1)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    loaded = restore(Model(), torch.load(tmp_path / "model.pt", weights_only=True))
    for each in model, loaded:
        set_compute(each, 0.3)
    assert_same(loaded(x), model(x))


def test_it_is_saved_and_loaded_in_a_model_of_transformers(tmp_path):
    def with_a_branch(model):
        model.model.layers[0].mlp = Branch(16, 32)
        return model.eval()

    model, batch = with_a_branch(DENSE["llama"][0]()), text()
    convert(model, [batch], target_compute=0.5, route="branches").save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path, prepare=with_a_branch)
    assert_same(loaded(**batch).logits, model(**batch).logits)


@pytest.mark.usefixtures("clock")
def test_speed_up_chooses_it():
    model = Model()
    stock = copy.deepcopy(model)
    speed_up(model, batches(), 0.01, routes=["branches"], kind="scores")
    assert route_of(model) == "branches"
    _, row = bidroute.compare(model, batches(), [0.5], stock=stock).rows
    assert row.route == "branches"
    assert row.speed_up > 1.5


class Mixed(Model):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(16, 96), nn.GELU(), nn.Linear(96, 16))

    def forward(self, x):
        return super().forward(x + self.mlp(x))


def test_it_shares_one_price_with_a_route_of_ours(monkeypatch):
    monkeypatch.setattr("bidroute.routes.exchange._WORTHWHILE", 1e9)
    options = {"route": ["branches", "experts"], "steps": 3, "layers": ["mlp"]}
    model = convert(Mixed(), batches(), target_compute=0.5, **options)
    assert route_of(model) == "branches+experts"
    x = torch.cat(batches())
    assert compute(model, x) == pytest.approx(0.5, abs=0.03)
    assert_same(restore(Mixed(), model.state_dict())(x), model(x))


def test_published_gates_are_a_route():
    model, batch = SPARSE["mixtral"]().eval(), text()
    expected = model(**batch).logits
    convert(model, [text(), text()], target_compute=0.3, route="gates")
    with track(model) as usage:
        model(**batch)
    assert usage.compute == pytest.approx(0.3, abs=0.04)
    assert_close(bidroute.stock_model(model)(**batch).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", ["depths", [], ["both", "tokens"], 3])
def test_a_route_that_is_none_is_named(route):
    before = snapshot(model := Model())
    with pytest.raises(ValueError, match="route must"):
        convert(model, batches(1), target_compute=0.5, route=route)
    assert_same(snapshot(model), before)


def test_a_name_of_ours_cannot_be_taken():
    with pytest.raises(ValueError, match="is taken"):
        register(type("Other", (BranchRoute,), {"name": "tokens"}))


def test_a_layer_whose_class_is_not_imported_is_named(monkeypatch):
    state = convert(Model(), batches(1), target_compute=0.5, route="branches").state_dict()
    monkeypatch.delitem(bidroute.RoutedLayer.kinds, "BranchGate")
    with pytest.raises(ValueError, match=r"BranchGate\. Import the file"):
        restore(Model(), state)
