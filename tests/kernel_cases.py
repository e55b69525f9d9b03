"""Random jobs for a kernel, and their check against every expert run on every item."""

import torch
from builders import every_output

from bidroute import FeedForwardExperts
from bidroute._utils.tensors import linear_dtype
from bidroute.kernels import Job, Parameters, feed_forward


def case(items, dim, hidden, count, density=0.4, dtype=torch.float64, **options):
    experts = FeedForwardExperts(dim, hidden, count, dtype=dtype, **options)
    x = torch.randn(items, dim, dtype=dtype, requires_grad=True)
    won = torch.rand(items, count) < 2 * density * torch.rand(count)
    weights = torch.rand(items, count, dtype=torch.promote_types(dtype, torch.float32))
    return experts, x, won, weights.requires_grad_()


def job_of(experts, x, won, weights):
    parameters = Parameters(experts.up, experts.down, experts.up_bias, experts.down_bias)
    return Job(x, won, weights, parameters, experts.activation)


def with_gradients(out, experts, x, weights):
    inputs = [x, weights, *(p for p in experts.parameters() if p.requires_grad)]
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    return out, *torch.autograd.grad(out, inputs, direction.to(out))


def check(experts, x, won, weights, tolerance, kernel=None, max_winners=None):
    """Compare values and gradients with every expert run on every item, in float64."""
    job = job_of(experts, x.to(linear_dtype(x)), won, weights)._replace(max_winners=max_winners)
    actual = with_gradients(feed_forward(job, kernel), experts, x, weights)
    experts.double()
    x, weights = (t.detach().double().requires_grad_() for t in (x, weights))
    plain = (every_output(experts, x) * (weights * won)[..., None]).sum(1)
    for ours, theirs in zip(actual, with_gradients(plain, experts, x, weights), strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
