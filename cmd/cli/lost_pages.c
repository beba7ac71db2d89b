/* Reading a page of a mapped file that is no longer there raises SIGBUS. The read cannot go on, but
 * the file can be named. Outputs replace nothing until they are whole, so none needs undoing. */
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/report.h"

/* The signal comes from this thread's own read of a file, never from inside the allocator, so it is
 * safe to use stdio here. */
static void on_lost_page(int number, siginfo_t *info, void *context) {
    (void)context;
    static atomic_flag reported = ATOMIC_FLAG_INIT;
    if (!qn_os_is_lost_page(info)) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    while (atomic_flag_test_and_set(&reported)) pause();
    const char *path = qn_os_mapped_file(info->si_addr);
    _exit(report_failure("%s: shrank while in use, or its disk failed", path ? path : "an input"));
}

void report_lost_pages(void) {
    const struct sigaction action = {.sa_sigaction = on_lost_page, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, NULL);
}
