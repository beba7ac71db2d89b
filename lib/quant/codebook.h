/* Finding entries in the codebooks of the IQ1 to IQ3 types. An entry is a run of four or eight
 * magnitudes, and signs are stored apart; only in IQ1 are they part of the entry.
 *
 * Rounding each magnitude of a run by itself names a cell. Most cells are not entries, so a table
 * lists the entries nearest to each, and a search compares only those. */
#pragma once

#include "quant/types.h"

enum { NEIGHBOURS_PER_WEIGHT = 4 }; /* a cell lists this many times the length of a run */

typedef struct Codebook {
    int run, n_levels;
    float first, per_gap; /* a magnitude's level is about (magnitude - first) * per_gap */
    bool is_signed;       /* its magnitudes are -8, 0 and 8 */
    bool even_signs;      /* of every eight weights, an even number must be negative */

    /* Indexed by cell: the levels as digits, the first weight's lowest. */
    const int8_t *neighbours; /* magnitudes, as [cell][weight][neighbour] */
    const uint16_t *nearest;  /* an entry's number */
} Codebook;

/* Builds the tables on first use. Threads may call it at once. */
const Codebook *qn_codebook(TypeId id);

/* The number of the entry that has a run's magnitudes. */
int qn_codebook_entry(const Codebook *book, const int8_t *codes);

/* The codes nearest to `steps`, for a multiple of eight weights or of the run. `importance` is at
 * most 1. Every variant gives the same result. */
typedef void RunRounder(const Codebook *book, float *codes, const float *steps,
                        const float *importance, int n);
RunRounder qn_round_runs_base, qn_round_runs_avx2;

/* The same for a signed codebook, and up to 32 weights, which all get the same shift. */
RunRounder qn_round_shifted_base, qn_round_shifted_avx2;
