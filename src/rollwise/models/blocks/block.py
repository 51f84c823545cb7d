"""What all blocks have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.attention import AttentionFn
from rollwise.kernels.fused_ops import rms_norm
from rollwise.kernels.recurrence import Recurrence
from rollwise.kernels.stochastic_rounding import rounded_under_autocast


class ForwardPass:
    """The inputs of one pass, and what its layers share. The learner and the sampler each bring their own attention."""

    def __init__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        recur: Recurrence | None = None,
        images: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.tokens = tokens  # [tokens]
        self.positions = positions  # [tokens], or [3, tokens] for multimodal RoPE
        self.attend, self.recur = attend, recur
        self.images = images  # the indexes of the image tokens, and their features [image tokens, depth, hidden]
        self.rope: dict[str | None, tuple[Tensor, Tensor]] = {}  # cos and sin [tokens, rotated dims], by layer type
        self.routes: dict[Block, Tensor] = {}  # each mixture of experts adds a hash of each token's chosen experts
        self.wanted: Tensor | None = None  # the tokens whose final hidden states are needed; by default, all

    def stacked_routes(self) -> Tensor:
        """[tokens, layers with experts]."""
        if not self.routes:
            return self.tokens.new_empty((len(self.tokens), 0), dtype=torch.int16)
        return torch.stack(list(self.routes.values()), 1)


@dataclass(frozen=True)
class Footprint:
    """The memory of a block, or of several, in values. All but `state` are for one token."""

    saved: int = 0  # for the backward pass, in the compute dtype
    saved_float32: int = 0
    saved_attention: int = 0  # in the dtype of the KV cache
    backward: int = 0  # float32 temporaries of its backward pass
    kv_cache: int = 0
    state: int = 0  # float32 recurrent state, for one sequence


class Block(ABC):
    """One residual branch of a layer. The sampler replaces its `projections` with frozen ones."""

    projections: dict[str, Any]
    routes_tokens = False  # whether it is a mixture of experts
    mixes_tokens = True  # if False, it may be given only some of the tokens

    @abstractmethod
    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        """What it adds to the residual stream `hidden` [tokens, hidden]."""

    @abstractmethod
    def footprint(self) -> Footprint: ...

    def advice(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """A notice, if it could be quicker on this device."""
        return None


@dataclass(frozen=True)
class Norm:
    """An RMSNorm. Its weight is passed in, so that a projection can compute it again in the backward pass."""

    module: Any
    zero_centered: bool = False  # it scales by 1 + weight

    @property
    def size(self) -> int:
        return len(self.module.weight)

    @property
    def eps(self) -> float:
        return float(self.module.eps if self.zero_centered else self.module.variance_epsilon)

    def weight(self) -> Tensor:
        weight = rounded_under_autocast(self.module.weight)
        return weight.float() + 1 if self.zero_centered else weight

    def __call__(self, rows: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return rms_norm(rows, weight, self.eps, dtype)

    def of(self, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Normalises each run of `size` values, such as each head."""
        return self(rows.reshape(-1, self.size), self.weight(), dtype).view(len(rows), -1)
