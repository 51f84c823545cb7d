"""Resolves a source to a file, a folder, a hub name, a generated task or a Python object, and calls its reader."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from rollwise.config.schema import DataSettings
from rollwise.data import builtin_tasks, gym
from rollwise.data.arrow_files import dataset_rows, read_dataset, read_parquet
from rollwise.data.columns import COMPLETION_NAMES
from rollwise.data.rows import ReadLog, Records, Rows
from rollwise.data.text_files import read_csv, read_json, read_lines
from rollwise.errors import InputError

HUB_PREFIX = "hf:"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")


def read_rows(
    source: str,
    given: Mapping[str, Any],
    settings: DataSettings,
    log: ReadLog,
    *,
    for_eval: bool,
    supervised: bool = False,
) -> Rows:
    if settings.encoding and not (_path(source).suffix.lower() in _TEXT_SUFFIXES and source not in given):
        log.notices.append(f"data.encoding has no effect on {source}, which is not a CSV, TSV or JSON file.")
    if source in given:
        return _from_python(given[source], log)
    if source.startswith("<") and source.endswith(">"):
        raise InputError(
            f"The data {source} was passed from Python, so the settings do not hold it. "
            f"Pass it again from Python, or set data.{'eval' if for_eval else 'train'} to a file."
        )
    if source.startswith(builtin_tasks.PREFIX):
        return Records(log, builtin_tasks.generate(source.removeprefix(builtin_tasks.PREFIX)))
    if source.startswith(gym.PREFIX):
        return Records(log, gym.generate(source, for_eval))
    try:
        if _path(source).is_file():
            log.folder = _path(source).absolute().parent
            return _from_file(_path(source), settings, log, supervised)
        location, subset, split = _split_name(source)
        if location and _path(location).is_dir():
            log.folder = _path(location).absolute()
            location = str(log.folder)
        elif not source.startswith(HUB_PREFIX) and not _is_hub_name(location):
            raise InputError(_missing(source))
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.") from None
    return read_dataset(location, subset, split, log, for_eval=for_eval)


def short_names(source: str) -> list[str]:
    """Possible names for a source in the metrics, shortest first."""
    if source.startswith(builtin_tasks.PREFIX):
        return [source.removeprefix(builtin_tasks.PREFIX)]
    if source.startswith(gym.PREFIX):
        return [gym.task_name(source)]
    location, *rest = _split_name(source)
    path = Path(location.strip("<>"))
    name = (path.stem if _path(source).is_file() else path.name) or "data"
    return [name, "-".join(filter(None, [name, *rest] if any(rest) else [path.parent.name, name]))]


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown user


def _split_name(source: str) -> tuple[str, str, str]:
    if _path(source).exists():
        return source, "", ""
    location, subset, split = [*source.removeprefix(HUB_PREFIX).split(":", 2), "", ""][:3]
    return location, subset, split


def _is_hub_name(location: str) -> bool:
    """False for anything that could be a mistyped path, so that a typo is never sent to the network."""
    return (
        bool(_HUB_NAME.fullmatch(location)) and not _EXTENSION.search(location) and not Path(location).parent.exists()
    )


def _missing(source: str) -> str:
    path = _path(source)
    message = f"There is no file {source!r}" + ("." if path.is_absolute() else f" in {Path.cwd()}.")
    with suppress(OSError, ValueError):
        for near in difflib.get_close_matches(path.name, [other.name for other in path.parent.iterdir()], 1):
            return f"{message} Did you mean {str(path.with_name(near))!r}?"
    if source in builtin_tasks.TASKS:
        return f"{message} Did you mean {builtin_tasks.PREFIX}{source}?"
    generated = f"{builtin_tasks.PREFIX}NAME, {gym.PREFIX}NAME"
    return f"{message} A source is a file, a folder, {generated}, or {HUB_PREFIX}OWNER/NAME on the hub."


def _from_file(path: Path, settings: DataSettings, log: ReadLog, supervised: bool) -> Rows:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, log)
    if suffix not in _TEXT_SUFFIXES:
        raise InputError(f"{log.label} is in no known format. Save it as .jsonl, .json, .csv, .tsv or .parquet.")
    lines = read_lines(path, settings.encoding, log)
    if suffix not in (".csv", ".tsv"):
        return read_json(lines, suffix != ".json", log)
    named = [name for name in (settings.prompt_column, settings.answer_column) if name]
    named += re.findall(r"\{([^{}]+)\}", settings.prompt_template or "")
    completions = [*chain(*COMPLETION_NAMES), *filter(None, [settings.completion_column])] if supervised else []
    return read_csv(lines, "\t,;|" if suffix == ".tsv" else ",;\t|", named, log, completions)


def _from_python(data: Any, log: ReadLog) -> Rows:
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return Records(log, data)
    if any(kind.__name__ == "Dataset" and kind.__module__.startswith("datasets.") for kind in type(data).__mro__):
        return dataset_rows(data, log)
    hint = " Pass one split of it, as in data['train']." if type(data).__name__ == "DatasetDict" else ""
    raise InputError(
        f"{log.label} must be a list of dicts or of strings, or a datasets.Dataset, not {type(data).__name__}.{hint}"
    )
