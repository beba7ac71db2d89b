/* A sequence, apart from which pages it has. Saved slots hold these as they are. */
#pragma once

#include <stdint.h>

typedef struct Extent {
    int32_t length, floor;
    int32_t first_page; /* of the windowed ones, that it still holds */
    int32_t rewound;
    int32_t long_rope;
} Extent;
