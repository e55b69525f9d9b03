import copy
import inspect
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import DENSE
from builders import DIM, Stack, gradients, make_layer, make_stack
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bidroute import (
    BiddingRouter,
    FeedForwardExperts,
    MixtureOfExperts,
    Routing,
    bind_mask,
    track,
    unbind_mask,
)
from bidroute.core.layer import routed_layers
from bidroute.core.masks import real_positions, with_mask
from bidroute.layers import Decision, RoutedLayer

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])


def items_of(model, run, *args, **kwargs):
    with track(model) as usage:
        run(*args, **kwargs)
    return [layer.items for layer in usage.layers.values()]


def items(model, *args, **kwargs):
    return items_of(model, model, *args, **kwargs)


def test_the_mask_reaches_the_layers_by_position_or_name_and_only_for_its_call():
    model, x = bind_mask(make_stack()), torch.randn(3, 5, DIM)
    assert items(model, x, MASK) == items(model, x, attention_mask=MASK) == [10, 10]
    assert items(model.layers[0], x) == [15]
    assert items(model, x) == [15, 15]


def test_the_mask_arrives_when_forward_is_called_directly():
    model = make_stack()
    signature = inspect.signature(model.forward)
    assert items_of(bind_mask(model), model.forward, torch.randn(3, 5, DIM), MASK) == [10, 10]
    assert inspect.signature(model.forward) == signature


def test_a_binding_can_be_removed():
    model = unbind_mask(bind_mask(bind_mask(make_stack()), batch_first=True))
    assert items(model, torch.randn(3, 5, DIM), MASK) == [15, 15]
    assert "forward" not in vars(model)
    assert model.layers[0].record()["mask"] is None


@pytest.mark.parametrize("shape", [(3, 2), (6,), (3,), (3, 7)])
def test_items_that_are_not_the_masks_tokens_all_run(shape):
    model = bind_mask(make_stack())
    assert items(model, torch.randn(*shape, DIM), MASK) == [math.prod(shape)] * 2


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("length", [3, 5])
def test_no_layout_loses_a_real_token(length, batch_first, flat, told):
    mask, model = MASK[:, -length:].bool(), make_stack()
    real = mask if batch_first else mask.T
    real = real.flatten() if flat else real
    x = torch.randn(*real.shape, DIM)
    expected = model(x)
    bind_mask(model, batch_first=batch_first if told else None)
    assert_close(model(x, mask)[real], expected[real])
    if told or (length == 5 and not flat):
        assert items(model, x, mask) == [mask.sum()] * 2


def test_an_export_with_free_sizes_takes_a_square_batch():
    model, free = bind_mask(make_stack()).eval(), dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    inputs = torch.randn(3, 5, DIM), MASK
    exported = torch.export.export(model, inputs, dynamic_shapes=(free, free)).module()
    for shape in (4, 4), (2, 7):
        x, mask = torch.randn(*shape, DIM), (torch.rand(shape) < 0.5).long()
        assert_close(exported(x, mask), model(x, mask))


def routed_llama():
    model = DENSE["llama"][0]().eval()
    for block in model.model.layers:
        block.mlp = MixtureOfExperts(FeedForwardExperts(16, 8, 4), BiddingRouter(16, 4))
    return model


@pytest.mark.parametrize(
    ("cache", "tail", "count"), [("Dynamic", None, 10), ("Static", 0, 10), ("Static", 1, 15)]
)
def test_a_prompt_in_pieces_is_lined_up_by_its_cache(cache, tail, count):
    model, tokens = routed_llama(), torch.randint(30, (3, 5))
    expected = model(tokens, MASK).logits
    size = {} if tail is None else {"max_cache_len": 9}
    cache, pieces = getattr(transformers, f"{cache}Cache")(config=model.config, **size), []
    with track(bind_mask(model)) as usage, torch.no_grad():
        for start, stop in (0, 3), (3, 5):
            mask = F.pad(MASK[:, :stop], (0, 9 - stop if size else 0), value=tail)
            pieces.append(model(tokens[:, start:stop], mask, None, cache).logits)
    assert_close(torch.cat(pieces, 1)[MASK.bool()], expected[MASK.bool()])
    assert usage.layers["model.layers.0.mlp"].items == count


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generating_with_a_static_cache_skips_padding(attention):
    model = routed_llama()
    model.set_attn_implementation(attention)
    prompts = {"input_ids": torch.randint(3, 30, (2, 5)), "attention_mask": MASK[:2]}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    expected = model.generate(**prompts, **options)
    with track(bind_mask(model)) as usage:
        tokens = model.generate(**prompts, **options, cache_implementation="static")
    assert torch.equal(tokens, expected)
    assert usage.layers["model.layers.0.mlp"].items == 8 + 2 * 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_stated_mask_comes_back_for_its_own_recomputation_only(reentrant):
    x, results = torch.randn(3, 5, DIM), []
    for wrap in None, partial(checkpoint, use_reentrant=reentrant):
        torch.manual_seed(0)
        model = bind_mask(make_stack(wrap=wrap))
        with_mask(model.layers, 1 - MASK, model, x, MASK).sum().backward()
        model(x, MASK).sum().backward()
        results.append(gradients(model))
    assert_close(*results)


@pytest.mark.parametrize("reentrant", [True, False])
def test_each_pass_is_recomputed_with_its_own_mask(reentrant):
    x, results = torch.randn(3, 5, DIM), []
    for wrap in None, partial(checkpoint, use_reentrant=reentrant):
        torch.manual_seed(0)
        model = bind_mask(make_stack(wrap=wrap))
        (model(x, MASK) * model(x, 1 - MASK) * model(x)).sum().backward()
        results.append(gradients(model))
    assert_close(*results)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("stated", "count"), [(None, 15), (1 - MASK, 5)])
def test_a_stated_mask_overrides_the_bound_one_for_one_call(stated, count, compiled):
    model, x = bind_mask(make_stack()), torch.randn(3, 5, DIM)
    first = list(routed_layers(model).values())[:1]

    def run():
        return with_mask(first, stated, model, x, MASK)

    with track(model) as usage:
        torch.compile(run, fullgraph=True, backend="eager", disable=not compiled)()
    assert [layer.items for layer in usage.layers.values()] == [count, 10]
    assert items(model, x, MASK) == [10, 10]


class Watching(RoutedLayer):
    """A routed layer that is no mixture, and finds its padding by itself."""

    def forward(self, x):
        won = torch.ones(x.shape[:2].numel(), 1)
        decision = Decision(Routing(won, won.bool(), won), x.shape[:2], MASK.flatten().bool(), [])
        return self.context.report(decision, False, x)


def test_a_model_with_no_mixture_can_be_bound_and_knows_its_real_positions():
    model = bind_mask(Stack(Watching(1)))
    with real_positions(model) as real:
        out = model(torch.randn(3, 5, DIM), MASK)
    assert_close(real(out), out[MASK.bool()])
    assert real(out[..., 0]).shape == (3, 5)  # They may be five logits.


class TwoMasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = make_stack(depth=1), make_stack(depth=1)

    def forward(self, x, source_mask, target_mask):
        return self.decoder(self.encoder(x), target_mask)


def test_the_innermost_binding_counts():
    model = TwoMasks()
    bind_mask(model.decoder)
    bind_mask(model, "source_mask")
    assert items(model, torch.randn(3, 5, DIM), MASK, 1 - MASK) == [10, 5]


def test_a_transformers_encoder_and_decoder_each_get_their_own_mask():
    config = transformers.T5Config(vocab_size=9, d_model=DIM, d_kv=4, d_ff=4, num_layers=1)
    model = transformers.T5Model(config)
    for stack in model.encoder, model.decoder:
        stack.block[0].layer[-1].DenseReluDense = make_layer()
    inputs = {"input_ids": MASK, "attention_mask": MASK, "decoder_input_ids": MASK}
    assert items(bind_mask(model), **inputs) == [10, 15]
    assert items(model, **inputs, decoder_attention_mask=1 - MASK) == [10, 5]


def test_generating_from_a_padded_batch_matches_generating_alone():
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=DIM, n_layer=2, n_head=2, eos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    for block in model.transformer.h:
        block.mlp = make_layer()
    tokens, options = torch.randint(30, (2, 5)), {"max_new_tokens": 4, "pad_token_id": 0}
    alone = model.generate(tokens[1:, 2:], attention_mask=MASK[1:2, 2:], **options)
    with track(bind_mask(model)) as usage:
        together = model.generate(tokens, attention_mask=MASK[:2], **options)
    assert torch.equal(together[1:, 2:], alone)
    assert usage.layers["transformer.h.0.mlp"].items == 8 + 2 * 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_binding_of_its_own(clone):
    model, x = bind_mask(make_stack()), torch.randn(3, 5, DIM)
    model(x, MASK)
    assert items(clone(model), x, 1 - MASK) == [5, 5]


def test_mistakes_are_named_and_leave_no_mask_behind():
    with pytest.raises(ValueError, match="no argument 'padding'; it takes x, attention_mask"):
        bind_mask(make_stack(), "padding")
    model, x = bind_mask(make_stack()), torch.randn(3, 7, DIM)
    with pytest.raises(ValueError, match="additive"):
        model(x, torch.ones(3, 7).tril().log())
    with pytest.raises(RuntimeError, match="shapes"):
        model(x[..., 1:], torch.ones(3, 7).tril())
    assert items(model.layers[0], x) == [21]
