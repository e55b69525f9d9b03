import pytest
import torch
from builders import assert_same
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import case, check, job_of, with_gradients
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from bidroute.kernels import ACTIVATIONS, KERNELS, Job, Parameters, dense, feed_forward, reference


@pytest.fixture(params=["default", "without numba"])
def either_kernel(request, monkeypatch):
    if request.param == "without numba":
        monkeypatch.setattr(KERNELS["numba"], "missing", lambda: "it is not installed")


@given(
    sizes=st.tuples(st.integers(0, 70), st.integers(1, 19), st.integers(1, 13), st.integers(1, 21)),
    density=st.sampled_from([0, 0.05, 0.4, 100]),
    bias=st.booleans(),
    out_dim=st.none() | st.integers(1, 9),
)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_gradients_match_plain_torch(activation, sizes, density, bias, out_dim):
    check(*case(*sizes, density, activation=activation, bias=bias, out_dim=out_dim), tolerance=1e-7)


@pytest.mark.parametrize(
    "sizes", [(1, 67, 33, 5), (9, 515, 257, 9), (90, 131, 177, 11), (701, 131, 177, 5)]
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_each_dtype_is_as_exact_as_it_can_be(dtype, tolerance, sizes, either_kernel):
    check(*case(*sizes, dtype=dtype, bias=True), tolerance)


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_items_that_win_every_expert_or_none_get_the_same_result(activation):
    experts, x, won, weights = case(200, 9, 7, 5, activation=activation, bias=True, out_dim=4)
    won = won[:, :1].expand_as(won)
    assert dense.suits(Job(x, won, weights, Parameters(*experts.parameters()), activation))
    check(experts, x, won, weights, tolerance=1e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_far_from_zero(activation, either_kernel):
    x = torch.tensor([0.01, 0.7, 3, 9, 40, 200, 1e4]).outer(torch.tensor([-1, 1])).view(-1, 1)
    ones = torch.ones_like(x.requires_grad_())
    up = torch.ones(1, 1 + ACTIVATIONS[activation].gated, 1)
    job = Job(x, ones > 0, ones, Parameters(up, up[:, :1]), activation)
    outputs = feed_forward(job), reference.feed_forward(job)
    assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_item_is_untouched_by_the_others_in_its_batch(dtype, either_kernel):
    experts, x, won, weights = case(70, 34, 18, 4, density=100, dtype=dtype, bias=True)
    x.data[5], x.data[6], won[6], weights.data[6] = torch.nan, torch.nan, False, torch.nan
    out, alone = experts(x, won, weights), experts(x[:1], won[:1], weights[:1])
    assert out.isnan().any(1).nonzero().tolist() == [[5]]
    assert (out[:1] - alone).norm() <= 4 * torch.finfo(dtype).eps * alone.norm()


@pytest.mark.parametrize("name", ["x", "won", "weights"])
def test_tensors_that_do_not_fit_are_refused(name):
    job = job_of(*case(6, 4, 4, 3, dtype=torch.float32))
    with pytest.raises(ValueError, match=r"must be \[.*, got \["):
        feed_forward(job._replace(**{name: getattr(job, name)[:, :2]}))


@pytest.mark.parametrize("frozen", ["up", "down", "up_bias", "down_bias"])
def test_a_frozen_parameter_leaves_the_other_gradients_right(frozen, either_kernel):
    experts, *inputs = case(20, 5, 3, 4, dtype=torch.float32, bias=True)
    getattr(experts, frozen).requires_grad_(False)
    check(experts, *inputs, tolerance=1e-5)


def test_autocast_runs_in_bfloat16_and_keeps_float32_gradients(either_kernel):
    experts, *inputs = case(200, 32, 16, 6, dtype=torch.float32, bias=True)
    with torch.autocast(experts.up.device.type, torch.bfloat16):
        assert experts(*inputs).dtype == torch.bfloat16
        check(experts, *inputs, tolerance=0.02)


def test_second_derivatives_are_right():
    experts, x, won, weights = case(4, 3, 2, 3, bias=True)

    def layer(x, weights, *parameters):
        return feed_forward(Job(x, won, weights * x[:, :1], Parameters(*parameters), "swiglu"))

    inputs = x, weights, *experts.parameters()
    assert torch.autograd.gradgradcheck(layer, inputs)
    first = torch.autograd.grad(layer(*inputs).sum(), inputs)
    assert_close(torch.autograd.grad(layer(*inputs).sum(), inputs, create_graph=True), first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_repeat_bit_for_bit(dtype, either_kernel):
    experts, x, won, weights = case(900, 64, 48, 16, dtype=dtype)
    runs = [with_gradients(experts(x, won, weights), experts, x, weights) for _ in range(3)]
    assert_same(runs[1:], runs[:2])


def test_a_write_through_data_is_seen_at_once():
    experts, *inputs = case(300, 128, 128, 4, dtype=torch.float32)
    before = experts(*inputs)
    experts.down.data *= 2
    assert_close(experts(*inputs), 2 * before)


def test_the_flop_counter_sees_what_it_would_in_the_reference():
    experts, x, won, weights = case(50, 8, 6, 5)
    counts = []
    for kernel in feed_forward, reference.feed_forward:
        with FlopCounterMode(display=False) as counter:
            kernel(
                Job(x, won, weights, Parameters(experts.up, experts.down), "swiglu")
            ).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_the_operator_is_registered_correctly():
    experts, x, won, weights = case(10, 8, 6, 5, dtype=torch.float32, bias=True)
    inputs = False, x, weights, *experts.parameters(), None, None, None, won, "swiglu", None, None
    results = torch.library.opcheck(torch.ops.bidroute.feed_forward.default, inputs)
    assert set(results.values()) == {"SUCCESS"}
