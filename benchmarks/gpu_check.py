"""Runs the CUDA tests, then trains models of real shapes with random weights. It needs no network.

Writes speed, and peak memory beside the plan's estimate, as JSON. Exits with 1 if anything fails.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.measuring import write_json
from benchmarks.planned_runs import TOLERANCE, Case, describe, measure
from benchmarks.random_models import SHAPES, save_random_model

ROOT = Path(__file__).resolve().parents[1]
BUDGET_S = 465  # with start-up, under 8 minutes
MAX_MISMATCH_KL = 0.002
LONG = {"prompt_tokens": 256, "new_tokens": 1024, "groups": 4}
RUNS = {
    "qwen3-1.7b": (SHAPES["qwen3-1.7b"], Case(**LONG)),
    "qwen3.5-2b": (SHAPES["qwen3.5-2b"], Case(**LONG)),
    "qwen3-8b-lora": (SHAPES["qwen3-8b"], Case(**LONG, settings={"model.lora": True})),
}


def check(device: str, tests: Sequence[str], runs: dict[str, tuple[dict, Case]], file: Path, budget_s: float) -> bool:
    """The file is rewritten after each part, so a part that hangs or crashes loses no other's figures."""
    began, report = time.monotonic(), {"device": device, "runs": {}}

    def left() -> float:
        return max(began + budget_s - time.monotonic(), 0)

    def record(name: str, part: dict) -> None:
        parts = [report["tests"], *report["runs"].values()]
        report["seconds"] = time.monotonic() - began
        report["ok"] = len(parts) > len(runs) and not any(each["faults"] for each in parts)
        write_json(file, report)
        print(*(f"{name}: FAILED: {fault}" for fault in part["faults"]), sep="\n", end="\n" * bool(part["faults"]))

    report["tests"] = run_tests(tests, left() / 2)
    print(f"tests: {report['tests']['passed']} passed", flush=True)
    record("tests", report["tests"])
    for name, (shape, case) in runs.items():
        result = report["runs"][name] = run_model(shape, case, device, left)
        if "peak_gib" in result:
            print(describe(name, result), flush=True)
        record(name, result)
    return report["ok"]


def run_tests(tests: Sequence[str], limit_s: float) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        try:
            command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={results}", *tests]
            code = subprocess.run(command, cwd=ROOT, timeout=limit_s).returncode
        except subprocess.TimeoutExpired:
            return {"passed": 0, "faults": [f"they took more than {limit_s:.0f} s"]}
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = [case.get("name") for case in cases if any(each.tag in ("failure", "error") for each in case)]
    passed = sum(not len(case) for case in cases)
    return {"passed": passed, "faults": failed or ([] if passed and not code else ["none ran"])}


def run_model(shape: dict, case: Case, device: str, left: Callable[[], float]) -> dict:
    """Building the model and training it each get a process, so that the peak is that of training alone."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = _within(left(), save_random_model, Path(folder), shape, device)
            result = _within(left(), measure, model, case, device)
        except multiprocessing.TimeoutError:
            return {"faults": ["the time ran out"]}
        except Exception as error:
            return {"faults": [f"{type(error).__name__}: {error}"]}
    return result | {"faults": faults_of(result, case)}


def faults_of(result: dict, case: Case) -> list[str]:
    faults = {
        f"the estimate is off by {result['estimate_error']:+.0%}": abs(result["estimate_error"]) > TOLERANCE,
        f"mismatch/kl is {result['mismatch_kl']:.2g}": not result["mismatch_kl"] < MAX_MISMATCH_KL,
        "the weights did not move": not result["update_norm"] > 0,
        f"answers had only {result['answer_tokens']:.0f} tokens": result["answer_tokens"] < case.new_tokens,
        "the model is not on the fast path": not result["plan"]["fast_path"],
    }
    return [fault for fault, applies in faults.items() if applies]


def _within(limit_s: float, function: Callable, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # leaving it kills the process
        return pool.apply_async(function, arguments).get(limit_s)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), help="the file for the figures")
    parser.add_argument("--run", choices=RUNS, action="append", help="all by default")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"

    from rollwise.errors import InputError
    from rollwise.models.devices import choose_device

    try:
        choose_device("cuda")
    except InputError as error:
        sys.exit(f"gpu-check needs a GPU. {error}")
    runs = {name: RUNS[name] for name in arguments.run or RUNS}
    ok = check("cuda", ["tests/test_cuda.py"], runs, arguments.json, BUDGET_S)
    print(f"{'Passed' if ok else 'FAILED'}. The figures are in {arguments.json}.")
    sys.exit(not ok)


if __name__ == "__main__":
    main()
