"""The LM head and jit/logprobs.py, a chunk of rows at a time. The logits stay in the dtype of the head's matmul."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.kernels.cuda.library import Results, ceil_div, launch, passes, power_of_two, trial_inputs
from rollwise.kernels.packing import Indices
from rollwise.kernels.projections import accumulate_grad, accumulate_grad_mm
from rollwise.kernels.stochastic_rounding import cast_weight
from rollwise.kernels.transfers import to_device

BLOCK = 4096  # logits at a time, for each program


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype  # of the logits
    scale: float
    cap: float | None
    temperature: float
    chunk_rows: int
    saved_chunks: int  # of logits, for the backward pass, which recomputes the others

    def launch(self, name: str, logits: Tensor, *tensors: Tensor) -> None:
        rows, vocab = logits.shape
        block = min(power_of_two(vocab), BLOCK)
        inner, outer = (1.0, self.scale) if self.cap is None else (self.scale / self.cap, self.cap)
        grid = (rows,) if name == "forward" else (rows, ceil_div(vocab, block))
        constants = {"VOCAB": vocab, "BLOCK": block, "CAPPED": self.cap is not None, "num_warps": 8}
        launch(f"logprobs.{name}", grid, logits, *tensors, inner, outer / self.temperature, **constants)


class HeadLogProbs(torch.autograd.Function):
    """The log-prob and the entropy [targets] with which `states[rows[i]]` predicts `tokens[i]`.

    With no `weight`, the states are logits. The head's gradient is added straight to its `.grad`.
    """

    @staticmethod
    def works(device: torch.device, vocab: int, options: Options) -> bool:
        return passes(_try_logprobs, device, vocab, options.dtype, options.cap is not None)

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        rows: Indices,
        tokens: Tensor,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.options, ctx.logits = (weight, bias), options, {}
        weight, bias = (None if each is None else cast_weight(each, options.dtype) for each in (weight, bias))
        starts = to_device(np.append(0, np.bincount(rows, minlength=len(states)).cumsum()), states.device)
        order, tokens = to_device(np.argsort(rows, kind="stable"), states.device), tokens.contiguous()
        stats = states.new_empty((len(states), 3), dtype=torch.float32)
        logprobs, entropy = stats.new_empty(len(rows)), stats.new_empty(len(rows))
        for first in range(0, len(states), options.chunk_rows):
            logits = _logits(states[first : first + options.chunk_rows], weight, bias)
            options.launch("forward", logits, starts[first:], order, tokens, stats[first:], logprobs, entropy)
            if states.requires_grad and weight is not None and len(ctx.logits) < options.saved_chunks:
                ctx.logits[first] = logits
        ctx.save_for_backward(states, weight, bias, starts, order, tokens, stats)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, starts, order, tokens, stats = ctx.saved_tensors
        options: Options = ctx.options
        d_states, d_outputs = states.new_empty(states.shape), (d_logprobs.contiguous(), d_entropy.contiguous())
        for first in range(0, len(states), options.chunk_rows):
            span = slice(first, first + options.chunk_rows)
            logits = ctx.logits.pop(first) if first in ctx.logits else _logits(states[span], weight, bias)
            d_logits = d_states[span] if weight is None else logits
            options.launch("backward", logits, starts[first:], order, tokens, stats[first:], *d_outputs, d_logits)
            if weight is None:
                continue
            d_states[span] = d_logits @ weight
            if ctx.needs_input_grad[1]:
                accumulate_grad_mm(ctx.head[0], d_logits.T, states[span].to(weight.dtype))
            if ctx.needs_input_grad[2]:
                accumulate_grad(ctx.head[1], d_logits.sum(0, dtype=torch.float32))
        return d_states, None, None, None, None, None


def _logits(states: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return states.contiguous() if weight is None else torch.nn.functional.linear(states.to(weight.dtype), weight, bias)


def _try_logprobs(device: torch.device, vocab: int, dtype: torch.dtype, capped: bool) -> Results:
    options = Options(dtype, scale=3.0, cap=20.0 if capped else None, temperature=0.7, chunk_rows=2, saved_chunks=0)
    rows, tokens = np.array([2, 0, 1, 2, 2]), to_device([0, vocab - 1, vocab // 2, 0, vocab // 3], device)
    raw, *d_outputs = trial_inputs(device, ((3, vocab), dtype), ((5,), torch.float32), ((5,), torch.float32))
    wide = raw.detach().float().requires_grad_()
    got = HeadLogProbs.apply(raw.requires_grad_(), None, None, rows, tokens, options)

    logits = wide[to_device(rows, device)] * options.scale
    logits = logits if options.cap is None else (logits / options.cap).tanh() * options.cap
    logprobs = (logits / options.temperature).log_softmax(-1)
    wanted = logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
    return [*got, *torch.autograd.grad(got, raw, d_outputs)], [*wanted, *torch.autograd.grad(wanted, wide, d_outputs)]
