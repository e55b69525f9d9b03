"""Chooses which weights to keep, from their initial values i and their final values f."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute.supermask.masks import initial_weight, maskable, masks

# Each scores (i, f, k), where the k highest scores will be kept.
CRITERIA: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "large_final": lambda i, f, k: f.abs(),
    "small_final": lambda i, f, k: -f.abs(),
    "large_init": lambda i, f, k: i.abs(),
    "small_init": lambda i, f, k: -i.abs(),
    "large_init_large_final": lambda i, f, k: _aligned(i, f, len(i) + 1 - k).minimum(i.abs()),
    "small_init_small_final": lambda i, f, k: -_aligned(i, f, k).maximum(i.abs()),
    "magnitude_increase": lambda i, f, k: f.abs() - i.abs(),
    "movement": lambda i, f, k: (f - i).abs(),
    "random": lambda i, f, k: torch.zeros_like(i),
    "large_final_same_sign": lambda i, f, k: (i.sign() * f).relu(),
}


def select(
    model: nn.Module,
    initial: Mapping[str, Tensor],
    keep: float,
    criterion: str | Callable[[Tensor, Tensor], Tensor] = "large_final",
    *,
    scope: str = "layer",
    layers: Iterable[str] | None = None,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Return masks of the weights with the highest scores. Weights already pruned stay so.

    Args:
        model: The trained model, which gives f.
        initial: Its `state_dict` before training, which gives i.
        keep: The share of all weights to keep, from 0 to 1.
        criterion: A name in `CRITERIA`, or your own `score(i, f)` of flat tensors.
        scope: `"layer"` keeps that share of each layer, `"global"` of all together.
        layers: What to mask: a layer's name for its `weight`, or another matrix's own name. By
            default, the matrices of all linear, convolutional, attention and recurrent layers.
        seed: Breaks ties.

    Examples:
        >>> import copy
        >>> model = nn.Linear(4, 1)
        >>> initial = copy.deepcopy(model.state_dict())
        >>> model.weight.data = torch.tensor([[0.1, -3.0, 0.2, 2.0]])
        >>> select(model, initial, keep=0.5)
        {'': tensor([[False,  True, False,  True]])}
    """
    share = checks.number("keep", keep, 0, 1)
    checks.choice("scope", scope, ("layer", "global"))
    if not callable(criterion):
        checks.choice("criterion", criterion, CRITERIA)
    weights = maskable(model, layers)
    finals = {name: weight.value for name, weight in weights.items()}
    before, generator, chosen = masks(model), torch.Generator().manual_seed(seed), {}
    for names in [[name] for name in finals] if scope == "layer" else [list(finals)]:
        i = _joined(initial_weight(initial, weights[name].key, finals[name]) for name in names)
        f = _joined(finals[name] for name in names)
        alive = _joined(before.get(name, torch.ones_like(finals[name])) for name in names)
        alive = alive.nonzero().squeeze(1)
        count, kept = min(round(share * len(f)), len(alive)), torch.zeros_like(f, dtype=torch.bool)
        if count:
            pair = i[alive], f[alive]
            scores = criterion(*pair) if callable(criterion) else CRITERIA[criterion](*pair, count)
            if scores.shape != alive.shape or scores.isnan().any():
                raise ValueError(
                    f"The criterion must give {names} one score a weight and no NaN: shape "
                    f"{list(alive.shape)}, got {list(scores.shape)} with {scores.isnan().sum()} NaN"
                )
            kept[alive] = _highest(scores, count, generator)
        for name, part in zip(names, kept.split([finals[n].numel() for n in names]), strict=True):
            chosen[name] = part.view(finals[name].shape).to(finals[name].device, copy=True)
    return chosen


def _highest(scores: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Mark the `count` highest scores, with ties at the cut broken at random."""
    scores = scores if scores.is_floating_point() else scores.double()
    cut = scores.kthvalue(len(scores) + 1 - count).values
    marked, ties = scores > cut, (scores == cut).nonzero().squeeze(1)
    lucky = torch.randperm(len(ties), generator=generator, device="cpu")[: count - marked.sum()]
    return marked.index_fill_(0, ties[lucky], True)


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().cpu().float() for tensor in tensors])


def _aligned(i: Tensor, f: Tensor, rank: int) -> Tensor:
    """|f|, scaled so that its `rank`-th smallest value is that of |i|."""
    return f.abs() * (
        i.abs().kthvalue(rank).values / f.abs().kthvalue(rank).values.clamp(min=1e-20)
    )
