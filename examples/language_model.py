"""Train a small GPT whose MLPs are bidding experts, and see where its compute goes.

python examples/language_model.py --data shakespeare.txt
torchrun --nproc-per-node 2 examples/language_model.py --data shakespeare.txt
torchrun --nproc-per-node 2 examples/language_model.py --data shakespeare.txt --expert_parallel 2
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from hardware import DEVICE, autocast
from jsonargparse import auto_cli
from jsonargparse.typing import ClosedUnitInterval, Path_fr, PositiveInt
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from tqdm import trange

import bidroute
from bidroute import BiddingRouter, FeedForwardExperts, MixtureOfExperts, parallel, plot

DIM, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 4, 64, 48
EXPERTS, HIDDEN = 32, 128
# The weight of λ × compute in the loss. It sharpens the bids, which pays with many small experts.
COMPUTE_WEIGHT = 4.0


def bidding_mlp() -> nn.Module:
    """The one line that differs from a dense GPT."""
    return MixtureOfExperts(FeedForwardExperts(DIM, HIDDEN, EXPERTS), BiddingRouter(DIM, EXPERTS))


class Block(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.qkv, self.out = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.mlp = mlp
        # ALiBi: each head looks back with its own decay, so there are no position embeddings.
        ahead = torch.arange(CONTEXT) - torch.arange(CONTEXT)[:, None]
        bias = ahead * torch.logspace(0.2, -1.5, HEADS)[:, None, None]
        self.register_buffer("bias", bias.masked_fill(ahead > 0, -torch.inf), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).contiguous()
        bias = self.bias[:, : x.shape[1], : x.shape[1]].to(q.dtype)
        attended = ((q * q.shape[-1] ** -0.5) @ k.mT + bias).softmax(-1) @ v
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def gpt(vocabulary: int, mlp: Callable[[], nn.Module]) -> nn.Module:
    embedding = nn.Embedding(vocabulary, DIM)
    nn.init.normal_(embedding.weight, std=0.3)
    blocks = [Block(mlp()) for _ in range(LAYERS)]
    return nn.Sequential(embedding, *blocks, nn.LayerNorm(DIM), nn.Linear(DIM, vocabulary)).to(
        DEVICE
    )


def read(path: Path) -> tuple[list[str], Tensor, Tensor]:
    """Return the text's characters, and its first 90% and last 10% as tokens."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    if len(text) < 20 * CONTEXT:
        raise SystemExit(f"{path} must hold at least {20 * CONTEXT} characters, got {len(text)}")
    codes, tokens = torch.tensor(list(map(ord, text))).unique(return_inverse=True)
    cut = len(text) * 9 // 10
    return list(map(chr, codes.tolist())), tokens[:cut].to(DEVICE), tokens[cut:].to(DEVICE)


def sample(tokens: Tensor, generator: torch.Generator | None = None) -> Tensor:
    starts = torch.randint(len(tokens) - CONTEXT, (BATCH,), generator=generator)
    return tokens.unfold(0, CONTEXT + 1, 1)[starts]


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    with autocast():
        logits = model(windows[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def optimizer_for(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    groups = parallel.parameter_groups(model)
    return torch.optim.AdamW(groups, lr, (0.9, 0.95), weight_decay=0.1, fused=True)


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    controller: bidroute.LagrangianComputeController | None,
    windows: Tensor,
) -> None:
    loss = loss_on(model, windows)
    (loss + controller.penalty() if controller else loss).backward()
    parallel.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if controller:
        controller.step()


def train(
    model: nn.Module,
    controller: bidroute.LagrangianComputeController | None,
    tokens: Tensor,
    steps: int,
    seed: int,
    lr: float = 2e-3,
) -> list[tuple[float, float]]:
    """Return each step's compute and price."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    optimizer = optimizer_for(model, lr)
    model = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    generator, history = torch.Generator().manual_seed(seed), []
    for step in trange(steps, disable=rank > 0, leave=False):
        for group in optimizer.param_groups:
            group["lr"] = lr * min((step + 1) / 50, 1, (1 - step / steps) / 0.6)
        train_step(model, optimizer, controller, sample(tokens, generator)[rank::ranks])
        if controller:
            history.append((controller.compute, controller.lambda_compute))
    return history


@torch.no_grad()
def validate(model: nn.Module, tokens: Tensor) -> float:
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)[:2048]
    return sum(loss_on(model.eval(), w).item() * len(w) for w in windows.split(64)) / len(windows)


@torch.no_grad()
def coloured_passage(model: nn.Module, tokens: Tensor, characters: list[str]) -> Text:
    """The more compute a character got, the redder it is."""
    passage = tokens[: min(len(tokens) // CONTEXT, 10) * CONTEXT]
    with bidroute.track(model) as usage:
        model(passage.view(-1, CONTEXT))
    flops, text = usage.item_flops.flatten(), Text()
    heat = (flops - flops.min()) / (flops.max() - flops.min()).clamp(min=1)
    for token, pale in zip(passage.tolist(), (255 * (1 - heat)).tolist(), strict=True):
        character = characters[token]
        shown = character if character.isprintable() or character.isspace() else "�"
        text.append(shown, Style(color="black", bgcolor=Color.from_rgb(255, pale, pale)))
    return text


def main(
    data: Path_fr,
    out: Path = Path("runs/language_model"),
    target_compute: ClosedUnitInterval = 3 / EXPERTS,
    steps: PositiveInt = 1000,
    seed: int = 0,
    expert_parallel: PositiveInt = 1,
) -> None:
    """Train a small GPT to a budget, then turn its dial.

    Args:
        data: A UTF-8 text file.
        out: The folder for the model, metrics.json and plots.
        expert_parallel: How many of torchrun's processes share one copy of the experts.
    """
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks % expert_parallel or EXPERTS % expert_parallel:
        raise SystemExit(
            f"--expert_parallel must divide the {EXPERTS} experts and the number of processes, "
            f"which is {ranks}, got {expert_parallel}. Start more with torchrun --nproc-per-node."
        )
    characters, train_tokens, validation_tokens = read(Path(data))
    if "RANK" in os.environ:  # started by torchrun
        dist.init_process_group()
    torch.manual_seed(seed)
    model = gpt(len(characters), bidding_mlp)
    if expert_parallel > 1:
        mesh = init_device_mesh(DEVICE.type, (ranks // expert_parallel, expert_parallel))
        parallel.shard_experts(model, mesh)
    controller = bidroute.LagrangianComputeController(
        model, target_compute, compute_weight=COMPUTE_WEIGHT
    )
    history = train(model, controller, train_tokens, steps, seed)
    bidroute.calibrate(model, [sample(train_tokens) for _ in range(8)], forward=loss_on)
    if expert_parallel > 1:  # One rank goes on alone, so it needs all the experts.
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model = gpt(len(characters), bidding_mlp)
        model.load_state_dict(state)
    if dist.is_initialized():
        dist.destroy_process_group()
    if int(os.environ.get("RANK", 0)) > 0:
        return

    out.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), out / "model.pt")
    with bidroute.track(model) as usage:
        loss = validate(model, validation_tokens)
    print(f"Validation loss {loss:.3f}\n\n{usage}\n")
    Console().print(coloured_passage(model, validation_tokens, characters))

    dial = []
    for experts in 1, 1.5, 2, 3, 4, 6, 8:
        bidroute.set_compute(model, experts / EXPERTS)
        with bidroute.track(model) as turned:
            dial.append({"asked": experts / EXPERTS, "loss": validate(model, validation_tokens)})
        dial[-1]["compute"] = turned.compute
    metrics = {"validation_loss": loss, "compute": usage.compute, "dial": dial}
    (out / "metrics.json").write_text(json.dumps(metrics, indent=2))
    plot.budget(*zip(*history, strict=True), target_compute).savefig(out / "budget.png")
    points = {"one model, every budget": [(point["compute"], point["loss"]) for point in dial]}
    plot.quality(points, ylabel="validation loss").savefig(out / "dial.png")
    print(f"\nPlots and metrics.json are in {out}")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
