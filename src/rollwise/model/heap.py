"""Gives freed memory back to the system."""

import ctypes
import sys


def return_free_memory() -> None:
    """glibc keeps the holes that freed tensors leave, and tensors of other sizes often cannot use them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
