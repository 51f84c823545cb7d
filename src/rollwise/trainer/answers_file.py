"""The file of `rollwise eval --out`: every answer of an evaluation, as JSON Lines, JSON or CSV."""

import csv
import json
import re
from collections.abc import Sequence
from typing import Any, TextIO

from rollwise.episodes import Grade, Group, Score
from rollwise.images import as_text
from rollwise.records.files import replacing
from rollwise.rewards.ranges import RewardRanges
from rollwise.rollout.group_records import grade_fields
from rollwise.rollout.transcripts import transcript
from rollwise.text import plain
from rollwise.trainer.answers_path import AnswersPath

Answer = dict[str, Any]

_COLUMNS = ("source", "row", "sample", "prompt", "answer", "text", "length", "stop", "score", "right", "error")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?[0-9]+(\.[0-9]+)?\s*")


class AnswersFile:
    """The file appears only when it is whole."""

    def __init__(self, path: AnswersPath) -> None:
        self._answers: list[tuple[Answer, Score | None]] = []
        self.path, self._suffix = path.resolved, path.suffix

    def add(self, groups: Sequence[Group]) -> None:
        for group in groups:
            prompt = group.prompt
            for sample, (episode, grade) in enumerate(zip(group.episodes, group.grades, strict=True), start=1):
                answer = {
                    "source": prompt.source,
                    "row": prompt.row + 1,
                    "sample": sample,
                    "prompt": as_text(prompt.content),
                    "answer": None if prompt.answer is None else str(prompt.answer),
                    "text": transcript(episode),
                    "length": episode.length,
                    "stop": episode.stop,
                    **grade_fields(grade),
                }
                self._answers.append((answer, grade.score if isinstance(grade, Grade) else None))

    def write(self, ranges: RewardRanges) -> int:
        """Returns how many answers there are. `ranges` has seen them all, so `right` agrees with pass@k."""
        answers = [
            answer | {"right": ranges.is_right(score.parts)} if score and score.parts else answer
            for answer, score in self._answers
        ]
        lines = (json.dumps(answer, default=str) for answer in answers)
        encoding = "utf-8-sig" if self._suffix == ".csv" else "utf-8"  # Excel needs the mark to read UTF-8
        with replacing(self.path) as partial, partial.open("w", encoding=encoding, newline="") as file:
            if self._suffix == ".csv":
                _write_csv(file, answers)
            elif self._suffix == ".json":
                file.write("[\n" + ",\n".join(lines) + "\n]\n")
            else:
                file.writelines(f"{line}\n" for line in lines)
        return len(answers)


def _write_csv(file: TextIO, answers: list[Answer]) -> None:
    """Each part and each extra has its own column, such as `parts/math`."""
    rows = []
    for answer in answers:
        row = {name: value for name, value in answer.items() if not isinstance(value, dict)}
        for field in (name for name in answer if name not in row):
            row |= {plain(f"{field}/{name}"): value for name, value in answer[field].items()}
        rows.append({name: _cell(value) for name, value in row.items()})
    writer = csv.DictWriter(file, list(dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)])))
    writer.writeheader()
    writer.writerows(rows)


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str):
        return value
    return plain(f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value)
