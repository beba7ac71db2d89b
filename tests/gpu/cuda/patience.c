/* Makes time fly for whoever waits on a device that hangs. */
#include <errno.h>
#include <semaphore.h>
#include <stdbool.h>
#include <time.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
int __real_sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until);
int __wrap_sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until);
bool emulation_hangs(void);

int __wrap_sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until) {
    if (!emulation_hangs()) return __real_sem_clockwait(semaphore, clock, until);
    errno = ETIMEDOUT;
    return -1;
}
// NOLINTEND(bugprone-reserved-identifier)
