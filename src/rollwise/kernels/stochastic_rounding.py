"""The one way in which weights become bfloat16: unbiased rounding, with noise that is fixed for each element.

Rounding to the nearest would erase every update that is under half of bfloat16's spacing, as most are.

An element's noise depends only on its row and column. So every copy of a weight gets the same bits, on any device and
at any step, and a value that is exact in bfloat16 never changes.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.kernels import nf4
from rollwise.kernels.cpu.library import call, has_c_kernels
from rollwise.kernels.cpu_memory import cast, empty_temporary

ELEMENTS_PER_CHUNK = {"cpu": 2**18, "cuda": 2**24}  # bounds the torch version's temporaries
NAN_BITS = 0x7FC0

_kept: dict[Tensor, Tensor] = {}  # not thread-local, as CUDA's backward pass runs in another thread


def stochastic_round(weight: Tensor, dtype: torch.dtype, start: int = 0, out: Tensor | None = None) -> Tensor:
    """`weight.to(dtype)` with no gradient, rounded stochastically if `dtype` is bfloat16.

    If `weight` is a shard, `start` is its first index in dim 0 of the whole. `out` is contiguous, and on any device.
    """
    weight = weight.detach()
    if not _needs_rounding(weight, dtype):
        return weight.to(dtype) if out is None else out.copy_(weight)
    if out is not None and (out.dtype, out.device) != (dtype, weight.device):
        return out.copy_(stochastic_round(weight, dtype, start))
    if out is None:
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    rows, width = (weight.numel(), 1) if weight.ndim < 2 else (math.prod(weight.shape[:-1]), weight.shape[-1])
    row_keys = _keys(0, start * math.prod(weight.shape[1:-1]), rows, weight.device)
    _round(weight.reshape(rows, width), row_keys, out.view(rows, width))
    return out


def rounded_rows(weight: Tensor, indexes: Tensor, dtype: torch.dtype) -> Tensor:
    """`stochastic_round(weight, dtype)[indexes]` for an embedding, without rounding its other rows."""
    rows = weight.detach().index_select(0, indexes)
    if not _needs_rounding(weight, dtype):
        return rows.to(dtype)
    _round(rows, _keys(0, 0, len(weight), weight.device)[indexes], out := torch.empty_like(rows, dtype=dtype))
    return out


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`stochastic_round` for one pass of the learner. The result is a temporary or a kept copy, and is read-only."""
    if nf4.is_quantized(weight):
        return nf4.dequantize(weight, dtype)
    if not _needs_rounding(weight, dtype):
        return cast(weight, dtype)
    if weight in _kept:
        return _kept[weight].detach()
    return stochastic_round(weight, dtype, out=empty_temporary(weight.shape, dtype, weight.device))


@contextmanager
def keeping_rounded(weights: Iterable[Tensor]) -> Iterator[None]:
    """Rounds the weights once for all the `cast_weight` calls within. They must not change meanwhile."""
    try:
        _kept.update((weight, stochastic_round(weight, torch.bfloat16)) for weight in weights)
        yield
    finally:
        _kept.clear()


def autocast_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def rounded_under_autocast(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Under bfloat16 autocast, the rounded values, held in `dtype`. The gradient passes straight through."""
    if not _needs_rounding(weight, autocast_dtype(weight.device)):
        return weight
    rounded: Tensor = _StraightThrough.apply(weight, dtype)
    return rounded


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return cast_weight(weight, torch.bfloat16).to(dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None  # autograd casts it to the weight's dtype


def _needs_rounding(weight: Tensor, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and weight.dtype != dtype


def _round(matrix: Tensor, row_keys: Tensor, out: Tensor) -> None:
    """Adds 16 bits of noise to each float32, and keeps its upper half. `matrix` and `out` are [rows, width].

    The noise is the upper half of row key x column key, modulo 2**32 (multiply-shift hashing). A sequence over the flat
    index would repeat down a column whenever the width is a multiple of a large power of two.
    """
    rows, width = matrix.shape
    column_keys = _keys(1, 0, width, matrix.device)
    if has_c_kernels(matrix):
        call("stochastic_round", matrix.float().contiguous(), out, row_keys, column_keys, rows, width)
        return
    step = max(1, ELEMENTS_PER_CHUNK["cpu" if matrix.is_cpu else "cuda"] // max(width, 1))
    for first in range(0, rows, step):
        span = slice(first, first + step)
        chunk = matrix[span].float()
        noise = (row_keys[span, None] * column_keys).bitwise_right_shift_(16).bitwise_and_(0xFFFF)
        bits = noise.add_(chunk.view(torch.int32)).bitwise_right_shift_(16)
        out[span].view(torch.int16).copy_(bits).masked_fill_(chunk.isnan(), NAN_BITS)


@functools.cache
def _keys(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    """An odd, pseudo-random int32 for each of `count` rows (`dim` 0) or columns (`dim` 1), by SplitMix64."""
    state = (2 * np.arange(start, start + count, dtype=np.uint64) + np.uint64(dim + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((state >> np.uint64(32)).astype(np.uint32).view(np.int32) | 1).to(device)
