"""Weights on their way from learners to samplers, through Ray's object store. The driver holds only references."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
import torch
from torch import Tensor

from rollwise.cluster.gathering import Whole
from rollwise.learning.team import Team

BUCKET_BYTES = 2**28


def publish(weights: Whole, team: Team) -> dict[int, Any]:
    """The ranks take turns to keep a bucket. Returns references to this rank's, by their place among all."""
    own: dict[int, list[Any]] = {}
    index = filled = 0
    for names, weight in weights:
        if filled and filled + weight.nbytes > BUCKET_BYTES:
            index, filled = index + 1, 0
        filled += weight.nbytes
        if index % team.size == team.rank:  # as numpy bytes, which Ray shares without a copy
            raw = weight.cpu().contiguous().view(-1).view(torch.uint8).numpy()
            own.setdefault(index, []).append((names, raw, weight.dtype, weight.shape))
    return {index: ray.put(own.pop(index)) for index in list(own)}


@dataclass(frozen=True)
class Buckets:
    """One version of the weights. It lasts as long as this does, so a restarted sampler can have it again."""

    references: list[Any]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        # All are asked for at once, so that every learner's machine sends. A machine's samplers share one copy.
        for bucket in ray.get(self.references):
            for names, raw, dtype, shape in bucket:
                with warnings.catch_warnings(action="ignore"):  # that it is read-only
                    weight = torch.from_numpy(raw).view(dtype).view(shape)
                yield from ((name, weight) for name in names)
