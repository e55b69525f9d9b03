"""The context of a pass: the price that a layer runs at, its mask, and who hears of its decisions.

None of these can be arguments, since the layer lies deep in a model whose code isn't ours. `track`,
`budget`, `replay` and fitting set them for one thread or asyncio task, and a controller for all.

In eager mode a layer reads its context directly. A compiled graph cannot, so it goes through the
operators `bidroute::price`, `bidroute::recorded` and `bidroute::report`. `bidroute.pricing.ledger`
tells how a training pass goes on.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from bidroute._torch import in_checkpoint, tree_map_only
from bidroute._utils.passes import exporting_in_python, recomputing
from bidroute._utils.reruns import PerCall, Repeated
from bidroute._utils.threads import PerTask
from bidroute.core.auction import Routing
from bidroute.core.padding import Side

_CHECKPOINTED = (
    "A checkpointed pass runs again in backward, where the price of a bidroute.budget block or of "
    "fitting cannot follow it. Switch checkpointing off, or use set_compute."
)


class Decision(NamedTuple):
    """One call of a layer."""

    routing: Routing  # zeros for padding
    shape: Sequence[int]  # the leading dimensions, which count the items
    real: Tensor | None  # [items], false for padding, if there was a mask
    details: list[Tensor]  # whatever else the layer needs to bill it


class SamplePrices(NamedTuple):
    """A price for each sample of a batch."""

    prices: list[float]
    batch_first: bool | None  # the layout of items in two dimensions, if it is known

    def of(self, rows: list[int], batch_size: int, batch_first: bool) -> SamplePrices:
        """The prices of some rows of a batch."""
        prices = self.for_items((batch_size,), torch.device("cpu"))[rows, 0]
        return SamplePrices(prices.tolist(), batch_first)

    def for_items(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """[items, 1]. A sample may fill several rows in a run, as beams and flattened tokens do."""
        samples, dim = len(self.prices), int(len(shape) > 1 and self.batch_first is False)
        # Rows in runs of an unknown layout could as well be the positions of a length-first one.
        doubtful = self.batch_first is None and len(shape) > 1 and shape[0] != samples == shape[1]
        if not shape or shape[dim] % samples or (doubtful and samples > 1):
            raise ValueError(
                f"bidroute.budget got budgets for {samples} samples, and a layer got items of "
                f"shape {list(shape)}. Pass one budget for each sample of the batch. If the items "
                "are [length, batch], say so with bind_mask(..., batch_first=False)."
            )
        prices = torch.tensor(self.prices, dtype=torch.float32, device=device)
        prices = prices.repeat_interleave(math.prod(shape[dim:]) // samples)
        return prices.repeat(math.prod(shape[:dim])).unsqueeze(1)


class BoundMask(NamedTuple):
    """Where a layer gets its mask when it is called without one. All but `read` is saved."""

    read: Callable[[torch.Size], Tensor | None]  # given the shape of the items
    argument: str
    depth: int  # how many modules up the mask comes in
    batch_first: bool | None
    side: Side


Listener = Callable[[Decision], object]
Script = Callable[[Sequence[int], Tensor | None], Tensor]  # given the items' shape, and the real
Price = float | Tensor | SamplePrices


class Bookkeeper(Protocol):
    """A controller's account for one layer."""

    z_weight: float

    def term(self, decision: Decision, logits: Tensor | None) -> Tensor:
        """The penalty for these items, summed."""

    def record(self, decision: Decision, term: Tensor, graphed: bool, relayed: bool) -> None:
        """Count a pass in train mode, if it is one that trains."""

    def relay(self) -> Tensor | None:
        """The loss's gradient for a term, once a backward pass has been through `penalty()`."""


# What this thread or task has set, by a layer's context and the setting's name, or the listener.
_OVERRIDES: PerTask[tuple[PassContext, object], Any] = PerTask("bidroute.overrides")


def at_prices(prices: Mapping[PassContext, Price]) -> AbstractContextManager[None]:
    """Use these prices instead of the stored ones, in this thread or task."""
    return _OVERRIDES.holding({(context, "price"): price for context, price in prices.items()})


class PassContext:
    """One layer's context. A copy of the layer keeps only the bound mask.

    Attributes:
        account: Where a controller collects the passes in train mode.
        bound_mask: From `bind_mask`.
        stated_mask: From `with_mask`, which goes before the bound one.
    """

    def __init__(self) -> None:
        self.account: Bookkeeper | None = None
        self.bound_mask: BoundMask | None = None
        self.stated_mask = PerCall()
        self._listeners: list[Listener] = []
        self._budgeted = False  # whether the last compiled pass had a graph and a price of its own
        self.replays = False  # Once set it stays, since backward may come after the block.
        self._recorded: Repeated[Tensor] = Repeated()
        # A tensor, so that layers can share one compiled graph.
        with torch.inference_mode(False):
            self._key = torch.tensor(id(self), device="cpu")
        _BY_KEY[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return PassContext, (), {"bound_mask": self.bound_mask}

    @property
    def own_price(self) -> Price | None:
        """What `at_prices` has put in the place of the stored price."""
        return _OVERRIDES.get((self, "price"))

    @property
    def own_router(self) -> nn.Module | None:
        """What `routing_by` has put in the place of the layer's router."""
        return _OVERRIDES.get((self, "router"))

    @property
    def idle(self) -> bool:
        """Whether no one listens, replays or routes in the layer's place, in eval mode."""
        return not (self._listeners or self.replays) and self.own_router is None

    def routing_by(self, router: nn.Module) -> AbstractContextManager[None]:
        """Let another router decide, in this thread or task."""
        return _OVERRIDES.holding({(self, "router"): router})

    def mask(self, shape: torch.Size) -> Tensor | None:
        """The mask that a caller has stated, or else the bound one, for items of this shape."""
        if stated := self.stated_mask.values:
            return stated[-1]
        return None if self.bound_mask is None else self.bound_mask.read(shape)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Call `listener` with each decision made in this thread or task."""
        self._listeners.append(listener)
        try:
            with _OVERRIDES.holding({(self, listener): True}):
                yield
        finally:
            self._listeners.remove(listener)

    def replaying(self, script: Script) -> AbstractContextManager[None]:
        """Have the calls of this thread or task take their outcomes from `script`."""
        self.replays = True
        return _OVERRIDES.holding({(self, "script"): script})

    def recorded(
        self, x: Tensor, shape: Sequence[int], real: Tensor | None, size: int
    ) -> Tensor | None:
        """The outcomes [items, size] that this call must repeat. A negative one is left open."""
        if not self.replays or is_exporting():
            return None
        if torch.compiler.is_compiling():
            return _recorded(self._key, x.detach(), shape, real, size)  # type: ignore[no-any-return]
        script = _OVERRIDES.get((self, "script"))
        found = self._recorded.get(lambda: None if script is None else script(shape, real))
        return None if found is None else found.to(x.device)

    def price(self, stored: Tensor, x: Tensor, shape: Sequence[int]) -> Tensor | float:
        """The price for the items of `x`, which have this shape: a scalar, or [items, 1]."""
        if not torch.compiler.is_compiling() or exporting_in_python():
            return self._price(stored, shape, torch.is_grad_enabled())
        if is_exporting():
            return stored
        return _price(self._key, stored, x.detach(), shape, torch.is_grad_enabled())  # type: ignore[no-any-return]

    def wanted(self, training: bool) -> bool:
        """Whether anyone would hear of a decision."""
        heard = len(self._listeners) > 0 or (training and self.account is not None)
        return heard and not is_exporting()

    def report(
        self, decision: Decision, training: bool, through: Tensor, logits: Tensor | None = None
    ) -> Tensor:
        """Pass a decision on. The layer must go on with the copy of `through` that this returns."""
        term = self.account.term(decision, logits) if training and self.account else None
        graphed = torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            return _report(self._key, term, through, graphed, *decision.routing, *decision[1:])  # type: ignore[no-any-return]
        if not recomputing():
            self._deliver(decision, term, graphed, relayed=not graphed)
        elif term is not None:
            return _Relay.apply(self._key, term, through)  # type: ignore[no-any-return]
        return through

    def _price(self, stored: Tensor, shape: Sequence[int], graphed: bool) -> Tensor | float:
        price = self.own_price
        if price is None or recomputing():
            return stored
        if in_checkpoint(graphed):
            raise RuntimeError(_CHECKPOINTED)
        return price.for_items(shape, stored.device) if isinstance(price, SamplePrices) else price

    def _deliver(
        self, decision: Decision, term: Tensor | None, graphed: bool, relayed: bool
    ) -> None:
        if term is not None and self.account and self.own_price is None:
            self.account.record(decision, term, graphed, relayed)
        for listener in tuple(self._listeners):
            if _OVERRIDES.get((self, listener)):
                listener(decision)


_BY_KEY: weakref.WeakValueDictionary[int, PassContext] = weakref.WeakValueDictionary()
_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("bidroute::price", mutates_args=(), tags=_ON_THE_HOST)
def _price(key: Tensor, stored: Tensor, x: Tensor, shape: Sequence[int], graphed: bool) -> Tensor:
    # `x` only keeps the compiler from taking the result for a constant.
    context = _BY_KEY[int(key)]
    # A checkpoint inside the graph shows only when it runs again.
    if not recomputing():
        context._budgeted = graphed and context.own_price is not None
    elif context._budgeted:
        raise RuntimeError(_CHECKPOINTED)
    price = context._price(stored, shape, graphed)
    return stored.new_zeros(math.prod(shape), 1).add_(price)


@torch.library.custom_op("bidroute::recorded", mutates_args=(), tags=_ON_THE_HOST)
def _recorded(
    key: Tensor, x: Tensor, shape: Sequence[int], real: Tensor | None, size: int
) -> Tensor:
    outcomes = x.new_full((math.prod(shape), size), -1, dtype=torch.int32)
    found = _BY_KEY[int(key)].recorded(x, shape, real, size)
    return outcomes if found is None else outcomes.copy_(found)


@torch.library.custom_op("bidroute::report", mutates_args=(), tags=_ON_THE_HOST)
def _report(
    key: Tensor,
    term: Tensor | None,
    through: Tensor,
    graphed: bool,
    bids: Tensor,
    won: Tensor,
    weights: Tensor,
    shape: Sequence[int],
    real: Tensor | None,
    details: list[Tensor],
) -> Tensor:
    if not recomputing():
        # Copies, because a compiled graph reuses its buffers.
        decision, term = tree_map_only(
            Tensor,
            lambda t: t.detach().clone(),
            (Decision(Routing(bids, won, weights), shape, real, details), term),
        )
        _BY_KEY[int(key)]._deliver(decision, term, graphed, relayed=True)
    return through.clone()


@torch.library.custom_op("bidroute::report_backward", mutates_args=(), tags=_ON_THE_HOST)
def _report_backward(key: Tensor, grad: Tensor) -> Tensor:
    account = _BY_KEY[int(key)].account
    gradient = account.relay() if account else None
    zero = grad.new_zeros((), dtype=torch.promote_types(grad.dtype, torch.float32))
    return zero if gradient is None else gradient.to(zero, copy=True)


class _Relay(torch.autograd.Function):
    """The backward of `report` with no operator in forward: selective checkpoints count those."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, term: Tensor, through: Tensor) -> Tensor:
        ctx.key = key
        return through.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _report_backward(ctx.key, grad), grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, ctx.details = inputs[0], len(inputs[-1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grad_term = _report_backward(ctx.key, grad) if ctx.needs_input_grad[1] else None
    return None, grad_term, grad, *[None] * 6, [None] * ctx.details


_price.register_fake(lambda key, stored, x, shape, graphed: stored.new_empty(math.prod(shape), 1))
_recorded.register_fake(
    lambda key, x, shape, real, size: x.new_empty(math.prod(shape), size, dtype=torch.int32)
)
_report.register_fake(lambda key, term, through, *rest: torch.empty_like(through))
_report_backward.register_fake(
    lambda key, grad: grad.new_empty((), dtype=torch.promote_types(grad.dtype, torch.float32))
)
_report.register_autograd(_differentiate, setup_context=_save)
