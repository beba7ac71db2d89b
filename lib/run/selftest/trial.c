/* The cases run on a thread of their own, so that the caller can leave them behind. A process of
 * their own would survive a crash too, but a library has no program to start, and drivers do not
 * work after a bare fork(). */
#include "run/selftest/trial.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/thread.h"
#include "run/selftest/case.h"

/* For one case, whose shaders a busy machine may have to compile. */
enum { PATIENCE_SECONDS = 60 };

/* Static, since a thread that hung may wake at any time. */
static struct {
    DeviceInfo device;
    TestVerdict verdict;
    Semaphore progress; /* posted after each case, and at the end */
    atomic_bool ended, hung;
} trial = {.progress = SEMAPHORE_INIT(0)};

static QuernModelParams device_params(void) {
    return (QuernModelParams){.device = trial.device.name, .threads = 1, .gpu_layers = INT32_MAX};
}

static bool note_trouble(const QuernError *err) {
    trial.verdict.outcome = err->status == QUERN_ERR_IO ? UNFINISHED : UNTESTED;
    snprintf(trial.verdict.why, sizeof(trial.verdict.why), "%.255s", err->message);
    return false;
}

static bool check_case(const Case *c, void *arg) {
    CaseResult result;
    QuernError err;
    if (qn_case_check(&result, c, arg, &err)) return note_trouble(&err);
    qn_semaphore_post(&trial.progress);
    if (result.skipped || result.ok) return !trial.hung;

    char shape[160];
    qn_case_describe(c, shape, sizeof(shape));
    trial.verdict.outcome = FAILED;
    snprintf(trial.verdict.why, sizeof(trial.verdict.why),
             "%s %s %s differs from the CPU (error %.1e)", qn_op_names[c->kind], c->type->name,
             shape, result.error);
    return false;
}

static void *check_cases(void *unused) {
    QuernModelParams params = device_params();
    QuernError err;
    /* While this is open, cases share what the device has compiled. */
    Device *held;
    if (qn_device_open(&held, &params, 0, &err)) {
        note_trouble(&err);
    } else {
        if (qn_each_case(CASES_BRIEF, check_case, &params)) trial.verdict.outcome = PASSED;
        held->backend->close(held);
    }
    trial.ended = true;
    qn_semaphore_post(&trial.progress);
    return unused;
}

/* Waits a second at a time, so that time spent suspended does not count. */
static bool await_progress(void) {
    for (int waited = 0; waited < PATIENCE_SECONDS; waited++)
        if (qn_semaphore_wait_for(&trial.progress, 1)) return true;
    return false;
}

static bool count_case(const Case *c, void *count) {
    (void)c;
    return ++*(int *)count;
}

/* Returns false if the cases hang. */
static bool await_end(TestProgress *show) {
    char label[32];
    int total = 0;
    snprintf(label, sizeof(label), "testing %s", trial.device.name);
    qn_each_case(CASES_BRIEF, count_case, &total);
    for (int done = 0; !trial.ended; done++) {
        if (show) show(label, done, total);
        if (!await_progress()) return false;
    }
    return true;
}

TestVerdict qn_trial_run(const DeviceInfo *device, TestProgress *show) {
    if (trial.hung) return (TestVerdict){UNTESTED, .why = "the test of another device hung"};
    trial.device = *device;
    trial.verdict = (TestVerdict){0};
    trial.ended = false;
    trial.progress.count = 0;

    pthread_t thread;
    if (qn_thread_start(&thread, check_cases, NULL))
        return (TestVerdict){UNTESTED, .why = "no thread could be started"};
    if (!await_end(show)) {
        trial.hung = true;
        pthread_detach(thread);
        return (TestVerdict){UNFINISHED, .why = "the device stopped answering"};
    }
    pthread_join(thread, NULL);
    return trial.verdict;
}

bool qn_trial_has_hung(void) {
    return trial.hung;
}
