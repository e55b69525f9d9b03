"""Records the calls that a pipeline, or any other front end, makes of its model.

It wraps `forward` and `generate` for as long as it listens, since their arguments are known only
to the code that makes them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from bidroute._torch import tree_map, tree_map_only
from bidroute._utils.batches import as_tree
from bidroute._utils.wrappers import arguments_of, by_name, wrap_forward

Batch = dict[str, Any]
# The entries that a batch for `generate` has beside the model's arguments.
_WRITTEN, _REQUEST = "bidroute.written", "bidroute.request"


@dataclass
class _Request:
    """The arguments of one `generate`, which stay whole when its batch is cut up."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def recording(
    model: nn.Module, before: Callable[[], object] = lambda: None
) -> Iterator[list[Batch]]:
    """Yield a list that gets each call's arguments by name. A `generate` counts as one call.

    It calls `before` ahead of each, which may raise to end them.
    """
    batches: list[Batch] = []
    generating: list[bool] = []

    def forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not generating:
            before()
            batches.append(_plain(by_name(model, args, kwargs)))
        return stock(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        before()
        generating.append(True)
        try:
            return _generate(model, stock_generate, _Request(*_plain((args, kwargs))), batches)
        finally:
            generating.pop()

    with ExitStack() as undo:
        wrap_forward(model, forward, undo)
        stock_generate: Any = getattr(model, "generate", None)
        if stock_generate:
            own = vars(model).get("generate")
            vars(model)["generate"] = generate
            undo.callback(vars(model).update, {"generate": own} if own else {})
            undo.callback(vars(model).pop, "generate")
        yield batches


def generates(batch: Batch) -> bool:
    """Whether `batch` stands for a call of `generate`."""
    return _REQUEST in batch


def written_logits(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """[tokens, vocabulary]: the logits for each token that the stock model wrote."""
    arguments = {name: value for name, value in batch.items() if name not in (_WRITTEN, _REQUEST)}
    return {"logits": model(**arguments, use_cache=False).logits[batch[_WRITTEN]]}


def generate_again(model: Any, batch: Batch) -> Any:
    """Write as many tokens as the stock model did, so that times can be compared."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()  # It would remark on the lengths, at every call.
    try:
        return model.generate(*batch[_REQUEST].args, **batch[_REQUEST].kwargs)
    finally:
        logging.set_verbosity(level)


def _generate(
    model: Any, stock: Callable[..., Any], request: _Request, batches: list[Batch]
) -> Any:
    """Generate, and add the batch that gives the same logits in one pass."""
    steps: list[Tensor] = []  # the decoder's tokens at its first step, and at its last so far
    encoded: list[Batch] = []
    over = False

    def watch(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal over  # Whisper may start again, on a later part of its audio.
        over = over or (bool(steps) and ids.shape[1] <= steps[-1].shape[1])
        if not over:
            steps[1:] = [ids.clone()] * (1 if steps else 2)
        return scores

    def note(encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not steps:
            named = by_name(encoder, args, kwargs)
            encoded[:] = [{name: t for name, t in named.items() if isinstance(t, Tensor)}]

    processors = LogitsProcessorList([*(request.kwargs.get("logits_processor") or []), watch])
    with ExitStack() as hooks:
        if model.config.is_encoder_decoder:
            encoder = model.get_encoder()
            hooks.enter_context(encoder.register_forward_pre_hook(note, with_kwargs=True))
        output = stock(*request.args, **request.kwargs | {"logits_processor": processors})
    if model.config.is_encoder_decoder and not encoded:
        raise ValueError("generate got encoder_outputs, so the encoder's input is unknown.")

    # Without an encoder, the request itself holds the prompt, and perhaps an image.
    given = dict(zip([model.main_input_name], request.args, strict=False)) | request.kwargs
    inputs = encoded[0] if encoded else {n: t for n, t in given.items() if isinstance(t, Tensor)}
    samples = len(inputs.get(model.main_input_name, next(iter(inputs.values()))))
    prompt, ids = steps[0].shape[1], steps[-1][:: len(steps[-1]) // samples]  # the best beam
    config = request.kwargs.get("generation_config") or model.generation_config
    ends = request.kwargs.get("eos_token_id", config.eos_token_id)
    ended = torch.isin(ids, ids.new_tensor([] if ends is None else ends))
    places = torch.arange(ids.shape[1], device=ids.device)
    written = (places >= prompt - 1) & ((ended & (places >= prompt)).cumsum(1) == 0)
    batch = inputs | (
        {"decoder_input_ids": ids} if encoded else _prompted(model, inputs, ids, prompt)
    )
    count = ids.shape[1] - prompt + 1
    request.kwargs |= {"min_new_tokens": count, "max_new_tokens": count}
    batches.append(_plain(batch | {_WRITTEN: written}) | {_REQUEST: request})
    return output


def _prompted(model: nn.Module, inputs: Batch, ids: Tensor, prompt: int) -> Batch:
    """A decoder's arguments for its prompt and what it wrote."""
    mask = torch.ones_like(ids)
    mask[:, :prompt] = inputs.get("attention_mask", 1)
    batch = {"input_ids": ids, "attention_mask": mask}
    if "position_ids" in arguments_of(model.forward):
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch


def _plain(tree: Any) -> Any:
    """A copy that the model cannot change, and that autograd accepts after inference mode."""
    with torch.inference_mode(False):
        return tree_map_only(Tensor, lambda t: t.detach().clone(), tree_map(as_tree, tree))
