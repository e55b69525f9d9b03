"""Tells a causal stack whether the call under way reads only its last token.

A join lets a token see a little of its future, so no other call may have any. Only the model around
the stack knows what it reads. A wrapper of its `forward` leaves that for the blocks, since its own
code lies in between, and transformers and PEFT call `forward` past any hook.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import (
    asks_for,
    positional_names,
    unwrap_forward,
    wrap_forward,
    wrappers_of,
)

_KEPT = "logits_to_keep"


class Reader:
    """Around the `forward` of the model for which a causal stack was converted."""

    def __init__(self, model: nn.Module) -> None:
        self._names, self._config = positional_names(model), getattr(model, "config", None)
        self._calls: PerThread[bool] = PerThread()
        self._users = 0

    @property
    def reads_last_token(self) -> bool:
        """Whether this thread is in a call that reads no other."""
        calls = self._calls.values
        return bool(calls) and calls[-1]

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        every = asks_for("output_hidden_states", named, self._config)
        kept = named.get(_KEPT) if _KEPT in self._names else 1
        last = isinstance(kept, int) and kept == 1 and not every
        return self._calls.during(last, partial(stock, *args, **kwargs))

    @staticmethod
    def enlist(model: nn.Module) -> Reader:
        """The one around `model`, which stays there until each caller has released it."""
        reader = next((each for each in wrappers_of(model) if isinstance(each, Reader)), None)
        if reader is None:
            wrap_forward(model, reader := Reader(model), ExitStack())
        reader._users += 1
        return reader

    def release(self, model: nn.Module) -> None:
        """Undo `enlist`."""
        self._users -= 1
        if not self._users:
            unwrap_forward(model, self)


def model_around(model: nn.Module, name: str) -> nn.Module:
    """The outermost transformers model that holds the module `name`, or else `model`."""
    path = name.split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    return next((each for each in around if hasattr(type(each), "base_model_prefix")), model)


def before_the_last(real: Tensor) -> Tensor:
    """Of the `real` tokens [B, L], all but each sample's last."""
    return real & (real.cumsum(1) < real.sum(1, True))
