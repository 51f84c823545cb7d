"""Attention over packed sequences, plugged into unchanged transformers models."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollwise.model.packing import Branch, Pack

IMPLEMENTATION = "rollwise"
BLOCK_TOKENS = 192  # short branches share one call, up to this many queries


class Attend(Protocol):
    """One forward pass's attention, called once per layer. Tensors are [1, heads, tokens, head size]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor: ...


def _dispatch(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollwise_attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # A short start-up check could miss a cap that only large scores reach.
    if attention_mask is not None or others.get("softcap") is not None or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a bias, a soft cap or sinks")
    # Under autocast, the rotary tables leave queries and keys wider than the values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return rollwise_attend(query, key, value, scale, sliding_window).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor) -> Tensor:
    if query.is_cuda:  # CUDA's kernels that take a mask do not take grouped heads
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=not query.is_cuda)


def causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """For queries that are the last of the keys."""
    if window is None or window >= keys:
        return causal_lower_right(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return visible.tril_(keys - queries).triu_(keys - queries - window + 1)


@dataclass
class Block:
    """Neighbouring branches whose attention is one call."""

    branches: list[Branch]
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window; the layers share them

    def __post_init__(self) -> None:
        self.queries = np.arange(self.branches[0].start, self.branches[-1].end)
        self.keys = np.unique(np.concatenate([self.queries, *(branch.ancestors for branch in self.branches)]))

    def mask(self, pack: Pack, window: int | None, device: torch.device) -> Tensor:
        if window not in self.masks:
            self.masks[window] = self._make_mask(pack, window, device)
        return self.masks[window]

    def _make_mask(self, pack: Pack, window: int | None, device: torch.device) -> Tensor:
        if len(self.branches) == 1:
            return causal_mask(len(self.queries), len(self.keys), window, device)
        visible = np.concatenate(
            [
                np.isin(self.keys, branch.ancestors)
                | ((self.keys >= branch.start) & (self.keys <= np.arange(branch.start, branch.end)[:, None]))
                for branch in self.branches
            ]
        )
        if window is not None:
            visible &= pack.positions[self.queries, None] - pack.positions[self.keys] < window
        return torch.from_numpy(visible).to(device)


class TreeAttention:
    """Each packed token attends to its own sequence's earlier tokens, wherever they are stored."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        runs: list[list[Branch]] = []
        for branch in pack.branches:
            if not runs or branch.end - runs[-1][0].start > BLOCK_TOKENS:
                runs.append([])
            runs[-1].append(branch)
        self.pack = pack
        self.blocks = [Block(run) for run in runs]
        self.keys = torch.from_numpy(np.concatenate([block.keys for block in self.blocks])).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # One gather and one split for all blocks: slices would each cost a full-sized gradient.
        key_counts = [len(block.keys) for block in self.blocks]
        queries = query.split([len(block.queries) for block in self.blocks], dim=2)
        keys, values = (both[0].transpose(0, 1).index_select(0, self.keys).split(key_counts) for both in (key, value))
        outputs = [
            masked_attention(
                block_query,
                block_key.transpose(0, 1)[None],
                block_value.transpose(0, 1)[None],
                scale,
                block.mask(self.pack, window, query.device),
            ).transpose(1, 2)
            for block, block_query, block_key, block_value in zip(self.blocks, queries, keys, values, strict=True)
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)
