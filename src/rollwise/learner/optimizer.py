"""AdamW with a schedule, clipping, and a measure of how far the weights moved."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from rollwise.config.schema import OptimizerSettings
from rollwise.kernels.adamw import AdamW
from rollwise.learner.data_parallel import DataParallelGroup, local_shard


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """`step` counts from 1. Neither the first step nor the last has a rate of zero."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    return (
        settings.lr
        * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    )


class Optimizer:
    """Each rank updates its own shard. The norms are those of the whole model."""

    def __init__(self, weights: Mapping[str, Tensor], settings: OptimizerSettings, dp_group: DataParallelGroup) -> None:
        self.weights, self.settings, self.dp_group = weights, settings, dp_group

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """Adam's moments and step counts. They are made at first use, as evaluation does not need them."""
        state = {}
        for name, weight in self.weights.items():
            state[f"{name}:mean"], state[f"{name}:square"] = torch.zeros_like(weight), torch.zeros_like(weight)
            state[f"{name}:steps"] = local_shard(weight).new_zeros(())
        return state

    def clear_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def gradient_norm(self) -> float:
        return self._norm(
            [local_shard(weight.grad).norm() for weight in self.weights.values() if weight.grad is not None]
        )

    def snapshot(self) -> dict[str, Tensor]:
        return {name: local_shard(weight).clone() for name, weight in self.weights.items()}

    def distance_from(self, start: Mapping[str, Tensor]) -> float:
        return self._norm([torch.dist(local_shard(weight), start[name]) for name, weight in self.weights.items()])

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> float:
        """Clips and updates one tensor at a time, so the norm of the change, which it returns, needs no model copy."""
        settings, moves = self.settings, []
        shrink = max(gradient_norm / (settings.max_grad_norm or math.inf), 1.0)
        adamw = AdamW(lr, settings.betas, settings.weight_decay, shrink)
        for name, weight in self.weights.items():
            if weight.grad is not None:
                mean, square = (local_shard(self.state[f"{name}:{moment}"]) for moment in ("mean", "square"))
                steps = self.state[f"{name}:steps"]
                moves.append(adamw.update_(local_shard(weight), local_shard(weight.grad), mean, square, steps))
                weight.grad = None
        return self._norm(moves)

    def _norm(self, norms: list[Tensor]) -> float:
        return math.hypot(*self.dp_group.all_gather(float(torch.stack(norms).double().norm()) if norms else 0.0))
