"""Recognises out-of-memory errors, without importing torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rollwise.errors import RunError


def is_torch_out_of_memory(error: Exception) -> bool:
    return isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ()))


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turns an out-of-memory error that the learner's own retries do not cover into a RunError with advice."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MemoryError) or is_torch_out_of_memory(error)):
            raise
        raise RunError(
            "Out of memory. Stop other programs on the device, lower sampling.max_new_tokens, or use model.lora."
        ) from error
