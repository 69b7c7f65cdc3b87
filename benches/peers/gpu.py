"""Times PyTorch on a CUDA card at the work of the codec and layer benchmarks, by their method."""

import statistics
import time
from collections.abc import Callable

import torch

CODEC_SHAPE = (32_768, 2048)
LAYER_SHAPES = [(1, 4096, 4096), (1, 8192, 8192), (1, 16_384, 16_384), (4096, 4096, 4096)]
SAMPLES = 125
WARM_UP_SAMPLES = 10
QUEUED_CALLS = 20
# `_int_mm` refuses 16 rows or fewer.
LEAST_INT_MM_ROWS = 32


def report(name: str, call: Callable[[], object]) -> None:
    """Prints the median time of a call that is waited for, and of one in a queue."""
    for label, calls in [("ms", 1), ("queued_ms", QUEUED_CALLS)]:
        samples = []
        for _ in range(WARM_UP_SAMPLES + SAMPLES):
            start = time.perf_counter()
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) / calls)
        milliseconds = 1e3 * statistics.median(samples[WARM_UP_SAMPLES:])
        print(f"{label} torch_{name} {milliseconds:.6f}", flush=True)


def pack_signs(gradient: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each row's signs and the mean of either sign. The residual changes in place."""
    values = gradient + residual
    is_high = values >= 0
    highs = is_high.sum(1, keepdim=True)
    high = values.clamp(min=0).sum(1, keepdim=True) / highs.clamp(min=1)
    low = values.clamp(max=0).sum(1, keepdim=True) / (values.shape[1] - highs).clamp(min=1)
    slots = torch.arange(32, dtype=torch.int32, device=values.device)
    words = (is_high.view(len(values), -1, 32).int() << slots).sum(2, dtype=torch.int32)
    residual.copy_(values - torch.where(is_high, high, low))
    return words, low, high


def top_five(gradient: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Five of every 512 values, as bf16. The residual changes in place."""
    blocks = residual.add_(gradient).view(-1, 512)
    indices = blocks.abs().topk(5, sorted=False).indices
    sent = blocks.gather(1, indices).bfloat16()
    blocks.scatter_add_(1, indices, -sent.float())
    return indices, sent


def int8_linear(
    rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    """From f32 to f32, with a scale for each row and each channel."""
    row_scales = rows.abs().amax(1, keepdim=True) / 127
    row_codes = (rows / row_scales).round().to(torch.int8)
    padding = (0, 0, 0, max(LEAST_INT_MM_ROWS - len(rows), 0))
    sums = torch._int_mm(torch.nn.functional.pad(row_codes, padding), codes.t())[: len(rows)]
    return sums * row_scales * scales + bias


def time_codecs() -> None:
    gradient, residual = (torch.randn(CODEC_SHAPE, device="cuda") for _ in range(2))
    compiled = torch.compile(pack_signs, dynamic=False)
    report("quantize_1bit", lambda: compiled(gradient, residual))
    report("topk_block", lambda: top_five(gradient, residual))
    report("plain_add", lambda: residual.add_(gradient))


def time_layers(rows: int, inputs: int, outputs: int) -> None:
    shape = f"{rows}x{inputs}x{outputs}"
    layer = torch.nn.Linear(inputs, outputs, device="cuda")
    batch, bias = torch.randn(rows, inputs, device="cuda"), layer.bias.clone()
    scales = layer.weight.abs().amax(1) / 127
    codes = (layer.weight / scales[:, None]).round().to(torch.int8)
    compiled = torch.compile(int8_linear, dynamic=False)
    report(f"int8_{shape}", lambda: compiled(batch, codes, scales, bias))
    layer, half_batch = layer.half(), batch.half()
    report(f"f16_{shape}", lambda: layer(half_batch))


def main() -> None:
    if not torch.cuda.is_available():
        print("absent: this PyTorch has no CUDA device")
        return
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    torch.manual_seed(1)
    with torch.no_grad():
        time_codecs()
        for shape in LAYER_SHAPES:
            time_layers(*shape)


if __name__ == "__main__":
    main()
