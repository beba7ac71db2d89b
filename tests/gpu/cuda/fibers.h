/* Runs a kernel's grid on the host, with a fiber for each thread of a block. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* What a CudaKernel's function points to here. */
struct HostKernel {
    void (*run)(const void *push, const void *job);
    size_t job_size;
    int shared_limit;
    const char *name;
};

void run_grid(const HostKernel *kernel, const void *push, const void *job, uint32_t n_blocks,
              uint32_t n_threads, size_t shared_bytes, bool backwards);

/* Where the running thread is. */
struct Place {
    uint32_t thread, block;
    uint8_t *shared;
};
extern Place place;

/* What a lane shows to the others of its warp. */
union alignas(16) Offer {
    float floats[12];
    uint16_t halves[8];
};

/* Waits for the whole warp, and returns what each lane offers until the next meeting. */
Offer *own_offer();
const Offer *meet_warp();

void sync_block();
void copy_async(uint8_t *to, const uint8_t *from);
void await_copies();
