"""Time all-MiniLM-L6-v2 in int8 beside ONNX Runtime, and ViT-B/16's encoder beside Burn's floats.

The runners take turns, so a noisy moment hits them all. Tokens are random, since only their
number matters.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download, snapshot_download
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

# The median milliseconds, and the first token's state.
Timing = tuple[float, list[float]]
Ids = NDArray[np.int64]

LENGTHS = {"29 tokens": [29], "229 tokens": [229], "32 sentences": list(range(9, 41))}
ROUNDS = 7
SECONDS = 0.3
# The peer's idle threads spin for a while, and would take a core from the next turn.
PAUSE = 0.15


@contextmanager
def ours(program: str, folder: str, threads: int) -> Iterator[Callable[[object], Timing]]:
    pipe, env = subprocess.PIPE, {**os.environ, "RAYON_NUM_THREADS": str(threads)}
    with subprocess.Popen([program, folder], stdin=pipe, stdout=pipe, text=True, env=env) as child:

        def run(job: object) -> Timing:
            assert child.stdin and child.stdout
            print(json.dumps(job), file=child.stdin, flush=True)
            milliseconds, state = json.loads(child.stdout.readline())
            return milliseconds, state

        yield run


def onnx_files(scratch: Path) -> list[str | Path]:
    """The float model, the published int8 one, and one whose attention was fused before that."""
    floats, published = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        for name in ("model", "model_quantized")
    )
    fused, rounded = scratch / "fused.onnx", scratch / "int8.onnx"
    optimize_model(floats, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(fused))
    quantize_dynamic(fused, rounded, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return [fused, published, rounded]


def onnx_runtime(file: str | Path, threads: int) -> Callable[[Ids], Timing]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(file, options)
    is_narrow = session.get_inputs()[0].type == "tensor(int32)"

    def run(ids: Ids) -> Timing:
        given = {"input_ids": ids, "attention_mask": ids > 0, "token_type_ids": 0 * ids}
        feed = {name: x.astype(np.int32 if is_narrow else np.int64) for name, x in given.items()}
        state, times = session.run(None, feed)[0][0, 0], [0.0]
        while sum(times) < SECONDS:
            start = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - start)
        time.sleep(PAUSE)
        return 1e3 * statistics.median(times[1:]), state.tolist()

    return run


def in_turns(runners: list[Callable[[], Timing]]) -> list[Timing]:
    turns = zip(*([runner() for runner in runners] for _ in range(ROUNDS)), strict=True)
    return [(statistics.median(timing[0] for timing in own), own[0][1]) for own in turns]


def row(work: str, threads: int, own: Timing, peer: Timing, floats: Timing) -> None:
    def cosine(timing: Timing) -> str:
        a, b = np.array(timing[1]), np.array(floats[1])
        return f"{a @ b / np.linalg.norm(a) / np.linalg.norm(b):.4f}"

    cells: list[Any] = [work, threads, f"{own[0]:.2f}", f"{peer[0]:.2f}", f"{peer[0] / own[0]:.2f}"]
    print("|", " | ".join(map(str, [*cells, cosine(own), cosine(peer)])), "|", flush=True)


def main() -> None:
    wanted = ["*.json", "model.safetensors"]
    folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as scratch:
        files = onnx_files(Path(scratch))
        print("| Work | Threads | Ours, ms | Peer, ms | Speed-up | Our cosine | Its cosine |")
        print("|---" * 7 + "|")
        for threads in (1, 2):
            peers = [onnx_runtime(file, threads) for file in files]
            with ours(sys.argv[1], folder, threads) as run:
                for work, lengths in LENGTHS.items():
                    ids = rng.integers(1000, 30_000, (len(lengths), max(lengths)))
                    ids *= np.arange(max(lengths)) < np.array(lengths)[:, None]
                    job = partial(run, {"sentences": ids.tolist()})
                    own, floats, *int8 = in_turns([job, *(partial(peer, ids) for peer in peers)])
                    row(f"MiniLM, {work}", threads, own, min(int8), floats)
                own, floats = in_turns([partial(run, "vit_int8"), partial(run, "vit_f32")])
                row("ViT-B/16", threads, own, floats, floats)


if __name__ == "__main__":
    main()
