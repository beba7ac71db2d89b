#pragma once

#include <stdio.h>

enum { UUID_BYTES = 16, UUID_TEXT_SIZE = 2 * UUID_BYTES + 1 };

static inline void format_uuid(char text[UUID_TEXT_SIZE], const void *uuid) {
    for (int i = 0; i < UUID_BYTES; i++)
        snprintf(text + 2 * i, 3, "%02x", ((const unsigned char *)uuid)[i]);
}
