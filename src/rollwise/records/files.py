"""Writes that leave either the whole new thing or the old one, whenever the process dies."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rollwise.errors import RunError

PARTIAL = ".partial-"
DISCARDED = ".discarded-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(
            f"Could not write {path}: {cause}. Make room or fix that, then run the command again."
        ) from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Gives a path to write a file or a folder at, which then takes the place of `path`."""
    partial = path.with_name(PARTIAL + path.name)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _delete(partial)
        try:
            yield partial
            for written in [*partial.rglob("*"), partial] if durable else []:
                sync(written)
            if path.is_dir():
                discard(path)
            partial.replace(path)
            if durable:
                sync(path.parent)
        finally:
            _delete(partial)


def discard(folder: Path) -> None:
    """Renames it first, so that a folder half deleted is never taken for a whole one."""
    doomed = folder.with_name(DISCARDED + folder.name)
    _delete(doomed)
    folder.rename(doomed)
    _delete(doomed)


def clear_leftovers(folder: Path) -> list[str]:
    """Deletes what a killed run left, and returns the names of what it had not finished writing."""
    partial = sorted(folder.glob(f"{PARTIAL}*"))
    for path in [*partial, *folder.glob(f"{DISCARDED}*")]:
        _delete(path)
    return [path.name.removeprefix(PARTIAL) for path in partial]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
