"""The trainers' runs to the quickstart's target, taking turns. Weights are scored between steps, off the clock."""

import io
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from dataclasses import asdict, replace
from pathlib import Path

import rollwise
from benchmarks.machine import measure_machine
from benchmarks.sides.job import Job
from benchmarks.turns import Program
from rollwise.config.loading import load
from rollwise.data.dataset import load_data

RECIPE = "quickstart"
GAIN = 0.4  # the target is this far above the starting score


def quickstart_job(steps: int) -> Job:
    config = load(RECIPE).config
    prompts = load_data(config.data, hold_out=True).train
    return Job(
        rows=[{"prompt": prompt.content, "answer": prompt.answer} for prompt in prompts],
        steps=steps,
        groups=config.batch.groups,
        group_size=config.sampling.group_size,
        new_tokens=config.sampling.max_new_tokens,
        model=config.model.name,
        lr=config.optimizer.lr,
        scored=True,
    )


def held_out_score(model: str, seed: int) -> float:
    with redirect_stderr(io.StringIO()):
        return rollwise.evaluate(model, config=RECIPE, overrides={"run.seed": seed})["eval/score"]


def run_to_target(starts: dict[str, Callable[[Job], Program]], job: Job) -> dict[str, dict]:
    """A side that has arrived drops out, and the other goes on."""
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    machine, first = asdict(measure_machine()), held_out_score(job.model, job.seed)
    runs = {side: {"reached": False, "seconds": 0.0, "step_seconds": [], "scores": [first]} for side in starts}
    with ExitStack() as stack:
        folders = {side: stack.enter_context(tempfile.TemporaryDirectory()) for side in starts}
        for part in (AutoConfig, AutoTokenizer, GenerationConfig):
            loaded = part.from_pretrained(job.model)
            for folder in folders.values():
                loaded.save_pretrained(folder)
        running = {side: stack.enter_context(starts[side](replace(job, weights_to=folders[side]))) for side in starts}
        for step in range(1, job.steps + 1):
            for side in [side for side in starts if not runs[side]["reached"]]:
                run = runs[side]
                run["step_seconds"].append(running[side].turn()["seconds"])
                updated = any(Path(folders[side]).glob("*.safetensors"))  # not while every group has been flat
                run["scores"].append(score := held_out_score(folders[side], job.seed) if updated else first)
                run |= {"reached": score >= first + GAIN, "seconds": sum(run["step_seconds"])}
                print(f"  {side}, step {step}: {score:.3f} from {first:.3f}, at {run['seconds']:.0f} s", flush=True)
    return {side: run | {"machine": machine, "took_turns": len(starts) > 1} for side, run in runs.items()}
