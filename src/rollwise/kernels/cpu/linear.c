// A linear layer with prepacked weights, for small decode batches, where reading the weights takes most of the time.
#include "kernels.h"

#define ROWS_AT_ONCE 96  // input rows that stay in L2 while the weights stream past

count_t panel_width(void) { return PANEL; }

// Writes `weight` [count, inputs] as the outputs from `start` on. `packed` is [panels, inputs, PANEL], so that a tile
// reads consecutive memory.
void pack_weight(const float *weight, float *packed, count_t start, count_t count, count_t inputs) {
#pragma omp parallel for
    for (count_t first = start / PANEL * PANEL; first < start + count; first += PANEL) {
        count_t from = MAX(first, start), to = MIN(first + PANEL, start + count);
        const float *rows = weight + (from - start) * inputs;
        float *out = packed + first * inputs + from - first;
        count_t done = to - from == PANEL ? transpose_panel(rows, inputs, 0, inputs, out) : 0;
        for (count_t k = done; k < inputs; k++)
            for (count_t lane = 0; lane < to - from; lane++) out[k * PANEL + lane] = rows[lane * inputs + k];
    }
}

// out[rows, padded] = in[rows, inputs] @ weight.T + bias
void packed_linear(const Linear *layer, const float *in, float *out, count_t rows) {
    count_t parts = (rows + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE, inputs = layer->inputs, padded = layer->padded;
#pragma omp parallel
    for (count_t part = 0; part < parts; part++) {
        count_t row = rows * part / parts, count = rows * (part + 1) / parts - row;
#pragma omp for schedule(static) nowait
        for (count_t first = 0; first < padded; first += PANEL) {
            const float *weights = layer->panels + first * inputs;
            panel(count, inputs, (StridedMatrix){in + row * inputs, inputs, 1}, weights, PANEL,
                  out + row * padded + first, padded, 0, 1, weights + PANEL * inputs);
        }
    }
    if (!layer->bias) return;
#pragma omp parallel for
    for (count_t row = 0; row < rows; row++)
        for (count_t i = 0; i < layer->outputs; i++) out[row * layer->padded + i] += layer->bias[i];
}
