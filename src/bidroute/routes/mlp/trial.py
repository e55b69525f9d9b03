"""How a value bidder learns what its experts are worth."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute.core.context import Decision
from bidroute.moe.mixture import MixtureOfExperts
from bidroute.pricing.demand import Demand
from bidroute.routers import BiddingRouter, Routing

# Beside the straight-through gradient, this much regression keeps the other budgets good.
_REGRESSION_BESIDE = 0.3


class _Call(NamedTuple):
    log_bids: Tensor
    routing: Routing  # what they won under noise; its weights are the mask
    odds: Tensor  # each bid's limit over the price
    costs: Tensor  # over the market's mean


class TrialRouter(nn.Module):
    """Routes in a router's place while it is fitted. It trains a float32 copy, from scratch.

    Args:
        layer: The layer that it routes for.
        router: That layer's router.
        rate: The layer's mean cost over the market's.
        noise: The deviation of the noise on log-bids.
    """

    def __init__(
        self, layer: MixtureOfExperts, router: BiddingRouter, rate: float, noise: float
    ) -> None:
        super().__init__()
        self.layer, self.router, self.rate, self.noise = layer, router, rate, noise
        self.bidder = copy.deepcopy(router, {id(layer.meter): None}).float().requires_grad_()
        self.bidder.reset_parameters()
        self.moments: tuple[Tensor, Tensor] | None = None  # to standardise the features by
        self.calls: list[_Call] = []
        self._last: Decision | None = None

    def note(self, decision: Decision) -> None:
        """Keep a decision, for the shape of its items."""
        self._last = decision

    def forward(self, features: Tensor) -> Routing:
        """Run every expert, behind a 0/1 mask whose gradient says what each is worth."""
        auction, scale, x = self.router.auction, self.router.scale, features.detach().float()
        ones = self.router.features(features).new_ones(len(x), auction.num_experts)
        if not torch.is_grad_enabled() or len(x) == 0:  # the teacher
            return Routing(ones, ones.bool(), ones * scale)
        if self.moments is None:
            deviation, mean = torch.std_mean(x, 0, correction=0)
            self.moments = mean, (deviation + deviation.mean()).where(deviation.any(), 1)
        log_bids = self.bidder.log_values((x - self.moments[0]) / self.moments[1])
        bids = (log_bids.detach() + self.noise * torch.randn_like(log_bids)).exp()
        won, (price, costs, _) = auction(bids), auction.terms
        mask = won.to(ones.dtype).requires_grad_()
        odds = auction.limits(bids, costs) / price
        costs = self.rate * (torch.ones_like(bids) if costs is None else costs.expand_as(bids))
        self.calls.append(_Call(log_bids, Routing(bids, won, mask), odds, costs))
        return Routing(bids, ones.bool(), mask * scale)

    def settle(self, demand: Demand) -> None:
        """Add this step's calls to `demand`, and forget them."""
        for call in self.calls:
            assert self._last is not None
            demand.add(self.layer, self._last._replace(routing=call.routing, real=None))
        self.calls = []

    @torch.no_grad()
    def hand_over(self) -> None:
        """Fold the standardisation into the first layer, and give the router the result."""
        if self.moments is None:
            raise ValueError("A layer with value bids saw no item. Pass batches that reach it.")
        self.bidder.hidden_weight.div_(self.moments[1])
        self.bidder.hidden_bias.sub_((self.bidder.hidden_weight * self.moments[0]).sum(1))
        for theirs, ours in zip(self.router.parameters(), self.bidder.parameters(), strict=True):
            theirs.copy_(ours)


def masks(trials: list[TrialRouter]) -> list[Tensor]:
    """The masks of this step's calls."""
    return [call.routing.weights for trial in trials for call in trial.calls]


def bid_loss(trials: list[TrialRouter], grads: list[Tensor], straight: bool) -> Tensor | None:
    """What the bidders minimise, given the task's `grads` for their `masks`.

    Log-bids regress on the gradient's size, with a Poisson loss. With `straight`, the signed
    gradient also passes through a smoothed auction, less what the compute is worth at the margin.
    """
    device = grads[0].device

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.cat([t.flatten().to(device) for t in tensors])

    grad = joined(grads)
    if not grad.isfinite().all():
        raise ValueError("The loss or its gradient isn't finite. Check batches.")
    if not grad.any():  # With every expert on, the model is its own teacher.
        return None
    grad = grad / grad.abs().mean()
    calls = [call for trial in trials for call in trial.calls]
    log_bids = joined([call.log_bids for call in calls])
    loss: Tensor = F.poisson_nll_loss(log_bids, grad.abs())
    if straight:
        odds, costs = joined([call.odds for call in calls]), joined([call.costs for call in calls])
        slopes = 4 / (2 + odds + 1 / odds)  # a sigmoid's at the log of the odds, with a peak of 1
        margin = (grad * slopes).sum() / (costs * slopes).sum().clamp(min=1e-30)
        loss = _REGRESSION_BESIDE * loss + ((grad - margin * costs) * slopes * log_bids).mean()
    return loss
