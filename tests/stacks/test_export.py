"""torch's own exporters, with no help from `bidroute.onnx`."""

import collections

import pytest
import torch
import transformers as tf
from architectures import IMAGE
from builders import DIM, make_layer, make_stack, mlp
from torch import nn
from torch.testing import assert_close

from bidroute import (
    BiddingRouter,
    MixtureOfExperts,
    TopKRouter,
    bind_mask,
    budget,
    calibrate,
    convert,
    track,
)

pytestmark = pytest.mark.own_device
FREE = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)


def nodes(path):
    import onnx

    return onnx.load(path).graph.node


def quantize_dynamic(path, int8):
    from onnxruntime import quantization

    # Its default of 8 bits overflows on x86 CPUs without VNNI, whatever the model.
    quantization.quantize_dynamic(path, int8, reduce_range=True)


def to_onnx(model, inputs, shapes, path):
    torch.onnx.export(model.eval(), inputs, path, dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in nodes(path)} == {""}
    return path


def run(path, *inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: t.numpy() for each, t in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def operators(path):
    return collections.Counter(node.op_type for node in nodes(path))


def padded(lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randn(*mask.shape, DIM), mask


class Dialled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, compute):
        with budget(self.model, compute):
            return self.model(x)


@pytest.mark.parametrize(
    "router",
    [
        lambda: BiddingRouter(DIM, 3, max_experts=2),
        lambda: TopKRouter(DIM, 3, 2, scores="sigmoid", norm=2),
        lambda: "dense",
    ],
    ids=["bidding", "topk", "dense"],
)
@pytest.mark.onnx
def test_every_router_stays_dynamic_in_onnx(router, tmp_path):
    layer = make_layer(router(), count=3)
    path = to_onnx(layer, (torch.zeros(2, 3, DIM),), [FREE], tmp_path / "layer.onnx")
    for shape in (1, 1), (7, 300):
        x = torch.randn(*shape, DIM)
        assert_close(run(path, x), layer(x))


@pytest.mark.onnx
def test_padding_unequal_costs_and_a_shared_expert_export(tmp_path):
    layer = make_layer(count=3, shared=mlp(3), costs=[1, 2, 3])
    model = make_stack(depth=0)
    model.layers.append(layer)
    path = to_onnx(bind_mask(model), padded([4, 2]), [FREE, FREE], tmp_path / "model.onnx")
    for lengths in [1], [3, 1, 2], [9, 0, 5, 9]:
        x, mask = padded(lengths)
        assert_close(run(path, x, mask), model(x, mask))


@pytest.mark.onnx
def test_a_loser_does_not_run(tmp_path):
    layer, x = make_layer("topk", count=3), torch.randn(50, DIM)
    layer.experts.up.data[0] = torch.nan
    path = to_onnx(layer, (x[:2],), [{0: FREE[0]}], tmp_path / "layer.onnx")
    won = layer(x, return_routing=True)[1].won[:, 0]
    assert 0 < won.sum() < len(x)
    assert torch.equal(run(path, x).isnan().any(1), won)


@pytest.mark.onnx
def test_the_stock_quantiser_takes_the_experts_and_leaves_the_bidder(tmp_path):
    layer, x = make_layer(BiddingRouter(DIM, 3, bids="value"), count=3), torch.randn(2000, DIM)
    calibrate(layer, [x])
    inputs = x[:4], torch.tensor(0.5)
    path = to_onnx(Dialled(layer), inputs, [{0: FREE[0]}, None], tmp_path / "layer.onnx")
    quantize_dynamic(path, int8 := tmp_path / "int8.onnx")
    assert operators(int8)["MatMulInteger"] == 2 * 3
    for compute in 0, 0.37, 1:
        with budget(layer, compute):
            expected, got = layer(x), run(int8, x, torch.tensor(float(compute)))
        assert torch.equal(got.any(1), expected.any(1))
        assert_close(got, expected, atol=0.06, rtol=0)


def test_one_program_serves_every_budget():
    model, x = make_stack(count=3).eval(), torch.randn(500, DIM)
    calibrate(model, [x])
    inputs = x[:4], torch.tensor(0.5)
    program = torch.export.export(Dialled(model), inputs, dynamic_shapes=[{0: FREE[0]}, None])
    assert "bidroute" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    x, exported = torch.randn(500, DIM), program.module()
    # A graph cannot raise, so a budget out of reach is the nearest one.
    for asked, given in (0.0, 1 / 3), (0.4, 0.4), (0.77, 0.77), (1.0, 1.0), (2.0, 1.0):
        with budget(model, given):
            assert_close(exported(x, torch.tensor(asked)), model(x))


def test_an_export_takes_the_budget_around_it_and_ignores_track():
    layer, x = make_layer().eval(), torch.randn(500, DIM)
    calibrate(layer, [x])
    with budget(layer, 0.8), track(layer):
        program, expected = torch.export.export(layer, (x,)), layer(x)
    assert_close(program.module()(x), expected)


def test_a_budget_in_the_graph_needs_a_dial_and_one_number():
    layer, x = make_layer().eval(), torch.randn(50, DIM)
    with pytest.raises(RuntimeError, match="isn't calibrated"):
        torch.export.export(Dialled(layer), (x, torch.tensor(0.5)))
    with pytest.raises(ValueError, match="one budget for the batch"):
        torch.export.export(Dialled(layer), (x, torch.rand(50)))


@pytest.fixture(scope="module")
def vit():
    torch.manual_seed(0)
    model = tf.ViTForImageClassification(tf.ViTConfig(**IMAGE | {"image_size": 32})).eval()
    return convert(model, [torch.randn(16, 3, 32, 32)], target_compute=0.6, route="tokens", steps=2)


@pytest.mark.onnx
@pytest.mark.exhaustive
def test_tokens_bid_in_onnx_and_the_quantiser_leaves_their_bidders(vit, tmp_path):
    path = to_onnx(vit, (torch.zeros(2, 3, 32, 32),), [{0: FREE[0]}], tmp_path / "vit.onnx")
    for samples in 1, 40:
        x = torch.randn(samples, 3, 32, 32)
        assert_close(run(path, x), vit(x).logits)
    assert "ScatterND" not in operators(path)  # whose threads race where tokens share a carrier
    quantize_dynamic(path, int8 := tmp_path / "int8.onnx")
    assert operators(int8)["MatMulInteger"] == sum(isinstance(m, nn.Linear) for m in vit.modules())


@pytest.mark.exhaustive
def test_an_export_heeds_a_write_and_a_copy_between_blocks(vit):
    x, first = torch.randn(2, 3, 32, 32), vit.vit.layers[0]

    def edit(module, args, y):
        y[0, 2] += torch.arange(y.shape[2])

    for hook in edit, lambda module, args, y: y.clone():
        with torch.no_grad(), first.register_forward_hook(hook):
            assert_close(torch.export.export(vit, (x,)).module()(x).logits, vit(x).logits)


@pytest.mark.exhaustive
def test_an_exported_program_holds_more_rounds_for_a_long_padded_input():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True), 2)

    def batch(lengths):
        x, real = padded(lengths)
        return {"src": x, "src_key_padding_mask": ~real}

    convert(model.eval(), [batch([30, 20] * 4)], target_compute=0.6, route="tokens", steps=2)
    shapes = dict.fromkeys(batch([1]), FREE)
    exported = torch.export.export(model, (), batch([9, 4]), dynamic_shapes=shapes).module()
    for lengths in [5], [1100, 600, 2]:
        assert_close(exported(**(inputs := batch(lengths))), model(**inputs))


@pytest.mark.exhaustive
def test_a_list_of_modules_keeps_its_routing():
    layer = make_layer(experts="modules").eval()
    exported = torch.export.export(layer, (torch.randn(4, DIM),), dynamic_shapes=[{0: FREE[0]}])
    for items in 2, 50:
        x = torch.randn(items, DIM)
        assert_close(exported.module()(x), layer(x))


def test_a_list_of_modules_needs_items_of_a_known_shape():
    experts = [nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3)]
    layer = MixtureOfExperts(experts, BiddingRouter(4, 2), costs=[1, 2]).eval()
    with pytest.raises(NotImplementedError, match="example_input"):
        torch.export.export(layer, (torch.randn(3, 2, 9),), {"route_on": torch.randn(3, 4)})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_legacy_exporter_is_refused(vit, tmp_path):
    for model, x in (vit, torch.randn(2, 3, 32, 32)), (make_stack(), torch.randn(4, DIM)):
        with pytest.raises(RuntimeError, match="routing of one input"):
            torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=False)
