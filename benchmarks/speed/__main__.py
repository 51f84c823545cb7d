"""rollwise and TRL side by side: each in its own process, taking turns step by step on the same prompts."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.speed.workloads import THREADS, WORKLOADS, Workload
from rollwise.config.loading import load
from rollwise.tasks.data.loading import load_data

MEASURED_STEPS = 3  # after one of warm-up


@contextmanager
def program(side: str, workload: Workload, rows: list[dict], **settings: object) -> Iterator[Callable[[], dict]]:
    """Gives a function that makes the program take one step."""
    command, environment = [sys.executable, "-m", f"benchmarks.speed.{side}_side"], {"OMP_NUM_THREADS": str(THREADS)}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | environment
        ) as process,
    ):

        def tell(message: object = None) -> dict:
            print(json.dumps(message), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                log.seek(0)
                sys.exit(f"{side} failed:\n{log.read()[-4000:]}")
            return json.loads(reply)

        tell({"workload": asdict(workload), "rows": rows, "steps": len(rows) // workload.groups, **settings})
        yield tell


def speed(step: dict) -> float:
    return step["tokens"] / step["seconds"]


def best_trl_settings(workload: Workload, gsm8k: Path) -> dict:
    def trial(work: Workload, **settings: object) -> float:
        with program("trl", work, work.rows(gsm8k, 1), **settings) as step:
            figures = step()
        print(f"  TRL with {settings} on {work.groups} x {work.new_tokens}: {speed(figures):.1f} tokens/s", flush=True)
        return speed(figures)

    bf16 = max((False, True), key=lambda bf16: trial(workload.cut_down(), bf16=bf16, micro_batch=4))
    return {
        "bf16": bf16,
        "micro_batch": max(workload.trl_micro_batches, key=lambda n: trial(workload, bf16=bf16, micro_batch=n)),
    }


def compare(workload: Workload, gsm8k: Path, trl_settings: dict) -> dict:
    rows = workload.rows(gsm8k, MEASURED_STEPS + 1)
    prompts = load_data(load({"data.train": "<rows>"}).config.data, hold_out=False, given={"<rows>": rows}).train
    in_our_order = [rows[prompts.at(serial, 0).row] for serial in range(len(rows))]
    with program("rollwise", workload, rows) as ours, program("trl", workload, in_our_order, **trl_settings) as theirs:
        turns = [{"rollwise": ours(), "trl": theirs()} for _ in range(MEASURED_STEPS + 1)][1:]
    result = {}
    for side in ("rollwise", "trl"):
        steps = [turn[side] for turn in turns]
        result[side] = figures = {
            "tokens_per_second": median(map(speed, steps)),
            "sample_seconds": median(step["sample"] for step in steps),
            "learn_seconds": median(step["learn"] for step in steps),
            "peak_gib": steps[-1]["peak_bytes"] / 2**30,
        }
        print(f"  {side:9}" + "  ".join(f"{name} {value:.1f}" for name, value in figures.items()))
    ours, theirs = result["rollwise"], result["trl"]
    speedup, memory = ours["tokens_per_second"] / theirs["tokens_per_second"], ours["peak_gib"] / theirs["peak_gib"]
    print(f"  {speedup:.2f} times as fast, in {memory:.2f} of the memory", flush=True)
    return result | {"speedup": speedup, "memory_ratio": memory, "trl_settings": trl_settings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="all by default")
    parser.add_argument("--gsm8k", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="as JSON Lines")
    parser.add_argument("--trl", type=json.loads, help='skips the search: \'{"bf16": false, "micro_batch": 4}\'')
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments = parser.parse_args()
    if not arguments.gsm8k.is_file():
        parser.error(f"{arguments.gsm8k} is missing. Give GSM8K's train.jsonl with --gsm8k.")
    results = {}
    for name in arguments.workload or WORKLOADS:
        print(name, flush=True)
        settings = arguments.trl or best_trl_settings(WORKLOADS[name], arguments.gsm8k)
        results[name] = compare(WORKLOADS[name], arguments.gsm8k, settings)
    if arguments.json:
        arguments.json.write_text(json.dumps({"workloads": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
