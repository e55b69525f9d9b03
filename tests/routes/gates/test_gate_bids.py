import copy
import random

import published
import pytest
import torch
import transformers
from architectures import DENSE, text
from builders import assert_same, gradients
from sparse_models import tiny
from torch.testing import assert_close

from bidroute import calibrate, convert, restore, set_compute, track
from bidroute.hf import fit_gates, swap_experts
from bidroute.routes.gates import bids as fitting


def uneven():
    """A model in which only the even experts do much, which no rank can tell."""
    model = tiny("mixtral", num_hidden_layers=2).eval()
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[1::2] *= 0.01
    return model


def batches(count=4):
    return [text() for _ in range(count)]


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    stock = uneven()
    return stock, fit_gates(swap_experts(copy.deepcopy(stock)), batches(), target_compute=0.3)


def winners(model, **inputs):
    with track(model) as usage:
        model(**inputs)
    return sum(layer.won.sum(-1) for layer in usage.layers.values()) / len(usage.layers)


def test_fitted_bids_beat_a_lower_k_at_the_same_compute(models):
    (stock, fitted), batch = models, text()
    lowered = swap_experts(copy.deepcopy(stock))
    calibrate(lowered, batches())
    set_compute(lowered, 0.3)

    def error(model):
        with track(model) as usage:
            apart = model(**batch).logits - stock(**batch).logits
        assert usage.compute == pytest.approx(0.3, rel=0.05)
        return apart[batch["attention_mask"].bool()].square().mean()

    assert error(fitted) < error(lowered) / 2


def test_fitted_bids_are_saved_and_full_compute_is_still_the_stock_model(models):
    (stock, fitted), batch = models, text()
    loaded = restore(uneven(), fitted.state_dict())
    assert torch.equal(loaded(**batch).logits, fitted(**batch).logits)
    set_compute(loaded, 0.5)
    assert_close(loaded(**batch).logits, stock(**batch).logits, atol=1e-4, rtol=1e-4)


def test_the_first_token_keeps_its_experts_under_padding_packing_and_a_cache(models):
    model, tokens = models[1], text()["input_ids"][:1]
    alone = winners(model, input_ids=tokens)
    assert alone[0, 0] == 4 > alone[0, 1:].mean()

    padded = torch.cat([torch.zeros_like(tokens), tokens], 1)
    assert torch.equal(winners(model, input_ids=padded, attention_mask=padded > 0)[:, 9:], alone)
    positions = torch.arange(9).repeat(1, 2)
    packed = winners(model, input_ids=tokens.repeat(1, 2), position_ids=positions, use_cache=False)
    assert torch.equal(packed, alone.repeat(1, 2))
    cache = model(tokens[:, :4]).cache
    assert torch.equal(winners(model, input_ids=tokens[:, 4:], cache=cache), alone[:, 4:])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpoints_spare_the_same_tokens_again_for_passes_of_two_shapes(models):
    model, batch, found = copy.deepcopy(models[1]).train(), text(), []
    for _ in range(2):
        model.zero_grad()
        losses = model(**batch).logits.mean(), model(batch["input_ids"].T).logits.mean()
        sum(losses).backward()
        found.append(gradients(model))
        model.activation_checkpointing_enable()
    assert_close(*found)


def test_bids_that_do_worse_give_way_to_a_lower_k(monkeypatch):
    def backwards(regression):
        regression.bidder.by_rank.neg_()

    monkeypatch.setattr(fitting._Regression, "solve", backwards)
    model = swap_experts(tiny("mixtral", num_hidden_layers=2).eval())
    expected, data = copy.deepcopy(model), batches()
    with pytest.warns(UserWarning, match="the dial lowers k"):
        fit_gates(model, data, target_compute=0.25)
    calibrate(expected, data)
    set_compute(expected, 0.25)
    assert_close(model(**data[0]).logits, expected(**data[0]).logits)


def test_after_an_error_the_bids_are_as_they_were(models):
    model = copy.deepcopy(models[1])
    with pytest.raises(ValueError, match="detach"):
        fit_gates(model, batches(), target_compute=0.2, forward=lambda m, b: m(**b).logits.detach())
    assert_same(model.state_dict(), models[1].state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_mistakes_are_named_with_their_remedy(models):
    with pytest.raises(ValueError, match="Pass two or more"):
        fit_gates(models[1], batches(1), target_compute=0.3)
    with pytest.raises(ValueError, match="out of reach"):
        fit_gates(models[1], batches(), target_compute=0.9)
    converted = convert(DENSE["llama"][0](), batches(1), target_compute=0.5, steps=2)
    with pytest.raises(ValueError, match="use fit_bids"):
        fit_gates(converted, batches(), target_compute=0.3)


@pytest.mark.own_device
@pytest.mark.filterwarnings("ignore:The fitted bids did worse")
def test_the_benchmark_runs_and_finds_calibrate_equal_to_a_lower_k(tmp_path):
    model, data = tmp_path / "model", tmp_path / "data"
    uneven().save_pretrained(model)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(model)
    data.mkdir()
    for split in "valid", "test":
        (data / f"{split}.txt").write_text(" ".join(random.Random(split).choices(words, k=400)))
    sizes = {"length": 64, "fit_windows": 4, "test_windows": 2}
    rows = published.main(str(model), str(data), experts=(2,), dtype="float32", **sizes)
    found = {row["method"]: row for row in rows}
    assert found["calibrate"] == found["lower k"] | {"method": "calibrate"}
    assert float(found["fit_gates"]["experts"]) == pytest.approx(2, rel=0.15)
