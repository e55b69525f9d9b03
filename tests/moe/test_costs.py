import pytest
import torch
import torch.nn.functional as F
from builders import DIM, make_layer, mlp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bidroute import BiddingRouter, FeedForwardExperts, track


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def assert_billed_and_auctioned_at(layer, x, costs):
    with track(layer) as usage:
        bids, won, _ = layer(x, return_routing=True)[1]
    costs = torch.tensor(costs, dtype=torch.float64)
    assert torch.equal(won, bids * len(costs) > costs / costs.mean())
    assert usage.expert_flops == (won * costs).sum()


@pytest.mark.parametrize("length", [2, 8, 40])
def test_attention_scores_count_and_follow_the_length_in_the_auction_too(length):
    router, experts = BiddingRouter(DIM, 2, min_experts=0), [Attend(), nn.Linear(DIM, DIM)]
    layer = make_layer(router, experts, pool=Mean(), example_input=torch.zeros(1, 8, DIM))
    costs = [4 * length * length * DIM, 2 * length * DIM * DIM]
    assert_billed_and_auctioned_at(layer, torch.randn(64, 1, DIM).expand(-1, length, -1), costs)


def replace_all(layer):
    layer.experts = [mlp(4), mlp(30)]


def replace_one(layer):
    layer.experts[1] = mlp(30)


def replace_parts_of_one(layer):
    layer.experts[1][0], layer.experts[1][2] = mlp(30)[::2]


@pytest.mark.parametrize("replace", [replace_all, replace_one, replace_parts_of_one])
def test_costs_follow_a_replaced_module(replace):
    layer, x = make_layer(BiddingRouter(DIM, 2, min_experts=0), "modules", 2), torch.randn(64, DIM)
    assert_billed_and_auctioned_at(layer, x, [4 * DIM * 4, 4 * DIM * 7])
    replace(layer)
    assert_billed_and_auctioned_at(layer, x, [4 * DIM * 4, 4 * DIM * 30])


def test_new_stacked_experts_a_new_router_and_a_new_shared_expert_are_billed():
    layer = make_layer(costs=[1, 2, 3, 4], shared=mlp(3))
    layer.experts, layer.shared = FeedForwardExperts(DIM, 50, 4), mlp(9)
    layer.router = BiddingRouter(DIM, 4, bids="value")
    with FlopCounterMode(display=False) as counter, track(layer) as usage:
        layer(torch.randn(30, DIM))
    assert usage.flops == counter.get_total_flops()
    with pytest.raises(ValueError, match="3 experts, got 4"):
        layer.experts = FeedForwardExperts(DIM, 50, 3)
