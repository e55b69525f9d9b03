import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from architectures import DENSE, IMAGE, TEXT, images, text
from builders import assert_same, interrupted_at, snapshot
from tiers import further
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import bidroute
from bidroute import MixtureOfExperts, budget, convert, restore, set_compute, track
from bidroute.layers import TokenAuction

PATCHES = IMAGE | {"patch_size": 2}
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


class FusedBlock(nn.Module):
    """A block as timm writes one."""

    def __init__(self, dim=16):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(dim), nn.Linear(dim, 3 * dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 48), nn.GELU(), nn.Linear(48, dim))

    def attend(self, x, attn_mask, is_causal):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal)
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x, attn_mask=None, is_causal=False):
        x = x + self.attend(x, attn_mask, is_causal)
        return x + self.mlp(x)


class Own(nn.Module):
    def __init__(self, block=FusedBlock):
        super().__init__()
        self.blocks = nn.Sequential(block(), block(), block())

    def forward(self, x, **options):
        for block in self.blocks:
            x = block(x, **options)
        return x


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 40, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)


def sequences(batch_first=True):
    padding, x = text()["attention_mask"] == 0, torch.randn(16, 9, 16)
    return {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": padding}


MODELS = {
    **{name: DENSE[name] for name in ("bert", "roberta", "distilbert", "whisper")},
    "vit": (lambda: tf.ViTForImageClassification(tf.ViTConfig(**PATCHES)), images),
    "deit": (lambda: tf.DeiTModel(tf.DeiTConfig(**PATCHES)), images),
    "dinov2": (lambda: tf.Dinov2Model(tf.Dinov2Config(**PATCHES)), images),
    "clip": (lambda: tf.CLIPVisionModel(tf.CLIPVisionConfig(**PATCHES)), images),
    "siglip": (lambda: tf.SiglipVisionModel(tf.SiglipVisionConfig(**PATCHES)), images),
    "timm": (Own, lambda: {"x": torch.randn(16, 20, 16)}),
    "torch": (lambda: encoder(True), sequences),
    "torch-length-first": (lambda: encoder(False), lambda: sequences(False)),
}


@cache
def _pair(name, route):
    torch.manual_seed(0)
    stock, batch = MODELS[name][0]().eval(), MODELS[name][1]()
    options = {"target_compute": 0.75, "steps": 3, "num_experts": 6, "route": route}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bidroute.routes.exchange, "_WORTHWHILE", 1e9)  # Keep the experts.
        return stock, convert(copy.deepcopy(stock), [batch], **options), batch


def pair(name, route="tokens"):
    """A stock model, its conversion, and the batch that it was converted on."""
    return copy.deepcopy(_pair(name, route))


def main(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def real(output, batch):
    mask = batch.get("attention_mask")
    if "src" in batch:
        mask = ~batch["src_key_padding_mask"]
        mask = mask if mask.shape == output.shape[:2] else mask.T
    return output if mask is None or mask.shape != output.shape[:2] else output[mask.bool()]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_meets_the_budget_comes_back_and_is_the_original_at_full_compute(name):
    stock, model, batch = pair(name)
    with track(model) as usage:
        routed = main(model(**batch))
    expected = main(stock(**batch))
    assert usage.compute == pytest.approx(0.75, abs=0.03)
    assert routed.shape == expected.shape
    assert not torch.allclose(real(routed, batch), real(expected, batch), **CLOSE)
    assert_same(main(restore(stock, model.state_dict())(**batch)), routed)
    set_compute(model, 1)
    assert_close(real(main(model(**batch)), batch), real(expected, batch), **CLOSE)


@pytest.mark.parametrize("route", ["tokens", "both"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sample_fares_the_same_alone_and_in_any_padded_batch(route, side):
    _, model, _ = pair("bert", route)
    # Long enough to be split into groups, with the same positions on either side.
    lengths = torch.tensor([70, 1, 2, 3, 4, 9, 33, 68, 5])
    mask, ids = torch.arange(72) < lengths[:, None], torch.randint(3, 30, (9, 72))
    places = torch.arange(72).expand(9, -1)
    shift = (places + lengths[:, None]) % 72 if side == "left" else places
    together = model(ids.gather(1, shift), mask.gather(1, shift).long(), position_ids=shift)[0]
    with torch.no_grad():  # Samples now go end to end.
        packed = model(ids.gather(1, shift), mask.gather(1, shift).long(), position_ids=shift)[0]
    assert_close(packed, together, **CLOSE)
    for row, length in enumerate(lengths):
        alone = model(ids[row : row + 1, :length])[0][0]
        assert_close(together[row][mask.gather(1, shift)[row]], alone, **CLOSE)


def test_long_samples_get_more_rounds_whatever_their_company():
    _, model, _ = pair("torch")
    lengths, x = torch.tensor([530, 500]), torch.randn(2, 530, 16)
    padding = torch.arange(530) >= lengths[:, None]
    together = model(x, src_key_padding_mask=padding)
    assert_close(together[1, :500], model(x[1:, :500])[0], **CLOSE)
    model.layers[0].token_auction.auction.price.fill_(1e30)
    with track(model) as usage:
        model(x, src_key_padding_mask=padding)
    assert usage.layers["layers.0.token_auction"].won.sum((1, 2)).tolist() == [134, 251]


def test_padding_that_the_model_reads_is_computed():
    stock = tf.SiglipTextModel(tf.SiglipTextConfig(**TEXT, bos_token_id=1, eos_token_id=1)).eval()
    batch = text()
    unpadded = {"input_ids": batch["input_ids"]}
    model = convert(copy.deepcopy(stock), [unpadded], target_compute=0.8, steps=3, route="tokens")
    set_compute(model, 1)
    assert_close(model(**batch).pooler_output, stock(**batch).pooler_output, **CLOSE)


@pytest.mark.parametrize("route", ["tokens", "both"])
def test_flops_are_those_that_torch_counts(route):
    _, model, _ = pair("bert", route)
    model.set_attn_implementation("eager")  # whose scores the counter sees
    ids = torch.randint(3, 30, (1, 41))
    with FlopCounterMode(display=False) as counter, track(model) as usage:
        model(ids)
    pooler = 2 * 16 * 16
    assert usage.flops + pooler == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert usage.item_flops.shape == ids.shape
    assert usage.item_flops.sum() == pytest.approx(usage.flops)


@pytest.mark.own_device
def test_padding_costs_no_flops():
    _, model, _ = pair("distilbert")
    ids, counts = torch.randint(3, 30, (1, 60)), []
    for length in 20, 60:
        with FlopCounterMode(display=False) as counter:
            model(ids[:, :length], (torch.arange(length) < 20).long()[None])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_hidden_states_keep_their_shapes_at_another_resolution():
    stock, model, _ = pair("vit")
    options = {"output_hidden_states": True, "interpolate_pos_encoding": True}
    pixels = torch.randn(3, 3, 12, 16)
    bidroute.calibrate(model, [{"pixel_values": pixels, "interpolate_pos_encoding": True}])
    bidroute.set_compute(model, 0.7)
    with track(model) as usage:
        ours, theirs = (each(pixels, **options).hidden_states for each in (model, stock))
    assert [h.shape for h in ours] == [h.shape for h in theirs]
    carriers = list(usage.layers.values())[-1].carriers
    assert_same(ours[-1], ours[-1].gather(1, carriers[..., None].expand_as(ours[-1])))
    assert usage.compute < 0.95


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"attn_mask": torch.ones(1, 1, 20, 20, dtype=torch.bool).tril()}],
)
def test_a_call_that_needs_every_token_gets_them(options):
    stock, model, batch = pair("timm")
    with pytest.warns(UserWarning, match="runs on every token"), track(model) as usage:
        assert_close(model(**batch, **options), stock(**batch, **options))
    assert usage.compute == 1


class Windowed(FusedBlock):
    def attend(self, x, attn_mask, is_causal):
        places = torch.arange(x.shape[1])
        bias = torch.where((places[:, None] - places).abs() < 30, 0, -torch.inf)
        return super().attend(x, bias if attn_mask is None else bias + attn_mask, False)


class Deaf(FusedBlock):
    def attend(self, x, attn_mask, is_causal):
        return super().attend(x, None, False)


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        DENSE["llama"],
        DENSE["gpt2"],
        (lambda: tf.DebertaV2Model(tf.DebertaV2Config(**TEXT)), text),
        (lambda: tf.CLIPTextModel(tf.CLIPTextConfig(**TEXT)), lambda: text()["input_ids"]),
        (lambda: Own(Windowed), lambda: {"x": torch.randn(2, 64, 16)}),
        DENSE["t5"],
        (lambda: pair("timm")[1], MODELS["timm"][1]),
    ],
)
def test_a_model_with_no_stack_that_qualifies_is_refused_and_untouched(build, draw):
    model = build()
    before = snapshot(model), str(model)
    with pytest.raises(ValueError, match=r'(?s)route="experts".*left '):
        convert(model, [draw()], target_compute=0.5, route="tokens")
    assert_same(snapshot(model), before[0])
    assert str(model) == before[1]


def test_an_argument_that_a_block_ignores_is_not_taken_for_its_mask_in_16_bits():
    model, x = Own(Deaf).bfloat16(), torch.randn(2, 20, 16).bfloat16()
    convert(model, [x], target_compute=0.8, steps=2, route="tokens")
    assert model.blocks[0].token_auction.block.convention.mask == ""


def test_a_list_whose_modules_name_no_argument_is_passed_over():
    class Wrapper(Own):
        def forward(self, *inputs):
            return super().forward(*inputs)

    model = nn.Sequential(Wrapper(), Own())
    convert(model, [torch.randn(2, 20, 16)], target_compute=0.8, steps=2, route="tokens")
    assert isinstance(model[0].blocks[0].token_auction, TokenAuction)


def test_a_stack_that_does_not_qualify_is_left_with_its_reason(caplog):
    build, draw = DENSE["whisper"]
    with caplog.at_level(logging.INFO, "bidroute"):
        convert(build(), [draw()], target_compute=0.8, steps=2, route="tokens")
    assert "model.encoder.layers (1 blocks)" in caplog.text
    assert "left model.decoder.layers: its blocks fill a cache" in caplog.text


@pytest.mark.parametrize("fatal_call", [8, 20, 30])
def test_an_interruption_leaves_the_model_as_it_was(fatal_call):
    model, x, forward = Own(), torch.randn(8, 20, 16), interrupted_at(fatal_call)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        convert(
            model, [x], target_compute=0.5, steps=2, tune_steps=3, route="tokens", forward=forward
        )
    assert_same(snapshot(model), before)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


class Pooled(Own):
    """Reads only the tokens whose first feature is large."""

    def forward(self, x):
        return (super().forward(x) * (x[..., :1] > 0.8)).sum(1)


def error_of(stock, x, **options):
    batches = [torch.randn(32, 20, 16) for _ in range(8)]
    model = convert(copy.deepcopy(stock), batches, target_compute=0.6, **options)
    with track(model) as usage:
        error = F.mse_loss(model(x), stock(x)).item()
    assert usage.compute == pytest.approx(0.6, abs=0.03)
    return error


def test_fitting_spares_the_tokens_that_matter():
    stock, x = Pooled().eval(), torch.randn(256, 20, 16)
    unfitted, fitted = (error_of(stock, x, route="tokens", steps=steps) for steps in (2, 60))
    assert fitted < 0.5 * unfitted


class Averaged(Own):
    def forward(self, x):
        return super().forward(x).square().mean(1)


def test_tuning_makes_up_for_what_joining_loses():
    stock, x = Averaged().eval(), torch.randn(256, 20, 16)
    frozen, tuned = (
        error_of(stock, x, route="tokens", steps=2, tune_steps=steps, tune_lr=3e-3)
        for steps in (0, 40)
    )
    assert tuned < 0.9 * frozen


@pytest.mark.exhaustive
def test_both_beats_tokens_where_experts_help():
    stock, x = Own().eval(), torch.randn(256, 20, 16)
    tokens, both = (
        error_of(stock, x, route=r, steps=10, num_experts=6) for r in ("tokens", "both")
    )
    assert both < 0.7 * tokens


def test_both_drops_the_experts_where_they_do_not():
    def alike():  # Each sample repeats two tokens, which join at no loss.
        return torch.randn(32, 2, 16).repeat_interleave(10, 1)

    model = convert(Own(), [alike()], target_compute=0.5, steps=3, route="both")
    assert not any(isinstance(module, MixtureOfExperts) for module in model.modules())
    assert sum(isinstance(module, TokenAuction) for module in model.modules()) == 3


@pytest.mark.parametrize("route", ["tokens", "both"])
def test_each_sample_can_have_its_own_budget(route):
    _, model, _ = pair("bert", route)
    mask = (torch.arange(170) < torch.tensor([9, 170, 20])[:, None]).long()
    ids, budgets = torch.randint(3, 30, (3, 170)), [0.7, 1.0, 0.85]
    with budget(model, torch.tensor(budgets, dtype=torch.float64)):
        together = model(ids, mask)[0]
    for row, compute in enumerate(budgets):
        set_compute(model, compute)
        assert_close(together[row], model(ids, mask)[0][row], **CLOSE)


def test_it_can_be_copied_served_by_threads_and_autocast():
    _, model, _ = pair("timm")
    inputs = [torch.randn(3, n, 16) for n in range(10, 26)]
    expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), expected)
    assert_same(pickle.loads(pickle.dumps(model))(inputs[0]), expected[0])
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        assert (model(inputs[0]) - expected[0]).abs().median() < 0.02
    assert (model.bfloat16()(inputs[0].bfloat16()) - expected[0]).abs().median() < 0.02


@pytest.mark.parametrize(
    ("name", "fullgraph"), [("bert", True), *further(("vit", True), ("bert", False))]
)
def test_it_compiles_and_budgets_do_not_recompile(name, fullgraph):
    torch.compiler.reset()
    _, model, batch = pair(name)
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
    with torch.no_grad():
        assert_close(main(compiled(**batch)), main(model(**batch)), **CLOSE)
        with (
            torch.compiler.set_stance("fail_on_recompile" if fullgraph else "default"),
            budget(model, 0.9),
        ):
            assert_close(main(compiled(**batch)), main(model(**batch)), **CLOSE)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradients_are_the_same_under_checkpointing(reentrant):
    _, model, batch = pair("roberta")
    results, other = [], text()
    for _ in range(2):
        torch.manual_seed(0)
        model.train().zero_grad()
        (model(**batch).logits * model(**other).logits).sum().backward()
        results.append([p.grad.clone() for p in model.parameters() if p.requires_grad])
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*results)


@pytest.mark.parametrize("route", ["tokens", "both"])
def test_the_controller_steers_it_through_fine_tuning(route):
    _, model, _ = pair("timm", route)
    controller = bidroute.LagrangianComputeController(model.train(), 0.5)
    optimizer, computes, losses = torch.optim.Adam(model.parameters(), 3e-3), [], []
    for _ in range(60):
        x = torch.randn(32, 20, 16)
        losses.append((model(x) - x.mean(1, True)).square().mean())
        (losses[-1] + controller.penalty()).backward()
        optimizer.step()
        optimizer.zero_grad()
        controller.step()
        computes.append(controller.compute)
    assert torch.tensor(computes[40:]).mean() == pytest.approx(0.5, rel=0.05)
    assert losses[-1] < 0.8 * losses[10]


@pytest.mark.own_device
@pytest.mark.parametrize(("name", "route"), [("vit", "tokens"), ("bert", "both")])
def test_save_pretrained_gives_the_stock_model_and_ours(name, route, tmp_path):
    stock, model, batch = pair(name, route)
    model.save_pretrained(tmp_path)
    assert_close(bidroute.hf.from_pretrained(tmp_path)(**batch)[0], model(**batch)[0])
    assert_close(type(stock).from_pretrained(tmp_path)(**batch)[0], stock(**batch)[0], **CLOSE)


def test_padding_that_is_read_costs_no_more_than_in_the_stock_model():
    stock, model, _ = pair("bert")  # Its pooler reads the first place.
    ids, mask, counts = (
        torch.randint(3, 30, (2, 60)),
        (torch.arange(60) >= 9).long().repeat(2, 1),
        [],
    )
    bidroute.calibrate(model, [(ids, mask)])
    bidroute.set_compute(model, 0.7)
    for each in stock, model:
        with FlopCounterMode(display=False) as counter:
            each(ids, mask)
        counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    assert counts[1] < counts[0]


def test_attention_maps_that_the_config_asks_for_have_every_token():
    stock, model, batch = pair("vit")
    for each in stock, model:
        each.set_attn_implementation("eager")
        each.config.output_attentions = True
    with pytest.warns(UserWarning, match="output_attentions"):
        assert_close(model(**batch).attentions, stock(**batch).attentions)


def test_a_copy_between_blocks_changes_nothing_and_an_edit_is_heeded():
    _, model, batch = pair("timm")
    expected = model(**batch)
    with model.blocks[0].register_forward_hook(lambda _, args, y: y.clone()):
        assert_same(model(**batch), expected)
    noise = torch.randn_like(expected)
    with budget(model, 1), model.blocks[0].register_forward_hook(lambda _, args, y: y + noise):
        assert_close(model(**batch), model.blocks[1:](model.blocks[0](batch["x"]).clone()))


def test_hidden_states_load_as_plain_tensors(tmp_path):
    _, model, batch = pair("vit")
    with torch.no_grad():
        torch.save(
            states := model(**batch, output_hidden_states=True).hidden_states, tmp_path / "h"
        )
    assert_same(torch.load(tmp_path / "h", weights_only=True), states)


def test_the_users_batches_stay_as_they_were_and_a_hopeless_budget_fails_at_once():
    x = torch.randn(8, 20, 16)
    convert(Own(), [x], target_compute=0.6, steps=2, route="tokens")
    assert not x.requires_grad
    with pytest.raises(ValueError, match="out of reach"):
        convert(Own(), [x], target_compute=0.1, steps=10**6, route="tokens")


@pytest.mark.own_device
def test_an_offloaded_model_has_its_dial_and_counts(tmp_path):
    _, model, batch = pair("vit")
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["vit.embeddings", "vit.layers.0", "vit.layernorm", "classifier"], "cpu")
    options = {"device_map": places | {"vit.layers.1": "disk"}, "offload_folder": tmp_path}
    results = []
    for each in model, bidroute.hf.from_pretrained(tmp_path / "model", **options):
        set_compute(each, 0.8)
        with track(each) as usage:
            results.append((each(**batch).logits, usage.flops))
    assert_close(*results)


def test_a_sample_that_is_all_padding_is_neither_checked_nor_judged():
    stock, batch = DENSE["roberta"][0]().eval(), text()
    batch["attention_mask"][[0, 5]] = 0
    model = convert(copy.deepcopy(stock), [batch], target_compute=0.8, steps=3, route="tokens")
    assert bidroute.compare(model, [batch], [1]).rows[1].loss < 1e-6
    set_compute(model, 1)
    present = batch["attention_mask"].any(1)
    assert_close(model(**batch).logits[present], stock(**batch).logits[present], **CLOSE)


@pytest.mark.parametrize("seed", range(4))
def test_it_fits_where_joining_changes_the_output_by_less_than_rounding(seed):
    torch.manual_seed(seed)
    model, batch = MODELS["vit"][0]().eval(), images()
    model.vit.embeddings.position_embeddings.data[..., 3] += 300
    convert(model, [batch], target_compute=0.7, steps=6, route="tokens")
    assert model(**batch).logits.isfinite().all()


@pytest.mark.parametrize("route", ["tokens", "experts"])
def test_a_model_may_return_its_loss_first(route):
    stock = DENSE["roberta"][0]().eval()
    batch = text() | {"labels": torch.randint(2, (16,)), "return_dict": False}
    model = convert(copy.deepcopy(stock), [batch], target_compute=0.8, steps=3, route=route)
    set_compute(model, 1)
    assert_close(model(**batch), stock(**batch), **CLOSE)


def test_the_padding_of_a_block_that_returns_a_tuple_is_skipped_too():
    class Returning(FusedBlock):
        def forward(self, x, attn_mask=None):
            return super().forward(x, attn_mask), None

    class Model(Own):
        def forward(self, x, attention_mask):
            for block in self.blocks:
                x, _ = block(x, attention_mask.bool()[:, None, None])
            return (x * attention_mask[..., None]).sum(1)

    batch = {"x": torch.randn(16, 9, 16), "attention_mask": text()["attention_mask"]}
    model = convert(Model(Returning), [batch], target_compute=0.8, steps=2, route="tokens")
    assert model.blocks[0].token_auction.block.convention.unread == "both"
