"""Changes one module of a model, in a way that can be undone.

A wrapper around `forward`, unlike a hook, also sees callers who call that directly.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from bidroute._utils.optimizers import retire


def wrap_forward(module: nn.Module, around: Callable[..., Any], undo: ExitStack) -> None:
    """Have `module.forward(...)` call `around(forward, ...)`, under its own signature.

    It goes outside the earlier wrappers, unless the first of those says that it is `outermost`.
    """
    others = wrappers_of(module)
    if others and _is_outermost(others[0]) and not _is_outermost(around):
        rewrap_forward(module, [others[0], around, *others[1:]])
        undo.callback(unwrap_forward, module, around)
        return
    # A partial of a plain function, which pickle, deepcopy and torch.export can all take apart.
    wrapper = partial(_through, around, module.forward)
    module.forward = update_wrapper(wrapper, module.forward, ["__name__", "__doc__"], [])
    undo.callback(unwrap_forward, module, around)


def wrappers_of(module: nn.Module) -> list[Any]:
    """The `around`s of `module`, the outermost first, as far as no one else has wrapped them."""
    found, forward = [], vars(module).get("forward")
    while isinstance(forward, partial) and forward.func is _through:
        around, forward = forward.args
        found.append(around)
    return found


def is_patched(module: nn.Module) -> bool:
    """Whether someone else has given `module` a `forward` of its own."""
    forward = vars(module).get("forward")
    while isinstance(forward, partial) and forward.func is _through:
        forward = forward.args[1]
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def unwrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Undo `wrap_forward`. Under another's wrapper, such as accelerate's, ours has to stay."""
    if around in (wrappers := wrappers_of(module)):
        rewrap_forward(module, [other for other in wrappers if other != around])


def rewrap_forward(module: nn.Module, wrappers: list[Any]) -> None:
    """Put these `around`s, the outermost first, in the place of `wrappers_of(module)`."""
    for _ in wrappers_of(module):
        inner = vars(module).pop("forward").args[1]
        if inner != module.forward:
            module.forward = inner
    for around in reversed(wrappers):
        wrap_forward(module, around, ExitStack())


def replace(model: nn.Module, name: str, module: nn.Module, undo: ExitStack) -> None:
    """Put `module` at `name`, in the mode of the one that it replaces."""
    (parent, _, child), old = name.rpartition("."), model.get_submodule(name)
    retire(old.parameters(), undo)
    assign(model.get_submodule(parent), child, module.train(old.training), undo)


def assign(owner: object, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute until `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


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


def parts_of(value: Any) -> list[Any]:
    """The entries of an argument that is a tuple or a list, or else itself."""
    return list(value) if isinstance(value, tuple | list) else [value]


def _is_outermost(around: object) -> bool:
    return getattr(type(around), "outermost", False)


def _through(around: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(*args, **kwargs)
