"""Stand-ins for a model's modules, on which a runtime can find out what those compute."""

import contextvars
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bidroute._torch import parameters_of, tree_leaves
from bidroute._utils.passes import own_precision
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute.routes.route import Addition
from bidroute.runtimes.block_trace import ATTENTION


class Twins(dict[nn.Module, Any]):
    """For each module, a shallow copy with no wrappers and with float32 weights.

    A copy's children are the other copies, or what stands `instead` of them.
    """

    def __init__(self, modules: Iterable[nn.Module], instead: Mapping[nn.Module, Any]) -> None:
        super().__init__((module, copy.copy(module)) for module in modules)
        for module, twin in self.items():
            own = vars(twin)  # What it holds hides the tables that the copy shares.
            own.pop("forward", None)
            own |= {
                n: w if w is None else w.detach().float() for n, w in parameters_of(module).items()
            }
            own |= {n: self.get(m, instead.get(m)) for n, m in module.named_children()}


class Trace(TorchFunctionMode):
    """Notes whether only operators of these `names` run, and none on what must stay `unread`.

    Attributes:
        attentions: The queries, the keys and the scale of each call of attention.
    """

    def __init__(self, names: set[str], unread: list[Any]) -> None:
        super().__init__()
        self._names, self._unread = names, {id(t) for t in unread if isinstance(t, Tensor)}
        self.plain = True
        self.attentions: list[tuple[Tensor, Tensor, float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        given = tree_leaves((args, kwargs))
        self.plain &= name in self._names and self._unread.isdisjoint(map(id, given))
        if name == "__getitem__":  # A window would cut only a longer text.
            bounds = [n for each in given if type(each) is slice for n in (each.start, each.stop)]
            self.plain &= all(n is None or 0 <= n <= max(args[0].shape) for n in bounds)
        elif name == ATTENTION:
            scale = kwargs.get("scale") or args[0].shape[-1] ** -0.5
            self.attentions.append((args[0], args[1], scale))
        return call_theirs(func, *args, **kwargs)


def apart[R](probe: Callable[..., R], *args: Any) -> R | None:
    """Call `probe`, unseen by whatever collects a call's outputs. None if the model rejects it."""

    def run() -> R | None:
        with own_precision(), Rejection():
            return probe(*args)
        return None

    return contextvars.Context().run(run)


def noise() -> Callable[..., Tensor]:
    """A function from sizes to made-up numbers, which leaves torch's random state alone."""
    draw = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=draw, dtype=torch.float32, device="cpu")


def stock_children(module: nn.Module) -> list[nn.Module]:
    """Its children, but for those that a route or a runtime has added."""
    return [child for child in module.children() if not isinstance(child, Addition)]


def unwatched(modules: Iterable[nn.Module]) -> list[Any]:
    """All that the modules hold but their parameters, which alone are watched for changes."""
    return [t for m in modules for t in (*vars(m).values(), *m.buffers(recurse=False))]
