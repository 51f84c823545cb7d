"""Checks the path of `rollwise eval --out` before anything is sampled."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from rollwise.errors import InputError
from rollwise.records.files import PARTIAL

_SUFFIXES = (".jsonl", ".json", ".csv")
_OWN_START = re.compile(r'(\[\n)?\{"source": ".*", "row": \d+, "sample": 1, "prompt": |source,row,sample,prompt,')


class AnswersPath:
    """Refuses a bad path at once, with InputError."""

    def __init__(self, path: Path, data_sources: Iterable[str]) -> None:
        self.given = path
        self.suffix = path.suffix.lower()
        try:
            self.resolved = path.expanduser().resolve()  # so that a link is written through, and not replaced
            if problem := self._problem(data_sources):
                raise InputError(f"Cannot save the answers as {path}: {problem}")
            folder = next(folder for folder in self.resolved.parents if folder.exists())
            tempfile.NamedTemporaryFile(dir=folder, prefix=PARTIAL + self.resolved.name).close()
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot save the answers as {path}: {cause}. Choose another path.") from None

    def _problem(self, data_sources: Iterable[str]) -> str | None:
        if self.resolved.is_dir():
            return "it is a folder. Name a file, such as answers.jsonl."
        if self.suffix not in _SUFFIXES:
            return f"its name must end in one of {', '.join(_SUFFIXES)}."
        if not self.resolved.exists():
            return None
        if any(_is_source(self.resolved, source) for source in data_sources):
            return "the prompts are read from it. Choose another name."
        if not self.resolved.is_file() or not _holds_answers(self.resolved):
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
