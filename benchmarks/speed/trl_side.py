"""The steps of TRL's GRPOTrainer."""

import tempfile
import time

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed.workloads import LR, MODEL, Turns, random_scores


class Reporter(TrainerCallback):
    def __init__(self, turns: Turns) -> None:
        self.turns = turns

    def scores(self, completions, completion_ids, **_):
        self.sampled, self.tokens = time.perf_counter(), sum(map(len, completion_ids))
        return random_scores(completions)

    def on_train_begin(self, *_, **__):
        self.turns.report()

    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        now = time.perf_counter()
        self.turns.report(
            tokens=self.tokens, seconds=now - self.began, sample=self.sampled - self.began, learn=now - self.sampled
        )


def main() -> None:
    turns = Turns()
    job, workload, reporter = turns.job, turns.workload, Reporter(turns)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=job["bf16"],
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            per_device_train_batch_size=job["micro_batch"],
            gradient_accumulation_steps=workload.groups * workload.group_size // job["micro_batch"],
            num_generations=workload.group_size,
            max_completion_length=workload.new_tokens,
            temperature=1.0,
            beta=0.0,
            learning_rate=LR,
            max_steps=job["steps"],
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list(job["rows"])
        GRPOTrainer(MODEL, reward_funcs=reporter.scores, args=config, train_dataset=rows, callbacks=[reporter]).train()


if __name__ == "__main__":
    main()
