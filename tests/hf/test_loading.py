from pathlib import Path

import pytest
import torch
import transformers
from architectures import DENSE, SPARSE, text
from builders import assert_same, mlp, snapshot
from safetensors.torch import load_file
from torch.testing import assert_close

import bidroute.hf
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, convert, set_compute

pytestmark = pytest.mark.own_device
SAVED = Path(__file__).parents[1] / "saved"


def assert_comes_back(model, batch, folder, **options):
    loaded = bidroute.hf.from_pretrained(folder, **options)
    assert type(loaded) is type(model)
    assert_same(snapshot(loaded), snapshot(model))
    assert_same(loaded(**batch)[0], model(**batch)[0])
    return loaded


@pytest.mark.parametrize("name", DENSE)
def test_a_converted_model_comes_back_and_the_stock_loader_refuses_it(name, tmp_path):
    build, draw = DENSE[name]
    model = convert(build().eval(), [draw()], target_compute=0.5, steps=2)
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    assert_comes_back(model, draw(), tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_comes_back(model, draw(), tmp_path / "second")
    for loader in type(model), transformers.AutoModel:
        with pytest.raises(ValueError, match=r"bidroute\.hf\.from_pretrained"):
            loader.from_pretrained(tmp_path / "second")


def test_a_bfloat16_model_keeps_its_float32_prices(tmp_path):
    model = convert(DENSE["bert"][0]().eval(), [text()], target_compute=0.5, steps=2).bfloat16()
    model.save_pretrained(tmp_path)
    assert_comes_back(model, text(), tmp_path)


@pytest.mark.parametrize("name", SPARSE)
def test_swapped_experts_come_back(name, tmp_path):
    model = bidroute.hf.swap_experts(SPARSE[name]().eval())
    model.save_pretrained(tmp_path)
    assert_comes_back(model, text(), tmp_path)


@pytest.mark.parametrize("own_modules", [False, True])
def test_layers_swapped_in_by_hand_come_back(tmp_path, own_modules):
    def swap(model):
        experts = [mlp(4, 16), mlp(8, 16)] if own_modules else FeedForwardExperts(16, 8, 2)
        model.model.layers[1].mlp = MixtureOfExperts(experts, BiddingRouter(16, 2))

    model = DENSE["llama"][0]()
    swap(model)
    model.eval().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"bidroute\.hf\.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    if own_modules:
        with pytest.raises(ValueError, match="prepare="):
            bidroute.hf.from_pretrained(tmp_path)
    assert_comes_back(model, text(), tmp_path, prepare=swap if own_modules else None)


def test_config_options_apply_and_a_shared_config_is_left_alone(tmp_path):
    stock = DENSE["bert"][0]()
    convert(type(stock)(stock.config), [text()], target_compute=0.5, steps=2).save_pretrained(
        tmp_path
    )
    assert "experts_implementation" not in stock.config.to_dict()
    loaded = bidroute.hf.from_pretrained(tmp_path, output_hidden_states=True, dtype=torch.float64)
    assert loaded(**text()).hidden_states[-1].dtype == torch.float64


def test_a_model_saved_in_format_1_still_opens_with_its_dial():
    model = bidroute.hf.from_pretrained(SAVED / "format-1")
    case = load_file(SAVED / "format-1-outputs.safetensors")
    batch = {name: case[name] for name in ("input_ids", "attention_mask")}
    assert_close(model(**batch).logits, case["as_saved"], atol=1e-4, rtol=1e-4)
    set_compute(model, 0.3)
    assert_close(model(**batch).logits, case["at_0.3"], atol=1e-4, rtol=1e-4)
