// All the sampler's layers in one call, for models laid out as Llama is. It runs the kernels that models/blocks runs
// one by one. Reading the weights evicts Python from the CPU's caches, so each return to it is slow.
#include "kernels.h"

#define MLP_TOKENS 192  // at a time, so that what lies between its two matmuls stays in the CPU's cache
#define FLOAT32(pointer, stride) (void *)(pointer), stride, 0

typedef struct {
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;  // the last two may be null
    const Linear *qkv, *output, *gate_up, *down;
    float *keys, *values;
    count_t window;
} Layer;

// Sizes are those of the first layer, and the same in all.
typedef struct {
    float *rows, *projected, *rotated, *lse;
    count_t floats;
} Scratch;

static Scratch divide(float *memory, const Layer *layer, count_t tokens, count_t heads) {
    count_t mlp_tokens = MIN(tokens, MLP_TOKENS), widest = MAX(layer->qkv->inputs, layer->output->inputs);
    count_t rows = MAX(tokens * widest, mlp_tokens * layer->down->inputs);
    count_t projected =
        MAX(tokens * MAX(layer->qkv->padded, layer->output->padded), mlp_tokens * layer->gate_up->padded);
    count_t rotated = MAX(tokens * layer->qkv->outputs, mlp_tokens * layer->down->padded), lse = tokens * heads;
    rows = ROUND_UP(rows, 16), projected = ROUND_UP(projected, 16), rotated = ROUND_UP(rotated, 16);
    Scratch scratch = {.floats = rows + projected + rotated + lse};
    if (memory) {
        scratch.rows = memory, scratch.projected = memory + rows;
        scratch.rotated = scratch.projected + projected, scratch.lse = scratch.rotated + rotated;
    }
    return scratch;
}

// In units of 16 floats, as ctypes reads a result as 32 bits.
count_t layers_scratch_size(const Layer *layers, count_t tokens, count_t heads) {
    return divide(0, layers, tokens, heads).floats / 16 + 1;
}

static void add_to_residual(float *hidden, const float *update, const Linear *from, count_t tokens) {
#pragma omp parallel for
    for (count_t token = 0; token < tokens; token++)
        for (count_t i = 0; i < from->outputs; i++)
            hidden[token * from->outputs + i] += update[token * from->padded + i];
}

// In place.
static void norm_heads(float *rows, count_t stride, count_t tokens, count_t heads, count_t head_dim,
                       const float *weight, float epsilon) {
    for (float *head = rows; head < rows + heads * head_dim; head += head_dim)
        rms_norm(FLOAT32(head, stride), weight, FLOAT32(head, stride), tokens, head_dim, epsilon);
}

static void feed_forward(const Layer *layer, float *hidden, Scratch scratch, count_t tokens, float epsilon) {
    count_t width = layer->gate_up->inputs, stride = layer->gate_up->padded, size = layer->down->inputs;
    count_t parts = (tokens + MLP_TOKENS - 1) / MLP_TOKENS;
    for (count_t part = 0; part < parts; part++) {
        count_t first = tokens * part / parts, count = tokens * (part + 1) / parts - first;
        float *own = hidden + first * width, *gate = scratch.projected;
        rms_norm(FLOAT32(own, width), layer->mlp_norm, FLOAT32(scratch.rows, width), count, width, epsilon);
        packed_linear(layer->gate_up, scratch.rows, gate, count);
        swiglu(FLOAT32(gate, stride), FLOAT32(gate + size, stride), FLOAT32(scratch.rows, size), count, size);
        packed_linear(layer->down, scratch.rows, scratch.rotated, count);
        add_to_residual(own, scratch.rotated, layer->down, count);
    }
}

// Works in place on `hidden` [tokens, width], and leaves the results for the tokens `wanted`, which are in rising
// order, in its first rows. The arguments from `slots` to `scale` are paged_attention's.
void run_layers(const Layer *layers, count_t layer_count, float *hidden, float *memory, const int64_t *wanted,
                count_t wanted_count, const float *cosines, const float *sines, count_t slots, count_t block_size,
                const int64_t *block_tables, const int64_t *by_token, const int64_t *copies, count_t copy_count,
                count_t tokens, count_t kv_heads, count_t group, count_t head_dim, float scale, float epsilon) {
    Scratch scratch = divide(memory, layers, tokens, kv_heads * group);
    float *rows = scratch.rows, *qkv = scratch.projected, *rotated = scratch.rotated;
    count_t width = layers->qkv->inputs, stride = layers->qkv->padded, query_size = layers->output->inputs;
    count_t rotated_size = query_size + kv_heads * head_dim;
    for (const Layer *layer = layers; layer < layers + layer_count; layer++) {
        rms_norm(FLOAT32(hidden, width), layer->attention_norm, FLOAT32(rows, width), tokens, width, epsilon);
        packed_linear(layer->qkv, rows, qkv, tokens);
        if (layer->query_norm) {
            norm_heads(qkv, stride, tokens, kv_heads * group, head_dim, layer->query_norm, epsilon);
            norm_heads(qkv + query_size, stride, tokens, kv_heads, head_dim, layer->key_norm, epsilon);
        }
        apply_rope(FLOAT32(qkv, stride), cosines, sines, FLOAT32(rotated, rotated_size), tokens, rotated_size, head_dim,
                   1);
        paged_attention(rotated, head_dim, rotated_size, rotated + query_size, head_dim, rotated_size,
                        qkv + rotated_size, head_dim, stride, rows, head_dim, query_size, scratch.lse, layer->keys,
                        layer->values, slots, block_size, block_tables, by_token, copies, copy_count, tokens, kv_heads,
                        group, head_dim, layer->window, scale);
        if (layer == layers + layer_count - 1) {  // only attention reads other tokens, and this was the last
            for (count_t i = 0; i < wanted_count; i++) {
                memmove(hidden + i * width, hidden + wanted[i] * width, width * sizeof(float));
                memmove(rows + i * query_size, rows + wanted[i] * query_size, query_size * sizeof(float));
            }
            tokens = wanted_count;
        }
        packed_linear(layer->output, rows, scratch.projected, tokens);
        add_to_residual(hidden, scratch.projected, layer->output, tokens);
        feed_forward(layer, hidden, scratch, tokens, epsilon);
    }
}
