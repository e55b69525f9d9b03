import pytest
import torch
from builders import assert_same
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import case, check, with_gradients
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from bidroute.kernels import (
    ACTIVATIONS,
    Job,
    Parameters,
    dense,
    feed_forward,
    plan,
    private,
    reference,
)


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
def test_each_dtype_is_as_exact_as_it_can_be(dtype, tolerance, sizes):
    check(*case(*sizes, dtype=dtype, bias=True), tolerance)


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_items_that_win_every_expert_or_none_get_the_same_result(activation):
    experts, x, won, weights = case(200, 9, 7, 5, activation=activation, bias=True, out_dim=4)
    won = won[:, :1].expand_as(won)
    assert dense.suits(Job(x, won, weights, Parameters(*experts.parameters()), activation))
    check(experts, x, won, weights, tolerance=1e-7)


def test_many_blocks_give_the_same_result(monkeypatch):
    monkeypatch.setattr(plan, "_BLOCK_BYTES", 20_000)
    check(*case(300, 9, 7, 40, bias=True), tolerance=1e-7)


@pytest.mark.parametrize("items", [2, 701])
def test_machines_without_private_operators_take_the_public_path(monkeypatch, items):
    for name in "_ONEDNN", "_DOTS", "linear", "dots":
        monkeypatch.setattr(private, name, False)
    check(*case(items, 131, 177, 5, dtype=torch.float32), tolerance=1e-5)


@pytest.mark.parametrize("frozen", ["up", "down", "up_bias", "down_bias"])
def test_a_frozen_parameter_leaves_the_other_gradients_right(frozen):
    experts, *inputs = case(20, 5, 3, 4, bias=True)
    getattr(experts, frozen).requires_grad_(False)
    check(experts, *inputs, tolerance=1e-7)


def test_autocast_runs_in_bfloat16_and_keeps_float32_gradients():
    experts, *inputs = case(200, 33, 17, 6, dtype=torch.float32, bias=True)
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
def test_results_repeat_bit_for_bit(dtype):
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
    inputs = False, x, weights, *experts.parameters(), won, "swiglu", None, None
    results = torch.library.opcheck(torch.ops.bidroute.feed_forward.default, inputs)
    assert set(results.values()) == {"SUCCESS"}
