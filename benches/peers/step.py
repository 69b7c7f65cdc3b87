"""Time a whole training step beside PyTorch DDP with each of its compressing hooks.

The arguments are the command that starts `link.rs` on two ranks. It takes turns with PyTorch's two
ranks, on the same link, model, batch size and optimizer.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

# As in `link.rs`.
WIDTHS = [784, 2048, 2048, 10]
BATCH_SIZE = 64
WARM_UP_STEPS = 2
TIMED_STEPS = 6

RANKS = 2
ROUNDS = 9
OUR_CASES = ["local", "none", "4bit", "1bit"]


def mlp() -> nn.Module:
    layers = [layer for widths in pairwise(WIDTHS) for layer in (nn.Linear(*widths), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def ddp(hook: Callable[..., object] | None = None, rank: int | None = None) -> nn.Module:
    # With more than one bucket, PowerSGD does not finish on Gloo.
    bucket_mb = 100 if rank else None
    model = DistributedDataParallel(mlp(), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    state = rank and powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=WARM_UP_STEPS)
    if hook:
        model.register_comm_hook(state, hook)
    return model


def hooked_models() -> dict[str, nn.Module]:
    """bf16 sends as much as fp16, and batched PowerSGD fails an assertion of its own."""
    return {
        "fp16": ddp(default_hooks.fp16_compress_hook),
        "PowerSGD, rank 4": ddp(powerSGD_hook.powerSGD_hook, 4),
        "PowerSGD, rank 1": ddp(powerSGD_hook.powerSGD_hook, 1),
    }


def pytorch_turn(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """The mean over the ranks of each one's median milliseconds."""
    batches = [
        (torch.randn(BATCH_SIZE, WIDTHS[0]), torch.randint(WIDTHS[-1], (BATCH_SIZE,)))
        for _ in range(WARM_UP_STEPS + TIMED_STEPS)
    ]
    dist.barrier()
    seconds = []
    for images, labels in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    total = torch.tensor(statistics.median(seconds[WARM_UP_STEPS:]) * 1e3)
    dist.all_reduce(total)
    return float(total) / RANKS


def our_turn(command: list[str]) -> dict[str, float]:
    output = subprocess.check_output([*command, "--rounds", "1", *OUR_CASES], text=True)
    lines = (line.split() for line in output.splitlines() if line.startswith("ms step_"))
    return {name.removeprefix("step_"): float(ms) for _, name, ms in lines}


def report(ours: dict[str, list[float]], theirs: dict[str, list[float]], hooks: list[str]) -> None:
    print(f"\nPyTorch {torch.__version__}\n\n| Step | ms | Time over our `1bit` |\n|---|---|---|")
    ratios = {}
    for library, turns in [("Ours", ours), ("PyTorch", theirs)]:
        for name, times in turns.items():
            # Round by round, since the machine's speed drifts.
            ratios[name] = statistics.median(
                a / b for a, b in zip(times, ours["1bit"], strict=True)
            )
            print(f"| {library}: {name} | {statistics.median(times):.1f} | {ratios[name]:.2f} |")
    print(f"\nSpeed-up over the best hook: {min(ratios[name] for name in hooks):.2f}")


def run_rank(rank: int, folder: str, command: list[str]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    hooked = hooked_models()
    models = {"local": mlp(), "dense": ddp()} | hooked
    optimizers = {
        name: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
        for name, model in models.items()
    }
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        # The other rank sleeps in the next barrier meanwhile.
        if rank == 0:
            for name, ms in our_turn(command).items():
                ours[name].append(ms)
        for name, model in models.items():
            theirs[name].append(pytorch_turn(model, optimizers[name]))
    if rank == 0:
        report(ours, theirs, list(hooked))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, args=(scratch, sys.argv[1:]), nprocs=RANKS)
