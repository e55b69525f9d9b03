"""Each estimate against the task that it stands for, on made-up answers whose truth is known."""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from architectures import DENSE, TEXT, text
from torch import nn
from torch.utils._pytree import tree_map

from bidroute._utils.batches import call
from bidroute.routes.outputs import with_padding
from bidroute.search.answers import Unjudgeable, answers_in, kind_of
from bidroute.search.judge import Judge, MetricJudge
from bidroute.search.recombination import recombined


def loss(kind, stock, ours, parts=4):
    def part(output, index):
        return tree_map(lambda t: t.chunk(parts)[index], output)

    judge = Judge(nn.Identity(), lambda _, index: part(stock, index), list(range(parts)), kind)
    return judge(partial(part, ours))


@pytest.mark.parametrize("kind", ["classes", "labels", "text", "scores", "embeddings", "unknown"])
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
    ((_, values, samples),) = answers_in(output, kind, real).values()
    assert (len(values), samples.unique().tolist()) == (rows, list(range(16)))
    if kind == "spans":
        assert values.softmax(-1)[2, 3:].sum() == 0


def test_a_decoders_padding_is_read_from_its_labels():
    model, labels = DENSE["t5"][0](), torch.randint(30, (16, 9))
    labels[:, 2:] = -100
    output, real = with_padding(model, call, text() | {"labels": labels}, None)
    found = answers_in(output, "text", real)
    assert {name: len(each.values) for name, each in found.items()} == {"logits": 32}


def test_what_no_measure_covers_is_refused():
    with pytest.raises(Unjudgeable, match="holds no tensor"):
        answers_in(["a text"], "classes", None)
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
    batches, seen = torch.randn(8, 400, 1).unbind(), []
    judge = Judge(nn.Identity(), lambda _, batch: batch, batches, "scores")
    for shift, runs in (1, 2), (0.1, 8):
        loss = judge(lambda batch: seen.append(batch) or batch + shift, 0.02)  # noqa: B023
        assert (len(seen), loss.estimate) == (runs, pytest.approx(shift**2 / 2, rel=0.1))
        seen.clear()


def test_a_few_long_samples_with_many_labels_are_no_small_sample():
    frames = torch.randn(3, 500, 4)
    assert loss("labels", frames, frames, parts=3).allowance < 1e-3


def boxes():
    return 640 * torch.rand(400, 4)


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("classes", lambda logits, x: (20 * x, logits)),
        ("classes", lambda logits, x: {"logits": x, "gloss_logits": logits, "loss": x}),
        ("classes", lambda logits, x: (x, logits.argmax(1))),
        ("classes", lambda logits, x: logits / 100),
        ("scores", lambda logits, x: torch.cat([x, logits.sigmoid()], 1)),
        ("unknown", lambda logits, x: logits + x[:, :1]),
        ("unknown", lambda logits, x: logits / 100 + x[:, :1]),
        ("unknown", lambda logits, x: torch.cat([x, logits.sigmoid()], 1)),
        ("unknown", lambda logits, x: torch.cat([x + 900, logits + x[:, :1]], 1)),
        ("unknown", lambda logits, x: torch.cat([x, logits], 1).view(8, 50, -1).mT),
    ],
)
def test_no_part_of_an_output_hides_behind_another(kind, output):
    stock, x = 3 * torch.randn(400, 5), boxes()
    assert loss(kind, output(stock, x), output(stock + 2 * torch.randn_like(stock), x)).bound > 0.05
    assert loss(kind, output(stock, x), output(stock + 0.01 * stock.roll(1), x)).estimate < 0.01


@pytest.mark.parametrize("kind", ["classes", "scores", "embeddings"])
def test_an_unknown_output_loses_at_least_what_each_kind_would(kind):
    stock = 3 * torch.randn(400, 16)
    ours = stock + torch.randn_like(stock)
    assert loss("unknown", stock, ours).bound >= loss(kind, stock, ours).bound > 0.01


def test_an_output_of_another_shape_is_lost():
    assert loss("unknown", boxes(), boxes()[:-4]).bound == torch.inf


def test_a_constant_column_is_not_ruined_by_rounding():
    stock = F.pad(boxes(), (0, 2)).index_fill(1, torch.tensor(4), 7)
    assert loss("scores", stock, stock + 1e-5).estimate < 1e-6


@pytest.mark.parametrize("named", [True, False])
def test_pairs_that_share_a_query_are_ranked_beyond_the_first_place(named):
    queries = torch.arange(320) // 16
    within = torch.arange(16.0, 0, -1).repeat(20)
    stock = 100 * queries + within
    ours = 100 * queries + within.where(within == 16, 16 - within)  # The best stays the best.
    ids = torch.stack(
        [0 * queries + 1, queries + 3, 0 * queries + 2, within.long(), 0 * queries + 2], 1
    )

    def run(scores, batch):
        return {
            "logits": scores[batch["rows"], None],
            **({"queries": queries[batch["rows"]]} if named else {}),
        }

    batches = [
        {"rows": rows} | ({} if named else {"input_ids": ids[rows]})
        for rows in torch.arange(320).split(40)
    ]
    found = Judge(nn.Identity(), lambda _, b: run(stock, b), batches, "scores")(partial(run, ours))
    assert found.part == "logits, as rankings"
    assert found.estimate > 0.3


def test_a_model_that_is_sure_of_its_samples_is_judged_on_recombined_ones():
    weights, error = torch.randn(2, 40)
    pool = torch.randn(60_000, 40)
    margins = (pool @ weights).abs() / weights.norm()
    learned, new = pool[(margins > 0.9) & (margins < 1.1)][:2000], pool[:2000]

    def model(x, noise=0.0):
        return 40 * torch.tanh(3 * (x @ (weights + noise * error)) / weights.norm())[:, None]

    def judged(x):
        judge = Judge(nn.Identity(), lambda _, b: model(b), list(x.split(100)), "classes")
        return judge(partial(model, noise=0.15)).estimate, "recombined" in str(judge)

    assert loss("classes", model(learned), model(learned, 0.15)).estimate < 1e-4
    (on_learned, recombines), (on_new, needlessly) = judged(learned), judged(new)
    assert (recombines, needlessly) == (True, False)
    assert on_learned > 0.4 * on_new > 0.01


def test_recombined_texts_keep_their_masks_and_separators():
    batches = []
    for word in 10, 11:
        real = torch.arange(20) < torch.randint(8, 20, (6, 1))
        ids = (word * real).scatter(1, real.sum(1, True) - 1, 2).index_fill(1, torch.tensor(0), 1)
        batches.append({"attention_mask": real.long(), "input_ids": ids})
    for old, new in zip(batches, recombined(batches, "attention_mask"), strict=True):
        changed = old["input_ids"] != new["input_ids"]
        assert new["attention_mask"] is old["attention_mask"]
        assert set(old["input_ids"][changed].tolist() + new["input_ids"][changed].tolist()) == {
            10,
            11,
        }
        assert (changed.sum(1) == (0.2 * old["attention_mask"].sum(1)).round()).all()


@pytest.mark.parametrize("form", [SimpleNamespace, namedtuple("Output", "logits boxes loss"), dict])
def test_every_named_tensor_is_an_answer_but_the_loss(form):
    output = form(logits=torch.ones(4, 3), boxes=torch.ones(4, 4), loss=torch.ones(4))
    found = answers_in(output, "classes", None)
    assert {name: each.kind for name, each in found.items()} == {
        "logits": "classes",
        "boxes": "unknown",
    }


def test_a_long_generation_must_pass_by_itself():
    batches = [torch.randn(tokens, 30) for tokens in [20] * 20 + [80]]
    judge = Judge(nn.Identity(), lambda _, batch: batch, batches, "generated")
    found = judge(lambda batch: batch + 0.3 * torch.randn_like(batch) * (len(batch) == 80))
    assert found.estimate == pytest.approx(0.3**2, rel=0.2)
    assert "long" in found.part


@dataclass
class Extras:
    boxes: torch.Tensor


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("classes", lambda x: (torch.eye(40), Extras(x))),
        ("embeddings", lambda x: {"docs": torch.eye(40), "queries": x}),
        ("unknown", lambda x: {"hidden_states": x.numpy(force=True)}),
        ("unknown", lambda x: F.pad(x, (0, 1), value=-torch.inf)),
        ("unknown", lambda x: F.pad(x > 1, (0, 5000))),
        ("unknown", lambda x: (x, x.mean().view(1))),
        ("classes", lambda x: x[..., None, None].expand(-1, -1, 3, 3)),
        (
            "embeddings",
            lambda x: x[:, :1].exp() * torch.arange(40.0).outer(torch.arange(9.0)).sin(),
        ),
    ],
)
def test_an_odd_output_passes_unchanged_and_fails_when_ruined(kind, output):
    stock, ruined = torch.randn(2, 40, 9)
    judge = Judge(nn.Identity(), lambda *_: output(stock), [0], kind)
    assert judge(lambda _: output(stock)).bound == pytest.approx(0.1 / 40, abs=1e-5)
    assert judge(lambda _: output(ruined)).estimate > 0.05


def test_logits_that_are_not_from_transformers_may_be_any_kind():
    assert kind_of(nn.Identity(), {"logits": torch.ones(2, 3)}) == "unknown"
