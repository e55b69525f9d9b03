"""Runs a model with the winners that `track` recorded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bidroute._utils.options import kind_of
from bidroute.core.layer import RoutedLayer, routed_layers
from bidroute.core.usage import LayerUsage, Usage

_PADDING, _OPEN = -2, -1


@contextmanager
def replay(
    model: nn.Module, usage: Usage, *, rows: slice | Sequence[int] | Tensor | None = None
) -> Iterator[None]:
    """Give each item the winners that `track` recorded for it, in this thread or task.

    The winners' weights come from today's router, with gradients. Each call of a layer repeats the
    next recorded one, or all the calls of one `generate`. Backward may come after the block.

    - A recorded `generate` must use a cache and one beam. It never runs its last token, so that
      token gets today's winners. If it wrote only one new token, leave that token out.
    - Keep the recorded batch's length and padding. Another shape raises, and so does a real item
      where the record has padding. Other tokens of the same shape go unnoticed.
    - Checkpointing and `torch.compile` work. The first replay compiles once more.
    - Tokens that bid cannot be replayed, nor can `generate` in a model that flattens its tokens
      before the layer, as OPT does. The routers of PhiMoE, LongCat and Zaya raise if they would
      choose other experts than the recorded ones.

    Args:
        model: The model that was tracked, or one with the same routed layers.
        usage: What `track` yielded.
        rows: The samples of the recorded batch that this one holds. By default, all.

    Examples:
        >>> from bidroute import FeedForwardExperts, MixtureOfExperts, TopKRouter, track
        >>> layer = MixtureOfExperts(FeedForwardExperts(16, 8, 8), TopKRouter(16, 8, k=2))
        >>> x = torch.randn(4, 10, 16)
        >>> with track(layer) as usage:
        ...     _ = layer(x)
        >>> layer.router.reset_parameters()
        >>> with replay(layer, usage), track(layer) as again:
        ...     _ = layer(x)
        >>> torch.equal(again.layers[""].won, usage.layers[""].won)
        True
    """
    layers = routed_layers(model)
    if not isinstance(usage, Usage):
        raise TypeError(f"usage must be what bidroute.track yields, got {type(usage).__name__}")
    scripts = {}
    for (name, layer), record in zip(layers.items(), _records(layers, usage), strict=True):
        name = name or type(layer).__name__
        most = (int(call.won.sum(-1).max()) for call in record._calls if call.items)
        if refusal := layer.replay_refusal(max(most, default=0)):
            raise ValueError(f"Cannot replay {name}: {refusal}.")
        scripts[layer] = _Script(name, record, rows)
    with ExitStack() as stack:
        for layer, script in scripts.items():
            stack.enter_context(layer.context.replaying(script))
        yield


def _records(layers: dict[str, RoutedLayer], usage: Usage) -> list[LayerUsage]:
    """Each layer's own record, or for another model that of the layer in the same place."""
    own = {record._layer: record for record in usage.layers.values()}
    if all(layer in own for layer in layers.values()):
        return [own[layer] for layer in layers.values()]
    ours, theirs = (
        [(kind_of(layer), layer.num_experts, layer.outcome_size) for layer in each]
        for each in (layers.values(), own)
    )
    if ours != theirs:
        raise ValueError(
            f"usage is of another model: its {len(theirs)} routed layers differ in number, kind or "
            f"size from these {len(ours)}. Track this model, or a copy of it."
        )
    return list(own.values())


class _Script:
    """One layer's recorded calls, which it hands out in order."""

    def __init__(
        self, name: str, record: LayerUsage, rows: slice | Sequence[int] | Tensor | None
    ) -> None:
        self._name, self._next = name, 0
        self._calls = [(call.outcome, call.real) for call in record._calls]
        if rows is not None:
            index = rows if isinstance(rows, slice) else torch.as_tensor(rows).cpu()
            if not isinstance(index, slice) and index.ndim != 1:
                raise ValueError(f"rows must be a slice or list samples, got {rows!r}")
            self._calls = [
                (outcome[index], None if real is None else real[index])
                for outcome, real in self._calls
            ]

    def __call__(self, shape: Sequence[int], real: Tensor | None) -> Tensor:
        """The outcomes [items, ...] for a call whose items have this shape."""
        outcomes = self._take(list(shape) or [1]).flatten(0, -2)
        if real is not None and (real.to(outcomes.device) & (outcomes[:, 0] == _PADDING)).any():
            raise ValueError(
                f"{self._name} has real items where the record has padding. Replay the recorded "
                "batch with its padding on the same side."
            )
        return outcomes

    def _take(self, shape: list[int]) -> Tensor:
        left = self._calls[self._next :]
        shapes = [list(outcome.shape[:-1]) for outcome, _ in left]
        if shapes[:1] == [shape]:
            self._next += 1
            return _marked(*left[0])
        if len(shape) == 2 and shapes and shapes[0][:-1] == shape[:-1]:
            # `generate` runs the prompt, and then one token at a time, but never its last one.
            steps = len(list(takewhile([shape[0], 1].__eq__, shapes[1:])))
            unseen = shape[1] - shapes[0][1] - steps
            if steps and unseen in (0, 1):
                self._next += 1 + steps
                joined = torch.cat([_marked(*call) for call in left[: 1 + steps]], 1)
                return F.pad(joined, (0, 0, 0, unseen), value=_OPEN)
        has = f"{len(shapes)} calls left, starting with {shapes[:3]}" if shapes else "no call left"
        raise ValueError(
            f"{self._name} got items of shape {shape}, and the record has {has}. Replay each "
            "tracked pass once in a block, on the same tokens. For part of a batch, pass rows=."
        )


def _marked(outcome: Tensor, real: Tensor | None) -> Tensor:
    outcome = outcome.to(torch.int8) if outcome.dtype == torch.bool else outcome
    return outcome if real is None else outcome.masked_fill(~real[..., None], _PADDING)
