/* Runs the models over each chunk a step at a time, scores each position, and sums up. */
#include "study/perplexity.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/math.h"
#include "run/context.h"

/* Positions whose logits are held at once; the engine computes as many in a pass. */
enum { STEP = 128 };

const double qn_percentiles[N_PERCENTILES] = {100, 99.9, 99, 95, 90, 50, 10, 5, 1, 0.1, 0};
const double qn_change_percentiles[N_CHANGE_PERCENTILES] = {100, 99.9, 99, 95, 90,  75, 50,
                                                            25,  10,   5,  1,  0.1, 0};

/* One model at one position. */
typedef struct Score {
    float next_logprob, base_next_logprob, divergence;
    float rank; /* what the scores are being sorted by */
    bool same_top;
} Score;

typedef enum ErrorKind {
    NO_ERROR,
    BASE_NOT_FINITE,
    SAVED_NOT_FINITE,
    DAMAGED,
    NO_MEMORY
} ErrorKind;

/* The records of a step. */
typedef struct Records {
    RecordCodec *codec;
    uint8_t *bytes;
    size_t limit, sizes[STEP];
} Records;

typedef struct Scorer {
    const ScoreParams *p;
    Pool *pool;
    int32_t *tokens;
    bool *wanted;
    Score *scores; /* `total` for each model */
    size_t total, done;
    Records read, written;
    float *spooled; /* a step's logits, if they are read from a spool */

    /* The step being scored. */
    int32_t first_position, first_row;
    BaseRow bases[STEP];
    ErrorKind errors[STEP];
} Scorer;

static Softmax softmax_at(const Scorer *s, const QuernContext *ctx, int index) {
    return qn_softmax(quern_logits(ctx, s->first_row + index), s->p->vocab_size);
}

static ErrorKind find_base(Scorer *s, int index, int thread, int32_t next, BaseRow *base) {
    if (s->p->recorded) {
        const uint8_t *record = s->read.bytes + index * s->read.limit;
        return qn_record_unpack(s->read.codec, thread, record, s->read.sizes[index], next, base)
                   ? NO_ERROR
                   : DAMAGED;
    }
    if (!s->p->base) return NO_ERROR;
    base->softmax = softmax_at(s, s->p->base, index);
    base->next_logprob = log_probability(&base->softmax, next);
    return isfinite(base->next_logprob) ? NO_ERROR : BASE_NOT_FINITE;
}

static ErrorKind save(Scorer *s, int index, int thread, int32_t next, const Softmax *softmax) {
    if (!isfinite(log_probability(softmax, next))) return SAVED_NOT_FINITE;
    Records *r = &s->written;
    r->sizes[index] = qn_record_pack(r->codec, thread, softmax, next, r->bytes + index * r->limit);
    return r->sizes[index] ? NO_ERROR : NO_MEMORY;
}

static void score_position(void *arg, int index, int thread) {
    Scorer *s = arg;
    const int32_t next = s->tokens[s->first_position + index + 1];
    BaseRow *base = &s->bases[index];
    ErrorKind error = find_base(s, index, thread, next, base);
    for (int m = 0; m < s->p->n_tested && !error; m++) {
        const Softmax tested = softmax_at(s, s->p->tested[m], index);
        Score score = {.next_logprob = (float)log_probability(&tested, next)};
        if (base->softmax.logits) {
            score.base_next_logprob = (float)base->next_logprob;
            score.divergence =
                (float)(qn_kl_divergence(&base->softmax, &tested, KL_CUTOFF) - base->offset);
            score.same_top = base->softmax.top == tested.top;
        }
        s->scores[m * s->total + s->done + index] = score;
        if (!m && s->p->saved) error = save(s, index, thread, next, &tested);
    }
    s->errors[index] = error;
}

static QuernStatus describe_error(const Scorer *s, ErrorKind error, size_t at, QuernError *err) {
    if (error == NO_ERROR) return QUERN_OK;
    if (error == NO_MEMORY) return FAIL_MEMORY(err);
    if (error == DAMAGED)
        return FAIL(err, QUERN_ERR_FORMAT, "%s: record %zu is damaged", s->p->recorded->name, at);
    return FAIL(err, QUERN_ERR_FORMAT, "the %s: its logits are not finite",
                error == BASE_NOT_FINITE ? "base" : "model");
}

static QuernStatus score_step(Scorer *s, int count, QuernError *err) {
    const ScoreParams *p = s->p;
    assert(count <= STEP && s->done + count <= s->total);
    for (int i = 0; p->recorded && i < count; i++)
        TRY(qn_logits_read(p->recorded, s->read.bytes + i * s->read.limit, &s->read.sizes[i], err));
    for (int i = 0; s->spooled && i < count; i++)
        TRY(qn_spool_read(p->spool, s->spooled + (size_t)i * p->vocab_size, &s->bases[i], err));
    qn_pool_run(s->pool, count, score_position, s);
    for (int i = 0; i < count; i++, s->done++) {
        TRY(describe_error(s, s->errors[i], s->done, err));
        if (p->spool && p->base)
            qn_spool_write(p->spool, &s->bases[i].softmax, s->tokens[s->first_position + i + 1]);
        if (p->saved)
            TRY(qn_logits_write(p->saved, p->saved_format, s->written.bytes + i * s->written.limit,
                                s->written.sizes[i], err));
    }
    return QUERN_OK;
}

static QuernStatus run_models(const Scorer *s, int32_t start, int32_t end, QuernError *err) {
    const QuernBatch batch = {end - start, s->tokens + start, .wanted = s->wanted + start};
    for (int m = -1; m < s->p->n_tested; m++) {
        QuernContext *ctx = m < 0 ? s->p->base : s->p->tested[m];
        if (!ctx) continue;
        if (!start) quern_sequence_drop(ctx, 0);
        qn_sequence_expect(ctx, 0, s->p->chunks->length);
        TRY(quern_eval(ctx, &batch, err));
    }
    return QUERN_OK;
}

/* The last token is only ever a target, so it is not run. */
static QuernStatus score_chunk(Scorer *s, int32_t index, QuernError *err) {
    const ScoreParams *p = s->p;
    const int32_t n_run = p->chunks->length - 1;
    qn_chunk_tokens(p->chunks, index, s->tokens);
    for (int32_t start = 0, end; start < n_run; start = end) {
        s->first_position = MAX(start, first_scored(p->chunks));
        s->first_row = s->first_position - start;
        end = start + MIN(MIN(n_run - start, p->batch), s->first_row + STEP);
        TRY(run_models(s, start, end, err));
        if (end > s->first_position) TRY(score_step(s, end - s->first_position, err));
        if (p->progress)
            p->progress(p->arg, (size_t)index * n_run + end, (size_t)p->chunks->count * n_run);
    }
    return QUERN_OK;
}

/* Summing up */

typedef struct RunningSums {
    double sum, squares;
} RunningSums;

static void add(RunningSums *m, double value) {
    m->sum += value;
    m->squares += value * value;
}

static Estimate estimate(RunningSums m, size_t count) {
    const double n = (double)count, mean = m.sum / n, variance = m.squares / n - mean * mean;
    return (Estimate){mean, variance > 0 && count > 1 ? sqrt(variance / (n - 1)) : 0};
}

static Estimate exponentiated(Estimate e) {
    return (Estimate){qn_exp(e.value), qn_exp(e.value) * e.error};
}

static int by_rank(const void *a, const void *b) {
    const float x = ((const Score *)a)->rank, y = ((const Score *)b)->rank;
    return (x > y) - (x < y);
}

static void find_percentiles(Score *scores, size_t count, const double *percents, int n,
                             double *values) {
    qsort(scores, count, sizeof(*scores), by_rank);
    for (int i = 0; i < n; i++) {
        const double place = percents[i] / 100 * (double)(count - 1);
        const size_t below = (size_t)place, above = MIN(below + 1, count - 1);
        const double low = scores[below].rank, high = scores[above].rank;
        values[i] = low + (place - (double)below) * (high - low);
    }
}

static double change_of(const Score *s) {
    return qn_exp(s->next_logprob) - qn_exp(s->base_next_logprob);
}

/* Fills in what follows from the covariance of the two losses, which the error of their difference
 * gives away. */
static void relate(Scores *s, double error, double base_error) {
    const double both = error * error + base_error * base_error;
    const double covariance = (both - s->log_ratio.error * s->log_ratio.error) / 2;
    const Estimate q = s->perplexity, p = s->base_perplexity;
    const double variance =
        q.error * q.error + p.error * p.error - 2 * q.value * p.value * covariance;
    s->correlation = error * base_error > 0 ? covariance / (error * base_error) : 0;
    s->difference = (Estimate){q.value - p.value, sqrt(fmax(variance, 0))};
}

static Scores sum_up(Score *scores, size_t count) {
    RunningSums loss = {0}, base_loss = {0}, ratio = {0}, divergence = {0}, same = {0},
                change = {0}, squared_change = {0};
    for (const Score *s = scores; s < scores + count; s++) {
        add(&loss, -s->next_logprob);
        add(&base_loss, -s->base_next_logprob);
        add(&ratio, (double)s->base_next_logprob - s->next_logprob);
        add(&divergence, s->divergence);
        add(&same, s->same_top);
        const double delta = change_of(s);
        add(&change, delta);
        add(&squared_change, delta * delta);
    }
    Scores result = {
        .count = count,
        .perplexity = exponentiated(estimate(loss, count)),
        .base_perplexity = exponentiated(estimate(base_loss, count)),
        .log_ratio = estimate(ratio, count),
        .divergence = estimate(divergence, count),
        .same_top = estimate(same, count),
        .change = estimate(change, count),
    };
    result.finite = isfinite(result.perplexity.value + result.perplexity.error + divergence.sum);
    if (!result.finite) return result;
    relate(&result, estimate(loss, count).error, estimate(base_loss, count).error);
    const Estimate square = estimate(squared_change, count);
    const double rms = sqrt(square.value);
    result.rms_change = (Estimate){rms, rms > 0 ? square.error / (2 * rms) : 0};

    for (Score *s = scores; s < scores + count; s++) s->rank = s->divergence;
    find_percentiles(scores, count, qn_percentiles, N_PERCENTILES, result.percentiles);
    for (Score *s = scores; s < scores + count; s++) s->rank = (float)change_of(s);
    find_percentiles(scores, count, qn_change_percentiles, N_CHANGE_PERCENTILES,
                     result.change_percentiles);
    return result;
}

static QuernStatus make_records(const Scorer *s, Records *r, LogitsFormat format, QuernError *err) {
    r->limit = qn_record_limit(format, s->p->vocab_size);
    r->bytes = calloc(STEP, r->limit);
    if (!r->bytes) return FAIL_MEMORY(err);
    return qn_codec_new(&r->codec, format, s->p->vocab_size, qn_pool_threads(s->pool), err);
}

static QuernStatus score(Scorer *s, Scores *scores, QuernError *err) {
    const ScoreParams *p = s->p;
    const Chunks *chunks = p->chunks;
    s->tokens = calloc(chunks->length, sizeof(*s->tokens));
    s->wanted = calloc(chunks->length, sizeof(*s->wanted));
    s->scores = calloc(s->total, p->n_tested * sizeof(*s->scores));
    if (!s->tokens || !s->wanted || !s->scores) return FAIL_MEMORY(err);
    for (int32_t i = first_scored(chunks); i < chunks->length; i++) s->wanted[i] = true;
    for (size_t i = 0; i < chunks_span(chunks); i++)
        if (chunks->tokens[i] >= p->vocab_size)
            return FAIL(err, QUERN_ERR_ARGUMENT, "token %d: the model has only %d",
                        chunks->tokens[i], p->vocab_size);

    s->pool = qn_context_pool(p->n_tested ? p->tested[0] : p->base);
    if (p->recorded) TRY(make_records(s, &s->read, p->recorded->format, err));
    if (p->spool && !p->base) {
        s->spooled = calloc(STEP, p->vocab_size * sizeof(float));
        if (!s->spooled) return FAIL_MEMORY(err);
        TRY(qn_spool_rewind(p->spool, err));
    }
    if (p->saved) {
        TRY(make_records(s, &s->written, p->saved_format, err));
        TRY(qn_logits_begin(p->saved, p->saved_format, p->vocab_size, chunks, p->spelling, err));
    }
    RunningSums loss = {0};
    for (int32_t i = 0; i < chunks->count; i++) {
        const size_t before = s->done;
        TRY(score_chunk(s, i, err));
        for (size_t k = before; k < s->done; k++) add(&loss, -s->scores[k].next_logprob);
        if (p->chunk_scored) p->chunk_scored(p->arg, i, estimate(loss, s->done));
    }
    for (int m = 0; m < p->n_tested; m++) scores[m] = sum_up(s->scores + m * s->total, s->total);
    return QUERN_OK;
}

QuernStatus qn_score(const ScoreParams *params, Scores *scores, QuernError *err) {
    Scorer s = {.p = params, .total = count_scored(params->chunks)};
    if (!s.total || params->n_tested < 1 || params->batch < 1)
        return FAIL(err, QUERN_ERR_ARGUMENT, "perplexity: there is nothing to score");
    const QuernStatus status = score(&s, scores, err);
    qn_codec_free(s.read.codec);
    qn_codec_free(s.written.codec);
    free(s.read.bytes);
    free(s.written.bytes);
    free(s.spooled);
    free(s.scores);
    free(s.wanted);
    free(s.tokens);
    return status;
}
