import gc
import math
import warnings

import pytest
import torch
from builders import DIM, Stack, assert_same, make_layer, make_stack, snapshot, train_step
from tiers import further
from torch import nn
from torch.testing import assert_close

from bidroute import BiddingRouter, LagrangianComputeController, TopKRouter, track


def train(model, steps, scale=1.0, batch=128, shift=0.0, **options):
    controller = LagrangianComputeController(model, **options)
    optimizer, computes = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(steps):
        train_step(model, controller, optimizer, torch.randn(batch, DIM) + shift, scale)
        computes.append(controller.compute)
        assert math.isfinite(controller.lambda_compute)
    return controller, torch.tensor(computes)


def usage_of(model, shift=0.0):
    with torch.no_grad(), track(model.eval()) as usage:
        model(torch.randn(8192, DIM) + shift)
    return usage


@pytest.mark.parametrize(
    ("target", "scale"),
    [(0.05, 100), *further((0.25, 0.01), (0.9, 1), (0.05, 1), (0.5, 100), (0.9, 0.01))],
)
def test_the_budget_holds_in_training_and_on_held_out_data(target, scale):
    model = make_stack(count=24)
    _, computes = train(model, 250, scale, target_compute=target)
    assert computes[200:].mean() == pytest.approx(target, rel=0.02)
    assert usage_of(model).compute == pytest.approx(target, rel=0.05)


@pytest.mark.parametrize(("target", "scale"), [(0.05, 100), *further((0.25, 0.01))])
def test_the_mean_budget_holds_with_the_full_compute_term(target, scale):
    _, computes = train(make_stack(count=24), 250, scale, target_compute=target, compute_weight=1)
    assert computes[200:].mean() == pytest.approx(target, rel=0.02)


@pytest.mark.parametrize("target", [0.17, *further(0.6)])
def test_one_price_serves_unlike_layers_beside_a_top_k_layer(target):
    model = Stack(make_layer(experts="modules"), make_layer(count=16), make_layer("topk", count=8))
    _, computes = train(model, 120, target_compute=target)
    assert computes[70:].mean() == pytest.approx(target, rel=0.02)
    first, second = (layer.router.price / layer.costs.mean() for layer in model.layers[:2])
    assert_close(first, second)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


@pytest.mark.parametrize("options", [{"pool": Mean()}, {"example_input": torch.zeros(2, 9, DIM)}])
def test_the_controller_counts_the_flops_that_track_does(options):
    model = Stack(make_layer(count=16, **options), make_layer())
    controller = LagrangianComputeController(model, 0.3)
    with track(model) as usage:
        model(torch.randn(32, 7, DIM))
    controller.penalty()
    controller.step()
    assert controller.compute == pytest.approx(usage.compute)


def test_a_penalty_taken_before_the_pass_gets_a_warning():
    layer = make_layer()
    controller = LagrangianComputeController(layer)
    (controller.penalty() + layer(torch.randn(4, DIM)).sum()).backward()
    with pytest.warns(UserWarning, match="after each forward pass"):
        controller.step()


def test_tiny_batches_hold_the_budget_on_average():
    _, computes = train(make_stack(count=8, depth=1), 600, batch=4, target_compute=0.3)
    assert computes[200:].mean() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize("target", [0.25, 1.0])
def test_the_ends_of_the_range_are_reached(target):
    _, computes = train(make_stack(), 60, target_compute=target, compute_weight=1)
    assert computes[-20:].mean() == pytest.approx(target, rel=0.02)


def test_the_first_step_runs_at_the_given_price_and_the_first_update_goes_all_the_way():
    _, computes = train(make_stack(depth=1), 2, batch=4096, target_compute=0.4, lambda_compute=0)
    assert computes.tolist() == pytest.approx([1, 0.4], abs=0.02)


def test_a_fixed_price_stays_and_a_higher_one_buys_fewer_experts():
    computes = []
    for price in 0.5, 1.0, 2.0:
        torch.manual_seed(0)
        options = {"target_compute": 0.5, "lambda_compute": price, "lambda_lr": 0}
        controller, history = train(make_stack(count=8), 15, **options)
        assert controller.lambda_compute == price
        computes.append(history[-1])
    assert computes[0] > computes[1] > computes[2]


@pytest.mark.filterwarnings("ignore:controller.penalty")
def test_the_penalty_is_the_switch_loss_plus_price_times_smoothed_compute():
    layer, x = make_layer().double(), torch.randn(64, DIM, dtype=torch.float64) + 1
    options = {"lambda_compute": 1.25, "lambda_lr": 0, "compute_weight": 0.5}
    controller = LagrangianComputeController(layer, **options)
    loads = layer(x, return_routing=True)[1].won.double().sum(0)
    controller.step()
    layer(x)
    bids = (x @ layer.router.weight.T).softmax(-1)
    switch = 4 * (loads / loads.sum() * bids.mean(0)).sum()
    smoothed = torch.sigmoid(4 * (4 * bids / 1.25).log()).mean()
    both = controller.penalty(), 0.01 * switch + 0.5 * 1.25 / 4 * smoothed
    assert_close(*both)
    assert_close(*(torch.autograd.grad(each, layer.router.weight) for each in both))


def test_top_k_layers_are_balanced():
    worst = []
    for weight in 0, 0.01:
        torch.manual_seed(0)
        model = make_stack("topk", count=8, depth=1)
        train(model, 150, scale=0.1, shift=2, balance_weight=weight)
        loads = usage_of(model, shift=2).layers["layers.0"].loads
        worst.append(loads.max() / loads.float().mean())
    assert worst[1] < 1.5 < worst[0]


@pytest.mark.parametrize(("router", "target"), [("bidding", 0.4), ("topk", None)])
def test_a_hopeless_expert_gets_items_again(router, target):
    layer = make_layer(router)
    layer.router.weight.data[0] = -1
    assert usage_of(layer, shift=3).layers[""].loads[0] == 0
    train(layer.train(), 300, shift=3, target_compute=target)
    assert usage_of(layer, shift=3).layers[""].loads[0] > 100


def stepped(model, *batches, **options):
    controller = LagrangianComputeController(model, 0.4)
    for x in batches:
        model(x, **options)
        assert controller.penalty().isfinite()
    controller.step()
    return snapshot(model), controller.state_dict()


def test_a_nan_item_and_padding_change_neither_price_nor_loads():
    x, results = torch.randn(50, DIM), []
    longer = torch.cat([x, torch.full((3, DIM), torch.nan)])
    for batch, mask in (x, None), (longer, None), (longer.nan_to_num(7), torch.arange(53) < 50):
        torch.manual_seed(0)
        results.append(stepped(make_layer(), batch, mask=mask))
    assert_close(results[1:], results[:2])


def test_a_step_on_no_items_changes_nothing():
    layer = make_layer()
    before = snapshot(layer)
    assert_same(stepped(layer, torch.zeros(0, DIM))[0], before)


@pytest.mark.parametrize(
    ("router", "target", "message"),
    [
        (BiddingRouter(DIM, 4), 0.1, "from 0.25 to 1. Lower min_experts"),
        (BiddingRouter(DIM, 4, max_experts=2), 0.9, "from 0.25 to 0.5. Raise max_experts"),
        (TopKRouter(DIM, 4, 2), 0.3, "from 0.5 to 0.5. .* change k"),
        (BiddingRouter(DIM, 4), 25, "from 0 to 1, got 25"),
        (BiddingRouter(DIM, 4), float("nan"), "got nan"),
    ],
)
def test_a_target_out_of_reach_is_refused_and_the_model_is_untouched(router, target, message):
    layer = make_layer(router)
    before = snapshot(layer)
    with pytest.raises(ValueError, match=message):
        LagrangianComputeController(layer, target, lambda_compute=5)
    assert_same(snapshot(layer), before)
    assert layer.context.account is None


def test_a_model_with_no_routed_layer_is_refused():
    with pytest.raises(ValueError, match="Linear has no MixtureOfExperts"):
        LagrangianComputeController(nn.Linear(2, 2))


def test_a_removed_replaced_or_dropped_controller_lets_go():
    layer = make_layer()
    first, second = LagrangianComputeController(layer), LagrangianComputeController(layer)
    with pytest.raises(RuntimeError, match="took over"):
        first.penalty()
    first.remove()
    assert layer.context.account is not None
    del second
    gc.collect()
    assert layer.context.account is None


def test_a_correct_loop_raises_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert train(make_stack(), 10, target_compute=0.5)[0].compute > 0


def test_the_state_of_another_model_is_refused():
    state = LagrangianComputeController(make_layer(count=3)).state_dict()
    with pytest.raises(ValueError, match=r"3 routed experts, .* has 4"):
        LagrangianComputeController(make_layer()).load_state_dict(state)


@pytest.mark.parametrize("bids", ["softmax", "value"])
def test_bids_that_start_tied_hold_the_budget(bids):
    model = Stack(*(make_layer(BiddingRouter(DIM, 16, bids=bids), count=16) for _ in range(2)))
    for layer in model.layers:
        nn.init.zeros_(layer.router.weight)
    _, computes = train(model, 60, target_compute=0.25)
    assert computes[-20:].mean() == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("inner", ["bidding", "dense"])
def test_the_budget_holds_for_nested_layers(inner):
    model = make_layer(experts=[make_layer(inner, count=8) for _ in range(6)], count=6)
    _, computes = train(model, 80, target_compute=0.25)
    assert computes[40:].mean().item() == pytest.approx(0.25, rel=0.03)
    assert usage_of(model).compute == pytest.approx(0.25, rel=0.1)


def test_a_controller_notices_a_replaced_router():
    controller = LagrangianComputeController(layer := make_layer(), 0.5)
    layer.router = BiddingRouter(DIM, 4)
    with pytest.raises(RuntimeError, match="router was replaced"):
        controller.step()
