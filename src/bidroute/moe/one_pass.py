"""A small call of the layer as one kernel: router, auction and experts, with no bookkeeping."""

from typing import TYPE_CHECKING

from torch import Tensor

from bidroute._torch import children_of
from bidroute._utils.hooks import unhooked
from bidroute._utils.passes import unobserved
from bidroute._utils.tensors import autocasts
from bidroute.core.auction import Auction, Terms
from bidroute.core.context import SamplePrices
from bidroute.experts import FeedForwardExperts
from bidroute.kernels.choice import is_usual
from bidroute.kernels.routing import serving, suits
from bidroute.routers import Router

if TYPE_CHECKING:
    from bidroute.moe.mixture import MixtureOfExperts


def one_pass(layer: MixtureOfExperts, x: Tensor) -> Tensor | None:
    """The layer's output. None if the call is large or unusual, or if anyone looks on."""
    if not serving(layer) or type(x) is not Tensor or not x.is_cpu or not layer.context.idle:
        return None
    parts = children_of(layer)
    router, experts = parts["router"], parts["experts"]
    if parts.get("shared") is not None or parts.get("pool") is not None:
        return None
    if not (isinstance(router, Router) and isinstance(experts, FeedForwardExperts)):
        return None
    if not vars(type(experts)).get("only_a_job") or not unhooked(router, experts):
        return None
    terms = None
    if isinstance(auction := children_of(router).get("auction"), Auction):
        price = layer.context.own_price
        if isinstance(price, SamplePrices):
            return None
        terms = Terms(auction.price if price is None else price, layer.meter.relative(x.device))
    if (decider := router.decider(terms)) is None or not suits(
        x, decider.bidder[1:], decider.rules
    ):
        return None
    if (
        layer.context.mask(x.shape[:-1]) is not None
        or autocasts(x)
        or not is_usual(x, experts.kernel)
    ):
        return None
    parameters = experts.as_they_lie()
    if not unobserved(*parameters) or (
        parameters.up_scale is None and parameters.up.dtype != x.dtype
    ):
        return None
    from bidroute.kernels.cpu import few

    return few.routed(x, decider, parameters, experts.activation)
