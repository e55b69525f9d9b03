"""Finds the padding in a model's output, where nothing counts as an answer."""

from typing import Any

from torch import Tensor, nn

from bidroute._utils.batches import Forward
from bidroute._utils.wrappers import by_name
from bidroute.core.padding import real_tokens

_IGNORED_LABEL = -100


def with_padding(
    model: nn.Module, forward: Forward, batch: Any, mask: str | None
) -> tuple[Any, Tensor | None]:
    """The output for `batch`, and which of its tokens [B, L] are real, if the call says so."""
    calls: list[dict[str, Any]] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(by_name(model, args, kwargs))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        output = forward(model, batch)
    named = calls[-1] if calls else {}
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        masks = [real_tokens(named, name) for name in (mask, "src_key_padding_mask") if name]
    else:
        labels = named.get("labels")
        masks = [real_tokens(named, "decoder_attention_mask")]
        masks.append(labels != _IGNORED_LABEL if isinstance(labels, Tensor) else None)
    return output, next((real for real in masks if real is not None), None)
