"""Wraps matmul.c and sparse_matmul.c."""

import math
import threading

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import call, empty_float32, has_c_kernels

DENSITY_STRIDE = 61  # the density is estimated from every so many columns
MAX_DENSITY_BY_PANEL = 6.4  # 40% with AVX2. Wider vectors speed up only the dense matmul

_local = threading.local()  # the sampler and the learner may multiply at once


def is_quicker(tensor: Tensor) -> bool:
    """Whether `matmul` runs on this tensor's device, and beats torch there."""
    return has_c_kernels(tensor) and bool(call("matmul_beats_blas"))


def matmul(left: Tensor, right: Tensor, out: Tensor, accumulate: bool = False) -> Tensor:
    """`out = left @ right`, or `+=`. `right` may be in bfloat16, and the others are in float32."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert left.dtype == out.dtype == torch.float32 and right.dtype in (torch.float32, torch.bfloat16)
    assert len(right) == depth and out.shape == (rows, columns) and out.is_contiguous()
    if not (rows and columns and depth):
        return out if accumulate else out.zero_()
    left = left if 1 in left.stride() else left.contiguous()
    if not hasattr(_local, "workspace"):
        _local.workspace = empty_float32(call("matmul_workspace"))
    operands: list[Tensor | int] = [left, *left.stride(), right, *right.stride(), right.dtype == torch.bfloat16]
    call("matmul_blocked", *operands, out, columns, rows, columns, depth, accumulate, _local.workspace)
    return out


def negligible_below(values: Tensor, share: float) -> float | None:
    """That `share` of the largest of `values` [rows, width]. None if too many exceed it for `sparse_matmul` to win."""
    assert values.dtype == torch.float32 and values.is_contiguous()
    call("largest_by_row", values, largest := empty_float32(len(values)), *values.shape)
    threshold = share * float(largest.max())
    density = (values[:, ::DENSITY_STRIDE].abs() > threshold).float().mean()
    return threshold if math.isfinite(threshold) and density * call("panel_width") < MAX_DENSITY_BY_PANEL else None


def fits_sparse_matmul(right: Tensor) -> bool:
    is_plain = right.dtype in (torch.float32, torch.bfloat16) and right.is_contiguous()
    return is_plain and has_c_kernels(right) and right.shape[1] % call("sparse_strip") == 0


def sparse_matmul(left: Tensor, right: Tensor, out: Tensor, threshold: float) -> Tensor:
    """`out += left @ right`, without the entries of `left` that are no larger than `threshold`."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert left.dtype == out.dtype == torch.float32 and 1 in left.stride() and fits_sparse_matmul(right)
    assert len(right) == depth and out.shape == (rows, columns) and out.is_contiguous()
    call(
        "sparse_matmul",
        left,
        *left.stride(),
        right,
        right.dtype == torch.bfloat16,
        out,
        rows,
        columns,
        depth,
        threshold,
    )
    return out
