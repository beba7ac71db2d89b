/* An open-addressed hash table over keys that lie one after another in a buffer. */
#include "grammar/intern.h"

#include <assert.h>
#include <stdlib.h>

#include "base/os.h"
#include "tokenizer/tokens.h"

enum { FIRST_SLOTS = 256 };

static bool grow(Interner *in) {
    const uint32_t n_slots = MAX(2 * in->n_slots, FIRST_SLOTS);
    uint32_t *slots = calloc(n_slots, sizeof(*slots));
    if (!slots) return false;
    for (uint32_t id = 0; id < in->count; id++) {
        uint32_t at = BUFFER_AT(in->places, KeyPlace, id).hash;
        while (slots[at & (n_slots - 1)]) at++;
        slots[at & (n_slots - 1)] = id + 1;
    }
    free(in->slots);
    in->slots = slots;
    in->n_slots = n_slots;
    return true;
}

uint32_t qn_intern(Interner *in, const void *key, size_t size) {
    const size_t padded = ROUND_UP(size, sizeof(void *));
    uint8_t *copy = buffer_room(&in->keys, padded);
    KeyPlace *place = buffer_room(&in->places, sizeof(*place));
    if (!copy || !place || (2 * in->count >= in->n_slots && !grow(in))) {
        in->failed = true;
        return 0;
    }
    if (size) memcpy(copy, key, size);
    *place = (KeyPlace){in->keys.size, size, qn_hash_text(text_at(copy, size))};
    for (uint32_t at = place->hash;; at++) {
        uint32_t *slot = &in->slots[at & (in->n_slots - 1)];
        if (!*slot) {
            in->keys.size += padded;
            in->places.size += sizeof(*place);
            *slot = ++in->count;
        }
        const KeyPlace *other = &BUFFER_AT(in->places, KeyPlace, *slot - 1);
        if (other->hash == place->hash && other->size == size &&
            !memcmp(in->keys.data + other->start, copy, size))
            return *slot - 1;
    }
}

void qn_intern_clear(Interner *in) {
    /* One large use must not slow down all the small ones after it. */
    if (in->n_slots > 16 * MAX(in->count, FIRST_SLOTS))
        qn_intern_free(in);
    else if (in->slots)
        memset(in->slots, 0, in->n_slots * sizeof(*in->slots));
    in->keys.size = in->places.size = in->count = 0;
}

void qn_intern_free(Interner *in) {
    free(in->keys.data);
    free(in->places.data);
    free(in->slots);
    *in = (Interner){0};
}

static int compare_rows(const void *a, const void *b, void *width) {
    const uint32_t *x = a, *y = b;
    for (size_t i = 0; i < *(const size_t *)width; i++)
        if (x[i] != y[i]) return x[i] < y[i] ? -1 : 1;
    return 0;
}

void qn_sort_rows(Buffer *rows, size_t start, size_t width) {
    const size_t size = width * sizeof(uint32_t);
    assert(start <= rows->size);
    if (rows->size - start <= size) return;
    uint8_t *last = rows->data + start;
    qn_os_sort(last, (rows->size - start) / size, size, compare_rows, &width);
    for (const uint8_t *row = last + size; row < rows->data + rows->size; row += size)
        if (memcmp(row, last, size) != 0) memmove(last += size, row, size);
    rows->size = last + size - rows->data;
}
