"""Tells the layers in a stack what the call under way asks of the model around them.

Only that model knows what it reads of the stack's output. A wrapper of its `forward` leaves the
call for the blocks, since its own code lies in between, and transformers and PEFT call `forward`
past any hook.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from bidroute._utils.probes import modules_in
from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import positional_names, unwrap_forward, wrap_forward, wrappers_of


class ModelCall:
    """One call of the model.

    Attributes:
        named: Its arguments, all by name.
        notes: What each layer keeps until the call ends.
    """

    def __init__(self, named: dict[str, Any], config: Any) -> None:
        self.named, self._config = named, config
        self.notes: dict[nn.Module, Any] = {}

    def asks_for(self, switch: str) -> bool:
        """Whether it sets a switch of transformers, or leaves it to a config that does."""
        given = self.named.get(switch)
        return bool(getattr(self._config, switch, False) if given is None else given)


class Reader:
    """Around the `forward` of a model.

    Attributes:
        names: The arguments that the model takes by position.
    """

    def __init__(self, model: nn.Module) -> None:
        self.names, self._config = positional_names(model), getattr(model, "config", None)
        self._calls: PerThread[ModelCall] = PerThread()
        self._users = 0

    @property
    def call(self) -> ModelCall | None:
        """The one that this thread is in."""
        calls = self._calls.values
        return calls[-1] if calls else None

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = ModelCall(dict(zip(self.names, args, strict=False)) | kwargs, self._config)
        return self._calls.during(call, partial(stock, *args, **kwargs))

    @staticmethod
    def enlist(model: nn.Module) -> Reader:
        """The one around `model`, which stays there until each caller has released it."""
        reader = next((each for each in wrappers_of(model) if isinstance(each, Reader)), None)
        if reader is None:
            wrap_forward(model, reader := Reader(model), ExitStack())
        reader._users += 1
        return reader

    def release(self, outer: nn.Module) -> None:
        """Undo `enlist`, for a model that is `outer` or a part of it."""
        self._users -= 1
        if not self._users:
            for module in modules_in(outer):
                unwrap_forward(module, self)


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers."""
    return hasattr(type(module), "base_model_prefix")


def path_to_model(outer: nn.Module, name: str) -> str:
    """The name of the outermost transformers model that holds the module `name`, or else ""."""
    parts = name.split(".")
    above = (".".join(parts[:depth]) for depth in range(len(parts)))
    return next((path for path in above if is_pretrained(outer.get_submodule(path))), "")
