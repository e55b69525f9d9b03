"""The linear maps of one exit, while they are fitted."""

from typing import NamedTuple

import torch
from torch import Tensor

from bidroute.routes.depth.exit import Exit
from bidroute.routes.depth.ridge import Line, Ridge

_HARDLY_A_PENALTY = 1e-3


class Guess(NamedTuple):
    """The maps are as in `Exit`. What they give is for samples that were left out of the fit."""

    probe: Line
    guess: Line
    outputs: Tensor  # [N, C], from the probe
    vectors: Tensor  # [N, D], from the guess
    summary: Tensor | None = None

    @classmethod
    def fitted(cls, features: Tensor, vectors: Tensor, outputs: Tensor) -> Guess:
        """For N samples' `features`, and the true `vectors` and `outputs`."""
        ridge = Ridge(features)
        # Most of a vector may mean nothing to the head, so the outputs choose the penalty.
        penalty = ridge.best_penalty(outputs)
        probe, guess = (ridge.line(y, penalty) for y in (outputs, vectors))
        return cls(probe, guess, *(ridge.left_out(y, penalty) for y in (outputs, vectors)))

    def summarised(self, features: Tensor, size: int) -> Guess:
        """This, through `size` numbers: the outputs, and the directions in which guesses vary most.

        With the outputs among them, a linear head gives the same as before.
        """
        outputs, vectors = self.probe(features), self.guess(features)
        centred = (vectors - vectors.mean(0)).double()
        directions = torch.linalg.eigh(centred.T @ centred)[1][:, outputs.shape[1] - size :].float()

        def narrow(outputs: Tensor, vectors: Tensor) -> Tensor:
            return torch.cat([outputs, vectors @ directions], -1)

        widen = Ridge(narrow(outputs, vectors)).line(vectors, _HARDLY_A_PENALTY)
        return self._replace(
            summary=narrow(self.probe.weight, self.guess.weight),
            guess=Line(widen.weight, widen(narrow(self.probe.bias, self.guess.bias))),
            vectors=widen(narrow(self.outputs, self.vectors)),
        )

    def write(self, way_out: Exit) -> None:
        """Copy the maps into an exit of their sizes."""
        buffers = way_out.probe, way_out.probe_bias, way_out.guess, way_out.guess_bias
        for buffer, values in zip(buffers, (*self.probe, *self.guess), strict=True):
            buffer.copy_(values)
        if way_out.summary is not None and self.summary is not None:
            way_out.summary.copy_(self.summary)
