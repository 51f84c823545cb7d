"""The linear layers of a mixture of experts, as grouped matmuls over rows that are sorted by expert."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.projections import InputFn, accumulate_grad, project
from rollwise.kernels.stochastic_rounding import cast_weight

ALIGNMENT = 16  # bytes, for each row that grouped_mm reads or writes


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Expert i has the rows [ends[i - 1], ends[i]). `left` is [rows, in].

    With `right` [experts, in, out] the result is [rows, out]. With [rows, out] it is `left.T @ right` for each expert.
    """
    aligned = not any(size * left.itemsize % ALIGNMENT for size in (left.shape[1], right.shape[-1]))
    return (_torch_grouped_mm if aligned and _has_grouped_mm(left.device, left.dtype) else _looped)(left, right, ends)


def _torch_grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    left = left.contiguous()
    if right.ndim == 2:
        left, right = left.T, right.contiguous()
    return torch.nn.functional.grouped_mm(left, right, offs=ends)


def _looped(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    cuts = ends[:-1].tolist()
    if right.ndim == 2:
        return torch.stack([a.T @ b for a, b in zip(left.tensor_split(cuts), right.tensor_split(cuts), strict=True)])
    return torch.cat([rows @ weight for rows, weight in zip(left.tensor_split(cuts), right, strict=True)])


@functools.cache
def _has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Tried once, with an expert that has no rows, since the devices and dtypes that it supports vary with torch."""
    values = torch.randint(-2, 3, (3, 16, 16), generator=torch.Generator().manual_seed(0)).to(device, dtype)
    ends = torch.tensor([5, 5, 16], dtype=torch.int32, device=device)
    try:
        return all(
            _torch_grouped_mm(values[0], right, ends).equal(_looped(values[0], right, ends))
            for right in (values, values.mT, values[1])
        )
    except RuntimeError:
        return False


def unwrapped(experts: Any) -> Any:
    """peft wraps the experts' module once for each of its weights that has an adapter."""
    return experts.get_base_layer() if hasattr(experts, "base_layer") else experts


def by_expert(lora_a: Tensor, lora_b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """From peft's A [experts * rank, in] and B [out, rank * experts], to [experts, rank, in or out]."""
    return lora_a.unflatten(0, (experts, -1)), lora_b.unflatten(1, (-1, experts)).permute(2, 1, 0).contiguous()


@dataclass(frozen=True)
class ExpertProjection:
    """One weight of `parent.experts`. It is looked up at each call, since peft and FSDP replace it."""

    parent: torch.nn.Module
    name: str
    inputs_first: bool  # the weight is [experts, in, out], and not [experts, out, in]
    dtype: torch.dtype | None = None  # by default, autocast's

    def __call__(self, ends: Tensor, input_fn: InputFn, *inputs: Tensor) -> Tensor:
        experts: Any = self.parent.experts
        adapter = None
        while hasattr(experts, "base_layer"):
            if experts.parameter_name == self.name and not experts.disable_adapters:
                adapter = experts.lora_A["default"].weight, experts.lora_B["default"].weight, experts.scaling["default"]
            experts = experts.base_layer
        weights = _ExpertWeights(getattr(experts, self.name), self.inputs_first, ends, adapter)
        return project([weights], self.dtype, input_fn, inputs)[0]


@dataclass(frozen=True)
class _ExpertWeights:
    """The adapter is applied in its low rank. peft would build a whole weight for each expert at every pass."""

    weight: Tensor
    inputs_first: bool
    ends: Tensor
    adapter: tuple[Tensor, Tensor, float] | None  # LoRA's A, B and scaling

    @property
    def trainable_weight(self) -> Tensor:
        return self.adapter[0] if self.adapter else self.weight

    def forward(self, rows: Tensor) -> Tensor:
        out = grouped_mm(rows, self._matrices(rows.dtype), self.ends)
        if self.adapter:
            lora_a, lora_b = self._factors(rows.dtype)
            out.add_(grouped_mm(grouped_mm(rows, lora_a.mT, self.ends), lora_b, self.ends), alpha=self.adapter[2])
        return out

    def backward(self, rows: Tensor, d_out: Tensor, d_rows: Tensor | None) -> Tensor:
        assert d_rows is None, "an expert's layer shares its input with no other"
        ends = self.ends
        d_rows = grouped_mm(d_out, self._matrices(rows.dtype).mT, ends)
        if self.weight.requires_grad:
            left, right = (rows, d_out) if self.inputs_first else (d_out, rows)
            accumulate_grad(self.weight, grouped_mm(left, right, ends))
        if self.adapter:
            (lora_a, lora_b), scale = self._factors(rows.dtype), self.adapter[2]
            d_low_rank = grouped_mm(d_out, lora_b.mT, ends).mul_(scale)
            d_b = grouped_mm(grouped_mm(rows, lora_a.mT, ends).mul_(scale), d_out, ends)
            accumulate_grad(self.adapter[0], grouped_mm(d_low_rank, rows, ends).flatten(0, 1))
            accumulate_grad(self.adapter[1], d_b.permute(2, 1, 0).flatten(1).contiguous())
            d_rows += grouped_mm(d_low_rank, lora_a, ends)
        return d_rows

    def _matrices(self, dtype: torch.dtype) -> Tensor:
        """[experts, in, out]."""
        weight = cast_weight(self.weight, dtype)
        return weight if self.inputs_first else weight.mT

    def _factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        assert self.adapter is not None
        return by_expert(cast_weight(self.adapter[0], dtype), cast_weight(self.adapter[1], dtype), len(self.weight))
