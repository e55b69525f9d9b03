"""Training to a budget with Lightning. Needs the extra `lightning`."""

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

    It adds the penalty to each training loss, steps the controller, logs `compute` and
    `lambda_compute`, and is saved in checkpoints. `options` go to `LagrangianComputeController`.
    """

    def __init__(self, target_compute: float | None = None, **options: Any) -> None:
        self._options = {"target_compute": target_compute, **options}
        self._controller: LagrangianComputeController | None = None
        self._saved: dict[str, Any] = {}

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

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        # This loss is already divided for accumulation, and scaled for float16.
        penalty = self.controller.penalty() / trainer.accumulate_grad_batches
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loss.add_(penalty if scaler is None else scaler.scale(penalty))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self.controller.step()
        pl_module.log("compute", self.controller.compute, prog_bar=True)
        pl_module.log("lambda_compute", self.controller.lambda_compute)

    def state_dict(self) -> dict[str, Any]:
        return self._controller.state_dict() if self._controller else self._saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
