"""rollwise against TRL on a model with random weights, phase by phase.

Sides that took turns would hold the GPU's memory while they wait. So each takes all its steps in a process of its own,
which has ended before the next begins.
"""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from threading import Timer

from benchmarks.machine import Machine
from benchmarks.measuring import in_fresh_process
from benchmarks.peer.settings import Peer
from benchmarks.random_models import save_random_chat_model
from benchmarks.ratios import ratio_text, speedups, tokens_per_second, with_range
from benchmarks.sides.job import Job
from benchmarks.sides.starting import start_rollwise, start_trl
from benchmarks.speed.__main__ import PHASES, figures_of
from benchmarks.turns import Program, ProgramError

MATMUL_SHARE_AIM = 0.35  # for learning
MIN_LIMIT_S = 0.5  # by then a process has started, and so can be ended


@dataclass(frozen=True)
class Sizes:
    prompt_tokens: int = 256
    new_tokens: int = 1000
    groups: int = 4
    group_size: int = 8
    steps: int = 2  # timed, after one of warm-up

    def job(self, model: str, device: str) -> Job:
        """It has a step to spare, since a run saves its model after the last."""
        steps, digits = self.steps + 2, random.Random(0)
        prompts = [" ".join(digits.choices("123456789", k=self.prompt_tokens)) for _ in range(steps * self.groups)]
        rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts]
        return Job(rows, steps, self.groups, self.group_size, self.new_tokens, model, device)


def default_peers() -> list[Peer]:
    """TRL in rollwise's precision, and with bfloat16 weights and continuous batching. A search would take too long."""
    return [Peer(bf16=True, micro_batch=4), Peer(mode="continuous_batching", weights="bfloat16", micro_batch=8)]


def compare(
    shape: dict, sizes: Sizes, peers: Sequence[Peer], machine: Machine, device: str, left: Callable[[], float]
) -> Iterator[dict]:
    """Gives the figures so far after each side. `left` gives the seconds that remain."""
    with tempfile.TemporaryDirectory() as folder:
        job = sizes.job(in_fresh_process(save_random_chat_model, Path(folder), shape, device), device)
        programs = {"rollwise": start_rollwise(job)} | {str(peer): start_trl(job, peer) for peer in peers}
        steps, sides = {}, {}
        for name, program in programs.items():
            try:
                steps[name] = take_steps(program, sizes.steps + 1, left())[1:]
                sides[name] = figures_of(steps[name], job, machine)
            except ProgramError as error:
                sides[name] = {"failed": str(error)}
            yield {"machine": asdict(machine), "sizes": asdict(sizes), "sides": dict(sides)} | verdict(steps, sides)


def take_steps(program: Program, count: int, limit_s: float) -> list[dict]:
    """The program's process has ended when this returns."""
    if limit_s < MIN_LIMIT_S:
        raise ProgramError("the time ran out")
    deadline, timer = time.monotonic() + limit_s, Timer(limit_s, lambda: program.process.kill())
    timer.start()
    try:
        with program:
            return [program.turn() for _ in range(count)]
    except (ProgramError, BrokenPipeError) as error:
        raise ProgramError("the time ran out" if time.monotonic() >= deadline else str(error)) from None
    finally:
        timer.cancel()


def verdict(steps: dict[str, list[dict]], sides: dict[str, dict]) -> dict:
    """Each phase is compared with whichever TRL was quickest at it. A missed aim is not a fault."""
    peers = [name for name in steps if name != "rollwise"]
    if "rollwise" not in steps or not peers:
        return {"faults": [f"{'no TRL' if 'rollwise' in steps else 'rollwise never'} finished its steps"]}
    result, aims = {}, {}
    for phase in PHASES:
        rates = {name: median(tokens_per_second(step, phase) for step in steps[name]) for name in peers}
        peer = result[f"{phase}_peer"] = max(rates, key=rates.get)
        result |= with_range(f"{phase}_speedup", speedups(steps["rollwise"], steps[peer], phase))
        aims[f"{phase} faster than TRL"] = result[f"{phase}_speedup"] > 1
    share = sides["rollwise"]["learn_matmul_share"]
    aims[f"learn at {MATMUL_SHARE_AIM:.0%} of the matmul limit"] = share >= MATMUL_SHARE_AIM
    return result | {"aims": aims, "faults": []}


def describe(result: dict) -> str:
    lines = []
    for name, side in result["sides"].items():
        if "failed" in side:
            lines.append(f"{name}: failed: {side['failed'].strip().splitlines()[-1]}")
            continue
        phases = (f"{each} {side[f'{each}_seconds']:.2f} s, at {side[f'{each}_matmul_share']:.0%}" for each in PHASES)
        lines.append(f"{name}: {'; '.join(phases)} of the matmul limit; peak {side['peak_gib']:.2f} GiB")
    if "aims" in result:
        lines += [
            f"{phase}: {ratio_text(result, f'{phase}_speedup')} times as fast as {result[f'{phase}_peer']}"
            for phase in PHASES
        ]
        lines += [f"{'Met' if met else 'MISSED'}: {aim}" for aim, met in result["aims"].items()]
    return "\n".join(lines)
