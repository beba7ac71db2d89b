/* Starting threads, and a semaphore, since macOS has no unnamed ones. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* pthread_create(), with as deep a stack on every system. */
int qn_thread_start(pthread_t *thread, void *(*run)(void *), void *arg);

typedef struct Semaphore {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    int count;
} Semaphore;

#define SEMAPHORE_INIT(count)                                                                      \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, count }

/* Not for signal handlers. */
void qn_semaphore_post(Semaphore *s);
void qn_semaphore_wait(Semaphore *s);

/* Returns false if the time ran out first. */
bool qn_semaphore_wait_for(Semaphore *s, double seconds);
