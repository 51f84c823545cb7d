// A matmul whose left operand is stored whole, but has mostly negligible entries, which it skips. Each output is summed
// in a fixed order, so the result does not depend on the number of threads.
#include <omp.h>

#include "simd.h"

#define STRIP 64  // output columns that are summed in registers
#define DEPTH 96  // rows of `right` at a time, so that a strip of them stays in L1
#define TASK_ROWS 176

typedef struct {
    float value;
    int32_t offset;  // in the strip
} Entry;

count_t sparse_strip(void) { return STRIP; }

// Writes each row's largest magnitude, or NaN if it has any value that is not finite.
void largest_by_row(const float *values, float *largest, count_t rows, count_t width) {
#pragma omp parallel for
    for (count_t row = 0; row < rows; row++) {
        float most = 0, total = 0;  // the total shows any NaN that the maximum would hide
#pragma omp simd reduction(max : most) reduction(+ : total)
        for (count_t i = row * width; i < (row + 1) * width; i++)
            most = MAX(fabsf(values[i]), most), total += fabsf(values[i]);
        largest[row] = isfinite(total) ? most : NAN;
    }
}

// Lists, for each of `rows` rows, the entries that are larger than `threshold`. It also prefetches the next `depth`.
INLINE void list_entries(StridedMatrix left, count_t rows, count_t depth, float threshold, Entry entries[][DEPTH + 1],
                         int32_t *counts) {
    if (left.col_stride == 1) {
        for (count_t row = 0; row < rows; row++) {
            const float *values = left.data + row * left.row_stride;
            int32_t count = 0;
            for (count_t k = 0; k < depth; k += 16) __builtin_prefetch(values + 4 * left.row_stride + k);
            for (int32_t k = 0; k < depth; k++) {
                entries[row][count] = (Entry){values[k], k * STRIP};
                count += fabsf(values[k]) > threshold;
            }
            counts[row] = count;
        }
        return;
    }
    memset(counts, 0, rows * sizeof *counts);
    for (int32_t k = 0; k < depth; k++) {
        const float *values = left.data + k * left.col_stride;
        for (count_t row = 0; row < rows; row += 16) __builtin_prefetch(values + 3 * left.col_stride + row);
        for (count_t row = 0; row < rows; row++) {
            entries[row][counts[row]] = (Entry){values[row], k * STRIP};
            counts[row] += fabsf(values[row]) > threshold;
        }
    }
}

INLINE void add_products(const Entry *entries, count_t count, const float *strip, float *out) {
    vec sums[STRIP / LANES] = {0};
    for (count_t at = 0; at < count; at++)
#pragma GCC unroll 16
        for (int i = 0; i < STRIP / LANES; i++)
            sums[i] += entries[at].value * ((const vec *)(strip + entries[at].offset))[i];
#pragma GCC unroll 16
    for (int i = 0; i < STRIP / LANES; i++) ((vec *)out)[i] += sums[i];
}

// out[rows, columns] += left[rows, depth] @ right[depth, columns]. `columns` is a multiple of STRIP, and one of
// `left`'s strides is 1.
void sparse_matmul(const float *left, count_t left_rows, count_t left_columns, const void *right, count_t is_bf16,
                   float *out, count_t rows, count_t columns, count_t depth, float threshold) {
    count_t tasks = ROUND_UP((rows + TASK_ROWS - 1) / TASK_ROWS, omp_get_max_threads());
#pragma omp parallel for schedule(dynamic)
    for (count_t task = 0; task < tasks; task++) {
        count_t top = rows * task / tasks, height = rows * (task + 1) / tasks - top;
        Entry entries[TASK_ROWS][DEPTH + 1];
        int32_t counts[TASK_ROWS];
        float strip[DEPTH * STRIP] __attribute__((aligned(64)));
        for (count_t first = 0; height && first < depth; first += DEPTH) {
            count_t count = MIN(DEPTH, depth - first);
            StridedMatrix part = {left + top * left_rows + first * left_columns, left_rows, left_columns};
            list_entries(part, height, count, threshold, entries, counts);
            for (count_t column = 0; column < columns; column += STRIP) {
                for (count_t k = 0, at = first * columns + column; k < count; k++, at += columns)
                    for (int i = 0; i < STRIP; i += 4)
                        *(vec4 *)(strip + k * STRIP + i) = is_bf16 ? load4(right, at + i, 1) : load4(right, at + i, 0);
                count_t next = column + STRIP < columns ? first * columns + column + STRIP : (first + DEPTH) * columns;
                for (count_t row = 0; row < height; row++) {
                    float *own = out + (top + row) * columns + column;
                    for (int i = 0; i < STRIP; i += 16) {
                        __builtin_prefetch(own + 2 * columns + i, 1);
                        if (row < DEPTH)
                            __builtin_prefetch((const char *)right + (next + row * columns + i) * (is_bf16 ? 2 : 4), 0,
                                               2);
                    }
                    if (counts[row]) add_products(entries[row], counts[row], strip, own);
                }
            }
        }
    }
}
