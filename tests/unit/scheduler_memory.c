/* Fails each of the library's allocations in turn. A request then fails for lack of memory, or is
 * not affected; and the scheduler goes on as before. */
#include <stdatomic.h>

#include "served.h"

static atomic_long countdown;

static bool fails(void) {
    return atomic_fetch_sub(&countdown, 1) == 1;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
#define WRAP(name, parameters, arguments)                                                          \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        return fails() ? NULL : __real_##name arguments;                                           \
    }
WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *block, size_t size), (block, size))
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

enum { N = 3 };

static void check_status(QuernStatus status) {
    assert_true(status == QUERN_OK || status == QUERN_ERR_MEMORY);
}

static int serve(Scheduler *s, const CompletionRequest *prompts, const Result *plain) {
    Result results[N];
    Job *job;
    SlotReport report;
    int n_served = 0;
    check_status(qn_submit_completions(s, &job, prompts, N, NULL));
    if (!job) return 0;
    finish_job(job, results, N);
    for (int i = 0; i < N; i++) {
        check_status(results[i].status);
        if (results[i].status) results[i].finish = FINISH_NOT_YET;
        assert_same(&results[i], &plain[i]);
        n_served += !results[i].status;
    }
    const QuernStatus saved = qn_slot_save(s, AT(0, "slot"), &report, NULL);
    check_status(saved ? saved : qn_slot_restore(s, AT(1, "slot"), &report, NULL));
    return n_served;
}

TEST(any_allocation_may_fail) {
    QuernVocab *vocab = tiny_vocab();
    QuernModel *model = model_of_kind(SLIDING);
    int32_t ids[60];
    random_ids(ids, COUNT(ids), &(uint64_t){1});
    CompletionRequest prompts[N];
    Result plain[N];
    for (int i = 0; i < N; i++) {
        prompts[i] = probe(ids, COUNT(ids) - 10 * i, 8);
        prompts[i].stream = i;
        prompts[i].params.sampling.presence_penalty = 1;
        decode_plainly(&plain[i], model, vocab, prompts[i]);
    }
    const SchedulerParams params = {.context = {.length = 128, .sequences = 2, .threads = 1},
                                    .vocab = vocab,
                                    .drafting = {.lookup = true, .least = 2, .most = 2}};
    long n = 0;
    for (bool reached = true; reached;) {
        Scheduler *s;
        countdown = ++n;
        check_status(qn_scheduler_new(&s, model, &params, NULL));
        if (s) serve(s, prompts, plain);
        reached = atomic_exchange(&countdown, 0) <= 0;
        if (s) assert_int_equal(serve(s, prompts, plain), N);
        qn_scheduler_free(s);
    }
    assert_true(n > 80);
    quern_model_close(model);
    quern_vocab_close(vocab);
}

int main(void) {
    const struct CMUnitTest tests[] = {SCRATCH_TEST(any_allocation_may_fail)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
