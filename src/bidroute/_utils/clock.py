"""Wall-clock time, of work that may still be queued on an accelerator."""

import time
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import torch
from torch import nn

type Devices = Collection[torch.device]


def devices_of(model: nn.Module) -> Devices:
    """The devices that `model` runs on. Offloaded weights count as the current accelerator's."""
    devices = {t.device for t in chain(model.parameters(), model.buffers())}
    offloaded = torch.device("meta") in devices
    current = torch.accelerator.current_accelerator(check_available=True) if offloaded else None
    return devices if current is None else devices | {current}


def now(devices: Devices) -> float:
    """The time, once these `devices` have caught up. Waiting for all would set each one up."""
    for device in devices:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
    return time.perf_counter()


def seconds(run: Callable[[Any], object], batch: Any, devices: Devices) -> float:
    """How long `run(batch)` takes on these `devices`."""
    start = now(devices)
    run(batch)
    return now(devices) - start
