/* Making and printing JSON that is valid, and safe for a terminal, whatever bytes it is given. */
#include "cli/json_out.h"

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

/* The bytes of a DEL or a C1 control in UTF-8; 0 for any other character. */
static size_t control_length(const uint8_t *at) {
    if (at[0] == 0x7f) return 1;
    return at[0] == 0xc2 && at[1] < 0xa0 ? 2 : 0;
}

char *dump_json(const json_t *value, size_t flags) {
    uint8_t *plain = (uint8_t *)json_dumps(value, flags | JSON_ENCODE_ANY);
    size_t size = 0, n_controls = 0;
    for (; plain && plain[size]; size++) n_controls += control_length(plain + size) > 0;
    if (!n_controls) return (char *)plain;
    char *text = calloc(size + 5 * n_controls + 1, 1), *out = text;
    for (const uint8_t *at = plain; text && *at;) {
        const size_t length = control_length(at);
        if (length)
            out += sprintf(out, "\\u%04x", at[length - 1]);
        else
            *out++ = (char)*at;
        at += MAX(length, 1);
    }
    free(plain);
    return text;
}

QuernStatus print_json(json_t *value, QuernError *err) {
    char *line = dump_json(value, JSON_REAL_PRECISION(15));
    json_decref(value);
    if (!line) return FAIL_MEMORY(err);
    puts(line);
    free(line);
    return QUERN_OK;
}

void list_add(json_t **list, json_t *value) {
    if (json_array_append_new(*list, value) == 0) return;
    json_decref(*list);
    *list = NULL;
}

void object_add(json_t **object, const char *name, json_t *value) {
    if (json_object_set_new(*object, name, value) == 0) return;
    json_decref(*object);
    *object = NULL;
}
