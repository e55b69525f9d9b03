"""Training to a budget with Lightning. Needs the extra `lightning`."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from bidroute.pricing.controller import LagrangianComputeController

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "bidroute.lightning needs lightning. Install bidroute with its extra, [lightning]."
    ) from error

__all__ = ["ComputeBudget"]


class ComputeBudget(Callback):
    """Trains to a budget: `Trainer(callbacks=[ComputeBudget(0.25)])`.

    It adds the penalty to each training loss, steps the controller, logs its `metrics`, and is
    saved in checkpoints. `options` go to `LagrangianComputeController`.

    Under manual optimisation, each `manual_backward` adds the whole penalty of the passes since the
    last one, and leaves your loss tensor as it is.
    """

    def __init__(self, target_compute: float | None = None, **options: Any) -> None:
        self._options = {"target_compute": target_compute, **options}
        self._controller: LagrangianComputeController | None = None
        self._saved: dict[str, Any] = {}
        self._undo = ExitStack()

    @property
    def controller(self) -> LagrangianComputeController:
        """The controller, once training has started."""
        if self._controller is None:
            raise RuntimeError("The controller is built when training starts. Call trainer.fit.")
        return self._controller

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._controller = LagrangianComputeController(pl_module, **self._options)
        if self._saved:
            self._controller.load_state_dict(self._saved)
            self._saved = {}
        strategy, backward = trainer.strategy, trainer.strategy.backward

        # A hook could only add in place, to what under manual optimisation is the user's tensor.
        def backward_with_penalty(loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            penalty = self.controller.penalty() / trainer.accumulate_grad_batches
            return backward(loss + penalty, *args, **kwargs)

        vars(strategy)["backward"] = backward_with_penalty
        self._undo.callback(vars(strategy).pop, "backward", None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._undo.close()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self.controller.step()
        metrics = self.controller.metrics()
        pl_module.log("compute", metrics.pop("compute"), prog_bar=True)
        pl_module.log_dict(metrics)

    def state_dict(self) -> dict[str, Any]:
        return self._controller.state_dict() if self._controller else self._saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
