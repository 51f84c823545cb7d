"""rollwise and the fastest TRL side by side: each in its own process, taking turns step by step on the same prompts."""

from dataclasses import asdict, replace
from statistics import median

from benchmarks.arithmetic import arithmetic_of
from benchmarks.machine import Machine, measure_machine
from benchmarks.measuring import GIB, MODEL, write_json
from benchmarks.peer.choosing import fastest_peer
from benchmarks.peer.settings import Peer, add_peer_arguments, peer_argument
from benchmarks.ratios import ratio_text, speedups, tokens_per_second, with_range
from benchmarks.sides.job import Job
from benchmarks.sides.starting import start_rollwise, start_trl
from benchmarks.workloads import WORKLOADS, by_workload, gsm8k_parser

MEASURED_STEPS = 3  # after one of warm-up
LORA_STEPS = 2  # by then the optimizer's state, the gradients and the sampler's cache have all been in use together
PHASES = ("sample", "learn")


def figures_of(steps: list[dict], job: Job, machine: Machine) -> dict:
    needs = [arithmetic_of(job.model, step, machine.best_dtype, job.lora_rank) for step in steps]
    figures = {
        "tokens_per_second": median(map(tokens_per_second, steps)),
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


def compare(job: Job, peer: Peer, machine: Machine) -> dict:
    with start_rollwise(job) as rollwise, start_trl(job, peer) as trl:
        our_steps, their_steps = zip(*[(rollwise.turn(), trl.turn()) for _ in range(job.steps)], strict=True)
    # The same job with an adapter, or without one if it has one.
    with start_rollwise(replace(job, lora_rank=0 if job.lora_rank else WORKLOADS["lora"].lora_rank)) as other:
        peaks = our_steps[LORA_STEPS - 1]["peak_bytes"], [other.turn() for _ in range(LORA_STEPS)][-1]["peak_bytes"]
    lora_peak, full_peak = peaks if job.lora_rank else reversed(peaks)
    # A limit that was measured while the machine was slow would flatter both sides.
    machine = max(machine, measure_machine(job.device), key=lambda each: each.flops)
    timed = our_steps[1:], their_steps[1:]
    memory_ratios = [ours["peak_bytes"] / theirs["peak_bytes"] for ours, theirs in zip(*timed, strict=True)]
    ours, theirs = (figures_of(steps, job, machine) for steps in timed)
    return {
        "peer": str(peer),
        "machine": asdict(machine),
        "speedups": speedups(*timed),
        **with_range("speedup", speedups(*timed)),
        **with_range("sample_speedup", speedups(*timed, "sample")),
        **with_range("learn_speedup", speedups(*timed, "learn")),
        **with_range("memory_ratio", memory_ratios),
        "memory_ratio": memory_ratios[-1],  # of the whole run's peaks
        "lora_peak_gib": lora_peak / GIB,
        "lora_memory_ratio": lora_peak / full_peak,
        "mismatch_kl": max(step["mismatch_kl"] for step in our_steps),
        "rollwise": ours,
        "trl": theirs,
        "rollwise_plan": rollwise.at_start["plan"],
        "trl_settings": asdict(peer),
    }


def show(result: dict) -> None:
    print(f"  {Machine(**result['machine'])}")
    print(f"  {'':9}{'tokens/s':>9}" + "".join(f"{phase:>11} matmul memory" for phase in PHASES) + f"{'peak':>12}")
    for side in ("rollwise", "trl"):
        row = result[side]
        phases = "".join(
            f"{row[f'{phase}_seconds']:9.1f} s{row[f'{phase}_matmul_share']:7.0%}{row[f'{phase}_memory_share']:7.0%}"
            for phase in PHASES
        )
        print(f"  {side:9}{row['tokens_per_second']:9.1f}{phases}{row['peak_gib']:8.2f} GiB")
    print(
        f"  Against {result['peer']}, over {len(result['speedups'])} pairs of steps:\n"
        f"  {ratio_text(result, 'speedup')} times as fast, in {ratio_text(result, 'memory_ratio')} of the memory\n"
        f"  Sampling {ratio_text(result, 'sample_speedup')}, learning {ratio_text(result, 'learn_speedup')}\n"
        f"  With LoRA: {result['lora_peak_gib']:.2f} GiB, or {result['lora_memory_ratio']:.2f} of full training's\n"
        f"  rollwise ran in {result['rollwise_plan']['dtype']}, with mismatch/kl up to {result['mismatch_kl']:.1e}",
        flush=True,
    )


def peers_by_workload(text: str) -> dict[str, Peer]:
    return {name: peer_argument(settings) for name, settings in by_workload(text).items()}


def main() -> None:
    parser = gsm8k_parser("speed", __doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="all by default")
    add_peer_arguments(parser, peers_by_workload, ", or such objects under the workloads' names")
    parser.add_argument("--steps", type=int, default=MEASURED_STEPS, help="timed pairs of steps, after one of warm-up")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default=MODEL, help="a Llama")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1.")
    machine, results = measure_machine(arguments.device), {}
    print("Percentages are the FLOPs and the bytes that a phase requires, as shares of the machine's limits.")
    for name in arguments.workload or WORKLOADS:
        print(name, flush=True)
        job = WORKLOADS[name].job(arguments.gsm8k, arguments.steps + 1)
        job = replace(job, model=arguments.model, device=arguments.device)
        peer = (arguments.trl or {}).get(name)
        peer = peer or fastest_peer(job, WORKLOADS[name].trl_micro_batch, machine, arguments.search_again)
        results[name] = compare(job, peer, machine)
        show(results[name])
        write_json(arguments.json, {"machine": asdict(machine), "workloads": results})


if __name__ == "__main__":
    main()
