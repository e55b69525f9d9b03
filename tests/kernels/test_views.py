"""Experts that are views of one wide MLP's weights, with the gate in a tensor of its own."""

from types import SimpleNamespace

import pytest
import torch
from kernel_cases import as_views, case, job_of
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from bidroute.kernels import KERNELS, Job, dense, feed_forward, reference

LAYOUTS = ["linear", "conv1d"]
WAYS = {
    "numba": lambda job: feed_forward(job, "numba"),
    "torch": lambda job: feed_forward(job, "torch"),
    "dense": dense.masked,
    "reference": reference.feed_forward,
}


def viewed(layout="linear", sizes=(20, 24, 16, 4), dtype=torch.float32, **options):
    experts, *inputs = case(*sizes, dtype=dtype, **{"bias": True} | options)
    leaves, parameters = as_views(experts, layout)
    return job_of(experts, *inputs)._replace(parameters=parameters), leaves


def results(way, job):
    inputs = [t for t in (job.x, job.weights, *job.parameters) if t is not None and t.requires_grad]
    out = way(job)
    return out, *torch.autograd.grad(out, inputs, torch.arange(out.numel()).cos().view_as(out))


def joined(job):
    parameters = job.parameters.to(torch.float64).joined()
    return reference.feed_forward(job._replace(x=job.x.double(), parameters=parameters))


def check(way, job, tolerance=1e-5):
    for ours, theirs in zip(results(way, job), results(joined, job), strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def largest_allocation(function, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("sizes", [(2, 272, 72, 9), (9, 33, 7, 5), (90, 48, 40, 3)], ids=str)
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.own_device
def test_values_and_gradients_are_those_of_joined_stacks(way, layout, activation, sizes):
    check(WAYS[way], viewed(layout, sizes, activation=activation)[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.own_device
def test_bfloat16_with_a_down_bias_alone(way, layout):
    job, _ = viewed(layout, dtype=torch.bfloat16)
    check(WAYS[way], job._replace(parameters=job.parameters._replace(up_bias=None)), 0.03)


@pytest.mark.parametrize("frozen", [["gate"], ["up"], ["gate", "up", "down"]], ids=str)
@pytest.mark.parametrize("kernel", ["numba", "torch", "yours"])
@pytest.mark.own_device
def test_frozen_weights_leave_the_other_gradients_right(kernel, frozen, monkeypatch):
    def joined_only(function):
        def checked(job, *rest):
            assert job.parameters.gate is None
            return function(job, *rest)

        return checked

    passes = {n: joined_only(getattr(KERNELS["torch"], n)) for n in ("forward", "backward")}
    monkeypatch.setitem(KERNELS, "yours", SimpleNamespace(refusal=lambda job: None, **passes))
    job, _ = viewed()
    detached = {name: getattr(job.parameters, name).detach() for name in frozen}
    job = job._replace(parameters=job.parameters._replace(**detached))
    check(lambda job: feed_forward(job, kernel), job)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.own_device
def test_no_weight_is_copied(kernel, layout):
    job, leaves = viewed(layout, (2, 256, 64, 8))
    compiled = torch.compile(feed_forward, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for run in feed_forward, compiled:
            assert_close(run(job, kernel), joined(job).float())
            assert largest_allocation(run, job, kernel) < leaves[0].nbytes / 2
        assert largest_allocation(dense.masked, job) < leaves[0].nbytes / 2
        assert largest_allocation(job.parameters.joined) == 2 * leaves[0].nbytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_is_laid_out_as_its_view_also_when_compiled(layout):
    job, _ = viewed(layout)
    views = job.parameters.gate, job.parameters.up, job.parameters.down
    grads = torch.autograd.grad(feed_forward(job).sum(), views)
    assert [g.stride() for g in grads] == [view.stride() for view in views]

    up, down, up_bias, down_bias, _, _, gate = (
        p if p is None else p.detach().requires_grad_() for p in job.parameters
    )
    tensors = job.x, job.weights, up, down, up_bias, down_bias, gate, None, None, job.won
    inputs = False, *tensors, "swiglu", None, None
    torch.library.opcheck(torch.ops.bidroute.feed_forward.default, inputs)


def test_an_export_runs_the_same_and_joins_nothing():
    class Layer(torch.nn.Module):
        def forward(self, x, won, weights, parameters):
            return feed_forward(Job(x, won, weights, job.parameters._make(parameters), "swiglu"))

    job, _ = viewed(sizes=(5, 6, 4, 2))
    inputs = *job[:3], [p if p is None else p.detach() for p in job.parameters]
    program = torch.export.export(Layer(), inputs)
    assert_close(program.module()(*inputs), joined(job).float())
    assert "aten.cat" not in str(program.graph)


def test_second_derivatives_reach_the_gate():
    job, _ = viewed(sizes=(4, 3, 2, 2), dtype=torch.float64, density=100)

    def layer(gate, up):
        return feed_forward(job._replace(parameters=job.parameters._replace(gate=gate, up=up)))

    assert torch.autograd.gradgradcheck(layer, job.parameters.ups)


def test_flops_count_the_gate():
    job, _ = viewed()
    counts = []
    for parameters in job.parameters, job.parameters.joined():
        with FlopCounterMode(display=False) as counter:
            results(feed_forward, job._replace(parameters=parameters))
        counts.append((parameters.flops, counter.get_total_flops()))
    assert counts[0] == counts[1]


def test_a_gate_that_does_not_fit_is_refused():
    job, _ = viewed()
    gate = job.parameters.gate
    for wrong, activation, message in (
        (gate[:, 1:], "swiglu", r"gate must be \[4, 16, 24\]"),
        (gate.bfloat16(), "swiglu", "a gate of torch.bfloat16"),
        (gate, "gelu", "needs a gated activation"),
    ):
        parameters = job.parameters._replace(gate=wrong)
        with pytest.raises(ValueError, match=message):
            feed_forward(job._replace(parameters=parameters, activation=activation))
