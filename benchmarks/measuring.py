"""What every benchmark shares: the model, fresh processes and peak memory. It imports neither torch nor rollwise."""

import json
import multiprocessing
import random
import re
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = 2
MIB, GIB = 2**20, 2**30


def random_scores(completions, **_):
    return [random.random() for _ in completions]


def in_fresh_process(function: Callable, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _cuda():
    """torch.cuda, if this process uses a GPU."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def wait_for_gpu() -> None:
    if cuda := _cuda():
        cuda.synchronize()


def peak_bytes() -> int:
    """The most that this process has had resident, and what its helpers, such as reward workers, hold besides.

    With a GPU, the most that its tensors have taken there.
    """
    if (cuda := _cuda()) and cuda.max_memory_allocated():
        return cuda.max_memory_allocated()
    helpers = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            helpers += child.memory_full_info().uss
    status = Path("/proc/self/status")  # Linux's getrusage would count the peak of the parent process too
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024 + helpers
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) + helpers


def write_json(file: Path | None, figures: dict) -> None:
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(figures, indent=2) + "\n")
