// A linear layer with 8-bit weights, each output's with a scale of its own. Activations are rounded to 16 bits, since
// their outliers would leave too little of 8 to the others. x86 multiplies twice as many of those at once as of floats.
#include "kernels.h"

#define WEIGHT_MAX 127
#define MIN_SCALE 1e-30f  // a row with a smaller one counts as zeros
#define ROWS_AT_ONCE 192  // input rows that stay in L2 while the weights stream past

typedef int32_t sums_vec __attribute__((vector_size(4 * LANES)));
typedef int16_t pairs_vec __attribute__((vector_size(4 * LANES)));
typedef int8_t bytes_vec __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int32_t pair_t __attribute__((aligned(2), may_alias));

#if LANES == 8 && defined(__AVX2__)
#include <immintrin.h>
#define HAS_PAIRS 1
#define LOAD_PAIRS(bytes) (pairs_vec) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)(bytes)))
#define MULTIPLY_PAIRS(a, b) (sums_vec) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#elif LANES == 16 && defined(__AVX512BW__)
#include <immintrin.h>
#define HAS_PAIRS 1
#define LOAD_PAIRS(bytes) (pairs_vec) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)(bytes)))
#define MULTIPLY_PAIRS(a, b) (sums_vec) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#else
#define HAS_PAIRS 0
#define LOAD_PAIRS(bytes) __builtin_convertvector(*(const bytes_vec*)(bytes), pairs_vec)
INLINE sums_vec MULTIPLY_PAIRS(pairs_vec a, pairs_vec b) {
    sums_vec sums;
    for (int i = 0; i < LANES; i++) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    return sums;
}
#endif

count_t int8_is_vectorized(void) { return HAS_PAIRS; }

INLINE int32_t nearest(float value) { return (int32_t)(value + copysignf(0.5f, value)); }

// As pack_weight, into [panels, pairs of inputs, PANEL, 2]. A weight that is not finite makes its output's scale NaN.
void pack_weight_int8(const float* weight, int8_t* packed, float* scales, count_t start, count_t count,
                      count_t inputs) {
    count_t depth = ROUND_UP(inputs, 2);
#pragma omp parallel for
    for (count_t output = start; output < start + count; output++) {
        int8_t rounded[depth], *column = packed + output / PANEL * PANEL * depth + output % PANEL * 2;
        const float* row = weight + (output - start) * inputs;
        float total, scale = largest_magnitude(row, inputs, &total) / WEIGHT_MAX;
        scales[output] = isfinite(total) ? scale : NAN;
        memset(rounded, 0, depth);
        if (scales[output] >= MIN_SCALE)
            for (count_t k = 0; k < inputs; k++) rounded[k] = nearest(row[k] * (1 / scale));
        for (count_t k = 0; k < depth; k += 2) memcpy(column + k * PANEL, rounded + k, 2);
    }
}

// Returns the row's scale, which is large enough that no sum of products can overflow 32 bits.
INLINE float quantize_row(const float* row, int16_t* out, count_t inputs) {
    float total, largest = largest_magnitude(row, inputs, &total);
    float scale = MAX(largest / INT16_MAX, total / (0.99f * INT32_MAX / WEIGHT_MAX - inputs));
    if (!isfinite(total) || scale < MIN_SCALE) {
        memset(out, 0, 2 * ROUND_UP(inputs, 2));
        return isfinite(total) ? 0 : NAN;
    }
    float inverse = 1 / scale;
    out[ROUND_UP(inputs, 2) - 1] = 0;
    for (count_t k = 0; k < inputs; k++) out[k] = nearest(row[k] * inverse);
    return scale;
}

INLINE void int8_tile(const int rows, count_t depth, const int16_t* in, const float* row_scales, const int8_t* weights,
                      const float* scales, float* out, count_t out_stride, const int8_t* ahead, count_t ahead_step) {
    sums_vec sums[TILE_ROWS][2] = {0};
    for (count_t k = 0; k < depth; k += 2, weights += 2 * PANEL, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        pairs_vec low = LOAD_PAIRS(weights), high = LOAD_PAIRS(weights + PANEL);
#pragma GCC unroll 8
        for (int r = 0; r < rows; r++) {
            pairs_vec factors = (pairs_vec)((sums_vec){0} + *(const pair_t*)(in + r * depth + k));
            sums[r][0] += MULTIPLY_PAIRS(low, factors);
            sums[r][1] += MULTIPLY_PAIRS(high, factors);
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < 2; half++)
            ((vec*)(out + r * out_stride))[half] =
                __builtin_convertvector(sums[r][half], vec) * ((const vec*)scales)[half] * row_scales[r];
}

void multiply_int8(const Linear* layer, const float* in, float* out, float* scratch, count_t rows) {
    count_t inputs = layer->inputs, depth = ROUND_UP(inputs, 2), padded = layer->padded;
    count_t parts = (rows + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
    float* row_scales = scratch;
    int16_t* rounded = (int16_t*)(scratch + rows);
#pragma omp parallel
    {
#pragma omp for
        for (count_t row = 0; row < rows; row++)
            row_scales[row] = quantize_row(in + row * inputs, rounded + row * depth, inputs);
        for (count_t part = 0; part < parts; part++) {
#pragma omp for schedule(static) nowait
            for (count_t first = 0; first < padded; first += PANEL) {
                count_t row = rows * part / parts, end = rows * (part + 1) / parts;
                count_t tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS, ahead_step = (2 * PANEL + tiles - 1) / tiles;
                const int8_t *weights = (const int8_t*)layer->panels + first * depth, *ahead = weights + PANEL * depth;
                for (; tiles; tiles--, ahead += ahead_step * depth / 2) {
                    count_t tile_rows = (end - row + tiles - 1) / tiles;
#define INT8_TILE_OF(n)                                                                              \
    case n:                                                                                          \
        int8_tile(n, depth, rounded + row * depth, row_scales + row, weights, layer->scales + first, \
                  out + row * padded + first, padded, ahead, ahead_step);                            \
        break;
                    switch (tile_rows) { FOR_EACH_TILE_HEIGHT(INT8_TILE_OF) }
                    row += tile_rows;
                }
            }
        }
    }
}
