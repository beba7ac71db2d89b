/* A preloaded library that makes one allocation, or one step of writing a file, fail.
 *
 * FAILING_AT    the number of the call that fails, from 1
 * FAILING_LOG   gets a line for each such call: "memory" or "disk", its number and a hash of its
 *               stack. The last line is "live" and the count of blocks that were never freed.
 */
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The C library's function. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *_Atomic next;                                                                 \
        if (!next) next = dlsym(RTLD_NEXT, #name);                                                 \
        (__typeof__(&(name)))next;                                                                 \
    })

static atomic_long n_calls, n_live;
static long failing_at;
static int log_file = -1;
static bool started;
static _Thread_local bool inside;

static void log_line(const char *what, long number, uintptr_t hash) {
    char line[80];
    const int size = snprintf(line, sizeof(line), "%s %ld %jx\n", what, number, (uintmax_t)hash);
    if (NEXT(write)(log_file, line, size) != size) abort();
}

static uintptr_t hash_stack(void) {
    void *frames[32];
    uintptr_t hash = 0;
    for (int i = backtrace(frames, 32); i--;) hash = hash * 1000003 + (uintptr_t)frames[i];
    return hash;
}

static bool fails(int cause) {
    if (!started || inside) return false;
    const long number = ++n_calls;
    inside = true;
    if (!failing_at) log_line(cause == ENOMEM ? "memory" : "disk", number, hash_stack());
    inside = false;
    if (number == failing_at) errno = cause;
    return number == failing_at;
}

static void start(void) {
    const char *at = getenv("FAILING_AT"), *path = getenv("FAILING_LOG");
    if (!path) return;
    failing_at = at ? strtol(at, NULL, 10) : 0;
    log_file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    hash_stack(); /* its first call loads a library */
    n_live = 0;
    started = true;
}

typedef int Main(int argc, char **argv, char **environment);
static Main *real_main;

static int start_and_run(int argc, char **argv, char **environment) {
    start();
    return real_main(argc, argv, environment);
}

/* Failures begin with main(), since the constructors of CUDA's runtime do not survive one. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
int __libc_start_main(Main *run, int argc, char **argv, void *a, void *b, void *c, void *d);
int __libc_start_main(Main *run, int argc, char **argv, void *a, void *b, void *c, void *d) {
    real_main = run;
    return NEXT(__libc_start_main)(start_and_run, argc, argv, a, b, c, d);
}
/* NOLINTEND(bugprone-reserved-identifier) */

__attribute__((destructor)) static void finish(void) {
    if (started) log_line("live", n_live, 0);
    started = false;
}

static void *count(void *block) {
    n_live += block != NULL;
    return block;
}

void *malloc(size_t size) {
    return fails(ENOMEM) ? NULL : count(NEXT(malloc)(size));
}

void *calloc(size_t n, size_t size) {
    return fails(ENOMEM) ? NULL : count(NEXT(calloc)(n, size));
}

void *aligned_alloc(size_t alignment, size_t size) {
    return fails(ENOMEM) ? NULL : count(NEXT(aligned_alloc)(alignment, size));
}

void *realloc(void *block, size_t size) {
    if (fails(ENOMEM)) return NULL;
    return block ? NEXT(realloc)(block, size) : count(NEXT(malloc)(size));
}

void free(void *block) {
    n_live -= block != NULL;
    NEXT(free)(block);
}

void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
    return fails(ENOMEM) ? MAP_FAILED : NEXT(mmap)(at, size, protection, flags, fd, offset);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *arg) {
    if (fails(ENOMEM)) return ENOMEM;
    inside = true; /* the C library ends the process if it cannot give a thread its storage */
    const int cause = NEXT(pthread_create)(thread, attributes, run, arg);
    inside = false;
    return cause;
}

ssize_t write(int fd, const void *data, size_t size) {
    return fails(ENOSPC) ? -1 : NEXT(write)(fd, data, size);
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
    return fails(ENOSPC) ? -1 : NEXT(fallocate)(fd, mode, offset, size);
}

int fsync(int fd) {
    (void)fd; /* it is slow, and no test cuts the power */
    return fails(ENOSPC) ? -1 : 0;
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return fails(ENOSPC) ? -1 : NEXT(linkat)(from_folder, from, to_folder, to, flags);
}

int rename(const char *from, const char *to) {
    return fails(ENOSPC) ? -1 : NEXT(rename)(from, to);
}
