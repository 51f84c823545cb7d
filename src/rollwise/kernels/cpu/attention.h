// FlashAttention-style building blocks: a block of queries attends to one chunk of keys at a time, with an online
// softmax. Each (token, query head) pair is a column, so the softmax reduces across rows and needs no SIMD shuffles.
#pragma once
#include "kernels.h"

#define COLUMNS 96  // (token, query head) pairs in a block
#define CHUNK 64  // keys in a chunk
#define INITIAL_MAX -1e30f  // the running maximum before any key is seen
#define ALIGNED(name, count) name[count] __attribute__((aligned(64)))
#define HEAD_TENSOR(name) \
    (HeadTensor) { name, name##_head, name##_token }

typedef struct {
    float *data;
    count_t head, token;
} HeadTensor;  // [heads, tokens, head_dim], with strides
// `group` is the number of query heads for each KV head.
typedef struct {
    count_t tokens, kv_heads, group, head_dim, window;
    float scale;
} AttentionShape;

// Columns [first, first + count) of one KV head, ordered by token and then by query head.
typedef struct {
    AttentionShape shape;
    count_t key_head, first, count, width;  // `width` is padded to whole panels
    int32_t token[COLUMNS], position[COLUMNS];
    float running_max[COLUMNS], running_sum[COLUMNS];  // the online softmax's running maximum and sum
} QueryBlock;

// Key i is visible to the tokens in [from[i], subtree_end[i]).
typedef struct {
    count_t count;
    const float *keys, *values;  // [count, head_dim]
    int32_t from[CHUNK], subtree_end[CHUNK], position[CHUNK];
} KeyChunk;

static void matmul(count_t rows, count_t columns, count_t depth, StridedMatrix left, const float *right,
                   count_t right_stride, float *out, count_t out_stride, int accumulate) {
    for (count_t first = 0; first < columns; first += PANEL)
        panel(rows, depth, left, right + first, right_stride, out + first, out_stride, accumulate, 0, right);
}

INLINE void prefetch_row(const float *rows, count_t row, count_t head_dim) {
    for (count_t i = 0; i < head_dim; i += 16) __builtin_prefetch(rows + row * head_dim + i, 0, 2);
}

INLINE QueryBlock begin_block(AttentionShape shape, count_t key_head, count_t first, count_t count,
                              const int64_t *positions) {
    QueryBlock block = {
        .shape = shape, .key_head = key_head, .first = first, .count = count, .width = ROUND_UP(count, PANEL)};
    for (count_t c = 0; c < block.width; c++) {
        block.token[c] = c < count ? (first + c) / shape.group : -1;  // padding columns attend to no key
        block.position[c] = c < count ? positions[block.token[c]] : 0;
        block.running_max[c] = INITIAL_MAX;
    }
    return block;
}

INLINE float *column_of(const QueryBlock *block, HeadTensor heads, count_t c) {
    count_t head = block->key_head * block->shape.group + (block->first + c) % block->shape.group;
    return heads.data + head * heads.head + block->token[c] * heads.token;
}

// Gathers the block's columns, times `scale`, into `out` [head_dim, COLUMNS].
INLINE void read_columns(const QueryBlock *block, HeadTensor heads, float scale, float *out) {
    memset(out, 0, block->shape.head_dim * COLUMNS * sizeof(float));
    for (count_t c = 0; c < block->count; c++) {
        const float *column = column_of(block, heads, c);
        for (count_t i = 0; i < block->shape.head_dim; i++) out[i * COLUMNS + c] = column[i] * scale;
    }
}

// Writes the attention scores [keys, COLUMNS], with -inf where a key is masked.
INLINE void masked_scores(const QueryBlock *block, const KeyChunk *chunk, const float *queries, float *scores) {
    count_t head_dim = block->shape.head_dim;
    int32_t window = block->shape.window;
    matmul(chunk->count, block->width, head_dim, (StridedMatrix){chunk->keys, head_dim, 1}, queries, COLUMNS, scores,
           COLUMNS, 0);
    for (count_t key = 0; key < chunk->count; key++) {
        int32_t from = chunk->from[key], subtree_end = chunk->subtree_end[key], position = chunk->position[key];
#pragma omp simd
        for (count_t c = 0; c < block->width; c++) {
            int visible =
                (block->token[c] >= from) & (block->token[c] < subtree_end) & (block->position[c] - position < window);
            float value = scores[key * COLUMNS + c];
            scores[key * COLUMNS + c] = visible ? value : -INFINITY;
        }
    }
}

// Adds one chunk to the online softmax. `sums` [head_dim, COLUMNS] is the unnormalised output so far.
// With `next_keys`, those and this chunk's values are fetched from memory while the exponentials are computed.
static void online_softmax_step(QueryBlock *block, const KeyChunk *chunk, const float *queries, float *sums,
                                const float *next_keys) {
    count_t head_dim = block->shape.head_dim, width = block->width;
    float ALIGNED(scores, CHUNK * COLUMNS), running_max[COLUMNS], rescale[COLUMNS], running_sum[COLUMNS];
    masked_scores(block, chunk, queries, scores);
    memcpy(running_max, block->running_max, sizeof running_max);
    for (count_t key = 0; key < chunk->count; key++)
#pragma omp simd
        for (count_t c = 0; c < width; c++) running_max[c] = MAX(scores[key * COLUMNS + c], running_max[c]);
#pragma omp simd
    for (count_t c = 0; c < width; c++) {
        rescale[c] = fast_exp(block->running_max[c] - running_max[c]);
        running_sum[c] = block->running_sum[c] * rescale[c];
    }
    for (count_t key = 0; key < chunk->count; key++) {
        if (next_keys) prefetch_row(next_keys, key, head_dim), prefetch_row(chunk->values, key, head_dim);
#pragma omp simd
        for (count_t c = 0; c < width; c++)
            running_sum[c] += scores[key * COLUMNS + c] = fast_exp(scores[key * COLUMNS + c] - running_max[c]);
    }
    for (count_t i = 0; i < head_dim; i++)
#pragma omp simd
        for (count_t c = 0; c < width; c++) sums[i * COLUMNS + c] *= rescale[c];
    memcpy(block->running_max, running_max, width * sizeof(float));
    memcpy(block->running_sum, running_sum, width * sizeof(float));
    matmul(head_dim, width, chunk->count, (StridedMatrix){chunk->values, 1, head_dim}, scores, COLUMNS, sums, COLUMNS,
           1);
}

// Normalises `sums` into `out`, and writes each column's log-sum-exp to `lse` [kv_heads, tokens, group].
INLINE void end_block(const QueryBlock *block, const float *sums, HeadTensor out, float *lse) {
    lse += block->key_head * block->shape.tokens * block->shape.group + block->first;
    for (count_t c = 0; c < block->count; c++) {
        float running_sum = block->running_sum[c] == 0 ? 1 : block->running_sum[c], *column = column_of(block, out, c);
        for (count_t i = 0; i < block->shape.head_dim; i++) column[i] = sums[i * COLUMNS + c] * (1 / running_sum);
        lse[c] = block->running_max[c] + logf(running_sum);
    }
}
