"""Attention over a packed prefix tree, where each token attends to the earlier tokens of its own sequence."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwise.kernels.attention import causal_mask, masked_attention
from rollwise.kernels.cpu import attention as c_attention
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.packing import Branch, Indices, Pack
from rollwise.kernels.transfers import to_device
from rollwise.kernels.varlen_attention import VarlenAttention, supports_flash

BLOCK_TOKENS = 192  # short branches share one call, up to this many queries
TILE_TOKENS = 1024


class TreeAttention:
    """Uses the C kernel, flash attention or masked SDPA: the first that applies. Layers share masks and indices."""

    def __init__(self, pack: Pack, device: torch.device, bidirectional_images: bool = False) -> None:
        self.pack, self.device = pack, device
        self.lookahead = pack.images.lookahead() if bidirectional_images and pack.images else None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        is_causal = self.lookahead is None
        if is_causal and has_c_kernels(query) and query.shape[3] == value.shape[3]:
            out: Tensor = c_attention.TreeAttentionFunction.apply(query, key, value, sinks, self._tree, scale, window)
        elif is_causal and sinks is None:
            out = (self._flash if supports_flash(query, value) else self._masked)(query, key, value, scale, window)
        else:
            out = self._tiled(query, key, value, scale, window, sinks)
        return out

    @functools.cached_property
    def _tree(self) -> Tensor:
        return torch.from_numpy(np.stack([self.pack.subtree_end, self.pack.positions]))

    @functools.cached_property
    def _flash(self) -> "FlashTreeAttention":
        return FlashTreeAttention(self.pack, self.device)

    @functools.cached_property
    def _masked(self) -> "MaskedTreeAttention":
        return MaskedTreeAttention(self.pack, self.device)

    @functools.cached_property
    def _tiled(self) -> "TiledTreeAttention":
        return TiledTreeAttention(self.pack, self.device, self.lookahead)


def _key_indices(block: list[Branch]) -> np.ndarray:
    """The keys that consecutive branches attend to. In depth-first order, the first one's ancestors cover them all."""
    return np.concatenate([block[0].ancestors, np.arange(block[0].start, block[-1].end)])


class FlashTreeAttention:
    """One call of variable-length flash attention, with each branch as a sequence."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        keys = [_key_indices([branch]) for branch in pack.branches]
        self.keys = to_device(np.concatenate(keys), device)
        self.varlen = VarlenAttention(
            [branch.end - branch.start for branch in pack.branches], list(map(len, keys)), device
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # Each branch gets a copy of its prefix, which can total many times the pack. Recompute it, do not save it.
        out: Tensor = checkpoint(
            self._attend, query, key, value, scale, window, use_reentrant=False, preserve_rng_state=False
        )
        return out

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = (_GatherRows.apply(tensor[0].transpose(0, 1), self.keys) for tensor in (key, value))
        return self.varlen(query, keys, values, scale, window)


class _GatherRows(torch.autograd.Function):
    """`index_select` whose backward pass sums the gradients of a row's copies in float32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, indexes: Tensor) -> Tensor:
        ctx.shape, ctx.indexes = rows.shape, indexes
        return rows.index_select(0, indexes)

    @staticmethod
    def backward(ctx: Any, d_gathered: Tensor) -> tuple[Tensor, None]:
        return d_gathered.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.indexes, d_gathered.float()), None


class MaskedTreeAttention:
    """One masked SDPA call for each block of consecutive branches."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.pack, self.device = pack, device
        self.blocks: list[list[Branch]] = []
        for branch in pack.branches:
            if not self.blocks or branch.end - self.blocks[-1][0].start > BLOCK_TOKENS:
                self.blocks.append([])
            self.blocks[-1].append(branch)
        keys = [_key_indices(block) for block in self.blocks]
        self.keys, self.key_counts = to_device(np.concatenate(keys), device), [len(each) for each in keys]
        self.masks: dict[int | None, list[Tensor]] = {}  # by window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self.masks:
            self.masks[window] = [self._mask(block, window) for block in self.blocks]
        # One gather and one split for all blocks: each slice would allocate a full-sized gradient.
        queries = query.split([block[-1].end - block[0].start for block in self.blocks], dim=2)
        keys, values = (
            tensor[0].transpose(0, 1).index_select(0, self.keys).to(query.dtype).split(self.key_counts)
            for tensor in (key, value)
        )
        outputs = [
            masked_attention(
                block_queries, block_keys.transpose(0, 1)[None], block_values.transpose(0, 1)[None], scale, mask
            )
            for block_queries, block_keys, block_values, mask in zip(
                queries, keys, values, self.masks[window], strict=True
            )
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)

    def _mask(self, block: list[Branch], window: int | None) -> Tensor:
        queries, keys = np.arange(block[0].start, block[-1].end)[:, None], _key_indices(block)
        if len(block) == 1:
            return causal_mask(len(queries), len(keys), window, self.device)
        visible = (keys <= queries) & (queries < self.pack.subtree_end[keys])
        if window is not None:
            visible &= self.pack.positions[queries] - self.pack.positions[keys] < window
        return to_device(visible, self.device)


class TiledTreeAttention:
    """For sinks, and for tokens that see the `lookahead` next ones, which flash attention cannot do.

    Each tile of queries reads only the keys that it can see. Its mask and its keys are made again in the backward pass.
    """

    def __init__(self, pack: Pack, device: torch.device, lookahead: Indices | None) -> None:
        self.pack, self.device, self.tokens = pack, device, np.arange(len(pack.tokens))
        self.last_visible = self.tokens if lookahead is None else self.tokens + lookahead
        self.table = to_device(np.stack([self.tokens, self.last_visible, pack.subtree_end, pack.positions]), device)
        self.keys: dict[int | None, list[Tensor]] = {}  # of each tile, by window

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if window not in self.keys:
            self.keys[window] = [self._keys(start, window) for start in range(0, len(self.tokens), TILE_TOKENS)]
        tiles = zip(query.split(TILE_TOKENS, 2), self.table.split(TILE_TOKENS, 1), self.keys[window], strict=True)
        attend = functools.partial(checkpoint, self._attend, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([attend(*tile, key, value, scale, window, sinks) for tile in tiles], 2)

    def _keys(self, start: int, window: int | None) -> Tensor:
        tile, positions = slice(start, start + TILE_TOKENS), self.pack.positions
        visible = (self.tokens <= self.last_visible[tile].max()) & (self.pack.subtree_end > start)
        if window is not None:
            visible &= positions[tile].min() - positions < window
        return to_device(np.flatnonzero(visible), self.device)

    def _attend(
        self,
        query: Tensor,
        table: Tensor,
        keys: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        (queries, last_visible, _, positions), (_, _, subtree_end, key_positions) = (
            table[..., None],
            self.table[:, keys],
        )
        visible = (keys <= last_visible) & (queries < subtree_end)
        if window is not None:
            visible &= positions - key_positions < window
        key, value = (each.index_select(2, keys).to(query.dtype) for each in (key, value))
        return masked_attention(query, key, value, scale, visible, sinks)
