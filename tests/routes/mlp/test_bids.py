import logging
from functools import partial

import pytest
import torch
from builders import DIM, Stack, assert_same, make_layer, snapshot
from torch import nn

from bidroute import BiddingRouter, calibrate, fit_bids, set_compute, track
from bidroute._utils import progress
from bidroute.routes.losses import distances, main_tensor


class Specialist(nn.Module):
    """Matters only for items whose feature `index` is large."""

    def __init__(self, index, gain=1.0):
        super().__init__()
        self.index, self.gain = index, gain

    def forward(self, x):
        return nn.functional.one_hot(torch.tensor(self.index), DIM) * self.gain * (x - 0.5).relu()


def specialists(indices, gain=1.0, costs=(1, 1, 1, 1)):
    router = BiddingRouter(DIM, 4, bids="value")
    return make_layer(router, [Specialist(i, gain) for i in indices], costs=costs)


def batches(count=8):
    return (torch.randn(256, DIM) for _ in range(count))


def error_at(model, budget, x):
    set_compute(model, 1)
    dense = model(x)
    set_compute(model, budget)
    return (model(x) - dense).square().mean()


@pytest.mark.parametrize("straight_through", [False, True])
@pytest.mark.parametrize("costs", [(1, 1, 1, 1), (1, 2, 3, 4)])
@pytest.mark.own_device
def test_fitted_bids_find_the_items_that_need_each_expert(costs, straight_through):
    layer, x = specialists(range(4), costs=costs), torch.randn(8192, DIM)
    calibrate(layer, batches())
    unfitted = error_at(layer, 0.35, x)
    options = {"target_compute": 0.35, "steps": 100, "straight_through": straight_through}
    assert fit_bids(layer, batches(), **options) is layer
    for budget in 0.35, 0.05:
        with track(layer) as usage:
            layer(x)
        assert usage.compute == pytest.approx(budget, rel=0.05)
        set_compute(layer, 0.05)
    assert error_at(layer, 0.35, x) < 0.05 * unfitted


def test_compute_moves_to_the_layer_that_needs_it():
    model = Stack(specialists(range(4), gain=1e-3), specialists(range(4, 8)))
    fit_bids(model, batches(), target_compute=0.12, steps=100)
    with track(model) as usage:
        model(torch.randn(2048, DIM))
    assert usage.layers["layers.1"].compute > 5 * usage.layers["layers.0"].compute


def test_the_users_loss_decides_what_is_worth_running():
    layer = specialists(range(4))
    fit_bids(
        layer,
        [(x, (x[:, 2] - 0.5).relu()) for x in batches()],
        target_compute=0.07,
        steps=100,
        forward=lambda model, batch: model(batch[0]),
        loss=lambda output, batch: (output[:, 2] - batch[1]).square().mean(),
    )
    with track(layer) as usage:
        layer(torch.randn(2048, DIM))
    assert usage.layers[""].loads[2] > 0.9 * usage.layers[""].loads.sum()


def mixed_model():
    layer = make_layer(BiddingRouter(DIM, 4, bids="value"))
    model = nn.Sequential(nn.BatchNorm1d(DIM), layer, nn.Linear(DIM, 3).eval())
    model[2].bias.requires_grad_(False)
    return model


def flags(model):
    modes = [(m.training, len(m._forward_hooks)) for m in model.modules()]
    return modes, [(p.requires_grad, p.grad) for p in model.parameters()]


@pytest.mark.parametrize("loss", ["auto", "kl"])
def test_only_the_routers_change(loss):
    model = mixed_model()
    state, before = snapshot(model), flags(model)
    with torch.no_grad():
        fit_bids(model, batches(2), target_compute=0.5, steps=5, loss=loss)
    changed = {name for name, t in model.state_dict().items() if not torch.equal(t, state[name])}
    assert "1.router.weight" in changed
    assert all(name.startswith("1.router.") for name in changed)
    assert flags(model) == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("fatal_call", [6, 11])  # while fitting, and while calibrating
def test_an_interruption_leaves_the_model_as_it_was(failure, fatal_call):
    model, calls = mixed_model(), []
    state, before = snapshot(model), flags(model)

    def forward(model, batch):
        calls.append(batch)
        if len(calls) == fatal_call:
            raise failure
        return model(batch)

    with pytest.raises(failure):
        fit_bids(model, batches(), target_compute=0.5, steps=5, forward=forward)
    assert_same(snapshot(model), state)
    assert flags(model) == before


def test_a_batch_with_no_items_is_passed_over():
    stream = [torch.randn(size, DIM) for size in (64, 0)]
    assert fit_bids(mixed_model(), stream, target_compute=0.5, steps=4)[1].router.bias.any()


def test_progress_is_a_bar_or_else_log_lines(monkeypatch, caplog, capsys):
    fit_bids(mixed_model(), batches(1), target_compute=0.5, steps=2)
    assert "fitting bids" in capsys.readouterr().err
    monkeypatch.setattr(progress, "find_spec", lambda name: None)
    with caplog.at_level(logging.INFO, "bidroute"):
        fit_bids(mixed_model(), batches(1), target_compute=0.5, steps=2)
    assert caplog.messages == ["fitting bids: 1/2", "fitting bids: 2/2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": make_layer()}, 'bids="value"'),
        ({"batches": []}, "empty"),
        ({"batches": [torch.full((4, DIM), torch.nan)]}, "isn't finite"),
        ({"target_compute": 1.5}, "from 0 to 1, got 1.5"),
        ({"loss": "l1"}, "'kl', 'mse', got 'l1'"),
        ({"loss": lambda output, batch: output.sum().detach()}, "depends on the routed layers"),
    ],
)
def test_a_mistake_is_named(options, message):
    defaults = {"model": mixed_model(), "batches": batches(), "target_compute": 0.5, "steps": 3}
    with pytest.raises(ValueError, match=message):
        fit_bids(**defaults | options)


@pytest.mark.parametrize("ruled_out", [0, 2])
def test_kl_matches_a_plain_reference_and_is_never_negative_or_nan(ruled_out):
    teacher, model = 30 + 3 * torch.randn(4000, 6), make_layer()
    teacher[:, :ruled_out] = -torch.inf
    for size in 0, 1e-6, 1:
        change = (size * torch.randn_like(teacher)).requires_grad_()
        ours = distances("kl", model, partial(torch.add, teacher, change), teacher)
        p, q = (t[:, ruled_out:].double().softmax(-1) for t in (teacher, teacher + change))
        plain = (p * (p / q).log()).sum(-1)
        assert (ours >= 0).all()
        torch.testing.assert_close(ours.double(), plain, atol=1e-5, rtol=1e-4)
    grads = [torch.autograd.grad(each.sum(), change)[0] for each in (ours, plain)]
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-4)


def test_a_loss_is_the_main_tensor_only_if_there_is_no_other():
    loss, logits = torch.tensor(2.0), torch.ones(3, 4)
    assert main_tensor((loss, logits)) is main_tensor({"loss": loss, "start": logits}) is logits
    assert main_tensor((loss,)).tolist() == [2]
