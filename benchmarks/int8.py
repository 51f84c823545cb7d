"""The 8-bit sampler: its speed beside float32's, taking turns batch by batch, and what the quickstart gains with it."""

import tempfile
from dataclasses import asdict

import rollwise
from benchmarks.arithmetic import encode
from benchmarks.machine import measure_machine
from benchmarks.measuring import in_fresh_process, write_json
from benchmarks.ratios import ratio_text, with_range
from benchmarks.sides.job import Job
from benchmarks.turns import Program
from benchmarks.workloads import SAMPLING_WORKLOADS, gsm8k_parser
from rollwise.records.reading import open_run

BATCHES = 5


def speedups(job: Job) -> list[float]:
    prompts = [encode(job.model, row["prompt"]) for row in job.rows]
    message = asdict(job) | {"batches": [prompts[at : at + job.groups] for at in range(0, len(prompts), job.groups)]}
    with (
        Program("benchmarks.sampling.rollwise_side", message | {"int8": True}) as int8,
        Program("benchmarks.sampling.rollwise_side", message | {"int8": False}) as float32,
    ):
        return [int8.turn()["tokens_per_second"] / float32.turn()["tokens_per_second"] for _ in range(job.steps)]


def quickstart(seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"sampling.quantization": "int8", "model.dtype": "float32", "run.seed": seed, "run.dir": folder}
        rollwise.train(config="quickstart", overrides=settings)
        rows = open_run(folder).metrics()
    scores = [row["eval/score"] for row in rows if "eval/score" in row]
    gaps = {name: max(row.get(f"mismatch/{name}", 0) for row in rows) for name in ("kl", "prob_gap")}
    return {"before": scores[0], "after": scores[-1], **gaps}


def main() -> None:
    parser = gsm8k_parser("int8", __doc__)
    parser.add_argument("--workload", choices=SAMPLING_WORKLOADS, nargs="*", default=list(SAMPLING_WORKLOADS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0], metavar="N", help="of the quickstart")
    arguments = parser.parse_args()
    print(machine := measure_machine())
    figures = {"machine": asdict(machine), "workloads": {}, "quickstart": {}}
    for name in arguments.workload:
        ratios = speedups(SAMPLING_WORKLOADS[name].job(arguments.gsm8k, BATCHES))
        figures["workloads"][name] = result = with_range("speedup", ratios)
        print(f"{name}: 8 bits sample {ratio_text(result, 'speedup')} times as fast as float32", flush=True)
    for seed in arguments.seeds:
        figures["quickstart"][seed] = result = in_fresh_process(quickstart, seed)
        print(
            f"quickstart, seed {seed}: {result['before']:.3f} to {result['after']:.3f}, with mismatch/kl up to "
            f"{result['kl']:.4f} and mismatch/prob_gap up to {result['prob_gap']:.4f}",
            flush=True,
        )
    write_json(arguments.json, figures)


if __name__ == "__main__":
    main()
