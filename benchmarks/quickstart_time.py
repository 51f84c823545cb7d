"""The whole of `rollwise train quickstart`, from start to exit, in the working tree and in a released commit."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks.against_release import RELEASE, ROOT, unpack, using
from benchmarks.machine import measure_machine
from benchmarks.measuring import THREADS, write_json
from benchmarks.ratios import ratio_text, with_range

WARM_UP = "run.steps=1", "eval.max_prompts=2", "batch.groups=1"
SLICE_S = 2  # long enough that refilling the CPU's caches costs nothing


def start(tree: Path, folder: Path, *settings: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "rollwise", "train", "quickstart", *settings, f"run.dir={folder}"]
    with using(tree), folder.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": str(THREADS)})
    signal_with_children(process, signal.SIGSTOP)
    return process


def signal_with_children(process: subprocess.Popen, number: int) -> None:
    """The reward's workers must not get on with their work in the other side's time."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        parent.send_signal(number)
        for child in parent.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)


def run_in_slices(processes: dict[str, subprocess.Popen]) -> dict[str, float]:
    """They take turns, so that a drift in the machine's speed slows both alike."""
    seconds = dict.fromkeys(processes, 0.0)
    try:
        while running := [side for side, process in processes.items() if process.poll() is None]:
            for side in running:
                began = time.perf_counter()
                signal_with_children(processes[side], signal.SIGCONT)
                with suppress(subprocess.TimeoutExpired):
                    processes[side].wait(SLICE_S)
                signal_with_children(processes[side], signal.SIGSTOP)
                seconds[side] += time.perf_counter() - began
    finally:
        for process in processes.values():
            signal_with_children(process, signal.SIGCONT)
            process.terminate()
    return seconds


def compare(trees: dict[str, Path], seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        processes = {side: start(tree, Path(scratch, side), f"run.seed={seed}") for side, tree in trees.items()}
        seconds = run_in_slices(processes)
        for side, process in processes.items():
            printed = Path(scratch, f"{side}.log").read_text()
            if process.returncode:
                sys.exit(f"The {side}'s run failed:\n{printed}")
            scores = [line for line in printed.splitlines() if line.startswith("Held-out score")]
            print(f"seed {seed}, {side}: {seconds[side]:.0f} s. {' '.join(scores)}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quickstart_time", description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments = parser.parse_args()
    print(machine := measure_machine())
    with tempfile.TemporaryDirectory() as scratch:
        trees = {"release": unpack(arguments.commit, Path(scratch)), "tree": ROOT}
        for side, tree in trees.items():  # a first run compiles the C kernels, which is not timed
            process = start(tree, Path(scratch, f"warm-up-{side}"), *WARM_UP)
            run_in_slices({side: process})
        runs = [compare(trees, seed) for seed in arguments.seeds]
    figures = with_range("ratio", [run["tree"] / run["release"] for run in runs])
    print(f"The working tree takes {ratio_text(figures, 'ratio')} of the release's time.")
    write_json(arguments.json, {"machine": asdict(machine), "commit": arguments.commit, "seconds": runs, **figures})


if __name__ == "__main__":
    main()
