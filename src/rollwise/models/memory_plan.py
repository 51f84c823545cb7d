"""Estimates a run's memory, and chooses the KV cache size, the micro-batch size and activation checkpointing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import psutil
import torch

from rollwise.algorithms.plugins import names_user_code
from rollwise.config.schema import SELF, Config
from rollwise.errors import InputError
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.shape import ModelShape

GIB = 2**30
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}  # the learner computes this many logits at a time, whatever the batch
SAVED_LOGIT_CHUNKS = 3  # saved for the backward pass, which recomputes the others
MAX_DECODE_LOGITS = 2**26  # in one decode step
MAX_MICRO_BATCH_TOKENS = 2**15
NF4_BYTES = 0.5 + 4 / 64  # for a weight, with its share of a block's float32 scale

# Parts of the estimate, under the names that a refusal shows.
SAMPLER_COPY, KV_CACHE, REFERENCE = "the sampler's copy", "the KV cache", "the reference"
TEACHER, LOGITS = "the teacher", "logits"
GRADIENTS, SNAPSHOT, ACTIVATIONS = "gradients", "the copy for update_norm", "activations"


@dataclass(frozen=True)
class MemoryPlan:
    """None of these choices changes a run's results, other than by rounding."""

    cache_tokens: int
    micro_batch_tokens: int
    recompute: bool  # activation checkpointing
    offload_sampler: bool = False  # the sampler frees its weights while the learner trains
    keep_finished: bool = False  # the KV cache keeps finished requests, which an agent's next call extends
    keep_rounded: bool = False  # the trained weights are rounded once for an optimizer step, and not at each use
    share_base: bool = False  # with LoRA, the sampler reads the learner's frozen weights, and has no copy
    peak_bytes: int | None = None  # an estimate, for training in one process


@dataclass(frozen=True)
class DeviceBudget:
    """A GPU, or a machine's main memory, and how many learner ranks and samplers it holds."""

    memory: int
    learners: int
    samplers: int


def usable_memory(device: str) -> int:
    """A fixed share of the total, unless less is free, so that the memory plan is the same from run to run."""
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(min(free - GIB, 0.9 * total))
    return int(min(psutil.virtual_memory().available, 0.8 * host_memory_limit()))


def host_memory_limit() -> int:
    """The machine's main memory, or the lowest limit on this process's cgroup and its ancestors."""
    texts = [file.read_text().strip() for file in _limit_files() if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


def _limit_files() -> list[Path]:
    """Slurm limits a job's cgroup, and runs the process in one below it. A container sees its own as the root."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else ():
        _, controllers, path = line.split(":", 2)
        cgroup = PurePosixPath(path.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            if not controllers:  # cgroup v2
                files += [CGROUP_ROOT / folder / "memory.max", CGROUP_ROOT / folder / "memory.high"]
            elif "memory" in controllers.split(","):
                files.append(CGROUP_ROOT / "memory" / folder / "memory.limit_in_bytes")
    return files


def check_host_memory(
    shape: ModelShape, config: Config, compute: ComputeConfig, learns: bool, notify: Callable[[str], None]
) -> None:
    """A run on one GPU passes whole tensors through main memory. Refuses it only if they cannot fit, even in swap."""
    if compute.device == "cpu":
        return
    limit, lora = host_memory_limit() + psutil.swap_memory().total, config.model.lora is not None

    def shortfall(purpose: str, needed: int) -> str:
        return (
            f"{config.model.name} needs {needed / GIB:.1f} GiB of main memory to {purpose}, and this process may use "
            f"{limit / GIB:.1f} GiB. Raise the job's memory limit (--mem in Slurm), or choose a smaller model."
        )

    in_float32 = not lora or (compute.dtype == "float32" and not config.model.quantization)
    needs = {
        "write a checkpoint's optimizer state": 8 * shape.trained * learns,
        "load its teacher": (shape.teacher.weights if shape.teacher else 0) * DTYPES[compute.dtype].itemsize,
        "load its weights in float32": 4 * shape.weights * in_float32,
    }
    for purpose, needed in needs.items():
        if needed > limit:
            raise InputError(shortfall(purpose, needed))
    if 2 * shape.experts > limit:  # some checkpoints have them stacked already, and those are memory-mapped
        notify(shortfall("stack its experts, if its files hold them one by one", 2 * shape.experts))
    if learns and lora and 4 * shape.weights > limit:
        notify(f"{shortfall('write the merged model/ at the end', 4 * shape.weights)} adapter/ is written before it.")


def resident_bytes(
    shape: ModelShape, config: Config, compute: ComputeConfig, device: DeviceBudget, learns: bool
) -> dict[str, int]:
    """The bytes that a device holds whatever the batch size, by part."""
    itemsize, lora = DTYPES[compute.dtype].itemsize, config.model.lora is not None
    stored_itemsize = itemsize if lora else 4
    sharded, share = config.cluster.engine == "ray", device.learners / config.cluster.learners
    chunk = LOGITS_PER_CHUNK[torch.device(compute.device).type]
    entropy_gradient = learns and (config.algorithm.entropy_coef > 0 or names_user_code(config.algorithm.loss))
    chunks = SAVED_LOGIT_CHUNKS + 3 + entropy_gradient
    logits = 3 * MAX_DECODE_LOGITS * device.samplers + chunks * chunk * device.learners
    quantized = shape.quantizable if config.model.quantization else 0
    copied = shape.weights - shape.tower * (not sharded and not config.model.train_vision)  # a frozen tower is shared
    parts: dict[str, float] = {
        "weights": share * ((shape.weights - quantized) * stored_itemsize + quantized * NF4_BYTES),
        SAMPLER_COPY: device.samplers * copied * itemsize * (not quantized),
        "a dequantised layer": shape.largest_layer * itemsize * bool(quantized),
        LOGITS: 4 * min(logits, 4096 * shape.vocab_size * max(device.learners, device.samplers)),
    }
    if sharded:  # FSDP's all-gather buffers and copies, the prefetched layer, and gradients before reduce-scatter
        scattered = 4 * (learns and not lora)
        gathered = shape.outside_layers * (2 * stored_itemsize + scattered) + shape.largest_layer * (
            4 * itemsize + scattered
        )
        parts["gathered layers"] = device.learners * gathered
        parts["weights in transit"] = shape.weights * itemsize * (compute.device == "cpu")
    if learns:
        parts["optimizer"] = share * shape.trained * 8
        cast = itemsize == 2 and not (sharded or shape.fused)  # autocast caches bfloat16 copies of the weights
        parts[GRADIENTS] = share * shape.trained * (4 + 2 * cast)
        if config.batch.minibatches * config.batch.passes > 1:  # the weights as they were before the step's updates
            parts[SNAPSHOT] = share * shape.trained * 4
        if itemsize == 2 and not lora:  # the LM head's bfloat16 copy, and its gradient before accumulation
            parts[GRADIENTS] += device.learners * shape.vocab_size * shape.hidden_size * 8
        reference = share * copied * (itemsize if shape.fused and not sharded else 4)
        if config.has_teacher and config.teacher.name == SELF and not lora:  # it is the reference too
            parts[TEACHER] = reference
        elif config.algorithm.kl_coef > 0 and not lora:
            parts[REFERENCE] = reference
        if teacher := shape.teacher:
            gathered = sharded * device.learners * (2 * teacher.outside_layers + 4 * teacher.largest_layer)
            parts[TEACHER] = (share * teacher.weights + gathered) * itemsize
    return {name: int(count) for name, count in parts.items() if count}


def plan_memory(
    shape: ModelShape,
    config: Config,
    compute: ComputeConfig,
    longest: int,
    memory: int,
    learns: bool,
) -> MemoryPlan:
    """For one process. `longest` is the most tokens in a prompt and its answer. `learns` is False in evaluation."""
    samples_here = config.sampling.engine == "native" and config.cluster.samplers > 0
    device = DeviceBudget(memory, learners=1, samplers=int(samples_here))
    plan = partial(plan_devices, shape, config, compute, longest, [device], learns)
    if not (config.model.lora and samples_here):
        return plan()
    if not config.model.quantization:
        with suppress(InputError):  # a merged copy is quicker, if it leaves room to sample a group
            if shape.kv_tokens((merged := plan()).cache_tokens) >= config.sampling.group_size * longest:
                return merged
    return plan(share_base=True)


def plan_devices(
    shape: ModelShape,
    config: Config,
    compute: ComputeConfig,
    longest: int,
    devices: Sequence[DeviceBudget],
    learns: bool,
    share_base: bool = False,
) -> MemoryPlan:
    """One plan that fits every device."""

    def plan(offload_sampler: bool) -> MemoryPlan:
        plans = {
            device: _plan(shape, config, compute, longest, device, learns, offload_sampler, share_base)
            for device in devices
        }
        learning = [memory_plan for device, memory_plan in plans.items() if device.learners]
        return MemoryPlan(
            cache_tokens=min(
                (memory_plan.cache_tokens for device, memory_plan in plans.items() if device.samplers), default=0
            ),
            micro_batch_tokens=min((memory_plan.micro_batch_tokens for memory_plan in learning), default=0),
            recompute=any(memory_plan.recompute for memory_plan in learning),
            offload_sampler=offload_sampler,
            keep_finished=config.environment.has_agent,
            keep_rounded=all(memory_plan.keep_rounded for memory_plan in learning),
            share_base=share_base,
        )

    if share_base or not (
        learns and config.run.max_staleness == 0 and any(each.learners and each.samplers for each in devices)
    ):
        return plan(offload_sampler=False)
    if config.cluster.colocate or config.model.lora:
        return plan(offload_sampler=True)
    with suppress(InputError):
        if not (memory_plan := plan(offload_sampler=False)).recompute:
            return memory_plan
    return plan(offload_sampler=True)


def _plan(
    shape: ModelShape,
    config: Config,
    compute: ComputeConfig,
    longest: int,
    device: DeviceBudget,
    learns: bool,
    offload_sampler: bool,
    share_base: bool,
) -> MemoryPlan:
    cache_per_token = shape.kv_cache_bytes(compute)
    parts = resident_bytes(shape, config, compute, device, learns)
    if share_base:
        parts.pop(SAMPLER_COPY, None)
    one_sequence = (
        2 * max(longest * cache_per_token, shape.state_bytes) if shape.state_bytes else longest * cache_per_token
    )
    min_cache = {KV_CACHE: device.samplers * 2 * one_sequence}
    min_activations = {ACTIVATIONS: device.learners * longest * shape.activation_bytes(compute, True) * learns}

    # The KV cache is freed during training, unless sampling runs at the same time.
    overlaps = learns and config.run.max_staleness > 0 and device.learners and device.samplers

    def budget(minimum: dict[str, int], freed_if_offloading: set[str], processes: int) -> float:
        """The bytes that each process may use beyond the resident parts."""
        held = {name: count for name, count in parts.items() if not (offload_sampler and name in freed_if_offloading)}
        needed = held | (min_cache | min_activations if overlaps else minimum)
        if sum(needed.values()) > device.memory:
            raise InputError(_refusal(needed, device, config, compute))
        # A quarter is left as a margin. If sampling and training overlap, each gets 40%.
        return (device.memory - sum(held.values())) * (0.4 if overlaps else 0.75) / max(processes, 1)

    for_training = budget(min_activations, {SAMPLER_COPY}, device.learners)
    for_sampling = budget(min_cache, {GRADIENTS, SNAPSHOT}, device.samplers)
    recompute = longest * shape.activation_bytes(compute, recompute=False) > for_training
    micro_batch_tokens = _power_of_two_below(for_training / shape.activation_bytes(compute, recompute))
    micro_batch_tokens = min(micro_batch_tokens, MAX_MICRO_BATCH_TOKENS)
    spare = for_training - max(micro_batch_tokens, longest) * shape.activation_bytes(compute, recompute)
    # On a CPU, rounding is as quick as a plain cast. FSDP rounds only its own shard, as it gathers a layer.
    is_slow = compute.device != "cpu" and compute.dtype == "bfloat16" and config.cluster.engine == "local"
    return MemoryPlan(
        _power_of_two_below(for_sampling / cache_per_token),
        micro_batch_tokens,
        recompute,
        keep_rounded=is_slow and spare >= 2 * shape.trained,
    )


def _power_of_two_below(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


def _refusal(parts: dict[str, int], device: DeviceBudget, config: Config, compute: ComputeConfig) -> str:
    on_gpu, one_device = compute.device != "cpu", config.model.quantization or config.model.train_vision
    remedies = {
        "model.lora=true trains a small adapter": config.model.lora is None and GRADIENTS in parts,
        "model.quantization=nf4 holds the frozen weights in 4 bits": config.model.lora is not None
        and not config.model.quantization
        and (config.cluster.engine, config.sampling.engine) == ("local", "native"),
        "algorithm.kl_coef=0 needs no reference": REFERENCE in parts,
        "teacher.url keeps the teacher on a vLLM server": TEACHER in parts,
        "batch.minibatches=1 with batch.passes=1 needs no copy for update_norm": SNAPSHOT in parts,
        "model.dtype=bfloat16 halves the frozen weights": compute.dtype == "float32",
        "run.max_staleness=0 frees the cache while learning": KV_CACHE in parts and ACTIVATIONS in parts,
        "cluster.engine=ray with more cluster.learners shards it over GPUs": on_gpu
        and device.learners > 0
        and not one_device,
        "sampling.engine=vllm can split the sampler over GPUs": on_gpu and not device.learners,
        "fewer cluster.samplers hold fewer copies": device.samplers > 1,
        "a smaller sampling.max_new_tokens or data.max_prompt_tokens shortens the sequences": True,
    }
    listed = ", ".join(f"{name} {count / GIB:.1f}" for name, count in parts.items() if count)
    return (
        f"{config.model.name} needs about {sum(parts.values()) / GIB:.1f} GiB ({listed}), but {compute.device} has "
        f"{device.memory / GIB:.1f} GiB to use. Choose a smaller model, or: "
        f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )
