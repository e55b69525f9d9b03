"""Finds out how a model reads the output of a stack, by changing that output."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._torch import tree_leaves
from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import linear_dtype, mismatch
from bidroute._utils.wrappers import wrap_forward
from bidroute.checkpoint.records import relative
from bidroute.routes.losses import main_tensor
from bidroute.routes.reader import Reader, path_to_model
from bidroute.routes.task import WHOLE_MODEL, Task
from bidroute.routes.tokens.blocks import Block, Convention
from bidroute.routes.tokens.decoder import may_be_a_decoder, shorten, unshorten
from bidroute.routes.tokens.discovery import Stack
from bidroute.routes.tokens.prompts import before_the_last, reads_last_token

_READ = (
    "its blocks are causal, and more than their last token is read. Pass "
    "logits_to_keep=1, and for a bare model a forward that picks the last token"
)


def with_reader(task: Task, stack: Stack, batch: Any) -> Convention | str:
    """The stack's convention, with the model that reads only its last token. Or else why not."""
    model, block = _model_and_last_block(task, stack)
    if _has_a_decoder(model):
        return "its blocks are those of a decoder, which attends to an encoder too"
    spoiled: list[bool] = []  # for each call of the model, whether its output shows it

    def spoil(_: nn.Module, args: Any, kwargs: dict[str, Any], out: Any) -> Any:
        if not reads_last_token(reader):
            return out
        y, mask = block.unwrap(out), block.parse(args, kwargs)[1].get(block.convention.mask)
        real = (block.padding(mask, y) or [torch.ones_like(y[..., 0], dtype=torch.bool)])[0]
        spoiled.append(False)
        return block.wrap(y.masked_fill(before_the_last(real)[..., None], torch.nan), out)

    def look(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        out = stock(*args, **kwargs)
        if spoiled and any(t.isnan().any() for t in tree_leaves(out) if isinstance(t, Tensor)):
            spoiled[-1] = True
        return out

    with ExitStack() as undo:
        reader = Reader.enlist(model)
        undo.callback(reader.release, model)
        wrap_forward(model, look, undo)
        undo.enter_context(block.module.register_forward_hook(spoil, with_kwargs=True))
        output = main_tensor(task.run(batch))
    if not spoiled or output.isnan().any():
        return _READ
    return stack.convention._replace(reader=type(model).__name__, exposed=any(spoiled))


def decoder_of(task: Task, stack: Stack, batch: Any) -> str:
    """The blocks that give the same with only one of each of the stack's tokens, or else ""."""
    model, block = _model_and_last_block(task, stack)
    if not _has_a_decoder(model):
        return ""
    inside = set(model.modules())
    decoders = {
        name: module
        for name, module in task.model.named_modules()
        if module in inside and name != stack.name and may_be_a_decoder(module)
    }

    def with_copies(_: nn.Module, args: Any, out: Any) -> Any:
        y = block.unwrap(out)
        own = torch.arange(y.shape[1], device=y.device)
        return block.wrap(y[:, own.where(own > len(own) // 2, 0)], out)

    dtype = linear_dtype(next(model.parameters()))
    with block.module.register_forward_hook(with_copies):
        for name, decoder in decoders.items():
            expected = main_tensor(task.run(batch))
            with ExitStack() as undo, Rejection():
                undo.callback(unshorten, decoder)
                shorten(decoder)
                if mismatch(main_tensor(task.run(batch)), expected, dtype) <= WHOLE_MODEL:
                    return relative(name, stack.name)
    return ""


def _has_a_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _model_and_last_block(task: Task, stack: Stack) -> tuple[nn.Module, Block]:
    model = task.model.get_submodule(path_to_model(task.model, stack.name))
    return model, Block(stack.blocks[-1], stack.convention)
