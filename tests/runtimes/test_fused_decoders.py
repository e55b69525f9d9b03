"""Language models in "torch-int8": their blocks, routers, gates and experts as kernels."""

import copy
import os
from collections import Counter
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from sparse_models import on_the_interface, tiny
from torch.testing import assert_close
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import bidroute
import bidroute.hf
from bidroute._utils.tensors import error
from bidroute.kernels import Job, Parameters, decoder, reference
from bidroute.kernels.routing import TopK
from bidroute.runtimes import RUNTIMES

pytest.importorskip("numba")
pytestmark = [
    pytest.mark.own_device,
    pytest.mark.skipif(
        bool(RUNTIMES["torch-int8"].obstacle(torch.nn.Linear(64, 64))), reason="needs AVX2"
    ),
]
FUSED = ["granitemoe", "qwen3_moe", "olmoe", "qwen2_moe", "llama"]
ALL = os.environ.get("PUBLISHED") == "all"


@pytest.fixture(autouse=True)
def launched():
    """How often each step has run."""
    from bidroute.kernels.cpu.launch import Step

    counts, call = Counter(), Step.__call__

    def noting(step, *args):
        counts[step.function.__name__] += 1
        call(step, *args)

    with mock.patch.object(Step, "__call__", noting), torch.no_grad():
        yield counts


def pair(kind="granitemoe", **options):
    """A stock model and its copy in int8. Small experts make up for a close call of a router."""
    stock = tiny(kind, **{"num_hidden_layers": 2} | options).eval()
    for name, weight in stock.named_parameters():
        weight.mul_(torch.rand_like(weight) + 0.5 if "norm" in name else 0.6)
    return stock, bidroute.set_runtime(copy.deepcopy(stock), "torch-int8")


def logits(model, cache=None, padded=True):
    """Of a prompt, of three more tokens one by one, and of two at once."""
    ids = torch.randint(3, 60, (2, 11), generator=torch.Generator().manual_seed(0))
    mask, found, start = torch.ones_like(ids), [], 0
    mask[0, :2] = not padded
    for stop in 6, 7, 8, 9, 11:
        output = model(
            ids[:, start:stop], attention_mask=mask[:, :stop], cache=cache, use_cache=True
        )
        found.append(output.logits)
        cache, start = output.cache, stop
    return torch.cat(found, 1)[:, 2:].float()


def assert_near(ours, exact, most=0.03):
    """Most tokens are near. Rounding may give a few another expert."""
    errors = (ours - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.median() < most
    assert errors.max() < 12 * most


@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 1, 5]), st.sampled_from([0, 3, 70])),
    heads=st.sampled_from([(1, 1, 6), (4, 2, 16), (3, 1, 80)]),
    extra=st.sampled_from([None, "head", "all"]),
    masked=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_kernel_matches_the_reference(shape, heads, extra, masked, dtype):
    from bidroute.kernels.cpu.int8_decoder import Int8Decoder

    torch.manual_seed(0)
    (samples, tokens, past), (count, shared, size), dim = shape, heads, 50

    def layer(outputs, inputs):
        return torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 4

    widths = {None: [], "head": [size] * 2, "all": [count * size, shared * size]}[extra]
    norms = tuple((torch.rand(width) + 0.5, 0.1) for width in (dim, dim, *widths))
    layers = layer((count + 2 * shared) * size, dim), layer(dim, count * size)
    weights = decoder.DecoderWeights(*layers, norms, count, size, size**-0.5, 0.7, True)
    earlier = torch.randn(2, samples, shared, past, size)
    mask = torch.rand(samples, 1, tokens, past + tokens) < 0.7 if masked else None

    def update(*new):
        return [torch.cat([old.to(t), t], 2) for old, t in zip(earlier, new, strict=True)]

    def call(x, *tables):
        return decoder.DecoderCall(x, tables, mask, update, partial(decoder.adding, torch.tanh))

    angles = torch.randn(samples, tokens, size - 2)
    tensors = [t.to(dtype) for t in (torch.randn(samples, tokens, dim), angles.cos(), angles.sin())]
    exact = decoder.reference(weights, call(*(t.float() for t in tensors)))
    assert error(Int8Decoder(weights)(call(*tensors)), exact) < 0.025


@given(
    items=st.sampled_from([1, 3, 1100]),
    normalizes=st.booleans(),
    factor=st.sampled_from([None, 0.3]),
)
def test_the_usual_router_chooses_in_the_kernel(items, normalizes, factor):
    from bidroute.kernels.cpu.int8_experts import PackedExperts

    torch.manual_seed(0)
    parameters = Parameters(
        torch.randn(5, 12, 20) / 4, torch.randn(5, 20, 6), None, torch.randn(5, 20)
    )
    x, router, out = torch.randn(items, 20), torch.randn(5, 20) / 4, torch.ones(items, 20)
    best = (x @ router.T).softmax(1).topk(2)
    weights = torch.zeros(items, 5).scatter(1, best.indices, best.values)
    weights = F.normalize(weights, 1) if normalizes else weights
    exact = reference.feed_forward(Job(x, weights > 0, weights, parameters, "swiglu"))
    packed = PackedExperts(parameters, "swiglu")
    packed.route(x, TopK(router, 2, normalizes), None, out, factor)
    assert error(out if factor is None else (out - 1) / factor, exact) < 0.04
    assert error(packed(x, best.indices, weights.gather(1, best.indices)), exact) < 0.04


@pytest.mark.parametrize("kind", FUSED)
def test_a_model_decodes_in_fused_blocks(kind, launched):
    stock, model = pair(kind)
    assert_near(logits(model), logits(stock))
    assert launched["after"] == 2 * 5
    assert launched["mixture"] == (0 if kind == "llama" else 2 * 5)


@pytest.mark.parametrize(
    "kind", on_the_interface() if ALL else ["deepseek_v3", "gpt_oss", "gemma2"]
)
def test_other_blocks_keep_their_own_code(kind):
    stock, model = pair(kind, num_hidden_layers=4)
    ids = torch.randint(3, 60, (2, 12))
    assert_near(model(ids, use_cache=False).logits, stock(ids, use_cache=False).logits, 0.06)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("olmoe", {"clip_qkv": 100.0}), ("granitemoe", {"attn_implementation": "eager"})],
)
def test_a_block_with_more_to_it_is_not_fused(kind, options, launched):
    stock, model = pair(kind, **options)
    assert_near(logits(model), logits(stock))
    assert not launched["after"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("static", [False, True])
def test_windows_and_static_caches_work(dtype, static, launched):
    stock, model = pair("mixtral", sliding_window=4)
    bidroute.set_runtime(model.to(dtype), "torch-int8")
    cache = tf.StaticCache(model.config, 20) if static else None
    assert_near(logits(model, cache, padded=False), logits(stock, padded=False), 0.04)
    assert launched["after"] == 2 * 5


def test_outputs_and_hooks_that_look_inside_still_get_their_values():
    (stock, model), ids = pair(), torch.randint(3, 60, (1, 9))
    model(ids)
    asked = {"output_router_logits": True, "output_hidden_states": True}
    ours, theirs = model(ids, **asked), stock(ids, **asked)
    for name in "router_logits", "hidden_states":
        assert_near(torch.stack(ours[name]), torch.stack(theirs[name]))
    for each in stock, model:
        each.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, x, y: -3 * y)
    assert_near(model(ids).logits, stock(ids).logits)


def test_a_setting_that_changes_later_is_followed():
    stock, model = pair()
    logits(model)
    for block in (*stock.model.layers, *model.model.layers):
        block.residual_multiplier, block.block_sparse_moe.router.top_k = 3.0, 7
    assert_near(logits(model), logits(stock))


def test_an_adapter_on_the_experts_is_not_passed_over():
    stock, _ = pair("mixtral")
    options = {"target_modules": [], "target_parameters": ["experts.down_proj"], "lora_alpha": 40}
    adapted = peft.get_peft_model(
        stock, peft.LoraConfig(r=2, init_lora_weights=False, **options)
    ).eval()
    exact = logits(adapted)
    assert_near(logits(bidroute.set_runtime(adapted, "torch-int8")), exact, 0.06)


def test_new_int8_weights_are_noticed():
    stock, _ = pair()
    model = bidroute.set_runtime(copy.deepcopy(bidroute.quantize_experts(stock)), "torch-int8")
    assert_near(before := logits(model), logits(stock))
    for each in stock, model:
        each.model.layers[0].block_sparse_moe.experts.int8.down_scale.mul_(-3)
    assert_near(logits(model), logits(stock), 0.05)
    assert error(before, logits(stock)) > 0.2


@pytest.mark.parametrize("runtime", ["torch", "torch-int8"])
def test_a_gate_decides_in_its_kernel_as_it_does_for_a_listener(runtime, launched):
    model = bidroute.hf.swap_experts(pair()[0])
    for name, buffer in model.named_buffers():
        if ".bidder." in name:
            buffer.add_(0.2 * torch.randn_like(buffer))
    bidroute.calibrate(model, [torch.randint(3, 60, (4, 32))])
    full = logits(bidroute.set_runtime(model, runtime))
    bidroute.set_compute(model, 0.25)
    with bidroute.track(model):
        exact = logits(model)
    launched.clear()
    # Where the experts' inputs differ in their last digits, their codes may differ by a step.
    assert_close(logits(model), exact, atol=1e-4 if runtime == "torch" else 0.01, rtol=0)
    assert launched["sift"] == (2 * 5 if runtime == "torch" else 0)
    assert error(full, exact) > 0.02


def test_an_attention_function_of_the_users_is_not_fused(launched):
    def windowed(module, q, k, v, mask, **options):
        start = max(0, k.shape[2] - 8) if q.shape[2] == 1 else 0
        return sdpa_attention_forward(module, q, k[:, :, start:], v[:, :, start:], mask, **options)

    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=windowed):
        stock, model = pair("llama")
        assert_near(logits(model, padded=False), logits(stock, padded=False))
    assert not launched["after"]


@pytest.mark.parametrize("change", ["activation", "hook"])
def test_a_change_inside_the_experts_is_followed(change):
    stock, model = pair("mixtral")
    before = logits(model)
    for block in (*stock.model.layers, *model.model.layers):
        if change == "hook":
            block.mlp.experts.act_fn.register_forward_hook(lambda _, x, y: -y)
        else:
            block.mlp.experts.act_fn = torch.nn.Sigmoid().eval()
    assert_near(logits(model), logits(stock), 0.04)
    assert error(before, logits(stock)) > 0.1
