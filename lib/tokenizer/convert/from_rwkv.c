/* Reads RWKV's vocabulary. A line has an id, the token as a Python literal, and its length in
 * bytes. The standard keys say all that there is to it, so it gets no pipeline. */
#include <stdlib.h>

#include "tokenizer/convert/spec.h"
#include "tokenizer/keys.h"
#include "tokenizer/rwkv.h"
#include "tokenizer/unicode.h"

typedef struct Line {
    const char *at, *end;
    uint8_t token[MAX_RWKV_TOKEN + 4];
    size_t size;
} Line;

static bool take(Line *l, char c) {
    const bool found = l->at < l->end && *l->at == c;
    l->at += found;
    return found;
}

/* Up to `most` digits; -1 if there are fewer than `least`. */
static int64_t take_number(Line *l, int base, int least, int most) {
    int64_t value = 0;
    int n = 0;
    for (; n < most && l->at < l->end && hex_digit(*l->at) >= 0 && hex_digit(*l->at) < base; n++)
        value = value * base + hex_digit(*l->at++);
    return n < least ? -1 : value;
}

/* Those that repr() writes. In a string \x80 is a character, and in bytes a byte. */
static bool take_escape(Line *l, bool of_bytes) {
    if (l->at == l->end) return false;
    const char c = *l->at++;
    if (c && strchr("\\'\"tnr", c)) {
        l->token[l->size++] = escaped_byte(c);
        return true;
    }
    if (c != 'x' && (of_bytes || (c | 32) != 'u')) return false;
    const int digits = c == 'x' ? 2 : c == 'u' ? 4 : 8;
    const int64_t code = take_number(l, 16, digits, digits);
    if (code < 0 || code > 0x10ffff) return false;
    if (of_bytes)
        l->token[l->size++] = code;
    else
        l->size += utf8proc_encode_char((int32_t)code, l->token + l->size);
    return true;
}

static bool take_literal(Line *l) {
    const bool of_bytes = take(l, 'b');
    const char quote = take(l, '"') ? '"' : '\'';
    if (quote == '\'' && !take(l, quote)) return false;
    for (l->size = 0; l->at < l->end && l->size <= MAX_RWKV_TOKEN;) {
        if (take(l, quote)) return l->size;
        if (!take(l, '\\'))
            l->token[l->size++] = *l->at++;
        else if (!take_escape(l, of_bytes))
            return false;
    }
    return false;
}

/* As repr() spells bytes, which takes up to four characters for each. */
static Text escape(Buffer *room, const uint8_t *token, size_t size) {
    static const char plain[] = "\t\n\r\\'", marked[] = "tnr\\'", digits[] = "0123456789abcdef";
    const size_t start = room->size, n_marked = memchr(token, '"', size) ? 5 : 4;
    for (const uint8_t *c = token; c < token + size; c++) {
        const char *found = memchr(plain, *c, n_marked);
        if (found)
            buffer_add(room, (char[]){'\\', marked[found - plain]}, 2);
        else if (*c < ' ' || *c > '~')
            buffer_add(room, (char[]){'\\', 'x', digits[*c / 16], digits[*c % 16]}, 4);
        else
            buffer_add(room, c, 1);
    }
    return text_at(room->data + start, room->size - start);
}

static QuernStatus read_line(TokenizerSpec *spec, Line *l, size_t number, QuernError *err) {
    const int64_t id = take_number(l, 10, 1, 9);
    const bool has_token = id >= 0 && take(l, ' ') && take_literal(l) && take(l, ' ');
    const int64_t size = has_token ? take_number(l, 10, 1, 9) : -1;
    if (size < 0 || l->at != l->end)
        return FAIL(err, QUERN_ERR_FORMAT,
                    "line %zu: not an id, a quoted token of 1 to %d bytes, and its length", number,
                    MAX_RWKV_TOKEN);
    if (id != spec_size(spec))
        return FAIL(err, QUERN_ERR_FORMAT, "line %zu: the id is %d, but %d comes next", number,
                    (int)id, spec_size(spec));
    if ((size_t)size != l->size)
        return FAIL(err, QUERN_ERR_FORMAT, "line %zu: the token has %zu bytes, not %d", number,
                    l->size, (int)size);
    const Text text = escape(&spec->unmasked, l->token, l->size);
    return qn_spec_set(spec, id, (SpecToken){.text = text, .type = TOKEN_NORMAL}, err);
}

QuernStatus qn_spec_from_rwkv(TokenizerSpec *spec, Text file, QuernError *err) {
    /* Tokens point into this, so it must not move. */
    if (!buffer_room(&spec->unmasked, 4 * file.size + 4)) return FAIL_MEMORY(err);
    spec->kind = SPEC_RWKV;
    TRY(qn_spec_set(spec, 0, (SpecToken){.text = TEXT("<s>"), .type = TOKEN_CONTROL}, err));
    file = without_bom(file);
    Line l = {0};
    for (size_t at = 0, number = 1; at < file.size; number++) {
        l.at = file.data + at;
        while (at < file.size && file.data[at] != '\n' && file.data[at] != '\r') at++;
        l.end = file.data + at;
        at += 1 + text_starts((Text){l.end, file.size - at}, TEXT("\r\n"));
        while (l.end > l.at && (l.end[-1] == ' ' || l.end[-1] == '\t')) l.end--;
        if (l.at < l.end) TRY(read_line(spec, &l, number, err));
    }
    return spec_size(spec) > 1 ? QUERN_OK : FAIL(err, QUERN_ERR_FORMAT, "has no tokens");
}

/* A template needs the checkpoint's own names for the ids that the file leaves free. Some settings
 * also give "\n\n" a second id there, which the model was never trained on. */
QuernStatus qn_spec_name_rwkv_tokens(TokenizerSpec *spec, int64_t n_rows, QuernError *err) {
    json_t *added = json_object_get(spec->settings[TOKENIZER_CONFIG], "added_tokens_decoder");
    const int32_t n_listed = spec_size(spec);
    const char *key;
    json_t *entry;
    json_object_foreach(added, key, entry) {
        char *end;
        const long id = strtol(key, &end, 10);
        const Text text = field_text(entry, "content");
        if (end == key || *end || (id && id < n_listed) || (n_rows && id >= n_rows)) continue;
        if (!text.size || strspn(text.data, "\n") == text.size) continue;
        if (memchr(text.data, '\\', text.size))
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "added token %ld: has a backslash", id);
        const TokenType type =
            !id || field_flag(entry, "special", false) ? TOKEN_CONTROL : TOKEN_USER;
        TRY(qn_spec_set(spec, id, (SpecToken){.text = text, .type = type}, err));
    }
    return QUERN_OK;
}

/* Whatever the settings say, token 0 comes between texts, and a blank line ends a turn. */
QuernStatus qn_spec_write_rwkv_ids(const TokenizerSpec *spec, Gguf *gguf, QuernError *err) {
    if (qn_gguf_key(gguf, QUERN_KEY("tokens"))) /* one was spelled anew, to make it unique */
        return FAIL(err, QUERN_ERR_FORMAT, "has the same token under two ids");
    const int32_t blank_line = qn_spec_find(spec, TEXT("\\n\\n"));
    if (blank_line != NO_TOKEN)
        TRY(qn_gguf_set_u32(gguf, GGML_KEY("eot_token_id"), blank_line, err));
    if (field_flag(spec->settings[TOKENIZER_CONFIG], "add_bos_token", false))
        TRY(qn_gguf_set_bool(gguf, GGML_KEY("add_bos_token"), true, err));
    TRY(qn_gguf_set_u32(gguf, GGML_KEY("bos_token_id"), 0, err));
    TRY(qn_gguf_set_u32(gguf, GGML_KEY("eos_token_id"), 0, err));
    return qn_gguf_set_string(gguf, "tokenizer.chat_template", RWKV_TEMPLATE, err);
}
