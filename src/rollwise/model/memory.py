"""Works out, before any weights are loaded, whether a run fits and how large its batches may be."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.model.kernels import DTYPES, Kernels
from rollwise.model.shape import Shape

GIB = 2**30
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}  # the learner computes this many logits at a time, whatever the batch
CHUNKS_KEPT = 3  # for the backward pass, which computes any others again
SAMPLED_LOGITS = 2**26  # the most in one decoding step
MOST_MICRO_BATCH_TOKENS = 2**15
COPY, GRADIENTS = "the sampler's copy", "gradients"


@dataclass(frozen=True)
class Sizes:
    """These change the result only by rounding."""

    cache_tokens: int
    micro_batch_tokens: int
    recompute: bool  # activations are recomputed in the backward pass
    frugal: bool = False  # the sampler gives up its weights while the learner works


@dataclass(frozen=True)
class Device:
    """A GPU, or a machine's main memory, and how many learner ranks and samplers it holds."""

    memory: int
    learners: int
    samplers: int


def usable_memory(device: str) -> int:
    """A fixed share of the whole unless less is free, so that sizes repeat from run to run."""
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(min(free - GIB, 0.9 * total))
    memory = psutil.virtual_memory()
    limits = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    texts = [limit.read_text().strip() for limit in limits if limit.is_file()]  # a container may have less
    return int(min(memory.available, 0.8 * min([memory.total, *(int(text) for text in texts if text.isdigit())])))


def resident_bytes(shape: Shape, config: Config, kernels: Kernels, device: Device, learns: bool) -> dict[str, int]:
    """What a device holds whatever the batch."""
    size, lora = DTYPES[kernels.dtype].itemsize, config.model.lora is not None
    stored = size if lora else 4
    sharded, share = config.cluster.engine == "ray", device.learners / config.cluster.learners
    chunk = LOGITS_PER_CHUNK[torch.device(kernels.device).type]
    logits = 3 * SAMPLED_LOGITS * device.samplers + (CHUNKS_KEPT + 3) * chunk * device.learners
    parts: dict[str, float] = {
        "weights": share * shape.weights * stored,
        COPY: device.samplers * shape.weights * size,
        "logits": 4 * min(logits, 4096 * shape.vocabulary * max(device.learners, device.samplers)),
    }
    if sharded:  # a buffer and a copy of each part in use, the next layer, and the gradients that are to be scattered
        scattered = 4 * (learns and not lora)
        gathered = shape.outside_layers * (2 * stored + scattered) + shape.in_a_layer * (4 * size + scattered)
        parts["gathered layers"] = device.learners * gathered
        parts["weights in transit"] = shape.weights * size * (kernels.device == "cpu")
    if learns:
        several_updates = config.batch.minibatches * config.batch.passes > 1  # the starting weights are kept
        parts["optimizer"] = share * shape.trained * 8
        cast = size == 2 and not (sharded or shape.fused)  # autocast keeps its copies
        parts[GRADIENTS] = share * shape.trained * (4 + 4 * several_updates + 2 * cast)
        if size == 2 and not lora:  # the head is cast, and its gradient made apart before it is added
            parts[GRADIENTS] += device.learners * shape.vocabulary * shape.hidden * 8
        if config.algorithm.kl_coef > 0 and not lora:
            parts["the reference"] = share * shape.weights * 4
    return {name: int(count) for name, count in parts.items() if count}


def plan_sizes(shape: Shape, config: Config, kernels: Kernels, longest: int, memory: int, learns: bool) -> Sizes:
    """For one process. `longest` is the most tokens that a prompt and its answer can have."""
    device = Device(memory, learners=1, samplers=int(config.sampling.engine == "native"))
    return plan_devices(shape, config, kernels, longest, [device], learns)


def plan_devices(
    shape: Shape, config: Config, kernels: Kernels, longest: int, devices: Sequence[Device], learns: bool
) -> Sizes:
    """Sizes that suit every device."""

    def plan(frugal: bool) -> Sizes:
        plans = {device: _plan(shape, config, kernels, longest, device, learns, frugal) for device in devices}
        learning = [sizes for device, sizes in plans.items() if device.learners]
        return Sizes(
            cache_tokens=min((sizes.cache_tokens for device, sizes in plans.items() if device.samplers), default=0),
            micro_batch_tokens=min((sizes.micro_batch_tokens for sizes in learning), default=0),
            recompute=any(sizes.recompute for sizes in learning),
            frugal=frugal,
        )

    if not (learns and config.run.max_staleness == 0 and any(each.learners and each.samplers for each in devices)):
        return plan(frugal=False)
    if config.cluster.colocate or config.model.lora:
        return plan(frugal=True)
    with suppress(InputError):
        if not (sizes := plan(frugal=False)).recompute:
            return sizes
    return plan(frugal=True)


def _plan(
    shape: Shape, config: Config, kernels: Kernels, longest: int, device: Device, learns: bool, frugal: bool
) -> Sizes:
    size = DTYPES[kernels.dtype].itemsize
    cache_token = shape.cached * (8 if kernels.device == "cpu" else 4 + size) // 2  # keys stay in float32
    kept = 4 * shape.kept_wide + (4 if kernels.device == "cpu" else size) * shape.kept_attention
    kept += size * shape.kept_narrow
    working = kept * (4 if shape.fused else 2)  # in one layer's backward pass
    plain_token, lean_token = shape.layers * kept + working, shape.layers * shape.hidden * 4 + working
    parts = resident_bytes(shape, config, kernels, device, learns)
    cache = {"the cache": device.samplers * 2 * longest * cache_token}
    activations = {"activations": device.learners * longest * lean_token * learns}

    # The cache is freed while learning, unless sampling goes on meanwhile.
    overlaps = learns and config.run.max_staleness > 0 and device.learners and device.samplers

    def room(least: dict[str, int], absent: str, users: int) -> float:
        held = {name: count for name, count in parts.items() if not (frugal and name == absent)}
        needed = held | (cache | activations if overlaps else least)
        if sum(needed.values()) > device.memory:
            raise InputError(_refusal(needed, device, config, kernels))
        return (device.memory - sum(held.values())) * (0.4 if overlaps else 0.75) / max(users, 1)

    to_learn, to_sample = room(activations, COPY, device.learners), room(cache, GRADIENTS, device.samplers)
    recompute = longest * plain_token > to_learn
    micro_batch_tokens = _power_of_two_below(to_learn / (lean_token if recompute else plain_token))
    return Sizes(
        _power_of_two_below(to_sample / cache_token), min(micro_batch_tokens, MOST_MICRO_BATCH_TOKENS), recompute
    )


def _power_of_two_below(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


def _refusal(parts: dict[str, int], device: Device, config: Config, kernels: Kernels) -> str:
    on_gpu = kernels.device != "cpu"
    remedies = {
        "model.lora=true trains a small adapter": config.model.lora is None and GRADIENTS in parts,
        "algorithm.kl_coef=0 needs no reference": "the reference" in parts,
        "model.dtype=bfloat16 halves the frozen weights": kernels.dtype == "float32",
        "run.max_staleness=0 frees the cache while learning": "the cache" in parts and "activations" in parts,
        "cluster.engine=ray with more cluster.learners shards it over GPUs": on_gpu and device.learners > 0,
        "sampling.engine=vllm can split the sampler over GPUs": on_gpu and not device.learners,
        "fewer cluster.samplers hold fewer copies": device.samplers > 1,
        "a smaller sampling.max_new_tokens or data.max_prompt_tokens shortens the sequences": True,
    }
    listed = ", ".join(f"{name} {count / GIB:.1f}" for name, count in parts.items() if count)
    return (
        f"{config.model.name} needs about {sum(parts.values()) / GIB:.1f} GiB ({listed}), but {kernels.device} has "
        f"{device.memory / GIB:.1f} GiB to use. Choose a smaller model, or: "
        f"{'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )
