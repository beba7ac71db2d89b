#include "card.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/backends.h"
#include "backends/gpu/args.h"

static Card cards[MAX_CARDS];
static int n_cards;

static bool has_extension(const Card *card, const char *name) {
    uint32_t n = 0;
    qn_vk.EnumerateDeviceExtensionProperties(card->physical, NULL, &n, NULL);
    VkExtensionProperties *all = calloc(n + 1, sizeof(*all));
    bool found = false;
    if (all) qn_vk.EnumerateDeviceExtensionProperties(card->physical, NULL, &n, all);
    for (uint32_t i = 0; all && i < n; i++) found |= strcmp(all[i].extensionName, name) == 0;
    free(all);
    return found;
}

/* A family without graphics leaves the desktop's queue alone. */
static bool find_queue(Card *card) {
    VkQueueFamilyProperties families[16];
    uint32_t n = COUNT(families);
    bool found = false;
    qn_vk.GetPhysicalDeviceQueueFamilyProperties(card->physical, &n, families);
    for (uint32_t i = 0; i < n; i++) {
        if (!(families[i].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
        card->queue_family = i;
        card->timestamp_bits = families[i].timestampValidBits;
        found = true;
        if (!(families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT)) break;
    }
    return found;
}

static void find_heap(Card *card) {
    VkPhysicalDeviceMemoryProperties2 memory = {VK_TYPE(PHYSICAL_DEVICE_MEMORY_PROPERTIES_2)};
    qn_vk.GetPhysicalDeviceMemoryProperties2(card->physical, &memory);
    card->memory = memory.memoryProperties;
    for (uint32_t i = 0; i < card->memory.memoryHeapCount; i++) {
        const VkMemoryHeap heap = card->memory.memoryHeaps[i];
        if (!(heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) || heap.size <= card->limits.memory)
            continue;
        card->heap = i;
        card->limits.memory = heap.size;
    }
}

#if QN_VULKAN_COOP
/* Whether coop.comp can share its tile out in such fragments. */
static bool fragments_fit(const VkCooperativeMatrixPropertiesKHR *p, uint32_t subgroup) {
    const uint32_t m = p->MSize, n = p->NSize, subgroups = COOP_THREADS / subgroup;
    if (p->scope != VK_SCOPE_SUBGROUP_KHR || p->AType != VK_COMPONENT_TYPE_FLOAT16_KHR ||
        p->BType != p->AType || p->CType != VK_COMPONENT_TYPE_FLOAT32_KHR ||
        p->ResultType != p->CType || (m != 8 && m != 16) || (n != 8 && n != 16) ||
        (p->KSize != 8 && p->KSize != 16))
        return false;
    const uint32_t column_groups = subgroups / (COOP_PAIRS / (2 * m));
    return column_groups && COOP_ITEMS / n % column_groups == 0 &&
           sizeof(float) * subgroups * 2 * m * n <= COOP_SHARED;
}

static bool find_fragments(Card *card) {
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR coop = {
        VK_TYPE(PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR)};
    VkPhysicalDeviceVulkan12Features v12 = {VK_TYPE(PHYSICAL_DEVICE_VULKAN_1_2_FEATURES),
                                            .pNext = &coop};
    VkPhysicalDeviceFeatures2 features = {VK_TYPE(PHYSICAL_DEVICE_FEATURES_2), .pNext = &v12};
    const VkPhysicalDeviceLimits *limits = &card->properties.limits;
    if (!card->subgroup || limits->maxComputeWorkGroupInvocations < COOP_THREADS ||
        limits->maxComputeWorkGroupSize[0] < COOP_THREADS ||
        !has_extension(card, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME))
        return false;
    qn_vk.GetPhysicalDeviceFeatures2(card->physical, &features);
    if (!coop.cooperativeMatrix || !v12.shaderFloat16 || !v12.vulkanMemoryModel) return false;

    VkCooperativeMatrixPropertiesKHR all[64];
    uint32_t n = COUNT(all), best = 0;
    for (uint32_t i = 0; i < n; i++)
        all[i] = (VkCooperativeMatrixPropertiesKHR){VK_TYPE(COOPERATIVE_MATRIX_PROPERTIES_KHR)};
    ((PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)qn_vk.GetInstanceProcAddr(
        qn_vk.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"))(card->physical, &n,
                                                                              all);
    for (const VkCooperativeMatrixPropertiesKHR *p = all; p < all + n; p++) {
        if (!fragments_fit(p, card->subgroup) || p->MSize * p->NSize * p->KSize <= best) continue;
        best = p->MSize * p->NSize * p->KSize;
        memcpy(card->fragment, (uint32_t[]){p->MSize, p->NSize, p->KSize}, sizeof(card->fragment));
    }
    return best;
}
#else
static bool find_fragments(Card *card) {
    (void)card;
    return false;
}
#endif

/* Vulkan 1.3 promises the other features that are enabled. */
static bool has_features(const Card *card) {
    VkPhysicalDeviceFeatures2 features = {VK_TYPE(PHYSICAL_DEVICE_FEATURES_2)};
    qn_vk.GetPhysicalDeviceFeatures2(card->physical, &features);
    return features.features.shaderInt64;
}

static bool read_limits(Card *card) {
    VkPhysicalDeviceVulkan13Properties v13 = {VK_TYPE(PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES)};
    VkPhysicalDeviceVulkan11Properties v11 = {VK_TYPE(PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES),
                                              .pNext = &v13};
    VkPhysicalDeviceProperties2 all = {VK_TYPE(PHYSICAL_DEVICE_PROPERTIES_2), .pNext = &v11};
    qn_vk.GetPhysicalDeviceProperties2(card->physical, &all);
    const VkPhysicalDeviceLimits *limits = &all.properties.limits;

    memcpy(card->uuid, v11.deviceUUID, VK_UUID_SIZE);
    memcpy(card->driver_uuid, v11.driverUUID, VK_UUID_SIZE);
    card->pins_subgroup = v13.minSubgroupSize != v13.maxSubgroupSize &&
                          v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT &&
                          v13.maxComputeWorkgroupSubgroups * v11.subgroupSize >= COOP_THREADS;
    if (card->pins_subgroup || v13.minSubgroupSize == v13.maxSubgroupSize)
        card->subgroup = v11.subgroupSize;
    card->has_fast_dot = v13.integerDotProduct4x8BitPackedSignedAccelerated;
    card->limits = (Limits){
        .team = MIN(card->subgroup ? card->subgroup : v13.minSubgroupSize, 32),
        .groups = limits->maxComputeWorkGroupCount[0],
        .shared = limits->maxComputeSharedMemorySize,
        .range = limits->maxStorageBufferRange,
        .allocation = MIN(v11.maxMemoryAllocationSize, v13.maxBufferSize),
        .staging = 16 << 20,
        .work = UINT64_MAX,
        .dot = QN_VULKAN_DOT,
        .coop = find_fragments(card),
    };
    return v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT &&
           v13.maxSubgroupSize <= THREADS;
}

static void add_card(VkPhysicalDevice physical, VkPhysicalDeviceType type) {
    Card card = {.physical = physical};
    VkPhysicalDeviceProperties2 all = {VK_TYPE(PHYSICAL_DEVICE_PROPERTIES_2)};
    qn_vk.GetPhysicalDeviceProperties2(physical, &all);
    card.properties = all.properties;
    if (card.properties.deviceType != type || card.properties.apiVersion < VK_API_VERSION_1_3 ||
        !has_features(&card) || !read_limits(&card) || !find_queue(&card))
        return;
    find_heap(&card);
    card.has_budget = has_extension(&card, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    card.is_portable = has_extension(&card, "VK_KHR_portability_subset");
    snprintf(card.name, sizeof(card.name), "vulkan%d", n_cards % MAX_CARDS);
    cards[n_cards++] = card;
}

static void find_cards(void) {
    static const VkPhysicalDeviceType order[] = {
        VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER,
        VK_PHYSICAL_DEVICE_TYPE_CPU};
    VkPhysicalDevice all[MAX_CARDS];
    uint32_t n = COUNT(all);
    if (!qn_vk_load() || qn_vk.EnumeratePhysicalDevices(qn_vk.instance, &n, all) < 0) return;
    for (size_t type = 0; type < COUNT(order); type++)
        for (uint32_t i = 0; i < n; i++) add_card(all[i], order[type]);
}

const Card *qn_vk_card(int index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_cards);
    return index < n_cards ? &cards[index] : NULL;
}

/* Takes "name=value" from the front of *text. */
static bool take_limit(Limits *limits, const char **text) {
#define LIMIT(name, least)                                                                         \
    { #name "=", offsetof(Limits, name), least }
    static const struct {
        const char *start;
        size_t offset;
        uint64_t least;
    } names[] = {LIMIT(team, 2),          LIMIT(groups, 1), LIMIT(shared, 16384),
                 LIMIT(range, 1),         LIMIT(memory, 0), LIMIT(allocation, 1 << 16),
                 LIMIT(staging, 1 << 12), LIMIT(work, 1),   LIMIT(dot, 0),
                 LIMIT(coop, 0)};
    for (size_t i = 0; i < COUNT(names); i++) {
        const size_t size = strlen(names[i].start);
        if (strncmp(*text, names[i].start, size) != 0) continue;
        uint64_t *limit = (uint64_t *)((char *)limits + names[i].offset);
        const size_t digits = strspn(*text + size, "0123456789");
        const uint64_t value = strtoull(*text + size, NULL, 10);
        *limit = limit == &limits->dot && *limit ? value : MIN(*limit, value);
        *text += size + digits;
        return digits && value >= names[i].least && (!**text || *(*text)++ == ',');
    }
    return false;
}

QuernStatus qn_vk_limits(const Card *card, Limits *limits, QuernError *err) {
    const char *const forced = getenv("QUERN_VULKAN");
    *limits = card->limits;
    for (const char *text = forced; text && *text;)
        if (!take_limit(limits, &text) || limits->team & (limits->team - 1))
            return FAIL(err, QUERN_ERR_ARGUMENT,
                        "QUERN_VULKAN=%.200s: not a list of limits, such as team=8,groups=100",
                        forced);
    limits->dot = limits->dot > !card->has_fast_dot;
    limits->coop = limits->coop && limits->shared >= COOP_SHARED;
    limits->range = MIN(limits->range, limits->allocation);
    limits->staging = MIN(limits->staging, limits->allocation) / 256 * 256;
    return QUERN_OK;
}

size_t qn_vk_free_memory(const Card *card, size_t held) {
    Limits limits;
    (void)qn_vk_limits(card, &limits, NULL); /* opening the device reports a bad variable */
    const size_t left = limits.memory - MIN(held, limits.memory);
    if (!card->has_budget) return left;
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        VK_TYPE(PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT)};
    VkPhysicalDeviceMemoryProperties2 memory = {VK_TYPE(PHYSICAL_DEVICE_MEMORY_PROPERTIES_2),
                                                .pNext = &budget};
    qn_vk.GetPhysicalDeviceMemoryProperties2(card->physical, &memory);
    const size_t allowed = budget.heapBudget[card->heap], used = budget.heapUsage[card->heap];
    return MIN(left, allowed - MIN(used, allowed));
}
