// A float32 matmul for the learner, blocked for the caches as in Goto and van de Geijn (2008). Each output is summed in
// a fixed order, so the result does not depend on the number of threads.
#include <omp.h>

#include "simd.h"

#define DEPTH 576        // of one pass over a tile, whose left operand stays in L1
#define UNROLL 4         // packed operands are padded with zeros to a multiple of this depth
#define TASK_PANELS 3    // of the right operand, which a thread packs for itself and keeps in L2
#define BLOCK_ROWS 1536  // of the left operand, which the threads pack together
#define TASK_WIDTH (TASK_PANELS * PANEL)
#define MAX_PREFETCHES 24   // at once; more would stall the sums
#define TASKS_PER_THREAD 3  // with fewer, the rows are divided too

// Without this, GCC loads a whole unrolled iteration first, and runs out of registers.
#if LANES == 8 && defined(__AVX__) || LANES == 16 && defined(__AVX512F__)
#define KEEP_IN_REGISTERS(a, b) __asm__ volatile("" : "+v"(a), "+v"(b)::"memory")
#else
#define KEEP_IN_REGISTERS(a, b)
#endif

count_t matmul_workspace(void) { return BLOCK_ROWS * DEPTH; }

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
    count_t row_stride, col_stride, is_bf16;
} RightMatrix;

// right[first : first + depth, column : column + width], as [depth, PANEL] with zeros after `width`.
INLINE void pack_panel(RightMatrix right, const int is_bf16, count_t first, count_t depth, count_t column,
                       count_t width, float *out) {
    count_t start = first * right.row_stride + column * right.col_stride, done = 0;
    if (width == PANEL && right.col_stride == 1) {
        for (; done < depth; done++)
            for (int lane = 0; lane < PANEL; lane += 4)
                *(vec4 *)(out + done * PANEL + lane) =
                    load4(right.data, start + done * right.row_stride + lane, is_bf16);
    } else if (width == PANEL && right.row_stride == 1) {
        done = transpose_panel((const char *)right.data + start * (is_bf16 ? 2 : 4), right.col_stride, is_bf16, depth,
                               out);
    }
    for (count_t k = done; k < ROUND_UP(depth, UNROLL); k++)
        for (count_t lane = 0; lane < PANEL; lane++)
            out[k * PANEL + lane] =
                k < depth && lane < width
                    ? load(right.data, start + k * right.row_stride + lane * right.col_stride, is_bf16)
                    : 0;
}

// A tile's rows of `left`, with zeros after `height`. It keeps their order in memory: [TILE_ROWS, DEPTH],
// or [depth, TILE_ROWS] if `left` is transposed.
INLINE void pack_tile(StridedMatrix left, count_t height, count_t depth, float *restrict out) {
    if (height < TILE_ROWS || depth % UNROLL) memset(out, 0, TILE_ROWS * DEPTH * sizeof(float));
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

// Like `tile`, but it reads `out` last, so that it arrives from memory during the sums. It prefetches from `ahead`
// its share of the next left operand.
INLINE void packed_tile(const int transposed, count_t depth, const float *left, const float *right, float *out,
                        count_t out_stride, count_t height, count_t width, int accumulate, const float *ahead) {
    vec sums[TILE_ROWS][2] = {0};
    for (int r = 0; r < TILE_ROWS; r++)
        for (int i = 0; i <= PANEL; i += 16) __builtin_prefetch(out + r * out_stride + MIN(i, PANEL - 1), 1);
    for (count_t k = 0; k < depth; k += UNROLL, ahead += UNROLL * TILE_ROWS / TASK_PANELS) {
        __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
        for (int i = 0; i < UNROLL; i++, right += PANEL, left += transposed ? TILE_ROWS : 1) {
            vec low = *(const vec *)right, high = *(const vec *)(right + LANES);
#pragma GCC unroll 8
            for (int r = 0; r < TILE_ROWS; r++) {
                float factor = left[transposed ? r : r * DEPTH];
                sums[r][0] += low * factor;
                sums[r][1] += high * factor;
                KEEP_IN_REGISTERS(sums[r][0], sums[r][1]);
            }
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

// Runs of memory to prefetch, a few cache lines at a time.
typedef struct {
    const char *run;
    count_t runs, run_bytes, stride, offset;
} Prefetcher;

INLINE Prefetcher prefetcher_for(RightMatrix right, count_t first, count_t depth, count_t column) {
    count_t size = right.is_bf16 ? 2 : 4;
    const char *start = (const char *)right.data + size * (first * right.row_stride + column * right.col_stride);
    if (right.col_stride == 1) return (Prefetcher){start, depth, size * TASK_WIDTH, size * right.row_stride, 0};
    return (Prefetcher){start, TASK_WIDTH, size * depth, size * right.col_stride, 0};
}

INLINE void prefetch_lines(Prefetcher *ahead, count_t lines) {
    for (; lines && ahead->runs; lines--) {
        __builtin_prefetch(ahead->run + ahead->offset, 0, 2);
        if ((ahead->offset += 64) >= ahead->run_bytes) ahead->run += ahead->stride, ahead->runs--, ahead->offset = 0;
    }
}

// out[rows, columns] from packed `tiles`, and right[first : first + depth, column : column + columns].
static void run_task(int transposed, const float *tiles, RightMatrix right, count_t first, count_t depth,
                     count_t column, float *out, count_t out_stride, count_t rows, count_t columns, int accumulate,
                     Prefetcher ahead) {
    float panels[TASK_WIDTH * DEPTH] __attribute__((aligned(64)));
    for (count_t at = 0; at < columns; at += PANEL) {
        if (right.is_bf16)
            pack_panel(right, 1, first, depth, column + at, MIN(PANEL, columns - at), panels + at * DEPTH);
        else
            pack_panel(right, 0, first, depth, column + at, MIN(PANEL, columns - at), panels + at * DEPTH);
    }
    count_t lines = PANEL * depth / 16 * TILE_ROWS / rows + 1;
    for (count_t row = 0; row < rows; row += TILE_ROWS)
        for (count_t at = 0; at < columns; at += PANEL) {
            const float *left = tiles + row * DEPTH, *panel = panels + at * DEPTH;
            count_t height = MIN(TILE_ROWS, rows - row), width = MIN(PANEL, columns - at);
            const float *next =
                left + TILE_ROWS * DEPTH + at / PANEL * TILE_ROWS * (transposed ? depth : DEPTH) / TASK_PANELS;
            float *corner = out + row * out_stride + at;
            prefetch_lines(&ahead, MIN(lines, MAX_PREFETCHES));
            if (transposed)
                packed_tile(1, depth, left, panel, corner, out_stride, height, width, accumulate, next);
            else
                packed_tile(0, depth, left, panel, corner, out_stride, height, width, accumulate, next);
        }
}

// The size of nearly equal parts, which are multiples of `unit` and no larger than `limit`.
INLINE count_t part_size(count_t total, count_t limit, count_t unit) {
    count_t parts = (total + limit - 1) / limit;
    return ROUND_UP((total + parts - 1) / parts, unit);
}

// out[rows, columns] = left[rows, depth] @ right[depth, columns], or += if `accumulate`. No size is 0, and one of
// `left`'s strides is 1.
void matmul_blocked(const float *left, count_t left_rows, count_t left_columns, const void *right_data,
                    count_t right_rows, count_t right_columns, count_t is_bf16, float *out, count_t out_stride,
                    count_t rows, count_t columns, count_t depth, count_t accumulate, float *workspace) {
    RightMatrix right = {right_data, right_rows, right_columns, is_bf16};
    count_t block_rows = part_size(rows, BLOCK_ROWS, TILE_ROWS), step = part_size(depth, DEPTH, UNROLL);
    count_t across = (columns + TASK_WIDTH - 1) / TASK_WIDTH;
    count_t down = (TASKS_PER_THREAD * omp_get_max_threads() + across - 1) / across;
    count_t task_rows = ROUND_UP((block_rows + down - 1) / down, TILE_ROWS);
#pragma omp parallel
    for (count_t top = 0; top < rows; top += block_rows)
        for (count_t first = 0; first < depth; first += step) {
            count_t height = MIN(block_rows, rows - top), count = MIN(step, depth - first);
#pragma omp for
            for (count_t row = 0; row < height; row += TILE_ROWS) {
                StridedMatrix part = {left + (top + row) * left_rows + first * left_columns, left_rows, left_columns};
                pack_tile(part, MIN(TILE_ROWS, height - row), count, workspace + row * DEPTH);
            }
#pragma omp for collapse(2) schedule(guided)
            for (count_t row = 0; row < height; row += task_rows)
                for (count_t column = 0; column < columns; column += TASK_WIDTH)
                    run_task(left_columns != 1, workspace + row * DEPTH, right, first, count, column,
                             out + (top + row) * out_stride + column, out_stride, MIN(task_rows, height - row),
                             MIN(TASK_WIDTH, columns - column), accumulate || first > 0,
                             prefetcher_for(right, first, count, column + TASK_WIDTH));
        }
}
