"""Rewrites the generated tables of settings.md from the schema: `python docs/make_settings_tables.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rollwise.config.keys import alternatives, section_of
from rollwise.config.presets import preset_layer
from rollwise.config.schema import Config, Preset

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- The rest of this page is written by make_settings_tables.py. -->\n"


def page(current: str) -> str:
    lines = ["", "## Presets", "", *_presets()]
    for name, field in Config.model_fields.items():
        header = ["setting", "default", "meaning"]
        lines += ["", f"## {name}", "", *_table(header, list(_rows(section_of(field.annotation), f"{name}.")))]
    return current.partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def _presets() -> list[str]:
    layers = {name: preset_layer(name, Config().batch.groups) for name in get_args(Preset)}
    keys = dict.fromkeys(key for layer in layers.values() for key in layer)
    rows = [[f"`{key}`", *(_preset_cell(layer.get(key)) for layer in layers.values())] for key in keys]
    return _table(["setting", *layers], rows)


def _preset_cell(value: Any) -> str:
    return "" if value is None else "on" if value == {} else str(value)


def _rows(section: type[BaseModel] | None, prefix: str) -> Iterator[list[str]]:
    for name, field in section.model_fields.items() if section else ():
        kinds = alternatives(field.annotation)
        items = [get_args(kind)[0] for kind in kinds if get_origin(kind) is list]
        choices = [f"`{word}`" for kind in kinds + items if get_origin(kind) is Literal for word in get_args(kind)]
        meaning = " ".join((field.description or "").split())
        if len(choices) > 1:
            meaning += f" Choices: {', '.join(choices)}."
        yield [f"`{prefix}{name}`", "" if field.is_required() else _default(field.default), meaning]
        yield from _rows(section_of(field.annotation), f"{prefix}{name}.")
        if items and name != "eval":  # data.eval has the entries of data.train
            yield from _rows(section_of(items[0]), f"{prefix}{name}[].")


def _default(value: Any) -> str:
    if isinstance(value, list):
        value = [item.model_dump(exclude_defaults=True) if isinstance(item, BaseModel) else item for item in value]
    return "`" + json.dumps(to_jsonable_python(value)).replace('"', "") + "`"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return [lines[0], "|" + "---|" * len(header), *lines[1:]]


if __name__ == "__main__":
    PAGE.write_text(page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
