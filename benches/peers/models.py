"""Run the llm example beside llama.cpp, on the same tokens.

`model` compares size and perplexity. `speed` compares speed and peak memory, with each side
starting from a file of rounded weights. The runners take turns, so a noisy moment hits them all.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import to_gguf
from tokenizers import Tokenizer

SCORED_TOKENS = 16 * 512
PROMPT_TOKENS = [128, 1000, 4000]
WRITTEN_TOKENS = 64
ROUNDS = 3
CORES = len(os.sched_getaffinity(0))

Report = dict[str, float]


@dataclass
class Text:
    words: str
    ids: list[int]


def run(command: list[str | Path], threads: int, given: str = "") -> tuple[str, float]:
    """Returns the output, and the peak memory in MB."""
    with tempfile.NamedTemporaryFile("r") as peak:
        timed: list[str | Path] = ["time", "--format=%M", f"--output={peak.name}", *command]
        env = {**os.environ, "RAYON_NUM_THREADS": str(threads)}
        done = subprocess.run(
            timed, check=False, input=given, capture_output=True, text=True, env=env
        )
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout, int(peak.read()) * 1024 / 1e6


@dataclass
class Programs:
    example: str
    llama: str
    folder: Path
    scratch: Path

    def ours(self, threads: int, *flags: str | Path) -> Report:
        file = self.scratch / "report.json"
        _, peak = run([self.example, "--model", self.folder, "--json", file, *flags], threads)
        return {**json.loads(file.read_text()), "peak": peak}

    def llama_cpp(self, kind: str, threads: int, text: Text, command: str, *flags: str) -> Report:
        given = " ".join(map(str, text.ids))
        output, peak = run([self.llama, command, self.gguf(kind), str(threads), *flags], 1, given)
        return {**json.loads(output), "peak": peak}

    def gguf(self, kind: str) -> Path:
        file = self.scratch / f"{kind}.gguf"
        if not file.exists() and kind == "F32":
            to_gguf.write(self.folder, file)
        elif not file.exists():
            run([self.llama, "quantize", self.gguf("F32"), file, kind], 1)
        return file

    def frozen(self, precision: str) -> Path:
        file = self.scratch / f"{precision}.bpk"
        if not file.exists():
            self.ours(CORES, "--precision", precision, "--save", file, "--tokens", "1")
        return file


def compare_models(programs: Programs, text: Text) -> None:
    file = programs.scratch / "text"
    file.write_text(text.words, encoding="utf-8")
    scores = {
        f"Ours, {name}": programs.ours(CORES, "--precision", name, "--perplexity", file)
        for name in ("f32", "int8", "int4")
    }
    for kind in ("F32", "Q8_0", "Q4_K_M", "Q4_0"):
        scores[f"llama.cpp, {kind}"] = programs.llama_cpp(kind, CORES, text, "perplexity")
    print("| Model | MB | Perplexity | Over float |\n|---|---|---|---|")
    for name, score in scores.items():
        size, own = score["weight_bytes"] / 1e6, score["perplexity"]
        cost = own / scores["Ours, f32"]["perplexity"] - 1
        print(f"| {name} | {size:.1f} | {own:.3f} | {cost:.2%} |")


def compare_speeds(programs: Programs, prompt: Text, threads: int, kinds: tuple[str, str]) -> None:
    """llama.cpp has its better figure of those with and without flash attention."""
    written = str(WRITTEN_TOKENS)
    flags = ["--prompt", prompt.words, "--tokens", written, "--no-stop"]
    runners: list[Callable[[], Report]] = [
        partial(programs.ours, threads, "--frozen", programs.frozen(kinds[0]), *flags),
        *(
            partial(programs.llama_cpp, kinds[1], threads, prompt, "speed", written, f)
            for f in "01"
        ),
    ]
    turns = [[runner() for runner in runners] for _ in range(ROUNDS)]
    cells = [", ".join(kinds), str(len(prompt.ids)), str(threads)]
    for key in ("prompt_tokens_per_s", "tokens_per_s", "peak"):
        own, *peers = (statistics.median(t[key] for t in side) for side in zip(*turns, strict=True))
        peer = min(peers) if key == "peak" else max(peers)
        cells.append(f"{own:.0f}, {peer:.0f}: {own / peer:.2f}")
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    part, example, llama = sys.argv[1:4]
    folder, source = map(Path, sys.argv[4:6])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    whole = source.read_text(encoding="utf-8-sig")
    offsets = tokenizer.encode(whole).offsets
    config = json.loads((folder / "config.json").read_text())
    context = config.get("n_positions") or config["max_position_embeddings"]

    def first(tokens: int) -> Text:
        words = whole[: offsets[:tokens][-1][1]]
        return Text(words, tokenizer.encode(words).ids)

    print("llama.cpp:", run([llama, "info"], 1)[0])
    with tempfile.TemporaryDirectory() as scratch:
        programs = Programs(example, llama, folder, Path(scratch))
        if part == "model":
            return compare_models(programs, first(SCORED_TOKENS))
        print("Each cell has our figure, llama.cpp's, and their ratio.\n")
        print("| Weights | Prompt | Threads | Prompt, tokens/s | Writing, tokens/s | Peak MB |")
        print("|---" * 6 + "|")
        for kinds in [("int8", "Q8_0"), ("int4", "Q4_0")]:
            for tokens in (one for one in PROMPT_TOKENS if one + WRITTEN_TOKENS <= context):
                for threads in (1, 2):
                    compare_speeds(programs, first(tokens), threads, kinds)


if __name__ == "__main__":
    main()
