/* A growing array of bytes. Failure to grow is remembered, so that loops can check once. */
#pragma once

#include <string.h>

#include "base/common.h"

/* A zeroed Buffer is an empty one. Release `data` with free(). */
typedef struct Buffer {
    uint8_t *data;
    size_t size, capacity;
    bool failed;
} Buffer;

void *qn_buffer_grow(Buffer *buffer, size_t more);

/* The buffer's end, with `more` bytes free after it; NULL if memory ran out. */
static inline void *buffer_room(Buffer *buffer, size_t more) {
    return more < buffer->capacity - buffer->size ? buffer->data + buffer->size
                                                  : qn_buffer_grow(buffer, more);
}

/* Empties the buffer and returns room for `size` bytes. */
static inline void *buffer_reuse(Buffer *buffer, size_t size) {
    buffer->size = 0;
    return buffer_room(buffer, size);
}

static inline void buffer_add(Buffer *buffer, const void *data, size_t size) {
    void *end = buffer_room(buffer, size);
    if (!end || !size) return;
    memcpy(end, data, size);
    buffer->size += size;
}

#define BUFFER_COUNT(buffer, type) ((buffer).size / sizeof(type))
