"""A decode step over the paged KV cache, with no CPU-GPU sync and with shapes that a CUDA graph can keep.

As in flash-decoding, the keys are split into chunks of one size, and the chunks' outputs are merged by their
log-sum-exps. So no keys are padded to the longest sequence. A shared prefix's chunks take a group's queries together.
A Triton kernel reads the chunks in place. Without it, torch gathers copies of them.
"""

import math
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollwise.kernels.cuda.library import Results, passes, trial_inputs
from rollwise.kernels.cuda.paged_attention import DecodeLayout, decode_attention
from rollwise.kernels.packing import Indices
from rollwise.samplers.native.batch import Batch, ranges
from rollwise.samplers.native.block_manager import BLOCK_SIZE, blocks_for
from rollwise.samplers.native.kv_cache import KVCache

CHUNK_TOKENS = 64
MAX_GROUP_WIDTH = 32  # a larger group is split, since every shared chunk is padded to this many queries
MAX_GATHERED_CHUNKS = 2048  # at a time, to bound the memory
GRAPH_BUCKET_TOKENS = 128  # a graph has room for this many more steps, since each new shape costs a capture
GRAPH_MIN_OCCUPANCY = 0.25
MASKED = -1e30  # finite, so that a chunk with no visible key gets no weight, and not NaN


class DecodeShape(NamedTuple):
    """Together with the cache's capacity, this fixes the shape of every tensor in a decode step."""

    batch_size: int
    blocks: int  # in all the block tables
    own_chunks: int
    shared_chunks: int
    group_width: int  # queries for each shared chunk
    chunks_per_sequence: int

    def static(self, previous: "DecodeShape | None") -> "DecodeShape":
        """A shape to pad to, so that many steps can replay one CUDA graph: the previous one, if it is good enough."""
        more_chunks = math.ceil(GRAPH_BUCKET_TOKENS / CHUNK_TOKENS)
        batch_size = _round_up(self.batch_size)
        padded = DecodeShape(
            batch_size,
            _round_up(self.blocks) + batch_size * blocks_for(GRAPH_BUCKET_TOKENS),
            self.own_chunks + batch_size * more_chunks,
            _round_up(self.shared_chunks),
            _round_up(self.group_width),
            self.chunks_per_sequence + more_chunks,
        )
        if previous is None or padded._work() < GRAPH_MIN_OCCUPANCY * previous._work():
            return padded
        return previous if all(size <= room for size, room in zip(self, previous, strict=True)) else padded

    def _work(self) -> int:
        return self.own_chunks + self.shared_chunks


def _round_up(size: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    step = 1 << max(size.bit_length() - 2, 0)
    return size + -size % step


class DecodeInputs:
    """Splits a batch's keys into chunks. A chunk is its first query, its block table, and its start and end."""

    def __init__(self, batch: Batch, state_slots: Indices) -> None:
        self.state_slots = state_slots
        self.batch, queries = batch, np.arange(len(batch.sequences))
        self.own, self.own_counts = _chunks(queries, batch.own_table, batch.prefix_length, batch.lengths)
        self.own = np.pad(self.own, ((0, 0), (1, 0)))  # chunk 0 is empty, for padding to point at
        width = min(int(batch.group_sizes.max()), MAX_GROUP_WIDTH)
        self.column = (queries - batch.group_starts.repeat(batch.group_sizes)) % width
        first = queries[self.column == 0]
        self.shared, counts = _chunks(first, batch.prefix_table[first], 0 * first, batch.prefix_length[first])
        owner = (self.column == 0).cumsum() - 1
        self.shared_counts, self.shared_starts = counts[owner], (counts.cumsum() - counts)[owner]
        most = int((self.own_counts + self.shared_counts).max())
        self.shape = DecodeShape(
            len(queries), len(batch.block_tables), self.own.shape[1], self.shared.shape[1], width, most
        )

    def table(self, shape: DecodeShape) -> Tensor:
        """All of the step's inputs in one flat tensor, padded to `shape`. `DecodeAttention` takes it apart."""
        batch, queries = self.batch, np.arange(self.shape.batch_size)
        # Where each sequence's partial outputs are: own chunks come first, then `group_width` for each shared one.
        outputs = np.zeros((len(queries), shape.chunks_per_sequence), np.int64)
        outputs[queries.repeat(self.own_counts), ranges(0 * queries, self.own_counts)] = range(1, self.own.shape[1])
        outputs[queries.repeat(self.shared_counts), ranges(self.own_counts, self.shared_counts)] = (
            shape.own_chunks
            + ranges(self.shared_starts, self.shared_counts) * shape.group_width
            + self.column.repeat(self.shared_counts)
        )
        rows = _pad(queries, shape.batch_size)  # padding repeats row 0, which is harmless
        rope_positions = batch.positions + [sequence.rope_shift for sequence in batch.sequences]
        slots = batch.slots(batch.own_table, batch.positions)
        parts = (
            np.stack([batch.tokens, batch.positions, rope_positions, slots, self.state_slots])[:, rows],
            _pad(batch.block_tables, shape.blocks),
            _pad(self.own, shape.own_chunks),
            _pad(self.shared, shape.shared_chunks),
            outputs[rows],
        )
        return torch.from_numpy(np.concatenate([part.ravel() for part in parts]))


def _chunks(queries: Indices, tables: Indices, starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """The chunks [4, chunks] that cover each range of positions, and how many each range has."""
    counts = -((starts - ends) // CHUNK_TOKENS)
    chunks = np.stack([queries, tables, starts, ends]).repeat(counts, axis=1)
    chunks[2] += ranges(0 * counts, counts) * CHUNK_TOKENS
    return chunks, counts


def _pad(values: Indices, size: int) -> Indices:
    padded = np.zeros((*values.shape[:-1], size), np.int64)
    padded[..., : values.shape[-1]] = values
    return padded


class DecodeAttention:
    """The `AttentionFn` of a step that decodes one token for each sequence."""

    def __init__(self, table: Tensor, shape: DecodeShape, cache: KVCache) -> None:
        self.cache, self.layer, size = cache, count(), shape.batch_size
        by_sequence, block_tables, own, shared, outputs = table.split(
            [5 * size, shape.blocks, 4 * shape.own_chunks, 4 * shape.shared_chunks, size * shape.chunks_per_sequence]
        )
        self.tokens, self.positions, self.rope_positions, self.slots, self.state_slots = by_sequence.view(5, size)
        chunks = [(each.view(4, -1), width) for each, width in ((own, 1), (shared, shape.group_width)) if len(each)]
        parts = outputs.view(size, -1)
        self.layout = DecodeLayout(self.positions, block_tables, chunks, parts, CHUNK_TOKENS, BLOCK_SIZE)
        self.in_torch = GatheredAttention(self.layout)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        keys, values = self.cache.layer(next(self.layer), key, value)
        keys[:, self.slots], values[:, self.slots] = key[0].to(keys.dtype), value[0].to(values.dtype)
        sizes = query.shape[1], len(keys), keys.shape[2], values.shape[2]
        if passes(_try_paged_attention, keys.device, sizes, query.dtype, keys.dtype, sinks is not None):
            return decode_attention(query, keys, values, scale, window, sinks, self.layout)
        return self.in_torch(query, keys, values, scale, window, sinks)


def _try_paged_attention(
    device: torch.device, sizes: tuple[int, ...], query_dtype: torch.dtype, cache_dtype: torch.dtype, has_sinks: bool
) -> Results:
    """Two sequences share a block. Then one has more than a chunk of its own, and the other has three keys."""
    (heads, kv_heads, key_dim, value_dim), shared = sizes, BLOCK_SIZE
    ends = shared + CHUNK_TOKENS + 5, shared + 3
    blocks = blocks_for(ends[0])
    own = [(0, 0, 0, 0), (0, 0, shared, ends[0]), (0, 0, ends[0] - 5, ends[0]), (1, blocks, shared, ends[1])]
    tables = np.array(ends) - 1, [*range(blocks, 0, -1), blocks, 0], np.transpose(own), [[0], [0], [0], [shared]]
    positions, block_tables, *chunks = (torch.tensor(each, device=device).contiguous() for each in tables)
    parts = torch.tensor([[1, 2, 4], [3, 5, 0]], device=device)
    layout = DecodeLayout(positions, block_tables, [(chunks[0], 1), (chunks[1], 2)], parts, CHUNK_TOKENS, BLOCK_SIZE)
    cache = [((kv_heads, (blocks + 1) * BLOCK_SIZE, dim), cache_dtype) for dim in (key_dim, value_dim)]
    *tensors, sinks = trial_inputs(device, ((1, heads, 2, key_dim), query_dtype), *cache, ((heads,), torch.float32))
    query, keys, values = tensors
    calls = [(query, keys, values, key_dim**-0.5, window, sinks if has_sinks else None) for window in (None, 7)]
    return [decode_attention(*call, layout) for call in calls], [GatheredAttention(layout)(*call) for call in calls]


class GatheredAttention:
    """`decode_attention` in torch. Layers share its indices and masks."""

    def __init__(self, layout: DecodeLayout) -> None:
        self.layout = layout

    @cached_property
    def chunks(self) -> list["KeyChunks"]:
        return [
            KeyChunks(some, width, self.layout.block_tables, self.layout.positions)
            for chunks, width in self.layout.chunks
            for some in chunks.split(MAX_GATHERED_CHUNKS, dim=1)
        ]

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        # [kv_heads, batch, query heads per KV head, head_dim]
        queries = (query[0].float() * scale).unflatten(0, (len(keys), -1)).transpose(1, 2)
        parts = [chunks.attend(queries, keys, values, window) for chunks in self.chunks]
        outputs, lse = (torch.cat(each, 1)[:, self.layout.parts] for each in zip(*parts, strict=True))
        merged = (outputs * lse.softmax(2)).sum(2)
        if sinks is not None:
            merged *= (lse.logsumexp(2) - sinks.view(len(keys), 1, -1, 1)).sigmoid()
        return merged.transpose(1, 2).flatten(0, 1)[None].to(query.dtype)


class KeyChunks:
    """Chunks of keys, each of which `width` consecutive sequences attend to."""

    def __init__(self, chunks: Tensor, width: int, block_tables: Tensor, positions: Tensor) -> None:
        first_query, table, start, end = chunks[:, :, None]
        self.queries = (first_query + torch.arange(width, device=chunks.device)).clamp(max=len(positions) - 1)
        key_positions = start + torch.arange(CHUNK_TOKENS, device=chunks.device)
        past_end = key_positions >= end
        key_positions = torch.where(past_end, start, key_positions)  # an unwritten slot may hold NaN
        self.slots = block_tables[table + key_positions // BLOCK_SIZE] * BLOCK_SIZE + key_positions % BLOCK_SIZE
        # Both broadcast to [chunks, width, query heads per KV head, keys].
        self.distances = positions[self.queries][:, :, None, None] - key_positions[:, None, None]
        self.masks: dict[int | None, Tensor] = {None: past_end[:, None, None]}  # by window; True is masked out

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Outputs [kv_heads, chunks * width, query heads per KV head, head_dim], and their log-sum-exps [..., 1]."""
        if window is not None and window not in self.masks:
            self.masks[window] = self.masks[None] | (self.distances >= window)
        rows = queries[:, self.queries]
        # In float32, since bfloat16 would round a score of 20 by up to 0.06, and so its weight by 6%.
        scores = rows.flatten(2, 3) @ self._gather(keys).float().mT
        scores.view(*rows.shape[:4], -1).masked_fill_(self.masks[window], MASKED)
        outputs = scores.softmax(-1).to(values.dtype) @ self._gather(values)
        shape = len(rows), self.queries.numel(), rows.shape[3], -1
        return outputs.view(shape), scores.logsumexp(-1).view(shape)

    def _gather(self, stored: Tensor) -> Tensor:
        """[kv_heads, chunks, keys, head_dim]."""
        return stored.index_select(1, self.slots.flatten()).view(len(stored), *self.slots.shape, -1)
