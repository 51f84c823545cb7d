"""Adds the adapter under training to its frozen weights, one weight at a time, for a sampler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.experts import by_expert
from rollwise.kernels.nf4 import is_quantized
from rollwise.kernels.stochastic_rounding import cast_weight, stochastic_round
from rollwise.models.loading import Model


def adapted_layers(model: Model) -> dict[Tensor, Any]:
    """peft's layers, by the weight that each adapts."""
    return {_adapted_weight(layer): layer for layer in model.modules() if hasattr(layer, "lora_A")}


def _adapted_weight(layer: Any) -> Tensor:
    weight: Tensor = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
    return weight


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    """An adapted layer's weight with its adapter added, in float32."""
    weight = _adapted_weight(layer)
    merged: Tensor = (
        _experts_delta(layer, len(weight)) if weight.ndim == 3 else layer.get_delta_weight("default").float()
    )
    return merged.add_(cast_weight(weight, torch.float32) if is_quantized(weight) else weight)


def _experts_delta(layer: Any, experts: int) -> Tensor:
    """peft's own would round it to the dtype that the frozen weight is stored in."""
    lora_a, lora_b = by_expert(layer.lora_A["default"].weight, layer.lora_B["default"].weight, experts)
    delta = lora_a.mT @ lora_b if getattr(layer.get_base_layer(), "is_transposed", False) else lora_b.mT @ lora_a
    return delta.mul_(layer.scaling["default"])


def base_model_name(name: str) -> str:
    return name.replace(".base_layer", "")


def merged_weights(model: Model, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Every weight under its name in the base model, with its adapter merged in."""
    adapted = adapted_layers(model)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight in adapted:
            yield base_model_name(name), stochastic_round(merged_weight(adapted[weight]), dtype)
        elif ".lora_" not in name:
            yield base_model_name(name), cast_weight(weight, dtype) if is_quantized(weight) else weight.detach()
