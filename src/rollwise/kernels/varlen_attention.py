"""Causal attention over concatenated sequences of different lengths. A sequence's queries are its last tokens."""

import functools
import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rollwise.kernels.attention import causal_mask, masked_attention
from rollwise.kernels.transfers import to_device

# The kernel always takes fewer KV heads than query heads. Newer torch refuses them without this argument.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class VarlenAttention:
    """Queries and outputs are [1, heads, tokens, head_dim]. Keys and values are [tokens, kv_heads, head_dim]."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> None:
        self.queries, self.keys = queries, keys
        self.query_starts, self.key_starts = (
            to_device([0, *accumulate(counts)], device, torch.int32) for counts in (queries, keys)
        )

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        implementation = self.flash if supports_flash(query, values) else self.per_sequence
        return implementation(query, keys.to(query.dtype), values.to(query.dtype), scale, window)

    def flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        layout = self.query_starts, self.key_starts, max(self.queries), max(self.keys)
        window_size = -1 if window is None else window - 1, 0
        out = varlen_attn(query[0].transpose(0, 1), keys, values, *layout, scale=scale, window_size=window_size, **_GQA)
        assert isinstance(out, Tensor)
        return out.transpose(0, 1)[None]

    def per_sequence(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        per_sequence = (tensor.transpose(0, 1)[None].split(self.keys, dim=2) for tensor in (keys, values))
        outputs = [
            masked_attention(
                one_query, key, value, scale, causal_mask(one_query.shape[2], key.shape[2], window, key.device)
            )
            for one_query, key, value in zip(query.split(self.queries, dim=2), *per_sequence, strict=True)
        ]
        return torch.cat(outputs, dim=2)


def supports_flash(query: Tensor, value: Tensor) -> bool:
    return query.dtype == torch.bfloat16 and _flash_works(query.device, query.shape[-1], value.shape[-1])


@functools.cache
def _flash_works(device: torch.device, key_size: int, value_size: int) -> bool:
    """Tests flash attention once against masked SDPA, since it needs a recent GPU and a supported head size."""
    varlen, generator = VarlenAttention([5, 2, 1], [5, 4, 3], device), torch.Generator().manual_seed(0)
    shapes = (1, 4, 8, key_size), (12, 2, key_size), (12, 2, value_size)
    query, keys, values = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes)
    try:
        errors = [
            varlen.flash(query, keys, values, key_size**-0.5, window)
            - varlen.per_sequence(query, keys, values, key_size**-0.5, window)
            for window in (None, 2)
        ]
    except RuntimeError:
        return False
    return bool(torch.stack(errors).abs().max() < 0.1)
