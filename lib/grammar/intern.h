/* Numbers distinct keys from 0, in the order of their arrival. So it is also a queue of work that
 * takes nothing twice. */
#pragma once

#include "base/buffer.h"

/* A zeroed Interner is an empty one. */
typedef struct Interner {
    Buffer keys, places;
    uint32_t *slots; /* a number plus one; 0 if free */
    uint32_t n_slots, count;
    bool failed;
} Interner;

typedef struct KeyPlace {
    size_t start;
    uint32_t size, hash;
} KeyPlace;

/* Gives 0 if memory runs out. The key must not lie in the interner itself. */
uint32_t qn_intern(Interner *in, const void *key, size_t size);
void qn_intern_clear(Interner *in);
void qn_intern_free(Interner *in);

/* Aligned for pointers. It moves when another key arrives. */
static inline const void *interned(const Interner *in, uint32_t id) {
    return in->keys.data + ((const KeyPlace *)in->places.data)[id].start;
}

static inline size_t interned_size(const Interner *in, uint32_t id) {
    return ((const KeyPlace *)in->places.data)[id].size;
}

static inline size_t interner_bytes(const Interner *in) {
    return in->keys.size + in->places.size + in->n_slots * sizeof(*in->slots);
}

/* With the room that it keeps after it is cleared. */
static inline size_t interner_capacity(const Interner *in) {
    return in->keys.capacity + in->places.capacity + in->n_slots * sizeof(*in->slots);
}

#define BUFFER_PUSH(buffer, type, ...) buffer_add(buffer, (type[]){__VA_ARGS__}, sizeof(type))
#define BUFFER_AT(buffer, type, i) (((type *)(buffer).data)[i])

/* Sorts what a buffer holds from byte `start` on, as rows of `width` words, and drops repeats. */
void qn_sort_rows(Buffer *rows, size_t start, size_t width);
