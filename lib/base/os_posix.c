/* os.h for systems other than Linux. What macOS has its own calls for comes last. The rest also
 * builds on Linux, with -Dos=posix, which is how it is tested. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"

static int unsupported(void) {
    errno = ENOTSUP;
    return -1;
}

OsCores qn_os_cores(const CpuSet *cpus) {
    (void)cpus;
    const int count = qn_default_threads();
    return (OsCores){count, count, count};
}

bool qn_os_has_nodes(void) {
    return false;
}

OsGpus qn_os_gpus(const char *root) {
    (void)root;
    return (OsGpus){.any = true};
}

/* No call says how much is mapped already, so this is the whole limit. */
size_t qn_memory_mappable(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY ? SIZE_MAX
                                                                           : limit.rlim_cur;
}

void *qn_os_map_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void qn_os_prefer_huge_pages(void *pages, size_t size) {
    (void)pages, (void)size;
}

void qn_os_avoid_huge_pages(void *pages, size_t size) {
    (void)pages, (void)size;
}

bool qn_os_prefer_node(int node) {
    (void)node;
    return false;
}

void qn_os_prefer_no_node(void) {}

CpuSet qn_os_affinity(void) {
    return (CpuSet){0};
}

void qn_os_set_affinity(const CpuSet *cpus) {
    (void)cpus;
}

int qn_os_current_cpu(void) {
    return 0;
}

void qn_os_drop_pages(void *pages, size_t size) {
    posix_madvise(pages, size, POSIX_MADV_DONTNEED);
}

void qn_os_return_large_blocks(int size) {
    (void)size;
}

/* The peak of getrusage() cannot be reset, so it would blame one run for another's memory. */
void qn_os_reset_peak_memory(void) {}

size_t qn_os_peak_memory(void) {
    return 0;
}

int qn_os_open_unnamed(const char *folder, mode_t mode) {
    (void)folder, (void)mode;
    return unsupported();
}

int qn_os_name_file(int fd, const char *path) {
    (void)fd, (void)path;
    return unsupported();
}

void qn_os_start_sync(int fd) {
    (void)fd;
}

int qn_os_sync_data(int fd) {
    return qn_os_sync(fd);
}

/* The limits on nesting in templates, grammars and JSON assume Linux's; macOS gives 512 KiB. */
size_t qn_os_thread_stack(void) {
    return 8 << 20;
}

/* macOS has no pthread_condattr_setclock(), so the wait is by the time of day. */
bool qn_os_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline) {
    const double left = deadline - qn_seconds();
    if (left <= 0) return false;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const struct timespec end = timespec_of(seconds_of(now) + left);
    pthread_cond_timedwait(cond, lock, &end);
    return qn_seconds() < deadline;
}

bool qn_os_peer_has_left(int socket) {
    struct pollfd peer = {.fd = socket, .events = POLLIN};
    if (poll(&peer, 1, 0) <= 0) return false;
    char next;
    return peer.revents != POLLIN || recv(socket, &next, 1, MSG_PEEK) == 0;
}

typedef struct SortOrder {
    OsCompare *compare;
    void *arg;
} SortOrder;

static _Thread_local SortOrder sort_order;

static int compare_in_order(const void *a, const void *b) {
    return sort_order.compare(a, b, sort_order.arg);
}

void qn_os_sort(void *items, size_t count, size_t size, OsCompare *compare, void *arg) {
    const SortOrder outer = sort_order;
    sort_order = (SortOrder){compare, arg};
    qsort(items, count, size, compare_in_order);
    sort_order = outer;
}

#ifndef __APPLE__

#include <malloc.h>

int qn_default_threads(void) {
    const long online = sysconf(_SC_NPROCESSORS_ONLN);
    return (int)MAX(online, 1);
}

/* The count of free pages leaves out cached files, so all of the memory is the better guess. */
size_t qn_memory_available(void) {
    const long pages = sysconf(_SC_PHYS_PAGES);
    return pages > 0 ? (size_t)pages * (size_t)sysconf(_SC_PAGESIZE) : SIZE_MAX;
}

bool qn_os_cpu_name(char *name, size_t size) {
    (void)name, (void)size;
    return false;
}

bool qn_os_has_arm_dotprod(void) {
    return false;
}

size_t qn_os_block_size(void *block) {
    return malloc_usable_size(block);
}

bool qn_os_is_lost_page(const siginfo_t *info) {
    return info->si_code == BUS_ADRERR;
}

const char *qn_os_mapped_file(const void *address) {
    (void)address;
    return NULL;
}

/* posix_fallocate() would lengthen the file. */
int qn_os_reserve(int fd, size_t size) {
    (void)fd, (void)size;
    return unsupported();
}

int qn_os_sync(int fd) {
    return fsync(fd);
}

void *qn_os_open_library(const char *name, int version) {
    char file[PATH_MAX];
    snprintf(file, sizeof(file), "lib%s.so.%d", name, version);
    return dlopen(file, RTLD_NOW | RTLD_LOCAL);
}

#else

#include <libproc.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <sys/sysctl.h>

/* 0 if there is no such entry. */
static int sysctl_int(const char *name) {
    int value;
    size_t size = sizeof(value);
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

/* Level 0 is the performance cores. A step would wait for a task on any other. */
int qn_default_threads(void) {
    int cores = sysctl_int("hw.perflevel0.physicalcpu");
    if (!cores) cores = sysctl_int("hw.physicalcpu");
    return MAX(cores, 1);
}

/* Free pages, and those that can be dropped: files' and purgeable ones. Pages that were read ahead
 * are in the first two counts. */
size_t qn_memory_available(void) {
    vm_statistics64_data_t vm;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    const mach_port_t host = mach_host_self();
    const kern_return_t failure = host_statistics64(host, HOST_VM_INFO64, (integer_t *)&vm, &count);
    mach_port_deallocate(mach_task_self(), host);
    if (failure) return SIZE_MAX;
    const size_t droppable = (size_t)vm.external_page_count + vm.purgeable_count;
    return (droppable + vm.free_count - vm.speculative_count) * vm_kernel_page_size;
}

bool qn_os_cpu_name(char *name, size_t size) {
    return !sysctlbyname("machdep.cpu.brand_string", name, &size, NULL, 0);
}

bool qn_os_has_arm_dotprod(void) {
    return sysctl_int("hw.optional.arm.FEAT_DotProd");
}

size_t qn_os_block_size(void *block) {
    return malloc_size(block);
}

/* Here a stray pointer raises SIGBUS too, and si_code does not tell the two apart. */
bool qn_os_is_lost_page(const siginfo_t *info) {
    return qn_os_mapped_file(info->si_addr);
}

/* For an address in no region, the call describes the next one. */
const char *qn_os_mapped_file(const void *address) {
    static _Thread_local struct proc_regionwithpathinfo region;
    const uintptr_t at = (uintptr_t)address;
    if (proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, at, &region, sizeof(region)) <= 0 ||
        region.prp_prinfo.pri_address > at)
        return NULL;
    return *region.prp_vip.vip_path ? region.prp_vip.vip_path : NULL;
}

int qn_os_reserve(int fd, size_t size) {
    fstore_t claim = {
        .fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = (off_t)size};
    return fcntl(fd, F_PREALLOCATE, &claim);
}

/* fsync() leaves the data in the drive's cache, but it is all that some file systems have. */
int qn_os_sync(int fd) {
    if (!fcntl(fd, F_FULLFSYNC)) return 0;
    return errno == ENOTSUP || errno == ENOTTY || errno == EINVAL ? fsync(fd) : -1;
}

/* dlopen() does not look where Homebrew and Vulkan's SDK install. */
void *qn_os_open_library(const char *name, int version) {
    char package[PATH_MAX], file[PATH_MAX];
    snprintf(package, sizeof(package), "/opt/homebrew/opt/%s/lib/", name);
    const char *const folders[] = {"", package, "/opt/homebrew/lib/", "/usr/local/lib/"};
    void *library = NULL;
    for (size_t i = 0; i < COUNT(folders) && !library; i++) {
        snprintf(file, sizeof(file), "%slib%s.%d.dylib", folders[i], name, version);
        library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    }
    return library;
}

#endif
