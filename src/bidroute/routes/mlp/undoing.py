"""The stock model that a converted one came from, as a copy that shares most of its weights."""

import warnings
from contextlib import ExitStack

import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.probes import copy_sharing
from bidroute._utils.wrappers import unwrap_forward
from bidroute.core.layer import RoutedLayer
from bidroute.core.masks import unbind_mask
from bidroute.routes.mlp.stacked import ConvertedLayer, replace
from bidroute.routes.mlp.stock import EXPERTS, linear_names, under
from bidroute.routes.mlp.twin import any_order
from bidroute.routes.tokens.blocks import NAME
from bidroute.routes.tokens.layer import TokenAuction


def stock_copy(model: nn.Module) -> nn.Module | None:
    """None if some routed layer has no stock form, as one that was built by hand."""
    copy = unbind_mask(copy_sharing(model))
    for module in copy.modules():
        if isinstance(module, TokenAuction):
            unwrap_forward(module.block.module, module)
    for name, module in list(unbind_mask(copy).named_modules()):  # Either may wrap the other.
        if isinstance(module, TokenAuction):
            delattr(module.block.module, NAME)
        elif isinstance(module, ConvertedLayer):
            experts = under(module.state_dict(), EXPERTS)
            if "up" not in experts:  # They are in int8.
                return None
            states = module.twin.join(
                experts, module.bias.data, module.order or any_order(experts["down"])
            )
            if states is None:
                return None
            projections = *module.twin.ups, module.twin.down
            names = linear_names(name, module.record()["ups"])
            for each, state, projection in zip(names, states, projections, strict=True):
                weight = state["weight"].T if projection.transposed else state["weight"]
                replace(copy, each, _linear(weight, state.get("bias")), ExitStack())
    if any(isinstance(module, RoutedLayer) for module in copy.modules()):
        return None
    _fuse(copy)
    return copy


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    state = {"weight": weight} | ({} if bias is None else {"bias": bias})
    linear.load_state_dict(state, assign=True)
    return linear


def _fuse(model: nn.Module) -> None:
    """Undo `unfuse`, since the stock model would run on torch's fused path."""
    for module in reversed(list(model.modules())):
        if isinstance(module, nn.TransformerEncoderLayer):
            own = module.activation
            relu = own is F.relu or isinstance(own, nn.ReLU)
            module.activation_relu_or_gelu = (
                1 if relu else 2 * (own is F.gelu or isinstance(own, nn.GELU))
            )
        elif isinstance(module, nn.TransformerEncoder):
            with warnings.catch_warnings(action="ignore"):
                fresh = nn.TransformerEncoder(
                    module.layers[0], 0, None, module.enable_nested_tensor
                )
            module.use_nested_tensor = fresh.use_nested_tensor
