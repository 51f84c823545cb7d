"""The workloads, made from GSM8K, and the arguments that choose them."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.sides.job import Job

# About 500 and 60 of SmolLM2's tokens.
SYSTEM_CHARACTERS, REPLY_CHARACTERS = 2000, 240


@dataclass(frozen=True)
class Workload:
    groups: int
    new_tokens: int
    examples: int = 0  # worked ones before each question, different for each group
    trl_micro_batch: int = 2  # where the search for TRL's best starts on a CPU
    group_size: int = 8
    lora_rank: int = 0
    turns: int = 1

    def job(self, gsm8k: Path, steps: int) -> Job:
        problems = iter(map(json.loads, gsm8k.read_text().splitlines()))
        rows, system = [], []
        if self.turns > 1:
            system = [{"role": "system", "content": _text(problems, SYSTEM_CHARACTERS)}]
        for _ in range(self.groups * steps):
            shown = [next(problems) for _ in range(self.examples)]
            text = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in shown)
            text += ("Question: " if shown else "") + next(problems)["question"]
            rows.append({"prompt": [*system, {"role": "user", "content": text}]})
            if self.turns > 1:
                rows[-1]["replies"] = [_text(problems, REPLY_CHARACTERS) for _ in range(self.turns)]
        return Job(
            rows, steps, self.groups, self.group_size, self.new_tokens, lora_rank=self.lora_rank, turns=self.turns
        )


def _text(problems: Iterator[dict], characters: int) -> str:
    text = ""
    while len(text) < characters:
        text += next(problems)["question"] + " "
    return text[:characters].strip()


# Those that differ in what a sampler is asked, in a single turn.
SAMPLING_WORKLOADS = {"short": Workload(4, 128), "long-prompt": Workload(2, 64, examples=4, trl_micro_batch=1)}
WORKLOADS = SAMPLING_WORKLOADS | {
    "lora": replace(SAMPLING_WORKLOADS["short"], lora_rank=16),
    "agent": Workload(2, 24, trl_micro_batch=1, turns=4),
}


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
