// A float32 matmul for the learner, blocked for the caches as in Goto and van de Geijn (2008). Each output is summed in
// a fixed order, so the result does not depend on the number of threads.
#include "simd.h"

#define DEPTH 576  // of one pass over a tile
#define TASK_TILES 16  // the rows of a thread's task, which stay in L2
#define TASK_PANELS 4
#define BLOCK 1536  // rows, and columns, that are packed at once

count_t matmul_workspace(void) { return 2 * BLOCK * DEPTH; }

// MKL, which torch's builds for x86 use, runs slower code on AMD's CPUs than on Intel's.
count_t matmul_beats_blas(void) {
#if defined(__x86_64__) && defined(__FMA__)
    __builtin_cpu_init();
    return __builtin_cpu_is("amd") != 0;
#else
    return 0;
#endif
}

// The right operand, in float32 or bfloat16.
typedef struct {
    const void *data;
    count_t row_stride, col_stride;
} RightMatrix;

// right[first : first + depth, column : column + width], as [depth, PANEL] with zeros after `width`.
INLINE void pack_panel(RightMatrix right, const int is_bf16, count_t first, count_t depth, count_t column,
                       count_t width, float *out) {
    count_t start = first * right.row_stride + column * right.col_stride, done = 0;
    if (width == PANEL && right.col_stride == 1) {
        for (; done < depth; done++)
            for (int lane = 0; lane < PANEL; lane += 4)
                *(vec4 *)(out + done * PANEL + lane) = load4(right.data, start + done * right.row_stride + lane, is_bf16);
    } else if (width == PANEL && right.row_stride == 1) {
        done = transpose_panel((const char *)right.data + start * (is_bf16 ? 2 : 4), right.col_stride, is_bf16, depth, out);
    }
    for (count_t k = done; k < depth; k++)
        for (count_t lane = 0; lane < PANEL; lane++)
            out[k * PANEL + lane] =
                lane < width ? load(right.data, start + k * right.row_stride + lane * right.col_stride, is_bf16) : 0;
}

// A tile's rows of `left`, with zeros after `height`. It keeps their order in memory: [TILE_ROWS, DEPTH],
// or [depth, TILE_ROWS] if `left` is transposed.
INLINE void pack_tile(StridedMatrix left, count_t height, count_t depth, float *restrict out) {
    if (height < TILE_ROWS) memset(out, 0, TILE_ROWS * DEPTH * sizeof(float));
    if (left.col_stride == 1) {
        for (count_t r = 0; r < height; r++)
            for (count_t k = 0; k < depth; k++) out[r * DEPTH + k] = left.data[r * left.row_stride + k];
    } else if (height == TILE_ROWS) {
        for (count_t k = 0; k < depth; k++)
            for (int r = 0; r < TILE_ROWS; r++) out[k * TILE_ROWS + r] = left.data[k * left.col_stride + r];
    } else {
        for (count_t k = 0; k < depth; k++)
            for (count_t r = 0; r < height; r++) out[k * TILE_ROWS + r] = left.data[k * left.col_stride + r];
    }
}

// Like `tile`, but it reads `out` last, so that it arrives from memory during the sums.
INLINE void packed_tile(const int transposed, count_t depth, const float *left, const float *right, float *out,
                        count_t out_stride, count_t height, count_t width, int accumulate, const float *ahead) {
    vec sums[TILE_ROWS][2] = {0};
    for (int r = 0; r < TILE_ROWS; r++)
        for (int i = 0; i <= PANEL; i += 16) __builtin_prefetch(out + r * out_stride + MIN(i, PANEL - 1), 1);
    for (int i = 0; i < DEPTH * PANEL / TASK_TILES; i += 16) __builtin_prefetch(ahead + i, 0, 2);
    for (count_t k = 0; k < depth; k++, right += PANEL, left += transposed ? TILE_ROWS : 1) {
        vec low = *(const vec *)right, high = *(const vec *)(right + LANES);
#pragma GCC unroll 8
        for (int r = 0; r < TILE_ROWS; r++) {
            float factor = left[transposed ? r : r * DEPTH];
            sums[r][0] += low * factor;
            sums[r][1] += high * factor;
        }
    }
    int is_whole = height == TILE_ROWS && width == PANEL;
    float edge[TILE_ROWS * PANEL];
#pragma GCC unroll 8
    for (int r = 0; r < TILE_ROWS; r++) {
        vec *row = (vec *)(is_whole ? out + r * out_stride : edge + r * PANEL);
        if (is_whole && accumulate) sums[r][0] += row[0], sums[r][1] += row[1];
        row[0] = sums[r][0], row[1] = sums[r][1];
    }
    for (count_t r = 0; !is_whole && r < height; r++)
        for (count_t i = 0; i < width; i++)
            out[r * out_stride + i] = edge[r * PANEL + i] + (accumulate ? out[r * out_stride + i] : 0);
}

static void multiply_packed(int transposed, const float *tiles, const float *panels, float *out, count_t out_stride,
                            count_t rows, count_t columns, count_t depth, int accumulate) {
    for (count_t column = 0; column < columns; column += PANEL)
        for (count_t row = 0; row < rows; row += TILE_ROWS) {
            const float *left = tiles + row * DEPTH, *right = panels + column * DEPTH;
            const float *ahead = right + DEPTH * PANEL + row / TILE_ROWS * (DEPTH * PANEL / TASK_TILES);
            float *corner = out + row * out_stride + column;
            count_t height = MIN(TILE_ROWS, rows - row), width = MIN(PANEL, columns - column);
            if (transposed)
                packed_tile(1, depth, left, right, corner, out_stride, height, width, accumulate, ahead);
            else
                packed_tile(0, depth, left, right, corner, out_stride, height, width, accumulate, ahead);
        }
}

// The size of nearly equal parts, which are multiples of `unit` and no larger than `limit`.
INLINE count_t part_size(count_t total, count_t limit, count_t unit) {
    count_t parts = (total + limit - 1) / limit;
    return ROUND_UP((total + parts - 1) / parts, unit);
}

// out[rows, columns] = left[rows, depth] @ right[depth, columns], or += if `accumulate`. No size is 0, and one of `left`'s
// strides is 1.
void matmul_blocked(const float *left, count_t left_rows, count_t left_columns, const void *right_data,
                    count_t right_rows, count_t right_columns, count_t is_bf16, float *out, count_t out_stride,
                    count_t rows, count_t columns, count_t depth, count_t accumulate, float *workspace) {
    RightMatrix right = {right_data, right_rows, right_columns};
    count_t block_rows = part_size(rows, BLOCK, TILE_ROWS), block_columns = part_size(columns, BLOCK, PANEL);
    count_t step = part_size(depth, DEPTH, 4);
    float *tiles = workspace, *panels = workspace + BLOCK * DEPTH;
#pragma omp parallel
    for (count_t top = 0; top < rows; top += block_rows)
        for (count_t first = 0; first < depth; first += step) {
            count_t height = MIN(block_rows, rows - top), count = MIN(step, depth - first);
#pragma omp for nowait
            for (count_t row = 0; row < height; row += TILE_ROWS) {
                StridedMatrix part = {left + (top + row) * left_rows + first * left_columns, left_rows, left_columns};
                pack_tile(part, MIN(TILE_ROWS, height - row), count, tiles + row * DEPTH);
            }
            for (count_t side = 0; side < columns; side += block_columns) {
                count_t width = MIN(block_columns, columns - side);
#pragma omp for
                for (count_t column = 0; column < width; column += PANEL) {
                    count_t own = MIN(PANEL, width - column);
                    if (is_bf16)
                        pack_panel(right, 1, first, count, side + column, own, panels + column * DEPTH);
                    else
                        pack_panel(right, 0, first, count, side + column, own, panels + column * DEPTH);
                }
                count_t task_rows = part_size(height, TASK_TILES * TILE_ROWS, TILE_ROWS);
                count_t task_columns = part_size(width, TASK_PANELS * PANEL, PANEL);
#pragma omp for collapse(2) schedule(guided)
                for (count_t row = 0; row < height; row += task_rows)
                    for (count_t column = 0; column < width; column += task_columns)
                        multiply_packed(left_columns != 1, tiles + row * DEPTH, panels + column * DEPTH,
                                        out + (top + row) * out_stride + side + column, out_stride,
                                        MIN(task_rows, height - row), MIN(task_columns, width - column), count,
                                        accumulate || first > 0);
            }
        }
}
