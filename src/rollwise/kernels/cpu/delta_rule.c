// The gated delta rule, token by token. A head's state stays in the CPU's cache while its segment is computed.
#include "simd.h"

// Updates `width` columns of the state [key_dim, value_dim]. The columns do not depend on each other.
INLINE void update_columns(const int width, const float *query, const float *key, const float *value, float decay,
                           float beta, float *state, float *out, count_t key_dim, count_t value_dim) {
    float error[width], sums[width];
    for (int j = 0; j < width; j++) error[j] = sums[j] = 0;
    for (count_t i = 0; i < key_dim; i++)
#pragma omp simd
        for (int j = 0; j < width; j++) error[j] += key[i] * state[i * value_dim + j];
    for (int j = 0; j < width; j++) error[j] = beta * (value[j] - decay * error[j]);
    for (count_t i = 0; i < key_dim; i++)
#pragma omp simd
        for (int j = 0; j < width; j++) {
            float updated = decay * state[i * value_dim + j] + key[i] * error[j];
            state[i * value_dim + j] = updated;
            sums[j] += query[i] * updated;
        }
    for (int j = 0; j < width; j++) out[j] = sums[j];
}

// Segment s is the tokens [starts[s], starts[s + 1]), and updates `states[slots[s]]` in place.
// delta_rule.py gives the shapes. All tensors are contiguous.
void delta_rule(const float *query, const float *key, const float *value, const float *log_decay, const float *beta,
                float *out, float *states, const int64_t *slots, const int64_t *starts, count_t segments,
                count_t key_heads, count_t heads, count_t key_dim, count_t value_dim) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (count_t segment = 0; segment < segments; segment++)
        for (count_t head = 0; head < heads; head++) {
            float *state = states + (slots[segment] * heads + head) * key_dim * value_dim;
            for (count_t token = starts[segment]; token < starts[segment + 1]; token++) {
                count_t at = token * heads + head, key_at = (token * key_heads + head * key_heads / heads) * key_dim;
                float decay = fast_exp(log_decay[at]);
#define COLUMNS_OF(width)                                                                                    \
    for (; j + (width) <= value_dim; j += (width))                                                           \
        update_columns(width, query + key_at, key + key_at, value + at * value_dim + j, decay, beta[at], \
                       state + j, out + at * value_dim + j, key_dim, value_dim);
                count_t j = 0;
                COLUMNS_OF(4 * LANES) COLUMNS_OF(LANES) COLUMNS_OF(1)
            }
        }
}
