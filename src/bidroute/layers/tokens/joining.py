"""The maths of one round: what a token bids, and how a loser joins its carrier.

`x` is [b, n, D] and all else [b, n], in float32. A token's size is how many of the input's tokens
it carries, and 0 for filler. Its sensitivity says how much the model's output depends on it.
"""

import torch
from torch import Tensor

# Tokens at even places bid, and may join one at an odd place. The first always stays.
BIDDERS, PARTNERS = slice(2, None, 2), slice(1, None, 2)
_TINY = 1e-20


def least_harm(
    x: Tensor, sizes: Tensor, sensitivities: Tensor, ragged: bool
) -> tuple[Tensor, Tensor]:
    """For each of the `BIDDERS`, the least harm that joining does, and the place of that partner.

    Joining t and j does ‖x_t − x_j‖² × (u_t + u_j) ÷ (1/s_t + 1/s_j), for sensitivities u, sizes s.
    """

    def pairwise_sum(values: Tensor) -> Tensor:
        return values[:, BIDDERS, None] + values[:, None, PARTNERS]

    squares = torch.linalg.vector_norm(x, dim=-1).square()
    if ragged:  # Filler is infinitely far from everything.
        squares, sizes = squares.where(sizes > 0, torch.inf), sizes.clamp(min=1)
    harm = pairwise_sum(squares).baddbmm(x[:, BIDDERS], x[:, PARTNERS].mT, alpha=-2)
    least, partners = harm.mul_(pairwise_sum(sensitivities)).div_(pairwise_sum(1 / sizes)).min(-1)
    return least, 2 * partners + 1


def join(x: Tensor, weights: Tensor, slots: Tensor, width: int, restoring: Tensor) -> Tensor:
    """[b, width, D]: for each slot, the weighted mean of the tokens that go there.

    A mean is shorter than its members. `restoring` is the power to which that is made up for.
    """
    if x.shape[0] > 1:
        slots = slots.add(torch.arange(x.shape[0], device=x.device)[:, None] * width)
    index, tokens, weights = slots.flatten(), x.flatten(0, 1), weights.flatten()

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(x.shape[0] * width, *values.shape[1:]).index_add_(0, index, values)

    def length(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=-1)  # type: ignore[no-any-return]

    shares = weights / total(weights).clamp(min=_TINY).index_select(0, index)
    means = total(tokens * shares[:, None])
    shrinkage = (total(shares * length(tokens)) + _TINY) / (length(means) + _TINY)
    return (means * shrinkage.pow(restoring)[:, None]).view(x.shape[0], width, x.shape[2])
