"""How `track`, `calibrate` and a controller hear of a layer's decisions.

In eager mode a layer just calls them. A compiled graph cannot, and the first pass of a reentrant
checkpoint has no graph to hang a penalty on. So a compiled graph reports through the operator
`bidroute::tap`, and in both cases the backward pass of the weights hands the layer's penalty term
the gradient that reached `penalty()`, loss scale included.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bidroute.routers import Routing


class Decision(NamedTuple):
    """One call of a layer."""

    routing: Routing  # zeros for padding
    shape: Sequence[int]  # the leading dimensions, which count the items
    real: Tensor | None  # [items], false for padding, if there was a mask
    samples: Tensor  # an empty batch of what the experts got
    features: Tensor  # an empty batch of what the router got


Listener = Callable[[Decision], object]


class Trainer(Protocol):
    """A controller's stake in one layer."""

    def term(self, routing: Routing) -> Tensor:
        """The penalty for these items, summed."""

    def record(self, decision: Decision, term: Tensor) -> None:
        """Count a training pass."""

    def term_gradient(self) -> Tensor | None:
        """The loss's gradient for a term, once a backward pass has been through `penalty()`."""


def recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as a checkpoint's second one does."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


class Taps:
    """Everything attached to one layer. A copy of the layer starts with nothing attached."""

    def __init__(self) -> None:
        self.trainer: Trainer | None = None
        self._listeners: list[tuple[int, Listener]] = []
        # A tensor, so that layers can share one compiled graph.
        with torch.inference_mode(False):
            self._key = torch.tensor(id(self), device="cpu")
        _BY_KEY[id(self)] = self

    def __reduce__(self) -> tuple[type["Taps"], tuple[()]]:
        return Taps, ()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Call `listener` with each decision made in this thread."""
        entry = threading.get_ident(), listener
        self._listeners.append(entry)
        try:
            yield
        finally:
            self._listeners.remove(entry)

    def wanted(self, training: bool) -> bool:
        """Whether anyone would hear of a decision."""
        return len(self._listeners) > 0 or (training and self.trainer is not None)

    def report(self, decision: Decision, training: bool) -> Tensor:
        """Pass a decision on, and return the weights that the layer should use."""
        routing = decision.routing
        term = self.trainer.term(routing) if training and self.trainer else None
        weights = routing.weights
        if torch.compiler.is_compiling():
            weights = torch.ops.bidroute.tap(self._key, term, *routing, *decision[1:])
        elif not recomputing():
            self._deliver(decision, term)
        elif term is not None:
            weights = _Relay.apply(self._key, term, weights)
        return weights

    def _deliver(self, decision: Decision, term: Tensor | None) -> None:
        if term is not None and self.trainer:
            self.trainer.record(decision, term)
        for thread, listener in tuple(self._listeners):
            if thread == threading.get_ident():
                listener(decision)


_BY_KEY: weakref.WeakValueDictionary[int, Taps] = weakref.WeakValueDictionary()


@torch.library.custom_op("bidroute::tap", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _tap(
    key: Tensor,
    term: Tensor | None,
    bids: Tensor,
    won: Tensor,
    weights: Tensor,
    shape: Sequence[int],
    real: Tensor | None,
    samples: Tensor,
    features: Tensor,
) -> Tensor:
    if not recomputing():
        # Copies, because a compiled graph reuses its buffers.
        routing = Routing(*(t.detach().clone() for t in (bids, won, weights)))
        real, term = (t if t is None else t.detach().clone() for t in (real, term))
        _BY_KEY[int(key)]._deliver(Decision(routing, shape, real, samples, features), term)
    return weights.clone()


@torch.library.custom_op(
    "bidroute::tap_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _tap_backward(key: Tensor, grad: Tensor) -> Tensor:
    trainer = _BY_KEY[int(key)].trainer
    gradient = trainer.term_gradient() if trainer else None
    return grad.new_zeros(()) if gradient is None else gradient.to(grad, copy=True)


class _Relay(torch.autograd.Function):
    """The backward of `tap` with no operator in forward: selective checkpointing counts those."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, term: Tensor, weights: Tensor) -> Tensor:
        ctx.key = key
        return weights.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _tap_backward(ctx.key, grad), grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key = inputs[0]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_term = _tap_backward(ctx.key, grad) if ctx.needs_input_grad[1] else None
    return None, grad_term, None, None, grad, None, None, None, None


_tap.register_fake(lambda key, term, bids, won, weights, *rest: torch.empty_like(weights))
_tap_backward.register_fake(lambda key, grad: grad.new_empty(()))
_tap.register_autograd(_differentiate, setup_context=_save)
