"""Llama, and the dense models that differ from it only in biases, sliding windows and norms on queries and keys."""

from typing import Any

from rollwise.models.blocks.attention import Attention
from rollwise.models.blocks.block import Block, Norm
from rollwise.models.blocks.mlp import GatedMLP
from rollwise.models.decoder import Decoder


class Llama(Decoder):
    model_types = frozenset({"llama", "mistral", "qwen2", "qwen3"})

    def blocks(self, layer: Any) -> list[Block]:
        return [self.attention(layer), self.mlp(layer.mlp, Norm(layer.post_attention_layernorm))]

    def attention(self, layer: Any) -> Block:
        module = layer.self_attn
        window = getattr(self.config if self.config.model_type == "mistral" else module, "sliding_window", None)
        qk_norms = (Norm(module.q_norm), Norm(module.k_norm)) if hasattr(module, "q_norm") else None
        return Attention(module, Norm(layer.input_layernorm), window=window, qk_norms=qk_norms)

    def mlp(self, module: Any, norm: Norm) -> Block:
        return GatedMLP(module, norm)
