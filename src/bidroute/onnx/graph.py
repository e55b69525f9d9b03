"""A model as the function that is exported."""

import math
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from bidroute._torch import assume
from bidroute._utils.batches import Forward
from bidroute._utils.rejections import call_theirs
from bidroute.onnx.shapes import Place
from bidroute.onnx.signature import mapped, tensors
from bidroute.pricing import budget


class Graph(nn.Module):
    """The model as a function from the batch's tensors, and perhaps a budget, to the output's.

    Attributes:
        names: Of the batch's tensors.
        greatest: The sizes that are free, each with its greatest value.
    """

    def __init__(self, model: nn.Module, batch: Any, forward: Forward, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.greatest: dict[Place, float] = {}

        # In a closure, or the export would take the batch's tensors for this module's state.
        def batch_of(inputs: tuple[Tensor, ...]) -> Any:
            return mapped(batch, dict(zip(names, inputs, strict=False)).get, "input")

        self.batch_of, self._forward = batch_of, forward

    def run(self, *inputs: Tensor) -> Any:
        """The model's own output."""
        with budget(self.model, inputs[-1]) if len(inputs) > len(self.names) else nullcontext():
            return call_theirs(self._forward, self.model, self.batch_of(inputs))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for (index, dim), size in self.greatest.items():
            if size < math.inf:
                assume(inputs[index].shape[dim] <= size)
        return tuple(tensors(self.run(*inputs), "output").values())
