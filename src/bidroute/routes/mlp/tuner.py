"""Trains converted experts beside their bids, to give what the original model gave."""

import torch
from torch import Tensor, nn

from bidroute.experts import FeedForwardExperts
from bidroute.routes.mlp.split import Split

# The peak rate of a stand-in, in units of its expert's spread.
_STAND_IN_LR = 0.03
# With fewer outputs, as a classifier's few logits, the stand-ins learn more noise than signal.
_MIN_OUTPUTS = 32


class Tuner:
    """What `convert` trains besides the bids.

    After a third of all steps, the constant that stands in for each skipped expert. It starts as
    the mean output, but an expert is skipped when its output is unusually small. The layer's bias
    makes up for every change, so with every expert on nothing changes.
    In the `tune_steps` that follow `steps`, the experts' weights too.
    """

    def __init__(
        self, splits: list[Split], steps: int, tune_steps: int, lr: float, outputs: int
    ) -> None:
        total = steps + tune_steps
        self._stand_ins_from = min(total // 3, steps) if outputs >= _MIN_OUTPUTS else total
        self._weights_from = steps
        self._biases: list[tuple[Tensor, Tensor]] = []
        self._weights: list[Tensor] = []
        for layer, _ in splits:
            experts = layer.mixture.experts
            assert isinstance(experts, FeedForwardExperts)
            assert experts.up_bias is not None
            assert experts.down_bias is not None
            self._biases.append((layer.bias, experts.down_bias))
            self._weights += experts.up, experts.down
            if all(up.biased for up in layer.twin.ups):
                self._weights.append(experts.up_bias)
        self._offsets = [_precise(own).clone() for _, own in self._biases]
        self._totals = [_precise(bias) + _precise(own).sum(0) for bias, own in self._biases]
        groups = [{"params": self._weights, "peak": lr, "start": steps}] + [
            {"params": [offsets], "peak": _STAND_IN_LR * spread, "start": self._stand_ins_from}
            for offsets, (_, spread) in zip(self._offsets, splits, strict=True)
        ]
        self._optimizer = torch.optim.Adam(groups, fused=True)

    def prepare(self, step: int) -> list[Tensor]:
        """The parameters whose gradients this step needs."""
        biases = [p for pair in self._biases for p in pair] if step >= self._stand_ins_from else []
        return biases + (self._weights if step >= self._weights_from else [])

    @torch.no_grad()
    def update(self, step: int, grads: dict[Tensor, Tensor], pace: float) -> None:
        """Take a step along `grads`, at `pace` times the peak rates."""
        if not grads:
            return
        # Fused Adam takes it for granted that a gradient is laid out like its parameter.
        for weight in self._weights:
            weight.grad = grads[weight].contiguous() if weight in grads else None
        for offsets, (bias, own) in zip(self._offsets, self._biases, strict=True):
            if own in grads:
                offsets.grad = _precise(grads[own]).contiguous() - grads[bias]
        for group in self._optimizer.param_groups:
            warmth = min((step + 1 - group["start"]) / 10, pace)
            group["lr"] = group["peak"] * max(warmth, 0)
        nn.utils.clip_grad_norm_([*self._weights, *self._offsets], 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for offsets, total, (bias, own) in zip(
            self._offsets, self._totals, self._biases, strict=True
        ):
            bias.copy_(total - _precise(own.copy_(offsets)).sum(0))


def _precise(tensor: Tensor) -> Tensor:
    """At least float32, since 16 bits would round the updates away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
