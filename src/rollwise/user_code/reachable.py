"""Hashes what a user's callable can read: its globals, closure and fields, and those of the helpers that it calls."""

import argparse
import contextlib
import dataclasses
import datetime
import dis
import functools
import hashlib
import inspect
import math
import numbers
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rollwise.user_code.importing import unwrapped
from rollwise.user_code.source_text import source_of
from rollwise.user_code.tracebacks import is_user_file
from rollwise.user_code.volatile import without_volatile

MAX_ITEMS = 200_000  # read from each variable; beyond that only the containers' lengths count
MAX_DEPTH = 32
_PRINTABLE = (str, bytes, numbers.Number, type(None), Enum, PurePath, range, datetime.date, datetime.timedelta)
# A constant may be a name for getattr. Python versions differ in which of these they use.
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST", "RETURN_CONST")


def reachable_digests(target: Any, by_source: bool = False) -> dict[str, str]:
    """A digest for each variable that `target` reads, by its name, and under "" for `target` itself.

    They are the same in every process. Libraries' functions and objects count only by their names. A function
    counts by its bytecode or, with `by_source`, by its source; a variable that holds one with no source then gets "".
    """
    package = str(getattr(unwrapped(target), "__module__", "")).partition(".")[0]
    attributes: frozenset[str] = frozenset()
    while True:  # an attribute may lead to more code, which reads more attributes
        walk = _Walk(package, attributes, by_source)
        digests = walk.digests(target)
        if walk.attributes_seen <= attributes:
            return digests
        attributes |= walk.attributes_seen


class _Walk:
    def __init__(self, package: str, attributes: frozenset[str], by_source: bool) -> None:
        self._by_source = by_source
        self._package = package  # the target's own package is user code, even if it is installed like a library
        self._attributes = attributes  # only these attributes of an object or a module count
        self.attributes_seen: set[str] = set()
        self._variables: deque[tuple[str, Any]] = deque()
        self._visited: set[int] = set()
        self._items_left = 0
        self._lacks_source = False  # the variable being read holds a function whose source was not found

    def digests(self, target: Any) -> dict[str, str]:
        found: dict[str, set[str]] = {}  # variables in different scopes may share a name
        unknown: set[str] = set()
        done: set[tuple[str, int]] = set()
        self._variables.append(("", target))
        while self._variables:
            name, value = self._variables.popleft()
            if (name, id(value)) not in done:
                done.add((name, id(value)))
                self._items_left = MAX_ITEMS
                self._lacks_source = False
                with contextlib.suppress(Exception):  # a value that cannot be read must not stop the run
                    found.setdefault(name, set()).add(_digest(self._text(value, ())))
                if self._lacks_source:
                    unknown.add(name)
        return {name: "" if name in unknown else _digest(repr(sorted(digests))) for name, digests in found.items()}

    def _text(self, value: Any, parents: tuple[int, ...]) -> str:
        self._items_left -= 1
        kind: Any = type(value)  # not isinstance, which would run a lazy proxy's __class__
        if issubclass(kind, _PRINTABLE):
            value = without_volatile(value)
            return hex(value) if type(value) is int else repr(value)  # repr refuses an int of thousands of digits
        if id(value) in parents or len(parents) > MAX_DEPTH:
            return "..."
        inside = (*parents, id(value))
        if issubclass(kind, dict | MappingProxyType | set | frozenset | list | tuple | deque):
            return self._container_text(value, inside)
        return _digest(repr([self._text(part, inside) for part in self._parts(value)]))

    def _container_text(self, value: Any, inside: tuple[int, ...]) -> str:
        items = list(islice(value.items() if isinstance(value, Mapping) else value, max(0, self._items_left)))
        texts = [self._text(item, inside) for item in items if self._items_left > 0]
        if isinstance(value, set | frozenset) and self._items_left <= 0:
            texts = []  # which items of a set come first differs between processes
        unordered = isinstance(value, Mapping | set | frozenset)
        return _digest(f"{len(value)} {sorted(texts) if unordered else texts}")

    def _parts(self, value: Any) -> list[Any]:
        """What identifies a value that is neither printable nor a container."""
        kind = type(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if kind is CodeType and self._by_source:
            source = source_of(value)
            self._lacks_source |= source is None
            return [source]
        if kind is CodeType:
            return [value.co_code, value.co_names, value.co_consts]
        if kind is re.Pattern:
            return [value.pattern, value.flags]
        if issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if issubclass(kind, BuiltinMethodType):
            return [value.__name__, value.__self__]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind in (property, functools.cached_property):
            return [value.fget if kind is property else value.func]
        if issubclass(kind, ModuleType):
            return [self._fields(value) if self._is_users(value.__name__) else value.__name__]
        if issubclass(kind, type):
            self._visit_class(value)
            return [value.__name__]
        if hasattr(kind, "tolist") and hasattr(kind, "shape"):  # an array or a tensor
            with contextlib.suppress(Exception):  # some hold no data, such as a tensor on the meta device
                return [tuple(value.shape), value.tolist() if math.prod(value.shape) <= self._items_left else None]
        is_record = dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace | argparse.Namespace)
        if is_record or self._is_users(kind.__module__):
            return [kind, self._fields(value)]
        return [kind.__name__, inspect.getattr_static(value, "__wrapped__", None)]  # as around functools.cache

    def _function_parts(self, function: FunctionType) -> list[Any]:
        is_users = self._is_users(function.__globals__.get("__name__", ""))
        if id(function) not in self._visited:
            self._visited.add(id(function))
            # A library's closure counts too: it holds a factory's arguments, or the function inside a decorator.
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not assigned yet
                    self._variables.append((name, cell.cell_contents))
            for instruction in _instructions(function.__code__) if is_users else ():
                name = instruction.argval
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                    self._variables.append((name, function.__globals__[name]))
                elif instruction.opname in _READS_ATTRIBUTE and isinstance(name, str):
                    self.attributes_seen.add(name)
        if not is_users:
            return [function.__qualname__]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, self._fields(function)]

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if id(base) not in self._visited and self._is_users(base.__module__):
                self._visited.add(id(base))
                for name, member in list(vars(base).items()):
                    # rollwise itself calls `__call__`, and an environment's methods.
                    if inspect.isfunction(member) or (name in self._attributes and not name.startswith("__")):
                        self._variables.append((f"{base.__name__}.{name}", member))

    def _fields(self, value: Any) -> dict[str, Any]:
        """The object's own attributes that the code reads. No property is run."""
        state: Any = object.__getstate__(value) if type(value).__module__ != "builtins" else vars(value)
        holders = state if isinstance(state, tuple) else [state]  # with slots, a pair of dicts
        names = {name for name in self._attributes if not name.startswith("__")}
        return {name: holder[name] for holder in holders if holder for name in sorted(names.intersection(holder))}

    def _is_users(self, module_name: str) -> bool:
        module, package = sys.modules.get(module_name), module_name.partition(".")[0]
        if package in sys.stdlib_module_names:
            return False
        if module is None or package in ("__main__", self._package):
            return True
        return is_user_file(vars(module).get("__file__") or "<frozen>")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()
