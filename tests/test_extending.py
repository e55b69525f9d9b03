"""The router and the experts that docs/architecture.md writes get everything that ours get."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch
from builders import DIM, Stack, assert_same, mlp, train_step
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
OWN = vars(sys.modules.setdefault("users_file", types.ModuleType("users_file")))
exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), OWN)


def test_the_page_builds_a_model():
    assert any(isinstance(value, torch.nn.Module) for value in OWN.values())


@pytest.mark.parametrize(
    ("experts", "router"),
    [(OWN["LowRankExperts"], BiddingRouter), (FeedForwardExperts, OWN["SigmoidRouter"])],
)
def test_a_users_own_part_is_tracked_steered_dialled_and_restored(experts, router):
    model = Stack(*(MixtureOfExperts(experts(DIM, 4, 8), router(DIM, 8)) for _ in range(2)))
    controller = bidroute.LagrangianComputeController(model, 0.4)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(2048, DIM)
    for _ in range(15):
        train_step(model, controller, optimizer, x)
    assert controller.compute == pytest.approx(0.4, rel=0.05)

    bidroute.calibrate(model, [x])
    fresh = bidroute.restore(Stack(mlp(3), mlp(3)), model.state_dict())
    bidroute.set_compute(model, 0.25)
    with FlopCounterMode(display=False) as counter, bidroute.track(model) as usage:
        expected = model(x)
    assert usage.compute == pytest.approx(0.25, rel=0.02)
    assert usage.flops + 2 * DIM * DIM * len(x) == counter.get_total_flops()
    with bidroute.budget(fresh, 0.25):
        assert_same(fresh(x), expected)
        assert_close(torch.compile(fresh, backend="eager")(x), expected)


def test_a_class_that_does_not_list_its_arguments_is_not_guessed():
    class Wider(FeedForwardExperts):
        def __init__(self, factor):
            super().__init__(DIM, 4 * factor, 8)

    state = Stack(MixtureOfExperts(Wider(2), BiddingRouter(DIM, 8))).state_dict()
    with pytest.raises(ValueError, match="give it `options`"):
        bidroute.restore(Stack(mlp(3)), state)
