"""Holds a model to a compute budget while it trains."""

import math
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute.layers.guard import guard_config
from bidroute.layers.mixture import MixtureOfExperts
from bidroute.layers.taps import Decision
from bidroute.pricing.market import MAX_PRICE, Demand, Market, sum_over_ranks
from bidroute.pricing.penalty import Terms, balance_term, compute_term
from bidroute.routers import PricedRouter, Router, Routing

# No one accumulates this many passes on purpose.
_FORGOTTEN = 600
_NO_PENALTY = (
    "controller.penalty() is not getting the training passes, so nothing balances the loads. Call "
    "it after each forward pass, and add it to the loss before backward() and controller.step()."
)
_NO_STEP = (
    "controller.step() is not being called, so the price and the loads never change. Call it "
    "after each optimizer.step()."
)
_NO_PASS = (
    "controller.step() saw no training pass since the last step, and changed nothing. Call it "
    "once after each optimizer.step(), with the model in train mode."
)


class LagrangianComputeController:
    """Steers the price of compute, and the experts' loads, between optimizer steps.

    Add `penalty()` to the loss of each pass, and call `step()` after each optimizer step. Only
    layers in train mode count. The price lives in the routers, so a saved model needs no
    controller. A new controller takes over from any earlier one on the same layers.

    Args:
        model: A module with routed layers in it.
        target_compute: The budget, from 0 to 1. With none, the controller only balances the load.
        lambda_compute: The price to start from; 0 lets every expert run. By default, the
            routers keep the price that they have.
        lambda_lr: How far log λ moves, each step, toward the price that would have met the
            budget. 0 keeps the price fixed.
        compute_weight: The weight of λ × compute in the penalty. The price alone holds the budget;
            this term makes bids more selective.
        balance_weight: The weight of each layer's load-balance loss in the penalty.
        process_group: The ranks that share one price. By default, all.

    Examples:
        >>> from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts
        >>> model = MixtureOfExperts(FeedForwardExperts(16, 8, 8), BiddingRouter(16, 8))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> controller = LagrangianComputeController(model, target_compute=0.3)
        >>> for x in torch.randn(20, 1024, 16):
        ...     loss = (model(x) - x).square().mean() + controller.penalty()
        ...     loss.backward()
        ...     optimizer.step(); optimizer.zero_grad()
        ...     controller.step()
        >>> round(controller.compute, 1)
        0.3
    """

    def __init__(
        self,
        model: nn.Module,
        target_compute: float | None = None,
        *,
        lambda_compute: float | None = None,
        lambda_lr: float = 0.3,
        compute_weight: float = 0.0,
        balance_weight: float = 0.01,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._market = market = Market(model)
        self.target_compute = target_compute
        self.lambda_lr = checks.number("lambda_lr", lambda_lr, 0, 1)
        self.process_group = process_group
        weights = (
            checks.number("balance_weight", balance_weight),
            checks.number("compute_weight", compute_weight),
        )
        if lambda_compute is not None:
            self.lambda_compute = lambda_compute

        # What one step leaves for the next changes in place, so that a CUDA graph can replay it.
        self._steps = torch.zeros((), dtype=torch.int64, device=market.device)
        self._compute = torch.zeros((), device=market.device)
        self._correction = torch.zeros((), device=market.device)
        self._penalties, self._claimed = 0, False
        self._versions: set[int] = set()
        self._ledger = _Ledger(market)
        self._stakes = [_Stake(layer, self._ledger, *weights) for layer in market.layers.values()]
        guard_config(model)
        weakref.finalize(self, _detach, self._stakes)

    @property
    def target_compute(self) -> float | None:
        """The budget. It can be changed between steps, for a schedule."""
        return self._target

    @target_compute.setter
    def target_compute(self, value: float | None) -> None:
        self._target = None if value is None else self._market.check_budget("target_compute", value)

    @property
    def lambda_compute(self) -> float:
        """The price, for an expert of the model's mean cost."""
        return self._market.price.item()

    @lambda_compute.setter
    def lambda_compute(self, value: float) -> None:
        self._market.price = torch.tensor(checks.number("lambda_compute", value, 0, MAX_PRICE))

    @property
    def compute(self) -> float:
        """The compute of the last step's passes, on all ranks. It is 0 before the first step."""
        return self._compute.item()

    def penalty(self) -> Tensor:
        """Return the penalty of the passes since the last call: a scalar, a mean over items."""
        self._check_attached()
        self._penalties += 1
        self._claimed |= any(stake.terms.waiting for stake in self._stakes)
        # A parameter's version counts the optimizer's updates to it.
        routers = (layer.router for layer in self._market.layers.values())
        self._versions.add(next((p._version for r in routers for p in r.parameters()), 0))
        if len(self._versions) > 3 or self._penalties > _FORGOTTEN:
            self._versions.clear()
            self._ledger.warn(_NO_STEP)
        return torch.stack([stake.terms.take(self._market.device) for stake in self._stakes]).sum()

    @torch.no_grad()
    def step(self) -> None:
        """Update the price and the load balance from the passes since the last step."""
        self._check_attached()
        ledger, device = self._ledger, self._market.device
        if not ledger.demand.calls:
            ledger.warn(_NO_PASS)
        elif not self._claimed and any(s.balance_weight and s.terms.waiting for s in self._stakes):
            ledger.warn(_NO_PENALTY)

        demand = ledger.demand
        demand.counts, self._steps, self._compute, self._correction = (
            t.to(device) for t in (demand.counts, self._steps, self._compute, self._correction)
        )
        counts = [demand.counts, *(stake.counts.to(device) for stake in self._stakes)]
        summed = sum_over_ranks(torch.cat(counts), self.process_group)
        total, *loads = summed.split([len(t) for t in counts])
        demand.counts.copy_(total)
        self._compute.copy_(demand.compute.where(~demand.empty, self._compute))
        if self._target is not None and self.lambda_lr and self._market.rates:
            self._steer(demand, self._target)
        for stake, load in zip(self._stakes, loads, strict=True):
            stake.step(load)
        for router in self._market.rates:
            router.calibrated.masked_fill_(
                (router.calibrated > 0) & ~demand.empty.to(router.dial.device), -1
            )

        self._steps += ~demand.empty
        self._penalties, self._claimed = 0, False
        self._versions.clear()
        ledger.clear()

    def remove(self) -> None:
        """Detach from the model, which keeps its price."""
        _detach(self._stakes)

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the model's own `state_dict`. Take it between steps."""
        return {
            "target_compute": self._target,
            "lambda_compute": self.lambda_compute,
            "steps": int(self._steps),
            "compute": self.compute,
            "correction": self._correction.item(),
            "loads": torch.cat([stake.loads.cpu() for stake in self._stakes]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict`."""
        sizes = [len(stake.loads) for stake in self._stakes]
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(f"This is no controller's state_dict: it lacks {sorted(missing)}")
        if len(state["loads"]) != sum(sizes):
            raise ValueError(
                f"The state is for a model with {len(state['loads'])} routed experts, and this one "
                f"has {sum(sizes)}"
            )
        self.target_compute = state["target_compute"]
        if state["lambda_compute"] != self.lambda_compute:  # Else the model brought it, exactly.
            self.lambda_compute = state["lambda_compute"]
        self._steps.fill_(state["steps"])
        self._compute.fill_(state["compute"])
        self._correction.fill_(state["correction"])
        for stake, loads in zip(self._stakes, state["loads"].split(sizes), strict=True):
            stake.loads.copy_(loads)

    def _steer(self, demand: Demand, target: float) -> None:
        price = self._market.price
        if target == 1:
            self._market.price = torch.zeros_like(price)
            return
        settled = (price > 0) & (self._steps > 0) & ~demand.empty
        # The price trails bids that drift, so aim off by the error that has built up.
        room = min(target, 1 - target) / 4
        error = (target - demand.compute) * settled
        self._correction.add_(self.lambda_lr / 3 * error).clamp_(-room, room)
        goal = demand.log_price(target + self._correction)
        moved = price.log().lerp(goal, self.lambda_lr).where(settled, goal).exp()
        self._market.price = moved.where(~demand.empty, price)

    def _check_attached(self) -> None:
        if any(stake.layer.taps.trainer is not stake for stake in self._stakes):
            raise RuntimeError(
                "This controller was removed, or a newer one took over its layers. Use that one, "
                "or build another."
            )

    def __repr__(self) -> str:
        return (
            f"LagrangianComputeController(target_compute={self._target}, "
            f"compute={self.compute:.4g}, lambda_compute={self.lambda_compute:.4g})"
        )


class _Ledger:
    """What the layers of one controller have gathered since its last step."""

    def __init__(self, market: Market) -> None:
        self.market, self.demand = market, Demand(market)
        self.terms: list[Terms] = []
        self._warned: set[str] = set()

    def clear(self) -> None:
        self.demand.clear()
        for terms in self.terms:
            terms.clear()

    def sweep(self) -> None:
        # A later layer's term holds the graph of the earlier layers.
        for terms in reversed(self.terms):
            while terms.sweep():
                if terms.lapsed > _FORGOTTEN:
                    self.warn(_NO_PENALTY)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


class _Stake:
    """A controller's `Trainer` in one layer."""

    def __init__(
        self, layer: MixtureOfExperts, ledger: _Ledger, balance_weight: float, compute_weight: float
    ) -> None:
        self.layer, self.ledger, self.terms = layer, ledger, Terms()
        router, market = layer.router, ledger.market
        self.balanced = router.balanced if isinstance(router, Router) else True
        self.balance_weight = balance_weight if self.balanced else 0
        share = layer.num_experts / sum(map(len, market.costs.values()))
        self.compute_weight = compute_weight * share if router in market.rates else 0
        # The last step's loads, so that the penalty adds up over micro-batches and ranks.
        self.loads = torch.ones_like(layer.costs)
        self.counts = torch.zeros_like(layer.costs, dtype=torch.int64)
        ledger.terms.append(self.terms)
        layer.taps.trainer = self

    def term(self, routing: Routing) -> Tensor:
        bids, router = routing.bids, self.layer.router
        term = bids.new_zeros(())
        if self.balance_weight:
            term = self.balance_weight * balance_term(bids, self.loads.to(bids.device, copy=True))
        if self.compute_weight and isinstance(router, PricedRouter):
            term = term + self.compute_weight * compute_term(router, bids)
        return term

    def record(self, decision: Decision, term: Tensor) -> None:
        if self.terms:
            self.ledger.sweep()
        self.terms.add(decision, term)
        loads = self.ledger.demand.add(self.layer, decision)
        self.counts = self.counts.to(loads.device).add_(loads)

    def term_gradient(self) -> Tensor | None:
        return self.terms.gradient

    def step(self, counts: Tensor) -> None:
        router, costs = self.layer.router, self.layer.costs
        counts = counts.to(costs)
        ran = counts.sum() > 0
        self.loads = self.loads.to(costs)
        self.loads.copy_((counts / counts.mean()).where(ran, self.loads))
        self.counts.zero_()
        if self.balanced and isinstance(router, Router):
            # A dear expert with its share of the FLOPs isn't starving, however few its items.
            spent = counts * costs
            router.revive(self.loads.fmax(spent / spent.mean()).where(ran, math.nan))


def _detach(stakes: list[_Stake]) -> None:
    for stake in stakes:
        stake.terms.clear()
        if stake.layer.taps.trainer is stake:
            stake.layer.taps.trainer = None
