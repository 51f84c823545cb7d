"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.projections import TrainableProjection
from rollwise.kernels.recurrence import Recurrence
from rollwise.kernels.stochastic_rounding import rounded_under_autocast
from rollwise.models.blocks.attention import Attention
from rollwise.models.blocks.block import Block, Footprint, ForwardPass, Norm
from rollwise.models.blocks.mlp import GatedMLP
from rollwise.models.decoder import Decoder


class ShortConv(Block):
    def __init__(self, module: Any, norm: Norm) -> None:
        self.conv, self.norm = module.conv, norm
        self.projections = {name: TrainableProjection(module, (name,)) for name in ("in_proj", "out_proj")}

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        assert inputs.recur is not None
        (projected,) = self.projections["in_proj"](self.norm, hidden, self.norm.weight())
        weight = rounded_under_autocast(self.conv.weight)
        bias = hidden.new_zeros(()) if self.conv.bias is None else rounded_under_autocast(self.conv.bias)
        out: Tensor = self.projections["out_proj"](partial(_gated_conv, inputs.recur), projected, weight, bias)[0]
        return out

    def footprint(self) -> Footprint:
        size, width = self.norm.size, self.conv.kernel_size[0]
        return Footprint(saved=3 * size, saved_float32=size, backward=(10 + width) * size, state=size * (width - 1))


def _gated_conv(recur: Recurrence, projected: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    input_gate, output_gate, rows = projected.chunk(3, 1)
    return (output_gate * (recur.conv(input_gate * rows, weight[:, 0]) + bias)).to(dtype)


class Lfm2(Decoder):
    model_types = frozenset({"lfm2"})

    @staticmethod
    def supports(config: Any) -> bool:
        return True

    def blocks(self, layer: Any) -> list[Block]:
        norm, mlp = Norm(layer.operator_norm), GatedMLP(layer.feed_forward, Norm(layer.ffn_norm), ("w1", "w3", "w2"))
        if hasattr(layer, "conv"):
            return [ShortConv(layer.conv, norm), mlp]
        qk_norms = Norm(layer.self_attn.q_layernorm), Norm(layer.self_attn.k_layernorm)
        return [Attention(layer.self_attn, norm, qk_norms=qk_norms, output="out_proj"), mlp]

    def final_norm(self, decoder: Any) -> Norm:
        return Norm(decoder.embedding_norm)
