"""A step on a Qwen3.5 of about 100M random weights: the working tree against the release and TRL, taking turns."""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from benchmarks.against_release import RELEASE, unpack, using
from benchmarks.machine import measure_machine
from benchmarks.measuring import GIB, MODEL, write_json
from benchmarks.random_models import SHAPES, save_random_model
from benchmarks.sides.starting import best_trl_settings, start_rollwise, start_trl
from benchmarks.workloads import WORKLOADS, gsm8k_parser


def tokens_per_second(step: dict) -> float:
    return sum(sum(group["lengths"]) for group in step["groups"]) / step["seconds"]


def main() -> None:
    parser = gsm8k_parser("hybrid", __doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one of warm-up")
    parser.add_argument("--groups", type=int, default=WORKLOADS["short"].groups)
    parser.add_argument("--new-tokens", type=int, default=WORKLOADS["short"].new_tokens)
    parser.add_argument("--trl", type=json.loads, help='skips the search: \'{"bf16": false, "micro_batch": 2}\'')
    arguments, steps = parser.parse_args(), {}
    workload = replace(WORKLOADS["short"], groups=arguments.groups, new_tokens=arguments.new_tokens)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = save_random_model(Path(scratch, "model"), SHAPES["qwen3.5-100m"], tokenizer=tokenizer)
        job = replace(workload.job(arguments.gsm8k, arguments.steps + 1), model=model)
        settings = arguments.trl or best_trl_settings(job, (1, 2, 4, 8), measure_machine("cpu"))
        sides = {"rollwise": stack.enter_context(start_rollwise(job))}
        with using(unpack(RELEASE, Path(scratch, "release"))):
            sides[RELEASE] = stack.enter_context(start_rollwise(job))
        sides[f"TRL {version('trl')}"] = stack.enter_context(start_trl(job, settings))
        for number in range(job.steps):
            for side, program in sides.items():
                steps.setdefault(side, []).append(step := program.turn())
                phases = f"sampling {step['sample']:.1f} s, learning {step['learn']:.1f} s"
                print(f"step {number + 1}, {side}: {tokens_per_second(step):.1f} tokens/s; {phases}", flush=True)

    figures = {}
    for side, own in steps.items():
        pairs = zip(steps["rollwise"][1:], own[1:], strict=True)
        ratios = [tokens_per_second(ours) / tokens_per_second(theirs) for ours, theirs in pairs]
        figures[side] = {"speedups": ratios, "peak_gib": own[-1]["peak_bytes"] / GIB}
        print(
            f"{side}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), {figures[side]['peak_gib']:.2f} GiB"
        )
    write_json(arguments.json, {"trl_settings": settings, "sides": figures})


if __name__ == "__main__":
    main()
