import pytest
import torch
import transformers
from architectures import DENSE, MOE, SPARSE, text
from builders import gradients
from torch.testing import assert_close

import bidroute.hf
from bidroute import calibrate, set_compute, track


@pytest.mark.parametrize("name", SPARSE)
def test_swapping_keeps_the_outputs_and_adds_a_dial(name):
    model, batch = SPARSE[name]().eval(), text()
    real, parameters = batch["attention_mask"].bool(), set(model.parameters())
    expected = model(**batch).logits[real]
    bidroute.hf.swap_experts(model)
    assert set(model.parameters()) == parameters
    assert_close(model(**batch).logits[real], expected, atol=1e-5, rtol=1e-4)
    calibrate(model, [text() for _ in range(4)])
    set_compute(model, 0.25)
    with track(model) as usage:
        model(**batch)
    assert usage.compute == pytest.approx(0.25, rel=0.1)
    set_compute(model, 0.5)
    assert_close(model(**batch).logits[real], expected, atol=1e-5, rtol=1e-4)


def with_shared_expert():
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    return transformers.Qwen2MoeForCausalLM(
        transformers.Qwen2MoeConfig(**MOE, **sizes, num_experts=8)
    )


@pytest.mark.parametrize("build", [*SPARSE.values(), with_shared_expert])
def test_our_kernels_give_transformers_its_own_loss_and_gradients(build):
    model, tokens, results = build(), text()["input_ids"], []
    for implementation in "eager", "bidroute":
        model.set_experts_implementation(implementation)
        model.zero_grad()
        with torch.profiler.profile() as profile:
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        results.append((loss, gradients(model)))
    assert any(event.name == "bidroute::feed_forward" for event in profile.events())
    assert_close(*results)


@pytest.mark.parametrize(
    ("build", "message"),
    [(with_shared_expert, "set_experts_implementation"), (DENSE["llama"][0], "bidroute.convert")],
)
def test_other_models_are_refused_with_the_way_that_suits_them(build, message):
    with pytest.raises(ValueError, match=message):
        bidroute.hf.swap_experts(build())
