"""Assembles CUDA C++ or PTX kernels with NVIDIA's tools, and prints what each takes on sm_90.

It fails if a kernel spills too much, or lacks the instructions that it was written for.
"""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

TOOLKIT = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13"
ARCHITECTURES = [75, 80, 90]
# Assembling takes minutes, and most changes leave most kernels as they were.
CACHE = Path(sys.prefix) / "reports"

# Their `vector` variants must move 128 bits at a time.
WIDE_LOADS = {
    *(
        "encode",
        "summarize_tiles",
        "decode",
        "scan_part",
        "encode_row",
        "encode_signs",
        "encode_scaled",
    ),
    *("times_right", "times_left", "add_products"),
    *("choose_short", "add_input", "count_chunks", "tally_chunks", "list_chosen"),
    *("multiply_few_rows", "multiply_tiles", "multiply_strips", "multiply_blocks"),
}
WIDE_STORES = {
    *(
        "encode",
        "decode",
        "encode_signs",
        "encode_scaled",
        "decode_bands",
        "times_right",
        "add_products",
    ),
    *("choose_short", "add_input", "multiply_blocks"),
}
# ptxas may spill a few words by choice, so that more cubes run at once. CubeCL cannot forbid it.
# Only the variants with one of these in their names may do so. None of them has a speed target.
COOL_VARIANTS = {"f64", "scalar", "2bit", "8bit", "16bit", "32bit", "longint8", "int8weights"}
MOST_CHOSEN_SPILL = 48


@dataclass
class Report:
    registers: int
    spilled_bytes: int
    loads: list[int]
    stores: list[int]
    instructions: list[str]


def compile_cuda(source: bytes, architecture: int) -> bytes:
    nvrtc = ctypes.CDLL(str(TOOLKIT / "lib" / "libnvrtc.so.13"))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None)
    options = [f"-arch=compute_{architecture}", f"-I{TOOLKIT}/include", f"-I{TOOLKIT}/include/cccl"]
    array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), array)
    result = "ProgramLog" if failed else "PTX"
    getattr(nvrtc, f"nvrtcGet{result}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{result}")(program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(text.value.decode())
    return text.value


def run(tool: str, *arguments: str) -> str:
    command = [str(TOOLKIT / "bin" / tool), *arguments]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout + done.stderr


def widths(machine_code: str, instruction: str) -> list[int]:
    suffixes = re.findall(rf"\b{instruction}\.E(\S*)", machine_code)
    found = (re.search(r"\.[US]?(8|16|64|128)\b", suffix) for suffix in suffixes)
    return sorted({int(width[1]) if width else 32 for width in found}, reverse=True)


def assemble(path: Path) -> Report:
    source = path.read_bytes()
    # The int8 `mma` instruction begins at sm_80, and the PTX of LLVM is made for that too.
    oldest = 80 if b"mma.sync" in source or path.suffix == ".ptx" else ARCHITECTURES[0]
    with tempfile.TemporaryDirectory() as folder:
        ptx, binary = Path(folder, "kernel.ptx"), f"{folder}/kernel.cubin"
        ptx.write_bytes(source if path.suffix == ".ptx" else compile_cuda(source, oldest))
        logs = [
            run("ptxas", "-v", f"-arch=sm_{architecture}", str(ptx), "-o", binary)
            for architecture in ARCHITECTURES
            if architecture >= oldest
        ]
        machine_code = run("nvdisasm", "-c", "-ndf", binary)
    spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", "".join(logs))
    return Report(
        registers=int(re.findall(r"Used (\d+) registers", logs[-1])[-1]),
        spilled_bytes=max(map(int, spills)),
        loads=widths(machine_code, "LDG"),
        stores=widths(machine_code, "STG"),
        instructions=[name for name in ("SHFL", "IDP", "IMMA") if f" {name}." in machine_code],
    )


def report_on(path: Path) -> Report:
    inputs = [path, Path(__file__), Path(__file__).with_name("requirements.txt")]
    saved = CACHE / hashlib.sha256(b"".join(file.read_bytes() for file in inputs)).hexdigest()
    if saved.exists():
        return Report(**json.loads(saved.read_text()))
    try:
        report = assemble(path)
    except RuntimeError as error:
        raise RuntimeError(f"{path.name}: {error}") from None
    saved.write_text(json.dumps(asdict(report)))
    return report


def faults_of(path: Path, report: Report) -> list[str]:
    kernel, *variant = path.name.split("-")
    is_vector = "vector" in variant
    # Without a sum to add to, decoding loads only code words.
    needs_loads = is_vector and kernel in WIDE_LOADS and "overwrite" not in variant
    needs_loads |= is_vector and kernel == "scan_part"
    is_portable_int8 = kernel in ("multiply_few_rows", "multiply_tiles") and "int8" in variant
    may_spill = not COOL_VARIANTS.isdisjoint(variant)
    faults = {
        "spills": report.spilled_bytes > (MOST_CHOSEN_SPILL if may_spill else 0),
        "has no 128-bit load": needs_loads and 128 not in report.loads,
        "has no 128-bit store": is_vector and kernel in WIDE_STORES and 128 not in report.stores,
        "uses no tensor core": kernel in ("multiply_strips", "multiply_blocks")
        and "IMMA" not in report.instructions,
        # CubeCL's LLVM compiler emulates it.
        "uses no integer dot product": is_portable_int8
        and path.suffix == ".cu"
        and "IDP" not in report.instructions,
    }
    return [f"{path.name} {fault}" for fault, is_present in faults.items() if is_present]


def main() -> int:
    paths = sorted(Path(sys.argv[1]).iterdir())
    CACHE.mkdir(exist_ok=True)
    # NVRTC opens this by name.
    ctypes.CDLL(str(next((TOOLKIT / "lib").glob("libnvrtc-builtins.so.*"))))
    row = "{:<58} {:>9} {:>7} {:>7} {:>10} {:>10}  {}".format
    print(row("kernel", "registers", "shared", "spilled", "load bits", "store bits", "uses"))
    faults = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for path, report in zip(paths, pool.map(report_on, paths), strict=True):
            name, shared_bytes, _ = path.name.split(".")
            bits = [",".join(map(str, bits)) for bits in (report.loads, report.stores)]
            uses = " ".join(report.instructions)
            print(row(name, report.registers, shared_bytes, report.spilled_bytes, *bits, uses))
            faults += faults_of(path, report)
    print(*faults, f"{len(paths)} kernels, {len(faults)} faults", sep="\n")
    return int(bool(faults) or not paths)


if __name__ == "__main__":
    sys.exit(main())
