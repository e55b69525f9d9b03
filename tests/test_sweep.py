"""A quick part of benchmarks/sweep.py: one architecture of each awkward kind."""

import pytest
import sweep

from bidroute.core import masks

pytestmark = [pytest.mark.own_device, pytest.mark.exhaustive]

SKIPPED = {
    "bart": "both",  # two masks
    "clip": "right",  # two towers
    "deberta-v2": "both",  # blanks its padding itself
    "fnet": "no",  # mixes all positions
    "fsmt": "both",  # length first, with its encoder and decoder in one model
    "llava": "both",  # a text model inside another
    "nemotron_h": "both",  # has layers that cache no tokens
    "opt": "both",  # flattens its tokens
    "swin": "no",  # has no mask
}


@pytest.mark.parametrize("architecture", SKIPPED)
def test_an_architecture_is_the_same_after_conversion_padding_and_reloading(architecture):
    outcome, detail = sweep.examine(architecture)
    assert outcome == "same", detail
    assert detail.endswith(f"skip {SKIPPED[architecture]} padding")


def test_the_sweep_notices_a_mask_that_is_lined_up_wrongly(monkeypatch):
    monkeypatch.setattr(masks, "lined_up", lambda real, shape, batch_first: real.flip(1))
    outcome, detail = sweep.examine("llama")
    assert outcome == "different"
    assert "compute 1 with left padding" in detail
