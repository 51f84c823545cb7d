// The gated delta rule token by token, and the causal convolution before it. A head's state stays in the CPU's cache
// while its segment is computed. recurrence.py gives the shapes. All tensors are contiguous.
#include "simd.h"

#define DELTA_ARGS                                                                                                   \
    const float *query, const float *key, const float *value, const float *log_decay, const float *beta,             \
        const int64_t *starts, count_t segments, count_t key_heads, count_t heads, count_t key_dim, count_t value_dim
#define KEY_AT(token) (((token) * key_heads + head * key_heads / heads) * key_dim)
// Columns of the state do not depend on each other. A strip of them keeps its sums in registers.
#define STRIPS(call)                                                                   \
    do {                                                                               \
        count_t j = 0;                                                                 \
        for (const int width = 4 * LANES; j + width <= value_dim; j += width) call;    \
        for (const int width = LANES; j + width <= value_dim; j += width) call;        \
        for (const int width = 1; j + width <= value_dim; j += width) call;            \
    } while (0)

// out = left @ state
INLINE void read_strip(const int width, const float *left, const float *state, float *out, count_t key_dim,
                       count_t value_dim) {
    float sums[4 * LANES] = {0};
    for (count_t i = 0; i < key_dim; i++)
#pragma omp simd
        for (int j = 0; j < width; j++) sums[j] += left[i] * state[i * value_dim + j];
    memcpy(out, sums, 4 * width);
}

// state = scale * state + outer(column, row), and then out = left @ state
INLINE void write_strip(const int width, float scale, const float *column, const float *row, const float *left,
                        float *state, float *out, count_t key_dim, count_t value_dim) {
    float sums[4 * LANES] = {0}, own[4 * LANES];
    memcpy(own, row, 4 * width);
    for (count_t i = 0; i < key_dim; i++) {
        float factor = column[i], weight = left[i], *values = state + i * value_dim;
#pragma omp simd
        for (int j = 0; j < width; j++) sums[j] += weight * (values[j] = scale * values[j] + factor * own[j]);
    }
    memcpy(out, sums, 4 * width);
}

// Segment s is the tokens [starts[s], starts[s + 1]), and updates `states[slots[s]]` in place.
// `errors` may be null. It gets each value less what the decayed state recalls for its key.
void delta_rule(DELTA_ARGS, float *states, const int64_t *slots, float *out, float *errors) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (count_t segment = 0; segment < segments; segment++)
        for (count_t head = 0; head < heads; head++) {
            float *state = states + (slots[segment] * heads + head) * key_dim * value_dim, written[value_dim];
            for (count_t token = starts[segment]; token < starts[segment + 1]; token++) {
                const float *k = key + KEY_AT(token), *q = query + KEY_AT(token);
                count_t at = token * heads + head, row = at * value_dim;
                float decay = fast_exp(log_decay[at]);
                STRIPS(read_strip(width, k, state + j, written + j, key_dim, value_dim));
                for (count_t j = 0; j < value_dim; j++) written[j] = value[row + j] - decay * written[j];
                if (errors) memcpy(errors + row, written, 4 * value_dim);
                for (count_t j = 0; j < value_dim; j++) written[j] *= beta[at];
                STRIPS(write_strip(width, decay, k, written + j, q, state + j, out + row + j, key_dim, value_dim));
            }
        }
}

// Needs no stored states. A pass from the end carries the state's gradient, and a pass from the start rebuilds the state.
// `d_states` comes in as the final states' gradient and leaves as the initial ones'. `states` starts as the initial
// ones, and is overwritten. `d_query` and `d_key` have a row for every head, and the caller sums those that share a key.
void delta_rule_backward(DELTA_ARGS, float *states, const float *errors, const float *d_out, float *d_states,
                         float *d_query, float *d_key, float *d_value, float *d_log_decay, float *d_beta) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (count_t segment = 0; segment < segments; segment++)
        for (count_t head = 0; head < heads; head++) {
            count_t offset = (segment * heads + head) * key_dim * value_dim;
            float *state = states + offset, *d_state = d_states + offset, d_written[value_dim];
            for (count_t token = starts[segment + 1] - 1; token >= starts[segment]; token--) {
                const float *k = key + KEY_AT(token), *q = query + KEY_AT(token);
                count_t at = token * heads + head, row = at * value_dim;
                STRIPS(write_strip(width, 1, q, d_out + row + j, k, d_state + j, d_written + j, key_dim, value_dim));
                d_beta[at] = dot(d_written, errors + row, value_dim);
                for (count_t j = 0; j < value_dim; j++) d_value[row + j] = beta[at] * d_written[j];
                float decay = fast_exp(log_decay[at]);
                for (count_t i = 0; i < key_dim; i++) {
                    float *values = d_state + i * value_dim, factor = k[i];
                    d_key[at * key_dim + i] = beta[at] * dot(values, errors + row, value_dim);
#pragma omp simd
                    for (count_t j = 0; j < value_dim; j++) values[j] = decay * (values[j] - factor * d_value[row + j]);
                }
            }
            // A decay's gradient is the inner product of the state before it with that state's gradient. From one token
            // to the next, that changes only by what the token reads and writes.
            double product = dot(state, d_state, key_dim * value_dim);
            for (count_t token = starts[segment]; token < starts[segment + 1]; token++) {
                const float *k = key + KEY_AT(token), *q = query + KEY_AT(token);
                count_t at = token * heads + head, row = at * value_dim;
                float decay = fast_exp(log_decay[at]);
                d_log_decay[at] = product;
                for (count_t i = 0; i < key_dim; i++) {
                    float *values = state + i * value_dim, factor = beta[at] * k[i];
                    float d_written_key = d_key[at * key_dim + i], recalled = decay * dot(values, d_value + row, value_dim);
                    d_key[at * key_dim + i] -= recalled;
#pragma omp simd
                    for (count_t j = 0; j < value_dim; j++) values[j] = decay * values[j] + factor * errors[row + j];
                    d_query[at * key_dim + i] = dot(values, d_out + row, value_dim);
                    product += k[i] * (d_written_key + recalled) - q[i] * d_query[at * key_dim + i];
                }
            }
        }
}

// out[token] = the sum over taps of weight[tap] * table[indexes[tap, token]]
void convolve(const float *table, const float *weight, const int64_t *indexes, count_t taps, count_t tokens,
              count_t channels, float *out) {
#pragma omp parallel for
    for (count_t token = 0; token < tokens; token++) {
        float *sums = memset(out + token * channels, 0, 4 * channels);
        for (count_t tap = 0; tap < taps; tap++) {
            const float *row = table + indexes[tap * tokens + token] * channels;
#pragma omp simd
            for (count_t c = 0; c < channels; c++) sums[c] += weight[tap * channels + c] * row[c];
        }
    }
}

// `d_table` and `d_weight` are zeroed. Threads take different channels, so no two add to the same place.
void convolve_backward(const float *table, const float *weight, const int64_t *indexes, count_t taps, count_t tokens,
                       count_t channels, const float *d_out, float *d_table, float *d_weight) {
#pragma omp parallel for
    for (count_t first = 0; first < channels; first += 256)
        for (count_t token = 0; token < tokens; token++)
            for (count_t tap = 0; tap < taps; tap++) {
                count_t row = indexes[tap * tokens + token] * channels, end = MIN(first + 256, channels);
#pragma omp simd
                for (count_t c = first; c < end; c++) {
                    d_table[row + c] += weight[tap * channels + c] * d_out[token * channels + c];
                    d_weight[tap * channels + c] += table[row + c] * d_out[token * channels + c];
                }
            }
}
