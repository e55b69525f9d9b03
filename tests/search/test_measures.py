"""Each estimate against the task that it stands for, on made-up answers whose truth is known."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from architectures import DENSE, TEXT, text
from torch import nn

from bidroute._utils.batches import call
from bidroute.search.answers import Unjudgeable, answers, kind_of, with_padding
from bidroute.search.judge import Judge, MetricJudge


def loss(kind, stock, ours, parts=4):
    batches = list(zip(stock.chunk(parts), ours.chunk(parts), strict=True))
    return Judge(nn.Identity(), lambda _, b: b[0], batches, kind)(lambda b: b[1])


@pytest.mark.parametrize("kind", ["classes", "labels", "text", "scores", "embeddings"])
def test_the_same_answers_lose_nothing_and_broken_ones_everything(kind):
    stock = torch.randn(40, 100)
    assert loss(kind, stock, stock).estimate == pytest.approx(0, abs=1e-6)
    assert loss(kind, stock, stock * torch.nan).bound == torch.inf


@pytest.mark.parametrize("classes", [2, 100])
def test_classes_follow_the_accuracy_of_a_calibrated_model(classes):
    stock = 6 * torch.randn(50_000, classes)
    ours, truth = stock + 0.7 * torch.randn_like(stock), stock.softmax(-1)
    before, after = (truth.gather(1, t.argmax(1, True)).mean() for t in (stock, ours))
    assert 0.6 < loss("classes", stock, ours).estimate / (1 - after / before) < 1.5


def test_text_follows_perplexity():
    stock = 4 * torch.randn(2000, 300)
    ours = stock + 0.3 * torch.randn_like(stock)
    before, after = (F.cross_entropy(t, stock.softmax(-1)).exp() for t in (stock, ours))
    assert loss("text", stock, ours).estimate == pytest.approx(float(after / before - 1), rel=0.1)


def test_scores_follow_correlation_with_the_truth():
    truth = torch.randn(20_000)
    stock = 5 + truth + torch.randn_like(truth)
    ours = stock + 0.3 * torch.randn_like(stock)
    before, after = (torch.stack([truth, t]).corrcoef()[0, 1] for t in (stock, ours))
    assert loss("scores", stock, ours).estimate == pytest.approx(float(1 - after / before), rel=0.2)


def test_embeddings_are_not_flattered_by_what_all_have_in_common():
    common, own, noise = 3 * torch.randn(32), torch.randn(500, 32), 0.3 * torch.randn(500, 32)
    assert F.cosine_similarity(common + own, common + own + noise).mean() > 0.99
    assert loss("embeddings", common + own, common + own + noise).estimate > 0.015


def test_the_commonest_label_does_not_dilute_a_loss():
    stock = torch.zeros(8, 100, 3).index_fill(2, torch.tensor(0), 20)
    stock[:, :2, 1] = 40
    ours = stock.clone()
    ours[:, 0, 1] = 0
    assert loss("labels", stock, ours).estimate > 0.49


def test_the_allowance_shrinks_with_the_sample_and_covers_most_draws():
    stock = 5 * torch.randn(20_000, 10)
    ours = stock + 0.5 * torch.randn_like(stock)
    whole = loss("classes", stock, ours)
    draws = [loss("classes", *pair) for pair in zip(stock.chunk(200), ours.chunk(200), strict=True)]
    assert min(each.allowance for each in draws) > 5 * whole.allowance
    assert sum(each.bound > whole.estimate for each in draws) > 0.85 * len(draws)


@pytest.mark.parametrize(
    ("head", "options", "kind", "rows"),
    [
        ("SequenceClassification", {}, "classes", 16),
        ("SequenceClassification", {"num_labels": 1}, "scores", 16),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}, "labels", 32),
        ("TokenClassification", {}, "labels", 104),
        ("QuestionAnswering", {}, "spans", 32),
        ("MaskedLM", {}, "text", 104),
    ],
)
def test_an_output_says_its_kind_and_padding_is_no_answer(head, options, kind, rows):
    model, batch = getattr(tf, f"BertFor{head}")(tf.BertConfig(**TEXT, **options)), text()
    output, real = with_padding(model, call, tuple(batch.values()), "attention_mask")
    assert kind_of(model, output) == kind
    values, samples = answers(kind, output, real)
    assert (len(values), samples.unique().tolist()) == (rows, list(range(16)))
    if kind == "spans":
        assert values.softmax(-1)[2, 3:].sum() == 0


def test_a_decoders_padding_is_read_from_its_labels():
    model, labels = DENSE["t5"][0](), torch.randint(30, (16, 9))
    labels[:, 2:] = -100
    assert (
        len(answers("text", *with_padding(model, call, text() | {"labels": labels}, None))[0]) == 32
    )


def test_what_no_measure_covers_is_refused():
    with pytest.raises(Unjudgeable, match="pred_boxes"):
        kind_of(nn.Identity(), {"logits": torch.ones(2, 3), "pred_boxes": torch.ones(2, 4)})
    with pytest.raises(Unjudgeable, match=r"output\[0\], output\[1\]"):
        kind_of(nn.Identity(), (torch.ones(2, 3), torch.ones(2, 4)))
    with pytest.raises(ValueError, match="higher is better"):
        MetricJudge(lambda _: 0, None)
    assert MetricJudge(lambda value: value, -20)(-21).bound == pytest.approx(0.05)


@pytest.mark.parametrize(
    "form", [lambda t: t.softmax(-1), lambda t: t.diff()[:, 0], lambda t: t.diff().sigmoid()]
)
def test_probabilities_and_a_lone_logit_are_classes_too(form):
    stock, ours = 2 * torch.randn(2, 100, 2)
    expected = loss("classes", stock, ours).estimate
    assert loss("classes", form(stock), form(ours)).estimate == pytest.approx(expected, rel=1e-3)


def test_scores_may_differ_in_number_from_batch_to_batch():
    batches = [torch.randn(400, width) for width in (3, 5)]
    judge = Judge(nn.Identity(), lambda _, batch: batch, batches, "scores")
    assert judge(lambda batch: batch + 0.2).estimate == pytest.approx(0.02, rel=0.1)


def test_a_clear_failure_is_not_run_to_the_end():
    batches, seen = torch.randn(8, 100, 4).unbind(), []
    judge = Judge(nn.Identity(), lambda _, batch: batch, batches, "scores")
    for shift, runs in (1, 2), (0.1, 8):
        loss = judge(lambda batch: seen.append(batch) or batch + shift, 0.02)  # noqa: B023
        assert (len(seen), loss.estimate) == (runs, pytest.approx(shift**2 / 2, rel=0.1))
        seen.clear()


def test_a_few_long_samples_with_many_labels_are_no_small_sample():
    frames = torch.randn(3, 500, 4)
    assert loss("labels", frames, frames, parts=3).allowance < 1e-3
