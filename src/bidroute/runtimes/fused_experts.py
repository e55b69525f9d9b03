"""Runs the experts of transformers' MoE models in int8, and with them the usual router."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._torch import parameters_of
from bidroute._utils.hooks import hook_tables, watched
from bidroute._utils.rejections import call_theirs
from bidroute._utils.tensors import mismatch
from bidroute._utils.wrappers import is_patched, wrappers_of
from bidroute.experts.int8 import on_the_interface
from bidroute.kernels import cpu
from bidroute.kernels.decoder import adding
from bidroute.kernels.routing import TopK
from bidroute.runtimes.block_trace import LAYOUTS
from bidroute.runtimes.entrances import Shortcut
from bidroute.runtimes.runtime import plain_rows
from bidroute.runtimes.stand_ins import Trace, Twins, apart, noise, stock_children, unwatched
from bidroute.runtimes.watch import Attributes

_PLAIN = LAYOUTS | {"linear", "float", "type_as", "softmax", "topk", "sum", "div", "div_"}
_GATES = "bidroute.routes.gates."


class FusedExperts:
    """Experts on transformers' interface, whichever implementation its config has chosen."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._table = module, parameters_of(module)
        self._names, self._inside = set(self._table), stock_children(module)
        self._attributes: Attributes | None = None
        self._packed: Any = None

    def packed(self) -> Any:
        """Their `PackedExperts`, if those may take the call under way."""
        # An adapter on a weight takes that out of the table for the length of the call.
        if self._table.keys() != self._names or torch.is_grad_enabled():
            return None
        if watched(before=self._inside, after=self._inside):
            return None
        if self._attributes is None or not self._attributes.holds:
            self._packed = self._pack()
            self._attributes = Attributes([self.module, *self._inside])
        return self._packed

    def __call__(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        x, index, weights = hidden_states, top_k_index, top_k_weights
        if (packed := self.packed()) is None or not plain_rows(x, packed.dim):
            return None
        if not x.ndim == index.ndim == 2 or index.shape[0] != x.shape[0] or not index.numel():
            return None
        if weights.shape != index.shape or not (
            index.is_cpu and plain_rows(weights, index.shape[1])
        ):
            return None
        return packed(x, index.long(), weights)  # type: ignore[no-any-return]

    def _pack(self) -> Any:
        from bidroute.kernels.cpu.int8_experts import PackedExperts
        from bidroute.routes.gates import interface  # It needs transformers.

        experts: Any = self.module
        vars(experts).pop("bidroute_activation", None)  # It may have changed since.
        if interface.refusal(experts) or is_patched(experts):
            return None
        return PackedExperts(interface.parameters_of(experts), experts.bidroute_activation)


class FusedMixture:
    """A block of a router and experts, and of any gate between them, as one kernel.

    It is a function of the block's tokens, which gives None for a call that it cannot make.
    """

    def __init__(self, block: nn.Module, experts: FusedExperts) -> None:
        (self._router,) = (m for m in stock_children(block) if m is not experts.module)
        self._block, self._experts = block, experts
        modules = block, self._router, experts.module
        self._gate = getattr(experts.module, "priced_gate", None)
        self._hooks = hook_tables((None, *modules))
        self._altered = any(map(is_patched, modules)) or not all(
            isinstance(w, Shortcut) or getattr(w, "func", w).__module__.startswith(_GATES)
            for m in modules
            for w in wrappers_of(m)
        )
        self._look()

    @staticmethod
    def experts_in(block: nn.Module) -> nn.Module | None:
        """Its experts, if it has only those and what may be the usual router."""
        own = sorted(stock_children(block), key=on_the_interface)
        if len(own) != 2 or not on_the_interface(own[1]) or any(map(on_the_interface, own[:1])):
            return None
        shapes = [(name, p.ndim) for name, p in own[0].named_parameters()]
        return own[1] if shapes == [("weight", 2)] else None

    def __call__(self, x: Any = None, /, *more: Any, **named: Any) -> Tensor | None:
        return None if more or named else self._run(x, None, None)

    def adding(self, x: Tensor, y: Tensor, factor: float) -> Tensor:
        """`kernels.decoder.adding` for the block."""
        out = self._run(x, y, factor)
        return adding(self._block, x, y, factor) if out is None else out

    def _run(self, x: Any, out: Tensor | None, factor: float | None) -> Tensor | None:
        if self._altered or any(self._hooks) or (packed := self._experts.packed()) is None:
            return None
        if not self._attributes.holds:
            self._look()
        router = self._top_k
        if router is None or not plain_rows(x, packed.dim) or packed.out_dim != packed.dim:
            return None
        if x.ndim != 3 or x.dtype != router.weight.dtype or not x.is_contiguous() or not x.numel():
            return None
        gate = None if self._gate is None else self._gate.for_a_kernel(x.numel() // packed.dim)
        if self._gate is not None and (gate is None or self._gate.k != router.k):
            return None
        out = torch.empty_like(x) if out is None else out
        packed.route(x, router, gate, out, factor)
        return out

    def _look(self) -> None:
        self._attributes = Attributes([self._block, self._router])
        vars(self).pop("_top_k", None)

    @cached_property
    def _top_k(self) -> TopK | None:
        weight = self._router.get_parameter("weight")
        readable = weight.dtype in cpu.DTYPES and weight.is_contiguous()
        packed = self._experts.packed()
        fits = readable and weight.shape == (packed.num_experts, packed.dim)
        return apart(self._recognised, weight) if fits else None

    def _recognised(self, weight: Tensor) -> TopK | None:
        """The router, if the block gives its experts the usual choices and returns their output."""
        made_up, calls = noise(), []
        x, y = made_up(2, 3, weight.shape[1]), made_up(6, weight.shape[1])

        def experts(*args: Tensor) -> Tensor:
            calls.append(args)
            return y

        twins = Twins([self._block, self._router], {self._experts.module: experts})
        own = vars(twins[self._router])["weight"] = made_up(*weight.shape) / weight.shape[1] ** 0.5
        with Trace(_PLAIN, unwatched(twins)) as trace:
            out = call_theirs(twins[self._block].forward, x)
        if not trace.plain or [*map(len, calls)] != [3] or type(out) is not Tensor:
            return None
        tokens, index, weights = calls[0]
        if not (torch.equal(tokens, x.flatten(0, 1)) and torch.equal(out, y.view_as(x))):
            return None
        best = (tokens @ own.T).softmax(1).topk(k := index.shape[1])
        spread = partial(torch.zeros(6, len(own), dtype=torch.float32, device="cpu").scatter, 1)
        for normalizes in True, False:
            ours = best.values / best.values.sum(1, True) if normalizes else best.values
            if mismatch(spread(best.indices, ours), spread(index, weights.float())) < 1:
                return TopK(weight, k, normalizes)
        return None
