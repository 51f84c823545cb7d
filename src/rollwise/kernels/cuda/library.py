"""Launches the Triton kernels, and decides whether each can be trusted on this machine."""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

DEVICE_TYPE = "cuda"  # Triton's interpreter also takes CPU tensors
TOLERANCE = 0.02  # of a result's largest value, which leaves room for bfloat16 and TF32

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # a kernel's, and torch's for the same inputs

_verdicts: dict[Hashable, bool] = {}


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """`name` is `file.function` in `jit/`. The first argument is a tensor, on whose device the kernel runs."""
    with torch.cuda.device_of(arguments[0]):
        _kernel(name)[grid](*arguments, **constants)


@functools.cache
def _kernel(name: str) -> Any:
    file, function = name.split(".")
    return getattr(importlib.import_module(f"rollwise.kernels.cuda.jit.{file}"), function)


def passes(trial: Callable[..., Results], device: torch.device, *variant: Hashable) -> bool:
    """Whether a kernel runs here and agrees with torch, by calling `trial(device, *variant)` once in a process.

    `variant` holds the dtypes and sizes that the kernel is compiled for, since any one build may fail.
    """
    if device.type != DEVICE_TYPE:
        return False
    key = trial, device, variant
    if key not in _verdicts:
        if os.environ.get("ROLLWISE_NATIVE") == "0" or _is_capturing(device):
            return False
        problem = _problem_of(trial, device, variant)
        if problem and all(_verdicts.values()):
            logging.getLogger("rollwise").warning(
                "A Triton kernel cannot be used, so the slower torch kernels take its place. (%s)", problem
            )
        _verdicts[key] = problem is None
    return _verdicts[key]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _problem_of(trial: Callable[..., Results], device: torch.device, variant: tuple[Hashable, ...]) -> str | None:
    name = trial.__name__.removeprefix("_try_")
    try:
        # The caller may be in any mode. Its activation checkpointing must not count the tensors that a trial saves.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            pairs = zip(*trial(device, *variant), strict=True)
            agrees = all((got.float() - wanted).abs().max() <= TOLERANCE * wanted.abs().max() for got, wanted in pairs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's import, its compiler and the C compiler that it calls have their own types
        return f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None if agrees else f"{name}: its results differ from torch's"


def trial_inputs(device: torch.device, *kinds: tuple[Sequence[int], torch.dtype]) -> list[Tensor]:
    """A normal tensor for each shape and dtype. The global random state is left alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape, dtype in kinds]


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`. A Triton block has no other sizes."""
    return 1 << max(size - 1, 0).bit_length()


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)
