import copy
from types import SimpleNamespace

import pytest
import torch
from builders import DIM, Stack, assert_same, make_layer, mlp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import (
    BiddingRouter,
    FeedForwardExperts,
    LagrangianComputeController,
    TopKRouter,
    track,
)

RATE = 1e9  # FLOPs a second, of the reference product
BATCH = torch.zeros(10, DIM)


class Slow(nn.Sequential):
    """Takes `each` made-up seconds for a vector, whatever it computes."""

    time = 0.0

    def __init__(self, each, *modules):
        super().__init__(*modules)
        self.each = each

    def forward(self, x):
        if not torch.compiler.is_compiling():
            Slow.time += self.each * x.shape[:-1].numel()
        return super().forward(x)


@pytest.fixture(autouse=True)
def made_up_time(monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: Slow.time)
    monkeypatch.setattr("bidroute._utils.clock.time", clock)
    monkeypatch.setattr("bidroute.moe.stopwatch._flops_a_second", lambda *_: RATE)


def experts():
    """The narrowest is the slowest, and the last has no FLOPs to count."""
    return [Slow(3e-3, mlp(2)), Slow(1e-3, mlp(20)), Slow(2e-3, nn.Tanh())]


def timed(example=BATCH, min_experts=0):
    router = BiddingRouter(DIM, 3, min_experts=min_experts)
    return make_layer(router, experts(), costs="time", example_input=example)


@pytest.mark.parametrize("example", [BATCH, torch.zeros(2, 5, DIM)])
def test_bids_and_compute_go_by_time_and_flops_stay_flops(example):
    layer, x = timed(example), torch.randn(200, DIM)
    costs = torch.tensor([3e-3, 1e-3, 2e-3]) * RATE
    torch.testing.assert_close(layer.costs, costs)
    with FlopCounterMode(display=False) as counter, track(layer) as usage:
        bids, won, _ = layer(x, return_routing=True)[1]
    assert torch.equal(won, bids * 3 > costs / costs.mean())
    assert usage.compute == pytest.approx(float((won * costs).sum() / costs.sum() / 200))
    assert usage.flops == counter.get_total_flops()
    assert usage.dense_flops == 200 * 4 * DIM * 22


@pytest.mark.parametrize("min_experts", [0, 1])
def test_a_budget_is_a_share_of_the_time(min_experts):
    layer, x = timed(min_experts=min_experts), torch.randn(4000, DIM)
    bidroute.calibrate(layer, [x])
    bidroute.set_compute(layer, 0.4)
    start = Slow.time
    layer(x)
    assert Slow.time - start == pytest.approx(0.4 * 6e-3 * len(x), rel=0.01)


def test_a_controller_meets_its_budget_over_timed_and_counted_layers():
    counted = make_layer(BiddingRouter(DIM, 3, min_experts=0), "modules", 3, costs=[4e6] * 3)
    model = Stack(timed(), counted)
    controller = LagrangianComputeController(model, 0.3)
    for _ in range(15):
        with track(model) as usage:
            (model(torch.randn(512, DIM)).sum() + controller.penalty()).backward()
        controller.step()
    assert controller.compute == pytest.approx(usage.compute, abs=1e-4)
    assert usage.compute == pytest.approx(0.3, abs=0.02)


def test_saved_and_copied_layers_keep_their_costs():
    layer, x = timed(), torch.randn(100, DIM)
    loaded = make_layer(BiddingRouter(DIM, 3, min_experts=0), experts())
    untimed, flops = copy.deepcopy(loaded.state_dict()), loaded.costs
    loaded.load_state_dict(layer.state_dict())
    for twin in loaded, copy.deepcopy(layer):
        assert torch.equal(twin.costs, layer.costs)
        assert torch.equal(twin(x), layer(x))
    loaded.load_state_dict(untimed)
    assert torch.equal(loaded.costs, flops)


def test_a_compiled_layer_has_the_same_winners():
    layer, x = timed(), torch.randn(100, DIM)
    torch.testing.assert_close(torch.compile(layer, backend="eager")(x), layer(x))


def test_timing_leaves_no_trace_but_clears_the_dial():
    noisy = [nn.ReLU(inplace=True), nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM), nn.Dropout()]
    layer = make_layer(BiddingRouter(DIM, 2), [Slow(1e-3, *noisy), Slow(1e-3, mlp(3))])
    x = torch.randn(100, DIM)
    bidroute.calibrate(layer, [x])
    bidroute.budget(layer, 0.7)
    before = copy.deepcopy((layer.experts.state_dict(), x, torch.get_rng_state()))
    layer.time_experts(x)
    assert_same(layer.experts.state_dict(), before[0])
    assert torch.equal(x, before[1])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert all(module.training for module in layer.modules())
    for turn in bidroute.set_compute, bidroute.budget:
        with pytest.raises(RuntimeError, match="calibrate"):
            turn(layer, 0.7)


def test_timing_a_layer_with_no_price_outdates_the_dial_of_the_others():
    model = Stack(make_layer(TopKRouter(DIM, 3, 1), experts()), make_layer())
    bidroute.calibrate(model, [torch.randn(100, DIM)])
    model.layers[0].time_experts(BATCH)
    with pytest.raises(RuntimeError, match="costs or weights have changed"):
        bidroute.set_compute(model, 0.5)


def test_a_mean_of_two_timings_is_refused():
    layer, states = timed(), []
    for cost in 199000.5, 200000.5:  # Digit by digit, their mean is 244000.5.
        layer.meter.timed = layer.meter.timed._replace(costs=(cost, 1.0, 1.0))
        states.append(layer.state_dict())
    with pytest.raises(ValueError, match="time_experts"):
        layer.load_state_dict({key: (t + states[1][key]) / 2 for key, t in states[0].items()})
    layer.load_state_dict({key: (t + t) / 2 for key, t in states[0].items()})
    assert layer.costs[0] == 199000.5


def test_stated_flops_outlive_a_timing():
    def build():
        towers = [Slow(each, nn.Conv2d(4, 4, 1)) for each in (3e-3, 1e-3)]
        return make_layer(BiddingRouter(DIM, 2), towers, costs=[1, 9])

    layer, loaded, images = build(), build(), torch.randn(5, 4, 2, 2)
    layer.time_experts(images)
    loaded.load_state_dict(layer.state_dict())
    with track(loaded) as usage:
        loaded(images, route_on=torch.randn(5, DIM))
    assert usage.dense_flops == 5 * 10
    torch.testing.assert_close(loaded.costs, torch.tensor([3e-3, 1e-3]) * 8 * RATE)


def test_experts_that_take_vectors_are_timed_on_those_of_a_sequence():
    layer = make_layer(BiddingRouter(DIM, 2), [Slow(t, nn.BatchNorm1d(DIM)) for t in (3e-3, 1e-3)])
    layer.time_experts(torch.randn(2, 5, DIM))
    torch.testing.assert_close(layer.costs, torch.tensor([3e-3, 1e-3]) * RATE)


def test_an_outer_layer_follows_the_timing_of_one_inside_it():
    inner = make_layer(BiddingRouter(DIM, 3), experts())
    outer = make_layer(BiddingRouter(DIM, 2), [inner, mlp(3)])
    inner.time_experts(BATCH)
    assert outer.costs[0].item() == pytest.approx(6e-3 * RATE, rel=1e-3)
    for layer in inner, outer:
        layer.router.price.zero_()
    with track(outer) as usage:
        outer(torch.randn(20, DIM))
    assert usage.compute == pytest.approx(1, abs=1e-3)


def test_a_timing_outlives_a_replaced_module_but_not_new_experts():
    layer = timed()
    costs, layer.experts[2] = layer.costs, mlp(50)
    assert torch.equal(layer.costs, costs)
    layer.experts = [mlp(1), mlp(2), mlp(3)]
    assert layer.costs.tolist() == [4 * DIM * hidden for hidden in (1, 2, 3)]


@pytest.mark.parametrize("kind", ["stacked", "modules"])
def test_the_real_clock_gives_costs_that_restore_brings_back(kind, monkeypatch):
    monkeypatch.undo()
    model = nn.Sequential(make_layer(experts=kind, costs="time", example_input=BATCH))
    costs = model[0].costs
    assert (costs > 0).all()
    assert costs.isfinite().all()
    stock = nn.Sequential(mlp(3) if kind == "stacked" else make_layer(experts=kind))
    bidroute.restore(stock, model.state_dict())
    assert torch.equal(stock[0].costs, costs)


def on_meta():
    with torch.device("meta"):
        make_layer(experts=FeedForwardExperts(DIM, 8, 4), costs="time", example_input=BATCH)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_layer(costs="time"), "needs example_input"),
        (lambda: make_layer(costs="tiem"), "costs.*'time'"),
        (lambda: make_layer().time_experts(BATCH[:0]), "batch of items"),
        (lambda: make_layer(experts="modules").time_experts(BATCH[:, :5]), r"shape \[10, 5\]"),
        (lambda: make_layer(experts=[make_layer()], count=1).time_experts(BATCH), "inner layers"),
        (on_meta, "meta device"),
    ],
)
def test_what_cannot_be_timed_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_steered_layer_keeps_its_costs():
    layer = make_layer(BiddingRouter(DIM, 3), experts())
    controller, costs = LagrangianComputeController(layer, 0.5), layer.costs
    with pytest.raises(RuntimeError, match=r"controller\.remove"):
        layer.time_experts(BATCH)
    assert torch.equal(layer.costs, costs)
    controller.remove()
    layer.time_experts(BATCH)
    assert layer.costs.argmax() == 0
