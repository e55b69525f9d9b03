"""Time BidNet against static networks in PyTorch and in ONNX Runtime, with no training.

    python benchmarks/cifar10_times.py

Time doesn't depend on what the weights have learned. The defaults are the budget and the widths
around which `cifar10.py` finds an accuracy of 91%.
"""

import copy
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from cifar10 import BidNet, Static, deployed, example, milliseconds, tower
from jsonargparse import auto_cli
from timing import hardware, table
from torch import Tensor, nn

import bidroute
from bidroute.onnx.session import session_options

CLASSES = 10


class Method(nn.Module):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, x: Tensor) -> Any:
        return getattr(self.module, self.name)(x)


def exported(module: nn.Module, name: str, x: Tensor) -> Callable[[Tensor], Any]:
    """A method of `module` in ONNX Runtime, for any number of samples like `x`."""
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.onnx.export(
        Method(module, name).eval(), (x,), dynamic_shapes=shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), session_options()
    )
    (argument,) = (each.name for each in session.get_inputs())

    def run(x: Tensor) -> Any:
        outputs = [*map(torch.from_numpy, session.run(None, {argument: x.numpy()}))]
        return outputs if outputs[1:] else outputs[0]

    return run


@torch.no_grad()
def in_onnx(model: Static, images: Tensor) -> Static:
    """Each stretch without routing is a graph. BidNet's layer chooses among its towers' graphs."""
    twin = copy.deepcopy(model).float()
    if isinstance(twin, BidNet):
        features = twin.features(images).contiguous()
        twin.first_look = exported(twin, "first_look", images)
        for expert in twin.towers.experts:
            expert.forward = exported(expert, "forward", features)
    else:
        twin.forward = exported(twin, "forward", images)
    return twin


def main(
    compute: float = 0.069,
    widths: tuple[int, int] = (48, 64),
    share: float = 0.73,
    seconds: float = 20,
) -> None:
    """Print the milliseconds of a batch.

    Args:
        compute: BidNet's budget.
        widths: Those of two static networks.
        share: How far from the first to the second BidNet's accuracy is reached.
        seconds: The least time to spend on each size of batch.
    """
    torch.manual_seed(0)
    config, images = example.Config(), torch.randint(256, (2048, 32, 32, 3), dtype=torch.uint8)
    models = {w: deployed(Static(config.trunk, tower(config.trunk, w, CLASSES))) for w in widths}
    models["BidNet"] = routed = deployed(
        BidNet("fitted", config.trunk, config.guess, config.towers, CLASSES)
    )
    routed.head[-1].weight.data.mul_(1000)  # An untrained first guess would be the same for all.
    example.time_towers(routed, images)
    bidroute.calibrate(routed, images.split(256))
    bidroute.set_compute(routed, compute)
    with torch.no_grad(), bidroute.track(routed) as usage:
        expected = routed(images)
    rivals = {(name, "torch"): model for name, model in models.items()}
    rivals |= {(name, "onnx"): in_onnx(model, images[:4]) for name, model in models.items()}
    with torch.no_grad():
        if (rivals["BidNet", "onnx"](images) - expected).norm() > 0.05 * expected.norm():
            raise RuntimeError("BidNet in ONNX Runtime disagrees with itself in PyTorch")

    rows = []
    for batch in 256, 1:
        times = milliseconds(rivals, images, batch, seconds)
        for runtime in "torch", "onnx":
            ours, low, high = (times[name, runtime] for name in ("BidNet", *widths))
            static = low * (high / low) ** share
            row = {"batch": batch, "runtime": runtime, "BidNet": ours, "static": static}
            rows.append(row | {"static ÷ BidNet": static / ours})
    print(f"{hardware()}. BidNet spent {usage.compute:.3f}.\n\n{table(rows)}")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
