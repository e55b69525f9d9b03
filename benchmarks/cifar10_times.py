"""Time BidNet against static networks in PyTorch and in ONNX Runtime, with no training.

    python benchmarks/cifar10_times.py

Time doesn't depend on what the weights have learned. The defaults are the budget and the widths
around which `cifar10.py` finds an accuracy of 91%.
"""

import copy
import tempfile
from collections.abc import Callable

import mute_telemetry  # noqa: F401
import onnxruntime
import torch
from cifar10 import BidNet, Static, deployed, example, milliseconds, tower
from jsonargparse import auto_cli
from timing import hardware, table
from torch import Tensor, nn

import bidroute.onnx
from bidroute.onnx.session import session_options

CLASSES = 10


def in_onnx(model: nn.Module, images: Tensor) -> Callable[[Tensor], Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        path = bidroute.onnx.export(copy.deepcopy(model).float(), images, f"{folder}/model.onnx")
        session = onnxruntime.InferenceSession(path, session_options())
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def main(
    compute: float = 0.072,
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
    rivals |= {(name, "onnx"): in_onnx(model, images[:64]) for name, model in models.items()}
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
