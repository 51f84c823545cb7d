"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.experts import unwrapped
from rollwise.kernels.stochastic_rounding import rounded_under_autocast
from rollwise.models.blocks.attention import Attention
from rollwise.models.blocks.block import Block, Norm
from rollwise.models.blocks.experts import Experts
from rollwise.models.decoder import Decoder


class ClampedExperts(Experts):
    inputs_first = True

    def down(self, ends: Tensor, experts: Tensor, gate_up: Tensor, shares: Tensor) -> Tensor:
        bias = rounded_under_autocast(unwrapped(self.module.experts).gate_up_proj_bias)
        out: Tensor = self.projections["down_proj"](ends, partial(self._activation, experts), gate_up, bias, shares)
        return out

    def finish(self, out: Tensor, rows: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        bias = rounded_under_autocast(unwrapped(self.module.experts).down_proj_bias).float()
        with torch.autocast(out.device.type, enabled=False):
            return out.addmm(shares.new_zeros(len(out), len(bias)).scatter(1, chosen, shares), bias)

    def _activation(self, experts: Tensor, gate_up: Tensor, bias: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
        module = unwrapped(self.module.experts)
        gate, up = (gate_up + bias.float().index_select(0, experts)).unflatten(1, (-1, 2)).unbind(2)
        gate, up = gate.clamp(max=module.limit), up.clamp(-module.limit, module.limit)
        out: Tensor = gate * (module.alpha * gate).sigmoid() * (up + 1) * shares
        return out.to(dtype)


class GptOss(Decoder):
    model_types = frozenset({"gpt_oss"})

    def blocks(self, layer: Any) -> list[Block]:
        attention = layer.self_attn
        return [
            Attention(attention, Norm(layer.input_layernorm), window=attention.sliding_window, has_sinks=True),
            ClampedExperts(layer.mlp, layer.mlp.router, Norm(layer.post_attention_layernorm)),
        ]

    def rope(self, decoder: Any, hidden: Tensor, positions: Tensor) -> dict[str | None, tuple[Tensor, Tensor]]:
        cos, sin = super().rope(decoder, hidden, positions)[None]  # for half of a head's dimensions
        return {None: (cos.repeat(1, 2), sin.repeat(1, 2))}
