"""What training passes leave for a controller. This is the life cycle of one step.

1. **Forward.** A layer in train mode hands its `Decision` and its penalty term to its `Account`,
   through its context. The account adds the bids to the ledger's `Demand`, and keeps the term. A
   pass that builds no graph, now or in backward, leaves nothing.
2. **`penalty()`** takes the terms out of every account, and returns their mean.
3. **Backward** reaches the routers through the terms' own graphs. A compiled graph and a reentrant
   checkpoint cannot hand out such a graph. There the account notes the gradient that reached
   `penalty()`, loss scale included, and relays it when backward comes to the layer.
4. **`step()`** sums demand and loads over the ranks, moves the price, and clears the ledger.

A term's graph is kept only while it can still be of use: until backward has been through its pass,
or the user has dropped that pass's output. So forgetting `penalty()` leaks nothing.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bidroute._torch import in_checkpoint
from bidroute.core.context import Decision
from bidroute.core.layer import RoutedLayer
from bidroute.pricing.demand import Demand
from bidroute.pricing.market import Market
from bidroute.pricing.penalty import bids_term, z_term

BALANCE_WEIGHT = 0.01
# No one accumulates this many passes on purpose.
FORGOTTEN = 600
NO_PENALTY = (
    "controller.penalty() is not getting the training passes, so nothing balances the loads. Call "
    "it after each forward pass, and add it to the loss before backward() and controller.step()."
)
_UNREACHABLE = (
    "The backward pass of controller.penalty() cannot reach the routers by itself, since the model "
    "is compiled or checkpointed. Add the penalty to the task loss, and call backward() once."
)


@dataclass
class _Term:
    """The term of one pass, with its graph."""

    value: Tensor
    watcher: weakref.ref[Callable[[Tensor], None]] | None = None
    backward_ran: bool = False

    @property
    def lapsed(self) -> bool:
        return self.backward_ran or self.watcher is None or self.watcher() is None


@dataclass
class _Passes:
    """One layer's terms between two calls of `penalty()`."""

    live: list[_Term] = field(default_factory=list)
    settled: Tensor | float = 0.0  # the sum of the terms without a graph
    items: Tensor | int = 0
    passes: int = 0  # that had items
    needs_relay: bool = False
    relayed: bool = False
    gradient: Tensor | None = None  # the loss's, for one term


class Ledger:
    """An account for each layer of a market, and the demand of them all."""

    def __init__(
        self, market: Market, balance_weight: float | None, compute_weight: float, z_weight: float
    ) -> None:
        self.demand = Demand(market)
        experts = sum(layer.num_experts for layer in market.layers.values())
        self.accounts = [
            Account(
                self,
                layer,
                _balance_weight(layer, balance_weight),
                compute_weight * layer.num_experts / experts if layer in market.rates else 0,
                z_weight if layer.shows_logits else 0,
            )
            for layer in market.layers.values()
        ]
        self._warned: set[str] = set()

    @property
    def attached(self) -> bool:
        return all(account.layer.context.account is account for account in self.accounts)

    def detach(self) -> None:
        for account in self.accounts:
            account.pending = _Passes()
            if account.layer.context.account is account:
                account.layer.context.account = None

    def sweep(self) -> None:
        """Let go of graphs that are of no more use."""
        # A later layer's term holds the graph of the earlier layers.
        for account in reversed(self.accounts):
            while account.sweep():
                if account.pending.passes > FORGOTTEN:
                    self.warn(NO_PENALTY)

    def warn(self, message: str) -> None:
        """Warn of a mistake in the training loop, once."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


class Account:
    """One layer's page of the ledger.

    Attributes:
        loads: The last step's, over their mean. Using those lets the penalty add up over
            micro-batches and ranks.
        counts: How many items each expert has won in this step.
    """

    def __init__(
        self,
        ledger: Ledger,
        layer: RoutedLayer,
        balance_weight: float,
        compute_weight: float,
        z_weight: float,
    ) -> None:
        self.ledger, self.layer = ledger, layer
        self.balance_weight, self.compute_weight = balance_weight, compute_weight
        self.z_weight = z_weight
        self.costs = layer.costs
        self.loads = torch.ones_like(self.costs)
        self.counts = torch.zeros_like(self.costs, dtype=torch.int64)
        self.pending, self._taken = _Passes(), _Passes()
        layer.context.account = self

    def term(self, decision: Decision, logits: Tensor | None) -> Tensor:
        bids, auction = decision.routing.bids, self.layer.auction
        term = bids.new_zeros(())
        if self.balance_weight or (self.compute_weight and auction is not None):
            term = bids_term(bids, self.loads, self.balance_weight, auction, self.compute_weight)
        if self.z_weight and logits is not None:
            term = term + self.z_weight * z_term(logits, decision.real)
        return term

    def record(self, decision: Decision, term: Tensor, graphed: bool, relayed: bool) -> None:
        if not graphed and not in_checkpoint(grad_enabled=False):
            return
        if self.pending.live:
            self.ledger.sweep()
        if self.pending.relayed:  # Backward has been through the earlier passes, with no penalty.
            self.pending = _Passes(passes=self.pending.passes)
            if self.pending.passes > FORGOTTEN:
                self.ledger.warn(NO_PENALTY)
        pending, routing = self.pending, decision.routing
        pending.passes += len(routing.won) > 0
        pending.items = pending.items + (
            len(routing.won) if decision.real is None else decision.real.sum()
        )
        pending.needs_relay |= relayed and self._trains_router()
        if term.requires_grad and routing.weights.requires_grad:
            pending.live.append(_watched(term, routing.weights))
        else:
            pending.settled = pending.settled + term.detach()
        loads = self.ledger.demand.add(self.layer, decision)
        self.counts = self.counts.to(loads.device).add_(loads)

    def sweep(self) -> bool:
        """Settle the terms that have lapsed, and say whether there were any."""
        pending = self.pending
        before, pending.live = pending.live, []
        for term in before:
            if term.lapsed:
                pending.settled = pending.settled + term.value.detach()
            else:
                pending.live.append(term)
        return len(before) > len(pending.live)

    def take(self, device: torch.device) -> Tensor:
        """Return the mean term of an item. Unless that is only to look at it, start afresh."""
        pending = self.pending
        # Terms without a graph get their gradient through this leaf.
        leaf = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        total = sum((term.value for term in pending.live), pending.settled)
        total = leaf + (total.to(device) if isinstance(total, Tensor) else total)
        if total.requires_grad:
            total.register_hook(partial(_note_gradient, pending))
            pending.live, self._taken, self.pending = [], pending, _Passes()
        items = pending.items
        return total / (items.to(device).clamp(min=1) if isinstance(items, Tensor) else items or 1)

    def relay(self) -> Tensor | None:
        pending = self.pending if self.pending.passes else self._taken
        pending.relayed = True
        return pending.gradient

    def check_relayed(self) -> None:
        """Raise if the last penalty had a backward pass that never came to the layer."""
        pending, self._taken = self._taken, _Passes()
        if pending.needs_relay and pending.gradient is not None and not pending.relayed:
            raise RuntimeError(_UNREACHABLE)

    def close(self, counts: Tensor, bias_lr: float) -> None:
        """End a step in which the experts won `counts` items, on all ranks."""
        self.costs, self.loads = (t.to(self.layer.device) for t in (self.costs, self.loads))
        if (bias := self.layer.balance_bias) is not None:
            # In integers, so that an even load moves nothing.
            bias.add_((counts.sum() - counts * len(counts)).sign().to(bias), alpha=bias_lr)
        counts = counts.to(self.costs)
        ran = counts.sum() > 0
        self.loads.copy_((counts / counts.mean()).where(ran, self.loads))
        self.counts.zero_()
        self.pending = _Passes()
        if self.layer.balanced and bias is None:
            # A dear expert with its share of the FLOPs isn't starving, however few its items.
            spent = counts * self.costs
            self.layer.revive(self.loads.fmax(spent / spent.mean()).where(ran, torch.nan))

    def _trains_router(self) -> bool:
        router = getattr(self.layer, "router", None)
        weighted = bool(self.balance_weight or self.compute_weight or self.z_weight)
        return weighted and router is not None and any(p.requires_grad for p in router.parameters())


def _balance_weight(layer: RoutedLayer, given: float | None) -> float:
    default = BALANCE_WEIGHT if layer.balance_bias is None else 0
    return 0 if not layer.balanced else default if given is None else given


def _watched(value: Tensor, weights: Tensor) -> _Term:
    term = _Term(value)
    weak = weakref.ref(term)

    def notice(_: Tensor) -> None:
        if found := weak():
            found.backward_ran = True

    # The output's graph owns this hook and the term's doesn't, so it dies with the output.
    weights.register_hook(notice)
    term.watcher = weakref.ref(notice)
    return term


def _note_gradient(pending: _Passes, gradient: Tensor) -> None:
    if pending.needs_relay and pending.relayed and pending.gradient is None:
        raise RuntimeError(_UNREACHABLE)
    pending.gradient = gradient
