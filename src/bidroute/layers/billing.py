"""What one call of a mixture cost, and would have cost at other prices."""

import torch
from torch import Tensor, nn

from bidroute._utils.precision import constant
from bidroute.layers.base import Bill, Spending
from bidroute.layers.costs import CostMeter, Costs, Item
from bidroute.layers.taps import Decision
from bidroute.routers import Auction


def bill(
    decision: Decision,
    meter: CostMeter,
    router_flops: float,
    pool: nn.Module | None,
    shared: nn.Module | None,
) -> Bill:
    """The FLOPs of each item."""
    won, item, real = decision.routing.won.cpu(), Item.of(decision.details[0]), decision.real
    # A pool takes the items with all the dimensions that count them.
    pooled = item._replace(shape=(1,) * (len(decision.shape) - 1) + item.shape)
    counted = (won.new_ones(len(won)) if real is None else real.cpu()).double()

    def totals(costs: Costs) -> tuple[Tensor, Tensor]:
        winners = (won * constant(costs.own, torch.float64, won.device)).sum(-1)
        return winners, counted * sum(costs.full)

    experts, dense = totals(meter.counted(item))
    paid, full = (experts, dense) if meter.timed is None else totals(meter.costs(item))
    router = counted * (router_flops + meter.flops("pool", pool, pooled))
    return Bill(experts, router, counted * meter.flops("shared", shared, item), dense, paid, full)


def spending(
    decision: Decision, meter: CostMeter, auction: Auction | None, unit: float
) -> Spending:
    """The demand of each item, in whole multiples of `unit` FLOPs."""
    (bids, won, _), item = decision.routing, Item.of(decision.details[0])
    own, full = ([round(cost / unit) for cost in costs] for costs in meter.costs(item))

    def charges(costs: list[int]) -> Tensor:
        return constant(tuple(costs), torch.int64, won.device)

    spent = (won * charges(own)).sum(-1)
    dense = torch.full_like(spent, sum(full))
    if auction is None:
        return Spending(spent, dense, fixed=spent)
    fixed = torch.full_like(spent, sum(sorted(full)[: auction.min_experts]))
    if own != full:  # A winner's nested layers bill themselves, but would go if it lost.
        fixed += spent - (won * charges(full)).sum(-1)
    costs = meter.relative(won.device, item)
    return Spending(spent, dense, fixed, *auction.demand(bids.detach(), costs, charges(full)))
