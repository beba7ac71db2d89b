#include "base/thread.h"

#include "base/clock.h"
#include "base/os.h"

int qn_thread_start(pthread_t *thread, void *(*run)(void *), void *arg) {
    pthread_attr_t attributes;
    int cause = pthread_attr_init(&attributes);
    if (cause) return cause;
    const size_t stack = qn_os_thread_stack();
    if (stack) cause = pthread_attr_setstacksize(&attributes, stack);
    if (!cause) cause = pthread_create(thread, &attributes, run, arg);
    pthread_attr_destroy(&attributes);
    return cause;
}

void qn_semaphore_post(Semaphore *s) {
    pthread_mutex_lock(&s->lock);
    s->count++;
    pthread_cond_signal(&s->posted);
    pthread_mutex_unlock(&s->lock);
}

void qn_semaphore_wait(Semaphore *s) {
    pthread_mutex_lock(&s->lock);
    while (!s->count) pthread_cond_wait(&s->posted, &s->lock);
    s->count--;
    pthread_mutex_unlock(&s->lock);
}

bool qn_semaphore_wait_for(Semaphore *s, double seconds) {
    const double deadline = qn_seconds() + seconds;
    pthread_mutex_lock(&s->lock);
    while (!s->count && qn_os_wait_until(&s->posted, &s->lock, deadline)) continue;
    const bool taken = s->count > 0;
    if (taken) s->count--;
    pthread_mutex_unlock(&s->lock);
    return taken;
}
