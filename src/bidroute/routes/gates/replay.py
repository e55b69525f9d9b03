"""Makes a published model's own router choose the experts that were recorded.

Only that router knows how to weigh an expert, and every architecture has its own. All but a few
choose with `topk`, so that call is answered from the record, and the rest of their code runs on.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bidroute._torch import assert_on_device

UNREPEATABLE = (
    "This model's router doesn't choose its experts by one topk over just those, so "
    "bidroute.replay cannot make it repeat them. Train it without replay."
)


def outcome(index: Tensor, won: Tensor) -> Tensor:
    """A token's k choices and whether each won, in one number each."""
    return (2 * index + won).int()


def winners(index: Tensor, won: Tensor, recorded: Tensor) -> Tensor:
    """Which of the choices `index` won in the record. Where it has none, `won` stands."""
    pairs = index[:, :, None] == (recorded // 2)[:, None, :]
    left_open = recorded[:, :1] < 0
    followed = (pairs.any(-1) | left_open).all()
    if torch.compiler.is_compiling():
        assert_on_device(followed, UNREPEATABLE)
    elif not followed:
        raise ValueError(UNREPEATABLE)
    return won.where(left_open, (pairs & (recorded % 2 == 1)[:, None, :]).any(-1))


class RecordedChoices(TorchFunctionMode):
    """While it is open, a `topk` over each token's experts returns the `recorded` outcomes'."""

    def __init__(self, recorded: Tensor, num_experts: int) -> None:
        super().__init__()
        self._recorded, self._num_experts = recorded, num_experts
        self._masked: list[tuple[Tensor, Tensor]] = []  # scores after and before a group limit

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._masked.append((result, args[0]))
        elif func in (torch.topk, Tensor.topk) and args and self._chooses(args[0], result[1]):
            # A recorded expert keeps its score, even if its group would now be ruled out.
            scores = next((old for new, old in self._masked if new is args[0]), args[0])
            recorded = self._recorded.view(result[1].shape)
            index = result[1].where(recorded < 0, recorded // 2)
            values = result[0].where(recorded < 0, scores.gather(-1, index))
            values, order = values.sort(dim=-1, descending=True, stable=True)
            return torch.return_types.topk((values, index.gather(-1, order)))
        return result

    def _chooses(self, scores: Tensor, index: Tensor) -> bool:
        return (
            scores.shape[-1] == self._num_experts
            and index.shape[-1] == self._recorded.shape[-1]
            and index.numel() == self._recorded.numel()
        )
