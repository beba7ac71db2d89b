/* What the system shows of its GPUs, without waking a driver. */
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "graph/devices.h"

/* Tests lay out other machines in a folder. */
#ifndef QN_ROOT
#define QN_ROOT ""
#endif

/* The usual ways to tell a program to leave the cards alone. */
static bool nvidia_is_hidden(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && (!*visible || !strcmp(visible, "-1"));
}

MachineGpus qn_machine_gpus(void) {
    const OsGpus gpus = qn_os_gpus(QN_ROOT);
    return (MachineGpus){.has_gpu = gpus.any, .has_nvidia = gpus.nvidia && !nvidia_is_hidden()};
}
