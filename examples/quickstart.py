"""Train a small model on easy and hard inputs, and see which get the compute.

An easy input's target is the input itself. A hard one's is a tangled function of it.
"""

import torch
from torch import Tensor, nn

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts

DIM, EXPERTS = 16, 16
torch.manual_seed(0)
tangle = torch.randn(2, DIM, DIM) / DIM**0.5


def batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(size, DIM)
    hard = torch.rand(size) < 0.3
    x[:, 0] = torch.where(hard, 2, -1)  # The first feature tells them apart.
    return x, x + hard[:, None] * (x @ tangle[0]).sin() @ tangle[1], hard


# With min_experts=0, an input that needs no expert pays for none.
router = BiddingRouter(DIM, EXPERTS, min_experts=0)
layer = MixtureOfExperts(FeedForwardExperts(DIM, 16, EXPERTS), router)
optimizer = torch.optim.AdamW(layer.parameters(), 1e-2)
controller = bidroute.LagrangianComputeController(layer, target_compute=0.1)

for _ in range(800):
    x, y, _ = batch(512)
    loss = nn.functional.mse_loss(x + layer(x), y) + controller.penalty()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    controller.step()

x, y, hard = batch(10_000)
with torch.no_grad(), bidroute.track(layer.eval()) as usage:
    errors = (x + layer(x) - y).square().mean(1)
print(usage, end="\n\n")
winners = usage.layers[""].won.sum(1).float()
for name, chosen in {"easy": ~hard, "hard": hard}.items():
    print(
        f"{name} inputs: {winners[chosen].mean():.2f} experts, "
        f"{usage.item_flops[chosen].mean():.0f} FLOPs, error {errors[chosen].mean():.3f} "
        f"(with no experts, {(x - y)[chosen].square().mean():.3f})"
    )
