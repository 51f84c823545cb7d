"""rollwise and TRL side by side: each in its own process, taking turns step by step on the same prompts."""

from dataclasses import asdict, replace
from statistics import median

from benchmarks.arithmetic import arithmetic_of
from benchmarks.machine import Machine, measure_machine
from benchmarks.measuring import GIB, MODEL, write_json
from benchmarks.sides.job import Job
from benchmarks.sides.starting import best_trl_settings, start_rollwise, start_trl
from benchmarks.workloads import WORKLOADS, by_workload, gsm8k_parser

MEASURED_STEPS = 3  # after one of warm-up
LORA_STEPS = 2  # by then the optimizer's state, the gradients and the sampler's cache have all been in use together
PHASES = ("sample", "learn")


def figures_of(steps: list[dict], job: Job, machine: Machine) -> dict:
    needs = [arithmetic_of(job.model, step, machine.best_dtype) for step in steps]
    tokens = [sum(sum(group["lengths"]) for group in step["groups"]) for step in steps]
    figures = {
        "tokens_per_second": median(count / step["seconds"] for count, step in zip(tokens, steps, strict=True)),
        "peak_gib": steps[-1]["peak_bytes"] / GIB,
    }
    for phase in PHASES:
        timed = [(getattr(need, phase), step[phase]) for need, step in zip(needs, steps, strict=True)]
        figures |= {
            f"{phase}_seconds": median(seconds for _, seconds in timed),
            f"{phase}_matmul_share": median(work.flops / seconds for work, seconds in timed) / machine.flops,
            f"{phase}_memory_share": median(work.bytes / seconds for work, seconds in timed) / machine.bandwidth,
        }
    return figures


def compare(job: Job, trl_settings: dict, machine: Machine) -> dict:
    with start_rollwise(job) as rollwise, start_trl(job, trl_settings) as trl:
        our_steps, their_steps = zip(*[(rollwise.turn(), trl.turn()) for _ in range(job.steps)], strict=True)
    with start_rollwise(job, {"model.lora": True}) as lora:
        lora_peak = [lora.turn() for _ in range(LORA_STEPS)][-1]["peak_bytes"]
    ours, theirs = (figures_of(steps[1:], job, machine) for steps in (our_steps, their_steps))
    return {
        "speedup": ours["tokens_per_second"] / theirs["tokens_per_second"],
        "memory_ratio": ours["peak_gib"] / theirs["peak_gib"],
        "lora_peak_gib": lora_peak / GIB,
        "lora_memory_ratio": lora_peak / our_steps[LORA_STEPS - 1]["peak_bytes"],
        "mismatch_kl": max(step["mismatch_kl"] for step in our_steps),
        "rollwise": ours,
        "trl": theirs,
        "rollwise_plan": rollwise.at_start["plan"],
        "trl_settings": trl_settings,
    }


def show(result: dict) -> None:
    print(f"  {'':9}{'tokens/s':>9}" + "".join(f"{phase:>11} matmul memory" for phase in PHASES) + f"{'peak':>12}")
    for side in ("rollwise", "trl"):
        row = result[side]
        phases = "".join(
            f"{row[f'{phase}_seconds']:9.1f} s{row[f'{phase}_matmul_share']:7.0%}{row[f'{phase}_memory_share']:7.0%}"
            for phase in PHASES
        )
        print(f"  {side:9}{row['tokens_per_second']:9.1f}{phases}{row['peak_gib']:8.2f} GiB")
    print(
        f"  {result['speedup']:.2f} times as fast, in {result['memory_ratio']:.2f} of the memory\n"
        f"  With LoRA: {result['lora_peak_gib']:.2f} GiB, or {result['lora_memory_ratio']:.2f} of full training's\n"
        f"  rollwise ran in {result['rollwise_plan']['dtype']}, with mismatch/kl up to {result['mismatch_kl']:.1e}; "
        f"TRL with {result['trl_settings']}",
        flush=True,
    )


def main() -> None:
    parser = gsm8k_parser("speed", __doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="all by default")
    example = '{"short": {"bf16": false, "micro_batch": 2}}'
    parser.add_argument("--trl", type=by_workload, default={}, help=f"skips the search: '{example}'")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default=MODEL, help="a Llama")
    arguments = parser.parse_args()
    machine, results = measure_machine(arguments.device), {}
    print(f"{machine}\nPercentages are the FLOPs and the bytes that a phase requires, as shares of these limits.")
    for name in arguments.workload or WORKLOADS:
        print(name, flush=True)
        job = WORKLOADS[name].job(arguments.gsm8k, MEASURED_STEPS + 1)
        job = replace(job, model=arguments.model, device=arguments.device)
        # A GPU has room for the whole batch, and is quickest with it.
        sizes = (
            WORKLOADS[name].trl_micro_batches if job.device == "cpu" else (job.group_size, job.groups * job.group_size)
        )
        settings = arguments.trl.get(name) or best_trl_settings(job, sizes, machine)
        results[name] = compare(job, settings, machine)
        show(results[name])
        write_json(arguments.json, {"machine": asdict(machine), "workloads": results})


if __name__ == "__main__":
    main()
