import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from architectures import text
from test_served import SIZE, apart, served
from torch import nn

import bidroute
from bidroute import set_runtime

pytestmark = pytest.mark.own_device
IMAGE = SIZE | {"image_size": 8, "patch_size": 2}


@pytest.fixture
def fused(monkeypatch):
    """The edges of the samples in each call of the kernel."""
    from bidroute.kernels.cpu.int8_block import Int8Block

    calls, call = [], Int8Block.__call__
    monkeypatch.setattr(Int8Block, "__call__", lambda *a: calls.append(list(a[2])) or call(*a))
    return calls


def images():
    return {"pixel_values": torch.randn(3, 3, 8, 8)}


def shaken(model):
    """No two norms are alike, and no bias is zero."""
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return set_runtime(model.eval(), "torch-int8")


@pytest.mark.parametrize(
    ("config", "draw", "blocks"),
    [
        (tf.BertConfig(**SIZE), text, 2),
        (tf.RobertaConfig(**SIZE, hidden_act="gelu_new"), text, 2),
        (tf.DistilBertConfig(dim=32, hidden_dim=64, n_layers=2, n_heads=2, vocab_size=30), text, 2),
        (tf.ViTConfig(**IMAGE), images, 2),
        (tf.Dinov2Config(**IMAGE), images, 2),
        (tf.CLIPVisionConfig(**IMAGE), images, 2),
        (tf.CLIPTextConfig(**SIZE), text, 0),
        (tf.BertConfig(**SIZE, is_decoder=True, use_cache=False), text, 0),
        (tf.BertConfig(**SIZE, hidden_act="relu6"), text, 0),
        (tf.RoFormerConfig(**SIZE), text, 0),
        (tf.MPNetConfig(**SIZE), text, 0),
        (tf.ModernBertConfig(**SIZE, pad_token_id=0), text, 0),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_the_usual_block_is_fused_and_any_other_keeps_its_own_code(config, draw, blocks, fused):
    model, batch = shaken(tf.AutoModel.from_config(config)), draw()
    assert served(model, **batch)
    assert len(fused) == blocks
    batch.pop("attention_mask", None)
    assert served(model, **batch)
    assert len(fused) == 2 * blocks


class Block(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.first, self.second, self.twist = nn.LayerNorm(32), nn.LayerNorm(32), twist
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x, mask=None, shift=None):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if self.twist == "window":
            places = torch.arange(x.shape[1])
            mask = (places[:, None] - places).abs() < 12
        q = q if shift is None else q + shift
        causal = self.twist == "causal"
        y = F.scaled_dot_product_attention(q * 3, k, v, mask, is_causal=causal)
        x = x + self.out(y.transpose(1, 2).flatten(2)) * (0.5 if self.twist == "half" else 1)
        hidden = F.relu(self.up(self.second(x)))
        return x + self.down(hidden.clamp(max=50) if self.twist == "clamp" else hidden)


@pytest.mark.parametrize("twist", [None, "window", "causal", "half", "clamp"])
def test_a_twist_that_a_few_tokens_would_hide_rules_fusing_out(twist, fused):
    assert served(shaken(Block(twist)), torch.randn(2, 40, 32))
    assert len(fused) == (twist is None)


def test_calls_that_the_kernel_cannot_make_go_to_the_block(fused):
    model, x = shaken(Block()), torch.randn(2, 9, 32)
    keys = torch.rand(2, 1, 1, 9) < 0.7
    assert served(model, x, torch.ones(1, 1, 9, 9).tril() > 0)
    assert served(model, x, torch.randn(2, 2, 1, 9))
    assert served(model, x, shift=torch.zeros(16))
    with model.up.register_forward_hook(lambda *_: torch.zeros(2, 9, 48)):
        assert served(model, x)
    assert not fused
    for mask in keys, keys.expand(2, 1, 9, 9).contiguous(), torch.randn(1, 1, 1, 9):
        assert served(model, x, mask)
    assert len(fused) == 3
    with pytest.raises(RuntimeError):
        apart(model, torch.randn(2, 9, 33))


def test_a_forward_that_is_patched_later_is_not_passed_by(fused):
    model, x = shaken(Block()), torch.randn(2, 9, 32)
    assert served(model, x)
    model.up.forward = lambda x: x.new_ones(2, 9, 48)
    assert served(model, x)
    assert len(fused) == 1


def test_a_sample_does_not_depend_on_its_batch():
    model, batch = shaken(tf.BertModel(tf.BertConfig(**SIZE))), text()
    with torch.no_grad():
        alone = model(batch["input_ids"][1:2, :3])[0]
        torch.testing.assert_close(model(**batch)[0][1:2, :3], alone)


def test_tokens_that_bid_reach_the_kernel_end_to_end(fused):
    model, batch = tf.BertForSequenceClassification(tf.BertConfig(**SIZE)).eval(), text()
    bidroute.convert(model, [batch], target_compute=0.8, route="tokens", steps=2)
    bidroute.set_compute(set_runtime(model, "torch-int8"), 1)
    assert served(model, **batch)
    assert fused == [[0, *batch["attention_mask"].sum(1).cumsum(0).tolist()]] * 2


class Windowed(Block):
    def forward(self, x):
        return super().forward(x.view(-1, min(x.shape[1], 16), 32)).view(x.shape)


class Gated(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("gate", torch.ones(32))

    def forward(self, x):
        return super().forward(x) * self.gate


def test_it_follows_the_length_an_attribute_and_a_buffer(fused):
    windowed, plain, gated = (shaken(kind()) for kind in (Windowed, Block, Gated))
    for length in 7, 64:
        assert served(windowed, torch.randn(2, length, 32))
    assert len(fused) == 1
    x = torch.randn(2, 9, 32)
    assert all(served(model, x) for model in (plain, gated))
    plain.twist = "causal"
    gated.gate[:16] = 0
    assert all(served(model, x) for model in (plain, gated))
    assert len(fused) == 2


def test_an_adapter_that_is_off_at_first_is_not_lost():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
    model, x = shaken(peft.get_peft_model(Block(), config)), torch.randn(2, 9, 32)
    with model.disable_adapter():
        assert served(model, x)
    assert served(model, x)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(
    "options",
    [{"batch_first": True}, {"activation": "gelu", "norm_first": True, "bias": False}],
)
def test_torchs_own_encoder_is_fused_and_keeps_its_padding(options, fused):
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, **options), 2).eval()

    model, x = shaken(build()), torch.randn(5, 5, 32)
    hidden = torch.arange(5) >= torch.tensor([5, 2, 3, 1, 4])[:, None]
    assert served(model, x)
    assert served(model, x, src_key_padding_mask=hidden)
    apart(model, x, nn.Transformer.generate_square_subsequent_mask(5))
    assert len(fused) == 4
    assert (
        bidroute.restore(build(), model.state_dict()).use_nested_tensor == build().use_nested_tensor
    )
