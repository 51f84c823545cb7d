"""Locks a run folder and writes its records."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rollwise.config.schema import HEADER_KEY, Config
from rollwise.config.yaml_text import write_yaml
from rollwise.errors import InputError
from rollwise.records.files import PARTIAL, clear_leftovers, replacing, sync, writing
from rollwise.records.format import GroupRecord, Header, Row, RunPaths
from rollwise.records.reading import Run, numbered_steps, open_run

LOCK = ".rollwise-lock"
SAMPLER_WEIGHTS = "sampler-weights-"  # begins the names of the folders that vLLM servers load from
VLLM_LOG = "vllm.log"


@contextmanager
def claim(root: Path) -> Iterator[Run | None]:
    """Locks the folder against other processes, and yields the run that is in it already, if any."""
    try:
        _earlier_run(root)  # before the lock, which would leave a file in a folder that is not ours
        made = not root.exists()
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / LOCK, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {root}. Wait for it, or choose another run.dir.") from None
    except OSError as error:
        raise InputError(f"run.dir: cannot use {root}: {error.strerror}. Choose another folder.") from None
    try:
        if (folder := RunPaths(root).checkpoints).exists() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise InputError(f"run.dir: {folder} cannot be read and written. Change its permissions.")
        yield _earlier_run(root)
    finally:
        if made and not RunPaths(root).config.exists():  # a run that was refused leaves nothing behind
            with suppress(OSError):
                (root / LOCK).unlink()
                root.rmdir()
        lock.release()


def _earlier_run(root: Path) -> Run | None:
    before_config = (LOCK, f"{PARTIAL}config.yaml", SAMPLER_WEIGHTS, VLLM_LOG)  # what a failed start-up leaves
    if not root.exists() or all(path.name.startswith(before_config) for path in root.iterdir()):
        return None
    try:
        return open_run(root)
    except InputError as error:
        raise InputError(f"{error} Nothing in it was changed. To start a new run, choose another run.dir.") from None


class Recorder:
    def __init__(self, root: Path) -> None:
        self.paths = RunPaths(root)
        self.rows: list[Row] = []
        self.compared_from = 0
        self.earlier_best: list[int] = []

    def begin(self, config: Config, header: Header, step: int, rows: list[Row]) -> list[str]:
        """Takes the records back to the checkpoint at `step`. Returns the checkpoints that were left unfinished."""
        self.rows = rows
        self.compared_from, self.earlier_best = header["compared_from"], header.get("earlier_best", [])
        self.write_config(config, header)
        self._rewrite_metrics()
        with writing(self.paths.root):
            for later in numbered_steps(self.paths.rollouts, ".jsonl"):
                if later > step:
                    self.paths.rollouts_of(later).unlink()
            clear_leftovers(self.paths.root)
            clear_leftovers(self.paths.rollouts)
            return clear_leftovers(self.paths.checkpoints)

    def write_config(self, config: Config, header: Header) -> None:
        with replacing(self.paths.config) as path:
            path.write_text(write_yaml({HEADER_KEY: header} | config.model_dump(mode="json")), encoding="utf-8")

    def write_audit(self, audit: Mapping[str, Any]) -> None:
        with replacing(self.paths.audit, durable=False) as path:
            path.write_text(json.dumps(audit, indent=2) + "\n", encoding="utf-8")

    def add_groups(self, step: int, groups: Iterable[GroupRecord]) -> None:
        with replacing(self.paths.rollouts_of(step)) as path:
            path.write_text("".join(json.dumps(group, default=str) + "\n" for group in groups), encoding="utf-8")

    def add_row(self, row: Row) -> None:
        """More metrics for the last step, such as its evaluation, are merged into its row."""
        row = {name: value for name, value in row.items() if math.isfinite(value)}
        if self.rows and self.rows[-1]["step"] == row["step"]:
            self.rows[-1] |= row
            self._rewrite_metrics()
            return
        self.rows.append(row)
        if not self.paths.metrics.exists():  # it was deleted during the run
            self._rewrite_metrics()
            return
        with writing(self.paths.metrics), self.paths.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows that lead up to it."""
        if not self.paths.metrics.exists():
            self._rewrite_metrics()
        with writing(self.paths.metrics):
            sync(self.paths.metrics)

    def _rewrite_metrics(self) -> None:
        with replacing(self.paths.metrics) as path:
            path.write_text("".join(json.dumps(row) + "\n" for row in self.rows), encoding="utf-8")
