"""One AdamW update of one tensor: the C kernel where available, and torch's fused one otherwise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rollwise.kernels.cpu.library import call, empty_float32, has_c_kernels

EPSILON = 1e-8
SEGMENT = 8192  # squared changes that are summed in float32


@dataclass(frozen=True)
class AdamW:
    lr: float
    betas: tuple[float, float]
    weight_decay: float
    shrink: float  # the gradient is divided by this, to clip it

    def update_(self, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, steps: Tensor) -> Tensor:
        """Changes all but `gradient` in place, and returns the norm of the weight's change."""
        tensors = weight, gradient.contiguous(), mean, square
        if has_c_kernels(weight) and all(each.dtype == torch.float32 and each.is_contiguous() for each in tensors):
            return self._with_c_kernel(tensors, float(steps.add_(1)))
        before = weight.clone()
        adamw(
            [weight],
            [tensors[1]],
            [mean],
            [square],
            [],
            [steps],
            fused=True,
            grad_scale=weight.new_full((), self.shrink) if self.shrink > 1 else None,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=self.lr,
            weight_decay=self.weight_decay,
            eps=EPSILON,
            maximize=False,
        )
        moved: Tensor = before.sub_(weight).norm()
        return moved

    def _with_c_kernel(self, tensors: tuple[Tensor, ...], step: float) -> Tensor:
        (beta1, beta2), count = self.betas, tensors[0].numel()
        assert all(each.numel() == count for each in tensors)
        moves = empty_float32(math.ceil(count / SEGMENT))
        rates = 1 - self.lr * self.weight_decay, 1 - beta1, beta2, 1 - beta2
        corrections = self.lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
        call("adamw", *tensors, moves, count, SEGMENT, self.shrink, *rates, *corrections, EPSILON)
        return moves.sum().sqrt()
