// Attention of new tokens to the paged KV cache. Tokens with a common prefix attend to it together, so that it is read
// once: a group's prompt while decoding, or a whole sequence in a prefill. Then each attends to the rest of its keys.
#include "attention.h"

#define AHEAD 12  // keys to prefetch

// One sequence's view of one KV head.
typedef struct {
    float *keys, *values;  // [slots, head_dim]
    const int64_t *block_table;
    count_t block_size;
} Pages;

// Writes the slots of the positions [first, first + count).
INLINE void find_slots(Pages pages, count_t first, count_t count, count_t *slots) {
    const int64_t *block = pages.block_table + first / pages.block_size;
    for (count_t i = 0, offset = first % pages.block_size; i < count; i++) {
        slots[i] = *block * pages.block_size + offset;
        if (++offset == pages.block_size) block++, offset = 0;
    }
}

// How many of the slots, from the first on, are adjacent in memory.
INLINE count_t run_length(const count_t *slots, count_t count) {
    count_t run = 1;
    while (run < count && slots[run] == slots[0] + run) run++;
    return run;
}

// The block's tokens are either all after the prefix, or consecutive tokens of it.
static void attend_to_prefix(QueryBlock *block, HeadTensor query, Pages pages, count_t length, HeadTensor out,
                             float *lse) {
    AttentionShape shape = block->shape;
    count_t head_dim = shape.head_dim, earliest = block->position[0], latest = earliest, slots[CHUNK + 1];
    float ALIGNED(queries, head_dim * COLUMNS), ALIGNED(sums, head_dim * COLUMNS);
    float ALIGNED(keys, CHUNK * head_dim), ALIGNED(values, CHUNK * head_dim);
    for (count_t c = 1; c < block->count; c++)
        earliest = MIN(earliest, block->position[c]), latest = MAX(latest, block->position[c]);
    read_columns(block, query, shape.scale, queries);
    memset(sums, 0, sizeof sums);
    // A key inside a prefill is visible from its own token on. For any earlier key, this gives an earlier token.
    count_t token_at_0 = earliest < length ? block->token[0] - earliest : -length, end = MIN(length, latest + 1);
    for (count_t first = MAX(0, earliest + 1 - shape.window); first < end; first += CHUNK) {
        KeyChunk chunk = {.count = MIN(CHUNK, end - first), .keys = keys, .values = values};
        count_t known = MIN(CHUNK + 1, end - first);
        find_slots(pages, first, known, slots);
        if (run_length(slots, chunk.count) == chunk.count) {
            chunk.keys = pages.keys + slots[0] * head_dim, chunk.values = pages.values + slots[0] * head_dim;
        } else {
            for (count_t i = 0, run; i < chunk.count; i += run) {
                run = run_length(slots + i, chunk.count - i);
                memcpy(keys + i * head_dim, pages.keys + slots[i] * head_dim, 4 * run * head_dim);
                memcpy(values + i * head_dim, pages.values + slots[i] * head_dim, 4 * run * head_dim);
            }
        }
        for (count_t i = 0; i < chunk.count; i++) {
            chunk.from[i] = MAX(0, token_at_0 + first + i);
            chunk.subtree_end[i] = shape.tokens, chunk.position[i] = first + i;
        }
        online_softmax_step(block, &chunk, queries, sums, pages.keys + slots[known - 1] * head_dim);
    }
    end_block(block, sums, out, lse);
}

INLINE vec4 dot4(const float *query, const float *const *keys, count_t count) {
    vec sums[4] = {0};
    count_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int key = 0; key < 4; key++) sums[key] += *(const vec *)(query + i) * *(const vec *)(keys[key] + i);
    vec4 fours[4] = {0}, dots = {0};
    for (int key = 0; key < 4; key++)
        for (int lane = 0; lane < LANES; lane += 4) fours[key] += *(vec4 *)((float *)&sums[key] + lane);
    for (int lane = 0; lane < 4; lane++) dots += (vec4){fours[0][lane], fours[1][lane], fours[2][lane], fours[3][lane]};
    for (; i < count; i++) dots += query[i] * (vec4){keys[0][i], keys[1][i], keys[2][i], keys[3][i]};
    return dots;
}

// Continues one token's online softmax over the positions [start, end). `out` and `running_max` come in as the output
// and log-sum-exp over those before, and go out as those over all. One token has too few heads to fill a QueryBlock.
static void attend_alone(AttentionShape shape, HeadTensor query, Pages pages, count_t start, count_t end,
                         HeadTensor out, float *running_max) {
    count_t head_dim = shape.head_dim, group = shape.group, vector_dims = head_dim / PANEL * PANEL;
    count_t slots[CHUNK + AHEAD];
    float total[group], weights[group][CHUNK];
    for (count_t head = 0; head < group; head++) {
        total[head] = start > 0;
        if (!start) running_max[head] = INITIAL_MAX, memset(out.data + head * out.head, 0, 4 * head_dim);
    }
    for (count_t first = MAX(start, end - shape.window); first < end; first += CHUNK) {
        count_t count = MIN(CHUNK, end - first), known = MIN(CHUNK + AHEAD, end - first);
        count_t padded = ROUND_UP(count, LANES);  // so that no exponential is left to a scalar loop
        find_slots(pages, first, known, slots);
        for (count_t key = 0; key < count; key += 4) {
            const float *rows[4];
            for (count_t i = 0; i < 4; i++) {
                rows[i] = pages.keys + slots[MIN(key + i, count - 1)] * head_dim;
                prefetch_row(pages.keys, slots[MIN(key + i + AHEAD, known - 1)], head_dim);
                prefetch_row(pages.values, slots[MIN(key + i, count - 1)], head_dim);
            }
            for (count_t head = 0; head < group; head++)
                *(vec4 *)(weights[head] + key) = dot4(query.data + head * query.head, rows, head_dim) * shape.scale;
        }
        for (count_t head = 0; head < group; head++) {
            float new_max = running_max[head], sum = 0, *probs = weights[head], *sums = out.data + head * out.head;
            for (count_t key = count; key < padded; key++) probs[key] = -INFINITY;
#pragma omp simd reduction(max : new_max)
            for (count_t key = 0; key < padded; key++) new_max = MAX(probs[key], new_max);
#pragma omp simd reduction(+ : sum)
            for (count_t key = 0; key < padded; key++) sum += probs[key] = fast_exp(probs[key] - new_max);
            float rescale = fast_exp(running_max[head] - new_max);
            running_max[head] = new_max, total[head] = total[head] * rescale + sum;
            for (count_t i = 0; i < head_dim; i++) sums[i] *= rescale;
            for (count_t key = 0; vector_dims < head_dim && key < count; key++)
                for (count_t i = vector_dims; i < head_dim; i++)
                    sums[i] += probs[key] * pages.values[slots[key] * head_dim + i];
        }
        for (count_t key = 0, run; key < count; key += run) {
            run = run_length(slots + key, count - key);
            matmul(group, vector_dims, run, (StridedMatrix){weights[0] + key, CHUNK, 1},
                   pages.values + slots[key] * head_dim, head_dim, out.data, out.head, 1);
        }
    }
    for (count_t head = 0; head < group; head++) {
        for (count_t i = 0; i < head_dim; i++) out.data[head * out.head + i] /= total[head];
        running_max[head] += logf(total[head]);
    }
}

// Writes the new keys and values to the cache [kv_heads, slots, head_dim], makes the copies, and attends.
// `copies` is [2, copy_count]: source and target slots. `by_token` is [4, tokens]: each token's position, where its own
// table starts in `block_tables`, where its prefix's table does, and its prefix's length.
void paged_attention(HEAD_ARGS(query), HEAD_ARGS(key), HEAD_ARGS(value), HEAD_ARGS(out), float *lse, float *keys,
                     float *values, count_t slots, count_t block_size, const int64_t *block_tables,
                     const int64_t *by_token, const int64_t *copies, count_t copy_count, count_t tokens,
                     count_t kv_heads, count_t group, count_t head_dim, count_t window, float scale) {
#define PAGES(head, table) \
    (Pages){keys + (head) * slots * head_dim, values + (head) * slots * head_dim, block_tables + (table), block_size}
    AttentionShape shape = {tokens, kv_heads, group, head_dim, window, scale};
    const int64_t *position = by_token, *own = position + tokens, *prefix = own + tokens, *length = prefix + tokens;
    count_t starts[tokens + tokens * group / COLUMNS + 2], blocks = 0;
    for (count_t c = 0; c < tokens * group; c++)
        if (!c || c - starts[blocks - 1] == COLUMNS || prefix[c / group] != prefix[(c - 1) / group])
            starts[blocks++] = c;
    starts[blocks] = tokens * group;

#pragma omp parallel
    {
#pragma omp for collapse(2)
        for (count_t token = 0; token < tokens; token++)
            for (count_t head = 0; head < kv_heads; head++) {
                Pages pages = PAGES(head, own[token]);
                count_t slot;
                find_slots(pages, position[token], 1, &slot);
                memcpy(pages.keys + slot * head_dim, key + head * key_head + token * key_token, 4 * head_dim);
                memcpy(pages.values + slot * head_dim, value + head * value_head + token * value_token, 4 * head_dim);
            }
        if (copy_count) {
#pragma omp for collapse(2)
            for (count_t head = 0; head < kv_heads; head++)
                for (count_t i = 0; i < copy_count; i++) {
                    count_t source = (head * slots + copies[i]) * head_dim;
                    count_t target = (head * slots + copies[copy_count + i]) * head_dim;
                    memcpy(keys + target, keys + source, 4 * head_dim);
                    memcpy(values + target, values + source, 4 * head_dim);
                }
        }
#pragma omp for collapse(2) schedule(dynamic)
        for (count_t at = 0; at < blocks; at++)
            for (count_t head = 0; head < kv_heads; head++) {
                count_t token = starts[at] / group;
                if (!length[token]) continue;
                QueryBlock block = begin_block(shape, head, starts[at], starts[at + 1] - starts[at], position);
                attend_to_prefix(&block, HEAD_TENSOR(query), PAGES(head, prefix[token]), length[token],
                                 HEAD_TENSOR(out), lse);
            }
#pragma omp for collapse(2) schedule(dynamic, 4)
        for (count_t token = 0; token < tokens; token++)
            for (count_t head = 0; head < kv_heads; head++) {
                if (position[token] < length[token]) continue;
                HeadTensor queries = {query + head * group * query_head + token * query_token, query_head, 0};
                HeadTensor outs = {out + head * group * out_head + token * out_token, out_head, 0};
                attend_alone(shape, queries, PAGES(head, own[token]), length[token], position[token] + 1, outs,
                             lse + (head * tokens + token) * group);
            }
    }
}
