"""The protocol of a runtime: a way to run a model, routed or not."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import nn

from bidroute._utils.batches import Forward

type Run = Callable[[Any], Any]  # from a batch to an output


class Calls(NamedTuple):
    """How the user runs a model."""

    forward: Forward  # is one pass
    serve: Forward  # is what is timed
    answer: Forward  # gives what is judged


class Running(NamedTuple):
    """A model at one budget, in a runtime."""

    forward: Run
    serve: Run
    answer: Run
    subject: Any  # what a metric gets


class Runtime(Protocol):
    """Runs a model for `speed_up` and `compare`. One is entered in `RUNTIMES` under its name.

    Attributes:
        exact: Whether the stock model gives its own outputs here.
    """

    exact: bool

    def check(self, calls: Calls) -> None:
        """Raise if it cannot make these calls, or if an extra is missing."""

    def load(
        self, model: nn.Module, calls: Calls, batch: Any, routed: bool
    ) -> Callable[[float | None], Running]:
        """Get `model` ready for batches like this one.

        The result takes the budget that the model's dial is at, or None if it isn't `routed`.
        """
