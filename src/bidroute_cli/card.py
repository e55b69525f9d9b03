"""The model card of a folder."""

from pathlib import Path

from bidroute import Comparison

PLOT = "quality.png"
_CARD = """\
---
{base}tags:
- bidroute
---

# {name}, {chosen.speed_up:.1f}× as fast

This is {name} at the fastest setting that bidroute found within a loss of {max_loss:.2%}:
{setting}. Its weights are the original's, and so is their licence.

## Loading it

```python
import bidroute.hf  # pip install "bidroute[cli]"

model = bidroute.hf.load({folder!r})  # {what}
```

Any other loader gives the original model, at the original's speed.

## What was measured

The times are those of the machine that ran the search, with batches of {batch_size}.
`bidroute compare` measures another machine, or other samples.

```text
{report}
```

![Quality against time]({plot})
"""


def card(
    model: str, folder: str, what: str, report: Comparison, max_loss: float, batch_size: int
) -> str:
    """In Markdown. It holds no sample, and of a local model only the name of its folder."""
    chosen, local = report.chosen, Path(model).is_dir()
    assert chosen is not None
    routing = f" with {chosen.route} at compute {chosen.compute:.2f}" if chosen.routes else ""
    name = Path(model).resolve().name if local else model
    return _CARD.format(
        base="" if local else f"base_model: {model}\n",
        name=f"`{name.replace('`', '')}`",
        setting=f"{chosen.runtime}{routing}",
        **{"chosen": chosen, "folder": folder, "what": what, "report": report, "plot": PLOT},
        **{"max_loss": max_loss, "batch_size": batch_size},
    )
