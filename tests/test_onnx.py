import copy
import itertools
import re

import onnx
import onnxruntime
import pytest
import torch
from architectures import DENSE, text
from builders import DIM, make_layer, mlp
from onnxscript import rewriter
from onnxscript.rewriter.rules.common import slice_split_rule
from test_token_route import Own
from torch import nn
from torch.testing import assert_close
from transformers import BatchEncoding

import bidroute
from bidroute import BiddingRouter, MixtureOfExperts
from bidroute.onnx import Session, export, files
from bidroute.onnx.settings import hurried
from bidroute.onnx.shapes import free_sizes

pytestmark = pytest.mark.own_device


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.dropout = mlp(20), nn.Dropout()

    def forward(self, x, shift=0):
        y = self.dropout(self.mlp(x)) + shift
        return {"x": x, "parts": (y, [y.sum(-1), None]), "cache": object()}


class Attending(Own):
    def forward(self, x, real):
        return super().forward(x, attn_mask=real)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    model, path = Stock(), tmp_path_factory.mktemp("stock") / "new" / "model.onnx"
    return model, Session(export(model, {"x": torch.randn(1, 5, DIM), "shift": 2}, path))


def test_a_stock_model_keeps_its_mode_and_the_structure_of_its_output(stock):
    model, session = stock
    assert model.training
    batch = {"x": torch.randn(3, 7, DIM), "shift": 2}
    expected = model.eval()(**batch)
    model.train()
    got = session(batch)
    assert got.keys() == {"x", "parts"}
    assert isinstance(got["parts"], tuple)
    assert got["parts"][1].pop() is expected["parts"][1].pop() is None
    assert_close(got, {key: expected[key] for key in got})


@pytest.mark.parametrize(
    ("batch", "compute", "message"),
    [
        ({"x": torch.zeros(2, 5, 3)}, None, r"shape \['any', 'any', 12\], got \[2, 5, 3\]"),
        ({}, None, "needs a tensor 'x'"),
        ({"x": torch.zeros(2, 5, DIM), "mask": torch.ones(2, 5)}, None, "has a tensor 'mask'"),
        ({"x": torch.zeros(2, 5, DIM), "shift": 3}, None, "exported with shift=2"),
        ({"x": torch.zeros(2, 5, DIM)}, None, "with shift=2, got no shift"),
        ({"x": torch.zeros(2, 5, DIM), "shift": 2, "on": True}, None, "with no on, got on=True"),
        ({"x": torch.zeros(2, 5, DIM)}, 0.5, "budget_input=True"),
    ],
)
def test_a_session_refuses_what_its_file_cannot_serve(stock, batch, compute, message):
    with pytest.raises(ValueError, match=message):
        stock[1](batch, compute)


def test_one_file_serves_a_converted_model_at_every_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(bidroute.routes.exchange, "_WORTHWHILE", 1e9)  # Keep the experts.
    model = DENSE["bert"][0]().eval()
    bidroute.convert(model, [text()], target_compute=0.7, route="both", steps=2, num_experts=2)
    session = Session(export(model, BatchEncoding(text()), tmp_path / "m.onnx", budget_input=True))
    names = [each.name for each in session.runtime.get_inputs()]
    assert names == ["input_ids", "attention_mask", "compute"]
    for compute, lengths in (0.6, [30, 1, 17]), (0.8, [1]), (0.7, [6, 6]), (1, [5, 9]):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        batch = {"input_ids": torch.randint(3, 30, mask.shape), "attention_mask": mask.long()}
        with bidroute.budget(model, compute):
            assert_close(session(batch, compute), dict(model(**batch)))
    with pytest.raises(ValueError, match="Pass compute"):
        session(batch)


@pytest.mark.parametrize("large", [False, True])
def test_int8_takes_a_forward_and_leaves_only_its_files(large, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_BYTES", 0 if large else 10**9)
    model = nn.Sequential(mlp(200), make_layer("dense", count=2))
    batch = torch.randn(4, DIM), torch.zeros(4)
    path = export(model, batch, tmp_path / "m.onnx", forward=lambda m, b: m(b[0]), int8=True)
    assert {file.name for file in tmp_path.iterdir()} == {"m.onnx", "m.onnx" + ".data" * large}
    graph = onnx.load(path).graph
    assert [each.name for each in graph.input] == ["input_0"]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    fused = onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph
    assert [node.op_type for node in fused.node].count("MatMulIntegerToFloat") == 2 + 2 * 2
    x = torch.randn(40, DIM)
    assert_close(Session(path)((x, torch.zeros(40))), model(x), atol=0.02, rtol=0)
    if large:  # The first export's data file is in the way.
        export(model, batch, path, forward=lambda m, b: -m(b[0]), int8=True)
        assert_close(Session(path)((x, torch.zeros(40))), -model(x), atol=0.02, rtol=0)


def test_a_failure_says_why_and_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m.onnx").write_text("old")
    x = torch.randn(4, DIM)
    with pytest.raises(RuntimeError, match="isn't calibrated"):
        export(make_layer(), x, path, budget_input=True)
    with pytest.raises(TypeError, match=r"model\.float"):
        export(make_layer().bfloat16(), x.bfloat16(), path)
    with pytest.raises(TypeError, match="holds no tensor"):
        export(make_layer(), ["a sentence"], path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_sizes_are_free_as_far_as_the_model_takes_them():
    positions = torch.zeros(20, 6)

    def run(x, mask):  # Its batch is as large as its features.
        return (x + positions[: x.shape[1]]) * mask.view(*x.shape[:2], 1)

    sizes = free_sizes(run, [torch.zeros(6, 9, 6), torch.ones(6, 9)], limits=[10, 20, 30])
    assert sizes == {(0, 0): torch.inf, (1, 0): torch.inf, (0, 1): 20, (1, 1): 20}


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda m, x: torch.cat([m(part) - part.mean() for part in x.split(4)]), [1, "any", DIM]),
        (lambda m, x: sum(m(x[:, i]) for i in range(x.shape[1])), ["any", 5, DIM]),
        (lambda m, x: m(x[:, -80:] if x.shape[1] > 80 else x).mean(1), ["any", 5, DIM]),
        (lambda m, x: m(x if x.shape[1] % 2 else -x), ["any", 5, DIM]),
        (lambda m, x: m(x if len(x) == 1 else x - x.mean(0)), [1, "any", DIM]),
        (lambda m, x: m(x if x.shape[1] > 2 else -x), ["any", 5, DIM]),
    ],
)
def test_a_size_that_python_branches_on_is_fixed(forward, shape, tmp_path):
    model = nn.Linear(DIM, DIM)
    with pytest.warns(UserWarning, match="takes only input.shape"):
        path = export(model, torch.randn(1, 5, DIM), tmp_path / "m.onnx", forward=forward)
    session, x = Session(path), torch.randn([9 if size == "any" else size for size in shape])
    assert_close(session(x), forward(model, x))
    with pytest.raises(ValueError, match=re.escape(str(shape))):
        session(torch.randn(9, 90, DIM))


def test_a_lone_sample_may_come_with_a_tensor_that_is_no_batch(tmp_path):
    model, batch = Stock().eval(), (torch.randn(1, 5, DIM), torch.ones(1))
    session = Session(export(model, batch, tmp_path / "m.onnx"))
    assert_close(session(batch)["parts"][0], model(*batch)["parts"][0])


def test_lengths_that_must_be_equal_stay_free(tmp_path):
    model = DENSE["llama"][0]().eval()
    session = Session(export(model, text(), tmp_path / "m.onnx"))
    batch = {"input_ids": torch.randint(30, (5, 21)), "attention_mask": torch.ones(5, 21).long()}
    assert_close(session(batch)["logits"], model(**batch).logits)


def test_an_export_leaves_out_the_slow_rewrite_and_puts_it_back():
    rules = rewriter._DEFAULT_REWRITE_RULES
    with hurried():
        assert set(rules) - set(rewriter._DEFAULT_REWRITE_RULES) == {slice_split_rule}
    assert rewriter._DEFAULT_REWRITE_RULES is rules


def test_a_file_that_differs_is_refused_and_leaves_nothing(tmp_path):
    def forward(model, x):  # Its small output is wrong, beside a large one.
        return 1e4 * x, model(x) + torch.compiler.is_exporting()

    with pytest.raises(ValueError, match="differs from PyTorch"):
        export(nn.Linear(DIM, DIM), torch.randn(4, DIM), tmp_path / "m.onnx", forward=forward)
    assert not list(tmp_path.iterdir())


def test_an_output_that_rounding_can_tip_is_no_difference(tmp_path):
    def forward(model, x):
        return (model(x) + 1e-5 * torch.compiler.is_exporting() > 0).float()

    model, x = nn.Linear(DIM, 300), torch.zeros(2, DIM)
    model.weight.data.fill_(1), model.bias.data.fill_(-1)
    x[:, 0] = 1
    assert export(model, x, tmp_path / "m.onnx", forward=forward).exists()


@pytest.mark.exhaustive
def test_joined_tokens_fail_on_a_mask_that_does_more_than_hide_padding(tmp_path):
    model = Attending().eval()
    x, real = torch.randn(3, 9, 16), torch.ones(3, 1, 9, 9, dtype=torch.bool)
    bidroute.convert(model, [(x, real)], target_compute=0.8, route="tokens", steps=2)
    with bidroute.fixed_counts(model, [(x, real)]):
        session = Session(export(model, (x, real), tmp_path / "m.onnx"))
        assert_close(session((x, real)), model(x, real))
    with pytest.raises(ValueError, match=r"padding.*Run such a batch in PyTorch"):
        session((x, real.tril()))


def test_in_int8_a_sample_does_not_depend_on_the_others(tmp_path):
    model, x = nn.Sequential(mlp(200), make_layer(count=4)).eval(), torch.randn(6, DIM)
    session = Session(export(model, x, tmp_path / "m.onnx", int8=True))
    alone = torch.cat([session(row[None]) for row in x[:4]])
    x[4], x[5, 3] = 1000 * x[4], torch.nan
    assert_close(session(x)[:4], alone)
    assert session(x)[5].isnan().all()


def test_a_model_that_int8_ruins_is_refused_unless_that_is_accepted(tmp_path):
    model, x = nn.Linear(DIM, DIM), torch.randn(8, DIM)
    model.weight.data[:, 0], x[:, 0] = 0, 1e4  # One huge input leaves the others no digits.
    with pytest.raises(ValueError, match="In int8 the file differs"):
        export(model, x, tmp_path / "m.onnx", int8=True)
    assert not list(tmp_path.iterdir())
    assert export(model, x, tmp_path / "m.onnx", int8=True, accept_loss=True).exists()


@pytest.mark.usefixtures("clock")
def test_a_budget_that_was_chosen_in_float_is_not_exported_to_int8(tmp_path):
    model, x = mlp(96), torch.randn(3, 100, DIM)
    stock = copy.deepcopy(model)
    bidroute.speed_up(model, x.unbind(), 0.2)
    for each in model, bidroute.restore(stock, model.state_dict()):
        with pytest.raises(ValueError, match=r"chose this model's budget for 'torch'.*=0\.2"):
            export(each, x[0], tmp_path / "m.onnx", int8=True)


def test_neither_a_mask_nor_pythons_state_passes_for_rounding(tmp_path):
    def masked(model, batch):
        y = (model(batch[0]) + (1 - batch[1]) * -1e9).softmax(-1)
        return y if len(y) > 1 else 2 * y

    model, x, calls = nn.Linear(DIM, DIM), torch.randn(4, DIM), itertools.count(10)
    with pytest.warns(UserWarning, match="takes only input_0.shape"):
        export(model, (x, torch.ones(4, DIM)), tmp_path / "m.onnx", forward=masked)
    with pytest.raises(ValueError, match="differs from PyTorch"):
        export(model, x, tmp_path / "m.onnx", forward=lambda m, x: m(x) * next(calls))


def test_torchs_encoder_exports_with_padding(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True), 1).eval()
    x, real = torch.randn(3, 5, DIM), torch.arange(5) < torch.tensor([[5], [2], [3]])
    outer = nn.ModuleList([model])
    path = export(
        outer, (x, ~real), tmp_path / "m.onnx", forward=lambda m, b: m[0](b[0], None, b[1])
    )
    assert_close(Session(path)((x, ~real))[real], model(x, None, ~real)[real])


@pytest.mark.parametrize("shape", [(4,), (4, 3)])
def test_a_shared_weight_is_quantised_once(shape, tmp_path):
    model, x = nn.Sequential(*[nn.Linear(128, 128)] * 4), torch.randn(*shape, 128)
    assert export(model, x, tmp_path / "m.onnx", int8=True).stat().st_size < 2 * 128 * 128


def test_a_list_of_experts_runs_only_its_winners_at_any_budget(tmp_path):
    def tower(width):
        return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Conv2d(width, 2, 1))

    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    router, x = BiddingRouter(3, 2, min_experts=0), torch.randn(64, 3, 8, 8)
    layer = MixtureOfExperts([tower(4), tower(9)], router, pool=pool, example_input=x).eval()
    bidroute.calibrate(layer, [x])
    session = Session(export(layer, x, tmp_path / "model.onnx", budget_input=True))
    for compute, batch in (0, x), (0.4, x), (0.4, x[:1]), (1, x[:3]):
        with torch.no_grad(), bidroute.budget(layer, compute):
            assert_close(session(batch, compute), layer(batch))
