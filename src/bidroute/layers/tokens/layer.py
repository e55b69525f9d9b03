"""The auction before one block."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.passes import recomputing
from bidroute._utils.precision import linear_dtype, without_autocast
from bidroute._utils.wrapping import wrap_forward
from bidroute.layers.alignment import on_side
from bidroute.layers.base import Bill, RoutedLayer, Spending
from bidroute.layers.masks import with_mask
from bidroute.layers.records import Added
from bidroute.layers.taps import PRICES, Decision, SamplePrices
from bidroute.layers.tokens.blocks import NAME, Block, Convention
from bidroute.layers.tokens.costs import BlockMeter
from bidroute.layers.tokens.groups import Batch, Group
from bidroute.layers.tokens.joining import BIDDERS, join, least_harm
from bidroute.routers import Auction, Routing, TokenBidder
from bidroute.routers.auction import Terms

# A round removes at most half of the tokens, so long sequences get more than one.
_ROUND_TOKENS = (3, 512, 1024)  # A sample takes part in a round if it came with more than this.
# The powers of sensitivity and size in a mean's weights, of its restored length, and of its size in
# attention. Fitting starts from these.
_POWERS = (0.5, 1.0, 0.5, 1.0)
_MAX_LOG = 15.0


class _Outcome(NamedTuple):
    """What the rounds did to one group."""

    group: Group
    x: Tensor
    bids: list[tuple[Tensor, Tensor]]  # each round's, and the places of their tokens
    flops: list[Tensor]  # [b], each round's


class TokenAuction(RoutedLayer, Added):
    """Lets tokens bid to stay, before one block of a transformer. `convert` makes these.

    It is the block's child `token_auction`, and takes the place of the block's `forward`: no hook
    could run the block once for each group of samples. The block's input and output keep their
    shapes. A token that has lost gets its carrier's output, and padding gets zeros.

    Its items are tokens, and its one expert is the block.

    Attributes:
        bidder: Predicts each token's sensitivity.
        log_level: The log of a factor on this block's bids.
        powers: How joined tokens are weighted, in their mean and in attention.
        index: The block's place in its stack.
        depth: How many blocks the stack has.
        length: The tokens of a usual sample.
    """

    settings = ("dim", "convention", "index", "depth")

    def __init__(
        self,
        block: nn.Module,
        convention: Convention,
        dim: int,
        index: int,
        depth: int,
        length: int,
    ) -> None:
        super().__init__(num_experts=1)
        self.block = Block(block, convention)
        self.length_first = convention.length_first
        self.dim, self.index, self.depth, self.length = dim, index, depth, length
        like = next(block.parameters(), torch.empty(0))
        device = torch.device("cpu") if like.is_meta else like.device  # Its weights are offloaded.
        self.bidder = TokenBidder(dim, device=device, dtype=torch.float32)
        self.log_level = nn.Parameter(self.bidder.readout.new_empty(()), requires_grad=False)
        self.powers = nn.Parameter(self.bidder.readout.new_empty(4), requires_grad=False)
        self._modules["auction"] = Auction(1, device=device)  # which the property reads
        self.meter = BlockMeter(self.block, dim)
        self._followed = False  # whether the last pass got its tokens from the block before
        self.move_record(device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Return to a plain mean. The bidder and the auction reset themselves."""
        self.log_level.data.zero_()
        self.powers.data.copy_(self.powers.new_tensor(_POWERS))

    def attach(self, undo: ExitStack) -> None:
        """Take over the block. Closing `undo` gives it back."""
        module = self.block.module
        module.add_module(NAME, self.train(module.training))
        undo.callback(delattr, module, NAME)
        self.block.stock = module.forward
        wrap_forward(module, self, undo)
        if not any(p.is_meta for p in module.parameters()):
            _ = self.meter.costs  # now, since sharded weights cannot be run outside a pass

    @classmethod
    def install(cls, model: nn.Module, name: str, record: dict[str, Any], undo: ExitStack) -> None:
        convention = Convention(**record["convention"])
        convention = convention._replace(harmless=tuple(convention.harmless))
        sizes = (record[key] for key in ("dim", "index", "depth", "length"))
        with torch.random.fork_rng([]):
            cls(model.get_submodule(name.rpartition(".")[0]), convention, *sizes).attach(undo)

    def record(self) -> dict[str, Any]:
        sizes = {key: getattr(self, key) for key in ("dim", "index", "depth", "length")}
        return {"convention": self.block.convention._asdict(), **sizes}

    def load_record(self, record: dict[str, Any]) -> None:
        self.length = record["length"]

    def forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the block, whose own `forward` is `stock`, on the tokens that win."""
        block, watched = self.block, self.taps.wanted(self.training)
        given, named = block.parse(args, kwargs)
        if not isinstance(given, Tensor) or given.is_nested or given.ndim != 3 or not given.numel():
            return stock(*args, **kwargs)
        x = block.turn(given)
        batch = self._arrival(given, named)
        if batch is None:
            out = stock(*args, **kwargs)
            if not watched:
                return out
            decision = self._decision(Batch.of(x), [])
            return block.wrap(self.taps.report(decision, self.training, block.unwrap(out)), out)

        price = self.taps.price(self.auction.price, x, x.shape[:1])
        outcomes, groups, outputs, onlookers = [], [], [], []
        for group in batch.groups:
            with without_autocast(x):
                outcome = self._hold(group, group.gather(x), price, watched)
            outcomes.append(outcome)
            for part, rows in outcome.group.split():
                kept = outcome.x if rows is None else outcome.x[rows, : part.sizes.shape[1]]
                # Padding that the model reads looks on: it sees the tokens, and is hidden from all.
                looking = None if batch.read is None else x[part.samples]
                y, like = self._run(part, kept.to(x.dtype), looking, named)
                groups.append(part)
                outputs.append(y if looking is None else y[:, x.shape[1] :])
                onlookers += [] if looking is None else [y[:, : x.shape[1]]]

        batch = batch._replace(groups=groups)
        y = batch.spread(outputs)
        if batch.read is not None:
            y = batch.by_sample(onlookers).where(batch.read[..., None], y)
        if watched:
            y = self.taps.report(self._decision(batch, outcomes), self.training, y)
        out = block.wrap(y, like)
        if self.index + 1 < self.depth:
            batch.attach(out[0] if isinstance(out, tuple) else out)
        return out

    def _arrival(self, given: Tensor, named: dict[str, Any]) -> Batch | None:
        """The tokens that are left, or None if this call needs them all."""
        block, x = self.block, self.block.turn(given)
        if obstacle := block.obstacle(named):
            return _in_full(f"it was called with {obstacle}")
        batch = Batch.attached(given) if self.index else None
        if self.index and not torch.compiler.is_compiling():
            if not recomputing():
                self._followed = batch is not None
            elif self._followed and batch is None:
                raise RuntimeError(
                    "A checkpoint gave this block a copy of its input, which doesn't say which "
                    "tokens were joined. Checkpoint without offloading."
                )
        mask = named.get(block.convention.mask)
        if batch is not None and _same(mask, batch.mask):
            return batch
        if mask is None:
            return Batch.of(x)
        real, plain = block.padding(mask, x) or (None, None)
        if real is None or plain is None:
            return _in_full("its mask is of a kind that it wasn't converted with")
        if torch.compiler.is_compiling():
            torch._assert_async(plain, "Joined tokens take only a padding mask")
        elif not plain:
            return _in_full("its mask does more than hide padding")
        elif real.all():
            return Batch.of(x)._replace(mask=mask)
        side = block.convention.unread
        read = None if side == "both" else ~real & (True if side is None else on_side(real, side))
        if read is not None and not torch.compiler.is_compiling() and not read.any():
            read = None
        return Batch.of(x, real)._replace(mask=mask, read=read)

    def _hold(self, group: Group, x: Tensor, price: Tensor | float, watched: bool) -> _Outcome:
        """Hold the rounds for one group, whose tokens are `x`."""
        tracing = torch.compiler.is_compiling()
        if isinstance(price, Tensor) and price.ndim:
            price = price[group.samples]
        elif not (tracing or watched or price):
            return _Outcome(group, x, [], [])
        outcome, entry = _Outcome(group, x, [], []), group
        for fewest in _ROUND_TOKENS:
            if not entry.may_exceed(fewest) or not outcome.group.may_exceed(_ROUND_TOKENS[0]):
                break
            group, x = outcome.group, outcome.x.float()
            sensitivities, bids, partners = self._bids(x.detach(), group)
            active = None
            if entry.may_fall_to(fewest) or group.may_fall_to(_ROUND_TOKENS[0]):
                active = (entry.totals > fewest) & (group.totals > _ROUND_TOKENS[0])
                bids = bids.where(active[:, None], torch.inf)
            stays = self.auction(bids, Terms(price, None))
            if watched:
                outcome.bids.append((bids, group.flat_places[:, BIDDERS]))
                outcome.flops.append(self._round_flops(group) * (1 if active is None else active))
            if not tracing and stays.all():
                break

            keep = group.sizes > 0
            keep[:, BIDDERS] &= stays
            own = torch.arange(keep.shape[1], device=x.device).expand_as(keep)
            carriers = own.clone()
            carriers[:, BIDDERS] = own[:, BIDDERS].where(stays, partners)
            kept, slots = group.keeping(keep, carriers)
            sensitivity_power, size_power, restoring, _ = self.powers.float()
            weights = sensitivities**sensitivity_power * group.sizes.clamp(min=1) ** size_power
            weights = weights * (group.sizes > 0) if group.ragged else weights
            joined = join(x, weights, slots, kept.sizes.shape[1], restoring)
            outcome = outcome._replace(group=kept, x=joined)
        return outcome

    @torch.no_grad()
    def _bids(self, x: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
        """Every token's sensitivity, with a mean of 1; and the bidders' bids and partners."""
        shares = group.sizes / group.sizes.sum(1, True).clamp(min=1)
        sensitivities = self.bidder(x, shares).clamp_(-_MAX_LOG, _MAX_LOG).exp_()
        mean = (sensitivities * shares)[:, 1:].sum(1, True) / (1 - shares[:, :1])
        sensitivities /= mean.nan_to_num_(1).clamp_(min=math.exp(-_MAX_LOG))
        harm, partners = least_harm(x, group.sizes, sensitivities, group.ragged)
        return sensitivities, harm.mul_(self.log_level.float().exp()), partners

    def _run(
        self, group: Group, x: Tensor, looking: Tensor | None, named: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """Run the block on any `looking` tokens, then `x`, which weigh about their sizes."""
        sizes, hides, bias = group.sizes, group.ragged or looking is not None, None
        if looking is not None:
            x, sizes = torch.cat([looking, x], 1), F.pad(sizes, (looking.shape[1], 0))
        if hides or group.joined:
            bias = (sizes.clamp(min=1).log() * self.powers[3]).to(linear_dtype(x))
            bias = bias.where(sizes > 0, torch.finfo(bias.dtype).min) if hides else bias
        if not (nested := self.meter.nested):
            return self.block.run(x, bias, named)
        real = self.block.turn(sizes > 0) if group.ragged and looking is None else None
        with _prices_of(nested, group):
            return with_mask(nested, real, self.block.run, x, bias, named)

    def _round_flops(self, group: Group) -> Tensor:
        (by_token, by_sample), tokens = self.bidder.flops, group.totals
        pairs = (tokens // 2) * ((tokens - 1) // 2)
        return by_sample + by_token * tokens + 2 * self.dim * pairs

    def _decision(self, batch: Batch, outcomes: list[_Outcome]) -> Decision:
        """A token wins if the block runs on it. Its weight is its size, and its bid its lowest."""
        sizes = batch.spread([group.sizes for group in batch.groups])
        carriers = batch.spread([group.places for group in batch.groups], padding=-1)
        won = carriers == torch.arange(sizes.shape[1], device=sizes.device)
        bids, flops = torch.full_like(sizes, torch.inf).flatten(), carriers.new_zeros(len(sizes))
        for outcome in outcomes:
            for (offers, places), spent in zip(outcome.bids, outcome.flops, strict=True):
                bids = bids.scatter_reduce(0, places.flatten(), offers.flatten(), "amin")
                flops = flops.index_add(0, outcome.group.samples, spent)
        routing = Routing(*(t.reshape(-1, 1) for t in (bids, won, sizes * won)))
        real = None if batch.real is None else batch.real.flatten()
        origins = torch.cat(
            [self.block.turn(group.flat_places).flatten() for group in batch.groups]
        )
        return Decision(routing, sizes.shape, real, [carriers, flops, origins])

    @property
    def auction(self) -> Auction:
        return cast(Auction, self._modules["auction"])

    @property
    def usual_costs(self) -> tuple[float, ...]:
        return (self.meter.costs.full(self.length),)

    @property
    def reach(self) -> tuple[float, float]:
        return 0, self.usual_costs[0]

    @property
    def routed_parts(self) -> list[nn.Module]:
        return [child for child in self.block.module.children() if child is not self]

    def carriers(self, decision: Decision) -> Tensor:
        return decision.details[0]

    def origins(self, decision: Decision) -> Tensor:
        return decision.details[2]

    def bill(self, decision: Decision) -> Bill:
        costs, (carriers, flops) = self.meter.costs, (t.cpu() for t in decision.details[:2])
        real, won = (carriers >= 0).double(), decision.routing.won.cpu().view_as(carriers).double()
        lengths = real.sum(1, True)
        parts = (
            won * costs.own(won.sum(1, True)),
            real * flops[:, None] / lengths.clamp(min=1),
            torch.zeros_like(real),
            real * costs.full(lengths),
        )
        return Bill(*(part.flatten() for part in parts))

    def spending(self, decision: Decision, unit: float) -> Spending:
        costs, (bids, won, _) = self.meter.costs, decision.routing
        real = decision.details[0] >= 0

        def charges(cost: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
            each = cost(tokens.sum(1, True).float()) / unit
            return each.round().long().expand_as(real).flatten()

        running = won.view_as(real)
        spent, offered = charges(costs.own, running) * won[:, 0], bids.isfinite()
        # A token that loses here is gone from the later blocks too.
        steps = (self.depth - self.index) * charges(costs.full, running)[:, None] * offered
        fixed = spent - (steps * won)[:, 0]
        return Spending(
            spent, charges(costs.full, real), fixed, self.auction.limits(bids, None), steps
        )

    def extra_repr(self) -> str:
        return f"block {self.index + 1} of {self.depth}"


def _same(a: Any, b: Any) -> bool:
    """Whether two blocks got the same mask. A checkpoint or FSDP may have copied it."""
    comparable = (
        isinstance(a, Tensor) and isinstance(b, Tensor) and not torch.compiler.is_compiling()
    )
    return a is b or (comparable and torch.equal(a, b))


def _in_full(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"A block runs on every token, and saves no time: {reason}.", stacklevel=2)


def _prices_of(layers: list[RoutedLayer], group: Group) -> AbstractContextManager[None]:
    """Give the routed layers in a block the prices of this group's samples, if each has its own."""
    if torch.compiler.is_compiling():  # There is one group, with every sample in its place.
        return nullcontext()
    own = {layer.taps: PRICES.get(layer.taps) for layer in layers}
    return PRICES.holding(
        {
            taps: price.of(group.samples.tolist(), group.batch_size)
            for taps, price in own.items()
            if isinstance(price, SamplePrices)
        }
    )
