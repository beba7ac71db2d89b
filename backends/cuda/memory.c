/* Buffers and weights, and transfers through the ring of pinned memory. */
#include <stdlib.h>
#include <string.h>

#include "card.h"

/* A lack of memory leaves the card usable, so it is not kept as its failure. */
QuernStatus qn_cuda_allocate(Card *card, uint8_t **memory, size_t size, QuernError *err) {
    const cudaError_t result = cudaMalloc((void **)memory, MAX(size, 1));
    if (result) *memory = NULL;
    if (result != cudaErrorMemoryAllocation)
        return qn_cuda_check(card, result, "allocating memory") ? QUERN_OK : card->failure.status;
    qn_error_set(err, QUERN_ERR_MEMORY, "%s: allocating %zu MiB: out of device memory", card->name,
                 DIV_UP(size, 1 << 20));
    qn_error_hint(err, "use fewer layers (-ngl), a shorter context (-c) or smaller passes (-ub)");
    return QUERN_ERR_MEMORY;
}

void qn_cuda_release(Card *card, uint8_t *memory) {
    if (!memory) return;
    qn_cuda_finish(card);
    qn_cuda_check(card, cudaFree(memory), "freeing memory");
}

QuernStatus qn_cuda_buffer_new(Device *device, DeviceBuffer **out, size_t size, size_t unit,
                               QuernError *err) {
    if (size > unit && unit > UINT32_MAX)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: units of %zu bytes are too large",
                    ((Card *)device)->name, unit);
    CardBuffer *b = calloc(1, sizeof(*b));
    if (!b) return FAIL_MEMORY(err);
    b->card = qn_cuda_enter(device);
    const QuernStatus status =
        qn_cuda_leave(b->card, qn_cuda_allocate(b->card, &b->memory, size, err), err);
    b->base.spread = (Spread){.first = (uintptr_t)b->memory, .stride = (uint32_t)unit};
    if (status)
        qn_cuda_buffer_free(device, (DeviceBuffer *)b);
    else
        *out = (DeviceBuffer *)b;
    return status;
}

void qn_cuda_buffer_free(Device *device, DeviceBuffer *buffer) {
    CardBuffer *b = (CardBuffer *)buffer;
    if (!b) return;
    qn_cuda_release(qn_cuda_enter(device), b->memory);
    qn_cuda_leave(b->card, QUERN_OK, NULL);
    free(b->base.copy);
    free(b);
}

static uint8_t *first_unused(const Card *card) {
    return card->pinned + (size_t)card->stage * STAGE_BYTES + card->used;
}

/* Starts the copy whose bytes the last stage() handed out. */
static void flush(Card *card) {
    if (!card->pending_size) return;
    (void)ATTEMPT(card,
                  cudaMemcpyAsync(card->pending_to, first_unused(card), card->pending_size,
                                  cudaMemcpyHostToDevice, card->stream),
                  "uploading");
    card->used += ROUND_UP(card->pending_size, 256);
    card->pending_size = 0;
}

/* Makes room for up to `size` bytes, in whole units, and returns their number. */
static size_t make_room(Card *card, size_t size, size_t unit) {
    size = MIN(size, STAGE_BYTES / unit * unit);
    if (card->used + size <= STAGE_BYTES) return size;
    (void)ATTEMPT(card, cudaEventRecord(card->emptied[card->stage], card->stream), "uploading");
    card->stage = (card->stage + 1) % N_STAGES;
    card->used = 0;
    (void)ATTEMPT(card, cudaEventSynchronize(card->emptied[card->stage]), "uploading");
    return size;
}

static uint8_t *stage(GpuBuffer *buffer, size_t offset, size_t *size, size_t unit) {
    const CardBuffer *b = (const CardBuffer *)buffer;
    Card *card = b->card;
    flush(card);
    *size = make_room(card, *size, unit);
    if (card->failure.status) return NULL;
    card->pending_to = b->memory + offset;
    card->pending_size = *size;
    return first_unused(card);
}

void qn_cuda_write(DeviceBuffer *buffer, size_t offset, const void *data, size_t size) {
    CardBuffer *b = (CardBuffer *)buffer;
    Card *card = qn_cuda_enter(&b->card->base);
    if (b->base.copy) memcpy(b->base.copy + offset, data, size);
    for (size_t done = 0, n; (n = size - done); done += n) {
        uint8_t *to = stage(&b->base, offset + done, &n, 1);
        if (!to) break;
        memcpy(to, (const uint8_t *)data + done, n);
    }
    flush(card);
    qn_cuda_leave(card, QUERN_OK, NULL);
}

void qn_cuda_copy(DeviceBuffer *buffer, size_t to, size_t from, size_t size) {
    const CardBuffer *b = (const CardBuffer *)buffer;
    Card *card = qn_cuda_enter(&b->card->base);
    (void)ATTEMPT(card,
                  cudaMemcpyAsync(b->memory + to, b->memory + from, size, cudaMemcpyDeviceToDevice,
                                  card->stream),
                  "copying");
    qn_cuda_leave(card, QUERN_OK, NULL);
}

QuernStatus qn_cuda_read(DeviceBuffer *buffer, size_t offset, void *data, size_t size,
                         QuernError *err) {
    const CardBuffer *b = (const CardBuffer *)buffer;
    Card *card = qn_cuda_enter(&b->card->base);
    for (size_t done = 0, n; done < size && !card->failure.status; done += n) {
        n = make_room(card, size - done, 1);
        (void)ATTEMPT(card,
                      cudaMemcpyAsync(first_unused(card), b->memory + offset + done, n,
                                      cudaMemcpyDeviceToHost, card->stream),
                      "reading");
        qn_cuda_finish(card);
        if (!card->failure.status) memcpy((uint8_t *)data + done, first_unused(card), n);
    }
    return qn_cuda_leave(card, QUERN_OK, err);
}

static QuernStatus fill(Card *card, GpuWeight *w, const Weight *weight, const WeightData *data,
                        QuernError *err) {
    const Uploader uploader = {card->name, STAGE_BYTES, stage};
    DeviceBuffer *buffer;
    size_t size, unit;
    TRY(qn_gpu_weight_size(&uploader, weight, &size, &unit, err));
    TRY(qn_cuda_buffer_new(&card->base, &buffer, size, unit, err));
    *w = (GpuWeight){(GpuBuffer *)buffer, weight->type};
    qn_cuda_enter(&card->base);
    const QuernStatus status = qn_gpu_upload(&uploader, w->buffer, weight, data, err);
    flush(card);
    return qn_cuda_leave(card, status, err);
}

QuernStatus qn_cuda_weight_new(Device *device, DeviceWeight **out, const Weight *weight,
                               const WeightData *data, QuernError *err) {
    GpuWeight *w = calloc(1, sizeof(*w));
    if (!w) return FAIL_MEMORY(err);
    const QuernStatus status = fill((Card *)device, w, weight, data, err);
    if (status) {
        qn_error_prefix(err, weight->name);
        qn_cuda_weight_free(device, (DeviceWeight *)w);
    } else {
        *out = (DeviceWeight *)w;
    }
    return status;
}

void qn_cuda_weight_free(Device *device, DeviceWeight *weight) {
    if (!weight) return;
    qn_cuda_buffer_free(device, (DeviceBuffer *)((GpuWeight *)weight)->buffer);
    qn_cuda_enter(device)->n_freed_weights++;
    qn_cuda_leave((Card *)device, QUERN_OK, NULL);
    free(weight);
}
