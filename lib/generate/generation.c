#include "generate/generation.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "tokenizer/encode.h"

QuernStatus qn_generation_check_sampling(const Sampling *sampling, int32_t vocab_size,
                                         QuernError *err) {
    QuernSampler *trial;
    TRY(qn_sampler_new(&trial, vocab_size, sampling, err));
    quern_sampler_free(trial);
    return QUERN_OK;
}

QuernStatus qn_generation_check_shift(const ContextShift *shift, const Graph *graph,
                                      QuernError *err) {
    if (!shift->on || !has_entry(graph, ENTRY_ENCODER)) return QUERN_OK;
    return FAIL(err, QUERN_ERR_UNSUPPORTED, "context shift: an encoder-decoder cannot drop tokens");
}

/* The latest token is not in the cache yet. Like llama.cpp, this counts only those that are. */
Discard qn_shift_discard(const ContextShift *shift, Prompt prompt, const QuernVocab *vocab,
                         int32_t context_length) {
    size_t n_bos = 0;
    if (vocab) qn_vocab_affix(vocab, false, &n_bos);
    const int64_t asked = shift->n_keep < 0 ? INT32_MAX : shift->n_keep + (int64_t)n_bos;
    const int32_t kept = qn_prompt_past_picture(prompt, (int32_t)MIN(asked, shift->n_prompt));
    const int32_t rest = context_length - 1 - kept;
    if (!shift->on || rest < 2) return (Discard){.first = kept};
    return (Discard){kept, shift->n_discard > 0 ? MIN(shift->n_discard, rest - 1) : rest / 2};
}

static int32_t tokens_left(const Generation *g) {
    return (g->params.n_predict < 0 ? INT32_MAX : g->params.n_predict) - g->n_predicted;
}

/* A text that fills the context with the last token that was asked for has lost nothing. A prompt
 * that fills it is not shifted, since the model would never see it whole. */
static Finish finish_by_length(const Generation *g) {
    if (g->sequence.length < g->max_length) return FINISH_NOT_YET;
    if (!tokens_left(g)) return FINISH_LIMIT;
    return g->discard.count && g->n_predicted ? FINISH_NOT_YET : FINISH_CONTEXT;
}

QuernStatus qn_generation_init(Generation *g, Prompt prompt, const GenerationParams *params,
                               int32_t vocab_size, int32_t context_length, QuernError *err) {
    assert(prompt.length > 0 && prompt.length <= context_length);
    assert(params->n_probs <= vocab_size && !params->sampling.matcher);
    const int32_t room = context_length - prompt.length;
    const int32_t most_new = params->n_predict < 0 ? room : MIN(params->n_predict, room);
    *g = (Generation){
        .params = *params,
        .vocab_size = vocab_size,
        .n_prompt = prompt.length,
        .opens_text = prompt.n_input && prompt.length == prompt.n_input + 1 && !params->grammar,
        .max_length = prompt.length + most_new,
        .stream = {.stops = params->stops,
                   .n_stops = params->n_stops,
                   .min_indent = MAX(params->n_indent, 0)},
    };
    ContextShift *shift = &g->params.shift;
    if (!shift->n_prompt) shift->n_prompt = prompt.length;
    g->discard = qn_shift_discard(shift, prompt, params->sampling.vocab, context_length);
    g->n_dropped = shift->n_dropped;
    TRY(qn_prompt_copy(&g->sequence, prompt, err));
    g->finish = finish_by_length(g);
    return QUERN_OK;
}

QuernStatus qn_generation_start(Generation *g, QuernError *err) {
    assert(!g->sampler && !g->matcher);
    TRY(qn_prompt_reserve(&g->sequence, g->max_length, err));
    if (g->params.grammar) TRY(qn_matcher_new(&g->matcher, g->params.grammar, err));
    Sampling sampling = g->params.sampling;
    sampling.matcher = g->matcher;
    TRY(qn_sampler_new(&g->sampler, g->vocab_size, &sampling, err));
    qn_sampler_drop(g->sampler, g->n_dropped);
    qn_sampler_skip(g->sampler, g->sequence.n_input);
    return QUERN_OK;
}

QuernStatus qn_generation_sample(Generation *g, const float *logits, QuernError *err) {
    assert(g->sampler && !g->finish && !qn_generation_is_full(g));
    int32_t *ids = g->sequence.ids;
    const int32_t length = g->sequence.length;
    return qn_sample_next(g->sampler, logits, ids, length, &ids[length], err);
}

Turn qn_generation_turn(const Generation *g, int32_t seq) {
    assert(g->sampler && !g->finish && !qn_generation_is_full(g));
    return (Turn){.sampler = g->sampler,
                  .tokens = g->sequence.ids,
                  .n_tokens = g->sequence.length,
                  .max_tokens = g->max_length,
                  .seq = seq,
                  .spans = g->sequence.spans,
                  .n_spans = g->sequence.n_spans};
}

static bool is_end_token(const Generation *g, int32_t token) {
    const QuernVocab *vocab = g->params.sampling.vocab;
    return vocab && quern_token_ends_text(vocab, token);
}

static Text piece_of(const Generation *g, int32_t token) {
    const GenerationParams *p = &g->params;
    if (p->spell) return p->spell(p->spell_arg, token);
    const QuernVocab *vocab = p->sampling.vocab;
    if (vocab && p->special && token < qn_vocab_size(vocab)) return qn_token_piece(vocab, token);
    Text piece = {0};
    if (vocab) piece.data = quern_token_text(vocab, token, &piece.size);
    return piece;
}

/* A tokenizer may put a space before a text, which is no part of it. */
static Text next_piece(Generation *g, int32_t token) {
    const Text piece = piece_of(g, token);
    if (!g->opens_text || !piece.size) return piece;
    g->opens_text = false;
    const QuernVocab *vocab = g->params.sampling.vocab;
    return vocab && *piece.data == ' ' ? qn_decode_token(vocab, -1, token) : piece;
}

static bool is_out_of_time(const Generation *g) {
    const double limit = g->params.max_predict_seconds;
    return limit > 0 && g->stream.has_newline && g->predict_seconds > limit;
}

static Finish finish_after_text(const Generation *g) {
    if (g->stream.stopped) return g->stream.stop ? FINISH_STOP : FINISH_INDENT;
    const Finish by_length = finish_by_length(g);
    if (by_length) return by_length;
    return is_out_of_time(g) ? FINISH_TIME : FINISH_NOT_YET;
}

void qn_generation_logprobs(const Generation *g, const float *logits, TokenLogprob *logprobs) {
    const int32_t token = g->sequence.ids[g->sequence.length];
    if (g->params.n_probs && isfinite(logits[token]))
        qn_token_logprobs(logits, g->vocab_size, token, logprobs, g->params.n_probs);
}

static bool records_tokens(const Generation *g) {
    return g->discard.count && g->params.shift.keeps_output;
}

QuernStatus qn_generation_take(Generation *g, const float *logits, bool marked, QuernError *err) {
    assert(!g->finish && g->sequence.length < g->max_length);
    const int32_t token = g->sequence.ids[g->sequence.length];
    if (!isfinite(logits[token])) {
        /* Not QUERN_ERR_FORMAT, with which a server would blame the request. */
        qn_error_set(err, QUERN_ERR_IO, "position %d: the logits are not finite",
                     g->sequence.length - 1);
        qn_error_hint(err, "the weights may be damaged; quern-gguf verify checks them");
        return QUERN_ERR_IO;
    }
    if (records_tokens(g)) buffer_add(&g->predicted, &token, sizeof(token));
    if (g->predicted.failed) return FAIL_MEMORY(err);
    g->sequence.length++;
    g->n_predicted++;

    const double now = qn_seconds();
    if (!g->first_token) g->first_token = now;
    g->predict_seconds = now - g->first_token;

    if (is_end_token(g, token)) {
        g->finish = FINISH_EOS;
        const bool is_shown = g->params.special && !g->params.spell;
        return is_shown ? qn_stream_add(&g->stream, piece_of(g, token), marked, err) : QUERN_OK;
    }
    TRY(qn_stream_add(&g->stream, next_piece(g, token), marked, err));
    g->finish = finish_after_text(g);
    return QUERN_OK;
}

bool qn_generation_is_full(const Generation *g) {
    return !g->finish && g->sequence.length == g->max_length;
}

void qn_generation_shift(Generation *g) {
    assert(qn_generation_is_full(g) && g->discard.count);
    const int32_t first = g->discard.first;
    const int32_t count = qn_prompt_past_picture(g->sequence, first + g->discard.count) - first;
    qn_prompt_remove(&g->sequence, first, count);
    qn_sampler_drop(g->sampler, count);
    g->n_dropped += count;
    g->max_length = g->sequence.length + MIN(count, tokens_left(g));
    if (!g->params.shift.keeps_output) qn_stream_forget(&g->stream);
}

const int32_t *qn_generation_predicted(const Generation *g) {
    if (records_tokens(g)) return (const int32_t *)g->predicted.data;
    assert(g->sequence.length == g->n_prompt + g->n_predicted);
    return g->sequence.ids + g->n_prompt;
}

int32_t qn_generation_last(const Generation *g) {
    assert(g->n_predicted > 0);
    return g->sequence.ids[g->sequence.length - 1];
}

void qn_generation_stop(Generation *g) {
    quern_sampler_free(g->sampler);
    qn_matcher_free(g->matcher);
    g->sampler = NULL;
    g->matcher = NULL;
}

void qn_generation_free(Generation *g) {
    qn_generation_stop(g);
    qn_prompt_free(&g->sequence);
    qn_stream_free(&g->stream);
    g->stream = (TextStream){0};
    free(g->predicted.data);
    g->predicted = (Buffer){0};
}
