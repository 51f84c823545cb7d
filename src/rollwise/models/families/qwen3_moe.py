"""Qwen3 with a mixture of experts."""

from typing import Any

from rollwise.models.blocks.block import Block, Norm
from rollwise.models.blocks.experts import Experts
from rollwise.models.families.llama import Llama


class Qwen3Moe(Llama):
    model_types = frozenset({"qwen3_moe"})

    def mlp(self, module: Any, norm: Norm) -> Block:
        return Experts(module, module.gate, norm) if hasattr(module, "experts") else super().mlp(module, norm)
