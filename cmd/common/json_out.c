#include "common/json_out.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

char *valid_utf8(const char *bytes, size_t size, size_t *valid_size) {
    uint8_t *valid = size < SIZE_MAX / 3 ? malloc(3 * size + 1) : NULL;
    if (!valid) return NULL;
    size_t used = 0;
    for (size_t at = 0; at < size;) {
        int32_t code;
        const ssize_t length = utf8proc_iterate((const uint8_t *)bytes + at, size - at, &code);
        used += utf8proc_encode_char(length > 0 ? code : 0xfffd, valid + used);
        at += MAX(length, 1);
    }
    valid[used] = '\0';
    *valid_size = used;
    return (char *)valid;
}

json_t *json_bytes(const char *bytes, size_t size) {
    char *valid = valid_utf8(bytes, size, &size);
    json_t *string = valid ? json_stringn(valid, size) : NULL;
    free(valid);
    return string;
}

json_t *json_text(const char *text) {
    return json_bytes(text, strlen(text));
}

QuernStatus print_json(json_t *value, QuernError *err) {
    char *line = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) : NULL;
    json_decref(value);
    if (!line) return FAIL_MEMORY(err);
    puts(line);
    free(line);
    return QUERN_OK;
}
