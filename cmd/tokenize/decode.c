/* Turns any of the tool's own listings of ids back into text, as a stream. A list can be far larger
 * than memory, so this picks the ids out of JSON without building it. */
#include <ctype.h>
#include <stdlib.h>

#include "tokenize/job.h"

enum { MAX_HELD = 32, FLUSH_SIZE = 1 << 16 };

typedef struct Decoder {
    const TokenizeJob *job;
    TextInput input;
    uint8_t block[1 << 16];
    const uint8_t *at, *end;
    size_t line;
    QuernError err;
    bool failed;

    Buffer out;
    int32_t held[MAX_HELD]; /* the latest ids, which may turn out to close the record */
    int32_t before[MAX_HELD], after[MAX_HELD];
    size_t n_held, n_before, n_after, n_opening, n_records;
    int32_t previous;
    bool in_record, in_text, line_ended;
} Decoder;

#define STOP(d, ...) ((d)->failed = (d)->failed || FAIL(&(d)->err, QUERN_ERR_FORMAT, __VA_ARGS__))

static int peek(Decoder *d) {
    if (d->at == d->end && !d->job->prompt && !d->failed) {
        size_t size = 0;
        d->failed = input_read(&d->input, d->block, sizeof(d->block), &size, &d->err);
        d->at = d->block;
        d->end = d->block + size;
    }
    return d->at == d->end || d->failed ? EOF : *d->at;
}

static int take(Decoder *d) {
    const int c = peek(d);
    d->at += c != EOF;
    d->line += c == '\n';
    return c;
}

static bool take_text(Decoder *d, const char *text) {
    for (; *text && peek(d) == (uint8_t)*text; text++) take(d);
    return !*text;
}

static void flush(Decoder *d) {
    if (d->out.size) fwrite(d->out.data, 1, d->out.size, stdout);
    d->out.size = 0;
    if (d->out.failed) STOP(d, "out of memory");
    if (!flush_output() && !d->failed) {
        d->failed = true;
        d->err.status = QUERN_OK; /* the cause is reported on the way out */
    }
}

static void write_token(Decoder *d, int32_t id) {
    const Text piece = qn_decode_token(d->job->vocab, d->previous, id);
    buffer_add(&d->out, piece.data, piece.size);
    if (piece.size) d->line_ended = piece.data[piece.size - 1] == '\n';
    d->previous = id;
    if (d->out.size >= FLUSH_SIZE) flush(d);
}

/* The tokens that encoding put around the text, and that decoding therefore leaves out. */
static size_t affix(const Decoder *d, bool after, int32_t ids[MAX_HELD]) {
    size_t count;
    const int32_t *own = qn_vocab_affix(d->job->vocab, after, &count);
    if (!(d->job->flags & QUERN_ADD_SPECIAL)) count = 0;
    memcpy(ids, own, count * sizeof(*ids));
    const int32_t eos = qn_vocab_eos(d->job->vocab);
    if (after && d->job->append_eos && (!count || ids[count - 1] != eos)) ids[count++] = eos;
    return count;
}

static void end_line(Decoder *d) {
    if (d->job->lines || !d->line_ended) buffer_add(&d->out, "\n", 1);
}

static void begin_record(Decoder *d) {
    if (d->in_record) return;
    if (d->n_records++ && !d->job->lines) end_line(d);
    d->in_record = true;
    d->in_text = d->line_ended = false;
    d->n_opening = 0;
    d->previous = -1;
}

static void end_record(Decoder *d) {
    if (!d->in_record) return;
    const bool closed =
        d->n_held == d->n_after && !memcmp(d->held, d->after, d->n_held * sizeof(int32_t));
    for (size_t i = 0; !closed && i < d->n_held; i++) write_token(d, d->held[i]);
    d->n_held = 0;
    d->in_record = false;
    if (d->job->lines) end_line(d);
}

static void add_id(Decoder *d, uint64_t id) {
    if (id >= (uint64_t)qn_vocab_size(d->job->vocab)) {
        STOP(d, "%s: id %llu: is outside the vocabulary of %d tokens", d->input.name,
             (unsigned long long)id, qn_vocab_size(d->job->vocab));
        return;
    }
    begin_record(d);
    if (!d->in_text && d->n_opening < d->n_before && d->before[d->n_opening] == (int32_t)id) {
        d->n_opening++;
        return;
    }
    d->in_text = true;
    d->held[d->n_held++] = (int32_t)id;
    if (d->n_held > d->n_after) {
        write_token(d, d->held[0]);
        for (size_t i = 0; i + 1 < d->n_held; i++) d->held[i] = d->held[i + 1];
        d->n_held--;
    }
    /* Binary output has no other mark between records. */
    if (d->job->layout == LAYOUT_BINARY && d->job->append_eos &&
        (int32_t)id == d->after[d->n_after - 1])
        end_record(d);
}

static void read_binary(Decoder *d) {
    while (peek(d) != EOF) {
        uint64_t id = 0;
        for (int i = 0; i < d->job->id_size; i++) {
            if (peek(d) == EOF) STOP(d, "%s: ends in the middle of an id", d->input.name);
            id |= (uint64_t)(take(d) & 0xff) << 8 * i;
        }
        if (!d->failed) add_id(d, id);
    }
}

static void unexpected(Decoder *d) {
    const int c = peek(d);
    if (c == EOF)
        STOP(d, "%s: line %zu: the list of ids is incomplete", d->input.name, d->line);
    else
        STOP(d,
             isgraph(c) ? "%s: line %zu: '%c' is not part of a list of ids"
                        : "%s: line %zu: the byte %#04x is not part of a list of ids",
             d->input.name, d->line, c);
}

static void read_id(Decoder *d) {
    uint64_t id = 0;
    for (int n = 0; n < 18 && isdigit(peek(d)); n++) id = id * 10 + (take(d) - '0');
    const int next = peek(d);
    if (next != EOF && !isspace(next) && next != ',' && next != ']' && next != '}')
        unexpected(d);
    else
        add_id(d, id);
}

static void skip_line(Decoder *d) {
    int c = 0;
    while (c != '\n' && c != '\r' && c != EOF) c = take(d);
    if (c == '\r') take_text(d, "\n");
}

/* Reads a JSON string, and returns whether it is a key that holds ids. */
static bool read_key(Decoder *d) {
    char text[8] = {0};
    size_t size = 0;
    take(d);
    for (int c; (c = take(d)) != '"' && c != EOF; size++) {
        if (c == '\\') take(d);
        if (size < sizeof(text) - 1) text[size] = (char)c;
    }
    while (isspace(peek(d))) take(d);
    return peek(d) == ':' && (!strcmp(text, "tokens") || !strcmp(text, "id"));
}

static bool is_structure(int c, bool in_list) {
    return isspace(c) || (c && strchr(in_list ? "[]," : "[],{}:", c));
}

/* One record: a list of ids, or an object with one under "tokens". */
static void read_json(Decoder *d) {
    const bool is_list = peek(d) == '[';
    bool wanted = is_list, found = is_list;
    size_t depth = 0;
    end_record(d);
    begin_record(d);
    do {
        const int c = peek(d);
        if (isdigit(c) && wanted) {
            read_id(d);
        } else if (c == '"' && !is_list) {
            const bool holds_ids = read_key(d);
            if (wanted && peek(d) != ':')
                STOP(d, "%s: line %zu: an id is a string", d->input.name, d->line);
            found |= wanted = holds_ids;
        } else if (c == EOF || (wanted && !is_structure(c, is_list))) {
            unexpected(d);
        } else {
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
            take(d);
        }
    } while (depth && !d->failed);
    if (!found) STOP(d, "%s: line %zu: the object has no \"tokens\"", d->input.name, d->line);
    if (!d->failed) end_record(d);
}

static void read_listing(Decoder *d) {
    bool blank = true, pieces = false;
    if (peek(d) == 0xef && !take_text(d, "\xef\xbb\xbf")) unexpected(d);
    for (int c; (c = peek(d)) != EOF;) {
        if (c == '\n') {
            /* An empty line closes a record of pieces, and with --lines any line is one. */
            if (blank && d->job->lines) begin_record(d);
            if (d->job->lines || (blank && pieces)) end_record(d);
            take(d);
            blank = true;
        } else if (isspace(c) || c == ',') {
            take(d);
        } else if (isdigit(c)) {
            read_id(d);
            blank = false;
        } else if (c == '[' || c == '{') {
            read_json(d);
            blank = false;
        } else if ((c == '-' && !blank && take_text(d, "-> ")) ||
                   (c == 'T' && take_text(d, "Total number of tokens:"))) {
            skip_line(d);
            blank = pieces = true;
        } else {
            unexpected(d);
        }
    }
}

static void read_ids(Decoder *d) {
    d->line = 1;
    (d->job->layout == LAYOUT_BINARY ? read_binary : read_listing)(d);
    if (!d->failed) end_record(d);
}

int decode_inputs(const TokenizeJob *job) {
    Decoder d = {.job = job, .input.name = "-p"};
    d.n_before = affix(&d, false, d.before);
    d.n_after = affix(&d, true, d.after);
    if (job->prompt) {
        d.at = (const uint8_t *)job->prompt;
        d.end = d.at + strlen(job->prompt);
        read_ids(&d);
    }
    for (size_t i = 0; i < job->n_files && !d.failed; i++) {
        d.failed = (job->layout == LAYOUT_BINARY ? input_open_raw
                                                 : input_open)(&d.input, job->files[i], &d.err);
        read_ids(&d);
        input_close(&d.input);
    }
    if (d.n_records > 1 && !job->lines && !d.failed) end_line(&d);
    flush(&d);
    free(d.out.data);
    if (d.failed && d.err.status) report_error(&d.err);
    return d.failed ? EXIT_FAILED : EXIT_OK;
}
