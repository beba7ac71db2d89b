/* An open Vulkan device. Every model on a card shares it, so the back end's functions take its
 * lock; those declared here expect to have it. */
#pragma once

#include <pthread.h>

#include "card.h"
#include "pace.h"

/* One allocation, with one buffer over all of it. */
typedef struct Block {
    VkDeviceMemory memory;
    VkBuffer buffer;
    uint64_t address;
    uint8_t *mapped; /* for staging */
    size_t size, used;
    int holders;
} Block;

typedef struct Piece {
    Block *block;
    size_t offset;
} Piece;

/* Memory in pieces that each hold whole units. This is what a DeviceBuffer is, and a weight has
 * one. */
typedef struct Region {
    GpuBuffer base;
    struct Gpu *gpu;
    size_t piece_bytes;
    Piece table;
    int n_pieces;
    Piece pieces[];
} Region;

/* A submission: transfers, perhaps a recorded run, and more transfers. */
typedef struct Slot {
    Block *staging;
    VkCommandBuffer transfers[2], run;
    int n_transfers; /* begun so far */
    uint64_t ticket; /* the timeline's value when it is done */
    ShaderWork work; /* since its first timestamp */
    bool has_work;
    bool is_timed; /* it was submitted with work, and its time is still to be read */
} Slot;

enum { N_SLOTS = 4 };

typedef struct Pipeline {
    Kernel kernel;
    VkPipeline handle;
    struct Pipeline *next;
} Pipeline;

typedef struct Gpu {
    Device base;
    const Card *card;
    Limits limits;
    int users;
    pthread_mutex_t lock;
    QuernError failure; /* the first; nothing is submitted after it */

    VkDevice device;
    VkQueue queue;
    VkCommandPool commands;
    VkSemaphore timeline;
    VkQueryPool timestamps; /* two for each slot */
    Pace pace;
    Slot slots[N_SLOTS];
    uint64_t n_submitted; /* so the slot being filled gets the ticket after this */

    Block *arena; /* that small pieces come from */
    size_t held;
    uint64_t n_freed_weights;

    VkPipelineLayout layout;
    VkPipelineCache cache;
    Pipeline *pipelines;
    size_t cached_bytes; /* as read from the disk */
} Gpu;

#define CHECK(gpu, call, what, err) qn_vk_check(call, (gpu)->card->name, what, err)

/* For calls whose failure has to wait for the next read. It yields whether all is well. */
#define ATTEMPT(gpu, call, what)                                                                   \
    (!(gpu)->failure.status && !CHECK(gpu, call, what, &(gpu)->failure))

static inline QuernStatus gpu_status(const Gpu *gpu, QuernError *err) {
    if (gpu->failure.status && err) *err = gpu->failure;
    return gpu->failure.status;
}

/* device.c; these take no lock of a Gpu's. */
bool qn_vk_describe(int index, DeviceInfo *info);
QuernStatus qn_vk_open(Device **out, int index, const QuernModelParams *params, size_t weight_bytes,
                       QuernError *err);
void qn_vk_close(Device *device);

/* memory.c */
QuernStatus qn_vk_block_new(Gpu *gpu, Block **out, size_t size, bool for_staging, QuernError *err);
void qn_vk_block_release(Gpu *gpu, Block *block);
QuernStatus qn_vk_region_new(Gpu *gpu, Region **out, size_t size, size_t unit, QuernError *err);
void qn_vk_region_free(Region *region);

/* Where an offset lies, and how many bytes are left in that piece. */
Piece qn_vk_locate(const Region *region, size_t offset, size_t *left);

/* stream.c: everything takes effect in order, and is submitted as late as it can be. */
QuernStatus qn_vk_stream_open(Gpu *gpu, QuernError *err);
void qn_vk_stream_close(Gpu *gpu);
QuernStatus qn_vk_commands_new(Gpu *gpu, VkCommandBuffer *out, int n, QuernError *err);

/* Queues a copy to `to`, and returns the bytes for it, which must be filled before the next call.
 * At most limits.staging; NULL after a failure. */
uint8_t *qn_vk_stage(Gpu *gpu, Piece to, size_t size);
void qn_vk_write_piece(Gpu *gpu, Piece to, const void *data, size_t size);
void qn_vk_write(Region *region, size_t offset, const void *data, size_t size);
void qn_vk_clear(Gpu *gpu, Piece piece, size_t size);
void qn_vk_copy(Region *region, size_t to, size_t from, size_t size); /* within units */
QuernStatus qn_vk_read(Region *region, size_t offset, void *data, size_t size, QuernError *err);

/* How many submissions this much work would fill. */
double qn_vk_submissions(const Gpu *gpu, const ShaderWork *work);

/* Queues a command buffer. */
void qn_vk_queue(Gpu *gpu, VkCommandBuffer run, const ShaderWork *work);

/* Queues one kernel, in as many submissions as its work needs, or a barrier between kernels. */
void qn_vk_queue_kernel(Gpu *gpu, Kernel kernel, Push push, Grid grid);
void qn_vk_queue_barrier(Gpu *gpu);

/* What to wait for, to know that everything queued so far is done. */
uint64_t qn_vk_ticket(const Gpu *gpu);
void qn_vk_wait(Gpu *gpu, uint64_t ticket);
void qn_vk_finish(Gpu *gpu);

/* Makes what came before visible to what comes after. */
void qn_vk_barrier(VkCommandBuffer commands);

/* pipeline.c */
QuernStatus qn_vk_pipelines_open(Gpu *gpu, QuernError *err);
void qn_vk_pipelines_close(Gpu *gpu);

/* Records a kernel over any number of workgroups, from push.first_group on. */
void qn_vk_dispatch(Gpu *gpu, VkCommandBuffer commands, Kernel kernel, Push push, size_t n_groups);

/* weight.c */
QuernStatus qn_vk_weight_new(Gpu *gpu, GpuWeight *out, const Weight *weight, const WeightData *data,
                             QuernError *err);

/* limits.c */
QuernStatus qn_vk_measure(Gpu *gpu, DeviceLimits *limits, QuernError *err);
