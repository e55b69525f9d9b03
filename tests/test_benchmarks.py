"""The benchmarks of quality, end to end, on tiny models and a little made-up data."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cifar10
import cifar10_bidnet
import datasets
import language
import pytest
import timing
import tokens
import torch
import transformers as tf
import upcycling
from architectures import DENSE, IMAGE, TEXT
from tome import ToMe
from torch.testing import assert_close

import bidroute.hf

pytestmark = [pytest.mark.own_device, pytest.mark.exhaustive]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "film", "and", "bad", "one"]
SENTENCES = [" ".join(WORDS[5:n] * 11) + " ." for n in range(6, 10)] * 24


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    def once(rivals, draw, **_):
        return timing.interleaved(rivals, draw, seconds=0, warm_up=0, rounds=1)

    for benchmark in cifar10, language:
        monkeypatch.setattr(benchmark, "interleaved", once)
        monkeypatch.setattr(benchmark, "workers", lambda: ThreadPoolExecutor(1), raising=False)


def saved(model, folder):
    model.save_pretrained(folder / "stock")
    tf.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder / "stock")
    return str(folder / "stock")


def reviews(folder):
    rows = datasets.Dataset.from_dict({"sentence": SENTENCES, "label": [0, 1] * 48})
    for split in "train", "validation":
        rows.to_parquet(folder / "rows" / f"{split}.parquet")
    return str(folder / "rows")


def column(printed, name):
    """The cells of the first table that has this column."""
    lines = printed.splitlines()
    rows = [line[2:-2].split(" | ") if line.startswith("|") else [] for line in [*lines, ""]]
    head = next(at for at, row in enumerate(rows) if name in row)
    return [row[rows[head].index(name)] for row in rows[head + 2 : rows.index([], head)]]


def test_cifar10_compares_routed_and_static_networks(images, tmp_path, monkeypatch):
    monkeypatch.setattr(cifar10, "STATIC", [(4, 4), (4, 8)])
    monkeypatch.setattr(cifar10, "TIMED_CALLS", {256: 1, 1: 2})
    sizes = {"trunk": 4, "guess": 4, "towers": [4, 6], "epochs": 1, "batch_size": 64}
    cifar10.main(cifar10_bidnet.Config(data=str(images), out=tmp_path, **sizes))
    rows = json.loads((tmp_path / "metrics.json").read_text())["models"]
    costs = {row["model"]: row["M multiply-adds"] for row in rows}
    assert costs["static (4, 4)"] < costs["static (4, 8)"]
    assert costs["fitted at 0"] < costs["fitted at 0.3"]
    assert {"softmax", "topk"} < costs.keys()


def test_language_compares_the_families(text, tmp_path, monkeypatch):
    families = {name: (build, [2]) for name, (build, _) in language.FAMILIES.items()}
    monkeypatch.setattr(language, "FAMILIES", families)
    monkeypatch.setattr(language.lm, "BATCH", 2)
    language.main(text, tmp_path, steps=2, seeds=1)
    dense, top_k, *_ = rows = json.loads((tmp_path / "metrics.json").read_text())["rows"]
    assert [row["MLP"] for row in rows] == list(families)
    assert 1 < top_k["MLP kFLOPs"] / dense["MLP kFLOPs"] < 1.2  # by the routers


def test_upcycling_compares_three_families_at_equal_flops(text, tmp_path, monkeypatch):
    monkeypatch.setattr(upcycling.lm, "BATCH", 2)
    upcycling.main(text, tmp_path, pretrain_steps=2, steps=2, rates=(1e-3,))
    dense, top_k, _ = json.loads((tmp_path / "metrics.json").read_text())["rows"]
    ratio = top_k["kFLOPs a token"] / dense["kFLOPs a token"]
    assert ratio == pytest.approx(1 + upcycling.ROUTERS_SHARE, abs=1e-3)


@pytest.mark.onnx
def test_conversion_puts_speed_up_beside_its_rivals(tmp_path, capsys, monkeypatch, request):
    import conversion
    import estimates
    import rivals
    import unusual

    monkeypatch.setattr(rivals, "interleaved", lambda calls, *_, **__: dict.fromkeys(calls, 1))
    monkeypatch.setattr(
        bidroute.hf, "speed_up", partial(bidroute.hf.speed_up, max_loss=0.3, routes=["tokens"])
    )
    rows = reviews(tmp_path)
    model = saved(tf.BertForSequenceClassification(tf.BertConfig(**TEXT)), tmp_path)
    run = partial(conversion.main, "sentiment", model, rows, out=tmp_path)
    run(parts=("rivals",), calibration=4)
    request.getfixturevalue("clock")  # Not before: the exporter would trace its hook.
    run(parts=("speed_up", "quality", "speed"), seconds=0)
    printed = capsys.readouterr().out
    assert {"torch float32", "ONNX Runtime int8"} <= set(column(printed, "model"))
    assert column(printed, "batch")[0] == "32"
    assert all(float(ratio) > 0 for ratio in column(printed, "ours against it, ×"))
    assert len(column(printed, "fastest rival within 1%")) == 2
    estimates.main("sentiment", model, rows, [1, 0.5], 1, steps=2, out=tmp_path)
    full, half = map(float, column(capsys.readouterr().out, "estimate 0, %")[:2])
    assert half > 1e-3 > full
    datasets.Dataset.from_dict({"text": SENTENCES}).to_parquet(tmp_path / "prose" / "test.parquet")
    unusual.main(model, rows, str(tmp_path / "prose"), samples=8, out=tmp_path)
    *_, long, unguarded = map(float, column(capsys.readouterr().out, "compute"))
    assert long > unguarded


@pytest.mark.onnx
@pytest.mark.usefixtures("clock")
def test_routing_puts_each_budgets_estimate_beside_its_loss(tmp_path, capsys):
    import routing

    model = saved(tf.BertForSequenceClassification(tf.BertConfig(**TEXT)), tmp_path)
    options = {"max_loss": 0.3, "routes": ["tokens"], "runtime": "torch"}
    routing.main("sentiment", model, reviews(tmp_path), options=options, tried=True, seconds=0)
    printed = capsys.readouterr().out
    full, *lower = map(float, column(printed, "estimate, %"))
    assert full == pytest.approx(0, abs=1e-3)
    assert max(lower) > 1e-3
    assert column(printed, "loss on sentences, %")[0] == "0.00 ± 0.00"


@pytest.mark.onnx
def test_ours_is_compared_with_the_fastest_rival_that_loses_little():
    from conversion import LOSS, verdict

    times = {"exact": 8, "close": 6, "OpenVINO static int8": 3, "ours": 4, "ours, sorted": 2}
    losses = {"exact": {LOSS: 0}, "close": {LOSS: 0.9}, "OpenVINO static int8": {LOSS: 1.1}}
    assert list(verdict(times, losses).values()) == ["close", 3, 1.5]


@pytest.mark.onnx
def test_a_batch_cut_by_length_keeps_its_logits_in_order():
    from conversion import by_length

    model = tf.BertForSequenceClassification(tf.BertConfig(**TEXT)).eval()
    mask = (torch.arange(7) < torch.tensor([5, 2, 7, 3, 6])[:, None]).long()
    batch = {"input_ids": torch.randint(1, 11, (5, 7)), "attention_mask": mask}
    assert_close(by_length(model, 2, **batch)["logits"], model(**batch).logits)


def test_tokens_are_measured_beside_tome_at_equal_flops(images, tmp_path, capsys):
    for split, rows in datasets.load_dataset(str(images)).rename_column("img", "image").items():
        rows.select(range(16)).to_parquet(tmp_path / "photos" / f"{split}.parquet")
    config = tf.ViTConfig(**IMAGE | {"image_size": 28, "hidden_size": 64})
    model = saved(tf.ViTForImageClassification(config), tmp_path)
    tokens.main("photos", model, str(tmp_path / "photos"), [0.6], steps=2, seconds=0, out=tmp_path)
    printed = capsys.readouterr().out
    assert column(printed, "method") == ["stock", "bids at 0.6", "ToMe"]
    assert float(column(printed, "FLOPs")[1]) == pytest.approx(
        float(column(printed, "FLOPs")[2]), abs=0.02
    )


def test_tokens_rerank(tmp_path, capsys):
    rows = {
        "question": WORDS[5:] * 2,
        "context": [" ".join(WORDS[5:n] * 3) for n in range(6, 12)] * 2,
    }
    for split in "train", "test":
        datasets.Dataset.from_dict(rows).to_parquet(tmp_path / "pairs" / f"{split}.parquet")
    model = saved(tf.BertForSequenceClassification(tf.BertConfig(**TEXT, num_labels=1)), tmp_path)
    tokens.main(
        "reranking", model, str(tmp_path / "pairs"), [0.7, 1], steps=2, seconds=0, out=tmp_path
    )
    stock, _, full = column(capsys.readouterr().out, "mean reciprocal rank")
    assert stock == full


def test_tome_with_no_merges_is_the_stock_model():
    model, pixels = DENSE["vit"][0]().eval(), torch.randn(2, 3, 8, 8)
    assert_close(ToMe(model, 1.1)(pixels), model(pixels).logits)
