"""The maths of one round: what a token bids, and how a loser joins its carrier.

`x` is [b, n, D] and all else [b, n], in float32. A token's size is how many of the input's tokens
it carries, and 0 for filler. Its sensitivity says how much the model's output depends on it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

from bidroute.routes.tokens.bidder import TokenBidder
from bidroute.routes.tokens.groups import Group, at_hand
from bidroute.routes.tokens.novelty import Novelty

# Tokens at even places bid, and may join one at an odd place. The first always stays.
BIDDERS, PARTNERS = slice(2, None, 2), slice(1, None, 2)
MAX_LOG = 15  # of a sensitivity
_TINY = 1e-20
_STRIP = 256  # So many bidders look for partners at a time, which keeps the memory linear.


class Spacing(NamedTuple):
    """What a token's place in its sample means for its bid."""

    reach: int = 0  # how far its partner may be, among the tokens that are left; 0 for any
    first: int = 0  # So many of the first tokens stay,
    last: bool = False  # and so does the last, if that is the one that is read.
    recency: float = 0  # Sensitivity goes with this power of the distance from the end.
    apart: float = 0  # Equal tokens at two places differ by this share of their squared lengths.

    def pinned(self, sizes: Tensor) -> Tensor | None:
        """[b, n], the tokens that neither join nor are joined, besides the very first."""
        if self.first < 2 and not self.last:
            return None
        places = torch.arange(sizes.shape[1], device=sizes.device)
        return (places < self.first) | (places >= (sizes > 0).sum(1, True) - int(self.last))

    def weighted(self, bids: Tensor, sizes: Tensor) -> Tensor:
        """The `bids` of the `BIDDERS`, by their recency."""
        if not self.recency:
            return bids
        to_the_end = sizes.sum(1, True) - sizes.cumsum(1) + 1
        return bids * to_the_end[:, BIDDERS].pow(self.recency)


class Rules(NamedTuple):
    """A `TokenAuction`'s attributes of these names."""

    bidder: TokenBidder
    log_level: Tensor
    powers: Tensor
    novelty: Novelty
    spacing: Spacing = Spacing()


class Round:
    """One round for a group, whose tokens are `x`.

    Attributes:
        sensitivities: Every token's, up to a factor for each sample.
        bids: Those of the `BIDDERS`.
        partners: The place of the token that each of them would join.
    """

    def __init__(self, rules: Rules, group: Group, x: Tensor) -> None:
        self.rules, self.group, self.x = rules, group, x
        with torch.no_grad():
            self.sensitivities, bids, self.partners = self.bid()
            self.bids = rules.spacing.weighted(bids, group.sizes)

    def bid(self) -> tuple[Tensor, Tensor, Tensor]:
        (bidder, log_level, *_), x, sizes = self.rules, self.x.detach(), self.group.sizes
        logs = bidder(x, _shares(sizes), self.rules.spacing.last)
        sensitivities = logs.clamp_(-MAX_LOG, MAX_LOG).exp_()
        harm, partners = least_harm(x, sizes, sensitivities, self.group.ragged, self.rules.spacing)
        # Harm counts against the sample's mean sensitivity, without that of the first token.
        mean = (_shares(sizes[..., 1:]) * sensitivities[..., 1:]).sum(1, True)
        # In this order, since OpenVINO 2026 would invert a constant that is divided by `mean`.
        return sensitivities, harm.mul_(log_level.float().exp()).div_(mean), partners

    def join(self, stays: Tensor, width: int | None = None) -> tuple[Group, Tensor] | None:
        """The group and its tokens once the losers have joined, or None if there are none.

        With `width`, no sample keeps more tokens than that, and nothing is read back to check.
        """
        group, x = self.group, self.x
        if width is None and at_hand(x) and stays.all():
            return None
        own = torch.arange(x.shape[1], device=x.device).expand_as(group.sizes)
        bidders = own[..., BIDDERS]
        carriers = own.scatter(1, bidders, bidders.where(stays, self.partners))
        keep, sizes = carriers == own, group.sizes
        if group.ragged:
            keep, sizes = keep & (sizes > 0), sizes.clamp(min=1)
        kept, slots = group.keeping(keep, carriers, width)
        sensitivity_power, size_power, restoring, _ = self.rules.powers.float().unbind()
        weights = self.sensitivities.pow(sensitivity_power) * sizes.pow(size_power)
        weights = weights * (group.sizes > 0) if group.ragged else weights
        leaders = keep if is_exporting() and width is None else None
        return kept, join(x, weights, slots, kept.sizes.shape[1], restoring, leaders)

    @property
    def flops(self) -> Tensor:
        """[b], of the bids."""
        (by_token, by_sample), tokens = self.rules.bidder.flops, self.group.totals
        partners, reach = tokens // 2, self.rules.spacing.reach
        pairs = (partners.clamp(max=reach + 1) if reach else partners) * ((tokens - 1) // 2)
        return by_sample + by_token * tokens + 2 * self.x.shape[2] * pairs


def least_harm(
    x: Tensor, sizes: Tensor, sensitivities: Tensor, ragged: bool, spacing: Spacing
) -> tuple[Tensor, Tensor]:
    """For each of the `BIDDERS`, the least harm that joining does, and the place of that partner.

    Joining t and j does ‖x_t − x_j‖² × (u_t + u_j) ÷ (1/s_t + 1/s_j), for sensitivities u, sizes s.
    """
    squares, places = (
        _length(x).square() * (1 + spacing.apart),
        torch.arange(x.shape[1], device=x.device),
    )
    reach = spacing.reach
    if (pinned := spacing.pinned(sizes)) is not None:
        squares = squares.masked_fill(pinned, torch.inf)
    if ragged:  # Filler too is infinitely far from everything.
        squares, sizes = squares.where(sizes > 0, torch.inf), sizes.clamp(min=1)

    def among(bidders: slice, partners: slice) -> tuple[Tensor, Tensor]:
        def pairwise_sum(values: Tensor) -> Tensor:
            return values[..., bidders].unsqueeze(2) + values[..., partners].unsqueeze(1)

        harm = pairwise_sum(squares).baddbmm(x[:, bidders], x[:, partners].mT, alpha=-2)
        harm = harm.mul_(pairwise_sum(sensitivities)).div_(pairwise_sum(1 / sizes))
        if reach:
            near = (places[bidders].unsqueeze(1) - places[partners]).abs() <= reach
            harm = harm.where(near, torch.inf)
        least, best = harm.min(-1)
        return least, 2 * best + partners.start

    if torch.compiler.is_compiling() or x.shape[1] <= 2 * _STRIP:  # A graph has no loops.
        return among(BIDDERS, PARTNERS)
    strips = []
    for start in range(2, x.shape[1], 2 * _STRIP):
        stop = start + 2 * _STRIP
        near = slice(max(start - reach, 1) | 1, stop + reach, 2) if reach else PARTNERS
        strips.append(among(slice(start, stop, 2), near))
    least, partners = (torch.cat(each, 1) for each in zip(*strips, strict=True))
    return least, partners


def join(
    x: Tensor,
    weights: Tensor,
    slots: Tensor,
    width: int,
    restoring: Tensor,
    leaders: Tensor | None = None,
) -> Tensor:
    """[b, width, D]: for each slot, the weighted mean of the tokens that go there.

    A mean is shorter than its members. `restoring` is the power to which that is made up for.
    `leaders` marks one token of each slot, for a graph in which sizes may depend on the data.
    """

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(x.shape[0], width).scatter_add(1, slots, values)

    shares = weights / total(weights).clamp(min=_TINY).gather(1, slots)
    samples = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    tokens, index, parts = (
        x.flatten(0, 1),
        (slots + samples * width).flatten(),
        shares.flatten().unsqueeze(1),
    )
    if leaders is None:
        means, joining = x.new_zeros(x.shape[0] * width, x.shape[2]), tokens * parts
    else:
        # ONNX Runtime scatters an element at a time, so the leaders are looked up instead.
        rows = torch.arange(tokens.shape[0], device=x.device).view_as(slots)
        means = F.embedding(total(rows * leaders), tokens) * total(shares * leaders).unsqueeze(2)
        others = (~leaders & (shares != 0)).flatten().nonzero().squeeze(1)
        means, index = means.flatten(0, 1), index.gather(0, others)
        joining = F.embedding(others, tokens) * F.embedding(others, parts)
    means = _added(means, index, joining).view(x.shape[0], width, x.shape[2])
    # Clamped, since the ONNX exporter takes the addition of so little for that of nothing.
    shrinkage = total(shares * _length(x)).clamp(min=_TINY) / _length(means).clamp(min=_TINY)
    return means * shrinkage.pow(restoring).unsqueeze(2)


def _added(totals: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """`totals`, with each of the `rows` added to the one at its `index`."""
    if not is_exporting():
        return totals.index_add_(0, index, rows)
    # `index_add` would become ScatterND, whose threads race in ONNX Runtime if an index repeats.
    return totals.scatter_add(0, index.unsqueeze(1).expand_as(rows), rows)


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1)  # type: ignore[no-any-return]


def _shares(sizes: Tensor) -> Tensor:
    return sizes / sizes.sum(1, True).clamp(min=1)
