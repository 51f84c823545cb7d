"""The two workloads, made from GSM8K, and the arguments that choose them."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.sides.job import Job


@dataclass(frozen=True)
class Workload:
    groups: int
    new_tokens: int
    examples: int = 0  # worked ones before each question, different for each group
    trl_micro_batches: tuple[int, ...] = ()  # to try; larger ones need more memory than a small machine has
    group_size: int = 8

    def job(self, gsm8k: Path, steps: int) -> Job:
        problems = iter(map(json.loads, gsm8k.read_text().splitlines()))
        rows = []
        for _ in range(self.groups * steps):
            shown = [next(problems) for _ in range(self.examples)]
            text = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in shown)
            text += ("Question: " if shown else "") + next(problems)["question"]
            rows.append({"prompt": [{"role": "user", "content": text}]})
        return Job(rows, steps, self.groups, self.group_size, self.new_tokens)


WORKLOADS = {"short": Workload(4, 128, 0, (2, 4, 8, 16)), "long-prompt": Workload(2, 64, 4, (1, 2, 4))}


def gsm8k_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--gsm8k", type=_gsm8k, default="../shared/data/gsm8k/train.jsonl", help="as JSON Lines")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    return parser


def by_workload(text: str) -> dict[str, dict]:
    """A peer's settings as JSON, under the workloads' names or else for all of them."""
    settings = json.loads(text)
    if not isinstance(settings, dict):
        raise argparse.ArgumentTypeError("give a JSON object")
    return settings if settings.keys() <= WORKLOADS.keys() else dict.fromkeys(WORKLOADS, settings)


def _gsm8k(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name} is missing. Give GSM8K's train.jsonl.")
    return Path(name)
