/* Opens and closes cards. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/backends.h"
#include "backends/gpu/uuid.h"
#include "gpu.h"

enum { VENDOR_NVIDIA = 0x10de };

extern const Backend qn_vulkan_backend;

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static Gpu *gpus[MAX_CARDS];

static size_t held_on(int index) {
    size_t held = 0;
    pthread_mutex_lock(&opening);
    if (gpus[index]) {
        pthread_mutex_lock(&gpus[index]->lock);
        held = gpus[index]->held;
        pthread_mutex_unlock(&gpus[index]->lock);
    }
    pthread_mutex_unlock(&opening);
    return held;
}

/* The limits are those that choose among the shaders' paths. */
static void identify(DeviceInfo *info, const Card *card, const Limits *limits) {
    const VkPhysicalDeviceProperties *p = &card->properties;
    char uuid[UUID_TEXT_SIZE], driver[UUID_TEXT_SIZE], compiler[UUID_TEXT_SIZE];
    format_uuid(uuid, card->uuid);
    format_uuid(driver, card->driver_uuid);
    format_uuid(compiler, p->pipelineCacheUUID);
    snprintf(info->identity, sizeof(info->identity),
             "card %x:%x %s, driver %x %s %s, team=%u,shared=%u,dot=%u,coop=%u", p->vendorID,
             p->deviceID, uuid, p->driverVersion, driver, compiler, (unsigned)limits->team,
             (unsigned)limits->shared, (unsigned)limits->dot, (unsigned)limits->coop);
}

bool qn_vk_describe(int index, DeviceInfo *info) {
    const Card *card = qn_vk_card(index);
    if (!card) return false;
    *info = (DeviceInfo){
        .backend = "Vulkan",
        .free_memory = qn_vk_free_memory(card, held_on(index)),
        .is_gpu = card->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU,
        .is_discrete = card->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
        .is_nvidia = card->properties.vendorID == VENDOR_NVIDIA,
    };
    snprintf(info->name, sizeof(info->name), "%s", card->name);
    snprintf(info->description, sizeof(info->description), "%.127s", card->properties.deviceName);

    static const char *const paths[2][2] = {{NULL, "coop"}, {"dot", "dot+coop"}};
    Limits limits;
    if (qn_vk_limits(card, &limits, NULL)) return true; /* opening it reports a bad variable */
    info->isa = paths[limits.dot][limits.coop];
    identify(info, card, &limits);
    return true;
}

static QuernStatus create_device(Gpu *gpu, QuernError *err) {
    const Card *card = gpu->card;
    const char *extensions[2];
    uint32_t n_extensions = 0;
    VkPhysicalDeviceVulkan13Features v13 = {
        VK_TYPE(PHYSICAL_DEVICE_VULKAN_1_3_FEATURES), .subgroupSizeControl = true,
        .computeFullSubgroups = true, .shaderIntegerDotProduct = gpu->limits.dot,
        .maintenance4 = true};
    VkPhysicalDeviceVulkan12Features v12 = {VK_TYPE(PHYSICAL_DEVICE_VULKAN_1_2_FEATURES),
                                            .pNext = &v13,
                                            .timelineSemaphore = true,
                                            .bufferDeviceAddress = true,
                                            .shaderFloat16 = gpu->limits.coop,
                                            .vulkanMemoryModel = gpu->limits.coop,
                                            .vulkanMemoryModelDeviceScope = gpu->limits.coop};
#if QN_VULKAN_COOP
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR coop = {
        VK_TYPE(PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR), .cooperativeMatrix = true};
    if (gpu->limits.coop) {
        v13.pNext = &coop;
        extensions[n_extensions++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    }
#endif
    if (card->is_portable) extensions[n_extensions++] = "VK_KHR_portability_subset";

    const VkDeviceQueueCreateInfo queue = {VK_TYPE(DEVICE_QUEUE_CREATE_INFO),
                                           .queueFamilyIndex = card->queue_family, .queueCount = 1,
                                           .pQueuePriorities = &(float){1}};
    const VkDeviceCreateInfo info = {VK_TYPE(DEVICE_CREATE_INFO),
                                     .pNext = &v12,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = n_extensions,
                                     .ppEnabledExtensionNames = extensions,
                                     .pEnabledFeatures =
                                         &(VkPhysicalDeviceFeatures){.shaderInt64 = true}};
    VkDevice device;
    TRY(CHECK(gpu, qn_vk.CreateDevice(card->physical, &info, NULL, &device), "opening it", err));
    gpu->device = device;
    qn_vk.GetDeviceQueue(device, card->queue_family, 0, &gpu->queue);
    return QUERN_OK;
}

static void destroy(Gpu *gpu) {
    if (gpu->device) {
        qn_vk_stream_close(gpu);
        qn_vk_pipelines_close(gpu);
        qn_vk_block_release(gpu, gpu->arena);
        qn_vk.DestroyDevice(gpu->device, NULL);
    }
    free(gpu);
}

static QuernStatus create(Gpu **out, const Card *card, QuernError *err) {
    Gpu *gpu = malloc(sizeof(*gpu));
    if (!gpu) return FAIL_MEMORY(err);
    *gpu = (Gpu){.base = {&qn_vulkan_backend}, .card = card, .lock = PTHREAD_MUTEX_INITIALIZER};
    QuernStatus status = qn_vk_limits(card, &gpu->limits, err);
    if (!status) status = create_device(gpu, err);
    if (!status) status = qn_vk_stream_open(gpu, err);
    if (!status) status = qn_vk_pipelines_open(gpu, err);
    if (status)
        destroy(gpu);
    else
        *out = gpu;
    return status;
}

QuernStatus qn_vk_open(Device **out, int index, const QuernModelParams *params, size_t weight_bytes,
                       QuernError *err) {
    (void)params, (void)weight_bytes;
    pthread_mutex_lock(&opening);
    const QuernStatus status =
        gpus[index] ? QUERN_OK : create(&gpus[index], qn_vk_card(index), err);
    if (!status) {
        gpus[index]->users++;
        *out = &gpus[index]->base;
    }
    pthread_mutex_unlock(&opening);
    return status;
}

void qn_vk_close(Device *device) {
    Gpu *gpu = (Gpu *)device;
    pthread_mutex_lock(&opening);
    if (!--gpu->users) {
        gpus[gpu->card - qn_vk_card(0)] = NULL;
        destroy(gpu);
    }
    pthread_mutex_unlock(&opening);
}
