"""Groups hidden units into experts, so that an item's energy lies in few of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ROUNDS = 8
_SINKHORN_STEPS = 30


def group(energy: Tensor, size: int, compute: float) -> Tensor:
    """Order the units so that each run of `size` is an expert, given `energy` [items, units].

    It starts from the units in order of energy. Each round lets the items run the experts that
    hold the most of it, under `compute`, and then moves each unit to the expert where the least of
    its energy is skipped. That beats clustering by correlation, which ignores what a unit is worth.
    """
    count = energy.shape[1] // size
    owners = energy.sum(0).argsort(descending=True, stable=True).argsort() // size
    skipped = _skipped(energy, owners, count, compute)
    for _ in range(_ROUNDS if count > 1 else 0):
        losses = energy.T @ skipped
        moved = assign(losses, size)
        if not losses.gather(1, moved[:, None]).sum() < losses.gather(1, owners[:, None]).sum():
            break
        owners, skipped = moved, _skipped(energy, moved, count, compute)
    return owners.argsort(stable=True)


def assign(losses: Tensor, size: int) -> Tensor:
    """Give each expert `size` units, at a low sum of `losses` [units, experts]."""
    count = losses.shape[1]
    regrets = losses - losses.amin(1, keepdim=True)
    scores = -regrets / (0.03 * regrets.mean()).clamp(min=1e-30)
    for _ in range(_SINKHORN_STEPS):  # Make crowded experts dearer.
        scores -= (scores.softmax(1).sum(0) / size).clamp(min=1e-6).log()
    owners = torch.full((len(losses),), -1, device=losses.device)
    room = owners.new_full((count,), size)
    while len(waiting := (owners < 0).nonzero().squeeze(1)):
        # Units queue for their best expert with room. Those with the most to lose go first.
        best = scores[waiting].masked_fill(room == 0, -torch.inf).topk(2)
        queue = best.values.diff().squeeze(1).argsort(stable=True)
        wanted = best.indices[queue, 0]
        admitted = (
            F.one_hot(wanted, count).cumsum(0).gather(1, wanted[:, None])[:, 0] <= room[wanted]
        )
        owners[waiting[queue[admitted]]] = wanted[admitted]
        room -= wanted[admitted].bincount(minlength=count)
    return owners


def _skipped(energy: Tensor, owners: Tensor, count: int, compute: float) -> Tensor:
    """[items, experts], 1 where an expert holds too little energy to run."""
    held = energy @ F.one_hot(owners, count).to(energy)
    lowest = held.flatten().argsort(stable=True)[: round((1 - compute) * held.numel())]
    return held.new_zeros(held.numel()).index_fill_(0, lowest, 1).view_as(held)
