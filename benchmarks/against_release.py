"""Compares the working tree with a released commit on this machine: tokens and weights, and the time of a step.

Exits with 1 if a sampled answer differs, or a weight by more than 1e-6. Times are only reported.
"""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.measuring import MODEL, THREADS, write_json
from benchmarks.sides.job import Job
from benchmarks.turns import Program
from benchmarks.workloads import WORKLOADS, gsm8k_parser

SLICE_S = 0.25
ROOT = Path(__file__).resolve().parents[1]
RELEASE = "5e679d8"
TOLERANCE = 1e-6
TINY_TASK = ROOT / "tests/release/format-1"
PRESETS = ("grpo", "dapo", "dr_grpo", "rloo", "reinforce_pp", "gspo", "cispo")
PINNED = {"model.device": "cpu", "model.dtype": "float32"}
TINY = PINNED | {
    "reward.isolate": False,
    "sampling.group_size": 4,
    "sampling.max_new_tokens": 16,
    "batch.groups": 4,
    "optimizer.lr": 3e-3,
    "run.steps": 5,
}
TINY_RUNS = {preset: {"algorithm.preset": preset} for preset in PRESETS} | {
    "lora": {"algorithm.preset": "grpo", "model.lora": True},
    "top-p, 3 passes": {"sampling.top_p": 0.9, "batch.minibatches": 2, "batch.passes": 3},
}
TRAIN = """
import json, sys, rollwise
assert rollwise.__file__.startswith(sys.argv[1]), f"imported {rollwise.__file__}"
for recipe, settings in json.loads(sys.argv[2]):
    rollwise.train(config=recipe, overrides=settings)
"""

Runs = dict[str, tuple[str | None, dict]]  # by name: a recipe, and settings on top of it


def unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"Cannot read commit {commit}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@contextmanager
def using(tree: Path) -> Iterator[None]:
    """Processes started here import this tree's rollwise and benchmarks."""
    with chdir(tree), patch.dict(os.environ, PYTHONPATH=str(tree / "src")):
        yield


def tiny_runs(model: Path) -> Runs:
    """The stored tiny model has one layer, which would hide a mix-up of layers, so this one has two."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(TINY_TASK / "base", model)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=2)).save_pretrained(model)
    shutil.copy(TINY_TASK / "base/generation_config.json", model)  # it names the end tokens
    task = {
        "model.name": str(model),
        "data.train": str(TINY_TASK / "train.jsonl"),
        "reward.functions": f"{TINY_TASK / 'task.py'}:digits",
    }
    return {name: (None, TINY | task | settings) for name, settings in TINY_RUNS.items()}


def train_all(tree: Path, runs: Runs, parent: Path, threads: int) -> list[Path]:
    folders = [parent / str(number) for number in range(len(runs))]
    calls = [
        (recipe, settings | {"run.dir": str(folder)})
        for (recipe, settings), folder in zip(runs.values(), folders, strict=True)
    ]
    with using(tree), patch.dict(os.environ, OMP_NUM_THREADS=str(threads)):
        command = [sys.executable, "-c", TRAIN, str(tree / "src"), json.dumps(calls)]
        trained = subprocess.run(command, capture_output=True, text=True)
    if trained.returncode:
        sys.exit(f"Training failed in {tree}:\n{trained.stderr[-4000:]}")
    return folders


def read_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def answers_of(run: Path) -> list[tuple]:
    return [
        (group["step"], group["serial"], group["row"], episode["text"], episode["length"], episode["stop"])
        for file in sorted(run.glob("rollouts/step-*.jsonl"))
        for group in read_lines(file)
        for episode in group["episodes"]
    ]


def weights_of(run: Path) -> dict:
    from safetensors.torch import load_file

    files = [*run.glob("model/*.safetensors"), *run.glob("adapter/*.safetensors")]
    return {name: weight for file in files for name, weight in load_file(file).items()}


def plan_of(run: Path) -> dict:
    import yaml

    return yaml.safe_load((run / "config.yaml").read_text())["rollwise"]["plan"]


def show_plan_changes(release: dict, tree: dict) -> None:
    """Kernels are chosen by timing and sizes by free memory, so two runs of the same code can differ in them."""
    changes = [f"{key} {value} -> {tree.get(key)}" for key, value in release.items() if tree.get(key) != value]
    if changes:
        print(f"  The machine plans differ: {', '.join(changes)}")


def compare_runs(release: Path, tree: Path) -> dict:
    import torch

    answers, theirs, ours = answers_of(release), weights_of(release), weights_of(tree)
    if not any(row.get("update_norm") for row in read_lines(release / "metrics.jsonl")):
        sys.exit("A run of the release made no update, so comparing its weights would show nothing.")
    difference = float("inf")
    if ours.keys() == theirs.keys():
        difference = torch.stack([(ours[name] - theirs[name]).abs().max() for name in theirs]).max().item()
    same_tokens = answers == answers_of(tree)
    return {
        "answers": len(answers),
        "same_tokens": same_tokens,
        "weight_difference": difference,
        "ok": same_tokens and difference <= TOLERANCE,
    }


def compare_training(trees: dict[str, Path], runs: Runs, threads: int) -> dict[str, dict]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [train_all(tree, runs, Path(scratch, side), threads) for side, tree in trees.items()]
        for name, release, tree in zip(runs, *folders, strict=True):
            result = results[name] = compare_runs(release, tree)
            print(
                f"{name:16} {result['answers']:4} answers {'equal' if result['same_tokens'] else 'DIFFER'}, "
                f"largest weight difference {result['weight_difference']:.1e}  {'ok' if result['ok'] else 'FAILED'}",
                flush=True,
            )
            if not result["ok"]:
                show_plan_changes(plan_of(release), plan_of(tree))
    return results


def interleaved_step(programs: dict[str, Program]) -> dict[str, dict]:
    """One step of each side, run in alternating slices. A shared machine's speed drifts by 10% between whole steps."""
    seconds = dict.fromkeys(programs, 0.0)
    with ThreadPoolExecutor(len(programs)) as threads:
        try:
            for program in programs.values():
                program.process.send_signal(signal.SIGSTOP)
            steps = {side: threads.submit(program.turn) for side, program in programs.items()}
            while running := [side for side, step in steps.items() if not step.done()]:
                for side in running:
                    began = time.perf_counter()
                    programs[side].process.send_signal(signal.SIGCONT)
                    wait([steps[side]], timeout=SLICE_S)
                    programs[side].process.send_signal(signal.SIGSTOP)
                    seconds[side] += time.perf_counter() - began
        finally:
            for program in programs.values():
                program.process.send_signal(signal.SIGCONT)
    return {side: step.result() | {"seconds": seconds[side]} for side, step in steps.items()}


def compare_speed(trees: dict[str, Path], job: Job) -> dict:
    """Each tree runs its own benchmarks.sides.rollwise_side."""
    with ExitStack() as stack:
        programs = {}
        for side, tree in trees.items():
            with using(tree):
                programs[side] = stack.enter_context(Program("benchmarks.sides.rollwise_side", job.message()))
        show_plan_changes(*(program.at_start["plan"] for program in programs.values()))
        steps = []
        for number in range(job.steps):
            step = interleaved_step(programs)
            times = ", ".join(f"{side} {step[side]['seconds']:.2f} s" for side in trees)
            print(f"step {number + 1}: {times}{'' if number else ' (warm-up)'}", flush=True)
            steps.append(step)

    def seconds_per_token(report: dict) -> float:
        return report["seconds"] / sum(sum(group["lengths"]) for group in report["groups"])

    ratios = [seconds_per_token(step["tree"]) / seconds_per_token(step["release"]) for step in steps[1:]]
    same_work = all(step["tree"]["groups"] == step["release"]["groups"] for step in steps)
    print(
        f"The working tree takes {median(ratios):.3f} of the release's time per token "
        f"(median of {len(ratios)} steps; from {min(ratios):.3f} to {max(ratios):.3f}). "
        f"The answers' lengths {'are equal' if same_work else 'DIFFER'}."
    )
    return {"ratio": median(ratios), "ratios": ratios, "same_lengths": same_work}


def main() -> None:
    parser = gsm8k_parser("against_release", __doc__)
    parser.set_defaults(gsm8k=None)  # only --speed needs it
    parser.add_argument("commit", nargs="?", default=RELEASE)
    parser.add_argument("--tree", type=Path, default=ROOT, help="another checkout, in place of this one")
    parser.add_argument("--no-tiny", action="store_true", help="skip the tiny runs")
    parser.add_argument("--quickstart", action="store_true", help="also compare the quickstart's first 3 steps")
    parser.add_argument("--speed", action="store_true", help="also time steps of the short workload")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one of warm-up")
    parser.add_argument("--model", default=MODEL, help="for --quickstart and --speed")
    arguments = parser.parse_args()
    gsm8k = arguments.gsm8k or ROOT.parent / "shared/data/gsm8k/train.jsonl"
    if arguments.speed and not (gsm8k.is_file() and arguments.steps > 0):
        parser.error("--speed needs GSM8K's train.jsonl as --gsm8k, and --steps of 1 or more")
    model = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model

    runs, speed = {}, None
    with tempfile.TemporaryDirectory() as scratch:
        trees = {"release": unpack(arguments.commit, Path(scratch, "release")), "tree": arguments.tree.resolve()}
        if not arguments.no_tiny:
            runs |= compare_training(trees, tiny_runs(Path(scratch, "tiny")), threads=1)
        if arguments.quickstart:
            settings = PINNED | {"model.name": model, "run.steps": 3, "eval.max_prompts": 8}
            runs |= compare_training(trees, {"quickstart": ("quickstart", settings)}, THREADS)
        if arguments.speed:
            job = WORKLOADS["short"].job(gsm8k, arguments.steps + 1)
            speed = compare_speed(trees, replace(job, model=model, settings=PINNED))
    write_json(arguments.json, {"commit": arguments.commit, "runs": runs, "speed": speed})
    sys.exit(0 if all(result["ok"] for result in runs.values()) else 1)


if __name__ == "__main__":
    main()
