"""swap_experts on every MoE language model in transformers. PUBLISHED=all runs more than a few."""

import copy
import os
import warnings
from unittest import mock

import pytest
import torch
from sparse_models import on_the_interface, tiny
from torch.testing import assert_close

import bidroute.hf
from bidroute import calibrate, kernels, restore, set_compute, track

FEW = ["deepseek_v3", "gpt_oss", "granitemoe", "longcat_flash", "nemotron_h", "qwen2_moe"]
KINDS = on_the_interface() if os.environ.get("PUBLISHED") == "all" else FEW


def padded_on_both_sides():
    tokens, mask = torch.randint(3, 30, (3, 12)), torch.ones(3, 12, dtype=torch.int64)
    mask[0, :5] = mask[1, 7:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "use_cache": False}


def training_pass(model, batch):
    torch.manual_seed(0)
    balancing = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
    out = model.train()(**batch, labels=batch["input_ids"], **balancing)
    out.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return [out.logits, out.get("aux_loss"), out.get("router_logits")], gradients


@pytest.mark.parametrize("kind", KINDS)
def test_a_swapped_model_computes_what_it_did_and_has_a_dial(kind):
    stock, batch = tiny(kind), padded_on_both_sides()
    model, fresh = copy.deepcopy(stock), copy.deepcopy(stock)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        bidroute.hf.swap_experts(model)
    assert model.state_dict().keys() >= stock.state_dict().keys()
    outputs, grads = training_pass(model, batch)
    expected, expected_grads = training_pass(stock, batch)
    assert_close(outputs, expected, atol=2e-4, rtol=1e-4)
    assert_close(grads, expected_grads, atol=2e-4, rtol=1e-3)

    with torch.no_grad():
        with (
            track(model) as usage,
            mock.patch.object(kernels, "feed_forward", wraps=kernels.feed_forward) as kernel,
        ):
            model.eval()(**batch)
        assert kernel.called != any("no kernel" in str(warning.message) for warning in said)
        assert torch.equal(usage.item_flops > 0, batch["attention_mask"].bool().cpu())

        budget = (usage.compute + 1 / 8) / 2  # halfway to one expert of the eight
        calibrate(model, [batch])
        set_compute(model, budget)
        with track(model) as usage:
            logits = model(**batch).logits
        assert usage.compute == pytest.approx(budget, rel=0.05)
        assert torch.equal(restore(fresh, model.state_dict()).eval()(**batch).logits, logits)


@pytest.mark.own_device
@pytest.mark.filterwarnings("ignore:.*lower k")
def test_speed_up_gives_a_published_model_our_kernel_and_searches_its_dial(clock, tmp_path):
    model = tiny("granitemoe", num_hidden_layers=2, num_local_experts=64).eval()
    batches = list(torch.randint(3, 60, (12, 2, 32)))
    report = bidroute.report(bidroute.speed_up(model, batches, max_loss=0.05))
    assert report.chosen.routes == ("gates",)
    # The budgets are fine enough for a dial that ends at 4 of 64 experts.
    computes = {row.compute for row in report.rows if row.routes == ("gates",)}
    assert max(computes) == pytest.approx(4 / 64)
    assert len({each for each in computes if each > 2 / 64}) > 2
    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path)
    assert_close(loaded(batches[0]).logits, model(batches[0]).logits)
