"""Starts the learner ranks and the samplers of a run on Ray."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ray
import torch

from rollwise.cluster.actor import START_S
from rollwise.cluster.calls import result_of
from rollwise.cluster.connection import joined_ray, private_ray
from rollwise.cluster.engines import Engines
from rollwise.cluster.learners import ShardedLearner
from rollwise.cluster.placement import Placement, place_count, require_room, reserve, sampler_count
from rollwise.cluster.post import Post
from rollwise.cluster.rank import CONTROL, Rank
from rollwise.cluster.replica import SamplerActor
from rollwise.cluster.samplers import SamplerPool
from rollwise.config.schema import Config
from rollwise.errors import InputError
from rollwise.model.kernels import Kernels, choose_device
from rollwise.model.memory import GIB, plan_devices, usable_memory
from rollwise.model.shape import Shape

ACTOR_BYTES = GIB // 2  # of a process that has imported torch and transformers

Notify = Callable[[str], None]


def start_cluster(
    config: Config,
    shape: Shape,
    longest: int,
    choose_kernels: Callable[[], Kernels],
    learns: bool,
    folder: Path | None,
    notify: Notify,
    closers: ExitStack,
) -> Engines:
    """`choose_kernels` is called on a learner's machine, and every learner must see `folder`."""
    if (name := Path(str(config.model.name)).expanduser()).is_dir():  # actors have another working directory
        config = config.model_copy(update={"model": config.model.model_copy(update={"name": str(name.absolute())})})
    placement = _place(config, closers)
    learner, posts = start_actors(placement, notify)
    device = "cuda" if "GPU" in placement.bundle else "cpu"
    actors = [*learner.ranks, *(post.actor for post in posts)]
    memories = [result_of(call, "A new actor", START_S) for call in [actor.memory.remote(device) for actor in actors]]
    if folder is not None:
        learner.require_shared(folder, writes=learns)
    if (
        not posts
        and config.sampling.weights_dir
        and (served := Path(config.sampling.weights_dir).expanduser()).is_dir()
    ):
        learner.require_shared(served, writes=True, setting="sampling.weights_dir")
    kernels = result_of(learner.ranks[0].run.remote(choose_kernels), "Learner 0")
    sizes = plan_devices(shape, config, kernels, longest, placement.devices(memories), learns)

    machines = len(set(placement.nodes.values()))
    notify(f"On Ray: learners {len(learner.ranks)}, samplers {len(posts)}, machines {machines}.")
    for post in posts:
        post.open(config.model, kernels, sizes)
    learner.join(device)
    obstacle = learner.each("open", config, kernels, sizes)[0]
    sampler = SamplerPool(posts, config) if posts else None
    if sampler is not None:
        sampler.update(learner.weights, version=0)
    return Engines(learner, sampler, kernels, sizes, obstacle)


def start_actors(placement: Placement, notify: Notify) -> tuple[ShardedLearner, list[Post]]:
    ranks = [placement.start(Rank, place, concurrency_groups={CONTROL: 1}) for place in placement.learners]
    posts = [
        Post(f"Sampler {index}", partial(placement.start, SamplerActor, place), notify)
        for index, place in enumerate(placement.samplers)
    ]
    return ShardedLearner(ranks, notify), posts


def _place(config: Config, closers: ExitStack) -> Placement:
    if config.cluster.address is not None:
        closers.enter_context(joined_ray(config.cluster.address))
        device = config.model.device
        on_gpus = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
        return closers.enter_context(reserve(config, on_gpus, cpus=1))

    gpus = torch.cuda.device_count() if choose_device(config.model.device) != "cpu" else 0
    counts = config.cluster.learners, sampler_count(config)
    if gpus:
        require_room(config, "GPU", 1, gpus)
    if sum(counts) * ACTOR_BYTES > (memory := usable_memory("cpu")):
        raise InputError(
            f"{sum(counts)} learners and samplers need {sum(counts) * ACTOR_BYTES / GIB:.1f} GiB just to start, and "
            f"this machine has {memory / GIB:.1f} GiB to use. Lower cluster.learners or cluster.samplers."
        )
    # Those that work at the same time divide the cores. A private Ray is told of as many CPUs as that takes.
    cpus = max(torch.get_num_threads() // (sum(counts) if config.run.max_staleness else max(counts)), 1)
    closers.enter_context(private_ray(cpus * place_count(config), gpus))
    return closers.enter_context(reserve(config, gpus > 0, cpus))
