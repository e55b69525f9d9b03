"""A round on the fused CPU kernel. Importing this imports Numba."""

import torch
from torch import Tensor

from bidroute.kernels.cpu.launch import Crew
from bidroute.kernels.cpu.matrices import Matrix, matrix, pieces
from bidroute.kernels.cpu.products import WIDTH
from bidroute.kernels.cpu.threads import worth
from bidroute.routes.tokens import kernel
from bidroute.routes.tokens.groups import Group
from bidroute.routes.tokens.joins import MAX_LOG, Round


class FusedRound(Round):
    """It keeps alive the tensors whose addresses the kernel's steps get."""

    def bid(self) -> tuple[Tensor, Tensor, Tensor]:
        (samples, length, dim), bidder = self.x.shape, self.rules.bidder
        self._alive: list[Tensor] = []
        self._scratch_bytes = kernel.scratch_bytes(length, dim, len(bidder.readout))
        sensitivities, squares = (self.x.new_empty(samples, length) for _ in range(2))
        parts = self.x, self.group.sizes, sensitivities, squares
        self._tokens = kernel.Tokens(*map(self._view, parts))
        parameters = (self._view(getattr(bidder, name)) for name in kernel.Bidder._fields)
        spacing, weights = self.rules.spacing, kernel.Bidder(*parameters)
        kernel.appraise(self._crew(samples), self._tokens, weights, MAX_LOG, int(spacing.last))

        rivals = self._tokens
        if (pinned := spacing.pinned(self.group.sizes)) is not None:
            squares.masked_fill_(pinned, torch.inf)
        if spacing.apart:
            rivals = rivals._replace(squares=self._view(squares * (1 + spacing.apart)))
        bids = self.x.new_empty(samples, (length - 1) // 2)
        partners = torch.empty_like(bids, dtype=torch.int64)
        crew = self._crew(samples * pieces(bids.shape[1], WIDTH))
        level, reach = self._view(self.rules.log_level), spacing.reach or length
        kernel.bid(crew, rivals, level, reach, matrix(bids), matrix(partners))
        return sensitivities, bids, partners

    def join(self, stays: Tensor, width: int | None = None) -> tuple[Group, Tensor] | None:
        group, x, powers = self.group, self.x, self.rules.powers
        learning = torch.is_grad_enabled() and (x.requires_grad or powers.requires_grad)
        if learning or width is not None or group.counts is None:
            return super().join(stays, width)
        losers = [stays.shape[1] - each for each in stays.sum(1).tolist()]
        if not any(losers):
            return None
        counts = [count - lost for count, lost in zip(group.counts, losers, strict=True)]
        shape = len(counts), max(counts)
        sizes, places = x.new_empty(shape), group.places.new_empty(shape)
        owners, out = group.owners.new_empty(group.owners.shape), x.new_empty(*shape, x.shape[2])
        carriers = self.partners.masked_fill(stays, 0)
        kernel.join(
            self._crew(len(counts)),
            self._tokens,
            kernel.Places(*map(matrix, (group.sizes, group.places, group.owners))),
            matrix(carriers),
            self._view(powers),
            kernel.Places(*map(matrix, (sizes, places, owners))),
            self._view(out),
        )
        return Group(group.samples, places, sizes, owners, counts, group.batch_size, True), out

    def _view(self, tensor: Tensor) -> Matrix:
        """All of `tensor` as rows of float32."""
        if tensor.dtype != torch.float32 or not tensor.is_contiguous():
            tensor = tensor.float().contiguous()
        self._alive.append(tensor)
        width = tensor.shape[-1] if tensor.ndim else 1
        return Matrix(tensor.const_data_ptr(), tensor.numel() // width, width, 4 * width, 4, 4)

    def _crew(self, shares: int) -> Crew:
        samples, length, _ = self.x.shape
        by_token, _ = self.rules.bidder.flops
        threads = min(shares, worth(samples * length * by_token + self.x.numel() * length // 2))
        self._scratch = self.x.new_empty(threads * self._scratch_bytes, dtype=torch.uint8)
        return Crew(threads, shares, self._scratch.data_ptr(), self._scratch_bytes)
