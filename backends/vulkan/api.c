#include "api.h"

#include <dlfcn.h>
#include <string.h>

#include "base/os.h"

Vulkan qn_vk;

static bool create_instance(void) {
    const PFN_vkCreateInstance create =
        (PFN_vkCreateInstance)qn_vk.GetInstanceProcAddr(NULL, "vkCreateInstance");
    const VkApplicationInfo application = {VK_TYPE(APPLICATION_INFO), .pEngineName = "quern",
                                           .apiVersion = VK_API_VERSION_1_3};
    /* Loaders hide layered drivers such as MoltenVK unless asked; old ones lack the extension. */
    const char *const portability = "VK_KHR_portability_enumeration";
    VkInstanceCreateInfo info = {VK_TYPE(INSTANCE_CREATE_INFO),
                                 .flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR,
                                 .pApplicationInfo = &application, .enabledExtensionCount = 1,
                                 .ppEnabledExtensionNames = &portability};
    VkResult result = create(&info, NULL, &qn_vk.instance);
    info.flags = info.enabledExtensionCount = 0;
    if (result == VK_ERROR_EXTENSION_NOT_PRESENT) result = create(&info, NULL, &qn_vk.instance);
    return result == VK_SUCCESS;
}

bool qn_vk_load(void) {
    void *loader = qn_os_open_library("vulkan", 1);
    void *entry = loader ? dlsym(loader, "vkGetInstanceProcAddr") : NULL;
    memcpy(&qn_vk.GetInstanceProcAddr, &entry, sizeof(entry));
    if (!entry || !create_instance()) return false;
    bool found = true;
#define FIND(name)                                                                                 \
    qn_vk.name = (PFN_vk##name)qn_vk.GetInstanceProcAddr(qn_vk.instance, "vk" #name);              \
    found &= qn_vk.name != NULL;
    VK_FUNCTIONS(FIND)
    return found;
}

QuernStatus qn_vk_check(VkResult result, const char *device, const char *what, QuernError *err) {
    switch (result) {
    case VK_SUCCESS: return QUERN_OK;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return FAIL(err, QUERN_ERR_MEMORY, "%s: %s: out of memory", device, what);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
        qn_error_set(err, QUERN_ERR_MEMORY, "%s: %s: out of device memory", device, what);
        qn_error_hint(err,
                      "use fewer layers (-ngl), a shorter context (-c) or smaller passes (-ub)");
        return QUERN_ERR_MEMORY;
    case VK_ERROR_DEVICE_LOST:
        return FAIL(err, QUERN_ERR_IO, "%s: %s: the device was lost", device, what);
    default: return FAIL(err, QUERN_ERR_IO, "%s: %s: Vulkan error %d", device, what, result);
    }
}
