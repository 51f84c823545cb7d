"""What both programs are asked to do, and how each reports to the driver."""

import json
import os
import random
import resource
import sys
from dataclasses import dataclass, replace
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = 2
LR = 1e-6


@dataclass(frozen=True)
class Workload:
    groups: int
    new_tokens: int
    examples: int  # worked ones before each question, different for each group
    trl_micro_batches: tuple[int, ...]  # to try; larger ones need more memory than a small machine has
    group_size: int = 8

    def rows(self, gsm8k: Path, steps: int) -> list[dict]:
        problems = iter(map(json.loads, gsm8k.read_text().splitlines()))
        rows = []
        for _ in range(self.groups * steps):
            shown = [next(problems) for _ in range(self.examples)]
            text = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in shown)
            text += ("Question: " if shown else "") + next(problems)["question"]
            rows.append({"prompt": [{"role": "user", "content": text}]})
        return rows

    def cut_down(self) -> "Workload":
        """Enough to tell two dtypes apart, one of which may be five times slower."""
        return replace(self, groups=1, new_tokens=8, examples=0)


WORKLOADS = {"short": Workload(4, 128, 0, (2, 4, 8, 16)), "long-prompt": Workload(2, 64, 4, (1, 2, 4))}


def random_scores(completions, **_):
    return [random.random() for _ in completions]


class Turns:
    """A program's side of the pipe: it takes its job, and then works only when the driver says so."""

    def __init__(self) -> None:
        self.reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # what libraries print must not pass as a report
        self.job = json.loads(sys.stdin.readline())
        self.workload = Workload(**self.job["workload"])

    def report(self, **figures: float) -> None:
        """Blocks until the next turn."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps(figures | {"peak_bytes": peak}), file=self.reports, flush=True)
        if not sys.stdin.readline():
            raise SystemExit
