import torch
from hypothesis import given
from hypothesis import strategies as st

from bidroute.kernels import Parameters
from bidroute.kernels.plan import make_plan


def plan_for(won, dtype):
    up = torch.empty(won.shape[1], 160, 160, dtype=dtype)
    return make_plan(up.new_empty(len(won), 160), won, Parameters(up, up))


@given(
    st.integers(0, 600),
    st.integers(1, 40),
    st.floats(0, 1),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_each_winner_has_one_slot_and_padding_repeats_winners(items, experts, density, dtype):
    won = torch.rand(items, experts) < density * torch.rand(experts)
    plan = plan_for(won, dtype)
    assert won[plan.items, plan.experts].all()
    counts = torch.zeros(items, experts)
    counts.index_put_((plan.items, plan.experts), plan.pick(torch.ones_like(counts)), True)
    assert torch.equal(counts, won.float())


def test_slots_follow_the_winners_when_one_expert_takes_nearly_all():
    won = torch.rand(8192, 64) < 0.002
    won[:, 3] = True
    plan = plan_for(won, torch.bfloat16)
    assert len(plan.items) < 1.25 * won.sum()
