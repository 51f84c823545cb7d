"""Chooses the device, the dtype and the matmul kernel for this machine."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from rollwise.config.schema import ModelSettings
from rollwise.kernels.frozen_linear import DECODE_BATCH_SIZE, plain_linear, prepacked_linear
from rollwise.models.devices import choose_device

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
MIN_SPEEDUP = 1.3  # timing noise must not change the choice between two runs of the same settings
TRAINING_ROWS = 256  # tokens in the matmul that is timed to choose the dtype


@dataclass(frozen=True)
class ComputeConfig:
    device: str
    dtype: str
    prepacked: bool  # the sampler's weights are repacked for a CPU matmul kernel

    def for_this_machine(self) -> "ComputeConfig":
        """A config from a run folder or from another node may ask for prepacking that is not available here."""
        return replace(self, prepacked=self.prepacked and can_prepack(self.dtype))


def choose_compute(settings: ModelSettings) -> ComputeConfig:
    device = choose_device(settings.device)
    if device != "cpu":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return ComputeConfig(
            device, settings.dtype if settings.dtype != "auto" else "bfloat16" if has_bfloat16 else "float32", False
        )
    if settings.dtype != "auto":  # nothing is timed, so the run repeats exactly
        return ComputeConfig(device, settings.dtype, can_prepack(settings.dtype))
    return _time_cpu_dtypes()


@functools.cache
def can_prepack(dtype: str) -> bool:
    """oneDNN's prepacking operators are private API, and missing on some torch builds and CPUs."""
    ones = torch.ones(16, 16, dtype=DTYPES[dtype])
    try:
        return bool((prepacked_linear(ones, None)(ones) == 16).all())
    except (AttributeError, RuntimeError):
        return False


@functools.cache
def _time_cpu_dtypes() -> ComputeConfig:
    """Prefers float32 and prepacked weights, unless the alternative is clearly faster on this CPU."""

    def seconds(dtype: str, count: int, prepacked: bool) -> float:
        weight, rows = (torch.full((size, 576), 0.01, dtype=DTYPES[dtype]) for size in (1536, count))
        layer = (prepacked_linear if prepacked else plain_linear)(weight, None)
        return _best_time(lambda: layer(rows))

    quicker = seconds("bfloat16", TRAINING_ROWS, False) * MIN_SPEEDUP < seconds("float32", TRAINING_ROWS, False)
    dtype = "bfloat16" if quicker else "float32"
    prepacked = (
        can_prepack(dtype)
        and seconds(dtype, DECODE_BATCH_SIZE, True) < seconds(dtype, DECODE_BATCH_SIZE, False) * MIN_SPEEDUP
    )
    return ComputeConfig("cpu", dtype, prepacked)


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
