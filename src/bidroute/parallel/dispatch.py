"""Takes items to the ranks that hold their winners, and brings the results back.

It knows nothing of what experts compute. A row is one item on its way to one rank. Rank r holds
the r-th of equal runs of experts.

Take E experts on n ranks, with D features in and O out. A feature has b bytes, and a winner's
weight has w. One row's trip there and back takes (D + O) b + (w + 1) E / n bytes forward, and (D +
O) b + w E / n backward. Each forward pass also sends 40 bytes from each rank to each other. With k
winners drawn evenly, an item makes (n − 1) (1 − C(E − E/n, k) / C(E, k)) trips on average, where C
is the binomial coefficient. So a lower budget saves bytes too.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor


class Trip(NamedTuple):
    """Where the rows of one tensor go. `send` and `collect` are each other's backward."""

    sources: Tensor  # [rows], each one's place in the tensor, in the order of the ranks
    length: int  # of the tensor
    sent: list[int]  # how many rows go to each rank
    received: list[int]  # and come from each
    group: dist.ProcessGroup

    def send(self, x: Tensor) -> Tensor:
        """Return the rows that all ranks have for this one."""
        return _exchange(x.index_select(0, self.sources), self.sent, self.received, self.group)

    def collect(self, rows: Tensor) -> Tensor:
        """Take an answer to each row back to where it came from, and add up those that meet."""
        rows = _exchange(rows, self.received, self.sent, self.group)
        precise = torch.promote_types(rows.dtype, torch.float32)
        total = rows.new_zeros(self.length, rows.shape[1], dtype=precise)
        return total.index_add_(0, self.sources, rows.to(precise)).to(rows.dtype)


def dispatch(
    x: Tensor,
    won: Tensor,
    weights: Tensor,
    run: Callable[[Tensor, Tensor, Tensor], Tensor],
    *,
    group: dist.ProcessGroup,
    label: str,
    checksum: Tensor,
) -> Tensor:
    """Sum, for each item, what `run(x, won, weights)` gives on the ranks that hold its winners.

    Args:
        x: [items, features].
        won: [items, experts]. `run` gets only the columns of its rank's experts.
        weights: Like `won`.
        run: This rank's experts.
        group: The ranks that share the experts. All must call.
        label: Says what is being run. All ranks raise unless they give the same.
        checksum: An integer scalar of the router's weights, which must be the same too.
    """
    size = group.size()
    won, weights = (rearrange(t, "n (r e) -> (n r) e", r=size) for t in (won, weights))
    visits = won.any(1).view(len(x), size)
    counts = visits.sum(0)
    received, needs = _agree(counts, (x, weights), group, label, checksum)
    ranks, items = visits.T.nonzero().unbind(1)
    of_items = Trip(items, len(x), counts.tolist(), received, group)
    of_winners = of_items._replace(sources=items * size + ranks, length=len(won))

    # If one rank wants a gradient, every rank has to take part in that exchange.
    x, weights = (
        t.detach().requires_grad_() if need and not t.requires_grad else t
        for t, need in zip((x, weights), needs, strict=True)
    )
    rows = run(
        _travel(x, of_items, outward=True),
        of_winners.send(won.to(torch.uint8)).bool(),
        _travel(weights, of_winners, outward=True),
    )
    return _travel(rows, of_items, outward=False)


def _agree(
    counts: Tensor,
    inputs: tuple[Tensor, ...],
    group: dist.ProcessGroup,
    label: str,
    checksum: Tensor,
) -> tuple[list[int], list[bool]]:
    """Return how many rows each rank will send, and which `inputs` need a gradient on any rank.

    Ranks that are out of step would hang or read each other's bytes wrongly, so all raise here.
    """
    graphed = torch.is_grad_enabled()
    dtypes = " and ".join(str(t.dtype) for t in inputs)
    doing = f"{label} on {dtypes}, {'with' if graphed else 'without'} gradients"
    notes = [zlib.crc32(doing.encode()), *(graphed and t.requires_grad for t in inputs)]
    header = torch.cat([checksum[None], counts.new_tensor(notes)]).expand(len(counts), -1)
    ones = [1] * len(counts)
    answers = _exchange(torch.column_stack([counts, header]), ones, ones, group)
    received, checksums, doings, *needs = answers.T.tolist()
    if len(set(doings)) > 1:
        raise RuntimeError(
            f"Rank {dist.get_rank()} runs {doing}, and another rank runs something else. All ranks "
            "must run the same layers in the same order, under the same autocast and no_grad."
        )
    if len(set(checksums)) > 1:
        raise RuntimeError(
            f"The ranks that share {label} have different routers. Each has its own items, so all "
            "weights but the experts' need DistributedDataParallel or fully_shard over all ranks, "
            "not over one dimension of the mesh. Build or load the same model on every rank."
        )
    return received, [any(need) for need in needs]


def _exchange(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived


def _travel(x: Tensor, trip: Trip, outward: bool) -> Tensor:
    moved: Tensor = _Travel.apply(x, trip, outward)
    return moved


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trip: Trip, outward: bool) -> Tensor:
        # A checkpoint recomputes up to the last saved tensor. This one makes that the same
        # exchange on every rank, whatever each rank's kernel has saved.
        ctx.save_for_backward(trip.sources)
        ctx.rest, ctx.outward = trip[1:], outward
        return trip.send(x) if outward else trip.collect(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("Sharded experts have no second derivative. Leave create_graph out.")
        trip = Trip(*ctx.saved_tensors, *ctx.rest)
        return trip.collect(grad) if ctx.outward else trip.send(grad), None, None
