"""Curves of training and quality, and the experts' usage."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter
from torch import Tensor


def training_curves(curves: Mapping[str, Sequence[float]], *, xlabel: str = "epoch") -> Figure:
    """Draw each named curve in a panel of its own."""
    if not curves:
        raise ValueError("curves must hold at least one curve, got none")
    columns = min(len(curves), 3)
    rows = -(-len(curves) // columns)
    figure = Figure((3.6 * columns, 2.8 * rows), layout="constrained")
    for index, (name, values) in enumerate(curves.items(), 1):
        axes = _tidy(figure.add_subplot(rows, columns, index))
        axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 50 else None)
        axes.set(title=_text(name), xlabel=_text(xlabel))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def budget(
    compute: Sequence[float], prices: Sequence[float], target: float | None = None
) -> Figure:
    """Draw each step's compute against the target, above its price λ."""
    figure = Figure((7, 4.5), layout="constrained")
    top, bottom = map(_tidy, figure.subplots(2, sharex=True))
    top.plot(compute, linewidth=0.8, label="compute")
    if target is not None:
        top.axhline(target, color="black", linestyle="--", linewidth=1, label=f"target {target:g}")
    top.set(ylabel="compute", ylim=(0, 1.05))
    top.legend(frameon=False)
    bottom.plot(prices, color="C1", linewidth=0.8)
    bottom.set(xlabel="step", ylabel="price λ")
    return figure


def expert_usage(won: Tensor, labels: Tensor, names: Sequence[str] | None = None) -> Figure:
    """Draw the share of each class's items that each expert won.

    Args:
        won: [..., experts], as in `usage.layers[name].won`.
        labels: [...], each item's class, from 0.
        names: The classes' names.
    """
    if won.shape[:-1] != labels.shape:
        raise ValueError(f"labels must have shape {list(won.shape[:-1])}, got {list(labels.shape)}")
    won, labels = won.flatten(0, -2).float().cpu(), labels.flatten().cpu()
    names = names or [str(label) for label in range(int(labels.max()) + 1)]
    shares = torch.stack([won[labels == label].mean(0) for label in range(len(names))])
    size = min(3.5 + 0.5 * won.shape[1], 16), min(1.5 + 0.3 * len(names), 16)
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares.numpy(), aspect="auto", vmin=0)
    axes.set_yticks(range(len(names)), map(_text, names))
    axes.set_xlabel("expert")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="share of items won")
    return figure


def quality(
    curves: Mapping[str, Sequence[tuple[float, float]]],
    *,
    xlabel: str = "compute",
    ylabel: str = "quality",
    log: bool = False,
) -> Figure:
    """Draw quality against compute: one line for each name, through `(compute, quality)` points.

    Examples:
        >>> figure = quality({"bidding": [(0.25, 0.90), (0.5, 0.91)], "dense": [(1, 0.91)]})
        >>> len(figure.axes[0].lines)
        2
    """
    figure = Figure((7, 4.5), layout="constrained")
    axes = _tidy(figure.subplots())
    for name, points in curves.items():
        if not points:
            raise ValueError(f"The curve {name!r} must hold (compute, quality) points, got none")
        style = {"marker": "o", "markersize": 4} if len(points) > 1 else {"marker": "D", "ls": ""}
        axes.plot(*zip(*sorted(points), strict=True), **style)
    if log:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    if axes.get_xlim()[1] > 10:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    axes.legend(axes.lines, map(_text, curves), frameon=False)
    return figure


def stops(won: Tensor, labels: Tensor | None = None, names: Sequence[str] | None = None) -> Figure:
    """Draw the share of samples that stopped after each block, in a model with `route="depth"`.

    Args:
        won: [samples, blocks], as in `usage.layers[name].won`.
        labels: [samples], each one's class, from 0. Each class then gets a colour.
        names: The classes' names.
    """
    if won.ndim != 2 or not len(won) or not won[:, 0].all() or (won[:, 1:] > won[:, :-1]).any():
        raise ValueError(
            'won must be [samples, blocks], from a layer of route="depth" that has run.'
        )
    if labels is not None and labels.shape != won.shape[:1]:
        raise ValueError(f"labels must have shape {[len(won)]}, got {list(labels.shape)}")
    depths, blocks = won.sum(1).cpu(), range(1, won.shape[1] + 1)
    classes = torch.zeros_like(depths) if labels is None else labels.cpu()
    if names is not None and len(names) <= classes.max():
        raise ValueError(f"names must name classes 0 to {int(classes.max())}, got {len(names)}")
    figure = Figure((7, 3.5), layout="constrained")
    axes, below = _tidy(figure.subplots()), torch.zeros(len(blocks), device="cpu")
    for each in classes.unique().tolist():
        shares = (depths[classes == each] - 1).bincount(minlength=len(blocks)) / len(won)
        name = _text(names[each]) if names else f"class {each}"
        axes.bar(blocks, shares.tolist(), bottom=below.tolist(), label=name)
        below += shares
    if labels is not None:
        axes.legend(frameon=False)
    axes.set(xlabel="last block that ran", ylabel="share of samples", xticks=blocks)
    return figure


def _tidy(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _text(label: str) -> str:
    """Keep matplotlib from reading dollar signs as maths."""
    return label.replace("$", r"\$")
