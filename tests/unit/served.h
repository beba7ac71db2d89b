/* Running prompts through a scheduler, and what plain decoding makes of them. */
#pragma once

#include "scratch.h"
#include "serve/scheduler.h"
#include "stateful.h"
#include "tiny.h"

enum { FULL = 0, LONGEST = 400, N_PROBS = 3, MOST_TEXT = 4 * LONGEST };

#define AT(number, file) (&(SlotAction){.slot = (number), .path = (file)})

static inline QuernModel *model_of_kind(int kinds) {
    return kinds ? stateful_model(kinds, NULL) : tiny_model(TINY_LLAMA(""), 1);
}

static inline Scheduler *scheduler_for(QuernModel *model, SchedulerParams params) {
    Scheduler *s;
    if (!params.context.length) params.context.length = LONGEST;
    if (!params.context.threads) params.context.threads = 1;
    assert_ok(qn_scheduler_new(&s, model, &params, &err));
    return s;
}

typedef struct Result {
    int32_t tokens[LONGEST], n_tokens;
    TokenLogprob logprobs[LONGEST * (N_PROBS + 1)];
    char text[MOST_TEXT];
    size_t size;
    Finish finish;
    QuernStatus status;
    Timings timings;
    int32_t slot;
    bool split_character;
} Result;

/* Whether the text ends inside a character that `next` goes on with. */
static inline bool splits_character(const Result *r, Text next) {
    if (!next.size || (next.data[0] & 0xc0) != 0x80) return false;
    const uint8_t last = r->size ? r->text[r->size - 1] : 0;
    const uint8_t before = r->size > 1 ? r->text[r->size - 2] : 0;
    return last >= 0xc0 || (before >= 0xe0 && last >= 0x80);
}

/* It asserts nothing, so that any thread may call it. */
static inline void add_event(Result *r, const Event *e) {
    const size_t width = e->n_probs + 1;
    r->split_character |= splits_character(r, e->text);
    if (e->n_tokens) memcpy(r->tokens + r->n_tokens, e->tokens, e->n_tokens * sizeof(int32_t));
    if (e->logprobs)
        memcpy(r->logprobs + r->n_tokens * width, e->logprobs,
               e->n_tokens * width * sizeof(*e->logprobs));
    memcpy(r->text + r->size, e->text.data, e->text.size);
    r->n_tokens += e->n_tokens;
    r->size += e->text.size;
    r->finish = e->finish;
    r->status = e->error ? e->error->status : QUERN_OK;
    r->timings = e->timings;
    r->slot = e->slot;
}

static inline Job *submit(Scheduler *s, const CompletionRequest *requests, size_t n) {
    Job *job;
    assert_ok(qn_submit_completions(s, &job, requests, n, &err));
    return job;
}

static inline void finish_job(Job *job, Result *results, size_t n) {
    Event event;
    Waited waited;
    memset(results, 0, n * sizeof(*results));
    while ((waited = qn_job_wait(job, 100, &event)) == WAITED_EVENT)
        add_event(&results[event.index], &event);
    assert_int_equal(waited, WAITED_ALL);
    qn_job_close(job);
}

static inline Result run(Scheduler *s, CompletionRequest request) {
    Result result;
    finish_job(submit(s, &request, 1), &result, 1);
    return result;
}

/* Cuts the text at the first place where a stop string or a shallow line is complete. */
static inline Finish find_stop(Result *r, const CompletionRequest *p) {
    for (size_t end = 1, line = 0; end <= r->size; end++) {
        const size_t indent = strspn(r->text + line, " ");
        if (line && end == line + indent + 1 && indent < (size_t)p->params.n_indent) {
            r->size = end - 1;
            return FINISH_INDENT;
        }
        if (r->text[end - 1] == '\n') line = end;
        size_t longest = 0;
        for (size_t i = 0; i < p->params.n_stops; i++)
            if (text_ends((Text){r->text, end}, p->params.stops[i]))
                longest = MAX(longest, p->params.stops[i].size);
        if (!longest) continue;
        r->size = end - longest;
        return FINISH_STOP;
    }
    return FINISH_NOT_YET;
}

/* One token at a time, in a context of its own. */
static inline void decode_plainly(Result *r, QuernModel *model, const QuernVocab *vocab,
                                  CompletionRequest p) {
    const QuernContextParams params = {.length = LONGEST, .threads = 1};
    QuernContext *ctx = context_for(qn_model_retain(model), params);
    QuernSampler *sampler;
    p.params.sampling.vocab = vocab;
    assert_ok(qn_sampler_new(&sampler, VOCAB, &p.params.sampling, &err));
    int32_t text[LONGEST], n = p.prompt.length;
    memcpy(text, p.prompt.ids, n * sizeof(int32_t));
    memset(r, 0, sizeof(*r));
    while (!r->finish && r->n_tokens != p.params.n_predict && n < LONGEST) {
        const int32_t have = quern_sequence_length(ctx, 0);
        assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = n - have, .tokens = text + have}, &err));
        assert_ok(qn_sample_next(sampler, quern_logits(ctx, -1), text, n, &text[n], &err));
        if (p.params.n_probs)
            qn_token_logprobs(quern_logits(ctx, -1), VOCAB, text[n],
                              r->logprobs + r->n_tokens * (p.params.n_probs + 1), p.params.n_probs);
        const int32_t token = r->tokens[r->n_tokens++] = text[n++];
        size_t size = 0;
        const char *piece = vocab ? quern_token_text(vocab, token, &size) : "";
        memcpy(r->text + r->size, piece, size);
        r->size += size;
        r->finish = vocab && token == TINY_EOS ? FINISH_EOS : find_stop(r, &p);
    }
    if (!r->finish) r->finish = r->n_tokens == p.params.n_predict ? FINISH_LIMIT : FINISH_CONTEXT;
    quern_sampler_free(sampler);
    quern_context_free(ctx);
}

/* A result that has not finished need only be the start of the other. */
static inline void assert_same(const Result *r, const Result *plain) {
    assert_false(r->split_character);
    assert_in_range(r->n_tokens, r->finish ? plain->n_tokens : 0, plain->n_tokens);
    assert_in_range(r->size, r->finish ? plain->size : 0, plain->size);
    assert_memory_equal(r->tokens, plain->tokens, r->n_tokens * sizeof(int32_t));
    assert_memory_equal(r->text, plain->text, r->size);
    if (!r->finish) return;
    assert_int_equal(r->finish, plain->finish);
    assert_memory_equal(r->logprobs, plain->logprobs, sizeof(r->logprobs));
    assert_int_equal(r->timings.n_predicted, r->n_tokens);
}

static inline void random_ids(int32_t *ids, int n, uint64_t *seed) {
    for (int i = 0; i < n; i++) ids[i] = (int32_t)random_below(seed, VOCAB);
}

/* Its logprobs show any bit of the cache that is wrong. */
static inline CompletionRequest probe(const int32_t *ids, size_t n_ids, int32_t n_predict) {
    return (CompletionRequest){.prompt = {.ids = (int32_t *)ids, .length = (int32_t)n_ids},
                               .params = {.n_predict = n_predict,
                                          .n_probs = N_PROBS,
                                          .sampling = {.base.temperature = 1, .ignore_eos = true}}};
}

/* Returns how much of the prompt was cached. */
static inline int32_t run_checked(Scheduler *s, QuernModel *model, CompletionRequest request,
                                  Result *result) {
    Result plain;
    decode_plainly(&plain, model, NULL, request);
    *result = run(s, request);
    assert_same(result, &plain);
    assert_int_equal(result->timings.n_cached + result->timings.n_prompt, request.prompt.length);
    return result->timings.n_cached;
}
