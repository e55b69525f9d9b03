import gc
import os
from contextlib import nullcontext

import mute_telemetry  # noqa: F401
import pytest
import torch
from hypothesis import settings

pytest_plugins = ["deprecations", "made_up_data", "made_up_time", "without_onnx"]
# Importing these registers an accelerator for the whole process, so they run in one of their own.
collect_ignore = ["devices/made_up_device.py", "devices/workloads.py"]
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests make their tensors, such as cuda")
    parser.addoption("--triton", action="store_true", help="run every test with use_triton()")


def pytest_configure(config):
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some loaders and savers ask the hub even about a folder.
    if config.getoption("numprocesses"):  # The workers inherit this. Each has one core.
        os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = (
        "1"  # Or it compiles a program for each instruction set.
    )
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or each `is_available` searches for a driver.
    else:
        torch.set_default_device(config.getoption("--device"))
        torch.backends.cudnn.allow_tf32 = False
        os.environ["USE_HUB_KERNELS"] = "0"  # transformers would download some for a GPU.


def pytest_collection_modifyitems(items):
    """The longest file goes first, or one worker would still be at it when the others are done."""
    items.sort(key=lambda item: item.path.name != "test_onnx.py")


@pytest.fixture(scope="module", autouse=True)
def old_objects_frozen():
    """Keep the garbage collector from searching the libraries' million objects again and again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


@pytest.fixture(autouse=True)
def seeded_on_the_device(request):
    from bidroute.kernels import use_triton  # Not before TRITON_INTERPRET is set.

    torch.manual_seed(0)
    use_triton(request.config.getoption("--triton"))
    own = request.node.get_closest_marker("own_device")
    with (
        torch.device("cpu")
        if own and request.config.getoption("--device") != "cpu"
        else nullcontext()
    ):
        yield
