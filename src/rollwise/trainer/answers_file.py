"""The file of `rollwise eval --out`: every answer of an evaluation, as JSON Lines, JSON or CSV."""

import csv
import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from rollwise.episodes import Grade, Group, Score
from rollwise.errors import InputError
from rollwise.images import as_text
from rollwise.records.files import PARTIAL, replacing
from rollwise.rewards.ranges import RewardRanges
from rollwise.rollout.group_records import grade_fields
from rollwise.rollout.transcripts import transcript
from rollwise.text import plain

Answer = dict[str, Any]

_SUFFIXES = (".jsonl", ".json", ".csv")
_COLUMNS = ("source", "row", "sample", "prompt", "answer", "text", "length", "stop", "score", "right", "error")
_OWN_START = re.compile(r'(\[\n)?\{"source": ".*", "row": \d+, "sample": 1, "prompt": |source,row,sample,prompt,')
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?[0-9]+(\.[0-9]+)?\s*")


class AnswersFile:
    """Refuses a bad path at once, with InputError. The file appears only when it is whole."""

    def __init__(self, path: Path, data_sources: Iterable[str]) -> None:
        self._answers: list[tuple[Answer, Score | None]] = []
        self._suffix = path.suffix.lower()
        try:
            self.path = path.expanduser().resolve()  # so that a link is written through, and not replaced
            if problem := self._problem(data_sources):
                raise InputError(f"Cannot save the answers as {path}: {problem}")
            folder = next(folder for folder in self.path.parents if folder.exists())
            tempfile.NamedTemporaryFile(dir=folder, prefix=PARTIAL + self.path.name).close()
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot save the answers as {path}: {cause}. Choose another path.") from None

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

    def _problem(self, data_sources: Iterable[str]) -> str | None:
        if self.path.is_dir():
            return "it is a folder. Name a file, such as answers.jsonl."
        if self._suffix not in _SUFFIXES:
            return f"its name must end in one of {', '.join(_SUFFIXES)}."
        if not self.path.exists():
            return None
        if any(_is_source(self.path, source) for source in data_sources):
            return "the prompts are read from it. Choose another name."
        if not self.path.is_file() or not _holds_answers(self.path):
            return "it exists, and is not a file of answers from an earlier evaluation. Choose another name."
        return None


def _is_source(path: Path, source: str) -> bool:
    """Whether the source is this file, or a dataset's folder that holds it."""
    location = Path(source).expanduser()
    return location.exists() and any(map(location.samefile, (path, *path.parents)))


def _holds_answers(path: Path) -> bool:
    """Only such a file may be replaced, or an empty one. Any other may be an input of the model or a reward."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(8192)
    return not start or bool(_OWN_START.match(start))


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
