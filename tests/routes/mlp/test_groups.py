import torch
from hypothesis import given
from hypothesis import strategies as st

from bidroute.routes.mlp.groups import assign, group


@given(st.integers(2, 9), st.integers(1, 12), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_every_expert_gets_as_many_units(count, size, scale):
    owners = assign(scale * torch.rand(count * size, count) ** 4, size)
    assert owners.bincount().tolist() == [size] * count


@given(st.integers(1, 6), st.integers(1, 8), st.integers(1, 50), st.floats(0, 1))
def test_the_order_holds_every_unit_once(count, size, items, compute):
    order = group(torch.rand(items, count * size) ** 8, size, compute)
    assert sorted(order.tolist()) == list(range(count * size))


def test_units_that_fire_together_end_up_together():
    families = torch.randperm(64) % 4
    energy = (torch.randint(4, (2000, 1)) == families) * torch.rand(2000, 64)
    experts = families[group(energy, 16, 0.25)].view(4, 16)
    assert (experts == experts[:, :1]).all()
