/* Dynamic programming over the tensors, with the bytes to spend divided into cells. */
#include "study/calibrate/allot.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

enum { N_CELLS = 1 << 14 };

/* The cheapest choices so far whose extra bytes fall in one range. Cell 0 is for exactly none, so
 * that some choice always fits. */
typedef struct Cell {
    size_t bytes;
    double cost;
} Cell;

typedef struct Move {
    uint16_t from;
    uint8_t type;
} Move;

TypeId qn_smallest_offer(const Offers *o) {
    TypeId best = 0;
    for (TypeId id = 1; id < N_TYPE_IDS; id++)
        if (!isfinite(o->costs[best]) || (isfinite(o->costs[id]) && o->bytes[id] < o->bytes[best]))
            best = id;
    return best;
}

static void extend(Cell *after, Move *moves, const Cell *before, const Offers *o, size_t room) {
    const size_t least = o->bytes[qn_smallest_offer(o)], width = room / (N_CELLS - 1) + 1;
    for (int i = 0; i < N_CELLS; i++) after[i] = (Cell){0, INFINITY};
    double cheapest = INFINITY;
    for (int from = 0; from < N_CELLS; from++) {
        if (before[from].cost >= cheapest) continue; /* it takes more bytes and gains nothing */
        cheapest = before[from].cost;
        for (int id = 0; id < N_TYPE_IDS; id++) {
            if (!isfinite(o->costs[id]) || o->bytes[id] - least > room - before[from].bytes)
                continue;
            const Cell cell = {before[from].bytes + o->bytes[id] - least, cheapest + o->costs[id]};
            const size_t to = DIV_UP(cell.bytes, width);
            assert(to < N_CELLS);
            if (cell.cost >= after[to].cost) continue;
            after[to] = cell;
            moves[to] = (Move){from, id};
        }
    }
}

static void solve(Offers *offers, size_t n, size_t room, Cell *cells, Move *moves) {
    for (int i = 0; i < N_CELLS; i++) cells[i] = (Cell){0, i ? INFINITY : 0};
    for (size_t i = 0; i < n; i++) { /* the two rows of cells take turns */
        Cell *before = cells + i % 2 * N_CELLS, *after = cells + (i + 1) % 2 * N_CELLS;
        extend(after, moves + i * N_CELLS, before, &offers[i], room);
    }
    const Cell *last = cells + n % 2 * N_CELLS;
    int at = 0;
    for (int i = 1; i < N_CELLS; i++)
        if (last[i].cost < last[at].cost) at = i;
    for (size_t i = n; i--;) {
        offers[i].chosen = moves[i * N_CELLS + at].type;
        at = moves[i * N_CELLS + at].from;
    }
}

QuernStatus qn_allot(Offers *offers, size_t n, size_t budget, QuernError *err) {
    size_t room = budget, useful = 0;
    for (size_t i = 0; i < n; i++) {
        const size_t least = offers[i].bytes[qn_smallest_offer(&offers[i])];
        if (least > room)
            return FAIL(err, QUERN_ERR_ARGUMENT, "%zu bytes: too few for the tensors", budget);
        room -= least;
        size_t most = least;
        for (int id = 0; id < N_TYPE_IDS; id++)
            if (isfinite(offers[i].costs[id])) most = MAX(most, offers[i].bytes[id]);
        useful += most - least;
    }
    Cell *cells = calloc(2 * N_CELLS, sizeof(Cell));
    Move *moves = calloc(n + 1, N_CELLS * sizeof(Move));
    const bool allocated = cells && moves;
    if (allocated) solve(offers, n, MIN(room, useful), cells, moves);
    free(cells);
    free(moves);
    return allocated ? QUERN_OK : FAIL_MEMORY(err);
}
