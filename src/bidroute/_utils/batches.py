"""Feeds a user's batches to a model."""

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from bidroute._torch import tree_map_only
from bidroute._utils.rejections import call_theirs
from bidroute._utils.wrappers import arguments_of

type Forward = Callable[[nn.Module, Any], Any]
type Run = Callable[[Any], Any]  # from a batch to an output

# A stream of unknown length may never end, so reading stops here.
_MAX_STREAM = 4096
_LABELS = {"label", "labels"}
# All that says how a loader reads, and not what.
_LOADER_OPTIONS = (
    *("collate_fn", "generator", "multiprocessing_context", "num_workers", "persistent_workers"),
    *("pin_memory", "prefetch_factor", "timeout", "worker_init_fn"),
)


def call(model: nn.Module, batch: Any) -> Any:
    """Call `model` on a tensor, a tuple of positional arguments or a dict of keyword arguments.

    Labels that it has no argument for, as the second of `(x, y)` or by their name, are left out.
    """
    if isinstance(batch, Mapping):
        args, kwargs = (), dict(batch)
    elif isinstance(batch, Tensor | tuple | list):
        args, kwargs = (batch,) if isinstance(batch, Tensor) else tuple(batch), {}
    else:
        raise TypeError(
            f"A batch must be a tensor, a tuple or a dict, got {type(batch).__name__}. For "
            "anything else, pass forward=lambda model, batch: ..."
        )
    if len(args) == 2 or kwargs.keys() & _LABELS:
        args, kwargs = _unlabelled(model, args, kwargs)
    device = next(model.parameters()).device
    learning = torch.is_grad_enabled()  # Autograd cannot save what was made in inference mode.
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.to(device, copy=learning and t.is_inference()), (args, kwargs)
    )
    try:
        return call_theirs(model, *args, **kwargs)
    except Exception as error:
        if len(args) > 1:
            error.add_note(
                f"The batch's {len(args)} parts were passed as positional arguments. If it is "
                "(x, y), pass forward=lambda model, batch: model(batch[0])."
            )
        raise


def as_tree(value: Any) -> Any:
    """`value`, with a dict for a mapping such as a tokenizer's, which torch's trees don't enter."""
    return dict(value) if isinstance(value, Mapping) else value


def _unlabelled(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters = arguments_of(model.forward)
    places = [p for p in parameters.values() if p.kind <= p.VAR_POSITIONAL]
    if len(places) == 1 and places[0].kind != places[0].VAR_POSITIONAL:
        args = args[:1]
    elif args and isinstance(first := args[0], Mapping) and first.keys() <= parameters.keys():
        args, kwargs = (), dict(first)
    # transformers' models take any keyword, but only `labels` has a meaning there.
    open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    unknown = _LABELS - parameters.keys() - ({"labels"} if open_ended else set())
    return args, {name: value for name, value in kwargs.items() if name not in unknown}


class Batches:
    """A user's batches, in any order, so that a sample stands for all of them even if sorted.

    A sequence or a plain `DataLoader` is read where it is needed. Anything else is read once, and
    an even sample of `most` batches is held. Errors call them by `name`.
    """

    def __init__(self, source: Iterable[Any], most: int, name: str = "batches") -> None:
        if isinstance(source, Tensor | Mapping | str) or not hasattr(source, "__iter__"):
            raise TypeError(
                f"{name} must be a list, loader or iterator of {name}, got "
                f"{type(source).__name__}. Put a single one in a list."
            )
        self._loader = None
        self._idle: list[tuple[DataLoader[Any], list[Any]]] = []  # each with its batch sampler
        self._entries: Sequence[Any]  # batches, or for a loader the indices of their samples
        if isinstance(source, Sequence):
            self._entries = source
        elif (
            type(source) is DataLoader
            and isinstance(source.batch_sampler, Sized)
            and isinstance(source.sampler, Sized)
            and not isinstance(source.dataset, IterableDataset)
        ):
            self._loader, self._entries = source, list(source.batch_sampler)
        else:
            self._entries = _thinned(source, most, name)
        if not self._entries:
            raise ValueError(f"{name} is empty. If it is an iterator, was it used up before?")

    def __len__(self) -> int:
        return len(self._entries)

    def sample(self, most: int) -> list[Any]:
        """Up to `most` batches, one from each of as many equal stretches."""
        return list(self._read(_spread(len(self), most)))

    def holding_out(self, count: int, last: bool = False) -> tuple[Batches, list[Any]]:
        """The rest, and a `sample` of so many batches, which if `last` has the last one."""
        held, rest = _spread(len(self), count), copy.copy(self)
        held[-1] = len(self) - 1 if last else held[-1]
        rest._entries = _Except(self._entries, held)
        return rest, list(self._read(held))

    def shuffled(self, steps: int) -> Iterator[Any]:
        """`steps` batches in a random order. None comes again before all have come."""
        order: list[int] = []
        draw = random.Random(0)
        while len(order) < steps:
            order += draw.sample(range(len(self)), min(len(self), steps - len(order)))
        return self._read(order)

    def _read(self, indices: list[int]) -> Iterator[Any]:
        entries = (self._entries[index] for index in indices)
        if self._loader is None:
            return entries
        return self._loaded(self._loader, list(entries))

    def _loaded(self, like: DataLoader[Any], indices: list[Any]) -> Iterator[Any]:
        """Read by a loader `like` the user's. It is kept, since its workers may be persistent."""
        if self._idle:
            loader, wanted = self._idle.pop()
        else:
            options, wanted = {name: getattr(like, name) for name in _LOADER_OPTIONS}, []
            loader = DataLoader(like.dataset, batch_sampler=wanted, **options)
        wanted[:] = indices
        try:
            yield from loader
        finally:
            self._idle.append((loader, wanted))


class _Except(Sequence[Any]):
    """`entries` without some. It reads none before it must, since they may be made on demand."""

    def __init__(self, entries: Sequence[Any], without: list[int]) -> None:
        self._entries, self._kept = entries, sorted({*range(len(entries))} - {*without})

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: Any) -> Any:
        return self._entries[self._kept[index]]


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` indices. Each is random in its stretch: data may be periodic."""
    size, draw = min(count, most), random.Random(0)
    edges = [count * index // size for index in range(size + 1)]
    return [draw.randrange(start, stop) for start, stop in pairwise(edges)]


def _thinned(source: Iterable[Any], most: int, name: str) -> list[Any]:
    """An even sample of up to `most` batches, from one pass that holds at most twice as many."""
    try:
        limit = len(source)  # type: ignore[arg-type]
    except TypeError:
        limit = max(_MAX_STREAM, most)
    kept: list[Any] = []  # one batch of each run of `stride`
    stream, stride, draw = iter(source), 1, random.Random(0)
    for index, batch in enumerate(islice(stream, limit)):
        if index == 2 * most * stride:
            kept = [draw.choice(kept[first : first + 2]) for first in range(0, len(kept), 2)]
            stride *= 2
        if index % stride == 0:
            kept.append(batch)
        elif draw.randrange(index % stride + 1) == 0:
            kept[-1] = batch
    if any(True for _ in islice(stream, 1)):
        warnings.warn(
            f"{name} has no length, so only its first {limit} were read. If it is sorted, shuffle "
            "it, or pass a list or a DataLoader.",
            stacklevel=4,
        )
    return [kept[index] for index in _spread(len(kept), most)] if kept else []
