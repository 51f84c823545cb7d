"""Qwen3.5: Gated DeltaNet in most layers, gated attention in the rest, and dense or with a mixture of experts."""

from typing import Any

from rollwise.models.blocks.attention import Attention
from rollwise.models.blocks.block import Block, Norm
from rollwise.models.blocks.delta_net import GatedDeltaNet
from rollwise.models.blocks.experts import ExpertsWithShared
from rollwise.models.blocks.mlp import GatedMLP
from rollwise.models.decoder import Decoder
from rollwise.models.vision import Vision


class Qwen35(Decoder):
    model_types = frozenset({"qwen3_5_text", "qwen3_5_moe_text"})
    multimodal_rope = True
    delta_net = GatedDeltaNet

    def blocks(self, layer: Any) -> list[Block]:
        mlp, norm = layer.mlp, _norm(layer.post_attention_layernorm)
        feed_forward = ExpertsWithShared(mlp, mlp.gate, norm) if hasattr(mlp, "experts") else GatedMLP(mlp, norm)
        if hasattr(layer, "linear_attn"):
            return [self.delta_net(layer.linear_attn, _norm(layer.input_layernorm)), feed_forward]
        qk_norms = _norm(layer.self_attn.q_norm), _norm(layer.self_attn.k_norm)
        return [Attention(layer.self_attn, _norm(layer.input_layernorm), qk_norms=qk_norms, gated=True), feed_forward]

    def final_norm(self, decoder: Any) -> Norm:
        return _norm(decoder.norm)


class Qwen35Vision(Vision):
    model_types = frozenset({"qwen3_5", "qwen3_5_moe"})


def _norm(module: Any) -> Norm:
    return Norm(module, zero_centered=True)
