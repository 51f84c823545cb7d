"""Hands tensors to the kernels."""

import torch
from torch import Tensor

from rollwise.model.native import library


def serves(tensor: Tensor) -> bool:
    return tensor.is_cpu and library.load() is not None


def floats(*shape: int) -> Tensor:
    """Whatever the program has made torch's default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def call(name: str, *arguments: Tensor | float) -> int:
    """A tensor is passed as its address, so the caller answers for its dtype and its layout."""
    values = [_address(each) if isinstance(each, Tensor) else each for each in arguments]
    result: int = getattr(library.load(), name)(*values)
    return result


def _address(tensor: Tensor) -> int:
    assert tensor.is_cpu
    return tensor.data_ptr()


def as_rows(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A matrix of float32 or bfloat16, as ROWS in rows.c."""
    assert tensor.dtype in (torch.float32, torch.bfloat16) and tensor.ndim == 2
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0), tensor.dtype == torch.bfloat16


def as_heads(tensor: Tensor) -> tuple[Tensor, int, int]:
    """[1, heads, tokens, head size], as HEADS in blocks.h."""
    tensor = tensor.float() if tensor.stride(3) == 1 else tensor.float().contiguous()
    return tensor, tensor.stride(1), tensor.stride(2)
