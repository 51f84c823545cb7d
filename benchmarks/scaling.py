"""A step with ten times the groups, the length or the turns, beside what the arithmetic requires of each."""

from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.arithmetic import arithmetic_of
from benchmarks.measuring import GIB, write_json
from benchmarks.sides.starting import start_rollwise
from benchmarks.workloads import Workload, gsm8k_parser

# Each baseline, and its fields to scale. Turns start from 2, as a single turn does not go through the agent endpoint.
BASES = {Workload(groups=1, new_tokens=32): ("groups", "new_tokens"), Workload(1, 24, turns=2): ("turns",)}
FACTOR = 10
STEPS = 2  # the first is for warming up
HEADINGS = "groups x turns x tokens | TFLOP | sampling, s | learning, s | cache, GiB | activations, GiB | peak, GiB"


def measure(workload: Workload, gsm8k: Path) -> dict:
    # `full_length` disables EOS, which the chat template needs between turns.
    job = replace(workload.job(gsm8k, STEPS), full_length=workload.turns == 1)
    with start_rollwise(job) as rollwise:
        steps = [rollwise.turn() for _ in range(STEPS)]
    if job.full_length and any(
        length != job.new_tokens for group in steps[-1]["groups"] for length in group["lengths"]
    ):
        raise SystemExit("Some answers ended early, so the steps cannot be compared.")
    plan = rollwise.at_start["plan"]
    needs = [arithmetic_of(job.model, step, plan["dtype"]) for step in steps]
    tokens = max(need.tokens for need in needs)
    return asdict(workload) | {
        "flops": needs[-1].sample.flops + needs[-1].learn.flops,
        "sample_seconds": steps[-1]["sample"],
        "learn_seconds": steps[-1]["learn"],
        "cache_gib": tokens * needs[-1].cached_bytes / GIB,
        "activations_gib": min(tokens, plan["micro_batch_tokens"]) * needs[-1].activation_bytes / GIB,
        "peak_gib": steps[-1]["peak_bytes"] / GIB,
    }


def table_row(row: dict, base: dict) -> str:
    def times(name: str, unit: float = 1) -> str:
        return f"{row[name] / unit:.1f}" + (f" (x {row[name] / base[name]:.1f})" if row is not base else "")

    def more(name: str) -> str:
        return f"{row[name]:.2f}" + (f" ({row[name] - base[name]:+.2f})" if row is not base else "")

    cells = [f"{row['groups']} x {row['turns']} x {row['new_tokens']}", times("flops", 1e12), times("sample_seconds")]
    cells += [times("learn_seconds"), more("cache_gib"), more("activations_gib"), more("peak_gib")]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    arguments, rows = gsm8k_parser("scaling", __doc__).parse_args(), []
    print("TFLOP, the cache and one micro-batch's activations are what the arithmetic requires; the rest is measured.")
    print(f"\n| {HEADINGS} |\n{'|---' * (HEADINGS.count('|') + 1)}|")
    for base, names in BASES.items():
        first = len(rows)
        for workload in (base, *(replace(base, **{name: FACTOR * getattr(base, name)}) for name in names)):
            rows.append(measure(workload, arguments.gsm8k))
            print(table_row(rows[-1], rows[first]), flush=True)
            write_json(arguments.json, {"steps": rows})


if __name__ == "__main__":
    main()
