"""A short run's speed and peak memory, beside its plan's estimate. Call `measure` in a fresh process."""

import random
from dataclasses import dataclass, field

from benchmarks.measuring import GIB, peak_bytes, random_scores
from benchmarks.watching import watch

STEPS = 2  # only the second has the optimizer's state in memory throughout
TOLERANCE = 0.2


@dataclass(frozen=True)
class Case:
    prompt_tokens: int
    new_tokens: int
    groups: int
    settings: dict = field(default_factory=dict)

    def rows(self) -> list[dict]:
        """Prompts that share no prefix. Most tokenizers read a digit as a token."""
        numbers = random.Random(0)
        return [{"prompt": " ".join(numbers.choices("123456789", k=self.prompt_tokens))} for _ in range(64)]


def measure(model: str, case: Case, device: str, data=None) -> dict:
    settings = {
        "model": {"name": model, "device": device},
        "sampling": {"max_new_tokens": case.new_tokens, "truncated": "keep"},
        "batch": {"groups": case.groups},
        "reward": {"isolate": False, "audit": False},
        "run": {"checkpoint_every": 100},
    }
    rows = []
    plan = watch(settings, case.settings, STEPS, rows.append, data or case.rows(), random_scores)
    row, peak = rows[-1], peak_bytes()
    return {
        "tokens_per_second": case.groups * 8 * row["length/mean"] / row["time/step"],
        "answer_tokens": row["length/mean"],
        "sample_seconds": row["time/sample"],
        "learn_seconds": row["time/learn"],
        "mismatch_kl": row["mismatch/kl"],
        "update_norm": row.get("update_norm", 0),
        "peak_gib": peak / GIB,
        "estimate_gib": plan["peak_bytes"] / GIB,
        "estimate_error": plan["peak_bytes"] / peak - 1,
        "plan": plan,
    }


def describe(name: str, result: dict) -> str:
    return (
        f"{name}: {result['tokens_per_second']:,.0f} tokens/s; peak {result['peak_gib']:.2f} GiB, "
        f"estimated {result['estimate_gib']:.2f} ({result['estimate_error']:+.0%})"
    )
