/* Multi-head latent attention (MLA), in its absorbed form. The cache keeps one short vector for
 * each token, from which every head's key and value could be expanded. Instead each query goes
 * through its head's expansion of keys backwards, and each result through that of values. */
#include <math.h>

#include "base/math.h"
#include "model/builder.h"

static Norm latent_norm(Builder *b, Role role) {
    return (Norm){.weight = qn_weight(b, role), .epsilon = b->h->latent.epsilon};
}

static ValueId by_heads(Builder *b, const char *name, ValueId in, Role role) {
    return qn_linear(b->g, name,
                     (Linear){.in = in, .parts = {qn_part(b, role)}, .n_heads = b->h->n_heads});
}

static float score_scale(const Hyper *h) {
    if (h->attention_scale) return h->attention_scale;
    const double yarn = 1 + h->rope.score_growth * qn_log(MAX(h->rope.factor, 1));
    return (float)(yarn * yarn / sqrt(h->latent.head_size));
}

ValueId qn_latent_attention_block(Builder *b, ValueId x, Rope rope, ValueId residual) {
    const Hyper *h = b->h;
    const int query_rank = h->latent.query_rank;
    const int query_width = query_rank ? query_rank : h->latent.q_width;
    Linear narrow = {.in = x, .norm = qn_norm(b, ATTN_NORM)};
    narrow.parts[0] = qn_part(b, query_rank ? ATTN_Q_A : ATTN_Q);
    narrow.parts[1] = qn_part(b, ATTN_KV_A);
    const ValueId both = qn_linear(b->g, "attn_latents", narrow);

    const Heads heads = {h->n_heads, 1, h->latent.key_length, h->latent.rank};
    RopeStore store = {.in = qn_slice(b->g, both, 0, query_width), .heads = heads, .rope = rope};
    if (query_rank) {
        Linear widen = {.in = store.in, .norm = latent_norm(b, ATTN_Q_A_NORM)};
        widen.parts[0] = qn_part(b, ATTN_Q_B);
        store.in = qn_linear(b->g, "attn_q", widen);
    }
    store.latent = qn_slice(b->g, both, query_width, heads.size);
    store.key_norm = latent_norm(b, ATTN_KV_A_NORM);
    const ValueId queries = qn_rope_store(b->g, "attn_query", store);

    const int plain_width = h->n_heads * h->latent.plain_size;
    Attend attend = {.heads = heads, .scale = score_scale(h)};
    attend.in = by_heads(b, "attn_absorbed", qn_slice(b->g, queries, 0, plain_width), ATTN_K_B);
    attend.turned = qn_slice(b->g, queries, plain_width, h->latent.q_width - plain_width);
    const ValueId mixed = qn_attend(b->g, "attn_mixed", qn_cache_of(b->g, queries), attend);

    Linear out = {.in = by_heads(b, "attn_heads", mixed, ATTN_V_B), .residual = residual};
    out.parts[0] = qn_part(b, ATTN_OUTPUT);
    return qn_linear(b->g, "attn_out", out);
}

static const Param params[] = {
    {PARAM(n_kv_heads), "attention.head_count_kv", NULL, 1, 1, MAX_WIDTH, KEY_USUAL},
    {PARAM(head_size), "rope.dimension_count", "qk_rope_head_dim", 0, 2, MAX_HEAD_SIZE,
     KEY_REQUIRED},
    {PARAM(latent.query_rank), "attention.q_lora_rank", "q_lora_rank", 0, 0, MAX_WIDTH, KEY_USUAL},
    {PARAM(latent.rank), "attention.kv_lora_rank", "kv_lora_rank", 0, 2, MAX_HEAD_SIZE,
     KEY_REQUIRED},
    {PARAM(latent.key_length), "attention.key_length", NULL, 0, 1, MAX_WIDTH},
    {PARAM(latent.value_length), "attention.value_length", NULL, 0, 1, MAX_WIDTH},
    {PARAM(latent.head_size), "attention.key_length_mla", NULL, 0, 0, MAX_WIDTH},
    {PARAM(latent.value_size), "attention.value_length_mla", "v_head_dim", 0, 0, MAX_WIDTH},
    {PARAM(latent.plain_size), NULL, "qk_nope_head_dim", 0, 1, MAX_WIDTH},
    /* transformers gives the norms of the latents this, whatever rms_norm_eps is. */
    {PARAM(latent.epsilon), "attention.latent_rms_epsilon", NULL, 1e-6, 0, 1},
    /* The file keeps it only so that the checkpoint's adapters can be converted. */
    {PARAM(latent.interleaved), "rope.checkpoint_interleaved", "rope_interleave", true},
    {PARAM(rope.score_growth), "rope.scaling.yarn_log_multiplier", NULL, 0, 0, 10},
    {0},
};

/* In heads of `size` rows, whose last are the ones that rope turns. */
static int64_t turned_source_row(const Hyper *h, int64_t row, int size) {
    const int64_t i = row % size - (size - h->head_size);
    return i < 0 || h->latent.interleaved ? row : row - i + qn_rope_source_row(h, i);
}

static int64_t query_source_row(const Hyper *h, int64_t row) {
    return turned_source_row(h, row, h->latent.head_size);
}

static int64_t key_source_row(const Hyper *h, int64_t row) {
    return turned_source_row(h, row, h->latent.key_length);
}

static int64_t value_source_row(const Hyper *h, int64_t row) {
    return h->latent.plain_size + row;
}

#define ATTENTION(name) "layers.#.self_attn." name
#define HEADS(cols, rows)                                                                          \
    .dims = {FIELD(cols), FIELD(rows), FIELD(n_heads)}, .stored_rows = FIELD(latent.expanded_size)

static const TensorRow tensors[] = {
    {ATTN_Q, "blk.#.attn_q", ATTENTION("q_proj"), MATRIX(width, latent.q_width),
     .source_row = query_source_row},
    {ATTN_Q_A, "blk.#.attn_q_a", ATTENTION("q_a_proj"), MATRIX(width, latent.query_rank)},
    {ATTN_Q_A_NORM, "blk.#.attn_q_a_norm", ATTENTION("q_a_layernorm"), VECTOR(latent.query_rank)},
    {ATTN_Q_B, "blk.#.attn_q_b", ATTENTION("q_b_proj"), MATRIX(latent.query_rank, latent.q_width),
     .source_row = query_source_row},
    {ATTN_KV_A, "blk.#.attn_kv_a_mqa", ATTENTION("kv_a_proj_with_mqa"),
     MATRIX(width, latent.key_length), .source_row = key_source_row},
    {ATTN_KV_A_NORM, "blk.#.attn_kv_a_norm", ATTENTION("kv_a_layernorm"), VECTOR(latent.rank)},
    {ATTN_K_B, "blk.#.attn_k_b", ATTENTION("kv_b_proj"), HEADS(latent.plain_size, latent.rank),
     .flags = BY_HEADS | TRANSPOSED},
    {ATTN_V_B, "blk.#.attn_v_b", ATTENTION("kv_b_proj"), HEADS(latent.rank, latent.value_size),
     .flags = BY_HEADS, .source_row = value_source_row},
    {ATTN_OUTPUT, "blk.#.attn_output", ATTENTION("o_proj"), MATRIX(latent.out_width, width)},
    {0},
};

static Presence presence(const Hyper *h, int layer, Role role) {
    (void)layer;
    if (role == ATTN_Q) return h->latent.query_rank ? ABSENT : NEEDED;
    const bool of_rank = role == ATTN_Q_A || role == ATTN_Q_A_NORM || role == ATTN_Q_B;
    return of_rank && !h->latent.query_rank ? ABSENT : NEEDED;
}

static QuernStatus convert(Hyper *h, QuernError *err) {
    (void)err;
    h->latent.head_size = h->latent.plain_size + h->head_size;
    return QUERN_OK;
}

/* llama.cpp gives a head's sizes as *_length_mla, and the cache's as *_length. Older files have
 * only the head's, as *_length, and Ollama's have both the other way round. */
static QuernStatus inspect(Hyper *h, const Gguf *gguf, QuernError *err) {
    (void)gguf, (void)err;
    h->n_kv_heads = 1;
    const bool swapped = h->latent.head_size == h->latent.rank + h->head_size &&
                         h->latent.value_size == h->latent.rank;
    if (h->latent.head_size && !swapped) return QUERN_OK;
    h->latent.head_size = h->latent.key_length;
    h->latent.value_size = h->latent.value_length;
    return QUERN_OK;
}

static QuernStatus settle(Hyper *h, QuernError *err) {
    const int head_size = h->latent.head_size, value_size = h->latent.value_size;
    if (head_size <= h->head_size || !value_size)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "heads with keys of %d, of which rope turns %d, and values of %d", head_size,
                    h->head_size, value_size);
    h->latent.plain_size = head_size - h->head_size;
    h->latent.expanded_size = h->latent.plain_size + value_size;
    h->latent.key_length = h->latent.rank + h->head_size;
    h->latent.value_length = h->latent.rank;
    if (h->latent.key_length > MAX_LATENT_SIZE || h->latent.rank % 2)
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "a latent key has %d values, not an even number up to %d", h->latent.key_length,
                    MAX_LATENT_SIZE);
    if (h->n_heads > MAX_WIDTH / MAX(head_size + value_size, h->latent.key_length))
        return FAIL(err, QUERN_ERR_FORMAT, "%d heads are wider than %d", h->n_heads, MAX_WIDTH);
    h->latent.q_width = h->n_heads * head_size;
    h->latent.out_width = h->n_heads * value_size;
    return QUERN_OK;
}

const Trait qn_latent_attention = {params, tensors, presence, convert, inspect, settle};
