/* An encoder-decoder's sequence is its input and then its answer, so callers batch, copy, cut and
 * save it as any other. Every token of the input depends on all the rest, though. Those rows are
 * therefore only noted as they come, and the encoder runs when the answer starts. */
#include "run/pass.h"

/* Finite, so that sums of logits stay so, but never sampled. */
#define RULED_OUT (-1e4f)

int32_t qn_input_length(const Graph *g, const int32_t *tokens, int32_t n_tokens) {
    for (int32_t i = 1; has_entry(g, ENTRY_ENCODER) && i < n_tokens; i++)
        if (tokens[i - 1] == g->input_end && tokens[i] == g->answer_start) return i;
    return 0;
}

void qn_split_text(const Graph *g, int32_t *tokens, int32_t n_tokens) {
    if (!has_entry(g, ENTRY_ENCODER) || n_tokens < 2) return;
    tokens[n_tokens / 2 - 1] = g->input_end;
    tokens[n_tokens / 2] = g->answer_start;
}

static bool starts_answer(const QuernContext *ctx, int seq, int32_t token) {
    const int length = ctx->cache.lengths[seq];
    return token == ctx->graph->answer_start && length &&
           cache_tokens(&ctx->cache, seq)[length - 1] == ctx->graph->input_end;
}

/* An input's logits name the token that leads on to the answer. So a loop that samples after a
 * prompt, and knows of no encoder, gets there by itself. */
static void lead_on(const Graph *g, int32_t token, float *logits) {
    for (int32_t id = 0; id < g->vocab_size; id++) logits[id] = RULED_OUT;
    logits[token == g->input_end ? g->answer_start : g->input_end] = 0;
}

QuernStatus qn_take_inputs(QuernContext *ctx, const Batch *batch, Answers *answers,
                           QuernError *err) {
    const Graph *g = ctx->graph;
    const size_t n_rows = batch->n_rows, pass_rows = ctx->plan.capacity.rows;
    if (!reserve(&ctx->answers, 3 * n_rows * sizeof(int32_t)) ||
        !reserve(&ctx->encoding, pass_rows * (2 * sizeof(int32_t) + sizeof(bool))))
        return FAIL_MEMORY(err);
    int32_t *tokens = ctx->answers.data, *sequences = tokens + n_rows,
            *outputs = sequences + n_rows;

    /* A pass fills consecutive rows of the outputs, so those of the inputs go last. */
    int n_answers = 0, first_free = 0, end_free = 0;
    for (size_t row = 0; row < n_rows; row++) end_free += output_rows(ctx)[row] >= 0;
    int32_t *is_answering = cleared_per_sequence(ctx);
    for (int row = 0; row < batch->n_rows; row++) {
        const int seq = sequence_of(batch, row);
        const int32_t token = batch->tokens[row];
        int32_t *output = &output_rows(ctx)[row];
        is_answering[seq] |= encoded_length(&ctx->cache, seq) || starts_answer(ctx, seq, token);
        if (*output >= 0) *output = is_answering[seq] ? first_free++ : --end_free;
        if (is_answering[seq]) {
            tokens[n_answers] = token;
            sequences[n_answers] = seq;
            outputs[n_answers++] = *output;
            continue;
        }
        qn_append_token(ctx, seq, token);
        if (*output >= 0 && ctx->n_rows)
            lead_on(g, token, (float *)ctx->outputs[0].data + (size_t)*output * g->vocab_size);
    }
    *answers = (Answers){{.n_rows = n_answers, .tokens = tokens, .sequences = sequences}, outputs};
    return QUERN_OK;
}

bool qn_start_encoding(QuernContext *ctx, const Answers *answers) {
    Cache *cache = &ctx->cache;
    const int most = ctx->plan.capacity.rows;
    int32_t *tokens = ctx->encoding.data, *sequences = tokens + most;
    bool *joined = (bool *)(sequences + most);
    int n = 0;
    for (int row = 0; row < answers->batch.n_rows; row++) {
        const int seq = answers->batch.sequences[row], length = cache->lengths[seq];
        if (encoded_length(cache, seq) || length > most - n) continue;
        for (int i = 0; i < length; i++, n++) {
            tokens[n] = cache_tokens(cache, seq)[i];
            sequences[n] = seq;
            joined[n] = i + 1 < length;
        }
        qn_cache_cut(cache, seq, 0); /* a copy may share its pages, and go on otherwise */
    }
    if (!n) return false;
    const Batch inputs = {.n_rows = n, .tokens = tokens, .sequences = sequences, .joined = joined};
    qn_start_pass(ctx, &inputs, NULL, 0);
    for (int i = 0; i < n; i++) cache->floors[sequences[i]] = cache->lengths[sequences[i]];
    return true;
}
