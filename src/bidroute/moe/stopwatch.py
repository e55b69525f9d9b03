"""Experts' costs by the clock.

A time is stated as the FLOPs that a large matrix product does meanwhile, so one price serves
layers that are timed and layers that are counted.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bidroute._utils.clock import now, seconds
from bidroute._utils.probes import placed, traceless
from bidroute._utils.tensors import linear_dtype, sharded
from bidroute.experts import Experts

_FEWEST_ROUNDS = 5
_SECONDS_EACH = 0.05
# The reference product's matrices must be large enough to keep the device busy.
_SIDE_ON_A_CPU, _SIDE_ELSEWHERE = 512, 4096


def timed_costs(experts: Experts, batch: Tensor) -> list[float]:
    """Each expert's cost for one item, when it alone runs on all of `batch`."""
    if any(map(sharded, experts.parameters())):
        raise ValueError("Sharded experts cannot be timed. Time them before you shard the model.")
    x = placed(experts, batch)
    if x.is_meta:
        raise ValueError(
            "Experts on the meta device cannot be timed. Leave costs out, and call time_experts "
            "once they have weights."
        )
    distinct = 1 if experts.alike else len(experts)
    with traceless(experts, x.device), torch.no_grad():
        times = _least_seconds([experts.alone(index) for index in range(distinct)], x)
        dtype = linear_dtype(x if x.is_floating_point() else x.float())
        rate = _flops_a_second(x.device, dtype, torch.get_num_threads())
    return [rate * time / len(x) for time in times] * (len(experts) // distinct)


@functools.cache  # All layers must use one rate, or its noise would favour some.
def _flops_a_second(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    side = _SIDE_ON_A_CPU if device.type == "cpu" else _SIDE_ELSEWHERE
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    return 2 * side**3 / _least_seconds([lambda x: F.linear(x, x)], matrix)[0]


def _least_seconds(runs: Sequence[Callable[[Tensor], object]], x: Tensor) -> list[float]:
    """The runs take turns. Other work on the machine only ever adds time, so the least counts."""

    def one_round() -> list[float]:
        return [
            seconds(run, x.clone(), [x.device]) for run in runs
        ]  # An expert may write to its input.

    one_round()  # It may compile a kernel.
    rounds: list[list[float]] = []
    deadline = now([x.device]) + _SECONDS_EACH * len(runs)
    while len(rounds) < _FEWEST_ROUNDS or now([x.device]) < deadline:
        rounds.append(one_round())
    return [min(times) for times in zip(*rounds, strict=True)]
