/* Makes time fly for whoever waits on a device that hangs. */
#include "base/thread.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
bool __real_qn_semaphore_wait_for(Semaphore *s, double seconds);
bool __wrap_qn_semaphore_wait_for(Semaphore *s, double seconds);
bool emulation_hangs(void);

bool __wrap_qn_semaphore_wait_for(Semaphore *s, double seconds) {
    return !emulation_hangs() && __real_qn_semaphore_wait_for(s, seconds);
}
// NOLINTEND(bugprone-reserved-identifier)
