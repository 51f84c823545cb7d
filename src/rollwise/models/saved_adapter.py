"""A peft adapter that a run starts from: merged into its base, or checked so that it can go on training."""

import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from rollwise.config.schema import Lora
from rollwise.errors import InputError
from rollwise.models.sources import ADAPTER_CONFIG, Location, reading
from rollwise.models.weight_names import TEXT_ONLY, WHOLE, has_text_only_class, text_only_name

WEIGHTS_FILE = "adapter_model.safetensors"
QUANTIZATION = "base_quantization"  # in its metadata
_PREFIX = "base_model.model."  # of the names in that file

# The fields of a LoraConfig that leave it plain LoRA. Any other field must be at its default.
_PLAIN_LORA = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out"),
    *(
        "target_modules",
        "target_parameters",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "ensure_weight_tying",
    ),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("eva_config", "qalora_group_size", "megatron_core", "runtime_config"),
}
_WHOLE_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head)(\.base_layer)?\.weight$")
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other inits, such as PiSSA, change the base weights


def read_config(adapter: Location) -> Any:
    import peft

    with reading(adapter.name, ADAPTER_CONFIG):
        return peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)


def read_weights(adapter: Location, model: Any) -> dict[str, Tensor]:
    """On the CPU, under peft's names for this model."""
    import peft

    with reading(adapter.name, "weights"), torch.device("cpu"):
        file = adapter.file(WEIGHTS_FILE) or adapter.file("adapter_model.bin")
        if file is None:
            raise ValueError("it has no adapter_model.safetensors")
        weights: dict[str, Tensor] = peft.load_peft_weights(str(file.parent), device="cpu")
    if _is_for_text_only(weights, model):
        return {name.replace(f"{_PREFIX}{TEXT_ONLY}", f"{_PREFIX}{WHOLE}", 1): each for name, each in weights.items()}
    return weights


def _is_for_text_only(names: Iterable[str], model: Any) -> bool:
    """Whether the adapter was trained on the causal LM of a model that is loaded whole. See weight_names.py."""
    is_whole = hasattr(model.base_model, "language_model")
    return is_whole and any(name.startswith(f"{_PREFIX}{TEXT_ONLY}layers.") for name in names)


def _config_for(adapter: Location, model: Any) -> tuple[Any, dict[str, str] | None]:
    """Its config, with targets that this model has, and peft's `key_mapping` for its weights."""
    config, file = read_config(adapter), adapter.file(WEIGHTS_FILE)
    if file is None:
        return config, None
    with reading(adapter.name, "weights"), safe_open(file, "pt") as stored:
        if not _is_for_text_only(stored.keys(), model):
            return config, None
    _rename_targets(config, lambda name: re.sub(rf"^{re.escape(TEXT_ONLY)}", WHOLE, name))
    return config, {f"^{re.escape(TEXT_ONLY)}": WHOLE}


def _rename_targets(config: Any, rename: Callable[[str], str]) -> None:
    for field in ("target_modules", "target_parameters"):
        if (targets := getattr(config, field, None)) and not isinstance(targets, str):
            setattr(config, field, type(targets)(map(rename, targets)))


def rename_for_causal_lm(folder: Path, model_config: Any) -> None:
    """Rewrites an adapter that saw no images for `AutoModelForCausalLM`, if the names differ there."""
    if has_text_only_class(model_config):
        weights = {text_only_name(name): each for name, each in load_file(folder / WEIGHTS_FILE).items()}
        (folder / WEIGHTS_FILE).write_bytes(save(weights, _metadata(folder / WEIGHTS_FILE)))
        config = read_config(Location(str(folder)))
        _rename_targets(config, lambda name: text_only_name(name).removeprefix("language_model."))
        config.save_pretrained(folder)


def base_quantization(adapter: Location) -> str | None:
    """The `model.quantization` that it was trained with, if rollwise wrote it."""
    with reading(adapter.name, "weights"):
        return _metadata(file).get(QUANTIZATION) if (file := adapter.file(WEIGHTS_FILE)) else None


def _metadata(file: Path) -> dict[str, str]:
    with safe_open(file, "pt") as stored:
        return dict(stored.metadata() or {})


def saved_name(name: str) -> str:
    """The name in peft's files of an adapted model's parameter."""
    return _PREFIX + name.replace(".default.", ".")


def vocab_size(adapter: Location) -> int | None:
    """The rows of the embedding that it holds whole, as it does if tokens were added before it was trained."""
    if (file := adapter.file(WEIGHTS_FILE)) is None:
        return None
    with reading(adapter.name, "weights"), safe_open(file, "pt") as stored:
        names = filter(_WHOLE_EMBEDDING.search, stored.keys())
        return next((int(stored.get_slice(name).get_shape()[0]) for name in names), None)


def _load_strictly(model: Any, adapter: Location, config: Any, key_mapping: dict[str, str] | None) -> Any:
    """Refuses an adapter that lacks a weight, or has one that the model has no place for."""
    import peft

    load = peft.PeftModel.from_pretrained
    options: dict[str, Any] = {"key_mapping": key_mapping, "revision": adapter.revision, "torch_device": "cpu"}
    if "strict_adapter_check" in inspect.signature(load).parameters:
        return load(model, adapter.name, config=config, strict_adapter_check="error", **options)
    # Older peft only warns of a missing weight, and reports a spare one only when it loads into an existing adapter.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Found missing adapter keys")
        adapted = load(model, adapter.name, config=config, **options)
    if spare := adapted.load_adapter(adapter.name, "default", **options).unexpected_keys:
        raise ValueError(f"the model has no place for {spare[0]}")
    return adapted


def merge_into(model: Any, adapter: Location) -> Any:
    if size := vocab_size(adapter):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every rank must get the same new rows
            model.resize_token_embeddings(size, mean_resizing=False)
    head = model.get_output_embeddings()
    tied = head.weight is model.get_input_embeddings().weight
    with reading(adapter.name, "adapter"), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|tied|untied)")  # dealt with below
        config, key_mapping = _config_for(adapter, model)
        adapted = _load_strictly(model, adapter, config, key_mapping)
        if tied:  # or an adapter on either the head or the embedding would be merged into both
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model = adapted.merge_and_unload(safe_merge=True)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if tied and head.weight.equal(embedding.weight):
        head.weight = embedding.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True  # peft clears it
    return model.requires_grad_()


def require_mergeable(adapter: Location) -> None:
    config = read_config(adapter)
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"model.name: peft cannot merge {adapter.name} into a model's weights, as it acts on the prompt "
            f"({config.peft_type.value}). Name its base model, or another adapter."
        )
    if config.task_type not in (None, "CAUSAL_LM"):
        raise InputError(f"model.name: {adapter.name} is an adapter for {config.task_type}. Name one for CAUSAL_LM.")


def config_to_continue(adapter: Location, settings: Lora, model: Any) -> Any:
    """The adapter's own LoraConfig, without dropout. Refuses a rank or an alpha that contradicts it."""
    import peft

    config, plain = _config_for(adapter, model)[0], peft.LoraConfig()
    if config.peft_type != peft.PeftType.LORA:
        raise cannot_continue(adapter, f"it is of type {config.peft_type.value}, and not LORA")
    if config.init_lora_weights in _KEEP_THE_BASE:
        config.init_lora_weights = True
    for name in (field.name for field in dataclasses.fields(plain) if field.name not in _PLAIN_LORA):
        if (value := getattr(config, name)) and value != getattr(plain, name):
            raise cannot_continue(adapter, f"it has {name}={value}")
    for name, own in (("rank", config.r), ("alpha", config.lora_alpha)):
        if getattr(settings, name) not in (own, getattr(Lora(), name)):
            raise contradiction(adapter, name, f"{getattr(settings, name):g}", f"{own:g}")
    # With dropout, the sampler and the learner would be different policies.
    config.lora_dropout, config.inference_mode, config.task_type = 0.0, False, "CAUSAL_LM"
    config.base_model_name_or_path = config.eva_config = None
    return config


def cannot_continue(adapter: Location, reason: str) -> InputError:
    return InputError(
        f"model.lora: the adapter {adapter.name} cannot go on training, as {reason}. Remove model.lora to merge it "
        "and train the full weights, or merge it with peft first and name the merged model."
    )


def contradiction(adapter: Location, setting: str, given: str, own: str) -> InputError:
    return InputError(
        f"model.lora.{setting} is {given}, but the adapter {adapter.name}, which goes on training, has {own}. Remove "
        f"model.lora.{setting} and set model.lora=true. For a new adapter, name a merged model, such as a run's model/."
    )
