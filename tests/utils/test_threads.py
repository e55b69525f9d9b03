"""Who sees a `with` block, whether or not a new thread inherits its starter's context."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from builders import DIM, make_layer

from bidroute import budget, calibrate, set_compute, track
from bidroute._utils.threads import PerTask


@pytest.fixture(params=[False, True], ids=["fresh", "inherited"], autouse=True)
def thread_context(request, monkeypatch):
    """As `-X thread_inherit_context` would have it, which is on in free-threaded Python."""
    flags = {name: getattr(sys.flags, name) for name in dir(sys.flags) if name[0] != "_"}
    flags["thread_inherit_context"] = request.param
    monkeypatch.setattr(sys, "flags", SimpleNamespace(**flags))
    variable = contextvars.ContextVar("plain", default=False)
    with variable.set(True), ThreadPoolExecutor(1) as pool:
        assert pool.submit(variable.get).result() == request.param


def test_a_pool_that_starts_inside_a_budget_never_gets_it():
    layer, x = make_layer().eval(), torch.randn(512, DIM)
    calibrate(layer, [x])
    set_compute(layer, 1)

    def spent():
        with track(layer) as usage:
            layer(x)
        return usage.compute

    with ThreadPoolExecutor(1) as pool:
        with budget(layer, 0.5), track(layer) as ours:
            assert pool.submit(spent).result() == 1
            assert ours.layers[""].items == 0
            assert spent() == pytest.approx(0.5, abs=0.02)
        assert pool.submit(spent).result() == 1
        assert pool.submit(lambda: contextvars.copy_context().run(spent)).result() == 1


def test_a_block_in_such_a_thread_holds_only_its_own_entries():
    values, seen = PerTask("test"), []

    def work():
        with values.holding({"inner": 2}):
            seen.extend([values.get("outer"), values.get("inner")])

    with values.holding({"outer": 1}):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert seen == [None, 2]


def test_a_task_hands_its_block_to_a_thread_only_for_that_call():
    values = PerTask("test")

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        with values.holding({"key": 1}):
            seen = [await asyncio.to_thread(values.get, "key")]  # This starts the thread.
            seen.append(await loop.run_in_executor(None, values.get, "key"))
        with values.holding({"key": 2}):
            later = asyncio.create_task(asyncio.to_thread(values.get, "key"))
        return [*seen, await later, await asyncio.to_thread(values.get, "key")]

    assert asyncio.run(main()) == [1, None, 2, None]
