"""Look for cliffs: time our default layer beside ONNX Runtime's int8 on 1 to 128 rows.

For each shape and float type it prints our worst speed-up, and the most by which a batch takes
longer than a larger one.
"""

import logging
import statistics
import sys

import numpy as np
from linear import Runner, draw, onnx_session, ours, use_cores

# Inputs and outputs.
SHAPES = [(1000, 1000), (768, 2), (768, 768), (577, 33), (64, 3000), (3071, 130), (100, 100)]
ROWS = [*range(1, 14), 16, 17, 23, 24, 25, 31, 32, 47, 48, 64, 97, 127, 128]
ROUNDS = 15


def measure(program: str, inputs: int, outputs: int) -> None:
    problem = draw(max(ROWS), inputs, outputs)
    with ours(program, problem, 1) as (_, our_runner):
        for dtype in (np.float32, np.float16):
            peer = onnx_session(problem, 1, False, dtype)[1]
            teams: list[tuple[Runner, Runner]] = [(our_runner(n, dtype), peer(n)) for n in ROWS]
            for _ in range(ROUNDS):
                for team in teams:
                    for runner in team:
                        runner.take_turn()
            gains = [(us.speed_up_over(them), n) for (us, them), n in zip(teams, ROWS, strict=True)]
            own = [us for us, _ in teams]
            cliff, rows = max(
                (later.speed_up_over(us), ROWS[index])
                for index, us in enumerate(own)
                for later in own[index + 1 :]
            )
            cells = [f"{inputs} x {outputs}", dtype.__name__]
            cells.append(f"{statistics.median(gain for gain, _ in gains):.2f}")
            cells += ["{:.2f} on {}".format(*min(gains)), f"{cliff:.2f} on {rows}"]
            print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    logging.disable(logging.WARNING)
    use_cores(1)
    print(
        "| Shape | Type | Median speed-up | Worst, on rows | Time over a larger batch's, on rows |"
    )
    print("|---" * 5 + "|")
    for shape in SHAPES:
        measure(sys.argv[1], *shape)


if __name__ == "__main__":
    main()
