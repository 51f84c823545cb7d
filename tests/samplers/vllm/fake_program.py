"""A fake `vllm` program. It starts a worker as vLLM does, and passes requests on to the stand-in at FAKE_VLLM_URL."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# It ignores SIGTERM, leaves its parent's session, and makes files in /dev/shm in three ways.
WORKER = """
import multiprocessing, os, signal, time
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory, lock = SharedMemory(create=True, size=64), multiprocessing.get_context("spawn").Lock()
open(openmp := f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_0", "x").close()
print(os.getpid(), openmp, "/dev/shm/" + memory.name, "/dev/shm/sem." + lock._semlock.name[1:], flush=True)
time.sleep(120)
"""


class Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        status, content = 401, b""
        if self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}":
            stand_in = HTTPConnection(os.environ["FAKE_VLLM_URL"].removeprefix("http://"))
            stand_in.request(self.command, self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            reply = stand_in.getresponse()
            status, content = reply.status, reply.read()
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def main(arguments):
    worker = subprocess.Popen([sys.executable, "-S", "-c", WORKER], stdout=subprocess.PIPE, start_new_session=True)
    pid, *files = worker.stdout.readline().decode().split()
    record = {"arguments": arguments, "environment": dict(os.environ), "files": files}
    partial = Path(os.environ["FAKE_VLLM_RECORD"] + ".partial")
    partial.write_text(json.dumps(record | {"pids": [os.getpid(), int(pid), os.getppid()]}))
    partial.replace(os.environ["FAKE_VLLM_RECORD"])
    if failure := os.environ.get("FAKE_VLLM_FAILURE"):
        sys.exit(failure)
    if "FAKE_VLLM_URL" not in os.environ:
        time.sleep(120)
    ThreadingHTTPServer.request_queue_size = 1024
    address = arguments[arguments.index("--host") + 1], int(arguments[arguments.index("--port") + 1])
    ThreadingHTTPServer(address, Proxy).serve_forever()


if __name__ == "__main__":
    main(sys.argv[1:])
