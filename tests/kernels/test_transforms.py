"""`torch.func` and forward-mode AD, against the same on every expert run on every item."""

import pytest
import torch
from builders import every_output
from kernel_cases import case
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close


def dual_numbers(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def batched_backward(f, x):
    y = f(x)
    directions = torch.stack([y.sin(), y.cos()]).detach()
    return func.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(directions)


TRANSFORMS = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, -x])),
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda x: f(x).sum()))(torch.stack([x, -x])),
    "dual numbers": dual_numbers,
    "batched backward": batched_backward,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_sees_through_the_operator(name):
    experts, x, *_ = case(5, 4, 3, 4, bias=True)

    def ours(x):
        return experts(x, x > 0, x.sigmoid())

    def plain(x):
        return (every_output(experts, x) * (x.sigmoid() * (x > 0))[..., None]).sum(1)

    assert_close(TRANSFORMS[name](ours, x), TRANSFORMS[name](plain, x))
