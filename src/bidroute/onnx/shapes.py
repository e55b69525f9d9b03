"""Finds which sizes of its inputs a model leaves free, by running it on others.

The exporter would call every size free, and drop the model's checks of them. What is known of a
size also makes the graph smaller.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bidroute._utils.rejections import Rejection, call_theirs

Place = tuple[int, int]  # an input, and one of its dimensions


def runs(run: Callable[..., object], inputs: list[Tensor], sizes: dict[Place, int]) -> bool:
    """Whether `run` takes the inputs with these sizes changed."""
    with Rejection() as rejection, warnings.catch_warnings(action="ignore"):
        call_theirs(run, *(t.clone() for t in resized(inputs, sizes)))
    return not rejection


def resized(inputs: list[Tensor], sizes: dict[Place, int]) -> list[Tensor]:
    """Cut the inputs to these sizes, or repeat their first entries, which are seldom padding."""
    inputs = list(inputs)
    for (index, dim), size in sizes.items():
        t = inputs[index]
        picks = torch.arange(size, device=t.device)
        inputs[index] = t.index_select(dim, picks.where(picks < t.shape[dim], 0))
    return inputs


def groups_of(inputs: list[Tensor]) -> list[frozenset[Place]]:
    """Sets of equal sizes, which may have to change together, as those of ids and their mask do."""
    groups: dict[object, set[Place]] = defaultdict(set)
    for index, tensor in enumerate(inputs):
        pixels = tensor.is_floating_point() or tensor.dtype == torch.uint8
        image = tensor.ndim > 3 and pixels  # whose size is kept
        for dim, size in enumerate(tensor.shape[:1] if image else tensor.shape):
            # But a batch may be as large as a length, or either as large as the features.
            features = tensor.is_floating_point() and dim == tensor.ndim - 1
            for kind in ("any", dim, f"features: {features}") if size > 1 else ():
                groups[size, kind].add((index, dim))
    return list(dict.fromkeys(map(frozenset, groups.values())))


def several(run: Callable[..., object], inputs: list[Tensor]) -> list[Tensor]:
    """The inputs, with a lone sample doubled if `run` takes two: code often treats 1 apart."""
    if any(t.ndim and len(t) != 1 for t in inputs):
        return inputs
    doubled = [torch.cat([t, t]) if t.ndim else t for t in inputs]
    return doubled if runs(run, doubled, {}) else inputs


def free_sizes(
    run: Callable[..., object], inputs: list[Tensor], limits: Sequence[int]
) -> dict[Place, float]:
    """The places whose size can shrink without an error from `run`, each with its greatest size.

    That is infinite, unless a length fails just above one of the `limits`.
    """
    takes, trials = partial(runs, run, inputs), groups_of(inputs)
    free = [g for g in trials if takes({(i, d): inputs[i].shape[d] - 1 for i, d in g})]
    greatest = {place: math.inf for group in free for place in group}
    few = {place: 2 for place in greatest if place[1] == 0}  # samples, to keep long runs short
    for group in free:
        for limit in limits if group.isdisjoint(few) else ():
            at, above = (few | dict.fromkeys(group, size) for size in (limit, limit + 1))
            if not takes(above) and takes(at):
                greatest |= dict.fromkeys(group, limit)
                break
    return greatest
