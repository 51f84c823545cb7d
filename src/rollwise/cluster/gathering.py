"""Puts sharded weights together, one at a time. Every rank must go through all of them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from rollwise.model.lora import merged, plain_name, rounded_fairly
from rollwise.model.policy import Policy

Whole = Iterator[tuple[list[str], Tensor]]  # a tied weight has several names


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
        yield [plain_name(name) for name in own], whole


def whole_adapter(policy: Policy) -> dict[str, Tensor]:
    return {name: _whole(weight).cpu() for name, weight in policy.trained.items()}


def _whole(weight: Any) -> Tensor:
    whole: Tensor = weight.detach().full_tensor()
    return whole


class _Merging(torch.nn.Module):
    def __init__(self, adapted: Any) -> None:
        super().__init__()
        self.adapted = adapted

    def forward(self) -> Any:
        return merged(self.adapted)


def _merged(adapted: torch.nn.Module) -> Tensor:
    merging = _Merging(adapted)
    whole: Tensor = functional_call(merging, {name: _whole(weight) for name, weight in merging.named_parameters()})
    return whole
