"""Reads a model's answers from its output, without those for padding."""

from typing import Any

import torch
from torch import Tensor, nn

from bidroute._torch import keystr, tree_leaves_with_path
from bidroute._utils.batches import Forward, as_tree
from bidroute._utils.rejections import InputError
from bidroute._utils.wrappers import by_name
from bidroute.core.padding import real_tokens
from bidroute.routes.losses import field, main_tensor

_IGNORED_LABEL = -100
# What transformers returns beside the logits, and no task reads.
_INCIDENTAL = "loss", "hidden_state", "attentions", "past_key_values", "router_logits", "cache"


class Unjudgeable(InputError):
    """No measure can be taken of this output."""


def kind_of(model: nn.Module, output: Any) -> str | None:
    """What kind of answers an output holds, if it says so."""
    if field(output, "start_logits") is not None:
        return "spans"
    if field(output, "last_hidden_state") is not None and field(output, "logits") is None:
        return None  # A bare encoder's other outputs follow from it.
    logits = field(output, "logits")
    if len(names := _answers_in(output)) > 1:
        raise Unjudgeable(
            f"The model returns {', '.join(names)}, and no one measure covers them all. Pass "
            "metric=, or a forward that returns what must be kept, as one tensor."
        )
    if logits is None:
        return None
    if logits.shape[-1] == 1 or _problem(model) == "regression":
        return "scores"
    if logits.ndim <= 2:
        return "labels" if _problem(model) == "multi_label_classification" else "classes"
    vocabulary = getattr(model, "get_output_embeddings", lambda: None)()
    return "labels" if vocabulary is None else "text"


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


def answers(kind: str, output: Any, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows [n, C] that a measure takes, in float32, and the sample [n] that each belongs to."""
    values = main_tensor(output).float()
    present = real.any(1) if real is not None and real.ndim == 2 else None  # for each sample
    if kind == "spans":
        if field(output, "end_logits") is None:
            raise ValueError('kind="spans" needs an output with start_logits and end_logits.')
        values = torch.stack(
            [field(output, f"{end}_logits") for end in ("start", "end")], 1
        ).float()
        if real is not None:
            values = values.masked_fill(~real[:, None].to(values.device), -1e4)
        real = None
    elif kind == "labels" and values.ndim == 2:  # Each label is a choice of its own.
        values, real = values[..., None], None
    elif kind == "scores" and real is not None and values.shape == real.shape:
        values = values[..., None]
    elif kind == "labels" and values.ndim > 3:  # A label for each pixel.
        values = values.movedim(1, -1)
    elif values.ndim < 2:
        values = values.reshape(-1, 1)
    if real is not None and values.ndim > 2 and values.shape[:2] != real.shape:
        values = values.transpose(0, 1) if values.shape[:2] == real.shape[::-1] else values
    samples = torch.arange(len(values), device=values.device).view(-1, *[1] * (values.ndim - 2))
    samples = samples.expand(values.shape[:-1])
    if real is not None and values.ndim > 2 and values.shape[:2] == real.shape:
        values, samples = (t[real.to(t.device)] for t in (values, samples))
    elif present is not None and len(values) == len(present):
        values, samples = (t[present.to(t.device)] for t in (values, samples))
    return values.reshape(-1, values.shape[-1]), samples.flatten()


def _answers_in(output: Any) -> list[str]:
    """The names of the tensors that a task may read."""
    found = tree_leaves_with_path(as_tree(output))
    tensors = (
        path for path, t in found if isinstance(t, Tensor) and t.is_floating_point() and t.ndim
    )
    names = (f"output{keystr(path)}" for path in tensors)
    return [name for name in names if not any(word in name for word in _INCIDENTAL)]


def _problem(model: nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), "problem_type", None)
