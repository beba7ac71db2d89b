/* An open CUDA device. Contexts on several threads may share it, so the back end's functions work
 * between qn_cuda_enter() and qn_cuda_leave(), which the others here expect. */
#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>

#include "backends/gpu/weight.h"
#include "kernels/kernels.h"

enum { N_STAGES = 4, STAGE_BYTES = 8 << 20 };

typedef struct Card {
    Device base;
    int index;
    char name[16];
    int multiprocessors, shared_bytes; /* the most that a launch may ask for */
    pthread_mutex_t lock;
    QuernError failure; /* the first; nothing is started after it */
    cudaStream_t stream;
    uint64_t n_freed_weights;

    /* A ring of pinned memory. The host fills one stage while the device empties the others. */
    uint8_t *pinned;
    cudaEvent_t emptied[N_STAGES];
    int stage;
    size_t used;
    uint8_t *pending_to; /* of the bytes at the end of those used, which are being filled */
    size_t pending_size;
} Card;

typedef struct CardBuffer {
    GpuBuffer base;
    Card *card;
    uint8_t *memory;
} CardBuffer;

/* Makes a call unless something has failed, and yields whether all is well. */
#define ATTEMPT(card, call, what) (!(card)->failure.status && qn_cuda_check(card, call, what))

/* card.c */
extern const Backend qn_cuda_backend;
bool qn_cuda_check(Card *card, cudaError_t result, const char *what);
Card *qn_cuda_enter(Device *device);
QuernStatus qn_cuda_leave(Card *card, QuernStatus status, QuernError *err); /* or the failure */
void qn_cuda_finish(Card *card); /* waits, even after a failure */
void qn_cuda_launch(Card *card, const CudaKernel *kernel, Push push, const void *job,
                    size_t n_blocks, size_t shared_bytes);

/* memory.c. The first two expect the card to be entered, and the rest are the back end's. */
QuernStatus qn_cuda_allocate(Card *card, uint8_t **memory, size_t size, QuernError *err);
void qn_cuda_release(Card *card, uint8_t *memory);
QuernStatus qn_cuda_buffer_new(Device *device, DeviceBuffer **out, size_t size, size_t unit,
                               QuernError *err);
void qn_cuda_buffer_free(Device *device, DeviceBuffer *buffer);
void qn_cuda_write(DeviceBuffer *buffer, size_t offset, const void *data, size_t size);
void qn_cuda_copy(DeviceBuffer *buffer, size_t to, size_t from, size_t size);
QuernStatus qn_cuda_read(DeviceBuffer *buffer, size_t offset, void *data, size_t size,
                         QuernError *err);
QuernStatus qn_cuda_weight_new(Device *device, DeviceWeight **out, const Weight *weight,
                               const WeightData *data, QuernError *err);
void qn_cuda_weight_free(Device *device, DeviceWeight *weight);

/* program.c */
QuernStatus qn_cuda_program_new(Device *device, Program **out, const Bindings *bindings,
                                QuernError *err);
void qn_cuda_program_free(Program *program);
void qn_cuda_run(Program *program, int first_op, int end_op);

typedef struct CardRecorder {
    Recorder base;
    Card *card;
} CardRecorder;

static inline Card *card_of(const Recorder *r) {
    return ((const CardRecorder *)r)->card;
}

/* products.c */
void qn_cuda_product(Recorder *r);

/* limits.c */
QuernStatus qn_cuda_measure(Device *device, Pool *pool, DeviceLimits *limits, QuernError *err);
