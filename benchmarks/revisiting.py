"""Samples saved by batch.revisit_flat, in runs of the fault lab's model that pass over their prompts many times."""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.lab import task
from benchmarks.lab.running import Lab
from benchmarks.lab.trials import FAST, Trial
from rollwise.records.reading import open_run

SEEDS = [0, 1, 2]
RATES = {"usual": {}, "fast": FAST}
SHARES = {"off": 1, "on": 0.1}
SETTINGS = {"run.steps": 60, "run.eval_every": 60, "eval.samples": 4, "batch.max_groups_tried": None}
DATA = {
    "ordinary": task.Data(prompts=200),
    "mostly-easy": task.Data((task.first_two, task.drilled, task.drilled, task.drilled), prompts=200),
    "mostly-hard": task.Data((task.first_two, task.reversal, task.reversal, task.reversal), prompts=200),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.revisiting", description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("out/lab"), help="runs found here are not trained again")
    lab = Lab(parser.parse_args().dir.resolve())
    trials = [
        Trial(f"revisit-{kind}-{pace}-{state}", SETTINGS | rate | {"batch.revisit_flat": share}, data=data)
        for pace, rate in RATES.items()
        for kind, data in DATA.items()
        for state, share in SHARES.items()
    ]
    lab.complete(trials, SEEDS, workers=1)
    for trial in trials:
        runs = [open_run(lab.folder(trial, seed)).metrics() for seed in SEEDS]
        sampled, trained = (
            fmean(sum(row[f"groups/{name}"] for row in rows[1:]) for rows in runs) for name in ("generated", "trained")
        )
        scores = ", ".join(f"{rows[0]['eval/score']:.2f} to {rows[-1]['eval/score']:.2f}" for rows in runs)
        print(f"{trial.name}: {sampled:.0f} groups sampled, {trained:.0f} trained on; held-out score {scores}")


if __name__ == "__main__":
    main()
