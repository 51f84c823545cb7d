"""The run's handle on the started server: whether it is alive, and why it is not."""

import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from rollwise.errors import RunError

SUPERVISOR = Path(__file__).with_name("supervisor.py")
STOP_TIMEOUT_S = 30
LOG_TAIL_BYTES = 2**18
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .+|\berror: .+|Value error, .+?(?= \[type=|$)")
_HARMLESS = re.compile(r"\b(?:DEBUG|INFO|WARNING) ")
_CONSEQUENCE = re.compile(r"EngineDeadError|initialization failed|CancelledError|: cancelled")


class ServerExitedError(RunError):
    """The started server has exited."""


class ServerProcess:
    def __init__(self, command: list[str], environment: dict[str, str], log: Path, folders: list[Path]) -> None:
        """Appends the server's output to `log`. `folders` are deleted when it is stopped."""
        self.log = log
        self._ending: str | None = None
        self._lock = threading.Lock()
        with log.open("ab", buffering=0) as output:
            output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
            self._log_start = output.tell()
            # Neither Ctrl-C nor `pkill -f rollwise` may reach it, hence its own session and its short name.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", SUPERVISOR.name],
                cwd=SUPERVISOR.parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        job = {"command": command, "environment": environment, "folders": list(map(str, folders))}
        assert self._supervisor.stdin is not None
        with suppress(BrokenPipeError), self._supervisor.stdin as pipe:
            pipe.write(json.dumps(job | {"parent": os.getpid(), "directory": str(Path.cwd())}).encode())

    def require_alive(self, wait_s: float = 0.0) -> None:
        """Raises if the server has exited, or does so within `wait_s`."""
        assert self._supervisor.stdout is not None
        with self._lock:
            poller = select.poll()
            poller.register(self._supervisor.stdout, select.POLLIN)
            if self._ending is None and poller.poll(wait_s * 1000):
                self._ending = self._describe(self._supervisor.stdout.readline())
        if self._ending is not None:
            raise ServerExitedError(self._ending)

    def stop(self) -> None:
        """Returns once the server's processes and files are gone."""
        self._supervisor.terminate()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver; the supervisor waits on
            self._supervisor.wait(STOP_TIMEOUT_S)
        if (self._supervisor.returncode or 0) < 0:  # it was killed before it could clean up
            with suppress(OSError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
        assert self._supervisor.stdout is not None
        self._supervisor.stdout.close()

    def last_error(self) -> str | None:
        """The log's last exception, leaving out those that only report that another process failed."""
        try:
            with self.log.open("rb") as file:
                file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
                lines = file.read().decode(errors="replace").splitlines()
        except OSError:
            return None
        matches = [match[0] for line in lines if not _HARMLESS.search(line) and (match := _EXCEPTION.search(line))]
        causes = [text for text in matches if not _CONSEQUENCE.search(text)] or matches
        return "".join(filter(str.isprintable, causes[-1][:600])).rstrip(". ") if causes else None

    def _describe(self, status: bytes) -> str:
        if not status:
            return "vLLM was stopped by another program."
        if int(status) == -signal.SIGKILL:
            return "vLLM was killed, as happens when main memory runs out."
        how = f"exited with status {int(status)}" if int(status) >= 0 else f"died of signal {-int(status)}"
        cause = self.last_error()
        if cause and "EngineDeadError" in cause:  # the engine logged no error of its own
            return "vLLM's engine crashed or was killed, as happens when main memory runs out."
        return f"vLLM {how}: {cause}." if cause else f"vLLM {how}."
