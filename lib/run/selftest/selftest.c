#include "run/selftest/selftest.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { LOCK_SECONDS = 180, POLLS_PER_SECOND = 10, MAX_UNSAVED = 16 };

static pthread_mutex_t testing = PTHREAD_MUTEX_INITIALIZER;

/* Verdicts that could not be written last as long as the process. */
static struct Unsaved {
    char name[sizeof(((DeviceInfo *)0)->name)];
    TestVerdict verdict;
} unsaved[MAX_UNSAVED];

/* The device's entry, or else an empty one, or else NULL. */
static struct Unsaved *find_unsaved(const DeviceInfo *device) {
    for (struct Unsaved *u = unsaved; u < unsaved + MAX_UNSAVED; u++)
        if (!*u->name || !strcmp(u->name, device->name)) return u;
    return NULL;
}

static TestVerdict recall(const DeviceInfo *device) {
    const struct Unsaved *u = find_unsaved(device);
    return u && u->verdict.outcome ? u->verdict : qn_verdict_read(device);
}

static void remember(SelfTest *test, const DeviceInfo *device, const TestVerdict *verdict) {
    const bool saved = !qn_verdict_write(device, verdict, &test->unsaved);
    struct Unsaved *u = find_unsaved(device);
    if (!u) return;
    memcpy(u->name, device->name, sizeof(u->name));
    u->verdict = saved ? (TestVerdict){0} : *verdict;
}

/* A test that did not finish may have met a passing trouble, or may crash every run that starts it.
 * So it is tried again, but after ever longer waits. */
static long long retry_seconds(const TestVerdict *v) {
    static const int waits[] = {60, 600, 3600, 86400, 7 * 86400};
    const long long age = time(NULL) - v->time;
    if (v->outcome != UNFINISHED || age < 0) return 0;
    const int wait = waits[MIN(MAX(v->tries, 1), (int)COUNT(waits)) - 1];
    return MAX(wait - age, 0);
}

static bool is_final(const TestVerdict *v) {
    return v->outcome == PASSED || v->outcome == FAILED;
}

/* Returns false if another process keeps the lock, as a stopped one would. Where there can be no
 * lock, each process runs its own test. */
static bool take_lock(int *fd) {
    char path[PATH_MAX];
    if (qn_device_cache_path(path, "self-test.lock", true, NULL)) return true;
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    for (int i = 0; i < LOCK_SECONDS * POLLS_PER_SECOND; i++) {
        if (!flock(*fd, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK) return true;
        usleep(1000000 / POLLS_PER_SECOND);
    }
    return false;
}

/* The test is on record as unfinished while it runs, which is what remains if the process dies. */
static void run(SelfTest *test, const DeviceInfo *device, const TestVerdict *before,
                TestProgress *show) {
    const TestVerdict started = {UNFINISHED, before->tries + 1, time(NULL),
                                 "the process ended during it"};
    (void)qn_verdict_write(device, &started, NULL);
    TestVerdict *v = &test->verdict;
    *v = qn_trial_run(device, show);
    v->tries = v->outcome == UNFINISHED ? started.tries : 0;
    v->time = time(NULL);
    remember(test, device, v->outcome == UNTESTED ? before : v);
}

static void recall_or_run(SelfTest *test, const DeviceInfo *device, bool again,
                          TestProgress *show) {
    int fd = -1;
    if (take_lock(&fd)) {
        /* With the lock held, an unfinished test is not one that is still running. */
        const TestVerdict before = test->verdict = recall(device);
        if (again || (!is_final(&before) && !retry_seconds(&before)))
            run(test, device, &before, show);
    } else {
        test->verdict = (TestVerdict){UNTESTED, .why = "another process is still testing a GPU"};
    }
    if (fd >= 0) close(fd);
}

void qn_selftest(SelfTest *test, const DeviceInfo *device, bool again, TestProgress *show) {
    pthread_mutex_lock(&testing);
    *test = (SelfTest){.verdict = recall(device)};
    if (again || !is_final(&test->verdict)) recall_or_run(test, device, again, show);
    test->retry_seconds = retry_seconds(&test->verdict);
    pthread_mutex_unlock(&testing);
}
