"""Sampling alone: rollwise's sampler, transformers' generate and llama.cpp, taking turns batch by batch."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.arithmetic import encode
from benchmarks.machine import Machine, measure_machine
from benchmarks.measuring import in_fresh_process, write_json
from benchmarks.ratios import ratio_text, with_range
from benchmarks.sampling import llama_cpp
from benchmarks.sides.job import Job
from benchmarks.turns import Program
from benchmarks.workloads import SAMPLING_WORKLOADS, by_workload, gsm8k_parser

BATCHES = 3


class Contest:
    def __init__(self, job: Job, machine: Machine, llama: str | None, folder: Path) -> None:
        prompts = [encode(job.model, row["prompt"]) for row in job.rows]
        self.batches = [prompts[start : start + job.groups] for start in range(0, len(prompts), job.groups)]
        self.job, self.machine, self.llama, self.folder = job, machine, llama, folder

    def start(self, side: str, **options: object) -> Program:
        return Program(f"benchmarks.sampling.{side}_side", asdict(self.job) | {"batches": self.batches} | options)

    def llama_speed(self, flags: dict, batch: int = 0) -> float:
        if not (file := self.folder / f"{flags['weights']}.gguf").exists():
            in_fresh_process(llama_cpp.write_gguf, self.job.model, flags["weights"], file)
        shape = self.batches[batch], self.job.group_size, self.job.new_tokens
        return llama_cpp.tokens_per_second(self.llama, file, flags, *shape)

    def best_generate_settings(self) -> dict:
        def speed(settings: dict) -> float:
            with self.start("generate", settings=settings) as program:
                return program.turn()["tokens_per_second"]

        options = {"dtype": self.machine.dtypes, "by_group": [False, True], "cache": ["dynamic", "static"]}
        return best_settings("generate", options, speed)

    def best_llama_flags(self) -> dict:
        options = {
            "weights": ["f16", "bf16"] if self.machine.has_bf16 else ["f16"],
            "ubatch": [512, 16],  # a build with BLAS uses it from 32 rows up, widening the weights each time
            "flash_attention": ["on", "off"],
            "unified_cache": [False, True],
        }
        return best_settings("llama.cpp", options, self.llama_speed)

    def run(self, settings: dict, flags: dict | None) -> list[dict[str, float]]:
        programs = {"rollwise": self.start("rollwise"), "generate": self.start("generate", settings=settings)}
        if flags:
            programs["rollwise_full_length"] = self.start("rollwise", full_length=True)
        rounds = []
        with ExitStack() as running:
            for program in programs.values():
                running.enter_context(program)
            for batch in range(len(self.batches)):
                speeds = {name: program.turn()["tokens_per_second"] for name, program in programs.items()}
                rounds.append(speeds | ({"llama_cpp": self.llama_speed(flags, batch)} if flags else {}))
        return rounds


def best_settings(peer: str, options: dict[str, list], speed: Callable[[dict], float]) -> dict:
    """Starts from each setting's first option, and tries the others one at a time, keeping what helps."""
    best, top = {name: values[0] for name, values in options.items()}, 0.0
    for change in [{}, *({name: value} for name, values in options.items() for value in values[1:])]:
        measured = speed(settings := best | change)
        print(f"  {peer} with {settings}: {measured:.1f} tokens/s", flush=True)
        if measured > top:
            best, top = settings, measured
    return best


def compare(rounds: list[dict[str, float]]) -> dict:
    speeds = {name: median(each[name] for each in rounds) for name in rounds[0]}
    figures = {"tokens_per_second": speeds}
    for ours, peer in (("rollwise", "generate"), ("rollwise_full_length", "llama_cpp")):
        if peer in speeds:
            figures |= with_range(name := f"speedup_over_{peer}", [each[ours] / each[peer] for each in rounds])
            print(
                f"  {ours} {speeds[ours]:.1f} tokens/s, {peer} {speeds[peer]:.1f}: "
                f"{ratio_text(figures, name)} times as fast",
                flush=True,
            )
    return figures


def main() -> None:
    parser = gsm8k_parser("sampling", __doc__)
    parser.add_argument("--workload", choices=SAMPLING_WORKLOADS, action="append", help="all by default")
    parser.add_argument("--llama", help=f"where {llama_cpp.PROGRAM} is, if not on PATH")
    for name in ("--generate", "--llama-flags"):
        parser.add_argument(name, type=by_workload, default={}, help="skips a search: its result, as --json writes it")
    arguments = parser.parse_args()
    if not (llama := shutil.which(arguments.llama or llama_cpp.PROGRAM)):
        if arguments.llama or arguments.llama_flags:
            parser.error(f"{arguments.llama or llama_cpp.PROGRAM} is missing. Give the program's path with --llama.")
        print(f"{llama_cpp.PROGRAM} is not on PATH, so llama.cpp is left out. Give its path with --llama.")
    machine, results = measure_machine(), {}
    print(machine)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workload or SAMPLING_WORKLOADS:
            print(name, flush=True)
            contest = Contest(SAMPLING_WORKLOADS[name].job(arguments.gsm8k, BATCHES), machine, llama, Path(folder))
            settings = arguments.generate.get(name) or contest.best_generate_settings()
            flags = llama and (arguments.llama_flags.get(name) or contest.best_llama_flags())
            results[name] = compare(contest.run(settings, flags)) | {"generate": settings, "llama_flags": flags}
            write_json(arguments.json, {"machine": asdict(machine), "workloads": results})


if __name__ == "__main__":
    main()
