"""Puts sharded weights together, one at a time. Every rank must go through all of them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.func import functional_call

from rollwise.config.schema import ModelSettings
from rollwise.model import loading
from rollwise.model.lora import rounded_fairly
from rollwise.model.policy import Policy

Whole = Iterator[tuple[list[str], Tensor]]  # a tied weight has several names

MODEL_FILE_SIZE = "5GB"


def whole_weights(policy: Policy, dtype: torch.dtype) -> Whole:
    """With any adapter merged in, under the plain model's names."""
    model = policy.network.model
    names: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if policy.adapter is None or name not in policy.trained:
            names.setdefault(weight, []).append(name)
    for weight, own in names.items():
        if own[0].endswith(".base_layer.weight"):
            adapted = model.get_submodule(own[0].removesuffix(".base_layer.weight"))
            whole = rounded_fairly(_merged(adapted), dtype)
        else:
            whole = _whole(weight.detach().to(dtype))
        yield [name.replace(".base_layer.", ".") for name in own], whole


def whole_adapter(policy: Policy) -> dict[str, Tensor]:
    return {name: _whole(weight).cpu() for name, weight in policy.trained.items()}


def save_model(weights: Whole, settings: ModelSettings, folder: Path) -> None:
    """Goes by way of files, so that memory holds one weight at a time and transformers still writes the model."""
    model = loading.map_weights(settings, torch.float32)
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        for index, (names, weight) in enumerate(weights):
            save_file({"weight": weight.cpu().contiguous()}, file := Path(scratch, str(index)))
            model.get_parameter(names[0]).data = load_file(file)["weight"]
        model.save_pretrained(folder, max_shard_size=MODEL_FILE_SIZE)
        del model  # a network disk cannot delete files that are still mapped


def _whole(weight: Any) -> Tensor:
    whole: Tensor = weight.detach().full_tensor()
    return whole


class _Merging(torch.nn.Module):
    def __init__(self, adapted: Any) -> None:
        super().__init__()
        self.adapted = adapted

    def forward(self) -> Any:
        return self.adapted.get_delta_weight("default").add_(self.adapted.get_base_layer().weight)


def _merged(adapted: torch.nn.Module) -> Tensor:
    merging = _Merging(adapted)
    merged: Tensor = functional_call(merging, {name: _whole(weight) for name, weight in merging.named_parameters()})
    return merged
