"""What a block costs for a token, which depends on how many it attends to."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute._utils.hooks import muted
from bidroute._utils.probes import modules_in, probe
from bidroute._utils.rejections import Rejection
from bidroute.core.context import Decision
from bidroute.core.layer import Bill, RoutedLayer, Spending
from bidroute.core.masks import with_mask
from bidroute.moe.costs import nested_flops, structure_of
from bidroute.routes.tokens.blocks import NAME, Block
from bidroute.routes.tokens.roles import made_up


class BlockCosts(NamedTuple):
    """FLOPs for one token."""

    alone: float
    each_key: float
    nested: float  # of the routed layers in the block, in full

    def own[Tokens: (float, Tensor)](self, tokens: Tokens) -> Tokens:
        """In a sequence of so many `tokens`, less the routed layers, which bill themselves."""
        return self.alone + self.each_key * tokens

    def full[Tokens: (float, Tensor)](self, tokens: Tokens) -> Tokens:
        """With the routed layers."""
        return self.own(tokens) + self.nested


class BlockMeter:
    """Measures a block at two lengths, and again when a module in it has changed."""

    def __init__(self, block: Block, dim: int) -> None:
        self._block, self._dim = block, dim
        self._known: tuple[list[object], BlockCosts] | None = None

    @property
    def nested(self) -> list[RoutedLayer]:
        """The routed layers in the block, besides its own auction."""
        outer = [part for part in self._block.parts if isinstance(part, RoutedLayer)]
        return [m for layer in outer for m in modules_in(layer) if isinstance(m, RoutedLayer)]

    @property
    def costs(self) -> BlockCosts:
        module = self._block.module
        structure = structure_of(module)
        if self._known is None or self._known[0] != structure:
            # A user's hook must not see made-up tokens, unless the block cannot run without it.
            with Rejection() as rejection, muted(self._block.parts):
                self._known = structure, self._measure()
            if rejection:
                self._known = structure, self._measure()
        assert self._known is not None
        return self._known[1]

    def _measure(self) -> BlockCosts:
        block, module = self._block, self._block.module

        def run(x: Tensor) -> object:
            named = made_up(block.convention.roles or (), x)
            return with_mask(self.nested, None, block.run, x, None, named)

        zeros = partial(torch.zeros, dtype=torch.float32, device="cpu")
        few = 4 + block.convention.skipped
        short, long = (probe(module, zeros(1, n, self._dim), run)[1] / n for n in (few, 2 * few))
        nested = nested_flops(module, zeros(1, few, self._dim), run, getattr(module, NAME, None))
        return BlockCosts(2 * short - long, (long - short) / few, nested / few)


def bill(costs: BlockCosts, decision: Decision) -> Bill:
    """`TokenAuction.bill`. A sample's tokens share the FLOPs of its bids."""
    carriers, flops = (t.cpu() for t in decision.details[:2])
    real, won = (carriers >= 0).double(), decision.routing.won.cpu().view_as(carriers).double()
    lengths = real.sum(1, True)
    parts = (
        won * costs.own(won.sum(1, True)),
        real * flops[:, None] / lengths.clamp(min=1),
        torch.zeros_like(real),
        real * costs.full(lengths),
    )
    return Bill.counted(*(part.flatten() for part in parts))


def spending(
    costs: BlockCosts, decision: Decision, unit: float, limits: Tensor, blocks: int
) -> Spending:
    """`TokenAuction.spending`, where a token that loses is gone from so many `blocks`."""
    (bids, won, _), real = decision.routing, decision.details[0] >= 0

    def charges(cost: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        each = cost(tokens.sum(1, True).float()) / unit
        return each.round().long().expand_as(real).flatten()

    running = won.view_as(real)
    spent = charges(costs.own, running) * won[:, 0]
    steps = blocks * charges(costs.full, running)[:, None] * bids.isfinite()
    return Spending(spent, charges(costs.full, real), spent - (steps * won)[:, 0], limits, steps)
