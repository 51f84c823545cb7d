"""Wraps jit/fused_ops.py, with autograd functions and trials. kernels/fused_ops.py gives the shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels import torch_ops
from rollwise.kernels.cuda.library import Results, ceil_div, launch, passes, power_of_two, trial_inputs

TILE = 2048  # elements for each program, unless one row of a norm has more
WEIGHT_PARTS = 1024  # partial sums of RMSNorm's weight gradient, and so the most programs that compute it
TRIAL_ROWS = 37


def _strided(matrix: Tensor) -> tuple[Tensor, int]:
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def _tiling(columns: int) -> dict[str, int]:
    columns = power_of_two(columns)
    return {"ROWS": max(TILE // columns, 1), "COLUMNS": columns, "num_warps": min(4 * max(columns // TILE, 1), 16)}


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def works(rows: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
        return passes(_try_rms_norm, rows.device, rows.shape[1], rows.dtype, weight.dtype, dtype)

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, weight)
        (count, width), ctx.eps = rows.shape, float(eps)
        out, tiling = rows.new_empty(rows.shape, dtype=dtype), _tiling(width)
        arguments = *_strided(rows), weight.contiguous(), out, count, ctx.eps
        launch("fused_ops.rms_norm", (ceil_div(count, tiling["ROWS"]),), *arguments, WIDTH=width, **tiling)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, weight = ctx.saved_tensors
        (count, width), tiling = rows.shape, _tiling(rows.shape[1])
        parts = min(ceil_div(count, tiling["ROWS"]), WEIGHT_PARTS)
        d_rows, d_weight = rows.new_empty(rows.shape), rows.new_empty((parts, width), dtype=torch.float32)
        arguments = *_strided(rows), weight.contiguous(), d_out.contiguous(), d_rows, d_weight, count, ctx.eps
        launch("fused_ops.rms_norm_backward", (parts,), *arguments, WIDTH=width, **tiling)
        return d_rows, d_weight.sum(0), None, None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def works(gate: Tensor, up: Tensor) -> bool:
        return passes(_try_swiglu, gate.device, gate.shape[1], gate.dtype, up.dtype)

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))
        _launch_gated("fused_ops.swiglu", gate, up, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch_gated("fused_ops.swiglu_backward", gate, up, d_out.contiguous(), d_gate, d_up)
        return d_gate, d_up


def _launch_gated(name: str, gate: Tensor, up: Tensor, *others: Tensor) -> None:
    (count, width), tiling = gate.shape, _tiling(min(gate.shape[1], TILE // 2))
    grid = ceil_div(count, tiling["ROWS"]), ceil_div(width, tiling["COLUMNS"])
    launch(name, grid, *_strided(gate), *_strided(up), *others, count, WIDTH=width, **tiling)


class RoPE(torch.autograd.Function):
    @staticmethod
    def works(rows: Tensor, cos: Tensor) -> bool:
        return passes(_try_rope, rows.device, rows.shape[1], cos.shape[1], rows.dtype, cos.dtype)

    @staticmethod
    def forward(ctx: Any, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos.contiguous(), sin.contiguous()
        return _rotate(rows, ctx.angles, transposed=False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(d_out, ctx.angles, transposed=True), None, None


def _rotate(rows: Tensor, angles: tuple[Tensor, Tensor], transposed: bool) -> Tensor:
    out, head_dim = rows.new_empty(rows.shape), angles[0].shape[1]
    count, tiling = rows.numel() // head_dim, _tiling(head_dim // 2)
    constants = {"HEADS": rows.shape[1] // head_dim, "HALF": head_dim // 2, "TRANSPOSED": transposed, **tiling}
    launch("fused_ops.rope", (ceil_div(count, tiling["ROWS"]),), *_strided(rows), *angles, out, count, **constants)
    return out


def _try_rms_norm(
    device: torch.device, width: int, rows: torch.dtype, weight: torch.dtype, out: torch.dtype
) -> Results:
    inputs = trial_inputs(device, ((TRIAL_ROWS, width), rows), ((width,), weight))
    return _both_passes(RMSNorm.apply, torch_ops.rms_norm, inputs, 0.1, out)


def _try_swiglu(device: torch.device, width: int, gate: torch.dtype, up: torch.dtype) -> Results:
    inputs = trial_inputs(device, ((TRIAL_ROWS, width), gate), ((TRIAL_ROWS, width), up))
    return _both_passes(SwiGLU.apply, torch_ops.swiglu, inputs)


def _try_rope(device: torch.device, width: int, head_dim: int, dtype: torch.dtype, angle_dtype: torch.dtype) -> Results:
    rows, angles = trial_inputs(device, ((TRIAL_ROWS, width), dtype), ((TRIAL_ROWS, head_dim), angle_dtype))
    return _both_passes(RoPE.apply, torch_ops.apply_rope, [rows], angles.cos(), angles.sin())


def _both_passes(
    kernel: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor], *others: object
) -> Results:
    """The output, and the gradients of `inputs`. torch computes in float32."""

    def run(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        out = function(*leaves, *others)
        return [out, *torch.autograd.grad(out, leaves, trial_inputs(out.device, (out.shape, out.dtype))[0].flip(0))]

    return run(kernel, inputs), run(plain, [each.float() for each in inputs])
