"""What a CUDA graph needs: no wait for the device, and state that changes in place."""

import copy

import pytest
import torch
from builders import DIM, assert_same, make_layer, snapshot
from kernel_cases import case
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bidroute import BiddingRouter, LagrangianComputeController, TopKRouter
from bidroute.kernels import operator

# Their result's value or size comes to the host, or they copy the host's data to the device.
WAITING = {
    "item",
    "is_nonzero",
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "bincount",
    "lift_fresh",
}
ROUTERS = {
    "topk": lambda: TopKRouter(DIM, 4, 2),
    "bounded": lambda: BiddingRouter(DIM, 4, max_experts=3),
    "unbounded": lambda: BiddingRouter(DIM, 4),
}


class Graph(TorchDispatchMode):
    """Records operators, and replays them on the same memory with no Python between."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = [], []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        name = function.overloadpacket.__name__
        self.waits += [name] * (name in WAITING)
        if function.namespace == "bidroute":
            with Graph() as inner:
                out = (operator._backward if "backward" in name else operator._forward)(*args)
            self.waits += inner.waits
        else:
            out = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, out in self.calls:
            if not function.is_view:
                for old, new in zip(
                    *map(tree_leaves, (out, function(*args, **kwargs))), strict=True
                ):
                    old.data.copy_(new)


def training(layer):
    """Return the controller, a step and the inputs that it reads."""
    controller = LagrangianComputeController(layer, 0.5, compute_weight=1)
    x, mask = torch.ones(12, DIM).half().requires_grad_(), torch.arange(12) < 9

    def step():
        loss = layer(x, mask=mask).float().square().mean() + controller.penalty()
        grads = torch.autograd.grad(loss, [*layer.parameters(), x])
        with torch.no_grad():
            for parameter, grad in zip(layer.parameters(), grads, strict=False):
                parameter -= 0.1 * grad
        controller.step()

    step()
    return controller, step, x


@pytest.mark.parametrize(("router", "waits"), [("topk", 0), ("bounded", 0), ("unbounded", 1)])
def test_a_training_step_waits_only_for_an_unbounded_number_of_winners(router, waits):
    _, step, _ = training(make_layer(ROUTERS[router]()).half())
    with Graph() as graph:
        step()
    assert len(graph.waits) == waits, graph.waits


def test_a_replayed_step_trains_and_steers_as_an_eager_one():
    layer, inputs, results = make_layer(ROUTERS["bounded"]()).half(), torch.randn(3, 12, DIM), []
    for replayed in False, True:
        twin = copy.deepcopy(layer)
        controller, step, x = training(twin)
        with Graph() as graph:
            step()
        for each in inputs:
            x.data.copy_(each)
            graph.replay() if replayed else step()
        results.append((snapshot(twin), controller.state_dict()))
    assert_same(*results)


def test_padding_is_blanked_as_it_would_be_skipped():
    layer, x, mask = make_layer().half(), torch.randn(12, DIM).half(), torch.arange(12) % 3 > 0
    x[~mask], results = torch.nan, []
    for inputs in {"x": x, "mask": mask}, {"x": x[mask]}:
        controller = LagrangianComputeController(twin := copy.deepcopy(layer), 0.5)
        y = twin(**inputs).float()
        lengths = y.square().sum(1).sqrt()  # whose gradient is NaN for padding
        (lengths.sum() + (penalty := controller.penalty())).backward()
        controller.step()
        results.append((penalty, controller.state_dict(), [p.grad for p in twin.parameters()]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("dtype", "max_winners", "waits"),
    [(torch.float16, 4, False), (torch.float16, None, True), (torch.float32, 4, True)],
)
def test_the_operator_tells_the_compiler_when_it_waits(dtype, max_winners, waits):
    experts, *inputs = case(12, 8, 8, 4, dtype=dtype)
    with Graph() as graph:
        experts(*inputs, max_winners).sum().backward()
    ours = [call[0] for call in graph.calls if call[0].namespace == "bidroute"]
    assert [torch.Tag.cudagraph_unsafe in function.tags for function in ours] == [waits] * 2
