"""PyTorch itself, in the model's own precision."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from bidroute.runtimes.runtime import Calls, Running


class Eager:
    """The runtime "torch"."""

    exact = True

    def check(self, calls: Calls) -> None:
        """It makes any."""

    def load(
        self, model: nn.Module, calls: Calls, batch: Any, routed: bool
    ) -> Callable[[float | None], Running]:
        forward, serve, answer = (partial(each, model) for each in calls)
        return lambda _: Running(forward, serve, answer, model)
