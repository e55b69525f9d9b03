import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from bidroute.kernels import ACTIVATIONS, Job, Parameters, reference
from bidroute.kernels import block as blocks

pytestmark = pytest.mark.own_device
pytest.importorskip("numba")
sizes = st.integers(1, 40) | st.sampled_from([64, 96, 130, 260])


@pytest.fixture(autouse=True)
def threads_restored():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def error(ours, exact):
    return float((ours - exact).norm() / (exact.norm() + 1e-9))


def as_rounded(x, weight):
    """The values that the kernel multiplies, in float64, by the rules of `codes`."""
    from bidroute.kernels.cpu import codes

    x, weight = (F.pad(t, (0, -t.shape[1] % codes.BLOCK)) for t in (x, weight))
    pairs = weight.view(len(weight), -1, codes.BLOCK // 4, 2, 2)
    peaks = pairs.abs().amax(4).maximum(pairs.sum(4).abs()).amax((2, 3)) / codes.LARGEST
    least = peaks.maximum(pairs.square().sum((2, 4)).amax(2).sqrt() / codes.WEIGHT_NORM)
    unit = least.amax(1, True) / codes.UNITS
    steps = ((least / unit).ceil().clamp(min=1) * unit).repeat_interleave(codes.BLOCK, 1)
    whole = (weight / steps).round()
    halves = x.view(len(x), -1, codes.BLOCK // 4, 2, 2)
    norms = halves.square().sum((2, 4)).amax(2).sqrt() / codes.ROW_NORM
    own = norms.maximum(halves.abs().amax((2, 3, 4)) / codes.LARGEST).clamp(min=1e-18)
    own = own.repeat_interleave(codes.BLOCK, 1)
    return (x / own).round().double() * own, whole.double() * steps


@given(shape=st.tuples(sizes, sizes, sizes), threads=st.sampled_from([1, 3]))
@example(shape=(401, 700, 130), threads=3)
def test_a_linear_layer_multiplies_the_rounded_values_exactly(shape, threads):
    from bidroute.kernels.cpu import int8

    torch.manual_seed(0)
    torch.set_num_threads(threads)
    rows, inputs, outputs = shape
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    y = int8.linear(x, int8.pack(weight, bias))
    assert error(y, F.linear(*as_rounded(x, weight), bias.double())) < 5e-4  # A tie may round away.
    assert (y - F.linear(x, weight, bias)).norm() < 0.03 * x.norm() * weight.norm()


@pytest.mark.parametrize("spread", [1, 2, 3, 4, 7, 16, 33, 64])
def test_no_sum_overflows_when_a_row_points_along_a_weight(spread):
    from bidroute.kernels.cpu import int8

    signs = torch.stack([torch.ones(128), -torch.ones(128), torch.randn(128).sign()])
    places = torch.arange(128) % 64
    rows = torch.cat([signs * (places < spread), signs * (places < spread) * (places % 4 < 2)])
    assert error(int8.linear(rows, int8.pack(rows, None)), rows @ rows.T) < 0.03


def test_an_outlier_costs_only_its_own_block_precision():
    from bidroute.kernels.cpu import int8

    x, weight = torch.randn(50, 512), torch.randn(64, 512)
    x[:, 3], weight[:, :64] = 1e4, 0
    assert error(int8.linear(x, int8.pack(weight, None)), x @ weight.T) < 0.02


def test_a_large_weight_costs_only_its_own_block_precision():
    from bidroute.kernels.cpu import int8

    x, weight = torch.randn(50, 512), torch.randn(64, 512)
    weight[:, 3], x[:, :64] = 300, 0
    assert error(int8.linear(x, int8.pack(weight, None)), x @ weight.T) < 0.02


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_value_that_is_no_number_shows_in_its_own_row_alone(odd):
    from bidroute.kernels.cpu import int8

    x, layer = torch.randn(9, 70), int8.pack(torch.randn(40, 70), None)
    clean, x[4, 66] = int8.linear(x, layer), odd
    y = int8.linear(x, layer)
    assert y[4].isnan().all()
    assert torch.equal(y[5:], clean[5:])
    assert not int8.linear(torch.zeros(2, 70), layer).any()
    assert int8.linear(torch.zeros(0, 3, 70), layer).shape == (0, 3, 40)


@given(
    shape=st.tuples(st.sampled_from([0, 1, 7, 450]), sizes, sizes, sizes, st.integers(1, 5)),
    activation=st.sampled_from(list(ACTIVATIONS)),
    threads=st.sampled_from([1, 3]),
)
def test_experts_match_the_reference(shape, activation, threads):
    from bidroute.kernels.cpu.int8_experts import PackedExperts

    torch.manual_seed(0)
    torch.set_num_threads(threads)
    (items, dim, units, outputs, count), halves = shape, 1 + ACTIVATIONS[activation].gated
    up, down = (
        torch.randn(count, halves * units, dim) / dim**0.5,
        torch.randn(count, outputs, units),
    )
    parameters = Parameters(up, down, torch.randn(up.shape[:2]), torch.randn(down.shape[:2]))
    tensors = torch.randn(items, dim), torch.rand(items, count) < 0.7, torch.rand(items, count)
    exact = reference.feed_forward(Job(*tensors, parameters, activation))
    ours = PackedExperts(parameters, activation)(*tensors)
    assert (ours - exact).norm() <= 0.05 * (exact.norm() + units**0.5)


@given(
    lengths=st.lists(st.integers(1, 20) | st.sampled_from([49, 300]), min_size=1, max_size=4),
    shape=st.tuples(st.sampled_from([24, 64, 100]), st.integers(1, 3), sizes, sizes),
    norm_first=st.booleans(),
    biased=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
def test_a_block_matches_the_reference_on_each_sample(lengths, shape, norm_first, biased, threads):
    from bidroute.kernels.cpu import int8_block

    torch.manual_seed(0)
    torch.set_num_threads(threads)
    dim, heads, size, units = shape

    def layer(outputs, inputs):
        return torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 4

    qkv = layer(3 * heads * size, dim)
    qkv[0][: heads * size] /= size**0.5
    layers = qkv, layer(dim, heads * size), layer(units, dim), layer(dim, units)
    norms = [(torch.rand(dim) + 0.5, torch.randn(dim)) for _ in range(2)]
    weights = blocks.BlockWeights(*layers, norms, (1e-5, 0.3), heads, "gelu", norm_first)
    x, bias = torch.randn(1, sum(lengths), dim) + 1, torch.randn(1, 1, 1, sum(lengths))
    edges = [0, *torch.tensor(lengths).cumsum(0).tolist()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8_block, "_WAVE", 10 * dim)
        ours = int8_block.Int8Block(weights)(x, edges, bias if biased else None)
    for y, own, logs in zip(
        ours.split(lengths, 1), x.split(lengths, 1), bias.split(lengths, 3), strict=True
    ):
        assert error(y, blocks.reference(weights, own, logs if biased else None)) < 0.04


def test_the_reference_is_torchs_own_block():
    for norm_first in True, False:
        options = {"batch_first": True, "norm_first": norm_first}
        stock = torch.nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu", **options)
        own, x = stock.self_attn, torch.randn(3, 5, 8)
        scales = torch.tensor([0.5, 1, 1]).repeat_interleave(8)
        modules = own.out_proj, stock.linear1, stock.linear2, stock.norm1, stock.norm2
        *layers, first, second = ((m.weight, m.bias) for m in modules)
        qkv = own.in_proj_weight * scales[:, None], own.in_proj_bias * scales
        weights = blocks.BlockWeights(
            qkv, *layers, (first, second), (1e-5,) * 2, 2, "gelu", norm_first
        )
        assert_close(blocks.reference(weights, x, None), stock(x))
