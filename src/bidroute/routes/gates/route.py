"""The steps of the route "gates"."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from bidroute.core.masks import attach_mask
from bidroute.experts.int8 import on_the_interface, warn_of_float_experts
from bidroute.pricing.market import Market
from bidroute.routes.gates.bids import fit
from bidroute.routes.gates.interface import refusal, use_kernels
from bidroute.routes.gates.layer import PricedGate
from bidroute.routes.registry import register
from bidroute.routes.route import Layers, NothingToConvert, Route, host_of
from bidroute.routes.task import Task, is_within


@register
class GateRoute(Route):
    """Lets the experts that a published MoE model's routers have chosen bid to run."""

    name, layer = "gates", PricedGate
    screened = False  # It brings our kernels, which save time even if every bid wins.

    def find(self, task: Task) -> Layers:
        return _gates(task.model, task.names)

    def install(self, model: nn.Module, layers: Layers, undo: ExitStack) -> None:
        super().install(model, layers, undo)
        hosts = [host_of(model, name) for name in layers]
        for experts in hosts:
            use_kernels(model, experts.config, undo)
        attach_mask(model, "attention_mask", undo, guess=True)
        for kind, lacking in sorted({(type(m).__name__, refusal(m) or "") for m in hosts}):
            if lacking:
                warnings.warn(
                    f"bidroute has no kernel for {kind}, which has {lacking}. The model stays on "
                    "transformers' kernels, and the dial works with those.",
                    stacklevel=3,
                )

    def fit(self, task: Task, layers: Layers) -> None:
        target = Market(task.model).check_budget("target_compute", task.target)
        fit(task.model, layers, self.sample(task), task.forward, target)

    def first_budget(self, kind: str, items: float) -> float:
        return 0.85

    def tune(self, task: Task, layers: Layers) -> None:
        raise ValueError('The route "gates" tunes no weights. Leave tune_steps out.')


def swap_experts(model: nn.Module) -> nn.Module:
    """Give a published MoE model our kernels and a dial. It works in place and returns `model`.

    Each block keeps its router, shared experts and weights, so outputs, gradients and auxiliary
    loss stay the same. After `calibrate` or `fit_gates`, `set_compute` runs from 1 to k experts a
    token. Experts that our kernels can't compute stay on transformers' own, with a warning, and get
    the dial too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    with ExitStack() as undo:
        GateRoute().install(model, _gates(model, None), undo)
        undo.pop_all()
    warn_of_float_experts(model)
    return model


def _gates(model: nn.Module, within: Sequence[str] | None) -> Layers:
    if any(isinstance(module, PricedGate) for module in model.modules()):
        raise ValueError(f"This {type(model).__name__} has its dial already. Call calibrate next.")
    names = [
        f"{name}.priced_gate"
        for name, module in model.named_modules()
        if on_the_interface(module) and is_within(name, within)
    ]
    if not names:
        raise NothingToConvert(
            f"{type(model).__name__} has no experts on transformers' experts interface. For a "
            "dense model, use bidroute.convert. For one in MXFP4, load it dequantised."
        )
    return {name: PricedGate.from_saved(model, name, {}) for name in names}
