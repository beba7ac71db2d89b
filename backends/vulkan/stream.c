/* The one queue, fed from a ring of slots. The host fills a slot's staging memory, from the disk
 * when it loads, while the device works on those before it; a timeline semaphore says when one is
 * free. A step's upload, its run and the reading of its logits share a slot, and so a submission.
 * Submissions that run kernels are timed, which tells how much the later ones may hold. */
#include <math.h>
#include <string.h>

#include "gpu.h"

/* Fewer workgroups would leave most of a device idle, and take no less time. */
enum { MIN_GROUPS = 32 };

QuernStatus qn_vk_commands_new(Gpu *gpu, VkCommandBuffer *out, int n, QuernError *err) {
    const VkCommandBufferAllocateInfo info = {VK_TYPE(COMMAND_BUFFER_ALLOCATE_INFO),
                                              .commandPool = gpu->commands,
                                              .commandBufferCount = n};
    return CHECK(gpu, qn_vk.AllocateCommandBuffers(gpu->device, &info, out), "making commands",
                 err);
}

QuernStatus qn_vk_stream_open(Gpu *gpu, QuernError *err) {
    const VkCommandPoolCreateInfo pool = {VK_TYPE(COMMAND_POOL_CREATE_INFO),
                                          .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                          .queueFamilyIndex = gpu->card->queue_family};
    const VkSemaphoreTypeCreateInfo type = {VK_TYPE(SEMAPHORE_TYPE_CREATE_INFO),
                                            .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    const VkSemaphoreCreateInfo semaphore = {VK_TYPE(SEMAPHORE_CREATE_INFO), .pNext = &type};
    const VkQueryPoolCreateInfo queries = {VK_TYPE(QUERY_POOL_CREATE_INFO),
                                           .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                           .queryCount = 2 * N_SLOTS};
    qn_vk_pace_init(&gpu->pace);
    TRY(CHECK(gpu, qn_vk.CreateQueryPool(gpu->device, &queries, NULL, &gpu->timestamps),
              "opening it", err));
    TRY(CHECK(gpu, qn_vk.CreateCommandPool(gpu->device, &pool, NULL, &gpu->commands), "opening it",
              err));
    TRY(CHECK(gpu, qn_vk.CreateSemaphore(gpu->device, &semaphore, NULL, &gpu->timeline),
              "opening it", err));
    for (Slot *slot = gpu->slots; slot < gpu->slots + N_SLOTS; slot++) {
        TRY(qn_vk_block_new(gpu, &slot->staging, gpu->limits.staging, true, err));
        TRY(qn_vk_commands_new(gpu, slot->transfers, COUNT(slot->transfers), err));
    }
    return QUERN_OK;
}

void qn_vk_stream_close(Gpu *gpu) {
    qn_vk.DeviceWaitIdle(gpu->device);
    qn_vk.DestroyCommandPool(gpu->device, gpu->commands, NULL);
    qn_vk.DestroyQueryPool(gpu->device, gpu->timestamps, NULL);
    qn_vk.DestroySemaphore(gpu->device, gpu->timeline, NULL);
    for (int i = 0; i < N_SLOTS; i++) qn_vk_block_release(gpu, gpu->slots[i].staging);
}

static Slot *current(Gpu *gpu) {
    return &gpu->slots[gpu->n_submitted % N_SLOTS];
}

/* Where the next transfer is recorded; NULL after a failure. */
static VkCommandBuffer transfers(Gpu *gpu) {
    const VkCommandBufferBeginInfo once = {VK_TYPE(COMMAND_BUFFER_BEGIN_INFO),
                                           .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    Slot *slot = current(gpu);
    const int index = slot->run != VK_NULL_HANDLE;
    if (index == slot->n_transfers &&
        ATTEMPT(gpu, qn_vk.BeginCommandBuffer(slot->transfers[index], &once), "recording"))
        slot->n_transfers++;
    return gpu->failure.status ? VK_NULL_HANDLE : slot->transfers[index];
}

static uint32_t first_query(const Gpu *gpu, const Slot *slot) {
    return 2 * (uint32_t)(slot - gpu->slots);
}

/* Notes when all earlier commands are done. A queue with no clock keeps the cautious pace. */
static void write_timestamp(Gpu *gpu, bool at_end) {
    const uint32_t query = first_query(gpu, current(gpu)) + at_end;
    VkCommandBuffer commands = gpu->card->timestamp_bits ? transfers(gpu) : VK_NULL_HANDLE;
    if (!commands) return;
    qn_vk.CmdResetQueryPool(commands, gpu->timestamps, query, 1);
    qn_vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, gpu->timestamps, query);
}

/* Returns 0 if it cannot tell. */
static double seconds_taken(const Gpu *gpu, const Slot *slot) {
    const uint32_t bits = gpu->card->timestamp_bits;
    uint64_t times[2];
    if (!bits || gpu->failure.status ||
        qn_vk.GetQueryPoolResults(gpu->device, gpu->timestamps, first_query(gpu, slot), 2,
                                  sizeof(times), times, sizeof(*times), VK_QUERY_RESULT_64_BIT))
        return 0;
    const uint64_t ticks = (times[1] - times[0]) & (UINT64_MAX >> (64 - bits));
    return 1e-9 * gpu->card->properties.limits.timestampPeriod * (double)ticks;
}

static void await(Gpu *gpu, uint64_t ticket) {
    const VkSemaphoreWaitInfo info = {VK_TYPE(SEMAPHORE_WAIT_INFO), .semaphoreCount = 1,
                                      .pSemaphores = &gpu->timeline, .pValues = &ticket};
    (void)ATTEMPT(gpu, qn_vk.WaitSemaphores(gpu->device, &info, UINT64_MAX), "running");
    for (Slot *slot = gpu->slots; slot < gpu->slots + N_SLOTS; slot++) {
        if (!slot->is_timed || slot->ticket > ticket) continue;
        qn_vk_learn(&gpu->pace, &slot->work, seconds_taken(gpu, slot));
        slot->is_timed = false;
    }
}

static void submit(Gpu *gpu) {
    Slot *slot = current(gpu);
    VkCommandBuffer order[3];
    uint32_t n = 0;
    if (slot->has_work) write_timestamp(gpu, true);
    for (int i = 0; i < slot->n_transfers; i++) {
        (void)ATTEMPT(gpu, qn_vk.EndCommandBuffer(slot->transfers[i]), "recording");
        order[n++] = slot->transfers[i];
        if (!i && slot->run) order[n++] = slot->run;
    }
    if (!n) return;
    slot->ticket = ++gpu->n_submitted;
    slot->is_timed = slot->has_work;
    const VkTimelineSemaphoreSubmitInfo values = {VK_TYPE(TIMELINE_SEMAPHORE_SUBMIT_INFO),
                                                  .signalSemaphoreValueCount = 1,
                                                  .pSignalSemaphoreValues = &slot->ticket};
    const VkSubmitInfo info = {VK_TYPE(SUBMIT_INFO),      .pNext = &values,
                               .commandBufferCount = n,   .pCommandBuffers = order,
                               .signalSemaphoreCount = 1, .pSignalSemaphores = &gpu->timeline};
    (void)ATTEMPT(gpu, qn_vk.QueueSubmit(gpu->queue, 1, &info, VK_NULL_HANDLE), "submitting work");

    slot = current(gpu);
    await(gpu, slot->ticket);
    slot->n_transfers = 0;
    slot->has_work = false;
    slot->work = (ShaderWork){0};
    slot->run = VK_NULL_HANDLE;
    slot->staging->used = 0;
}

void qn_vk_barrier(VkCommandBuffer commands) {
    const VkPipelineStageFlags stages =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    const VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    const VkMemoryBarrier barrier = {VK_TYPE(MEMORY_BARRIER), .srcAccessMask = writes,
                                     .dstAccessMask = writes | VK_ACCESS_SHADER_READ_BIT |
                                                      VK_ACCESS_TRANSFER_READ_BIT};
    qn_vk.CmdPipelineBarrier(commands, stages, stages, 0, 1, &barrier, 0, NULL, 0, NULL);
}

static void copy(Gpu *gpu, Piece to, Piece from, size_t size) {
    VkCommandBuffer commands = transfers(gpu);
    if (!commands) return;
    qn_vk.CmdCopyBuffer(commands, from.block->buffer, to.block->buffer, 1,
                        &(VkBufferCopy){from.offset, to.offset, size});
    qn_vk_barrier(commands);
    if (!to.block->mapped) return;
    const VkMemoryBarrier to_host = {VK_TYPE(MEMORY_BARRIER),
                                     .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                     .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
    qn_vk.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT,
                             0, 1, &to_host, 0, NULL, 0, NULL);
}

static Piece take_staging(Gpu *gpu, size_t size) {
    if (gpu->limits.staging - current(gpu)->staging->used < size) submit(gpu);
    Block *staging = current(gpu)->staging;
    const Piece piece = {staging, staging->used};
    staging->used += ROUND_UP(size, 64);
    return piece;
}

uint8_t *qn_vk_stage(Gpu *gpu, Piece to, size_t size) {
    if (gpu->failure.status) return NULL;
    const Piece from = take_staging(gpu, size);
    copy(gpu, to, from, size);
    return gpu->failure.status ? NULL : from.block->mapped + from.offset;
}

void qn_vk_write_piece(Gpu *gpu, Piece to, const void *data, size_t size) {
    for (size_t done = 0, n; done < size; done += n) {
        n = MIN(size - done, gpu->limits.staging);
        uint8_t *staged = qn_vk_stage(gpu, (Piece){to.block, to.offset + done}, n);
        if (staged) memcpy(staged, (const uint8_t *)data + done, n);
    }
}

void qn_vk_write(Region *r, size_t offset, const void *data, size_t size) {
    if (r->base.copy) memcpy(r->base.copy + offset, data, size);
    for (size_t done = 0, left; done < size; done += left) {
        const Piece to = qn_vk_locate(r, offset + done, &left);
        qn_vk_write_piece(r->gpu, to, (const uint8_t *)data + done, MIN(left, size - done));
    }
}

void qn_vk_clear(Gpu *gpu, Piece piece, size_t size) {
    VkCommandBuffer commands = transfers(gpu);
    if (!commands) return;
    qn_vk.CmdFillBuffer(commands, piece.block->buffer, piece.offset, size, 0);
    qn_vk_barrier(commands);
}

void qn_vk_copy(Region *r, size_t to, size_t from, size_t size) {
    copy(r->gpu, qn_vk_locate(r, to, NULL), qn_vk_locate(r, from, NULL), size);
}

QuernStatus qn_vk_read(Region *r, size_t offset, void *data, size_t size, QuernError *err) {
    Gpu *gpu = r->gpu;
    for (size_t done = 0, n; done < size && !gpu->failure.status; done += n) {
        const Piece from = qn_vk_locate(r, offset + done, &n);
        n = MIN(MIN(n, size - done), gpu->limits.staging / 2); /* leaves room for the step */
        const Piece to = take_staging(gpu, n);
        copy(gpu, to, from, n);
        qn_vk_finish(gpu);
        memcpy((uint8_t *)data + done, to.block->mapped + to.offset, n);
    }
    return gpu_status(gpu, err);
}

double qn_vk_submissions(const Gpu *gpu, const ShaderWork *work) {
    double total = 0;
    for (int id = 0; id < N_SHADERS; id++) total += work->of[id];
    return fmax(qn_vk_predict(&gpu->pace, work) / TARGET_SECONDS, total / (double)gpu->limits.work);
}

/* Counts work that is about to be queued, in a new submission if the current one lacks room. */
static void add_work(Gpu *gpu, const ShaderWork *work) {
    const Slot *before = current(gpu);
    if (before->has_work &&
        qn_vk_submissions(gpu, &before->work) + qn_vk_submissions(gpu, work) > 1)
        submit(gpu);
    Slot *slot = current(gpu);
    if (!slot->has_work) write_timestamp(gpu, false);
    slot->has_work = true;
    for (int id = 0; id < N_SHADERS; id++) {
        slot->work.of[id] += work->of[id];
        slot->work.certain[id] += work->certain[id];
    }
}

void qn_vk_queue(Gpu *gpu, VkCommandBuffer run, const ShaderWork *work) {
    if (current(gpu)->run) submit(gpu);
    add_work(gpu, work);
    if (transfers(gpu)) current(gpu)->run = run;
}

/* Workgroups do not depend on each other, so where the grid is cut changes no result. */
void qn_vk_queue_kernel(Gpu *gpu, Kernel kernel, Push push, Grid grid) {
    for (size_t done = 0, n; done < grid.n_groups; done += n) {
        ShaderWork one = {0}, part = {0};
        qn_vk_count_groups(&one, kernel.id, grid, done, 1);
        const double each = qn_vk_submissions(gpu, &one);
        const double fitting = each ? 1 / each : INFINITY;
        n = (size_t)fmin(fmax(fitting, MIN_GROUPS), (double)(grid.n_groups - done));
        qn_vk_count_groups(&part, kernel.id, grid, done, n);
        add_work(gpu, &part);

        VkCommandBuffer commands = transfers(gpu);
        if (!commands) return;
        push.first_group = (uint32_t)done;
        qn_vk_dispatch(gpu, commands, kernel, push, n);
    }
}

void qn_vk_queue_barrier(Gpu *gpu) {
    VkCommandBuffer commands = transfers(gpu);
    if (commands) qn_vk_barrier(commands);
}

uint64_t qn_vk_ticket(const Gpu *gpu) {
    return gpu->n_submitted + 1;
}

void qn_vk_wait(Gpu *gpu, uint64_t ticket) {
    if (ticket > gpu->n_submitted) submit(gpu);
    await(gpu, MIN(ticket, gpu->n_submitted));
}

/* After a failure the timeline may never get there, but memory must still be safe to free. */
void qn_vk_finish(Gpu *gpu) {
    qn_vk_wait(gpu, qn_vk_ticket(gpu));
    if (gpu->failure.status) qn_vk.DeviceWaitIdle(gpu->device);
}
