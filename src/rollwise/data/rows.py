"""The rows of one source, whatever its format, and the log of what was found while reading them."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from rollwise.errors import InputError
from rollwise.nesting import MAX_DEPTH, is_too_deep

MAX_ROW_BYTES = 8_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES // 10**6} MB; keep bulky data in a file that the row names"
TOO_DEEP = f"the row is nested too deeply; the limit is {MAX_DEPTH} levels"
ROWS_SHOWN = 5

Column = tuple[str, ...]  # a column's name, then any keys nested in it


class ReadLog:
    """Collects one source's notices and bad rows, and applies `data.bad_rows`. Messages call the source `label`."""

    def __init__(self, label: str, notices: list[str], drops_bad_rows: bool) -> None:
        self.label, self.notices, self._drops = label, notices, drops_bad_rows
        self.folder = Path.cwd()  # where the source's relative paths start
        self._bad_rows: dict[str, str] = {}

    def notice(self, lines: Sequence[int], message: str) -> None:
        """One notice for all of these lines, or none if there are none."""
        if lines:
            more = f" and {len(lines) - ROWS_SHOWN:,} more" if len(lines) > ROWS_SHOWN else ""
            shown = ", ".join(map(str, lines[:ROWS_SHOWN]))
            self.notices.append(f"{self.label}, line{'s' * (len(lines) > 1)} {shown}{more}: {message}.")

    def bad_row(self, place: str, problem: str) -> None:
        self._bad_rows.setdefault(place, f"{self.label}, {place}: {problem}.")
        if len(self._bad_rows) > ROWS_SHOWN and not self._drops:
            self.check(rows_left=0)

    def check(self, rows_left: int) -> str | None:
        """Raises InputError unless the source can be used. Returns a notice if rows were dropped."""
        count, shown = len(self._bad_rows), list(self._bad_rows.values())[:ROWS_SHOWN]
        listed = "\n".join(shown + ["More rows are bad; these are the first."] * (count > ROWS_SHOWN))
        if count and not self._drops:
            raise InputError(f"{listed}\nTo skip bad rows, set data.bad_rows=drop.")
        if not rows_left:
            raise InputError(f"{listed}\n{self.label} has no rows of data.".lstrip())
        return f"{self.label}: dropped {count:,} bad row{'s' * (count > 1)}.\n{listed}" if count else None


class Rows(ABC):
    log: ReadLog
    names: list[str]  # of the columns
    digest: str  # of the content
    too_large: Sequence[int] = ()  # rows that are stored, but are over the limit
    normalize: Callable[[Any], Any] | None = None  # applied to a cell before it is hashed, and never to a prompt

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, index: int) -> dict[str, Any]:
        """A copy of a row, with every column."""

    @abstractmethod
    def pages(self, columns: Sequence[Column]) -> Iterator[list[Any]]:
        """These columns, some rows at a time. Each column is a list or an Arrow array."""

    def place(self, index: int) -> str:
        """The row's position in its source, as in "line 900" or "row 7"."""
        return f"row {index + 1}"


class Records(Rows):
    """Rows held as Python objects, because a JSON column may mix types and an Arrow column may not."""

    def __init__(
        self,
        log: ReadLog,
        records: Iterable[Any],
        lines: Sequence[int] | None = None,
        normalize: Callable[[Any], Any] | None = None,
    ) -> None:
        self.log, self.normalize = log, normalize
        self._unit = "row" if lines is None else "line"
        self._records: list[Mapping[str, Any]] = []
        self._numbers: list[int] = []
        digest = hashlib.sha256()
        for index, item in enumerate(records):
            record = {"prompt": item} if isinstance(item, str) else item
            number = index + 1 if lines is None else lines[index]
            try:
                encoded = _encode(record)
            except (ValueError, RecursionError) as error:
                log.bad_row(f"{self._unit} {number}", TOO_DEEP if isinstance(error, RecursionError) else str(error))
                continue
            digest.update(_encode({normalize(k): normalize(v) for k, v in record.items()}) if normalize else encoded)
            self._records.append(record)
            self._numbers.append(number)
        self.names = list(dict.fromkeys(name for record in self._records for name in record))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._records)

    def row(self, index: int) -> dict[str, Any]:
        cells = {name: self._records[index].get(name) for name in self.names}
        return {name: deepcopy(cell) if isinstance(cell, list | dict) else cell for name, cell in cells.items()}

    def pages(self, columns: Sequence[Column]) -> Iterator[list[Any]]:
        yield [[pick(record, column) for record in self._records] for column in columns]

    def place(self, index: int) -> str:
        return f"{self._unit} {self._numbers[index]}"


def pick(value: Any, column: Column) -> Any:
    for key in column:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _encode(record: Any) -> bytes:
    """The bytes of a row that go into the digest. Raises ValueError if it is no row, or is over a limit."""
    if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
        raise ValueError('a row must be text, or have named columns, as {"prompt": "...", "answer": "..."} does')
    encoded = _ENCODER.encode(sorted(record.items())).encode(errors="surrogatepass")
    if len(encoded) > MAX_ROW_BYTES:
        raise ValueError(TOO_LARGE)
    if is_too_deep(list(record.values())):
        raise ValueError(TOO_DEEP)
    return encoded


def _jsonable(value: Any) -> Any:
    """A replacement for a value that JSON cannot hold, which is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, bytes) and MAX_ROW_BYTES // 4 < len(value) <= MAX_ROW_BYTES:  # its repr may be over the limit
        return hashlib.sha256(value).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", repr(value))


_ENCODER = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=_jsonable)
