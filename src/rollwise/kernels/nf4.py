"""Frozen weights in 4-bit NormalFloat, through bitsandbytes. https://arxiv.org/abs/2305.14314"""

import copy

import torch
from torch import Tensor


def quantize_(weight: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """The parameter keeps its shape, which peft needs, but holds one NaN, so reading it directly cannot go unseen."""
    from bitsandbytes.functional import quantize_4bit

    # One expert at a time, since bitsandbytes counts elements in 32 bits.
    matrices = weight.detach() if weight.ndim == 3 else [weight.detach()]
    weight.__dict__["nf4"] = [quantize_4bit(each.to(device).contiguous(), quant_type="nf4") for each in matrices]
    weight.requires_grad_(False).data = torch.full((), torch.nan, dtype=dtype, device=device).expand(weight.shape)


def is_quantized(weight: Tensor) -> bool:
    return "nf4" in weight.__dict__


def dequantize(weight: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    matrices = []
    for packed, stored in weight.__dict__["nf4"]:
        state = copy.copy(stored)
        state.dtype = dtype
        matrices.append(dequantize_4bit(packed, state))
    return torch.stack(matrices) if weight.ndim == 3 else matrices[0]


def restore_(weight: Tensor) -> None:
    """Makes it an ordinary float32 weight on the CPU, with the values that the quantised one stood for."""
    weight.data = dequantize(weight, torch.float32).cpu()
    del weight.__dict__["nf4"]
