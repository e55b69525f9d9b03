"""What a layer asks of its experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bidroute._utils import checks
from bidroute._utils.options import Rebuildable
from bidroute._utils.probes import probe


class Experts(Rebuildable):
    """Base of a layer's experts. A subclass writes `forward`, and `options` for `restore`.

    Attributes:
        alike: Whether all experts cost the same for any input, which spares the auction asking.
        sources: The modules elsewhere in the model whose weights these experts are views of.
    """

    alike = False
    sources: tuple[nn.Module, ...] = ()

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = checks.whole("num_experts", num_experts)

    def __len__(self) -> int:
        return self.num_experts

    def forward(
        self, x: Tensor, won: Tensor, weights: Tensor, max_winners: int | None = None
    ) -> Tensor:
        """Return, for each item of `x`, the sum of its winners' outputs times their weights.

        `won` and `weights` are [items, experts]. `max_winners` promises that no item won more.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def measure(self, example: Tensor) -> list[float]:
        """Return each expert's FLOPs for one item of the batch `example`.

        By default, those that torch counts when that expert alone wins.
        """
        runs = (self.alone(index) for index in range(len(self)))
        return [probe(self, example, run)[1] / len(example) for run in runs]

    def alone(self, index: int) -> Callable[[Tensor], Tensor]:
        """A function that runs one expert on all the items that it gets."""

        def run(x: Tensor) -> Tensor:
            won = (torch.arange(len(self), device=x.device) == index).repeat(len(x), 1)
            out: Tensor = self(x, won, won.float())
            return out

        return run
