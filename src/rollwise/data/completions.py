"""Finds and checks what supervised training imitates in one source: a completion column, or a chat's own turns."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwise.config.schema import DataSettings
from rollwise.data.arrow_files import ArrowRows, to_python
from rollwise.data.columns import (
    ANSWER_NAMES,
    CHAT_NAMES,
    COMPLETION_NAMES,
    ROWS_SEARCHED_FOR_KEYS,
    describe_columns,
    find_column,
    fold,
    guess_column,
)
from rollwise.data.conversations import Schema, is_blank, is_chat, read_chat, read_completion, read_tools
from rollwise.data.rows import Column, Rows, pick
from rollwise.data.validation import BYTES_PER_MESSAGE, Indexes
from rollwise.episodes import Message
from rollwise.errors import InputError
from rollwise.images import images_in
from rollwise.reasoning import CLOSE

BYTES_PER_TOOL_PROMPT = 2048  # an upper bound on what a template says about how to call tools


@dataclass(frozen=True)
class CompletionStats:
    """Each array is `[rows]`."""

    size_bounds: Indexes  # on the UTF-8 bytes that the completion and the tools add to the prompt's
    shapes: Indexes  # equal for rows with the same roles and fields, which a chat template treats alike
    usable: NDArray[np.bool_]


class Completions:
    def __init__(self, rows: Rows, columns: Mapping[str, Column], settings: DataSettings) -> None:
        self._rows, self._fills_keys = rows, isinstance(rows, ArrowRows)
        self._first_rows = [rows.row(index) for index in range(min(len(rows), ROWS_SEARCHED_FOR_KEYS))]
        self.column, self._is_answer = self._find(columns, settings)
        # A whole chat holds its own prompt: all that comes before its last assistant turn.
        chats = self._chats(self.column)
        self.is_whole_chat = any(chat[0]["role"] in ("system", "developer", "user") for chat in chats) or (
            bool(chats) and fold(self.name) in CHAT_NAMES
        )
        prompt = find_column(columns, settings.prompt_column) if settings.prompt_column else None
        if prompt and (prompt == self.column) != self.is_whole_chat:
            fault = "holds whole chats, with their own prompts" if self.is_whole_chat else "is the prompt column too"
            raise InputError(
                f"{rows.log.label}: the completion column {self.name!r} {fault}. Remove data.prompt_column, or name "
                "another data.completion_column."
            )
        self.tools = self._tools_column(columns)

    @property
    def name(self) -> str:
        return ".".join(self.column)

    def read(self, cell: Any) -> list[Message]:
        """A cell's messages, up to the last that is trained on. Raises ValueError."""
        if self.is_whole_chat:
            messages = read_chat(cell, self._fills_keys)
        else:
            messages = read_completion(cell, self._is_answer, self._fills_keys)
        if not (turns := self.trained_turns(messages)):
            raise ValueError("there is no reply of the assistant to train on")
        if any(is_blank(messages[turn]) for turn in turns):
            raise ValueError("a reply of the assistant is empty")
        if images_in(messages[turns[-1] : turns[-1] + 1] if self.is_whole_chat else messages):
            raise ValueError("the completion has an image; only the prompt may")
        return messages[: turns[-1] + 1]

    def trained_turns(self, messages: list[Message]) -> list[int]:
        """The assistant's, except a greeting before the user has spoken, and those with OpenAI's `weight: 0`."""
        roles = [message["role"] for message in messages]
        start = [*roles, "user"].index("user") if self.is_whole_chat else 0
        return [
            turn for turn in range(start, len(roles)) if roles[turn] == "assistant" and messages[turn].get("weight", 1)
        ]

    def schemas(self, row: Mapping[str, Any]) -> list[Schema]:
        return read_tools(pick(row, self.tools), self._fills_keys) if self.tools else []

    def prompt_of(self, cell: Any) -> list[Message] | None:
        """The prompt within a whole chat, or None in a bad row."""
        with suppress(ValueError):
            return self.read(cell)[:-1]
        return None

    def validate(self) -> CompletionStats:
        """One pass over the source, which logs each bad row."""
        rows, count = self._rows, len(self._rows)
        stats = CompletionStats(np.zeros(count, np.int64), np.zeros(count, np.int64), np.ones(count, np.bool_))
        pages = rows.pages([self.column, *filter(None, [self.tools])])
        cells = (each for page in pages for each in zip(*map(to_python, page), strict=True))
        for index, (cell, *tools) in enumerate(cells):
            name = self.name
            try:
                messages = self.read(cell)
                name = "tools"
                schemas = read_tools(tools[0], self._fills_keys) if tools else []
                name = self.name
                stats.size_bounds[index] = _size_bound(messages[-1:] if self.is_whole_chat else messages, schemas)
                stats.shapes[index] = _shape(messages, schemas)
            except ValueError as error:
                problem = (
                    "there is half of a character (a lone surrogate)" if isinstance(error, UnicodeError) else error
                )
                rows.log.bad_row(rows.place(index), f"in column {name!r}, {problem}")
                stats.usable[index] = False
        return stats

    def _find(self, columns: Mapping[str, Column], settings: DataSettings) -> tuple[Column, bool]:
        """The column, and whether it is the answer column for want of a better one."""
        rows = self._rows
        prompt, answer, completion = (
            find_column(columns, name) if name else None
            for name in (settings.prompt_column, settings.answer_column, settings.completion_column)
        )
        others = {name: column for name, column in columns.items() if column != prompt}
        if completion := completion or guess_column(rows, others, COMPLETION_NAMES[:1], "completion"):
            return completion, False
        chats = [prompt] if prompt else [column for name, column in columns.items() if fold(name) in CHAT_NAMES]
        for column in chats:
            last_roles = [chat[-1]["role"] for chat in self._chats(column)]
            if 2 * last_roles.count("assistant") > len(last_roles):
                return column, False
        if response := guess_column(rows, others, COMPLETION_NAMES[1:], "completion"):
            return response, False
        if answer := answer or guess_column(rows, others, ANSWER_NAMES, "answer"):
            return answer, True
        # With nothing else to train on, the assistant turns of any chat are not few-shot examples.
        for column in [*chats, *filter(None, [find_column(columns, "prompt")])]:
            if any(message["role"] == "assistant" for chat in self._chats(column) for message in chat):
                return column, False
        raise InputError(
            f"{rows.log.label} has nothing for supervised training to imitate: no column such as 'completion' or "
            f"'answer', and no chat with assistant turns. Set data.completion_column. {describe_columns(rows)}"
        )

    def _chats(self, column: Column) -> list[list[Message]]:
        """Those of the first rows that can be read."""
        chats = []
        for cell in filter(is_chat, (pick(row, column) for row in self._first_rows)):
            with suppress(ValueError):
                chats.append(read_chat(cell))
        return chats

    def _tools_column(self, columns: Mapping[str, Column]) -> Column | None:
        """None also if a column of that name holds something other than schemas."""
        if (column := find_column(columns, "tools")) is None:
            return None
        cells = [cell for row in self._first_rows if (cell := pick(row, column)) is not None]
        for cell in cells:
            with suppress(ValueError):
                read_tools(cell)
                return column
        return None if cells else column


def _size_bound(messages: list[Message], schemas: list[Schema]) -> int:
    size = len(json.dumps(messages, ensure_ascii=False, default=str).encode()) + BYTES_PER_MESSAGE * len(messages)
    if schemas:  # some templates indent them
        size += len(json.dumps(schemas, indent=4, default=str)) + BYTES_PER_TOOL_PROMPT
    return size


def _shape(messages: list[Message], schemas: list[Schema]) -> int:
    parts = [
        (each["role"], sorted(each), len(each.get("tool_calls", ())), bool(each["content"]), CLOSE in each["content"])
        for each in messages
    ]
    return zlib.crc32(repr((parts, bool(schemas))).encode())
