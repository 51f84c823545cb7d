"""Starts the learner ranks and the samplers of a run on Ray."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ray
import torch

from rollwise.algorithms.plugins import Plugin
from rollwise.config.schema import Config
from rollwise.data.chat_template import read_template
from rollwise.distributed.actors import START_TIMEOUT_S, result_of
from rollwise.distributed.engines import Engines
from rollwise.distributed.learner_actor import CONTROL, LearnerActor
from rollwise.distributed.placement import Placement, bundle_count, require_room, reserve, sampler_count
from rollwise.distributed.ray_cluster import connect_to_ray, private_ray
from rollwise.distributed.sampler_actor import SamplerActor
from rollwise.distributed.sampler_handle import SamplerHandle
from rollwise.distributed.sampler_pool import SamplerPool
from rollwise.distributed.sharded_learner import ShardedLearner
from rollwise.errors import InputError
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.devices import choose_device
from rollwise.models.memory_plan import GIB, plan_devices, usable_memory
from rollwise.models.shape import ModelShape
from rollwise.models.sources import resolved

ACTOR_BYTES = GIB // 2  # of a process that has imported torch and transformers

Notify = Callable[[str], None]


def start_cluster(
    config: Config,
    loss: Plugin,
    shape: ModelShape,
    longest: int,
    choose_compute: Callable[[], ComputeConfig],
    learns: bool,
    folder: Path | None,
    notify: Notify,
    closers: ExitStack,
) -> Engines:
    """`choose_compute` is called on a learner's machine, and every learner must see `folder`."""
    config = config.model_copy(update={"model": resolved(config.model)})  # actors have another working directory
    load_loss = loss.portable()
    placement = _place(config, notify, closers)
    learner, handles = start_actors(placement, notify)
    device = "cuda" if "GPU" in placement.bundle else "cpu"
    actors = [*learner.ranks, *(handle.actor for handle in handles)]
    memories = [
        result_of(call, "A new actor", START_TIMEOUT_S) for call in [actor.memory.remote(device) for actor in actors]
    ]
    if folder is not None:
        learner.require_shared(folder, writes=learns)
    if (
        config.sampling.engine == "vllm"
        and config.sampling.weights_dir
        and (served := Path(config.sampling.weights_dir).expanduser()).is_dir()
    ):
        learner.require_shared(served, writes=True, setting="sampling.weights_dir")
    compute = result_of(learner.ranks[0].run.remote(choose_compute), "Learner 0")
    devices = placement.devices(memories)
    memory_plan = plan_devices(shape, config, compute, longest, devices, learns)

    machines = len(set(placement.nodes.values()))
    notify(f"On Ray: learners {len(learner.ranks)}, samplers {len(handles)}, machines {machines}.")
    # A template's file may exist only on this machine, so the samplers get its text.
    data = config.data.model_copy(update={"chat_template": read_template(config.data)})
    for handle in handles:
        handle.open(config.model, compute, memory_plan, data)
    learner.join(device)
    fallback = learner.each("open", load_loss, config, compute, memory_plan)[0]
    if fallback:  # the slower paths need more memory for activations
        revised = plan_devices(shape.with_fallback(fallback), config, compute, longest, devices, learns)
        learner.each("use_plan", revised)
        if revised.offload_sampler != memory_plan.offload_sampler:
            for handle in handles:
                handle.open(config.model, compute, revised, data)
        memory_plan = revised
    sampler = SamplerPool(handles, config) if handles else None
    if sampler is not None:
        sampler.update(learner.weights, version=0)
    return Engines(learner, sampler, compute, memory_plan, fallback)


def start_actors(placement: Placement, notify: Notify) -> tuple[ShardedLearner, list[SamplerHandle]]:
    ranks = [
        placement.start(LearnerActor, bundle_index, concurrency_groups={CONTROL: 1})
        for bundle_index in placement.learners
    ]
    handles = [
        SamplerHandle(f"Sampler {index}", partial(placement.start, SamplerActor, bundle_index), notify)
        for index, bundle_index in enumerate(placement.samplers)
    ]
    return ShardedLearner(ranks, notify), handles


def _place(config: Config, notify: Notify, closers: ExitStack) -> Placement:
    if config.cluster.address is not None:
        closers.enter_context(connect_to_ray(config.cluster.address))
        device = config.model.device
        on_gpus = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
        return closers.enter_context(reserve(config, on_gpus, cpus=1))

    on_cpu = choose_device(config.model.device, notify, computes_here=False) == "cpu"
    gpus = 0 if on_cpu else torch.cuda.device_count()
    counts = config.cluster.learners, sampler_count(config)
    if gpus:
        require_room(config, "GPU", 1, gpus)
    if sum(counts) * ACTOR_BYTES > (memory := usable_memory("cpu")):
        raise InputError(
            f"{sum(counts)} learners and samplers need {sum(counts) * ACTOR_BYTES / GIB:.1f} GiB just to start, and "
            f"this machine has {memory / GIB:.1f} GiB to use. Lower cluster.learners or cluster.samplers."
        )
    # Actors that work at the same time share the cores. The private Ray is told that it has enough CPUs for all.
    cpus = max(torch.get_num_threads() // (sum(counts) if config.run.max_staleness else max(counts)), 1)
    closers.enter_context(private_ray(cpus * bundle_count(config), gpus))
    return closers.enter_context(reserve(config, gpus > 0, cpus))
