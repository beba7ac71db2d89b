/* The life of a scheduler's jobs: what is refused, cancelled or charged for, and how they end. */
#include <sched.h>

#include "scheduler.h"

static int32_t ONE[] = {1};

static void *close_job(void *job) {
    qn_job_close(job);
    return NULL;
}

/* Closing waits for the engine, which waits at the gate. */
static void cancel_at_gate(Gate *gate, Job *job) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, close_job, job), 0);
    while (!job->cancelled) sched_yield();
    step_gate(gate, 1);
    pthread_join(thread, NULL);
}

TEST(cancelling_stops_one_request_whether_queued_in_its_prompt_or_streaming) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context = {.length = 2 * LONGEST, 3, 16}}, 20);
    Scheduler *s = gate.scheduler;
    const CompletionRequest streaming = probe(ONE, 1, 300), reading = probe(ZEROS, 300, 1);
    Job *jobs[3];
    for (int i = 0; i < 3; i++) jobs[i] = submit(s, i ? &reading : &streaming, 1);
    step_gate(&gate, 3);
    for (int i = 3; i-- > 0;) {
        SchedulerStats stats = qn_scheduler_stats(s);
        assert_true(stats.waiting == (i == 2) && stats.running == MIN(i + 2, 3));
        cancel_at_gate(&gate, jobs[i]);
        stats = qn_scheduler_stats(s);
        assert_true(stats.cancelled == 3 - i && !stats.finished);
    }
    Job *again = submit(s, &reading, 1);
    open_gate(&gate);
    Result r;
    finish_job(again, &r, 1);
    assert_in_range(r.timings.n_cached, 32, 100);
    assert_int_equal(end_gate(&gate).n_tokens, 20);
}

TEST(a_full_queue_refuses_whole_jobs) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context.sequences = 1, .max_waiting = 3}, 3);
    Scheduler *s = gate.scheduler;
    const CompletionRequest p = probe(ZEROS, 5, 5), prompts[] = {p, p, p, p, p};
    Job *refused, *first = submit(s, prompts, 2);
    assert_int_equal(qn_submit_completions(s, &refused, prompts, 2, NULL), QN_ERR_BUSY);
    assert_int_equal(qn_submit_completions(s, &refused, prompts, 5, NULL), QUERN_ERR_ARGUMENT);
    assert_null(refused);
    const SchedulerStats stats = qn_scheduler_stats(s);
    assert_true(stats.running == 1 && stats.waiting == 2 && stats.refused == 2);

    open_gate(&gate);
    Result results[2];
    finish_job(first, results, 2);
    assert_true(results[0].n_tokens == 5 && results[1].n_tokens == 5);
    assert_int_equal(end_gate(&gate).finish, FINISH_LIMIT);
}

TEST(a_large_job_keeps_no_smaller_one_out_of_the_queue) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context.sequences = 1, .max_waiting = 5}, 3);
    const CompletionRequest p = probe(ZEROS, 5, 5), prompts[] = {p, p, p, p, p};
    Job *refused,
        *jobs[] = {submit(gate.scheduler, prompts, 5), submit(gate.scheduler, prompts, 2)};
    assert_int_equal(qn_submit_completions(gate.scheduler, &refused, prompts, 2, NULL),
                     QN_ERR_BUSY);
    open_gate(&gate);
    for (size_t i = 0; i < COUNT(jobs); i++) qn_job_close(jobs[i]);
    end_gate(&gate);
}

TEST(results_are_charged_until_they_are_read) {
    enum { N = 300 };
    for (int reads = 0; reads < 2; reads++) {
        Gate gate;
        start_gate(&gate, (SchedulerParams){.context.length = 2 * LONGEST}, N + 2);
        Budget budget = {.limit = 4 * ALLOWANCE};
        Account account = {.budget = &budget}, other = {.budget = &budget};
        assert_ok(qn_account_charge(&other, 3 * ALLOWANCE, &err));
        assert_ok(qn_account_charge(&account, ALLOWANCE - 100 * N, &err));
        CompletionRequest prompt = probe(ZEROS, 5, N);
        prompt.params.n_probs = VOCAB;
        prompt.stream = true;
        prompt.account = &account;
        Job *job = submit(gate.scheduler, &prompt, 1);
        Event event = {0};
        for (int i = 0; i <= N; i++) {
            step_gate(&gate, 1);
            while (reads && qn_job_wait(job, 0, &event) == WAITED_EVENT) continue;
        }
        open_gate(&gate);
        while (qn_job_wait(job, 100, &event) == WAITED_EVENT) continue;
        assert_int_equal(event.finish, reads ? FINISH_LIMIT : FINISH_FAILED);
        assert_true(reads || event.error->status == QN_ERR_BUSY);
        qn_job_close(job);
        assert_refused(qn_account_charge(&other, 1, &err), "one request may hold");
        qn_account_refund(&account, SIZE_MAX);
        assert_int_equal(budget.used, 3 * ALLOWANCE);
        end_gate(&gate);
    }
}

TEST(aborting_ends_what_runs_and_what_waits) {
    Gate gate;
    start_gate(&gate, (SchedulerParams){.context.sequences = 1}, 50);
    const CompletionRequest prompt = probe(ZEROS, 5, 5);
    Job *refused, *waiting = submit(gate.scheduler, &prompt, 1);
    qn_scheduler_abort(gate.scheduler);
    assert_refused(qn_submit_completions(gate.scheduler, &refused, &prompt, 1, &err),
                   "shutting down");
    open_gate(&gate);
    Result r;
    finish_job(waiting, &r, 1);
    assert_true(r.status == QN_ERR_BUSY && r.slot == -1);
    r = end_gate(&gate);
    assert_true(r.status == QN_ERR_BUSY && r.n_tokens < 5);
}

TEST(prediction_runs_out_of_time_only_after_a_newline) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = model_of_kind(FULL);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.vocab = vocab});
    CompletionRequest prompt = probe(ZEROS, 5, -1);
    prompt.params.sampling.base.temperature = 50;
    prompt.params.max_predict_seconds = 1e-9;
    const Result r = run(s, prompt);
    assert_int_equal(r.finish, FINISH_TIME);
    assert_ptr_equal(strchr(r.text, '\n'), r.text + r.size - 1);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(a_grammar_holds_under_speculation_and_its_failure_is_its_own) {
    enum { N = 4 };
    static const char gbnf[] = "root ::= (\"ab\" [cx] | \"é \"){25} \"y\"";
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = model_of_kind(MIXED);
    Lexicon *lexicon;
    Grammar *grammar;
    assert_ok(qn_lexicon_new(&lexicon, vocab, VOCAB, &err));
    assert_ok(qn_grammar_new(&grammar, lexicon, gbnf, strlen(gbnf), &err));
    CompletionRequest prompts[N];
    for (int i = 0; i < N; i++) {
        prompts[i] = probe(ZEROS, 5, -1);
        prompts[i].params.sampling.base.seed = i;
        prompts[i].params.sampling.base.top_k = 2 * i;
        prompts[i].params.grammar = grammar;
    }
    prompts[0].params.sampling.biases = &(LogitBias){TINY_Y, -INFINITY};
    prompts[0].params.sampling.n_biases = 1;

    const SchedulerParams params = {.vocab = vocab,
                                    .drafting = {.lookup = true, .least = 6, .most = 15}};
    Scheduler *s = scheduler_for(model, params);
    Result results[N], plain;
    finish_job(submit(s, prompts, N), results, N);
    assert_true(results[0].status == QUERN_ERR_ARGUMENT && results[0].size == 75);
    for (int i = 1; i < N; i++) {
        assert_ok(qn_matcher_new(&prompts[i].params.sampling.matcher, grammar, &err));
        decode_plainly(&plain, model, vocab, prompts[i]);
        qn_matcher_free(prompts[i].params.sampling.matcher);
        assert_same(&results[i], &plain);
        assert_true(plain.finish == FINISH_EOS && plain.size == 76 && plain.text[75] == 'y');
        assert_true(results[i].timings.n_accepted > 0);
    }
    qn_scheduler_free(s);
    qn_grammar_free(grammar);
    qn_lexicon_free(lexicon);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(bad_prompts_are_refused_with_the_numbers) {
    QuernModel *model = model_of_kind(FULL);
    Scheduler *s = scheduler_for(model, (SchedulerParams){0});
    const Text long_stop = {(const char *)ZEROS, MAX_STOP_BYTES + 1};
    const struct {
        CompletionRequest prompt;
        const char *message;
    } cases[] = {
        {probe(ZEROS, 0, 0), "input 1: prompt: it has 0 tokens"},
        {probe(ZEROS, LONGEST + 1, 0), "its 401 tokens exceed the context of 400"},
        {{.prompt = {.ids = (int32_t[]){1, 20}, .length = 2}},
         "id 20 at position 1 is outside the vocabulary of 20"},
        {{{.ids = ONE, .length = 1}, .params = {.n_probs = 101}}, "the range is 0 to 100"},
        {{{.ids = ONE, .length = 1}, .params = {.n_stops = 65}}, "65 stop strings"},
        {{{.ids = ONE, .length = 1}, .params = {.stops = &long_stop, .n_stops = 1}}, "1025 bytes"},
        {{{.ids = ONE, .length = 1}, .params = {.sampling.base.top_p = 2}}, "top_p of 2"},
        {{{.ids = ONE, .length = 1},
          .params = {.sampling = {.biases = &(LogitBias){20, 1}, .n_biases = 1}}},
         "token 20"},
    };
    Job *job;
    for (size_t i = 0; i < COUNT(cases); i++) {
        const CompletionRequest pair[] = {probe(ONE, 1, 1), cases[i].prompt};
        assert_refused(qn_submit_completions(s, &job, pair, 2, &err), cases[i].message);
    }
    assert_refused(qn_submit_texts(s, &job, &(EmbedInput){0}, 1, &err), "not an encoder");
    assert_int_equal(qn_scheduler_stats(s).prompt_tokens, 0);
    const Result r = run(s, probe(ZEROS, LONGEST, 1));
    assert_true(r.finish == FINISH_CONTEXT && !r.n_tokens);
    qn_scheduler_free(s);
    assert_refused(qn_scheduler_new(&s, model, &(SchedulerParams){.context.sequences = 257}, &err),
                   "257 slots");
    quern_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(cancelling_stops_one_request_whether_queued_in_its_prompt_or_streaming),
        SCRATCH_TEST(a_full_queue_refuses_whole_jobs),
        SCRATCH_TEST(a_large_job_keeps_no_smaller_one_out_of_the_queue),
        SCRATCH_TEST(results_are_charged_until_they_are_read),
        SCRATCH_TEST(aborting_ends_what_runs_and_what_waits),
        SCRATCH_TEST(prediction_runs_out_of_time_only_after_a_newline),
        SCRATCH_TEST(a_grammar_holds_under_speculation_and_its_failure_is_its_own),
        SCRATCH_TEST(bad_prompts_are_refused_with_the_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
