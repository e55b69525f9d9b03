"""Small layers and plain references that the tests share."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bidroute import BiddingRouter, DenseRouter, FeedForwardExperts, MixtureOfExperts, TopKRouter

DIM = 12
ROUTERS = {
    "bidding": BiddingRouter,
    "topk": lambda dim, experts: TopKRouter(dim, experts, min(2, experts)),
    "dense": DenseRouter,
}
every_layer = pytest.mark.parametrize(
    ("router", "experts"), [(r, e) for r in ROUTERS for e in ("stacked", "modules")]
)


def mlp(hidden, dim=DIM):
    return nn.Sequential(nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim))


def make_layer(router="bidding", experts="stacked", count=4, **options):
    """With `experts="modules"`, the experts' costs are unequal."""
    if experts == "stacked":
        experts = FeedForwardExperts(DIM, 8, count, bias=True)
    elif experts == "modules":
        experts = [mlp(4 + 3 * index) for index in range(count)]
    router = ROUTERS[router](DIM, count) if isinstance(router, str) else router
    return MixtureOfExperts(experts, router, **options)


class Stack(nn.Module):
    """Residual blocks that call their layers as `mlp(x)`, through `wrap`."""

    def __init__(self, *layers, wrap=None):
        super().__init__()
        self.embed = nn.Linear(DIM, DIM)
        self.layers = nn.ModuleList(layers)
        self.wrap = wrap

    def forward(self, x, attention_mask=None):
        x = self.embed(x)
        for layer in self.layers:
            x = x + (self.wrap(layer, x) if self.wrap else layer(x))
        return x


def make_stack(router="bidding", experts="stacked", count=4, depth=2, **options):
    return Stack(*(make_layer(router, experts, count) for _ in range(depth)), **options)


def every_output(experts, x):
    """[items, experts, ...]: each expert on each item."""
    if not isinstance(experts, FeedForwardExperts):
        return torch.stack([expert(x) for expert in experts], dim=1)
    pre = torch.einsum("nd,eud->neu", x, experts.up)
    pre = pre if experts.up_bias is None else pre + experts.up_bias
    gate, value = pre.tensor_split(2, -1)
    hidden = {
        "swiglu": lambda: F.silu(gate) * value,
        "geglu": lambda: F.gelu(gate) * value,
        "geglu_tanh": lambda: F.gelu(gate, approximate="tanh") * value,
        "silu": lambda: F.silu(pre),
        "gelu": lambda: F.gelu(pre),
        "gelu_tanh": lambda: F.gelu(pre, approximate="tanh"),
        "quick_gelu": lambda: pre * torch.sigmoid(1.702 * pre),
        "relu": lambda: F.relu(pre),
        "relu2": lambda: F.relu(pre) ** 2,
    }[experts.activation]()
    out = torch.einsum("neh,edh->ned", hidden, experts.down)
    return out if experts.down_bias is None else out + experts.down_bias


def train_step(model, controller, optimizer, x, scale=1.0):
    loss = scale * (model(x) - x.roll(1, -1).sin()).square().mean()
    (loss + controller.penalty()).backward()
    optimizer.step()
    optimizer.zero_grad()
    controller.step()


def interrupted_at(fatal_call):
    """A `forward` that gets a Ctrl-C in this call."""
    calls = itertools.count(1)

    def forward(model, batch):
        if next(calls) == fatal_call:
            raise KeyboardInterrupt
        return model(batch)

    return forward


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters()}


def snapshot(model):
    return {name: t.clone() for name, t in model.state_dict().items()}


def assert_same(actual, expected):
    """The same bits. A GPU adds in any order, so there the last may differ."""
    slack = 1e-5 if torch.get_default_device().type == "cuda" else 0
    torch.testing.assert_close(actual, expected, rtol=slack, atol=slack)
