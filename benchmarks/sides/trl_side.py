"""The steps of TRL's GRPOTrainer."""

import tempfile
import time

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from benchmarks.measuring import wait_for_gpu
from benchmarks.peer.settings import Peer
from benchmarks.sides.job import Job, save_weights
from benchmarks.sides.trl_config import grpo_config
from benchmarks.sides.trl_rollout import Rollout
from benchmarks.turns import TurnTaker


class Reporter(TrainerCallback):
    def __init__(self, turns: TurnTaker, job: Job, rollout: Rollout | None) -> None:
        self.turns, self.job, self.rollout = turns, job, rollout
        self.masks = None  # with several turns, which tokens of each episode were sampled

    def play(self, prompts, trainer) -> dict:
        episodes = self.rollout(prompts, trainer)
        self.masks = episodes["env_mask"]
        return episodes

    def scores(self, prompts, completions, completion_ids, answer=None, **_):
        self.sampled, size = time.perf_counter(), self.job.group_size
        lengths = list(map(sum, self.masks) if self.masks else map(len, completion_ids))
        if len(lengths) != self.job.groups * size or not all(lengths):  # continuous batching only logs its failures
            raise RuntimeError("TRL did not sample every answer")
        self.groups = [
            {"prompt": prompts[start], "lengths": lengths[start : start + size]}
            | ({"sampled": self.masks[start : start + size]} if self.masks else {})
            for start in range(0, len(prompts), size)
        ]
        questions, texts = ([chat[-1]["content"] for chat in chats] for chats in (prompts, completions))
        return self.turns.ask(questions=questions, texts=texts, answers=answer)

    def on_train_begin(self, *_, **__):
        self.turns.report()

    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, model, **__):
        wait_for_gpu()
        sample, learn = self.sampled - self.began, time.perf_counter() - self.sampled
        if self.job.weights_to:
            save_weights(model.named_parameters(), self.job.weights_to)
        self.turns.report(groups=self.groups, seconds=sample + learn, sample=sample, learn=learn)


def main() -> None:
    turns = TurnTaker()
    job = Job(**turns.job)
    peer = Peer(**job.settings)
    if trl.__version__ != peer.version:
        raise RuntimeError(f"imported TRL {trl.__version__}, and not {peer.version}")
    rollout = Rollout(job, keep_cache=peer.mode == "kept_cache") if job.turns > 1 else None
    reporter, rank = Reporter(turns, job, rollout), job.lora_rank
    adapter = rank and LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder:
        trl.GRPOTrainer(
            job.model,
            reporter.scores,
            args=grpo_config(job, peer, folder),
            train_dataset=Dataset.from_list(job.rows),
            callbacks=[reporter],
            peft_config=adapter or None,
            rollout_func=reporter.play if rollout else None,
        ).train()


if __name__ == "__main__":
    main()
