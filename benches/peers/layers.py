"""Time a pass through all linear layers of a model, beside llama.cpp and ONNX Runtime.

The layers have the model's sizes and random weights, and each has its own, so that they come from
memory as in a real pass. The runners take turns, so a noisy moment hits them all.
"""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper, numpy_helper

# Inputs and outputs.
Shapes = list[tuple[int, int]]
# Takes a number of rows, and returns the seconds of a pass.
Runner = Callable[[int], float]

SMOL_LAYER = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
GPT2_LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
MODELS = {
    "SmolLM2-135M": 30 * SMOL_LAYER + [(576, 49152)],
    "GPT-2": 12 * GPT2_LAYER + [(768, 50257)],
}
# For each number of rows, the timed passes in a turn.
PASSES = {1: 9, 16: 5, 512: 1}
ROUNDS = 9
# The peers' idle threads spin for a while, and would take a core from the next turn.
PAUSE = 0.15
THREADS = len(os.sched_getaffinity(0))
# ONNX Runtime's choices: a scale for each channel, or the size of a block.
ONNX_BLOCKS: dict[int, list[int | None]] = {8: [None, 32, 64, 128], 4: [32, 64, 128]}


@contextmanager
def program(path: str, bits: int, shapes: Shapes) -> Iterator[Runner]:
    command = [path, *map(str, [bits, THREADS, *chain.from_iterable(shapes)])]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:

        def run(rows: int) -> float:
            assert child.stdin and child.stdout
            print(rows, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield run


def onnx_runtime(bits: int, block: int | None, shapes: Shapes) -> Runner:
    """Inputs become int8 in both operators."""
    rng, nodes = np.random.default_rng(1), []
    constants: list[TensorProto] = []
    for index, (inputs, outputs) in enumerate(shapes):
        if block is None:
            operator, settings = "DynamicQuantizeMatMul", {}
            codes = rng.integers(-64, 64, (inputs, outputs), dtype=np.int8)
            scales = rng.random(outputs, dtype=np.float32)
        else:
            operator = "MatMulNBits"
            settings = {
                "K": inputs,
                "N": outputs,
                "bits": bits,
                "block_size": block,
                "accuracy_level": 4,
            }
            size = (outputs, math.ceil(inputs / block), block * bits // 8)
            codes = rng.integers(-128, 128, size, dtype=np.int8).view(np.uint8)
            scales = rng.random(size[:2], dtype=np.float32)
        names = [f"x{inputs}", f"codes{index}", f"scales{index}"]
        constants += map(numpy_helper.from_array, [codes, scales], names[1:])
        node = helper.make_node(operator, names, [f"y{index}"], domain="com.microsoft", **settings)
        nodes.append(node)
    whole = onnx_session(nodes, constants, [node.output[0] for node in nodes], shapes)
    idle = onnx_session([], [], [node.input[0] for node in nodes], shapes)
    # What Python and the reading of the outputs take is not the layers' time.
    overhead = min(idle(1) for _ in range(50))
    return lambda rows: whole(rows) - overhead


def onnx_session(
    nodes: list[NodeProto], constants: list[TensorProto], results: list[str], shapes: Shapes
) -> Runner:
    """Takes a column of each result. Unread it would be dropped, and returned it would stay."""
    columns = [f"z{index}" for index in range(len(results))]
    reads = [
        helper.make_node("Gather", [result, "zero"], [column], axis=1)
        for result, column in zip(results, columns, strict=True)
    ]
    lens = sorted({inputs for inputs, _ in shapes})
    graph = helper.make_graph(
        [*nodes, *reads, helper.make_node("Concat", columns, ["z"], axis=0)],
        "layers",
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["rows", n]) for n in lens],
        [helper.make_tensor_value_info("z", TensorProto.FLOAT, None)],
        [*constants, numpy_helper.from_array(np.array(0), "zero")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    if not nodes:
        # It would merge the equal reads.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    rng = np.random.default_rng(1)
    feeds = {
        rows: {f"x{n}": rng.standard_normal((rows, n), dtype=np.float32) for n in lens}
        for rows in PASSES
    }

    def run(rows: int) -> float:
        start = time.perf_counter()
        session.run(None, feeds[rows])
        return time.perf_counter() - start

    return run


def turn(runner: Runner, rows: int) -> float:
    seconds = statistics.median(runner(rows) for _ in range(PASSES[rows]))
    time.sleep(PAUSE)
    return seconds


def measure(programs: list[str], name: str, bits: int) -> None:
    with ExitStack() as stack:
        runners = [stack.enter_context(program(path, bits, MODELS[name])) for path in programs]
        choices = [onnx_runtime(bits, block, MODELS[name]) for block in ONNX_BLOCKS[bits]]
        for rows in PASSES:
            # This warms them up too.
            trials = {each: min(turn(each, rows), turn(each, rows)) for each in runners + choices}
            team = [*runners, min(choices, key=trials.__getitem__)]
            rounds = [[turn(runner, rows) for runner in team] for _ in range(ROUNDS)]
            times = [list(turns) for turns in zip(*rounds, strict=True)]
            cells = [name, f"int{bits}", str(rows)]
            cells += [f"{1e3 * statistics.median(turns):.1f}" for turns in times]
            for peer in times[1:]:
                ratios = (theirs / ours for ours, theirs in zip(times[0], peer, strict=True))
                cells.append(f"{statistics.median(ratios):.2f}")
            print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    print(f"ONNX Runtime {ort.__version__}, {THREADS} threads\n")
    print("| Layers of | Weights | Rows | Ours, ms | llama.cpp | ONNX Runtime | Speed-ups | |")
    print("|---" * 8 + "|")
    for name in MODELS:
        for bits in ONNX_BLOCKS:
            measure(sys.argv[1:3], name, bits)


if __name__ == "__main__":
    main()
