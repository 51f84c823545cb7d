"""A step on a Qwen3.5 of about 100M random weights: the working tree against the release and TRL, taking turns."""

import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.against_release import RELEASE, unpack, using
from benchmarks.machine import measure_machine
from benchmarks.measuring import GIB, MODEL, write_json
from benchmarks.peer.choosing import fastest_peer
from benchmarks.peer.settings import add_peer_arguments
from benchmarks.random_models import SHAPES, save_random_model
from benchmarks.ratios import ratio_text, speedups, tokens_per_second, with_range
from benchmarks.sides.starting import start_rollwise, start_trl
from benchmarks.workloads import WORKLOADS, gsm8k_parser


def main() -> None:
    parser = gsm8k_parser("hybrid", __doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one of warm-up")
    parser.add_argument("--groups", type=int, default=WORKLOADS["short"].groups)
    parser.add_argument("--new-tokens", type=int, default=WORKLOADS["short"].new_tokens)
    add_peer_arguments(parser)
    arguments, steps = parser.parse_args(), {}
    workload = replace(WORKLOADS["short"], groups=arguments.groups, new_tokens=arguments.new_tokens)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = save_random_model(Path(scratch, "model"), SHAPES["qwen3.5-100m"], tokenizer=tokenizer)
        job = replace(workload.job(arguments.gsm8k, arguments.steps + 1), model=model)
        peer = arguments.trl or fastest_peer(job, workload.trl_micro_batch, measure_machine(), arguments.search_again)
        sides = {"rollwise": stack.enter_context(start_rollwise(job))}
        with using(unpack(RELEASE, Path(scratch, "release"))):
            sides[RELEASE] = stack.enter_context(start_rollwise(job))
        sides[f"TRL {peer.version}"] = stack.enter_context(start_trl(job, peer))
        for number in range(job.steps):
            for side, program in sides.items():
                steps.setdefault(side, []).append(step := program.turn())
                phases = f"sampling {step['sample']:.1f} s, learning {step['learn']:.1f} s"
                print(f"step {number + 1}, {side}: {tokens_per_second(step):.1f} tokens/s; {phases}", flush=True)

    figures = {}
    for side, own in steps.items():
        ratios, peak_gib = speedups(steps["rollwise"][1:], own[1:]), own[-1]["peak_bytes"] / GIB
        figures[side] = {"speedups": ratios, "peak_gib": peak_gib} | with_range("speedup", ratios)
        print(f"{side}: {ratio_text(figures[side], 'speedup')}, {peak_gib:.2f} GiB")
    print(f"The peer was {peer}")
    write_json(arguments.json, {"peer": str(peer), "trl_settings": asdict(peer), "sides": figures})


if __name__ == "__main__":
    main()
