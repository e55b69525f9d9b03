"""A price between the router and the experts of one of transformers' blocks."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.precision import constant
from bidroute._utils.threads import PerThread
from bidroute.hf.experts import IMPLEMENTATION, on_the_interface, parameters_of, use_kernels
from bidroute.layers import padding
from bidroute.layers.base import Bill, RoutedLayer, Spending
from bidroute.layers.records import Added
from bidroute.layers.taps import Decision
from bidroute.routers import Auction, Routing
from bidroute.routers.auction import Terms


class _Winners(NamedTuple):
    """Which token each row that the experts got is from."""

    tokens: Tensor
    total: int


class PricedGate(RoutedLayer, Added):
    """Lets the k experts that a model's own router chose for a token bid to run.

    At price 0 they all do, with their own weights. The one of most weight always runs. Padding
    counts in no statistic, but runs like any token: a model may read it, or put a loss on it.

    It is a child of the experts, and reaches the model through hooks, since no argument leads
    there: one on the block sees the shape of the tokens, and two on the experts take the losers
    out. `install` registers their removal.

    Args:
        num_experts: The block's routed experts.
        k: How many of them its router chooses for a token.
        cost: The FLOPs of one expert for one token.
        dim: Features of a token.
    """

    settings = ("num_experts", "k")

    def __init__(self, num_experts: int, k: int, cost: int, dim: int) -> None:
        super().__init__(num_experts)
        self.k, self.cost, self.dim = k, cost, dim
        self.ranks = Auction(k, min_experts=1)
        self._shapes: PerThread[torch.Size] = PerThread()
        self._winners: PerThread[_Winners | None] = PerThread()

    @classmethod
    def install(cls, model: nn.Module, name: str, record: dict[str, Any], undo: ExitStack) -> None:
        path, _, child = name.rpartition(".")
        experts = model.get_submodule(path)
        if not on_the_interface(experts) or getattr(experts, "_is_expert_parallel", False):
            raise ValueError(
                f"{path} ({type(experts).__name__}) is spread over ranks, or isn't on "
                "transformers' experts interface. Load it without expert parallelism or MXFP4."
            )
        (block, k), parameters = _block_of(model, path), parameters_of(experts)
        count, _, dim = parameters.up.shape
        # Offloaded weights are on the meta device, and accelerate knows where they will run.
        device = getattr(getattr(experts, "_hf_hook", None), "execution_device", None)
        gate = cls(count, k, parameters.flops, dim).train(experts.training)
        experts.add_module(child, gate.to(parameters.up.device if device is None else device))
        undo.callback(delattr, experts, child)
        undo.enter_context(block.register_forward_pre_hook(gate._note_shape, with_kwargs=True))
        undo.enter_context(experts.register_forward_pre_hook(gate._drop_losers))
        undo.enter_context(experts.register_forward_hook(gate._sum_winners, prepend=True))
        use_kernels(model, experts.config, undo)

    @property
    def auction(self) -> Auction:
        return self.ranks

    @property
    def usual_costs(self) -> tuple[float, ...]:
        return (self.cost,) * self.num_experts

    @property
    def reach(self) -> tuple[float, float]:
        return self.cost, self.k * self.cost

    @property
    def routed_parts(self) -> list[nn.Module]:
        return []

    @property
    def balanced(self) -> bool:
        return True

    def bill(self, decision: Decision) -> Bill:
        winners = decision.details[1].sum(-1).cpu().double()
        real = winners.sign()
        router = 2 * self.dim * self.num_experts
        return Bill(winners * self.cost, real * router, real * 0, real * sum(self.usual_costs))

    def spending(self, decision: Decision, unit: float) -> Spending:
        (bids, won), charge = decision.details, round(self.cost / unit)
        spent = won.sum(-1) * charge
        charges = constant((charge,) * self.k, torch.int64, won.device)
        dense, fixed = (torch.full_like(spent, n * charge) for n in (self.num_experts, 1))
        return Spending(spent, dense, fixed, *self.ranks.demand(bids, None, charges))

    def record(self) -> dict[str, Any]:
        mask = None if self.bound_mask is None else self.bound_mask[1:]
        return {"num_experts": self.num_experts, "k": self.k, "mask": mask}

    def forward(self, index: Tensor, weights: Tensor, shape: torch.Size) -> tuple[Tensor, ...]:
        """Return the `index` and new `weights` of each token's choices, and which of them won."""
        if index.shape[1] != self.k:
            raise ValueError(
                f"The router chose {index.shape[1]} experts a token, and swap_experts found k = "
                f"{self.k}. Set k before swap_experts, or lower it with set_compute."
            )
        order = weights.argsort(dim=-1, descending=True, stable=True)
        index, gate = index.gather(1, order), weights.gather(1, order)
        gate = gate.to(torch.promote_types(gate.dtype, torch.float32))
        total = gate.sum(-1, True)
        steps = constant(tuple(0.5**rank for rank in range(self.k)), torch.float32, gate.device)
        bids = steps * (1 + gate / total.clamp(min=1e-20))
        price = self.taps.price(self.ranks.price, gate, shape)
        won = self.ranks.call.during(Terms(price, None), self.ranks, bids)
        kept = gate * won
        gate = kept * ((total + 1e-20) / (kept.sum(-1, True) + 1e-20)).sqrt()
        if self.taps.wanted(self.training):
            decision = self._decision(index, Routing(bids, won, gate), shape)
            gate = self.taps.report(decision, self.training, gate)
        return index, gate.to(weights.dtype), won

    def _decision(self, index: Tensor, by_rank: Routing, shape: torch.Size) -> Decision:
        if self.stated_mask.values:
            mask = self.stated_mask.values[-1]
        else:
            mask = None if self.bound_mask is None else self.bound_mask.read(shape)
        real = None if mask is None else padding.real_items(mask, shape).to(index.device)
        bids, won, weights = (t if real is None else t * real[:, None] for t in by_rank)
        zeros = bids.new_zeros(index.shape[0], self.num_experts)
        spread = [zeros.scatter_add(1, index, t.to(zeros)) for t in (bids, won, weights)]
        routing = Routing(spread[0], spread[1] > 0, spread[2])
        return Decision(routing, shape, real, [bids.detach(), won])

    def _note_shape(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._shapes.values[:] = [(args[0] if args else kwargs["hidden_states"]).shape[:-1]]

    def _drop_losers(self, experts: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, index, weights = args
        shapes = [shape for shape in self._shapes.values if math.prod(shape) == x.shape[0]]
        index, weights, won = self(index, weights, shapes[0] if shapes else x.shape[:1])
        self._winners.values[:] = [None]
        if experts.config._experts_implementation == IMPLEMENTATION:
            return x, index.where(won, self.num_experts), weights
        # Other implementations run every choice, so each winner gets a row of its own.
        tokens, ranks = won.nonzero().unbind(1)
        if len(tokens) in (0, won.numel()):
            return x, index, weights
        self._winners.values[:] = [_Winners(tokens, len(x))]
        return x[tokens], index[tokens, ranks, None], weights[tokens, ranks, None]

    def _sum_winners(self, _: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> Tensor:
        if (winners := self._winners.values.pop()) is None:
            return out
        rows = out.to(torch.promote_types(out.dtype, torch.float32))
        sums = rows.new_zeros(winners.total, out.shape[1]).index_add_(0, winners.tokens, rows)
        return sums.to(out.dtype)


def _block_of(model: nn.Module, name: str) -> tuple[nn.Module, int]:
    """The nearest module around these experts that has a router, and that router's k."""
    path = name
    while path:
        block = model.get_submodule(path := path.rpartition(".")[0])
        for holder in (block, *block.children()):
            # Gemma's router reads its k from the config.
            k = getattr(getattr(holder, "config", None), "top_k_experts", None)
            if isinstance(k := getattr(holder, "top_k", k), int):
                return block, k
    raise ValueError(f"No router around {name!r} has a top_k. Pass the whole model.")
