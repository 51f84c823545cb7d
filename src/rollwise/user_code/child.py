"""A fresh Python process that answers requests, can be killed with all that it started, and dies with its parent.

No pool library does all three. multiprocessing and pebble either fork the trainer or import the user's main module
again, and pebble kills a late worker but not its subprocesses. loky has no time limit for a call, and fails every
pending call when one worker dies. None of them ends a busy worker when the parent is killed.
"""

import contextlib
import fcntl
import importlib
import json
import math
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

START_LIMIT_S = 300.0  # start-up may import large libraries from a slow disk
MAX_REPLY_BYTES = 64 * 2**20
WATCHER_THREAD = "rollwise-lifeline"
_POLL_S = 0.2
_EXIT_WAIT_S = 5.0  # even a killed process stays while it is stuck in the kernel, as on a lost network disk
BOOT = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import run; run(*sys.argv[2:])"

# A fork must not keep these open. It could take or send a reply, or keep a child alive after the parent's death.
_closed_in_forks: weakref.WeakSet[Connection] = weakref.WeakSet()
_lifeline: int | None = None  # in a child that is to die with its parent, the pipe that tells it when


def _close_connections() -> None:
    for connection in list(_closed_in_forks):
        with contextlib.suppress(OSError):
            connection.close()


os.register_at_fork(after_in_child=_close_connections)


class DiedError(Exception):
    """The process ended without a usable reply. The message says how."""


class Child:
    """Runs `serve(connection)` of the named module. A fork of its owner sees it as dead, and cannot kill it."""

    def __init__(self, module: str) -> None:
        self._owner, self._killed = os.getpid(), False
        self._connection, theirs = Pipe()
        watched, self._lifeline = Pipe(duplex=False)
        _closed_in_forks.update([self._connection, self._lifeline])
        with theirs, watched:
            ends = (theirs.fileno(), watched.fileno())
            path = json.dumps(list(map(str, sys.path)))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", BOOT, path, module, *map(str, ends)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what users' code prints must stay out of the command's own output
                env={"PYTHONHASHSEED": "0", **os.environ},  # so that sets have one order in every process
                pass_fds=ends,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def connection(self) -> Connection:
        """For messages that are not one request and its reply."""
        return self._connection

    @property
    def alive(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None

    def ask(self, request: bytes, limit_s: float) -> Any:
        """Sends a pickled request and returns the reply.

        On TimeoutError, DiedError or any other exception the process is killed, so no late reply can be read later.
        """
        try:
            with self._transfers_limited(limit_s):
                self._connection.send_bytes(request)
                self._wait_for_reply(limit_s)
                return pickle.loads(self._connection.recv_bytes(MAX_REPLY_BYTES))
        except TimeoutError:
            self.close()
            raise
        except (EOFError, OSError):
            too_large = not self._connection.readable  # how Connection marks a message over the limit
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            self.close()
            status = self._process.returncode or 0
            how = f"exit status {status}" if status >= 0 else f"signal {-status}"
            raise DiedError(f"killed for a reply of over {MAX_REPLY_BYTES >> 20} MiB" if too_large else how) from None
        except BaseException:
            self.close()
            raise

    def is_waiting(self) -> bool:
        """Whether its reply is still due while it and all its subprocesses sleep, as they do when waiting on HTTP."""
        try:
            running = any(process.status() != psutil.STATUS_SLEEPING for process in self._process_tree())
            return not running and not self._connection.poll()
        except (psutil.Error, OSError, ValueError):  # it was closed meanwhile
            return False

    def kill(self) -> None:
        """Safe from any thread."""
        if self._killed or os.getpid() != self._owner:  # once it is killed, its pid may go to another process
            return
        with contextlib.suppress(psutil.Error):
            for process in self._process_tree() if self.alive else []:  # also those that left the process group
                with contextlib.suppress(psutil.Error):
                    process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._killed = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._lifeline.close()

    @contextlib.contextmanager
    def _transfers_limited(self, limit_s: float) -> Iterator[None]:
        """A process that freezes partway through a large message would otherwise block its parent for ever."""
        timeval = struct.pack("ll", math.ceil(min(max(limit_s, 1), 2**31 - 1)), 0)
        with socket.socket(fileno=os.dup(self._connection.fileno())) as duplicate:
            duplicate.setblocking(True)  # whatever socket.setdefaulttimeout says
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                duplicate.setsockopt(socket.SOL_SOCKET, option, timeval)
        try:
            yield
        except BlockingIOError:
            raise TimeoutError from None

    def _wait_for_reply(self, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        # Polls, because a process that the child forked from C can hold the socket open after the child's death.
        while not self._connection.poll(min(_POLL_S, max(0.0, deadline - time.monotonic()))):
            if not self.alive:
                raise EOFError
            if time.monotonic() >= deadline:
                raise TimeoutError

    def _process_tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]


def run(module: str, requests: str, lifeline: str) -> None:
    """The child's main function."""
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would be inherited by the programs that a reward runs
    _die_with_parent(int(lifeline))
    os.set_inheritable(int(requests), False)
    del sys.argv[1:]
    connection = Connection(int(requests))
    _closed_in_forks.add(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        importlib.import_module(module).serve(connection)


def _die_with_parent(lifeline: int) -> None:
    """`lifeline` is a pipe that the parent holds open and never writes to, so any event on it is the parent's exit."""
    global _lifeline
    _lifeline = lifeline
    if sys.platform == "linux":
        # The kernel itself kills the process group, which works even while a stuck call holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        if _lifeline is not None:
            os.killpg(os.getpgrp(), signal.SIGKILL)

    # From 3.12, Python warns of a fork beside any thread. This one holds no lock, so it cannot deadlock a fork.
    warnings.filterwarnings("ignore", r"This process .*is multi-threaded", DeprecationWarning)
    threading.Thread(target=watch, name=WATCHER_THREAD, daemon=True).start()


def outlive_parent() -> None:
    """For a child that has to clean up after its parent's death. It must then exit once its connection closes."""
    global _lifeline
    if _lifeline is not None:
        fcntl.fcntl(_lifeline, fcntl.F_SETFL, 0)
        os.set_inheritable(_lifeline, False)
        _lifeline = None
