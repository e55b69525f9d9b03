"""Prices and balance state in PEFT's adapters."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from bidroute._torch import unwrapped_name
from bidroute.routers import Auction, Router

# PEFT saves a module that it has copied, with its buffers.
_COPIED = {"modules_to_save", "original_module"}


def with_prices(
    select: Callable[..., dict[str, Tensor]],
    model: nn.Module,
    state_dict: Mapping[str, Tensor] | None = None,
    *args: Any,
    **kwargs: Any,
) -> dict[str, Tensor]:
    """What PEFT's `select` takes for an adapter, and the state that a controller has steered.

    PEFT loads every entry that an adapter has, so only saving needs this.
    """
    steered = {
        f"{name}.{key}": buffer
        for name, module in model.named_modules()
        if isinstance(module, Auction | Router) and not _COPIED.intersection(name.split("."))
        for key, buffer in module.named_buffers(recurse=False)
    }
    state = model.state_dict() if state_dict is None else state_dict
    names = map(unwrapped_name, steered)
    return select(model, state_dict, *args, **kwargs) | {k: state[k] for k in names if k in state}
