/* How a step of Llama 8B is divided among many threads. The pool is replaced by one that counts
 * tasks and runs none, so no weight is ever made or read. */
#include "check.h"
#include "run/context.h"

static int threads, n_stages, n_serial, fewest_tasks;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
int __wrap_qn_pool_threads(const Pool *pool);
void __wrap_qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg);

int __wrap_qn_pool_threads(const Pool *pool) {
    (void)pool;
    return threads;
}

/* A single task is no stage: the caller runs it, and no thread meets a barrier. */
void __wrap_qn_pool_run(Pool *pool, int n_tasks, PoolTask *task, void *arg) {
    (void)pool, (void)task, (void)arg;
    if (n_tasks == 1) {
        n_serial++;
        return;
    }
    n_stages++;
    fewest_tasks = MIN(fewest_tasks, n_tasks);
}
// NOLINTEND(bugprone-reserved-identifier)

static void count_tasks(QuernContext *ctx, int n_rows) {
    static const int32_t tokens[4096];
    n_stages = n_serial = 0;
    fewest_tasks = INT32_MAX;
    assert_ok(quern_eval(ctx, &(QuernBatch){.n_rows = n_rows, .tokens = tokens}, &err));
}

TEST(every_stage_of_a_step_has_64_tasks) {
    enum { LAYERS = 32, PRODUCTS = 4 * LAYERS + 1 };
    static const int depths[] = {0, 100, 1000, 4000};
    Source *source;
    QuernModel *model;
    threads = 1;
    assert_ok(qn_source_shape(&source, "llama-8b", "Q4_K_M", &err));
    assert_ok(qn_model_load(&model, source, &(QuernModelParams){.device = "cpu"}, &err));
    for (threads = 64; threads <= 128; threads += 32) {
        QuernContext *ctx;
        assert_ok(quern_context_new(&ctx, model, &(QuernContextParams){.length = 4096}, &err));
        for (size_t i = 0; i < COUNT(depths); i++) {
            if (depths[i]) count_tasks(ctx, depths[i] - quern_sequence_length(ctx, 0));
            count_tasks(ctx, 1);
            assert_true(fewest_tasks >= 64);
            assert_true(n_stages >= PRODUCTS + 2 * LAYERS);
            /* The token's embedding, and rounding each product's input, once. */
            assert_int_equal(n_serial, 1 + PRODUCTS);
        }
        quern_context_free(ctx);
    }
    quern_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_stage_of_a_step_has_64_tasks)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
