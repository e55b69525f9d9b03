"""Which tokens were joined, drawn on what they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from torch import Tensor

from bidroute._utils import checks
from bidroute.core.usage import Usage

# Class and register tokens before an image's patches.
_MOST_EXTRA_TOKENS = 8
_LINE_CHARACTERS = 100


def joined_tokens(usage: Usage, shown: Tensor | Sequence[str], *, sample: int = 0) -> Figure:
    """Draw which tokens of one sample had been joined, at three depths of a token-routed model.

    Args:
        usage: What `track` recorded for one pass.
        shown: What the tokens stand for. An image [channels, height, width], whose square patches
            follow any class tokens; a spectrogram [bands, frames]; or a string for each token.
        sample: The sample's row of the batch.
    """
    blocks = {name: u.carriers for name, u in usage.layers.items() if u.carriers is not None}
    if not blocks or any(carriers.ndim != 2 for carriers in blocks.values()):
        raise ValueError('usage must hold one pass of a model converted with route="tokens".')
    if len({name.rsplit(".", 2)[0] for name in blocks if name.count(".") > 1}) > 1:
        raise ValueError("usage holds several stacks. Track only the part that the input is for.")
    checks.whole("sample", sample, 0, len(next(iter(blocks.values()))) - 1)
    rows = [carriers[sample].cpu() for carriers in blocks.values()]
    depths = sorted({max(round(len(rows) * third / 3), 1) for third in (1, 2, 3)})
    draw: Callable[[Axes, Any, Tensor], None]
    if not isinstance(shown, Tensor):
        words = shown[: int((rows[0] >= 0).sum())]
        draw, size, grid = _draw_words, (9.0, 0.7 + len(" ".join(words)) / 430), (len(depths), 1)
    elif shown.ndim == 2:
        draw, size, grid = _draw_frames, (11, 1.7), (len(depths), 1)
    elif shown.ndim == 3:
        draw, size, grid = _draw_patches, (3.4, 3.7), (1, len(depths))
    else:
        raise ValueError(f"shown must be one image or spectrogram, got shape {list(shown.shape)}")
    figure = Figure((size[0] * grid[1], size[1] * grid[0]), layout="constrained")
    for axes, depth in zip(figure.subplots(*grid, squeeze=False).flat, depths, strict=True):
        carriers = rows[depth - 1]
        real = carriers[carriers >= 0]
        draw(axes, shown, carriers)
        axes.set_title(f"block {depth}: {len(real.unique())} of {len(real)} tokens", size=10)
        axes.set_axis_off()
    return figure


def _draw_patches(axes: Axes, image: Any, carriers: Tensor) -> None:
    """Joined patches get their mean colour, and one outline."""
    pixels = image.detach().cpu().float()[:3]
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    (_, height, width), tokens = pixels.shape, len(carriers)
    # The smallest patches that fit are the ones that leave the fewest tokens over.
    side = next(s for s in range(1, height + 2) if (height // s) * (width // s) <= tokens)
    rows, columns = height // side, width // side
    if tokens - rows * columns > _MOST_EXTRA_TOKENS:
        raise ValueError(
            f"{tokens} tokens are not the square patches of an image of shape {list(image.shape)}. "
            "Pass the image at the size that the model got, as [channels, height, width]."
        )
    grid = carriers[tokens - rows * columns :].view(rows, columns)
    owners = grid.repeat_interleave(side, 0).repeat_interleave(side, 1)
    pixels = pixels[:, : rows * side, : columns * side].expand(3, -1, -1).movedim(0, -1)
    for carrier in grid.unique():
        if (grid == carrier).sum() > 1:
            pixels = pixels.where(owners[..., None] != carrier, pixels[owners == carrier].mean(0))
    axes.imshow(pixels.numpy(), extent=(0, columns, rows, 0))
    walls = [[(x + 1, y), (x + 1, y + 1)] for y, x in grid.diff(dim=1).nonzero().tolist()]
    walls += [[(x, y + 1), (x + 1, y + 1)] for y, x in grid.diff(dim=0).nonzero().tolist()]
    axes.add_collection(LineCollection(walls, colors="white", linewidths=0.6))


def _draw_frames(axes: Axes, spectrogram: Any, carriers: Tensor) -> None:
    """Below the spectrogram, the share of a token that each moment has kept."""
    tokens = len(carriers)
    axes.imshow(
        spectrogram.float().numpy(force=True),
        origin="lower",
        aspect="auto",
        extent=(0, tokens, 0, 3),
    )
    shares = (1 / _sizes(carriers)).where(carriers >= 0, 0)
    axes.stairs((shares - 1.1).tolist(), range(tokens + 1), baseline=-1.1, fill=True)
    axes.set_ylim(-1.1, 3)


def _draw_words(axes: Axes, words: Any, carriers: Tensor) -> None:
    """Joined words share a colour, and a word that stands alone has none."""
    if len(words) not in (len(carriers), int((carriers >= 0).sum())):
        raise ValueError(
            f"shown must have a string for each of {len(carriers)} tokens, got {len(words)}"
        )
    if len(words) < len(carriers):
        carriers = carriers[carriers >= 0]
    sizes, palette = _sizes(carriers), colormaps["tab20"]
    colours = {c: palette(i % 20) for i, c in enumerate(carriers[sizes > 1].unique().tolist())}
    column = line = 0
    for word, carrier in zip(words, carriers.tolist(), strict=True):
        if carrier < 0:
            continue
        if column + len(word) > _LINE_CHARACTERS:
            column, line = 0, line + 1
        box = {
            "facecolor": colours.get(carrier, "none"),
            "edgecolor": "none",
            "pad": 1.5,
            "alpha": 0.7,
        }
        axes.text(
            column, line, word, family="monospace", size=10, va="center", bbox=box, parse_math=False
        )
        column += len(word) + 1
    axes.set(xlim=(0, _LINE_CHARACTERS), ylim=(line + 0.6, -0.6))


def _sizes(carriers: Tensor) -> Tensor:
    """How many tokens each one's carrier stands for."""
    return torch.bincount(carriers + 1)[carriers + 1]
