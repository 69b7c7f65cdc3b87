"""Time QuantizedLinear beside the dynamic int8 layers of PyTorch and ONNX Runtime.

All three get the same weights and inputs, and take turns, so a noisy moment hits them all.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch.ao import quantization

# Rows, inputs and outputs.
SHAPES = [(1, 4096, 4096), (64, 1024, 1024), (512, 1024, 1024), (128, 768, 3072)]
TWO_THREAD_ROWS = 512
ROUNDS = 30
WARM_UP_CALLS = 5
TIMED_CALLS = 7
# The peers' idle threads spin for a while, and would take a core from the next turn.
PAUSE_AFTER_THREADS = 0.25

CORES = sorted(os.sched_getaffinity(0))

Floats = NDArray[np.float32]
FloatType = type[np.float32] | type[np.float16]


@dataclass
class Problem:
    """A layer and its input, as ONNX lays them out."""

    input: Floats
    weight: Floats
    bias: Floats

    def error_of(self, output: Floats) -> float:
        exact = self.input.astype(np.float64) @ self.weight.astype(np.float64) + self.bias
        return float(np.linalg.norm(output.reshape(exact.shape) - exact) / np.linalg.norm(exact))


@dataclass
class Runner:
    threads: int
    time_calls: Callable[[int], list[float]]
    # The median milliseconds of each turn.
    turns: list[float] = field(default_factory=list)

    def take_turn(self) -> None:
        use_cores(self.threads)
        seconds = self.time_calls(WARM_UP_CALLS + TIMED_CALLS)[WARM_UP_CALLS:]
        self.turns.append(statistics.median(seconds) * 1e3)
        if self.threads > 1:
            time.sleep(PAUSE_AFTER_THREADS)

    def speed_up_over(self, other: "Runner") -> float:
        """Round by round, since the machine's speed drifts."""
        return statistics.median(b / a for a, b in zip(self.turns, other.turns, strict=True))


def use_cores(count: int) -> None:
    """Cores differ in speed from moment to moment, so all runners get the same ones."""
    os.sched_setaffinity(0, CORES[:count])


def draw(rows: int, inputs: int, outputs: int) -> Problem:
    """Normal inputs, and the default weights of both PyTorch and Burn."""
    rng, bound = np.random.default_rng(1), inputs**-0.5
    return Problem(
        rng.standard_normal((rows, inputs), dtype=np.float32),
        rng.uniform(-bound, bound, (inputs, outputs)).astype(np.float32),
        rng.uniform(-bound, bound, outputs).astype(np.float32),
    )


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def pytorch(problem: Problem, threads: int) -> tuple[Floats, Runner]:
    layer = torch.nn.Linear(problem.weight.shape[0], problem.weight.shape[1]).eval()
    layer.weight.data = torch.tensor(problem.weight.T).contiguous()
    layer.bias.data = torch.tensor(problem.bias)
    config = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
    int8 = quantization.quantize_dynamic(torch.nn.Sequential(layer), config)[0]
    x = torch.tensor(problem.input)

    def time_calls(count: int) -> list[float]:
        torch.set_num_threads(threads)
        return [seconds_of(lambda: int8(x)) for _ in range(count)]

    return int8(x).numpy(), Runner(threads, time_calls)


def onnx_runtime(problem: Problem, threads: int) -> tuple[Floats, Runner]:
    """Its full range is the more exact on CPUs with VNNI, and saturates on others."""
    sessions = [onnx_session(problem, threads, reduce_range) for reduce_range in (False, True)]
    output, runner = min(sessions, key=lambda session: problem.error_of(session[0]))
    return output, runner(len(problem.input))


def onnx_session(
    problem: Problem, threads: int, reduce_range: bool, dtype: FloatType = np.float32
) -> tuple[Floats, Callable[[int], Runner]]:
    """The output, and a runner for any number of the input's rows. It drops casts to f32 itself."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.FLOAT),
            helper.make_node("MatMul", ["wide", "w"], ["product"]),
            helper.make_node("Add", ["product", "b"], ["sum"]),
            helper.make_node("Cast", ["sum"], ["y"], to=kind),
        ],
        "linear",
        [helper.make_tensor_value_info("x", kind, ["rows", len(problem.weight)])],
        [helper.make_tensor_value_info("y", kind, ["rows", len(problem.bias)])],
        [numpy_helper.from_array(problem.weight, "w"), numpy_helper.from_array(problem.bias, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        plain, packed = Path(folder, "f32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, plain)
        quantize_dynamic(
            plain, packed, per_channel=True, reduce_range=reduce_range, weight_type=QuantType.QInt8
        )
        session = ort.InferenceSession(packed, options, providers=["CPUExecutionProvider"])

    def runner(rows: int) -> Runner:
        feed = {"x": problem.input[:rows].astype(dtype)}
        call = partial(session.run, None, feed)
        return Runner(threads, lambda count: [seconds_of(call) for _ in range(count)])

    return session.run(None, {"x": problem.input.astype(dtype)})[0], runner


@contextmanager
def ours(
    program: str, problem: Problem, threads: int
) -> Iterator[tuple[Floats, Callable[[int, FloatType], Runner]]]:
    """The output, and a runner for any number of the input's rows in a float type."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in vars(problem).items():
            values.tofile(Path(folder, name))
        command = [program, folder, str(len(problem.input)), str(threads)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:

            def time_calls(rows: int, dtype: FloatType, count: int) -> list[float]:
                assert child.stdin and child.stdout
                print([count, rows, np.finfo(dtype).bits], file=child.stdin, flush=True)
                seconds: list[float] = json.loads(child.stdout.readline())
                return seconds

            # Its first answer shows that it has written the output.
            time_calls(1, np.float32, 0)
            output = np.fromfile(Path(folder, "output"), dtype=np.float32)
            yield output, lambda rows, dtype: Runner(threads, partial(time_calls, rows, dtype))


def measure(program: str, shape: tuple[int, int, int]) -> None:
    problem = draw(*shape)
    with ExitStack() as stack:
        teams = []
        for threads in [1, 2] if shape[0] == TWO_THREAD_ROWS and len(CORES) > 1 else [1]:
            # New threads and processes inherit this.
            use_cores(threads)
            output, our_runner = stack.enter_context(ours(program, problem, threads))
            own = output, our_runner(shape[0], np.float32)
            results = [own, pytorch(problem, threads), onnx_runtime(problem, threads)]
            teams.append([runner for _, runner in results])
        for _ in range(ROUNDS):
            for team in teams:
                for runner in team:
                    runner.take_turn()

    for team in teams:
        us, *peers = team
        cells = [" x ".join(map(str, shape)), str(us.threads)]
        cells += [f"{statistics.median(runner.turns):.3f}" for runner in team]
        cells.append(f"{min(us.speed_up_over(peer) for peer in peers):.2f}")
        if team is teams[0]:
            cells.append(", ".join(f"{problem.error_of(output):.2%}" for output, _ in results))
        else:
            gains = (two.speed_up_over(one) for one, two in zip(teams[0], team, strict=True))
            cells.append("gain over one thread: " + ", ".join(f"{gain:.2f}" for gain in gains))
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    # Or its second thread would start now, and stay on the one core that is allowed now.
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__}, ONNX Runtime {ort.__version__}\n")
    print("| Shape | Threads | Ours, ms | PyTorch | ONNX Runtime | Speed-up | Errors |")
    print("|---" * 7 + "|")
    for shape in SHAPES:
        measure(sys.argv[1], shape)


if __name__ == "__main__":
    main()
