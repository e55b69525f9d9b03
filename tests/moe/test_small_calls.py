"""A few items go through kernels of their own, which must decide and compute as torch does."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, TopKRouter
from bidroute.kernels import ACTIVATIONS

pytestmark = pytest.mark.own_device
pytest.importorskip("numba")
ROUTERS = [
    BiddingRouter,
    lambda *size: BiddingRouter(*size, min_experts=2, max_experts=3, norm=1),
    lambda *size: BiddingRouter(*size, min_experts=0, max_experts=1, scale=0.7),
    lambda *size: BiddingRouter(*size, bids="value", hidden_dim=7, scale=2),
    lambda *size: TopKRouter(*size, 1),
    lambda *size: TopKRouter(*size, 3, scores="sigmoid", norm=2, scale=1.4),
    lambda *size: TopKRouter(*size, 2),
]


@pytest.fixture
def launched():
    """The names of the steps that have run."""
    from bidroute.kernels.cpu.launch import Step

    names, call = [], Step.__call__

    def noting(step, *args):
        names.append(step.function.__name__)
        call(step, *args)

    with mock.patch.object(Step, "__call__", noting):
        yield names


def build(router=BiddingRouter, dim=24, count=6, **options):
    layer = MixtureOfExperts(FeedForwardExperts(dim, 20, count, **options), router(dim, count))
    layer.router.boost.uniform_(0, 0.3)
    if layer.auction is not None:
        layer.auction.price.fill_(1.1)
    return layer.eval()


@given(
    router=st.sampled_from(ROUTERS),
    shape=st.tuples(
        st.sampled_from([1, 2, 16]), st.sampled_from([5, 32, 70]), st.sampled_from([3, 37])
    ),
    activation=st.sampled_from(list(ACTIVATIONS)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    bias=st.booleans(),
)
def test_a_small_call_gives_what_one_with_gradients_does(router, shape, activation, dtype, bias):
    torch.manual_seed(0)
    items, dim, count = shape
    layer = build(router, dim, count, activation=activation, bias=bias).to(dtype)
    x = torch.randn(items, 1, dim, dtype=dtype)
    expected, routing = layer(x, return_routing=True)
    with torch.no_grad():
        apart, ours = layer(x, return_routing=True)
        assert torch.equal(layer(x), apart)
    assert_close(ours, routing)
    assert_close(apart, expected)


@pytest.mark.parametrize("threads", [1, 3])
@torch.no_grad()
def test_the_experts_give_an_item_the_same_bits_in_a_small_call(threads):
    experts, before = FeedForwardExperts(96, 80, 40, bias=True), torch.get_num_threads()
    x, won, weights = torch.randn(40, 96), torch.eye(40).bool(), torch.rand(40, 40)
    try:
        torch.set_num_threads(threads)
        assert torch.equal(experts(x[:3], won[:3], weights[:3]), experts(x, won, weights)[:3])
    finally:
        torch.set_num_threads(before)


@torch.no_grad()
def test_a_small_call_is_one_step_unless_someone_looks_on(launched):
    layer, x = build(), torch.randn(1, 24)
    out = layer(x)
    assert launched == ["whole"]
    with bidroute.track(layer) as usage:
        assert torch.equal(layer(x), out)
    assert usage.compute > 0
    for part in layer.router, layer.experts, layer.auction:
        seen = []
        with part.register_forward_hook(lambda *_, seen=seen: seen.append(True)):
            assert_close(layer(x), out)
        assert seen


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("odd", [0, math.nan, math.inf, 1e6])
def test_ties_and_odd_values_are_decided_as_in_torch(router, odd):
    layer, x = build(router, bias=True), torch.randn(3, 24)
    layer.router.boost.zero_()
    x[1] = odd
    expected = layer(x)
    with torch.no_grad():
        assert_close(layer(x), expected, equal_nan=True)


def test_it_follows_budgets_masks_and_new_weights():
    layer, x = build(), torch.randn(2, 3, 24)
    bidroute.calibrate(layer, [torch.randn(256, 24)])

    def check(**options):
        expected = layer(x, **options)
        with torch.no_grad():
            assert_close(layer(x, **options), expected)

    for budget in 0.3, torch.tensor([0.2, 0.9]):
        with bidroute.budget(layer, budget):
            check()
    check(mask=torch.tensor([[1, 1, 0], [1, 0, 0]]))
    layer.experts.down.data = torch.randn(6, 20, 24).mT
    check()
    bidroute.quantize_experts(layer)
    check()


def test_experts_of_unequal_costs_are_priced_by_them(launched):
    experts = [nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8))]
    layer = MixtureOfExperts(experts, BiddingRouter(8, 2, min_experts=0)).eval()
    x = torch.randn(16, 8)
    expected = layer(x, return_routing=True)
    with torch.no_grad():
        assert_close(layer(x, return_routing=True), expected)
    assert launched == ["route"]


@torch.no_grad()
def test_weights_of_the_wrong_shape_get_the_usual_error():
    layer = build()
    layer.experts.down = nn.Parameter(torch.randn(5, 24, 20))
    with pytest.raises(ValueError, match="must be"):
        layer(torch.randn(1, 24))


@torch.no_grad()
def test_a_lone_item_keeps_its_routers_tangent():
    layer = MixtureOfExperts([nn.Linear(16, 16) for _ in range(4)], TopKRouter(16, 4, 2)).eval()
    x, tangent = torch.randn(2, 4, 16)
    alone, together = (torch.func.jvp(layer, (x[:n],), (tangent[:n],))[1] for n in (1, 4))
    assert_close(alone, together[:1])


def test_bounds_that_contradict_each_other_are_left_to_torch():
    router, x = BiddingRouter(16, 8, min_experts=4).eval(), torch.randn(1, 16)
    router.max_experts = 2
    expected = router(x)
    with torch.no_grad():
        assert_close(router(x), expected)
