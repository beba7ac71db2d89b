/* Threads take turns to read a part, and then tokenize and format it alone. Results queue up, and
 * whichever thread finishes the oldest writes it, so that no thread waits for a slower one. */
#include <pthread.h>
#include <stdlib.h>

#include "base/pool.h"
#include "tokenize/job.h"

enum { SPARE_RESULTS = 8, MIN_PART = 1 << 10, BEST_PART = 256 << 10, QUEUE_BYTES = 40 << 20 };

/* With --chunk, a part's output is written early once it has this size. */
enum { MAX_HELD_OUTPUT = 6 << 20 };

typedef struct Worker {
    Encoder *encoder;
    Buffer text;
} Worker;

typedef struct Result {
    Part part; /* its text is gone */
    Buffer out;
    uint64_t count;  /* of the tokens in `out` */
    size_t n_lines;  /* that are in `out`, or were skipped */
    size_t consumed; /* of the input */
    QuernError err;
    bool was_read, done;
} Result;

typedef struct Stream {
    const TokenizeJob *job;
    Printer printer;
    WordCache *cache;
    Worker *workers;
    Result *results; /* a ring */
    size_t n_results;

    pthread_mutex_t reading; /* guards these */
    Reader reader;
    uint64_t n_read;
    bool read_all;

    pthread_mutex_t writing; /* and these */
    pthread_cond_t room;
    uint64_t n_written, in_record, total;
    size_t n_lines; /* of the input that is being written */
    Buffer edge;
    bool skipped;
    _Atomic bool failed;
} Stream;

static QuernStatus format_chat(const Stream *s, Result *r, Text text, uint64_t *count,
                               QuernError *err) {
    ChatPrompt prompt;
    TRY(encode_chat(s->job->chat, text, &prompt, err));
    print_tokens(&s->printer, &r->out, (Encoded){.ids = prompt.ids, .count = prompt.n_ids}, 0,
                 true);
    r->count += *count = prompt.n_ids;
    qn_chat_prompt_free(&prompt);
    return QUERN_OK;
}

static QuernStatus format_chunk(const Stream *s, Worker *w, Result *r, Chunk chunk, size_t offset,
                                uint64_t *count, QuernError *err) {
    if (s->job->chat) return format_chat(s, r, chunk.text, count, err);
    Encoded tokens;
    TRY(qn_encode(w->encoder, chunk, &tokens, err));
    print_tokens(&s->printer, &r->out, tokens, offset, chunk.first);
    *count = tokens.count;
    const int32_t eos = qn_vocab_eos(s->job->vocab);
    size_t n_after;
    const int32_t *after = qn_vocab_affix(s->job->vocab, true, &n_after);
    const bool has_eos = s->job->flags & QUERN_ADD_SPECIAL && n_after && after[n_after - 1] == eos;
    if (chunk.last && s->job->append_eos && !has_eos) {
        const Range end = {chunk.text.size, chunk.text.size};
        print_tokens(&s->printer, &r->out, (Encoded){&eos, &end, 1}, offset,
                     chunk.first && !*count);
        ++*count;
    }
    r->count += *count;
    return QUERN_OK;
}

/* After a failure, `out` holds the lines before it. */
static QuernStatus format_lines(const Stream *s, Worker *w, Result *r, QuernError *err) {
    const Part *part = &r->part;
    for (size_t at = 0, size; at < part->chunk.text.size; at += size + 1, r->n_lines++) {
        uint8_t *line = w->text.data + at;
        const uint8_t *newline = memchr(line, '\n', part->chunk.text.size - at);
        size = newline ? (size_t)(newline - line) : part->chunk.text.size - at;
        const Text text = {(const char *)line, s->job->escape ? unescape(line, size) : size};
        if (s->job->chat && is_blank(text)) continue;
        const size_t before = r->out.size;
        uint64_t count;
        print_opening(&s->printer, &r->out, part->name);
        if (format_chunk(s, w, r, (Chunk){text, true, true}, 0, &count, err)) {
            r->out.size = before;
            return err->status;
        }
        print_closing(&s->printer, &r->out, part->name, count);
    }
    return QUERN_OK;
}

static void write_out(const Buffer *out, size_t skip) {
    if (out->size > skip) fwrite(out->data + skip, 1, out->size - skip, stdout);
}

/* Waits until a result that is not done is the oldest, and writes what it has so far. */
static void write_early(Stream *s, Result *r) {
    pthread_mutex_lock(&s->writing);
    while (r != &s->results[s->n_written % s->n_results]) pthread_cond_wait(&s->room, &s->writing);
    if (!s->failed) write_out(&r->out, 0);
    s->failed |= !flush_output();
    pthread_mutex_unlock(&s->writing);
    r->out.size = 0;
}

/* Small chunks, or a large overlap, make many times more output than there is text. */
static QuernStatus format_passages(Stream *s, Worker *w, Result *r, QuernError *err) {
    Chunker chunker;
    chunker_init(&chunker, &s->printer, w->encoder, &r->part);
    QuernStatus status;
    for (;;) {
        status = chunker_print(&chunker, &r->out, MAX_HELD_OUTPUT, err);
        if (status || chunker.done || s->failed) break;
        write_early(s, r);
    }
    chunker_free(&chunker);
    return status;
}

static QuernStatus format_part(Stream *s, Worker *w, Result *r, QuernError *err) {
    const Part *part = &r->part;
    uint64_t count;
    if (s->job->layout == LAYOUT_CHUNKS)
        TRY(format_passages(s, w, r, err));
    else if (part->whole_lines)
        TRY(format_lines(s, w, r, err));
    else
        TRY(format_chunk(s, w, r, part->chunk, part->offset, &count, err));
    return r->out.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static void write_edge(Stream *s) {
    write_out(&s->edge, 0);
    s->edge.size = 0;
}

/* Only here is it known how many tokens came before the part in its record. */
static QuernStatus write_part(Stream *s, const Result *r, QuernError *err) {
    const Part *part = &r->part;
    const bool has_edges = !part->whole_lines && s->job->layout != LAYOUT_CHUNKS;
    if (has_edges && (s->job->layout == LAYOUT_COUNT ? part->chunk.last : part->chunk.first)) {
        print_opening(&s->printer, &s->edge, part->name);
        write_edge(s);
    }
    write_out(&r->out, !part->chunk.first && !s->in_record ? separator_size(&s->printer) : 0);
    s->in_record += r->count;
    s->total += r->count;
    if (has_edges && part->chunk.last) {
        print_closing(&s->printer, &s->edge, part->name, s->in_record);
        write_edge(s);
    }
    if (part->chunk.last) s->in_record = 0;
    return s->edge.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* Only here is it known which line of its input a conversation is. */
static void blame_conversation(const Stream *s, Result *r) {
    char line[32];
    snprintf(line, sizeof(line), "line %zu", s->n_lines + 1);
    if (s->job->lines) qn_error_prefix(&r->err, line);
    qn_error_prefix(&r->err, r->part.source);
}

static void write_result(Stream *s, Result *r) {
    s->n_lines = (r->part.opens_input ? 0 : s->n_lines) + r->n_lines;
    if (r->err.status && !r->out.failed) write_out(&r->out, 0);
    if (r->err.status && r->was_read && s->job->chat) blame_conversation(s, r);
    const QuernStatus status = r->err.status ? r->err.status : write_part(s, r, &r->err);
    s->failed = !flush_output() || (status && !r->part.skipped);
    if (r->part.skipped) {
        s->skipped = true;
        s->total -= s->in_record;
        s->in_record = 0;
    }
    if (status)
        report_error(&r->err);
    else if (s->job->progress && r->consumed < s->job->total_size)
        progress_show("tokenizing", (double)r->consumed, (double)s->job->total_size);
}

static void hand_in(Stream *s, Result *result) {
    pthread_mutex_lock(&s->writing);
    result->done = true;
    for (Result *r; (r = &s->results[s->n_written % s->n_results])->done; s->n_written++) {
        if (!s->failed) write_result(s, r);
        r->done = false;
    }
    pthread_cond_broadcast(&s->room);
    pthread_mutex_unlock(&s->writing);
}

/* Returns NULL at the end of the input. */
static Result *read_next(Stream *s, Worker *w) {
    pthread_mutex_lock(&s->reading);
    pthread_mutex_lock(&s->writing);
    while (s->n_read - s->n_written == s->n_results) pthread_cond_wait(&s->room, &s->writing);
    pthread_mutex_unlock(&s->writing);

    Result *r = &s->results[s->n_read % s->n_results];
    bool found = false;
    r->err.status = QUERN_OK;
    if (!s->read_all) {
        const bool failed = read_part(&s->reader, w->encoder, &w->text, &r->part, &found, &r->err);
        s->read_all = !found || (failed && !r->part.skipped);
    }
    r->consumed = s->reader.consumed;
    s->n_read += found;
    pthread_mutex_unlock(&s->reading);
    return found ? r : NULL;
}

/* Returns when the input ends, something fails or the cache needs renewing. */
static void work(void *arg, int task, int thread) {
    (void)thread;
    Stream *s = arg;
    Worker *w = &s->workers[task];
    for (Result *r; !s->failed && !qn_words_is_full(s->cache) && (r = read_next(s, w));) {
        r->out.size = r->count = r->n_lines = 0;
        r->was_read = !r->err.status;
        if (r->was_read) r->err.status = format_part(s, w, r, &r->err);
        hand_in(s, r);
    }
}

/* A chunk ends with each part, so parts hold many, and their size does not depend on the threads.
 */
static size_t part_size_for_chunks(size_t max_tokens) {
    enum { LEAST = 1 << 20, MOST = 32 << 20, BYTES_PER_TOKEN = 128 };
    size_t size = LEAST;
    while (size < MOST && size < max_tokens * BYTES_PER_TOKEN) size *= 2;
    return size;
}

/* Parts are small enough for the queue to stay bounded when every byte is a token or a record. */
static size_t part_size(const TokenizeJob *job, size_t n_results) {
    if (job->layout == LAYOUT_CHUNKS) return part_size_for_chunks(job->chunks.max_tokens);
    const bool wordy = job->offsets || job->layout == LAYOUT_PIECES || job->layout == LAYOUT_COLOR;
    size_t longest_name = 0, size = BEST_PART;
    for (size_t i = 0; i < job->n_files; i++)
        longest_name = MAX(longest_name, strlen(job->files[i]));
    const size_t per_record = cli.json ? 48 + longest_name : 16;
    const size_t per_byte = (wordy ? 96 : 16) + (job->lines ? per_record : 0);
    while (size > MIN_PART && size * per_byte * n_results > QUEUE_BYTES) size /= 2;
    return size;
}

static QuernStatus run_stream(Stream *s, Pool **pool, QuernError *err) {
    const TokenizeJob *job = s->job;
    TRY(printer_init(&s->printer, job, err));
    const size_t n_results = job->threads == 1 ? 1 : job->threads + SPARE_RESULTS;
    s->results = calloc(n_results, sizeof(Result));
    if (!s->results) return FAIL_MEMORY(err);
    s->n_results = n_results;
    s->reader.part_size = part_size(job, n_results);
    TRY(qn_words_new(&s->cache, job->total_size, err));
    for (int i = 0; i < job->threads; i++)
        TRY(qn_encoder_new(&s->workers[i].encoder, job->vocab, s->cache, job->flags, err));
    TRY(qn_pool_new(pool, job->threads, err));
    for (;;) {
        qn_pool_run(*pool, job->threads, work, s);
        if (s->read_all || s->failed) break;
        TRY(qn_words_renew(s->cache, err));
    }
    progress_clear();
    if (!s->failed) print_total(&s->printer, &s->edge, s->total);
    write_edge(s);
    return s->edge.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

int encode_inputs(const TokenizeJob *job) {
    Worker workers[MAX_THREADS];
    memset(workers, 0, job->threads * sizeof(Worker));
    Stream s = {
        .job = job,
        .workers = workers,
        .reading = PTHREAD_MUTEX_INITIALIZER,
        .reader = {.job = job},
        .writing = PTHREAD_MUTEX_INITIALIZER,
        .room = PTHREAD_COND_INITIALIZER,
    };
    Pool *pool = NULL;
    QuernError err;
    const QuernStatus status = run_stream(&s, &pool, &err);
    qn_pool_free(pool);
    for (int i = 0; i < job->threads; i++) {
        qn_encoder_free(workers[i].encoder);
        free(workers[i].text.data);
    }
    for (size_t i = 0; i < s.n_results; i++) free(s.results[i].out.data);
    free(s.results);
    qn_words_free(s.cache);
    reader_free(&s.reader);
    printer_free(&s.printer);
    free(s.edge.data);
    if (status) return report_error(&err);
    return s.failed || s.skipped ? EXIT_FAILED : EXIT_OK;
}
