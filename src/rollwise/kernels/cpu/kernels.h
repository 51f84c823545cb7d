// The kernels that one file calls in another.
#pragma once
#include "simd.h"

#define MATRIX_ARGS(name) void *name, count_t name##_stride, count_t name##_is_bf16
#define HEAD_ARGS(name) float *name, count_t name##_head, count_t name##_token

// A linear layer with prepacked weights.
typedef struct {
    const float *panels, *bias;
    count_t inputs, outputs;
    count_t padded;  // the outputs in whole panels, which is the row stride of a result
} Linear;

void packed_linear(const Linear *layer, const float *in, float *out, count_t rows);
void rms_norm(MATRIX_ARGS(in), const float *weight, MATRIX_ARGS(out), count_t rows, count_t width, float epsilon);
void swiglu(MATRIX_ARGS(gate), MATRIX_ARGS(up), MATRIX_ARGS(out), count_t rows, count_t width);
void apply_rope(MATRIX_ARGS(in), const float *cosines, const float *sines, MATRIX_ARGS(out), count_t rows,
                count_t width, count_t head_dim, float sign);
void paged_attention(HEAD_ARGS(query), HEAD_ARGS(key), HEAD_ARGS(value), HEAD_ARGS(out), float *lse, float *keys,
                     float *values, count_t slots, count_t block_size, const int64_t *block_tables,
                     const int64_t *by_token, const int64_t *copies, count_t copy_count, count_t tokens,
                     count_t kv_heads, count_t group, count_t head_dim, count_t window, float scale);
