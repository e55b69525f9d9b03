import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from builders import DIM, gradients, make_layer, make_stack
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bidroute import bind_mask, track
from bidroute.layers.base import routed_layers
from bidroute.layers.masks import with_mask

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])


def items(model, *args, **kwargs):
    with track(model) as usage:
        model(*args, **kwargs)
    return [layer.items for layer in usage.layers.values()]


def test_the_mask_reaches_the_layers_by_position_or_name_and_only_for_its_call():
    model, x = bind_mask(make_stack()), torch.randn(3, 5, DIM)
    assert items(model, x, MASK) == items(model, x, attention_mask=MASK) == [10, 10]
    assert items(model.layers[0], x) == [15]
    assert items(model, x) == [15, 15]


@pytest.mark.parametrize("shape", [(3, 2, DIM), (6, DIM)])
def test_under_cached_decoding_the_last_columns_count(shape):
    assert items(bind_mask(make_stack()), torch.randn(shape), MASK) == [4, 4]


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
    with pytest.raises(ValueError, match=r"shape \[3, 5\], .* shape \[3, 7\]"):
        model(x, MASK)
    assert items(model.layers[0], x) == [21]
