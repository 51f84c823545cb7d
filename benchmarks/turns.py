"""Programs in processes of their own, each of which works only when it is given a turn. So no two work at once."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measuring import THREADS, peak_bytes


class ProgramError(SystemExit):
    """Ends the benchmark with the program's last output, unless it is caught."""


class Program:
    """The driver's end of the pipe. `answer` serves the questions that the program asks during a turn.

    The program imports from `packages` first.
    """

    def __init__(self, module: str, job: dict, answer: Callable | None = None, packages: Path | None = None) -> None:
        self.module, self.job, self.answer, self.packages = module, job, answer, packages
        self.questions = 0  # asked so far

    def __enter__(self) -> "Program":
        command = [sys.executable, "-m", self.module]
        environment = os.environ | {"OMP_NUM_THREADS": str(THREADS), "HF_HUB_DISABLE_TELEMETRY": "1"}
        if self.packages:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.packages), os.getenv("PYTHONPATH")]))
        with ExitStack() as stack:
            self.log = stack.enter_context(tempfile.TemporaryFile("w+"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            self.process = stack.enter_context(subprocess.Popen(command, text=True, env=environment, **pipes))
            self.at_start = self._tell(self.job)
            self.closers = stack.pop_all()
        return self

    def __exit__(self, *_) -> None:
        self.closers.close()

    def turn(self) -> dict:
        reply = self._tell(None)
        while "question" in reply:
            self.questions += 1
            reply = self._tell(self.answer(**reply["question"]))
        return reply

    def _tell(self, message: object) -> dict:
        print(json.dumps(message), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            self.log.seek(0)
            raise ProgramError(f"{self.module} failed:\n{self.log.read()[-4000:]}")
        return json.loads(reply)


class TurnTaker:
    """The program's end. It reports once when it is ready, and then at the end of each turn."""

    def __init__(self) -> None:
        self.reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # what libraries print must not pass as a report
        self.job = json.loads(sys.stdin.readline())

    def ask(self, **question: object):
        return self._tell({"question": question})

    def report(self, **figures: object) -> None:
        """Blocks until the next turn."""
        self._tell(figures | {"peak_bytes": peak_bytes()})

    def _tell(self, message: dict):
        print(json.dumps(message), file=self.reports, flush=True)
        if not (reply := sys.stdin.readline()):
            raise SystemExit
        return json.loads(reply)
