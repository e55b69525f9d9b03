"""The differentiable part of a controller: each layer's penalty term, from forward to backward."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bidroute.layers.taps import Decision
from bidroute.routers import PricedRouter

# How sharply the smoothed winner turns from 0 to 1, per unit of log(limit / price).
_SHARPNESS = 4.0


def balance_term(bids: Tensor, loads: Tensor) -> Tensor:
    """The Switch loss, summed over items. An even load is 1, and gives 1 for each item."""
    bids = bids.nan_to_num(0, 0, 0).clamp(min=0)
    return ((bids * loads).sum(-1) / (bids.sum(-1) + 1e-15)).sum()


def compute_term(router: PricedRouter, bids: Tensor) -> Tensor:
    """λ × compute, summed over items, with λ on the bids' own scale and smoothed winners."""
    price = router.price / router.bid_scale
    thresholds = (price * router.costs).clamp(min=1e-30)
    margins = bids.nan_to_num(0).clamp(min=1e-30).log() - thresholds.log()
    return (torch.sigmoid(_SHARPNESS * margins) * thresholds).mean(-1).sum()


@dataclass
class _Pending:
    term: Tensor
    backward_ran: bool = False


class Terms:
    """One layer's terms since the last `penalty()`.

    A term's graph is kept only while it can still be of use: until backward has run through its
    pass, or the user has dropped that pass's output. So forgetting `penalty()` leaks nothing.
    """

    def __init__(self) -> None:
        self.gradient: Tensor | None = None  # the loss's, for one term
        self.clear()

    def clear(self) -> None:
        self.waiting = False  # whether any item has come
        self._items: Tensor | int = 0
        self.lapsed = 0
        self._settled: Tensor | float = 0.0
        self._pending: list[tuple[_Pending, weakref.ref[Callable[[Tensor], None]]]] = []

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, decision: Decision, term: Tensor) -> None:
        routing, real = decision.routing, decision.real
        self.gradient = None
        self.waiting |= len(routing.won) > 0
        self._items = self._items + (len(routing.won) if real is None else real.sum())
        if not (term.requires_grad and routing.weights.requires_grad):
            self._settled = self._settled + term.detach()
            return
        pending = _Pending(term)

        def notice(_: Tensor) -> None:
            if found := weak():
                found.backward_ran = True

        # The output's graph owns this hook and the term's doesn't, so it dies with the output.
        weak = weakref.ref(pending)
        routing.weights.register_hook(notice)
        self._pending.append((pending, weakref.ref(notice)))

    def sweep(self) -> bool:
        """Let go of graphs that are of no more use, and say whether there were any."""
        before, self._pending = self._pending, []
        for pending, hook in before:
            if pending.backward_ran or hook() is None:
                self._settled = self._settled + pending.term.detach()
                self.lapsed += 1
            else:
                self._pending.append((pending, hook))
        return len(before) > len(self._pending)

    def take(self, device: torch.device) -> Tensor:
        """Return the mean term of an item, and start afresh."""
        # Terms without a graph get their gradient through this leaf: see `bidroute.taps`.
        relay = torch.zeros((), device=device, requires_grad=True)
        total = sum((pending.term for pending, _ in self._pending), self._settled)
        total = relay + (total.to(device) if isinstance(total, Tensor) else total)
        if total.requires_grad:
            total.register_hook(lambda gradient: setattr(self, "gradient", gradient))
        items = self._items
        mean = total / (items.to(device).clamp(min=1) if isinstance(items, Tensor) else items or 1)
        self.clear()
        return mean
