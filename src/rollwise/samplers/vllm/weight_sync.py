"""Writes each version of the weights as files for the servers, and deletes old versions."""

import hashlib
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.records.files import replacing
from rollwise.records.writing import SAMPLER_WEIGHTS

LOCK = "rollwise.lock"
TAG_PREFIX, UNTRAINED = "rollwise", "untrained"


@dataclass(frozen=True)
class VersionTag:
    """A server's `weight_version` string. It also tells a later run which weights this run left there."""

    base: str  # UNTRAINED if the base weights are unchanged, as with LoRA; else a digest of the model's settings
    number: str
    folder: Path  # of the run's WeightStore

    def __str__(self) -> str:
        return f"{TAG_PREFIX} {self.base} {self.number} {self.folder}"

    @classmethod
    def parse(cls, text: str) -> "VersionTag | None":
        words = text.split(" ", 3)
        return cls(words[1], words[2], Path(words[3])) if len(words) == 4 and words[0] == TAG_PREFIX else None


@dataclass(frozen=True)
class WeightSnapshot:
    """One version of the weights. With neither folder, it is the model that the server was launched with."""

    tag: VersionTag
    model: Path | None = None
    adapter: Path | None = None

    @property
    def adapter_name(self) -> str | None:
        """Unique for each version, since vLLM keys adapters and their prefix cache by name."""
        return f"{self.tag.folder.name}-{self.tag.number}" if self.adapter else None


class WeightStore:
    """A folder of snapshots, which this process keeps locked."""

    def __init__(self, config: Config, shared_memory: Path | None = None) -> None:
        """With `shared_memory`, the folder is made there, and only this user may read it."""
        model, self._count = config.model, 0
        self.digest = hashlib.sha256(repr((model.name, model.revision, model.overrides)).encode()).hexdigest()[:12]
        self._has_adapter = model.lora is not None
        parent = shared_memory or _parent(config)
        self.folder = parent / f"{SAMPLER_WEIGHTS}{secrets.token_hex(4)}"
        self._lock = FileLock(self.folder / LOCK, timeout=0, thread_local=False)
        try:
            for left in parent.glob(f"{SAMPLER_WEIGHTS}*/{LOCK}"):
                if not is_in_use(left.parent):  # its run was killed
                    shutil.rmtree(left.parent, ignore_errors=True)
            self.folder.mkdir(0o700 if shared_memory else 0o777, parents=True)
            self._lock.acquire()
        except OSError as error:
            raise InputError(f"sampling.weights_dir: cannot use {parent}: {error.strerror}. Choose another.") from None

    def untrained(self, write: Callable[[Path], None] | None) -> WeightSnapshot:
        tag = VersionTag(UNTRAINED, "0", self.folder)
        return WeightSnapshot(tag, model=self._write(write) if write else None)

    def trained(self, write: Callable[[Path], None]) -> WeightSnapshot:
        self._count += 1
        if self._has_adapter:
            return WeightSnapshot(VersionTag(UNTRAINED, str(self._count), self.folder), adapter=self._write(write))
        return WeightSnapshot(VersionTag(self.digest, str(self._count), self.folder), model=self._write(write))

    def keep_only(self, snapshots: list[WeightSnapshot]) -> None:
        needed = {path for snapshot in snapshots for path in (snapshot.model, snapshot.adapter)}
        for path in self.folder.glob("[0-9]*"):
            if path not in needed:
                shutil.rmtree(path, ignore_errors=True)

    def close(self, delete: bool) -> None:
        self._lock.release()
        if delete:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, write: Callable[[Path], None]) -> Path:
        """Writes atomically: a missing or partial folder would break the server that loads it."""
        with replacing(path := self.folder / str(self._count), durable=False) as partial:
            write(partial)
        return path


def is_in_use(folder: Path) -> bool:
    try:
        if (folder / LOCK).is_file():
            with FileLock(folder / LOCK, timeout=0):
                pass
    except OSError as error:
        return isinstance(error, Timeout)
    return False


def _parent(config: Config) -> Path:
    if config.sampling.weights_dir is not None:
        return Path(config.sampling.weights_dir).expanduser().absolute()
    run = Path(config.run.dir).expanduser().absolute() if config.run.dir else None
    return run if run and run.is_dir() else Path(tempfile.gettempdir())
