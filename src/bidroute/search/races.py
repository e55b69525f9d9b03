"""Wall-clock time on a machine whose speed drifts: rivals take turns on the same batches."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.batches import Run
from bidroute._utils.clock import Devices, devices_of, now, seconds

# The modules with which a part of a model starts, and the one with which it ends.
Span = tuple[Sequence[str], str]


class Pace(NamedTuple):
    """Seconds for a mean batch."""

    stock: float
    ours: float


def race(
    stock: Run, ours: Run, batches: list[Any], devices: Devices, least: float, fewest: int
) -> Pace:
    """Time at least `fewest` pairs of calls, for at least `least` seconds."""
    times: dict[int, list[tuple[float, float]]] = defaultdict(list)
    deadline = now(devices) + least
    for done, index in enumerate(_scattered(len(batches))):
        if done >= fewest and now(devices) > deadline:
            break
        # Whoever goes second finds the batch in cache.
        order = (stock, ours)[:: -1 if done % 2 else 1]
        first, second = (seconds(run, batches[index], devices) for run in order)
        times[index].append((second, first) if done % 2 else (first, second))
    totals = (
        sum(median(pair[side] for pair in each) for each in times.values()) for side in (0, 1)
    )
    return Pace(*(total / len(times) for total in totals))


def savings(
    models: tuple[nn.Module, nn.Module],
    serve: Callable[[nn.Module, Any], Any],
    batches: list[Any],
    spans: Mapping[str, Span],
    least: float,
) -> dict[str, float]:
    """The share of the first model's whole time that the second saves in each of these parts.

    Parts that differ only by a number in their names, and get the same shapes, share one figure.
    """
    spent: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    shapes: dict[str, set[torch.Size]] = defaultdict(set)
    starts: dict[str, float] = {}
    devices = {device for model in models for device in devices_of(model)}

    def enter(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        shapes[name].update(
            each.shape for each in args[:1] if isinstance(each, Tensor) and not each.is_nested
        )
        starts.setdefault(name, now(devices))

    def leave(side: int, name: str, *_: object) -> None:
        spent[side][name] += now(devices) - starts.pop(name)

    whole = 0.0

    def timed_stock(batch: Any) -> None:
        nonlocal whole
        whole += seconds(partial(serve, models[0]), batch, devices)

    serve(models[1], batches[0])  # It may compile a kernel.
    with ExitStack() as hooks:
        for side, model in enumerate(models):
            for name, (firsts, last) in spans.items():
                for first in map(model.get_submodule, firsts):
                    hooks.enter_context(first.register_forward_pre_hook(partial(enter, name)))
                hook = partial(leave, side, name)
                hooks.enter_context(model.get_submodule(last).register_forward_hook(hook))
        race(timed_stock, partial(serve, models[1]), batches, devices, least, 2)
    alike: dict[object, list[str]] = defaultdict(list)
    for name in spans:
        alike[re.sub(r"\d+", "", name), frozenset(shapes[name])].append(name)
    return {
        name: sum(spent[0][each] - spent[1][each] for each in names) / len(names) / whole
        for names in alike.values()
        for name in names
    }


def spread(batches: list[Any], count: int) -> list[Any]:
    """Up to `count` of them, from the middles of equal stretches, as they may be sorted."""
    count = min(count, len(batches))
    return [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]


def _scattered(length: int) -> Iterator[int]:
    """Every index in turn, without end. The first few lie far apart, as batches may be sorted."""
    golden = (5**0.5 - 1) / 2
    draws = (int((0.5 + step * golden) % 1 * length) for step in range(3 * length))
    return cycle(dict.fromkeys([*draws, *range(length)]))
