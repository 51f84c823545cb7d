"""Registers our attention with transformers' AttentionInterface, so that models use it unmodified."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

ATTN_IMPLEMENTATION = "rollwise"


class AttentionFn(Protocol):
    """The attention of one forward pass, called once per layer. Tensors are [1, heads, tokens, head_dim]."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        """`sinks` [heads] are scores of one more key, which every token sees and whose value is zero."""


def _dispatch(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollwise_attend: AttentionFn,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # Refused here, since the short start-up check could miss a soft cap that only affects large scores.
    if attention_mask is not None or others.get("softcap") is not None or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a bias, a soft cap or sinks")
    # Under autocast, RoPE leaves queries and keys in float32 while the values are bfloat16.
    query, key = query.to(value.dtype), key.to(value.dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return rollwise_attend(query, key, value, scale, sliding_window).transpose(1, 2).to(value.dtype).contiguous(), None


AttentionInterface.register(ATTN_IMPLEMENTATION, _dispatch)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """`query` is [1, heads, queries, head_dim], `key` and `value` [1, kv_heads, keys, head_dim]. True is visible."""
    if sinks is not None:
        return _with_sinks(query, key, value, scale, mask, sinks)
    if query.is_cuda:  # CUDA's SDPA kernels do not support a mask and GQA together
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda)


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor, sinks: Tensor) -> Tensor:
    """SDPA has no sinks. So the heads get more dimensions, in which the queries meet only one more key."""
    size, more = query.shape[3], 8  # its kernels need a multiple of 8
    scores = (sinks / scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], more)
    key, value = (pad(each, (0, more, 0, 1)) for each in (key, value))
    key[:, :, -1, size] = 1
    out = masked_attention(torch.cat([query, scores], 3), key, value, scale, pad(mask, (0, 1), value=True))
    return out[..., :-more]


def causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """A [queries, keys] mask aligned at the bottom right: the queries are the last tokens of the sequence."""
    if window is None or window >= keys:
        return causal_lower_right(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return visible.tril_(keys - queries).triu_(keys - queries - window + 1)
