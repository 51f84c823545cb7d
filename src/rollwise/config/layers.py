"""A layer is what one source sets: checked values by dotted key. Later layers win."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from rollwise.config.keys import FIELDS, alternatives, may_be_none, section_of, unknown_key
from rollwise.config.values import is_null, setting_value, shown, truth
from rollwise.config.yaml_text import Plain, parse_yaml
from rollwise.errors import InputError

# A section that can be switched off, such as `model.lora`, has a key of its own: {} for on, None for off.
Layer = dict[str, Any]


def layer_of(tree: Mapping[str, Any]) -> Layer:
    """Reads nested settings, in which any key may be dotted."""
    layer: Layer = {}
    for name, written in tree.items():
        for key, value in _assignments(str(name), written):
            if key in layer and not (isinstance(value, dict) and _can_join(layer[key], value)):
                raise InputError(f"{key} is given twice. Keep one.")
            layer[key] = _joined(layer.get(key), value)
    return layer


def layer_of_override(override: str) -> Layer:
    """Reads `key=value`. The value is YAML only where the setting is not text."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"{shown(override)} is not key=value. Write a setting as optimizer.lr=1e-5, with no spaces.")
    if not text and key in FIELDS:
        raise InputError(f"{key}= has no value. Give one, or write {key}=null to clear it.")
    kind = alternatives(FIELDS[key].annotation)[0] if key in FIELDS else Any
    if kind is str:
        return layer_of({key: None if text == "null" else text})
    if get_origin(kind) is list and alternatives(get_args(kind)[0]) == [str]:
        is_yaml = text.startswith("[")
    else:
        is_yaml = text.lstrip().startswith(("[", "{", '"', "'"))
    return layer_of({key: parse_yaml(text, shown(override)) if is_yaml else Plain(text)})


def stack(*layers: Layer) -> Layer:
    stacked: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            if value is None:
                stacked = {other: kept for other, kept in stacked.items() if not other.startswith(f"{key}.")}
            stacked[key] = _joined(stacked.get(key), value) if value else value
    return stacked


def nested(layer: Layer) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key in sorted(layer):  # a section comes before what it holds
        *parents, name = key.split(".")
        place = tree
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = dict(layer[key]) if isinstance(layer[key], dict) else layer[key]
    return tree


def _assignments(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if key not in FIELDS:
        key, value = _inside_mapping(key, value)
    parent = key.rpartition(".")[0]
    if parent and may_be_none(FIELDS[parent].annotation):
        yield parent, {}
    section = section_of(FIELDS[key].annotation)
    optional = may_be_none(FIELDS[key].annotation)
    if section is None:
        yield key, setting_value(key, value)
    elif isinstance(value, Mapping):
        if optional:
            yield key, {}
        for name, inner in value.items():
            yield from _assignments(f"{key}.{name}", inner)
    elif optional and (is_null(value) or truth(value) is not None):
        yield key, {} if truth(value) else None
    elif not (isinstance(value, Plain) and not value):  # a heading with nothing under it sets nothing
        names = ", ".join(f"{key}.{name}" for name in section.model_fields)
        switch = "true, false or " * optional
        raise InputError(f"{key} must be {switch}a section, but is {shown(value)}. Set one of {names}.")


def _inside_mapping(key: str, value: Any) -> tuple[str, Any]:
    """Turns `model.overrides.rope_theta` into `model.overrides`, and refuses any other key that is not known."""
    owner = max((known for known in FIELDS if key.startswith(f"{known}.")), key=len, default=None)
    shape = owner and get_origin(alternatives(FIELDS[owner].annotation)[0])
    if owner and shape in (list, tuple):
        raise InputError(f"{shown(key)} is not a setting. {owner} is a list: give all of it, as {owner}=[...].")
    if not owner or shape is not dict:
        if isinstance(value, Mapping) and value and not owner:
            key, value = f"{key}.{next(iter(value))}", next(iter(value.values()))
        raise unknown_key(key, has_children=isinstance(value, Mapping))
    for name in reversed(key.removeprefix(f"{owner}.").split(".")):
        value = {name: value}
    return owner, value


def _can_join(old: Any, new: Any) -> bool:
    both = isinstance(old, dict) and isinstance(new, dict)
    return both and all(_can_join(old[name], new[name]) for name in old.keys() & new.keys())


def _joined(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _joined(old.get(name), value) for name, value in new.items()}
