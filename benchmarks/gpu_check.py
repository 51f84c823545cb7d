"""Runs the CUDA tests, trains models of real shapes with random weights, and compares with TRL. It needs no network.

Writes speed, and peak memory beside the plan's estimate, as JSON. Exits with 1 if anything fails.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import gpu_comparison
from benchmarks.machine import measure_machine
from benchmarks.measuring import write_json
from benchmarks.peer.settings import Peer, peer_argument
from benchmarks.planned_runs import TOLERANCE, Case, describe, measure
from benchmarks.random_models import SHAPES, save_random_model

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "models", "trl")
BUDGET_S = 520  # for each part; with start-up, under 10 minutes
MAX_MISMATCH_KL = 0.002
LONG = {"prompt_tokens": 256, "new_tokens": 1024, "groups": 4}
RUNS = {
    "qwen3-1.7b": (SHAPES["qwen3-1.7b"], Case(**LONG)),
    "qwen3.5-2b": (SHAPES["qwen3.5-2b"], Case(**LONG)),
    "qwen3-8b-lora": (SHAPES["qwen3-8b"], Case(**LONG, settings={"model.lora": True})),
}


Part = Callable[[Callable[[], float]], Iterator[tuple[str, dict]]]  # from the seconds left, to named results


def check(parts: Sequence[Part], file: Path, budget_s: float) -> bool:
    """The file is rewritten after each result, so a part that hangs or crashes loses no other's figures."""
    began, results = time.monotonic(), {}

    def write(is_complete: bool) -> bool:
        ok = is_complete and not any(result["faults"] for result in results.values())
        write_json(file, {"ok": ok, "seconds": time.monotonic() - began, "results": results})
        return ok

    for part in parts:
        for name, result in part(partial(_seconds_until, time.monotonic() + budget_s)):
            results[name] = result
            write(is_complete=False)
    for name, result in results.items():
        for fault in result["faults"]:
            print(f"{name}: FAILED: {fault}")
    return write(is_complete=True)


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def tests_part(left: Callable[[], float]) -> Iterator[tuple[str, dict]]:
    result = run_tests(["tests/test_cuda.py"], left())
    print(f"tests: {result['passed']} passed", flush=True)
    yield "tests", result


def models_part(
    runs: dict[str, tuple[dict, Case]], device: str, left: Callable[[], float]
) -> Iterator[tuple[str, dict]]:
    for name, (shape, case) in runs.items():
        result = run_model(shape, case, device, left)
        if "peak_gib" in result:
            print(describe(name, result), flush=True)
        yield name, result


def trl_part(
    shape: dict, sizes: gpu_comparison.Sizes, peers: Sequence[Peer], device: str, left: Callable[[], float]
) -> Iterator[tuple[str, dict]]:
    try:
        peers, machine = peers or gpu_comparison.default_peers(), measure_machine(device)
        print(machine, flush=True)
        for result in gpu_comparison.compare(shape, sizes, peers, machine, device, left):
            yield "trl", result
        print(gpu_comparison.describe(result), flush=True)
    except Exception as error:  # TRL may not be installed
        yield "trl", {"faults": [f"{type(error).__name__}: {error}"]}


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
    parser.add_argument("--part", choices=PARTS, action="append", help="all by default; each ends within 10 minutes")
    parser.add_argument("--run", choices=RUNS, action="append", help="for the part `models`; all by default")
    example = '{"mode": "static_cache", "bf16": true, "micro_batch": 4}'
    parser.add_argument("--trl", type=peer_argument, action="append", default=[], help=f"a way to run TRL: '{example}'")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    # TRL would spread over every GPU that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    from rollwise.errors import InputError
    from rollwise.models.devices import choose_device

    try:
        choose_device("cuda", computes_here=False)  # this process must hold none of the GPU's memory
    except InputError as error:
        sys.exit(f"gpu-check needs a GPU. {error}")
    parts = {
        "tests": tests_part,
        "models": partial(models_part, {name: RUNS[name] for name in arguments.run or RUNS}, "cuda"),
        "trl": partial(trl_part, SHAPES["qwen3-1.7b"], gpu_comparison.Sizes(), arguments.trl, "cuda"),
    }
    ok = check([parts[name] for name in dict.fromkeys(arguments.part or PARTS)], arguments.json, BUDGET_S)
    print(f"{'Passed' if ok else 'FAILED'}. The figures are in {arguments.json}.")
    sys.exit(not ok)


if __name__ == "__main__":
    main()
