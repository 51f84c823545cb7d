"""Wraps linear.c and linear_int8.c: a frozen linear layer with prepacked weights, and float32 inputs and outputs."""

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import call, empty_float32
from rollwise.kernels.cpu_memory import empty_temporary


class PrepackedLinear:
    """It is usable once `load` has been given every row of the weight. With `int8`, it holds them in 8 bits."""

    def __init__(self, outputs: int, inputs: int, bias: Tensor | None = None, int8: bool = False) -> None:
        assert bias is None or (bias.dtype == torch.float32 and bias.shape == (outputs,) and bias.is_contiguous())
        self.outputs, self.inputs, self.bias = outputs, inputs, bias
        self.width = call("panel_width")
        self.padded = outputs + -outputs % self.width
        count, self.scales = self.padded // self.width, empty_float32(self.padded).zero_() if int8 else None
        if int8:
            self.panels = torch.empty(count, (inputs + 1) // 2, self.width, 2, dtype=torch.int8, device="cpu")
        else:
            self.panels = empty_float32(count, inputs, self.width)
        self.panels[-1] = 0  # the padding must not be denormal, which is slow
        pointers = [0 if each is None else each.data_ptr() for each in (self.panels, self.scales, bias)]
        self.struct = torch.tensor([*pointers, inputs, outputs, self.padded], device="cpu")  # kernels.h's Linear

    def load(self, weight: Tensor, start: int = 0) -> None:
        """Takes the rows of the weight from `start` on."""
        assert weight.shape[1] == self.inputs and start + len(weight) <= self.outputs
        rows = weight.float().contiguous()
        if self.scales is None:
            call("pack_weight", rows, self.panels, start, *rows.shape)
        else:
            call("pack_weight_int8", rows, self.panels, self.scales, start, *rows.shape)

    def __call__(self, rows: Tensor) -> Tensor:
        assert rows.shape[-1] == self.inputs
        out = empty_temporary((*rows.shape[:-1], self.padded), torch.float32, rows.device)
        count = rows.numel() // self.inputs
        scratch = 0 if self.scales is None else empty_float32(count * (self.inputs // 2 + 2))
        call("packed_linear", self.struct, rows.float().contiguous(), out, scratch, count)
        return out if self.padded == self.outputs else out[..., : self.outputs].contiguous()

    def weight_rows(self, indexes: Tensor) -> Tensor:
        """`weight[indexes]`, so that a tied embedding can share the packed LM head."""
        rows = self.panels[indexes // self.width, :, indexes % self.width]
        return rows if self.scales is None else rows.flatten(-2)[..., : self.inputs] * self.scales[indexes, None]
