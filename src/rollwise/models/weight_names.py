"""One weight may have two names.

transformers loads Qwen3.5 either whole, with its language model under `model.language_model`, or as a causal LM, with
the same weights under `model`. rollwise loads it whole. Adapters come in both forms, as do checkpoints.
"""

import re
from collections.abc import Collection
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollwise.models.families import vision_of

WHOLE, TEXT_ONLY = "model.language_model.", "model."
_EXPERT_ADAPTER = re.compile(r"\.experts\.(base_layer\.)?lora_")
_VISION_TOWER = re.compile(r"^model\.(vision_tower|multi_modal_projector)\.")


def has_text_only_class(model_config: Any) -> bool:
    """Whether `AutoModelForCausalLM` would load this model without its vision tower."""
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_config.model_type, "")
    return vision_of(model_config) is not None and name.endswith("ForCausalLM")


def text_only_name(name: str) -> str:
    return name.replace(WHOLE, TEXT_ONLY, 1)


def adapts_experts(names: Collection[str]) -> bool:
    return any(map(_EXPERT_ADAPTER.search, names))


def stored_names(names: Collection[str], stored: Collection[str]) -> dict[str, str] | None:
    """Each tensor's name in a checkpoint, or None if that is of another model.

    rollwise 0.1 stored Qwen3.5 as a causal LM, stored Gemma 3's vision tower though it never changed, and had no
    adapters on experts. Those start as new, and so with no effect.
    """
    found = {name: name if name in stored else text_only_name(name) for name in names}
    missing = {name for name, own in found.items() if own not in stored}
    if not all(map(_EXPERT_ADAPTER.search, missing)) or not all(
        map(_VISION_TOWER.match, {*stored} - {*found.values()})
    ):
        return None
    return {name: own for name, own in found.items() if name not in missing}
