"""A script that runs the server, and removes its processes and files when the run ends, even by SIGKILL.

It reads its job as JSON from standard input. If the server exits by itself, it prints the exit status.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
POLL_S, SCAN_INTERVAL_S = 0.05, 1.0
SHM = Path("/dev/shm")


class SharedMemory:
    """The files that the server makes in /dev/shm. A killed process cannot delete its own."""

    def __init__(self) -> None:
        self._older, self._own = self._list(), set[tuple[str, int]]()

    def scan(self, processes: list[psutil.Process]) -> None:
        """Compares inodes, since a semaphore is mapped under a temporary name."""
        if not (new := self._list() - self._older - self._own):
            return
        for process in processes:
            registration = f"__KMP_REGISTERED_LIB_{process.pid}_"  # Intel's OpenMP does not keep it mapped
            self._own |= {(name, inode) for name, inode in new if name.startswith(registration)}
            with suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_bytes().splitlines()
                inodes = {int(line.split()[4]) for line in maps if os.fsencode(f" {SHM}/") in line}
                self._own |= {(name, inode) for name, inode in new if inode in inodes}

    def delete(self) -> None:
        for name, _ in self._own & self._list():
            with suppress(OSError):
                (SHM / name).unlink()

    @staticmethod
    def _list() -> set[tuple[str, int]]:
        return {(entry.name, entry.inode()) for entry in os.scandir(SHM)} if SHM.is_dir() else set()


def main() -> None:
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    job = json.load(sys.stdin)

    def run_has_ended() -> bool:
        return stopping.is_set() or os.getppid() != job["parent"]

    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # the server's orphans become this process's children
    shared_memory, next_scan = SharedMemory(), 0.0
    try:
        server = subprocess.Popen(
            job["command"],
            env=job["environment"],
            cwd=job["directory"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGTERM),  # in case this process is killed too
        )
        while server.poll() is None and not run_has_ended():
            if time.monotonic() > next_scan:
                shared_memory.scan(psutil.Process().children(recursive=True))
                next_scan = time.monotonic() + SCAN_INTERVAL_S
            time.sleep(POLL_S)
        if server.returncode is not None:
            _report(server.returncode)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        _report(1)
    finally:
        _kill_descendants(shared_memory)
        shared_memory.delete()
        while not run_has_ended():  # it may still be writing to the folders
            time.sleep(POLL_S)
        for folder in job["folders"]:
            shutil.rmtree(folder, ignore_errors=True)


def _report(status: int) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"%d\n" % status)


def _kill_descendants(shared_memory: SharedMemory) -> None:
    """The server has nothing to save, so it is not asked to shut down first."""
    while processes := psutil.Process().children(recursive=True):
        _send(processes, signal.SIGSTOP)  # so that none makes a file after the scan
        shared_memory.scan(processes)
        _send(processes, signal.SIGKILL)
        time.sleep(POLL_S)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    main()
