/* A warp runs alone until it ends or meets a barrier, so a barrier that is missing shows. So does a
 * missing wait, because copies happen only when they are awaited. */
#include "fibers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <utility>
#include <vector>

enum { WARP = 32, MAX_THREADS = 1024, STACK_WORDS = 8192 };
enum State { READY, AT_WARP, AT_BLOCK, DONE };

struct Fiber {
    void *stack, *top;
    State state;
    unsigned n_meetings;
    std::vector<std::pair<uint8_t *, const uint8_t *>> copies;
};

Place place;
static Fiber fibers[MAX_THREADS];
static Offer offers[2][MAX_THREADS]; /* a lane may be one meeting ahead of another */
static void *scheduler;
static const HostKernel *running;
static const void *running_push, *running_job;

/* Saves the registers on this stack and restores those on the other. swapcontext() would make a
 * system call, and ASan warns of it. */
extern "C" void switch_stacks(void *to, void **from);
asm(R"(
    .pushsection .text
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rsi)
    mov %rdi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

static void wait_at(State state) {
    Fiber *own = &fibers[place.thread];
    own->state = state;
    switch_stacks(scheduler, &own->top);
}

static void work() {
    for (;;) {
        running->run(running_push, running_job);
        wait_at(DONE);
    }
}

/* The first switch pops six registers and returns to work(). */
static void create(uint32_t thread) {
    void **stack = (void **)calloc(STACK_WORDS, sizeof(void *));
    if (!stack) abort();
    void **end = stack + STACK_WORDS - thread % 64 * 8; /* spread over the cache's sets */
    end[-2] = (void *)work;
    fibers[thread].stack = stack;
    fibers[thread].top = end - 8;
}

[[noreturn]] static void fault(const char *what) {
    fprintf(stderr, "emulated block %u: %s\n", place.block, what);
    abort();
}

Offer *own_offer() {
    return &offers[fibers[place.thread].n_meetings % 2][place.thread];
}

const Offer *meet_warp() {
    const Offer *first = own_offer() - place.thread % WARP;
    fibers[place.thread].n_meetings++;
    wait_at(AT_WARP);
    return first;
}

void sync_block() {
    wait_at(AT_BLOCK);
}

/* Until it is awaited, what a copy replaces is of no use. */
void copy_async(uint8_t *to, const uint8_t *from) {
    if (((uintptr_t)to | (uintptr_t)from) % 16) fault("a copy is not aligned");
    memset(to, 0xff, 16);
    fibers[place.thread].copies.emplace_back(to, from);
}

void await_copies() {
    for (const auto &copy : fibers[place.thread].copies) memcpy(copy.first, copy.second, 16);
    fibers[place.thread].copies.clear();
}

static State run_warp(uint32_t first, bool backwards) {
    while (fibers[first].state != DONE) {
        for (uint32_t lane = 0; lane < WARP; lane++) {
            place.thread = first + (backwards ? WARP - 1 - lane : lane);
            switch_stacks(fibers[place.thread].top, &scheduler);
        }
        for (uint32_t lane = 1; lane < WARP; lane++)
            if (fibers[first + lane].state != fibers[first].state)
                fault("a warp's lanes part ways");
        if (fibers[first].state == AT_BLOCK) break;
    }
    return fibers[first].state;
}

static void run_block(uint32_t n_threads, bool backwards) {
    for (uint32_t i = 0; i < n_threads; i++) {
        if (!fibers[i].stack) create(i);
        if (!fibers[i].copies.empty()) fault("a copy was never awaited");
        fibers[i].state = READY;
        fibers[i].n_meetings = 0;
    }
    for (uint32_t n_done = 0; n_done < n_threads;) {
        for (uint32_t i = 0; i < n_threads; i += WARP)
            if (run_warp(backwards ? n_threads - WARP - i : i, backwards) == DONE) n_done += WARP;
        if (n_done && n_done < n_threads) fault("some warps never reach a barrier");
    }
}

void run_grid(const HostKernel *kernel, const void *push, const void *job, uint32_t n_blocks,
              uint32_t n_threads, size_t shared_bytes, bool backwards) {
    std::vector<uint8_t> shared;
    running = kernel;
    running_push = push;
    running_job = job;
    for (uint32_t i = 0; i < n_blocks; i++) {
        shared.assign(shared_bytes, 0xff); /* NaNs, in floats and in halves */
        place.shared = shared.data();
        place.block = backwards ? n_blocks - 1 - i : i;
        run_block(n_threads, backwards);
    }
}
