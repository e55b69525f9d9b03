"""Carries a mask past code that has no argument for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import queue_callback

from bidroute._torch import tree_leaves
from bidroute._utils.passes import recomputing
from bidroute._utils.threads import PerThread


class Carrier:
    """Holds a mask during a call, in that thread, and again while checkpoints rerun parts of it."""

    def __init__(self) -> None:
        self._open: PerThread[Tensor | None] = PerThread()
        self._replayed: list[Tensor | None] = []  # shared, since backward has threads of its own

    def __reduce__(self) -> tuple[type[Carrier], tuple[()]]:
        return Carrier, ()

    @property
    def values(self) -> list[Tensor | None]:
        """The masks of the calls under way, the innermost last."""
        return self._open.values or (self._replayed if recomputing() else [])

    def during[R](self, mask: Tensor | None, function: Callable[..., R], *args: Any) -> R:
        """Call `function` with `mask` as the last of `values`."""
        output = self._open.during(mask, function, *args)
        if _has_backward():
            # Backward takes later passes first, so each pass's outputs can bring its mask back.
            for tensor in tree_leaves(output):
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(partial(self._replay, mask))
        return output

    def expect(self, mask: Tensor | None) -> None:
        """Replay `mask` in a backward pass that goes through no call's output."""
        if _has_backward():
            self._replayed = [mask]

    def _replay(self, mask: Tensor | None, _: Tensor) -> None:
        self._replayed = [mask]
        queue_callback(self._replayed.clear)


def _has_backward() -> bool:
    """Whether an eager backward pass may follow. A compiled graph keeps its own mask."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()
