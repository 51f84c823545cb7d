"""Reads a model's config, tokenizer and weights, and reports what goes wrong as bad input."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging
from transformers.utils.quantization_config import Mxfp4Config

from rollwise.config.schema import ModelSettings
from rollwise.errors import InputError
from rollwise.kernels.nf4 import is_quantized
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.models import quantization, saved_adapter
from rollwise.models.families import decoder_of, vision_of
from rollwise.models.overrides import differences, overridden, without_saving_changes
from rollwise.models.sources import Location, find_source, reading
from rollwise.models.stored_weights import stored_dtype, tensor_names
from rollwise.models.vision import vision_tower
from rollwise.models.weight_names import has_text_only_class

Model = Any  # a transformers causal language model; its classes share no useful static type


@contextmanager
def _reading(settings: ModelSettings, part: str, location: Location) -> Iterator[dict[str, Any]]:
    logging.disable_progress_bar()
    with reading(location.name, part):
        yield {
            "pretrained_model_name_or_path": location.name,
            "revision": location.revision,
            "trust_remote_code": settings.trust_remote_code,
        }


def load_config(settings: ModelSettings) -> PreTrainedConfig:
    found = find_source(settings)
    for adapter in filter(None, (*found.merged, found.continued)):
        saved_adapter.require_mergeable(adapter)
    with _reading(settings, "config", found.config) as source:
        config: PreTrainedConfig = AutoConfig.from_pretrained(**source)
    if settings.quantization:
        quantization.require_bitsandbytes()
    if _is_mxfp4(config):  # as gpt-oss is published; its weights are widened as they are read
        del config.quantization_config
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"model.name: {found.config.name} is quantised, and its weights cannot be trained or merged. "
            "Name the unquantised model; model.lora=true with model.quantization=nf4 needs the least memory."
        )
    for size in filter(None, map(saved_adapter.vocab_size, found.merged)):
        config.get_text_config().vocab_size = size
    if settings.overrides:
        values = overridden(config, settings.overrides)
        with reading(str(settings.name), "config, with model.overrides,"):
            config = type(config).from_dict(values)
            config.name_or_path = str(settings.name)
    return _without_absent_tower(config, found.weights)


def _without_absent_tower(config: PreTrainedConfig, weights: Location) -> PreTrainedConfig:
    """Some copies of Qwen3.5 keep the whole config, but only the language model's weights."""
    names = tensor_names(weights) if has_text_only_class(config) else []
    return config.get_text_config() if names and not any("visual." in name for name in names) else config


def _is_mxfp4(config: PreTrainedConfig) -> bool:
    return bool((getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4")


def resolved_overrides(settings: ModelSettings) -> dict[str, Any]:
    """The final value of each setting that model.overrides changes, under transformers' current names.

    With an adapter that goes on training, those of its earlier stages count too, as its base's files lack them.
    """
    found = find_source(settings)
    if not settings.overrides and found.config == found.weights:
        return {}
    with _reading(settings, "config", found.weights) as source:
        original = _without_absent_tower(AutoConfig.from_pretrained(**source), found.weights)
    final = load_config(settings)
    original.name_or_path = final.name_or_path
    changes = differences(original, final)
    return changes if found.config == found.weights else without_saving_changes(changes)


def load_tokenizer(settings: ModelSettings) -> Any:
    with _reading(settings, "tokenizer", find_source(settings).tokenizer) as source:
        tokenizer = AutoTokenizer.from_pretrained(**source)
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise ValueError("it has no tokenizer files")
    return tokenizer


def end_tokens(settings: ModelSettings, config: PreTrainedConfig, tokenizer: Any) -> frozenset[int]:
    """Every id that the model, its generation config or its tokenizer declares as an end."""
    declared = [tokenizer.eos_token_id, *(getattr(c, "eos_token_id", None) for c in (config, config.get_text_config()))]
    with suppress(OSError):  # many models have no generation config
        declared.append(_generation_config(find_source(settings).generation_config).eos_token_id)
    return frozenset(i for ids in declared if ids is not None for i in ([ids] if isinstance(ids, int) else ids))


def _generation_config(location: Location) -> GenerationConfig:
    return GenerationConfig.from_pretrained(location.name, revision=location.revision or "main")


def load_meta_model(settings: ModelSettings, config: PreTrainedConfig) -> Model:
    """The model on the meta device: shapes only, with no weights in memory."""
    with reading(str(settings.name), "architecture"), torch.device("meta"):
        model = _auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
    return _with_frozen_tower(model, settings)


def _auto_class(config: PreTrainedConfig) -> Any:
    """A model keeps its vision tower even in a run without images, so that it is saved with it."""
    return AutoModelForImageTextToText if vision_of(config) else AutoModelForCausalLM


def _with_frozen_tower(model: Model, settings: ModelSettings) -> Model:
    for module in vision_tower(model) if vision_of(model.config) else ():
        module.requires_grad_(settings.train_vision)
    return model


def decoder_layers(model: Model) -> list[torch.nn.Module]:
    """The language model's layers, which are the units of activation checkpointing and of FSDP sharding."""

    def within(module: torch.nn.Module) -> list[torch.nn.Module]:
        if isinstance(module, GradientCheckpointingLayer):
            return [module]
        return [layer for child in module.children() for layer in within(child)]

    return within(model.get_decoder() if vision_of(model.config) else model)


def load_weights(settings: ModelSettings, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> Model:
    """Adapters are merged in, except for one that goes on training: `Policy` adds that one."""
    # Always in eval mode: with dropout, the sampler and the learner would be different policies.
    if not settings.quantization:
        return _with_frozen_tower(_read_rounded(settings, config, dtype), settings).to(device).eval()
    model = _with_frozen_tower(_mmap(settings, config, dtype, stored_dtype(settings, min_dims=2)), settings)
    quantization.quantize(model, decoder_layers(model), decoder_of(config) is not None, dtype, device)
    for weight in model.parameters():
        if not is_quantized(weight):
            weight.data = stochastic_round(weight, dtype)
    return model.eval()


def _read_rounded(settings: ModelSettings, config: PreTrainedConfig, dtype: torch.dtype) -> Model:
    merged = bool(find_source(settings).merged)
    model = _read(settings, config, torch.float32 if merged else dtype)
    if merged:
        for weight in model.parameters():  # not the buffers, as RoPE frequencies need float32
            weight.data = stochastic_round(weight, dtype)
        model.config.dtype = dtype
    # A few float32 vectors, as Qwen3.5 has, are not worth reading the whole model in float32.
    elif dtype == torch.bfloat16 and (stored := stored_dtype(settings, min_dims=2)) != dtype:
        # transformers has given each tensor its proper dtype, but by rounding to the nearest.
        for name, weight in _read(settings, config, stored).named_parameters(remove_duplicate=False):
            rounded = model.get_parameter(name)
            rounded.data = stochastic_round(weight, rounded.dtype)
    return model


def _read(settings: ModelSettings, config: PreTrainedConfig, dtype: torch.dtype) -> Model:
    """On the CPU."""
    found, options = find_source(settings), {}
    with _reading(settings, "weights", found.weights) as source:
        original = AutoConfig.from_pretrained(**source)
        if found.merged:  # an adapter may add tokens, which the base's weights lack
            config = copy.deepcopy(config)
            config.get_text_config().vocab_size = original.get_text_config().vocab_size
        if _is_mxfp4(original):
            config = copy.deepcopy(config)
            config.quantization_config = original.quantization_config
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        # Without use_kernels=False, transformers may replace layers with kernels downloaded from the hub.
        model, report = _auto_class(config).from_pretrained(
            **source, **options, config=config, dtype=dtype, output_loading_info=True, use_kernels=False
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {sorted(report['missing_keys'])[0]}, which would start at random")
        if found.generation_config != found.weights:
            model.generation_config = _generation_config(found.generation_config)
    if options:
        model._weight_conversions = None  # or older transformers tries to undo the widening, and saves no experts
        for weight in model.parameters():
            weight.data = weight.to(dtype)
    for adapter in found.merged:
        model = saved_adapter.merge_into(model, adapter)
    # transformers unties a head that differs from the embedding. Update the config, or saving would drop the head.
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def mmap_weights(settings: ModelSettings, dtype: torch.dtype) -> Model:
    """Loads the weights in the dtype of their files, so that transformers memory-maps them and reads nothing.

    The buffers and the config are those of a model in `dtype`. Weights that an adapter is merged into are in RAM.
    """
    model = _mmap(settings, load_config(settings), dtype, stored_dtype(settings))
    return _with_frozen_tower(model, settings).eval()


def _mmap(settings: ModelSettings, config: PreTrainedConfig, dtype: torch.dtype, stored: torch.dtype) -> Model:
    from accelerate import init_empty_weights

    model = _read(settings, config, stored)
    with init_empty_weights(include_buffers=False):
        built = _auto_class(config).from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=settings.trust_remote_code
        )
    saved, wanted = model.state_dict().keys(), dict(built.named_buffers())
    for name, buffer in model.named_buffers():
        buffer.data = buffer.to(wanted[name].dtype) if name in saved else wanted[name]
    model.config.dtype = dtype
    return model
