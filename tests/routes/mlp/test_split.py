import pytest
import torch
from architectures import DENSE
from builders import assert_same, snapshot
from torch.testing import assert_close

from bidroute import convert
from bidroute.routes.mlp.stacked import ConvertedLayer, absolute


def converted(name, **options):
    build, draw = DENSE[name]
    model = build().eval()
    stock = snapshot(model)
    convert(model, [draw()], target_compute=0.5, steps=2, **options)
    name, layer = next((n, m) for n, m in model.named_modules() if isinstance(m, ConvertedLayer))
    return stock, name, layer


def join(layer):
    return layer.twin.join(layer.mixture.experts.state_dict(), layer.bias.detach(), layer.order)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "phi3"])
def test_the_twin_is_the_original_and_cuts_into_the_experts(name):
    stock, name, layer = converted(name)
    states, experts = join(layer), layer.mixture.experts
    names = [*(absolute(up, name) for up in layer.record()["ups"]), name]
    for linear, state in zip(names, states, strict=True):
        assert_close(state, {key: stock[f"{linear}.{key}"] for key in state})
    cut = layer.twin.cut(states, layer.order, experts.hidden_dim)
    assert_same(cut | {"down_bias": experts.down_bias}, experts.state_dict())


def test_biases_that_the_original_lacks_do_not_train():
    *_, layer = converted("llama", tune_steps=3, tune_lr=0.01)
    trained = [name for name, p in layer.named_parameters() if p.requires_grad]
    assert trained == ["mixture.experts.up", "mixture.experts.down"]
    assert join(layer) is not None


@pytest.mark.parametrize("changed", ["bias", "mixture.experts.up_bias", "mixture.experts.down"])
def test_weights_that_the_original_has_no_place_for_have_no_twin(changed):
    *_, layer = converted("llama")
    with torch.no_grad():
        layer.get_parameter(changed).add_(0.1)
    assert join(layer) is None
