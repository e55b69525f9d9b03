from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bidroute._utils.clock import devices_of, seconds
from bidroute.search.races import race, savings

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


class Queueing(nn.Module):
    """Queues a second of work on the device that it says it is on, and returns at once."""

    def __init__(self, queues, device, seconds=1):
        super().__init__()
        self.queues, self.place, self.seconds = queues, device, seconds

    def parameters(self, recurse=True):
        return [SimpleNamespace(device=self.place)]

    def forward(self, _):
        self.queues[self.place] += self.seconds


@pytest.fixture
def queues(monkeypatch):
    """Two made-up GPUs, of which the first is current. Time passes only while one is waited for."""
    queues, clock = {FIRST: 0, SECOND: 0}, [0]

    def synchronize(device=FIRST):
        clock[0] += queues[device]
        queues[device] = 0

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    monkeypatch.setattr(
        "bidroute._utils.clock.time", SimpleNamespace(perf_counter=lambda: clock[0])
    )
    return queues


def test_the_clock_waits_for_the_models_device_and_no_other(queues):
    queues[FIRST], queues[SECOND] = 100, 7  # from before
    model = Queueing(queues, SECOND)
    assert seconds(model, None, devices_of(model)) == 1
    assert queues[FIRST] == 100


def test_rivals_on_a_second_device_are_timed_there(queues):
    stock, ours = Queueing(queues, SECOND, 4), Queueing(queues, SECOND, 1)
    assert race(stock, ours, [None], devices_of(stock), 0, 2) == (4, 1)
    spans = {"all": ([""], "")}
    assert savings((stock, ours), nn.Module.__call__, [None], spans, 0) == {"all": 0.75}


def test_a_model_runs_wherever_it_has_tensors_and_offloaded_ones_run_on_the_accelerator(
    monkeypatch,
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: FIRST)
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False, device="cpu"))
    assert devices_of(model) == {torch.device("cpu")}
    assert FIRST in devices_of(model.append(nn.Linear(1, 1, device="meta")))
