/* The layouts of quern-tokenize's output. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cli/json_out.h"
#include "tokenize/job.h"
#include "tokenizer/unicode.h"

/* This is several times as fast as printf, which would take most of the time. */
void put_number(Buffer *out, uint64_t number, int width) {
    char digits[24], *const end = digits + sizeof(digits), *at = end;
    do *--at = (char)('0' + number % 10);
    while (number /= 10);
    while (end - at < width) *--at = ' ';
    buffer_add(out, at, end - at);
}

/* Leaves nothing that could break a line or drive a terminal, and loses nothing. */
static void put_escaped(Buffer *out, Text text) {
    static const char named[128] = {['\t'] = 't', ['\n'] = 'n', ['\r'] = 'r', ['\\'] = '\\'};
    const uint8_t *data = (const uint8_t *)text.data;
    char *start = buffer_room(out, 4 * text.size), *to = start;
    for (size_t at = 0; start && at < text.size;) {
        const Char c = read_char(data + at, text.size - at);
        const bool hidden = c.code < ' ' || (c.code >= 0x7f && c.code < 0xa0) || is_invalid(c) ||
                            c.code == 0x2028 || c.code == 0x2029;
        for (const size_t end = at + c.size; at < end; at++) {
            if (c.code < 128 && named[c.code]) {
                *to++ = '\\';
                *to++ = named[c.code];
            } else if (hidden) {
                *to++ = '\\';
                *to++ = 'x';
                *to++ = "0123456789abcdef"[data[at] >> 4];
                *to++ = "0123456789abcdef"[data[at] & 15];
            } else {
                *to++ = (char)data[at];
            }
        }
    }
    out->size += to - start;
}

QuernStatus printer_init(Printer *p, const TokenizeJob *job, QuernError *err) {
    const char *no_color = getenv("NO_COLOR");
    *p = (Printer){.job = job, .colors = !no_color || !*no_color};
    /* As in wc, the input's size bounds the counts. */
    if (job->n_files > 1 && !job->lines)
        p->count_width = job->total_size ? snprintf(NULL, 0, "%zu", job->total_size) : 7;
    p->numerals = calloc(qn_vocab_size(job->vocab), sizeof(*p->numerals));
    return p->numerals ? QUERN_OK : FAIL_MEMORY(err);
}

void printer_free(Printer *p) {
    free(p->numerals);
}

size_t separator_size(const Printer *p) {
    return p->job->layout == LAYOUT_IDS || p->job->layout == LAYOUT_JSON ? 2 : 0;
}

/* A numeral is a text such as " 123," in eight bytes, with its size in the low bits of the space.
 * Threads that meet a new id at once store the same one. Ids of seven digits never get one. */
static uint8_t *put_new_id(uint8_t *to, _Atomic uint64_t *numerals, uint32_t id) {
    char text[16] = " ";
    size_t size = 3;
    for (uint32_t rest = id / 10; rest; rest /= 10) size++;
    text[size - 1] = ',';
    for (uint32_t i = size - 2, rest = id; i; i--, rest /= 10) text[i] = (char)('0' + rest % 10);
    uint64_t numeral;
    memcpy(&numeral, text, sizeof(numeral));
    if (size <= sizeof(numeral))
        atomic_store_explicit(&numerals[id], numeral | size, memory_order_relaxed);
    memcpy(to, text, size);
    return to + size;
}

static void put_ids(const Printer *p, Buffer *out, Encoded tokens, bool first) {
    if (first && tokens.count) put_number(out, tokens.ids[0], 0);
    _Atomic uint64_t *numerals = p->numerals;
    uint8_t *start = buffer_room(out, 10 * tokens.count), *to = start;
    if (!start) return;
    *to++ = ',';
    for (size_t i = first; i < tokens.count; i++) {
        const uint32_t id = tokens.ids[i];
        const uint64_t numeral = atomic_load_explicit(&numerals[id], memory_order_relaxed);
        const uint64_t size = numeral & 15, text = numeral - size;
        memcpy(to, &text, sizeof(text));
        to = __builtin_expect(!size, 0) ? put_new_id(to, numerals, id) : to + size;
    }
    out->size += to - start - 1; /* less the last comma */
}

static void put_binary(Buffer *out, Encoded tokens, int id_size) {
    if (id_size == 4) {
        buffer_add(out, tokens.ids, 4 * tokens.count);
        return;
    }
    uint16_t *to = buffer_room(out, 2 * tokens.count);
    if (!to) return;
    for (size_t i = 0; i < tokens.count; i++) to[i] = tokens.ids[i];
    out->size += 2 * tokens.count;
}

static void put_range(Buffer *out, Range range, size_t offset, const char *before,
                      const char *between) {
    put(out, before);
    put_number(out, offset + range.start, 0);
    put(out, between);
    put_number(out, offset + range.end, 0);
}

static void put_pieces(const Printer *p, Buffer *out, Encoded tokens, size_t offset) {
    for (size_t i = 0; i < tokens.count; i++) {
        put_number(out, tokens.ids[i], 6);
        put(out, " -> '");
        put_escaped(out, qn_token_piece(p->job->vocab, tokens.ids[i]));
        put(out, "'");
        if (p->job->offsets) put_range(out, tokens.ranges[i], offset, "\t", "\t");
        put(out, "\n");
    }
}

static void put_objects(Buffer *out, Encoded tokens, size_t offset, bool first) {
    for (size_t i = 0; i < tokens.count; i++) {
        put(out, i || !first ? ", {\"id\": " : "{\"id\": ");
        put_number(out, tokens.ids[i], 0);
        put_range(out, tokens.ranges[i], offset, ", \"start\": ", ", \"end\": ");
        put(out, "}");
    }
}

/* Neighbours always differ. A part's last token has a shade of its own, since the next part is
 * coloured without sight of it. */
static void put_colored(const Printer *p, Buffer *out, Encoded tokens) {
    static const char *const shades[] = {"\033[30;48;5;153m", "\033[30;48;5;223m",
                                         "\033[30;48;5;157m", "\033[30;48;5;218m"};
    for (size_t i = 0; i < tokens.count; i++) {
        const Text piece = qn_token_piece(p->job->vocab, tokens.ids[i]);
        if (p->colors) put(out, shades[i && i + 1 == tokens.count ? 3 : i % 3]);
        put_escaped(out, piece);
        put(out, p->colors ? "\033[0m" : "\u2502");
        if (!p->job->lines && piece.size && piece.data[piece.size - 1] == '\n') put(out, "\n");
    }
}

void print_tokens(const Printer *p, Buffer *out, Encoded tokens, size_t offset, bool first) {
    switch (p->job->layout) {
    case LAYOUT_PIECES: put_pieces(p, out, tokens, offset); break;
    case LAYOUT_BINARY: put_binary(out, tokens, p->job->id_size); break;
    case LAYOUT_COLOR: put_colored(p, out, tokens); break;
    case LAYOUT_COUNT: break;
    default:
        if (p->job->offsets)
            put_objects(out, tokens, offset, first);
        else
            put_ids(p, out, tokens, first);
    }
}

void put_json_name(Buffer *out, const char *name) {
    json_t *string = json_text(name);
    char *text = dump_json(string, 0);
    put(out, "\"file\": ");
    put(out, text ? text : "");
    put(out, ", ");
    out->failed |= !text;
    free(text);
    json_decref(string);
}

void print_opening(const Printer *p, Buffer *out, const char *name) {
    if (p->job->layout == LAYOUT_IDS) put(out, "[");
    if (!cli.json) return;
    put(out, "{");
    if (name) put_json_name(out, name);
    if (p->job->layout == LAYOUT_JSON) put(out, "\"tokens\": [");
}

static void put_count(const Printer *p, Buffer *out, const char *name, uint64_t count) {
    put_number(out, count, p->count_width);
    if (name && !p->job->lines) {
        put(out, " ");
        put_escaped(out, (Text){name, strlen(name)});
    }
    put(out, "\n");
}

void print_closing(const Printer *p, Buffer *out, const char *name, uint64_t count) {
    const TokenizeJob *job = p->job;
    if (cli.json) {
        put(out, job->layout == LAYOUT_JSON ? "], \"count\": " : "\"count\": ");
        put_number(out, count, 0);
        put(out, "}\n");
    } else if (job->layout == LAYOUT_COUNT) {
        put_count(p, out, name, count);
    } else if (job->layout == LAYOUT_IDS) {
        put(out, "]\n");
    } else if (job->layout == LAYOUT_COLOR ||
               (job->layout == LAYOUT_PIECES && (job->lines || job->n_files > 1))) {
        put(out, "\n");
    }
}

void print_total(const Printer *p, Buffer *out, uint64_t count) {
    const TokenizeJob *job = p->job;
    if (job->show_count && !cli.json) {
        put(out, "Total number of tokens: ");
        put_number(out, count, 0);
        put(out, "\n");
    } else if (job->layout == LAYOUT_COUNT && job->n_files > 1 && !job->lines && !cli.json) {
        put_count(p, out, "total", count);
    }
}
