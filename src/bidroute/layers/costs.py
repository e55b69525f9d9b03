"""Measures the FLOPs that a layer's parts take for one item."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.probing import probe
from bidroute.experts import ExpertList, FeedForwardExperts
from bidroute.routers import Router


class Bill(NamedTuple):
    """FLOPs for one item."""

    experts: list[float]
    shared: float
    pool: float


class CostMeter:
    """Knows a layer's bill for each shape of item, and measures it when it meets a new one."""

    def __init__(
        self,
        experts: ExpertList | FeedForwardExperts,
        shared: nn.Module | None,
        pool: nn.Module | None,
        given: list[float] | None,
    ) -> None:
        self._experts, self._shared, self._pool, self._given = experts, shared, pool, given
        self._bills: dict[tuple[int, ...], Bill] = {}
        self._costs: dict[torch.Size, list[float]] = {}

    def experts(self, samples: Tensor) -> list[float]:
        """Each expert's FLOPs for one item of the batch `samples`."""
        if samples.shape[1:] not in self._costs:
            self._costs[samples.shape[1:]] = self._given or self._experts.measure(samples)
        return self._costs[samples.shape[1:]]

    def bill(self, example: Tensor, item_dims: int = 1) -> Bill:
        """The bill for items like those of `example`, which its first `item_dims` count."""
        key = tuple(example.shape[item_dims:])
        if key not in self._bills:
            samples = example.reshape(-1, *key)
            self._bills[key] = Bill(
                self.experts(samples),
                probe(self._shared, samples)[1] / len(samples) if self._shared is not None else 0,
                probe(self._pool, example)[1] / len(samples) if self._pool is not None else 0,
            )
        return self._bills[key]


def router_flops(router: nn.Module, features: Tensor) -> float:
    """A router's FLOPs for one item like those of the batch `features`."""
    if isinstance(router, Router):
        return router.flops
    return probe(router, features.new_zeros(1, features.shape[-1]))[1]
