"""How many rounds a block's auction has, and who stays in each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.core.auction import Terms
from bidroute.kernels import cpu
from bidroute.routers import Auction
from bidroute.routes.tokens.groups import Group, at_hand
from bidroute.routes.tokens.joins import BIDDERS, Round, Rules

# A round removes at most half of the tokens, so long sequences get more than one.
ROUND_TOKENS = (3, 512, 1024)  # A sample takes part in a round if it came with more than this.
# With fixed counts, a round removes at most this share, so that the bids still have a choice.
_MOST_LOST = 0.45
_SHARE_UNIT = 1024  # Shares are whole multiples of its inverse, so the host and the device agree.


class Outcome(NamedTuple):
    """What the rounds did to one group."""

    group: Group
    x: Tensor
    bids: list[tuple[Tensor, Tensor]]  # each round's, and the places of their tokens
    flops: list[Tensor]  # [b], each round's


def hold(
    rules: Rules, auction: Auction, price: Tensor | float, group: Group, x: Tensor, reported: bool
) -> Outcome:
    """Hold the rounds for one group, whose tokens are `x`. Bids that beat the price stay."""
    outcome, entry = Outcome(group, x, [], []), group
    if isinstance(price, Tensor) and price.ndim:
        price = price[group.samples]
    elif not reported and (at_hand(x) or not isinstance(price, Tensor)) and not price:
        return outcome
    factors = rules.novelty.factors(x.detach().float(), group.sizes)
    for fewest in ROUND_TOKENS:
        group = outcome.group
        if not entry.may_exceed(fewest) or not group.may_exceed(ROUND_TOKENS[0]):
            break
        this = _round(rules, group, outcome.x)
        # The group holds a round if any sample needs it. The others' tokens all stay.
        bids, active = this.bids * factors, None
        if entry.may_fall_to(fewest) or group.may_fall_to(ROUND_TOKENS[0]):
            active = entry.totals > fewest
            active = active if group is entry else active & (group.totals > ROUND_TOKENS[0])
            bids = bids.where(active.unsqueeze(1), torch.inf)
        if reported:
            outcome.bids.append((bids, group.flat_places[:, BIDDERS]))
            flops = this.flops + (rules.novelty.flops(entry.totals) if group is entry else 0)
            outcome.flops.append(flops * (1 if active is None else active))
        joined = this.join(auction(bids, Terms(price, None)))
        if joined is None:
            break
        outcome = outcome._replace(group=joined[0], x=joined[1])
    return outcome


def hold_fixed(rules: Rules, kept: float, group: Group, x: Tensor, reported: bool) -> Outcome:
    """`hold`, where each sample keeps about this share of its tokens: those with the best bids.

    Every shape then follows from that of `x`.
    """
    rounds = math.ceil(math.log(kept) / math.log(1 - _MOST_LOST))
    lost = round(_SHARE_UNIT * (1 - kept ** (1 / max(rounds, 1))))
    outcome = Outcome(group, x, [], [])
    staying = max(rules.spacing.first - 1, 0) + rules.spacing.last
    for _ in range(rounds):
        group, width = outcome.group, outcome.x.shape[1]
        # Rounded to the nearest, but no more than there are bidders.
        most = min((width * lost + _SHARE_UNIT // 2) // _SHARE_UNIT, (width - 1 - staying) // 2)
        if most < 1:
            break
        this, totals = _round(rules, group, outcome.x), group.totals
        losers = (totals * lost + _SHARE_UNIT // 2) // _SHARE_UNIT
        losers = losers.minimum((totals - 1 - staying) // 2).clamp(min=0)
        if reported:
            outcome.bids.append((this.bids, group.flat_places[:, BIDDERS]))
            outcome.flops.append(this.flops)
        # Filler ranks last, even behind a NaN.
        bids = this.bids.nan_to_num(nan=0, posinf=torch.inf).where(
            group.sizes[:, BIDDERS] > 0, torch.inf
        )
        # ONNX's sort is always stable, and its exporter has no rule for asking.
        order = bids.argsort() if torch.onnx.is_in_onnx_export() else bids.argsort(stable=True)
        ranks = order.argsort()
        joined = this.join(ranks >= losers[:, None], width - most)
        assert joined is not None
        outcome = outcome._replace(group=joined[0], x=joined[1])
    return outcome


def _round(rules: Rules, group: Group, x: Tensor) -> Round:
    if cpu.can_read(x, rules.powers, rules.bidder.readout):
        from bidroute.routes.tokens.fused import FusedRound

        return FusedRound(rules, group, x.float())
    return Round(rules, group, x.float())
