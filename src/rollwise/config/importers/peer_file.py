"""Another trainer's YAML file, with its parents merged in and its `${...}` resolved on demand."""

import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rollwise.config.yaml_text import Plain, read_yaml
from rollwise.errors import InputError

_RESOLVERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": lambda first, second: max(first, second),  # OmegaConf warns about the builtin
    "sum": lambda *terms: sum(terms),
}


class PeerFile:
    def __init__(self, path: Path, tree: dict[str, Any]) -> None:
        self.path = path
        merged = _with_parents(path, _typed(tree), ())
        self.written = dict(_leaves(merged, ""))  # by dotted key, and unresolved, so free of the environment's secrets
        for name, resolver in _RESOLVERS.items():
            if not OmegaConf.has_resolver(name):
                OmegaConf.register_resolver(name, resolver)
        try:
            self._root = OmegaConf.create(merged)
        except OmegaConfBaseException as error:
            raise InputError(f"{error.full_key} cannot be read: {_first_line(error)}.") from None

    def value(self, key: str, default: Any = None, *, resolve: bool = True) -> Any:
        """Only what is asked for is resolved, so a log folder may name a variable that is not set here."""
        try:
            found = OmegaConf.select(self._root, key, default=default, throw_on_missing=True)
            if OmegaConf.is_config(found):
                return OmegaConf.to_container(found, resolve=resolve, throw_on_missing=resolve)
        except MissingMandatoryValue:
            raise InputError(f"{key} is ???. Give it a value in the file.") from None
        except (OmegaConfBaseException, RecursionError) as error:
            raise InputError(f"{key} cannot be resolved: {_first_line(error)}. Write its value in the file.") from None
        return found

    def nearby(self, name: str) -> Path | None:
        """A file that this one names. Peers run from their repository's root, which is some folder above this file."""
        places = (folder / name for folder in (Path(), *self.path.resolve().parents))
        return next((place for place in places if place.is_file()), None)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_typed(inner) for inner in value]
    return value.guess() if isinstance(value, Plain) else value


def _with_parents(path: Path, tree: dict[str, Any], children: tuple[Path, ...]) -> dict[str, Any]:
    parents = tree.pop("defaults", None) or []
    merged: dict[str, Any] = {}
    for name in parents if isinstance(parents, list) else [parents]:
        parent = path.parent / str(name)
        if not parent.is_file():
            raise InputError(f"`defaults` in {path.name} names {parent}, which is not a file. Copy the parents too.")
        if parent.resolve() in (*children, path.resolve()):
            raise InputError(f"`defaults` in {path.name} leads back to {parent.name}. Remove the loop.")
        merged = _merged(merged, _with_parents(parent, _typed(read_yaml(parent)), (*children, path.resolve())))
    return _merged(merged, tree)


def _merged(parent: dict[str, Any], child: dict[str, Any], top: bool = True) -> dict[str, Any]:
    merged = dict(parent)
    for key, value in child.items():
        if isinstance(value, dict):
            replaces = top and value.pop("_override_", False)  # NeMo-RL honours the marker on top-level sections only
            inherited = merged.get(key)
            merged[key] = _merged(inherited if isinstance(inherited, dict) and not replaces else {}, value, top=False)
        elif value != "???" or key not in merged:
            merged[key] = value
    return merged


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
