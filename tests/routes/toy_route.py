"""A whole route outside the package: each item bids to run a residual branch."""

import torch
from torch import nn

from bidroute.routers import Auction
from bidroute.routes import AddedLayer, NothingToConvert, Route, register


class Branch(nn.Module):
    """What this route looks for: an MLP whose output the model adds to its input."""

    def __init__(self, dim, hidden):
        super().__init__()
        linears = nn.Linear(dim, hidden, bias=False), nn.Linear(hidden, dim, bias=False)
        self.dim, self.body = dim, nn.Sequential(linears[0], nn.ReLU(), linears[1])

    def forward(self, x):
        return self.body(x)


class BranchGate(AddedLayer):
    def __init__(self, dim, flops):
        super().__init__(num_experts=1)
        self.dim, self.flops = dim, flops
        self.bidding = Auction(1)
        self.register_buffer("slopes", torch.ones(dim))

    def record(self):
        return {"dim": self.dim, "flops": self.flops}

    @property
    def auction(self):
        return self.bidding

    @property
    def usual_costs(self):
        return (self.flops,)

    def forward(self, stock, x):
        items = x.flatten(0, -2)
        runs = self.decide(items.abs() @ self.slopes.abs()[:, None], x.shape[:-1]).won[:, 0]
        return torch.zeros_like(items).index_put((runs,), stock(items[runs])).view_as(x)


@register
class BranchRoute(Route):
    name, layer = "branches", BranchGate

    def find(self, task):
        found = {
            f"{name}.gate": BranchGate(m.dim, 2 * sum(p.numel() for p in m.parameters()))
            for name, m in task.model.named_modules()
            if isinstance(m, Branch)
        }
        if not found:
            raise NothingToConvert("Found no Branch.")
        return found

    def fit(self, task, layers):
        """A feature counts as much as the branch moves for it."""
        for name, layer in layers.items():
            branch = task.model.get_submodule(name.removesuffix(".gate"))
            layer.slopes.copy_(branch.body(torch.eye(layer.dim)).detach().norm(dim=1))
