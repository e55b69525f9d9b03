import pytest
import torch
from builders import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import as_views, case, check, job_of, with_gradients
from tiers import further
from torch.testing import assert_close

from bidroute.kernels import (
    ACTIVATIONS,
    KERNELS,
    Job,
    Needs,
    Parameters,
    asynchronous,
    feed_forward,
    reference,
    use_triton,
)
from bidroute.kernels.choice import choose

HALF = {"dtype": torch.float16, "bias": True}


def test_triton_takes_16_bit_jobs_while_it_is_on():
    dtypes = torch.bfloat16, torch.float16, torch.float32
    jobs = [job_of(*case(3, 4, 4, 2, dtype=dtype)) for dtype in dtypes]
    assert [choose(job) == "triton" for job in jobs] == [True, True, False]
    use_triton(False)
    assert choose(jobs[0]) != "triton"


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_has_the_right_values_and_gradients(activation):
    experts, x, *routing = case(21, 24, 18, 3, activation=activation, **HALF)
    check(experts, 3 * x, *routing, tolerance=0.003)


@pytest.mark.parametrize("layout", ["linear", "conv1d"])
def test_views_with_a_separate_gate_work(layout):
    experts, x, won, weights = case(9, 24, 18, 2, **HALF)
    leaves, parameters = as_views(experts, layout)
    job = Job(x, won, weights, parameters, "swiglu")
    outputs = feed_forward(job, "triton"), reference.feed_forward(job)
    results = ((y, *torch.autograd.grad(y.sum(), [x, *leaves], retain_graph=True)) for y in outputs)
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 0.005 * theirs.norm()


@pytest.mark.exhaustive
@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(0, 40), st.integers(2, 70), st.integers(2, 70), st.integers(1, 9)),
    density=st.sampled_from([0, 0.05, 0.4, 100]),
    bias=st.booleans(),
    out_dim=st.none() | st.integers(1, 9),
    bounded=st.booleans(),
)
def test_any_sizes_work(sizes, density, bias, out_dim, bounded):
    job = case(*sizes, density, torch.float16, bias=bias, out_dim=out_dim)
    check(*job, tolerance=0.01, max_winners=sizes[-1] if bounded else None)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 0.003), *further((torch.bfloat16, 0.03))]
)
@pytest.mark.parametrize(
    "sizes", [(200, 128, 128, 2), *further([290, 270, 140, 2, 0.9], [150, 8, 8, 33])]
)
def test_many_tiles_join_up(sizes, dtype, tolerance):
    check(*case(*sizes, dtype=dtype, bias=True), tolerance)


@pytest.mark.parametrize("frozen", ["up", "down", "up_bias", "down_bias"])
def test_a_frozen_parameter_leaves_the_other_gradients_right(frozen):
    experts, *inputs = case(20, 5, 3, 4, **HALF)
    getattr(experts, frozen).requires_grad_(False)
    check(experts, *inputs, tolerance=0.003)


def test_autocast_keeps_float32_gradients():
    experts, *inputs = case(30, 33, 17, 3, dtype=torch.float32, bias=True)
    with torch.autocast(experts.up.device.type, torch.float16):
        check(experts, *inputs, tolerance=0.003)


@pytest.mark.parametrize("max_winners", [None, *further(4)])
def test_results_repeat_bit_for_bit_also_when_compiled(max_winners):
    experts, x, won, weights = case(30, 20, 12, 4, **HALF)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    runs = [
        with_gradients(run(x, won, weights, max_winners), experts, x, weights)
        for run in (experts, experts, compiled)
    ]
    assert_same(runs[1:], runs[:2])


def test_a_nan_stays_in_its_item():
    experts, x, won, weights = case(30, 20, 12, 4, density=100, **HALF)
    x.data[-1], won[0], x.data[0] = torch.nan, False, torch.nan
    assert experts(x, won, weights).isnan().any(1).nonzero().tolist() == [[29]]


@pytest.mark.own_device  # On a GPU the assertion ends the process.
def test_a_broken_promise_about_winners_is_an_error():
    use_triton()
    experts, *inputs = case(30, 20, 12, 4, density=100, **HALF)
    if not asynchronous(inputs[0]):
        pytest.skip("needs the interpreter")
    with pytest.raises(RuntimeError, match="max_winners"):
        experts(*inputs, max_winners=2)


def test_offsets_hold_past_2_to_the_31():
    """The tensors are strewn over a buffer that is mostly never touched."""
    experts, x, won, weights = case(9, 16, 16, 3, density=100, dtype=torch.float16)
    buffer = torch.empty(2**31 + 2**20, dtype=torch.float16)

    def strewn(t, start):
        strides = 2**31 // (len(t) - 1) + 16, *t.stride()[1:]
        return buffer.as_strided(t.shape, strides, start).copy_(t.detach())

    far = Parameters(strewn(experts.up, 1024), strewn(experts.down, 2048))
    job, kernel = Job(strewn(x, 0), won, weights.detach(), far, "swiglu"), KERNELS["triton"]
    out, kept = kernel.forward(job, True)
    expected = reference.feed_forward(
        Job(x, won, weights, Parameters(*experts.parameters()), "swiglu")
    )
    wanted = torch.autograd.grad(expected, [x, weights, *experts.parameters()], out)
    assert_close(out, expected, atol=0.005, rtol=0.005)
    assert_close(
        kernel.backward(job, out, kept, Needs(*[True] * 6))[:4], wanted, atol=0.005, rtol=0.005
    )
