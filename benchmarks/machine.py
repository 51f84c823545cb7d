"""This machine's limits, as measured: the quickest matmul at hand, and the quickest read of memory."""

import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.measuring import GIB, THREADS, in_fresh_process, wait_for_gpu

SHAPES = {"cpu": [(512, 576, 3072), (1024, 1536, 1536)], "cuda": [(8192, 8192, 8192)]}  # rows, inputs, outputs
TRIAL_SECONDS = 0.25
HOPELESS = 3  # a dtype whose best matmul is this many times slower cannot be a program's best


@dataclass(frozen=True)
class Machine:
    name: str
    has_bf16: bool
    matmul: dict[str, float]  # FLOP/s by dtype
    bandwidth: float  # bytes a second

    @property
    def flops(self) -> float:
        return max(self.matmul.values())

    @property
    def best_dtype(self) -> str:
        return max(self.matmul, key=self.matmul.get)

    @property
    def dtypes(self) -> list[str]:
        """Those worth a trial."""
        return [dtype for dtype, rate in self.matmul.items() if rate * HOPELESS > self.flops]

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in self.matmul.items())
        return (
            f"{self.name}, {'with' if self.has_bf16 else 'without'} bfloat16, {THREADS} threads: "
            f"matmul {rates}; memory {self.bandwidth / 1e9:.1f} GB/s"
        )


def measure_machine(device: str = "cpu") -> Machine:
    return in_fresh_process(_measure, device)


def _measure(device: str) -> Machine:
    import torch

    torch.set_num_threads(THREADS)
    torch.set_default_device(device)
    matmul = {dtype: max(_matmul_rate(dtype, *shape) for shape in SHAPES[device]) for dtype in ("float32", "bfloat16")}
    table = torch.ones(GIB // 2 // 4096, 1024)  # far larger than any cache
    reads = [table.sum, partial(torch.mv, table, torch.ones(1024)), partial(torch.dot, *table.view(2, -1))]
    bandwidth = table.nbytes / min(map(_best_seconds, reads))
    if device == "cuda":
        return Machine(torch.cuda.get_device_name(), torch.cuda.is_bf16_supported(False), matmul, bandwidth)
    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name = re.search(r"model name\s*: (.+)", info)
    return Machine(
        name=name[1] if name else platform.processor() or platform.machine(),
        has_bf16=bool(re.search(r"\b(avx512_|amx_)?bf16\b", info)),
        matmul=matmul,
        bandwidth=bandwidth,
    )


def _matmul_rate(dtype: str, count: int, inputs: int, outputs: int) -> float:
    import torch

    rows, weight = (torch.randn(size, inputs).to(getattr(torch, dtype)) for size in (count, outputs))
    result = rows.new_empty(count, outputs)
    seconds = _best_seconds(partial(torch.mm, rows, weight.T, out=result))
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, count)
        seconds = min(
            seconds, _best_seconds(partial(torch.ops.mkldnn._linear_pointwise, rows, packed, None, "none", [], ""))
        )
    except (AttributeError, RuntimeError):  # oneDNN is missing from some builds, and its bfloat16 from some CPUs
        pass
    return 2 * count * inputs * outputs / seconds


def _best_seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < TRIAL_SECONDS:
        began = time.perf_counter()
        work()
        wait_for_gpu()
        times.append(time.perf_counter() - began)
    return min(times)
