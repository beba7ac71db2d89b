/* Stands in front of the Vulkan loader that REAL_LOADER names, and counts what a run submits and
 * records. The device's clock is replaced by one that counts workgroups. These variables steer it:
 *
 * LOSE_AFTER      the device is lost after this many submissions
 * GROUP_NS        the nanoseconds that a workgroup takes; each submission's are then printed
 * CLOCK_BITS      how many bits a timestamp has
 * DEVICE_TYPE     the VkPhysicalDeviceType to claim
 * VENDOR          the vendor's id
 * DRIVER_VERSION  the driver's version
 * PORTABLE        1 acts as MoltenVK does: hidden, and not to be opened, without the extensions
 * IDLE            1 drops every dispatch, so that all results are wrong */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

// clang-format off
#define WATCHED(X) \
    X(BeginCommandBuffer) X(CmdDispatch) X(CmdWriteTimestamp) X(GetPhysicalDeviceProperties2) \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetQueryPoolResults) X(QueueSubmit) \
    X(CreateInstance) X(EnumerateDeviceExtensionProperties) X(CreateDevice)
// clang-format on

#define MEMBER(name) PFN_vk##name name;
static struct { WATCHED(MEMBER) } real;

typedef struct Commands {
    VkCommandBuffer handle;
    long n_groups;
    long stamped_at[8]; /* for each query, 1 more than the groups before it; or 0 */
} Commands;

static Commands all_commands[4096];
static uint64_t now = UINT64_MAX - 1000, timestamps[8]; /* about to wrap around */
static long n_submitted, n_recorded;

static long setting(const char *name, long usual) {
    const char *value = getenv(name);
    return value ? strtol(value, NULL, 0) : usual;
}

static Commands *commands_of(VkCommandBuffer handle) {
    Commands *c = all_commands;
    while (c->handle && c->handle != handle) c++;
    c->handle = handle;
    return c;
}

static VkResult BeginCommandBuffer(VkCommandBuffer handle, const VkCommandBufferBeginInfo *info) {
    *commands_of(handle) = (Commands){.handle = handle};
    return real.BeginCommandBuffer(handle, info);
}

static void CmdDispatch(VkCommandBuffer handle, uint32_t x, uint32_t y, uint32_t z) {
    n_recorded++;
    commands_of(handle)->n_groups += x;
    if (!setting("IDLE", 0)) real.CmdDispatch(handle, x, y, z);
}

static void CmdWriteTimestamp(VkCommandBuffer handle, VkPipelineStageFlagBits stage,
                              VkQueryPool pool, uint32_t query) {
    Commands *c = commands_of(handle);
    c->stamped_at[query] = c->n_groups + 1;
    real.CmdWriteTimestamp(handle, stage, pool, query);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t n, const VkSubmitInfo *infos, VkFence fence) {
    if (n_submitted == setting("LOSE_AFTER", -1)) return VK_ERROR_DEVICE_LOST;
    n_submitted++;
    const uint64_t start = now, group_ns = setting("GROUP_NS", 1);
    for (uint32_t i = 0; i < infos->commandBufferCount; i++) {
        const Commands *c = commands_of(infos->pCommandBuffers[i]);
        for (size_t q = 0; q < sizeof(timestamps) / sizeof(*timestamps); q++)
            if (c->stamped_at[q]) timestamps[q] = now + (c->stamped_at[q] - 1) * group_ns;
        now += c->n_groups * group_ns;
    }
    if (getenv("GROUP_NS") && now != start)
        fprintf(stderr, "%llu ns\n", (unsigned long long)(now - start));
    return real.QueueSubmit(queue, n, infos, fence);
}

static VkResult GetQueryPoolResults(VkDevice device, VkQueryPool pool, uint32_t first, uint32_t n,
                                    size_t size, void *data, VkDeviceSize stride,
                                    VkQueryResultFlags flags) {
    const VkResult result =
        real.GetQueryPoolResults(device, pool, first, n, size, data, stride, flags);
    for (uint32_t i = 0; i < n; i++)
        ((uint64_t *)data)[i] =
            timestamps[first + i] & UINT64_MAX >> (64 - setting("CLOCK_BITS", 64));
    return result;
}

static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice device, uint32_t *n,
                                                   VkQueueFamilyProperties *families) {
    real.GetPhysicalDeviceQueueFamilyProperties(device, n, families);
    for (uint32_t i = 0; families && i < *n; i++)
        families[i].timestampValidBits = setting("CLOCK_BITS", 64);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice device,
                                         VkPhysicalDeviceProperties2 *all) {
    real.GetPhysicalDeviceProperties2(device, all);
    VkPhysicalDeviceProperties *p = &all->properties;
    p->deviceType = (VkPhysicalDeviceType)setting("DEVICE_TYPE", p->deviceType);
    p->vendorID = setting("VENDOR", p->vendorID);
    p->driverVersion = setting("DRIVER_VERSION", p->driverVersion);
    p->limits.timestampPeriod = 1;
}

static bool ends_with(const char *const *extensions, uint32_t n, const char *name) {
    return n && strcmp(extensions[n - 1], name) == 0;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info,
                               const VkAllocationCallbacks *allocator, VkInstance *instance) {
    const bool asks = info->flags & VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR &&
                      ends_with(info->ppEnabledExtensionNames, info->enabledExtensionCount,
                                "VK_KHR_portability_enumeration");
    if (setting("PORTABLE", 0) && !asks) return VK_ERROR_INCOMPATIBLE_DRIVER;
    return real.CreateInstance(info, allocator, instance);
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice device, const char *layer,
                                                   uint32_t *n, VkExtensionProperties *all) {
    const VkResult result = real.EnumerateDeviceExtensionProperties(device, layer, n, all);
    if (!setting("PORTABLE", 0)) return result;
    if (all) all[*n] = (VkExtensionProperties){"VK_KHR_portability_subset", 1};
    ++*n;
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *allocator, VkDevice *device) {
    VkDeviceCreateInfo passed = *info;
    if (setting("PORTABLE", 0) &&
        !ends_with(passed.ppEnabledExtensionNames, passed.enabledExtensionCount--,
                   "VK_KHR_portability_subset"))
        return VK_ERROR_INITIALIZATION_FAILED;
    return real.CreateDevice(physical, &passed, allocator, device);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "%ld submitted, %ld recorded\n", n_submitted, n_recorded);
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
    const void *entry = dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    PFN_vkGetInstanceProcAddr find;
    memcpy(&find, &entry, sizeof(find));
    const PFN_vkVoidFunction found = find(instance, name);
#define REPLACE(own)                                                                               \
    if (strcmp(name, "vk" #own) == 0) {                                                            \
        real.own = (PFN_vk##own)found;                                                             \
        return (PFN_vkVoidFunction)(own);                                                          \
    }
    WATCHED(REPLACE)
    return found;
}
