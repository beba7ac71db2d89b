/* What systems do differently. A build has one of two files: os_linux.c, or os_posix.c for macOS
 * and the rest. All other code keeps to calls that work alike on Linux and macOS. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/types.h>

#include "base/cpu_set.h"

/* The physical cores that it may run on, and no more than its cgroup's quota. */
int qn_default_threads(void);

/* How many more bytes it can touch without swapping or passing its cgroup's limit. */
size_t qn_memory_available(void);

/* How many more bytes it can map, touched or not, as under ulimit -v; SIZE_MAX for no limit. */
size_t qn_memory_mappable(void);

/* The machine */

/* The physical cores behind some CPUs. `all` and `quota` are at least 1. */
typedef struct OsCores {
    int all, fast; /* the second leaves out efficiency cores */
    int quota;     /* how many the cgroup lets it keep busy */
} OsCores;

OsCores qn_os_cores(const CpuSet *cpus);

/* Whether there are CPUs in more than one NUMA node. It costs far less than asking hwloc. */
bool qn_os_has_nodes(void);

bool qn_os_cpu_name(char *name, size_t size);

/* Whether the CPU is AArch64 with the dot-product extension. */
bool qn_os_has_arm_dotprod(void);

typedef struct OsGpus {
    bool any; /* true too where only a driver could tell */
    bool nvidia;
} OsGpus;

/* Wakes no driver. `root` is the folder that holds /dev and /proc: "" for the real ones. */
OsGpus qn_os_gpus(const char *root);

/* Memory */

/* Zeroed pages with no swap set aside for them, or NULL. Release them with munmap(). */
void *qn_os_map_pages(size_t size);

/* Advice on whole pages. Those of a file are read again after they were dropped. */
void qn_os_prefer_huge_pages(void *pages, size_t size);
void qn_os_avoid_huge_pages(void *pages, size_t size);
void qn_os_drop_pages(void *pages, size_t size);

/* Takes the pages that this thread touches from a node, while that has room, until the second call.
 * It returns false and does nothing if the thread has a policy already, as under numactl. */
bool qn_os_prefer_node(int node);
void qn_os_prefer_no_node(void);

/* The bytes that a block from malloc() takes, with the allocator's own. */
size_t qn_os_block_size(void *block);

/* Has free() give blocks of this size and more back to the system. */
void qn_os_return_large_blocks(int size);

/* The highest resident size since the reset, in bytes; 0 where the system cannot tell. */
void qn_os_reset_peak_memory(void);
size_t qn_os_peak_memory(void);

/* For a handler of SIGBUS: whether the cause is a mapped file's page that is no longer there, and
 * that file's path, in static memory, or NULL if it is not known. */
bool qn_os_is_lost_page(const siginfo_t *info);
const char *qn_os_mapped_file(const void *address);

/* Files. Like system calls, these return -1 and set errno when they fail. */

/* Opens a file for writing that vanishes unless it is given a name. Not every system has them. */
int qn_os_open_unnamed(const char *folder, mode_t mode);
int qn_os_name_file(int fd, const char *path);

/* Claims room on the disk for an empty file, which stays empty. */
int qn_os_reserve(int fd, size_t size);

/* Starts writing to the disk, and does not wait. */
void qn_os_start_sync(int fd);

/* Waits until the file would last through a power cut. The second may leave out its dates. */
int qn_os_sync(int fd);
int qn_os_sync_data(int fd);

/* Threads */

/* The CPUs that the calling thread may run on; none where threads cannot be bound. */
CpuSet qn_os_affinity(void);
void qn_os_set_affinity(const CpuSet *cpus);
int qn_os_current_cpu(void);

/* The stack that a new thread must ask for, in bytes; 0 where the default will do. */
size_t qn_os_thread_stack(void);

/* pthread_cond_wait() until a time of qn_seconds(). Returns false if that time has come. */
bool qn_os_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline);

/* The rest */

/* Whether the other end has closed the connection, or its sending half. Consumes no data. */
bool qn_os_peer_has_left(int socket);

/* dlopen() by a name such as "curl" and the version of its ABI. dlerror() explains a NULL. */
void *qn_os_open_library(const char *name, int version);

/* qsort_r(), whose arguments macOS takes in another order. */
typedef int OsCompare(const void *a, const void *b, void *arg);
void qn_os_sort(void *items, size_t count, size_t size, OsCompare *compare, void *arg);
