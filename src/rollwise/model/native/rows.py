"""The kernels of rows.c and logits.c, with their backward passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollwise.model.heap import passing
from rollwise.model.native.calls import as_rows, call

WEIGHT_PARTS = 16  # the most threads that share a norm's backward pass


def normalise(rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    out = passing(rows.shape, dtype, rows.device)
    call("normalise", *as_rows(rows), weight.float().contiguous(), *as_rows(out), *rows.shape, epsilon)
    return out


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.epsilon = epsilon
        return normalise(rows, weight, epsilon, dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, weight = ctx.saved_tensors
        d_rows, d_weight = rows.new_empty(rows.shape), torch.zeros(WEIGHT_PARTS, len(weight))
        tensors = *as_rows(rows), weight.float().contiguous(), *as_rows(d_out), *as_rows(d_rows), d_weight
        call("normalise_backward", *tensors, WEIGHT_PARTS, *rows.shape, ctx.epsilon)
        return d_rows, d_weight.sum(0), None, None


def gated(gate: Tensor, up: Tensor) -> Tensor:
    out = passing(gate.shape, gate.dtype, gate.device)
    call("gated", *as_rows(gate), *as_rows(up), *as_rows(out), *gate.shape)
    return out


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gated(gate, up)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        tensors = [part for each in (gate, up, d_out, d_gate, d_up) for part in as_rows(each)]
        call("gated_backward", *tensors, *gate.shape)
        return d_gate, d_up


def rotate(rows: Tensor, cosines: Tensor, sines: Tensor, sign: int = 1, dtype: torch.dtype = torch.float32) -> Tensor:
    out = torch.empty(rows.shape, dtype=dtype)
    angles = cosines.float().contiguous(), sines.float().contiguous()
    call("rotate", *as_rows(rows), *angles, *as_rows(out), *rows.shape, cosines.shape[1], sign)
    return out


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.angles, ctx.dtype = (cosines, sines), rows.dtype
        return rotate(rows, cosines, sines)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        return rotate(d_out, ctx.angles[0], ctx.angles[1], -1, ctx.dtype), None, None


def softmax_(logits: Tensor) -> tuple[Tensor, ...]:
    """Gives each row's largest logit, its log-sum-exp above that, and its entropy."""
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    figures = torch.empty(3, len(logits))
    call("softmax", logits, figures, *logits.shape)
    return figures.unbind()


def draw(weights: Tensor, quantiles: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The token at each row's quantile, and the row's sum, as columns."""
    assert len(quantiles) == len(weights)
    tokens, totals = torch.empty(len(weights), 1, dtype=torch.int64), torch.empty(len(weights), 1)
    wanted = torch.tensor(quantiles, dtype=torch.float64)
    call("draw", weights.float().contiguous(), wanted, tokens, totals, *weights.shape)
    return tokens, totals
