"""Frozen weights in 4-bit NormalFloat, through bitsandbytes. https://arxiv.org/abs/2305.14314"""

import copy

import torch
from torch import Tensor

from rollwise.kernels.cpu_memory import empty_temporary

MAX_SLAB_ELEMENTS = 2**29


def quantize_(weight: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """The parameter keeps its shape, which peft needs, but holds one NaN, so reading it directly cannot go unseen."""
    from bitsandbytes.functional import quantize_4bit

    slabs = _slabs(weight.detach().contiguous())
    weight.__dict__["nf4"] = [quantize_4bit(each.to(device), quant_type="nf4") for each in slabs]
    weight.requires_grad_(False).data = torch.full((), torch.nan, dtype=dtype, device=device).expand(weight.shape)


def is_quantized(weight: Tensor) -> bool:
    return "nf4" in weight.__dict__


def dequantize(weight: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    out = empty_temporary(weight.shape, dtype, weight.device)
    for slab, (packed, stored) in zip(_slabs(out), weight.__dict__["nf4"], strict=True):
        state = copy.copy(stored)
        state.dtype = dtype
        dequantize_4bit(packed, state, out=slab)
    return out


def _slabs(weight: Tensor) -> tuple[Tensor, ...]:
    """Matrices that view the weight. A stack of experts may have more elements than bitsandbytes can count."""
    return weight.view(-1, weight.shape[-1]).split(max(MAX_SLAB_ELEMENTS // weight.shape[-1], 1))


def restore_(weight: Tensor) -> None:
    """Makes it an ordinary float32 weight on the CPU, with the values that the quantised one stood for."""
    weight.data = dequantize(weight, torch.float32).cpu()
    del weight.__dict__["nf4"]
