/* The name of the output. */
#include <ctype.h>
#include <stdio.h>

#include "convert/convert.h"

/* The fields are those that llama.cpp's converter knows. As there, they stand in the last part of
 * the path alone. */
QuernStatus fill_pattern(char *path, const char *pattern, const char *type, QuernError *err) {
    char lower[32] = "", upper[32] = "";
    for (size_t i = 0; type[i] && i + 1 < sizeof(lower); i++) {
        lower[i] = (char)tolower((uint8_t)type[i]);
        upper[i] = (char)toupper((uint8_t)type[i]);
    }
    const char *const fields[][2] = {
        {"{{", "{"},        {"}}", "}"},          {"{}", lower},      {"{0}", lower},
        {"{ftype}", lower}, {"{outtype}", lower}, {"{FTYPE}", upper}, {"{OUTTYPE}", upper},
    };
    const char *name = file_name_of(pattern);
    size_t length = 0;
    for (const char *at = pattern; *at;) {
        Text from = {at, 1}, to = from;
        if (at >= name && (*at == '{' || *at == '}')) {
            size_t i = 0;
            while (i < COUNT(fields) && !text_starts(text_of(at), text_of(fields[i][0]))) i++;
            if (i == COUNT(fields))
                return FAIL(
                    err, QUERN_ERR_ARGUMENT,
                    "-o: '%s' starts none of {ftype}, {FTYPE}, {outtype}, {OUTTYPE} and {}; "
                    "for a brace itself, write two",
                    at);
            from = text_of(fields[i][0]);
            to = text_of(fields[i][1]);
        }
        if (to.size >= PATH_MAX - length)
            return FAIL(err, QUERN_ERR_ARGUMENT, "-o: the name is too long");
        memcpy(path + length, to.data, to.size);
        length += to.size;
        at += from.size;
    }
    path[length] = '\0';
    return QUERN_OK;
}

static Text text_of_key(const Gguf *keys, const char *name) {
    Text text = {0};
    qn_gguf_text(qn_gguf_key(keys, name), 0, &text);
    return text;
}

/* A card may say anything, so only plain characters reach the name. */
static void add_part(char name[NAME_MAX], Text part) {
    enum { ROOM = NAME_MAX - sizeof("-00001-of-00002.gguf") };
    size_t length = strlen(name);
    if (length && part.size && length < ROOM) name[length++] = '-';
    for (size_t i = 0; i < part.size && length < ROOM; i++) {
        const uint8_t c = part.data[i];
        const bool is_plain = isalnum(c) || c > 127 || (length && c && strchr("._+", c));
        if (is_plain || length) name[length++] = (char)(is_plain ? c : '-');
    }
    name[length] = '\0';
}

QuernStatus name_by_keys(char *path, const char *folder, const Gguf *keys, const char *type,
                         const char *kind, QuernError *err) {
    char name[NAME_MAX] = "";
    add_part(name, text_of_key(keys, "general.basename"));
    if (!*name) add_part(name, text_of_key(keys, "general.name"));
    if (!*name) add_part(name, TEXT("ggml-model"));
    if (type) add_part(name, text_of_key(keys, "general.size_label"));
    add_part(name, text_of_key(keys, "general.finetune"));
    add_part(name, text_of_key(keys, "general.version"));
    if (type) add_part(name, text_of(type));
    if (kind) add_part(name, text_of(kind));
    const bool has_slash = text_ends(text_of(folder), TEXT("/"));
    return qn_path(path, err, "%s%s%s.gguf", folder, has_slash ? "" : "/", name);
}
