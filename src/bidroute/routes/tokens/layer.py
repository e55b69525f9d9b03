"""The auction before one block."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from bidroute._torch import children_of
from bidroute._utils.passes import exporting_in_python, refuse_recording
from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import without_autocast
from bidroute.checkpoint.records import absolute
from bidroute.core.context import Decision
from bidroute.core.layer import Bill, Spending
from bidroute.routers import Auction, Routing
from bidroute.routes.reader import Reader, path_to_model
from bidroute.routes.route import AddedLayer, host_of
from bidroute.routes.tokens.bidder import TokenBidder
from bidroute.routes.tokens.blocks import NAME, Block, Convention
from bidroute.routes.tokens.calls import BlockRunner, output_of
from bidroute.routes.tokens.costs import BlockMeter, bill, spending
from bidroute.routes.tokens.decoder import shorten, unshorten
from bidroute.routes.tokens.groups import Batch, Group, Sent, surely
from bidroute.routes.tokens.joins import Rules, Spacing
from bidroute.routes.tokens.novelty import Novelty
from bidroute.routes.tokens.prompts import before_the_last, has_cache, reads_last_token
from bidroute.routes.tokens.rounds import ROUND_TOKENS, Outcome, hold, hold_fixed
from bidroute.routes.tokens.stack import StackLink, TokenStack, warn_of_full_run

# The powers of sensitivity and size in a mean's weights, of its restored length, and of its size in
# attention. Fitting starts from these.
_POWERS = (0.5, 1.0, 0.5, 1.0)


# A rotary model's tokens don't say where they stand, so before the first block a word equals its
# repeats, and would join them at any price. Later ones still say little of it.
_APART = 2.0, 0.05
_ROOM = 1024  # bytes, for the roles in a record


class FixedShare(NamedTuple):
    """What `fixed_counts` has measured for one block."""

    kept: float  # of the tokens that come to it
    price: object  # that of the `budget` block in which it was measured, if any


class TokenAuction(AddedLayer):
    """Lets tokens bid to stay, before one block of a transformer. `convert` makes these.

    It is the block's child `token_auction`, and takes the place of the block's `forward`: no hook
    could run the block once for each group of samples. The block's input and output keep their
    shapes. A token that has lost gets its carrier's output, and padding gets zeros.

    Its items are tokens, and its one expert is the block.

    A sample gets the same result alone as in any batch, but for a bid within rounding of the price.
    If a hook makes a joined token differ from its carrier, that sample starts afresh at the next
    block. With a hook inside a block, experts there count padding, so calibrate without one. Blocks
    that are compiled one by one must finish a pass before their thread starts another.

    Attributes:
        bidder: Predicts each token's sensitivity.
        novelty: Raises the bids of a sample that is unlike those that were fitted on.
        log_level: The log of a factor on this block's bids.
        powers: How joined tokens are weighted, in their mean and in attention.
        index: The block's place in its stack.
        depth: How many blocks the stack has.
        length: The tokens of a usual sample.
        holds: Whether tokens bid here. If not, the block only runs on those that are left.
        spacing: How far a token may reach for its partner, and which must stay.
        fixed: Takes the place of the price, inside `fixed_counts`.
    """

    length_steps = ROUND_TOKENS[1:]  # Above each, an exported graph has one more round.
    holds = True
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
        self.novelty = Novelty(dim, device)
        self.log_level = nn.Parameter(self.bidder.readout.new_empty(()), requires_grad=False)
        self.powers = nn.Parameter(self.bidder.readout.new_empty(4), requires_grad=False)
        children_of(self)["auction"] = Auction(1, device=device)  # which the property reads
        self.meter = BlockMeter(self.block, dim)
        self.stack_link = StackLink(TokenStack(), self.block, index)
        self.fixed: FixedShare | None = None
        self.runner = BlockRunner(self.block, self.meter)
        apart = 0 if convention.roles is None else _APART[min(index, 1)]
        self.spacing = Spacing(first=convention.skipped, last=convention.causal, apart=apart)
        self._reader: Reader | None = None
        self._move_record(device, None if convention.roles is None else _ROOM)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Return to a plain mean. Its children reset themselves."""
        self.log_level.data.zero_()
        self.powers.data.copy_(self.powers.new_tensor(_POWERS))

    @property
    def stack(self) -> TokenStack:
        """The tokens' state between blocks. It is this auction's alone until `link` is called."""
        return self.stack_link.stack

    def link(self, other: TokenAuction) -> None:
        """Share the `stack` of `other`, which is before any block of the same list."""
        self.stack_link = StackLink(other.stack, self.block, self.index)

    def on_copy(self, original: Self) -> None:
        super().on_copy(original)
        self.link(original)

    def attach(self, model: nn.Module, name: str) -> None:
        self.block.stock = self.block.module.forward
        super().attach(model, name)
        # Another head may read every token, and so gets them all.
        around = model.get_submodule(path_to_model(model, name))
        if type(around).__name__ == self.block.convention.reader:
            self._reader = self._reader or Reader.enlist(around)
        if decoder := self._decoder(model, name):
            shorten(decoder)
        # The blocks of one list share one stack, which the first to come brings.
        siblings = host_of(model, name.rpartition(".")[0]).children()
        others = (getattr(block, NAME, self) for block in siblings)
        self.link(next((other for other in others if other is not self), self))
        # Measure now, since sharded weights cannot run outside a pass. If the block cannot run yet,
        # whoever needs its costs will measure them, or get the error.
        with Rejection():
            _ = self.meter.costs

    def detach(self, model: nn.Module, name: str) -> None:
        super().detach(model, name)
        if self._reader is not None:
            self._reader.release(model)
            self._reader = None
        if decoder := self._decoder(model, name):
            unshorten(decoder)

    def _decoder(self, model: nn.Module, name: str) -> nn.Module | None:
        """The last auction has charge of it. An encoder may be loaded without its decoder."""
        if not self.block.convention.decoder or self.index + 1 < self.depth:
            return None
        path = absolute(self.block.convention.decoder, name.rsplit(".", 2)[0])
        return dict(model.named_modules()).get(path)

    @classmethod
    def from_saved(cls, model: nn.Module, name: str, record: dict[str, Any]) -> Self:
        convention = Convention.from_record(record["convention"])
        sizes = (record[key] for key in ("dim", "index", "depth", "length"))
        return cls(host_of(model, name), convention, *sizes)

    def record(self) -> dict[str, Any]:
        sizes = {key: getattr(self, key) for key in ("dim", "index", "depth", "length")}
        return {
            "convention": self.block.convention._asdict(),
            **sizes,
            "longest": self.novelty.longest,
            "holds": self.holds,
            "spacing": self.spacing,
        }

    def load_record(self, record: dict[str, Any]) -> None:
        self.length, self.novelty.longest = record["length"], record.get("longest", 0)
        self.holds, self.spacing = record.get("holds", True), Spacing(*record.get("spacing", ()))

    def forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the block, whose own `forward` is `stock`, on the tokens that win."""
        refuse_recording()
        block, reported = self.block, self.context.wanted(self.training)
        given, named = block.parse(args, kwargs)
        if (
            not isinstance(given, Tensor)
            or given.is_nested
            or given.ndim != 3
            or given.shape[2] != self.dim
            or surely(given.numel() == 0)
        ):
            return stock(*args, **kwargs)
        x, fixed, last = block.turn(given), self.fixed is not None, self.index + 1 == self.depth
        batch, watched = None, False
        if self.may_join(named):
            batch, watched = self.stack_link.take(given, named, fixed)
        if last:
            self.stack.drop()
        held = None if batch is None else self._hold(batch, x, reported)
        if held is None:
            out = stock(*args, **kwargs)
            if not reported:
                return out
            batch = Batch.of(x)
            decision = self._decision(batch, [], batch.groups)
            return block.wrap(self.context.report(decision, self.training, block.unwrap(out)), out)

        batch, outcomes = held
        sent, power = None, self.powers[3]
        if watched:
            warn_of_full_run("a hook is on a module inside it")
            batch = batch._replace(groups=[outcome.group for outcome in outcomes])
            y, run = self.runner.run_in_stock_layout(batch, outcomes, x, named, power)
            runs = [run]
        else:
            runs = self.runner.run(batch, outcomes, x, named, power, fixed)
            batch = batch._replace(groups=[run.group for run in runs])
            y = output_of(batch, runs)
            sent = Sent(runs[0].y, runs[0].padding) if exporting_in_python() else None
        if last and block.convention.exposed:
            y = _without_futures(batch, y)
        if reported:
            decision = self._decision(batch, outcomes, [run.ran for run in runs])
            y = self.context.report(decision, self.training, y)
        out = block.wrap(y, runs[0].like)
        if not last:
            y = out[0] if isinstance(out, tuple) else out
            self.stack.leave(self.index, y, batch._replace(sent=sent))
        return out

    def may_join(self, named: dict[str, Any]) -> bool:
        """In a causal stack, the call must read the last token alone."""
        if not self.block.convention.causal:
            return True
        return not self.training and reads_last_token(self._reader) and not has_cache(named)

    def _hold(self, batch: Batch, x: Tensor, reported: bool) -> tuple[Batch, list[Outcome]] | None:
        """Each group's rounds. None if the mask turns out to do more than hide padding."""
        rules, tracing = self.rules, torch.compiler.is_compiling()
        if not self.holds:
            rounds = partial(hold, rules, self.auction, 0.0)
            reported = False
        elif self.fixed is None:
            price = self.context.price(self.auction.price, x, x.shape[:1])
            rounds = partial(hold, rules, self.auction, price)
        elif tracing or self.context.own_price == self.fixed.price:
            rounds = partial(hold_fixed, rules, self.fixed.kept)
        else:
            raise RuntimeError(
                "Inside fixed_counts the tokens have no price for a budget to change. Set the "
                "budget first."
            )
        groups = batch.groups
        if not groups[0].joined:
            groups = [part for group in groups for part, _ in group.split(self.runner.packs(x))]
        with without_autocast(x):
            outcomes = [
                rounds(group, batch.sent.tokens if batch.sent else group.gather(x), reported)
                for group in groups
            ]
        if tracing or self.fixed is not None or outcomes[0].group.counts is not None:
            return batch, outcomes
        if (known := batch.read_back(outcomes[0].group)) is None:
            warn_of_full_run()
            return None
        batch, group = known
        return batch, [
            outcomes[0]._replace(group=group, x=outcomes[0].x[:, : group.sizes.shape[1]])
        ]

    def _decision(self, batch: Batch, outcomes: list[Outcome], ran: list[Group]) -> Decision:
        """A token wins if the block runs on it. Its weight is its size, and its bid its lowest."""
        sizes = batch.spread([group.sizes for group in batch.groups])
        carriers = batch.carriers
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
    def rules(self) -> Rules:
        return Rules(self.bidder, self.log_level, self.powers, self.novelty, self.spacing)

    @property
    def auction(self) -> Auction:
        return cast(Auction, children_of(self)["auction"])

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
        return bill(self.meter.costs, decision)

    def spending(self, decision: Decision, unit: float) -> Spending:
        limits = self.auction.limits(decision.routing.bids, None)
        return spending(self.meter.costs, decision, unit, limits, self.depth - self.index)

    def extra_repr(self) -> str:
        return f"block {self.index + 1} of {self.depth}" + ("" if self.holds else ", no auction")


def _without_futures(batch: Batch, y: Tensor) -> Tensor:
    """NaN for all but the last token of a sample that had a join, so that none is read unawares."""
    carriers = batch.carriers
    real, own = carriers >= 0, torch.arange(y.shape[1], device=y.device)
    joined = (real & (carriers != own)).any(1, True)
    return y.masked_fill((joined & before_the_last(real)).unsqueeze(2), torch.nan)
