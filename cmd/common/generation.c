#include "common/generation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "format/npy.h"
#include "run/context.h"
#include "sample/sampler.h"

/* With --logits, batches shrink until one's logits fit in this. */
enum { MAX_LOGIT_BYTES = 32 << 20, MAX_LOGIT_ROWS = 512 };

static QuernStatus eval_batch(Generation *g, int32_t first, int32_t n_rows, QuernError *err) {
    bool all[MAX_LOGIT_ROWS];
    memset(all, true, sizeof(all));
    const QuernBatch batch = {
        .n_rows = n_rows, .tokens = g->tokens + first, .wanted = g->logits_file ? all : NULL};
    const double start = qn_seconds();
    TRY(quern_eval(g->ctx, &batch, err));
    g->prompt_seconds += qn_seconds() - start;

    const size_t row_size = quern_model_vocab_size(g->model) * sizeof(float);
    for (int32_t row = 0; row < n_rows && g->logits_file; row++)
        TRY(qn_output_write(g->logits_file, quern_logits(g->ctx, row), row_size, err));
    return QUERN_OK;
}

QuernStatus generation_read_prompt(Generation *g, QuernError *err) {
    int32_t step = g->engine.batch;
    if (g->logits_file) {
        const int64_t shape[] = {g->n_prompt, quern_model_vocab_size(g->model)};
        const int64_t fit = MAX_LOGIT_BYTES / (int64_t)sizeof(float) / shape[1];
        step = MIN(MIN(step, MAX_LOGIT_ROWS), MAX(fit, 1));
        TRY(qn_npy_begin(g->logits_file, 2, shape, err));
    }
    qn_sequence_expect(g->ctx, 0, g->n_prompt);
    for (int32_t done = g->n_cached; done < g->n_prompt; done += step) {
        step = MIN(step, g->n_prompt - done);
        if (step < g->n_prompt) progress_show("prompt", done, g->n_prompt);
        TRY(eval_batch(g, done, step, err));
    }
    progress_clear();
    return g->logits_file ? qn_output_commit(g->logits_file, err) : QUERN_OK;
}

/* A file decides what its tokens spell, so a terminal gets no control but those of layout. */
static void show_on_terminal(const char *text, size_t size) {
    for (const char *end = text + size; text < end;) {
        const char *stop = text;
        while (stop < end && *stop != '\n' && *stop != '\t') stop++;
        print_escaped(stdout, text, stop - text);
        if (stop < end) putchar(*stop++);
        text = stop;
    }
}

static void show(const char *text, size_t size, bool marked) {
    if (marked) fputs("\033[36m", stdout);
    if (isatty(STDOUT_FILENO))
        show_on_terminal(text, size);
    else
        fwrite(text, 1, size, stdout);
    if (marked) fputs("\033[0m", stdout);
}

static QuernStatus show_text(Generation *g, bool at_end, QuernError *err) {
    bool marked;
    for (Text text; (text = qn_stream_take(&g->stream, at_end, &marked)).size;) {
        if (cli.json) continue;
        char *valid = valid_utf8(text.data, text.size, &text.size);
        if (!valid) return FAIL_MEMORY(err);
        show(valid, text.size, marked);
        free(valid);
    }
    return QUERN_OK;
}

static void check_room(Generation *g) {
    if (g->ending || g->n_tokens < g->max_tokens) return;
    g->ending = g->n_tokens - g->n_prompt == generation_flags.predict ? ENDED_BY_LIMIT : ENDED_FULL;
}

static QuernStatus show_token(Generation *g, int32_t token, bool marked, QuernError *err) {
    if (!g->vocab) {
        char id[16];
        const int size = sprintf(id, "%s%d", g->n_tokens > g->n_prompt + 1 ? "," : "", token);
        if (!cli.json) show(id, size, marked);
        return QUERN_OK;
    }
    if (quern_token_ends_text(g->vocab, token)) {
        g->ending = ENDED_BY_MODEL;
        return QUERN_OK;
    }
    Text text;
    text.data = quern_token_text(g->vocab, token, &text.size);
    if (g->chat) text = qn_chat_token_text(g->chat, token);
    TRY(qn_stream_add(&g->stream, text, marked, err));
    if (g->stream.stopped) g->ending = ENDED_BY_STOP;
    return show_text(g, false, err);
}

QuernStatus generation_take(Generation *g, int32_t token, const float *logits, bool marked,
                            QuernError *err) {
    if (!isfinite(logits[token])) {
        qn_error_set(err, QUERN_ERR_FORMAT, "position %d: the logits are not finite",
                     g->n_tokens - 1);
        qn_error_hint(err, "the weights may be damaged; quern-gguf verify checks them");
        return QUERN_ERR_FORMAT;
    }
    g->tokens[g->n_tokens++] = token;
    TRY(show_token(g, token, marked && g->color, err));
    if (!flush_output()) g->ending = ENDED_BY_LIMIT; /* tool_main() reports it */
    check_room(g);
    if (cli.json && generation_flags.predict > 0)
        progress_show("generating", g->n_tokens - g->n_prompt, g->max_tokens - g->n_prompt);
    return QUERN_OK;
}

QuernStatus generation_emit(Generation *g, const float *logits, QuernError *err) {
    int32_t token;
    TRY(qn_sample_next(g->sampler, logits, g->tokens, g->n_tokens, &token, err));
    return generation_take(g, token, logits, false, err);
}

static double rate(int32_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? tokens / seconds : 0;
}

static double prompt_rate(const Generation *g) {
    return rate(g->n_prompt - g->n_cached, g->prompt_seconds);
}

/* The prompt's pass yields the first new token, so that one is not counted here. */
double generation_rate(const Generation *g, double seconds) {
    return rate(g->n_tokens - g->n_prompt - 1, seconds);
}

static QuernStatus print_result(const Generation *g, QuernError *err) {
    static const char *const endings[] = {[ENDED_BY_MODEL] = "eos",
                                          [ENDED_BY_STOP] = "stop",
                                          [ENDED_BY_LIMIT] = "limit",
                                          [ENDED_FULL] = "context"};
    json_t *tokens = json_array();
    bool whole = true;
    for (int32_t i = g->n_prompt; i < g->n_tokens; i++)
        whole &= json_array_append_new(tokens, json_integer(g->tokens[i])) == 0;
    json_t *result =
        json_pack("{so so si ss sI sf sf}", "text", json_bytes(g->stream.text, g->stream.size),
                  "tokens", tokens, "n_prompt", g->n_prompt, "ending", endings[g->ending], "seed",
                  (json_int_t)generation_flags.sampling.seed, "prompt_ts", prompt_rate(g), "gen_ts",
                  generation_rate(g, g->generation_seconds));
    if (whole && !(g->extra && json_object_update(result, g->extra)))
        return print_json(result, err);
    json_decref(result);
    return FAIL_MEMORY(err);
}

/* Text gains a newline only for a terminal or a next turn, whose prompt would otherwise follow on
 * its line. */
static void end_line(const Generation *g) {
    const TextStream *s = &g->stream;
    const bool needed = g->vocab ? s->size && s->text[s->size - 1] != '\n' &&
                                       (g->converses || isatty(STDOUT_FILENO))
                                 : g->n_tokens > g->n_prompt;
    if (needed && !cli.json) putchar('\n');
    flush_output();
}

QuernStatus generation_decode(Generation *g, GenerationLoop *loop, QuernError *err) {
    check_room(g);
    const double start = qn_seconds();
    QuernStatus status = loop(g, err);
    g->generation_seconds = qn_seconds() - start;
    progress_clear();
    if (!status) status = show_text(g, true, err);
    end_line(g);
    return status;
}

static bool can_go_on(const Generation *g) {
    for (int32_t token = 0; token < quern_model_vocab_size(g->model); token++)
        if (qn_matcher_allows(g->matcher, token) && !quern_token_ends_text(g->vocab, token))
            return true;
    return false;
}

/* A stop string or a limit may end a grammar's text wherever it is complete. But what a stop string
 * leaves of a JSON value is none, and the first digits of a number are another number. */
static bool is_cut_short(const Generation *g) {
    const GenerationFlags *flags = &generation_flags;
    if (!g->matcher || !flags->predict) return false;
    const bool is_json = flags->schema || flags->schema_file;
    if (g->ending == ENDED_BY_STOP) return is_json;
    if (!qn_matcher_is_complete(g->matcher)) return true;
    return is_json && g->ending != ENDED_BY_MODEL && can_go_on(g);
}

int generation_finish(const Generation *g) {
    static const char *const causes[] = {[ENDED_BY_MODEL] = "an end token",
                                         [ENDED_BY_STOP] = "--stop",
                                         [ENDED_BY_LIMIT] = "-n",
                                         [ENDED_FULL] = "a full context"};
    const int32_t n_new = g->n_tokens - g->n_prompt, wanted = generation_flags.predict;
    QuernError err;
    if (cli.json && print_result(g, &err)) return report_error(&err);
    if (!flush_output()) return EXIT_FAILED;
    report_note("%d prompt tokens at %.1f t/s, %d new at %.1f t/s, seed %" PRIu64,
                g->n_prompt - g->n_cached, prompt_rate(g), n_new,
                generation_rate(g, g->generation_seconds), generation_flags.sampling.seed);
    if (is_cut_short(g))
        return report_failure("the text was cut off after %d tokens by %s, before its grammar or "
                              "schema was complete",
                              n_new, causes[g->ending]);
    if (g->ending != ENDED_FULL || wanted == PREDICT_TO_FULL) return EXIT_OK;
    if (wanted != PREDICT_TO_END)
        return report_failure("context: full at %d tokens, after %d of the %d asked for",
                              g->max_tokens, n_new, wanted);
    report_warning("context: full at %d tokens, after %d new ones", g->max_tokens, n_new);
    return EXIT_OK;
}
