import os

import pytest
import torch
from builders import DIM, mlp
from torch import nn
from torch.utils.data import DataLoader, Dataset

import bidroute
from bidroute._utils.batches import Batches, call

pytestmark = pytest.mark.own_device


class Numbered(Dataset):
    """Each sample says which it is, and which process read it."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, os.getpid()])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Any other start is slow")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("persistent", [True, False])
def test_persistent_workers_start_once_and_reads_never_mix(persistent):
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    ours = Batches(DataLoader(Numbered(), 2, persistent_workers=persistent, **options), 8)
    plain = Batches(torch.arange(12).split(2), 8)

    def reads(batches):
        rest, held = batches.holding_out(2)
        found = [*held, *batches.sample(3), next(batches.shuffled(5)), *rest.shuffled(7)]
        return torch.stack(found)

    assert torch.equal((found := reads(ours))[..., 0], reads(plain))
    assert len(found[..., 1].unique()) == (1 if persistent else 4)
    first, second = ours.shuffled(6), ours.shuffled(6)
    for *both, expected in zip(first, second, plain.shuffled(6), strict=True):
        assert [batch[:, 0].tolist() for batch in both] == [expected.tolist()] * 2


def test_annotations_may_name_what_only_a_type_checker_imports():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = mlp(48)

        def forward(self, x: Unknown, attention_mask: Unknown | None = None) -> Unknown:  # noqa: F821
            return self.mlp(x)

    model, x = Model(), torch.randn(8, 5, DIM)
    expected = call(model, {"x": x, "label": 1})
    bidroute.bind_mask(bidroute.convert(model, [x], target_compute=1, steps=2))
    torch.testing.assert_close(model(x), expected)


def test_batches_that_were_made_in_inference_mode_can_be_fitted_on():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = mlp(48)

        def forward(self, x):
            return self.mlp(x) * x

    with torch.inference_mode():
        x = torch.randn(256, DIM)
    model = bidroute.convert(Scaled(), [x], target_compute=0.5, steps=2)
    with torch.no_grad(), bidroute.track(model) as usage:
        model(x)
    assert usage.compute == pytest.approx(0.5, abs=0.02)
