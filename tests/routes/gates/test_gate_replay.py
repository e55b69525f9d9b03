"""`replay` on transformers' MoE models. PUBLISHED=all runs more than a few."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from architectures import text
from builders import gradients
from sparse_models import on_the_interface, tiny
from torch.testing import assert_close

from bidroute import calibrate, replay, set_compute, track
from bidroute.hf import swap_experts

FEW = ["deepseek_v3", "gpt_oss", "granitemoe", "mixtral"]
REFUSED = ["longcat_flash", "phimoe", "zaya"]
KINDS = sorted({*on_the_interface()} - {*REFUSED}) if os.environ.get("PUBLISHED") == "all" else FEW
pytestmark = pytest.mark.filterwarnings("ignore:bidroute has no kernel")


def drift(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)


def winners(usage):
    return [torch.cat([call.won for call in each._calls], 1) for each in usage.layers.values()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_changes_nothing_until_the_weights_drift_and_then_keeps_the_winners(kind):
    model, batch = swap_experts(tiny(kind).eval()), text() | {"use_cache": False}
    with torch.no_grad():
        with track(model) as usage:
            expected = model(**batch).logits
        with replay(model, usage):
            assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)
        drift(model)
        with replay(model, usage), track(model) as again:
            model(**batch)
    assert_close(winners(again), winners(usage))


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v2"])
def test_one_pass_repeats_generate_with_the_weights_of_a_plain_router(kind, reentrant):
    grouped = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    options = grouped | {"first_k_dense_replace": 0} if kind == "deepseek_v2" else {}
    plain = tiny(kind, num_hidden_layers=2, **options)
    model = swap_experts(copy.deepcopy(plain).eval())
    prompt, mask = torch.randint(3, 30, (3, 6)), torch.arange(6) >= torch.tensor([[0], [4], [2]])
    with track(model) as usage:
        tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=4, min_new_tokens=4)
    drift(plain)
    model.load_state_dict(plain.state_dict(), strict=False)

    for layer, won in zip(plain.model.layers, winners(usage), strict=True):

        def route(gate, args, out, won=won):
            index = F.pad(won, (0, 0, 0, 1)).flatten(0, 1).float().topk(4).indices
            weights = out[0].softmax(-1).gather(1, index)
            return out[0], weights / (weights.sum(-1, True) if kind == "mixtral" else 1), index

        layer.mlp.gate.register_forward_hook(route)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    mask = F.pad(mask, (0, 4), value=True)
    labels = tokens.masked_fill(~F.pad(mask[:, :-1], (1, 0)), -100)
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels, "use_cache": False}
    with replay(model, usage):
        losses = [each.train()(**batch).loss for each in (model, plain)]
    sum(losses).backward()
    assert_close(*losses)
    assert_close(gradients(model), gradients(plain), atol=1e-4, rtol=1e-3)


def test_choices_that_lost_to_the_price_lose_again_at_any_price():
    model, batch = swap_experts(tiny("mixtral", num_hidden_layers=2).eval()), text()
    calibrate(model, [batch])
    set_compute(model, 0.3)
    with track(model) as usage:
        expected = model(**batch).logits
    set_compute(model, 0.5)
    with replay(model, usage):
        real = batch["attention_mask"].bool()
        assert_close(model(**batch).logits[real], expected[real])


@pytest.mark.parametrize("kind", REFUSED)
def test_a_router_that_cannot_be_led_raises_when_it_would_choose_otherwise(kind):
    model, batch = swap_experts(tiny(kind).eval()), text()
    with track(model) as usage:
        model(**batch)
    drift(model)
    with pytest.raises(ValueError, match="cannot make it repeat"), replay(model, usage):
        model(**batch)
