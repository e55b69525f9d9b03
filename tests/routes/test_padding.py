import copy

import pytest
import torch
import transformers as tf
from architectures import DENSE, TEXT, text
from builders import assert_same, mlp
from tiers import further
from torch import nn
from torch.testing import assert_close

from bidroute import convert, restore, set_compute, track, unbind_mask
from bidroute.checkpoint import records
from bidroute.core.layer import routed_layers

PADDED = TEXT | {"pad_token_id": 0}
MODELS = {
    "llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**PADDED)), ["both"] * 2),
    "pools its last token": (
        lambda: tf.LlamaForSequenceClassification(tf.LlamaConfig(**PADDED)),
        ["both"] * 2,
    ),
    "pools its first position": (lambda: tf.BertModel(tf.BertConfig(**PADDED)), ["right"] * 2),
    "pools its last position": (
        lambda: tf.SiglipTextModel(tf.SiglipTextConfig(**PADDED, bos_token_id=1, eos_token_id=1)),
        ["left"] * 2,
    ),
    "convolves": (
        lambda: tf.ConvBertModel(tf.ConvBertConfig(**PADDED, embedding_size=16)),
        [None] * 2,
    ),
    "chunks": (
        lambda: tf.BertModel(tf.BertConfig(**PADDED, chunk_size_feed_forward=3)),
        [None] * 2,
    ),
    "flattens": (
        lambda: tf.OPTForCausalLM(tf.OPTConfig(**PADDED, ffn_dim=48, word_embed_proj_dim=16)),
        ["both"] * 2,
    ),
    "is length first": (
        lambda: tf.XLNetModel(
            tf.XLNetConfig(vocab_size=30, d_model=16, n_layer=2, n_head=2, d_inner=48)
        ),
        ["both"] * 2,
    ),
}


def quickly(model, batch, **options):
    return convert(model.eval(), [batch], target_compute=0.3, steps=2, num_experts=6, **options)


def sides(model):
    return [
        layer.context.bound_mask and layer.context.bound_mask.side
        for layer in routed_layers(model).values()
    ]


def unpadded(rows=9):
    return {"input_ids": torch.randint(3, 30, (rows, 9))}


@pytest.mark.parametrize("name", MODELS)
def test_padding_on_either_side_changes_no_answer_though_the_batches_had_none(name):
    build, expected = MODELS[name]
    model = quickly(build(), unpadded())
    assert sides(model) == expected
    plain, fresh = unbind_mask(copy.deepcopy(model)), restore(build().eval(), model.state_dict())
    for flips in [], [1]:
        batch = {key: value[:9].flip(flips) for key, value in text().items()}
        real = batch["attention_mask"].bool()
        batch["input_ids"] *= real
        ours, theirs = model(**batch), plain(**batch)
        assert_same(fresh(**batch)[0], ours[0])
        for key in {"logits", "last_hidden_state", "pooler_output"} & ours.keys():
            part = real if ours[key].ndim == 3 else ...
            assert_close(ours[key][part], theirs[key][part], atol=1e-4, rtol=1e-4)


def test_one_flattened_sample_does_not_settle_the_layout():
    model = quickly(Flattening(), (torch.randn(1, 9, 12),))
    (layer,) = routed_layers(model).values()
    assert layer.context.bound_mask.batch_first is None
    (layer,) = routed_layers(quickly(Flattening(), (torch.randn(2, 9, 12),))).values()
    assert layer.context.bound_mask.batch_first is False


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp(48)

    def forward(self, x, attention_mask=None):
        rows = self.mlp(x.transpose(0, 1).flatten(0, 1))
        return rows.unflatten(0, (x.shape[1], -1)).transpose(0, 1)


def mean(model, batch):
    return model(**batch)[0].mean(1)


def masked_mean(model, batch):
    mask = batch["attention_mask"][..., None]
    return (model.forward(**batch)[0] * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("forward", "side"), [(mean, None), (masked_mean, "both")])
def test_the_users_own_pooling_counts_and_their_batch_stays_as_it_was(forward, side, dtype):
    batch = unpadded() | {"attention_mask": torch.ones(1, 9, dtype=torch.long).expand(9, 9)}
    before = copy.deepcopy(batch)
    model = tf.BertModel(tf.BertConfig(**TEXT), add_pooling_layer=False).to(dtype)
    assert sides(quickly(model, batch, forward=forward)) == [side] * 2
    assert_same(batch, before)


def test_a_gap_in_the_mask_that_the_user_reads_is_run():
    def read_the_gap(model, batch):
        return model(**batch)[0][:, 4]

    batch = unpadded() | {"attention_mask": torch.ones(9, 9).index_fill(1, torch.tensor(4), 0)}
    assert sides(quickly(DENSE["llama"][0](), batch, forward=read_the_gap)) == [None] * 2


class Translator(nn.Module):
    """One module with two streams of tokens, and a mask for the first."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = mlp(48), mlp(48)

    def forward(self, target, source, attention_mask):
        context = (self.encode(source) * attention_mask[..., None]).sum(1, keepdim=True)
        return self.decode(target + context)


def test_a_target_as_long_as_the_source_does_not_get_its_mask():
    batch = *torch.randn(2, 16, 9, 12), text()["attention_mask"]
    assert sides(quickly(Translator(), batch)) == ["both", None]


def test_an_encoder_gets_its_mask_though_the_batches_had_none():
    model = quickly(DENSE["t5"][0](), unpadded() | {"decoder_input_ids": unpadded()["input_ids"]})
    assert sides(model) == ["both", "both"]


def test_chunks_that_are_switched_on_later_run_whole():
    model, batch = quickly(DENSE["bert"][0](), text()), text()
    real, expected = batch["attention_mask"].bool(), model(**batch)[0]
    for block in model.encoder.layer:
        block.chunk_size_feed_forward = 3
    assert_close(model(**batch)[0][real], expected[real], atol=1e-4, rtol=1e-4)


def test_a_finite_bias_in_torchs_mask_is_no_padding():
    model = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True)
    x, bias = torch.randn(2, 3, 16), torch.tensor([[0, -1, -torch.inf], [0, 0, -2]])
    set_compute(quickly(model, x), 1)
    with track(model) as usage:
        model(x, src_key_padding_mask=bias)
    assert [layer.items for layer in usage.layers.values()] == [5]


def test_a_mask_saved_as_an_argument_and_a_depth_opens():
    build = DENSE["llama"][0]
    state = quickly(build(), text()).state_dict()
    for key in [key for key in state if key.endswith("mixture.bidroute")]:
        state[key] = records.amended(state[key], mask=records.read(state[key])["mask"][:2])
    assert sides(restore(build(), state)) == ["both"] * 2


@pytest.mark.parametrize("strict", [False, *further(True)])
def test_an_export_with_free_sizes_keeps_the_mask(strict):
    model, free = (
        quickly(DENSE["bert"][0](), text()),
        dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC),
    )
    shapes = dict.fromkeys(["input_ids", "attention_mask"], free)
    exported = torch.export.export(model, (), text(), dynamic_shapes=shapes, strict=strict).module()
    batch = {key: value[:5, :5] for key, value in text().items()}
    assert_close(exported(**batch)[0], model(**batch)[0])
