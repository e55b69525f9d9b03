"""Fits the guesses and the bids, from one forward pass over each batch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute._utils.rejections import Rejection
from bidroute._utils.tensors import error
from bidroute.routes.depth.exit import KNOTS, Exit, standing
from bidroute.routes.depth.guess import Guess
from bidroute.routes.depth.layer import DepthAuction
from bidroute.routes.depth.passage import Stock
from bidroute.routes.depth.readout import Marks
from bidroute.routes.depth.recording import watch
from bidroute.routes.depth.stack import Call, hidden_state, with_state
from bidroute.routes.losses import main_tensor
from bidroute.routes.task import Task

# A knot's loss is a mean over about this share of the samples on either side, or so many.
_NEAR_SHARE, _NEAR_SAMPLES = 0.06, 20
# A rare, large loss may be missing there, so the mean of all samples counts for this share.
_DOUBT = 0.05
# No bid is below this share of the mean, so at a low enough price every sample goes on.
_LEAST_BID = 1e-4
# A summary holds the outputs and so many directions. It must lose at most this many times as much.
_DIRECTIONS, _AS_GOOD = 32, 1.05
_SAME_HEAD = 0.25  # the most error with which it must give the outputs from the true vectors


class Observed(NamedTuple):
    """The stock model on N samples."""

    features: list[Tensor]  # [N, F] before each block but the first
    vectors: Tensor  # [N, D], what the model reads from the last
    outputs: Tensor  # [N, C]


def observe(task: Task, scope: str, layer: DepthAuction, batches: Iterable[Any]) -> Observed:
    """Run the `batches`, at a price at which no sample leaves."""
    readout, last = layer.stack.readout, len(layer.blocks) - 1
    seen: list[list[Tensor]] = [[] for _ in range(last + 2)]
    views = torch.empty(0)

    def note(index: int, stock: Stock, call: Call, marks: Marks) -> Any:
        nonlocal views
        if index:
            seen[index - 1].append(readout.features(call.x, views).cpu())
        else:
            views = readout.views(call.x, marks)
        returned = stock(*call.args, **call.kwargs)
        if index == last:
            seen[last].append(readout.read(hidden_state(returned), views).cpu())
        return returned

    for batch in batches:
        seen[-1].append(_rows(watch(task, scope, layer.blocks, batch, note)))
    *features, vectors, outputs = tensors = [torch.cat(each) for each in seen]
    if len(outputs) < 2 or not all(each.isfinite().all() for each in tensors):
        raise ValueError("Guesses need two or more samples, and finite outputs. Check batches.")
    return Observed(features, vectors, outputs)


def through_the_head(
    task: Task, scope: str, layer: DepthAuction, batch: Any, vectors: Tensor
) -> Tensor | None:
    """[M, C], the outputs for `vectors` [M, D] in the place of what the blocks give for `batch`.

    None if the model takes no other number of samples there, as when it pools by its mask.
    """
    readout = layer.stack.readout

    def step(index: int, stock: Stock, call: Call, _: Marks) -> Any:
        returned = stock(*call.args, **call.kwargs)
        if index + 1 < len(layer.blocks):
            return returned
        y = hidden_state(returned)
        # Two positions are as good as any number, also under a norm.
        shape = [2, *[1] * (y.ndim - 3)][: y.ndim - 2]
        shape.insert(0 if readout.channels_first else len(shape), vectors.shape[1])
        y = y.new_empty(len(vectors), *shape)
        return with_state(returned, y.copy_(readout.written(vectors.to(y.device), y)))

    with Rejection() as rejection:
        output = watch(task, scope, layer.blocks, batch, step)
    return None if rejection or len(main_tensor(output)) != len(vectors) else _rows(output)


def fit_exits(
    layer: DepthAuction, observed: Observed, head: Callable[[Tensor], Tensor | None]
) -> None:
    """Write each exit's guess, probe and curve. `head` is as `through_the_head`."""
    outputs, classes = observed.outputs, layer.stack.classes
    guesses = [Guess.fitted(x, observed.vectors, outputs) for x in observed.features]

    def losses_of(guesses: list[Guess]) -> Tensor | None:
        """[N, exits]. A head that saturates forgives much of what a probe gets wrong."""
        found = head(torch.cat([observed.vectors, *(each.vectors for each in guesses)]))
        if found is None:
            return None
        exact, *given = found.split(len(outputs))
        if exact.shape != outputs.shape or error(exact, outputs) > _SAME_HEAD:
            return None
        return torch.stack([_loss(each, outputs, classes) for each in given], 1)

    size, losses = outputs.shape[1] + _DIRECTIONS, losses_of(guesses)
    if losses is None:
        losses = torch.stack([_loss(each.outputs, outputs, classes) for each in guesses], 1)
    elif 2 * size <= observed.vectors.shape[1]:
        brief = [
            each.summarised(x, size) for each, x in zip(guesses, observed.features, strict=True)
        ]
        # A head with a norm, for one, may need every direction.
        if (own := losses_of(brief)) is not None and own.mean() <= _AS_GOOD * losses.mean():
            guesses, losses = brief, own
    layer.resize_summaries(0 if guesses[0].summary is None else size)

    table, costs = F.pad(losses, (0, 1)), losses.new_tensor(layer.usual_costs)
    costs /= costs.mean()
    least = _LEAST_BID * table.mean().item() or _LEAST_BID
    for index, (way_out, guess) in enumerate(
        zip(cast(list[Exit], layer.exits), guesses, strict=True)
    ):
        guess.write(way_out)
        standings = standing(guess.outputs, classes)[:, 0]
        knots, bids = curve(standings, table[:, index:], costs[index + 1 :])
        way_out.set_curve(knots, (bids.clamp(min=0) + least).log())


def curve(standings: Tensor, losses: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Knots of the `standings` [N], and at each the highest price that going on is worth.

    `losses` [N, m + 1] is what a sample loses by leaving here, or after each of the next m blocks,
    which have these `costs`. A block that gains little may lead to one that gains much, so the
    best stretch of them counts. Where the losses don't follow the standings, the curve is level,
    and all samples stop at one block.
    """
    ordered, order = standings.sort()
    ranks = torch.linspace(0, 1, len(order), device="cpu")
    centres = torch.linspace(0, 1, KNOTS, device="cpu")
    width = max(_NEAR_SHARE, _NEAR_SAMPLES / len(order))
    near = (-(((ranks - centres[:, None]) / width) ** 2) / 2).softmax(1)
    expected = (near @ losses[order]).lerp(losses.mean(0), _DOUBT)
    gains = (expected[:, :1] - expected[:, 1:]) / costs.cumsum(0)
    return ordered.quantile(centres), gains.amax(1)


def _loss(guessed: Tensor, outputs: Tensor, classes: bool) -> Tensor:
    """[N], as `speed_up` would judge them."""
    if classes:  # Unlike the KL divergence, it counts a wrong answer only once.
        return (guessed.softmax(1).sqrt() - outputs.softmax(1).sqrt()).square().sum(1)
    return (guessed - outputs).square().mean(1)


def _rows(output: Any) -> Tensor:
    main = main_tensor(output)
    return main.reshape(len(main), -1).to("cpu", torch.float32)
