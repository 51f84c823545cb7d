"""Builds the learner and the native sampler in this process."""

from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from rollwise.config.schema import Config
from rollwise.distributed.engines import Engines
from rollwise.errors import InputError
from rollwise.kernels.cpu_memory import keep_freed_memory
from rollwise.learner.learner import PolicyLearner
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.fast_path import choose_path
from rollwise.models.lora import store_frozen_in_bfloat16
from rollwise.models.memory_plan import check_host_memory, plan_memory, usable_memory
from rollwise.models.policy import Policy
from rollwise.models.quantization import require_usable
from rollwise.models.shape import ModelShape
from rollwise.models.weight_names import adapts_experts
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel, SharedModel
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.peak_memory import peak_bytes
from rollwise.trainer.task import Task


def require_fit(
    config: Config, shape: ModelShape, compute: ComputeConfig, longest: int, learns: bool, notify: Callable[[str], None]
) -> None:
    """`load_engines` makes the plan that is used, as a vLLM server may have taken some memory by then."""
    plan_memory(shape, config, compute, longest, usable_memory(compute.device), learns)
    check_host_memory(shape, config, compute, learns, notify)


def load_engines(
    config: Config, task: Task, shape: ModelShape, compute: ComputeConfig, logger: ProgressLogger, learns: bool
) -> Engines:
    memory, on_cpu = usable_memory(compute.device), compute.device == "cpu"
    already = psutil.Process().memory_info().rss if on_cpu else torch.cuda.memory_allocated(compute.device)
    memory_plan = plan_memory(shape, config, compute, task.longest, memory, learns)
    # Weights that are trained stay in float32, whatever they are computed in.
    dtype = DTYPES[compute.dtype] if config.model.lora else torch.float32
    network, fallback = choose_path(
        loading.load_weights(config.model, task.model_config, dtype, torch.device(compute.device))
    )
    if config.model.quantization:
        require_usable(network, str(config.model.name))
    if fallback and (task.train.has_images or (task.held_out and task.held_out.has_images)):
        raise InputError(f"Images need fused layers, but {config.model.name} runs on {fallback}.")
    for advice in {block.advice(network.device, DTYPES[compute.dtype]) for block in network.blocks}:
        if advice:
            logger.notice(advice)
    if fallback:  # the slower paths need more memory
        shape = shape.with_fallback(fallback)
        memory_plan = plan_memory(shape, config, compute, task.longest, memory, learns)
    if on_cpu and learns and not memory_plan.offload_sampler:  # the plan then leaves the gradients their room
        keep_freed_memory()
    saved = store_frozen_in_bfloat16(network) if config.model.lora and compute.dtype == "float32" else 0
    if learns:
        peak = peak_bytes(shape, config, compute, memory_plan, task.longest) - saved + already
        memory_plan = replace(memory_plan, peak_bytes=peak)
    samples = config.sampling.engine == "native" and task.samples
    inference_model: InferenceModel | SharedModel | None = None
    if samples and not memory_plan.share_base:
        inference_model = InferenceModel(network, compute)  # before the adapter is added
    policy = Policy.of(network, config)
    if policy.adapter and shape.experts and not adapts_experts(policy.trained):
        logger.notice(
            "The routed experts get no adapter. With the native sampler, model.lora.targets can name them as `experts`."
        )
    if samples and memory_plan.share_base:
        inference_model = SharedModel(policy, compute)
        if not config.model.quantization:
            logger.notice("Two copies of the weights do not fit, so the sampler shares the learner's, which is slower.")
    sampler = NativeSampler.from_plan(inference_model, task.chat, memory_plan) if inference_model else None
    learner = PolicyLearner(policy, task.plugins.loss, config, DTYPES[compute.dtype], memory_plan, logger.notice)
    if sampler is not None and policy.starting_adapter:  # the sampler was built from the base weights
        sampler.update(learner.weights, version=0)
    return Engines(learner, sampler, compute, memory_plan, fallback)
