/* Device memory. Drivers allow only a few thousand allocations, so small pieces share them. */
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"

enum { ARENA_BYTES = 32 << 20, MAX_SHARED_PIECE = ARENA_BYTES / 8, ALIGNMENT = 256 };

/* Drivers list the best types first. Staging is read back too, which is slow unless it is cached.
 */
static int memory_type(const Gpu *gpu, uint32_t allowed, bool for_staging) {
    const VkMemoryPropertyFlags host =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    const VkMemoryPropertyFlags wishes[2][2] = {{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0},
                                                {host | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, host}};
    for (int wish = 0; wish < 2; wish++)
        for (uint32_t i = 0; i < gpu->card->memory.memoryTypeCount; i++) {
            const VkMemoryType type = gpu->card->memory.memoryTypes[i];
            const VkMemoryPropertyFlags flags = wishes[for_staging][wish];
            if (allowed >> i & 1 && (type.propertyFlags & flags) == flags &&
                (for_staging || wish || type.heapIndex == gpu->card->heap))
                return (int)i;
        }
    return 0;
}

static VkResult allocate(Gpu *gpu, Block *b, bool for_staging) {
    const VkBufferUsageFlags by_address =
        VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    const VkBufferCreateInfo buffer = {VK_TYPE(BUFFER_CREATE_INFO), .size = b->size,
                                       .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                                VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                                (for_staging ? 0 : by_address)};
    if (!for_staging &&
        (b->size > gpu->limits.allocation || gpu->held + b->size > gpu->limits.memory))
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkResult result = qn_vk.CreateBuffer(gpu->device, &buffer, NULL, &b->buffer);
    if (result) return result;

    VkMemoryRequirements needs;
    qn_vk.GetBufferMemoryRequirements(gpu->device, b->buffer, &needs);
    const VkMemoryAllocateFlagsInfo flags = {VK_TYPE(MEMORY_ALLOCATE_FLAGS_INFO),
                                             .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo memory = {
        VK_TYPE(MEMORY_ALLOCATE_INFO), .pNext = for_staging ? NULL : &flags,
        .allocationSize = needs.size,
        .memoryTypeIndex = memory_type(gpu, needs.memoryTypeBits, for_staging)};
    result = qn_vk.AllocateMemory(gpu->device, &memory, NULL, &b->memory);
    if (!result) result = qn_vk.BindBufferMemory(gpu->device, b->buffer, b->memory, 0);
    if (result) return result;
    if (for_staging)
        return qn_vk.MapMemory(gpu->device, b->memory, 0, b->size, 0, (void **)&b->mapped);
    b->address = qn_vk.GetBufferDeviceAddress(
        gpu->device,
        &(VkBufferDeviceAddressInfo){VK_TYPE(BUFFER_DEVICE_ADDRESS_INFO), .buffer = b->buffer});
    gpu->held += b->size;
    return VK_SUCCESS;
}

QuernStatus qn_vk_block_new(Gpu *gpu, Block **out, size_t size, bool for_staging, QuernError *err) {
    Block *block = malloc(sizeof(*block));
    if (!block) return FAIL_MEMORY(err);
    *block = (Block){.size = size, .holders = 1};
    char what[48];
    snprintf(what, sizeof(what), "allocating %zu bytes", size);
    const QuernStatus status = CHECK(gpu, allocate(gpu, block, for_staging), what, err);
    if (status)
        qn_vk_block_release(gpu, block);
    else
        *out = block;
    return status;
}

void qn_vk_block_release(Gpu *gpu, Block *block) {
    if (!block || --block->holders) return;
    if (block->address) gpu->held -= block->size;
    qn_vk.DestroyBuffer(gpu->device, block->buffer, NULL);
    qn_vk.FreeMemory(gpu->device, block->memory, NULL);
    free(block);
}

static QuernStatus piece_new(Gpu *gpu, Piece *piece, size_t size, QuernError *err) {
    const size_t arena_bytes =
        MIN(MIN(ARENA_BYTES, gpu->limits.allocation), gpu->limits.memory / 64);
    size = ROUND_UP(MAX(size, 1), ALIGNMENT);
    if (size > MIN(MAX_SHARED_PIECE, arena_bytes / 8))
        return qn_vk_block_new(gpu, &piece->block, size, false, err);
    if (!gpu->arena || gpu->arena->size - gpu->arena->used < size) {
        Block *fresh;
        TRY(qn_vk_block_new(gpu, &fresh, arena_bytes, false, err));
        qn_vk_block_release(gpu, gpu->arena);
        gpu->arena = fresh;
    }
    *piece = (Piece){gpu->arena, gpu->arena->used};
    gpu->arena->used += size;
    gpu->arena->holders++;
    return QUERN_OK;
}

static uint64_t address_of(Piece piece) {
    return piece.block->address + piece.offset;
}

static QuernStatus fill_region(Region *r, size_t size, QuernError *err) {
    if (r->n_pieces > 1) TRY(piece_new(r->gpu, &r->table, r->n_pieces * sizeof(uint64_t), err));
    for (int i = 0; i < r->n_pieces; i++) {
        TRY(piece_new(r->gpu, &r->pieces[i], MIN(r->piece_bytes, size - i * r->piece_bytes), err));
        const uint64_t address = address_of(r->pieces[i]);
        const Piece entry = {r->table.block, r->table.offset + i * sizeof(address)};
        if (r->table.block) qn_vk_write_piece(r->gpu, entry, &address, sizeof(address));
        if (!i) r->base.spread.first = address;
    }
    if (r->table.block) r->base.spread.table = address_of(r->table);
    return QUERN_OK;
}

QuernStatus qn_vk_region_new(Gpu *gpu, Region **out, size_t size, size_t unit, QuernError *err) {
    const size_t per_piece = MAX(gpu->limits.range / ALIGNMENT * ALIGNMENT / unit, 1);
    const size_t n_pieces = DIV_UP(size, per_piece * unit);
    if (n_pieces > INT32_MAX || (size > unit && unit > UINT32_MAX))
        return CHECK(gpu, VK_ERROR_OUT_OF_DEVICE_MEMORY, "dividing a buffer", err);
    Region *r = calloc(1, sizeof(*r) + n_pieces * sizeof(Piece));
    if (!r) return FAIL_MEMORY(err);
    r->gpu = gpu;
    r->piece_bytes = per_piece * unit;
    r->base.spread = (Spread){.per_piece = (uint32_t)per_piece, .stride = (uint32_t)unit};
    r->n_pieces = (int)n_pieces;
    const QuernStatus status = fill_region(r, size, err);
    if (status)
        qn_vk_region_free(r);
    else
        *out = r;
    return status;
}

void qn_vk_region_free(Region *r) {
    if (!r) return;
    qn_vk_finish(r->gpu);
    for (int i = 0; i < r->n_pieces; i++) qn_vk_block_release(r->gpu, r->pieces[i].block);
    qn_vk_block_release(r->gpu, r->table.block);
    free(r->base.copy);
    free(r);
}

Piece qn_vk_locate(const Region *r, size_t offset, size_t *left) {
    const Piece piece = r->pieces[offset / r->piece_bytes];
    if (left) *left = r->piece_bytes - offset % r->piece_bytes;
    return (Piece){piece.block, piece.offset + offset % r->piece_bytes};
}
