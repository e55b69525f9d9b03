"""Keeps transformers' own loader from silently giving a saved model random MLPs."""

from torch import nn

NOTICE = "load this model with bidroute.hf.from_pretrained"


def guard_config(model: nn.Module) -> None:
    """Make the transformers models in `model` save a config that only our loader accepts.

    Every transformers model checks this entry of a config that it loads, and quotes it when it
    refuses. The model in memory reads another attribute.
    """
    if hasattr(model, "save_pretrained") and hasattr(model, "main_input_name"):
        setattr(model.config, "experts_implementation", NOTICE)  # noqa: B010
        return
    for child in model.children():
        guard_config(child)
