"""The gated feed-forward network."""

from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.fused_ops import swiglu
from rollwise.kernels.projections import InputFn, TrainableProjection
from rollwise.models.blocks.block import Block, Footprint, ForwardPass, Norm


def silu_gate(gate: Tensor, up: Tensor, _: torch.dtype) -> Tensor:
    return swiglu(gate, up)


class GatedMLP(Block):
    mixes_tokens = False

    def __init__(
        self,
        module: Any,
        norm: Norm,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        activation: InputFn = silu_gate,
    ) -> None:
        self.norm, self.activation, self.size = norm, activation, getattr(module, names[2]).in_features
        self.projections = {
            "gate_up": TrainableProjection(module, names[:2]),
            "down": TrainableProjection(module, names[2:]),
        }

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        gate, up = self.projections["gate_up"](self.norm, hidden, self.norm.weight())
        out: Tensor = self.projections["down"](self.activation, gate, up)[0]
        return out

    def footprint(self) -> Footprint:
        return Footprint(saved=2 * self.size, saved_float32=self.norm.size, backward=3 * self.norm.size + 4 * self.size)
