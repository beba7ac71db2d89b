/* What the scheduler's tests share: each kind of model, long texts, and a way to hold the engine.
 */
#pragma once

#include <semaphore.h>

#include "serve/engine.h"
#include "served.h"

#define EACH_MODEL(model)                                                                          \
    for (int kinds = FULL; kinds <= MIXED && ((model) = model_of_kind(kinds));                     \
         kinds++, quern_model_close(model))

enum { ROOMY = 8192 };

static const int32_t ZEROS[LONGEST + 1];

static inline const int32_t *long_text(void) {
    static int32_t ids[2 * ROOMY];
    random_ids(ids, COUNT(ids), &(uint64_t){6});
    return ids;
}

/* A request that holds the engine at each of its tokens, until the test lets it go on. */
typedef struct Gate {
    sem_t reached, opened;
    Scheduler *scheduler;
    Job *job;
    int n_left;
} Gate;

static inline Text wait_at_gate(const void *arg, int32_t id) {
    Gate *gate = (Gate *)arg;
    (void)id;
    sem_post(&gate->reached);
    sem_wait(&gate->opened);
    return TEXT("");
}

static inline void start_gate(Gate *gate, SchedulerParams params, int n_tokens) {
    QuernModel *model = model_of_kind(FULL);
    *gate = (Gate){.scheduler = scheduler_for(model, params), .n_left = n_tokens};
    quern_model_close(model);
    sem_init(&gate->reached, 0, 0);
    sem_init(&gate->opened, 0, 0);
    const CompletionRequest prompt = {
        .prompt = {.ids = (int32_t[]){1}, .length = 1},
        .params = {.n_predict = n_tokens, .spell = wait_at_gate, .spell_arg = gate},
        .stream = true};
    gate->job = submit(gate->scheduler, &prompt, 1);
    sem_wait(&gate->reached);
}

static inline void step_gate(Gate *gate, int n_tokens) {
    while (n_tokens--) {
        sem_post(&gate->opened);
        if (--gate->n_left) sem_wait(&gate->reached);
    }
}

static inline void open_gate(Gate *gate) {
    for (; gate->n_left; gate->n_left--) sem_post(&gate->opened);
}

/* Nobody has read the gate's events until now, and that held up nothing. */
static inline Result end_gate(Gate *gate) {
    Result result;
    open_gate(gate);
    finish_job(gate->job, &result, 1);
    qn_scheduler_free(gate->scheduler);
    return result;
}
