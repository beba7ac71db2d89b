/* Reading a page of a mapped file that is no longer there raises SIGBUS. The read cannot go on, but
 * the file can be named. Outputs have no name until they are whole, so nothing needs undoing. */
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/report.h"

static const char *mapped_at(uintptr_t address) {
    static char line[PATH_MAX + 128];
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && fgets(line, sizeof(line), maps)) {
        char *rest;
        line[strcspn(line, "\n")] = '\0';
        if (strtoumax(line, &rest, 16) <= address && address < strtoumax(rest + 1, &rest, 16))
            return strchr(rest, '/');
    }
    return NULL;
}

/* The signal comes from this thread's own read of a file, never from inside the allocator, so it is
 * safe to use stdio here. */
static void on_lost_page(int number, siginfo_t *info, void *context) {
    (void)context;
    static atomic_flag reported = ATOMIC_FLAG_INIT;
    if (info->si_code != BUS_ADRERR) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    while (atomic_flag_test_and_set(&reported)) pause();
    const char *path = mapped_at((uintptr_t)info->si_addr);
    _exit(report_failure("%s: shrank while in use, or its disk failed", path ? path : "an input"));
}

void report_lost_pages(void) {
    const struct sigaction action = {.sa_sigaction = on_lost_page, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, NULL);
}
