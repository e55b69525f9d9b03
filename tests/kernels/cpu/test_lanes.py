"""The fused kernel at each vector width, with bounds checks on and guards around every buffer.

The width is fixed at import, so each gets a process: this file, run as a script.
"""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from bidroute.kernels import ACTIVATIONS, KERNELS, Job, Needs, Parameters, reference

GUARD = 1024  # bytes, each 0xFF: a NaN, a negative index and a winner
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 0.03}


class Guarded(TorchDispatchMode):
    """Fills each new buffer with NaN, and puts it between guards."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        out = function(*args, **kwargs or {})
        if function in (torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default):
            return self.empty_like(out).as_strided(out.shape, out.stride())
        return out

    def empty_like(self, t):
        self.buffers.append(torch.full((t.nbytes + 2 * GUARD,), 0xFF, dtype=torch.uint8))
        return self.buffers[-1][GUARD:-GUARD].view(t.dtype).view(t.shape)

    def store(self, t, layout="dense"):
        """A copy of `t`, with any gaps between its numbers guarded too."""
        if layout == "transposed":
            return self.store(t.mT).mT
        width = t.shape[-1]
        room = self.empty_like(
            t.new_empty(*t.shape[:-1], width if layout == "dense" else 2 * width)
        )
        return (room[..., ::2] if layout == "strewn" else room[..., :width]).copy_(t)

    def intact(self):
        return all((b[:GUARD] == 0xFF).all() and (b[-GUARD:] == 0xFF).all() for b in self.buffers)


def sizes(small, *large):
    return st.integers(1, small) | st.sampled_from(large)


# Past the limit of every kind of block.
LARGE = {"shape": (601, 530, 130, 70, 2), "density": 1, "activation": "swiglu", "threads": 3}
LARGE |= {"bias": True, "keep": True, "separate": True}


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    shape=st.tuples(sizes(20, 0, 61, 300), *[sizes(40, 34, 64, 96, 130, 259)] * 3, sizes(6, 35)),
    density=st.sampled_from([0.05, 0.4, 1]),
    dtypes=st.tuples(*[st.sampled_from(list(TOLERANCES))] * 2),
    activation=st.sampled_from(list(ACTIVATIONS)),
    bias=st.booleans(),
    layout=st.sampled_from(["dense", "transposed", "sliced", "strewn"]),
    keep=st.booleans(),
    separate=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
@example(**LARGE, dtypes=(torch.bfloat16, torch.bfloat16), layout="dense")
@example(**LARGE, dtypes=(torch.float32, torch.float32), layout="transposed")
def values_and_gradients_match_the_reference(
    shape, density, dtypes, activation, bias, layout, keep, separate, threads
):
    (items, dim, units, outputs, experts), (dtype, stored) = shape, dtypes
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    width, guarded = units * (1 + ACTIVATIONS[activation].gated), Guarded()
    up, down = torch.randn(experts, width, dim) / dim**0.5, torch.randn(experts, outputs, units)
    biases = [torch.randn(experts, width), torch.randn(experts, outputs)] * bias
    parameters = [guarded.store(p.to(stored), layout) for p in (up, down, *biases)]
    x, grad = (guarded.store(torch.randn(items, n).to(dtype)) for n in (dim, outputs))
    won, weights = (
        guarded.store(torch.rand(items, experts) < density),
        guarded.store(torch.rand(items, experts)),
    )
    taken, separate = Parameters(*parameters), separate and width > units
    if separate:
        gate, value = (guarded.store(half, layout) for half in taken.up.chunk(2, 1))
        taken = taken._replace(gate=gate, up=value)
    job = Job(x, won, weights, taken, activation)

    with guarded:
        out, kept = KERNELS["numba"].forward(job, keep)
        grads = KERNELS["numba"].backward(
            job, grad, kept, Needs(*[True] * 4, bias, False, separate)
        )
    assert guarded.intact()
    if separate:
        grads = grads._replace(up=torch.cat([grads.gate, grads.up], 1))
    if bias:  # as the operator adds
        grads.weights.add_(grad.float() @ parameters[3].float().T * won)

    inputs = [t.double().requires_grad_() for t in (x, weights, *parameters)]
    exact = reference.feed_forward(
        Job(inputs[0], won, inputs[1], Parameters(*inputs[2:]), activation)
    )
    wanted = exact, *torch.autograd.grad(exact, inputs[:5], grad.double())
    tolerance = max(map(TOLERANCES.get, dtypes))
    for ours, theirs in zip((out, *grads[:5]), wanted, strict=False):
        # A weight's gradient is one dot product with an output, whose terms may cancel.
        terms = exact.norm() if ours is grads.weights else 0
        assert (ours - theirs).norm() <= tolerance * (max(theirs.norm(), terms) + 1)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    shape=st.tuples(
        sizes(9, 0, 61, 300), *[sizes(40, 34, 64, 96, 130, 530)] * 3, st.integers(1, 6)
    ),
    dtype=st.sampled_from(list(TOLERANCES)),
    activation=st.sampled_from(["swiglu", "gelu"]),
    bias=st.booleans(),
    layout=st.sampled_from(["dense", "transposed", "sliced"]),
    threads=st.sampled_from([1, 3]),
)
def int8_values_match_the_reference(shape, dtype, activation, bias, layout, threads):
    (items, dim, units, outputs, experts), guarded = shape, Guarded()
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    shapes = (experts, units * (1 + ACTIVATIONS[activation].gated), dim), (experts, outputs, units)
    rows = [guarded.store(torch.randint(-127, 128, s, dtype=torch.int8), layout) for s in shapes]
    scales = [guarded.store(torch.rand(s[:2]) / 40 / s[2] ** 0.5) for s in shapes]
    biases = [guarded.store(torch.randn(s[:2])) if bias else None for s in shapes]
    x, weights = guarded.store(torch.randn(items, dim).to(dtype)), torch.rand(items, experts)
    job = Job(x, weights > 0.4, weights, Parameters(*rows, *biases, *scales), activation)
    with guarded:
        out, _ = KERNELS["numba"].forward(job, False)
    assert guarded.intact()
    exact = reference.feed_forward(job._replace(x=x.double()))
    assert (out - exact).norm() <= TOLERANCES[dtype] * (exact.norm() + 1)


@pytest.mark.own_device
@pytest.mark.exhaustive
@pytest.mark.parametrize(("lanes", "registers", "pairs"), [(16, 32, 1), (4, 32, 0), (8, 16, 0)])
def test_each_vector_width_is_right_and_stays_in_its_buffers(lanes, registers, pairs):
    pytest.importorskip("numba")
    command = [sys.executable, __file__, *map(str, (lanes, registers, pairs))]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    from bidroute.kernels.cpu import host

    host.LANES, host.REGISTERS, host.PAIRS = map(int, sys.argv[1:])
    from bidroute.kernels.cpu import launch, matrices, passes, slots, threads

    # So that small jobs are cut up.
    passes._WAVE_BYTES_A_THREAD, threads._OPENMP_FLOPS, threads._POOL_FLOPS = 1 << 14, 1, 1
    values_and_gradients_match_the_reference()
    int8_values_match_the_reference()
    with pytest.raises(RuntimeError, match="failed"):  # The checks are on: this table is too short.
        slots.count(launch.ALONE, matrices.matrix(torch.ones(0, 1).bool()), matrices.Table(0, 0))
