"""Experts: modules from `(x, won, weights)` to the weighted sum of each item's winners."""

from bidroute.experts.base import Experts
from bidroute.experts.feed_forward import FeedForwardExperts
from bidroute.experts.modules import ExpertList

__all__ = ["ExpertList", "Experts", "FeedForwardExperts"]
