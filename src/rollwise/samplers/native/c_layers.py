"""Runs all of a model's layers in one call of kernels/cpu/layers.c, if they are laid out as Llama's are."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rollwise.kernels.cpu.attention import table_args, window_arg
from rollwise.kernels.cpu.library import call, empty_float32
from rollwise.models.blocks.attention import Attention
from rollwise.models.blocks.block import Block, ForwardPass
from rollwise.models.blocks.mlp import GatedMLP, silu_gate
from rollwise.samplers.native.attention import PagedAttention
from rollwise.samplers.native.block_manager import BLOCK_SIZE
from rollwise.samplers.native.merged_linear import MergedLinear

Linears = Mapping[Block, Sequence[MergedLinear]]  # each block's projections, in order


class CLayers:
    """Takes the place of a decoder's `run_layers`, and leaves to that any pass that layers.c cannot do."""

    def __init__(self, decoder: Any, linears: Linears) -> None:
        self.in_python, self.first = decoder.run_layers, decoder.layers[0].blocks[0]
        self.layers = [
            (
                [norm.module.weight for norm in (attention.norm, mlp.norm, *(attention.qk_norms or ()))],
                [*linears[attention], *linears[mlp]],
                window_arg(attention.window),
            )
            for attention, mlp in (layer.blocks for layer in decoder.layers)
        ]

    @classmethod
    def of(cls, decoder: Any, linears: Linears) -> Self | None:
        layouts = {_layout(layer.blocks, linears) for layer in decoder.layers}
        return cls(decoder, linears) if len(layouts) == 1 and None not in layouts else None

    def __call__(self, hidden: Tensor, inputs: ForwardPass) -> Tensor:
        first, attend, wanted, head_dim = self.first, inputs.attend, inputs.wanted, self.first.module.head_dim
        cos, sin = inputs.rope[first.rope]
        is_plain = cos.shape[1] == head_dim and not inputs.images
        if not (is_plain and isinstance(attend, PagedAttention) and wanted is not None):
            out: Tensor = self.in_python(hidden, inputs)
            return out
        tokens, kv_heads = len(hidden), first.kv_size // head_dim
        table = self._table(attend, empty_float32(1, kv_heads, 0, head_dim))
        scratch = empty_float32(16 * call("layers_scratch_size", table, tokens, first.query_size // head_dim))
        hidden = hidden.float().clone()
        call(
            "run_layers",
            *(table, len(table), hidden, scratch, wanted, len(wanted)),
            *(cos.float().contiguous(), sin.float().contiguous()),
            *table_args(attend.cache.layers[0], BLOCK_SIZE, *attend.c_tables),
            *(tokens, kv_heads, first.query_size // first.kv_size, head_dim, first.module.scaling, first.norm.eps),
        )
        return hidden[: len(wanted)]

    def _table(self, attend: PagedAttention, like: Tensor) -> Tensor:
        """layers.c's Layer for each layer. It is made for each pass, since weights and the cache may have moved."""
        rows = []
        for index, (norms, linears, window) in enumerate(self.layers):
            tensors = [linear.prepacked.struct for linear in linears] + attend.cache.layer(index, like, like)
            pointers = [weight.data_ptr() for weight in norms] + [0] * (4 - len(norms))
            rows.append([*pointers, *[tensor.data_ptr() for tensor in tensors], window])
        return torch.tensor(rows, device="cpu")


def _layout(blocks: Sequence[Any], linears: Linears) -> tuple[object, ...] | None:
    """What layers.c needs to be the same in all layers. None for a layer with a feature that it lacks."""
    if [type(block) for block in blocks] != [Attention, GatedMLP]:
        return None
    attention, mlp = blocks
    qk_norms, head_dim = attention.qk_norms or (), attention.module.head_dim
    if (
        attention.gated
        or attention.has_sinks
        or mlp.activation is not silu_gate
        or any(norm.size != head_dim for norm in qk_norms)
        or any(norm.zero_centered or norm.eps != attention.norm.eps for norm in (attention.norm, mlp.norm, *qk_norms))
        or not all(linear.uses_c_kernel for block in blocks for linear in linears[block])
    ):
        return None
    sizes = attention.query_size, attention.kv_size, head_dim, mlp.size
    return *sizes, attention.module.scaling, attention.rope, attention.norm.eps
