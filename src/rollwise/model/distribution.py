"""The distribution that tokens are drawn from. The sampler and the learner share this one definition."""

from dataclasses import dataclass

import torch
from torch import Tensor

LIKELY_TOKENS = 256  # top-p nearly always ends among these, which spares sorting the vocabulary


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0

    @property
    def is_cut(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    def kept(self, probabilities: Tensor) -> Tensor:
        """Which tokens top-k and then top-p leave, for each row. Ties at the edge all stay."""
        vocabulary = probabilities.shape[-1]
        largest = probabilities.topk(min(self.top_k or LIKELY_TOKENS, vocabulary)).values
        if self.top_p == 1:
            return probabilities >= largest[:, -1:]
        mass = self.top_p * (largest.sum(-1, keepdim=True) if self.top_k else 1.0)
        if not self.top_k and bool((largest.sum(-1, keepdim=True) < mass).any()):
            largest = probabilities.sort(descending=True).values
        edge = (largest.cumsum(-1) < mass).sum(-1, keepdim=True).clamp(max=largest.shape[-1] - 1)
        return probabilities >= torch.gather(largest, -1, edge)
