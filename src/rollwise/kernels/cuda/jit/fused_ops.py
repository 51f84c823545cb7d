"""RMSNorm, SwiGLU and RoPE. A matrix with a stride may be some columns of a wider one. The others are contiguous."""

import triton
import triton.language as tl


@triton.jit
def _tile(
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its rows [ROWS, 1], its columns [1, COLUMNS], and which of its elements are in the matrix."""
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def rms_norm(
    rows: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(tl.program_id(0), 0, count, WIDTH, ROWS, COLUMNS)
    values = _read(rows + row * stride + column, inside)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    tl.store(out + row * WIDTH + column, values * inverse_rms * _read(weight + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward(
    rows: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_rows: tl.tensor,
    d_weight_parts: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program sums the weight's gradient over its own tiles. Atomic adds would make a run unrepeatable."""
    part, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    gain = _read(weight + columns, columns < WIDTH)[None, :]
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    tile = part
    while tile * ROWS < count:
        row, column, inside = _tile(tile, 0, count, WIDTH, ROWS, COLUMNS)
        values, d_scaled = _read(rows + row * stride + column, inside), _read(d_out + row * WIDTH + column, inside)
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
        normed, d_normed = tl.where(inside, values * inverse_rms, 0.0), d_scaled * gain
        along = (tl.sum(d_normed * normed, 1) / WIDTH)[:, None]
        tl.store(d_rows + row * WIDTH + column, (d_normed - normed * along) * inverse_rms, inside)
        d_gain += d_scaled * normed
        tile += tl.num_programs(0)
    tl.store(d_weight_parts + part * WIDTH + columns, tl.sum(d_gain, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def swiglu(
    gates: tl.tensor,
    gate_stride: tl.tensor,
    ups: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(tl.program_id(0), tl.program_id(1), count, WIDTH, ROWS, COLUMNS)
    gate, up = _read(gates + row * gate_stride + column, inside), _read(ups + row * up_stride + column, inside)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["count"])
def swiglu_backward(
    gates: tl.tensor,
    gate_stride: tl.tensor,
    ups: tl.tensor,
    up_stride: tl.tensor,
    d_out: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(tl.program_id(0), tl.program_id(1), count, WIDTH, ROWS, COLUMNS)
    gate, up = _read(gates + row * gate_stride + column, inside), _read(ups + row * up_stride + column, inside)
    at = row * WIDTH + column
    d_product, sigmoid = _read(d_out + at, inside), tl.sigmoid(gate)
    tl.store(d_gates + at, d_product * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(d_ups + at, d_product * gate * sigmoid, inside)


@triton.jit(do_not_specialize=["count"])
def rope(
    rows: tl.tensor,
    stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """A tile's row is one of the `count` heads of all the tokens. Dimension i is paired with i + HALF."""
    head, column, inside = _tile(tl.program_id(0), 0, count, HALF, ROWS, COLUMNS)
    token = head // HEADS
    angle = token * 2 * HALF + column
    into_first, into_second = -_read(sin + angle, inside), _read(sin + angle + HALF, inside)
    if TRANSPOSED:
        into_first, into_second = into_second, into_first
    source, target = rows + token * stride + head % HEADS * 2 * HALF + column, out + head * 2 * HALF + column
    first, second = _read(source, inside), _read(source + HALF, inside)
    tl.store(target, first * _read(cos + angle, inside) + second * into_first, inside)
    tl.store(target + HALF, second * _read(cos + angle + HALF, inside) + first * into_second, inside)
