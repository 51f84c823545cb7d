"""Names for the functions that a user passes."""

import functools
from collections.abc import Container
from itertools import count
from typing import Any


def unwrapped(target: Any) -> Any:
    return unwrapped(target.func) if isinstance(target, functools.partial) else target


def own_name(target: Any) -> str:
    inner = unwrapped(target)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def free_name(stem: str, taken: Container[str]) -> str:
    return stem if stem not in taken else next(name for number in count(2) if (name := f"{stem}_{number}") not in taken)
