/* Reading text in parts of a bounded size. */
#include <ctype.h>
#include <stdlib.h>

#include "tokenize/job.h"

enum { MAX_PART = 64 << 20 };

/* Reads the character or escape at the start of the text, and returns its size. */
static size_t read_escape(const uint8_t *text, size_t size, uint8_t *byte) {
    static const char names[] = "nrt'\"\\", values[] = "\n\r\t'\"\\";
    *byte = text[0];
    if (text[0] != '\\' || size < 2) return 1;
    const char *name = memchr(names, text[1], sizeof(names) - 1);
    if (name) {
        *byte = values[name - names];
        return 2;
    }
    if (size < 4 || text[1] != 'x' || !isxdigit(text[2]) || !isxdigit(text[3])) return 1;
    *byte = strtol((const char[]){text[2], text[3], 0}, NULL, 16);
    return 4;
}

/* Stops before the last `*n_raw` bytes or a little into them, and keeps the rest as it is. */
static size_t unescape_most(uint8_t *text, size_t size, size_t *n_raw) {
    size_t in = 0, out = 0;
    while (in + *n_raw < size) {
        uint8_t byte;
        in += read_escape(text + in, size - in, &byte);
        text[out++] = byte;
    }
    *n_raw = size - in;
    memmove(text + out, text + in, *n_raw);
    return out + *n_raw;
}

size_t unescape(uint8_t *text, size_t size) {
    return unescape_most(text, size, &(size_t){0});
}

static QuernStatus open_next(Reader *r, QuernError *err) {
    const TokenizeJob *job = r->job;
    const size_t index = r->next_file++;
    r->held.size = r->n_raw = r->offset = r->n_repeated = 0;
    r->in_record = false;
    r->ended = job->prompt;
    if (job->prompt) {
        buffer_add(&r->held, job->prompt, r->n_raw = strlen(job->prompt));
        return QUERN_OK;
    }
    r->name = job->named ? job->files[index] : NULL;
    input_close(&r->input);
    return input_open(&r->input, job->files[index], err);
}

/* Reads until the text has `size` bytes or the input ends. */
static QuernStatus fill(Reader *r, Buffer *text, size_t size, QuernError *err) {
    const size_t start = text->size - r->n_raw, wanted = size - MIN(size, text->size);
    uint8_t *room = buffer_room(text, wanted);
    if (!room) return FAIL_MEMORY(err);
    if (wanted && !r->ended) {
        size_t got;
        TRY(input_read(&r->input, room, wanted, &got, err));
        text->size += got;
        r->consumed += got;
        r->ended = got < wanted;
    }
    /* Lines are found first and unescaped later, so that \n can stand inside one. */
    const bool escapes = r->job->escape && !r->job->lines;
    r->n_raw = escapes && !r->ended ? 3 : 0;
    if (escapes)
        text->size = start + unescape_most(text->data + start, text->size - start, &r->n_raw);
    return QUERN_OK;
}

/* Settles how much of the text the part takes. *used stays 0 if more must be read first. */
static QuernStatus choose_end(const Reader *r, Encoder *encoder, Part *part, size_t *used,
                              QuernError *err) {
    Text *text = &part->chunk.text;
    const char *newline = !r->job->lines ? NULL
                          : r->in_record ? memchr(text->data, '\n', text->size)
                                         : text_find_last(*text, '\n');
    if (newline || r->ended) {
        part->chunk.last = true;
        part->whole_lines = r->job->lines && !r->in_record;
        *used = newline ? (size_t)(newline + 1 - text->data) : text->size;
        text->size = *used - (newline && !part->whole_lines);
    } else if (r->job->layout == LAYOUT_CHUNKS) {
        const Divider divider = {.encoder = encoder, .text = *text, .limits = r->job->chunks};
        TRY(qn_find_seam(&divider, &text->size, used, err));
        part->next_start = *used;
    } else if (!r->job->chat && (!r->job->lines || !r->job->escape)) {
        TRY(qn_find_cut(encoder, part->chunk, used, err));
        text->size = *used;
    }
    return QUERN_OK;
}

static QuernStatus take_part(Reader *r, Encoder *encoder, Buffer *text, Part *part,
                             QuernError *err) {
    text->size = 0;
    buffer_add(text, r->held.data, r->held.size);
    size_t used = 0;
    for (size_t size = r->part_size;; size *= 2) {
        if (text->failed || r->held.failed) return FAIL_MEMORY(err);
        if (size > MAX_PART && r->job->chat)
            return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: a conversation may have at most %d MiB",
                        r->input.name, MAX_PART >> 20);
        if (size > MAX_PART)
            return FAIL(err, QUERN_ERR_UNSUPPORTED,
                        "%s: has no place to divide it in the %d MiB from byte %zu of a %s",
                        r->input.name, MAX_PART >> 20, r->offset, r->job->lines ? "line" : "text");
        TRY(fill(r, text, size, err));
        const Chunk chunk = {
            {(const char *)text->data, text->size - r->n_raw}, !r->in_record, false};
        *part = (Part){.chunk = chunk,
                       .name = r->name,
                       .source = r->job->prompt ? "-p" : r->input.name,
                       .offset = r->offset,
                       .n_repeated = r->n_repeated};
        TRY(choose_end(r, encoder, part, &used, err));
        if (used || r->ended) break;
    }
    r->held.size = 0;
    buffer_add(&r->held, text->data + used, text->size - used);
    r->in_record = !part->chunk.last;
    r->n_repeated = r->in_record ? part->chunk.text.size - used : 0;
    r->offset = r->in_record ? r->offset + used : 0;
    r->open = !r->ended || r->held.size;
    return r->held.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

QuernStatus read_part(Reader *r, Encoder *encoder, Buffer *text, Part *part, bool *found,
                      QuernError *err) {
    const TokenizeJob *job = r->job;
    *found = r->open || r->next_file < (job->prompt ? 1 : job->n_files);
    if (!*found) return QUERN_OK;
    const bool was_open = r->open;
    const QuernStatus opening = was_open ? QUERN_OK : open_next(r, err);
    const QuernStatus status = opening ? opening : take_part(r, encoder, text, part, err);
    part->opens_input = !was_open;
    /* A count can leave out a damaged file, as wc does. A listing would be left half written. */
    part->skipped = opening || (status && job->layout == LAYOUT_COUNT && !job->lines);
    if (status) r->open = false;
    return status;
}

void reader_free(Reader *r) {
    input_close(&r->input);
    free(r->held.data);
}
