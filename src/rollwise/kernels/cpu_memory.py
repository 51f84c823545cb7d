"""Limits heap fragmentation and page faults on CPUs."""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MIN_BYTES, ALIGNMENT = 2**19, 64  # bytes
MAX_HEAP_BLOCK_BYTES = 2**25  # glibc takes anything larger straight from the OS
KEPT_BYTES = 2**30
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None  # glibc only
_keeping = threading.Event()  # set by `keep_freed_memory`


def empty_temporary(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` for a short-lived tensor.

    torch's aligned allocations cannot reuse the gap that a freed tensor of the same size leaves in glibc's heap. Such
    gaps between saved activations would add a third to the backward pass's memory. NumPy's plain malloc reuses them.
    """
    count = math.prod(shape)
    if count * dtype.itemsize < MIN_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(count * dtype.itemsize + ALIGNMENT, np.uint8)
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=-buffer.ctypes.data % ALIGNMENT).view(*shape)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else empty_temporary(tensor.shape, dtype, tensor.device).copy_(tensor)


def keep_freed_memory() -> None:
    """Stops glibc from returning one step's gradients to the OS, which would zero them again for the next step."""
    if _MALLOC_TRIM is not None and not {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)  # setting either one stops glibc from adjusting both
        _keeping.set()


def trim_heap() -> None:
    """Returns freed heap pages to the OS. glibc otherwise keeps them, though tensors of other sizes rarely fit."""
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)


def trim_heap_unless_keeping() -> None:
    """Does nothing after `keep_freed_memory`, as trimming would also release the pages kept for the gradients."""
    if not _keeping.is_set():
        trim_heap()
