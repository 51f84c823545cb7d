"""Reads YAML without guessing types: only the setting knows whether `007` or `no` is text."""

import codecs
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from rollwise.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # aliases let a small file stand for a huge one
NULLS = ("", "~", "null", "Null", "NULL")
TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}

_PLAIN_TAG = "plain"
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,30}(_\d{1,30})*)")
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_FENCED = re.compile(r"(?P<before>\s*```\w* *\r?\n)(?P<inside>.*)\n```", re.DOTALL)
_BLOCK_TEXT = re.compile(r"[:-] [|>][-+\d]*[ \r]*(#.*)?$", re.MULTILINE)
_LAYOUT = re.compile(r"^[ \t\xa0-]*([\w.]+\xa0?:[ \xa0]+)?", re.MULTILINE)  # what comes before a line's value


class Plain(str):
    """A value written without quotes, whose type is still open."""

    def guess(self) -> bool | int | float | str | None:
        """Its value where no setting says which type is wanted."""
        if self in NULLS:
            return None
        if self.lower() in TRUTHS:
            return TRUTHS[self.lower()]
        if _INTEGER.fullmatch(self):
            return int(self)
        return float(self) if _DECIMAL.fullmatch(self) else str(self)


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _PLAIN_TAG if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e-5`, which PyYAML does not take for a number but we do."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(_DECIMAL.pattern + "$"), list("-+.0123456789"))


def write_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a file, as dicts, lists, `Plain` values and quoted text."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for settings. Give data as data.train=FILE.")
    tree = parse_yaml(_as_meant(_decode(content, path)), str(path))
    if not isinstance(tree, dict):
        fault = "is empty" if tree is None else "does not hold settings"
        raise InputError(f"{path} {fault}. It needs lines such as `optimizer: {{lr: 1e-5}}`.")
    return tree


def parse_yaml(text: str, origin: str) -> Any:
    try:
        documents = [node for node in yaml.compose_all(text, Loader=_Loader) if node.value != ""]
        if len(documents) > 1:
            raise _fault(documents[1], "a second document starts here. Remove the `---` above it")
        return _value(documents[0], count()) if documents else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise InputError(f"{origin}{line}: {error.problem}.{_advice(error)}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{origin}, line {number}: YAML allows no control characters. Remove them.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply, or an alias refers to itself.") from None


def _decode(content: bytes, path: Path) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _as_meant(text: str) -> str:
    """Undoes what pasting and editors do to the layout, where it has one reading. Line numbers stay."""
    if fenced := _FENCED.fullmatch(text.rstrip()):
        text = "\n" * fenced["before"].count("\n") + fenced["inside"] + "\n"
    if _BLOCK_TEXT.search(text):  # its white space is the user's text
        return text
    text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
    if re.search(r"^\t* +[^\s#]", text, re.MULTILINE):  # beside spaces, a tab's width is a guess
        return text
    return re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)


def _advice(error: yaml.MarkedYAMLError) -> str:
    if isinstance(error, _Fault):
        return ""
    if "'\\t'" in str(error.problem):
        return " Use spaces in place of tabs."
    if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
        return " Replace the no-break spaces in it with plain ones."
    if "escape" in str(error.problem):
        return " Put text that holds a backslash in single quotes."
    return " Check the indentation and brackets, and put text that holds `: `, `#` or a bracket in quotes."


class _Fault(yaml.MarkedYAMLError):
    """Well-formed YAML that cannot be settings. The problem includes its fix."""


def _fault(node: yaml.Node, problem: str) -> _Fault:
    return _Fault(problem=problem, problem_mark=node.start_mark)


def _value(node: yaml.Node, seen: Iterator[int]) -> Any:
    if next(seen) > MAX_VALUES:
        raise _fault(node, f"there are over {MAX_VALUES:,} values, too many for settings")
    if node.tag != _PLAIN_TAG and not _STANDARD_TAG.fullmatch(node.tag):
        raise _fault(node, f"the tag {node.tag!r} is not supported. Write a plain value, or quote text")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, seen)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, seen) for item in node.value]
    return node.value if node.tag.endswith(":str") else Plain(node.value)


def _mapping(node: yaml.MappingNode, seen: Iterator[int]) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, child in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a key must be a name. Put text that starts with a bracket in quotes")
        if key.value in lines:
            raise _fault(key, f"{key.value!r} was already given on line {lines[key.value]}. Keep one, or join them")
        lines[key.value] = key.start_mark.line + 1
        value = _value(child, seen)
        if key.value != "<<":
            own[key.value] = value
            continue
        for parent in value if isinstance(value, list) else [value]:
            if not isinstance(parent, dict):
                raise _fault(child, "`<<` needs the alias of a mapping")
            merged = parent | merged
    return merged | own
