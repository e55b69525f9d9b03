"""Holds a model to a compute budget while it trains. `ledger` tells how a step goes.

Each step finds the price that would have met the budget on that step's bids, and moves log λ toward
it. The first update goes all the way, and a small integral term removes the error that drifting
bids would leave. The task's loss plays no part, so its scale doesn't matter. The usual rule, `λ +=
lr × (compute − target)`, lags early in training and makes runs erratic.
"""

import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bidroute._torch import version_of
from bidroute._utils import checks
from bidroute.core.auction import MAX_PRICE
from bidroute.pricing.demand import Demand, sum_over_ranks
from bidroute.pricing.ledger import FORGOTTEN, NO_PENALTY, Ledger
from bidroute.pricing.market import Market

_NO_STEP = (
    "controller.step() is not being called, so the price and the loads never change. Call it "
    "after each optimizer.step()."
)
_NO_PASS = (
    "controller.step() saw no training pass since the last step, and changed nothing. Call it "
    "once after each optimizer.step(), with the model in train mode and gradients on."
)


class LagrangianComputeController:
    """Steers the price of compute, and the experts' loads, between optimizer steps.

    Add `penalty()` to the loss of each pass, and call `step()` after each optimizer step. Only
    passes in train mode and with gradients count. The price lives in the layers, so a saved model
    needs no controller. A new controller takes over from any earlier one on the same layers.

    An expert with under a fifth of an even load gets a growing boost on its bids, until it has
    items again. A router with a `balance_bias` gets no boost. Value bids, token bids and the
    routers of published models get no z-loss. A copy of the model has the price, but no controller.

    Args:
        model: A module with routed layers in it.
        target_compute: The budget, from 0 to 1. With none, the controller only balances the load.
        lambda_compute: The price to start from; 0 lets every expert run. By default, the
            routers keep the price that they have.
        lambda_lr: How far log λ moves, each step, toward the price that would have met the
            budget. 0 keeps the price fixed.
        compute_weight: The weight of λ × compute in the penalty. The price alone holds the budget;
            this term makes bids more selective.
        balance_weight: The weight of each layer's load-balance loss in the penalty. By default it
            is 0.01, and 0 for a router with a `balance_bias`.
        z_weight: The weight of each layer's z-loss, which keeps its router's logits small. 0.001
            is usual.
        bias_lr: How far each step moves a router's `balance_bias`: up for an expert below the mean
            load, and down for one above.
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
        balance_weight: float | None = None,
        z_weight: float = 0.0,
        bias_lr: float = 1e-3,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._market = market = Market(model)
        self.target_compute = target_compute
        self.lambda_lr = checks.number("lambda_lr", lambda_lr, 0, 1)
        self.bias_lr = checks.number("bias_lr", bias_lr)
        self.process_group = process_group
        weights = (
            None if balance_weight is None else checks.number("balance_weight", balance_weight),
            checks.number("compute_weight", compute_weight),
            checks.number("z_weight", z_weight),
        )
        if z_weight and not any(layer.shows_logits for layer in market.layers.values()):
            raise ValueError(
                "z_weight needs a router's logits, and no layer has any: value bids, tokens and "
                "the routers of published models don't show them. Leave z_weight out."
            )
        if lambda_compute is not None:
            self.lambda_compute = lambda_compute

        # What one step leaves for the next changes in place, so that a CUDA graph can replay it.
        self._steps = torch.zeros((), dtype=torch.int64, device=market.device)
        self._compute = torch.zeros_like(self._steps, dtype=torch.float32)
        self._correction = torch.zeros_like(self._compute)
        self._penalties, self._claimed = 0, False
        self._versions: set[int] = set()
        self._ledger = Ledger(market, *weights)
        weakref.finalize(self, self._ledger.detach)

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
        price = checks.number("lambda_compute", value, 0, MAX_PRICE)
        self._market.price = torch.full_like(self._market.price, price)

    @property
    def compute(self) -> float:
        """The compute of the last step's passes, on all ranks. It is 0 before the first step."""
        return self._compute.item()

    def metrics(self) -> dict[str, float]:
        """What to log of the last step: `compute`, `lambda_compute`, and two figures a layer.

        `imbalance/<layer>` is the highest load over the mean, less 1, so 0 is even.
        `entropy/<layer>` is that of the loads over its most, so 1 is even and 0 a collapse.
        """
        metrics = {"compute": self.compute, "lambda_compute": self.lambda_compute}
        accounts = self._ledger.accounts
        loads = torch.cat([account.loads.to(self._market.device) for account in accounts]).cpu()
        by_layer = loads.split([len(account.loads) for account in accounts])
        for name, own in zip(self._market.layers, by_layer, strict=True):
            if len(own) > 1:
                entropy = torch.special.entr(own / len(own)).sum().item() / math.log(len(own))
                metrics[f"imbalance/{name or 'model'}"] = own.max().item() - 1
                metrics[f"entropy/{name or 'model'}"] = entropy
        return metrics

    def penalty(self) -> Tensor:
        """Return the penalty of the passes since the last call: a scalar, a mean over items.

        Under `torch.no_grad()` it only looks, and the next call still gets those passes.
        """
        self._check_attached()
        accounts = self._ledger.accounts
        if torch.is_grad_enabled():
            self._claimed |= any(account.pending.passes for account in accounts)
            self._watch_for_step()
        return torch.stack([account.take(self._market.device) for account in accounts]).sum()

    @torch.no_grad()
    def step(self) -> None:
        """Update the price and the load balance from the passes since the last step."""
        self._check_attached()
        ledger, device = self._ledger, self._market.device
        demand, accounts = ledger.demand, ledger.accounts
        for account in accounts:
            account.check_relayed()
        if not demand.calls:
            ledger.warn(_NO_PASS)
        elif not self._claimed and any(
            (a.balance_weight or a.z_weight) and a.pending.passes for a in accounts
        ):
            ledger.warn(NO_PENALTY)

        demand.counts, self._steps, self._compute, self._correction = (
            t.to(device) for t in (demand.counts, self._steps, self._compute, self._correction)
        )
        counts = [demand.counts, *(account.counts.to(device) for account in accounts)]
        summed = sum_over_ranks(torch.cat(counts), self.process_group)
        total, *loads = summed.split([len(t) for t in counts])
        demand.counts.copy_(total)
        self._compute.copy_(demand.compute.where(~demand.empty, self._compute))
        if self._target is not None and self.lambda_lr and self._market.rates:
            self._steer(demand, self._target)
        for account, load in zip(accounts, loads, strict=True):
            account.close(load, self.bias_lr)
        for auction in self._market.auctions.values():
            trained = ~demand.empty.to(auction.calibrated.device)
            auction.calibrated.masked_fill_((auction.calibrated > 0) & trained, -1)
            auction.reading = None

        self._steps += ~demand.empty
        self._penalties, self._claimed = 0, False
        self._versions.clear()
        demand.clear()

    def remove(self) -> None:
        """Detach from the model, which keeps its price."""
        self._ledger.detach()

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the model's own `state_dict`. Take it between steps."""
        return {
            "target_compute": self._target,
            "lambda_compute": self.lambda_compute,
            "steps": int(self._steps),
            "compute": self.compute,
            "correction": self._correction.item(),
            "loads": torch.cat([account.loads.cpu() for account in self._ledger.accounts]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict`."""
        sizes = [len(account.loads) for account in self._ledger.accounts]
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
        for account, loads in zip(self._ledger.accounts, state["loads"].split(sizes), strict=True):
            account.loads.copy_(loads)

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
        goal = demand.curve().log_price(target + self._correction)
        moved = price.log().lerp(goal, self.lambda_lr).where(settled, goal).exp()
        self._market.price = moved.where(~demand.empty, price)
        tied = demand.tied
        for auction in self._market.auctions.values():
            auction.break_ties(tied)

    def _watch_for_step(self) -> None:
        """Warn if optimizer updates, which a parameter's version counts, pile up with no step."""
        self._penalties += 1
        layers = self._market.layers.values()
        trained = (p for layer in layers for p in layer.parameters() if p.requires_grad)
        self._versions.add(next((version_of(p) for p in trained), 0))
        if len(self._versions) > 3 or self._penalties > FORGOTTEN:
            self._versions.clear()
            self._ledger.warn(_NO_STEP)

    def _check_attached(self) -> None:
        replaced = any(layer.auction is not a for layer, a in self._market.auctions.items())
        if replaced or not self._ledger.attached:
            raise RuntimeError(
                "This controller was removed, a newer one took over its layers, or a router was "
                "replaced. Use the newer one, or build another."
            )

    def __repr__(self) -> str:
        return (
            f"LagrangianComputeController(target_compute={self._target}, "
            f"compute={self.compute:.4g}, lambda_compute={self.lambda_compute:.4g})"
        )
