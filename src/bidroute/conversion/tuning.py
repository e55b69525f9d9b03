"""Tunes converted experts, under their budget, to give what the original model gave."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from bidroute.batches import Forward, endless
from bidroute.calibration import CALIBRATION_BATCHES, calibrate, set_compute
from bidroute.conversion.surgery import ConvertedLayer
from bidroute.distillation import distance
from bidroute.market import Market, demand_of
from bidroute.probing import training_only
from bidroute.progress import progress


def tune(
    model: nn.Module,
    teacher: nn.Module,
    layers: Iterable[ConvertedLayer],
    batches: Iterable[Any],
    *,
    target_compute: float,
    steps: int,
    lr: float,
    loss: str,
    forward: Forward,
) -> None:
    """Train the experts of `layers`, then calibrate. The bids stay, and the price follows them."""
    parameters = [p for layer in layers for p in (layer.bias, *layer.mixture.experts.parameters())]
    optimizer = torch.optim.Adam(parameters, lr, fused=True)
    market, stream = Market(model), endless(batches)
    with training_only(model, parameters):
        for step, batch in enumerate(progress(islice(stream, steps), steps, "tuning experts")):
            optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 10, 1 - step / steps)
            with torch.no_grad():
                expected = forward(teacher, batch)
            with demand_of(market) as demand:
                distance(loss, model, partial(forward, model, batch), expected).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()
            market.price = market.price.lerp(demand.log_price(target_compute).exp(), 0.1)
    calibrate(model, stream, forward=forward, max_batches=CALIBRATION_BATCHES)
    set_compute(model, target_compute)
