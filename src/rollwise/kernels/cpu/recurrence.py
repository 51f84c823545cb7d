"""Wraps recurrence.c. `inputs` are those of kernels/delta_rule.py's `DeltaInputs`, and results are float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import call, empty_float32


def _contiguous(*tensors: Tensor) -> list[Tensor]:
    return [each.float().contiguous() for each in tensors]


def _delta_args(inputs: Sequence[Tensor], starts: Tensor) -> list[Tensor | int]:
    (_, key_heads, key_dim), (_, heads, value_dim) = inputs[1].shape, inputs[2].shape
    return [*_contiguous(*inputs), starts, len(starts) - 1, key_heads, heads, key_dim, value_dim]


def delta_rule_(
    inputs: Sequence[Tensor], starts: Tensor, states: Tensor, slots: Tensor, errors: Tensor | None = None
) -> Tensor:
    out = empty_float32(*inputs[2].shape)
    call("delta_rule", *_delta_args(inputs, starts), states, slots, out, 0 if errors is None else errors)
    return out


class DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, starts: Tensor, initial: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        final, errors = initial.clone(memory_format=torch.contiguous_format), empty_float32(*inputs[2].shape)
        out = delta_rule_(inputs, starts, final, torch.arange(len(final)), errors)
        ctx.save_for_backward(starts, initial, errors, *inputs)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        starts, initial, errors, *inputs = ctx.saved_tensors
        states, d_states = (each.clone(memory_format=torch.contiguous_format) for each in (initial, d_final))
        (tokens, key_heads, key_dim), heads = inputs[1].shape, errors.shape[1]
        d_query, d_key = empty_float32(2, tokens, key_heads, heads // key_heads, key_dim)
        d_value, d_decay, d_beta = empty_float32(*errors.shape), *empty_float32(2, tokens, heads)
        gradients = d_states, d_query, d_key, d_value, d_decay, d_beta
        call("delta_rule_backward", *_delta_args(inputs, starts), states, errors, *_contiguous(d_out), *gradients)
        return None, d_states, d_query.sum(2), d_key.sum(2), d_value, d_decay, d_beta


class Convolve(torch.autograd.Function):
    """`table` is [rows, channels], `weight` [taps, channels] and `indexes` [taps, tokens]."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Tensor, indexes: Tensor) -> Tensor:
        ctx.save_for_backward(table, weight, indexes)
        out = empty_float32(indexes.shape[1], table.shape[1])
        call("convolve", *_contiguous(table, weight), indexes, *indexes.shape, table.shape[1], out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        table, weight, indexes = ctx.saved_tensors
        d_table, d_weight = (empty_float32(*each.shape).zero_() for each in (table, weight))
        arguments = *_contiguous(table, weight), indexes, *indexes.shape, table.shape[1], *_contiguous(d_out)
        call("convolve_backward", *arguments, d_table, d_weight)
        return d_table, d_weight, None
