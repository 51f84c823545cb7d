"""Linear layers for training that save few activations, and accumulate gradients directly into `.grad`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from rollwise.kernels.matmul import add_matmul_, matmul, operand
from rollwise.kernels.stochastic_rounding import autocast_dtype, cast_weight, rounded_rows

InputFn = Callable[..., Tensor]  # computes a projection's input (a norm, SwiGLU); its last argument is the dtype


class Projection(Protocol):
    """Linear layers that share one input, `input_fn(*inputs, dtype)` [tokens, in_features], such as q, k and v."""

    def __call__(self, input_fn: InputFn, *inputs: Tensor) -> Sequence[Tensor]: ...


def accumulate_grad(weight: Tensor, gradient: Tensor) -> None:
    if weight.grad is None:
        weight.grad = gradient.to(weight.dtype)
    else:
        weight.grad += gradient


def accumulate_grad_mm(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """`weight.grad += left @ right`, in place where possible. Autograd would allocate the product first."""
    if weight.grad is not None and weight.grad.dtype == left.dtype:
        add_matmul_(weight.grad, left, right)
    elif left.is_cuda and weight.dtype != left.dtype:  # cuBLAS accumulates in float32, and can return that
        if weight.grad is None:
            weight.grad = torch.mm(left, right, weight.dtype)
        else:
            torch.addmm(weight.grad, left, right, weight.dtype, out=weight.grad)
    else:
        accumulate_grad(weight, matmul(left, right))


@dataclass(frozen=True)
class _LinearWeights:
    """A linear layer's current tensors, with its LoRA adapter if that is enabled."""

    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor, float] | None = None  # LoRA's A, B and scaling

    @classmethod
    def of(cls, layer: Any) -> "_LinearWeights":
        if type(layer) is torch.nn.Linear or layer.disable_adapters:
            return cls(layer.weight, layer.bias)
        adapter = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
        return cls(layer.weight, layer.bias, adapter)

    @property
    def trainable_weight(self) -> Tensor:
        return self.adapter[0] if self.adapter else self.weight

    def forward(self, rows: Tensor) -> Tensor:
        """From [tokens, in_features] to [tokens, out_features]."""
        dtype = rows.dtype
        out = matmul(rows, operand(self.weight, dtype).T)
        if self.bias is not None:
            out += cast_weight(self.bias, dtype)
        if self.adapter:
            lora_a, lora_b, scale = self.adapter
            out.addmm_(rows @ cast_weight(lora_a, dtype).T, cast_weight(lora_b, dtype).T, alpha=scale)
        return out

    def backward(self, rows: Tensor, d_out: Tensor, d_rows: Tensor | None) -> Tensor:
        """Accumulates the weights' `.grad`, and returns `d_rows` [tokens, in_features] with this layer's added."""
        dtype, weight = rows.dtype, operand(self.weight, rows.dtype)
        d_rows = matmul(d_out, weight) if d_rows is None else add_matmul_(d_rows, d_out, weight)
        if self.weight.requires_grad:
            accumulate_grad_mm(self.weight, d_out.T, rows)
        if self.bias is not None and self.bias.requires_grad:
            accumulate_grad(self.bias, d_out.sum(0, dtype=torch.float32))
        if self.adapter:
            lora_a, lora_b, scale = self.adapter
            cast_a = cast_weight(lora_a, dtype)
            d_low_rank = (d_out @ cast_weight(lora_b, dtype)).mul_(scale)
            accumulate_grad_mm(lora_b, d_out.T, (rows @ cast_a.T).mul_(scale))
            accumulate_grad_mm(lora_a, d_low_rank.T, rows)
            d_rows.addmm_(d_low_rank, cast_a)
        return d_rows


@dataclass(frozen=True)
class TrainableProjection:
    """Looks its layers up by name at each call, since peft and FSDP replace them."""

    parent: torch.nn.Module
    names: tuple[str, ...]
    dtype: torch.dtype | None = None  # by default, autocast's

    @property
    def layers(self) -> list[Any]:
        return [attrgetter(name)(self.parent) for name in self.names]

    def __call__(self, input_fn: InputFn, *inputs: Tensor) -> Sequence[Tensor]:
        return project([_LinearWeights.of(layer) for layer in self.layers], self.dtype, input_fn, inputs)


class Linear(Protocol):
    """As `_LinearWeights`."""

    @property
    def trainable_weight(self) -> Tensor: ...

    def forward(self, rows: Tensor) -> Tensor: ...

    def backward(self, rows: Tensor, d_out: Tensor, d_rows: Tensor | None) -> Tensor: ...


def project(
    linears: Sequence[Linear], dtype: torch.dtype | None, input_fn: InputFn, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    device = inputs[0].device
    dtype = dtype or autocast_dtype(device)
    with torch.autocast(device.type, enabled=False):
        # The trainable weights are passed only so that autograd calls the backward pass.
        outs: Sequence[Tensor] = _ProjectionFunction.apply(
            input_fn, linears, dtype, *inputs, *(each.trainable_weight for each in linears)
        )
    return outs


class _ProjectionFunction(torch.autograd.Function):
    """Saves only the inputs of `input_fn`, and recomputes its output in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, input_fn: InputFn, linears: Sequence[Linear], dtype: torch.dtype, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = tensors[: -len(linears)]
        ctx.save_for_backward(*inputs)
        ctx.arguments = input_fn, linears, dtype
        rows = input_fn(*inputs, dtype)
        return tuple(linear.forward(rows) for linear in linears)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        input_fn, linears, dtype = ctx.arguments
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            rows = input_fn(*inputs, dtype)
        d_rows = None
        for linear, d_out in zip(linears, d_outs, strict=True):
            d_rows = linear.backward(rows.detach(), d_out, d_rows)
        return None, None, None, *torch.autograd.grad(rows, inputs, d_rows), *[None] * len(linears)


class SparseGradEmbedding(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding_idx: int | None) -> Tensor:
        ctx.inputs = weight, tokens, padding_idx
        return rounded_rows(weight, tokens, autocast_dtype(weight.device)).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, None, None]:
        weight, tokens, padding_idx = ctx.inputs
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.index_add_(0, tokens, d_out if padding_idx is None else d_out * (tokens != padding_idx)[:, None])
        return None, None, None
