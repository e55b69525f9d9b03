"""Our kernels and our dial for transformers' own mixture-of-experts models."""

import warnings
from contextlib import ExitStack

from torch import nn

from bidroute.core.masks import attach_mask
from bidroute.experts.int8 import on_the_interface
from bidroute.routes.gates.interface import refusal
from bidroute.routes.gates.layer import PricedGate
from bidroute.runtimes.int8 import warn_of_float_experts


def swap_experts(model: nn.Module) -> nn.Module:
    """Give a published MoE model our kernels and a dial. It works in place and returns `model`.

    Each block keeps its router, shared experts and weights, so outputs, gradients and auxiliary
    loss stay the same. After `calibrate` or `fit_gates`, `set_compute` runs from 1 to k experts a
    token. Experts that our kernels can't compute stay on transformers' own, with a warning, and get
    the dial too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    found = {name: module for name, module in model.named_modules() if on_the_interface(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts on transformers' experts interface. For a "
            "dense model, use bidroute.convert. For one in MXFP4, load it dequantised."
        )
    if any(isinstance(module, PricedGate) for module in model.modules()):
        raise ValueError(f"This {type(model).__name__} has its dial already. Call calibrate next.")
    with ExitStack() as undo:
        for name in found:
            PricedGate.install(model, f"{name}.priced_gate", {}, undo)
        attach_mask(model, "attention_mask", undo, guess=True)
        for kind, lacking in sorted({(type(m).__name__, refusal(m) or "") for m in found.values()}):
            if lacking:
                warnings.warn(
                    f"bidroute has no kernel for {kind}, which has {lacking}. The model stays on "
                    "transformers' kernels, and the dial works with those.",
                    stacklevel=2,
                )
        undo.pop_all()
    warn_of_float_experts(model)
    return model
