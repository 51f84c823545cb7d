"""Gemma 3: a norm before and after each block, and RoPE that differs between local and global layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollwise.models.blocks.attention import Attention
from rollwise.models.blocks.block import Block, Footprint, ForwardPass, Norm
from rollwise.models.blocks.mlp import GatedMLP
from rollwise.models.decoder import Decoder
from rollwise.models.vision import Vision


class PostNormed(Block):
    def __init__(self, block: Block, norm: Norm) -> None:
        self.block, self.norm, self.projections = block, norm, block.projections
        self.mixes_tokens = block.mixes_tokens

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        return self.norm.of(self.block(hidden, inputs))

    def footprint(self) -> Footprint:
        inner = self.block.footprint()
        return replace(inner, saved=inner.saved + self.norm.size)


class Gemma3(Decoder):
    model_types = frozenset({"gemma3_text"})

    @staticmethod
    def supports(config: Any) -> bool:
        unusual = config.attn_logit_softcapping or config.use_bidirectional_attention
        return config.hidden_activation == "gelu_pytorch_tanh" and not unusual

    def blocks(self, layer: Any) -> list[Block]:
        module = layer.self_attn
        attention = Attention(
            module,
            _norm(layer.input_layernorm),
            window=module.sliding_window,
            qk_norms=(_norm(module.q_norm), _norm(module.k_norm)),
            rope=self.config.layer_types[module.layer_idx],
        )
        mlp = GatedMLP(layer.mlp, _norm(layer.pre_feedforward_layernorm), activation=_gelu_gate)
        return [
            PostNormed(attention, _norm(layer.post_attention_layernorm)),
            PostNormed(mlp, _norm(layer.post_feedforward_layernorm)),
        ]

    def embed(self, decoder: Any, tokens: Tensor) -> Tensor:
        return super().embed(decoder, tokens).mul(self.config.hidden_size**0.5)

    def rope(self, decoder: Any, hidden: Tensor, positions: Tensor) -> dict[str | None, tuple[Tensor, Tensor]]:
        angles = {kind: decoder.rotary_emb(hidden, positions[None], kind) for kind in set(self.config.layer_types)}
        return {kind: (cos[0], sin[0]) for kind, (cos, sin) in angles.items()}

    def final_norm(self, decoder: Any) -> Norm:
        return _norm(decoder.norm)


class Gemma3Vision(Vision):
    model_types = frozenset({"gemma3"})
    bidirectional = True


def _norm(module: Any) -> Norm:
    return Norm(module, zero_centered=True)


def _gelu_gate(gate: Tensor, up: Tensor, _: torch.dtype) -> Tensor:
    return torch.nn.functional.gelu(gate, approximate="tanh") * up
