"""One step of TRL in a fresh process, which is ended as soon as it has lost."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from benchmarks.measuring import GIB
from benchmarks.peer.search import Timing
from benchmarks.turns import Program, ProgramError

SPARE_BYTES = GIB // 2  # with less, the kernel may end some other process
POLL_S = 0.1


def time_step(program: Program, limits: Timing) -> Timing:
    try:
        with program, ThreadPoolExecutor(1) as thread:
            began, step = time.perf_counter(), thread.submit(program.turn)
            while not wait([step], timeout=POLL_S).done:
                # It asks for its scores when it has sampled.
                if reason := _reason_to_stop(time.perf_counter() - began, program.questions > 0, limits):
                    program.process.kill()
                    return Timing(stopped=reason)
            report = step.result()
            return Timing(report["seconds"], report["sample"])
    except ProgramError as error:
        return Timing(stopped=f"failed: {str(error).strip().splitlines()[-1]}")


def _reason_to_stop(elapsed: float, has_sampled: bool, limits: Timing) -> str | None:
    if elapsed > limits.seconds:
        return f"abandoned after {elapsed:.1f} s"
    if elapsed > limits.sample and not has_sampled:
        return f"abandoned, still sampling after {elapsed:.1f} s"
    if psutil.virtual_memory().available < SPARE_BYTES:
        return "abandoned, as memory ran short"
    return None
