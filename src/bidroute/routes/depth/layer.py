"""The auctions of one stack."""

import warnings
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from bidroute._torch import children_of, in_checkpoint
from bidroute._utils.passes import refuse_recording
from bidroute._utils.probes import device_of, modules_in
from bidroute._utils.tensors import without_autocast
from bidroute._utils.wrappers import unwrap_forward, wrap_forward, wrappers_of
from bidroute.core.auction import DIAL_POINTS, Auction, Routing
from bidroute.core.context import Decision, SamplePrices, at_prices
from bidroute.core.layer import Bill, RoutedLayer, Spending
from bidroute.kernels import cpu
from bidroute.routes.depth import costs
from bidroute.routes.depth.exit import KNOTS, Exit
from bidroute.routes.depth.passage import Forms, Passage, Stock, TracedPassage
from bidroute.routes.depth.readout import PARTS, Marks
from bidroute.routes.depth.stack import Call, Stack, hidden_state, with_state
from bidroute.routes.reader import ModelCall, Reader
from bidroute.routes.route import AddedLayer, host_of

NAME = "depth_auction"
_EDGE = 1e-4  # A budget that is this much below a step still counts as that step.
_FEW_OUTPUTS = 16  # The fused kernel takes one at a time.
# With these, transformers returns what a sample that has left never got.
_ASKS_FOR_EVERY_BLOCK = "output_hidden_states", "output_attentions"


@dataclass
class _Visit:
    """What the blocks share during one call of the model."""

    passage: Passage | None = None
    following: int = 0  # the block that comes next. Any other call of one simply runs.
    bars: Tensor | None = None  # [B, n] or [1, n], the least bid that wins each block
    lengths: Tensor | None = None  # [B], the real positions, if the pass is reported


class DepthAuction(AddedLayer):
    """Lets samples bid to go on, before each block of a stack but the first. `convert` makes it.

    Its items are samples, and its experts are the blocks. It wraps each block's `forward`, since no
    hook can skip a block, and that of the model whose output it was fitted for. A part of that
    model that is called by itself may be read in any way, so there every block runs. So it
    does under gradient checkpointing, and with another head. A hook on a block sees the whole
    batch, in which the rows of samples that have left mean nothing.

    Attributes:
        stack: What is known of the blocks.
        exits: One before each block but the first.
    """

    def __init__(self, stack: Stack) -> None:
        super().__init__(num_experts=len(stack.dims))
        self.stack, self.exits = stack, _exits(stack)
        children_of(self)["auction"] = Auction(self.num_experts)  # which the property reads
        self.blocks: list[nn.Module] = []
        self._reader: Reader | None = None
        self._forms: Forms = {}
        self._move_record(torch.device("cpu"), 64 * self.num_experts)
        self.bid_alike()  # until it is fitted

    def resize_summaries(self, size: int) -> None:
        """Start afresh with exits whose guesses are made from so many numbers. See `Stack`."""
        self.stack = self.stack._replace(summary=size)
        self.exits = _exits(self.stack).to(self.device).train(self.training)

    def bid_alike(self) -> list[float]:
        """Give all samples the same bids, and return the budget of stopping after each block.

        The dial then stops them after as many blocks as a budget pays for.
        """
        for index, each in enumerate(self.exits):
            cast(Exit, each).set_curve(torch.arange(KNOTS), torch.full((KNOTS,), -index))
        steps = [spent / sum(self.usual_costs) for spent in accumulate(self.usual_costs)]
        # Each step's price lies between two blocks' bids, and holds until just before the next.
        points = [(steps[0], 0.75)]
        for index, step in enumerate(steps[1:]):
            points += (step - 2 * _EDGE, 0.25 - index), (step - _EDGE, -0.25 - index)
        points = [*points, *[(1, 1 - len(steps))] * DIAL_POINTS][:DIAL_POINTS]
        self.auction.dial.copy_(self.auction.dial.new_tensor(points).T)
        self.auction.reading = None
        return steps

    @classmethod
    def from_saved(cls, model: nn.Module, name: str, record: dict[str, Any]) -> Self:
        return cls(Stack.from_record(record["stack"])).to(device_of(host_of(model, name)))

    def record(self) -> dict[str, Any]:
        return {"stack": self.stack.record()}

    def load_record(self, record: dict[str, Any]) -> None:
        self.stack = Stack.from_record(record["stack"])

    def attach(self, model: nn.Module, name: str) -> None:
        self.blocks = self.stack.blocks(host_of(model, name))
        above = name.split(".")[:-1]
        scope = model.get_submodule(".".join(above[: max(len(above) - self.stack.scope, 0)]))
        head = self.stack.head
        if head is not None and head not in (kind.__name__ for kind in type(scope).__mro__):
            warnings.warn(
                f"Samples bid for depth only in a {head}, whose output the guesses were fitted "
                f"for. In this {type(scope).__name__}, every sample runs every block.",
                stacklevel=2,
            )
            return
        self._reader = self._reader or Reader.enlist(scope)
        for index, block in enumerate(self.blocks):
            wrap_forward(block, _Step(self, index), ExitStack())

    def detach(self, model: nn.Module, name: str) -> None:
        if self._reader is not None:
            self._reader.release(model)
            self._reader = None
        for block in self.blocks:
            for wrapper in wrappers_of(block):
                if isinstance(wrapper, _Step) and wrapper.layer is self:
                    unwrap_forward(block, wrapper)

    def forward(self, x: Any) -> Any:
        """Return `x`, for an `nn.Sequential` that has this among its children."""
        return x

    def _step(self, index: int, stock: Stock, call: Call) -> Any:
        """One block's call, whose own `forward` is `stock`."""
        if self._reader is None or (outer := self._reader.call) is None:
            return stock(*call.args, **call.kwargs)
        visit: _Visit = outer.notes.setdefault(self, _Visit())
        if index != visit.following:
            return stock(*call.args, **call.kwargs)
        visit.following += 1
        if index == 0:
            visit.passage = self._start(visit, outer, call)
        passage = visit.passage
        if passage is None:
            output = stock(*call.args, **call.kwargs)
        else:
            output = self._run(visit, passage, index, stock, call)
        if visit.following < self.num_experts:
            return output
        visit.following, visit.passage = 0, None
        if passage is None:
            return output
        y = passage.finish(hidden_state(output))
        if visit.lengths is not None:
            y = self.context.report(self._decision(visit, passage), self.training, y)
        return with_state(output, y)

    def _run(self, visit: _Visit, passage: Passage, index: int, stock: Stock, call: Call) -> Any:
        """Hold a block's auction, and run the block for the winners."""
        if index and not passage.over and passage.has_samples_of(call.x):
            self._hold(visit, passage, index, call.x)
        if passage.over:
            return passage.skip(stock, call, index, self._forms)
        if passage.rows is None or not isinstance(self.context.own_price, SamplePrices):
            return passage.run(stock, call)
        with self._prices_inside(index, passage.rows.tolist(), passage.size):
            return passage.run(stock, call)

    def _start(self, visit: _Visit, outer: ModelCall, call: Call) -> Passage | None:
        """The passage of the first block's input, unless all its blocks simply run."""
        refuse_recording()
        x, tracing = call.x, torch.compiler.is_compiling()
        if self.training or not isinstance(x, Tensor) or x.is_nested or x.shape[0] == 0:
            return None
        full = any(outer.asks_for(switch) for switch in _ASKS_FOR_EVERY_BLOCK)
        # Backward would run such a block again, when no one knows any more who had left.
        if not tracing and not torch.is_inference_mode_enabled():
            full |= in_checkpoint(torch.is_grad_enabled())
        obstacle, reported = call.obstacle(), self.context.wanted(False)
        price = self.context.price(self.auction.price, x, x.shape[:1])
        if obstacle and not tracing and not full:
            warnings.warn(
                f"Every sample runs every block, since they get {obstacle}.", stacklevel=2
            )
        price = 0.0 if full or obstacle else price
        bars = (price / self._factors).view(-1, self.num_experts)
        if not reported and (full or obstacle or not (tracing or bars.any())):
            return None
        views = self.stack.readout.views(x, Marks.of(outer.named, self.stack.mask))
        visit.bars, visit.lengths = bars, (views[:, 1] > 0).sum(1) if reported else None
        if not tracing:
            return Passage(self.stack, len(x), views)
        # Other routes' layers cannot be traced for a batch whose size depends on the data.
        inside = (m for block in self.blocks for m in modules_in(block))
        alone = not any(isinstance(module, RoutedLayer) for module in inside)
        return TracedPassage(self.stack, x.shape[0], views, alone)

    def _hold(self, visit: _Visit, passage: Passage, index: int, x: Tensor) -> None:
        """The auction before the block at `index`."""
        way_out, rows, bars = cast(Exit, self.exits[index - 1]), passage.rows, visit.bars
        assert bars is not None
        with without_autocast(x):
            features, bids = self._appraise(way_out, passage.bidders(x), passage.views)
            passage.bids.append((rows, bids))
            bars = bars[:, index] if rows is None or len(bars) == 1 else bars[rows, index]
            kept = passage.settle(bids < bars, features, way_out.guesses)  # So a NaN goes on.
        if kept is not None:
            for wrapper in wrappers_of(self.blocks[index]):
                # Another route may hand its own state of each sample from block to block.
                if keep := getattr(getattr(wrapper, "stack", None), "keep", None):
                    keep(kept)

    def _appraise(self, way_out: Exit, x: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
        """The features and the bids of the samples `x`."""
        classes = self.stack.classes
        if self._fuses(way_out, x, views):
            from bidroute.routes.depth import kernel

            return kernel.appraise(way_out, x, views, classes)
        features = self.stack.readout.features(x, views)
        return features, way_out.bids(features.detach(), classes)

    def _fuses(self, way_out: Exit, x: Tensor, views: Tensor) -> bool:
        """Whether the fused kernel can appraise `x`. It checks no size itself."""
        if self.stack.outputs > _FEW_OUTPUTS or self.stack.readout.channels_first:
            return False
        if x.ndim != 3 or x.requires_grad or not cpu.can_read(x, views, way_out.probe):
            return False
        fitting = x.shape[:2] == views.shape[::2] and len(way_out.probe) == PARTS * x.shape[2]
        return fitting and x.numel() > 0 and x.dtype in cpu.DTYPES

    def _prices_inside(
        self, index: int, rows: list[int], size: int
    ) -> AbstractContextManager[None]:
        """If each sample has a budget, the layers in a block need those of the samples left."""
        inside = (m.context for m in modules_in(self.blocks[index]) if isinstance(m, RoutedLayer))
        return at_prices(
            {
                context: price.of(rows, size, batch_first=True)
                for context in inside
                if isinstance(price := context.own_price, SamplePrices)
            }
        )

    def _decision(self, visit: _Visit, passage: Passage) -> Decision:
        """A sample that has left keeps its last bid, for the blocks that it never came to."""
        assert visit.bars is not None
        assert visit.lengths is not None
        columns = [visit.bars.new_full((passage.size,), torch.inf)]
        for rows, bids in passage.bids:
            columns.append(bids if rows is None else columns[-1].index_copy(0, rows, bids))
        bids = torch.stack(columns + columns[-1:] * (self.num_experts - len(columns)), 1)
        won = (bids < visit.bars).cumsum(1) == 0
        return Decision(Routing(bids, won, won.float()), (passage.size,), None, [visit.lengths])

    @property
    def _factors(self) -> Tensor:
        return (self.auction.boost + self.auction.tiebreak).exp()

    @property
    def auction(self) -> Auction:
        return cast(Auction, children_of(self)["auction"])

    @property
    def usual_costs(self) -> tuple[float, ...]:
        return costs.usual(self.stack)

    @property
    def reach(self) -> tuple[float, float]:
        return self.usual_costs[0], sum(self.usual_costs)

    def bill(self, decision: Decision) -> Bill:
        return costs.bill(self.stack, self.blocks, decision)

    def spending(self, decision: Decision, unit: float) -> Spending:
        limits = self.auction.limits(decision.routing.bids, None)
        return costs.spending(self.stack, self.blocks, decision, unit, limits)

    def extra_repr(self) -> str:
        return f"{self.num_experts} blocks, read at the {self.stack.readout.pool} position"


def _exits(stack: Stack) -> nn.ModuleList:
    sizes = stack.dims[-1], stack.outputs, stack.summary
    return nn.ModuleList(Exit(features, *sizes) for features in stack.features)


class _Step:
    """Around one block, and outside any other route's layer, which gets the samples left."""

    outermost = True

    def __init__(self, layer: DepthAuction, index: int) -> None:
        self.layer, self.index = layer, index

    def __call__(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        return self.layer._step(self.index, stock, Call(args, kwargs))
