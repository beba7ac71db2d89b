/* Against a base, models are scored in rounds of as many as fit in memory, so that its logits are
 * read as few times as they can be. A base model runs in the first round alone. Otherwise each is a
 * round, with its own tokens. */
#include "job.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "base/output.h"
#include "common/corpus.h"
#include "common/outputs.h"
#include "model/embedding.h"
#include "plot.h"
#include "results.h"
#include "run/model.h"

/* What a context keeps for each token of the vocabulary: the logits of a step, twice. */
enum { BYTES_PER_LOGIT = 1024 };

typedef struct Loaded {
    QuernModel *model;
    QuernVocab *vocab;
    QuernContext *ctx;
} Loaded;

typedef struct ScoringRun {
    const PerplexityJob *job;
    Corpus corpus;
    Loaded base;
    LogitsReader recorded;
    Spool *spool; /* the base's logits, if there is more than one round */
    OutputFile *saved, *plot;
    uint32_t spelling; /* for that file */
    Chunks own;        /* from the base's vocabulary, or without a base the latest model's */
    Chunks *chunks;    /* those, or the logits file's */
    int32_t context;

    /* Each has room for every model. Results from n_results on are those of the round. */
    QuernContext **round;
    Result *results;
    Scores *scores;
    size_t n_round, n_results, round_bytes, budget;
    int32_t vocab_size;
    int status;
} ScoringRun;

static bool has_base(const PerplexityJob *job) {
    return job->base || job->recorded;
}

static Result measure_sizes(const Source *source) {
    const Gguf *gguf = qn_source_gguf(source);
    Result r = {0};
    for (const GgufTensor *t = gguf->tensors; t != gguf->tensors + gguf->n_tensors; t++) {
        r.bytes += t->size;
        r.n_weights += t->dims[0] * tensor_rows(t);
    }
    for (size_t i = 0; i < gguf->n_files; i++) r.file_bytes += gguf->files[i].size;
    if (!gguf->n_files) r.file_bytes = r.bytes;
    return r;
}

static void unload(Loaded *l) {
    quern_context_free(l->ctx);
    quern_vocab_close(l->vocab);
    quern_model_close(l->model);
    *l = (Loaded){0};
}

static QuernContextParams context_params(const ScoringRun *s) {
    QuernContextParams params = s->job->engine.context;
    params.length = s->context;
    return params;
}

QuernStatus check_positions(const QuernModel *model, const char *path, const char *what,
                            int32_t length, QuernError *err) {
    const Graph *g = qn_model_graph(model);
    if (g->kind == MODEL_ENCODER)
        return FAIL(err, QUERN_ERR_UNSUPPORTED, "%s: an encoder does not predict tokens", path);
    if (has_entry(g, ENTRY_ENCODER))
        return FAIL(err, QUERN_ERR_UNSUPPORTED,
                    "%s: an encoder-decoder answers a text, and does not predict it", path);
    if (g->max_positions && length > g->max_positions)
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: %s of %d tokens, but it has only %d positions",
                    path, what, length, g->max_positions);
    if (length > quern_model_context_length(model))
        report_warning("%s: %s of %d is longer than the %d that it was trained on", path, what,
                       length, quern_model_context_length(model));
    return QUERN_OK;
}

static QuernStatus start_context(const ScoringRun *s, Loaded *l, const char *path,
                                 QuernError *err) {
    const QuernStatus status = check_positions(l->model, path, "a context", s->context, err);
    if (status == QUERN_ERR_ARGUMENT && !s->job->stride)
        qn_error_hint(err, "give -c %d", qn_model_graph(l->model)->max_positions);
    TRY(status);
    QuernContextParams params = context_params(s);
    if (l == &s->base) params.bf16_inputs = false; /* a reference is never rounded */
    return quern_context_new(&l->ctx, l->model, &params, err);
}

static QuernStatus cut_text(const ScoringRun *s, Chunks *chunks, const QuernVocab *vocab,
                            QuernError *err) {
    const ChunkParams params = {s->context, s->job->max_chunks, .minimum = 2,
                                .stride = s->job->stride, .keep_newline = s->job->text_is_raw};
    const Text text = {s->corpus.text, s->corpus.size};
    qn_chunks_free(chunks);
    return qn_chunks_cut(chunks, vocab, text, s->corpus.name, &params, err);
}

/* Two models can be compared if the text's tokens mean the same to both. */
static QuernStatus check_spellings(const ScoringRun *s, const QuernVocab *vocab, const char *path,
                                   QuernError *err) {
    for (size_t i = 0; i < chunks_span(s->chunks); i++) {
        const int32_t id = s->chunks->tokens[i];
        size_t size, base_size;
        const char *text = quern_token_text(vocab, id, &size);
        const char *base_text = quern_token_text(s->base.vocab, id, &base_size);
        if (size != base_size || (size && memcmp(text, base_text, size) != 0))
            return FAIL(err, QUERN_ERR_ARGUMENT, "%s: token %d is not spelled as in %s", path, id,
                        s->job->base);
    }
    return QUERN_OK;
}

static QuernStatus check_recorded_text(ScoringRun *s, const QuernVocab *vocab, const char *path,
                                       QuernError *err) {
    TRY(cut_text(s, &s->own, vocab, err));
    const size_t size = (size_t)s->chunks->count * s->context * sizeof(int32_t);
    if (s->own.count >= s->chunks->count && !memcmp(s->own.tokens, s->chunks->tokens, size))
        return QUERN_OK;
    qn_error_set(err, QUERN_ERR_ARGUMENT, "%s: its tokens for %s are not those in %s", path,
                 s->corpus.name, s->recorded.name);
    qn_error_hint(err, "a logits file holds its own text, so -f can be left out");
    return QUERN_ERR_ARGUMENT;
}

/* Settles the tokens that a model will be scored on, before the time that loading takes. */
static QuernStatus choose_tokens(ScoringRun *s, const QuernVocab *vocab, const char *path,
                                 QuernError *err) {
    if (s->job->base) return check_spellings(s, vocab, path, err);
    if (!s->job->recorded) return cut_text(s, &s->own, vocab, err);
    if (!qn_logits_suit(&s->recorded, vocab))
        return FAIL(err, QUERN_ERR_ARGUMENT, "%s: its tokens are not spelled as in %s", path,
                    s->recorded.name);
    if (s->recorded.format == LOGITS_LLAMA && !s->n_round) s->chunks->bos = qn_opening_token(vocab);
    return s->job->text ? check_recorded_text(s, vocab, path, err) : QUERN_OK;
}

static QuernStatus open_saved(ScoringRun *s, const Source *source, const QuernVocab *vocab,
                              QuernError *err) {
    s->spelling = qn_logits_spelling(s->chunks, vocab);
    Buffer ids = {0};
    buffer_add(&ids, (FileId[]){s->corpus.id, s->recorded.id}, 2 * sizeof(FileId));
    if (s->job->base) add_model_files(&ids, qn_model_source(s->base.model));
    const QuernStatus status =
        ids.failed ? FAIL_MEMORY(err)
                   : open_model_output(&s->saved, s->job->saved, source, (FileId *)ids.data,
                                       BUFFER_COUNT(ids, FileId), err);
    free(ids.data);
    return status;
}

/* A model that does not open is reported in its turn. */
static void add_files_of(Buffer *ids, const char *path) {
    Source *source;
    FileId id;
    if (!path) return;
    if (qn_file_id(&id, path)) buffer_add(ids, &id, sizeof(id));
    if (qn_source_open(&source, path, 0, NULL)) return;
    add_model_files(ids, source);
    qn_source_close(source);
}

static QuernStatus open_plot(ScoringRun *s, QuernError *err) {
    Buffer ids = {0};
    buffer_add(&ids, (FileId[]){s->corpus.id, s->recorded.id}, 2 * sizeof(FileId));
    add_files_of(&ids, s->job->base);
    for (size_t i = 0; i < s->job->n_models; i++) add_files_of(&ids, s->job->models[i].path);
    const QuernStatus status = ids.failed
                                   ? FAIL_MEMORY(err)
                                   : qn_output_open(&s->plot, s->job->plot, (FileId *)ids.data,
                                                    BUFFER_COUNT(ids, FileId), err);
    free(ids.data);
    return status;
}

QuernStatus open_decoder(Source **source, const char *path, QuernError *err) {
    TRY(open_model_source(source, path, err));
    const QuernStatus status = qn_source_need_decoder(*source, err);
    if (status) qn_source_close(*source);
    return status;
}

/* Takes over the source. */
static QuernStatus load(ScoringRun *s, Loaded *l, Source *source, const char *path,
                        QuernError *err) {
    QuernStatus status = open_model_vocab(&l->vocab, path, err);
    if (!status) status = choose_tokens(s, l->vocab, path, err);
    if (!status && s->job->saved) status = open_saved(s, source, l->vocab, err);
    if (status) {
        qn_source_close(source);
        return status;
    }
    const QuernContextParams expected = context_params(s);
    TRY(load_model(&l->model, source, s->job->engine.model, &expected, err));
    TRY(start_context(s, l, path, err));
    const int32_t size = quern_model_vocab_size(l->model);
    if (!has_base(s->job)) s->vocab_size = size;
    if (size == s->vocab_size) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: it has %d tokens, but %s has %d", path, size,
                s->job->base ? s->job->base : s->recorded.name, s->vocab_size);
}

static QuernStatus open_recorded(ScoringRun *s, QuernError *err) {
    const PerplexityJob *job = s->job;
    qn_logits_close(&s->recorded);
    TRY(qn_logits_open(&s->recorded, job->recorded, err));
    s->chunks = &s->recorded.chunks;
    if (job->max_chunks > 0) s->chunks->count = MIN(s->chunks->count, job->max_chunks);
    if (!s->context) s->context = s->chunks->length;
    s->vocab_size = s->recorded.vocab_size;
    if (s->context == s->chunks->length) return QUERN_OK;
    return FAIL(err, QUERN_ERR_ARGUMENT, "%s: it was made with a context of %d, not %d",
                s->recorded.name, s->chunks->length, s->context);
}

static QuernStatus open_base(ScoringRun *s, QuernError *err) {
    const char *path = s->job->base;
    Source *source;
    TRY(open_model_vocab(&s->base.vocab, path, err));
    TRY(cut_text(s, &s->own, s->base.vocab, err));
    TRY(open_decoder(&source, path, err));
    QuernModelParams params = s->job->engine.model;
    params.n_adapters = 0; /* so that their effect can be measured */
    const QuernContextParams expected = context_params(s);
    TRY(load_model(&s->base.model, source, params, &expected, err));
    s->vocab_size = quern_model_vocab_size(s->base.model);
    return start_context(s, &s->base, path, err);
}

static void show_progress(void *arg, size_t done, size_t total) {
    const ScoringRun *s = arg;
    progress_show(s->n_round > 1 ? "scoring" : s->results[s->n_results].model, (double)done,
                  (double)total);
}

static void show_running(void *arg, int32_t index, Estimate loss) {
    const ScoringRun *s = arg;
    progress_clear();
    print_running(s->chunks, index, loss, s->job->running);
    flush_output();
}

static QuernStatus score_round(ScoringRun *s, QuernError *err) {
    const PerplexityJob *job = s->job;
    const ScoreParams params = {
        .chunks = s->chunks,
        .tested = s->round,
        .n_tested = (int)s->n_round,
        .vocab_size = s->vocab_size,
        .base = s->base.ctx,
        .recorded = job->recorded ? &s->recorded : NULL,
        .spool = s->spool,
        .saved = s->saved,
        .saved_format = job->saved_format,
        .spelling = s->spelling,
        .batch = job->engine.batch,
        /* The bar would erase a list's unfinished line. */
        .progress = job->running == RUNNING_LIST ? NULL : show_progress,
        .chunk_scored = job->running == RUNNING_NONE ? NULL : show_running,
        .arg = s,
    };
    if (!s->n_round) return QUERN_OK;
    TRY(qn_score(&params, s->scores, err));
    if (s->saved) TRY(qn_output_commit(s->saved, err));

    const Result *pending = s->results + s->n_results;
    for (size_t i = 0; i < s->n_round; i++) {
        Result result = pending[i];
        result.scores = s->scores[i];
        if (result.scores.finite)
            s->results[s->n_results++] = result;
        else
            s->status = report_failure("%s: its logits are not finite", result.model);
        quern_context_free(s->round[i]);
    }
    s->n_round = s->round_bytes = 0;
    return QUERN_OK;
}

/* Scores a round that others will follow, and lets the base go if its logits could be kept. */
static QuernStatus score_and_spool(ScoringRun *s, QuernError *err) {
    const char *folder = getenv("TMPDIR");
    QuernError failure;
    if (!folder || !*folder) folder = "/var/tmp"; /* /tmp is often in memory */
    const bool opened = !qn_spool_open(&s->spool, folder, s->vocab_size, &failure);
    TRY(score_round(s, err));
    if (opened && !qn_spool_rewind(s->spool, &failure)) {
        report_detail("%s: its logits are kept in %s for the other models", s->job->base, folder);
        quern_context_free(s->base.ctx);
        quern_model_close(s->base.model);
        s->base = (Loaded){.vocab = s->base.vocab};
        return QUERN_OK;
    }
    report_warning("%s; so the base runs again. TMPDIR names another folder for its logits",
                   failure.message);
    qn_spool_close(s->spool);
    s->spool = NULL;
    return QUERN_OK;
}

static bool round_is_full(const ScoringRun *s, size_t bytes) {
    if (!s->n_round || (s->job->recorded && !s->recorded.is_regular)) return false;
    return !has_base(s->job) || s->round_bytes + bytes > s->budget;
}

/* A model that cannot be scored is reported, and does not stop the others. */
static QuernStatus take_model(ScoringRun *s, const ModelName *name, QuernError *err) {
    Source *source;
    if (!name->path || open_decoder(&source, name->path, err)) {
        s->status = name->path ? report_error(err) : EXIT_FAILED;
        return QUERN_OK;
    }
    Result result = measure_sizes(source);
    if (round_is_full(s, result.bytes)) {
        QuernStatus status = s->base.ctx ? score_and_spool(s, err) : score_round(s, err);
        if (!status && s->job->recorded) status = open_recorded(s, err);
        if (status) {
            qn_source_close(source);
            return status;
        }
    }
    Loaded l = {0};
    if (load(s, &l, source, name->path, err)) {
        s->status = report_error(err);
    } else {
        s->round_bytes += result.bytes + (size_t)s->vocab_size * BYTES_PER_LOGIT +
                          qn_model_cache_bytes(l.model, &s->job->engine.context, s->context);
        result.model = name->label;
        result.context = s->context;
        result.n_chunks = s->chunks->count;
        s->results[s->n_results + s->n_round] = result;
        s->round[s->n_round++] = l.ctx;
        l.ctx = NULL;
    }
    unload(&l);
    return QUERN_OK;
}

static QuernStatus score_all(ScoringRun *s, QuernError *err) {
    const PerplexityJob *job = s->job;
    s->round = calloc(job->n_models, sizeof(*s->round));
    s->results = calloc(job->n_models, sizeof(*s->results));
    s->scores = calloc(job->n_models, sizeof(*s->scores));
    if (!s->round || !s->results || !s->scores) return FAIL_MEMORY(err);
    if (job->text) TRY(corpus_read(&s->corpus, job->text, err));
    if (job->recorded) TRY(open_recorded(s, err));
    if (job->plot) TRY(open_plot(s, err));
    if (job->base) TRY(open_base(s, err));
    s->budget = qn_memory_available() / 2;
    for (size_t i = 0; i < job->n_models; i++) TRY(take_model(s, &job->models[i], err));
    return score_round(s, err);
}

static int report(const ScoringRun *s) {
    const PerplexityJob *job = s->job;
    QuernError err;
    progress_clear();
    if (s->n_results && job->saved && qn_is_stdout(job->saved))
        report_note("PPL = %.4f", s->results->scores.perplexity.value);
    else if (print_results(s->results, s->n_results, has_base(job), job->n_models > 1, &err))
        return report_error(&err);

    int status = s->status;
    const char *base = job->base ? job->base : job->recorded;
    if (s->plot && s->n_results && write_plot(s->plot, s->results, s->n_results, base, &err))
        status = report_error(&err);
    for (const Result *r = s->results; r < s->results + s->n_results; r++) {
        if (job->max_divergence < 0 || r->scores.divergence.value <= job->max_divergence) continue;
        report_failure("%s: a mean KL divergence of %g is above the limit of %g", r->model,
                       r->scores.divergence.value, job->max_divergence);
        if (!status) status = EXIT_CHECK;
    }
    return status;
}

int run_job(const PerplexityJob *job) {
    ScoringRun s = {.job = job, .chunks = &s.own, .context = job->context};
    QuernError err;
    if (score_all(&s, &err)) s.status = report_error(&err);
    const int status = report(&s);

    for (size_t i = 0; i < s.n_round; i++) quern_context_free(s.round[i]);
    unload(&s.base);
    qn_spool_close(s.spool);
    qn_output_close(s.saved);
    qn_output_close(s.plot);
    qn_logits_close(&s.recorded);
    qn_chunks_free(&s.own);
    free(s.corpus.text);
    free(s.round);
    free(s.results);
    free(s.scores);
    return status;
}
