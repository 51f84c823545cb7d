"""Builds the learner and the sampler, in this process or on a cluster."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from rollwise.config.schema import Config
from rollwise.diagnosis.room import longer_limit
from rollwise.kernels.cpu import library
from rollwise.learner.protocol import Learner
from rollwise.models import loading
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.lora import add_adapter
from rollwise.models.shape import ModelShape
from rollwise.models.sources import find_source
from rollwise.records.reading import Run
from rollwise.rollout.agent_runner import AgentRunner, AgentSetup
from rollwise.rollout.generator import GroupGenerator
from rollwise.samplers.protocol import Sampler
from rollwise.samplers.vllm.launch.launcher import launch_server
from rollwise.samplers.vllm.launch.placement import Workload
from rollwise.samplers.vllm.sampler import VllmSampler, open_vllm
from rollwise.trainer.local_engines import load_engines, require_fit
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.prompt_lengths import context_of
from rollwise.trainer.restoring import compute_for
from rollwise.trainer.stages import check_stage, earlier_stage_notices
from rollwise.trainer.task import Task


@dataclass(frozen=True)
class Components:
    """The loaded learner and group generator, and what was chosen for the machine."""

    learner: Learner
    _generator: GroupGenerator | None  # None in a supervised run that never samples
    compute: ComputeConfig
    shape: ModelShape
    plan: dict[str, object]  # for the run's header

    @property
    def generator(self) -> GroupGenerator:
        assert self._generator is not None
        return self._generator


@dataclass(frozen=True)
class ModelPlan:
    """What is known of the model and the machine before any weights are read."""

    config: Config
    shape: ModelShape
    compute: ComputeConfig | None  # None on Ray, where a learner's machine chooses
    earlier: Run | None
    learns: bool
    folder: Path | None  # where the learner will read or write checkpoints


def plan_model(
    task: Task, earlier: Run | None, logger: ProgressLogger, learns: bool, folder: Path | None = None
) -> ModelPlan:
    """Refuses a model that cannot fit. On Ray, `start_cluster` does that, once it knows the machines."""
    config = task.config
    if not task.samples:
        config = config.model_copy(update={"cluster": config.cluster.model_copy(update={"samplers": 0})})
    meta_model = loading.load_meta_model(config.model, deepcopy(task.model_config))
    if config.model.lora:
        with torch.device("meta"):
            add_adapter(meta_model, config.model.lora, config.run.seed, find_source(config.model))
    check_stage(config, earlier, learns, logger.notice)
    for notice in earlier_stage_notices(config, evaluates=task.held_out is not None):
        logger.notice(notice)
    shape = replace(ModelShape.of(meta_model), teacher=task.teacher.shape if task.teacher else None)
    compute = None
    if config.cluster.engine == "local":
        compute = compute_for(earlier, config, logger.notice)
        require_fit(config, shape, compute, task.longest, learns, logger.notice)
    return ModelPlan(config, shape, compute, earlier, learns, folder)


def load_components(task: Task, planned: ModelPlan, logger: ProgressLogger) -> Components:
    config, shape, learns, folder = planned.config, planned.shape, planned.learns, planned.folder
    launched = None
    if (compute := planned.compute) is not None:
        if task.samples and config.sampling.engine == "vllm" and not config.sampling.urls:
            work = Workload(config, shape, compute, learns, task.longest, _wanted_context(task))
            launched = task.closers.enter_context(launch_server(work, folder if learns else None, logger.notice))
        engines = load_engines(config, task, shape, compute, logger, learns)
    else:
        from rollwise.distributed.launch import start_cluster

        choose = partial(compute_for, planned.earlier, config)
        engines = start_cluster(
            config, task.plugins.loss, shape, task.longest, choose, learns, folder, logger.notice, task.closers
        )

    compute, fallback = engines.compute, engines.fallback
    logger.notice(f"{config.model.name} runs on {compute.device} in {compute.dtype}, on {fallback or 'the fast path'}.")
    native = compute.device == "cpu" and library.load() is not None
    if compute.device == "cpu" and (error := library.build_error()):
        logger.notice(f"No C compiler with OpenMP was found, so the slower torch kernels are used. ({error})")
    if task.teacher is not None:
        task.teacher.load(engines.learner)
    generator = None
    if task.samples:
        sampler = engines.sampler or task.closers.enter_context(
            open_vllm(config, task.chat, engines.learner.weights, compute.dtype, task.longest, logger.notice, launched)
        )
        generator = _open_generator(sampler, task, logger)
    plan = (
        vars(compute) | vars(engines.memory_plan) | {"fast_path": fallback is None or fallback.fast, "native": native}
    )
    plan["frugal"] = plan.pop("offload_sampler")  # its name in the run folder's format
    del plan["keep_finished"]  # it follows from the settings, and not from the machine
    return Components(engines.learner, generator, compute, shape, plan)


def _wanted_context(task: Task) -> int:
    """`task.longest` is an estimate, and leaves out a probe's longer answers and what tools and agents add."""
    context, single_turn = context_of(task.model_config), 2 * task.longest + longer_limit(task.config)
    if context is None:
        return single_turn
    return min(context, single_turn) if task.env_setup is None else context


def _open_generator(sampler: Sampler, task: Task, logger: ProgressLogger) -> GroupGenerator:
    setup = task.env_setup
    if isinstance(setup, AgentSetup) and isinstance(sampler, VllmSampler):
        # An agent's prompts are not known at start-up, so the servers' limit may be under the model's.
        served = min(server.info.max_model_len for server in sampler.server_pool.servers)
        setup = replace(setup, context=min(served, setup.context or served))
    generator = GroupGenerator(sampler, task.chat, setup, task.scorer, logger.notice)
    if isinstance(generator.runner, AgentRunner):
        task.closers.enter_context(generator.runner.serving())
    return generator
