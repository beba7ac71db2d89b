#include "base/buffer.h"

#include <stdlib.h>

void *qn_buffer_grow(Buffer *buffer, size_t more) {
    size_t capacity;
    uint8_t *data = NULL;
    if (checked_add(buffer->size + buffer->capacity / 2 + 256, more, &capacity))
        data = realloc(buffer->data, capacity);
    if (!data) {
        buffer->failed = true;
        return NULL;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return data + buffer->size;
}
