"""What `speed_up` vouches for. It is saved with the model, so that an export can respect it."""

from typing import NamedTuple

from torch import nn

from bidroute.core.layer import RoutedLayer


class Promise(NamedTuple):
    """The model loses at most `max_loss` in this `runtime`."""

    max_loss: float
    runtime: str

    def attach(self, model: nn.Module) -> None:
        """Note it in every routed layer, since any part of the model may be exported alone."""
        for layer in model.modules():
            if isinstance(layer, RoutedLayer):
                layer.notes = self._asdict()

    @classmethod
    def of(cls, model: nn.Module) -> Promise | None:
        """The promise of a model from `speed_up`."""
        notes = (layer.notes for layer in model.modules() if isinstance(layer, RoutedLayer))
        return next((cls(**each) for each in notes if each), None)
