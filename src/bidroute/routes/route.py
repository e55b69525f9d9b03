"""What every stage of fitting needs to know."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from bidroute._utils.batches import Batches, Forward
from bidroute._utils.probes import evaluating, frozen, uncompiled
from bidroute._utils.rejections import call_theirs


class Task(NamedTuple):
    """A model, the data that it should keep its outputs on, and its budget."""

    model: nn.Module
    batches: Batches
    forward: Forward
    loss: Any  # a name in `DISTANCES`, or for `fit_bids` the user's own
    target: float

    def run(self, batch: Any) -> Any:
        """The model's output in eval mode, with no gradients."""
        with torch.no_grad(), evaluating(self.model.modules()):
            return call_theirs(self.forward, self.model, batch)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Gradients are on, but only for what asks for them from here on. The mode is eval."""
        with (
            frozen(self.model),
            evaluating(self.model.modules()),
            uncompiled(),
            torch.enable_grad(),
        ):
            yield
