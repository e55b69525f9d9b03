"""A clock that counts work, so that tests of choices by time come out the same on any machine."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn


@pytest.fixture
def clock(monkeypatch):
    """It advances by `rate` seconds for a multiply-add, and by `overhead` for a call of experts."""
    from bidroute import FeedForwardExperts
    from bidroute.experts.int8 import on_the_interface
    from bidroute.runtimes import entrances
    from bidroute.search.trial import checked_runtimes

    clock = SimpleNamespace(time=0.0, rate=1e-6, overhead=lambda experts: 0, shares={})

    def advance(module, args, output):
        if torch.compiler.is_compiling():
            return
        runtime = next((each.name for _, each in entrances.SERVING.values[-1:] if each), "torch")
        rate = clock.rate * clock.shares.get(runtime, 1)
        if isinstance(module, nn.Linear):
            clock.time += rate * output.numel() * args[0].size(-1)
        elif isinstance(module, FeedForwardExperts):
            each = module.measure(args[0].new_empty(1, module.dim))[0] / 2
            clock.time += rate * int(args[1].sum()) * each + clock.overhead(module)
        elif on_the_interface(module):  # transformers' own kernels take twice as long as ours.
            slowness = 1 if module.config._experts_implementation == "bidroute" else 2
            clock.time += rate * slowness * args[1].numel() * 3 * module.down_proj[0].numel()

    advance.__module__ = "bidroute.clock"  # Or it would count as a look inside the model.

    def read():
        clock.time += 1e-3
        return clock.time

    monkeypatch.setattr("bidroute._utils.clock.time", SimpleNamespace(perf_counter=read))
    monkeypatch.setattr("bidroute.search.plan._STEPS", 20)
    # Only a test that names its runtimes gets others, which take their `shares` of the time.
    monkeypatch.setattr(
        "bidroute.search.speedup.checked_runtimes",
        lambda names, trial: checked_runtimes("torch" if names == "auto" else names, trial),
    )
    with nn.modules.module.register_module_forward_hook(advance):
        yield clock
