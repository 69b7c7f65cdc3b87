"""Train the model of the `char_lm` example under PyTorch DDP, dense and with its PowerSGD hook.

It prints the validation loss of each. The model, batches, optimizer and schedule are the example's,
but PyTorch draws other weights and another order from a seed.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

# As in `examples/char_lm`.
WIDTH, HEADS, LAYERS, CONTEXT = 96, 4, 2, 64
RANKS, BATCH_SIZE, STEPS = 4, 8, 600
PEAK_RATE, RISE, BETAS, WEIGHT_DECAY = 0.012, 0.1, (0.8, 0.99), 0.01

# The hook cannot start sooner.
DENSE_STEPS = 2


class Block(nn.Module):  # type: ignore[misc]
    """PyTorch's own layer joins three matrices into one, which would get a third of the rank."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        inputs = self.first_norm(features)
        by_head = [
            layer(inputs).view(-1, CONTEXT, HEADS, WIDTH // HEADS).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        attended = nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
        features = features + self.output(attended.swapaxes(1, 2).reshape(features.shape))
        return features + self.narrow(self.widen(self.second_norm(features)).relu())


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        blocks = [Block() for _ in range(LAYERS)]
        self.rest = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        inputs, targets = windows[:, :CONTEXT], windows[:, 1:]
        logits = self.rest(self.tokens(inputs) + self.positions.weight)
        return nn.functional.cross_entropy(logits.swapaxes(1, 2), targets)


def validation_loss(tokens: torch.Tensor, seed: int, low_rank: int | None) -> float:
    parts = tokens.tensor_split([len(tokens) - len(tokens) // 10])
    train, held_out = (part.unfold(0, CONTEXT + 1, CONTEXT) for part in parts)
    torch.manual_seed(seed)
    model = Transformer(int(tokens.max()) + 1)
    # With more than one bucket, PowerSGD does not finish on Gloo.
    shared = DistributedDataParallel(model, bucket_cap_mb=100)
    if low_rank:
        state = powerSGD_hook.PowerSGDState(None, low_rank, start_powerSGD_iter=DENSE_STEPS)
        shared.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.AdamW(model.parameters(), betas=BETAS, weight_decay=WEIGHT_DECAY)

    needed = STEPS * RANKS * BATCH_SIZE
    order = torch.cat([torch.randperm(len(train)) for _ in range(needed // len(train) + 1)])
    for step, batches in enumerate(order[:needed].view(STEPS, RANKS, BATCH_SIZE)):
        height = min((step + 1) / STEPS / RISE, (1 - step / STEPS) / (1 - RISE), 1)
        optimizer.param_groups[0]["lr"] = PEAK_RATE * height
        optimizer.zero_grad()
        shared(train[batches[dist.get_rank()]]).backward()
        optimizer.step()
    with torch.inference_mode():
        own = held_out[dist.get_rank() :: RANKS]
        total = model(own) * len(own)
        dist.all_reduce(total)
    return float(total) / len(held_out)


def run_rank(rank: int, folder: str, tokens: torch.Tensor, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for seed in args.seeds:
        dense, hooked = (validation_loss(tokens, seed, case) for case in (None, args.rank))
        if rank == 0:
            print(f"seed {seed}: dense {dense:.4f}, rank {args.rank} {hooked:.4f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    args = parser.parse_args()
    _, tokens = torch.tensor(list(args.text.read_bytes())).unique(return_inverse=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, args=(scratch, tokens, args), nprocs=RANKS)


if __name__ == "__main__":
    main()
