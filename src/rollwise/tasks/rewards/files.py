"""Runs a user's file of reward functions, and keeps what such code prints out of the command's output."""

import contextlib
import contextvars
import hashlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rollwise.errors import InputError

_in_users_code = contextvars.ContextVar("in_users_code", default=False)
_being_run: set[Path] = set()


@dataclass(frozen=True)
class FileFunction:
    path: Path
    source: bytes  # as it was at start-up, so that an edit during the run cannot change the reward in some workers
    attribute: str

    def module(self, loaded: dict[Path, types.ModuleType]) -> types.ModuleType:
        """Functions from one file share its globals, through `loaded`."""
        if self.path in _being_run:
            raise InputError("it starts training when imported; put that under `if __name__ == '__main__':`")
        if self.path not in loaded:
            # Not the file's own name, which could be that of a library, such as math.py.
            module = types.ModuleType(f"rollwise_reward_{hashlib.sha256(bytes(self.path)).hexdigest()[:12]}")
            module.__file__ = str(self.path)
            sys.modules[module.__name__] = module
            if str(self.path.parent) not in sys.path:
                sys.path.append(str(self.path.parent))
            _being_run.add(self.path)
            try:
                exec(compile(self.source, self.path, "exec"), module.__dict__)
            finally:
                _being_run.remove(self.path)
            loaded[self.path] = module
        return loaded[self.path]


class _Stdout:
    def __init__(self, real: TextIO) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if _in_users_code.get() else self.real, name)


@contextlib.contextmanager
def prints_to_stderr() -> Iterator[None]:
    """For this thread alone: `redirect_stdout` would also divert the progress lines of the main thread."""
    stdout: Any = _Stdout(sys.stdout)
    sys.stdout = stdout
    token = _in_users_code.set(True)
    try:
        yield
    finally:
        _in_users_code.reset(token)
        if sys.stdout is stdout:
            sys.stdout = stdout.real
