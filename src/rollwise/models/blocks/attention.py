"""Softmax attention with RoPE."""

from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.fused_ops import apply_rope
from rollwise.kernels.projections import TrainableProjection
from rollwise.kernels.stochastic_rounding import rounded_under_autocast
from rollwise.models.blocks.block import Block, Footprint, ForwardPass, Norm


class Attention(Block):
    def __init__(
        self,
        module: Any,
        norm: Norm,
        *,
        window: int | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
        output: str = "o_proj",
        gated: bool = False,
        has_sinks: bool = False,
        rope: str | None = None,
    ) -> None:
        """With `gated`, q_proj also gives each head a gate for its output. `rope` is a key of `ForwardPass.rope`."""
        self.module, self.norm, self.window, self.qk_norms = module, norm, window, qk_norms
        self.gated, self.has_sinks, self.rope = gated, has_sinks, rope
        self.query_size, self.kv_size = getattr(module, output).in_features, module.k_proj.out_features
        self.projections = {
            "qkv": TrainableProjection(module, ("q_proj", "k_proj", "v_proj")),
            "output": TrainableProjection(module, (output,)),
        }

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        tokens, head_dim = len(hidden), self.module.head_dim
        query, key, value = self.projections["qkv"](self.norm, hidden, self.norm.weight())
        if self.gated:
            query, gate = query.unflatten(1, (-1, 2, head_dim)).unbind(2)
        if self.qk_norms:
            query, key = (norm.of(rows, value.dtype) for norm, rows in zip(self.qk_norms, (query, key), strict=True))
        query, key = (_rotated(rows.view(tokens, -1, head_dim), *inputs.rope[self.rope]) for rows in (query, key))
        query, key, value = (rows.view(1, tokens, -1, head_dim).transpose(1, 2) for rows in (query, key, value))
        sinks = rounded_under_autocast(self.module.sinks) if self.has_sinks else None
        attended = inputs.attend(query, key, value, self.module.scaling, self.window, sinks)
        attended = attended.transpose(1, 2).reshape(tokens, -1)
        project = self.projections["output"]
        out: Tensor = (project(_gated, attended, gate) if self.gated else project(Tensor.to, attended))[0]
        return out

    def footprint(self) -> Footprint:
        query_and_key = self.query_size + self.kv_size
        return Footprint(
            saved=query_and_key * bool(self.qk_norms) + 2 * self.query_size * self.gated,
            saved_float32=self.norm.size,
            saved_attention=2 * query_and_key,
            backward=3 * self.norm.size + 4 * query_and_key,
            kv_cache=2 * self.kv_size,
        )


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [tokens, heads, head_dim]. Some models rotate only the first dimensions of each head."""
    size = cos.shape[1]
    if size == heads.shape[2]:
        return apply_rope(heads.flatten(1), cos, sin)
    first, rest = heads.split([size, heads.shape[2] - size], 2)
    return torch.cat([apply_rope(first.flatten(1), cos, sin).view(first.shape), rest], 2)


def _gated(attended: Tensor, gate: Tensor, dtype: torch.dtype) -> Tensor:
    return (attended * gate.sigmoid().flatten(1)).to(dtype)
