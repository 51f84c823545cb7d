"""Converts cells to prompts and answers, and applies the prompt template and the system prompt."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rollwise.data.columns import find_column
from rollwise.data.image_cells import inner_cell
from rollwise.data.rows import Column, pick
from rollwise.episodes import Message
from rollwise.images import from_parts

ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant"}
_FIELD = re.compile(r"(\\[A-Za-z]{3,})?\{([^{}\n]+)\}")


def read_content(value: Any) -> str | list[Message]:
    """A cell as a prompt: text, or a list of messages. Raises ValueError, saying what is wrong."""
    value = _plain(value)
    if isinstance(value, str) and value.strip():
        return value
    if not isinstance(value, str | list | tuple) and value is not None:
        raise ValueError(f"the prompt must be text or a list of messages, not {type(value).__name__}")
    messages = [] if isinstance(value, str) else [read_message(item) for item in value or []]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is missing or empty")
    return messages


def read_message(item: Any) -> Message:
    if isinstance(item, Mapping) and item.keys() >= {"from", "value"}:  # ShareGPT
        item = {"role": item["from"], "content": item["value"]}
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        raise ValueError('each message needs a role and content, as in {"role": "user", "content": "..."}')
    role, text = item["role"].strip().lower(), item.get("content")
    role = _ROLE_ALIASES.get(role, role)
    if role not in ROLES:
        raise ValueError(f"a message has the role {role[:40]!r}; use one of {', '.join(ROLES)}")
    fields: Message = {}
    if isinstance(text := _plain(text), list) and all(_is_image(part) or _is_text(part) for part in text):
        # An image is None if the row's columns hold it. `RowImages` reads it.
        cells = [(None if inner_cell(part) is None else part) if _is_image(part) else part["text"] for part in text]
        fields = from_parts(cells)
        text = fields["content"]
    if text is None and item.get("tool_calls"):
        text = ""
    if not isinstance(text, str):
        raise ValueError(f"the content of a {role} message must be text, or parts that are text or images")
    # Arrow fills a message's missing keys with None. Remove those, because chat templates test whether a key exists.
    return {key: value for key, value in item.items() if value is not None} | fields | {"role": role, "content": text}


def _is_text(part: Any) -> bool:
    return isinstance(pick(part, ("text",)), str)


def _is_image(part: Any) -> bool:
    kind = pick(part, ("type",))
    return kind in ("image", "image_url", "input_image") or (kind is None and pick(part, ("image",)) is not None)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # numpy values, as a data frame gives


def read_answer(value: Any) -> Any:
    """A scalar as text, a list or object as it is, and None for no answer."""
    value = _plain(value)
    if isinstance(value, list | tuple | Mapping):
        return value
    if value is None or (isinstance(value, float | Decimal) and value != value):
        return None
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    return text if text.strip() else None


def has_system_message(content: str | list[Message]) -> bool:
    return not isinstance(content, str) and any(message["role"] in ("system", "developer") for message in content)


class PromptTemplate:
    """`data.prompt_template` and `data.system_prompt`, for a source with these columns."""

    def __init__(self, template: str | None, system: str | None, columns: Mapping[str, Column]) -> None:
        self.template, self.system = template, system
        self.appended: Column | None = None
        self._columns = columns
        fields = [(found, self._field(found)) for found in _FIELD.finditer(template or "")]
        self.prompt_uses = sum(column == () for _, column in fields) if template is not None else 1
        self.columns = [column for _, column in fields if column]
        self.unknown = [
            found[0] for found, column in fields if column is None and not found[1] and found[2].isidentifier()
        ]

    def append(self, column: Column) -> None:
        """Makes this column's text the prompt's last paragraph, unless the template has a place for it."""
        if column not in self.columns:
            self.appended = column
            self.columns.append(column)

    def apply(self, content: str | list[Message], row: Mapping[str, Any]) -> str | list[Message]:
        if isinstance(content, str):
            content = self._fill(content, row)
            if not self.system:
                return content
            content = [{"role": "user", "content": content}]
        else:
            last_user = next((message for message in reversed(content) if message["role"] == "user"), content[-1])
            last_user["content"] = self._fill(last_user["content"], row)
        if self.system and not has_system_message(content):
            return [{"role": "system", "content": self.system}, *content]
        return content

    def _field(self, found: re.Match[str]) -> Column | None:
        """The column that a `{field}` names: () for `{prompt}`, and None if the braces are literal text."""
        if found[2] == "prompt":
            return ()
        # \boxed{answer} asks for a format. Filling it in would give the answer away.
        return None if found[1] else find_column(self._columns, found[2])

    def _fill(self, text: str, row: Mapping[str, Any]) -> str:
        if self.appended and (paragraph := read_answer(pick(row, self.appended))):
            text = f"{text}\n\n{paragraph}"

        def replace(found: re.Match[str]) -> str:
            column = self._field(found)
            if column is None:
                return found[0]
            return field_text(pick(row, column)) if column else (found[1] or "") + text

        return text if self.template is None else _FIELD.sub(replace, self.template)


def field_text(value: Any) -> str:
    return "" if value is None else str(_plain(value))
