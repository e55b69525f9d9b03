import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bidroute.routes.depth.exit import KNOTS, Exit
from bidroute.routes.depth.fitting import curve
from bidroute.routes.depth.guess import Guess
from bidroute.routes.depth.readout import POOLS, Marks, Readout
from bidroute.routes.depth.ridge import FOLDS, PENALTIES, Ridge


def solved(z, y, penalty):
    """Ridge regression by its normal equations, with a bias that has no penalty."""
    centred, eye = z - z.mean(0), torch.eye(z.shape[1])
    weight = torch.linalg.solve(centred.T @ centred + penalty * eye, centred.T @ (y - y.mean(0)))
    return lambda new: (new - z.mean(0)) @ weight + y.mean(0)


@pytest.mark.parametrize(("samples", "features"), [(60, 5), (20, 30)])
def test_ridge_agrees_with_fitting_again_for_each_fold(samples, features):
    x, y = 3 * torch.randn(samples, features) + 1, torch.randn(samples, 2)
    ridge, z = Ridge(x), (x - x.mean(0)) / x.std(0, correction=0)
    weight, bias = ridge.line(y, 4.0)
    assert_close(x @ weight + bias, solved(z, y, 4.0)(z), atol=1e-3, rtol=0)
    rows = torch.arange(samples)
    folds = [torch.isin(rows, own) for own in rows.tensor_split(min(FOLDS, samples))]
    expected = torch.cat([solved(z[~own], y[~own], 4.0)(z[own]) for own in folds])
    assert_close(ridge.left_out(y, 4.0), expected, atol=1e-3, rtol=0)


def test_noise_gets_a_high_penalty_and_a_line_a_low_one():
    ridge = Ridge(x := F.pad(torch.randn(200, 40), (0, 1)))  # One feature is constant.
    assert ridge.best_penalty(x[:, :1]) == PENALTIES[0]
    assert ridge.best_penalty(torch.randn(200, 1)) >= 1000


@pytest.mark.parametrize("samples", [3, 300])
def test_a_summary_keeps_the_main_directions_and_a_faint_one_that_the_head_reads(samples):
    x = torch.randn(samples, 20)
    vectors = x * torch.tensor([9.0] * 4 + [1] * 15 + [0.1]) + 5
    whole, way_out = Guess.fitted(x, vectors, 3 * vectors[:, -1:]), Exit(20, 20, 1, summary=5)
    whole.summarised(x, 5).write(way_out)
    assert_close(way_out.guesses(x)[:, -1], whole.guess(x)[:, -1], atol=1e-3, rtol=0)
    assert_close(way_out.guesses(x)[:, :4], whole.guess(x)[:, :4], atol=0.3, rtol=0)


def test_a_bid_is_the_best_gain_for_a_block_over_any_stretch():
    # One more block gains 1, and two gain 8.
    _, bids = curve(torch.randn(100), torch.tensor([9.0, 8, 1, 0]).expand(100, 4), torch.ones(3))
    assert_close(bids, torch.full_like(bids, 4))


def test_samples_bid_more_where_their_like_lost_more():
    standings = torch.rand(1000)
    losses = F.pad((standings < 0.3).float()[:, None], (0, 1))
    knots, bids = curve(standings, losses, torch.ones(1))
    assert bids[knots < 0.1].min() > 0.9
    assert bids[knots > 0.5].max() < 0.05


def test_bids_follow_the_curve_and_are_level_beyond_it():
    way_out = Exit(1, 1, 1)
    way_out.probe.fill_(1)
    knots = torch.arange(KNOTS)
    way_out.set_curve(knots, -knots.square() / 100)
    bids = way_out.bids(torch.tensor([[-5.0], [2.5], [99]]), classes=False)
    assert_close(bids.log(), torch.tensor([0, -0.065, -((KNOTS - 1) ** 2) / 100]))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(("shape", "channels_first"), [((3, 6, 32), False), ((3, 32, 2, 3), True)])
def test_what_is_written_is_read_again(pool, shape, channels_first):
    readout, y = Readout(pool, channels_first), torch.randn(shape)
    views = readout.views(y, Marks())
    vectors = readout.read(y, views)
    again = readout.read(readout.written(vectors, y).expand_as(y), views)
    assert_close(again, vectors, atol=0.15 if pool == "normed mean" else 1e-5, rtol=0)


@pytest.mark.parametrize("paired", [False, True])
def test_features_are_a_token_the_mean_and_the_first_texts_mean_or_the_maximum(paired):
    readout, x = Readout("last", paired=paired), torch.randn(1, 5, 40)
    marks = Marks(torch.tensor([[1, 1, 1, 1, 0]]), torch.tensor([[0, 0, 1, 1, 0]]))
    third = x[:, :2].mean(1) if paired else x[:, :4].amax(1)
    expected = torch.cat([x[:, 3], x[:, :4].mean(1), third], 1)
    assert_close(readout.features(x, readout.views(x, marks)), expected)


@pytest.mark.own_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("outputs", "classes"), [(1, False), (3, False), (2, True), (5, True)])
def test_the_kernel_gives_the_features_and_bids_of_plain_torch(outputs, classes, paired, dtype):
    kernel = pytest.importorskip("bidroute.routes.depth.kernel")
    readout, way_out = Readout("first", paired=paired), Exit(3 * 37, 4, outputs)
    way_out.probe.normal_(std=0.2)
    way_out.probe_bias.normal_()
    way_out.set_curve(torch.linspace(-4, 4, KNOTS), torch.randn(KNOTS))
    x = torch.randn(9, 6, 37).to(dtype).transpose(0, 1)
    x[5, 1, 0] = torch.nan
    real = torch.arange(9) < torch.tensor([9, 1, 4, 0, 7, 3])[:, None]
    views = readout.views(x, Marks(real, (torch.arange(9) > 2).expand(6, 9)))
    features, bids = kernel.appraise(way_out, x, views, classes)
    expected = readout.features(x, views)
    assert_close(features[:5], expected[:5])
    assert_close(bids, way_out.bids(expected, classes), rtol=1e-4, atol=0, equal_nan=True)
