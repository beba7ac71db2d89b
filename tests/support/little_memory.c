/* Linked into copies of some tools, which then find only 1.5 MiB of memory free. */
#include <stddef.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's name
size_t __wrap_qn_memory_available(void);

size_t __wrap_qn_memory_available(void) {
    return 1536 << 10;
}
// NOLINTEND(bugprone-reserved-identifier)
