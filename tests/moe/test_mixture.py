import copy

import pytest
import torch
from builders import DIM, assert_same, every_layer, every_output, make_layer, mlp, snapshot
from torch import nn
from torch.testing import assert_close

from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, Routing, TopKRouter


@every_layer
def test_output_and_gradients_are_those_of_the_weighted_sum(router, experts):
    layer = make_layer(router, experts, shared=mlp(5)).double()
    x = torch.randn(30, DIM, dtype=torch.float64, requires_grad=True)
    weights = layer.router(x).weights
    expected = (every_output(layer.experts, x) * weights[..., None]).sum(1) + layer.shared(x)
    actual, inputs = layer(x), [x, *layer.parameters()]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (actual, expected)))


@pytest.mark.parametrize("training", [True, False])
def test_an_expert_sees_only_the_items_that_it_won(training):
    layer, seen = make_layer(experts="modules").train(training), {}
    for index, expert in enumerate(layer.experts):
        expert.register_forward_pre_hook(lambda _, args, i=index: seen.update({i: args[0]}))
    x = torch.randn(40, DIM)
    won = layer(x, return_routing=True)[1].won
    assert_same(seen, {i: x[won[:, i]] for i in range(4) if won[:, i].any()})
    assert not won.all()


@every_layer
def test_an_item_fares_the_same_alone_in_a_batch_and_in_eval_mode(router, experts):
    layer, x = make_layer(router, experts), torch.randn(3, 7, DIM)
    together, routing = layer(x, return_routing=True)
    layer.eval()
    for index, item in enumerate(x.flatten(0, 1)):
        alone, own = layer(item, return_routing=True)
        assert torch.equal(own.won[0], routing.won[index])
        assert_close(alone, together.flatten(0, 1)[index])


@every_layer
@pytest.mark.parametrize("case", ["empty", "padding"])
def test_with_no_real_item_every_gradient_is_zero(router, experts, case):
    layer = make_layer(router, experts, shared=mlp(5))
    x = torch.randn(0 if case == "empty" else 2, 3, DIM, requires_grad=True)
    out = layer(x, mask=torch.zeros(2, 3) if case == "padding" else None)
    assert_same(out, torch.zeros_like(x))
    out.sum().backward()
    assert all(not t.grad.any() for t in [x, *layer.parameters()])


@every_layer
def test_one_expert_gets_every_item(router, experts):
    assert make_layer(router, experts, count=1)(torch.randn(5, DIM), return_routing=True)[
        1
    ].won.all()


@pytest.mark.parametrize("experts", ["stacked", "modules"])
@pytest.mark.parametrize("price", [1.3, 1e9])
def test_an_item_with_no_winner_comes_out_as_zeros(experts, price):
    layer = make_layer(BiddingRouter(DIM, 4, min_experts=0), experts, costs=[1] * 4)
    layer.router.price.fill_(price)
    out, routing = layer(torch.randn(50, DIM), return_routing=True)
    assert torch.equal(out.any(-1), routing.won.any(-1))
    assert not routing.won.any(-1).all()
    out.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("experts", ["stacked", "modules"])
def test_an_idle_expert_gets_zero_gradients(experts):
    layer = make_layer(TopKRouter(DIM, 4, 1), experts)
    out, routing = layer(torch.randn(1, DIM), return_routing=True)
    out.sum().backward()
    stacked = experts == "stacked"
    grads = layer.experts.up.grad if stacked else [e[0].weight.grad for e in layer.experts]
    assert [bool(g.any()) for g in grads] == routing.won[0].tolist()


@every_layer
def test_non_contiguous_input_gives_the_same(router, experts):
    layer, x = make_layer(router, experts), torch.randn(2 * DIM, 5, 3)[::2].permute(2, 1, 0)
    assert_close(layer(x), layer(x.contiguous()))


@every_layer
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_nan_shows_in_its_item_and_no_other(router, experts, poison):
    layer, x = make_layer(router, experts), torch.randn(37, DIM)
    clean = layer(x)
    x[[0, -1], 3] = poison
    out = layer(x)
    assert out[[0, -1]].isnan().all()
    assert_close(out[1:-1], clean[1:-1])


@every_layer
def test_padding_is_zero_and_never_read(router, experts):
    layer = make_layer(router, experts, shared=mlp(5))
    x, mask = torch.randn(4, 6, DIM), torch.rand(4, 6) < 0.6
    out, routing = layer(x.where(mask[..., None], torch.nan), mask=mask.long(), return_routing=True)
    assert_close(out, layer(x) * mask[..., None])
    assert not routing.won[~mask.flatten()].any()
    out.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_whole_images_go_to_convolutions_of_unequal_cost(layout):
    experts = [nn.Conv2d(3, 5, size, padding="same") for size in (1, 3, 5)]
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(9, 3, 8, 8).contiguous(memory_format=layout)
    layer = MixtureOfExperts(experts, TopKRouter(3, 3, 2), pool=pool, example_input=x[:2])
    assert layer.costs.tolist() == [2 * 3 * 5 * 64 * size**2 for size in (1, 3, 5)]
    out, routing = layer(x, return_routing=True)
    assert_close(out, torch.einsum("nechw,ne->nchw", every_output(experts, x), routing.weights))
    assert layer(x[:0, :, :4]).shape == (0, 5, 4, 8)


def test_stacked_experts_take_whole_sequences():
    layer, x, summary = make_layer(), torch.randn(5, 7, DIM), torch.randn(5, DIM)
    assert_close(layer(x, route_on=summary), layer(x, route_on=summary[:, None].expand_as(x)))


def test_a_free_expert_always_wins():
    layer = MixtureOfExperts([mlp(4), nn.Identity()], BiddingRouter(DIM, 2))
    layer.router.price.fill_(1e9)
    x = 100 * torch.randn(20, DIM)
    assert layer(x, return_routing=True)[1].won.tolist() == [[False, True]] * 20


def test_batch_norm_in_an_expert_survives_a_lone_item():
    experts = [nn.Sequential(mlp(4), nn.BatchNorm1d(DIM)) for _ in range(2)]
    layer = MixtureOfExperts(experts, TopKRouter(DIM, 2, 1))
    assert layer(torch.randn(1, DIM)).isfinite().all()
    assert all(module.training for module in layer.modules())


def test_measuring_costs_leaves_no_trace():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    experts = nn.ModuleList(nn.Sequential(mlp(4), nn.BatchNorm1d(DIM), Noisy()) for _ in range(2))
    router, example = BiddingRouter(DIM, 2), torch.randn(8, DIM)
    state, random = snapshot(experts), torch.get_rng_state()
    MixtureOfExperts(experts, router, example_input=example)
    assert_same((snapshot(experts), torch.get_rng_state()), (state, random))
    assert all(module.training for module in experts.modules())


def test_a_forward_pass_changes_no_state_and_costs_are_saved():
    layer = make_layer(experts="modules", costs=[1, 2, 3, 10])
    before, x = snapshot(layer), torch.randn(50, DIM)
    out = layer(x)
    assert_same(snapshot(layer), before)
    other = make_layer(experts="modules")
    other.load_state_dict(before)
    assert other.costs.tolist() == [1, 2, 3, 10]
    assert_same(other(x), out)


class BySign(nn.Module):
    def forward(self, x):
        won = torch.stack([x[:, 0] < 0, x[:, 0] >= 0], dim=1)
        return Routing(won.float(), won, won.float())


def test_a_users_own_router_works():
    layer, x = make_layer(BySign(), count=2), torch.randn(10, DIM)
    assert_close(layer(x), every_output(layer.experts, x)[range(10), (x[:, 0] >= 0).long()])
    assert_same(copy.deepcopy(layer)(x), layer(x))


X = torch.zeros(2, 3, DIM)
CONVOLUTIONS = [nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_layer()(torch.zeros(2, 5)), r"\[\.\.\., 12\], got \[2, 5\]"),
        (lambda: make_layer()([X]), "expected a tensor, got list"),
        (lambda: make_layer()(X.double()), "expected torch.float32 .* got torch.float64"),
        (lambda: make_layer()(X, mask=torch.ones(3, 2)), r"shape \[2, 3\], got \[3, 2\]"),
        (lambda: make_layer()(X, mask=-torch.ones(2, 3)), "additive"),
        (lambda: make_layer()(X, route_on=torch.zeros(5, DIM)), r"\[5\], got \[2, 3, 12\]"),
        (lambda: make_layer(BiddingRouter(DIM, 5)), "built for 5 experts, got 4"),
        (lambda: make_layer(costs=[1, 2]), "4 numbers"),
        (lambda: make_layer(costs=[1, 2, -3, 4]), r"costs\[2\].* got -3"),
        (lambda: make_layer(experts=[]), "at least one"),
        (lambda: make_layer(experts=nn.Linear(2, 2)), "sequence of modules, got Linear"),
        (lambda: make_layer(experts=CONVOLUTIONS, count=2), "example_input"),
        (
            lambda: make_layer(experts=[mlp(3), nn.Linear(DIM, 2)], count=2),
            r"\[1, 2\] .* \[1, 12\]",
        ),
        (lambda: make_layer(shared=nn.Linear(DIM, 1))(X), r"\[6, 1\], expected \[6, 12\]"),
        (lambda: make_layer(BySign())(X), r"shape \[6, 4\], got \[\[6, 2\]"),
        (lambda: make_layer(nn.Identity())(X), "must return a Routing, got Tensor"),
        (lambda: FeedForwardExperts(4, 0, 2), "hidden_dim .* got 0"),
        (lambda: FeedForwardExperts(4, 4, 2, activation="tanh"), "'swiglu'.* got 'tanh'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
