// Fused RMSNorm, SwiGLU and RoPE over [rows, width] matrices of float32 or bfloat16. All arithmetic is in float32.
#include "kernels.h"

// LOAD_ROW(x) and OUTPUT_ROW(x) declare `x_row`, a float32 row of x. STORE_ROW(x) writes it back if x is bfloat16.
#define LOAD_ROW(name, row, width) \
    float name##_buffer[width];    \
    const float *name##_row = read_row(name, (row) * name##_stride, name##_is_bf16, width, name##_buffer)
#define OUTPUT_ROW(name, row, width) \
    float name##_buffer[width];      \
    float *name##_row = name##_is_bf16 ? name##_buffer : (float *)name + (row) * name##_stride
#define STORE_ROW(name, row, width) \
    if (name##_is_bf16) store_bf16(name##_row, (uint16_t *)name + (row) * name##_stride, width)
#define MIN_PARALLEL_ELEMENTS 16384  // smaller inputs run on one thread

INLINE const float *read_row(const void *data, count_t offset, count_t is_bf16, count_t width, float *buffer) {
    if (!is_bf16) return (const float *)data + offset;
#pragma omp simd
    for (count_t i = 0; i < width; i++)
        buffer[i] = (FloatBits){(uint32_t)((const uint16_t *)data)[offset + i] << 16}.value;
    return buffer;
}

INLINE void store_bf16(const float *row, uint16_t *out, count_t width) {
#pragma omp simd
    for (count_t i = 0; i < width; i++) {
        uint32_t bits = (FloatBits){.value = row[i]}.bits;
        out[i] = (row[i] != row[i] ? 0x7fc00000u : bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
    }
}

INLINE float inverse_rms(const float *row, count_t width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (count_t i = 0; i < width; i++) squares += row[i] * row[i];
    return 1 / sqrtf(squares / width + epsilon);
}

void rms_norm(MATRIX_ARGS(in), const float *weight, MATRIX_ARGS(out), count_t rows, count_t width, float epsilon) {
#pragma omp parallel for if (rows * width > 2 * MIN_PARALLEL_ELEMENTS)
    for (count_t row = 0; row < rows; row++) {
        LOAD_ROW(in, row, width);
        OUTPUT_ROW(out, row, width);
        float scale = inverse_rms(in_row, width, epsilon);
#pragma omp simd
        for (count_t i = 0; i < width; i++) out_row[i] = in_row[i] * scale * weight[i];
        STORE_ROW(out, row, width);
    }
}

// `d_weight` is [parts, width]. With a fixed number of parts, the result does not depend on the number of threads.
void rms_norm_backward(MATRIX_ARGS(in), const float *weight, MATRIX_ARGS(d_out), MATRIX_ARGS(d_in), float *d_weight,
                       count_t parts, count_t rows, count_t width, float epsilon) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (count_t part = 0; part < parts; part++)
        for (count_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            LOAD_ROW(in, row, width);
            LOAD_ROW(d_out, row, width);
            OUTPUT_ROW(d_in, row, width);
            float scale = inverse_rms(in_row, width, epsilon), dot = 0;
#pragma omp simd reduction(+ : dot)
            for (count_t i = 0; i < width; i++) dot += d_out_row[i] * weight[i] * in_row[i];
            dot *= scale * scale / width;
#pragma omp simd
            for (count_t i = 0; i < width; i++) {
                d_in_row[i] = scale * (d_out_row[i] * weight[i] - dot * in_row[i]);
                d_weight[part * width + i] += d_out_row[i] * in_row[i] * scale;
            }
            STORE_ROW(d_in, row, width);
        }
}

// silu(gate) * up
void swiglu(MATRIX_ARGS(gate), MATRIX_ARGS(up), MATRIX_ARGS(out), count_t rows, count_t width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (count_t row = 0; row < rows; row++) {
        LOAD_ROW(gate, row, width);
        LOAD_ROW(up, row, width);
        OUTPUT_ROW(out, row, width);
#pragma omp simd
        for (count_t i = 0; i < width; i++) out_row[i] = gate_row[i] / (1 + fast_exp(-gate_row[i])) * up_row[i];
        STORE_ROW(out, row, width);
    }
}

void swiglu_backward(MATRIX_ARGS(gate), MATRIX_ARGS(up), MATRIX_ARGS(d_out), MATRIX_ARGS(d_gate), MATRIX_ARGS(d_up),
                     count_t rows, count_t width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (count_t row = 0; row < rows; row++) {
        LOAD_ROW(gate, row, width);
        LOAD_ROW(up, row, width);
        LOAD_ROW(d_out, row, width);
        OUTPUT_ROW(d_gate, row, width);
        OUTPUT_ROW(d_up, row, width);
#pragma omp simd
        for (count_t i = 0; i < width; i++) {
            float sigmoid = 1 / (1 + fast_exp(-gate_row[i])), silu = gate_row[i] * sigmoid;
            d_gate_row[i] = d_out_row[i] * up_row[i] * (sigmoid + silu * (1 - sigmoid));
            d_up_row[i] = d_out_row[i] * silu;
        }
        STORE_ROW(d_gate, row, width);
        STORE_ROW(d_up, row, width);
    }
}

// Rotary embedding of each head. `cosines` and `sines` are [rows, head_dim]. `sign` = -1 gives the backward pass.
void apply_rope(MATRIX_ARGS(in), const float *cosines, const float *sines, MATRIX_ARGS(out), count_t rows,
                count_t width, count_t head_dim, float sign) {
    count_t half = head_dim / 2;
#pragma omp parallel for if (rows * width > 2 * MIN_PARALLEL_ELEMENTS)
    for (count_t row = 0; row < rows; row++) {
        LOAD_ROW(in, row, width);
        OUTPUT_ROW(out, row, width);
        for (count_t head = 0; head < width; head += head_dim)
#pragma omp simd
            for (count_t i = 0; i < half; i++) {
                float cosine = cosines[row * head_dim + i], sine = sign * sines[row * head_dim + i];
                out_row[head + i] = in_row[head + i] * cosine - in_row[head + half + i] * sine;
                out_row[head + half + i] = in_row[head + half + i] * cosine + in_row[head + i] * sine;
            }
        STORE_ROW(out, row, width);
    }
}
