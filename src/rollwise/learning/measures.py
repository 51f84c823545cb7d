"""Adds up what the learner sees during a step."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from rollwise.algorithm.losses import LOG_RATIO_LIMIT
from rollwise.records.format import Row


class Measures:
    """Means over all values, however they were split into micro-batches."""

    def __init__(self) -> None:
        self.values: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor | float) -> None:
        self.values[name].append(torch.as_tensor(values).detach().float().reshape(-1))

    def add_mismatch(self, learner: Tensor, sampler: Tensor) -> None:
        gap = (learner - sampler).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        self.add("mismatch/kl", gap.expm1() - gap)
        self.add("mismatch/prob_gap", (learner.exp() - sampler.exp()).abs())

    def merge(self, other: "Measures") -> None:
        for name, values in other.values.items():
            self.values[name] += values

    def row(self) -> Row:
        joined = {name: torch.cat(values).double() for name, values in self.values.items()}
        row = {name: float(values.mean()) for name, values in joined.items()}
        if "ratio/mean" in joined:
            row["ratio/max"] = float(joined["ratio/mean"].max())
        return {name: value for name, value in row.items() if math.isfinite(value)}
