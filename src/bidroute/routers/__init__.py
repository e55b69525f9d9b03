"""Routers: modules from features [N items, dim] to a `Routing` over E experts."""

from bidroute.core.auction import Auction, Routing
from bidroute.core.selection import overruled
from bidroute.routers.base import PricedRouter, Router
from bidroute.routers.bidding import BiddingRouter
from bidroute.routers.dense import DenseRouter
from bidroute.routers.topk import TopKRouter

__all__ = [
    "Auction",
    "BiddingRouter",
    "DenseRouter",
    "PricedRouter",
    "Router",
    "Routing",
    "TopKRouter",
    "overruled",
]
