// SIMD helpers shared by the kernels: a dot product, a vectorisable exp and a register-tiled matmul.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define PANEL (2 * LANES)  // output columns in one tile; a panel is a strip of the right matrix this wide
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8  // each row takes two accumulators, and these CPUs have 32 vector registers
#else
#define TILE_ROWS 6
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(count, multiple) (((count) + (multiple) - 1) / (multiple) * (multiple))

typedef int64_t count_t;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float vec4 __attribute__((vector_size(16), aligned(4), may_alias));

typedef union {
    uint32_t bits;
    float value;
} FloatBits;

typedef uint16_t half4 __attribute__((vector_size(8), aligned(2), may_alias));
typedef uint32_t bits4 __attribute__((vector_size(16)));

INLINE float load(const void *data, count_t at, const int is_bf16) {
    return is_bf16 ? (FloatBits){(uint32_t)((const uint16_t *)data)[at] << 16}.value : ((const float *)data)[at];
}

INLINE vec4 load4(const void *data, count_t at, const int is_bf16) {
    if (!is_bf16) return *(const vec4 *)((const float *)data + at);
    return (vec4)(__builtin_convertvector(*(const half4 *)((const uint16_t *)data + at), bits4) << 16);
}

INLINE float dot(const float *left, const float *right, count_t count) {
    vec sums = {0};
    count_t i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const vec *)(left + i) * *(const vec *)(right + i);
    vec4 fours = {0};
    for (count_t lane = 0; lane < LANES; lane += 4) fours += *(vec4 *)((float *)&sums + lane);
    float sum = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    for (; i < count; i++) sum += left[i] * right[i];
    return sum;
}

// exp(x) within 2 ulp; NaN propagates. Returns 0 for x < -60, since products of such values are slow denormals.
INLINE float fast_exp(float x) {
    float bounded = x < -60.0f ? -60.0f : x > 88.0f ? 88.0f : x;
    union {
        float value;
        uint32_t bits;
    } power = {bounded * 1.44269504f + 12582912.0f};  // rounds into the low bits
    float whole = power.value - 12582912.0f;
    float rest = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
    float series = 1.0f / 5040;
    series = series * rest + 1.0f / 720;
    series = series * rest + 1.0f / 120;
    series = series * rest + 1.0f / 24;
    series = series * rest + 1.0f / 6;
    series = series * rest + 0.5f;
    series = series * rest + 1.0f;
    series = series * rest + 1.0f;
    power.bits = (power.bits + 127) << 23;
    return x < -60.0f ? 0.0f : series * power.value;
}

// Copies PANEL rows, of float32 or bfloat16, into `out` [depth, PANEL] in blocks of 4 x 4. Returns the depth that it
// did.
INLINE count_t transpose_panel(const void *rows, count_t stride, const int is_bf16, count_t depth, float *out) {
    count_t whole = depth / 4 * 4;
    for (int lane = 0; lane < PANEL; lane += 4)
        for (count_t k = 0; k < whole; k += 4) {
            vec4 in[4];
            for (int i = 0; i < 4; i++) in[i] = load4(rows, (lane + i) * stride + k, is_bf16);
            for (int i = 0; i < 4; i++)
                *(vec4 *)(out + (k + i) * PANEL + lane) = (vec4){in[0][i], in[1][i], in[2][i], in[3][i]};
        }
    return whole;
}

// The left operand of a matmul, with its row and column strides, so that it can be read transposed.
typedef struct {
    const float *data;
    count_t row_stride, col_stride;
} StridedMatrix;

// out[rows, PANEL] = left[rows, depth] @ right[depth, PANEL], summed in registers. Adds to `out` if `accumulate`.
INLINE void tile(const int rows, count_t depth, StridedMatrix left, const float *right, count_t right_stride,
                 float *out, count_t out_stride, int accumulate, const char *ahead, count_t ahead_step) {
    vec sums[TILE_ROWS][2];
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
        sums[r][0] = accumulate ? *(vec *)(out + r * out_stride) : (vec){0};
        sums[r][1] = accumulate ? *(vec *)(out + r * out_stride + LANES) : (vec){0};
    }
    for (count_t k = 0; k < depth; k++, right += right_stride, left.data += left.col_stride, ahead += ahead_step) {
        if (ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            if (LANES == 16) __builtin_prefetch(ahead + 64, 0, 2);
        }
        vec low = *(const vec *)right, high = *(const vec *)(right + LANES);
#pragma GCC unroll 8
        for (int r = 0; r < rows; r++) {
            float factor = left.data[r * left.row_stride];
            sums[r][0] += low * factor;
            sums[r][1] += high * factor;
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
        *(vec *)(out + r * out_stride) = sums[r][0];
        *(vec *)(out + r * out_stride + LANES) = sums[r][1];
    }
}

// Multiplies all rows by one panel, tile by tile. With `prefetch`, each tile also prefetches a part of panel `next`.
INLINE void panel(count_t rows, count_t depth, StridedMatrix left, const float *right, count_t right_stride, float *out,
                  count_t out_stride, int accumulate, const int prefetch, const float *next) {
    count_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    count_t ahead_step = prefetch ? (4 * PANEL + tiles - 1) / tiles : 0;
    if (prefetch && ahead_step <= 0) __builtin_unreachable();  // lets the compiler drop a branch from the inner loop
    for (const char *ahead = (const char *)next; tiles; tiles--, ahead += ahead_step * depth) {
        count_t tile_rows = (rows + tiles - 1) / tiles;
#define TILE_OF(n)                                                                                 \
    case n:                                                                                        \
        tile(n, depth, left, right, right_stride, out, out_stride, accumulate, ahead, ahead_step); \
        break;
        switch (tile_rows) {
            TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
#if TILE_ROWS > 6
            TILE_OF(7) TILE_OF(8)
#endif
        }
        rows -= tile_rows, left.data += tile_rows * left.row_stride, out += tile_rows * out_stride;
    }
}
