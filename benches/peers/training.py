"""Time an MLP's step with our integer backward pass, beside PyTorch in f32 and in bf16 autocast."""

import json
import statistics
import subprocess
import sys

import torch
from linear import CORES, Runner, seconds_of, use_cores

# Rows and width.
SIZES = [(512, 2048), (64, 2048)]
LAYERS = 3
ROUNDS = 5


def pytorch(rows: int, width: int, threads: int, *, autocast: bool, fused: bool) -> Runner:
    model = torch.nn.Sequential(torch.nn.Linear(width, width))
    for _ in range(LAYERS - 1):
        model.extend([torch.nn.ReLU(), torch.nn.Linear(width, width)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused)
    x, target = torch.randn(2, rows, width)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = model(x)
        (output.float() - target).square().mean().backward()
        optimizer.step()

    def time_calls(count: int) -> list[float]:
        torch.set_num_threads(threads)
        return [seconds_of(step) for _ in range(count)]

    return Runner(threads, time_calls)


def measure(program: str, rows: int, width: int, threads: int) -> None:
    use_cores(threads)
    command, pipe = [program, *map(str, [rows, width, threads])], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:

        def time_calls(count: int) -> list[float]:
            assert child.stdin and child.stdout
            print(count, file=child.stdin, flush=True)
            seconds: list[float] = json.loads(child.stdout.readline())
            return seconds

        choices = [(False, False), (True, False), (True, True)]
        peers = [pytorch(rows, width, threads, autocast=a, fused=f) for a, f in choices]
        team = [Runner(threads, time_calls), *peers]
        for _ in range(ROUNDS):
            for runner in team:
                runner.take_turn()
    cells = [f"{rows} x {width}", str(threads)]
    cells += [f"{statistics.median(runner.turns):.1f}" for runner in team]
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}\n")
    print("| Rows and width | Threads | Ours, ms | f32 | bf16 | bf16, fused AdamW |")
    print("|---" * 6 + "|")
    for threads in range(1, min(len(CORES), 2) + 1):
        for rows, width in SIZES:
            measure(sys.argv[1], rows, width, threads)


if __name__ == "__main__":
    main()
