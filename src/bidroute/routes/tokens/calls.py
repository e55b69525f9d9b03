"""Calls a block on the tokens that stayed, with as little filler as it allows."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute._utils.passes import exporting_in_python
from bidroute._utils.tensors import linear_dtype
from bidroute.core.context import SamplePrices, at_prices
from bidroute.core.layer import RoutedLayer
from bidroute.core.masks import with_mask
from bidroute.routes.tokens.blocks import Block
from bidroute.routes.tokens.costs import BlockMeter
from bidroute.routes.tokens.groups import Batch, Group, at_hand, surely
from bidroute.routes.tokens.packed import run_packed, trace_packed
from bidroute.routes.tokens.roles import Places
from bidroute.routes.tokens.rounds import Outcome


class Run(NamedTuple):
    """One call of the block."""

    group: Group
    ran: Group  # with any padding that is read
    y: Tensor  # [b, n, D]
    padding: tuple[Group, Tensor] | None  # the padding that is read, and its output
    like: Any  # what the block returned


class _Call(NamedTuple):
    named: dict[str, Any]  # the block's other arguments
    power: Tensor  # of a token's size, in attention
    fixed: bool  # whether the counts are
    x: Tensor  # the block's input


class BlockRunner:
    """Runs one block on the tokens that its auction has kept."""

    def __init__(self, block: Block, meter: BlockMeter) -> None:
        self.block, self.meter = block, meter
        # Until the block shows that it isn't.
        self._packable = block.convention.mask_dims == 4 and block.convention.roles is None

    def run(
        self,
        batch: Batch,
        outcomes: list[Outcome],
        x: Tensor,
        named: dict[str, Any],
        power: Tensor,
        fixed: bool,
    ) -> list[Run]:
        """Run the block on the `outcomes` of the rounds for its input `x`."""
        runs = []
        for outcome in outcomes:
            for part, rows in outcome.group.split(self.packs(x)):
                kept = outcome.x if rows is None else outcome.x[rows, : part.sizes.shape[1]]
                runs.append(self._run(part, kept.to(x.dtype), batch, _Call(named, power, fixed, x)))
        return runs

    def run_in_stock_layout(
        self, batch: Batch, outcomes: list[Outcome], x: Tensor, named: dict[str, Any], power: Tensor
    ) -> tuple[Tensor, Run]:
        """Call the block once on [B, L, D], for hooks inside it. Returns what `output_of` would.

        `batch` has the groups of the `outcomes`. Each place holds its carrier's token.
        """
        block, (whole,) = self.block, Batch.of(x).groups
        if any(group.joined for group in batch.groups):
            tokens = batch.spread([outcome.x for outcome in outcomes]).to(x.dtype)
            # s copies of a token count s times already, which leaves this to make s ** power.
            logs = batch.spread([group.sizes for group in batch.groups], padding=1).log()
            bias = (logs * (power - 1)).to(linear_dtype(x))
            if batch.real is not None:
                tokens = tokens.where(batch.real[..., None], x)
                bias = bias.where(batch.real, torch.finfo(bias.dtype).min)
            carriers = batch.carriers
            places = Places(whole.samples, carriers.where(carriers >= 0, whole.places), len(x))
            tokens = block.turn(block.turn(tokens).contiguous())
            call = partial(block.run, tokens, bias, block.placed(named, places, x, in_order=False))
        else:
            call = partial(block.run_as_called, x, named)
        with _prices_of(nested := self.meter.nested, whole, block.convention.length_first):
            full, like = with_mask(nested, None, call)
        y = batch.spread([group.gather(full) for group in batch.groups])
        y = y if batch.read is None else full.where(batch.read[..., None], y)
        return y, Run(whole, whole, full, None, like)

    def packs(self, x: Tensor) -> bool:
        """Whether to try samples end to end. In training, a block may drop whole samples."""
        learning = self.block.module.training or torch.is_grad_enabled()
        if learning or not (self._packable and at_hand(x) and len(x) > 1):
            return False
        # Routed layers in the block could no longer tell which sample an item is from.
        contexts = (layer.context for layer in self.meter.nested)
        return not any(t.wanted(False) or isinstance(t.own_price, SamplePrices) for t in contexts)

    def _packs_in_the_graph(self, x: Tensor, call: _Call) -> bool:
        """`packs`, for an export. With fixed counts, no shape may depend on the data."""
        if not exporting_in_python() or call.fixed or surely(x.shape[0] == 1):
            return False
        return self._packable and not (self.block.module.training or self.meter.nested)

    def _run(self, group: Group, kept: Tensor, batch: Batch, call: _Call) -> Run:
        """Run the block on a group's `kept` tokens, and on any padding that is read."""
        block, nested = self.block, self.meter.nested
        if block.convention.roles is not None and group.is_whole and batch.real is None:
            # The model's own arguments suit these tokens as they are.
            with _prices_of(nested, group, block.convention.length_first):
                y, like = with_mask(nested, None, block.run_as_called, call.x, call.named)
            return Run(group, group, y, None, like)
        if batch.read is None:
            y, like = self._call(group, kept, group.sizes, call)
            return Run(group, group, y, None, like)
        # Such padding attends to the tokens, and is hidden from all.
        if batch.sent and batch.sent.padding:
            read, padding = batch.sent.padding
        else:
            read = group.read_padding(batch.read, batch.most_read)
            padding = read.gather(call.x)
        places = torch.cat([read.places, group.places], 1)
        sizes = torch.cat([read.sizes, group.sizes], 1)
        ran, width = group._replace(places=places, sizes=sizes, counts=None), read.sizes.shape[1]
        tokens = torch.cat([padding, kept], 1)
        y, like = self._call(ran, tokens, F.pad(group.sizes, (width, 0)), call)
        outputs = read, y.narrow(1, 0, width)
        return Run(group, ran, y.narrow(1, width, kept.shape[1]), outputs, like)

    def _call(self, group: Group, x: Tensor, sizes: Tensor, call: _Call) -> tuple[Tensor, Any]:
        """Call the block on `x`, whose tokens count about `sizes` times in attention."""
        places = Places(group.samples, group.places, group.batch_size)
        bias, named = None, self.block.placed(call.named, places, call.x)
        if group.ragged:
            bias = (sizes.clamp(min=1).log() * call.power).to(linear_dtype(x))
            bias = bias.where(sizes > 0, torch.finfo(bias.dtype).min)
        elif group.joined:
            bias = torch.xlogy(call.power, sizes).to(linear_dtype(x))
        if group.counts and any(group.counts) and group.ragged and self.packs(x):
            assert bias is not None
            operands = self.block, x, bias, group.counts, named
            if packed := with_mask(self.meter.nested, None, run_packed, *operands):
                return packed
            self._packable = False
        if self._packs_in_the_graph(x, call):
            assert bias is not None
            if packed := trace_packed(self.block, x, bias, group.sizes > 0, named):
                return packed
        if not (nested := self.meter.nested):
            return self.block.run(x, bias, named)
        real = self.block.turn(group.sizes > 0) if group.ragged else None
        with _prices_of(nested, group, self.block.convention.length_first):
            return with_mask(nested, real, self.block.run, x, bias, named)


def output_of(batch: Batch, runs: list[Run]) -> Tensor:
    """[B, L, D], from the `runs` of this batch's groups."""
    y = batch.spread([run.y for run in runs])
    if batch.read is None:
        return y
    padding = batch.by_sample([_spread(*run.padding) for run in runs if run.padding])
    return padding.where(batch.read[..., None], y)


def _spread(read: Group, y: Tensor) -> Tensor:
    """[b, L, D], with the outputs `y` of the padding that is `read` at their places."""
    return y.gather(1, read.owners[..., None].expand(-1, -1, y.shape[2]))


def _prices_of(
    layers: list[RoutedLayer], group: Group, length_first: bool
) -> AbstractContextManager[None]:
    """Give the routed layers in a block the prices of this group's samples, if each has its own."""
    if torch.compiler.is_compiling():  # There is one group, with every sample in its place.
        return nullcontext()
    own = {layer.context: layer.context.own_price for layer in layers}
    return at_prices(
        {
            context: price.of(group.samples.tolist(), group.batch_size, not length_first)
            for context, price in own.items()
            if isinstance(price, SamplePrices)
        }
    )
