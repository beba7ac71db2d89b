/* Building the tables of neighbours that codebook.h describes. */
#include "quant/codebook.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "quant/blocks.h"
#include "quant/grids.h"
#include "quant/search.h"

enum { MAX_RUN = 8, MAX_ENTRIES = 2048, MAX_NEIGHBOURS = MAX_RUN * NEIGHBOURS_PER_WEIGHT };
enum { IQ2_CELLS = 3 * 3 * 3 * 3 * 3 * 3 * 3 * 3, IQ3_CELLS = 8 * 8 * 8 * 8 };

typedef struct Grid {
    TypeId id;
    const uint16_t *entries;
    int n_entries, run, n_cells;
    bool even_signs;
} Grid;

static const Grid grids[] = {
    {TYPE_IQ3_S, qn_grid_iq3_s, COUNT(qn_grid_iq3_s), 4, IQ3_CELLS, false},
    {TYPE_IQ3_XXS, qn_grid_iq3_xxs, COUNT(qn_grid_iq3_xxs), 4, IQ3_CELLS, true},
    {TYPE_IQ2_S, qn_grid_iq2_s, COUNT(qn_grid_iq2_s), 8, IQ2_CELLS, false},
    {TYPE_IQ2_XS, qn_grid_iq2_xs, COUNT(qn_grid_iq2_xs), 8, IQ2_CELLS, true},
    {TYPE_IQ2_XXS, qn_grid_iq2_xxs, COUNT(qn_grid_iq2_xxs), 8, IQ2_CELLS, true},
    {TYPE_IQ1_S, qn_grid_iq1, COUNT(qn_grid_iq1), 8, IQ2_CELLS, false},
};

/* These take no memory until they are filled. */
static struct Tables {
    Codebook book;
    uint16_t nearest[IQ2_CELLS];
    int8_t neighbours[IQ2_CELLS * MAX_RUN * MAX_NEIGHBOURS];
    atomic_bool ready;
} tables[COUNT(grids)];

/* The least of some distinct keys, in order. */
static void least_keys(int32_t least[MAX_NEIGHBOURS], const int32_t *keys, int n_keys) {
    const int n = MAX_NEIGHBOURS;
    for (int i = 0; i < n; i++) least[i] = INT32_MAX;
    for (int k = 0; k < n_keys; k++) {
        if (keys[k] >= least[n - 1]) continue;
        int i = n - 1;
        for (; i > 0 && least[i - 1] > keys[k]; i--) least[i] = least[i - 1];
        least[i] = keys[k];
    }
}

static void fill_tables(struct Tables *t, const Grid *grid) {
    const Codes *codes = &qn_schemes[grid->id].codes;
    const int n_levels = codes->n_levels / 2, run = grid->run, bits = run == 4 ? 3 : 2;
    const int n_near = run * NEIGHBOURS_PER_WEIGHT;
    static const int8_t ternary[] = {-8, 0, 8};
    const int8_t *levels = is_iq1(grid->id) ? ternary : codes->levels + n_levels;

    int8_t magnitudes[MAX_RUN][MAX_ENTRIES] = {0};
    for (int i = 0; i < run; i++)
        for (int e = 0; e < grid->n_entries; e++)
            magnitudes[i][e] = levels[bit_field(grid->entries[e], bits * i, bits)];

    /* A key is a squared distance from `place`, with the entry's number below it. From one cell to
     * the next, few weights move. */
    int32_t keys[MAX_ENTRIES] = {0}, near[MAX_NEIGHBOURS];
    int place[MAX_RUN] = {0};
    for (int e = 0; e < grid->n_entries; e++) {
        keys[e] = e;
        for (int i = 0; i < run; i++) keys[e] += magnitudes[i][e] * magnitudes[i][e] * MAX_ENTRIES;
    }
    for (int cell = 0; cell < grid->n_cells; cell++) {
        for (int i = 0, digits = cell; i < run; i++, digits /= n_levels) {
            const int from = place[i], to = place[i] = (int)levels[digits % n_levels];
            if (to == from) continue;
            for (int e = 0; e < grid->n_entries; e++)
                keys[e] +=
                    (int16_t)((to - from) * (to + from - 2 * magnitudes[i][e])) * MAX_ENTRIES;
        }
        least_keys(near, keys, grid->n_entries);
        t->nearest[cell] = near[0] % MAX_ENTRIES;
        for (int k = 0; k < run * n_near; k++)
            t->neighbours[cell * run * n_near + k] =
                magnitudes[k / n_near][near[k % n_near] % MAX_ENTRIES];
    }
    t->book = (Codebook){.run = run,
                         .n_levels = n_levels,
                         .first = levels[0],
                         .per_gap = 1.0f / (float)(levels[1] - levels[0]),
                         .is_signed = is_iq1(grid->id),
                         .even_signs = grid->even_signs,
                         .neighbours = t->neighbours,
                         .nearest = t->nearest};
}

const Codebook *qn_codebook(TypeId id) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (is_iq1(id)) id = TYPE_IQ1_S;
    size_t i = 0;
    while (i + 1 < COUNT(grids) && grids[i].id != id) i++;
    assert(grids[i].id == id);
    if (!tables[i].ready) {
        pthread_mutex_lock(&lock);
        if (!tables[i].ready) fill_tables(&tables[i], &grids[i]);
        tables[i].ready = true;
        pthread_mutex_unlock(&lock);
    }
    return &tables[i].book;
}

int qn_codebook_entry(const Codebook *book, const int8_t *codes) {
    int cell = 0;
    for (int i = book->run - 1; i >= 0; i--) {
        const int code = book->is_signed ? codes[i] : abs(codes[i]);
        const int level = (int)(((float)code - book->first) * book->per_gap + 0.5f);
        cell = cell * book->n_levels + MIN(level, book->n_levels - 1);
    }
    return book->nearest[cell];
}
