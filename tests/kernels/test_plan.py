import torch
from hypothesis import given
from hypothesis import strategies as st

from bidroute.kernels.plan import make_plan


@given(st.integers(0, 600), st.integers(1, 40), st.floats(0, 1), st.booleans())
def test_each_winner_has_one_slot_and_padding_repeats_winners(items, experts, density, batched):
    won = torch.rand(items, experts) < density * torch.rand(experts)
    plan = make_plan(won, flops=100_000, row_bytes=4096, batched=batched)
    assert won[plan.items, plan.experts].all()
    counts = torch.zeros(items, experts)
    counts.index_put_((plan.items, plan.experts), plan.pick(torch.ones_like(counts)), True)
    assert torch.equal(counts, won.float())


def test_slots_follow_the_winners_when_one_expert_takes_nearly_all():
    won = torch.rand(8192, 64) < 0.002
    won[:, 3] = True
    plan = make_plan(won, flops=200_000, row_bytes=4096, batched=True)
    assert len(plan.items) < 1.25 * won.sum()
