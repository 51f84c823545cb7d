"""Frozen weights in 4-bit NormalFloat, through bitsandbytes. https://arxiv.org/abs/2305.14314"""

import copy

import torch
from torch import Tensor

MAX_SLAB_ELEMENTS = 2**30  # bitsandbytes counts in 32 bits, and a stack of experts may have more


def quantize_(weight: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """The parameter keeps its shape, which peft needs, but holds one NaN, so reading it directly cannot go unseen."""
    from bitsandbytes.functional import quantize_4bit

    slabs = weight.detach().flatten(0, -2).contiguous().split(MAX_SLAB_ELEMENTS // weight.shape[-1])
    weight.__dict__["nf4"] = [quantize_4bit(each.to(device), quant_type="nf4") for each in slabs]
    weight.requires_grad_(False).data = torch.full((), torch.nan, dtype=dtype, device=device).expand(weight.shape)


def is_quantized(weight: Tensor) -> bool:
    return "nf4" in weight.__dict__


def dequantize(weight: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    slabs = []
    for packed, stored in weight.__dict__["nf4"]:
        state = copy.copy(stored)
        state.dtype = dtype
        slabs.append(dequantize_4bit(packed, state))
    return (torch.cat(slabs) if len(slabs) > 1 else slabs[0]).view(weight.shape)


def restore_(weight: Tensor) -> None:
    """Makes it an ordinary float32 weight on the CPU, with the values that the quantised one stood for."""
    weight.data = dequantize(weight, torch.float32).cpu()
    del weight.__dict__["nf4"]
