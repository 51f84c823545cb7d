"""Turns what was written into the type that a setting has, shorthands included."""

import math
import re
from collections.abc import Mapping
from functools import cache
from numbers import Integral, Real
from os import PathLike, fspath
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError

from rollwise.config.keys import FIELDS, alternatives, likeness, may_be_none, section_of
from rollwise.config.yaml_text import NULLS, TRUTHS, Plain
from rollwise.errors import InputError


def setting_value(key: str, written: Any) -> Any:
    """The value of one setting as plain data, checked against its bounds."""
    value = _convert(written, FIELDS[key].annotation, key)
    try:
        _validator(key).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join([key, *map(str, first["loc"])])
        need = re.sub(r"^\w+ should", "must", first["msg"])
        raise InputError(f"{place} {need}, but is {shown(first['input'])}.") from None
    return value


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Plain) and value in NULLS)


def truth(value: Any) -> bool | None:
    return value if isinstance(value, bool) else TRUTHS.get(value.lower()) if isinstance(value, str) else None


def shown(value: Any) -> str:
    """A value for a message: short, and with no control characters."""
    text = "null" if is_null(value) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


@cache
def _validator(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(FIELDS[key].rebuild_annotation())


def _convert(value: Any, annotation: Any, key: str) -> Any:
    kinds = [kind for kind in alternatives(annotation) if kind is not NoneType]
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    kind = kinds[0]
    shape = get_origin(kind)
    if may_be_none(annotation) and (is_null(value) or (kind is not str and value in ("None", "none"))):
        return None
    if isinstance(value, str) and value.strip().lower() in words:
        return value.strip().lower()
    if shape is Literal:
        raise InputError(f"{key} must be one of {', '.join(words)}, but is {shown(value)}.")
    if shape in (list, tuple):
        return _list(value, get_args(kind), key)
    if shape is dict:
        if not (is_null(value) or isinstance(value, Mapping)):
            raise InputError(f"{key} must be a mapping such as {{name: value}}, but is {shown(value)}.")
        return {} if is_null(value) else _free(value, key)
    if section := section_of(kind):
        return _entry(value, section, key)
    if kind is bool:
        if truth(value) is None:
            raise InputError(f"{key} must be true or false, but is {shown(value)}.")
        return truth(value)
    return _text(value, key) if kind is str else number_value(value, kind is int, key)


def _list(value: Any, item_types: tuple[Any, ...], key: str) -> list[Any]:
    items = [] if is_null(value) else value if isinstance(value, list | tuple) else [value]
    if len(item_types) > 1 and len(items) != len(item_types):
        raise InputError(f"{key} must be a list of {len(item_types)} values in brackets, but is {shown(value)}.")
    return [_convert(item, item_types[0], f"{key}.{place}") for place, item in enumerate(items)]


def _entry(value: Any, section: type[BaseModel], key: str) -> dict[str, Any]:
    """An item of a list such as `data.train`. Text alone stands for its first field."""
    fields = section.model_fields
    first = next(iter(fields))
    given = value if isinstance(value, Mapping) else {first: value}
    for name in given:
        if name not in fields:
            closest = max(fields, key=lambda known: likeness(str(name), known))
            raise InputError(
                f"{shown(f'{key}.{name}')} is not a setting. The closest is {closest}; there are {', '.join(fields)}."
            )
    if is_null(given.get(first)) or given[first] == "":
        raise InputError(f"{key} has no {first}. Give one, or remove the entry.")
    return {name: _convert(inner, fields[name].annotation, f"{key}.{name}") for name, inner in given.items()}


def _text(value: Any, key: str) -> str:
    if isinstance(value, PathLike):
        return str(fspath(value))
    # In a list, such as of stop strings, a null can only be meant as the word.
    if not isinstance(value, str) or (is_null(value) and not key.rpartition(".")[2].isdigit()):
        fix = "Give it a value, or leave it out" if is_null(value) else "Put it in quotes"
        raise InputError(f"{key} must be text, but is {shown(value)}. {fix}.")
    return str(value)


def number_value(value: Any, whole: bool, key: str) -> int | float:
    fault = f"{key} must be a {'whole ' * whole}number, but is {shown(value)}."
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise InputError(fault)
    try:
        number = float(value)
    except (ValueError, OverflowError):
        advice = " Write decimals with a point, and no thousands separator." if "," in str(value) else ""
        raise InputError(fault + advice) from None
    if not math.isfinite(number) or (whole and not number.is_integer()):
        raise InputError(fault)
    if not whole:
        return number
    return int(str(value)) if str(value).isdecimal() and len(str(value)) < 300 else int(number)  # seeds keep all digits


def _free(value: Any, key: str) -> Any:
    """A value that is handed on to a model, template or function, so that the schema has no type for it."""
    if isinstance(value, Mapping):
        return {str(name): _free(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_free(inner, f"{key}.{place}") for place, inner in enumerate(value)]
    if isinstance(value, Plain):
        if value.lower() in ("yes", "no", "on", "off"):
            raise InputError(f"{shown(key)} is {value}, which may be text or not. Write true or false, or quote it.")
        value = value.guess()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, PathLike):
        return fspath(value)
    raise InputError(f"{shown(key)} must be text, a finite number, a list or a mapping, but is {shown(value)}.")
