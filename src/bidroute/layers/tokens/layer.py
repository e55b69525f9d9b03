"""The auction before one block."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.precision import linear_dtype, without_autocast
from bidroute._utils.wrapping import wrap_forward
from bidroute.layers.base import Bill, RoutedLayer, Spending
from bidroute.layers.masks import with_mask
from bidroute.layers.records import Added
from bidroute.layers.taps import PRICES, Decision, SamplePrices
from bidroute.layers.tokens.arrival import Arrival, send
from bidroute.layers.tokens.blocks import NAME, Block, Convention
from bidroute.layers.tokens.costs import BlockMeter
from bidroute.layers.tokens.groups import Batch, Group, changed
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


class _Run(NamedTuple):
    """One call of the block."""

    group: Group
    ran: Group  # with any padding that is read
    y: Tensor  # [b, n, D]
    padding: Tensor | None  # [b, L, D], the output where it is read
    like: Any  # what the block returned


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
        self.arrival = Arrival(self.block, first=index == 0)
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
        # Measure now, since sharded weights cannot run outside a pass. If the block cannot run yet,
        # whoever needs its costs will measure them, or get the error.
        with suppress(RuntimeError, ValueError):
            _ = self.meter.costs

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
        batch = self.arrival(given, named)
        if batch is None:
            out = stock(*args, **kwargs)
            if not watched:
                return out
            batch = Batch.of(x)
            decision = self._decision(batch, [], batch.groups)
            return block.wrap(self.taps.report(decision, self.training, block.unwrap(out)), out)

        price = self.taps.price(self.auction.price, x, x.shape[:1])
        outcomes, runs = [], []
        for group in batch.groups:
            with without_autocast(x):
                outcome = self._hold(group, group.gather(x), price, watched)
            outcomes.append(outcome)
            for part, rows in outcome.group.split():
                kept = outcome.x if rows is None else outcome.x[rows, : part.sizes.shape[1]]
                runs.append(self._run(part, kept.to(x.dtype), x, batch.read, named))

        batch, like = changed(batch, groups=[run.group for run in runs]), runs[0].like
        y = batch.spread([run.y for run in runs])
        if batch.read is not None:
            padding = batch.by_sample([run.padding for run in runs if run.padding is not None])
            y = padding.where(batch.read[..., None], y)
        if watched:
            decision = self._decision(batch, outcomes, [run.ran for run in runs])
            y = self.taps.report(decision, self.training, y)
        out = block.wrap(y, like)
        if self.index + 1 < self.depth:
            send(batch, out[0] if isinstance(out, tuple) else out)
        return out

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
            # The group holds a round if any sample needs it. The others' tokens all stay.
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

            own = torch.arange(x.shape[1], device=x.device).expand_as(group.sizes)
            carriers = own.clone()
            carriers[:, BIDDERS] = own[:, BIDDERS].where(stays, partners)
            keep, sizes = carriers == own, group.sizes
            if group.ragged:
                keep, sizes = keep & (sizes > 0), sizes.clamp(min=1)
            kept, slots = group.keeping(keep, carriers)
            sensitivity_power, size_power, restoring, _ = self.powers.float().unbind()
            weights = sensitivities.pow(sensitivity_power) * sizes.pow(size_power)
            weights = weights * (group.sizes > 0) if group.ragged else weights
            joined = join(x, weights, slots, kept.sizes.shape[1], restoring)
            outcome = changed(outcome, group=kept, x=joined)
        return outcome

    @torch.no_grad()
    def _bids(self, x: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
        """Every token's sensitivity, up to a factor; and the bidders' bids and partners."""
        shares = F.normalize(group.sizes, p=1)
        sensitivities = self.bidder(x, shares).clamp_(-_MAX_LOG, _MAX_LOG).exp_()
        harm, partners = least_harm(x, group.sizes, sensitivities, group.ragged)
        # Harm counts against the sample's mean sensitivity, without that of the first token.
        others = F.normalize(group.sizes[:, 1:], p=1)
        mean = torch.linalg.vecdot(others, sensitivities[:, 1:])
        return sensitivities, harm.mul_((self.log_level.float().exp() / mean)[:, None]), partners

    def _run(
        self, group: Group, kept: Tensor, x: Tensor, read: Tensor | None, named: dict[str, Any]
    ) -> _Run:
        """Run the block on a group's `kept` tokens, and on the padding of `x` that is `read`."""
        if read is None:
            y, like = self._call(group, kept, group.sizes, named)
            return _Run(group, group, y, None, like)
        # Such padding looks on: it sees the tokens, and is hidden from all.
        looking = group.onlookers(read)
        places = torch.cat([looking.places, group.places], 1)
        sizes = torch.cat([looking.sizes, group.sizes], 1)
        ran, width = changed(group, places=places, sizes=sizes, counts=None), looking.sizes.shape[1]
        tokens = torch.cat([looking.gather(x), kept], 1)
        y, like = self._call(ran, tokens, F.pad(group.sizes, (width, 0)), named)
        padding = y.gather(1, looking.owners[..., None].expand(-1, -1, y.shape[2]))
        return _Run(group, ran, y.narrow(1, width, kept.shape[1]), padding, like)

    def _call(
        self, group: Group, x: Tensor, heft: Tensor, named: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """Call the block on `x`, whose tokens count about `heft` times in attention."""
        bias = None
        if group.ragged:
            bias = (heft.clamp(min=1).log() * self.powers[3]).to(linear_dtype(x))
            bias = bias.where(heft > 0, torch.finfo(bias.dtype).min)
        elif group.joined:
            bias = torch.xlogy(self.powers[3], heft).to(linear_dtype(x))
        if not (nested := self.meter.nested):
            return self.block.run(x, bias, named)
        real = self.block.turn(group.sizes > 0) if group.ragged else None
        with _prices_of(nested, group, self.length_first):
            return with_mask(nested, real, self.block.run, x, bias, named)

    def _round_flops(self, group: Group) -> Tensor:
        (by_token, by_sample), tokens = self.bidder.flops, group.totals
        pairs = (tokens // 2) * ((tokens - 1) // 2)
        return by_sample + by_token * tokens + 2 * self.dim * pairs

    def _decision(self, batch: Batch, outcomes: list[_Outcome], ran: list[Group]) -> Decision:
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
        origins = torch.cat([self.block.turn(group.flat_places).flatten() for group in ran])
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


def _prices_of(
    layers: list[RoutedLayer], group: Group, length_first: bool
) -> AbstractContextManager[None]:
    """Give the routed layers in a block the prices of this group's samples, if each has its own."""
    if torch.compiler.is_compiling():  # There is one group, with every sample in its place.
        return nullcontext()
    own = {layer.taps: PRICES.get(layer.taps) for layer in layers}
    return PRICES.holding(
        {
            taps: price.of(group.samples.tolist(), group.batch_size, not length_first)
            for taps, price in own.items()
            if isinstance(price, SamplePrices)
        }
    )
