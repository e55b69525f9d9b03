"""The interpreter accepts code that the compiler refuses, so compile for real GPUs too.

That needs no GPU, but a process in which the interpreter is off: this file, run as a script.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch

# Compute capability, and the bytes of shared memory that one program can have.
GPUS = {
    "A100": (80, 163 * 1024),
    "RTX 4090": (89, 99 * 1024),
    "H100": (90, 227 * 1024),
    "B200": (100, 227 * 1024),
}
# Registers that don't fit go to a thread's stack, which is slow. A few words there do no harm.
MAX_STACK_BYTES = 256
CASES = {
    "usual": [("H100", 2048, 768, 128, 8, 16384), ("H100", 67, 33, 5, 1, 1, "geglu_tanh", True)],
    "other GPUs": [
        *((gpu, 2048, 768, 128, 8, 16384) for gpu in ("A100", "B200")),
        ("RTX 4090", 768, 128, 24, 6, 16384, "gelu", True),
    ],
}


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


def stack_bytes(kernel):
    import triton

    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("cases", CASES)
def test_the_kernels_compile_and_fit_in_shared_memory_and_registers(cases):
    command, environment = [sys.executable, __file__, cases], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for case, line in zip(CASES[cases], done.stdout.splitlines(), strict=True):
        names, shared, stacks = zip(*json.loads(line), strict=True)
        assert {"up", "project", "hidden_gradient", "weight_gradient"} < set(names)
        assert max(shared) <= GPUS[case[0]][1], (case, line)
        assert max(stacks) <= MAX_STACK_BYTES, (case, line)


if __name__ == "__main__":
    for case in CASES[sys.argv[1]]:
        kernels = compile_a_training_step(*case)
        print(json.dumps([(k.name, k.metadata.shared, stack_bytes(k)) for k in kernels]))
