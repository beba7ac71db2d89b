/* The codebooks of the IQ1, IQ2 and IQ3 types. They are constants of the file format. */
#pragma once

#include <stdint.h>

/* Eight 2-bit levels to an entry, the first weight in the lowest bits. Both IQ1 types share one. */
extern const uint16_t qn_grid_iq2_xxs[256], qn_grid_iq2_xs[512], qn_grid_iq2_s[1024],
    qn_grid_iq1[2048];

/* Four 3-bit levels to an entry. */
extern const uint16_t qn_grid_iq3_xxs[256], qn_grid_iq3_s[512];
