"""`teacher.prompt_template`: the prompt that the teacher sees, with a hint that the student does not."""

import copy
from collections.abc import Mapping
from typing import Any

from rollwise.data.columns import quoted
from rollwise.data.content import PromptTemplate, field_text
from rollwise.data.prompts import PromptSet
from rollwise.data.rows import Column, pick
from rollwise.episodes import Message, Prompt
from rollwise.errors import InputError

ROWS_SEARCHED_FOR_COLUMNS = 20  # of each source


class TeacherPrompts:
    def __init__(self, template: str, examples: list[Prompt]) -> None:
        """`examples` show which columns there are. `{answer}` is the reference answer, if no column has that name."""
        columns: dict[str, Column] = {}
        for row in map(_row_of, examples):
            for name, value in row.items():
                columns[name] = (name,)
                columns |= {f"{name}.{key}": (name, key) for key in value} if isinstance(value, Mapping) else {}
        self._template = PromptTemplate(template, None, columns)
        if self._template.unknown:
            raise InputError(
                f"teacher.prompt_template has {', '.join(self._template.unknown)}, but the data has no such column. "
                f"Beside {{prompt}} it may name {quoted(list(columns)) or 'nothing'}."
            )
        if not self._template.prompt_uses and not self._template.columns:
            raise InputError("teacher.prompt_template has neither {prompt} nor a column. Add {prompt} to it.")

    def missing_column(self, prompt: Prompt) -> str | None:
        """A column that the template names and this row leaves blank."""
        row = _row_of(prompt)
        blank = (column for column in self._template.columns if not field_text(pick(row, column)).strip())
        return next((".".join(column) for column in blank), None)

    def content(self, prompt: Prompt, observation: str = "") -> str | list[Message]:
        """`observation` is what an environment's `reset` added to the student's prompt."""
        content = copy.deepcopy(prompt.content)
        if isinstance(content, str):
            content += observation
        else:
            content[-1]["content"] += observation
        return self._template.apply(content, _row_of(prompt))


def _row_of(prompt: Prompt) -> dict[str, Any]:
    return {**({} if prompt.answer is None else {"answer": prompt.answer}), **prompt.columns}


def teacher_prompts(template: str | None, rows: PromptSet) -> TeacherPrompts | None:
    """Refuses a template that names a column which the rows lack."""
    if template is None:
        return None
    examples = [rows[i] for source in rows.sources for i in rows.rows_of(source)[:ROWS_SEARCHED_FOR_COLUMNS]]
    return TeacherPrompts(template, examples)
