// AdamW in one pass over memory, which also measures how far the weights move.
#include "simd.h"

// As torch's AdamW, with the gradient divided by `shrink`. `step_size` and `correction` hold the two bias corrections.
// `moves` gets the sum of the squared changes of each `segment` weights, so that no sum depends on the threads.
void adamw(float *weights, const float *gradients, float *means, float *squares, float *moves, count_t count,
           count_t segment, float shrink, float decay, float mean_rate, float beta2, float square_rate, float step_size,
           float correction, float epsilon) {
#pragma omp parallel for if (count > segment)
    for (count_t first = 0; first < count; first += segment) {
        float moved = 0;
#pragma omp simd reduction(+ : moved)
        for (count_t i = first; i < MIN(first + segment, count); i++) {
            float gradient = gradients[i] / shrink, before = weights[i];
            means[i] += mean_rate * (gradient - means[i]);
            squares[i] = beta2 * squares[i] + square_rate * gradient * gradient;
            weights[i] = before * decay - step_size * means[i] / (sqrtf(squares[i]) / correction + epsilon);
            moved += (weights[i] - before) * (weights[i] - before);
        }
        moves[first / segment] = moved;
    }
}
