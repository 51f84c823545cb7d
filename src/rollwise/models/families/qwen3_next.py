"""Qwen3-Next. It has the layers of Qwen3.5, with the linear attention's inputs laid out by head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollwise.models.blocks.delta_net import GatedDeltaNet
from rollwise.models.families.qwen3_5 import Qwen35


class InterleavedDeltaNet(GatedDeltaNet):
    input_layers = ("in_proj_qkvz", "in_proj_ba")

    def separate(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        heads, key_dim = self.module.num_k_heads, self.module.head_k_dim
        qkvz, ba = (each.unflatten(1, (heads, -1)) for each in projected)
        parts = *qkvz.split([key_dim] * 2 + [self.module.value_dim // heads] * 2, 2), *ba.chunk(2, 2)
        query, key, value, *rest = (each.flatten(1) for each in parts)
        return [torch.cat([query, key, value], 1), *rest]


class Qwen3Next(Qwen35):
    model_types = frozenset({"qwen3_next"})
    multimodal_rope = False
    delta_net = InterleavedDeltaNet
