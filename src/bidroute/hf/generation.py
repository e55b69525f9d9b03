"""Makes a call of `generate` again, so that another model follows the stock model's text.

A logits processor gives the search the stock model's scores at each step, and keeps those that it
got. So prompts, images, beams and the windows of a long recording need no code here.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList
from transformers.utils import logging

from bidroute._utils.wrappers import arguments_of, by_name

type Arguments = dict[str, Any]

_TOP = 256  # The search never sees less likely tokens, whose scores would fill the memory.
# A draft changes how soon the text is written, and not the text.
_DRAFT_MODEL = "assistant_model", "assistant_tokenizer"
_DRAFT_SETTINGS = "prompt_lookup_num_tokens", "assistant_early_exit"


class _Step(NamedTuple):
    scores: Tensor  # [rows, k]
    tokens: Tensor  # [rows, k]
    open: Tensor  # [rows], those whose text hasn't ended


class Generation:
    """One call of `generate`, and what the stock model wrote in it."""

    def __init__(self, args: tuple[Any, ...], kwargs: Arguments) -> None:
        self._args, self._kwargs = args, kwargs
        self._steps: list[_Step] = []

    @property
    def tokens(self) -> int:
        """How many the stock model wrote."""
        return sum(int(step.open.sum()) for step in self._steps)

    def record(self, model: Any, generate: Callable[..., Any]) -> tuple[Any, Arguments, Tensor]:
        """Call the stock model's `generate`.

        Returns its output, then the arguments of one pass over its first text, which fitting needs,
        and the places [B, L] of that pass at which a token was written.
        """
        config = self._kwargs.get("generation_config") or model.generation_config
        ends = self._kwargs.get("eos_token_id", config.eos_token_id)
        texts: list[list[Tensor]] = []  # each one's prompt, and its tokens so far
        encoded: list[Arguments] = []

        def ended(ids: Tensor) -> Tensor:
            return torch.isin(ids, ids.new_tensor([] if ends is None else ends))

        def note(ids: Tensor, scores: Tensor) -> Tensor:
            if not texts or ids.shape != (len(last := texts[-1][1]), last.shape[1] + 1):
                texts.append([ids.clone()])  # Whisper starts again for each window.
            texts[-1][1:] = [ids.clone()]
            best = scores.topk(min(_TOP, scores.shape[1]))
            over = ended(ids[:, texts[-1][0].shape[1] :])
            self._steps.append(_Step(best.values, best.indices, ~over.any(1)))
            return _scores(self._steps[-1], scores)

        def note_input(encoder: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
            if not texts:
                encoded[:] = [_tensors(by_name(encoder, args, kwargs))]

        with ExitStack() as hooks:
            if model.config.is_encoder_decoder:
                encoder = model.get_encoder()
                hooks.enter_context(encoder.register_forward_pre_hook(note_input, with_kwargs=True))
            output = self._call(model, generate, note)
        if model.config.is_encoder_decoder and not encoded:
            raise ValueError("generate got encoder_outputs, so the encoder's input is unknown.")

        # Without an encoder, the request itself holds the prompt, and perhaps an image.
        given = dict(zip([model.main_input_name], self._args, strict=False)) | self._kwargs
        inputs = encoded[0] if encoded else _tensors(given)
        samples = len(inputs.get(model.main_input_name, next(iter(inputs.values()))))
        prompts, ids = texts[0]
        places = torch.arange(ids.shape[1], device=ids.device)
        prompt, ids = prompts.shape[1], ids[:: len(ids) // samples]  # the best beam
        written = (places >= prompt - 1) & ((ended(ids) & (places >= prompt)).cumsum(1) == 0)
        own = {"decoder_input_ids": ids} if encoded else _prompted(model, inputs, ids, prompt)
        return output, inputs | own, written

    def scores(self, model: Any) -> Tensor:
        """[tokens, vocabulary], the scores of `model` for each token that the stock model wrote."""
        found: list[Tensor] = []
        self._follow(model, lambda step, scores: found.append(scores[step.open]))
        return torch.cat(found)

    def repeat(self, model: Any) -> Any:
        """Write what the stock model did, so that times can be compared. A draft runs freely."""
        if self._undrafted(model).keys() != self._kwargs.keys():
            with _quiet():
                return model.generate(*self._args, **self._kwargs)
        return self._follow(model, lambda *_: None)

    def _follow(self, model: Any, see: Callable[[_Step, Tensor], object]) -> Any:
        steps = iter(self._steps)

        def follow(_: Tensor, scores: Tensor) -> Tensor:
            # Whisper may decide by itself that a window has speech. The judge then misses steps.
            if (step := next(steps, None)) is None or len(step.open) != len(scores):
                return scores
            see(step, scores)
            return _scores(step, scores)

        with _quiet():
            return self._call(model, model.generate, follow)

    def _call(self, model: Any, generate: Callable[..., Any], processor: Any) -> Any:
        kwargs = self._undrafted(model)
        processors = LogitsProcessorList([*(kwargs.get("logits_processor") or []), processor])
        devices = [] if model.device.type == "cpu" else [model.device]
        with torch.random.fork_rng(devices, device_type=model.device.type):
            torch.manual_seed(0)  # Sampling then draws the same tokens each time.
            return generate(*self._args, **kwargs | {"logits_processor": processors})

    def _undrafted(self, model: Any) -> Arguments:
        """The keywords, without a draft model or any other way to guess several tokens ahead."""
        drafts = (*_DRAFT_MODEL, *_DRAFT_SETTINGS)
        kwargs = {k: v for k, v in self._kwargs.items() if k not in drafts or v is None}
        config = kwargs.get("generation_config") or model.generation_config
        if any(getattr(config, name, None) for name in _DRAFT_SETTINGS):
            kwargs["generation_config"] = config = copy.deepcopy(config)
            config.update(**dict.fromkeys(_DRAFT_SETTINGS))
        return kwargs


def _scores(step: _Step, like: Tensor) -> Tensor:
    return torch.full_like(like, -torch.inf).scatter(1, step.tokens, step.scores)


def _tensors(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


def _prompted(model: nn.Module, inputs: Arguments, ids: Tensor, prompt: int) -> Arguments:
    """A decoder's arguments for its prompt and what it wrote, which is of its last token's type."""
    places = torch.arange(ids.shape[1], device=ids.device).clamp(max=prompt - 1)
    by_token = {
        name: t[:, places]
        for name, t in inputs.items()
        if t.shape[:2] == (len(ids), prompt) and name.endswith(("type_ids", "mask"))
    }
    mask = torch.ones_like(ids)
    mask[:, :prompt] = inputs.get("attention_mask", 1)
    batch = by_token | {"input_ids": ids, "attention_mask": mask}
    if "position_ids" in arguments_of(model.forward):
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers has made its remarks on this call once already."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
