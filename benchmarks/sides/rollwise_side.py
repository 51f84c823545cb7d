"""rollwise's steps, through its ordinary training run."""

import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.measuring import random_scores
from benchmarks.sides.job import Job, save_weights
from benchmarks.turns import TurnTaker
from rollwise.records.reading import open_run
from rollwise.rollout import group_source
from rollwise.samplers.native.engine import NativeSampler
from rollwise.trainer.job import job_from_python
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.training import run_training

AGENT = f"{Path(__file__).with_name('agent.py')}:play"
PATIENCE_S = 3600  # a slow machine must not cut an episode off


class Reporter(ProgressLogger):
    def __init__(self, turns: TurnTaker, job: Job, folder: str) -> None:
        super().__init__()
        self.turns, self.job, self.folder = turns, job, folder
        self.weights = None  # as the sampler was last given them
        self.batch = None  # the last step's episodes, whose records do not say which tokens were sampled

    def begin(self, rows, steps) -> None:
        self.turns.report(plan=open_run(self.folder).header["plan"])

    def stepped(self, row) -> None:
        if self.job.weights_to and self.weights:
            save_weights(self.weights.tensors(), self.job.weights_to)
        groups = [
            {"prompt": group["prompt"], "lengths": [episode["length"] for episode in group["episodes"]]}
            for group in open_run(self.folder).groups(int(row["step"]))
        ]
        if self.job.turns > 1:
            for group, selection in zip(groups, self.batch.selections, strict=True):
                episodes = selection.group.episodes
                if any(episode.turn_count != self.job.turns or episode.other_branches for episode in episodes):
                    raise RuntimeError(f"an episode was not one chat of {self.job.turns} turns")
                group["sampled"] = [list(map(int, episode.sampled)) for episode in episodes]
        self.turns.report(
            groups=groups,
            seconds=row["time/step"],
            sample=row["time/sample"],
            learn=row["time/learn"],
            mismatch_kl=row.get("mismatch/kl"),
        )


def main() -> None:
    turns = TurnTaker()
    job, update, group_records = Job(**turns.job), NativeSampler.update, group_source.group_records

    def noting_weights(sampler, weights, version) -> None:
        reporter.weights = weights or reporter.weights
        update(sampler, weights, version)

    def noting_batch(batch, *others):
        reporter.batch = batch
        return group_records(batch, *others)

    if job.turns > 1:
        patch.object(group_source, "group_records", noting_batch).start()
    if job.full_length:
        patch("rollwise.models.loading.end_tokens", return_value=frozenset()).start()
    with tempfile.TemporaryDirectory() as folder, patch.object(NativeSampler, "update", noting_weights):
        settings = {
            "model.device": job.device,
            "sampling.group_size": job.group_size,
            "sampling.max_new_tokens": job.new_tokens,
            "sampling.truncated": "drop" if job.scored else "keep",
            "batch.groups": job.groups,
            "optimizer.lr": job.lr,
            "run": {"dir": folder, "steps": job.steps, "seed": job.seed, "checkpoint_every": job.steps + 1},
        }
        reporter, reward = Reporter(turns, job, folder), "math" if job.scored else random_scores
        rows = job.rows
        if job.lora_rank:
            settings["model.lora"] = {"rank": job.lora_rank, "alpha": 2 * job.lora_rank}
        if job.turns > 1:
            rows, reward = [row | {"max_tokens": job.new_tokens} for row in rows], None
            settings["environment"] = {"agent": AGENT, "max_turns": job.turns, "timeout_s": PATIENCE_S}
            settings["sampling.max_new_tokens"] = job.turns * job.new_tokens + 1  # only a call's own limit ends a turn
        training = job_from_python(settings, job.model, {"train": rows}, reward, job.settings, (), reporter)
        run_training(training, reporter)


if __name__ == "__main__":
    main()
