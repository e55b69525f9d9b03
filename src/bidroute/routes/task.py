"""What a route is asked to do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from bidroute._utils.batches import Batches, Forward
from bidroute._utils.probes import evaluating, frozen, uncompiled
from bidroute._utils.rejections import call_theirs
from bidroute.core.context import at_prices
from bidroute.core.layer import RoutedLayer

NUM_EXPERTS = 24
# Rounding grows with depth, so a whole model may differ by this many times as much as one layer.
WHOLE_MODEL = 5


class Task(NamedTuple):
    """A model, the data that it should keep its outputs on, and its budget.

    The fields from `steps` to `tune_lr` are the arguments of `convert`.
    """

    model: nn.Module
    batches: Batches
    forward: Forward
    loss: Any  # a name in `DISTANCES`, or for `fit_bids` the user's own
    target: float
    steps: int = 200
    mask: str | None = "attention_mask"
    names: Sequence[str] | None = None  # its `layers`
    num_experts: int = NUM_EXPERTS
    tune_steps: int = 0
    tune_lr: float = 0
    teacher: nn.Module | None = None  # the model as it came, if its weights are tuned

    def run(self, batch: Any) -> Any:
        """The model's output in eval mode, with no gradients."""
        with torch.no_grad(), evaluating(self.model.modules()):
            return call_theirs(self.forward, self.model, batch)

    @torch.no_grad()
    def expected(self, batch: Any) -> Any:
        """The output to keep: the teacher's, or else the model's own, where every bid wins."""
        teacher = self.model if self.teacher is None else self.teacher
        layers = (module for module in teacher.modules() if isinstance(module, RoutedLayer))
        with at_prices({layer.context: 0.0 for layer in layers}):
            return self.forward(teacher, batch)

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


def is_within(name: str, patterns: Sequence[str] | None) -> bool:
    """Whether a module is among a task's `names`, or inside one. Without any, all are."""
    listed = ["*"] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in listed)
