/* --chunk: a part of the input as JSON lines, one for each passage. */
#include <stdlib.h>

#include "tokenize/job.h"
#include "tokenizer/unicode.h"

typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint64_t Halves __attribute__((vector_size(16)));

/* The size of the start of a text that is valid UTF-8. */
static size_t valid_size(Text text) {
    const uint8_t *data = (const uint8_t *)text.data;
    size_t at = 0;
    while (at < text.size) {
        Halves block = {-1, -1};
        if (at + sizeof(block) <= text.size) memcpy(&block, data + at, sizeof(block));
        const size_t end = MIN(at + sizeof(block), text.size);
        if (!((block[0] | block[1]) & 0x8080808080808080)) at = end;
        for (Char c; at < end; at += c.size)
            if (is_invalid(c = read_char(data + at, text.size - at))) return at;
    }
    return at;
}

/* Copies sixteen bytes, and returns how many of the first of them JSON takes as they are. Like the
 * other tools we escape DEL and the C1 controls too, since terminals obey them. */
static size_t copy_plain(char *to, const uint8_t *from) {
    Bytes v;
    memcpy(&v, from, sizeof(v));
    memcpy(to, &v, sizeof(v));
    const Halves odd = (Halves)((v < ' ') | (v == '"') | (v == '\\') | (v == 0x7f) | (v == 0xc2));
    if (!(odd[0] | odd[1])) return sizeof(v);
    return odd[0] ? __builtin_ctzll(odd[0]) / 8 : 8 + __builtin_ctzll(odd[1]) / 8;
}

/* Jansson would take longer over this than the tokenizer does. */
static void put_string(Buffer *out, Text text) {
    static const char named[256] = {
        ['\t'] = 't', ['\n'] = 'n', ['\r'] = 'r', ['"'] = '"', ['\\'] = '\\'};
    const uint8_t *from = (const uint8_t *)text.data, *end = from + text.size;
    char *start = buffer_room(out, 6 * text.size + sizeof(Bytes)), *to = start;
    if (!start) return;
    while (from < end) {
        if (end - from > (ptrdiff_t)sizeof(Bytes)) {
            const size_t n_plain = copy_plain(to, from);
            from += n_plain;
            to += n_plain;
            if (n_plain == sizeof(Bytes)) continue;
        }
        const bool is_c1 = from[0] == 0xc2 && from[1] < 0xa0;
        from += is_c1;
        const uint8_t byte = *from++;
        if (named[byte]) {
            *to++ = '\\';
            *to++ = named[byte];
        } else if (byte < ' ' || byte == 0x7f || is_c1) {
            to += sprintf(to, "\\u%04x", byte);
        } else {
            *to++ = (char)byte;
        }
    }
    out->size += to - start;
}

static void print_passage(const Chunker *c, Buffer *out, Passage passage) {
    const size_t offset = c->part->offset;
    buffer_add(out, c->opening.data, c->opening.size);
    put(out, "\"text\": \"");
    put_string(out, (Text){c->divider.text.data + passage.start, passage.end - passage.start});
    put(out, "\", \"start\": ");
    put_number(out, offset + passage.start, 0);
    put(out, ", \"end\": ");
    put_number(out, offset + passage.end, 0);
    put(out, ", \"n_tokens\": ");
    put_number(out, passage.n_tokens, 0);
    put(out, "}\n");
}

void chunker_init(Chunker *c, const Printer *printer, Encoder *encoder, const Part *part) {
    const Text valid = {part->chunk.text.data, valid_size(part->chunk.text)};
    *c = (Chunker){.part = part,
                   .divider = {.encoder = encoder,
                               .text = valid,
                               .limits = printer->job->chunks,
                               .covered = part->n_repeated}};
    put(&c->opening, "{");
    if (part->name) put_json_name(&c->opening, part->name);
}

void chunker_free(Chunker *c) {
    qn_divider_free(&c->divider);
    free(c->opening.data);
}

static QuernStatus blame_byte(const Chunker *c, QuernError *err) {
    char place[PATH_MAX + 32];
    snprintf(place, sizeof(place), "%s: byte %zu", c->part->source,
             c->part->offset + c->divider.covered);
    qn_error_prefix(err, place);
    return err->status;
}

QuernStatus chunker_print(Chunker *c, Buffer *out, size_t enough, QuernError *err) {
    Divider *d = &c->divider;
    const bool is_valid = d->text.size == c->part->chunk.text.size;
    const size_t next_part = is_valid && !c->part->chunk.last ? c->part->next_start : SIZE_MAX;
    while (d->covered < d->text.size && d->start < next_part) {
        if (out->failed || c->opening.failed) return FAIL_MEMORY(err);
        if (out->size >= enough) return QUERN_OK;
        Passage passage;
        const QuernStatus status = qn_next_passage(d, &passage, err);
        if (status == QUERN_ERR_FULL) qn_error_hint(err, "raise --chunk");
        if (status) return blame_byte(c, err);
        print_passage(c, out, passage);
    }
    c->done = true;
    if (is_valid) return QUERN_OK;
    d->covered = d->text.size;
    qn_error_set(err, QUERN_ERR_FORMAT, "0x%02x is not UTF-8 here, so JSON cannot hold it",
                 (uint8_t)d->text.data[d->covered]);
    qn_error_hint(err, "convert the text with iconv, or drop such bytes with iconv -c");
    return blame_byte(c, err);
}
