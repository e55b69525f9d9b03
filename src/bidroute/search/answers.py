"""Reads a model's answers from its output: every tensor, as each kind that it may be."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bidroute._utils.rejections import InputError
from bidroute.routes.losses import field

type _Keys = tuple[Any, ...]

UNKNOWN = "unknown"
QUERIES = "queries"  # the entry of an output that says which scores are ranked together
# What transformers returns beside its answers, and no task reads.
_INCIDENTAL = {
    *(
        f"{side}{name}"
        for side in ("", "encoder_", "decoder_", "cross_", "mask_decoder_", "vision_", "text_")
        for name in ("hidden_states", "attentions", "router_logits", "model_output")
    ),
    *("loss", "loss_dict", "aux_loss", "past_key_values", "cache_params", "rope_deltas"),
    *("encoder_last_hidden_state", "image_hidden_states", "auxiliary_outputs"),
    *("enc_outputs_class", "enc_outputs_coord_logits", "enc_topk_logits", "enc_topk_bboxes"),
    *("init_reference_points", "intermediate_reference_points", "intermediate_hidden_states"),
}


class Unjudgeable(InputError):
    """No measure can be taken of this output."""


class Answers(NamedTuple):
    """One tensor of an output, as the rows that a measure takes."""

    kind: str
    values: Tensor  # [n, C], in float32 unless they are integers
    samples: Tensor  # [n], the sample that each row belongs to


def kind_of(model: nn.Module, output: Any) -> str:
    """What kind of answers an output's main tensor holds, if it says so."""
    if field(output, "start_logits") is not None:
        return "spans"
    # Only transformers' logits are known to go into a softmax, unless the config says otherwise.
    theirs = hasattr(output, "to_tuple") or hasattr(model, "config")
    if (logits := field(output, "logits")) is None or not theirs:
        return UNKNOWN
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if logits.shape[-1] == 1 or problem == "regression":
        return "scores"
    if logits.ndim <= 2:
        return "labels" if problem == "multi_label_classification" else "classes"
    vocabulary = getattr(model, "get_output_embeddings", lambda: None)()
    return "labels" if vocabulary is None else "text"


def answers_in(output: Any, kind: str, real: Tensor | None) -> dict[str, Answers]:
    """All that a task may read of `output`, by name. Only its main tensor is of this `kind`."""
    tensors, found = _tensors(output), {}
    if kind == "spans":
        found["spans"] = spans(output, real)
        tensors = {n: t for n, t in tensors.items() if n not in ("start_logits", "end_logits")}
    elif floats := [name for name, t in tensors.items() if t.is_floating_point()]:
        main = "logits" if "logits" in floats else floats[0]
        # Several sets of labels have a kind in common, if they are named as "scores for ...".
        alike = [name for name in floats if name == main or name.startswith(f"{main} for ")]
        if kind != UNKNOWN:
            found = {name: _rows(kind, tensors.pop(name), real) for name in alike}
    for name, tensor in tensors.items():
        found[name] = _rows(UNKNOWN if tensor.is_floating_point() else "exact", tensor, real)
        if found[name].kind == UNKNOWN and tensor.ndim > 2 and not _has_tokens(tensor, real):
            found[f"{name}, channels first"] = _rows(UNKNOWN, tensor.movedim(1, -1), None)
    return found


def spans(output: Any, real: Tensor | None) -> Answers:
    """A row for the start of each sample's answer, and one for its end."""
    ends = [field(output, f"{end}_logits") for end in ("start", "end")]
    if any(end is None for end in ends):
        raise ValueError('kind="spans" needs an output with start_logits and end_logits.')
    values = torch.stack(ends, 1).float()
    if real is not None:
        real = real.to(values.device)
        values = values.masked_fill(~real[:, None], -1e4)[real.any(1)]
    samples = torch.arange(len(values), device=values.device)
    return Answers("spans", values.flatten(0, 1), samples.repeat_interleave(2))


def queries_in(output: Any, batch: Any, real: Tensor | None) -> list[Any] | None:
    """Each sample's query, as the output names it, or as a pair of texts has it.

    A tokenizer ends both texts of a pair with the same separator.
    """
    if (named := field(output, QUERIES)) is not None:
        named = named.tolist() if isinstance(named, Tensor) else named
        return [repr(query) for query in named]
    ids = field(batch, "input_ids")
    if (
        not isinstance(ids, Tensor)
        or ids.ndim != 2
        or len(ids) != len(next(iter(_tensors(output).values())))
    ):
        return None
    rows = ids if real is None else map(Tensor.__getitem__, ids, real, strict=True)
    return [tuple(row[: row.index(row[-1])]) if row else None for row in map(Tensor.tolist, rows)]


def _tensors(output: Any) -> dict[str, Tensor]:
    """By name. What is incidental, or a scalar such as a loss, counts only if it is all."""
    leaves = dict(_leaves(output, ()))
    unread = _INCIDENTAL | ({"last_hidden_state"} if ("logits",) in leaves else set())
    wanted = {
        keys: t
        for keys, t in leaves.items()
        if t.ndim and unread.isdisjoint(keys) and (keys != (QUERIES,) or t.is_floating_point())
    }
    if not leaves:
        raise Unjudgeable(
            f"The model's output, a {type(output).__name__}, holds no tensor. Pass a forward that "
            "returns one, or a metric."
        )
    return {_name(keys): torch.atleast_1d(t) for keys, t in (wanted or leaves).items()}


def _leaves(part: Any, keys: _Keys) -> Iterator[tuple[_Keys, Tensor]]:
    if isinstance(part, Tensor) or hasattr(part, "__array_interface__"):
        yield keys, torch.as_tensor(part)
        return
    if hasattr(part, "_asdict"):
        part = part._asdict()
    elif not isinstance(part, Mapping) and (is_dataclass(part) or not keys):
        part = getattr(part, "__dict__", part)
    entries = enumerate(part) if isinstance(part, tuple | list) else ()
    for key, entry in part.items() if isinstance(part, Mapping) else entries:
        yield from _leaves(entry, (*keys, key))


def _name(keys: _Keys) -> str:
    return ".".join(map(str, keys if keys and isinstance(keys[0], str) else ("output", *keys)))


def _has_tokens(tensor: Tensor, real: Tensor | None) -> bool:
    return real is not None and tensor.shape[:2] in (real.shape, real.shape[::-1])


def _rows(kind: str, values: Tensor, real: Tensor | None) -> Answers:
    values = values if kind == "exact" else values.float()
    real = None if real is None else real.to(values.device)
    present = real.any(1) if real is not None and real.ndim == 2 else None  # for each sample
    if kind == "labels" and values.ndim == 2:  # Each label is a choice of its own.
        values, real = values[..., None], None
    elif kind == "exact" or (kind == "scores" and real is not None and values.shape == real.shape):
        values = values[..., None]
    elif kind in ("labels", "classes") and values.ndim > 3:  # A label for each pixel.
        values = values.movedim(1, -1)
    elif values.ndim < 2:
        values = values[:, None]
    elif kind == UNKNOWN and real is not None and values.shape == real.shape:
        values = values.where(real, values.where(real, 0).amin(1, True))  # so padding never wins
    if real is not None and values.ndim > 2 and values.shape[:2] != real.shape:
        values = values.transpose(0, 1) if values.shape[:2] == real.shape[::-1] else values
    samples = torch.arange(len(values), device=values.device).view(-1, *[1] * (values.ndim - 2))
    samples = samples.expand(values.shape[:-1])
    if real is not None and values.ndim > 2 and values.shape[:2] == real.shape:
        values, samples = values[real], samples[real]
    elif present is not None and len(values) == len(present):
        values, samples = values[present], samples[present]
    return Answers(kind, values.flatten(0, -2), samples.flatten())
