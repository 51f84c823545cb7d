"""One source of data: chooses its columns, and builds a `Prompt` from a row."""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import repeat
from typing import Any

import numpy as np

from rollwise.config.schema import DataSettings
from rollwise.data.arrow_files import to_python
from rollwise.data.columns import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    alpaca_columns,
    columns_of,
    describe_columns,
    find_column,
    guess_column,
    quoted,
)
from rollwise.data.completions import Completions
from rollwise.data.content import PromptTemplate, has_system_message, read_answer, read_content
from rollwise.data.row_images import RowImages, SeesImages
from rollwise.data.rows import Column, Rows, pick
from rollwise.data.validation import validate
from rollwise.episodes import Demonstration, Message, Prompt
from rollwise.errors import InputError
from rollwise.images import TextPrompt
from rollwise.reasoning import without_thinking


class PromptSource:
    def __init__(
        self,
        name: str,
        weight: float | None,
        rows: Rows,
        settings: DataSettings,
        supervised: bool,
        sees_images: SeesImages,
    ) -> None:
        self.name, self.weight, self.rows, self.label = name, weight, rows, rows.log.label
        columns = columns_of(rows)
        self.images = RowImages(rows, settings.max_image_pixels, sees_images)
        self._template = PromptTemplate(
            self.images.in_template(settings.prompt_template), settings.system_prompt, columns
        )
        self.completions = completions = Completions(rows, columns, settings) if supervised else None
        self._chats = completions if completions and completions.is_whole_chat else None
        if self._chats:
            self._prompt: Column | None = self._chats.column
        else:
            candidates = {key: each for key, each in columns.items() if not completions or each != completions.column}
            self._prompt = self._prompt_column(candidates, settings.prompt_column)
        others = {key: column for key, column in columns.items() if column != self._prompt}
        given = find_column(columns, settings.answer_column) if settings.answer_column else None
        self._answer = given or guess_column(rows, others, ANSWER_NAMES, "answer")
        self.completion_stats = checked = completions.validate() if completions else None
        self.stats = validate(
            rows,
            self._prompt,
            self._answer,
            self._template,
            checked.usable if checked else None,
            self._chats.prompt_of if self._chats else None,
            self._check_images,
            bool(self.images.columns),
        )
        if completions and not self._answer:
            self.stats.unanswered[:] = False
        rows.log.notices.extend(self._notices())

    @property
    def has_answers(self) -> bool:
        return self._answer is not None or self.completions is not None

    @property
    def identity(self) -> tuple[Any, ...]:
        """Everything that decides what its prompts are and how often they are drawn. Part of the fingerprint."""
        template = self._template
        prompts = self.rows.digest, self.weight, self._prompt, self._answer, template.template, template.system
        more = template.appended, self.completions and self.completions.column
        images = [self.stats.image_digest] if self.images.sizes else []
        return (*prompts, *(more if any(more) else ()), *images)

    def hash_with(self, name: str) -> None:
        """Makes rows that differ in this column count as different prompts."""
        if name in self.rows.names:
            cells = (str(cell) for (page,) in self.rows.pages([(name,)]) for cell in to_python(page))
            digests = b"".join(blake2b(cell.encode(errors="replace"), digest_size=8).digest() for cell in cells)
            self.stats.hashes[:] ^= np.frombuffer(digests, "<u8")

    def where(self, index: int) -> str:
        return f"{self.label}, {self.rows.place(index)}"

    def prompt(self, index: int, columns: list[str]) -> Prompt:
        row = self.rows.row(index)
        content, cells = self._with_images(index, row)
        return Prompt(
            content=content,
            columns={name: cells.get(name) for name in columns},
            answer=self._answer_in(row),
            source=self.name,
            row=index,
        )

    def demonstration(self, index: int) -> Demonstration:
        assert self.completions is not None
        row = self.rows.row(index)
        given = self.completions.read(pick(row, self.completions.column))
        content, _ = self._with_images(index, row)
        prompt = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = prompt + (given[-1:] if self._chats else given)
        turns = [len(messages) - len(given) + turn for turn in self.completions.trained_turns(given)]
        text_prompt = prompt[0]["content"] if isinstance(content, str | TextPrompt) else None
        return Demonstration(messages, turns, text_prompt, self.completions.schemas(row))

    def answers(self) -> Iterator[Any]:
        if self._answer is None and self.completions:
            rows = map(self.rows.row, range(len(self.rows)))
            return (
                self._answer_in(row) if usable else None for row, usable in zip(rows, self.stats.usable, strict=True)
            )
        if self._answer is None:
            return repeat(None, len(self.rows))
        cells = (cell for (page,) in self.rows.pages([self._answer[:1]]) for cell in to_python(page))
        return (read_answer(pick(cell, self._answer[1:])) for cell in cells)

    def _answer_in(self, row: Mapping[str, Any]) -> Any:
        """With no column of answers, a supervised row's last reply is its reference."""
        if self._answer or not self.completions:
            return read_answer(pick(row, self._answer)) if self._answer else None
        reply = self.completions.read(pick(row, self.completions.column))[-1]["content"]
        return read_answer(without_thinking(reply))

    def _check_images(self, index: int) -> int:
        row = self.rows.row(index)
        return self.images.check(index, self._template.apply(self._content(row), row), row)

    def _with_images(self, index: int, row: dict[str, Any]) -> tuple[str | list[Message], dict[str, Any]]:
        """The row's prompt, and its cells as the user's code gets them."""
        content = self._template.apply(self._content(row), row)
        if index not in self.images.sizes:
            return content, row
        try:
            return self.images.attach(content, row), row | self.images.usable_cells(row)
        except ValueError as error:
            raise InputError(f"{self.where(index)}: {error}. It was there when the data was checked.") from None

    def _content(self, row: Mapping[str, Any]) -> str | list[Message]:
        if self._chats:
            return self._chats.read(pick(row, self._chats.column))[:-1]
        return read_content(pick(row, self._prompt)) if self._prompt else ""

    def _prompt_column(self, columns: Mapping[str, Column], setting: str | None) -> Column | None:
        """None if the template makes the whole prompt from other columns."""
        rows = self.rows
        if not self._template.prompt_uses:
            if not self._template.columns and not self.images.columns:
                raise InputError(
                    f"data.prompt_template has neither {{prompt}} nor a column of {rows.log.label}, "
                    f"so every prompt would be the same. {describe_columns(rows)}"
                )
            if setting and find_column(columns, setting) not in self._template.columns:
                raise InputError("data.prompt_column is set, but data.prompt_template has no {prompt}. Add it.")
            return None
        given = find_column(columns, setting) if setting else None
        if not given and (alpaca := alpaca_columns(columns)):
            self._template.append(alpaca[1])
            return alpaca[0]
        column = given or guess_column(rows, columns, PROMPT_NAMES, "prompt")
        if column is None:
            raise InputError(
                f"{rows.log.label} has no column with a usual name for prompts, such as 'prompt' or 'question'. "
                f"Set data.prompt_column. {describe_columns(rows)}"
            )
        return column

    def _notices(self) -> list[str]:
        label, usable = self.label, self.stats.usable
        prompts = repr(".".join(self._prompt)) if self._prompt else "data.prompt_template"
        if self._template.appended:
            prompts += f" and {'.'.join(self._template.appended)!r}"
        answers = f"answers from {'.'.join(self._answer)!r}" if self._answer else "no column of answers"
        notices = [f"{label}: {usable.sum():,} rows, prompts from {prompts}, {answers}."]
        shown = [self._prompt, self._answer, *self._template.columns]
        if completions := self.completions:
            trained = f"the assistant's turns in {prompts}" if self._chats else f"{completions.name!r}"
            notices = [
                f"{label}: {usable.sum():,} rows, prompts from {prompts}, training on {trained}"
                + f", {answers}" * (self._answer not in (None, completions.column))
                + ", tools from 'tools'" * bool(completions.tools)
                + "."
            ]
            shown += [completions.column, completions.tools]
        if count := sum(bool(usable[index]) for index in self.images.sizes):
            origin = f", from {quoted(self.images.columns)}" if self.images.columns else ""
            notices[0] += f" {count:,} of them have images{origin}."
        used = {column[0] for column in shown if column} | set(self.images.columns)
        if unseen := [name for name in self.images.unseen if name not in used]:
            notices.append(
                f"{label}: the model does not see the column {quoted(unseen)}. Only a vision model with an image "
                "processor is shown images."
            )
            used |= set(unseen)
        if unused := [name for name in self.rows.names if name not in used]:
            notices[0] += (
                f" Not in the prompt, and unused unless a reward or an environment reads them: {quoted(unused)}. "
                "To show one to the model, name it in data.prompt_template."
            )
        if self._answer and len(unanswered := np.flatnonzero(self.stats.unanswered & usable)):
            notices.append(f"{self.where(unanswered[0])}: no answer ({len(unanswered):,} such rows in all).")
        if self._template.system and has_system_message(self._content(self.rows.row(int(usable.argmax())))):
            notices.append(f"{label}: prompts that have a system message keep it, in place of data.system_prompt.")
        if self._answer in self._template.columns:
            notices.append(f"{label}: data.prompt_template shows the model the column of answers.")
        if self._template.unknown:
            fields = ", ".join(self._template.unknown)
            notices.append(f"{label} has no column for {fields} in data.prompt_template, which stays as written.")
        return notices
