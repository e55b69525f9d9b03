import pytest
import torch
from architectures import DENSE
from builders import DIM, Stack, assert_same, make_layer, make_stack, mlp, snapshot

from bidroute import bind_mask, convert, restore, set_compute
from bidroute.checkpoint import records


@pytest.mark.parametrize("name", ["bert", "t5-gated"])
def test_a_conversion_comes_back_with_its_dial_and_mask(name, tmp_path):
    build, draw = DENSE[name]
    model, batch = convert(build().eval(), [draw()], target_compute=0.5, steps=3), draw()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    fresh = restore(build().eval(), torch.load(tmp_path / "model.pt", weights_only=True))
    for budget in 0.2, 1:
        assert_same(fresh(**batch)[0], model(**batch)[0])
        for each in fresh, model:
            set_compute(each, budget)


@pytest.mark.parametrize("router", ["bidding", "topk", "dense"])
def test_layers_swapped_in_by_hand_come_back(router):
    model, x = make_stack(router), torch.randn(9, DIM)
    assert_same(restore(Stack(mlp(3), mlp(3)), model.state_dict())(x), model(x))


def test_a_mask_bound_on_a_part_comes_back():
    model = torch.nn.ModuleDict({"part": bind_mask(make_stack())})
    fresh = restore(torch.nn.ModuleDict({"part": make_stack()}), model.state_dict())
    x, mask = torch.randn(2, 5, DIM), torch.rand(2, 5) < 0.5
    assert_same(fresh.part(x, mask), model.part(x, mask))


def newer(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bidroute.checkpoint.recorded.FORMAT", records.FORMAT + 1)
        return make_stack().state_dict()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda _: Stack(mlp(3), mlp(3)).state_dict(), "no routed layers"),
        (lambda _: make_stack(depth=3).state_dict(), "at 'layers.2'"),
        (lambda _: make_stack(depth=1).state_dict(), "differs from this model in 4 entries"),
        (lambda _: Stack(make_layer(), make_layer(experts="modules")).state_dict(), "your own"),
        (newer, "Upgrade bidroute"),
    ],
)
def test_a_state_that_does_not_fit_is_named_and_changes_nothing(saved, message, monkeypatch):
    model = Stack(mlp(3), mlp(3))
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        restore(model, saved(monkeypatch))
    assert_same(snapshot(model), before)
