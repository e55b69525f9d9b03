import pytest
import torch
from test_token_route import Own
from torch.testing import assert_close

from bidroute import calibrate, convert, set_compute, track
from bidroute.routes.tokens.novelty import Novelty


def compute(model, x):
    with track(model) as usage, torch.no_grad():
        model(x)
    return usage.compute


def test_only_a_sample_off_the_usual_directions_or_lengths_bids_more():
    topics, novelty = torch.randn(3, 64), Novelty(64)

    def samples(count, length=10):
        return (2 * torch.randn(count, 1, 3) @ topics + 1 + torch.randn(64)).expand(-1, length, -1)

    def factors(x):
        return novelty.factors(x, torch.ones(x.shape[:2]))[:, 0]

    seen = samples(400)
    seen = seen + 0.3 * torch.randn(400, 1, 64)
    assert novelty.factors(seen, torch.ones(400, 10)) == 1
    novelty.fit(seen[:200].mean(1), longest=10)
    assert (factors(seen[200:]) == 1).float().mean() > 0.9
    assert factors(samples(50)).median() > 100  # They share another offset.
    assert_close(factors(seen.repeat(1, 3, 1)), 9 * factors(seen), rtol=1e-2, atol=0)


def test_filler_and_joins_do_not_change_a_samples_factor():
    novelty, x = Novelty(16), torch.randn(5, 2, 16)
    novelty.fit(torch.randn(40, 16) + torch.randn(16), longest=3)
    whole = novelty.factors(x[:, [0, 0, 0, 1]], torch.ones(5, 4))
    sizes = torch.tensor([3.0, 1, 0]).expand(5, 3)
    assert_close(novelty.factors(x[:, [0, 1, 1]], sizes), whole, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("samples", "length", "side"), [(2, 400, 1), (32, 20, -1)])
def test_inputs_unlike_the_samples_get_more_compute_until_calibrated_on(samples, length, side):
    model, domain = Own().eval(), torch.randn(16)
    usual, x = torch.randn(4, 32, 20, 16) + domain, torch.randn(samples, length, 16) + side * domain
    convert(model, usual[:3].unbind(), target_compute=0.6, route="tokens", steps=3)
    assert compute(model, usual[3]) == pytest.approx(0.6, abs=0.05)
    assert compute(model, x) > 0.8
    calibrate(model, [x])
    set_compute(model, 0.6)
    assert compute(model, x) == pytest.approx(0.6, abs=0.05)
