/* A scheduler with an encoder, whose jobs are texts to embed. */
#include <sched.h>

#include "scheduler.h"

enum { TEXTS = 300, TINY_WIDTH = 32 };

static QuernStatus keep_vector(void *arg, const Embedded *result, QuernError *err) {
    (void)err;
    memcpy((float *)arg + result->index * TINY_WIDTH, result->values, TINY_WIDTH * sizeof(float));
    return QUERN_OK;
}

TEST(texts_share_passes_and_get_the_vectors_that_they_would_alone) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = tiny_model(TINY_BERT, 1);
    static const char words[] = "abc x.y bca ab c yx b abca. x y c a b";
    static float alone[TEXTS][TINY_WIDTH];
    const EmbedParams params = {.context.threads = 1, .sink = keep_vector, .arg = alone};
    const Text query = TEXT("x y");
    EmbedInput texts[TEXTS];
    Embedder *embedder;
    assert_ok(qn_embedder_new(&embedder, model, vocab, &params, &err));
    for (int i = 0; i < TEXTS; i++) {
        texts[i] = (EmbedInput){.query = i % 3 ? NULL : &query, .text = {words + i % 17, i % 19}};
        assert_ok(qn_embedder_add(embedder, texts[i].query, texts[i].text, &err));
        assert_ok(qn_embedder_flush(embedder, &err));
    }
    qn_embedder_free(embedder);
    int32_t *ids;
    assert_ok(quern_tokenize(vocab, texts[7].text.data, texts[7].text.size, QUERN_ADD_SPECIAL, &ids,
                             &texts[7].n_ids, &err));
    texts[7].ids = ids;

    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.length = 64, .vocab = vocab});
    Job *jobs[2], *dropped;
    assert_ok(qn_submit_texts(s, &jobs[0], texts, TEXTS / 2, &err));
    assert_ok(qn_submit_texts(s, &dropped, texts, TEXTS, &err));
    assert_ok(qn_submit_texts(s, &jobs[1], texts + TEXTS / 2, TEXTS / 2, &err));
    qn_job_close(dropped);
    int n_results = 0;
    for (int j = 0; j < 2; j++) {
        for (Event e; qn_job_wait(jobs[j], 100, &e) == WAITED_EVENT; n_results++)
            assert_memory_equal(e.embedded.values, alone[j * TEXTS / 2 + e.index], sizeof(*alone));
        qn_job_close(jobs[j]);
    }
    const SchedulerStats stats = qn_scheduler_stats(s);
    assert_int_equal(n_results, TEXTS);
    assert_int_equal(stats.finished + stats.cancelled, 2 * TEXTS);
    assert_in_range(stats.prompt_passes, 1, stats.prompt_tokens / 400 + 3);

    texts[1] = (EmbedInput){.ids = ZEROS, .n_ids = 65};
    assert_refused(qn_submit_texts(s, &dropped, texts, 2, &err), "input 1: its 65 tokens exceed");
    assert_refused(
        qn_submit_completions(s, &dropped,
                              &(CompletionRequest){.prompt = {.ids = (int32_t[]){1}, .length = 1}},
                              1, &err),
        "an encoder");
    free(ids);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

/* Both reach the engine at once. */
static void start_together(Scheduler *s, Job *jobs[2]) {
    pthread_mutex_lock(&s->lock);
    s->inbox = jobs[0];
    jobs[0]->next = jobs[1];
    s->inbox_end = &jobs[1]->next;
    for (int j = 0; j < 2; j++) {
        s->n_live += jobs[j]->n_live = jobs[j]->n_tasks;
        LIST_INSERT_HEAD(&s->live, jobs[j], live);
    }
    pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);
}

static Job *job_of_zeros(Scheduler *s, size_t n_texts, int n_tokens) {
    Job *job;
    assert_ok(qn_job_new(s, &job, TASK_TEXT, n_texts, &err));
    for (size_t i = 0; i < n_texts; i++)
        job->tasks[i].to_embed =
            (EmbedTokens){calloc(n_tokens, sizeof(int32_t)), n_tokens, .n_first = n_tokens};
    return job;
}

TEST(short_texts_pass_the_long_ones_of_a_decoder) {
    QuernVocab *vocab = tiny_vocab();
    quern_model_close(tiny_model(TINY_LLAMA(""), 1));
    Source *source;
    QuernModel *model;
    assert_ok(qn_source_open(&source, "model.gguf", 0, &err));
    assert_ok(qn_source_embed(source, POOLING_MEAN, &err));
    assert_ok(qn_model_load(&model, source, &(QuernModelParams){.threads = 1}, &err));
    Scheduler *s = scheduler_for(
        model, (SchedulerParams){.context = {.length = 400, .pass_rows = 8}, .vocab = vocab});
    Job *jobs[] = {job_of_zeros(s, 2, 400), job_of_zeros(s, 20, 8)};
    start_together(s, jobs);
    Event e;
    float expected[TINY_WIDTH];
    for (int j = 2; j--;)
        while (qn_job_wait(jobs[j], 100, &e) == WAITED_EVENT) {
            assert_int_equal(e.finish, FINISH_EOS);
            memcpy(expected, e.embedded.values, sizeof(expected));
        }
    assert_int_equal(qn_scheduler_stats(s).prompt_passes, 2 * 50 + 20);
    /* The second long text started after all of the short ones. */
    assert_true(jobs[1]->ticket < jobs[0]->ticket);
    for (int j = 0; j < 2; j++) qn_job_close(jobs[j]);

    /* One that is given up leaves nothing to the next. */
    Job *again[] = {job_of_zeros(s, 50, 400), job_of_zeros(s, 1, 400)};
    start_together(s, again);
    while (qn_scheduler_stats(s).prompt_passes == 2 * 50 + 20) sched_yield();
    qn_job_close(again[0]);
    assert_int_equal(qn_job_wait(again[1], 100, &e), WAITED_EVENT);
    assert_memory_equal(e.embedded.values, expected, sizeof(expected));
    qn_job_close(again[1]);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

TEST(jobs_take_turns_to_put_a_text_into_a_pass) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = tiny_model(TINY_BERT, 1);
    Scheduler *s = scheduler_for(model, (SchedulerParams){.context.length = 64, .vocab = vocab});
    Job *jobs[] = {job_of_zeros(s, TEXTS, 60), job_of_zeros(s, 2, 60)};
    start_together(s, jobs);
    for (int j = 0; j < 2; j++)
        for (Event e; qn_job_wait(jobs[j], 100, &e) == WAITED_EVENT;)
            assert_int_equal(e.finish, FINISH_EOS);
    assert_true(jobs[1]->tasks[1].ticket < jobs[0]->tasks[2].ticket);
    for (int j = 0; j < 2; j++) qn_job_close(jobs[j]);
    qn_scheduler_free(s);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(texts_share_passes_and_get_the_vectors_that_they_would_alone),
        SCRATCH_TEST(short_texts_pass_the_long_ones_of_a_decoder),
        SCRATCH_TEST(jobs_take_turns_to_put_a_text_into_a_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
