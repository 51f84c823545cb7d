"""Attention that writes and reads the paged KV cache. decode_attention.py has a quicker way to decode in torch."""

from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from rollwise.kernels.attention import masked_attention
from rollwise.kernels.cpu import attention as c_attention
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.kernels.varlen_attention import VarlenAttention
from rollwise.samplers.native.batch import Batch, ranges
from rollwise.samplers.native.block_manager import BLOCK_SIZE
from rollwise.samplers.native.kv_cache import KVCache


def fits_c_kernel(keys: Tensor, values: Tensor) -> bool:
    return has_c_kernels(keys) and keys.shape == values.shape


class PagedAttention:
    """The `AttentionFn` of one forward pass.

    Each layer stores its new keys and values, then makes the batch's copies, and only then attends. So a sequence can
    reuse tokens that another computes in the same pass.
    """

    def __init__(self, batch: Batch, cache: KVCache, bidirectional_images: bool = False) -> None:
        self.batch, self.cache, self.layer = batch, cache, count()
        self.lookahead = None
        if bidirectional_images and batch.images and batch.images.tokens:
            self.lookahead = batch.images.lookahead()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        stores = self.cache.layer(next(self.layer), key, value)
        if fits_c_kernel(*stores) and self.lookahead is None:
            arguments = query, key, value, scale, window, sinks
            return c_attention.paged_attention(*arguments, stores, BLOCK_SIZE, *self.c_tables)
        written, sources, targets, read = self._slots
        for stored, new in zip(stores, (key, value), strict=True):
            stored[:, written] = new[0].to(stored.dtype)
            stored[:, targets] = stored[:, sources]
        keys, values = (stored.transpose(0, 1).index_select(0, read) for stored in stores)
        if sinks is None and self.lookahead is None:
            return self._varlen(query, keys, values, scale, window)
        return self._masked(query, keys, values, scale, window, sinks)

    def _masked(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """One call for each sequence, for what flash attention lacks."""
        batch, outputs = self.batch, []
        last_visible = batch.positions if self.lookahead is None else batch.positions + self.lookahead
        spans = torch.from_numpy(np.stack([batch.positions, last_visible])[..., None]).to(query.device)
        by_query = (each.split(batch.counts.tolist(), dim) for each, dim in ((query, 2), (spans, 1)))
        by_key = (
            each.to(query.dtype).transpose(0, 1)[None].split(batch.lengths.tolist(), 2) for each in (keys, values)
        )
        for own, (positions, last), key, value in zip(*by_query, *by_key, strict=True):
            at = torch.arange(key.shape[2], device=query.device)
            visible = at <= last if window is None else (at <= last) & (positions - at < window)
            outputs.append(masked_attention(own, key, value, scale, visible, sinks))
        return torch.cat(outputs, 2)

    @cached_property
    def c_tables(self) -> list[Tensor]:
        batch = self.batch
        by_token = np.stack([batch.positions, batch.own_table, batch.prefix_table, batch.prefix_length])
        return [torch.from_numpy(each) for each in (batch.block_tables, by_token, batch.copies)]

    @cached_property
    def _slots(self) -> list[Tensor]:
        batch = self.batch
        written = batch.slots(batch.own_table, batch.positions)
        read = batch.slots(batch.table_starts.repeat(batch.lengths), ranges(0 * batch.lengths, batch.lengths))
        return [torch.from_numpy(each).to(self.cache.device) for each in (written, *batch.copies, read)]

    @cached_property
    def _varlen(self) -> VarlenAttention:
        return VarlenAttention(self.batch.counts.tolist(), self.batch.lengths.tolist(), self.cache.device)
