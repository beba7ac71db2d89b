#include "memory.h"

#include <stdlib.h>

#include "base/os.h"
#include "base/thread.h"

enum {
    SMALL_BODY = 16 << 10, /* it is read at once */
    LARGE_BLOCK = 1 << 20,
    MAX_COMPILING = 2,
    MAX_DECODING = 2,
};

static Budget budget;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t freed;
    size_t room;
} reading = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

static Semaphore compilers = SEMAPHORE_INIT(MAX_COMPILING);
static Semaphore decoders = SEMAPHORE_INIT(MAX_DECODING);

static json_malloc_t allocate; /* qn_json_guard_memory()'s */
static _Thread_local Account *json_account;

/* The allocator's overhead counts, since Jansson's blocks are mostly a few words long. */
static size_t block_size(void *block) {
    return block ? qn_os_block_size(block) : 0;
}

static void *allocate_json(size_t size) {
    void *block = allocate(size);
    if (!qn_account_charge(json_account, block_size(block), NULL)) return block;
    free(block);
    return NULL;
}

static void free_json(void *block) {
    qn_account_refund(json_account, block_size(block));
    free(block);
}

void memory_start(size_t limit, size_t max_body) {
    budget.limit = limit;
    reading.room = max_body + max_body / 4;
    json_get_alloc_funcs(&allocate, NULL);
    json_set_alloc_funcs(allocate_json, free_json);
    /* Otherwise each thread's heap would keep the largest blocks that it has ever had. */
    qn_os_return_large_blocks(LARGE_BLOCK);
}

void memory_open(Request *r) {
    r->account.budget = &budget;
}

void memory_close(Request *r) {
    qn_account_refund(&r->account, SIZE_MAX);
}

void memory_charge_json(Request *r) {
    json_account = r ? &r->account : NULL;
}

void memory_begin_reading(Request *r, size_t size) {
    if (size <= SMALL_BODY) return;
    pthread_mutex_lock(&reading.lock);
    while (size > reading.room) pthread_cond_wait(&reading.freed, &reading.lock);
    reading.room -= r->reading = size;
    pthread_mutex_unlock(&reading.lock);
}

void memory_end_reading(Request *r) {
    if (!r->reading) return;
    pthread_mutex_lock(&reading.lock);
    reading.room += r->reading;
    r->reading = 0;
    pthread_cond_broadcast(&reading.freed);
    pthread_mutex_unlock(&reading.lock);
}

void memory_begin_compiling(void) {
    qn_semaphore_wait(&compilers);
}

void memory_end_compiling(void) {
    qn_semaphore_post(&compilers);
}

void memory_begin_decoding(Request *r) {
    memory_end_reading(r);
    qn_semaphore_wait(&decoders);
}

void memory_end_decoding(void) {
    qn_semaphore_post(&decoders);
}

QuernStatus memory_outcome(Request *r, QuernStatus status, QuernError *err) {
    const QuernStatus refusal = qn_account_charge(&r->account, 0, err);
    if (!refusal) return status;
    r->code = refusal == QN_ERR_BUSY ? 503 : 400;
    qn_error_hint(err, "see --max-memory");
    return refusal;
}
