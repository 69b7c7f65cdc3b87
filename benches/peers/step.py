"""Time a whole training step beside PyTorch DDP with each of its compressing hooks.

`link.sh` runs it. Our ranks take turns with PyTorch's, on the same link, model, batch size and
optimizer.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

# As in `training/`.
WIDTHS, BATCH_SIZE = [784, 2048, 2048, 10], 64
VOCABULARY, WIDTH, HEADS, WINDOWS, CONTEXT = 3072, 512, 8, 4, 64
RATE = 0.0001
WARM_UP_STEPS = 2
TIMED_STEPS = 6

INTERFACES = os.environ["INTERFACES"].split()
RANKS = len(INTERFACES)
PREFIX = "torch_"
# bf16 sends as much as fp16, and batched PowerSGD fails an assertion of its own.
THEIR_CASES = ["local", "dense", "fp16", "powersgd1", "powersgd4"]

Turns = dict[str, list[float]]


def mlp() -> nn.Module:
    layers = [layer for widths in pairwise(WIDTHS) for layer in (nn.Linear(*widths), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def transformer(layers: int) -> nn.Module:
    mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def block() -> nn.Module:
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True, norm_first=True
        )
        layer.register_forward_pre_hook(lambda _, inputs: (*inputs, mask, None, True))
        return layer

    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        *(block() for _ in range(layers)),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCABULARY, bias=False),
        nn.Flatten(0, 1),
    )


def batch(model: str) -> tuple[torch.Tensor, torch.Tensor]:
    if model == "mlp":
        return torch.randn(BATCH_SIZE, WIDTHS[0]), torch.randint(WIDTHS[-1], (BATCH_SIZE,))
    tokens, labels = torch.randint(VOCABULARY, (2, WINDOWS, CONTEXT))
    return tokens, labels.flatten()


def wrapped(model: nn.Module, case: str) -> nn.Module:
    if case == "local":
        return model
    is_low_rank = case.startswith("powersgd")
    # With more than one bucket, PowerSGD does not finish on Gloo.
    bucket_mb = 1000 if is_low_rank else None
    model = DistributedDataParallel(model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    if is_low_rank:
        rank = int(case.removeprefix("powersgd"))
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=WARM_UP_STEPS)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif case == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


def optimizer_of(model: nn.Module, name: str) -> torch.optim.Optimizer:
    if name == "adam":
        return torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9, fused=True)


def pytorch_turn(model: nn.Module, optimizer: torch.optim.Optimizer, name: str) -> float:
    """The mean over the ranks of each one's median milliseconds."""
    batches = [batch(name) for _ in range(WARM_UP_STEPS + TIMED_STEPS)]
    dist.barrier()
    seconds = []
    for inputs, labels in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    total = torch.tensor(statistics.median(seconds[WARM_UP_STEPS:]) * 1e3)
    dist.all_reduce(total)
    return float(total) / RANKS


def our_turn(args: argparse.Namespace) -> dict[str, float]:
    cases = [case for case in args.cases if not case.startswith(PREFIX)]
    flags = [f"--{name}={vars(args)[name]}" for name in ("model", "layers", "optimizer")]
    command = [*args.ours.splitlines(), "--rounds=1", *flags, *cases]
    output = subprocess.check_output(command, text=True) if cases else ""
    return {name: float(figure) for _, name, figure in map(str.split, output.splitlines())}


def report(figures: Turns) -> None:
    def median(name: str) -> str:
        return f"{statistics.median(figures[name]):.1f}" if name in figures else ""

    print(f"\nPyTorch {torch.__version__}\n")
    print("| Case | Step, ms | Added | In `reduce` | Codec | MB sent | Time over our `1bit` |")
    print("|---|---|---|---|---|---|---|")
    for case in [name.removeprefix("step_") for name in figures if name.startswith("step_")]:
        times = figures[f"step_{case}"]
        local = figures.get(f"step_{PREFIX}local" if case.startswith(PREFIX) else "step_local", [])
        # Round by round, since the machine's speed drifts.
        added = [a - b for a, b in zip(times, local, strict=False)]
        ratios = [a / b for a, b in zip(times, figures.get("step_1bit", []), strict=False)]
        cells = [
            case,
            median(f"step_{case}"),
            f"{statistics.median(added):.1f}" if added else "",
            *(median(f"{kind}_{case}") for kind in ("call", "codec", "sent")),
            f"{statistics.median(ratios):.2f}" if ratios else "",
        ]
        print(f"| {' | '.join(cells)} |")


def run_rank(rank: int, folder: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACES[rank]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    build = mlp if args.model == "mlp" else partial(transformer, args.layers)
    cases = [case for case in args.cases if case.startswith(PREFIX)]
    models = {case: wrapped(build(), case.removeprefix(PREFIX)) for case in cases}
    optimizers = {case: optimizer_of(model, args.optimizer) for case, model in models.items()}
    figures: Turns = defaultdict(list)
    for _ in range(args.rounds):
        # The other ranks sleep in the next barrier meanwhile.
        if rank == 0:
            for name, figure in our_turn(args).items():
                figures[name].append(figure)
        for case, model in models.items():
            figures[f"step_{case}"].append(pytorch_turn(model, optimizers[case], args.model))
    if rank == 0:
        report(figures)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", required=True, help="the command for our ranks, a word to a line")
    parser.add_argument("--model", choices=["mlp", "transformer"], default="mlp")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--optimizer", choices=["sgd", "adam"], default="sgd")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("cases", nargs="+")
    args = parser.parse_intermixed_args()
    for case in args.cases:
        if case.startswith(PREFIX) and case.removeprefix(PREFIX) not in THEIR_CASES:
            parser.error(f"{case} is not {PREFIX} and one of {', '.join(THEIR_CASES)}")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, args=(scratch, args), nprocs=RANKS)


if __name__ == "__main__":
    main()
