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


def as_views(experts, layout):
    """The weights of one wide MLP that equals `experts`, and their views as `Parameters`.

    `layout` is "linear", or "conv1d" for GPT-2's [in, out]. Any gate is separate.
    """
    count, outputs, units = experts.down.shape
    ups = experts.up.split(units, 1)
    wide = [experts.down.transpose(0, 1).flatten(1), *(up.flatten(0, 1) for up in reversed(ups))]
    if layout == "conv1d":
        wide = [w.T for w in wide]
    leaves = [w.detach().clone(memory_format=torch.contiguous_format) for w in wide]
    down, *ups = (
        w.requires_grad_().T if layout == "conv1d" else w.requires_grad_() for w in leaves
    )
    up, *gate = (w.unflatten(0, (count, -1)) for w in ups)
    down = down.view(outputs, count, units).transpose(0, 1)
    return leaves, Parameters(up, down, experts.up_bias, experts.down_bias, None, None, *gate)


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
