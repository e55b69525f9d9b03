"""Runs what users run, on the made-up device. Writes what each workload asked of it, as JSON."""

import json
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from architectures import DENSE, SPARSE, text
from builders import DIM, make_layer, train_step
from builders import Stack as Blocks
from made_up_device import DEVICE, SEEN, OnDevice
from torch import nn

import bidroute
from bidroute import BiddingRouter, DenseRouter, FeedForwardExperts, TopKRouter, supermask
from bidroute.hf.places import sample
from bidroute.routers import PricedRouter

ROUTERS = [
    partial(BiddingRouter, DIM, 4),
    partial(BiddingRouter, DIM, 4, max_experts=2),
    partial(BiddingRouter, DIM, 4, bids="value"),
    partial(TopKRouter, DIM, 4, 2),
    partial(DenseRouter, DIM, 4),
]


def moved(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def train(*layers, dtype=torch.float32, target=0.6):
    model = Blocks(*layers).to(DEVICE, dtype)
    x = torch.randn(3, 8, DIM).to(DEVICE, dtype)
    controller = bidroute.LagrangianComputeController(model, target)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train_step(model, controller, optimizer, x)
    bidroute.bind_mask(model, "attention_mask")
    real = (torch.arange(8) < torch.tensor([[8], [3], [5]])).to(DEVICE)
    for mask in real, real.float():
        train_step(partial(model, attention_mask=mask), controller, optimizer, x)
    controller.load_state_dict(controller.state_dict())
    repr((controller.compute, controller.lambda_compute, model))
    return model.eval(), {"x": x, "attention_mask": real}


def turn_the_dial(model, batch, low=0.7, high=1):
    bidroute.calibrate(model, [batch])
    bidroute.set_compute(model, low)
    samples = len(next(iter(batch.values())))
    for compute in (low + high) / 2, torch.linspace(low, high, samples).to(DEVICE):
        with torch.no_grad(), bidroute.budget(model, compute), bidroute.track(model) as usage:
            model(**batch)
        repr([(usage, layer.won, layer.loads, layer.item_flops) for layer in usage.layers.values()])


def training():
    for router in ROUTERS:
        priced = issubclass(router.func, PricedRouter)
        layers = make_layer(router()), make_layer(router(), "modules")
        train(*layers, target=0.5 if priced else None)


def training_on_grouped_mm():
    experts = FeedForwardExperts(DIM, 8, 4, bias=True)
    with (
        patch.object(OnDevice, "is_cuda", True),
        patch("bidroute.kernels.grouped._has_grouped_mm", return_value=True),
    ):
        train(make_layer("bidding", experts))


def pricing():
    model, batch = train(make_layer(), make_layer(experts="modules"), dtype=torch.bfloat16)
    turn_the_dial(model, batch)
    model = Blocks(make_layer(BiddingRouter(DIM, 4, bids="value"))).to(DEVICE)
    bidroute.fit_bids(model, [batch["x"].float()], target_compute=0.5, steps=2)


def conversion(name, route):
    build, draw = DENSE[name]
    model, batch = build().eval().to(DEVICE), moved(draw())
    options = {"steps": 2, "tune_steps": 1, "num_experts": 4}
    bidroute.convert(model, [batch], target_compute=0.8, route=route, **options)
    [sample(weight) for weight in model.parameters()]  # as save_pretrained does
    turn_the_dial(model, batch)
    bidroute.restore(build().to(DEVICE), model.state_dict())
    model.train()(**batch)[0].sum().backward()
    if route != "experts":
        with torch.no_grad(), bidroute.fixed_counts(model.eval(), [batch]):
            model(**batch)


def published_experts():
    model, batch = SPARSE["mixtral"]().eval().to(DEVICE), moved(text())
    bidroute.hf.swap_experts(model)
    bidroute.hf.fit_gates(model, [batch] * 2, target_compute=0.4)
    turn_the_dial(model, batch, 0.3, 0.5)


def masks():
    model, x = nn.Linear(8, 4).to(DEVICE), torch.randn(2, 8).to(DEVICE)
    supermask.prune_iteratively(model, lambda m: m(x).sum().backward(), rounds=1, kept="redraw")
    supermask.learn(model, "bernoulli")(x).sum().backward()
    supermask.bake(model)


def mistakes():
    """What the device must notice."""
    torch.ones(2).to(DEVICE).double() + torch.ones(2)


WORKLOADS = {
    "mistakes": mistakes,
    "training": training,
    "training on grouped_mm": training_on_grouped_mm,
    "pricing": pricing,
    "conversion to experts": partial(conversion, "bert", "experts"),
    "conversion to tokens": partial(conversion, "vit", "tokens"),
    "conversion to both": partial(conversion, "bert", "both"),
    "published experts": published_experts,
    "masks": masks,
}

if __name__ == "__main__":
    results = {}
    for name, workload in WORKLOADS.items():
        torch.manual_seed(0)
        SEEN.clear()
        try:
            workload()
        except Exception:
            SEEN["error"] = traceback.format_exc()
        results[name] = dict(SEEN)
    Path(sys.argv[1]).write_text(json.dumps(results))
