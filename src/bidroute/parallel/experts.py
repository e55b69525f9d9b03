"""`FeedForwardExperts` of which each rank holds a part."""

from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from bidroute import kernels
from bidroute._torch import running_ddp
from bidroute.experts import FeedForwardExperts
from bidroute.parallel.dispatch import dispatch


class Home(NamedTuple):
    """The layer that some experts belong to. In a tuple, its router is no child of theirs."""

    name: str
    router: nn.Module


class ShardedExperts(FeedForwardExperts):
    """What `shard_experts` turns `FeedForwardExperts` into. The parameters are DTensors.

    Names, shapes, options and costs stay those of the whole, and reading them needs no other rank.
    """

    home: Home

    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` would. All ranks must call."""
        if self.up.device.type != "cpu":
            return super().reset_parameters()
        # On a CPU, DTensor draws from each rank's own generator: one seed would make experts alike.
        whole = FeedForwardExperts(**self.options, device="cpu", dtype=self.up.dtype)
        with torch.no_grad():
            for own, drawn in zip(self.parameters(), whole.parameters(), strict=True):
                assert isinstance(own, DTensor)
                own.copy_(distribute_tensor(drawn, own.device_mesh, own.placements))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, job: kernels.Job) -> Tensor:
        mesh = cast(DTensor, job.parameters.up).device_mesh
        self._check_data_parallel(mesh)
        shards: list[Any] = [p if p is None else _shard_of(p) for p in job.parameters]
        parameters = kernels.Parameters(*shards)

        def run(x: Tensor, won: Tensor, weights: Tensor) -> Tensor:
            # This rank's promise of the most winners says nothing of other ranks' items.
            local = kernels.Job(x, won, weights, parameters, job.activation)
            return FeedForwardExperts._run(self, local)

        return dispatch(
            job.x,
            job.won,
            job.weights,
            run,
            group=mesh.get_group(mesh.ndim - 1),
            label=f"the experts of {self.home.name}",
            checksum=_checksum(self.home.router, job.x.device),
        )

    def _check_data_parallel(self, mesh: DeviceMesh) -> None:
        """DDP leaves the experts alone, so copies of them outside `mesh` would drift apart."""
        wrapper = running_ddp()
        if wrapper is None or isinstance(self, FSDPModule):
            return
        if not wrapper.parameters_to_ignore:
            raise RuntimeError(
                f"DistributedDataParallel still waits for the whole experts of {self.home.name}. "
                "Call shard_experts before DistributedDataParallel wraps the model."
            )
        theirs = sorted(dist.get_process_group_ranks(wrapper.process_group))
        if theirs != (ours := sorted(mesh.mesh.flatten().tolist())):
            raise RuntimeError(
                f"DistributedDataParallel averages over ranks {theirs}, but the experts of "
                f"{self.home.name} over {ours}. Give shard_experts the whole mesh, of shape "
                "(copies, ranks that share the experts), and DistributedDataParallel all its ranks."
            )


def _shard_of(parameter: Tensor) -> Tensor:
    assert isinstance(parameter, DTensor)
    shard: Tensor = _MeanGradient.apply(parameter.to_local(), parameter.device_mesh)
    return shard


class _MeanGradient(torch.autograd.Function):
    """Makes a shard's gradient the mean over the mesh's ranks, as DDP and FSDP2 make the others.

    It arrives as a sum over the ranks that sent items, which would be that many times too large.
    """

    @staticmethod
    def forward(ctx: Any, shard: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous() / ctx.mesh.size()
        if ctx.mesh.ndim == 2 and ctx.mesh.size(0) > 1:
            dist.all_reduce(grad, group=ctx.mesh.get_group(0))
        return grad, None


def _checksum(router: nn.Module, device: torch.device) -> Tensor:
    """The sum of the first bytes that train, or zero if this rank cannot read them."""
    weight = next((p for p in router.parameters() if p.requires_grad), None)
    if weight is None or isinstance(weight, DTensor):
        return torch.zeros((), dtype=torch.int64, device=device)
    return weight.detach().flatten()[:4096].view(torch.uint8).sum().to(device)
