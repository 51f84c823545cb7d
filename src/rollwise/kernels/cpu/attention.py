"""Wraps tree_attention.c and paged_attention.c. Inputs are [1, heads, tokens, head_dim]; outputs are float32."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import call, empty_float32, head_args

NO_WINDOW = 2**30
MAX_PARTS = 8  # each part is a separate buffer for the key and value gradients


def window_arg(window: int | None) -> int:
    return min(window or NO_WINDOW, NO_WINDOW)


def _shape_args(query: Tensor, key: Tensor, scale: float, window: int | None) -> tuple[float, ...]:
    _, heads, tokens, head_dim = query.shape
    return tokens, key.shape[1], heads // key.shape[1], head_dim, window_arg(window), scale


def _empty_like(query: Tensor) -> Tensor:
    """Shaped like `query`, but token-major in memory, which is the layout that o_proj reads."""
    return empty_float32(1, query.shape[2], query.shape[1], query.shape[3]).transpose(1, 2)


def _head_args(*tensors: Tensor) -> list[Tensor | int]:
    return [part for tensor in tensors for part in head_args(tensor)]


def _add_sinks_(out: Tensor, lse: Tensor, sinks: Tensor, kv_heads: int) -> Tensor:
    """A sink is one more term in the softmax's sum. Returns the weight that it takes, [heads, tokens]."""
    lse, sinks = lse.view(kv_heads, out.shape[2], -1).mT, sinks.float().view(kv_heads, -1, 1)
    kept, taken = (lse - sinks).sigmoid().flatten(0, 1), (sinks - lse).sigmoid().flatten(0, 1)
    out.mul_(kept[..., None])
    lse.copy_(lse.logaddexp(sinks))
    return taken


class TreeAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tree: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """`tree` is [2, tokens]: `Pack.subtree_end` and `Pack.positions`."""
        out, lse = _empty_like(query), empty_float32(query.shape[1] * query.shape[2])
        ctx.tree = *tree.unbind(), *_shape_args(query, key, scale, window)
        call("tree_attention", *_head_args(query, key, value, out), lse, *ctx.tree)
        ctx.sink_weights = None if sinks is None else _add_sinks_(out, lse, sinks, key.shape[1])
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse = ctx.saved_tensors
        _, kv_heads, tokens, head_dim = key.shape
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, kv_heads), MAX_PARTS)
        d_query, by_part = _empty_like(query), empty_float32(2, parts, tokens, kv_heads, head_dim).zero_()
        tensors = *_head_args(query, key, value, out, d_out, d_query), *by_part.unbind()
        call("tree_attention_backward", *tensors, parts, lse, *ctx.tree)
        d_key, d_value = by_part.sum(1, keepdim=True).transpose(2, 3)
        d_sinks = None if ctx.sink_weights is None else -((out * d_out).sum(3)[0] * ctx.sink_weights).sum(1)
        return d_query, d_key, d_value, d_sinks, None, None, None


def table_args(
    cache: Sequence[Tensor], block_size: int, block_tables: Tensor, by_token: Tensor, copies: Tensor
) -> tuple[Tensor | int, ...]:
    return cache[0].shape[1], block_size, block_tables, by_token, copies, copies.shape[1]


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    cache: Sequence[Tensor],
    block_size: int,
    block_tables: Tensor,
    by_token: Tensor,
    copies: Tensor,
) -> Tensor:
    """Writes the new keys and values to the cache, and attends to it.

    `cache` is one layer's keys and values, [kv_heads, slots, head_dim]. paged_attention.c describes the tables.
    """
    out, lse = _empty_like(query), empty_float32(query.shape[1] * query.shape[2])
    tables = table_args(cache, block_size, block_tables, by_token, copies)
    shape = _shape_args(query, key, scale, window)
    call("paged_attention", *_head_args(query, key, value, out), lse, *cache, *tables, *shape)
    if sinks is not None:
        _add_sinks_(out, lse, sinks, key.shape[1])
    return out
