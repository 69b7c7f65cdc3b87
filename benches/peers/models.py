"""Run the llm example beside llama.cpp: size, perplexity and speed, on the same tokens."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import to_gguf
from tokenizers import Tokenizer

SCORED_TOKENS = 16 * 512
PROMPT_TOKENS = 128
WRITTEN_TOKENS = 64
ROUNDS = 5
THREADS = str(len(os.sched_getaffinity(0)))

Report = dict[str, float]


@dataclass
class Runner:
    name: str
    score: Callable[[], Report]
    # One for each setting that may be its best.
    timers: list[Callable[[], Report]]


def output_of(command: list[str | Path], given: str = "") -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def ours(example: str, folder: Path, precision: str, prompt: str, text: Path) -> Runner:
    def run(*flags: str | Path) -> Report:
        file = text.with_name("report.json")
        output_of([example, "--model", folder, "--precision", precision, "--json", file, *flags])
        report: Report = json.loads(file.read_text())
        return report

    timed = ["--prompt", prompt, "--tokens", str(WRITTEN_TOKENS), "--no-stop"]
    return Runner(
        f"Ours, {precision}",
        lambda: run("--tokens", "1", "--perplexity", text),
        [lambda: run(*timed)],
    )


def llama_cpp(program: str, floats: Path, kind: str, ids: list[int]) -> Runner:
    file = floats.with_stem(kind)
    if file != floats:
        output_of([program, "quantize", floats, file, kind])

    def run(command: str, ids: list[int], *flags: str) -> Report:
        given = " ".join(map(str, ids))
        report: Report = json.loads(output_of([program, command, file, THREADS, *flags], given))
        return report

    def timer(flash_attention: str) -> Callable[[], Report]:
        return lambda: run("speed", ids[:PROMPT_TOKENS], str(WRITTEN_TOKENS), flash_attention)

    return Runner(f"llama.cpp, {kind}", lambda: run("perplexity", ids), [timer("0"), timer("1")])


def compare(runners: list[Runner]) -> None:
    """The first runner is the float model."""
    timers = [timer for runner in runners for timer in runner.timers]
    turns = [{timer: timer() for timer in timers} for _ in range(ROUNDS)]
    print("| Model | MB | Perplexity | Over float | Prompt tokens/s | Tokens/s |")
    print("|---" * 6 + "|")
    scores = [runner.score() for runner in runners]
    for runner, score in zip(runners, scores, strict=True):
        cost = score["perplexity"] / scores[0]["perplexity"] - 1
        cells = [runner.name, f"{score['weight_bytes'] / 1e6:.1f}"]
        cells += [f"{score['perplexity']:.3f}", f"{cost:.2%}"]
        for key in ("prompt_tokens_per_s", "tokens_per_s"):
            medians = (statistics.median(t[timer][key] for t in turns) for timer in runner.timers)
            cells.append(f"{max(medians):.1f}")
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    example, llama_program = sys.argv[1:3]
    folder, source = map(Path, sys.argv[3:5])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    whole = source.read_text(encoding="utf-8-sig")
    offsets = tokenizer.encode(whole).offsets[:SCORED_TOKENS]
    scored, prompt = whole[: offsets[-1][1]], whole[: offsets[:PROMPT_TOKENS][-1][1]]
    ids = tokenizer.encode(scored).ids
    print(f"{folder.name}: {len(ids)} tokens, {THREADS} threads\n")
    print("llama.cpp:", output_of([llama_program, "info"]))
    with tempfile.TemporaryDirectory() as scratch:
        text, floats = Path(scratch, "text"), Path(scratch, "F32.gguf")
        text.write_text(scored, encoding="utf-8")
        to_gguf.write(folder, floats)
        kinds = ["F32", "Q8_0", "Q4_K_M", "Q4_0"]
        compare(
            [ours(example, folder, name, prompt, text) for name in ("f32", "int8", "int4")]
            + [llama_cpp(llama_program, floats, kind, ids) for kind in kinds]
        )


if __name__ == "__main__":
    main()
