"""Wall-clock time."""

import time
from collections.abc import Callable
from typing import Any

import torch


def now() -> float:
    """The time, once the accelerator has caught up."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(run: Callable[[Any], object], batch: Any) -> float:
    """How long `run(batch)` takes."""
    start = now()
    run(batch)
    return now() - start
