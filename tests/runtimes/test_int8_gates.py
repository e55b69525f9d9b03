import copy

import peft
import pytest
import torch
import transformers as tf
from architectures import DENSE, text
from builders import assert_same, snapshot
from sparse_models import tiny
from torch.testing import assert_close

import bidroute.hf
from bidroute import calibrate, convert, quantize_experts, set_compute, track
from bidroute.experts.int8 import float_weights, on_the_interface
from bidroute.hf import swap_experts


def with_a_dial(kind):
    model = swap_experts(tiny(kind, num_hidden_layers=2).eval())
    calibrate(model, [text()])
    return model


MODELS = {
    "kernels-alone": lambda: tiny("granitemoe", num_hidden_layers=2).eval(),
    "mixtral": lambda: with_a_dial("mixtral"),
    "transposed": lambda: with_a_dial("aria_text"),
    "converted": lambda: convert(DENSE["llama"][0]().eval(), [text()], target_compute=0.5, steps=2),
}


@pytest.mark.parametrize("kind", ["mixtral", "aria_text", "nemotron_h"])
@torch.no_grad()
def test_a_published_model_computes_what_transformers_does_on_the_rounded_weights(kind):
    stock, tokens = tiny(kind).eval(), text()["input_ids"]
    model = quantize_experts(copy.deepcopy(stock))
    for experts in filter(on_the_interface, stock.modules()):
        for weight in float_weights(experts):
            step = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    for each in model, swap_experts(copy.deepcopy(model)):
        assert_close(each(tokens).logits, stock(tokens).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_is_saved_in_int8_with_its_dial_and_stock_loaders_refuse_it(name, tmp_path):
    model, tokens = MODELS[name](), text()["input_ids"]
    model.save_pretrained(tmp_path)  # The int8 model is saved over this one.
    quantize_experts(model).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    fresh = type(model)(copy.deepcopy(model.config)).eval()
    twins = bidroute.hf.from_pretrained(tmp_path), bidroute.hf.restore(fresh, tmp_path)
    for twin in twins:
        assert_same(twin.state_dict(), model.state_dict())
    for each in (model, *twins) if name != "kernels-alone" else ():
        set_compute(each, 0.3)
    for twin in twins:
        assert_same(twin(tokens).logits, model(tokens).logits)


@pytest.mark.filterwarnings("ignore:.*lower k")
def test_gates_are_fitted_through_int8_experts():
    model, batches = quantize_experts(with_a_dial("mixtral")), [text() for _ in range(4)]
    bidroute.hf.fit_gates(model, batches, target_compute=0.3)
    with track(model) as usage:
        model(**batches[0])
    assert usage.compute == pytest.approx(0.3, abs=0.04)


def test_transformers_own_kernels_are_refused():
    model = quantize_experts(tiny("mixtral"))
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="cannot run int8 experts"):
        model(**text())


def test_experts_that_our_kernels_lack_stay_as_they_were():
    model = tiny("gpt_oss")
    before, implementation = snapshot(model), model.config._experts_implementation
    with pytest.raises(ValueError, match=r"only on bidroute's kernels.*clamps"):
        quantize_experts(model)
    assert_same(snapshot(model), before)
    assert model.config._experts_implementation == implementation


def test_an_adapter_on_the_experts_is_merged_first():
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(tiny("mixtral"), config)
    with pytest.raises(ValueError, match="merge_and_unload"):
        quantize_experts(model)
    quantize_experts(model.merge_and_unload())(**text())
