"""What a sample spends on the blocks of a stack.

Other routes' layers in a block bill themselves for the samples that come to it. So a block that
runs is billed here for the rest, and one that is skipped counts in full toward the dense cost.
"""

import torch
from torch import Tensor, nn

from bidroute._utils.probes import modules_in
from bidroute._utils.wrappers import wrappers_of
from bidroute.core.context import Decision
from bidroute.core.layer import Bill, RoutedLayer, Spending, nested_layers
from bidroute.routes.depth.stack import Stack

# Each later block's limit is lower by this share. Equal ones would pass for a tie between rivals.
_LATER = 1e-6


def usual(stack: Stack) -> tuple[float, ...]:
    """Each block's FLOPs for a usual sample."""
    return tuple(float(stack.length * (one + pair * stack.length)) for one, pair in stack.flops)


def bill(stack: Stack, blocks: list[nn.Module], decision: Decision) -> Bill:
    """`DepthAuction.bill`."""
    won = decision.routing.won.cpu()
    full, own = _costs(stack, blocks, decision.details[0].cpu().double())
    # A probe runs in each auction that a sample comes to, and a guess in the one that it loses.
    features = full.new_tensor(stack.features)
    came, left = won[:, :-1], won[:, :-1] & ~won[:, 1:]
    dim = stack.dims[-1]
    guess = stack.summary * (features + dim) if stack.summary else features * dim
    routing = 2 * (came * features * stack.outputs + left * guess).sum(1)
    spent, dense = (own * won).sum(1), own.where(won, full).sum(1)
    return Bill.counted(spent, routing, torch.zeros_like(spent), dense)


def spending(
    stack: Stack, blocks: list[nn.Module], decision: Decision, unit: float, limits: Tensor
) -> Spending:
    """`DepthAuction.spending`. A sample runs a block only at prices that won it all before."""
    won, lengths = decision.routing.won, decision.details[0].float()
    full, own = ((each / unit).round().long() for each in _costs(stack, blocks, lengths))
    places = torch.arange(won.shape[1], device=won.device)
    limits = limits.cummin(1).values * (1 - _LATER * places)
    spent, steps = (own * won).sum(1), full * (places > 0)
    fixed = spent - (steps * won).sum(1)
    return Spending(spent, own.where(won, full).sum(1), fixed, limits, steps)


def _costs(stack: Stack, blocks: list[nn.Module], lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[B, n], each block's FLOPs: in full, and less those of the routed layers in it."""
    one, pair = lengths.new_tensor(stack.flops).T
    full = lengths[:, None] * (one + pair * lengths[:, None])
    shares = [
        _unrouted_share(block, cost / stack.length)
        for block, cost in zip(blocks, usual(stack), strict=True)
    ]
    return full, full * full.new_tensor(shares)


def _unrouted_share(block: nn.Module, flops_a_position: float) -> float:
    if any(isinstance(wrapper, RoutedLayer) for wrapper in wrappers_of(block)):
        return 0
    inside = {module for module in modules_in(block) if isinstance(module, RoutedLayer)}
    routed = sum(sum(layer.usual_costs) for layer in inside - nested_layers(inside))
    return max(1 - routed / (flops_a_position or 1), 0)
