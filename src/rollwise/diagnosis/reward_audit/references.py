"""Finds what a right answer to a row might be."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rollwise.data.columns import fold
from rollwise.data.content import read_answer
from rollwise.episodes import Prompt
from rollwise.images import as_text
from rollwise.rewards.base import accepted_answers
from rollwise.rewards.math_grader.extraction import marked_text

ANSWER = "answer"
_SOLUTION_COLUMNS = ("solution", "canonical_solution", "reference_solution", "code", "completion", "response", "chosen")
_TEST_COLUMNS = ("tests", "test", "test_list", "test_cases", "unit_tests", "entry_point", "verification_info")
_CODE = re.compile(r"^\s*(?:def \w+\(|assert \w|import \w|print\()", re.MULTILINE)

# Where a text is from, and how the cell was read: whole, only its marked result, or a list in one of three ways.
Origin = tuple[str, str]


def references_of(prompt: Prompt, read_columns: Collection[str]) -> dict[Origin, str]:
    """The likeliest first: the reference answer, a column of solutions, and any other column that a reward reads."""
    cells = {ANSWER: prompt.answer}
    cells |= {f"column {name}": cell for name, cell in prompt.columns.items() if fold(name) in _SOLUTION_COLUMNS}
    cells |= {f"other {name}": cell for name, cell in prompt.columns.items() if name in read_columns}
    found: dict[Origin, str] = {}
    seen = set()
    for name, cell in cells.items():
        if (key := repr(read_answer(cell))) not in seen and fold(name.partition(" ")[2]) not in _TEST_COLUMNS:
            seen.add(key)
            found |= {(name, reading): text for reading, text in _readings(cell) if text.strip()}
    return found


def is_meant_as_answer(origin: Origin) -> bool:
    """Whether the data calls it an answer, so that a reward which rejects it is at odds with the data."""
    return not origin[0].startswith("other ")


def _readings(cell: Any, nested: bool = False) -> Iterator[tuple[str, str]]:
    value = read_answer(cell)
    if isinstance(value, str):
        yield "result", (None if _CODE.search(value) else marked_text(value)) or value
        yield "whole", value
    elif isinstance(value, Mapping) and not nested:
        for key, inner in value.items():
            yield from ((f"{key}, {reading}", text) for reading, text in _readings(inner, nested=True))
        yield "JSON", json.dumps(value, default=str, skipkeys=True)
    elif isinstance(value, list | tuple) and (entries := accepted_answers(value)):
        if not isinstance(entries[-1], Mapping):
            yield "first", str(entries[0])
            yield "JSON", json.dumps(entries, default=str, skipkeys=True)
            yield "joined", ", ".join(map(str, entries))
        elif entries[-1].get("role") == "assistant":
            yield "whole", str(entries[-1].get("content"))


def normal(text: str) -> str:
    """Equal for texts that give the same result."""
    return " ".join((marked_text(text) or text).casefold().split()).strip("$.")


def identity_of(prompt: Prompt) -> str:
    """The row's reference answer in a form to compare; empty if it has none."""
    return next((normal(str(each)) for each in accepted_answers(prompt.answer)), "")


def share_an_answer(one: Prompt, other: Prompt) -> bool:
    first, second = ({normal(str(each)) for each in accepted_answers(row.answer)} for row in (one, other))
    return not first.isdisjoint(second)


def is_specification(answer: Any) -> bool:
    """Whether a reference looks like tests or constraints, which describe a right answer and are not one."""
    if any(isinstance(each, Mapping) for each in accepted_answers(answer)):
        return True
    return bool(re.search(r"""\A\s*\[?\s*\{\s*["']|\bassert\b""", str(answer)))


def tests_of(prompt: Prompt, read_columns: Collection[str]) -> list[Any]:
    """The cells that hold the row's tests. Empty unless the task is to write code."""
    named = [cell for name, cell in prompt.columns.items() if fold(name) in _TEST_COLUMNS and name in read_columns]
    others = [prompt.answer, *(cell for name, cell in prompt.columns.items() if name in read_columns)]
    code = [cell for cell in others if any(_CODE.search(str(each)) for each in accepted_answers(cell))]
    return [cell for cell in named + code if read_answer(cell) is not None]


def question_of(prompt: Prompt) -> str:
    """The last thing that the user said."""
    if isinstance(content := as_text(prompt.content), str):
        return content
    return next((str(turn.get("content")) for turn in reversed(content) if turn.get("role") == "user"), "")


def all_text_of(prompt: Prompt) -> str:
    content = as_text(prompt.content)
    return content if isinstance(content, str) else "\n".join(str(turn.get("content")) for turn in content)
