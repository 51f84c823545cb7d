// Softmax and sampling over logits [rows, width], a row at a time so that it stays in the CPU cache.
#include "simd.h"

#define SEGMENT 512  // values summed in float at a time; one float sum over a whole vocabulary loses precision

// In-place softmax. `stats` is [3, rows]: the maximum logit, logsumexp(logits - maximum), and the entropy.
void softmax(float *logits, float *stats, count_t rows, count_t width) {
#pragma omp parallel for
    for (count_t row = 0; row < rows; row++) {
        float *values = logits + row * width, max_logit = -INFINITY;
#pragma omp simd reduction(max : max_logit)
        for (count_t i = 0; i < width; i++) max_logit = MAX(values[i], max_logit);
        double total = 0, weighted = 0;
        for (count_t first = 0; first < width; first += SEGMENT) {
            float partial = 0, partial_weighted = 0;
#pragma omp simd reduction(+ : partial, partial_weighted)
            for (count_t i = first; i < MIN(first + SEGMENT, width); i++) {
                float shifted = values[i] - max_logit, weight = fast_exp(shifted);
                partial += weight, partial_weighted += weight * MAX(shifted, -100.0f), values[i] = weight;
            }
            total += partial, weighted += partial_weighted;
        }
        float scale = 1 / total;
#pragma omp simd
        for (count_t i = 0; i < width; i++) values[i] *= scale;
        stats[row] = max_logit;
        stats[rows + row] = log(total);
        stats[2 * rows + row] = log(total) - weighted / total;
    }
}

// Inverse-CDF sampling: finds the segment that holds each draw's quantile, then the token within that segment.
// A token of zero weight is never returned.
void sample_inverse_cdf(const float *weights, const int64_t *rows, const double *quantiles, int64_t *tokens,
                        float *totals, count_t draws, count_t width) {
    count_t segments = (width + SEGMENT - 1) / SEGMENT;
#pragma omp parallel for
    for (count_t draw = 0; draw < draws; draw++) {
        const float *row_weights = weights + rows[draw] * width;
        float sums[segments];
        double total = 0;
        for (count_t at = 0; at < segments; at++) {
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (count_t i = at * SEGMENT; i < MIN((at + 1) * SEGMENT, width); i++) sum += row_weights[i];
            total += sums[at] = sum;
        }
        double remaining = quantiles[draw] * total;
        count_t found = 0;
        for (count_t at = 0; at < segments && remaining >= 0; at++)
            if (sums[at] > 0) found = at, remaining -= sums[at];
        remaining += sums[found];
        tokens[draw] = 0, totals[draw] = total;
        for (count_t i = found * SEGMENT; i < MIN((found + 1) * SEGMENT, width) && remaining >= 0; i++)
            if (row_weights[i] > 0) tokens[draw] = i, remaining -= row_weights[i];
    }
}
