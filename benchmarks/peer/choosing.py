"""The fastest TRL for a job on this machine: what is tried, and what the choice depends on."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.machine import Machine
from benchmarks.measuring import THREADS
from benchmarks.peer.cache import cached_fastest, digest
from benchmarks.peer.search import Choices
from benchmarks.peer.settings import OLDER, Peer, folder_of, modes_for, newest
from benchmarks.peer.trial import time_step
from benchmarks.sides.job import Job
from benchmarks.sides.starting import start_trl

LIBRARIES = ("torch", "transformers", "accelerate", "peft")


def fastest_peer(job: Job, micro_batch: int, machine: Machine, again: bool = False) -> Peer:
    """`micro_batch` is where the search starts on a CPU."""
    from transformers import PreTrainedConfig

    step = replace(job, rows=job.rows[: job.groups], steps=1, seed=0, weights_to=None)
    choices = choices_for(step, micro_batch, machine)
    for each in choices.versions:
        folder_of(each)  # a missing one is refused before any trial
    key = cache_key(step, choices, machine, PreTrainedConfig.get_config_dict(job.model)[0])
    return cached_fastest(key, choices, lambda peer, limits: time_step(start_trl(step, peer), limits), again)


def choices_for(job: Job, micro_batch: int, machine: Machine) -> Choices:
    """The likely winners come first, as every later trial is cut short by them."""
    batch, on_cpu = job.groups * job.group_size, job.device == "cpu"
    sizes = sorted({batch, *(2**power for power in range(batch.bit_length()) if batch % 2**power == 0)})
    # With bfloat16 weights, autocast speeds up only the adapters, which stay in float32.
    rounded = ["bfloat16 weights", *["bfloat16 weights and autocast"] * bool(job.lora_rank)]
    # Small updates vanish in such weights, which would slow TRL down in a race to a score.
    by_dtype = {"float32": ["float32"], "bfloat16": [*([] if job.scored else rounded), "bfloat16 autocast"]}
    dtypes = sorted(machine.dtypes, key=machine.matmul.get, reverse=True)
    return Choices(
        versions=(OLDER, newest()) if on_cpu else (newest(), OLDER),
        precisions=[name for dtype in dtypes for name in by_dtype[dtype]],
        modes=modes_for(job.turns),
        micro_batches=sizes,
        micro_batch=max(size for size in sizes if size <= micro_batch) if on_cpu else batch,
        float32_weights=job.scored,
    )


def cache_key(step: Job, choices: Choices, machine: Machine, model_config: dict) -> dict:
    """Measured rates are left out, as they differ from run to run. So is the path of a model's folder."""
    model_config = {key: value for key, value in model_config.items() if not key.startswith("_")}
    return {
        "machine": {"name": machine.name, "has_bf16": machine.has_bf16, "threads": THREADS},
        "versions": {name: version(name) for name in LIBRARIES} | {"trl": sorted(choices.versions)},
        "modes": list(choices.modes),
        "model": {"name": Path(step.model).name, "config": digest(model_config)},
        "workload": replace(step, model="").message() | {"rows": digest(step.rows)},
    }
