"""Keeps transformers' own loader from silently giving a saved model random MLPs."""

import copy
import functools
import sys
from typing import Any

from torch import nn

NOTICE = "load this model with bidroute.hf.from_pretrained"


def guard_saving(routed: type) -> None:
    """If transformers is loaded, have `save_pretrained` guard models with a `routed` layer.

    A layer that is put in by hand cannot see its model, and transformers offers no hook on saving.
    """
    if module := sys.modules.get("transformers.modeling_utils"):
        _wrap_saving(module.PreTrainedModel, routed)


@functools.cache
def _wrap_saving(base: Any, routed: type) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, routed) for module in self.modules()):
            guard_config(self)
        return save(self, *args, **kwargs)

    base.save_pretrained = save_pretrained


def guard_config(model: nn.Module) -> None:
    """Make the transformers models in `model` save a config that only our loader accepts.

    Every transformers model checks this entry of a config that it loads, and quotes it when it
    refuses. The model in memory reads another attribute.
    """
    if hasattr(model, "save_pretrained") and hasattr(model, "main_input_name"):
        shared = getattr(model, "config")  # noqa: B009
        if getattr(shared, "experts_implementation", None) != NOTICE:
            own = copy.copy(shared)  # Other models may have been built from the same config.
            own.experts_implementation = NOTICE
            for module in model.modules():
                if vars(module).get("config") is shared:
                    module.config = own
        return
    for child in model.children():
        guard_config(child)
