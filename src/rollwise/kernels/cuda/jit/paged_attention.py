"""Flash-decoding over the paged KV cache: each chunk of keys is attended to on its own, and the results are merged."""

import triton
import triton.language as tl

MASKED = tl.constexpr(-1e30)  # finite, so that a chunk with no visible key gets no weight, and not NaN


@triton.jit(
    do_not_specialize=["count", "width", "first_part", "batch_size", "window"],
    do_not_specialize_on_alignment=["chunks", "block_tables", "positions"],
)
def attend(
    queries: tl.tensor,  # [batch, HEADS, KEY_DIM]
    keys: tl.tensor,  # [kv_heads, slots, KEY_DIM]
    values: tl.tensor,  # [kv_heads, slots, VALUE_DIM]
    parts: tl.tensor,  # [parts, HEADS, VALUE_DIM]
    log_sums: tl.tensor,  # [parts, HEADS]
    chunks: tl.tensor,  # [4, count]
    block_tables: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    first_part: tl.tensor,
    batch_size: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A program takes one chunk, one KV head, and ROWS of the `width * GROUP` queries that read them."""
    chunk, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    first_query, table = tl.load(chunks + chunk), tl.load(chunks + count + chunk)
    start, end = tl.load(chunks + 2 * count + chunk), tl.load(chunks + 3 * count + chunk)

    row, dim = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    member, head, is_row = row // GROUP, kv_head * GROUP + row % GROUP, row < width * GROUP
    sequence = tl.minimum(first_query + member, batch_size - 1)
    query_at = queries + (sequence * HEADS + head)[:, None] * KEY_DIM + dim
    query = tl.load(query_at, is_row[:, None] & (dim < KEY_DIM), other=0.0)
    oldest = tl.load(positions + sequence, is_row, other=2**30) - window + 1  # the first key that each query sees

    position = start + tl.arange(0, TOKENS)
    is_written = position < tl.minimum(end, start + CHUNK)  # any other slot may hold NaN
    is_read = is_written & (position >= tl.min(oldest, 0))
    page = tl.load(block_tables + table + position // PAGE, is_read, other=0)
    slot = (kv_head * slots + page * PAGE + position % PAGE)[:, None]
    key = tl.load(keys + slot * KEY_DIM + dim, is_read[:, None] & (dim < KEY_DIM), other=0.0)
    value = tl.load(values + slot * VALUE_DIM + dim, is_read[:, None] & (dim < VALUE_DIM), other=0.0)

    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    scores = tl.where(is_read[None, :] & (position[None, :] >= oldest[:, None]), scores, MASKED)
    largest = tl.max(scores, 1)
    weights = tl.exp(scores - largest[:, None])
    total = tl.sum(weights, 1)
    out = tl.dot(weights.to(value.dtype), value, input_precision="ieee") / total[:, None]

    part = (first_part + chunk * width + member) * HEADS + head
    tl.store(parts + part[:, None] * VALUE_DIM + dim, out, is_row[:, None] & (dim < VALUE_DIM))
    tl.store(log_sums + part, largest + tl.log(total), is_row)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["own_parts", "sinks"])
def merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    own_parts: tl.tensor,  # [batch, count]
    sinks: tl.tensor,  # [HEADS], or None
    out: tl.tensor,  # [batch, HEADS, VALUE_DIM]
    count: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A program weights the parts of one sequence and head by their log-sum-exps. Part 0 is empty."""
    sequence, head, dim = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)
    if sinks is None:
        largest, total = tl.full((), MASKED, tl.float32), tl.zeros((), tl.float32)
    else:
        largest, total = tl.load(sinks + head), tl.full((), 1.0, tl.float32)
    merged, first = tl.zeros((DIMS,), tl.float32), tl.zeros((), tl.int32)
    while first < count:
        index = first + tl.arange(0, PARTS)
        part = tl.load(own_parts + sequence * count + index, index < count, other=0) * HEADS + head
        log_sum = tl.load(log_sums + part)
        outputs = tl.load(parts + part[:, None] * VALUE_DIM + dim[None, :], dim[None, :] < VALUE_DIM, other=0.0)
        new_largest = tl.maximum(largest, tl.max(log_sum, 0))
        decay, weights = tl.exp(largest - new_largest), tl.exp(log_sum - new_largest)
        merged = decay * merged + tl.sum(weights[:, None] * outputs, 0)
        total = decay * total + tl.sum(weights, 0)
        largest = new_largest
        first += PARTS
    tl.store(out + (sequence * HEADS + head) * VALUE_DIM + dim, merged / total, dim < VALUE_DIM)
