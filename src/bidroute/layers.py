"""The routed layers, and what it takes to write another."""

from bidroute.core.context import Decision
from bidroute.core.layer import Bill, RoutedLayer, Spending
from bidroute.moe import MixtureOfExperts
from bidroute.routes.depth import DepthAuction
from bidroute.routes.tokens import TokenAuction

__all__ = [
    "Bill",
    "Decision",
    "DepthAuction",
    "MixtureOfExperts",
    "RoutedLayer",
    "Spending",
    "TokenAuction",
]
