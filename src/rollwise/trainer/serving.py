"""`rollwise serve`: loads a model or a run for sampling alone, and puts the endpoint in front of it."""

import gc
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from rollwise.chat.template import Chat
from rollwise.config.changes import changed
from rollwise.config.keys import is_under
from rollwise.config.loading import load, override_layer
from rollwise.config.schema import Config, Lora, ModelSettings
from rollwise.errors import InputError, InterruptedRunError
from rollwise.kernels.cpu_memory import trim_heap
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.learner import checkpoints
from rollwise.models import loading
from rollwise.models.compute_config import DTYPES, ComputeConfig
from rollwise.models.distribution import Distribution
from rollwise.models.fast_path import choose_path
from rollwise.models.memory_plan import DeviceBudget, plan_devices, usable_memory
from rollwise.models.network import Network
from rollwise.models.policy import Policy
from rollwise.models.processor import load_chat
from rollwise.models.shape import ModelShape
from rollwise.models.sources import Location, as_named_by, find_source, run_at
from rollwise.records.reading import Run
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.renderer import Renderer
from rollwise.rollout.serving import ServingBackend
from rollwise.samplers.native.engine import NativeSampler
from rollwise.samplers.native.inference_model import InferenceModel
from rollwise.samplers.protocol import SamplingParams
from rollwise.trainer.export import find_checkpoint
from rollwise.trainer.prompt_lengths import context_of
from rollwise.trainer.resuming import compute_for, date_of
from rollwise.trainer.signals import Interrupt
from rollwise.trainer.stages import require_same_start
from rollwise.trainer.wiring import explaining_out_of_memory

# The settings that serving reads, by section.
_SETTINGS = {
    "model": ("revision", "trust_remote_code", "overrides", "device", "dtype"),
    "data": ("chat_template", "chat_template_args"),
    "sampling": ("max_new_tokens", "temperature", "top_p", "top_k", "stop"),
}
_KEYS = [f"{section}.{name}" for section, names in _SETTINGS.items() for name in names]


@dataclass(frozen=True)
class _Served:
    config: Config
    run: Run | None = None
    checkpoint: Path | None = None  # loaded over the weights that `config` names


def run_server(
    name: str,
    overrides: Sequence[str],
    step: str | None,
    listener: socket.socket,
    api_key: str | None,
    notify: Callable[[str], None],
    announce: Callable[[str], None],
) -> None:
    """Returns when a signal stops it. `announce` gets the base URL once calls can be answered."""
    served = _find(name, overrides, step, notify)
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


def _find(name: str, overrides: Sequence[str], step: str | None, notify: Callable[[str], None]) -> _Served:
    given, notices = override_layer(overrides)
    if unused := [key for key in given if not is_under(key, *_KEYS)]:
        raise InputError(f"{unused[0]} has no effect on serving. Leave it out. These do: {', '.join(_KEYS)}.")
    for notice in notices:
        notify(notice)

    location = Location.of(name)
    folder = Path(location.name)
    is_checkpoint = location.is_local and folder.parent.name == "checkpoints"
    run = run_at(Location(str(folder.parent.parent)) if is_checkpoint else location)
    if run is None or not (is_checkpoint or run.paths.root.samefile(folder)):
        if step is not None:
            raise InputError(f"--step names a checkpoint of a run, and {name} is not a run's folder. Leave it out.")
        return _Served(load({"model.name": name}, overrides).config)

    for key in ("system_prompt", "prompt_template"):
        if (text := getattr(run.config.data, key)) is not None:
            notify(f"This run's prompts had data.{key}={text!r}. Serving adds nothing, so clients should send it.")
    own = run.config.model_dump(mode="json", include={section: set(names) for section, names in _SETTINGS.items()})
    if step is None and not is_checkpoint and _has_latest_model(folder):
        # model/ has the run's config overrides and its chat template, and needs no other file.
        own["model"] |= {"name": str(run.paths.model), "revision": None, "overrides": {}}
        if own["data"]["chat_template"] != "none":
            own["data"]["chat_template"] = None
        return _Served(load(own, overrides).config, run)

    run, checkpoint = find_checkpoint(folder, step)
    own["model"] = run.config.model.model_dump(mode="json") | {"name": as_named_by(run, str(run.config.model.name))}
    config = load(own, overrides).config
    if others := [str(change) for change in changed(load(own).config, config) if change.breaks_resume]:
        raise InputError(f"{checkpoint} does not fit {'; '.join(others)}. Leave those settings as the run had them.")
    require_same_start(run, config, learns=False)
    return _Served(config, run, checkpoint)


def _has_latest_model(folder: Path) -> bool:
    """False while a run is still training."""
    try:
        find_source(ModelSettings(name=str(folder)))
    except InputError:
        return False
    return True


def _load_sampler(
    served: _Served, model_config: PreTrainedConfig, chat: Chat, notify: Callable[[str], None]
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
    most = shape.kv_tokens(cache_tokens)
    if context is not None and most < context:
        notify(f"A call may have {most:,} tokens, of the model's {context:,}, as memory holds no more.")

    network, fallback = choose_path(_load_weights(served, model_config, compute))
    source = served.checkpoint or config.model.name
    notify(f"{source} runs on {compute.device} in {compute.dtype}, on {fallback or 'the fast path'}.")
    sampler = NativeSampler(InferenceModel(network, compute), chat, cache_tokens, keep_finished=True)
    return sampler, min(most, context or most)


def _load_weights(served: _Served, model_config: PreTrainedConfig, compute: ComputeConfig) -> loading.Model:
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
