"""Feeds a user's batches to a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, cycle, islice
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Forward: TypeAlias = Callable[[nn.Module, Any], Any]


def call(model: nn.Module, batch: Any) -> Any:
    """Call `model` on a tensor, a tuple of positional arguments or a dict of keyword arguments."""
    if isinstance(batch, Mapping):
        args, kwargs = (), dict(batch)
    elif isinstance(batch, Tensor | tuple | list):
        args, kwargs = (batch,) if isinstance(batch, Tensor) else tuple(batch), {}
    else:
        raise TypeError(
            f"A batch must be a tensor, a tuple or a dict, got {type(batch).__name__}. For "
            "anything else, pass forward=lambda model, batch: ..."
        )
    device = next(model.parameters()).device
    args, kwargs = tree_map_only(Tensor, lambda t: t.to(device), (args, kwargs))
    try:
        return model(*args, **kwargs)
    except TypeError as error:
        if len(args) < 2:
            raise
        raise TypeError(
            f"{error}\nThe batch's {len(args)} parts were passed as positional arguments. If it "
            "is (x, y), pass forward=lambda model, batch: model(batch[0])."
        ) from error


def take(batches: Iterable[Any], most: int) -> list[Any]:
    """The first `most` batches, or all if there are fewer. There must be one."""
    return list(islice(_once(batches), most))


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield `batches` over and over. A loader starts anew; a one-shot iterator is remembered."""
    if isinstance(batches, _Endless):
        return batches
    if isinstance(batches, Iterator):
        return _Endless(cycle(_once(batches)))
    return _Endless(batch for _ in count() for batch in _once(batches))


class _Endless(Iterator[Any]):
    """An iterator that needs no remembering."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)


def _once(batches: Iterable[Any]) -> Iterator[Any]:
    if isinstance(batches, Tensor | Mapping | str) or not hasattr(batches, "__iter__"):
        raise TypeError(
            f"batches must be a list, loader or iterator of batches, got {type(batches).__name__}. "
            "Put a single batch in a list."
        )
    empty = True
    for batch in batches:
        empty = False
        yield batch
    if empty:
        raise ValueError("batches is empty. If it is an iterator, was it used up before?")
