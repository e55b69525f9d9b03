"""How a value bidder learns what its experts are worth."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute.layers.mixture import MixtureOfExperts
from bidroute.layers.taps import Decision
from bidroute.pricing.market import Demand
from bidroute.routers import BiddingRouter, Routing

# Beside the straight-through gradient, this much regression keeps the other budgets good.
_REGRESSION_BESIDE = 0.3


class Student:
    """Stands in for a router. It trains a float32 copy, on standardised features."""

    def __init__(self, layer: MixtureOfExperts, router: BiddingRouter, noise: float) -> None:
        self.layer, self.router, self.noise = layer, router, noise
        self.bidder = copy.deepcopy(router).float().requires_grad_()
        self.bidder.reset_parameters()
        self.moments: tuple[Tensor, Tensor] | None = None
        self.calls: list[tuple[Tensor, Routing]] = []  # log-bids, and what they won under noise
        self._last: Decision | None = None

    def note(self, decision: Decision) -> None:
        """Keep a decision, for the shape of its items."""
        self._last = decision

    def route(self, _: nn.Module, args: tuple[Tensor], usual: Routing) -> Routing:
        """Run every expert, behind a 0/1 mask whose gradient says what each is worth."""
        everyone, scale = torch.ones_like(usual.won), self.router.scale
        x = args[0].detach().float()
        if not torch.is_grad_enabled() or len(x) == 0:  # the teacher
            return Routing(usual.bids, everyone, torch.full_like(usual.weights, scale))
        if self.moments is None:
            deviation, mean = torch.std_mean(x, 0, correction=0)
            self.moments = mean, (deviation + deviation.mean()).where(deviation.any(), 1)
        log_bids = self.bidder.log_values((x - self.moments[0]) / self.moments[1])
        bids = (log_bids.detach() + self.noise * torch.randn_like(log_bids)).exp()
        won = self.router.auction(bids)
        mask = won.to(usual.weights.dtype).requires_grad_()
        self.calls.append((log_bids, Routing(bids, won, mask)))
        return Routing(bids, everyone, mask * scale)

    def settle(self, demand: Demand) -> None:
        """Add this step's calls to `demand`, and forget them."""
        for _, routing in self.calls:
            assert self._last is not None
            demand.add(self.layer, self._last._replace(routing=routing, real=None))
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


def masks(students: list[Student]) -> list[Tensor]:
    """The masks of this step's calls."""
    return [routing.weights for student in students for _, routing in student.calls]


def teach(
    students: list[Student], grads: list[Tensor], rates: dict[Student, float], straight: bool
) -> None:
    """Give the bidders gradients, from the loss's `grads` for their `masks`.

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
        return
    grad = grad / grad.abs().mean()
    calls = [(student, *call) for student in students for call in student.calls]
    log_bids = joined([log_bids for _, log_bids, _ in calls])
    loss = F.poisson_nll_loss(log_bids, grad.abs())
    if straight:
        odds = joined([s.router.price / s.router.limits(r.bids) for s, _, r in calls])
        costs = joined([(s.router.costs * rates[s]).expand_as(r.bids) for s, _, r in calls])
        slopes = 4 / (2 + odds + 1 / odds)  # the sigmoid's, at the log of the odds
        margin = (grad * slopes).sum() / (costs * slopes).sum().clamp(min=1e-30)
        loss = _REGRESSION_BESIDE * loss + ((grad - margin * costs) * slopes * log_bids).mean()
    loss.backward()
