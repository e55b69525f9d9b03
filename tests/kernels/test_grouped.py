import pytest
import torch
from kernel_cases import case, check, job_of
from torch.utils._python_dispatch import TorchDispatchMode

from bidroute.kernels import KERNELS, Needs


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        self.seen.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("dim", "dtype", "tolerance", "grouped"),
    [
        (16, torch.bfloat16, 0.02, 6),
        (16, torch.float16, 0.003, 6),
        (12, torch.float32, 1e-5, 6),
        (12, torch.bfloat16, 0.02, 0),  # Its rows are 24 bytes long.
        (16, torch.float64, 1e-7, 0),
    ],
)
def test_each_product_is_one_grouped_mm_where_that_serves(dim, dtype, tolerance, grouped):
    experts, x, won, weights = case(90, dim, 8, 5, dtype=dtype, bias=True)
    won[:, 0], won[:, 2], won[:3] = True, False, False
    job, kernel = job_of(experts, x, won, weights), KERNELS["torch"]
    with torch.no_grad(), Names() as names:
        kernel.backward(job, *kernel.forward(job, True), Needs(*[True] * 6))
    assert names.seen.count("_grouped_mm") == grouped
    check(experts, x, won, weights, tolerance, kernel="torch")
