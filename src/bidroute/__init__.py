"""PyTorch routing layers in which experts bid for each input and compute has a price."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from bidroute import _neighbours  # noqa: F401
from bidroute.conversion import convert
from bidroute.core.masks import bind_mask, unbind_mask
from bidroute.core.replay import replay
from bidroute.core.usage import LayerUsage, Usage, track
from bidroute.experts import Experts, FeedForwardExperts
from bidroute.layers import MixtureOfExperts, RoutedLayer
from bidroute.pricing import LagrangianComputeController, budget, calibrate, set_compute
from bidroute.routers import BiddingRouter, DenseRouter, Routing, TopKRouter
from bidroute.routes.mlp import stack_experts
from bidroute.routes.mlp.bids import fit_bids
from bidroute.routes.mlp.copies import upcycle
from bidroute.routes.saved import restore, stock_model
from bidroute.routes.tokens.fixed import fixed_counts
from bidroute.runtimes import quantize_experts, set_runtime
from bidroute.search.comparison import compare
from bidroute.search.report import Comparison
from bidroute.search.speedup import report, speed_up

__all__ = [
    "BiddingRouter",
    "Comparison",
    "DenseRouter",
    "Experts",
    "FeedForwardExperts",
    "LagrangianComputeController",
    "LayerUsage",
    "MixtureOfExperts",
    "RoutedLayer",
    "Routing",
    "TopKRouter",
    "Usage",
    "bind_mask",
    "budget",
    "calibrate",
    "compare",
    "convert",
    "fit_bids",
    "fixed_counts",
    "quantize_experts",
    "replay",
    "report",
    "restore",
    "set_compute",
    "set_runtime",
    "speed_up",
    "stack_experts",
    "stock_model",
    "track",
    "unbind_mask",
    "upcycle",
]

if not TYPE_CHECKING:  # A checker should still catch a misspelt name.

    def __getattr__(name: str) -> ModuleType:
        """Import a submodule when it is first used, since some are slow or need an extra."""
        if name not in (
            "hf",
            "judging",
            "layers",
            "lightning",
            "onnx",
            "parallel",
            "plot",
            "supermask",
        ):
            raise AttributeError(f"module 'bidroute' has no attribute {name!r}")
        return importlib.import_module(f"bidroute.{name}")
