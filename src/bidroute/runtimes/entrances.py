"""How calls reach a runtime.

Two kinds of wrapper go around `forward`, since no hook can take a call over. An `Entrance` decides
whether a call from outside is served. A `Shortcut` hands one module's call to the runtime that the
entrance has left for this thread, since the model's own code lies between the two.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_compiling

from bidroute._torch import in_dispatch_mode
from bidroute._utils.passes import in_own_precision
from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import rewrap_forward, wrappers_of
from bidroute.core.layer import RoutedLayer
from bidroute.routes.route import AddedLayer
from bidroute.runtimes.runtime import Runtime, Stock

if TYPE_CHECKING:
    from bidroute.runtimes.served import Served

SERVING: PerThread[tuple[Served, Runtime | None]] = PerThread()


class Entrance:
    """Around the model, and each part of it that may be called alone, as an encoder is."""

    def __init__(self, served: Served, scope: nn.Module, module: nn.Module) -> None:
        self.served, self.scope, self.module = served, scope, module

    def __call__(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or ((calls := SERVING.values) and calls[-1][0] is self.served):
            return stock(*args, **kwargs)
        runtime = self.served.serving(self.scope)
        if runtime is None:
            return SERVING.during((self.served, None), partial(stock, *args, **kwargs))
        return SERVING.during(
            (self.served, runtime), runtime.enter, self.module, stock, args, kwargs
        )


class Shortcut:
    """Around each of a runtime's places."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (calls := SERVING.values):
            return stock(*args, **kwargs)
        served, runtime = calls[-1]
        learning = torch.is_grad_enabled() and not served.derived.fitting
        if runtime is None or learning or in_dispatch_mode() or in_own_precision():
            return stock(*args, **kwargs)
        return runtime.run(self.module, stock, args, kwargs)


def entrances_of(scope: nn.Module) -> list[nn.Module]:
    """`scope`, and the modules on the way from it to each list of blocks."""

    def above_lists(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList | RoutedLayer):
            return []
        inner = [each for child in module.children() for each in above_lists(child)]
        listed = any(isinstance(child, nn.ModuleList) for child in module.children())
        return [module, *inner] if inner or listed else []

    return list(dict.fromkeys([scope, *above_lists(scope)]))


def rewrap(scope: nn.Module, added: dict[nn.Module, list[Any]]) -> None:
    """Put these wrappers in the place of any runtime's, inside those of the routes."""
    for name, module in list(scope.named_modules()):
        before = wrappers_of(module)
        if module not in added and not any(isinstance(w, Entrance | Shortcut) for w in before):
            continue
        # A layer around its host's `forward` may have kept that, so it has to look again.
        layers = {f"{name}.{n}".lstrip("."): m for n, m in module.named_children() if m in before}
        for path, layer in layers.items():
            assert isinstance(layer, AddedLayer)
            layer.detach(scope, path)
        others = [w for w in wrappers_of(module) if not isinstance(w, Entrance | Shortcut)]
        own = added.get(module, [])
        outer = [w for w in own if isinstance(w, Entrance)]
        rewrap_forward(module, [*outer, *others, *own[len(outer) :]])
        for path, layer in layers.items():
            layer.attach(scope, path)
