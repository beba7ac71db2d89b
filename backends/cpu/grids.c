#include "grids.h"

#include <pthread.h>

#include "quant/grids.h"

CpuGrid qn_cpu_grids[N_GRIDS];

static void fill_eights(GridId id, const uint16_t *entries, size_t n) {
    CpuGrid *grid = &qn_cpu_grids[id];
    for (size_t i = 0; i < n; i++) {
        uint32_t levels = 0;
        for (int k = 0; k < 8; k++) levels |= (entries[i] >> 2 * k & 3u) << (k % 4 * 8 + k / 4 * 4);
        grid->wide[i] = levels;
        grid->narrow[i] = (levels & 0x3333) | (levels >> FOLD_EIGHT & 0xcccc);
    }
}

static void fill_fours(GridId id, const uint16_t *entries, size_t n) {
    CpuGrid *grid = &qn_cpu_grids[id];
    for (size_t i = 0; i < n; i++) {
        uint32_t levels = 0, magnitudes = 0;
        for (int k = 0; k < 4; k++) {
            const uint32_t level = entries[i] >> 3 * k & 7;
            levels |= level << 8 * k;
            magnitudes |= (uint32_t)iq3_magnitudes[id][level] << 8 * k;
        }
        grid->wide[i] = magnitudes;
        grid->narrow[i] = (levels & 0x0f0f) | (levels >> FOLD_FOUR & 0xf0f0);
    }
}

static void fill_all(void) {
    fill_eights(GRID_IQ1, qn_grid_iq1, COUNT(qn_grid_iq1));
    fill_eights(GRID_IQ2_XXS, qn_grid_iq2_xxs, COUNT(qn_grid_iq2_xxs));
    fill_eights(GRID_IQ2_XS, qn_grid_iq2_xs, COUNT(qn_grid_iq2_xs));
    fill_eights(GRID_IQ2_S, qn_grid_iq2_s, COUNT(qn_grid_iq2_s));
    fill_fours(GRID_IQ3_XXS, qn_grid_iq3_xxs, COUNT(qn_grid_iq3_xxs));
    fill_fours(GRID_IQ3_S, qn_grid_iq3_s, COUNT(qn_grid_iq3_s));
}

void qn_cpu_fill_grids(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_all);
}
