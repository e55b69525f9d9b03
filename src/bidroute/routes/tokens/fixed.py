"""Token counts that don't depend on the data."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from bidroute._utils.batches import Batches, Forward, call
from bidroute._utils.probes import evaluating
from bidroute.core.context import Decision
from bidroute.core.layer import routed_layers
from bidroute.routes.tokens.layer import FixedShare, TokenAuction

_BATCHES = 16


@contextmanager
def fixed_counts(
    model: nn.Module, batches: Iterable[Any], *, forward: Forward = call
) -> Iterator[None]:
    """Let each block keep a fixed share of its tokens, for every caller, until the end of `with`.

    Shapes then follow from the input's shape, and the host never waits for the device, as a CUDA
    graph needs. The bids still choose which tokens stay.

    A mask that does more than hide padding raises, and so does padding that the model reads. Inputs
    that are unlike the fitted ones get no more compute than others.

    Args:
        model: A model whose tokens bid.
        batches: Each share is the one that today's budget keeps of these.
        forward: `forward(model, batch)` runs any other kind of batch, such as `(x, y)`.

    Examples:
        >>> from bidroute import convert, track
        >>> model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
        >>> x = torch.randn(4, 40, 8)
        >>> model = convert(model.eval(), [x], target_compute=0.7, route="tokens", steps=2)
        >>> with fixed_counts(model, [x]), track(model) as usage:
        ...     _ = model(torch.randn(16, 40, 8))
        >>> len(usage.layers["layers.1.token_auction"].won.sum(1).unique())
        1
    """
    layers = [layer for layer in routed_layers(model).values() if isinstance(layer, TokenAuction)]
    if not layers:
        raise ValueError('The model has no token auction. Convert it with route="tokens" first.')
    real, kept = dict.fromkeys(layers, 0), dict.fromkeys(layers, 0)

    def count(layer: TokenAuction, decision: Decision) -> None:
        real[layer] += int((layer.carriers(decision) >= 0).sum())
        kept[layer] += int(decision.routing.won.sum())

    with torch.no_grad(), evaluating(model.modules()), ExitStack() as listeners:
        for layer in layers:
            listeners.enter_context(layer.context.listening(partial(count, layer)))
        for batch in Batches(batches, _BATCHES).sample(_BATCHES):
            forward(model, batch)
    if not all(kept.values()):
        raise ValueError("batches never reached one of the model's token auctions.")

    with ExitStack() as undo:
        for before, layer in zip([layers[0], *layers], layers, strict=False):
            came = kept[before] if layer.index else real[layer]
            undo.callback(setattr, layer, "fixed", layer.fixed)
            layer.fixed = FixedShare(min(kept[layer] / came, 1), layer.context.own_price)
        yield
