import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import DENSE, TEXT, text
from builders import assert_same, snapshot
from torch import nn
from torch.testing import assert_close

from bidroute import MixtureOfExperts, convert, set_compute, track


def quickly(model, batch, **options):
    return convert(
        model, [batch], **{"target_compute": 0.5, "steps": 3, "num_experts": 6} | options
    )


def real_positions(output, batch):
    mask = batch.get("attention_mask", torch.empty(0))
    return output[mask.bool()] if mask.shape == output.shape[:2] else output


def routed(model):
    return [name for name, module in model.named_modules() if isinstance(module, MixtureOfExperts)]


@pytest.mark.parametrize("name", DENSE)
def test_a_transformers_model_is_the_same_at_full_compute_and_fares_alike_in_any_batch(name):
    build, draw = DENSE[name]
    model, batch = build().eval(), draw()
    expected = real_positions(model(**batch)[0], batch)
    assert quickly(model, draw()) is model
    assert len(routed(model)) == 2
    with track(model) as usage:
        together = model(**batch)[0]
    assert 0.25 < usage.compute < 0.75
    length = None
    if "attention_mask" in batch:
        assert next(iter(usage.layers.values())).items == batch["attention_mask"].sum()
        length = 3
    padded = "input_ids", "attention_mask"
    alone = model(**{k: v[1:2, :length] if k in padded else v[1:2] for k, v in batch.items()})[0]
    assert_close(alone, together[1:2, : alone.shape[1]], atol=1e-4, rtol=1e-4)
    set_compute(model, 1)
    assert_close(real_positions(model(**batch)[0], batch), expected, atol=1e-4, rtol=1e-4)


class Own(nn.Module):
    """Half a block, with its activation inline and an awkward hidden size."""

    def __init__(self, between=F.gelu):
        super().__init__()
        self.norm, self.between = nn.LayerNorm(16), between
        self.widen, self.narrow = nn.Linear(16, 53), nn.Linear(53, 16, bias=False)

    def forward(self, x):
        return x + self.narrow(
            F.dropout(self.between(self.widen(self.norm(x))), 0.1, self.training)
        )


class Leaky(Own):
    """Its hidden units are used outside the MLP too."""

    def forward(self, x):
        hidden = F.gelu(self.widen(x))
        return self.narrow(hidden) + hidden.sum(-1, keepdim=True)


def encoder(batch_first=True):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 40, batch_first=batch_first), 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(Own(), Own(nn.ReLU(inplace=True))),
        lambda: nn.Sequential(Own(F.silu), Own(lambda x: F.relu(x) ** 2)).bfloat16(),
        encoder,
    ],
)
def test_a_users_own_model_converts_and_keeps_its_modes(build):
    model = build()
    x = torch.randn(8, 5, 16, dtype=next(model.parameters()).dtype)
    with torch.no_grad():
        expected = model.eval()(x)
        quickly(model.train(), x)
        assert all(module.training for module in model.modules())
        set_compute(model.eval(), 1)
        with track(model) as usage:
            assert_close(model(x), expected, atol=torch.finfo(x.dtype).eps * 16, rtol=1e-4)
    assert [layer.items for layer in usage.layers.values()] == [40, 40]


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_stays_routed_and_skips_its_padding(batch_first):
    model, padding = encoder(batch_first).eval(), text()["attention_mask"] == 0
    real = ~padding if batch_first else ~padding.T
    x = torch.randn(*real.shape, 16)
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        set_compute(quickly(model, x), 1)
        with track(model) as usage:
            assert_close(model(x, src_key_padding_mask=padding)[real], expected[real])
    assert [layer.items for layer in usage.layers.values()] == [real.sum()] * 2


def test_a_skipped_expert_contributes_a_constant_near_its_mean():
    model, x = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 16)), torch.randn(99, 16)
    mean = model(x).mean(0)
    set_compute(quickly(model, x), 0)
    assert_close(model(x), model(x[:1]).expand(99, 16))
    assert (model(x[0]) - mean).norm() < 0.05 * mean.norm()


def test_what_cannot_be_converted_is_left_and_reported(caplog):
    head = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))
    model = nn.Sequential(Own(), Leaky(), Own(torch.tanh), Own(), head)
    with caplog.at_level(logging.INFO, "bidroute"):
        quickly(model, torch.randn(40, 16))
    assert routed(model) == ["0.narrow.mixture", "3.narrow.mixture"]
    assert "3.narrow (gelu, 6 experts, dropout 0.1)" in caplog.text
    assert "left 1.narrow: with it replaced, the output changes" in caplog.text
    assert "left 4.2: its output has another width" in caplog.text


@pytest.mark.parametrize("layers", [["encoder.layer.1"], ["*.1.intermediate"], "encoder.layer.1"])
def test_layers_can_be_named(layers):
    model = quickly(DENSE["bert"][0](), text(), layers=layers)
    assert routed(model) == ["encoder.layer.1.output.dense.mixture"]


def interrupt_late(model, batch):
    if torch.is_grad_enabled() and routed(model):
        raise KeyboardInterrupt
    return model(**batch)


def interrupt_tuning(model, batch):
    if torch.is_grad_enabled() and any(
        model.get_submodule(n).experts.up.requires_grad for n in routed(model)
    ):
        raise KeyboardInterrupt
    return model(**batch)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": ["pooler"]}, ValueError, "'pooler'.* encoder.layer.0.output.dense"),
        ({"target_compute": 2}, ValueError, "from 0 to 1, got 2"),
        ({"forward": interrupt_late}, KeyboardInterrupt, None),
        ({"forward": interrupt_tuning, "tune_steps": 2}, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(options, error, message):
    model = DENSE["bert"][0]()
    before = snapshot(model), str(model), model.config.to_dict()
    with pytest.raises(error, match=message):
        quickly(model, text(), **options)
    assert_same(snapshot(model), before[0])
    assert (str(model), model.config.to_dict()) == before[1:]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any("forward" in vars(m) for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())


class Wrapper(nn.Module):
    """Renames the mask, and has an MLP head that sees whole samples."""

    def __init__(self):
        super().__init__()
        self.bert, self.head = DENSE["bert"][0](), Own()

    def forward(self, tokens, keep):
        return self.head(self.bert(tokens, keep)[0][:, 0])


@pytest.mark.parametrize("options", [{}, {"mask": "keep"}])
def test_a_wrapped_model_skips_padding_but_no_sample(options):
    model, batch = Wrapper().eval(), tuple(text().values())
    expected = model(*batch)
    set_compute(quickly(model, batch, **options), 1)
    with track(model) as usage:
        assert_close(model(*batch), expected, atol=1e-4, rtol=1e-4)
    assert [layer.items for layer in usage.layers.values()] == [batch[1].sum()] * 2 + [16]
    with pytest.raises(ValueError, match="no argument 'kept'"):
        quickly(Wrapper(), batch, mask="kept")


@pytest.mark.parametrize("head", ["BertForQuestionAnswering", "BertForSequenceClassification"])
def test_bids_are_fitted_for_spans_and_for_a_lone_score(head):
    labels = 2 if "Question" in head else 1
    model = getattr(transformers, head)(transformers.BertConfig(**TEXT, num_labels=labels))
    quickly(model, tuple(text().values()))
    assert model.get_submodule(routed(model)[-1]).router.bias.any()


def test_a_classifier_that_is_one_mlp_converts():
    model, x = nn.Sequential(nn.Linear(20, 96), nn.ReLU(), nn.Linear(96, 3)), torch.randn(50, 20)
    expected = model(x)
    set_compute(quickly(model, x), 1)
    assert_close(model(x), expected)


def test_a_model_with_no_mlp_is_refused():
    with pytest.raises(ValueError, match="no feed-forward layer"):
        quickly(nn.Linear(4, 4), torch.randn(5, 4))


@pytest.mark.parametrize(("outputs", "learns"), [(2, False), (40, True)])
def test_stand_ins_learn_only_from_a_wide_output_and_keep_full_compute_exact(outputs, learns):
    original, x = nn.Sequential(Own(), nn.Linear(16, outputs)).eval(), torch.randn(256, 16)
    short, long = (quickly(copy.deepcopy(original), x, steps=steps) for steps in (2, 30))
    stand_ins = (model[0].narrow.mixture.experts.down_bias for model in (short, long))
    assert torch.equal(*stand_ins) != learns
    set_compute(long, 1)
    assert_close(long(x), original(x))


def test_one_huge_item_does_not_spoil_the_rest():
    original, x, errors = Own().eval(), torch.randn(512, 16), []
    original.norm = nn.Identity()
    for first in 1, 1e4:
        model = quickly(copy.deepcopy(original), torch.cat([x[:1] * first, x[1:]]))
        set_compute(model, 0)
        errors.append(F.mse_loss(model(x), original(x)))
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # which take different kernels
def test_tuning_brings_a_low_budget_closer_to_the_original(dtype):
    original, x, errors = Own().eval().to(dtype), torch.randn(2048, 16, dtype=dtype), []
    for tune_steps in 0, 60:
        batches = (torch.randn(256, 16, dtype=dtype) for _ in range(200))
        options = {"target_compute": 0.25, "steps": 30, "tune_steps": tune_steps, "tune_lr": 3e-3}
        model = convert(copy.deepcopy(original), batches, **options)
        with track(model) as usage:
            errors.append(F.mse_loss(model(x), original(x)))
        assert usage.compute == pytest.approx(0.25, rel=0.05)
        assert_same(model.norm.state_dict(), original.norm.state_dict())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_generating_with_a_cache_matches_generating_without(name):
    build, draw = DENSE[name]
    model, prompts = quickly(build().eval(), draw()), {k: v[:4].flip(1) for k, v in text().items()}
    options = {"max_new_tokens": 5, "pad_token_id": 0}
    assert_same(*(model.generate(**prompts, **options, use_cache=c) for c in (True, False)))


def test_a_pipeline_runs_the_converted_model():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    model = quickly(DENSE["distilbert"][0]().eval(), text())
    classify = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device=model.device
    )
    with track(model) as usage:
        assert len(classify(["good", "good film"], batch_size=2)) == 2
    assert [layer.items for layer in usage.layers.values()] == [7, 7]


def test_a_converted_model_can_be_copied_compiled_and_served_by_threads():
    inputs = torch.randn(16, 40, 16).unbind()
    model = quickly(nn.Sequential(Own(), Own()).eval(), inputs[0])
    expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), expected)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled:
        assert_close([twin(x) for x in inputs[:2]], expected[:2])


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_converted_model_fine_tunes_under_checkpointing(reentrant):
    model, batch, grads = quickly(DENSE["llama"][0](), text()), text(), []
    for _ in range(2):
        model.zero_grad()
        model(**batch, labels=batch["input_ids"]).loss.backward()
        grads.append([p.grad.clone() for p in model.parameters() if p.requires_grad])
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*grads)
