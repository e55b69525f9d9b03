import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers as tf
from architectures import TEXT, text
from builders import DIM, Stack, assert_same, snapshot
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bidroute
import bidroute.hf
from bidroute import budget, convert, plot, restore, set_compute, speed_up, stock_model, track
from bidroute._utils.probes import count_flops
from bidroute.layers import DepthAuction, TokenAuction
from bidroute.routes import NothingToConvert
from bidroute.runtimes.served import obstacle

DEEP = TEXT | {"num_hidden_layers": 4}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


class Residual(nn.Module):
    def __init__(self, gain=1.0, dim=16):
        super().__init__()
        self.linear, self.gain = nn.Linear(dim, dim), gain

    def forward(self, x):
        return x + self.gain * self.linear(x).relu()


def sequential(gains=(1, 1, 1, 1), outputs=2):
    return nn.Sequential(nn.Linear(8, 16), *map(Residual, gains), nn.Linear(16, outputs))


def pictures():
    return {"pixel_values": torch.randn(16, 3, 16, 16) + torch.randn(16, 3, 1, 1)}


def pairs():
    return text() | {"token_type_ids": (torch.arange(9) > 1).long().expand(16, 9)}


def classifier(config):
    return lambda: tf.AutoModelForSequenceClassification.from_config(config)


RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
STAGES = {"depths": [1, 1, 1], "image_size": 16, "initializer_range": 0.2}
MODELS = {
    "bert": (classifier(tf.BertConfig(**DEEP)), pairs),
    # Its table of 16 relative positions has as many rows as a batch.
    "deberta": (classifier(tf.DebertaV2Config(**DEEP, **RELATIVE, pooler_hidden_size=16)), text),
    "mpnet": (classifier(tf.MPNetConfig(**DEEP, num_labels=1)), text),
    "llama": (classifier(tf.LlamaConfig(**DEEP, pad_token_id=0, use_cache=False)), text),
    "swin": (
        lambda: tf.SwinForImageClassification(
            tf.SwinConfig(**STAGES, patch_size=2, embed_dim=8, num_heads=[1] * 3, window_size=2)
        ),
        pictures,
    ),
    "resnet": (
        lambda: tf.ResNetForImageClassification(
            tf.ResNetConfig(**STAGES, embedding_size=8, hidden_sizes=[8, 12, 16])
        ),
        pictures,
    ),
}


def padded(batch):
    """A causal classifier finds its last token by the padding's id."""
    mask = batch.get("attention_mask")
    return batch if mask is None else batch | {"input_ids": batch["input_ids"] * mask}


@cache
def _converted(name, route):
    torch.manual_seed(0)
    build, draw = MODELS[name]
    stock, batches = build().eval(), [padded(draw()) for _ in range(4)]
    model = convert(copy.deepcopy(stock), batches, target_compute=0.6, route=route, steps=4)
    return stock, model, batches[0]


def converted(name="bert", route="depth"):
    return copy.deepcopy(_converted(name, route))


def layer_of(model):
    return next((n, m) for n, m in model.named_modules() if isinstance(m, DepthAuction))


def depths(model, batch):
    with track(model) as usage:
        logits = model(**batch).logits
    return logits, usage.layers[layer_of(model)[0]].won.sum(1)


def rows(batch, chosen):
    return {name: t[chosen] for name, t in batch.items()}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", MODELS)
def test_each_sample_gets_what_it_gets_alone_and_at_compute_1_the_stock_output(name):
    stock, model, batch = converted(name)
    expected = stock(**batch).logits
    logits, ran = depths(model, batch)
    assert len(ran.unique()) > 1
    assert_close(
        torch.cat([model(**rows(batch, [at])).logits for at in range(16)]), logits, **CLOSE
    )
    whole = ran == layer_of(model)[1].num_experts
    assert_close(logits[whole], expected[whole], **CLOSE)
    assert (logits - expected).square().mean() < expected.var(0).mean()
    set_compute(model, 1)
    assert_same(model(**batch).logits, expected)


def test_a_loser_gets_the_heads_output_for_its_guess():
    stock, model, batch = converted()
    (logits, ran), exits = depths(model, batch), layer_of(model)[1].exits
    states = stock(**batch, output_hidden_states=True).hidden_states
    for row in (ran < 4).nonzero()[:, 0]:
        x, way_out = states[ran[row]][row, batch["attention_mask"][row] == 1], exits[ran[row] - 1]
        guess = torch.cat([x[0], x.mean(0), x[:2].mean(0)]) @ way_out.guess + way_out.guess_bias
        assert_close(
            logits[row], stock.classifier(stock.bert.pooler(guess[None, None]))[0], **CLOSE
        )


def test_track_bills_the_flops_that_run():
    stock, model, batch = converted()
    batch["attention_mask"].fill_(1)
    with track(model) as usage:
        spent = count_flops(lambda: model(**batch))
    saved = count_flops(lambda: stock(**batch)) - spent
    assert usage.dense_flops - usage.flops == pytest.approx(saved, rel=0.1)


def test_all_stop_at_one_block_where_the_rest_add_nothing():
    model = sequential((3, 3, 0, 0), outputs=1).eval()
    stock, x = copy.deepcopy(model), torch.randn(500, 8)
    convert(model, torch.randn(4, 500, 8).unbind(), target_compute=0.51, route="depth")
    with track(model) as usage:
        assert_close(model(x), stock(x), atol=0.05, rtol=0)
    assert (usage.layers["depth_auction"].won.sum(1) == 2).float().mean() > 0.9


def test_every_block_runs_for_whoever_may_read_more_than_the_fitted_output():
    stock, model, batch = converted()
    assert_same(model.bert(**batch).last_hidden_state, stock.bert(**batch).last_hidden_state)
    asked = batch | {"output_hidden_states": True}
    assert_same(model(**asked).hidden_states, stock(**asked).hidden_states)
    outputs = []
    for each in model, stock:
        torch.manual_seed(0)
        outputs.append(each.train()(**batch).logits)
    assert_same(*outputs)


def test_a_cache_makes_every_block_run_with_a_warning():
    stock, model, batch = converted("llama")
    with pytest.warns(UserWarning, match="they get a DynamicCache"):
        assert_same(model(**batch, use_cache=True).logits, stock(**batch).logits)


def test_a_checkpointed_pass_has_the_stock_gradient():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Residual(), Residual(), Residual()])

        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    model, x = Checkpointed().eval(), torch.randn(64, 16, requires_grad=True)
    stock = copy.deepcopy(model)
    convert(model, [x.detach()], target_compute=0.5, route="depth")
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (model, stock)))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: tf.BertForTokenClassification(tf.BertConfig(**TEXT)), "token by token"),
        (lambda: tf.BertForQuestionAnswering(tf.BertConfig(**TEXT)), "token by token"),
        (lambda: tf.BertModel(tf.BertConfig(**TEXT)), "token by token"),
        (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT)), "token by token"),
        (classifier(tf.LlamaConfig(**TEXT, pad_token_id=0)), "use_cache=False"),
        (lambda: converted()[1], "bid already"),
    ],
)
def test_a_refusal_names_the_stack_and_its_cause(build, cause):
    model = build()
    before = snapshot(model)
    with pytest.raises(NothingToConvert, match=rf"left \S*layers?: .*{cause}"):
        convert(model, [text()], target_compute=0.5, route="depth")
    assert_same(snapshot(model), before)


def test_blocks_that_mix_their_samples_are_refused():
    class Mixing(Residual):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    model, batches = nn.Sequential(Mixing(), Mixing()), [torch.randn(9, 16)]
    with pytest.raises(NothingToConvert, match="when the batch has other rows"):
        convert(model, batches, target_compute=0.6, route="depth")


def test_a_model_that_reads_every_blocks_output_is_refused():
    model = Stack(Residual(dim=DIM), Residual(dim=DIM), Residual(dim=DIM))
    with pytest.raises(NothingToConvert, match="than the last one's"):
        convert(model, [torch.randn(9, DIM)], target_compute=0.6, route="depth")


@pytest.fixture(params=[("depth", "tokens"), ("tokens", "depth")], ids="+".join)
def shared(request, monkeypatch):
    """Both routes, whether or not the second helps a random model."""
    monkeypatch.setattr("bidroute.conversion.find_rate", lambda *_: True)
    return converted(route=request.param)


def test_with_tokens_the_samples_left_keep_their_joins(shared):
    stock, model, batch = shared
    set_compute(model, 0.5)
    with track(model) as usage:
        logits, ran = depths(model, batch)
    assert len(ran.unique()) > 1
    assert usage.compute == pytest.approx(0.5, abs=0.1)
    tokens = [usage.layers[n] for n, m in model.named_modules() if isinstance(m, TokenAuction)]
    assert tokens[1].won.sum() < tokens[1].items
    assert_close(
        torch.cat([model(**rows(batch, [at])).logits for at in range(16)]), logits, **CLOSE
    )
    assert_same(restore(copy.deepcopy(stock), model.state_dict())(**batch).logits, logits)
    with budget(model, torch.tensor([0.5, 1.0] * 8)):
        mixed = model(**batch).logits
    assert_close(mixed[::2], logits[::2], **CLOSE)
    assert_close(mixed[1::2], stock(**batch).logits[1::2], **CLOSE)
    with budget(model, torch.ones(16)):
        assert_close(model(**batch).logits, stock(**batch).logits, **CLOSE)


def test_it_survives_copies_and_can_be_taken_out():
    stock, model, batch = converted()
    expected = model(**batch).logits
    for twin in (
        pickle.loads(pickle.dumps(model)),
        restore(copy.deepcopy(stock), model.state_dict()),
    ):
        assert_same(twin(**batch).logits, expected)
        set_compute(twin, 1)
    assert_same(model(**batch).logits, expected)
    plain = stock_model(model)
    assert_same(snapshot(plain), snapshot(stock))
    assert not any("forward" in vars(module) for module in plain.modules())


def test_it_loads_from_a_folder_and_under_another_head_runs_every_block(tmp_path):
    stock, model, batch = converted()
    model.save_pretrained(tmp_path)
    loaded = bidroute.hf.from_pretrained(tmp_path)
    assert_close(loaded(**batch).logits, model(**batch).logits)
    with pytest.warns(UserWarning, match="only in a BertForSequenceClassification"):
        bare = bidroute.hf.restore(tf.AutoModel.from_pretrained(tmp_path), tmp_path)
    assert_close(bare(**batch).last_hidden_state, stock.bert(**batch).last_hidden_state)


def test_threads_keep_their_own_samples_and_budgets():
    _, model, batch = converted()

    def run(compute):
        with budget(model, compute), torch.inference_mode():
            return model(**batch).logits

    computes = [0.3, 0.6, 0.9] * 4
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(run, computes)), list(map(run, computes)))


def test_in_16_bits_the_guesses_stay_precise():
    _, model, batch = converted()
    assert model.bfloat16()(**batch).logits.dtype == torch.bfloat16
    assert layer_of(model)[1].exits[0].guess.dtype == torch.float32


def test_int8_still_fuses_whole_blocks(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    model, batch = classifier(tf.BertConfig(**TEXT | sizes))().eval(), text()
    if reason := obstacle("torch-int8", model):
        pytest.skip(reason)
    convert(model, [batch], target_compute=0.6, route="depth")
    seen = []

    def kernel(_, x, *layout):
        seen.append(len(x))
        return x

    monkeypatch.setattr("bidroute.kernels.cpu.int8_block.Int8Block.__init__", lambda *_: None)
    monkeypatch.setattr("bidroute.kernels.cpu.int8_block.Int8Block.__call__", kernel)
    monkeypatch.setattr("bidroute.runtimes.torch_int8._Linear.__call__", lambda *_: None)
    _, ran = depths(bidroute.set_runtime(model, "torch-int8"), batch)
    assert seen == [int((ran > block).sum()) for block in range(ran.max())]


def test_a_compiled_model_gives_the_same():
    model, x = sequential().eval(), torch.randn(64, 8)
    convert(model, [x], target_compute=0.6, route="depth")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for compute in 0.3, 0.6:
        with budget(model, compute):
            assert_close(compiled(x), model(x))


@pytest.mark.onnx
def test_an_exported_file_takes_any_batch_and_budget(tmp_path):
    from bidroute.onnx import Session, export

    model, x = sequential((1, 1)).eval(), torch.randn(64, 8)
    convert(model, [x], target_compute=0.75, route="depth")
    session = Session(export(model, x, tmp_path / "model.onnx", budget_input=True))
    for compute, some in (0.5, x), (0.75, x[:1]), (0.8, x[:20]):
        with budget(model, compute):
            assert_close(session(some, compute), model(some), **CLOSE)


@pytest.mark.usefixtures("clock")
def test_speed_up_tries_it_and_stops_all_at_one_block_if_samples_are_compared():
    model, x = sequential((3, 3, 3, 0.3, 0.3, 0.3), outputs=1), torch.randn(100, 8)

    def metric(model):
        """Stands for a task in which errors cancel only at equal depth."""
        if not any(isinstance(each, DepthAuction) for each in model.modules()):
            return 1
        with track(model) as usage:
            model(x)
        ran = next(iter(usage.layers.values())).won.sum(1)
        return float(len(ran.unique()) == 1 and ran[0] >= 3)

    speed_up(model, torch.randn(6, 100, 8).unbind(), metric=metric)
    table = bidroute.report(model)
    assert (table.chosen.routes, table.chosen.compute) == (("depth",), 0.5)
    assert metric(model.eval()) == 1


def test_the_plot_shows_where_samples_stop():
    won = torch.arange(3) < torch.tensor([1, 1, 3, 2])[:, None]
    figure = plot.stops(won, torch.tensor([0, 1, 1, 1]), ["no", "yes"])
    figure.savefig(io.BytesIO(), format="png")
    heights = [bar.get_height() for bar in figure.axes[0].patches]
    assert heights == [0.25, 0, 0, 0.25, 0.25, 0.25]
    with pytest.raises(ValueError, match='route="depth"'):
        plot.stops(~won)


def test_a_table_as_long_as_a_batch_is_never_read_past_its_end():
    class Block(Residual):
        def forward(self, x, table):
            if len(table) < 16:
                raise torch.AcceleratorError("device-side assert triggered")
            return super().forward(x) + table[15]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(16, 2)
            self.table = nn.Parameter(torch.randn(16, 16))

        def forward(self, x):
            for block in self.blocks:
                x = block(x, self.table)
            return self.head(x)

    stock, batches = Model().eval(), list(torch.randn(8, 16, 16))
    model = convert(copy.deepcopy(stock), batches, target_compute=0.7, route="depth")
    set_compute(model, 1)
    assert_close(model(batches[0]), stock(batches[0]), **CLOSE)


@pytest.mark.parametrize(("normed", "summary"), [(False, 34), (True, 0)])
@torch.no_grad()
def test_guesses_go_through_a_summary_only_if_the_head_does_not_mind(normed, summary):
    blocks = [Residual(0.3, 96) for _ in range(3)]
    head = [nn.LayerNorm(96)] * normed + [nn.Linear(96, 2)]
    stock = nn.Sequential(*blocks, *head).eval()
    model = convert(
        copy.deepcopy(stock), torch.randn(8, 64, 96).unbind(), target_compute=0.4, route="depth"
    )
    assert layer_of(model)[1].stack.summary == summary
    assert not any(module.training for module in model.modules())  # Or no runtime would serve it.
    x = torch.randn(200, 96)
    assert 0 < (model(x) - stock(x)).std() < 0.25 * stock(x).std()
    assert_same(restore(stock, model.state_dict())(x), model(x))


@torch.no_grad()
def test_one_sample_that_a_block_broadcasts_to_many_runs_every_block():
    class Shifted(Residual):
        def forward(self, x, shift):
            return super().forward(x + shift)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(Shifted() for _ in range(3)), nn.Linear(16, 2)

        def forward(self, x, shift):
            for block in self.blocks:
                x = block(x, shift)
            return self.head(x.mean(1))

    stock, batches = Model().eval(), [torch.randn(2, 64, 5, 16).unbind() for _ in range(4)]
    model = convert(copy.deepcopy(stock), batches, target_compute=0.6, route="depth")
    x, shift = torch.randn(1, 5, 16), torch.randn(6, 5, 16)
    assert_same(model(x, shift), stock(x, shift))
