/* The Vulkan functions in use, from a loader that is opened at run time, and the devices it finds.
 */
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "base/error.h"

// clang-format off
#define VK_FUNCTIONS(X) \
    X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) \
    X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdDispatch) X(CmdFillBuffer) X(CmdPipelineBarrier) \
    X(CmdPushConstants) X(CmdResetQueryPool) X(CmdWriteTimestamp) X(CreateBuffer) \
    X(CreateCommandPool) X(CreateComputePipelines) X(CreateDevice) X(CreatePipelineCache) \
    X(CreatePipelineLayout) X(CreateQueryPool) X(CreateSemaphore) X(CreateShaderModule) \
    X(DestroyBuffer) X(DestroyCommandPool) X(DestroyDevice) X(DestroyPipeline) \
    X(DestroyPipelineCache) X(DestroyPipelineLayout) X(DestroyQueryPool) X(DestroySemaphore) \
    X(DestroyShaderModule) X(DeviceWaitIdle) X(EndCommandBuffer) \
    X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(FreeCommandBuffers) \
    X(FreeMemory) X(GetBufferDeviceAddress) X(GetBufferMemoryRequirements) X(GetDeviceQueue) \
    X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
    X(GetPipelineCacheData) X(GetQueryPoolResults) X(MapMemory) X(QueueSubmit) X(WaitSemaphores)
// clang-format on

typedef struct Vulkan {
    VkInstance instance; /* lasts as long as the process */
    PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
#define MEMBER(name) PFN_vk##name name;
    VK_FUNCTIONS(MEMBER)
#undef MEMBER
} Vulkan;

extern Vulkan qn_vk;

/* Fills qn_vk, or returns false if this machine has no Vulkan. Call it once. */
bool qn_vk_load(void);

/* QUERN_OK for VK_SUCCESS; otherwise describes the failure of `what` on the named device. */
QuernStatus qn_vk_check(VkResult result, const char *device, const char *what, QuernError *err);

/* Starts a Vulkan struct's initializer. */
#define VK_TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
