"""A price between the router and the experts of one of transformers' blocks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from bidroute._torch import buffers_of
from bidroute._utils.hooks import unhooked
from bidroute._utils.passes import unobserved
from bidroute._utils.probes import device_of
from bidroute._utils.reruns import PerCall
from bidroute._utils.tensors import constant
from bidroute._utils.threads import PerThread
from bidroute._utils.wrappers import unwrap_forward, wrap_forward
from bidroute.checkpoint.records import Records
from bidroute.core import padding
from bidroute.core.auction import Terms
from bidroute.core.context import Decision, SamplePrices
from bidroute.core.layer import Bill, Spending
from bidroute.experts.int8 import on_the_interface
from bidroute.kernels import routing
from bidroute.kernels.routing import Gate
from bidroute.routers import Auction, Routing
from bidroute.routes.gates import replay
from bidroute.routes.gates.bidder import LEAST_SHARE, ChoiceBidder
from bidroute.routes.gates.interface import on_our_kernels, parameters_of, run_winners, use_kernels
from bidroute.routes.route import AddedLayer, host_of


class PricedGate(AddedLayer):
    """Lets the k experts that a model's own router chose for a token bid to run.

    At price 0 they all do, with their own weights, and the best bidder always does. Padding counts
    in no statistic, but runs like any token: a model may read it, or put a loss on it.

    It is a child of the experts. The model's code doesn't call it, so `attach` wraps the `forward`
    of the experts, and of the decoder layer, which alone knows the tokens' shape and positions. For
    `replay`, it also wraps the block that holds the router.

    Args:
        dim: Features of a token.
        num_experts: The block's routed experts.
        k: How many of them its router chooses for a token.
        cost: The FLOPs of one expert for one token.
        normalizes: Whether the router scales the chosen weights to a fixed sum.
        least_share: As in `ChoiceBidder`.

    Attributes:
        power: Winners' weights grow by the factor that would make up for the losers', to this
            power. It starts at 0.5 where the router normalises, and else at 0.
    """

    power: Tensor
    settings = ("num_experts", "k")

    def __init__(
        self, dim: int, num_experts: int, k: int, cost: int, normalizes: bool, least_share: float
    ) -> None:
        super().__init__(num_experts)
        self.dim, self.k, self.cost, self.normalizes = dim, k, cost, normalizes
        self.register_buffer("power", torch.empty((), dtype=torch.float32))
        self.bidder = ChoiceBidder(dim, num_experts, k, least_share)
        self.choices = Auction(k, min_experts=1)
        self._first_tokens = PerCall()  # [batch, length], from the decoder layer
        self._recorded: PerThread[Tensor] = PerThread()  # [tokens, k], from the block
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forget any fit, so that a price lowers k."""
        self.power.fill_(0.5 if self.normalizes else 0)
        self.bidder.reset_parameters()

    @classmethod
    def from_saved(cls, model: nn.Module, name: str, record: dict[str, Any]) -> Self:
        experts = host_of(model, name)
        if not on_the_interface(experts) or getattr(experts, "_is_expert_parallel", False):
            raise ValueError(
                f"{name.rpartition('.')[0]} ({type(experts).__name__}) is spread over ranks, or "
                "isn't on transformers' experts interface. Load it without expert parallelism or "
                "MXFP4."
            )
        parameters = parameters_of(experts)
        count, _, dim = parameters.up.shape
        _, k, normalizes = _router_settings(_around(model, name))
        least_share = record.get("least_share", LEAST_SHARE)
        return cls(dim, count, k, parameters.flops, normalizes, least_share).to(device_of(experts))

    def attach(self, model: nn.Module, name: str) -> None:
        experts, around = host_of(model, name), _around(model, name)
        layers = [each for each in around if isinstance(each, GradientCheckpointingLayer)]
        self._wrappers: list[tuple[nn.Module, Callable[..., Any]]] = [
            (experts, partial(self._around_experts, experts)),
            (_router_settings(around)[0], self._around_block),
            *((layer, self._around_layer) for layer in layers[:1]),
        ]
        for module, wrapper in self._wrappers:
            wrap_forward(module, wrapper, ExitStack())

    def detach(self, model: nn.Module, name: str) -> None:
        for module, wrapper in self._wrappers:
            unwrap_forward(module, wrapper)

    @classmethod
    def install(cls, model: nn.Module, name: str, found: Records, undo: ExitStack) -> None:
        super().install(model, name, found, undo)
        use_kernels(model, host_of(model, name).config, undo)

    @property
    def auction(self) -> Auction:
        return self.choices

    @property
    def usual_costs(self) -> tuple[float, ...]:
        return (self.cost,) * self.num_experts

    @property
    def reach(self) -> tuple[float, float]:
        return self.cost, self.k * self.cost

    @property
    def balanced(self) -> bool:
        return True

    def outcome(self, decision: Decision) -> Tensor:
        _, won, index = decision.details
        return replay.outcome(index, won)

    @property
    def outcome_size(self) -> int:
        return self.k

    def replay_refusal(self, most_winners: int) -> str | None:
        return None

    def bill(self, decision: Decision) -> Bill:
        winners = decision.details[1].sum(-1).cpu().double()
        real = winners.sign()
        router = 2 * self.dim * self.num_experts
        dense = real * sum(self.usual_costs)
        return Bill.counted(winners * self.cost, real * router, real * 0, dense)

    def spending(self, decision: Decision, unit: float) -> Spending:
        (bids, won, _), charge = decision.details, round(self.cost / unit)
        spent = won.sum(-1) * charge
        charges = constant((charge,) * self.k, torch.int64, won.device)
        dense, fixed = (torch.full_like(spent, n * charge) for n in (self.num_experts, 1))
        return Spending(spent, dense, fixed, *self.choices.demand(bids, None, charges))

    def record(self) -> dict[str, Any]:
        mask = None if self.context.bound_mask is None else self.context.bound_mask[1:]
        return {name: getattr(self, name) for name in self.settings} | {
            "mask": mask,
            "least_share": self.bidder.least_share,
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self.settings)

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's choices in order of weight, their new weights, and which won."""
        if index.shape[1] != self.k:
            raise ValueError(
                f"The router chose {index.shape[1]} experts a token, and swap_experts found k = "
                f"{self.k}. Set k before swap_experts, or lower it with set_compute."
            )
        first, real = self._tokens(x)
        dtype = torch.promote_types(weights.dtype, torch.float32)
        chosen, order = weights.to(dtype).sort(dim=-1, descending=True, stable=True)
        index = index.gather(1, order)
        bids = self.bidder(x, index, chosen, first.reshape(-1, 1))
        price = self.context.price(self.choices.price, x, first.shape)
        won = self.choices.call.during(Terms(price, None), self.choices, bids)
        if self._recorded.values:
            won = replay.winners(index, won, self._recorded.values[-1])
        kept = chosen * won
        before, after = (t.abs().sum(-1, True) + 1e-12 for t in (chosen, kept))
        kept = kept * (before / after) ** self.power
        if self.context.wanted(self.training):
            # The balance loss reaches the model's router as if bids were in step with weights.
            live = bids * ((chosen.abs() + 1e-12) / (chosen.detach().abs() + 1e-12))
            decision = self._decision(index, Routing(live, won, kept), first.shape, real)
            kept = self.context.report(decision, self.training, kept)
        return index, kept.to(weights.dtype), won

    def for_a_kernel(self, tokens: int) -> Gate | None:
        """What decides for so many tokens on the CPU, unless `forward` must: someone looks on."""
        context, bidder, auction = self.context, self.bidder, self.choices
        if context.wanted(self.training) or context.replays or not unhooked(self, bidder, auction):
            return None
        if isinstance(price := context.own_price, SamplePrices) or not self.power.is_cpu:
            return None
        if not (
            rules := auction.rules(Terms(auction.price if price is None else price, None))
        ).plain:
            return None
        first = (self._first_tokens.values or [None])[-1]
        if first is None or first.numel() != tokens:
            first = torch.zeros(tokens, dtype=torch.bool, device="cpu")
        own = buffers_of(bidder)
        fields: list[Any] = [own[name] for name in Gate._fields[:5]]
        fields += self.power, first.contiguous(), bidder.least_share, rules
        return Gate(*fields)

    def _few(self, x: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor] | None:
        """For a few tokens, `forward` in a kernel. A loser's number is one past the last."""
        if (
            not routing.serving(self)
            or not routing.suits(x, (weights,))
            or x.shape[1:] != (self.dim,)
        ):
            return None
        usual = index.dtype == torch.int64 and index.is_contiguous() and unobserved(index)
        if not usual or not index.shape == weights.shape == (x.shape[0], self.k):
            return None
        from bidroute.kernels.cpu.gates import sifted

        gate = self.for_a_kernel(x.shape[0])
        return None if gate is None else sifted(x, index, weights, gate)

    def _tokens(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Which rows of `x` start a sequence, in the tokens' own shape, and which are real."""
        first = (self._first_tokens.values or [None])[-1]
        if first is None or first.numel() != x.shape[0]:  # Images may have experts of their own.
            return x.new_zeros(x.shape[0], dtype=torch.bool), None
        mask = self.context.mask(first.shape)
        real = None if mask is None else padding.real_items(mask, first.shape).to(x.device)
        return first.to(x.device), real

    def _decision(
        self, index: Tensor, by_rank: Routing, shape: torch.Size, real: Tensor | None
    ) -> Decision:
        bids, won, weights = (t if real is None else t * real[:, None] for t in by_rank)
        zeros = bids.new_zeros(index.shape[0], self.num_experts)
        spread = [zeros.scatter_add(1, index, t.to(zeros)) for t in (bids, won, weights)]
        by_expert = Routing(spread[0], spread[1] > 0, spread[2])
        return Decision(by_expert, shape, real, [bids.detach(), won, index])

    def _around_layer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x, positions = args[0] if args else kwargs["hidden_states"], kwargs.get("position_ids")
        if x.ndim < 3:  # A vision tower's patches come flat.
            return forward(*args, **kwargs)
        if positions is None or positions.ndim != 2 or positions.shape[1] != x.shape[1]:
            first = x.new_zeros(x.shape[:2], dtype=torch.bool)
        else:
            first = positions.logical_not()
            if first.shape[0] != x.shape[0] or first.device != x.device:
                first = first.to(x.device).expand(x.shape[:2])
            if (mask := self.context.mask(first.shape)) is not None:
                # Unless they are given, positions count the padding on the left.
                real = mask.to(first)
                first = real & (first | F.pad(~real[:, :-1], (1, 0)))
        self._first_tokens.expect(first)
        return self._first_tokens.during(first, partial(forward, *args, **kwargs))

    def _around_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.context.replays:
            return forward(*args, **kwargs)
        x = (args[0] if args else kwargs["hidden_states"]).flatten(0, -2)
        first, real = self._tokens(x)
        recorded = self.context.recorded(x, first.shape, real, self.k)
        if recorded is None:
            return forward(*args, **kwargs)
        with replay.RecordedChoices(recorded, self.num_experts):
            return self._recorded.during(recorded, partial(forward, *args, **kwargs))

    def _around_experts(
        self,
        experts: Any,
        forward: Callable[..., Tensor],
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        tensors = hidden_states, top_k_index, top_k_weights
        if on_our_kernels(experts) and (few := self._few(*tensors)):
            return forward(hidden_states, *few)
        index, weights, won = self(*tensors)
        return run_winners(experts, forward, hidden_states, index, weights, won)


def _around(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules around the experts of the gate of this name, the innermost first."""
    parts = name.split(".")[:-1]
    return [model.get_submodule(".".join(parts[:end])) for end in reversed(range(len(parts)))]


def _router_settings(around: list[nn.Module]) -> tuple[nn.Module, int, bool]:
    """The nearest module `around` experts with a router, its k, and whether it normalises."""
    for block in around:
        for router in (*block.children(), block):
            # Gemma's router reads its k from the config.
            k = getattr(getattr(router, "config", None), "top_k_experts", None)
            if isinstance(k := getattr(router, "top_k", k), int):
                return block, k, bool(getattr(router, "norm_topk_prob", True))
    raise ValueError("These experts have no router with a top_k beside them. Pass the whole model.")
