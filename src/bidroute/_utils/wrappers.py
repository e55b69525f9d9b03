"""Wraps one module's `forward`. Unlike a hook, that also sees callers who call it directly."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, around: Callable[..., Any], undo: ExitStack) -> None:
    """Have `module.forward(...)` call `around(forward, ...)`, under its own signature."""
    # A partial of a plain function, which pickle, deepcopy and torch.export can all take apart.
    wrapper = partial(_through, around, module.forward)
    module.forward = update_wrapper(wrapper, module.forward, ["__name__", "__doc__"], [])
    undo.callback(unwrap_forward, module, around)


def wrapper_of(module: nn.Module) -> Any:
    """The last `around` that `module` was given, unless someone has wrapped it since."""
    forward = vars(module).get("forward")
    return forward.args[0] if isinstance(forward, partial) and forward.func is _through else None


def unwrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Undo `wrap_forward`. Under another's wrapper, such as accelerate's, ours has to stay."""
    if wrapper_of(module) is around:
        inner = vars(module).pop("forward").args[1]
        if inner != module.forward:
            module.forward = inner


def arguments_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """What `function` takes. Its annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def positional_names(module: nn.Module) -> list[str]:
    """The names of the arguments that `module.forward` takes by position."""
    parameters = arguments_of(module.forward)
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `module`, all by name."""
    return dict(zip(positional_names(module), args, strict=False)) | kwargs


def _through(around: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(*args, **kwargs)
