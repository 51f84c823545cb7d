"""Copies host data to a device without a CPU-GPU sync."""

import torch
from torch import Tensor


def to_device(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values` is an array, a list or a CPU tensor. On a CPU, the result may share its memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":  # a copy from pageable memory would wait for all the work that is queued
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
