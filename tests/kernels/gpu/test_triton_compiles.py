"""The interpreter accepts code that the compiler refuses, so compile for real GPUs too.

That needs no GPU, but a process in which the interpreter is off: this file, run as a script.
"""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

# Compute capability, and the bytes of shared memory that one program can have.
GPUS = {"H100": (90, 227 * 1024), "RTX 4090": (89, 99 * 1024)}


def compile_a_training_step(gpu, dim, hidden, count, k, items, activation="swiglu", bias=False):
    import triton
    from triton.backends.compiler import GPUTarget

    from bidroute import FeedForwardExperts
    from bidroute.kernels import Job, Needs, Parameters
    from bidroute.kernels.gpu import passes, tiles

    capability, shared = GPUS[gpu]
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    tiles._shared_bytes, kernels = lambda: shared, []
    triton.JITFunction.__getitem__ = lambda self, grid: (
        lambda *args, **options: kernels.append(self.warmup(*args, grid=grid, **options))
    )
    with torch.device("meta"):
        experts = FeedForwardExperts(dim, hidden, count, activation=activation, bias=bias)
        x, weights = torch.empty(items, dim).bfloat16(), torch.empty(items, count)
        job = Job(
            x, weights > 0, weights, Parameters(*experts.bfloat16().parameters()), activation, k
        )
        passes.backward(job, *passes.forward(job, True), Needs(*[True] * 6))
    return kernels


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [
        ("H100", [2048, 768, 128, 8, 16384]),
        ("RTX 4090", [768, 128, 24, 6, 16384, "gelu", True]),
        ("H100", [67, 33, 5, 1, 1, "geglu_tanh", True]),
    ],
)
def test_the_kernels_compile_and_fit_in_shared_memory(gpu, sizes):
    command = [sys.executable, __file__, json.dumps([gpu, *sizes])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert {"up", "project", "hidden_gradient", "weight_gradient"} < shared.keys()
    assert max(map(max, shared.values())) <= GPUS[gpu][1]


if __name__ == "__main__":
    used = {}
    for kernel in compile_a_training_step(*json.loads(sys.argv[1])):
        used.setdefault(kernel.name, []).append(kernel.metadata.shared)
    print(json.dumps(used))
