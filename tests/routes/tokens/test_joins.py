"""One block's auction against a plain reference, a token at a time."""

from contextlib import ExitStack
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from bidroute.layers import TokenAuction
from bidroute.routes.route import add_layer
from bidroute.routes.tokens.blocks import Convention
from bidroute.routes.tokens.groups import _CALL_TOKENS, _parts


def reference(layer, stock, x, sizes):
    """Return the output and size of each token that stays, and where each of `x` [n, D] went."""
    count, (a, b, c, d) = len(x), layer.powers
    u = layer.bidder(x[None].detach(), (sizes / sizes.sum())[None])[0].exp()
    u = u * sizes[1:].sum() / (u * sizes)[1:].sum() if count > 1 else u
    carriers = list(range(count))
    for t in range(2, count if count > 3 else 0, 2):
        harms = {
            j: (x[t] - x[j]).square().sum()
            * (u[t] + u[j])
            * sizes[t]
            * sizes[j]
            / (sizes[t] + sizes[j])
            for j in range(1, count, 2)
        }
        partner = min(harms, key=harms.get)
        if harms[partner] * layer.log_level.exp() < layer.auction.price:
            carriers[t] = partner
    kept, means, totals = sorted(set(carriers)), [], []
    for carrier in kept:
        members = [t for t in range(count) if carriers[t] == carrier]
        weights = u[members] ** a * sizes[members] ** b
        mean = weights @ x[members] / weights.sum()
        means.append(mean * (weights @ x[members].norm(dim=1) / weights.sum() / mean.norm()) ** c)
        totals.append(sizes[members].sum())
    totals = torch.stack(totals)
    y = stock(torch.stack(means)[None], src_key_padding_mask=d * totals.log()[None])[0]
    return y, totals, torch.tensor([kept.index(carrier) for carrier in carriers])


@given(
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=4),
    price=st.floats(0.1, 30),
    seed=st.integers(0, 99),
)
@mock.patch("bidroute.routes.tokens.groups._CALL_TOKENS", 8)  # so that short samples split too
def test_values_and_gradients_match_the_reference(lengths, price, seed):
    torch.manual_seed(seed)
    blocks = [nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True) for _ in range(2)]
    convention = Convention("src_key_padding_mask", 2, true_is_real=False, unread="both")
    layers = [TokenAuction(block, convention, 8, index, 2, 9) for index, block in enumerate(blocks)]
    stocks = [block.forward for block in blocks]
    for index, layer in enumerate(layers):
        add_layer(nn.ModuleList(blocks), f"{index}.token_auction", layer, ExitStack())
        layer.auction.price.fill_(price)
        for parameter in layer.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        layer.powers.requires_grad_()
    x = torch.randn(len(lengths), max(lengths), 8, requires_grad=True)
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]

    actual, expected = x, torch.zeros_like(x)
    for block in blocks:
        actual = block(actual, src_key_padding_mask=padding)
    for row, length in enumerate(lengths):
        y, sizes, owners = x[row, :length], torch.ones(length), torch.arange(length)
        for layer, stock in zip(layers, stocks, strict=True):
            y, sizes, moved = reference(layer, stock, y, sizes)
            owners = moved[owners]
        expected[row, :length] = y[owners]
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():  # Now the kernel joins too.
        unrecorded = blocks[1](blocks[0](x, None, padding), None, padding)
    assert_close(unrecorded, expected, atol=1e-4, rtol=1e-4)
    inputs, direction = [x, blocks[0].linear1.weight, layers[0].powers], torch.randn_like(x)
    grads = (
        torch.autograd.grad(y, inputs, direction, materialize_grads=True)
        for y in (actual, expected)
    )
    assert_close(*grads, atol=1e-3, rtol=1e-3)


@given(st.lists(st.integers(0, 500), min_size=1, max_size=60))
def test_groups_hold_each_sample_once_with_little_filler(counts):
    parts = _parts(counts, _CALL_TOKENS)
    assert sorted(row for part in parts for row in part) == list(range(len(counts)))
    assert all(counts[part[0]] - counts[part[-1]] <= _CALL_TOKENS for part in parts)
