"""Weight sync: all-gathers the learner's shards one weight at a time, and sends them through Ray's object store."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.func import functional_call

from rollwise.distributed.shard_rounding import round_shard
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.learner.data_parallel import DataParallelGroup
from rollwise.models.merging import adapted_layers, base_model_name, merged_weight
from rollwise.models.policy import Policy

GatheredWeights = Iterator[tuple[list[str], Tensor]]  # a tied weight has several names


def gather_weights(policy: Policy, dtype: torch.dtype) -> GatheredWeights:
    """With any adapter merged in, under the plain model's names. Every rank must exhaust the iterator."""
    model = policy.network.model
    adapted = adapted_layers(model)
    names: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if policy.adapter is None or name not in policy.trained:
            names.setdefault(weight, []).append(name)
    for weight, own in names.items():
        if weight in adapted:
            whole = stochastic_round(_merged(adapted[weight]), dtype)
        else:
            whole = _full_tensor(_rounded(weight, dtype))
        yield [base_model_name(name) for name in own], whole


def gather_adapter(policy: Policy) -> dict[str, Tensor]:
    return {name: _full_tensor(weight).cpu() for name, weight in policy.trained.items()}


def _rounded(weight: Any, dtype: torch.dtype) -> Tensor:
    """Each rank rounds its own shard, so that half as much is sent."""
    own = round_shard(weight, dtype)
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def _full_tensor(weight: Any) -> Tensor:
    whole: Tensor = weight.detach().full_tensor()
    return whole


class _Merging(torch.nn.Module):
    def __init__(self, adapted: Any) -> None:
        super().__init__()
        self.adapted = adapted

    def forward(self) -> Any:
        return merged_weight(self.adapted)


def _merged(adapted: torch.nn.Module) -> Tensor:
    merging = _Merging(adapted)
    whole: Tensor = functional_call(
        merging, {name: _full_tensor(weight) for name, weight in merging.named_parameters()}
    )
    return whole


BUCKET_BYTES = 2**28


def publish(weights: GatheredWeights, dp_group: DataParallelGroup) -> dict[int, Any]:
    """Puts the weights in the object store, in buckets dealt out among the ranks. Returns this rank's, by index."""
    own: dict[int, list[Any]] = {}
    index = filled = 0
    for names, weight in weights:
        if filled and filled + weight.nbytes > BUCKET_BYTES:
            index, filled = index + 1, 0
        filled += weight.nbytes
        if index % dp_group.size == dp_group.rank:  # as numpy bytes, which Ray shares without a copy
            raw = weight.cpu().contiguous().view(-1).view(torch.uint8).numpy()
            own.setdefault(index, []).append((names, raw, weight.dtype, weight.shape))
    return {index: ray.put(own.pop(index)) for index in list(own)}


@dataclass(frozen=True)
class Buckets:
    """One version of the weights. The driver keeps it, so that a restarted sampler can load it again."""

    references: list[Any]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        # Fetched together, so that the learners' machines send in parallel. A machine's samplers share one copy.
        for bucket in ray.get(self.references):
            for names, raw, dtype, shape in bucket:
                with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only
                    weight = torch.from_numpy(raw).view(dtype).view(shape)
                yield from ((name, weight) for name in names)
