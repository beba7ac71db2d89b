/* Random mixes of jobs, cancels, erasures and evictions from several threads give what plain
 * decoding gives. QUERN_TEST_FULL=1 runs many more. */
#include <pthread.h>

#include "served.h"

enum { STORIES = 14, STEMS = 3, CLIENTS = 4, JOBS = 4, JOB_PROMPTS = 3 };

static const Text STOPS[] = {{"cab", 3}, {"\xc3\xa9", 2}, {"", 0}, {"x.y", 3}, {"bab", 3}};
static const LogitBias BIASES[] = {{TINY_EOS, -3}, {TINY_A, 2}, {TINY_X, -INFINITY}};

typedef struct Story {
    int32_t ids[LONGEST];
    CompletionRequest request;
    Result plain;
} Story;

static Sampling random_sampling(uint64_t *seed) {
    Sampling s = {.base.seed = *seed};
    s.base.temperature = 0.6f * (float)random_below(seed, 4);
    s.base.top_k = 6 * (int32_t)random_below(seed, 3);
    s.base.repeat_penalty = 1 + 0.3f * (float)random_below(seed, 2);
    s.base.repeat_window = 8 * (int32_t)random_below(seed, 2);
    s.frequency_penalty = 0.1f * (float)random_below(seed, 2);
    s.biases = BIASES;
    s.n_biases = random_below(seed, COUNT(BIASES) + 1);
    s.ignore_eos = random_below(seed, 3);
    return s;
}

/* A story starts afresh, or with part of an earlier one; perhaps with its reply too. */
static void make_story(Story *stories, int index, uint64_t *seed) {
    Story *t = &stories[index];
    int n = 0;
    if (index >= STEMS) {
        const Story *earlier = &stories[random_below(seed, index)];
        n = earlier->request.prompt.length;
        memcpy(t->ids, earlier->ids, n * sizeof(int32_t));
        memcpy(t->ids + n, earlier->plain.tokens, earlier->plain.n_tokens * sizeof(int32_t));
        const int choices[] = {n, n + earlier->plain.n_tokens, 1 + (int)random_below(seed, n)};
        n = choices[random_below(seed, COUNT(choices))];
    }
    const int least = n ? 1 : LONGEST / 2; /* so that the stems do not all fit in the cache */
    const int wanted = n && random_below(seed, 2) ? 0 : least + (int)random_below(seed, 60);
    const int more = MIN(wanted, LONGEST - n);
    random_ids(t->ids + n, more, seed);

    const int32_t lengths[] = {0, 1, 5, 40, 90, 150, -1};
    t->request =
        (CompletionRequest){.prompt = {.ids = t->ids, .length = n + more}, .params.stops = STOPS};
    t->request.params.n_predict = lengths[random_below(seed, COUNT(lengths))];
    t->request.params.sampling = random_sampling(seed);
    t->request.params.n_stops = random_below(seed, 2) ? 0 : random_below(seed, COUNT(STOPS) + 1);
    t->request.params.n_indent = random_below(seed, 5) ? 0 : 1;
    t->request.params.n_probs = N_PROBS;
}

typedef struct Client {
    Scheduler *scheduler;
    const Story *stories;
    uint64_t seed;
    pthread_t thread;
    const Story *asked[JOBS][JOB_PROMPTS];
    Result results[JOBS][JOB_PROMPTS];
    bool left[JOBS], failed;
    int n_prompts;
} Client;

static void run_job(Client *c, int index) {
    CompletionRequest prompts[JOB_PROMPTS];
    const int n = 1 + (int)random_below(&c->seed, JOB_PROMPTS);
    const int32_t owner = !random_below(&c->seed, 4);
    for (int i = 0; i < n; i++) {
        c->asked[index][i] = &c->stories[random_below(&c->seed, STORIES)];
        prompts[i] = c->asked[index][i]->request;
        prompts[i].owner = owner;
        prompts[i].stream = random_below(&c->seed, 2);
        prompts[i].cold = !random_below(&c->seed, 8);
        prompts[i].pinned = !random_below(&c->seed, 4);
        prompts[i].slot = (int32_t)random_below(&c->seed, 100);
    }
    Job *job;
    c->failed |= qn_submit_completions(c->scheduler, &job, prompts, n, NULL) != QUERN_OK;
    c->n_prompts += n;
    c->left[index] = !random_below(&c->seed, 4);
    Event event;
    for (int patience = c->left[index] ? (int)random_below(&c->seed, 30) : INT_MAX;
         job && patience-- && qn_job_wait(job, 100, &event) == WAITED_EVENT;)
        add_event(&c->results[index][event.index], &event);
    qn_job_close(job);
}

static void *run_client(void *arg) {
    Client *c = arg;
    SlotReport report;
    for (int i = 0; i < JOBS; i++) {
        run_job(c, i);
        c->failed |= qn_scheduler_stats(c->scheduler).waiting < 0;
        if (!random_below(&c->seed, 12))
            c->failed |= qn_slot_erase(c->scheduler, AT(0, NULL), &report, NULL);
    }
    return NULL;
}

static void check_client(const Client *c) {
    assert_false(c->failed);
    for (int job = 0; job < JOBS; job++)
        for (int i = 0; i < JOB_PROMPTS && c->asked[job][i]; i++) {
            const Result *r = &c->results[job][i];
            assert_true(r->finish || c->left[job]);
            assert_same(r, &c->asked[job][i]->plain);
            if (r->finish)
                assert_int_equal(r->timings.n_cached + r->timings.n_prompt,
                                 c->asked[job][i]->request.prompt.length);
        }
}

static SchedulerStats run_mix(QuernModel *model, SchedulerParams params, const Story *stories,
                              uint64_t *seed) {
    Scheduler *s = scheduler_for(model, params);
    Client *clients = calloc(CLIENTS, sizeof(*clients));
    for (Client *c = clients; c < clients + CLIENTS; c++) {
        c->scheduler = s;
        c->stories = stories;
        c->seed = hash64((*seed)++);
        assert_int_equal(pthread_create(&c->thread, NULL, run_client, c), 0);
    }
    for (Client *c = clients; c < clients + CLIENTS; c++) pthread_join(c->thread, NULL);

    int n_prompts = 0;
    for (Client *c = clients; c < clients + CLIENTS; c++) {
        check_client(c);
        n_prompts += c->n_prompts;
    }
    const SchedulerStats stats = qn_scheduler_stats(s);
    assert_int_equal(stats.finished + stats.cancelled, n_prompts);
    assert_int_equal(stats.running + stats.waiting + stats.failed, 0);

    SlotReport report;
    for (int slot = 0; slot < params.context.sequences; slot++)
        for (int32_t owner = 0; owner < 2; owner++)
            assert_ok(qn_slot_erase(s, &(SlotAction){.slot = slot, .owner = owner}, &report, &err));
    assert_int_equal(qn_scheduler_stats(s).pages_used, 0);
    qn_scheduler_free(s);
    free(clients);
    return stats;
}

static void check_kind(int kinds) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = model_of_kind(kinds), *draft = model_of_kind((kinds + 1) % (MIXED + 1));
    const SchedulerParams settings[] = {
        {.context = {.sequences = 1}, .drafting = {.lookup = true, .least = 4, .most = 15}},
        {.context = {.sequences = 3, .pass_rows = 24}},
        {.context = {.sequences = 3}, .drafting = {.model = draft, .least = 2, .most = 3}},
        {.context = {.sequences = 6, .pass_rows = 64, .threads = 2},
         .drafting = {.lookup = true, .most = 15}},
    };
    Story *stories = calloc(STORIES, sizeof(*stories));
    uint64_t seed = (uint64_t)kinds << 32;
    SchedulerStats sum = {0};
    for (int round = getenv("QUERN_TEST_FULL") ? 40 : 1; round--;) {
        for (int i = 0; i < STORIES; i++) {
            make_story(stories, i, &seed);
            decode_plainly(&stories[i].plain, model, vocab, stories[i].request);
        }
        for (size_t i = 0; i < COUNT(settings); i++) {
            SchedulerParams params = settings[i];
            params.vocab = vocab;
            const SchedulerStats stats = run_mix(model, params, stories, &seed);
            sum.cached_tokens += stats.cached_tokens;
            sum.evictions += stats.evictions;
            sum.accepted_tokens += stats.accepted_tokens;
        }
    }
    assert_true(sum.cached_tokens && sum.evictions && sum.accepted_tokens);
    free(stories);
    quern_model_close(draft);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(mixes_equal_plain_decoding_with_full_attention) {
    check_kind(FULL);
}

TEST(mixes_equal_plain_decoding_with_windows) {
    check_kind(SLIDING);
}

TEST(mixes_equal_plain_decoding_with_recurrence) {
    check_kind(RECURRENT);
}

TEST(mixes_equal_plain_decoding_with_both) {
    check_kind(MIXED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(mixes_equal_plain_decoding_with_full_attention),
        SCRATCH_TEST(mixes_equal_plain_decoding_with_windows),
        SCRATCH_TEST(mixes_equal_plain_decoding_with_recurrence),
        SCRATCH_TEST(mixes_equal_plain_decoding_with_both),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
