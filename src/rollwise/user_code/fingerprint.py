"""Fingerprints of user code and of the values that it reads, so that a resumed run notices when either has changed."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rollwise.errors import InputError
from rollwise.user_code.importing import find_in_file
from rollwise.user_code.reachable import reachable_digests

# Bytecode differs between Python's minor versions. So the digests name their version, and each value that holds a
# function has a second digest, of the source, which is compared when a run is resumed under another version.
PYTHON_LABEL, SOURCE_SUFFIX = "the Python version", " (source)"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_UNRECORDED_PYTHON = "3.11"  # the only one that releases were tested with before they recorded it

# For each value that changed during a run in this process: (label, digest at the end) -> digest at the start.
_before_runs: dict[tuple[str, str], str] = {}


@contextlib.contextmanager
def value_digests(
    names: Sequence[str], given: Mapping[str, Any], modules: dict[Path, ModuleType]
) -> Iterator[dict[str, str]]:
    """Digests of the named code and of all that it reads, by labels such as "TARGET in reward". Wrap the run in this.

    A value that changes inside the block, such as a call counter or a cache, is the run's own state. While it stays as
    the run left it, later blocks give the digest that it had before.
    """
    targets = {name: given[name] for name in names if name in given}
    for name in names:
        if name not in given and ":" in name:
            with contextlib.suppress(InputError):  # the code that loads it says why, with the setting's name
                targets[name] = find_in_file(name, "", modules)[1]

    def snapshot() -> dict[str, str]:
        digests = {}
        for name, target in targets.items():
            short_name = name.rpartition(":")[2]
            by_source = reachable_digests(target, by_source=True)
            for variable, digest in reachable_digests(target).items():
                label = f"{variable} in {short_name}" if variable else short_name
                digests[label] = digest
                if by_source.get(variable, digest) != digest:
                    digests[label + SOURCE_SUFFIX] = by_source[variable]
        return digests

    start = snapshot()
    original = {label: _before_runs.get((label, digest), digest) for label, digest in start.items()}
    try:
        files = code_digest([name for name in names if name not in given], {})
        yield {PYTHON_LABEL: PYTHON, "the file": files} | original
    finally:
        for label, digest in snapshot().items():
            if digest != start.get(label, digest):
                _before_runs[label, digest] = original[label]


def changed_values(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The labels whose digests differ. One that only one side has, such as a lazily loaded helper's, is no change."""
    return [label for label, is_certain in _differences(earlier, now) if is_certain]


def uncompared_values(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The labels of functions that may have changed: the Python may be another, and a side lacks their source."""
    return [label for label, is_certain in _differences(earlier, now) if not is_certain]


def _differences(earlier: Mapping[str, str], now: Mapping[str, str]) -> Iterator[tuple[str, bool]]:
    same_python = earlier.get(PYTHON_LABEL, _UNRECORDED_PYTHON) == now.get(PYTHON_LABEL, _UNRECORDED_PYTHON)
    for label, digest in now.items():
        if label == PYTHON_LABEL or label.endswith(SOURCE_SUFFIX) or earlier.get(label, digest) == digest:
            continue
        sources = earlier.get(label + SOURCE_SUFFIX), now.get(label + SOURCE_SUFFIX)
        if same_python or sources[1] is None:
            yield label, True
        elif not all(sources) or sources[0] != sources[1]:
            yield label, all(sources)


def code_digest(names: Iterable[str], given: Mapping[str, Any]) -> str:
    """Hashes the named files and callables, but nothing that they import or call. `names` are as in the settings.

    Run folders store the result, so it must never change for the same code.
    """
    digest = hashlib.sha256()
    for name in names:
        file = Path(name.rpartition(":")[0]).expanduser()
        if name in given:
            digest.update(repr(list(_parts(given[name]))).encode())
        elif file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, CodeType):
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            yield from _parts(constant)
    elif isinstance(value, functools.partial):
        yield from _parts(value.func)
        yield _plain([*value.args, *value.keywords.values()])
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from _parts(value.__code__)
        yield _plain([*(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values()])
    elif callable(value):
        for _, method in inspect.getmembers(value if inspect.isclass(value) else type(value), inspect.isfunction):
            yield from _parts(method.__code__)
    else:
        yield _plain([value])


def _plain(values: list[Any]) -> list[Any]:
    """Only strings and numbers: the repr of another value may hold its address, or change during the run."""
    return [value for value in values if isinstance(value, str | int | float)]
