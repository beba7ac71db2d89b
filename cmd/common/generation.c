#include "common/generation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "format/npy.h"
#include "run/context.h"
#include "tokenizer/encode.h"

/* With --logits, batches shrink until one's logits fit in this. */
enum { MAX_LOGIT_BYTES = 32 << 20, MAX_LOGIT_ROWS = 512 };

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

static QuernStatus show_valid(Text text, bool marked, QuernError *err) {
    char *valid = valid_utf8(text.data, text.size, &text.size);
    if (!valid) return FAIL_MEMORY(err);
    show(valid, text.size, marked);
    free(valid);
    return QUERN_OK;
}

static bool has_piece(const Generator *g, int32_t id) {
    return g->vocab && id < qn_vocab_size(g->vocab);
}

static void list_prompt(const Generator *g) {
    fprintf(stderr, "quern-%s: the prompt has %d tokens\n", cli.name, g->prompt.length);
    for (int32_t i = 0; i < g->prompt.length; i++) {
        const int32_t id = g->prompt.ids[i];
        const Text piece = has_piece(g, id) ? qn_token_piece(g->vocab, id) : TEXT("");
        fprintf(stderr, "%6d -> '", id);
        print_escaped(stderr, piece.data, piece.size);
        fputs("'\n", stderr);
    }
}

/* As its tokens spell it, which is what the model reads. */
static QuernStatus display_prompt(const Generator *g, QuernError *err) {
    Buffer text = {0};
    int32_t previous = -1;
    for (int32_t i = 0; i < g->prompt.length; i++) {
        const int32_t id = g->prompt.ids[i];
        if (!has_piece(g, id)) continue;
        size_t plain_size;
        quern_token_text(g->vocab, id, &plain_size);
        const Text piece = qn_decode_token(g->vocab, previous, id);
        if (plain_size || generation_flags.special) buffer_add(&text, piece.data, piece.size);
        previous = id;
    }
    QuernStatus status = text.failed ? FAIL_MEMORY(err) : QUERN_OK;
    if (!status && text.size) status = show_valid(text_at(text.data, text.size), false, err);
    free(text.data);
    flush_output();
    return status;
}

QuernStatus generator_read_piece(Generator *g, int32_t end, bool wants_all, QuernError *err) {
    const PromptPiece piece = {.prompt = g->gen.sequence,
                               .pictures = pictures_in(&g->pictures),
                               .first = quern_sequence_length(g->ctx, 0),
                               .end = end,
                               .wants_all = wants_all};
    if (piece.prompt.n_spans) TRY(generator_load_tower(g, err));
    TRY(qn_tiles_prepare(g->tower.tiles, &piece, err));
    g->batch.ctx = g->ctx;
    g->batch.tiles = g->tower.tiles;
    qn_batch_clear(&g->batch);
    qn_batch_add_piece(&g->batch, &piece);
    return qn_batch_eval(&g->batch, err);
}

static QuernStatus eval_batch(Generator *g, int32_t end, QuernError *err) {
    const double start = qn_seconds();
    TRY(generator_read_piece(g, end, g->logits_file, err));
    g->prompt_seconds += qn_seconds() - start;

    const size_t row_size = quern_model_vocab_size(g->model) * sizeof(float);
    for (int32_t row = 0; row < g->batch.n_rows && g->logits_file; row++)
        TRY(qn_output_write(g->logits_file, quern_logits(g->ctx, row), row_size, err));
    return QUERN_OK;
}

/* A tile takes far longer than its tokens would, so while there are any they are what counts. */
static void show_progress(const Generator *g, int32_t done, int32_t n_rows) {
    const TileSpan *next = qn_prompt_next_span(g->prompt, done);
    const TileSpan *first = qn_prompt_next_span(g->prompt, g->n_cached);
    if (next)
        progress_show("tiles", (double)(next - first),
                      (double)(g->prompt.spans + g->prompt.n_spans - first));
    else if (n_rows < g->prompt.length)
        progress_show("prompt", done, g->prompt.length);
}

QuernStatus generator_read_prompt(Generator *g, QuernError *err) {
    if (generation_flags.verbose_prompt) list_prompt(g);
    if (generation_flags.display_prompt && !g->converses) TRY(display_prompt(g, err));
    if (g->prompt.n_spans) TRY(generator_load_tower(g, err));
    const int64_t encoded_before = qn_tiles_encoded(g->tower.tiles);
    TRY(prompt_cache_load(g, err));
    int32_t step = g->engine.batch;
    if (g->logits_file) {
        const int64_t shape[] = {g->prompt.length, quern_model_vocab_size(g->model)};
        const int64_t fit = MAX_LOGIT_BYTES / (int64_t)sizeof(float) / shape[1];
        step = MIN(MIN(step, MAX_LOGIT_ROWS), MAX(fit, 1));
        TRY(qn_npy_begin(g->logits_file, 2, shape, err));
    }
    qn_sequence_expect(g->ctx, 0, g->prompt.length);
    for (int32_t done = g->n_cached; done < g->prompt.length;) {
        const int32_t halt = prompt_cache_next_halt(g, done);
        const int32_t n_rows = generator_batch_size(g, MIN(step, halt - done));
        show_progress(g, done, n_rows);
        TRY(eval_batch(g, done + n_rows, err));
        done += g->batch.n_rows;
        if (done == halt) prompt_cache_checkpoint(g);
        if (generator_check_interrupt(g)) break;
    }
    progress_clear();
    qn_tiles_leave(g->tower.tiles, 0);
    g->n_encoded = qn_tiles_encoded(g->tower.tiles) - encoded_before;
    if (g->logits_file) TRY(qn_output_commit(g->logits_file, err));
    return prompt_cache_save_prompt(g, err);
}

static QuernStatus show_text(Generator *g, bool at_end, QuernError *err) {
    bool marked;
    for (Text text; (text = qn_stream_take(&g->gen.stream, at_end, &marked)).size;)
        if (!cli.json) TRY(show_valid(text, marked, err));
    return QUERN_OK;
}

/* Without a vocabulary, the output is the ids. */
static void show_id(const Generation *gen, bool marked) {
    char id[16];
    const char *comma = gen->n_predicted > 1 ? "," : "";
    show(id, sprintf(id, "%s%d", comma, qn_generation_last(gen)), marked);
}

QuernStatus generator_show(Generator *g, bool marked, QuernError *err) {
    Generation *gen = &g->gen;
    if (!g->vocab && !cli.json) show_id(gen, marked);
    TRY(show_text(g, false, err));
    if (!flush_output()) gen->finish = FINISH_LIMIT; /* tool_main() reports it */
    generator_check_interrupt(g);
    const int32_t wanted = generation_flags.predict, room = gen->max_length - gen->n_prompt;
    if (cli.json && wanted > 0)
        progress_show("generating", gen->n_predicted, gen->discard.count ? wanted : room);
    return QUERN_OK;
}

QuernStatus generator_emit(Generator *g, const float *logits, QuernError *err) {
    TRY(qn_generation_sample(&g->gen, logits, err));
    TRY(qn_generation_take(&g->gen, logits, false, err));
    return generator_show(g, false, err);
}

static double rate(int32_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? tokens / seconds : 0;
}

static double prompt_rate(const Generator *g) {
    return rate(g->prompt.length - g->n_cached, g->prompt_seconds);
}

/* The prompt's pass yields the first new token, so that one is not counted here. */
double generator_rate(const Generator *g, double seconds) {
    return rate(g->gen.n_predicted - 1, seconds);
}

json_t *generation_result(const Generation *gen, double prompt_ts, double gen_ts) {
    static const char *const endings[] = {[FINISH_EOS] = "eos",
                                          [FINISH_STOP] = "stop",
                                          [FINISH_LIMIT] = "limit",
                                          [FINISH_CONTEXT] = "context"};
    json_t *tokens = json_array();
    const int32_t *ids = qn_generation_predicted(gen);
    for (int32_t i = 0; i < gen->n_predicted; i++) list_add(&tokens, json_integer(ids[i]));
    json_t *result = json_pack(
        "{so so si ss sI sf sf}", "text", json_bytes(gen->stream.text, gen->stream.size), "tokens",
        tokens, "n_prompt", gen->n_prompt, "ending", endings[gen->finish], "seed",
        (json_int_t)gen->params.sampling.base.seed, "prompt_ts", prompt_ts, "gen_ts", gen_ts);
    if (gen->params.shift.on) object_add(&result, "n_dropped", json_integer(gen->n_dropped));
    return result;
}

void add_tile_counts(json_t **result, int32_t n_tiles, int64_t n_encoded) {
    object_add(result, "n_tiles", json_integer(n_tiles));
    object_add(result, "n_tiles_encoded", json_integer(n_encoded));
}

static QuernStatus print_result(const Generator *g, QuernError *err) {
    json_t *result =
        generation_result(&g->gen, prompt_rate(g), generator_rate(g, g->generation_seconds));
    if (generation_flags.cache_file) object_add(&result, "n_cached", json_integer(g->n_cached));
    if (g->prompt.n_spans) add_tile_counts(&result, g->prompt.n_spans, g->n_encoded);
    bool failed = g->extra && json_object_update(result, g->extra);
    if (g->interrupted) failed |= json_object_set_new(result, "ending", json_string("interrupted"));
    if (!failed) return print_json(result, err);
    json_decref(result);
    return FAIL_MEMORY(err);
}

/* Text gains a newline only for a terminal or a next turn, whose prompt would otherwise follow on
 * its line. */
static void end_line(const Generator *g) {
    const TextStream *s = &g->gen.stream;
    const bool is_open = s->size && s->text[s->size - 1] != '\n';
    const bool text_needs_one = is_open && (g->converses || isatty(STDOUT_FILENO));
    const bool needed = g->vocab ? text_needs_one : g->gen.n_predicted > 0;
    if (needed && !cli.json) putchar('\n');
    flush_output();
}

QuernStatus generator_decode(Generator *g, GeneratorLoop *loop, QuernError *err) {
    const double start = qn_seconds();
    QuernStatus status = loop(g, err);
    g->generation_seconds = qn_seconds() - start;
    progress_clear();
    if (!status) status = show_text(g, true, err);
    end_line(g);
    return status ? status : prompt_cache_save_text(g, err);
}

static bool can_go_on(const Generation *gen) {
    const QuernVocab *vocab = gen->params.sampling.vocab;
    for (int32_t token = 0; token < gen->vocab_size; token++)
        if (qn_matcher_allows(gen->matcher, token) && !quern_token_ends_text(vocab, token))
            return true;
    return false;
}

/* A stop string or a limit may end a grammar's text wherever it is complete. But what a stop string
 * leaves of a JSON value is none, and the first digits of a number are another number. */
static bool is_cut_short(const Generation *gen, bool is_json) {
    if (!gen->matcher || !gen->params.n_predict) return false;
    if (gen->finish == FINISH_STOP) return is_json;
    if (!qn_matcher_is_complete(gen->matcher)) return true;
    return is_json && gen->finish != FINISH_EOS && can_go_on(gen);
}

QuernStatus generation_check_ending(const Generation *gen, bool has_schema, QuernError *err) {
    static const char *const causes[] = {[FINISH_EOS] = "an end token",
                                         [FINISH_STOP] = "--stop",
                                         [FINISH_LIMIT] = "-n",
                                         [FINISH_CONTEXT] = "a full context"};
    if (is_cut_short(gen, has_schema))
        return FAIL(err, QUERN_ERR_FULL,
                    "the text was cut off after %d tokens by %s, before its grammar or "
                    "schema was complete",
                    gen->n_predicted, causes[gen->finish]);
    if (gen->finish != FINISH_CONTEXT || gen->params.n_predict < 0) return QUERN_OK;
    return FAIL(err, QUERN_ERR_FULL, "context: full at %d tokens, after %d of the %d asked for",
                gen->max_length, gen->n_predicted, gen->params.n_predict);
}

/* Where the speeds were asked for, they are said in a pipe too. */
static void report_speeds(const Generator *g) {
    char line[160];
    snprintf(line, sizeof(line), "%d prompt tokens at %.1f t/s, %d new at %.1f t/s, seed %" PRIu64,
             g->prompt.length - g->n_cached, prompt_rate(g), g->gen.n_predicted,
             generator_rate(g, g->generation_seconds), g->gen.params.sampling.base.seed);
    if (generation_flags.timings)
        report_asked("%s", line);
    else if (!option_given("--no-perf"))
        report_note("%s", line);
}

int generator_finish(const Generator *g) {
    const GenerationFlags *flags = &generation_flags;
    const int32_t n_new = g->gen.n_predicted;
    QuernError err;
    if (cli.json && print_result(g, &err)) return report_error(&err);
    if (!flush_output()) return EXIT_FAILED;
    if (g->interrupted) return EXIT_OK;
    report_speeds(g);
    if (generation_check_ending(&g->gen, flags->schema || flags->schema_file, &err))
        return report_error(&err);
    if (g->gen.finish == FINISH_CONTEXT && flags->predict == PREDICT_TO_END)
        report_warning("context: full at %d tokens, after %d new ones", g->gen.max_length, n_new);
    return EXIT_OK;
}
