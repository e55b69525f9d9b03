"""What the things that take raw samples have in common: a model, a way to run it, and an answer."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Pipeline, PreTrainedModel

from bidroute._utils.batches import Forward, call
from bidroute.hf.recorder import Batch

_BATCH_SIZE = 32  # as sentence-transformers'


class Frontend(NamedTuple):
    model: nn.Module
    run: Callable[[list[Any]], object]  # on raw samples
    batch_size: int
    forward: Forward = call  # on a recorded call
    kind: str = "auto"


def frontend(x: Any, processor: Any, options: Mapping[str, Any]) -> Frontend:
    """How to run `x`, with these `options` of its own call."""
    if isinstance(x, PreTrainedModel) == (processor is None):
        raise TypeError(
            "A transformers model needs its tokenizer or processor, as processor=, and nothing "
            f"else takes one. Got {type(x).__name__} and {type(processor).__name__}."
        )
    if isinstance(x, PreTrainedModel):
        rest = {name: value for name, value in options.items() if name != "batch_size"}
        size = options.get("batch_size", 1)
        return Frontend(x, partial(_process, x, processor, size, rest), size)
    if isinstance(x, Pipeline):
        size = options.get("batch_size", x._batch_size) or 1
        own = Frontend(x.model, partial(_pipe, x, options), size)
        if x.task in ("zero-shot-image-classification", "zero-shot-audio-classification"):
            return own._replace(forward=_first_logits, kind="classes")
        return own

    # Whoever has one of these has imported that library.
    library, size = sys.modules.get("sentence_transformers"), options.get("batch_size", _BATCH_SIZE)
    quietly = {"show_progress_bar": False, **options}
    if library and isinstance(x, library.SentenceTransformer):
        embed = partial(_feature, "sentence_embedding")
        return Frontend(x, partial(x.encode, **quietly), size, embed, "embeddings")
    if library and isinstance(x, library.CrossEncoder):
        kind = "scores" if x.num_labels == 1 else "classes"
        return Frontend(x, partial(x.predict, **quietly), size, partial(_feature, "scores"), kind)
    raise TypeError(
        "x must be a SentenceTransformer, a CrossEncoder, a pipeline or a transformers model, got "
        f"{type(x).__name__}. bidroute.speed_up takes any module, with batches of tensors."
    )


def _pipe(pipeline: Pipeline, options: Mapping[str, Any], samples: list[Any]) -> object:
    # Audio pipelines take the entries out of a sample's dict.
    return pipeline([dict(s) if isinstance(s, dict) else s for s in samples], **options)


@torch.no_grad()
def _process(
    model: Any, processor: Any, size: int, options: Mapping[str, Any], samples: list[Any]
) -> None:
    first = samples[0]
    texts = isinstance(first, str) or (
        isinstance(first, tuple | list) and isinstance(first[0], str)
    )
    padded = {"padding": size > 1, "truncation": True} if texts else {}
    for start in range(0, len(samples), size):
        inputs = processor(samples[start : start + size], return_tensors="pt", **padded)
        (model.generate if model.can_generate() else model)(**inputs.to(model.device), **options)


def _feature(name: str, model: nn.Module, batch: Batch) -> Any:
    """One output of a model of sentence-transformers, which writes them into its input."""
    (_, features), *others = batch.items()
    return model(dict(features), **dict(others))[name]


def _first_logits(model: nn.Module, batch: Batch) -> Any:
    output = call(model, batch)
    return next(value for name, value in output.items() if name.startswith("logits_per"))
