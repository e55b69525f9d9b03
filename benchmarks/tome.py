"""Token Merging, written from the paper: Bolya et al., "Token Merging: Your ViT But Faster", 2023.

Between attention and the MLP, a block merges its r most alike pairs of tokens, by the cosine of
their keys. It runs on the layers of a stock ViT, so on the same kernels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ToMe(nn.Module):
    """A transformers ViT classifier that spends `compute` of its blocks' FLOPs.

    With a `slope` of 0 every block merges as many tokens. At 1 the number falls to none.
    """

    def __init__(self, stock: nn.Module, compute: float, slope: float = 0) -> None:
        super().__init__()
        self.stock, config = stock, stock.config
        self.tokens = (config.image_size // config.patch_size) ** 2 + 1
        shape = 1 + slope * torch.linspace(1, -1, config.num_hidden_layers)
        totals = (total * shape.cumsum(0) / shape.sum() for total in range(4 * self.tokens))
        schedules = (each.round().diff(prepend=torch.zeros(1)).int().tolist() for each in totals)
        self.schedule = min(schedules, key=lambda each: abs(self._compute(each) - compute))
        self.compute = self._compute(self.schedule)

    def forward(self, pixel_values: Tensor) -> Tensor:
        vit, heads = self.stock.vit, self.stock.config.num_attention_heads
        x = vit.embeddings(pixel_values)
        sizes = x.new_ones(*x.shape[:2], 1)
        for block, merges in zip(vit.layers, self.schedule, strict=True):
            attention, normed = block.attention, block.layernorm_before(x)
            q, k, v = (
                each(normed).unflatten(-1, (heads, -1)).transpose(1, 2)
                for each in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            mixed = F.scaled_dot_product_attention(q, k, v, sizes.log().mT[:, None])
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            x, sizes = merge(x, sizes, k.mean(1), min(merges, (x.shape[1] - 1) // 2))
            x = x + block.mlp(block.layernorm_after(x))
        return self.stock.classifier(vit.layernorm(x[:, 0]))

    def _compute(self, schedule: list[int]) -> float:
        config, tokens, spent = self.stock.config, self.tokens, 0.0
        dim, mlp = config.hidden_size, 4 * config.hidden_size * config.intermediate_size
        for merges in schedule:
            spent += tokens * (8 * dim * dim + 4 * tokens * dim)
            spent += tokens * tokens / 2 * dim / config.num_attention_heads  # the matching
            tokens -= min(merges, (tokens - 1) // 2)
            spent += tokens * mlp
        full = self.tokens * (8 * dim * dim + 4 * self.tokens * dim + mlp)
        return spent / (len(schedule) * full)


def merge(x: Tensor, sizes: Tensor, keys: Tensor, merges: int) -> tuple[Tensor, Tensor]:
    """Move the `merges` even tokens that are most like an odd one into it, but the first."""
    if merges == 0:
        return x, sizes
    keys = F.normalize(keys, dim=-1)
    likeness, partners = (keys[:, ::2] @ keys[:, 1::2].mT).max(-1)
    likeness[:, 0] = -torch.inf
    order = likeness.argsort(descending=True)
    going, staying = order[:, :merges], order[:, merges:].sort().values
    rows = torch.arange(len(x), device=x.device)[:, None]

    def summed(values: Tensor) -> Tensor:
        even, odd = values[:, ::2], values[:, 1::2]
        odd = odd.index_put((rows, partners[rows, going]), even[rows, going], accumulate=True)
        return torch.cat([even[rows, staying], odd], 1)

    totals = summed(sizes)
    return summed(x * sizes) / totals, totals
