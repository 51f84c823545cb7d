"""Builds the learner and the sampler, in this process or on a cluster."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from rollwise.api.resuming import kernels_for
from rollwise.api.task import Task
from rollwise.cluster.engines import Engines
from rollwise.config.schema import Config
from rollwise.errors import InputError, RunError
from rollwise.extras import install_advice
from rollwise.learning.learner import Learner
from rollwise.learning.protocol import Learns
from rollwise.loop.listener import Listener
from rollwise.loop.rollouts import Rollouts
from rollwise.model import loading
from rollwise.model.fast_path import choose_path
from rollwise.model.kernels import DTYPES, Kernels
from rollwise.model.lora import add_adapter, narrow_frozen
from rollwise.model.memory import plan_sizes, usable_memory
from rollwise.model.native import library
from rollwise.model.policy import Policy
from rollwise.model.shape import Shape
from rollwise.records.reading import Run
from rollwise.sampling.engine import NativeSampler
from rollwise.sampling.replica import Replica
from rollwise.sampling.vllm.sampler import open_vllm


@dataclass(frozen=True)
class Parts:
    learner: Learns
    rollouts: Rollouts
    kernels: Kernels
    shape: Shape
    plan: dict[str, object]  # for the run's header


def load_parts(
    config: Config, task: Task, earlier: Run | None, listener: Listener, learns: bool, folder: Path | None = None
) -> Parts:
    """`folder` is where the learner will read or write checkpoints."""
    if not learns:  # so that no reference is loaded
        config = config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"kl_coef": 0.0})})
    skeleton = loading.load_skeleton(config.model, loading.load_config(config.model))
    if config.model.lora:
        with torch.device("meta"):
            add_adapter(skeleton, config.model.lora, config.run.seed)
    shape, choose = Shape.of(skeleton), partial(kernels_for, earlier, config)

    if config.cluster.engine == "local":
        engines = _load_here(config, task, shape, choose(), listener, learns)
    elif find_spec("ray") is None:
        raise InputError(f"cluster.engine=ray needs Ray. {install_advice('ray')}")
    else:
        from rollwise.cluster.starting import start_cluster

        engines = start_cluster(config, shape, task.longest, choose, learns, folder, listener.notice, task.closers)

    kernels, obstacle = engines.kernels, engines.obstacle
    path = f"the slower plain path, because {obstacle}" if obstacle else "the fast path"
    listener.notice(f"{config.model.name} runs on {kernels.device} in {kernels.dtype}, on {path}.")
    native = kernels.device == "cpu" and library.load() is not None
    if kernels.device == "cpu" and not native and os.environ.get("ROLLWISE_NATIVE") != "0":
        listener.notice("No C compiler with OpenMP was found, so the slower torch kernels are used.")
    sampler = engines.sampler or task.closers.enter_context(
        open_vllm(config, task.chat, engines.learner.weights, kernels.dtype, task.longest, listener.notice)
    )
    rollouts = Rollouts(sampler, task.chat, task.world, task.scorer, listener.notice)
    plan = vars(kernels) | vars(engines.sizes) | {"fast_path": obstacle is None, "native": native}
    return Parts(engines.learner, rollouts, kernels, shape, plan)


def _load_here(config: Config, task: Task, shape: Shape, kernels: Kernels, listener: Listener, learns: bool) -> Engines:
    sizes = plan_sizes(shape, config, kernels, task.longest, usable_memory(kernels.device), learns)
    # Weights that are trained stay in float32, whatever they are computed in.
    dtype = DTYPES[kernels.dtype] if config.model.lora else torch.float32
    network, obstacle = choose_path(
        loading.load_weights(config.model, task.model_config, dtype, torch.device(kernels.device))
    )
    if config.model.lora and kernels.dtype == "float32":
        narrow_frozen(network)
    sampler = None
    if config.sampling.engine == "native":
        sampler = NativeSampler(Replica(network, kernels), task.chat, sizes.cache_tokens, sizes.frugal)
    policy = Policy(network, config.model.lora, config.run.seed)
    learner = Learner(policy, config, DTYPES[kernels.dtype], sizes, listener.notice)
    return Engines(learner, sampler, kernels, sizes, obstacle)


@contextmanager
def memory_errors() -> Iterator[None]:
    """For what the learner's own retries do not cover."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise RunError(
            "Out of memory. Stop other programs on the device, lower sampling.max_new_tokens, or use model.lora."
        ) from error
