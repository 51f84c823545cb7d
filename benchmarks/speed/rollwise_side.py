"""rollwise's steps, through its ordinary training run."""

import tempfile

from benchmarks.speed.workloads import LR, MODEL, Turns, random_scores
from rollwise.api.inputs import job_from_python
from rollwise.api.training import run_training
from rollwise.loop.listener import Listener


class Reporter(Listener):
    def __init__(self, turns: Turns) -> None:
        super().__init__()
        self.turns = turns

    def begin(self, rows, steps) -> None:
        self.turns.report()

    def stepped(self, row) -> None:
        self.turns.report(
            tokens=row["tokens/generated"], seconds=row["time/step"], sample=row["time/sample"], learn=row["time/learn"]
        )


def main() -> None:
    turns = Turns()
    workload, listener = turns.workload, Reporter(turns)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.device": "cpu",
            "sampling": {"group_size": workload.group_size, "max_new_tokens": workload.new_tokens, "truncated": "keep"},
            "batch.groups": workload.groups,
            "optimizer.lr": LR,
            "run": {"dir": folder, "steps": turns.job["steps"], "checkpoint_every": 1000},
        }
        data = {"train": turns.job["rows"]}
        run_training(job_from_python(settings, MODEL, data, [random_scores], None, (), listener), listener)


if __name__ == "__main__":
    main()
