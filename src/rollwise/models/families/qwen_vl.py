"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a Qwen language model with multimodal RoPE."""

from typing import Any

from torch import Tensor

from rollwise.models.families.qwen3_moe import Qwen3Moe
from rollwise.models.vision import Vision, rows_of


class QwenVL(Qwen3Moe):
    model_types = frozenset({"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"})
    multimodal_rope = True


class Qwen2Vision(Vision):
    model_types = frozenset({"qwen2_vl", "qwen2_5_vl"})


class Qwen3Vision(Vision):
    model_types = frozenset({"qwen3_vl", "qwen3_vl_moe"})

    def features(self, output: Any) -> list[Tensor]:
        """DeepStack: features from inside the tower are added after the language model's first layers."""
        return [*super().features(output), *map(rows_of, output.deepstack_features)]
