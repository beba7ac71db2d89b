/* Pipelines, made as they are first needed, and the driver's cache of them on the disk. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/output.h"
#include "gpu.h"

/* Drivers may crash on a damaged cache, so ours is the driver's bytes behind a checked header. One
 * that does not match is made anew. */
typedef struct CacheHeader {
    char magic[8];
    uint32_t version, crc;
} CacheHeader;

static CacheHeader header_for(const uint8_t *data, size_t size) {
    return (CacheHeader){"quernvk", 1, (uint32_t)crc32_z(0, data, size)};
}

/* The cache only saves time, so nothing about it is an error. */
static bool cache_path(const Gpu *gpu, char *path, bool make_folders) {
    const VkPhysicalDeviceProperties *p = &gpu->card->properties;
    char name[48];
    snprintf(name, sizeof(name), "vulkan-%x-%x-%08lx.bin", p->vendorID, p->deviceID,
             crc32(0, p->pipelineCacheUUID, VK_UUID_SIZE));
    return !qn_device_cache_path(path, name, make_folders, NULL);
}

QuernStatus qn_vk_pipelines_open(Gpu *gpu, QuernError *err) {
    const VkPushConstantRange push = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(Push)};
    const VkPipelineLayoutCreateInfo layout = {VK_TYPE(PIPELINE_LAYOUT_CREATE_INFO),
                                               .pushConstantRangeCount = 1,
                                               .pPushConstantRanges = &push};
    TRY(CHECK(gpu, qn_vk.CreatePipelineLayout(gpu->device, &layout, NULL, &gpu->layout),
              "opening it", err));

    VkPipelineCacheCreateInfo cache = {VK_TYPE(PIPELINE_CACHE_CREATE_INFO)};
    char path[PATH_MAX];
    MappedFile file = {0};
    if (cache_path(gpu, path, false) && !qn_file_map(&file, path, NULL) &&
        file.size > sizeof(CacheHeader)) {
        const size_t size = file.size - sizeof(CacheHeader);
        const CacheHeader header = header_for(file.data + sizeof(header), size);
        cache.pInitialData = file.data + sizeof(header);
        if (memcmp(&header, file.data, sizeof(header)) == 0) cache.initialDataSize = size;
    }
    gpu->cached_bytes = cache.initialDataSize;
    const VkResult result = qn_vk.CreatePipelineCache(gpu->device, &cache, NULL, &gpu->cache);
    qn_file_unmap(&file);
    return CHECK(gpu, result, "opening it", err);
}

static void save_cache(Gpu *gpu) {
    char path[PATH_MAX];
    size_t size = 0;
    if (qn_vk.GetPipelineCacheData(gpu->device, gpu->cache, &size, NULL) ||
        size == gpu->cached_bytes || !cache_path(gpu, path, true))
        return;
    uint8_t *data = malloc(size);
    OutputFile *file = NULL;
    if (data && !qn_vk.GetPipelineCacheData(gpu->device, gpu->cache, &size, data)) {
        const CacheHeader header = header_for(data, size);
        if (!qn_output_open(&file, path, NULL, 0, NULL) &&
            !qn_output_write(file, &header, sizeof(header), NULL) &&
            !qn_output_write(file, data, size, NULL))
            (void)qn_output_commit(file, NULL);
    }
    qn_output_close(file);
    free(data);
}

void qn_vk_pipelines_close(Gpu *gpu) {
    if (gpu->pipelines && !gpu->failure.status) save_cache(gpu);
    for (Pipeline *p = gpu->pipelines, *next; p; p = next) {
        next = p->next;
        qn_vk.DestroyPipeline(gpu->device, p->handle, NULL);
        free(p);
    }
    qn_vk.DestroyPipelineCache(gpu->device, gpu->cache, NULL);
    qn_vk.DestroyPipelineLayout(gpu->device, gpu->layout, NULL);
}

static VkResult compile(Gpu *gpu, Kernel k, VkPipeline *out) {
    const Card *card = gpu->card;
    const Shader shader = qn_vk_shaders[k.id];
    const VkShaderModuleCreateInfo code = {VK_TYPE(SHADER_MODULE_CREATE_INFO),
                                           .codeSize = shader.size, .pCode = shader.code};
    VkShaderModule module;
    VkResult result = qn_vk.CreateShaderModule(gpu->device, &code, NULL, &module);
    if (result) return result;

    /* In the order of their constant_id. */
    const uint32_t constants[] = {
        gpu->limits.team, k.type_a,          k.type_b,          k.size,           k.count,
        card->subgroup,   card->fragment[0], card->fragment[1], card->fragment[2]};
    VkSpecializationMapEntry entries[COUNT(constants)];
    for (uint32_t i = 0; i < COUNT(entries); i++)
        entries[i] = (VkSpecializationMapEntry){i, i * sizeof(uint32_t), sizeof(uint32_t)};
    const VkSpecializationInfo values = {COUNT(entries), entries, sizeof(constants), constants};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
        VK_TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO),
        .requiredSubgroupSize = card->subgroup};
    const VkComputePipelineCreateInfo info = {
        VK_TYPE(COMPUTE_PIPELINE_CREATE_INFO),
        .stage = {VK_TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO),
                  .pNext = card->pins_subgroup ? &size : NULL,
                  .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = "main",
                  .pSpecializationInfo = &values},
        .layout = gpu->layout};
    result = qn_vk.CreateComputePipelines(gpu->device, gpu->cache, 1, &info, NULL, out);
    qn_vk.DestroyShaderModule(gpu->device, module, NULL);
    return result;
}

static VkPipeline pipeline_for(Gpu *gpu, Kernel kernel) {
    for (const Pipeline *p = gpu->pipelines; p; p = p->next)
        if (memcmp(&p->kernel, &kernel, sizeof(kernel)) == 0) return p->handle;
    Pipeline *p = malloc(sizeof(*p));
    if (!ATTEMPT(gpu, p ? compile(gpu, kernel, &p->handle) : VK_ERROR_OUT_OF_HOST_MEMORY,
                 "compiling a shader") ||
        !p) {
        free(p);
        return VK_NULL_HANDLE;
    }
    p->kernel = kernel;
    p->next = gpu->pipelines;
    gpu->pipelines = p;
    return p->handle;
}

void qn_vk_dispatch(Gpu *gpu, VkCommandBuffer commands, Kernel kernel, Push push, size_t n_groups) {
    VkPipeline pipeline = pipeline_for(gpu, kernel);
    if (!pipeline) return;
    qn_vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    for (size_t done = 0; done < n_groups; done += gpu->limits.groups) {
        qn_vk.CmdPushConstants(commands, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(push),
                               &push);
        qn_vk.CmdDispatch(commands, (uint32_t)MIN(n_groups - done, gpu->limits.groups), 1, 1);
        push.first_group += (uint32_t)gpu->limits.groups;
    }
}
