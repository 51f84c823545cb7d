"""Chooses the server's devices, its share of their memory, and its context length."""

from dataclasses import dataclass
from itertools import islice

import torch

from rollwise.config.schema import Config
from rollwise.config.vllm_args import gpus_wanted
from rollwise.errors import InputError
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.memory_plan import (
    GIB,
    GRADIENTS,
    SNAPSHOT,
    DeviceBudget,
    plan_memory,
    resident_bytes,
    usable_memory,
)
from rollwise.models.shape import ModelShape

OVERHEAD = 2 * GIB  # vLLM's processes on a CPU; its activations and CUDA graphs on a GPU
IDLE_FREE_SHARE = 0.9  # a GPU with this much of its memory free is taken to be unused
OWN_GPU_SHARE = 0.85
MAX_NUM_SEQS_ON_CPU, BLOCK_SIZE_ON_CPU = 256, 32


@dataclass(frozen=True)
class Workload:
    """What the run asks of the learner and the server."""

    config: Config
    shape: ModelShape
    compute: ComputeConfig
    learns: bool
    longest: int  # the most tokens in a prompt and its answer
    wanted_context: int  # what a probe, a tool or an agent may use, if there is memory for it

    @property
    def weight_bytes(self) -> int:
        return self.shape.weights * DTYPES[self.compute.dtype].itemsize

    @property
    def token_bytes(self) -> int:
        return max(self.shape.kv_cache_bytes(self.compute), 1)


@dataclass(frozen=True)
class Placement:
    max_model_len: int
    gpus: tuple[int, ...] = ()  # as torch numbers them; none on a CPU
    gpu_share: float = 0.0  # of each GPU's total memory
    cache_bytes: int = 0  # on a CPU
    takes_turns: bool = False  # it sleeps while the learner trains

    def __str__(self) -> str:
        if not self.gpus:
            return "the CPU"
        turns = ", taking turns with the learner" if self.takes_turns else ""
        return ", ".join(f"cuda:{index}" for index in self.gpus) + turns


def place(work: Workload, on_gpu: bool) -> Placement:
    """Call it before the learner is loaded. Refuses a run that cannot fit, since vLLM takes minutes to start."""
    memory = usable_memory(work.compute.device)
    plan_memory(work.shape, work.config, work.compute, work.longest, memory, work.learns)
    if not on_gpu:
        return _on_cpu(work, memory)
    learner = None if work.compute.device == "cpu" else torch.device(work.compute.device).index or 0
    count = gpus_wanted(work.config.sampling.vllm_args)
    others = (index for index in range(torch.cuda.device_count()) if index != learner)
    idle = tuple(islice(filter(_is_idle, others), count))
    if len(idle) == count:
        room = int(OWN_GPU_SHARE * _total_memory(idle[0])) - _fixed_bytes(work, count)
        return Placement(_context(work, room * count), idle, OWN_GPU_SHARE)
    if learner is None or len(idle) + 1 < count:
        raise InputError(
            f"sampling.engine=vllm: the server needs {count} of the GPUs, and {len(idle) + (learner is not None)} can "
            "be used. Free more, or lower the parallel sizes in sampling.vllm_args."
        )
    return _beside_learner(work, memory, (learner, *idle))


def _on_cpu(work: Workload, memory: int) -> Placement:
    if work.compute.device == "cpu":
        spare = _spare(work, memory, sum(_learner_bytes(work, memory).values()), count=1, takes_turns=False)
    else:
        spare = _spare(work, usable_memory("cpu"), learner=0, count=1, takes_turns=False)
    tokens = max(MAX_NUM_SEQS_ON_CPU * (work.longest + BLOCK_SIZE_ON_CPU), 4 * work.wanted_context)
    wanted = tokens * work.token_bytes + MAX_NUM_SEQS_ON_CPU * work.shape.state_bytes
    cache = max(min(wanted, spare // 3), _min_cache(work))
    return Placement(_context(work, cache), cache_bytes=cache)


def _beside_learner(work: Workload, memory: int, gpus: tuple[int, ...]) -> Placement:
    config, count, parts = work.config, len(gpus), _learner_bytes(work, memory)
    takes_turns = work.learns and (config.run.max_staleness == 0 or config.is_supervised)
    held = sum(size for name, size in parts.items() if not (takes_turns and name in (GRADIENTS, SNAPSHOT)))
    spare = _spare(work, memory, held, count, takes_turns)
    trains_meanwhile = work.learns and not takes_turns
    cache = max(int(spare * (0.5 if trains_meanwhile else 0.85)), _min_cache(work) // count)
    share = (_fixed_bytes(work, count) + cache) / _total_memory(gpus[0])
    if takes_turns and work.weight_bytes > (host := usable_memory("cpu")):
        raise InputError(
            f"sampling.engine=vllm: a sleeping server keeps its weights, {work.weight_bytes / GIB:.1f} GiB, in main "
            f"memory, which has {host / GIB:.1f} GiB to use. Raise the job's memory limit, or set "
            "sampling.engine=native."
        )
    return Placement(_context(work, cache * count), gpus, round(share, 3), takes_turns=takes_turns)


def _learner_bytes(work: Workload, memory: int) -> dict[str, int]:
    device = DeviceBudget(memory, learners=1, samplers=0)
    return resident_bytes(work.shape, work.config, work.compute, device, work.learns)


def _spare(work: Workload, memory: int, learner: int, count: int, takes_turns: bool) -> int:
    """What is left of a device for the KV cache and the learner's activations."""
    server = _fixed_bytes(work, count) + _min_cache(work) // count
    if learner + server > memory:
        remedies = {
            "sampling.engine=native needs less": True,
            "model.lora=true trains a small adapter": work.learns and work.config.model.lora is None,
            "run.max_staleness=0 lets them take turns": work.learns
            and work.compute.device != "cpu"
            and not takes_turns,
            "sampling.urls names a server elsewhere": True,
        }
        raise InputError(
            f"sampling.engine=vllm: the server needs about {server / GIB:.1f} GiB beside the learner's "
            f"{learner / GIB:.1f} GiB, and there are {memory / GIB:.1f} GiB to use. Choose a smaller model, or: "
            f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
        )
    return memory - learner - _fixed_bytes(work, count)


def _fixed_bytes(work: Workload, count: int) -> int:
    return work.weight_bytes // count + OVERHEAD


def _min_cache(work: Workload) -> int:
    return 2 * ((work.longest + BLOCK_SIZE_ON_CPU) * work.token_bytes + work.shape.state_bytes)


def _context(work: Workload, cache_bytes: int) -> int:
    """vLLM does not start unless its cache holds a sequence of the full length. Half is left as a margin."""
    return max(work.longest, min(work.wanted_context, cache_bytes // work.token_bytes // 2))


def _total_memory(index: int) -> int:
    return int(torch.cuda.get_device_properties(index).total_memory)


def _is_idle(index: int) -> bool:
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError:  # too full for a CUDA context, or in another process's exclusive use
        return False
    return free >= IDLE_FREE_SHARE * total
