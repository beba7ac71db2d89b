/* Each thread in turn reads a part, tokenizes and formats it alone, and waits to write it in order.
 */
#include <pthread.h>
#include <stdlib.h>

#include "base/pool.h"
#include "tokenize/job.h"

typedef struct Worker {
    _Alignas(64) Encoder *encoder;
    Buffer text, out;
    uint64_t count; /* of the tokens in `out` */
} Worker;

typedef struct Stream {
    const Job *job;
    Printer printer;
    WordCache *cache;
    Worker *workers;

    pthread_mutex_t reading; /* guards these */
    Reader reader;
    uint64_t n_read;
    bool read_all;

    pthread_mutex_t writing; /* and these */
    pthread_cond_t turn;
    uint64_t n_written, in_record, total;
    Buffer edge;
    _Atomic bool failed;
} Stream;

static QuernStatus format_chunk(const Stream *s, Worker *w, Chunk chunk, size_t offset,
                                uint64_t *count, QuernError *err) {
    Encoded tokens;
    TRY(qn_encode(w->encoder, chunk, &tokens, err));
    print_tokens(&s->printer, &w->out, tokens, offset, chunk.first);
    *count = tokens.count;
    const int32_t eos = qn_vocab_eos(s->job->vocab);
    size_t n_after;
    const int32_t *after = qn_vocab_affix(s->job->vocab, true, &n_after);
    const bool has_eos = s->job->flags & QUERN_ADD_SPECIAL && n_after && after[n_after - 1] == eos;
    if (chunk.last && s->job->append_eos && !has_eos) {
        const Range end = {chunk.text.size, chunk.text.size};
        print_tokens(&s->printer, &w->out, (Encoded){&eos, &end, 1}, offset,
                     chunk.first && !*count);
        ++*count;
    }
    w->count += *count;
    return QUERN_OK;
}

static QuernStatus format_part(const Stream *s, Worker *w, const Part *part, QuernError *err) {
    uint64_t count;
    w->out.size = w->count = 0;
    if (!part->whole_lines) TRY(format_chunk(s, w, part->chunk, part->offset, &count, err));
    for (size_t at = 0, size; part->whole_lines && at < part->chunk.text.size; at += size + 1) {
        uint8_t *line = w->text.data + at;
        const uint8_t *newline = memchr(line, '\n', part->chunk.text.size - at);
        size = newline ? (size_t)(newline - line) : part->chunk.text.size - at;
        const Text text = {(const char *)line, s->job->escape ? unescape(line, size) : size};
        print_opening(&s->printer, &w->out, part->name);
        TRY(format_chunk(s, w, (Chunk){text, true, true}, 0, &count, err));
        print_closing(&s->printer, &w->out, part->name, count);
    }
    return w->out.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

static void write_out(const Buffer *out, size_t skip) {
    if (out->size > skip) fwrite(out->data + skip, 1, out->size - skip, stdout);
}

static void write_edge(Stream *s) {
    write_out(&s->edge, 0);
    s->edge.size = 0;
}

/* Only here is it known how many tokens came before the part in its record. */
static QuernStatus write_part(Stream *s, const Worker *w, const Part *part, QuernError *err) {
    if (!part->whole_lines && part->chunk.first) {
        print_opening(&s->printer, &s->edge, part->name);
        write_edge(s);
        s->in_record = 0;
    }
    write_out(&w->out, !part->chunk.first && !s->in_record ? separator_size(&s->printer) : 0);
    s->in_record += w->count;
    s->total += w->count;
    if (!part->whole_lines && part->chunk.last) {
        print_closing(&s->printer, &s->edge, part->name, s->in_record);
        write_edge(s);
    }
    return s->edge.failed ? FAIL_MEMORY(err) : QUERN_OK;
}

/* Returns when the input ends, something fails or the cache needs renewing. */
static void work(void *arg, int task, int thread) {
    (void)thread;
    Stream *s = arg;
    Worker *w = &s->workers[task];
    while (!s->failed && !qn_words_is_full(s->cache)) {
        QuernError err;
        Part part;
        bool found = false;
        pthread_mutex_lock(&s->reading);
        QuernStatus status = s->read_all
                                 ? QUERN_OK
                                 : read_part(&s->reader, w->encoder, &w->text, &part, &found, &err);
        s->read_all = status || !found;
        const uint64_t number = s->n_read;
        const size_t consumed = s->reader.consumed;
        s->n_read += found;
        pthread_mutex_unlock(&s->reading);
        if (!found) return;
        if (!status) status = format_part(s, w, &part, &err);

        pthread_mutex_lock(&s->writing);
        while (s->n_written != number) pthread_cond_wait(&s->turn, &s->writing);
        if (!s->failed) {
            if (!status) status = write_part(s, w, &part, &err);
            s->failed = !flush_output() || status;
            if (status)
                report_error(&err);
            else if (s->job->progress && consumed < s->job->total_size)
                progress_show("tokenizing", (double)consumed, (double)s->job->total_size);
        }
        s->n_written++;
        pthread_cond_broadcast(&s->turn);
        pthread_mutex_unlock(&s->writing);
    }
}

static QuernStatus run_stream(Stream *s, Pool **pool, QuernError *err) {
    const Job *job = s->job;
    printer_init(&s->printer, job);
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

int encode_inputs(const Job *job) {
    Worker workers[MAX_THREADS];
    memset(workers, 0, job->threads * sizeof(Worker));
    Stream s = {
        .job = job,
        .workers = workers,
        .reading = PTHREAD_MUTEX_INITIALIZER,
        .reader = {.job = job},
        .writing = PTHREAD_MUTEX_INITIALIZER,
        .turn = PTHREAD_COND_INITIALIZER,
    };
    Pool *pool = NULL;
    QuernError err;
    const QuernStatus status = run_stream(&s, &pool, &err);
    qn_pool_free(pool);
    for (int i = 0; i < job->threads; i++) {
        qn_encoder_free(workers[i].encoder);
        free(workers[i].text.data);
        free(workers[i].out.data);
    }
    qn_words_free(s.cache);
    reader_free(&s.reader);
    free(s.edge.data);
    if (status) return report_error(&err);
    return s.failed || s.reader.skipped_file ? EXIT_FAILED : EXIT_OK;
}
