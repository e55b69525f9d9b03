"""The ways to hold a round and to run a block: fused, packed, on a device, with fixed counts."""

import copy
from functools import cache

import pytest
import torch
import transformers as tf
from architectures import TEXT
from graphs import Graph
from torch.testing import assert_close

import bidroute
from bidroute import budget, convert, fixed_counts, track
from bidroute.routes.tokens.bidder import TokenBidder
from bidroute.routes.tokens.fused import FusedRound
from bidroute.routes.tokens.groups import Batch
from bidroute.routes.tokens.joins import Round, Rules, Spacing
from bidroute.routes.tokens.novelty import Novelty

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.mark.own_device
@pytest.mark.parametrize(
    ("lengths", "dim"), [([4], 1), ([9, 0, 1, 2, 3], 7), ([140, 131], 64), ([700, 5], 300)]
)
@pytest.mark.parametrize(
    "spacing", [Spacing(), Spacing(1, last=True, recency=-0.5, apart=0.1), Spacing(15, 3)]
)
def test_the_fused_round_is_the_plain_one(lengths, dim, spacing):
    powers = torch.tensor([0.4, 0.9, 0.6, 1.0])
    rules = Rules(TokenBidder(dim), torch.tensor(-1.0), powers, Novelty(dim), spacing)
    for parameter in rules.bidder.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.5 * parameter.shape[-1] ** -0.5)
    x = torch.randn(len(lengths), max(lengths), dim) + 0.5
    (group,) = Batch.of(x, torch.arange(x.shape[1]) < torch.tensor(lengths)[:, None]).groups
    group = group._replace(sizes=group.sizes * torch.randint(1, 5, group.sizes.shape))
    plain, fused = (kind(rules, group, x) for kind in (Round, FusedRound))
    real = group.sizes > 0
    bidding = real[:, 2::2]
    assert_close(fused.sensitivities[real], plain.sensitivities[real], **CLOSE)
    assert_close(fused.bids[bidding], plain.bids[bidding], **CLOSE)
    assert fused.bids[~bidding].isposinf().all()
    bidding = bidding & plain.bids.isfinite()
    if not bidding.any():
        return
    assert_close(fused.partners[bidding], plain.partners[bidding])
    gaps = plain.partners - torch.arange(2, x.shape[1], 2)
    assert gaps[bidding].abs().max() <= (spacing.reach or x.shape[1])
    stays = ~bidding | (fused.bids > fused.bids[bidding].median())
    (ours, y), (theirs, expected) = fused.join(stays), plain.join(stays)
    assert_close(y, expected, **CLOSE)
    assert_close(ours[:3], theirs[:3])
    assert_close(ours.owners[real], theirs.owners[real])
    assert ours.counts == theirs.counts


def padded(lengths, width=None):
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 30, mask.shape), "attention_mask": mask.long()}


@cache
def _bert():
    config = tf.BertConfig(**TEXT | {"num_hidden_layers": 3, "max_position_embeddings": 1100})
    options = {"target_compute": 0.6, "steps": 3, "route": "tokens"}
    return convert(tf.BertModel(config).eval(), [padded([40, 22, 31, 9])], **options)


@pytest.fixture
def bert():
    with torch.no_grad():
        return copy.deepcopy(_bert())


def rows_of(model):
    """The shapes that the first block's MLP gets. A hook would get the stock ones."""
    shapes = []
    layer = model.encoder.layer[0].intermediate
    stock = layer.forward
    layer.forward = lambda x: shapes.append(x.shape[:2]) or stock(x)
    return shapes


@pytest.mark.own_device
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_samples_go_end_to_end_where_the_block_allows(bert, attention):
    bert.set_attn_implementation(attention)
    batch = padded([50, 12, 33, 1])
    expected, shapes = bert(**batch)[0], rows_of(bert)
    with torch.no_grad(), track(bert) as usage:
        assert_close(bert(**batch)[0], expected, **CLOSE)
    kept = next(iter(usage.layers.values())).won.sum((1, 2))
    assert shapes == [(1, kept.sum()) if attention == "sdpa" else (4, kept.max())]


@torch.no_grad()
def test_a_nan_stays_in_its_sample(bert):
    x, mask = torch.randn(3, 30, 16), padded([30, 12, 21])["attention_mask"]
    expected = bert(inputs_embeds=x, attention_mask=mask)[0]
    x[1, 4] = torch.nan
    actual = bert(inputs_embeds=x, attention_mask=mask)[0]
    assert actual[1, :12].isnan().all()
    assert_close(actual[::2], expected[::2], **CLOSE)


@pytest.fixture
def as_on_a_device(monkeypatch):
    """Makes the CPU count as an accelerator, and returns a recorder that sees `tolist` too."""

    def pretend():
        graph, tolist = Graph(), torch.Tensor.tolist
        for module in "stack", "calls", "groups", "joins", "rounds":
            monkeypatch.setattr(f"bidroute.routes.tokens.{module}.at_hand", lambda _: False)
        monkeypatch.setattr(torch.Tensor, "tolist", lambda t: graph.waits.append("") or tolist(t))
        return graph

    return pretend


def blocks(bert, x, mask):
    for block in bert.encoder.layer:
        x = block(x, mask)
    return x


@pytest.mark.parametrize("lengths", [[30, 30], [30, 2, 17], [1050, 600, 20]])
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
@pytest.mark.own_device
def test_on_a_device_a_block_waits_once(bert, as_on_a_device, lengths, side):
    real = padded(lengths)["attention_mask"].bool()
    x, mask = (
        torch.randn(*real.shape, 16),
        (real.flip(1) if side == "left" else real)[:, None, None],
    )
    expected = blocks(bert, x, mask)
    with as_on_a_device() as graph:
        actual = blocks(bert, x, mask)
    assert len(graph.waits) <= 3
    assert_close(actual, expected, **CLOSE)


def test_on_a_device_a_causal_mask_still_gets_every_token(bert, as_on_a_device):
    x, mask = torch.randn(2, 9, 16), torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
    with pytest.warns(UserWarning, match="every token"):
        expected = blocks(bert, x, mask)
    with as_on_a_device(), pytest.warns(UserWarning, match="every token"):
        assert_close(blocks(bert, x, mask), expected)


@torch.no_grad()
def test_fixed_counts_never_wait_and_replay_on_other_data(bert, as_on_a_device):
    def draw(lengths):
        return torch.randn(3, 40, 16), padded(lengths, 40)["attention_mask"].bool()[:, None, None]

    (x, mask), other = draw([40, 9, 22]), draw([3, 40, 31])
    with fixed_counts(bert, [padded([40, 22, 31, 9])]):
        expected = blocks(bert, *other)
        with as_on_a_device() as graph:
            out = blocks(bert, x, mask)
    assert graph.waits == []
    x.copy_(other[0]), mask.copy_(other[1])
    graph.replay()
    assert_close(out, expected, **CLOSE)


@pytest.mark.parametrize("compute", [0.35, 0.6, 1.0])
@torch.no_grad()
def test_fixed_counts_spend_the_budget_whatever_the_company(bert, compute):
    batch = padded([40, 22, 31, 9, 4, 3, 1])
    with budget(bert, compute):
        with track(bert) as priced:
            bert(**batch)
        with fixed_counts(bert, [batch]):
            with track(bert) as usage:
                together = bert(**batch)[0]
            for row, length in enumerate(batch["attention_mask"].sum(1)):
                alone = bert(batch["input_ids"][row : row + 1, :length])[0]
                assert_close(together[row, :length], alone[0], **CLOSE)
    assert usage.compute == pytest.approx(priced.compute, abs=0.04)
    assert bert.encoder.layer[0].token_auction.fixed is None


@pytest.mark.exhaustive
@torch.no_grad()
def test_fixed_counts_compile_to_one_graph_of_known_shapes(bert):
    torch.compiler.reset()
    batch = padded([20, 9])
    with fixed_counts(bert, [batch]):
        compiled = torch.compile(bert, fullgraph=True, backend="eager")
        assert_close(compiled(**batch)[0], bert(**batch)[0], **CLOSE)


def test_fixed_counts_refuse_what_they_cannot_serve(bert):
    batch = padded([20, 9])
    with fixed_counts(bert, [batch]), budget(bert, 0.9), pytest.raises(RuntimeError, match="first"):
        bert(**batch)
    layer = bidroute.MixtureOfExperts(
        bidroute.FeedForwardExperts(4, 4, 4), bidroute.BiddingRouter(4, 4)
    )
    with pytest.raises(ValueError, match="no token auction"), fixed_counts(layer, [batch]):
        pass


def test_another_width_is_the_blocks_own_error_and_float64_needs_no_kernel(bert, as_on_a_device):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        blocks(bert, torch.randn(1, 9, 4096), None)
    x = torch.randn(2, 30, 16)
    expected = blocks(bert, x, None)
    with as_on_a_device():
        assert_close(blocks(bert.double(), x.double(), None).float(), expected, **CLOSE)
