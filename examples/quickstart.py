"""Train a small model on easy and hard inputs, and see which get the compute.

Each input holds some numbers, and flags that ask for some of eight tangled functions of them.
An easy input asks for one function, and a hard one for a blend of four.
"""

import torch
from torch import Tensor, nn

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts

NUMBERS, FUNCTIONS = 8, 8
DIM = NUMBERS + FUNCTIONS
torch.manual_seed(0)
inner, outer = torch.randn(FUNCTIONS, NUMBERS, 6) / 3, torch.randn(FUNCTIONS, 6, DIM) / 2


def batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    numbers, hard = torch.randn(size, NUMBERS), torch.rand(size) < 0.3
    flags = torch.rand(size, FUNCTIONS).argsort() < torch.where(hard, 4, 1)[:, None]
    blend = nn.functional.normalize(flags.float())
    target = torch.einsum("nf,fnd->nd", blend, (numbers @ inner).tanh() @ outer)
    return torch.cat([numbers, 2 * flags], dim=1), target, hard


layer = MixtureOfExperts(FeedForwardExperts(DIM, 16, 8), BiddingRouter(DIM, 8))
optimizer = torch.optim.AdamW(layer.parameters(), 1e-2)
controller = bidroute.LagrangianComputeController(layer, target_compute=0.25)

for _ in range(1500):
    x, y, _ = batch(512)
    loss = nn.functional.mse_loss(layer(x), y) + controller.penalty()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    controller.step()

x, y, hard = batch(10_000)
with torch.no_grad(), bidroute.track(layer.eval()) as usage:
    errors = (layer(x) - y).square().mean(1) / y.var()
print(usage, end="\n\n")
winners = usage.layers[""].won.sum(1).float()
for name, chosen in {"easy": ~hard, "hard": hard}.items():
    print(
        f"{name} inputs: {winners[chosen].mean():.2f} experts, "
        f"{usage.item_flops[chosen].mean():,.0f} FLOPs, {errors[chosen].mean():.1%} error"
    )
