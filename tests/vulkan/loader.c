/* Stands in front of the Vulkan loader that REAL_LOADER names, to count what a run submits and
 * records and, after LOSE_AFTER submissions, to lose the device. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

static PFN_vkQueueSubmit real_submit;
static PFN_vkCmdDispatch real_dispatch;
static long n_submitted, n_recorded;

static VkResult submit(VkQueue queue, uint32_t n, const VkSubmitInfo *infos, VkFence fence) {
    const char *last = getenv("LOSE_AFTER");
    if (last && n_submitted >= strtol(last, NULL, 10)) return VK_ERROR_DEVICE_LOST;
    n_submitted++;
    return real_submit(queue, n, infos, fence);
}

static void dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    n_recorded++;
    real_dispatch(commands, x, y, z);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "%ld submitted, %ld recorded\n", n_submitted, n_recorded);
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
    const void *entry = dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    PFN_vkGetInstanceProcAddr find;
    memcpy(&find, &entry, sizeof(find));
    const PFN_vkVoidFunction found = find(instance, name);
    if (strcmp(name, "vkQueueSubmit") == 0) {
        real_submit = (PFN_vkQueueSubmit)found;
        return (PFN_vkVoidFunction)submit;
    }
    if (strcmp(name, "vkCmdDispatch") != 0) return found;
    real_dispatch = (PFN_vkCmdDispatch)found;
    return (PFN_vkVoidFunction)dispatch;
}
