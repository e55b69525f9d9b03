import copy
import io
import pickle
import types
import warnings
import weakref
from functools import cache

import pytest
import torch
import transformers as tf
from architectures import TEXT, text
from builders import DIM, assert_same, every_output, make_layer, make_stack, mlp, snapshot
from kernel_cases import case, job_of
from torch import nn
from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    quantize_,
)

from bidroute import budget, calibrate, convert, quantize_experts, restore, set_compute, track
from bidroute.kernels import KERNELS, feed_forward, grouped
from bidroute.routes.mlp.stacked import DropoutExperts

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def with_torchao(config):
    return lambda model: quantize_(model, config(set_inductor_config=False)) or model


QUANTIZERS = {
    "torchao-weights": with_torchao(Int8WeightOnlyConfig),
    "torchao-dynamic": with_torchao(Int8DynamicActivationInt8WeightConfig),
    "torch": lambda model: quantize_dynamic(model, {nn.Linear}),
    "torch-rows": lambda model: quantize_dynamic(model, {nn.Linear: per_channel_dynamic_qconfig}),
}
every_quantizer = pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)


def rounded(experts):
    """A float copy whose weights are on the grid of int8."""
    experts = copy.deepcopy(experts)
    for weight in experts.up.data, experts.down.data:
        step = weight.float().abs().amax(-1, keepdim=True) / 127
        weight.copy_((weight.float() / step).round() * step)
    return experts


def calibrated():
    model = make_stack().eval()
    calibrate(model, [torch.randn(256, DIM)])
    return model


@cache
def _converted(route):
    torch.manual_seed(0)
    stock, batch = tf.BertForMaskedLM(tf.BertConfig(**TEXT)).eval(), text()
    options = {"target_compute": 0.75, "steps": 3, "num_experts": 6, "route": route}
    return convert(stock, [batch], **options), batch


def converted(route):
    return copy.deepcopy(_converted(route))


@pytest.mark.own_device
@pytest.mark.parametrize("kernel", ["numba", "torch", "another"])
@pytest.mark.parametrize("items", [1, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_each_kernel_gives_the_values_and_gradients_of_the_rounded_weights(
    kernel, items, dtype, tolerance, monkeypatch
):
    if kernel == "numba":
        pytest.importorskip("numba")
    functions = {name: getattr(grouped, name) for name in ("refusal", "backward")}

    def floats_only(job, keep):
        assert job.parameters.up.dtype == dtype
        return grouped.forward(job, keep)

    monkeypatch.setitem(KERNELS, "another", types.SimpleNamespace(forward=floats_only, **functions))
    experts, x, won, weights = case(items, 70, 36, 5, 1, dtype, bias=True, kernel=kernel)
    plain = rounded(copy.deepcopy(experts).double())
    exact = (every_output(plain, x.double()) * (weights * won)[..., None]).sum(1)
    out = quantize_experts(experts)(x, won, weights)
    direction = torch.randn_like(out)
    ours = torch.autograd.grad(out, [x, weights, experts.up_bias], direction)
    theirs = torch.autograd.grad(exact, [x, weights, plain.up_bias], direction.double())
    for a, b in zip((out, *ours), (exact, *theirs), strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


def test_the_floats_are_freed_and_a_second_call_changes_nothing():
    model = make_stack()
    weight = weakref.ref(model.layers[0].experts.up)
    state = snapshot(quantize_experts(model))
    assert weight() is None
    assert {t.dtype for t in state.values() if t.ndim == 3} == {torch.int8}
    assert_same(snapshot(quantize_experts(model)), state)


def test_a_row_of_zeros_and_a_tiny_row_keep_their_values():
    experts, x, won, weights = case(9, 8, 6, 3, 1, torch.float32)
    experts.down.data[:, 0], experts.down.data[:, 1] = 0, experts.down.data[:, 1] * 1e-9
    before, after = experts(x, won, weights), quantize_experts(experts)(x, won, weights)
    assert ((after - before).norm(dim=0) <= 0.03 * before.norm(dim=0)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_leaves_the_weights_as_they_are_and_the_dial_turns(dtype):
    model, x = quantize_experts(calibrated()), torch.randn(8, DIM)
    set_compute(model, 1)
    state, expected = snapshot(model.layers[0].experts.int8), model(x)
    set_compute(model.to(dtype), 1)
    assert_same(snapshot(model.layers[0].experts.int8), state)
    assert_close(model(x.to(dtype)), expected.to(dtype), atol=0.05, rtol=0.05)


def test_copies_compiled_graphs_transforms_and_the_flop_counter_agree():
    layer, x = make_layer().eval(), torch.randn(20, DIM, requires_grad=True)
    counts = []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            out = layer(x)
        counts.append(counter.get_total_flops())
        quantize_experts(layer)
    assert counts[0] == counts[1]
    (slope,) = torch.autograd.grad(out.sum(), x)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled:
        assert_close((y := twin(x), *torch.autograd.grad(y.sum(), x)), (out, slope))
    assert_close(torch.func.grad(lambda x: layer(x).sum())(x), slope)


def test_experts_with_dropout_still_drop_units():
    experts, (_, *inputs) = DropoutExperts(8, 6, 3, dropout=0.5), case(9, 8, 6, 3, 1, torch.float32)
    outputs = []
    for each in rounded(experts), quantize_experts(experts):
        torch.manual_seed(0)
        outputs.append(each(*inputs))
    assert_close(*outputs)


@torch.no_grad()
def test_a_converted_model_keeps_its_dial_and_comes_back_from_its_state():
    model, batch = converted("experts")
    with budget(model, 1):
        expected = model(**batch).logits
    with budget(quantize_experts(model), 1):
        assert (model(**batch).logits - expected).norm() < 0.02 * expected.norm()
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    twin = restore(tf.BertForMaskedLM(model.config).eval(), torch.load(file, weights_only=True))
    for each in model, twin:
        set_compute(each, 0.5)
    assert_same(twin(**batch).logits, model(**batch).logits)


def test_a_failed_restore_gives_the_floats_back():
    state, model = quantize_experts(make_stack()).state_dict(), make_stack()
    before = snapshot(model)
    with pytest.raises(ValueError, match="differs from this model"):
        restore(model, state | {"embed.bias": torch.zeros(1)})
    assert_same(snapshot(model), before)
    with pytest.raises(RuntimeError, match=r"Missing key.*experts\.up"):
        model.load_state_dict(state)


def test_the_dial_holds_if_a_part_is_quantised_and_not_if_weights_then_change():
    model = calibrated()
    quantize_experts(model.layers[1])
    set_compute(model, 0.5)
    model.layers[1].experts.int8.down.neg_()
    with pytest.raises(RuntimeError, match="weights have changed"):
        set_compute(model, 0.5)
    calibrate(model, [torch.randn(256, DIM)])
    set_compute(model, 0.5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda experts: experts.down.data[0, 0].fill_(torch.nan), "layers.1.experts has .* NaN"),
        (lambda experts: experts.to("meta"), "offloaded"),
        (
            lambda e: nn.utils.parametrize.register_parametrization(e, "up", nn.Identity()),
            "bake any mask",
        ),
    ],
)
def test_weights_that_cannot_be_rounded_leave_the_whole_model_in_float(spoil, message):
    model = make_stack()
    spoil(model.layers[1].experts)
    with pytest.raises(ValueError, match=message):
        quantize_experts(model)
    assert model.layers[0].experts.up.is_floating_point()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"no stacked experts.*torchao"):
        quantize_experts(make_layer(experts="modules"))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        quantize_experts({})
    experts, x, won, weights = case(4, 8, 6, 3)
    job, stacks = job_of(experts, x, won, weights), quantize_experts(experts).int8
    with pytest.raises(ValueError, match="int8 and have scales"):
        feed_forward(job._replace(parameters=stacks.with_biases()._replace(up_scale=None)))
    with pytest.raises(TypeError, match="floating-point input"):
        experts(x.long(), won, weights)


@pytest.mark.own_device
@every_quantizer
@torch.no_grad()
def test_a_quantised_token_model_keeps_its_dial_its_costs_and_precise_bidders(quantize):
    (model, batch), (twin, _) = converted("tokens"), converted("tokens")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*quantize_experts")
        twin = quantize(twin)
    results = []
    for each in model, twin:
        set_compute(each, 1)
        full = each(**batch).logits
        with budget(each, 0.7), track(each) as usage:
            each(**batch)
        auction = each.bert.encoder.layer[1].token_auction
        auction.meter._known = None  # so that the quantised block is measured
        results.append((full, usage.compute, auction.usual_costs, auction.bidder.state_dict()))
    (full, compute, costs, bidder), theirs = results
    assert 0 < (theirs[0] - full).norm() < 0.1 * full.norm()
    assert theirs[1] == pytest.approx(compute, abs=0.02)
    assert theirs[2] == costs
    assert_same(theirs[3], bidder)
    twin.bert.embeddings.word_embeddings.weight.normal_()
    with pytest.raises(RuntimeError, match="weights have changed"):
        set_compute(twin, 0.7)
    calibrate(twin, [batch])
    set_compute(twin, 0.7)


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
def test_a_quantiser_alone_keeps_the_routing_and_names_our_call(quantize):
    def serve(model):
        set_compute(model, 0.5)
        with torch.no_grad(), track(model) as usage:
            model(**batch)
        assert usage.compute == pytest.approx(0.5, abs=0.1)

    model, batch = converted("experts")
    with pytest.warns(UserWarning, match=r"bidroute\.quantize_experts\(model\)"):
        serve(model := quantize(model))
    with warnings.catch_warnings(record=True, action="always") as caught:
        serve(quantize_experts(model))
        serve(quantize(quantize_experts(converted("experts")[0])))
    assert not [each for each in caught if "quantize_experts" in str(each.message)]


def test_the_dial_tells_of_a_quantiser_that_went_unseen():
    model = calibrated()
    QUANTIZERS["torchao-weights"](model.embed)
    with pytest.warns(UserWarning, match="quantize_experts"):
        set_compute(model, 0.5)


def test_int8_experts_from_format_1_which_had_no_order_are_restored():
    x = torch.randn(64, DIM)
    model = convert(mlp(24), [x], target_compute=0.5, steps=2, num_experts=4)
    model[2].order = None
    state = quantize_experts(model).state_dict()
    assert torch.equal(restore(mlp(24), state)(x), model(x))
