"""What the things that take raw samples have in common: a model, a way to run it, and an answer."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Pipeline, PreTrainedModel

from bidroute._torch import tree_map_only
from bidroute._utils.batches import Forward, call
from bidroute._utils.wrappers import arguments_of
from bidroute.hf.recorder import Batch, arguments_in
from bidroute.search.answers import QUERIES

_BATCH_SIZE = 32  # as sentence-transformers'
_ZERO_SHOT = tuple(f"zero-shot-{of}classification" for of in ("", "image-", "audio-"))

type Options = Mapping[str, Any]


class Frontend(NamedTuple):
    """A thing that takes raw samples.

    Attributes:
        run: Makes the user's call, on raw samples.
        forward: Makes a recorded call of the model.
        answer: `answer(model, samples)` makes the user's call with another model, and gives its
            result as tensors. Without it, the result follows from the output of `forward`.
        choose: Picks so many of some shuffled samples, in the order in which they are batched.
    """

    model: nn.Module
    run: Callable[[list[Any]], object]
    batch_size: int
    forward: Forward = call
    kind: str = "auto"
    answer: Callable[[Any, list[Any]], Any] | None = None
    choose: Callable[[list[Any], int], list[Any]] = lambda samples, count: samples[:count]


def frontend(x: Any, processor: Any, options: Options, other_labels: Sequence[str]) -> Frontend:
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
        # A pipeline has no public way to read the keywords that it was built with.
        given = {**x._preprocess_params, **x._postprocess_params, **options}
        if x.task in _ZERO_SHOT:
            return _zero_shot(x, own, options, given, other_labels)
        if x.task == "fill-mask":
            return own._replace(forward=partial(_at_masks, x.tokenizer), kind="classes")
        function = given.get("function_to_apply") or ""
        kinds = {"sigmoid": "labels", "none": "scores"}
        return own._replace(kind=kinds.get(getattr(function, "value", function).lower(), "auto"))

    # Whoever has one of these has imported that library.
    library, size = sys.modules.get("sentence_transformers"), options.get("batch_size", _BATCH_SIZE)
    quietly = {"show_progress_bar": False, **options}
    if library and isinstance(x, library.SentenceTransformer):
        if options.get("precision") in ("int8", "uint8"):
            # Their 256 levels lose next to nothing, and depend on all the texts of one call.
            quietly["precision"] = "float32"
        name = options.get("output_value", "sentence_embedding")
        if name is None:
            raise ValueError(
                "output_value=None returns several outputs. Name the one that you use."
            )
        forward, answer = partial(_feature, name), partial(_vectors, quietly)
        return Frontend(
            x, partial(x.encode, **quietly), size, forward, "embeddings", answer, _by_length
        )
    if library and isinstance(x, library.CrossEncoder):
        kind = "scores" if x.num_labels == 1 else "classes"
        forward, answer = partial(_feature, "scores"), partial(_predictions, quietly)
        return Frontend(x, partial(x.predict, **quietly), size, forward, kind, answer, _by_query)
    raise TypeError(
        "x must be a SentenceTransformer, a CrossEncoder, a pipeline or a transformers model, got "
        f"{type(x).__name__}. bidroute.speed_up takes any module, with batches of tensors."
    )


@torch.no_grad()
def _process(model: Any, processor: Any, size: int, options: Options, samples: list[Any]) -> None:
    """A sample is the processor's first argument, or a dict of its arguments."""
    first = samples[0]
    text = first.get("text") if isinstance(first, Mapping) else first
    settings: dict[str, Any] = {"return_tensors": "pt"}
    if isinstance(text[0] if isinstance(text, tuple | list) else text, str):
        settings |= {"padding": size > 1, "truncation": True}
    elif padding := arguments_of(getattr(processor, "feature_extractor", processor)).get("padding"):
        settings["padding"] = padding.default or size > 1  # Whisper's has a length of its own.

    def place(t: Tensor) -> Tensor:
        return t.to(model.device, model.dtype if t.is_floating_point() else t.dtype)

    for start in range(0, len(samples), size):
        some = samples[start : start + size]
        if isinstance(first, Mapping):
            columns = {name: [each[name] for each in some] for name in first}
            rate = {name: first[name] for name in first.keys() & {"sampling_rate"}}
            inputs = processor(**columns | rate, **settings)
        else:
            inputs = processor(some, **settings)
        inputs = tree_map_only(Tensor, place, dict(inputs))
        (model.generate if model.can_generate() else model)(**inputs, **options)


# Pipelines


def _pipe(pipeline: Pipeline, options: Options, samples: list[Any]) -> Any:
    # Audio pipelines take the entries out of a sample's dict.
    return pipeline([dict(s) if isinstance(s, dict) else s for s in samples], **options)


def _at_masks(tokenizer: Any, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    return {"logits": call(model, batch).logits[batch["input_ids"] == tokenizer.mask_token_id]}


def _zero_shot(
    x: Pipeline, own: Frontend, options: Options, given: Options, others: Sequence[str]
) -> Frontend:
    if not given.get("candidate_labels"):
        raise ValueError(
            f"A {x.task} pipeline needs its labels. Pass "
            'call_options={"candidate_labels": [...]}.'
        )
    if isinstance(others, str):
        raise TypeError(f"other_labels must be a list of labels, got {others!r}")

    def odds(model: Any, samples: list[Any], **changes: Any) -> Tensor:
        pipeline = copy.copy(x)
        pipeline.model = model
        results = _pipe(pipeline, {**options, **changes}, samples)
        return torch.tensor([_by_label(result) for result in results])

    def answer(model: nn.Module, samples: list[Any]) -> dict[str, Tensor]:
        found = {"scores": odds(model, samples)}
        if others:
            found["scores for other labels"] = odds(model, samples, candidate_labels=list(others))
        return found

    kind = "labels" if given.get("multi_label") else "classes"
    return own._replace(forward=_logits, kind=kind, answer=answer)


def _by_label(result: Any) -> list[float]:
    """A zero-shot result is sorted by its scores."""
    if isinstance(result, Mapping):
        pairs = zip(result["labels"], result["scores"], strict=True)
    else:
        pairs = ((each["label"], each["score"]) for each in result)  # type: ignore[assignment]
    return [score for _, score in sorted(pairs)]


def _logits(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    output = call(model, arguments_in(batch))
    return {name: value for name, value in output.items() if name.startswith("logits")}


# sentence-transformers


def _feature(name: str, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """One output of a model of sentence-transformers, which writes them into its input."""
    (_, features), *others = arguments_in(batch).items()
    output = model(dict(features), **dict(others))
    names = [name, "attention_mask"] if name == "token_embeddings" else [name]
    return {each: output[each] for each in names}


def _vectors(options: Options, model: Any, samples: list[Any]) -> dict[str, Tensor]:
    """What `encode` returns, as floats. A bit of a binary vector is 1 or -1."""
    result, precision = model.encode(samples, **options), options.get("precision")
    vectors = torch.cat([torch.atleast_2d(torch.as_tensor(each)) for each in result]).cpu()
    if precision in ("binary", "ubinary"):
        packed = (vectors.int() + 128 * (precision == "binary")).byte().numpy()
        vectors = 2 * torch.from_numpy(np.unpackbits(packed, axis=1)).float() - 1
    vectors = vectors.float()
    return {"embeddings": F.normalize(vectors) if model.similarity_fn_name == "cosine" else vectors}


def _predictions(options: Options, model: Any, pairs: list[Any]) -> dict[str, Any]:
    scores = torch.stack([torch.as_tensor(each) for each in model.predict(pairs, **options)])
    return {"scores": scores, QUERIES: [repr(pair[0]) for pair in pairs]}


def _by_length(samples: list[Any], count: int) -> list[Any]:
    """As sentence-transformers batches them."""
    return sorted(samples[:count], key=lambda sample: len(str(sample)))


def _by_query(pairs: list[Any], count: int) -> list[Any]:
    """Whole queries, if they have several candidates."""
    queries = defaultdict(list)
    for pair in pairs:
        queries[repr(pair[0])].append(pair)
    if len(queries) > len(pairs) / 2:
        return _by_length(pairs, count)
    return [pair for own in queries.values() for pair in _by_length(own, len(own))][:count]
