/* What the system shows of its GPUs, without waking a driver. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "graph/devices.h"

/* Tests lay out other machines in a folder. */
#ifndef QN_ROOT
#define QN_ROOT ""
#endif

static bool exists(const char *path) {
    return !access(path, F_OK);
}

/* Finds a card that has no driver. A line is a device's address, its vendor and id, its resources
 * and its driver. NVIDIA also makes bridges, and a card may be set aside for a virtual machine. */
static bool nvidia_on_the_bus(void) {
    FILE *file = fopen(QN_ROOT "/proc/bus/pci/devices", "re");
    if (!file) return false;
    char line[512];
    bool found = false;
    while (!found && fgets(line, sizeof(line), file))
        found = strstr(line, "\t10de") == line + 4 && !strstr(line, "\tpcieport") &&
                !strstr(line, "\tvfio");
    fclose(file);
    return found;
}

/* The usual ways to tell a program to leave the cards alone. */
static bool nvidia_is_hidden(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && (!*visible || !strcmp(visible, "-1"));
}

/* On a machine with no display, NVIDIA's device node may appear only on first use. Under WSL every
 * card is behind one node, and Windows provides the driver's library. */
MachineGpus qn_machine_gpus(void) {
    const bool wsl = exists(QN_ROOT "/dev/dxg");
    const bool nvidia = wsl ? exists(QN_ROOT "/usr/lib/wsl/lib/libcuda.so.1")
                            : exists(QN_ROOT "/proc/driver/nvidia") ||
                                  exists(QN_ROOT "/dev/nvidiactl") || nvidia_on_the_bus();
    return (MachineGpus){.has_gpu = nvidia || wsl || exists(QN_ROOT "/dev/dri"),
                         .has_nvidia = nvidia && !nvidia_is_hidden()};
}
