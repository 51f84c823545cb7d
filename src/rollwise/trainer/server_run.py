"""Loads a model or a run for sampling alone, and puts the endpoint in front of it."""

import gc
import socket
from collections.abc import Callable
from contextlib import suppress

import torch
from transformers import PreTrainedConfig

from rollwise.chat.template import Chat
from rollwise.config.schema import Lora
from rollwise.errors import InterruptedRunError
from rollwise.kernels.cpu_memory import trim_heap
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.learner import checkpoints
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.distribution import Distribution
from rollwise.models.fast_path import choose_path
from rollwise.models.memory_plan import DeviceBudget, check_host_memory, plan_devices, usable_memory
from rollwise.models.network import Network
from rollwise.models.out_of_memory import explaining_out_of_memory
from rollwise.models.policy import Policy
from rollwise.models.processor import load_chat
from rollwise.models.shape import ModelShape
from rollwise.models.sources import find_source
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.renderer import Renderer
from rollwise.rollout.serving import ServingBackend
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel
from rollwise.samplers.protocol import SamplingParams
from rollwise.trainer.prompt_lengths import context_of
from rollwise.trainer.restoring import compute_for
from rollwise.trainer.resuming import date_of
from rollwise.trainer.serving import Served
from rollwise.trainer.signals import Interrupt
from rollwise.trainer.stages import require_same_start


def serve_model(
    served: Served,
    name: str,
    listener: socket.socket,
    api_key: str | None,
    notify: Callable[[str], None],
    announce: Callable[[str], None],
) -> None:
    settings, sampling = served.config.model, served.config.sampling
    model_config = loading.load_config(settings)
    chat = load_chat(settings, served.config.data, model_config, date_of(served.run))
    Renderer(chat)  # refuses an unusable template before the weights are loaded
    with explaining_out_of_memory():
        sampler, context = _load_sampler(served, model_config, chat, notify)
        gc.collect()  # the weights as they were loaded: the sampler has its own copy
        trim_heap()
        defaults = SamplingParams(Distribution.of(sampling), sampling.max_new_tokens, tuple(sampling.stop))
        backend, interrupt = ServingBackend(sampler, chat, name, context, defaults, api_key, notify), Interrupt()
        with interrupt.listening(), Endpoint(backend, listener=listener) as endpoint, suppress(InterruptedRunError):
            announce(endpoint.base_url)
            backend.serve_forever(interrupt.check)


def _load_sampler(
    served: Served, model_config: PreTrainedConfig, chat: Chat, notify: Callable[[str], None]
) -> tuple[NativeSampler, int]:
    """The sampler, and the most tokens that a call may have."""
    config, compute = served.config, compute_for(served.run, served.config, notify)
    shape = ModelShape.of(loading.load_meta_model(config.model, model_config))
    context = context_of(model_config)
    # Until the sampler has its copy, the loaded weights are held in the compute dtype, as a LoRA run's base is.
    frozen = config.model_copy(update={"model": config.model.model_copy(update={"lora": Lora(), "quantization": None})})
    longest = min(filter(None, [context, 2 * config.sampling.max_new_tokens]))
    device = DeviceBudget(usable_memory(compute.device), learners=1, samplers=1)
    cache_tokens = plan_devices(shape, frozen, compute, longest, [device], learns=False).cache_tokens
    # A checkpoint is loaded over float32 weights in main memory, as a run without an adapter loads them.
    loaded = frozen.model.model_copy(update={"lora": None}) if served.checkpoint else frozen.model
    check_host_memory(shape, frozen.model_copy(update={"model": loaded}), compute, False, notify)
    most = shape.kv_tokens(cache_tokens)
    if context is not None and most < context:
        notify(f"A call may have {most:,} tokens, of the model's {context:,}, as memory holds no more.")

    if served.run and served.checkpoint:
        require_same_start(served.run, config, learns=False)
        checkpoints.verify(served.checkpoint, [checkpoints.WEIGHTS])

    network, fallback = choose_path(_load_weights(served, model_config, compute))
    source = served.checkpoint or config.model.name
    notify(f"{source} runs on {compute.device} in {compute.dtype}, on {fallback or 'the fast path'}.")
    sampler = NativeSampler(InferenceModel(network, compute), chat, cache_tokens, keep_finished=True)
    return sampler, min(most, context or most)


def _load_weights(served: Served, model_config: PreTrainedConfig, compute: ComputeConfig) -> loading.Model:
    """In the compute dtype, with any adapter merged in."""
    settings, dtype = served.config.model, DTYPES[compute.dtype]
    if served.checkpoint is None:
        return loading.load_weights(settings, model_config, dtype, torch.device(compute.device))
    model = loading.load_weights(settings, model_config, torch.float32, torch.device("cpu"))
    policy = Policy(Network(model, fast=False), settings.lora, served.config.run.seed, find_source(settings))
    checkpoints.load_into(policy.trained, served.checkpoint, checkpoints.WEIGHTS)
    model = policy.merged_model()
    for weight in model.parameters():
        weight.data = stochastic_round(weight, dtype)
    model.config.dtype = dtype
    return model.to(compute.device)
