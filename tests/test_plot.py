import io

import pytest
import torch

import bidroute
from bidroute import plot


def rendered(figure):
    figure.savefig(io.BytesIO(), format="png")
    return figure.axes


def test_training_curves_get_a_panel_each():
    axes = rendered(plot.training_curves({name: [3, 2, 1] for name in "abcd"}))
    assert [each.get_title() for each in axes] == list("abcd")


def test_the_budget_plot_shows_compute_target_and_price():
    top, bottom = rendered(plot.budget([1, 0.3], [0, 2], target=0.25))
    lines = [list(line.get_ydata()) for line in [*top.lines, *bottom.lines]]
    assert lines == [[1, 0.3], [0.25, 0.25], [0, 2]]


def test_expert_usage_is_each_classs_share():
    won = torch.tensor([[True, False], [True, True], [False, False]])
    image = rendered(plot.expert_usage(won, torch.tensor([0, 0, 1]), ["cat", "dog"]))[0].images[0]
    assert image.get_array().tolist() == [[1, 0.5], [0, 0]]
    with pytest.raises(ValueError, match=r"shape \[3\], got \[2\]"):
        plot.expert_usage(won, torch.tensor([0, 1]))


def test_quality_sorts_its_points_and_keeps_names_as_text():
    (axes,) = rendered(plot.quality({r"_a $\nonsense$": [(2e6, 0.9), (1e6, 0.8)]}, log=True))
    assert list(axes.lines[0].get_ydata()) == [0.8, 0.9]
    assert len(axes.get_legend().get_texts()) == 1


def tracked_tokens(length):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 3).eval(), torch.randn(2, length, 8)
    bidroute.convert(model, [x], target_compute=0.6, steps=2, route="tokens")
    with bidroute.track(model) as usage:
        model(x)
    return usage


@pytest.mark.parametrize("shown", [torch.rand(3, 8, 16), torch.rand(5, 18), ["$a$", *"bcdefghi"]])
def test_joined_tokens_are_drawn_on_images_spectrograms_and_words(shown, tmp_path):
    usage = tracked_tokens(9)
    figure = plot.joined_tokens(usage, shown, sample=1)
    figure.savefig(tmp_path / "joined.png")
    left = [int(layer.won[1].sum()) for layer in usage.layers.values()]
    titles = [f"block {depth}: {count} of 9 tokens" for depth, count in enumerate(left, 1)]
    assert [axes.get_title() for axes in figure.axes] == titles


@pytest.mark.parametrize(
    ("shown", "message"), [(["a"], "each of 24 tokens"), (torch.rand(3, 3, 3), "square patches")]
)
def test_an_input_that_does_not_fit_the_tokens_is_named(shown, message):
    with pytest.raises(ValueError, match=message):
        plot.joined_tokens(tracked_tokens(24), shown)
