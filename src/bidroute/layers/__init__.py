"""Routed layers: modules that spend compute where bids beat the price."""

from bidroute.layers.base import Bill, RoutedLayer, Spending
from bidroute.layers.mixture import MixtureOfExperts
from bidroute.layers.taps import Decision
from bidroute.layers.tokens import TokenAuction

__all__ = ["Bill", "Decision", "MixtureOfExperts", "RoutedLayer", "Spending", "TokenAuction"]
