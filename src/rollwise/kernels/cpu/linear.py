"""Wraps linear.c: a frozen float32 linear layer with prepacked weights."""

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import call, empty_float32
from rollwise.kernels.cpu_memory import empty_temporary


class PrepackedLinear:
    """It is usable once `load` has been given every row of the weight."""

    def __init__(self, outputs: int, inputs: int, bias: Tensor | None) -> None:
        assert bias is None or (bias.dtype == torch.float32 and bias.shape == (outputs,) and bias.is_contiguous())
        self.outputs, self.inputs, self.bias = outputs, inputs, bias
        self.width = call("panel_width")
        self.padded = outputs + -outputs % self.width
        self.panels = empty_float32(self.padded // self.width, inputs, self.width)
        self.panels[-1] = 0  # the padding must not be denormal, which is slow
        pointers = self.panels.data_ptr(), 0 if bias is None else bias.data_ptr()
        self.struct = torch.tensor([*pointers, inputs, outputs, self.padded], device="cpu")  # kernels.h's Linear

    def load(self, weight: Tensor, start: int = 0) -> None:
        """Takes the rows of the weight from `start` on."""
        assert weight.shape[1] == self.inputs and start + len(weight) <= self.outputs
        call("pack_weight", weight.float().contiguous(), self.panels, start, *weight.shape)

    def __call__(self, rows: Tensor) -> Tensor:
        assert rows.shape[-1] == self.inputs
        out = empty_temporary((*rows.shape[:-1], self.padded), torch.float32, rows.device)
        call("packed_linear", self.struct, rows.float().contiguous(), out, rows.numel() // self.inputs)
        return out if self.padded == self.outputs else out[..., : self.outputs].contiguous()

    def weight_rows(self, indexes: Tensor) -> Tensor:
        """`weight[indexes]`, so that a tied embedding can share the packed LM head."""
        return self.panels[indexes // self.width, :, indexes % self.width]
