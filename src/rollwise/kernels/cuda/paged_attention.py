"""Wraps jit/paged_attention.py. No launch depends on a tensor's values, so a CUDA graph can replay them."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollwise.kernels.cuda.library import ceil_div, launch, power_of_two

MIN_TILE = 16  # of a tensor core's matmul
MERGED_PARTS = 16  # at a time
NO_WINDOW = 2**30


class DecodeLayout(NamedTuple):
    """Where a decode step's keys are. The tensors are contiguous, and of int64."""

    positions: Tensor  # [batch]
    block_tables: Tensor  # concatenated
    # Chunks [4, chunks], and how many consecutive sequences attend to each. A chunk is the first of those sequences,
    # where its block table begins, and the start and end of its keys. It gives one part for each sequence.
    chunks: list[tuple[Tensor, int]]
    parts: Tensor  # [batch, parts of a sequence], padded with part 0, whose chunk is empty
    chunk_tokens: int
    block_size: int


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    layout: DecodeLayout,
) -> Tensor:
    """`query` and the result are [1, heads, batch, head_dim]. `keys` and `values` are [kv_heads, slots, head_dim]."""
    assert keys.is_contiguous() and values.is_contiguous()
    queries = query[0].transpose(0, 1).to(keys.dtype).contiguous()
    (batch_size, heads, key_dim), (kv_heads, slots, value_dim) = queries.shape, values.shape
    total = sum(chunks.shape[1] * width for chunks, width in layout.chunks)
    parts = query.new_empty((total, heads, value_dim), dtype=torch.float32)
    log_sums, out = parts.new_empty((total, heads)), query.new_empty((batch_size, heads, value_dim))

    sizes = {"HEADS": heads, "VALUE_DIM": value_dim, "DIMS": power_of_two(max(key_dim, value_dim, MIN_TILE))}
    tile = {"ROWS": MIN_TILE, "TOKENS": power_of_two(max(layout.chunk_tokens, MIN_TILE)), "PAGE": layout.block_size}
    group, first_part = heads // kv_heads, 0
    for chunks, width in layout.chunks:
        count = chunks.shape[1]
        launch(
            "paged_attention.attend",
            (count, kv_heads, ceil_div(width * group, MIN_TILE)),
            *(queries, keys, values, parts, log_sums, chunks, layout.block_tables, layout.positions),
            *(slots, count, width, first_part, batch_size, window or NO_WINDOW, float(scale)),
            GROUP=group,
            KEY_DIM=key_dim,
            CHUNK=layout.chunk_tokens,
            **sizes | tile,
        )
        first_part += count * width
    arguments = parts, log_sums, layout.parts, None if sinks is None else sinks.float(), out, layout.parts.shape[1]
    launch("paged_attention.merge", (batch_size, heads), *arguments, PARTS=MERGED_PARTS, **sizes)
    return out.transpose(0, 1)[None]
