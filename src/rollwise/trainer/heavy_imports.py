"""Imports torch and transformers without the garbage collector's passes over them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """These imports make many objects that never die, which the collector would walk again and again."""
    if not gc.isenabled():  # the caller manages the collector
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # otherwise this would undo the caller's own freeze
            gc.freeze()
            gc.unfreeze()  # which leaves them in the oldest generation
        gc.enable()
