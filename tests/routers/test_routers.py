import pytest
import torch
from builders import DIM, make_layer
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bidroute import BiddingRouter, DenseRouter, TopKRouter


@pytest.mark.parametrize("bids", ["softmax", "value"])
def test_winners_are_the_bids_that_beat_price_times_cost(bids):
    router = BiddingRouter(DIM, 4, bids=bids, min_experts=0)
    make_layer(router, costs=[10, 20, 30, 20])
    router.price.fill_(0.9)
    routing = router(3 * torch.randn(200, DIM))
    counted = routing.bids * (4 if bids == "softmax" else 1)
    assert torch.equal(routing.won, counted > 0.9 * torch.tensor([0.5, 1, 1.5, 1]))
    assert torch.equal(routing.weights > 0, routing.won)


def test_at_price_zero_even_a_vanishing_bid_wins():
    router = BiddingRouter(DIM, 4)
    router.price.zero_()
    assert router(1e4 * torch.randn(50, DIM)).won.all()


@pytest.mark.parametrize("fewest", [1, 3])
def test_the_best_bidders_win_at_any_price(fewest):
    router = BiddingRouter(DIM, 6, min_experts=fewest)
    router.price.fill_(1e9)
    routing = router(torch.randn(50, DIM))
    assert torch.equal(routing.won, routing.bids >= routing.bids.topk(fewest).values[:, -1:])


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.data())
def test_demand_predicts_the_spending_at_every_price(costs, data):
    most = data.draw(st.integers(1, len(costs)))
    fewest = data.draw(st.integers(0, most))
    router = BiddingRouter(DIM, len(costs), min_experts=fewest, max_experts=most)
    make_layer(router, count=len(costs), costs=costs)
    x, costs = 5 * torch.randn(40, DIM), torch.tensor(costs)
    limits, steps = router.auction.demand(router(x).bids, router.auction.terms.costs, costs)
    assert (steps >= 0).all()
    for price in 0, 0.3, 1, 2.5, 1e9:
        router.price.fill_(price)
        won = router(x).won
        assert fewest <= won.sum(1).min() <= won.sum(1).max() <= most
        predicted = (steps * (limits >= price)).sum(1) + costs.sort().values[:fewest].sum()
        assert torch.equal((won * costs).sum(1), predicted)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("renormalize", "norm"), [(True, 1), (True, 2), (False, 1)])
def test_top_k_matches_its_formula(scores, renormalize, norm):
    router = TopKRouter(DIM, 6, 2, scores=scores, renormalize=renormalize, norm=norm, scale=1.5)
    x = torch.randn(20, DIM)
    logits = x @ router.weight.T
    top, index = (logits.softmax(-1) if scores == "softmax" else logits.sigmoid()).topk(2)
    top = top / top.norm(norm, -1, keepdim=True) if renormalize else top
    assert_close(router(x).weights, torch.zeros(20, 6).scatter(1, index, 1.5 * top))


@pytest.mark.parametrize("k", [1, 3, 8])
@pytest.mark.parametrize("odd_item", [1, 0, float("nan"), 1e4])
def test_top_k_is_exact_on_large_batches_with_ties_too(k, odd_item):
    x = 3 * torch.randn(1000, DIM)
    x[0] *= odd_item
    bids, won, _ = TopKRouter(DIM, 20, k)(x)
    assert (won.sum(1) == k).all()
    assert torch.equal(won[1:], bids[1:] >= bids[1:].topk(k).values[:, -1:])


def priced_out():
    router = BiddingRouter(DIM, 4)
    router.price.fill_(1e9)
    return router


@pytest.mark.parametrize(
    "router",
    [
        lambda: BiddingRouter(DIM, 4),
        lambda: BiddingRouter(DIM, 4, max_experts=1),
        priced_out,
        lambda: TopKRouter(DIM, 4, 1),
        lambda: TopKRouter(DIM, 4, 1, scores="sigmoid"),
        lambda: DenseRouter(DIM, 4),
    ],
)
def test_the_task_loss_reaches_every_router(router):
    layer = make_layer(router())
    layer(torch.randn(30, DIM)).square().sum().backward()
    assert layer.router.weight.grad.norm() > 1e-3


def test_value_bids_are_frozen_weigh_one_and_show_a_nan():
    router, x = BiddingRouter(DIM, 4, bids="value"), torch.randn(3, DIM, requires_grad=True)
    assert torch.equal(router(x).weights, torch.ones(3, 4))
    assert not router(x).bids.requires_grad
    assert router(x * torch.nan).weights.isnan().all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TopKRouter(DIM, 4, 5), "k must .* from 1 to 4, got 5"),
        (lambda: TopKRouter(DIM, 4, 1.5), "k must be an integer"),
        (lambda: TopKRouter(DIM, 4, 1, renormalize=True), "no gradient"),
        (lambda: BiddingRouter(DIM, 4, bids="relu"), "'softmax', 'value', got 'relu'"),
        (lambda: BiddingRouter(DIM, 4, min_experts=3, max_experts=2), "from 0 to 2, got 3"),
        (lambda: DenseRouter(0, 4), "dim must"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
