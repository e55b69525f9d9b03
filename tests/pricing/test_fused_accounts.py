"""The kernels for the penalty and the demand, against the same in torch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, Routing, TopKRouter
from bidroute.core.auction import Auction
from bidroute.core.context import Decision
from bidroute.kernels import cpu
from bidroute.pricing.demand import Demand
from bidroute.pricing.market import Market
from bidroute.pricing.penalty import bids_term

pytestmark = pytest.mark.own_device
pytest.importorskip("numba")
experts = st.sampled_from([2, 5, 16, 37])


def both_ways(function):
    """What it gives with the kernels, and without."""
    for fewest in 1, math.inf:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu, "_MANY_BIDS", fewest)
            yield function()


def odd_bids(count, spread):
    torch.manual_seed(count)
    bids = (spread * torch.randn(60, count)).softmax(1)
    bids[0], bids[1, 0], bids[2, 1], bids[3] = 0, math.nan, math.inf, 1 / count
    return bids


@given(
    count=experts,
    spread=st.sampled_from([1, 30]),
    price=st.sampled_from([0, 0.3, 1e30]),
    weights=st.sampled_from([(0.01, 0), (0, 2), (0.01, 2)]),
)
def test_the_penalty_and_its_gradients_match(count, spread, price, weights):
    bids, loads = odd_bids(count, spread).requires_grad_(), 2 * torch.rand(count)
    auction = Auction(count, price=price, bid_scale=count)

    def run():
        term = bids_term(bids, loads, weights[0], auction, weights[1])
        # A logit's gradient is what counts, and that is this times the bid.
        return term, bids.nan_to_num(0, 0) * torch.autograd.grad(3 * term, bids)[0]

    (term, grad), (expected, expected_grad) = both_ways(run)
    assert_close(term, expected, rtol=1e-4, atol=1e-7 * price + 1e-9)
    assert_close(grad, expected_grad, rtol=1e-3, atol=1e-7 * price + 1e-6)


def test_the_penalty_can_be_differentiated_twice():
    bids, loads = torch.rand(9, 5).add(0.1).requires_grad_(), torch.rand(5)

    def run():
        term = bids_term(bids, loads, 0.5, Auction(5, price=0.5), 1)
        (grad,) = torch.autograd.grad(term, bids, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), bids)[0]

    assert_close(*both_ways(run))


@given(count=experts, fewest=st.sampled_from([None, 0, 1]), masked=st.booleans())
def test_the_demand_matches(count, fewest, masked):
    bids = odd_bids(count, 3)
    router = (
        TopKRouter(4, count, 2) if fewest is None else BiddingRouter(4, count, min_experts=fewest)
    )
    layer = MixtureOfExperts(FeedForwardExperts(4, 4, count), router)
    router.boost.uniform_(0, 0.2)
    real, empty = torch.rand(60) < 0.7 if masked else None, torch.empty(0, 4)
    decision = Decision(Routing(bids, bids > 0.1, bids), (60,), real, [empty, empty])

    def run():
        demand = Demand(Market(layer))
        loads = demand.add(layer, decision)
        return loads, demand.counts[-4:], demand.curve().compute(torch.linspace(-20, 5, 99))

    assert_close(*both_ways(run), atol=1e-4, rtol=0)


def test_bids_that_tie_are_counted():
    layer = MixtureOfExperts(FeedForwardExperts(4, 4, 8), BiddingRouter(4, 8))
    bids, empty = torch.full((600, 8), 1 / 8), torch.empty(0, 4)
    demand = Demand(Market(layer))
    demand.add(layer, Decision(Routing(bids, bids > 0, bids), (600,), None, [empty, empty]))
    assert demand.tied
