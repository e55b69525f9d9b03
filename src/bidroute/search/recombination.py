"""New samples from given ones, for a model that may know the given ones by heart."""

from typing import Any

import torch
from torch import Tensor

from bidroute._torch import keystr, tree_leaves_with_path, tree_map, tree_map_only
from bidroute._utils.batches import as_tree

# DistilBERT's training sentences then have as many close calls as new sentences do.
_SHARE = 0.2


def recombined(batches: list[Any], mask: str | None) -> list[Any]:
    """The batches, where a stretch of each sample's first input comes from another sample."""
    generator = torch.Generator().manual_seed(0)
    trees = [tree_map(as_tree, batch) for batch in batches]
    inputs = [(tree, found) for tree in trees if (found := _first_input(tree, mask))]
    made = []
    for index, (tree, (x, real)) in enumerate(inputs):
        spliced = _spliced(x, real, *inputs[index - 1][1], generator)
        made.append(tree_map_only(Tensor, lambda t: spliced if t is x else t, tree))  # noqa: B023
    return made


def _first_input(tree: Any, mask: str | None) -> tuple[Tensor, Tensor | None] | None:
    """The first tensor with several values a sample, and the mask that belongs to it."""
    leaves = tree_leaves_with_path(tree)
    tensors = {keystr(path): t for path, t in leaves if isinstance(t, Tensor) and t.ndim > 1}
    x = next((t for name, t in tensors.items() if "mask" not in name), None)
    if x is None:
        return None
    masks = (t for name, t in tensors.items() if name.endswith(f"[{mask!r}]"))
    return x, next((t != 0 for t in masks if t.shape == x.shape[:2]), None)


def _spliced(
    x: Tensor,
    real: Tensor | None,
    donors: Tensor,
    donors_real: Tensor | None,
    generator: torch.Generator,
) -> Tensor:
    """Stretches lie along the tokens, or else the longest side. Every value keeps its place."""
    dim = 1 if real is not None else max(range(1, x.ndim), key=x.size)
    out = x.clone()
    for index, sample in enumerate(out.movedim(dim, 1)):
        row = (index + 1) % len(donors)
        donor = donors.movedim(dim, 1)[row]
        if donor.shape[1:] != sample.shape[1:]:
            continue
        places = torch.arange(min(len(sample), len(donor)), device=x.device)
        for mask, at in (real, index), (donors_real, row):
            places = places if mask is None else places[mask[at, places]]
        if x.ndim == 2 and not x.is_floating_point():  # Separators stay where they are.
            own = sample if real is None else sample[real[index]]
            ends = torch.cat([own[:1], own[-1:]])
            places = places[~(torch.isin(sample[places], ends) | torch.isin(donor[places], ends))]
        length = len(sample) if real is None else int(real[index].sum())
        count = min(max(round(_SHARE * length), 1), len(places))
        start = int(torch.randint(len(places) - count + 1, (), generator=generator, device="cpu"))
        sample[places[start : start + count]] = donor[places[start : start + count]]
    return out
