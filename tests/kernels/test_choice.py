from types import SimpleNamespace

import pytest
from kernel_cases import case, job_of
from torch.testing import assert_close

from bidroute.kernels import KERNELS, feed_forward, reference, use_triton


def test_a_kernel_of_your_own_is_one_entry(monkeypatch):
    doubling = SimpleNamespace(
        refusal=lambda job: None if len(job.x) < 5 else "it takes under 5 items",
        forward=lambda job, keep: (2 * reference.feed_forward(job), []),
    )
    monkeypatch.setitem(KERNELS, "doubling", doubling)
    job = job_of(*case(4, 3, 2, 3))
    assert_close(feed_forward(job, "doubling"), 2 * feed_forward(job))
    with pytest.raises(ValueError, match=r"'doubling' doesn't take this job: it takes under 5"):
        feed_forward(job_of(*case(5, 3, 2, 3)), "doubling")


@pytest.mark.parametrize(
    ("kernel", "message"), [("triton", r"use_triton\(\)"), ("cutlass", "one of .*'torch'")]
)
def test_a_kernel_that_cannot_run_names_the_remedy(kernel, message):
    use_triton(False)
    with pytest.raises(ValueError, match=message):
        feed_forward(job_of(*case(4, 3, 2, 3)), kernel)
